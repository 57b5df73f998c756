// The pages of `cortex config-ui`: one for each top-level section of the schema, and the review.

import { formatPlural } from "./components/format.js";
import { h, renderInlineCode } from "./dom.js";
import { discardDraft, draft, hasPathPrefix, renderReactive, saveDraft } from "./draft.js";
import { createErrorHandler } from "./errors.js";
import { FieldReference } from "./field-reference.js";
import { renderFieldBody, renderUnknownKeys } from "./fields.js";
import { formatLabel } from "./labels.js";
import { listBlockingErrors, renderReview } from "./review.js";

const countSectionErrors = (key) => listBlockingErrors().filter(({ where: path }) => hasPathPrefix(path, [key])).length;

function renderNavigation(currentKey) {
  const { keys } = FieldReference.root;
  const renderErrorCount = (key) =>
    renderReactive(
      () => countSectionErrors(key),
      () => countSectionErrors(key) > 0 && h("span.badge.error", String(countSectionErrors(key))),
    );
  const renderLink = (key) =>
    h(
      "a",
      { href: `#/settings/${key}`, "aria-current": key === currentKey ? "page" : null },
      formatLabel(key),
      renderErrorCount(key),
    );
  const onchange = ({ target }) => (location.hash = `#/settings/${target.value}`);
  const options = keys.map((key) => h("option", { value: key }, formatLabel(key)));
  const menu = h(
    "select",
    { "aria-label": "Section", value: currentKey, onchange },
    currentKey === "review" && h("option", { value: currentKey }, "Review"),
    options,
  );
  return h("nav.sections", { "aria-label": "Sections" }, menu, keys.map(renderLink));
}

function renderDraftStatus() {
  const errorCount = listBlockingErrors().length;
  if (errorCount) return h("span.badge.error", formatPlural(errorCount, "error"));
  return h("span.muted", draft.changed ? "Unsaved changes" : "Everything is saved");
}

function renderSectionBody(field) {
  const hasOwnCards = field.kind === "cards";
  return [
    renderUnknownKeys(FieldReference.root),
    hasOwnCards ? renderFieldBody(field) : h(".card", renderFieldBody(field)),
  ];
}

function buildReviewPage() {
  const [errorElement, runAction] = createErrorHandler();
  const saveChanges = async () => (await runAction(saveDraft)) && (location.hash = "#/saved");
  const discardChanges = async () =>
    confirm("Discard all unsaved changes?") && (await runAction(discardDraft)) && (location.hash = "#/settings");
  const renderButtons = () => [
    h("button.danger", { onclick: discardChanges, disabled: !draft.changed }, "Discard changes"),
    errorElement,
    h("button.primary", { onclick: saveChanges, disabled: !draft.changed || listBlockingErrors().length > 0 }, "Save"),
  ];
  const actions = renderReactive(() => [draft.changed, listBlockingErrors().length], renderButtons);
  return {
    title: "Review and save",
    description: "Review the changes. No file has been written yet.",
    renderBody: renderReview,
    actions,
  };
}

function buildSectionPage(field) {
  const statusElement = renderReactive(
    () => [draft.changed, listBlockingErrors().length],
    renderDraftStatus,
    h("span", { role: "status" }),
  );
  const actions = [statusElement, h("a.button.primary", { href: "#/settings/review" }, "Review and save")];
  return {
    title: formatLabel(field.key),
    description: renderInlineCode(field.schema.description),
    renderBody: () => renderSectionBody(field),
    actions,
  };
}

export function buildSettingsPage(requestedKey) {
  const { root } = FieldReference;
  const currentKey = requestedKey === "review" || root.keys.includes(requestedKey) ? requestedKey : root.keys[0];
  const page = currentKey === "review" ? buildReviewPage() : buildSectionPage(root.getChild(currentKey));
  return { ...page, nav: renderNavigation(currentKey), modeLink: h("a", { href: "#/setup" }, "Guided setup") };
}
