// Derives runs from a session's events. A run is one execution of a step, with its worker, start
// time, end time and outcome.

const PHASE_STEP_BY_CODE = new Map([
  ["planning", "@plan"],
  ["synthesising", "@synthesis"],
  ["validating", "@validation"],
]);
const MEMORY_STEP_BY_CODE = new Map([
  ["recalling", "@recall"],
  ["capturing", "@capture"],
]);
const STEP_LABELS = new Map([
  ["@recall", "Recall"],
  ["@capture", "Capture"],
  ["@plan", "Plan"],
  ["@synthesis", "Answer"],
  ["@validation", "Validation"],
]);
const DELEGATION_TRACK = "Other agents";
const INTERRUPTION_CODES = ["retrying", "rescued", "handed_over", "postponed"];

export const getStepLabel = (step) => STEP_LABELS.get(step) ?? step;

export class RunHistory {
  runs = [];
  interruptions = [];
  #latestRuns = new Map();
  // The current planning, synthesis or validation step. Its events have no task or worker ID.
  #phaseStep = null;
  // The running recall or capture step. Neither affects the session's final status.
  #memoryStep = null;
  // The phase run that preceded capture. Its outcome is known only from the session_end event.
  #runBeforeCapture = {};

  addEvent(event) {
    const { type, code, task_id: taskId, message } = event;
    const time = Date.parse(event.timestamp);
    if (type === "task_start" || type === "session_end" || PHASE_STEP_BY_CODE.has(code))
      this.#finishMemoryStep(time);
    if (type === "task_start") this.#startRun(taskId, event.worker_id, time);
    else if (type === "task_complete") this.#finishRun(taskId, event.status, time);
    else if (type === "clarification") this.#finishRun(taskId, "waiting", time);
    else if (type === "task_blueprint") this.#finishPlanning(time);
    else if (type === "session_end") this.#finishSession(event, time);
    else if (type !== "status") return;
    else if (code === "resumed") this.#resetAnswerSteps();
    else if (code === "fanned_out") this.#finishRun(taskId, "completed", time);
    else if (code === "awaiting") this.#startDelegation(taskId, time);
    else if (code === "routed") this.#finishRun(this.#phaseStep, "completed", time);
    else if (MEMORY_STEP_BY_CODE.has(code)) {
      if (code === "capturing") {
        this.#finishRun(this.#phaseStep, "completed", time);
        this.#runBeforeCapture = this.#latestRuns.get(this.#phaseStep) ?? {};
      }
      this.#startRun((this.#memoryStep = MEMORY_STEP_BY_CODE.get(code)), null, time);
    } else if (
      this.#memoryStep &&
      (INTERRUPTION_CODES.includes(code) || code.startsWith("memory_not_"))
    ) {
      const outcome = INTERRUPTION_CODES.includes(code) ? code : "failed";
      if (code !== "memory_not_embedded") this.#finishRun(this.#memoryStep, outcome, time);
      this.interruptions.push({
        id: event.id,
        step: this.#memoryStep,
        code: outcome,
        message,
        time,
      });
    } else if (PHASE_STEP_BY_CODE.has(code)) {
      if (this.#phaseStep !== PHASE_STEP_BY_CODE.get(code))
        this.#finishRun(this.#phaseStep, "completed", time);
      this.#startRun((this.#phaseStep = PHASE_STEP_BY_CODE.get(code)), null, time);
    } else if (INTERRUPTION_CODES.includes(code)) {
      this.#finishRun(taskId ?? this.#phaseStep, code, time);
      this.interruptions.push({
        id: event.id,
        step: taskId ?? this.#phaseStep ?? "@plan",
        code,
        message,
        time,
      });
    }
  }

  /** Returns the status of the latest run of `step`, or undefined if `step` has not run. */
  getStatus(step) {
    return this.#latestRuns.get(step)?.status;
  }

  #startRun(step, worker, time) {
    this.#finishRun(
      step,
      this.#latestRuns.get(step)?.worker === DELEGATION_TRACK ? "awaited" : "rescued",
      time,
    );
    this.runs.push({
      id: this.runs.length,
      step,
      worker,
      start: time,
      end: null,
      status: "running",
    });
    this.#latestRuns.set(step, this.runs.at(-1));
  }

  #finishRun(step, status, time) {
    const run = this.#latestRuns.get(step);
    if (run?.end === null) Object.assign(run, { status, end: Math.max(time, run.start) });
  }

  #finishMemoryStep(time) {
    this.#finishRun(this.#memoryStep, "completed", time);
    this.#memoryStep = null;
  }

  /** A delegating task uses no worker slot, so its wait is a run on DELEGATION_TRACK. */
  #startDelegation(taskId, time) {
    this.#finishRun(taskId, "handed_off", time);
    this.#startRun(taskId, DELEGATION_TRACK, time);
  }

  #finishPlanning(time) {
    this.#finishRun(this.#phaseStep, "completed", time);
    this.#resetAnswerSteps(); // The plan may be an extra wave that validation requested.
  }

  #resetAnswerSteps() {
    this.#latestRuns.delete("@synthesis");
    this.#latestRuns.delete("@validation");
  }

  #finishSession({ status, error }, time) {
    const onlyTasksIncomplete = status === "partial" && error.code === "tasks_incomplete";
    if (status === "partial" && !onlyTasksIncomplete)
      Object.assign(this.#runBeforeCapture, { status });
    for (const step of this.#latestRuns.keys())
      this.#finishRun(step, onlyTasksIncomplete ? "completed" : status, time);
    // A phase that was waiting or between attempts has no open run, so its status is set here.
    const phaseStatus = this.getStatus(this.#phaseStep);
    if (phaseStatus && phaseStatus !== "completed")
      this.#latestRuns.set(this.#phaseStep, { status });
  }
}
