// Buttons, forms and dialogs that run an asynchronous action and display its errors.

import { h, renderNotice, setChildren } from "../dom.js";
import { renderIcon } from "./icons.js";

/**
 * Runs `action` unless `element` is already busy. `buttons` get aria-disabled instead of
 * `disabled`, so that they keep focus.
 */
async function runExclusively(element, buttons, action) {
  if (element.ariaBusy) return;
  element.ariaBusy = "true";
  for (const button of buttons) button.ariaDisabled = "true";
  try {
    await action();
  } finally {
    element.ariaBusy = null;
    for (const button of buttons) button.ariaDisabled = null;
  }
}

export function showErrorToast(error) {
  document.querySelector(".toast")?.remove();
  const closeButton = h(
    "button.tertiary.square",
    { "aria-label": "Dismiss", onclick: () => toast.remove() },
    renderIcon("close"),
  );
  const toast = h(".toast", renderNotice("error", h("span", error.message), closeButton));
  (document.querySelector("dialog:modal") ?? document.querySelector("main")).append(toast);
}

export function renderActionButton(selector, label, action) {
  const onclick = () => runExclusively(button, [button], action).catch(showErrorToast);
  const button = h(selector, { type: "button", onclick }, label);
  return button;
}

/**
 * `onSubmit` receives the submitter button. If `onSubmit` rejects, the inputs keep their values
 * and the error is shown above the last of `children`.
 */
export function renderForm(onSubmit, ...children) {
  const errorSlot = h(".slot");
  function handleSubmit(event) {
    event.preventDefault();
    setChildren(errorSlot);
    runExclusively(form, form.querySelectorAll("button"), () => onSubmit(event.submitter)).catch(
      (error) => setChildren(errorSlot, renderNotice("error", error.message)),
    );
  }
  const form = h(
    "form.stack",
    { onsubmit: handleSubmit },
    children.slice(0, -1),
    errorSlot,
    children.at(-1),
  );
  return form;
}

/** Opens a modal dialog that stays open until `onConfirm` succeeds or the user dismisses it. */
export function showConfirmDialog({ title, text, confirmLabel, fields, isDestructive }, onConfirm) {
  const backButton = h("button", { type: "button", onclick: () => dialog.close() }, "Go back");
  const buttons = h(
    ".row.end",
    backButton,
    h(isDestructive ? "button.danger" : "button.primary", confirmLabel),
  );
  const onSubmit = () => onConfirm().then(() => dialog.close());
  const form = renderForm(onSubmit, h("h2", title), h("p.muted", text), fields, buttons);
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.querySelector("main").append(dialog);
  dialog.showModal();
}
