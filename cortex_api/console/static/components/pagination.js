// A list with cursor pagination.

import { getJson } from "../app/api.js";
import { startPolling } from "../app/polling.js";
import { h } from "../dom.js";
import { renderActionButton } from "./actions.js";
import { createSlot } from "./rendering.js";

/**
 * Polls the current page of `url` and passes its items to `view.update`. The returned element's
 * `setFilter(params)` replaces the query parameters and loads the first page.
 */
export async function createPaginatedList({
  url,
  params = {},
  limit = 25,
  intervalMs = 3000,
  signal,
  view,
  renderEmpty,
}) {
  let [cursors, nextCursor, latestRequestId] = [[], null, 0];
  const renderPageButton = (label, getCursors) =>
    renderActionButton("button", label, async () => {
      await loadPage(getCursors());
      if (element.getBoundingClientRect().top < 0) element.scrollIntoView();
    });
  const [previousButton, nextButton] = [
    renderPageButton("Previous", () => cursors.slice(0, -1)),
    renderPageButton("Next", () => [...cursors, nextCursor]),
  ];
  const [pageLabel, emptySlot] = [h("span.muted"), createSlot(renderEmpty)];
  const pager = h(
    "nav.row.end.pager",
    { "aria-label": "Pages" },
    pageLabel,
    previousButton,
    nextButton,
  );
  const element = h(".paginated", view, emptySlot, pager);

  async function loadPage(targetCursors = cursors) {
    const requestId = ++latestRequestId;
    cursors = targetCursors;
    const { data, next_cursor } = await getJson(url, {
      ...params,
      limit,
      cursor: targetCursors.at(-1),
    });
    if (requestId !== latestRequestId) return;
    if (!data.length && cursors.length) return loadPage(cursors.slice(0, -1));
    nextCursor = next_cursor;
    view.update(data).hidden = !data.length;
    emptySlot.update(params).hidden = data.length > 0;
    [previousButton.disabled, nextButton.disabled, pager.hidden] = [
      !cursors.length,
      !nextCursor,
      !cursors.length && !nextCursor,
    ];
    pageLabel.textContent = `Page ${cursors.length + 1}`;
  }

  element.setFilter = (newParams) => {
    params = newParams;
    return loadPage([]);
  };
  await startPolling(signal, intervalMs, () => loadPage());
  return element;
}
