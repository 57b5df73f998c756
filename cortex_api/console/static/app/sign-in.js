// The sign-in form.

import { renderForm } from "../components/actions.js";
import { h, renderField, renderInlineCode, renderLogo, renderNotice, setChildren } from "../dom.js";
import { fetchJson } from "./api.js";
import { buildBasicAuthHeader, storeAuthHeader } from "./credentials.js";

/** Strips a pasted variable name from `token`, and replaces characters invalid in a header. */
const sanitizeToken = (token) =>
  token
    .trim()
    .replace(/^CORTEX_API_TOKEN=/, "")
    .replace(/[^ -~]/g, "?");

function createTokenMethod() {
  const tokenInput = h("input", {
    type: "password",
    required: true,
    autocomplete: "current-password",
  });
  const persistCheckbox = h("input", { type: "checkbox" });
  const hint = renderInlineCode(
    "`cortex dev` prints a token, and `cortex token create` creates one.",
  );
  return {
    fields: [
      renderField("Token", tokenInput, hint),
      h("label.check", persistCheckbox, "Stay signed in on this device"),
    ],
    readCredentials: () => [`Bearer ${sanitizeToken(tokenInput.value)}`, persistCheckbox.checked],
    errorMessage: "That token is not valid.",
    switchLabel: "Use a name and password",
  };
}

function createPasswordMethod() {
  const usernameInput = h("input", {
    required: true,
    autocomplete: "username",
    autocapitalize: "none",
  });
  const passwordInput = h("input", {
    type: "password",
    required: true,
    autocomplete: "current-password",
  });
  return {
    fields: [renderField("Name", usernameInput), renderField("Password", passwordInput)],
    readCredentials: () => [
      buildBasicAuthHeader(usernameInput.value.trim(), passwordInput.value),
      false,
    ],
    errorMessage: "The name or the password is wrong.",
    switchLabel: "Use a token",
  };
}

/** Shows the form with an optional `warning`. Resolves to the authenticated caller. */
export function promptSignIn({ title, passwords: allowsPasswords }, warning) {
  const { promise, resolve } = Promise.withResolvers();

  function showForm(usePassword) {
    const authMethod = usePassword ? createPasswordMethod() : createTokenMethod();
    async function submitCredentials() {
      const [header, isPersistent] = authMethod.readCredentials();
      const caller = await fetchJson("/me", { headers: { Authorization: header } }).catch(
        (error) => {
          throw error.status === 401 ? new Error(authMethod.errorMessage) : error;
        },
      );
      storeAuthHeader(header, isPersistent);
      resolve(caller);
    }
    const card = h(
      ".card.stack.sign-in",
      h(".brand", renderLogo(), title),
      h("h1", "Sign in"),
      warning && renderNotice("warning", warning),
      renderForm(submitCredentials, authMethod.fields, h("button.primary", "Sign in")),
      allowsPasswords &&
        h("button.tertiary", { onclick: () => showForm(!usePassword) }, authMethod.switchLabel),
    );
    setChildren(document.body, h("main.centred", card));
    card.querySelector("input").focus();
  }

  showForm(allowsPasswords);
  return promise;
}
