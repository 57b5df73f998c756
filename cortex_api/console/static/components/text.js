// Renders plain text and tool arguments verbatim.

import { h } from "../dom.js";
import { saveBlob } from "./files.js";
import { formatCount } from "./format.js";

const MAX_DISPLAYED_LENGTH = 50_000;
// Control, zero-width, bidirectional and line separator characters, except newline and tab.
const INVISIBLE_CHARACTER = /((?![\n\t])[\p{Cc}\p{Default_Ignorable_Code_Point}\p{Zl}\p{Zp}])/u;

const markInvisibleCharacters = (text) =>
  text
    .split(INVISIBLE_CHARACTER)
    .map((segment, index) =>
      index % 2 ? h("mark", `\\u{${segment.codePointAt(0).toString(16)}}`) : segment,
    );

/** Renders up to MAX_DISPLAYED_LENGTH characters, with a download button if `text` is longer. */
export function renderLongText(text, selector = "pre.text", transformText = (content) => content) {
  const omittedLength = text.length - MAX_DISPLAYED_LENGTH;
  const onclick = () => saveBlob(new Blob([text]), "text.txt");
  return [
    h(
      selector,
      { dir: selector.startsWith("pre") ? "ltr" : "auto" },
      transformText(text.slice(0, MAX_DISPLAYED_LENGTH)),
    ),
    omittedLength > 0 &&
      h(
        ".row",
        h("span.muted", `${formatCount(omittedLength)} more characters are not shown.`),
        h("button", { type: "button", onclick }, "Download the full text"),
      ),
  ];
}

/** Renders each value as JSON, except multi-line strings, which are easier to review unescaped. */
export function renderArguments(values) {
  const formatValue = (value) =>
    typeof value === "string" && value.includes("\n") ? value : JSON.stringify(value, null, 2);
  const rows = Object.entries(values ?? {}).map(([name, value]) => [
    h("dt.mono", markInvisibleCharacters(name)),
    h("dd.stack.compact", renderLongText(formatValue(value), "pre", markInvisibleCharacters)),
  ]);
  return rows.length ? h("dl.arguments", rows) : h("p.muted", "No arguments.");
}
