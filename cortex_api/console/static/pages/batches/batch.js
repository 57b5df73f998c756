// The batch detail page: progress, items and result downloads.

import { getJson, path, sendMutation } from "../../app/api.js";
import { hasWriteScope } from "../../app/caller.js";
import { startPolling } from "../../app/polling.js";
import { getSessionUrl, setUrlParams } from "../../app/urls.js";
import { renderActionButton, showConfirmDialog, showErrorToast } from "../../components/actions.js";
import { runWithBudgetPrompt } from "../../components/budget.js";
import { downloadFile } from "../../components/files.js";
import {
  formatCount,
  formatDuration,
  formatLabel,
  formatPlural,
  formatUsd,
  getElapsedSeconds,
  renderRelativeTime,
  truncateText,
} from "../../components/format.js";
import {
  renderBackLink,
  renderHeading,
  renderPage,
  renderProperties,
  renderSection,
  renderToggleGroup,
} from "../../components/layout.js";
import { createMarkdownView } from "../../components/markdown.js";
import { createPaginatedList } from "../../components/pagination.js";
import { createSlot } from "../../components/rendering.js";
import {
  countFinishedItems,
  renderBatchProgress,
  renderErrorNotice,
  renderStatusBadge,
  SESSION_STATUSES,
} from "../../components/status.js";
import { createTable } from "../../components/table.js";
import { h } from "../../dom.js";
import { getBatchTitle } from "./list.js";

const renderOutcome = ({ error, response }) =>
  h(
    error ? ".hint.truncate.error.variant-text" : ".hint.truncate",
    { dir: "auto" },
    truncateText(error?.message ?? response ?? ""),
  );
const ITEM_COLUMNS = [
  ["Id", (item) => h(".truncate", item.custom_id), ".mono.id.desktop-only"],
  [
    "Request and answer",
    (item) => [
      h(
        "a.truncate",
        { href: getSessionUrl(item.session_id), dir: "auto" },
        truncateText(item.request),
      ),
      renderOutcome(item),
    ],
    ".main",
  ],
  ["Status", (item) => renderStatusBadge(item.status)],
  ["Score", (item) => item.validation_score?.toFixed(2), ".number.desktop-only"],
  ["Cost", (item) => formatUsd(item.cost_usd), ".number.desktop-only"],
];
const CANCEL_DIALOG = {
  title: "Cancel this batch?",
  text: "Calls in flight are dropped. Finished items keep their results, and the rest can be retried later.",
  confirmLabel: "Cancel the batch",
  isDestructive: true,
};
const MAX_LISTED_SESSIONS = 10;

/** Lists the items that a resume or retry skipped, and offers to retry them too. */
function confirmSkippedItems({
  batch_id: batchId,
  skipped_count: skippedCount,
  skipped_session_ids: sessionIds,
}) {
  if (!skippedCount) return;
  const renderLink = (sessionId) =>
    h("li", h("a.mono", { href: getSessionUrl(sessionId) }, sessionId));
  const unlistedCount = skippedCount - MAX_LISTED_SESSIONS;
  const dialog = {
    title: `Skipped ${formatPlural(skippedCount, "item")}`,
    text: "A tool call in each of these sessions may already have had its effect. Check in the tool's own system before you repeat the calls.",
    fields: h(
      "ul",
      sessionIds.slice(0, MAX_LISTED_SESSIONS).map(renderLink),
      unlistedCount > 0 && h("li", `and ${formatCount(unlistedCount)} more`),
    ),
    confirmLabel: "Repeat the calls",
    isDestructive: true,
  };
  const json = { include_unknown_outcomes: true };
  showConfirmDialog(dialog, () => sendMutation(path`/batches/${batchId}/retry`, { json }));
}

function renderControls(batch, retryableCount) {
  const { status, batch_id: batchId } = batch;
  const sendAction = (action, json) => sendMutation(path`/batches/${batchId}/${action}`, { json });
  const continueBatch = (action) =>
    runWithBudgetPrompt(batch, formatLabel(action), async (json) =>
      confirmSkippedItems(await sendAction(action, json)),
    );
  const retryDialog = {
    title: `Retry ${formatPlural(retryableCount, "item")}?`,
    text: "Each item runs only its incomplete steps. An item with a tool call whose outcome is unknown is skipped.",
    confirmLabel: "Retry",
  };
  return [
    status === "running" && renderActionButton("button", "Pause", () => sendAction("pause")),
    status === "paused" &&
      renderActionButton("button.primary", "Resume", () => continueBatch("resume")),
    retryableCount > 0 &&
      status !== "cancelling" &&
      renderActionButton("button", `Retry ${formatPlural(retryableCount, "item")}`, () =>
        showConfirmDialog(retryDialog, () => continueBatch("retry")),
      ),
    !batch.finished_at &&
      status !== "cancelling" &&
      renderActionButton("button.danger", "Cancel", () =>
        showConfirmDialog(CANCEL_DIALOG, () => sendAction("cancel")),
      ),
  ];
}

