// Renders a button that tests a model, a tool server or the whole draft, and the list of its results.

import { callApi } from "./api.js";
import { h, renderInlineCode, setChildren } from "./dom.js";
import { draft, getValue, waitForRequests, watchDraft } from "./draft.js";
import { createErrorHandler } from "./errors.js";

const renderCheckResult = ({ ok, subject, detail, mend: suggestedFix }) =>
  h(
    `li.${ok ? "success" : "error"}`,
    h("span.badge", ok ? "Passed" : "Failed"),
    h(
      "span",
      !detail.includes(subject) && h("strong", subject, ": "),
      renderInlineCode(detail),
      suggestedFix && [" ", renderInlineCode(suggestedFix)],
    ),
  );

// The cache key includes the checked values, so a result is hidden as soon as one of them changes.
const resultCache = new Map();

export function renderCheckButton(path, label, hint) {
  const resultList = h("ul.check-results", { "aria-live": "polite" });
  const [errorElement, runAction] = createErrorHandler();
  const button = h("button", { type: "button", onclick }, label);
  const getCacheKey = () => JSON.stringify([path, getValue(path), draft.secretRevision]);
  let renderedResults;
  function showResults() {
    if (renderedResults !== resultCache.get(getCacheKey()))
      setChildren(resultList, (renderedResults = resultCache.get(getCacheKey()))?.map(renderCheckResult));
  }
  async function onclick() {
    if (button.ariaDisabled) return;
    setChildren(button, "Checking…").ariaDisabled = "true";
    await waitForRequests();
    const cacheKey = getCacheKey();
    resultCache.delete(cacheKey);
    showResults();
    await runAction(async () => resultCache.set(cacheKey, await callApi("trials", { where: path })));
    setChildren(button, label).ariaDisabled = null;
    showResults();
  }
  return watchDraft(h(".check-panel", h(".row", button, h("span.hint", hint)), resultList, errorElement), showResults);
}
