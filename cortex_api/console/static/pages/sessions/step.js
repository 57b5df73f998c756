// The step detail panel: instruction, output, tokens, cost, and each model and tool call.

import { getJson, path } from "../../app/api.js";
import { startPolling } from "../../app/polling.js";
import {
  formatCount,
  formatLabel,
  formatPlural,
  formatStepDuration,
  formatUsd,
  truncateText,
} from "../../components/format.js";
import { renderIcon } from "../../components/icons.js";
import { renderProperties } from "../../components/layout.js";
import { createMarkdownView } from "../../components/markdown.js";
import { createKeyedList, createSlot } from "../../components/rendering.js";
import { renderErrorNotice, renderStatusBadge } from "../../components/status.js";
import { renderArguments, renderLongText } from "../../components/text.js";
import { h, renderNotice, setChildren } from "../../dom.js";
import { getStepLabel } from "./runs.js";

const renderSubsection = (title, ...children) =>
  h("section.stack.compact", { "aria-label": title }, h("h3", title), children);

/** Returns [kindLabel, name, hint, renderDetails]. `renderDetails` runs when `call` is expanded. */
function describeCall(call) {
  if (call.kind === "model") {
    const [, model, promptTokens, completionTokens, costUsd] = call.spend;
    const renderToolCall = (toolCall) => [
      h("p.hint", "Calls ", h("code", toolCall.name)),
      renderLongText(toolCall.arguments),
    ];
    const usageText = `${formatCount(promptTokens)} in, ${formatCount(completionTokens)} out · ${formatUsd(costUsd)}`;
    return [
      "Model",
      model,
      call.finish_reason === "unanswered" ? `Unanswered, estimated: ${usageText}` : usageText,
      () => [call.text && renderLongText(call.text), call.tool_calls.map(renderToolCall)],
    ];
  }
  if (call.kind === "tool") {
    const renderDetails = () => [
      renderArguments(call.arguments),
      h("p.hint", call.is_error ? "Error" : "Result"),
      renderLongText(call.text),
    ];
    return [
      "Tool",
      call.tool,
      call.is_error ? renderStatusBadge("failed") : formatPlural(call.text.length, "character"),
      renderDetails,
    ];
  }
  if (call.kind === "answer")
    return ["Person", truncateText(call.text), "", () => renderLongText(call.text)];
  return [
    formatLabel(call.kind),
    call.text ?? "",
    "",
    () => renderLongText(JSON.stringify(call, null, 2)),
  ];
}

function renderCall({ call }) {
  const [kindLabel, name, hint, renderDetails] = describeCall(call);
  const body = h(".stack.compact");
  const summary = h(
    "summary",
    h("strong", kindLabel),
    h("span.truncate.grow.mono", name),
    h("span.hint", hint),
  );
  return h(
    "details.call",
    { ontoggle: () => body.firstChild || setChildren(body, renderDetails()) },
    summary,
    body,
  );
}

const renderStepSummary = (step) => [
  renderProperties(
    ["Status", renderStatusBadge(step.status)],
    ["Type", step.type],
    ["Duration", formatStepDuration(step)],
    ["Tokens", formatCount(step.token_usage.total_tokens)],
    ["Cost", formatUsd(step.token_usage.cost_usd)],
    ["Attempts", step.attempts],
    ["Rescues", step.rescues || null],
    ["Worker", step.worker_id && h("span.mono", step.worker_id)],
    ["Depends on", truncateText(step.depends_on.join(", "), 400)],
  ),
  renderErrorNotice(step),
  step.instruction &&
    renderSubsection("Instruction", renderLongText(step.instruction, ".plain-text")),
];

const renderOutput = (text) =>
  text !== null &&
  renderSubsection(
    "Output",
    /^\s*[[{<]/.test(text) ? renderLongText(text) : createMarkdownView(text),
  );

/**
 * Returns a side panel, which is modal on narrow screens. `openStep(stepId)` may be called while
 * the panel is open, to switch to another step.
 */
export function createStepPanel(sessionId, signal, onClose) {
  const closeButton = h(
    "button.tertiary.square",
    { "aria-label": "Close", onclick: () => panel.close() },
    renderIcon("close"),
  );
  const [title, body] = [h("h2.truncate"), h(".stack")];
  const panel = h(
    "dialog.panel",
    h(".stack", h(".row.space-between.nowrap", title, closeButton), body),
  );
  let [pollController, requestPoll] = [new AbortController(), null];
  panel.addEventListener("close", () => {
    pollController.abort();
    onClose();
  });
  addEventListener("keydown", ({ key }) => key === "Escape" && panel.close(), { signal });

  panel.openStep = async (stepId) => {
    pollController.abort();
    const pollSignal = AbortSignal.any([signal, (pollController = new AbortController()).signal]);
    panel.ariaLabel = title.textContent = getStepLabel(stepId);
    const [summarySlot, outputSlot, callList] = [
      createSlot(renderStepSummary),
      createSlot(renderOutput),
      createKeyedList(h(".calls"), (entry) => entry.index, renderCall),
    ];
    const emptyMessage = h("p.muted", { hidden: true }, "This step has made no calls.");
    setChildren(body, summarySlot, outputSlot, renderSubsection("Calls", callList, emptyMessage));
    if (!panel.open) matchMedia("(min-width: 75rem)").matches ? panel.show() : panel.showModal();
    async function loadStep() {
      const { calls, output, ...step } = await getJson(
        path`/sessions/${sessionId}/tasks/${stepId}`,
      );
      // A "started" journal entry is only a marker that guards against repeating a side effect.
      const visibleCalls = calls.filter(({ call }) => call.kind !== "started");
      summarySlot.update(step);
      outputSlot.update(stepId.startsWith("@") ? null : output);
      callList.update(visibleCalls.map((entry, index) => ({ ...entry, index })));
      emptyMessage.hidden = visibleCalls.length > 0;
    }
    requestPoll = await startPolling(pollSignal, 15_000, loadStep).catch((error) => {
      if (error.status === undefined) throw error;
      if (!pollSignal.aborted) setChildren(body, renderNotice("error", error.message));
    });
  };
  panel.refreshStep = () => requestPoll?.();
  return panel;
}
