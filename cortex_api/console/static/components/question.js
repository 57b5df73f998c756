// Cards for questions, approvals, tool forms and external tasks, each with its response form.

import { path, sendMutation } from "../app/api.js";
import { hasWriteScope } from "../app/caller.js";
import { h, renderField, renderNotice } from "../dom.js";
import { renderForm } from "./actions.js";
import { renderRelativeTime } from "./format.js";
import { createKeyedList, createSlot } from "./rendering.js";
import { createSchemaFields } from "./schema-fields.js";
import { renderMeter, renderStatusBadge } from "./status.js";
import { renderArguments, renderLongText } from "./text.js";

const APPROVE_DELAY_MS = 700;

const sendAnswer = ({ session_id, clarification_id }, answer) =>
  sendMutation(path`/sessions/${session_id}/answers`, { json: { clarification_id, answer } });

function renderQuestionForm(question) {
  const textarea = h("textarea.grow", { rows: 1, required: true, "aria-label": "Your answer" });
  textarea.placeholder = question.options.length ? "Or write your own answer" : "Your answer";
  const renderOption = (value) => h("button", { value, formnovalidate: true }, value);
  return renderForm(
    (button) => sendAnswer(question, button.value || textarea.value),
    question.options.length > 0 && h(".row", question.options.map(renderOption)),
    h(".row", textarea, h("button.primary", "Answer")),
  );
}

const renderApprovalForm = (question) =>
  renderForm(
    (button) => sendAnswer(question, button.value),
    h(
      ".row",
      h("button.primary", { value: "approve" }, "Approve"),
      h("button.danger", { value: "deny" }, "Deny"),
    ),
  );

function renderToolForm(question) {
  const { fields, readValues } = createSchemaFields(question.form);
  return renderForm(
    async (button) => sendAnswer(question, button.value || JSON.stringify(readValues())),
    fields,
    h(
      ".row",
      h("button.primary", "Send"),
      h("button", { value: "decline", formnovalidate: true }, "Decline"),
    ),
  );
}

function renderExternalTaskForm({ session_id, task_id }) {
  const textarea = h("textarea", { rows: 2, required: true });
  async function sendReport({ value: status }) {
    const json = { status, [status === "done" ? "evidence" : "message"]: textarea.value };
    await sendMutation(path`/sessions/${session_id}/tasks/${task_id}/reports`, { json });
    textarea.value = "";
  }
  const otherStatuses = [
    ["progress", "Add a note"],
    ["blocked", "Blocked"],
    ["failed", "Cannot be done"],
  ];
  return renderForm(
    sendReport,
    renderField(
      "Result or note",
      textarea,
      "If you select Done, this text becomes the task's output.",
    ),
    h(
      ".row",
      h("button.primary", { value: "done" }, "Done"),
      otherStatuses.map(([value, label]) => h("button", { value }, label)),
    ),
  );
}

const QUESTION_KINDS = {
  question: ["Question", renderQuestionForm],
  approval: ["Approval", renderApprovalForm],
  form: ["Form", renderToolForm],
  external: ["External task", renderExternalTaskForm],
};

const renderTaskState = ({ owner, due_at, progress, note, blocked }) => [
  (owner || due_at) &&
    h(
      ".row.muted",
      blocked && renderStatusBadge("blocked"),
      due_at && new Date(due_at) < Date.now() && renderStatusBadge("overdue"),
      owner && h("span", `For ${owner}`),
      due_at && h("span", "Due ", renderRelativeTime(due_at)),
    ),
  progress > 0 && renderMeter([["info", progress]], 100, `${progress}% done`),
  note && renderNotice("neutral", renderLongText(note, ".plain-text")),
];

function createQuestionCard(question, renderMetadata) {
  const [kindLabel, renderResponseForm] = QUESTION_KINDS[question.kind];
  const { kind, arguments: argumentValues } = question;
  const stateSlot = createSlot(renderTaskState);
  const element = h(
    "article.card.stack.question",
    { "aria-label": `${kindLabel} from ${question.task_id}` },
    h(
      ".row.space-between",
      h(
        ".row",
        h("span.badge.warning", kindLabel),
        !question.task_id.startsWith("@") && h("span.mono.muted", question.task_id),
      ),
      renderMetadata?.(question),
    ),
    renderLongText(question.question, ".plain-text.question-text"),
    kind === "approval" && renderArguments(argumentValues),
    kind === "external" &&
      argumentValues &&
      h("details", h("summary.muted", "Inputs"), renderArguments(argumentValues)),
    stateSlot,
    hasWriteScope()
      ? renderResponseForm(question)
      : h("p.muted", "Answering needs the write scope."),
  );
  element.update = (latestQuestion) => stateSlot.update(latestQuestion);
  element.update(question);
  return element;
}

/**
 * `update(questions)` takes clarifications that each include their `session_id`. The optional
 * `renderMetadata(question)` adds content to each card's header.
 */
export function createQuestionList(renderMetadata) {
  const getQuestionId = (question) => question.clarification_id;
  const element = createKeyedList(h(".stack.questions"), getQuestionId, (question) =>
    createQuestionCard(question, renderMetadata),
  );
  const { update: updateCards } = element;
  let [questionIds, enableTimer] = [null, null];
  const setApproveDisabled = (isDisabled) =>
    element
      .querySelectorAll("button[value=approve]")
      .forEach((button) => (button.disabled = isDisabled));
  // Adding or removing a card shifts the layout, so a click could approve the wrong card.
  // The Approve buttons are therefore disabled for APPROVE_DELAY_MS.
  element.update = (questions) => {
    const previousIds = questionIds;
    questionIds = String(questions.map(getQuestionId));
    updateCards(questions);
    if (previousIds === null || previousIds === questionIds) return element;
    setApproveDisabled(true);
    clearTimeout(enableTimer);
    enableTimer = setTimeout(setApproveDisabled, APPROVE_DELAY_MS, false);
    return element;
  };
  return element;
}

export const getSessionQuestions = ({ session_id, clarifications }) =>
  clarifications.map((clarification) => ({ ...clarification, session_id }));
