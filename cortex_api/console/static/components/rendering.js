// Incremental rendering. Only changed content is re-rendered, so that focus, text selection and
// unsent input survive a poll.

import { h, setChildren } from "../dom.js";

const getFocusableElements = (element) => [
  element,
  ...element.querySelectorAll("a, button, summary"),
];

/**
 * Calls `updateDom`, which returns the element that replaces `oldElement`, and restores focus to
 * the focusable element at the same index.
 */
function preserveFocus(oldElement, updateDom) {
  const focusIndex = getFocusableElements(oldElement).indexOf(document.activeElement);
  const newElement = updateDom();
  if (focusIndex >= 0)
    (getFocusableElements(newElement)[focusIndex] ?? newElement.closest("[tabindex]"))?.focus({
      preventScroll: true,
    });
  return newElement;
}

const replaceElement = (oldElement, newElement) =>
  preserveFocus(oldElement, () => {
    oldElement.replaceWith(newElement);
    return newElement;
  });

/**
 * Returns an element whose `update(...values)` replaces its children with
 * `renderContent(...values)`, unless `values` serializes to the same JSON as in the previous call.
 */
export function createSlot(renderContent, selector = ".slot") {
  const element = h(selector);
  let renderedJson;
  element.update = (...values) => {
    if (renderedJson !== (renderedJson = JSON.stringify(values)))
      preserveFocus(element, () => setChildren(element, renderContent(...values)));
    return element;
  };
  return element;
}

/**
 * Adds `update(items)` to `element`, which keeps one child per item, matched by `getKey`. A changed
 * item is passed to its child's `update` method if there is one; otherwise the child is replaced.
 */
export function createKeyedList(element, getKey, renderItem) {
  let entries = new Map();
  element.update = (items) => {
    const previousEntries = entries;
    entries = new Map();
    for (const item of items) {
      const [json, previousEntry] = [JSON.stringify(item), previousEntries.get(getKey(item))];
      let child = previousEntry?.child ?? renderItem(item);
      if (previousEntry && previousEntry.json !== json) {
        if (child.update) child.update(item);
        else child = replaceElement(child, renderItem(item));
      }
      entries.set(getKey(item), { json, child });
    }
    for (const [key, { child }] of previousEntries) if (!entries.has(key)) child.remove();
    let nextNode = element.firstChild;
    for (const { child } of entries.values()) {
      if (child === nextNode) nextNode = nextNode.nextSibling;
      else element.insertBefore(child, nextNode);
    }
    return element;
  };
  return element;
}
