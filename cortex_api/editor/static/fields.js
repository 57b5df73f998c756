// Renders any config field from its JSON Schema.

import { renderCheckButton } from "./checks.js";
import { renderCards, renderList, renderMap, renderRemoveButton } from "./collections.js";
import { isCheckbox, renderControl } from "./controls.js";
import { buildDetailsAttributes } from "./details-state.js";
import { h, renderInlineCode } from "./dom.js";
import { draft, findByPath, renderReactive } from "./draft.js";
import { createErrorHandler, renderErrorSlot } from "./errors.js";
import { getBasicKeys, supportsCheck } from "./field-metadata.js";
import { formatLabel } from "./labels.js";
import { isVariableNameField, renderKeyInput, renderReferencedVariables } from "./secrets.js";

const COLLECTION_RENDERERS = { cards: renderCards, list: renderList, map: renderMap };
// [button label, hint], by schema definition name.
const CHECK_LABELS = {
  ModelConfig: ["Try the model", "Sends one short request to the model."],
  ToolServer: ["Try the server", "Starts or connects to the server, and lists its tools."],
};

const renderHint = (field) => h(".hint", { id: `${field.id}-hint` }, renderInlineCode(field.schema.description));
const getLayoutDependencies = (field) => [field.kind, isCheckbox(field)];
const renderKeyName = (field) => h("span.key", { "aria-hidden": true }, field.key);

export function renderConfigField(field, label = formatLabel(field.key)) {
  return renderReactive(
    () => getLayoutDependencies(field),
    () => {
      if (field.kind === "section")
        return renderCollapsible(field.id, label, field, field.keys, [renderHint(field), renderFieldBody(field)]);
      if (field.kind in COLLECTION_RENDERERS)
        return h("fieldset.field", h("legend", label, renderKeyName(field)), renderHint(field), renderFieldBody(field));
      return renderLeafField(field, label);
    },
  );
}

/** Renders the contents of `field` without a section heading or legend. */
export function renderFieldBody(field) {
  return renderReactive(
    () => [field.kind, field.kind === "section" && [getBasicKeys(field), listUnknownKeys(field)]],
    () => {
      if (field.kind === "section") return renderSection(field);
      if (field.kind in COLLECTION_RENDERERS)
        return h(".stack.compact", renderErrorSlot(field), COLLECTION_RENDERERS[field.kind](field));
      return renderLeafField(field, formatLabel(field.key));
    },
  );
}

function renderLeafField(field, labelText) {
  const [errorElement, runAction] = createErrorHandler();
  const [control, label] = [renderControl(field, runAction), h("label", { for: field.id }, labelText)];
  const getLockReason = () => findByPath(draft.locks, field.path);
  const lockNotice = renderReactive(
    getLockReason,
    () => getLockReason() && h("p.hint.lock", h("span.badge.warning", "Locked"), " ", getLockReason()),
  );
  if (isVariableNameField(field)) {
    const variableNameDetails = h(
      "details.variable-name",
      h("summary.hint", "Use another variable"),
      h(".field", label, control, renderHint(field)),
    );
    return h(
      ".field",
      renderKeyInput(field, formatLabel(field.key.replace(/_env_var$/, ""))),
      renderErrorSlot(field),
      lockNotice,
      variableNameDetails,
      errorElement,
    );
  }
  const labelledControl = isCheckbox(field)
    ? h(".row", control, label, renderKeyName(field))
    : [h(".row", label, renderKeyName(field)), control];
  return h(
    ".field",
    labelledControl,
    renderErrorSlot(field),
    errorElement,
    lockNotice,
    renderHint(field),
    renderReferencedVariables(field),
  );
}

const listUnknownKeys = (field) => Object.keys(field.value ?? {}).filter((key) => !field.keys.includes(key));

/** Renders the keys of `field` that the schema does not define, such as misspelled ones. */
export const renderUnknownKeys = (field) =>
  renderReactive(
    () => listUnknownKeys(field),
    () =>
      listUnknownKeys(field).map((key) => {
        const unknownField = field.getChild(key);
        return h(
          ".field.unknown-key",
          h(
            ".row.space-between",
            h("code", key),
            renderRemoveButton(key, () => unknownField.setValue(null)),
          ),
          renderErrorSlot(unknownField),
        );
      }),
  );

function renderSection(field) {
  const basicKeys = getBasicKeys(field);
  const visibleKeys = [
    ...basicKeys,
    ...field.keys.filter((key) => !basicKeys.includes(key) && field.getChild(key).value !== null),
  ];
  const collapsedKeys = field.keys.filter((key) => !visibleKeys.includes(key));
  const renderChildren = (keys) => keys.map((key) => renderConfigField(field.getChild(key)));
  return h(
    ".stack.section",
    renderErrorSlot(field),
    renderUnknownKeys(field),
    renderChildren(visibleKeys),
    supportsCheck(field) && renderCheckButton(field.path, ...CHECK_LABELS[field.schema.name]),
    collapsedKeys.length > 0 &&
      renderCollapsible(`${field.id}-more`, "More settings", field, collapsedKeys, renderChildren(collapsedKeys)),
  );
}

function renderCollapsible(id, label, field, keys, children) {
  const countSetKeys = () => keys.filter((key) => field.getChild(key).value !== null).length;
  const countBadge = renderReactive(
    countSetKeys,
    () => countSetKeys() > 0 && h("span.badge.neutral", `${countSetKeys()} set`),
    h("span"),
  );
  return h(
    "details.collapsible",
    buildDetailsAttributes(id, id === field.id && supportsCheck(field)),
    h("summary", label, countBadge),
    h(".stack", children),
  );
}
