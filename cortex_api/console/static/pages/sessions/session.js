// The session detail page, which updates while the session runs.

import { caller, getChatUserId, hasWriteScope } from "../../app/caller.js";
import { watchSession } from "../../app/events.js";
import { waitForPointerRelease } from "../../app/pointer.js";
import {
  getBatchUrl,
  getScheduleUrl,
  getSessionUrl,
  getThreadUrl,
  setUrlParams,
} from "../../app/urls.js";
import { renderActionButton, showConfirmDialog } from "../../components/actions.js";
import { getAgentName } from "../../components/agents.js";
import {
  cancelSession,
  createAnswerView,
  renderCopyButton,
  renderResumeButton,
} from "../../components/answer.js";
import { renderFileList } from "../../components/files.js";
import {
  formatCount,
  formatDuration,
  formatUsd,
  getElapsedSeconds,
  renderRelativeTime,
  truncateText,
} from "../../components/format.js";
import {
  renderBackLink,
  renderHeading,
  renderPage,
  renderProperties,
  renderSection,
} from "../../components/layout.js";
import { createQuestionList, getSessionQuestions } from "../../components/question.js";
import { createSlot } from "../../components/rendering.js";
import { renderErrorNotice, renderMeter, renderStatusBadge } from "../../components/status.js";
import { renderLongText } from "../../components/text.js";
import { h } from "../../dom.js";
import { createHandoffSection } from "./children.js";
import { createGraph } from "./graph.js";
import { RunHistory } from "./runs.js";
import { createStepPanel } from "./step.js";
import { createTimeline } from "./timeline.js";

const MAX_TITLE_LENGTH = 120;
const CANCEL_DIALOG = {
  title: "Cancel this session?",
  text: "Calls in flight are dropped. Finished tasks keep their outputs, and you can resume the session later.",
  confirmLabel: "Cancel the session",
  isDestructive: true,
};

function renderHeader(session) {
  const { request, session_id: sessionId } = session;
  const title = truncateText(request.trim().split("\n")[0], MAX_TITLE_LENGTH);
  const cancelButton =
    !session.finished_at &&
    renderActionButton("button.danger", "Cancel", () =>
      showConfirmDialog(CANCEL_DIALOG, () => cancelSession(sessionId)),
    );
  return [
    renderHeading(
      h("bdi", title),
      hasWriteScope() && [cancelButton, !session.parent_id && renderResumeButton(session)],
    ),
    title !== request.trim() &&
      h("details", h("summary.muted", "Full request"), renderLongText(request)),
  ];
}

const renderSummary = (session, durationText) =>
  renderProperties(
    ["Status", h("span", { role: "status" }, renderStatusBadge(session.status))],
    [session.ant ? "Ant" : "Agent", getAgentName(session)],
    [
      "Tasks",
      session.task_completion.total_tasks > 0 &&
        `${formatCount(session.task_completion.completed_tasks)} of ${formatCount(session.task_completion.total_tasks)}`,
    ],
    ["Time", durationText],
    ["Tokens", formatCount(session.token_usage.total_tokens)],
    ["Cost", formatUsd(session.token_usage.cost_usd)],
    ["Submitted", renderRelativeTime(session.created_at)],
    ["User", session.user_id],
    [
      "Batch",
      session.batch_id &&
        h(
          "a",
          { href: getBatchUrl(session.batch_id) },
          session.custom_id ? `Item ${session.custom_id}` : "Open",
        ),
    ],
    [
      "Schedule",
      session.schedule &&
        (caller.is_operator
          ? h("a", { href: getScheduleUrl(session.schedule) }, session.schedule)
          : session.schedule),
    ],
    [
      "Chat",
      session.thread_id &&
        session.user_id === getChatUserId() &&
        h("a", { href: getThreadUrl(session.thread_id) }, "Open"),
    ],
  );

function renderValidationReport(report) {
  if (!report) return null;
  const variant = report.passed ? "success" : "warning";
  const renderScore = ([name, value]) =>
    h(
      ".stack.compact",
      h(".row.space-between.nowrap", h("span.muted.truncate", name), h("strong", value.toFixed(2))),
      renderMeter([[variant, value]], 1, name),
    );
  const scores = [
    ["Overall", report.composite_score],
    ["Intent match", report.intent_match_score],
    ["Completeness", report.completeness_score],
    ["Coherence", report.coherence_score],
  ];
  return h(
    ".stack.scores",
    { role: "group", "aria-label": "Validation" },
    h(
      ".row",
      h("h3", "Validation"),
      h(`span.badge.${variant}`, report.passed ? "Passed" : "Did not pass"),
    ),
    h(".grid.narrow", scores.map(renderScore)),
    report.feedback && renderLongText(report.feedback, ".plain-text.muted"),
  );
}

