// Status badges and progress meters. Each badge has an icon and a label as well as a colour.

import { h, renderNotice } from "../dom.js";
import { formatCount, formatLabel } from "./format.js";
import { renderIcon } from "./icons.js";

// Each entry is [variant, icon name, statuses].
const STATUS_STYLES = [
  ["success", "check", ["completed", "ran", "active"]],
  ["info", "spinner", ["running", "planning", "reporting", "cancelling"]],
  ["info", "check", ["handed_off", "awaited"]],
  ["warning", "pause", ["waiting", "paused", "blocked"]],
  ["warning", "alert", ["partial", "missed", "overdue"]],
  ["warning", "retry", ["retrying", "rescued", "handed_over", "postponed"]],
  ["error", "close", ["failed", "timed_out"]],
  ["neutral", "dash", ["cancelled", "skipped"]],
];
const getStatusStyle = (status) =>
  STATUS_STYLES.find(([, , statuses]) => statuses.includes(status)) ?? ["neutral", "idle"];

export const SESSION_STATUSES = [
  "completed",
  "partial",
  "failed",
  "timed_out",
  "cancelled",
  "waiting",
  "running",
  "queued",
];

export const getStatusVariant = (status) => getStatusStyle(status)[0];
export const renderStatusIcon = (status) => renderIcon(getStatusStyle(status)[1]);
export const renderStatusBadge = (status) =>
  h(`span.badge.${getStatusVariant(status)}`, renderStatusIcon(status), formatLabel(status));

/** Renders the `error` of a session, step or batch, if it has one. */
export const renderErrorNotice = ({ status, error }) =>
  error &&
  renderNotice(getStatusVariant(status), h("strong", formatLabel(error.code), ". "), error.message);

/** `segments` is an array of [variant, value] pairs. */
export const renderMeter = (segments, total, label) =>
  h(
    ".meter",
    { role: "img", "aria-label": label },
    segments.map(
      ([variant, value]) =>
        value > 0 && h(`span.${variant}`, { style: { width: `${(100 * value) / total}%` } }),
    ),
  );

export const countFinishedItems = ({ total, counts }) =>
  total - (counts.queued ?? 0) - (counts.running ?? 0) - (counts.waiting ?? 0);

/** Renders one meter segment per item status. Queued items are the unfilled remainder. */
export const renderBatchProgress = (batch) =>
  renderMeter(
    SESSION_STATUSES.slice(0, -1).map((status) => [getStatusVariant(status), batch.counts[status]]),
    batch.total,
    `${formatCount(countFinishedItems(batch))} of ${formatCount(batch.total)} ended`,
  );
