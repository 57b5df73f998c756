// Displays the draft's validation errors (`faults` in the server's JSON) and the errors of failed actions.

import { expandAncestors } from "./details-state.js";
import { h, renderInlineCode, setChildren } from "./dom.js";
import { draft, serializePath } from "./draft.js";

const renderMessage = (variant, message) => h(`p.field-message.${variant}`, renderInlineCode(message));
const renderedErrorsBySlot = new WeakMap();

export const renderErrorSlot = (field) =>
  h(".field-errors", { id: `${field.id}-errors`, "data-path": field.id, "aria-live": "polite" });

/** Shows each validation error in the slot whose path is the longest prefix of the error's path. */
export function showValidationErrors() {
  const slotsById = new Map([...document.querySelectorAll(".field-errors")].map((slot) => [slot.dataset.path, slot]));
  const errorsById = Map.groupBy(draft.faults ?? [], ({ where: path }) => {
    const depth = path.findLastIndex((_, index) => slotsById.has(serializePath(path.slice(0, index + 1))));
    return serializePath(path.slice(0, depth + 1));
  });
  for (const [id, slot] of slotsById) {
    const errors = errorsById.get(id) ?? [];
    if (renderedErrorsBySlot.get(slot) === JSON.stringify(errors)) continue;
    renderedErrorsBySlot.set(slot, JSON.stringify(errors));
    setChildren(
      slot,
      errors.map(({ blocks, message }) => renderMessage(blocks ? "error" : "warning", message)),
    );
    document.getElementById(id)?.setAttribute(
      "aria-invalid",
      errors.some(({ blocks }) => blocks),
    );
    if (errors.length) expandAncestors(slot);
  }
}

/** Focuses the control of the first error on the page. Returns whether the page has an error. */
export function focusFirstError() {
  const errorElement = document.querySelector(
    "main :is(.field-errors .error, .action-error .error:not(.acknowledged))",
  );
  if (!errorElement) return false;
  // A rejected value is not in the draft, so its error blocks navigation only once.
  errorElement.classList.add("acknowledged");
  expandAncestors(errorElement);
  errorElement.parentElement.parentElement.querySelector("input, select, textarea, button")?.focus();
  errorElement.scrollIntoView({ block: "center" });
  return true;
}

/**
 * Returns [errorElement, runAction]. `runAction(action)` awaits `action`, shows any error that it throws in
 * `errorElement`, and returns whether it succeeded.
 */
export function createErrorHandler() {
  const errorElement = h(".action-error", { role: "alert" });
  const runAction = async (action) => {
    try {
      await action();
      setChildren(errorElement);
      return true;
    } catch (error) {
      setChildren(errorElement, renderMessage("error", error.message));
      return false;
    }
  };
  return [errorElement, runAction];
}
