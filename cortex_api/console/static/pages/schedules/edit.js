// The form that creates or edits a schedule, with a preview of its next run times.

import { getJson, path, sendMutation } from "../../app/api.js";
import { getScheduleUrl } from "../../app/urls.js";
import { renderForm } from "../../components/actions.js";
import { createBudgetFields } from "../../components/budget.js";
import {
  renderBackLink,
  renderHeading,
  renderPage,
  renderSection,
  renderSelect,
} from "../../components/layout.js";
import { createSlot } from "../../components/rendering.js";
import { h, renderField, renderInlineCode, renderNotice } from "../../dom.js";
import { CATCH_UP_LABELS, OVERLAP_LABELS, renderDueTimes } from "./shared.js";

const CRON_PRESETS = [
  ["Hourly", "0 * * * *"],
  ["Daily", "0 7 * * *"],
  ["Weekdays", "0 7 * * MON-FRI"],
  ["Weekly", "0 7 * * MON"],
  ["Monthly", "0 7 1 * *"],
];
const createDefaultSchedule = () => ({
  cron: "0 7 * * *",
  timezone: Intl.DateTimeFormat().resolvedOptions().timeZone,
  overlap: "skip",
  catch_up: "latest",
});

/** Throws if a schedule named `name` exists, because PUT would silently replace it. */
async function requireUnusedName(name) {
  const { data: schedules } = await getJson("/schedules");
  if (schedules.some((schedule) => schedule.name === name))
    throw new Error(`There is already a schedule named ${name}.`);
}

/** The API returns only the `host` of the current webhook, so an empty input keeps its URL. */
function createWebhookFields(host) {
  const urlInput = h("input", { type: "url", placeholder: "https://" });
  const removeCheckbox = h("input", {
    type: "checkbox",
    onchange: () => (urlInput.disabled = removeCheckbox.checked),
  });
  const hint = host
    ? `Leave empty to keep the current webhook at ${host}.`
    : "Receives the outcome of each run.";
  return {
    fields: [
      renderField("Webhook address", urlInput, hint),
      host && h("label.check", removeCheckbox, "Remove the webhook"),
    ],
    readUrl: () => (removeCheckbox.checked ? "" : urlInput.value.trim() || undefined),
  };
}

export async function renderScheduleEditPage({ id, signal }) {
  const schedule = id ? await getJson(path`/schedules/${id}`) : createDefaultSchedule();
  const nameInput = h("input", {
    required: true,
    pattern: "\\w[\\w\\-]{0,63}",
    placeholder: "morning-report",
    autocapitalize: "none",
    "data-autofocus": true,
  });
  const inputs = {
    request: h("textarea", {
      rows: 4,
      required: !schedule.starts_a_batch,
      value: schedule.request,
      placeholder: "What changed on {yesterday}?",
    }),
    cron: h("input.mono", {
      required: true,
      value: schedule.cron,
      autocapitalize: "none",
      spellcheck: "false",
    }),
    timezone: h("input", { required: true, value: schedule.timezone, list: "zones" }),
    overlap: renderSelect({ value: schedule.overlap }, [...OVERLAP_LABELS]),
    catch_up: renderSelect({ value: schedule.catch_up }, [...CATCH_UP_LABELS]),
  };
  const readInputs = () =>
    Object.fromEntries(
      Object.entries(inputs).map(([key, { value }]) => [key, value.trim() || undefined]),
    );
  const [budgetFields, webhookFields] = [
    createBudgetFields(schedule.budget),
    createWebhookFields(schedule.webhook_host),
  ];
  const previewSlot = createSlot(({ errorMessage, in_words, due_times }, timeZone) =>
    errorMessage
      ? renderNotice("warning", errorMessage)
      : [h("p", h("strong", in_words)), renderDueTimes(due_times, timeZone)],
  );
  let [debounceTimer, latestRequestId] = [null, 0];

  async function loadPreview() {
    const [requestId, { cron, timezone }] = [++latestRequestId, readInputs()];
    const preview = await getJson("/cron", { cron, timezone }).catch((error) => ({
      errorMessage: error.message,
    }));
    if (requestId === latestRequestId) previewSlot.update(preview, timezone);
  }

  function oninput() {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(loadPreview, 250);
  }

  async function saveSchedule() {
    if (!id) await requireUnusedName(nameInput.value);
    const savedSchedule = await sendMutation(path`/schedules/${id ?? nameInput.value}`, {
      method: id ? "PATCH" : "PUT",
      json: {
        ...readInputs(),
        budget: budgetFields.readBudget(),
        webhook_url: webhookFields.readUrl(),
      },
    });
    if (!signal.aborted) location.hash = getScheduleUrl(savedSchedule.name);
  }

  function renderPresetButton([label, cron]) {
    function onclick() {
      inputs.cron.value = cron;
      loadPreview();
    }
    return h("button", { type: "button", onclick }, label);
  }

  await loadPreview();
  const fields = h(
    ".card.stack",
    !id && renderField("Name", nameInput, "Letters, digits, - and _."),
    renderField(
      "Request",
      inputs.request,
      renderInlineCode(
        "May contain the placeholders `{date}`, `{yesterday}` and `{scheduled_for}`.",
      ),
    ),
    h(
      ".grid.narrow",
      { oninput },
      renderField("Cron expression", inputs.cron, "Minute, hour, day, month, weekday."),
      renderField("Time zone", inputs.timezone),
    ),
    h(
      ".button-group",
      { role: "group", "aria-label": "Presets" },
      CRON_PRESETS.map(renderPresetButton),
    ),
    h(
      "datalist",
      { id: "zones" },
      Intl.supportedValuesOf("timeZone").map((value) => h("option", { value })),
    ),
    h(
      ".grid",
      renderField("If a run is still in progress", inputs.overlap),
      renderField("After downtime", inputs.catch_up),
    ),
    budgetFields.fields,
    webhookFields.fields,
  );
  const backUrl = id ? getScheduleUrl(id) : "#/schedules";
  return renderPage(
    renderBackLink(backUrl, id ?? "Schedules"),
    renderHeading(id ? `Edit ${id}` : "New schedule"),
    renderForm(
      saveSchedule,
      h(".grid.wide.align-start", fields, renderSection("Next runs", null, previewSlot)),
      h(".row", h("button.primary", "Save"), h("a.button", { href: backUrl }, "Go back")),
    ),
  );
}
