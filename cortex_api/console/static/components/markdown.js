// Renders a model's Markdown. The API parses it into a tree, from which only links, headings and
// ALLOWED_TAGS are rendered.

import { fetchJson } from "../app/api.js";
import { sleep } from "../app/polling.js";
import { h, setChildren } from "../dom.js";
import { renderLongText } from "./text.js";

const MAX_MARKDOWN_LENGTH = 100_000;
const ALLOWED_TAGS = new Set(
  "p br hr em strong s code pre blockquote ul ol li table thead tbody tr th td".split(" "),
);

function renderNode(node) {
  if (typeof node === "string") return node;
  const { tag, href, start, align } = node;
  const children = (node.children ?? []).map(renderNode);
  if (/^(https?:\/\/|mailto:)/i.test(href))
    return h("a", { href, title: href, target: "_blank", rel: "noreferrer" }, children);
  // Headings are demoted two levels, below the page's <h1> and <h2>.
  if (/^h\d$/.test(tag)) return h(`h${Math.min(Number(tag[1]) + 2, 6)}`, children);
  if (!ALLOWED_TAGS.has(tag)) return children;
  const element = h(tag, { start, style: align && { "text-align": align } }, children);
  return tag === "table" ? h(".scroll", element) : element;
}

async function renderMarkdown(text) {
  try {
    if (text.length <= MAX_MARKDOWN_LENGTH)
      return renderNode(await fetchJson("/markdown", { method: "POST", json: { text } }));
  } catch {
    // Fall back to plain text.
  }
  return renderLongText(text);
}

/** Rendering is throttled, so `update(text)` may be called for every chunk of a streamed answer. */
export function createMarkdownView(initialText) {
  const element = h(".prose");
  let [latestText, renderedText, isRendering] = ["", "", false];
  async function renderLatestText() {
    for (isRendering = true; renderedText !== latestText; await sleep(300))
      setChildren(element, await renderMarkdown((renderedText = latestText)));
    isRendering = false;
  }
  element.update = (text) => {
    latestText = text;
    if (!isRendering) renderLatestText();
    return element;
  };
  return element.update(initialText ?? "");
}
