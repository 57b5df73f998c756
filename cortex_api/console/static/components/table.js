// A table that re-renders only the rows that changed.

import { h } from "../dom.js";
import { createKeyedList } from "./rendering.js";

/**
 * Each of `columns` is [heading, renderCell, classes]. A `.main` column takes the remaining width,
 * and a `.desktop-only` column is hidden on narrow screens. Clicking a row follows its first link.
 */
export function createTable(columns, getKey) {
  function onclick({ target, currentTarget }) {
    if (!target.closest("a, button") && getSelection().isCollapsed)
      currentTarget.querySelector("a")?.click();
  }
  const renderRow = (item) =>
    h(
      "tr",
      { onclick },
      columns.map(([, renderCell, classes = ""]) => h(`td${classes}`, renderCell(item))),
    );
  const body = createKeyedList(h("tbody"), getKey, renderRow);
  const headerRow = h(
    "tr",
    columns.map(([heading, , classes = ""]) => h(`th${classes}`, { scope: "col" }, heading)),
  );
  const element = h(".scroll", h("table.data-table", h("thead", headerRow), body));
  element.update = (items) => {
    body.update(items);
    return element;
  };
  return element;
}
