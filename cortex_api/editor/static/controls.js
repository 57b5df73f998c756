// Renders the form control for one value. A control submits its value on the `change` event, and shows
// the draft's value whenever it has no unsubmitted input.

import { h } from "./dom.js";
import { draft, findByPath, renderReactive, submitEdit, watchDraft } from "./draft.js";
import { getChoices, getSuggestions, isLongText, shouldClearModel } from "./field-metadata.js";

const CUSTOM_OPTION_VALUE = "\0";
const NUMBER_PATTERN = /^-?(0|[1-9]\d{0,14})(\.\d+)?$/;

const formatValue = (field) => findByPath(draft.spellings, field.path) ?? String(field.value ?? "");
const formatDefault = (field) => findByPath(draft.keys, field.path) ?? String(field.schema.default ?? "");

/** Converts `text` to the schema's type. Other text, such as ${PORT}, stays a string for the server to validate. */
function parseValue(text, { schema, isRequired }) {
  if (["integer", "number"].includes(schema.type) && NUMBER_PATTERN.test(text)) return Number(text);
  if (schema.type === "boolean" && ["true", "false"].includes(text)) return text === "true";
  // Null deletes the key. A required string becomes "" instead, so that its line stays in the file.
  return text || (isRequired && schema.type === "string" ? "" : null);
}

function bindControl(control, field, runAction, { getDisplayValue, submitValue, property = "value" }) {
  let isDirty = false;
  let pendingRequestCount = 0;
  Object.assign(control, { id: field.id, required: field.isRequired && control.type !== "checkbox" });
  control.setAttribute("aria-describedby", `${field.id}-hint ${field.id}-errors`);
  control.addEventListener("input", () => (isDirty = true));
  control.addEventListener("change", async () => {
    isDirty = false;
    pendingRequestCount++;
    const isAccepted = await runAction(submitValue);
    pendingRequestCount--;
    // Rejected text stays in the control, so that the user can correct it.
    isDirty ||= !isAccepted && !control.matches("select, [type=checkbox]");
    updateControl();
  });
  function updateControl() {
    control.disabled = Boolean(findByPath(draft.locks, field.path)) || "const" in field.schema;
    if ("placeholder" in control)
      control.placeholder = field.placeholder ?? (field.kind === "json" ? "JSON" : formatDefault(field));
    if (!isDirty && !pendingRequestCount && control[property] !== getDisplayValue())
      control[property] = getDisplayValue();
  }
  return watchDraft(control, updateControl);
}

function renderTextInput(field, runAction) {
  const isMultiline = isLongText(field) || formatValue(field).includes("\n");
  const control = isMultiline
    ? h("textarea", { rows: 2 })
    : h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false" });
  if (["integer", "number"].includes(field.schema.type)) control.classList.add("numeric-input");
  bindControl(control, field, runAction, {
    getDisplayValue: () => formatValue(field),
    submitValue: () => field.setValue(parseValue(control.value.trim(), field)),
  });
  if (!getSuggestions(field)) return control;
  control.setAttribute("list", `${field.id}-list`);
  const renderOptions = () => getSuggestions(field).map((value) => h("option", { value }));
  return [
    control,
    renderReactive(() => getSuggestions(field), renderOptions, h("datalist", { id: `${field.id}-list` })),
  ];
}

function renderSelect(field, runAction) {
  const listOptionValues = () =>
    [...new Set([...(field.schema.enum ?? getChoices(field)).map(String), formatValue(field)])].filter(Boolean);
  const control = h("select");
  const unsetLabel = field.placeholder ?? (formatDefault(field) ? `Default (${formatDefault(field)})` : "Not set");
  const renderOptions = () => [
    h("option", { value: "" }, unsetLabel),
    listOptionValues().map((value) => h("option", { value }, value)),
    !field.schema.enum && h("option", { value: CUSTOM_OPTION_VALUE }, "Other…"),
  ];
  async function submitValue() {
    const { value } = control;
    if (value === CUSTOM_OPTION_VALUE) {
      control.replaceWith(renderTextInput(field, runAction));
      return document.getElementById(field.id).select();
    }
    const isModelUnsupported = shouldClearModel(field, value);
    await Promise.all([
      field.setValue(parseValue(value, field)),
      isModelUnsupported && submitEdit(field.path.with(-1, "model"), ""),
    ]);
  }
  return bindControl(renderReactive(listOptionValues, renderOptions, control), field, runAction, {
    getDisplayValue: () => formatValue(field),
    submitValue,
  });
}

function renderJsonInput(field, runAction) {
  const control = h("textarea.mono", { rows: 3, spellcheck: "false" });
  const getDisplayValue = () => (field.value === null ? "" : JSON.stringify(field.value, null, 2));
  function parseInput() {
    try {
      return JSON.parse(control.value.trim() || "null");
    } catch (error) {
      throw new Error(`Invalid JSON, so the value was not applied. ${error.message}`);
    }
  }
  return bindControl(control, field, runAction, { getDisplayValue, submitValue: () => field.setValue(parseInput()) });
}

function renderCheckbox(field, runAction) {
  const control = h("input", { type: "checkbox" });
  const getDisplayValue = () => field.value ?? field.schema.default;
  return bindControl(control, field, runAction, {
    getDisplayValue,
    submitValue: () => field.setValue(control.checked),
    property: "checked",
  });
}

export const isCheckbox = (field) =>
  field.schema.type === "boolean" &&
  typeof field.schema.default === "boolean" &&
  typeof (field.value ?? true) === "boolean";

export function renderControl(field, runAction) {
  if (field.kind === "json") return renderJsonInput(field, runAction);
  if (isCheckbox(field)) return renderCheckbox(field, runAction);
  if (field.schema.type === "boolean") field.schema.enum = [true, false];
  return (field.schema.enum || getChoices(field) ? renderSelect : renderTextInput)(field, runAction);
}
