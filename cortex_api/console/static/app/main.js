// Entry point: authenticates the caller, then renders the console.

import { h, setChildren } from "../dom.js";
import { apiEvents, getJson, throwUnreachable } from "./api.js";
import { caller } from "./caller.js";
import { clearAuthHeader, consumeUrlToken, getAuthHeader } from "./credentials.js";
import { sleep } from "./polling.js";
import { renderErrorPage } from "./router.js";
import { renderShell } from "./shell.js";
import { promptSignIn } from "./sign-in.js";
import { applyTheme } from "./theme.js";

const fetchSettings = () =>
  fetch("settings.json")
    .then((response) => response.json())
    .catch(throwUnreachable);

async function authenticateCaller(settings, warning) {
  try {
    return await getJson("/me");
  } catch (error) {
    if (![401, 403].includes(error.status)) throw error;
    if (!getAuthHeader()) return promptSignIn(settings, warning);
    clearAuthHeader();
    // Retry without credentials before prompting, because the API may not require any.
    return authenticateCaller(settings, "Your sign-in is no longer valid.");
  }
}

async function startConsole() {
  const settings = await fetchSettings();
  document.title = settings.title;
  Object.assign(caller, await authenticateCaller(settings));
  apiEvents.addEventListener("unauthorized", () => location.reload(), { once: true });
  renderShell(settings);
}

applyTheme();
consumeUrlToken();
addEventListener("hashchange", () => consumeUrlToken() && location.reload());
for (;;) {
  try {
    await startConsole();
    break;
  } catch (error) {
    setChildren(document.body, h("main.centred", renderErrorPage(error)));
    await sleep(2000);
  }
}
