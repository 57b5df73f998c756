// The overview page: demand, workers, throughput, failures and spending.

import { getJson } from "../../app/api.js";
import { caller } from "../../app/caller.js";
import { startPolling } from "../../app/polling.js";
import { getBatchUrl, getScheduleUrl, getSessionUrl, setUrlParams } from "../../app/urls.js";
import { renderChart } from "../../components/chart.js";
import {
  formatCompact,
  formatCount,
  formatTime,
  formatUsd,
  renderRelativeTime,
  sumValues,
  truncateText,
} from "../../components/format.js";
import {
  renderHeading,
  renderPage,
  renderSection,
  renderTile,
  renderToggleGroup,
} from "../../components/layout.js";
import { createSlot } from "../../components/rendering.js";
import { renderStatusBadge } from "../../components/status.js";
import { h } from "../../dom.js";
import { createFleetViews } from "./fleet.js";
import { renderSpending } from "./spending.js";

// Each value is [label, seconds per bucket, bucket count].
const PERIODS = new Map([
  ["hour", ["Hour", 60, 60]],
  ["day", ["Day", 1800, 48]],
  ["week", ["Week", 4 * 3600, 42]],
]);
const SPENDING_DAYS = 14;

async function fetchActivity(period) {
  const [, bucketSeconds, bucketCount] = PERIODS.get(period);
  const startTime =
    (Math.floor(Date.now() / 1000 / bucketSeconds) - bucketCount + 1) * bucketSeconds * 1000;
  const since = new Date(startTime).toISOString();
  const [activity, failures] = await Promise.all([
    getJson("/activity", { since, step: bucketSeconds }),
    getJson("/reports/failed", { since, limit: 5 }),
  ]);
  const countsByTime = new Map(
    activity.data.map((bucket) => [Date.parse(bucket.start), bucket.counts]),
  );
  const columns = Array.from({ length: bucketCount }, (_, index) => {
    const time = startTime + index * bucketSeconds * 1000;
    const { completed, partial, failed, timed_out, cancelled } = countsByTime.get(time) ?? {};
    return {
      label: formatTime(time, bucketSeconds > 60 && { weekday: "short" }),
      values: [completed, partial, sumValues([failed, timed_out]), cancelled],
    };
  });
  return { columns, failures: failures.data };
}

function renderThroughputChart(columns) {
  const series = [
    ["Completed", "success"],
    ["Partial", "warning"],
    ["Failed", "error"],
    ["Cancelled", "neutral"],
  ];
  return renderChart({
    series,
    columns,
    formatValue: formatCompact,
    emptyText: "No session ended in this period.",
  });
}

function renderFailureList(failures) {
  const getFailureUrl = (failure) =>
    failure.session_id
      ? getSessionUrl(failure.session_id)
      : failure.batch_id
        ? getBatchUrl(failure.batch_id)
        : getScheduleUrl(failure.schedule);
  const renderFailure = (failure) =>
    h(
      "li",
      h(
        ".row.nowrap",
        renderStatusBadge(failure.status),
        h(
          "a.truncate.grow",
          { href: getFailureUrl(failure) },
          truncateText(failure.what) || failure.schedule,
        ),
        h("span.hint", renderRelativeTime(failure.since)),
      ),
      h(".hint.truncate", truncateText(failure.error?.message ?? "")),
    );
  return failures.length
    ? h("ul.entries", failures.map(renderFailure))
    : h("p.muted.placeholder", "No failures in this period.");
}

export async function renderOverviewPage({ params, signal }) {
  let period = PERIODS.has(params.period) ? params.period : "day";
  const [throughputSlot, failuresSlot, spendingSlot] = [
    createSlot(renderThroughputChart),
    createSlot(renderFailureList),
    createSlot(renderSpending),
  ];
  const tilesSlot = createSlot(
    (period, [completedCount, partialCount, failedCount], todayUsage) => [
      renderTile("Completed", formatCount(completedCount), `In the last ${period}`),
      renderTile(
        "Failed or partial",
        formatCount(partialCount + failedCount),
        `In the last ${period}`,
        partialCount + failedCount ? ".error" : "",
      ),
      renderTile(
        "Spent today",
        todayUsage.usd === null
          ? `${formatCompact(todayUsage.tokens)} tokens`
          : formatUsd(todayUsage.usd),
        "Since midnight, UTC",
      ),
    ],
  );
  const periodSlot = createSlot((selectedPeriod) =>
    renderToggleGroup(
      "Period",
      [...PERIODS].map(([name, [label]]) => [name, label]),
      selectedPeriod,
      (name) => {
        setUrlParams({ period: (period = name) });
        periodSlot.update(period);
        requestPoll();
      },
    ),
  );

  async function loadOverview() {
    const days = Array.from({ length: SPENDING_DAYS }, (_, index) =>
      new Date(Date.now() - (SPENDING_DAYS - 1 - index) * 86_400_000).toISOString().slice(0, 10),
    );
    const requestedPeriod = period;
    const [activity, { data: stats }] = await Promise.all([
      fetchActivity(requestedPeriod),
      getJson("/stats", { by: ["day", "model"], since: days[0] }),
    ]);
    const todayStats = stats.filter((row) => row.group.day === days.at(-1));
    const costs = todayStats.map((row) => row.cost_usd);
    throughputSlot.update(activity.columns);
    failuresSlot.update(activity.failures);
    spendingSlot.update(stats, days);
    tilesSlot.update(
      requestedPeriod,
      [0, 1, 2].map((index) => sumValues(activity.columns.map(({ values }) => values[index]))),
      {
        usd: costs.includes(null) ? null : sumValues(costs),
        tokens: sumValues(todayStats.map((row) => row.total_tokens)),
      },
    );
  }

  const [requestPoll, fleetViews] = await Promise.all([
    startPolling(signal, 5000, loadOverview),
    caller.is_operator && createFleetViews(signal),
  ]);
  return renderPage(
    renderHeading("Overview", periodSlot.update(period)),
    fleetViews.warning,
    h(".tiles", fleetViews.tiles, tilesSlot),
    renderSection("Throughput", h("span.hint", "Sessions that ended"), throughputSlot),
    h(
      ".grid.wide",
      fleetViews.sections,
      renderSection("Spending", h("span.hint", `Last ${SPENDING_DAYS} days`), spendingSlot),
      renderSection(
        "Failures",
        h("a", { href: "#/sessions?status=failed&items=1" }, "All failed sessions"),
        failuresSlot,
      ),
    ),
  );
}
