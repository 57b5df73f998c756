// The overview's demand and worker sections, which only operators can access.

import { getJson } from "../../app/api.js";
import { startPolling } from "../../app/polling.js";
import { renderChart } from "../../components/chart.js";
import {
  formatCompact,
  formatCount,
  formatPlural,
  formatTime,
  sumValues,
} from "../../components/format.js";
import { renderSection, renderTile } from "../../components/layout.js";
import { createSlot } from "../../components/rendering.js";
import { renderMeter } from "../../components/status.js";
import { h, renderInlineCode, renderNotice } from "../../dom.js";

const [MAX_SAMPLES, MAX_LISTED_WORKERS] = [60, 50];
const demandSamples = []; // Collected in the browser, because the API stores no demand history.

function renderDemandChart(samples) {
  const columns = Array.from(
    { length: MAX_SAMPLES },
    (_, index) => samples[index - MAX_SAMPLES + samples.length] ?? { label: "", values: [] },
  );
  return renderChart({
    series: [
      ["Running", "info"],
      ["Waiting for a worker", "warning"],
    ],
    columns,
    formatValue: formatCompact,
    emptyText: "Nothing is ready to run.",
  });
}

function renderWorkerList(workers) {
  const renderWorker = ({ id, queues, running, concurrency }) =>
    h(
      "li",
      h(
        ".row.nowrap",
        h("span.mono.truncate.grow", id),
        h("span.hint", `${formatCount(running)} of ${formatCount(concurrency)} busy`),
      ),
      renderMeter([["info", running]], concurrency, `${running} of ${concurrency} busy`),
      h(".hint.truncate", `Queues: ${queues.join(", ")}`),
    );
  if (!workers.length)
    return h(
      "p.muted.placeholder",
      renderInlineCode("No worker is running. Start one with `cortex worker`."),
    );
  const unlistedCount = workers.length - MAX_LISTED_WORKERS;
  return h(
    "ul.entries.scrollable",
    workers.slice(0, MAX_LISTED_WORKERS).map(renderWorker),
    unlistedCount > 0 && h("li.muted", `And ${formatCount(unlistedCount)} more.`),
  );
}

export async function createFleetViews(signal) {
  const [demandSlot, workersSlot] = [createSlot(renderDemandChart), createSlot(renderWorkerList)];
  const tilesSlot = createSlot((demand, workerCount, capacity) => [
    renderTile("Demand", formatCount(demand), "Ready or running"),
    renderTile("Workers", formatCount(workerCount), `Capacity: ${formatPlural(capacity, "step")}`),
  ]);
  const warningSlot = createSlot(
    (isStalled) =>
      isStalled &&
      renderNotice(
        "warning",
        h("strong", "Work is queued, and no worker is running. "),
        "Nothing is lost: queued work runs when a worker starts.",
      ),
  );
  await startPolling(signal, 2000, async () => {
    const [{ demand }, { data: workers }] = await Promise.all([
      getJson("/scaling"),
      getJson("/workers"),
    ]);
    const runningCount = sumValues(workers.map((worker) => worker.running));
    demandSamples.push({
      label: formatTime(Date.now(), { second: "2-digit" }),
      values: [runningCount, Math.max(0, demand - runningCount)],
    });
    demandSamples.splice(0, demandSamples.length - MAX_SAMPLES);
    demandSlot.update(demandSamples);
    // `last_seen_at` is dropped so that a heartbeat does not re-render the list.
    workersSlot.update(workers.map(({ last_seen_at, ...worker }) => worker));
    tilesSlot.update(
      demand,
      workers.length,
      sumValues(workers.map((worker) => worker.concurrency)),
    );
    warningSlot.update(demand > 0 && !workers.length);
  });
  return {
    tiles: tilesSlot,
    warning: warningSlot,
    sections: [
      renderSection("Demand", h("span.hint", "While this page is open"), demandSlot),
      renderSection("Workers", null, workersSlot),
    ],
  };
}