/**
 * Appends the progress of `batch` to `samples`, and formats an estimate from the throughput of the
 * last 60 s. Returns false until the samples cover 5 items and more than 5 s.
 */
function estimateRemainingTime(samples, batch) {
  if (batch.status !== "running") samples.length = 0;
  samples.push({ time: Date.now(), finishedCount: countFinishedItems(batch) });
  while (samples[0].time < Date.now() - 60_000) samples.shift();
  const [windowItemCount, windowSeconds] = [
    countFinishedItems(batch) - samples[0].finishedCount,
    getElapsedSeconds(samples[0].time),
  ];
  return (
    windowItemCount >= 5 &&
    windowSeconds > 5 &&
    `About ${formatDuration(((batch.total - countFinishedItems(batch)) * windowSeconds) / windowItemCount)}`
  );
}

const renderSummary = (batch, remainingTimeText) => [
  renderProperties(
    ["Status", h("span", { role: "status" }, renderStatusBadge(batch.status))],
    ["Ended", `${formatCount(countFinishedItems(batch))} of ${formatCount(batch.total)}`],
    ["Time left", remainingTimeText],
    [
      "Duration",
      batch.finished_at && formatDuration(getElapsedSeconds(batch.created_at, batch.finished_at)),
    ],
    ["Tokens", formatCount(batch.total_tokens)],
    ["Cost", formatUsd(batch.cost_usd)],
    ["Submitted", renderRelativeTime(batch.created_at)],
    ["User", batch.user_id],
    ["Next probe", batch.probe_at && renderRelativeTime(batch.probe_at)],
  ),
  renderBatchProgress(batch),
];

const renderReport = (report) =>
  report &&
  renderSection(
    "Report",
    h("a", { href: getSessionUrl(report.session_id) }, "Open its session"),
    renderErrorNotice(report),
    report.response ? createMarkdownView(report.response) : renderStatusBadge(report.status),
  );

export async function renderBatchPage({ id: batchId, params, signal }) {
  const url = path`/batches/${batchId}`;
  const progressSamples = [];
  let [batch, statusFilter] = [null, SESSION_STATUSES.includes(params.status) ? params.status : ""];
  const [controlsSlot, summarySlot, errorSlot, reportSlot] = [
    renderControls,
    renderSummary,
    renderErrorNotice,
    renderReport,
  ].map((renderContent) => createSlot(renderContent));

  function setStatusFilter(status) {
    setUrlParams({ status: (statusFilter = status) });
    filterSlot.update(batch.counts, statusFilter);
    itemList.setFilter({ status: statusFilter }).catch(showErrorToast);
  }
  const filterSlot = createSlot((counts, selectedStatus) => {
    const visibleStatuses = SESSION_STATUSES.filter(
      (status) => counts[status] || status === selectedStatus,
    );
    return renderToggleGroup(
      "Status",
      [
        ["", "All"],
        ...visibleStatuses.map((status) => [
          status,
          `${formatLabel(status)} ${formatCount(counts[status] ?? 0)}`,
        ]),
      ],
      selectedStatus,
      setStatusFilter,
    );
  });

  async function loadBatch() {
    const { batch_id, error, budget, finished_at, counts } = (batch = await getJson(url));
    if (hasWriteScope())
      controlsSlot.update(
        { batch_id, status: batch.status, error, budget, finished_at },
        countFinishedItems(batch) - (counts.completed ?? 0),
      );
    summarySlot.update(batch, estimateRemainingTime(progressSamples, batch));
    errorSlot.update({ status: batch.status, error });
    reportSlot.update(batch.report);
    filterSlot.update(counts, statusFilter);
  }

  const view = createTable(ITEM_COLUMNS, (item) => item.session_id);
  const renderEmpty = () => h("p.muted.placeholder", "No item has this status now.");
  const [, itemList] = await Promise.all([
    startPolling(signal, 1000, loadBatch),
    createPaginatedList({
      url: `${url}/items`,
      params: { status: statusFilter },
      intervalMs: 2000,
      signal,
      view,
      renderEmpty,
    }),
  ]);
  const renderDownloadButton = (format, label) =>
    renderActionButton("button", label, () =>
      downloadFile(`${url}/results`, `results-${batchId.slice(-8)}.${format}`, { format }),
    );
  return renderPage(
    renderBackLink("#/batches", "Batches"),
    renderHeading(h("bdi", getBatchTitle(batch)), controlsSlot),
    ...[summarySlot, errorSlot, reportSlot],
    h(
      ".row.space-between",
      filterSlot,
      h(
        ".row",
        renderDownloadButton("csv", "Download CSV"),
        renderDownloadButton("jsonl", "Download JSON Lines"),
      ),
    ),
    h(".card.flush", itemList),
  );
}
