// A session's timeline: one track of runs per worker, and a list of retries and rescues.

import { formatCount, formatDuration, formatLabel, truncateText } from "../../components/format.js";
import { createKeyedList, createSlot } from "../../components/rendering.js";
import { getStatusVariant, renderStatusBadge } from "../../components/status.js";
import { h } from "../../dom.js";
import { getStepLabel } from "./runs.js";

const [MAX_RUNS_WITH_LABEL_OVERFLOW, MAX_RUNS, MAX_INTERRUPTIONS] = [40, 1000, 100];

/**
 * Returns a scale whose `getPosition(time)` is a percentage from 0 to 100. Long idle gaps are
 * compressed so that they do not dominate the timeline. `runs` must be sorted by `start`.
 */
function createTimeScale(runs) {
  const [startTime, idleGaps] = [runs[0].start, []];
  let endTime = startTime;
  for (const run of runs) {
    if (run.start > endTime) idleGaps.push({ start: endTime, durationMs: run.start - endTime });
    endTime = Math.max(endTime, run.end);
  }
  const busyMs = Math.max(
    1,
    idleGaps.reduce((remainingMs, gap) => remainingMs - gap.durationMs, endTime - startTime),
  );
  const longGaps = idleGaps.filter((gap) => gap.durationMs > Math.max(busyMs / 2, 2000));
  const compressedGapMs = busyMs / Math.max(8, 2 * longGaps.length);
  const getCompressedOffset = (time) =>
    longGaps.reduce(
      (offset, gap) => (time > gap.start ? offset - gap.durationMs + compressedGapMs : offset),
      time - startTime,
    );
  return {
    startTime,
    endTime,
    longGaps,
    getPosition: (time) =>
      (100 * getCompressedOffset(time)) / Math.max(1, getCompressedOffset(endTime)),
  };
}

/**
 * Assigns each run to the first free lane. If `allowLabelOverflow` is true, a label may extend
 * beyond its bar, and the label's width is reserved in the lane.
 */
function assignLanes(runs, trackWidthPx, allowLabelOverflow) {
  const laneEnds = [];
  return runs.map(({ id, step, status, left, right, durationText }) => {
    const labelWidth = (100 * (getStepLabel(step).length * 7 + 12)) / trackWidthPx;
    const hasLabel = labelWidth <= right - left || (allowLabelOverflow && labelWidth < 50);
    const isLabelLeft = hasLabel && left + labelWidth > 100;
    const [reservedLeft, reservedRight] = isLabelLeft
      ? [left - labelWidth, right]
      : [left, Math.max(right, hasLabel ? left + labelWidth : 0)];
    const freeLane = laneEnds.findIndex((laneEnd) => laneEnd <= reservedLeft);
    const lane = freeLane < 0 ? laneEnds.length : freeLane;
    laneEnds[lane] = reservedRight;
    return { id, step, status, left, right, durationText, lane, hasLabel, isLabelLeft };
  });
}

const getPositionStyle = (left, right) => ({
  left: `${left.toFixed(2)}%`,
  width: `${(right - left).toFixed(2)}%`,
});

const renderBar = ({ step, status, lane, left, right, durationText, hasLabel, isLabelLeft }) =>
  h(
    `.bar.${getStatusVariant(status)}${isLabelLeft ? ".label-left" : ""}`,
    {
      "data-step": step,
      title: `${getStepLabel(step)}: ${formatLabel(status).toLowerCase()}, ${durationText}`,
      style: { ...getPositionStyle(left, right), "--lane-index": lane },
    },
    hasLabel && h("bdi", getStepLabel(step)),
  );

function createTrackView(initialTrack) {
  const barList = createKeyedList(h(".bars"), (run) => run.id, renderBar);
  const element = h(
    ".track",
    { role: "group", "aria-label": initialTrack.name },
    h(".truncate.hint.mono", { title: initialTrack.name }, initialTrack.name),
    barList,
  );
  element.update = ({ runs }) => {
    barList
      .update(runs)
      .style.setProperty("--lane-count", Math.max(...runs.map((run) => run.lane)) + 1);
    return element;
  };
  return element.update(initialTrack);
}

const renderInterruption = ({ step, code, message, offsetText }) =>
  h(
    "li.row",
    h("span.hint.number", `+${offsetText}`),
    renderStatusBadge(code),
    h("span.mono", getStepLabel(step)),
    h("span.muted", truncateText(message, 300)),
  );

/** `update(runHistory)` takes a RunHistory. `onSelect` receives the step ID of a clicked bar. */
export function createTimeline(onSelect) {
  const trackList = createKeyedList(h(".tracks"), (track) => track.name, createTrackView);
  const gapsSlot = createSlot(
    (gaps) =>
      gaps.map(({ left, right, durationText }) =>
        h(
          ".idle-gap",
          { style: getPositionStyle(left, right), title: `Nothing ran for ${durationText}` },
          durationText,
        ),
      ),
    ".idle-gaps",
  );
  const axisSlot = createSlot(
    (durationText, omittedCount) => [
      h("span", "0"),
      omittedCount > 0 && h("span", `${formatCount(omittedCount)} earlier runs are not shown`),
      h("span", durationText),
    ],
    ".axis.hint",
  );
  const interruptionList = createKeyedList(
    h("ul.entries.scrollable", { "aria-label": "Retries and rescues" }),
    (interruption) => interruption.id,
    renderInterruption,
  );
  const onclick = ({ target }) =>
    target.closest(".bar") && onSelect(target.closest(".bar").dataset.step);
  const element = h(
    ".stack",
    h(".timeline", { onclick }, h(".plot-area", gapsSlot, trackList), axisSlot),
    interruptionList,
  );

  let currentHistory = { runs: [] };
  new ResizeObserver(() => requestAnimationFrame(() => element.update(currentHistory))).observe(
    axisSlot,
  );
  element.update = (runHistory) => {
    const { runs, interruptions } = (currentHistory = runHistory);
    if (!runs.length) return;
    const now = Math.max(Date.now(), runs.at(-1).start);
    const visibleRuns = runs
      .slice(-MAX_RUNS)
      .map((run) => ({ ...run, end: run.end ?? now }))
      .sort((a, b) => a.start - b.start);
    const { startTime, endTime, longGaps, getPosition } = createTimeScale(visibleRuns);
    const measureInterval = (start, end) => ({
      left: getPosition(start),
      right: getPosition(end),
      durationText: formatDuration((end - start) / 1000),
    });
    const runsByWorker = Map.groupBy(
      visibleRuns.map((run) => ({ ...run, ...measureInterval(run.start, run.end) })),
      (run) => run.worker ?? "Session",
    );
    trackList.update(
      [...runsByWorker].map(([name, workerRuns]) => ({
        name,
        runs: assignLanes(
          workerRuns,
          gapsSlot.clientWidth || 1,
          visibleRuns.length <= MAX_RUNS_WITH_LABEL_OVERFLOW,
        ),
      })),
    );
    gapsSlot.update(longGaps.map((gap) => measureInterval(gap.start, gap.start + gap.durationMs)));
    axisSlot.update(formatDuration((endTime - startTime) / 1000), runs.length - visibleRuns.length);
    interruptionList.update(
      interruptions
        .slice(-MAX_INTERRUPTIONS)
        .map((interruption) => ({
          ...interruption,
          offsetText: formatDuration(Math.max(0, interruption.time - runs[0].start) / 1000),
        })),
    );
  };
  return element;
}