const renderGraphPlaceholder = (status) =>
  h(
    "p.muted.placeholder",
    status === "queued"
      ? "Queued until a worker has capacity."
      : status === "running"
        ? "Starting…"
        : "The session ended before any step ran.",
  );

export async function renderSessionPage({ id: sessionId, params, signal }) {
  const runHistory = new RunHistory();
  let [session, selectedStep, renderTimer] = [null, null, null];

  function selectStep(step) {
    setUrlParams({ task: (selectedStep = step) });
    graph.selectStep(step);
    if (step) stepPanel.openStep(step);
  }
  const stepPanel = createStepPanel(sessionId, signal, () => {
    const step = selectedStep;
    selectStep(null);
    graph.focusStep(step);
  });
  const [graph, timeline, answerView, questionList] = [
    createGraph(selectStep),
    createTimeline(selectStep),
    createAnswerView(),
    createQuestionList(),
  ];
  const [
    headerSlot,
    summarySlot,
    errorSlot,
    inputFilesSlot,
    validationSlot,
    copySlot,
    placeholderSlot,
  ] = [
    renderHeader,
    renderSummary,
    renderErrorNotice,
    renderFileList,
    renderValidationReport,
    renderCopyButton,
    renderGraphPlaceholder,
  ].map((renderContent) => createSlot(renderContent));
  const answerSection = renderSection("Answer", copySlot, answerView, validationSlot);
  const handoffSection = createHandoffSection(sessionId, signal);
  const timelineSection = renderSection("Timeline", null, timeline);

  function renderSession() {
    renderTimer = null;
    // Fields are split between the slots, because a slot re-renders when any of its values change.
    const {
      session_id,
      request,
      status,
      error,
      budget,
      started_at,
      finished_at,
      tasks,
      ...summaryFields
    } = session;
    const elapsedSeconds = started_at && getElapsedSeconds(started_at, finished_at);
    const headerFields = {
      session_id,
      parent_id: summaryFields.parent_id,
      request,
      error,
      budget,
      finished_at,
    };
    headerSlot.update({ ...headerFields, status: finished_at && status });
    summarySlot.update(
      { ...summaryFields, status },
      started_at && formatDuration(finished_at ? elapsedSeconds : Math.ceil(elapsedSeconds)),
    );
    errorSlot.update({ status, error });
    inputFilesSlot.update(
      sessionId,
      session.files.filter((file) => !file.task_id),
    );
    questionList.update(getSessionQuestions(session));
    validationSlot.update(session.validation_report);
    copySlot.update(session.response);
    graph.update(session, runHistory);
    timeline.update(runHistory);
    placeholderSlot.update(status).hidden = !graph.hidden;
    [answerSection.hidden, timelineSection.hidden] = [answerView.hidden, !runHistory.runs.length];
  }
  // Renders are coalesced, because events arrive in bursts and are all replayed on page load.
  const scheduleRender = () =>
    (renderTimer ??= setTimeout(
      () => waitForPointerRelease().then(renderSession),
      100 + session.tasks.length / 10,
    ));

  await watchSession(sessionId, signal, {
    onSession(latestSession) {
      answerView.update((session = latestSession));
      scheduleRender();
    },
    onEvent(event) {
      runHistory.addEvent(event);
      handoffSection.handleEvent(event);
      if (selectedStep && (event.task_id ?? selectedStep) === selectedStep) stepPanel.refreshStep();
      scheduleRender();
    },
    onText(text) {
      answerView.setDraft(text);
      answerSection.hidden = answerView.hidden;
    },
  });
  const elapsedTimeInterval = setInterval(
    () => session.status === "running" && !document.hidden && scheduleRender(),
    1000,
  );
  signal.addEventListener("abort", () => clearInterval(elapsedTimeInterval));
  renderSession();
  // Deferred until the router has attached the panel to the document.
  if (params.task) setTimeout(() => signal.aborted || selectStep(params.task));
  return renderPage(
    session.parent_id
      ? renderBackLink(getSessionUrl(session.parent_id), "Parent session")
      : renderBackLink("#/sessions", "Sessions"),
    ...[headerSlot, summarySlot, inputFilesSlot, errorSlot, questionList, answerSection],
    renderSection(
      "Graph",
      h("span.hint", "Choose a task to see its calls"),
      graph,
      placeholderSlot,
    ),
    handoffSection,
    timelineSection,
    stepPanel,
  );
}
