// The pages of `cortex setup`: a wizard for the config keys that a first agent needs.

import { h } from "./dom.js";
import { getValue, renderReactive, saveDraft, waitForRequests } from "./draft.js";
import { createErrorHandler, focusFirstError } from "./errors.js";
import { FieldReference } from "./field-reference.js";
import { renderConfigField, renderFieldBody } from "./fields.js";
import { listBlockingErrors, renderReview } from "./review.js";

const getField = (...path) => FieldReference.root.getChild(...path);
const renderCard = (...children) => h(".card.stack", children);
const renderIf = (predicate, render) => renderReactive(predicate, () => predicate() && render());
const hasCodeTaskType = () =>
  Object.values(getValue(["task_types"]) ?? {}).some((taskType) =>
    ["code_exec", "bash"].includes(taskType?.capability_hint),
  );

const STEPS = {
  agent: {
    name: "Agent",
    title: "Describe your agent",
    description: "Enter a name and a one-sentence description. No file is written until the last step.",
    renderBody: () =>
      renderCard(["name", "description", "interaction_mode"].map((key) => renderConfigField(getField("agent", key)))),
  },
  model: {
    name: "Model",
    title: "Choose a model",
    description:
      "The model plans, runs the tasks and writes the answer. Its API key is stored in .env, not in the config.",
    renderBody: () => renderCard(renderFieldBody(getField("llm_access", "default"))),
  },
  tools: {
    name: "Tools",
    title: "Connect tool servers",
    description: "Tasks can call the tools of any MCP server. Tool servers are optional.",
    renderBody: () => renderFieldBody(getField("tool_servers")),
  },
  tasks: {
    name: "Tasks",
    title: "Define task types",
    description: "The planner splits each request into tasks of these types. Independent tasks run in parallel.",
    renderBody: () => [
      renderFieldBody(getField("task_types")),
      renderIf(hasCodeTaskType, () =>
        renderCard(renderConfigField(getField("code_sandbox", "enabled"), "Enable the sandbox")),
      ),
    ],
  },
  storage: {
    name: "Storage",
    title: "Configure storage",
    description: "Sessions are stored in SQLite, which needs no server. The defaults suit most agents.",
    renderBody: () =>
      renderCard(
        renderConfigField(getField("storage", "base_path")),
        renderConfigField(getField("history", "retention_days")),
        renderConfigField(getField("history", "encryption_enabled")),
        renderIf(
          () => getValue(["history", "encryption_enabled"]),
          () => renderConfigField(getField("history", "encryption_key_env_var")),
        ),
      ),
  },
  review: {
    name: "Review",
    title: "Review and save",
    description: "Review the changes. No file has been written yet.",
    renderBody: renderReview,
  },
};
const STEP_KEYS = Object.keys(STEPS);

export function buildWizardPage(requestedKey) {
  const stepIndex = Math.max(0, STEP_KEYS.indexOf(requestedKey));
  const [step, nextKey] = [STEPS[STEP_KEYS[stepIndex]], STEP_KEYS[stepIndex + 1]];
  const [errorElement, runAction] = createErrorHandler();
  async function onclick() {
    await waitForRequests();
    await new Promise((resolve) => setTimeout(resolve)); // Yield, so that a rejected request's error is rendered.
    if (nextKey ? !focusFirstError() : await runAction(saveDraft))
      location.hash = nextKey ? `#/setup/${nextKey}` : "#/saved";
  }
  const renderLink = (key, index) =>
    h(
      "a",
      { href: `#/setup/${key}`, "aria-current": index === stepIndex ? "step" : null },
      h("span.step", String(index + 1)),
      h("span.name", STEPS[key].name),
    );
  const renderNextButton = () =>
    h(
      "button.primary",
      { onclick, disabled: !nextKey && listBlockingErrors().length > 0 },
      nextKey ? "Continue" : "Save",
    );
  return {
    ...step,
    nav: h("nav.steps", { "aria-label": "Steps" }, STEP_KEYS.map(renderLink)),
    modeLink: h("a", { href: "#/settings" }, "All settings"),
    actions: [
      stepIndex > 0 ? h("a.button", { href: `#/setup/${STEP_KEYS[stepIndex - 1]}` }, "Back") : h("span"),
      errorElement,
      renderReactive(() => !nextKey && listBlockingErrors().length, renderNextButton),
    ],
  };
}
