// The batch upload form, with a preview of the requests that the file and template produce.

import { fetchJson, generateIdempotencyKey, sendMutation } from "../../app/api.js";
import { getBatchUrl } from "../../app/urls.js";
import { renderForm } from "../../components/actions.js";
import { createAgentPicker } from "../../components/agents.js";
import { createBudgetFields } from "../../components/budget.js";
import { formatBytes, formatCount, formatPlural, truncateText } from "../../components/format.js";
import {
  renderBackLink,
  renderHeading,
  renderPage,
  renderSection,
  renderSelect,
} from "../../components/layout.js";
import { createSlot } from "../../components/rendering.js";
import { createTable } from "../../components/table.js";
import { h, renderField, renderInlineCode, renderNotice } from "../../dom.js";

const MAX_FILE_BYTES = 256 * 2 ** 20;
const PREVIEW_COLUMNS = [
  ["Id", (item) => item.custom_id, ".mono.id"],
  [
    "Request",
    (item) => h(".plain-text", { dir: "auto" }, truncateText(item.request, 1000)),
    ".main",
  ],
];

function renderPreview({
  placeholder,
  errorMessage,
  needsTemplate,
  total,
  items,
  guessed_encoding,
}) {
  if (placeholder) return h("p.muted.placeholder", { role: "status" }, placeholder);
  if (errorMessage) return renderNotice(needsTemplate ? "info" : "error", errorMessage);
  return [
    h(
      "p",
      { role: "status" },
      h("strong", formatPlural(total, "request")),
      ". Every row has been checked.",
      total > items.length && ` These are the first ${items.length}.`,
    ),
    guessed_encoding &&
      renderNotice(
        "warning",
        `The file was decoded as ${guessed_encoding}. If characters look wrong, set the encoding under More options.`,
      ),
    createTable(PREVIEW_COLUMNS, (item) => item.custom_id).update(items),
  ];
}

/** Replaces the API's "file:" or "file:LINE:" prefix in `message` with the name of `file`. */
const formatUploadError = (message, file) =>
  message.replace(/^file(?::(\d+))?:/, (_, line) => `${file.name}${line ? `, line ${line}` : ""}:`);

