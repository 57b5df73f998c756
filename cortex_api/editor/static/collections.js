// Renders lists and maps. A scalar entry is a row, and an object entry is a card.

import { renderControl } from "./controls.js";
import { buildDetailsAttributes, expandAncestors } from "./details-state.js";
import { h } from "./dom.js";
import { renderReactive } from "./draft.js";
import { createErrorHandler, renderErrorSlot } from "./errors.js";
import { getEntryLabel, parseToolServer } from "./field-metadata.js";
import { renderFieldBody } from "./fields.js";
import { formatLabel } from "./labels.js";
import { renderReferencedVariables } from "./secrets.js";

const MAX_EXPANDED_CARDS = 2; // In a larger collection, every card is initially collapsed.

const isList = (field) => field.schema.type === "array";
const listEntryKeys = (field) => (isList(field) ? [...(field.value ?? []).keys()] : Object.keys(field.value ?? {}));
const renderEntries = (field, render) =>
  renderReactive(
    () => [listEntryKeys(field), field.value === null],
    () => render(listEntryKeys(field)),
  );

export function renderRemoveButton(entryName, removeEntry) {
  const [errorElement, runAction] = createErrorHandler();
  async function onclick({ currentTarget: button }) {
    if (button.ariaDisabled) return; // A second click would remove the entry that moves to this index.
    const container = button.closest("fieldset, main");
    button.ariaDisabled = "true";
    if (await runAction(removeEntry)) Object.assign(container, { tabIndex: -1 }).focus({ preventScroll: true });
    button.ariaDisabled = null;
  }
  return [
    h("button.tertiary", { type: "button", "aria-label": `Remove ${entryName}`, onclick }, "Remove"),
    errorElement,
  ];
}

function renderRow(parent, field, name, isNew) {
  const [errorElement, runAction] = createErrorHandler();
  const label = h(isList(parent) ? "label.visually-hidden" : "label.mono", { for: field.id }, name);
  const inputRow = h(
    ".input-row",
    label,
    renderControl(field, runAction),
    !isNew && renderRemoveButton(name, () => field.removeFrom(parent)),
  );
  return h(".field", inputRow, renderErrorSlot(field), errorElement, renderReferencedVariables(field));
}

/** Shows the default items of an unset list. The button copies them into the draft, where they can be edited. */
function renderDefaultList(field) {
  const [errorElement, runAction] = createErrorHandler();
  const items = field.schema.default.map((item) =>
    item.name ? { name: item.name, description: item.description } : item,
  );
  const button = h("button", { type: "button", onclick: () => runAction(() => field.setValue(items)) }, "Change");
  return [
    h(
      ".row",
      h("span.muted", "By default:"),
      items.map((item) => h("code", item.name ?? item)),
      button,
    ),
    errorElement,
  ];
}

/** Shows an empty list whose meaning differs from an unset list. Only its button restores the default. */
function renderEmptyList(field) {
  const [errorElement, runAction] = createErrorHandler();
  const label = `Use the default for ${formatLabel(field.key)}`;
  const button = h(
    "button",
    { type: "button", "aria-label": label, onclick: () => runAction(() => field.setValue(null)) },
    "Use the default",
  );
  return [h(".row", h("span.muted", "None."), button), errorElement];
}

const usesDefaultItems = (field) => field.value === null && field.schema.default?.length > 0;

export const renderList = (field) =>
  renderEntries(field, (indexes) => {
    if (usesDefaultItems(field)) return renderDefaultList(field);
    const label = formatLabel(field.key);
    const newEntry = Object.assign(field.getChild(indexes.length), { placeholder: "Add an item…" });
    const isExplicitlyEmpty = field.hasImplicitItems && field.value?.length === 0;
    const rows = isExplicitlyEmpty
      ? renderEmptyList(field)
      : indexes.map((index) => renderRow(field, field.getChild(index), `${label} ${index + 1}`));
    return [rows, renderRow(field, newEntry, `Add to ${label}`, true)];
  });

