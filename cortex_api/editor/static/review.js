// Renders the review that precedes a save: validation errors, and the diff of each file.

import { renderCheckButton } from "./checks.js";
import { formatPlural } from "./components/format.js";
import { h, renderInlineCode, renderNotice } from "./dom.js";
import { draft, renderReactive } from "./draft.js";

// [CSS class, prefix for screen readers], by diff marker.
const DIFF_LINE_TYPES = { "+": ["success", "Added: "], "-": ["error", "Removed: "], " ": ["unchanged", ""] };

export const listBlockingErrors = () => draft.faults.filter(({ blocks }) => blocks);

function renderErrorList(variant, title, errors) {
  const renderItem = ({ where: path, message }) =>
    h(
      "li",
      h("a.mono", { href: `#/settings/${encodeURIComponent(path[0] ?? "")}` }, path.join(".")),
      " ",
      renderInlineCode(message),
    );
  return errors.length > 0 && renderNotice(variant, h("strong", title), h("ul", errors.map(renderItem)));
}

function renderDiffLine([marker, lineNumber, text]) {
  const [className, screenReaderPrefix] = DIFF_LINE_TYPES[marker];
  const renderGutter = (content) => h("span.gutter", { "aria-hidden": true }, content);
  return h(
    `.diff-line.${className}`,
    renderGutter(String(lineNumber)),
    renderGutter(marker),
    h("span", h("span.visually-hidden", screenReaderPrefix), text),
  );
}

const renderFileCard = (fileName, badgeText, ...children) =>
  h(
    "section.card.file",
    h("header.row.space-between", h("h2.mono", fileName), h("span.badge.neutral", badgeText)),
    children,
  );

function renderChanges() {
  const { hunks, variables, env_file: envFile, unignored: isEnvFileUnignored } = draft.review;
  const renderVariableLine = ({ name, replaces }) =>
    h(
      ".diff-line.success.variable-line",
      `${name}=••••••••`,
      replaces && h("span.muted", " replaces the previous value"),
    );
  return [
    hunks.length > 0 &&
      renderFileCard(
        draft.path,
        draft.exists ? "Changed" : "New file",
        hunks.map((hunk) => h(".hunk", hunk.map(renderDiffLine))),
      ),
    variables.length > 0 &&
      renderFileCard(envFile, "Readable only by you", h(".hunk", variables.map(renderVariableLine))),
    isEnvFileUnignored &&
      renderNotice(
        "warning",
        renderInlineCode("Git does not ignore `.env` here. Add it to `.gitignore`, so that no key is committed."),
      ),
    !draft.changed && h(".card.muted", `There are no unsaved changes to ${draft.path}.`),
  ];
}

/** Renders the most recently fetched review. The server rejects a save if the draft has changed since that review. */
export const renderReview = () =>
  h(
    ".stack",
    renderReactive(
      () => [draft.faults, draft.review],
      () => [
        renderErrorList(
          "error",
          `Fix ${formatPlural(listBlockingErrors().length, "error")} before saving`,
          listBlockingErrors(),
        ),
        renderErrorList(
          "warning",
          "Warnings",
          draft.faults.filter(({ blocks }) => !blocks),
        ),
        renderChanges(),
      ],
    ),
    h(
      ".card",
      renderCheckButton(
        [],
        "Check everything",
        "Checks the API keys, handlers and tool servers without calling a model.",
      ),
    ),
  );
