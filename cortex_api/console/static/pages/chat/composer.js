// The chat message input, with file attachments.

import { generateIdempotencyKey } from "../../app/api.js";
import { caller } from "../../app/caller.js";
import { renderActionButton, renderForm } from "../../components/actions.js";
import { formatBytes, sumValues } from "../../components/format.js";
import { renderIcon } from "../../components/icons.js";
import { createSlot } from "../../components/rendering.js";
import { h } from "../../dom.js";

// Module-level state survives navigation, including the re-render after a chat's first message.
const draftsByThread = new Map();
let selectedAgent = "";

const encodeFile = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, content: reader.result.split(",").at(-1) });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

/**
 * Calls `onSend(message, idempotencyKey, clearDraft)` on submit. The key changes only when the
 * draft does, so a message that is resent after a lost response runs once.
 */
export function createComposer(threadId, agentPicker, { onSend, onStop }) {
  if (!draftsByThread.has(threadId))
    draftsByThread.set(threadId, { text: "", files: [], idempotencyKey: generateIdempotencyKey() });
  const draft = draftsByThread.get(threadId);
  // Touch keyboards have no Shift+Enter, so Enter must insert a newline instead of submitting.
  const isTouchDevice = matchMedia("(pointer: coarse)").matches;

  const updateAttachments = () =>
    attachmentsSlot.update(draft.files.map(({ name, size }) => [name, size]));
  function updateDraft(changes) {
    Object.assign(draft, changes, { idempotencyKey: generateIdempotencyKey() });
    updateAttachments();
  }
  const attachFiles = (files) =>
    updateDraft({
      files: [
        ...draft.files.filter(
          (existingFile) => !files.some((file) => file.name === existingFile.name),
        ),
        ...files,
      ],
    });

  function handleDataTransfer(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    attachFiles([...files]);
  }

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouchDevice) return;
    event.preventDefault();
    form.requestSubmit();
  }

  async function submitMessage() {
    if (sendButton.hidden || !draft.text.trim()) return;
    if (sumValues(draft.files.map((file) => file.size)) > caller.max_file_bytes) {
      throw new Error(
        `The total file size exceeds the limit of ${formatBytes(caller.max_file_bytes)}.`,
      );
    }
    const { text: request, files, idempotencyKey } = draft;
    const agent = agentPicker?.value || undefined;
    await onSend(
      { request, agent, files: await Promise.all(files.map(encodeFile)) },
      idempotencyKey,
      () => {
        // Keep any text and files that were added while the request was in flight.
        textarea.value = draft.text.startsWith(request)
          ? draft.text.slice(request.length)
          : draft.text;
        updateDraft({
          text: textarea.value,
          files: draft.files.filter((file) => !files.includes(file)),
        });
      },
    );
  }

  const renderAttachment = ([name, size]) =>
    h(
      "button.file",
      {
        type: "button",
        "aria-label": `Remove ${name}`,
        onclick: () => updateDraft({ files: draft.files.filter((file) => file.name !== name) }),
      },
      [h("bdi.truncate", name), h("span.hint", formatBytes(size)), renderIcon("close")],
    );
  const attachmentsSlot = createSlot(
    (files) => files.length > 0 && h(".row", files.map(renderAttachment)),
  );
  const textarea = h("textarea", {
    rows: 1,
    dir: "auto",
    value: draft.text,
    placeholder: `Ask ${caller.agent_name}`,
    "aria-label": "Message",
    "data-autofocus": !isTouchDevice,
    oninput: () => updateDraft({ text: textarea.value }),
    onpaste: (event) =>
      event.clipboardData.getData("text/plain") || handleDataTransfer(event, event.clipboardData),
    onkeydown,
  });
  const fileInput = h("input", { type: "file", multiple: true, hidden: true });
  fileInput.addEventListener("change", () => {
    attachFiles([...fileInput.files]);
    fileInput.value = "";
  });
  const attachButton = h(
    "button.tertiary",
    { type: "button", onclick: () => fileInput.click() },
    renderIcon("plus"),
    "Attach files",
  );
  if (agentPicker) {
    agentPicker.value = selectedAgent;
    agentPicker.addEventListener("change", () => {
      selectedAgent = agentPicker.value;
      updateDraft({});
    });
  }
  const [sendButton, stopButton] = [
    h("button.primary", "Send"),
    renderActionButton("button", "Stop", onStop),
  ];
  const dropHandlers = {
    ondragover: (event) => event.preventDefault(),
    ondrop: (event) => handleDataTransfer(event, event.dataTransfer),
  };
  const form = renderForm(
    submitMessage,
    h(
      ".composer",
      dropHandlers,
      attachmentsSlot,
      textarea,
      h(
        ".row.space-between",
        h(".row", attachButton, agentPicker),
        fileInput,
        sendButton,
        stopButton,
      ),
    ),
  );
  updateAttachments();
  form.update = (isAnswering) =>
    ([sendButton.hidden, stopButton.hidden] = [isAnswering, !isAnswering]);
  return form;
}