export function renderMap(field) {
  const rows = renderEntries(field, (keys) => keys.map((key) => renderRow(field, field.getChild(key), key)));
  return [rows, renderAddForm(field, "Add", ["Name", "Value"], (name, value) => [name, value])];
}

export function renderCards(field) {
  const entryLabel = getEntryLabel(field.getChild(0));
  function renderCard(entryKey) {
    const entry = field.getChild(entryKey);
    const getTitle = () =>
      String(isList(field) ? (entry.value?.name ?? entry.value?.id ?? `Item ${entryKey + 1}`) : entryKey);
    const getSubtitle = () =>
      ["description", "url", "command", "model", "cron"].map((key) => entry.value?.[key]).find(Boolean);
    const summary = renderReactive(
      () => [getTitle(), getSubtitle()],
      () => [h("h2", getTitle()), h("span.muted", String(getSubtitle() ?? ""))],
      h("summary"),
    );
    const details = h(
      "details",
      buildDetailsAttributes(`${field.id}${getTitle()}`, listEntryKeys(field).length <= MAX_EXPANDED_CARDS),
      summary,
      renderFieldBody(entry),
    );
    return h(
      "section.card.entry",
      details,
      renderReactive(getTitle, () => renderRemoveButton(getTitle(), () => entry.removeFrom(field))),
    );
  }
  const cards = renderEntries(field, (entryKeys) =>
    usesDefaultItems(field) ? renderDefaultList(field) : entryKeys.map(renderCard),
  );
  const inputLabels = entryLabel === "tool server" ? ["Name", "Command or address"] : ["Name"];
  const buildEntry = (name, commandOrUrl) =>
    isList(field)
      ? [listEntryKeys(field).length, { [field.getChild(0).keys[0]]: name }]
      : [name, commandOrUrl ? parseToolServer(commandOrUrl) : {}];
  return h(".stack", cards, h(".card.add-entry", renderAddForm(field, `Add ${entryLabel}`, inputLabels, buildEntry)));
}

const PLACEHOLDERS = { "Command or address": "mcp-server-git, or https://…" };

/** `buildEntry` receives one value per label in `inputLabels`, and returns the new entry as [key, value]. */
function renderAddForm(field, buttonLabel, inputLabels, buildEntry) {
  const [errorElement, runAction] = createErrorHandler();
  const inputs = inputLabels.map((label) =>
    h("input", {
      required: true,
      pattern: ".*\\S.*",
      autocomplete: "off",
      autocapitalize: "off",
      spellcheck: "false",
      placeholder: PLACEHOLDERS[label],
    }),
  );
  let isAdding = false;
  async function addEntry(shouldMoveFocus) {
    const [entryKey, value] = buildEntry(...inputs.map((input) => input.value.trim()));
    if (listEntryKeys(field).includes(entryKey)) throw new Error(`An entry named ${entryKey} already exists.`);
    isAdding = true;
    await field
      .getChild(entryKey)
      .setValue(value)
      .finally(() => (isAdding = false));
    form.reset();
    const entryErrorSlot = document.getElementById(`${field.getChild(entryKey).id}-errors`);
    expandAncestors(entryErrorSlot);
    if (shouldMoveFocus)
      (field.kind === "cards" ? entryErrorSlot.parentElement.querySelector("input, select") : inputs[0]).focus();
  }
  function onsubmit(event) {
    event.preventDefault();
    if (!isAdding) runAction(() => addEntry(true));
  }
  // A complete form is submitted when it loses focus, consistent with the other controls.
  function onfocusout({ relatedTarget }) {
    const hasLostFocus = document.hasFocus() && !form.contains(relatedTarget);
    if (hasLostFocus && !isAdding && form.matches(":valid")) runAction(addEntry);
  }
  const labelledInputs = inputLabels.map((label, index) => h("label.field", h("span.hint", label), inputs[index]));
  const form = h(
    "form.add-form",
    { onsubmit, onfocusout, "aria-label": `${buttonLabel}: ${formatLabel(field.key)}` },
    h(".input-row", labelledInputs, h("button", buttonLabel)),
    errorElement,
  );
  return form;
}
