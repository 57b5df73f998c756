// A session's answer and output files, and the copy, cancel and resume actions.

import { path, sendMutation } from "../app/api.js";
import { h } from "../dom.js";
import { renderActionButton } from "./actions.js";
import { runWithBudgetPrompt } from "./budget.js";
import { renderFileList } from "./files.js";
import { createMarkdownView } from "./markdown.js";
import { createSlot } from "./rendering.js";

/** `setDraft(text)` shows streamed text until `update(session)` provides the final response. */
export function createAnswerView() {
  const [markdownView, filesSlot] = [createMarkdownView(), createSlot(renderFileList)];
  const element = h(".stack.answer", { hidden: true }, markdownView, filesSlot);
  let [session, draft] = [null, ""];
  function renderAnswer() {
    if (session.finished_at) draft = "";
    const [text, outputFiles] = [
      session.response ?? draft,
      session.files.filter((file) => file.task_id),
    ];
    markdownView.update(text).classList.toggle("draft", !session.finished_at);
    filesSlot.update(session.session_id, outputFiles);
    element.hidden = !text && !outputFiles.length;
  }
  element.update = (latestSession) => {
    session = latestSession;
    renderAnswer();
  };
  element.setDraft = (text) => {
    draft = text;
    renderAnswer();
  };
  return element;
}

/** Renders nothing outside a secure context (HTTPS or loopback), which the clipboard requires. */
export function renderCopyButton(text) {
  const button = renderActionButton("button.tertiary", "Copy", async () => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  return text && navigator.clipboard && button;
}

export const cancelSession = (sessionId) => sendMutation(path`/sessions/${sessionId}/cancel`);

export const renderResumeButton = (session) =>
  session.finished_at &&
  session.status !== "completed" &&
  renderActionButton("button", "Resume", () =>
    runWithBudgetPrompt(session, "Resume", (json) =>
      sendMutation(path`/sessions/${session.session_id}/resume`, { json }),
    ),
  );
