// The schedule detail page: settings, next runs in the schedule's time zone, and past outcomes.

import { getJson, path, sendMutation } from "../../app/api.js";
import { canAccessUser, hasWriteScope } from "../../app/caller.js";
import { startPolling } from "../../app/polling.js";
import { getBatchUrl, getScheduleUrl, getSessionUrl } from "../../app/urls.js";
import { renderActionButton, showConfirmDialog } from "../../components/actions.js";
import { formatCount, formatDateTime, formatUsd, truncateText } from "../../components/format.js";
import {
  renderBackLink,
  renderHeading,
  renderPage,
  renderProperties,
  renderSection,
} from "../../components/layout.js";
import { createPaginatedList } from "../../components/pagination.js";
import { createSlot } from "../../components/rendering.js";
import { renderStatusBadge } from "../../components/status.js";
import { createTable } from "../../components/table.js";
import { renderLongText } from "../../components/text.js";
import { h, renderNotice } from "../../dom.js";
import { CATCH_UP_LABELS, OVERLAP_LABELS, renderDueTimes } from "./shared.js";

function renderControls(name, isPaused, isInConfig) {
  const url = path`/schedules/${name}`;
  const deleteDialog = {
    title: `Delete ${name}?`,
    text: "The schedule will not run again. A run in progress continues.",
    confirmLabel: "Delete the schedule",
    isDestructive: true,
  };
  async function deleteSchedule() {
    await sendMutation(url, { method: "DELETE" });
    location.hash = "#/schedules";
  }
  return [
    renderActionButton("button", "Run now", () => sendMutation(`${url}/trigger`)),
    renderActionButton("button", isPaused ? "Resume" : "Pause", () =>
      sendMutation(`${url}/${isPaused ? "resume" : "pause"}`),
    ),
    !isInConfig && [
      h("a.button", { href: `${getScheduleUrl(name)}/edit` }, "Edit"),
      renderActionButton("button.danger", "Delete", () =>
        showConfirmDialog(deleteDialog, deleteSchedule),
      ),
    ],
  ];
}

const formatBudget = ({ tokens, usd }) =>
  [tokens && `${formatCount(tokens)} tokens`, usd && formatUsd(usd)].filter(Boolean).join(" or ");

const renderSettings = (schedule) => [
  renderProperties(
    ["Status", renderStatusBadge(schedule.paused ? "paused" : "active")],
    ["Agent", schedule.agent],
    ["When", schedule.in_words],
    ["Time zone", schedule.timezone],
    ["If a run is still in progress", OVERLAP_LABELS.get(schedule.overlap)],
    ["After downtime", CATCH_UP_LABELS.get(schedule.catch_up)],
    ["Budget of each run", formatBudget(schedule.budget)],
    ["Webhook", schedule.webhook_host],
  ),
  schedule.in_config &&
    renderNotice(
      "neutral",
      "This schedule is defined in the agent's config. You can pause it here; to change it, edit the config.",
    ),
];

function createPastRunList(name, timeZone, signal) {
  function renderTickCell({ scheduled_for, session_id, batch_id, error }) {
    const href =
      canAccessUser(`system:${name}`) &&
      (session_id ? getSessionUrl(session_id) : batch_id && getBatchUrl(batch_id));
    return [
      h(href ? "a" : "span", { href }, formatDateTime(scheduled_for, timeZone)),
      error && h(".hint.truncate", truncateText(error.message)),
    ];
  }
  const view = createTable(
    [
      ["Past runs", renderTickCell, ".main"],
      ["Outcome", (tick) => renderStatusBadge(tick.status)],
    ],
    (tick) => tick.scheduled_for,
  );
  return createPaginatedList({
    url: path`/schedules/${name}/ticks`,
    signal,
    view,
    renderEmpty: () => h("p.muted.placeholder", "This schedule has not run yet."),
  });
}

export async function renderSchedulePage({ id: name, signal }) {
  const url = path`/schedules/${name}`;
  const [controlsSlot, settingsSlot] = [createSlot(renderControls), createSlot(renderSettings)];
  const requestSlot = createSlot((text, isBatch) => [
    isBatch && h("p.hint", "Each run is a batch."),
    text && renderLongText(text, ".plain-text"),
  ]);
  const nextRunsSlot = createSlot((dueTimes, timeZone, isPaused) =>
    isPaused
      ? h("p.muted", "None while the schedule is paused.")
      : renderDueTimes(dueTimes, timeZone),
  );
  let currentSchedule;
  await startPolling(signal, 5000, async () => {
    const [schedule, dueTimes] = await Promise.all([getJson(url), getJson(`${url}/next`)]);
    currentSchedule = schedule;
    if (hasWriteScope()) controlsSlot.update(name, schedule.paused, schedule.in_config);
    settingsSlot.update(schedule);
    requestSlot.update(schedule.request, schedule.starts_a_batch);
    nextRunsSlot.update(dueTimes.data, schedule.timezone, schedule.paused);
  });
  return renderPage(
    renderBackLink("#/schedules", "Schedules"),
    renderHeading(name, controlsSlot),
    settingsSlot,
    h(
      ".grid.wide",
      renderSection("Request", null, requestSlot),
      renderSection("Next runs", null, nextRunsSlot),
    ),
    h(".card.flush", await createPastRunList(name, currentSchedule.timezone, signal)),
  );
}