export async function renderBatchUploadPage({ signal }) {
  const agentPicker = await createAgentPicker();
  const fileInput = h("input", {
    type: "file",
    required: true,
    accept: ".csv,.tsv,.txt,.xlsx,.jsonl,.ndjson",
  });
  const [templateInput, reportInput] = [
    h("textarea", { rows: 3, placeholder: "Report on {store}: sales were {sales}." }),
    h("textarea", { rows: 2 }),
  ];
  const [idColumnInput, sheetInput, encodingInput] = [
    h("input"),
    h("input"),
    h("input", { placeholder: "utf-8" }),
  ];
  const totalRowsSelect = renderSelect({}, [
    ["", "Reject the file"],
    ["skip", "Skip them"],
    ["keep", "Keep them as items"],
  ]);
  const [planOnceCheckbox, keepGoingCheckbox] = [
    h("input", { type: "checkbox" }),
    h("input", { type: "checkbox" }),
  ];
  const [budgetFields, previewSlot, startButton] = [
    createBudgetFields(),
    createSlot(renderPreview),
    h("button.primary", { disabled: true }, "Start"),
  ];
  let [idempotencyKey, debounceTimer, previewController] = [null, null, new AbortController()];

  function buildRequest() {
    const inputs = {
      template: templateInput,
      report: reportInput,
      id_column: idColumnInput,
      sheet: sheetInput,
      encoding: encodingInput,
      total_rows: totalRowsSelect,
    };
    const textParams = Object.entries(inputs).map(([name, { value }]) => [name, value.trim()]);
    const { tokens, usd } = budgetFields.readBudget();
    const otherParams = {
      agent: agentPicker?.value,
      plan_once: planOnceCheckbox.checked,
      keep_going: keepGoingCheckbox.checked,
      budget_tokens: tokens,
      budget_usd: usd,
    };
    return {
      body: fileInput.files[0],
      params: { ...Object.fromEntries(textParams), ...otherParams },
    };
  }

  async function loadPreview(signal) {
    const { body: file, params } = buildRequest();
    if (file.size > MAX_FILE_BYTES)
      return previewSlot.update({
        errorMessage: `${file.name} exceeds the limit of ${formatBytes(MAX_FILE_BYTES)}.`,
      });
    try {
      await file
        .slice(0, 1)
        .arrayBuffer()
        .catch(() =>
          Promise.reject(new Error(`${file.name} was modified or deleted. Choose the file again.`)),
        );
      const preview = await fetchJson("/batches/preview", {
        method: "POST",
        body: file,
        params,
        signal,
      });
      if (signal.aborted) return;
      previewSlot.update(preview);
      [startButton.disabled, startButton.textContent] = [
        false,
        `Start ${formatPlural(preview.total, "request")}`,
      ];
    } catch (error) {
      // With no template, this error lists the available columns, so it is shown as information.
      const needsTemplate = !params.template && error.message.includes("no column 'request'");
      if (!signal.aborted)
        previewSlot.update({ errorMessage: formatUploadError(error.message, file), needsTemplate });
    }
  }

  /**
   * Disables Start until the new preview succeeds. The idempotency key changes only here, so
   * pressing Start twice creates one batch.
   */
  function resetPreview() {
    const [file] = fileInput.files;
    clearTimeout(debounceTimer);
    previewController.abort();
    previewController = new AbortController();
    [idempotencyKey, startButton.disabled, startButton.textContent] = [
      generateIdempotencyKey(),
      true,
      "Start",
    ];
    previewSlot.update({
      placeholder: file
        ? `Reading ${file.name}…`
        : "Choose a file to preview its requests. Nothing runs until you start the batch.",
    });
    if (file)
      debounceTimer = setTimeout(
        loadPreview,
        file.size > 2 ** 20 ? 1000 : 300,
        AbortSignal.any([signal, previewController.signal]),
      );
  }

  async function submitBatch() {
    const batch = await sendMutation("/batches/upload", { ...buildRequest(), idempotencyKey });
    if (!signal.aborted) location.hash = getBatchUrl(batch.batch_id);
  }

  const advancedFields = h(
    ".stack",
    h(".grid.narrow", renderField("Sheet", sheetInput), renderField("Encoding", encodingInput)),
    renderField(
      "Total rows",
      totalRowsSelect,
      "Rows with a label such as Total, followed only by numbers.",
    ),
    renderField(
      "Report over all the results",
      reportInput,
      "A final session answers this request from the answers of all items.",
    ),
    budgetFields.fields,
    h("label.check", planOnceCheckbox, "Plan once, and use that plan for every row"),
    h("label.check", keepGoingCheckbox, "Keep going even if nearly every item fails"),
  );
  const fields = h(
    ".card.stack",
    { oninput: resetPreview },
    renderField(
      "File",
      fileInput,
      `CSV, xlsx or JSON Lines, with up to ${formatCount(500_000)} rows.`,
    ),
    renderField(
      "Template",
      templateInput,
      renderInlineCode(
        "Each `{column}` is replaced with the row's value. Without a template, the `request` column is used.",
      ),
    ),
    renderField(
      "Id column",
      idColumnInput,
      "Identifies each item in the results. By default, items are numbered.",
    ),
    agentPicker && renderField("Agent", agentPicker),
    h("details", h("summary", "More options"), advancedFields),
  );
  resetPreview();
  return renderPage(
    renderBackLink("#/batches", "Batches"),
    renderHeading("New batch"),
    renderForm(
      submitBatch,
      h(".grid.wide.align-start", fields, renderSection("Preview", null, previewSlot)),
      h(".row", startButton),
    ),
  );
}
