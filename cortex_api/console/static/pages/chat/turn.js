// One chat turn: the request, its progress, open questions and the answer.

import { hasWriteScope } from "../../app/caller.js";
import { getSessionUrl } from "../../app/urls.js";
import { getAgentName } from "../../components/agents.js";
import { createAnswerView, renderCopyButton, renderResumeButton } from "../../components/answer.js";
import { renderFileList } from "../../components/files.js";
import { formatCompact, formatDuration, formatPlural, formatUsd } from "../../components/format.js";
import { createQuestionList, getSessionQuestions } from "../../components/question.js";
import { createSlot } from "../../components/rendering.js";
import { getStatusVariant, renderErrorNotice, renderStatusIcon } from "../../components/status.js";
import { renderLongText } from "../../components/text.js";
import { h } from "../../dom.js";

function describeProgress({ status, tasks, task_completion: { completed_tasks, total_tasks } }) {
  if (status === "queued") return "Queued until a worker has capacity.";
  if (status === "waiting") return "Waiting for an answer.";
  if (!total_tasks) return "Planning…";
  if (tasks.every((task) => task.finished_at)) return "Writing and checking the answer…";
  const runningTaskIds = tasks
    .filter((task) => task.status === "running")
    .slice(0, 3)
    .map((task) => task.id);
  return `${completed_tasks} of ${formatPlural(total_tasks, "task")} done${runningTaskIds.length ? `. Working on ${runningTaskIds.join(", ")}…` : "."}`;
}

function renderFooter(session) {
  const { token_usage: usage, validation_report: report, duration_seconds: seconds } = session;
  const metadata = [
    getAgentName(session),
    seconds !== null && formatDuration(seconds),
    usage.cost_usd === null
      ? `${formatCompact(usage.total_tokens)} tokens`
      : formatUsd(usage.cost_usd),
    report && `score ${report.composite_score.toFixed(2)}`,
  ];
  return [
    renderErrorNotice(session),
    h(
      ".row.hint",
      hasWriteScope() && renderResumeButton(session),
      h("span", metadata.filter(Boolean).join(" · ")),
      h("a", { href: getSessionUrl(session.session_id) }, "See the graph"),
      renderCopyButton(session.response),
    ),
  ];
}

export function createTurnView(initialSession) {
  const { session_id: sessionId, request, files } = initialSession;
  const [answerView, questionList, footerSlot] = [
    createAnswerView(),
    createQuestionList(),
    createSlot((session) => session && renderFooter(session)),
  ];
  const progressSlot = createSlot(
    (status, description) =>
      description && [
        h(`span.${getStatusVariant(status)}`, renderStatusIcon(status)),
        h("span.grow", description),
        h("a", { href: getSessionUrl(sessionId) }, "Watch"),
      ],
    ".row.nowrap.turn-progress",
  );
  progressSlot.role = "status";
  const element = h(
    "article.stack.turn",
    h(
      ".stack.compact.user-message",
      renderLongText(request, ".plain-text.bubble"),
      renderFileList(
        sessionId,
        files.filter((file) => !file.task_id),
      ),
    ),
    ...[answerView, questionList, progressSlot, footerSlot],
  );
  element.update = (session) => {
    answerView.update(session);
    questionList.update(getSessionQuestions(session));
    progressSlot.update(session.status, !session.finished_at && describeProgress(session));
    footerSlot.update(session.finished_at && session);
    return element;
  };
  element.setDraft = answerView.setDraft;
  return element.update(initialSession);
}
