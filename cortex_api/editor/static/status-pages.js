// The pages without a form: config saved, editor closed, and startup or authentication failure.

import { callApi } from "./api.js";
import { h, renderInlineCode, renderLogo, setChildren } from "./dom.js";
import { draft } from "./draft.js";

const quoteShellArgument = (argument) =>
  /^[\w./-]+$/.test(argument) ? argument : `'${argument.replaceAll("'", "'\\''")}'`;

function showStatusPage(title, ...children) {
  document.title = `${title} · Cortex`;
  const heading = h("h1", { tabindex: -1 }, title);
  setChildren(document.body, h("main.status-page.card.stack", h(".brand", renderLogo(), "Cortex"), heading, children));
  heading.focus();
}

export const showStartupErrorPage = ({ code, message }) =>
  showStatusPage(
    code === "unauthorized" ? "Open the link from your terminal" : "The editor cannot start",
    h("p", message),
    code === "unauthorized" &&
      h(
        "p.muted",
        renderInlineCode(
          "Each link authenticates one browser. To get a new link, run `cortex setup` or `cortex config-ui` again.",
        ),
      ),
  );

export function showSavedPage() {
  const configOption = draft.path === "cortex.yaml" ? "" : ` --config ${quoteShellArgument(draft.path)}`;
  const nextSteps = [
    draft.faults.map(({ message }) => h("p.notice.warning", renderInlineCode(message))),
    h("p.muted", "Send your agent a request:"),
    h("pre", `cortex run${configOption} "Compare three ways to store energy"`),
    h("p.muted", "Or serve its API and console:"),
    h("pre", `cortex dev${configOption}`),
    h("p.hint", "Running processes use the previous config until they are restarted."),
  ];
  async function closeEditor() {
    await callApi("finish", {}).catch(() => {}); // The server may already have stopped.
    showStatusPage("The editor has closed", nextSteps);
  }
  const buttons = [
    h("a.button", { href: "#/settings" }, "Keep editing"),
    h("button.primary", { onclick: closeEditor }, "Close the editor"),
  ];
  showStatusPage(`Saved ${draft.path}`, nextSteps, h(".row.space-between", buttons));
}
