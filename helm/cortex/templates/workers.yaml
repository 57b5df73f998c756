{{- $autoscalingMode := include "cortex.autoscalingMode" . }}
{{- $name := include "cortex.fullname" . }}
{{- $autoscaling := .Values.autoscaling }}
{{- $config := fromYaml .Values.config }}
{{- with $config.Error }}{{ fail (printf "config is not YAML: %s" .) }}{{ end }}
{{- $queues := append (keys .Values.workers) "default" }}
{{- range $config.task_types }}
{{- $queues = append $queues (toString (.queue | default "default")) }}
{{- end }}
{{- range $queue := uniq $queues | sortAlpha }}
{{- $worker := deepCopy $.Values.workerDefaults }}
{{- range $key, $value := get $.Values.workers $queue | default dict }}
{{- $_ := set $worker $key $value }}
{{- end }}
{{- $component := include "cortex.workerComponent" $queue }}
{{- /* After graceSeconds, a worker needs up to ten seconds to release its steps and exit. */}}
{{- $pod := dict "root" $ "component" $component "settings" $worker "gracePeriodSeconds" (add $worker.graceSeconds 20) }}
{{- $_ := set $pod "args" (list "worker" "--queues" $queue "--concurrency" (int $worker.concurrency) "--grace" (int $worker.graceSeconds) "--probe-host" "0.0.0.0" "--probe-port" 8081) }}
{{- $_ = set $pod "probes" (dict "port" 8081 "livenessPath" "/") }}
{{- if eq $autoscalingMode "none" }}
{{- $_ = set $pod "replicas" (max $worker.minReplicas 1) }}
{{- end }}
---
{{ include "cortex.deployment" $pod }}
{{- if eq $autoscalingMode "keda" }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "cortex.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $name }}-{{ $component }}
  minReplicaCount: {{ $worker.minReplicas }}
  maxReplicaCount: {{ $worker.maxReplicas }}
  pollingInterval: {{ $autoscaling.pollingSeconds }}
  cooldownPeriod: {{ $autoscaling.cooldownSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ $autoscaling.cooldownSeconds }}
  triggers:
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: "http://{{ $name }}-api.{{ $.Release.Namespace }}.svc:8080/v1/scaling?queue={{ urlquery $queue }}"
        valueLocation: demand
        targetValue: {{ int $worker.concurrency | quote }}
        activationTargetValue: "0"
        authMode: bearer
      authenticationRef:
        name: {{ $name }}-api
{{- else if eq $autoscalingMode "hpa" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "cortex.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-{{ $component }}}
  minReplicas: {{ max $worker.minReplicas 1 }}
  maxReplicas: {{ $worker.maxReplicas }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ $autoscaling.cooldownSeconds }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $autoscaling.cpuPercent }}}
{{- end }}
{{- end }}
{{- if eq $autoscalingMode "keda" }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "cortex.metadata" (list . "api") | nindent 2 }}
spec:
  secretTargetRef:
    - {parameter: token, name: {{ .Values.existingSecret }}, key: MONITOR_TOKEN}
{{- end }}
