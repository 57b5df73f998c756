// Inputs for the environment variables that a field refers to. The server never returns their values.

import { h } from "./dom.js";
import { draft, findByPath, renderReactive, setKey, setVariable } from "./draft.js";
import { createErrorHandler } from "./errors.js";

// [variant, text], by the source of the variable's value.
const SOURCE_BADGES = {
  environment: ["success", "Set in the environment"],
  file: ["success", "Set in .env"],
  new: ["info", "Will be saved to .env"],
  unset: ["neutral", "Not set"],
};

const isKnownVariable = (name) => Object.hasOwn(draft.variables, name);
const generateEncryptionKey = () => btoa(String.fromCharCode(...crypto.getRandomValues(new Uint8Array(32))));

const needsNewVariable = (field) => Boolean(findByPath(draft.needs_new_variable, field.path));

/**
 * Without `keyLabel`, the input sets the variable `name`. With `keyLabel`, it sets the key of `field`, and the
 * server chooses the variable that stores the key.
 */
function renderSecretInput(name, field, keyLabel) {
  const { source, lock: lockReason } = draft.variables[name] ?? { source: "unset" };
  const [badgeVariant, badgeText] = SOURCE_BADGES[source];
  const [errorElement, runAction] = createErrorHandler();
  const id = `${field.id}-${keyLabel ? "key" : name}`;
  const submitSecret = (value) => runAction(() => (keyLabel ? setKey(field.path, value) : setVariable(name, value)));
  function onchange() {
    if (input.value.trim()) submitSecret(input.value);
    input.value = "";
  }
  const disabled = (source === "environment" && !(keyLabel && needsNewVariable(field))) || Boolean(lockReason);
  const placeholder =
    source === "unset" ? "Paste the value" : `••••••••${disabled ? "" : "   Paste a new value to replace it"}`;
  const input = h("input", {
    id,
    type: "password",
    autocomplete: "new-password",
    placeholder,
    disabled,
    onchange,
    "aria-describedby": `${field.id}-errors`,
  });
  const canGenerateKey = field.key === "encryption_key_env_var" && source === "unset";
  const label = [
    h(keyLabel ? "label" : "label.mono", { for: id }, keyLabel ?? name),
    keyLabel && name && h("code", name),
  ];
  return h(
    keyLabel ? ".field" : ".field.variable",
    h(".row", label, h(`span.badge.${badgeVariant}`, badgeText)),
    h(
      ".input-row",
      input,
      canGenerateKey &&
        h("button", { type: "button", onclick: () => submitSecret(generateEncryptionKey()) }, "Generate a key"),
    ),
    errorElement,
  );
}

export const isVariableNameField = (field) => String(field.key).endsWith("_env_var");

export function renderKeyInput(field, label) {
  const getVariableName = () => findByPath(draft.keys, field.path);
  return renderReactive(
    () => [getVariableName(), draft.variables[getVariableName()], needsNewVariable(field)],
    () => renderSecretInput(getVariableName(), field, label),
  );
}

/** Renders an input for each variable that the value of `field` refers to as ${NAME}. */
export function renderReferencedVariables(field) {
  const listVariableNames = () =>
    [...new Set(JSON.stringify(field.value).match(/(?<=(?<!\$)\$\{)\w+/g))].filter(isKnownVariable);
  return renderReactive(
    () => listVariableNames().map((name) => [name, draft.variables[name]]),
    () => listVariableNames().map((name) => renderSecretInput(name, field)),
  );
}
