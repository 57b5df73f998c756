# Every API process reports fleet-wide values, so aggregate across processes with max, not sum.
groups:
  - name: cortex
    rules:
      - alert: CortexMetricsAbsent
        expr: absent(cortex_demand)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No metrics from the API. The API or the database is down."}
      - alert: CortexQueueUnserved
        expr: >-
          max by (namespace, job, queue) (cortex_demand) > 0
          and max by (namespace, job, queue) (cortex_workers) == 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "The queue {{ $labels.queue }} has work and no worker."}
      - alert: CortexStepsWaiting
        expr: max by (namespace, job, queue) (cortex_oldest_step_wait_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A step on {{ $labels.queue }} has waited over 15 minutes for a worker."}
      - alert: CortexSessionsFailing
        expr: >-
          sum by (namespace, job) (increase(cortex_sessions_finished_total{status=~"partial|failed|timed_out"}[30m]))
          / sum by (namespace, job) (increase(cortex_sessions_finished_total[30m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 20% of sessions end as partial, failed or timed_out."}
      - alert: CortexWorkersDying
        expr: max by (namespace, job) (increase(cortex_rescues_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: Workers are repeatedly lost while running steps.}
      - alert: CortexBatchPaused
        expr: max by (namespace, job) (cortex_batches{status="paused"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: A batch is paused.}
      - alert: CortexScheduleFailed
        expr: max by (namespace, job, schedule) (cortex_schedule_last_run_failed) == 1
        labels: {severity: warning}
        annotations: {summary: "The last run of schedule {{ $labels.schedule }} did not complete."}
      - alert: CortexScheduleMissed
        expr: max by (namespace, job, schedule, state) (increase(cortex_schedule_unrun_ticks_total{state="missed"}[1h])) > 0
        labels: {severity: warning}
        annotations: {summary: "Schedule {{ $labels.schedule }} missed a scheduled run."}
      - alert: CortexToolsFailing
        expr: >-
          sum by (namespace, job, server) (increase(cortex_tool_calls_total{outcome="error"}[15m]))
          / sum by (namespace, job, server) (increase(cortex_tool_calls_total[15m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Most calls to the tool server {{ $labels.server }} fail."}
      - alert: CortexWebhooksFailing
        expr: max by (namespace, job) (cortex_webhooks_failing) > 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: Webhook deliveries are failing.}
