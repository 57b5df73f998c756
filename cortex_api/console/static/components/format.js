// Formats numbers, text, durations and timestamps.

import { h } from "../dom.js";

const NUMBER_FORMAT = new Intl.NumberFormat("en");
const COMPACT_FORMAT = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumFractionDigits: 1,
});
const RELATIVE_TIME_FORMAT = new Intl.RelativeTimeFormat("en", { style: "short" });
const SECONDS_PER_UNIT = [
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
];

export const formatCount = (count) => NUMBER_FORMAT.format(count);
export const formatCompact = (number) => COMPACT_FORMAT.format(number);
export const formatPlural = (count, noun) =>
  `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
/** Converts a snake_case `code` to sentence case: "timed_out" becomes "Timed out". */
export const formatLabel = (code) =>
  code.charAt(0).toUpperCase() + code.slice(1).replaceAll("_", " ");
export const sumValues = (values) => values.reduce((total, value) => total + (value ?? 0), 0);

/** Limits `text`, which may have a million characters, to `maxLength` plus an ellipsis. */
export const truncateText = (text, maxLength = 200) =>
  text.length > maxLength ? `${text.slice(0, maxLength).toWellFormed()}…` : text;

export function formatUsd(usd) {
  if (usd === null) return "No price";
  const precision = usd > 0 && usd < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return usd.toLocaleString("en", { style: "currency", currency: "USD", ...precision });
}

export function formatBytes(size) {
  if (size < 1024) return formatPlural(size, "byte");
  return size < 2 ** 20 ? `${Math.round(size / 1024)} KB` : `${+(size / 2 ** 20).toFixed(1)} MB`;
}

export function formatDuration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.5) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const roundedSeconds = Math.round(seconds);
  if (roundedSeconds < 3600)
    return `${Math.floor(roundedSeconds / 60)} min ${roundedSeconds % 60} s`;
  return `${Math.floor(roundedSeconds / 3600)} h ${Math.floor((roundedSeconds % 3600) / 60)} min`;
}

/** `endTime` defaults to the current time. */
export const getElapsedSeconds = (startTime, endTime) =>
  Math.max(0, (new Date(endTime ?? Date.now()) - new Date(startTime)) / 1000);

/** Returns a falsy value unless the step has both started and finished. */
export const formatStepDuration = ({ started_at, finished_at }) =>
  started_at && finished_at && formatDuration(getElapsedSeconds(started_at, finished_at));

export const formatTime = (time, options) =>
  new Date(time).toLocaleString(undefined, { hour: "2-digit", minute: "2-digit", ...options });

/** `timeZone` defaults to the browser's time zone. */
export function formatDateTime(time, timeZone) {
  const date = new Date(time);
  const dateOptions = { weekday: "short", day: "numeric", month: "short", year: "numeric" };
  const timeOptions = {
    hour: "2-digit",
    minute: "2-digit",
    second: date.getSeconds() ? "2-digit" : undefined,
  };
  return date.toLocaleString(undefined, {
    ...dateOptions,
    ...timeOptions,
    timeZone,
    timeZoneName: "short",
  });
}

function formatRelativeTime(time) {
  const seconds = (new Date(time) - Date.now()) / 1000;
  const [unit, unitSeconds] =
    SECONDS_PER_UNIT.find(([, unitSeconds]) => Math.abs(seconds) >= unitSeconds) ?? [];
  if (unit) return RELATIVE_TIME_FORMAT.format(Math.round(seconds / unitSeconds), unit);
  return seconds > 5 ? "within a minute" : "just now";
}

/** Renders a <time> element whose text the interval below refreshes. */
export const renderRelativeTime = (time) =>
  h(
    "time.relative-time",
    { datetime: time, title: formatDateTime(time) },
    formatRelativeTime(time),
  );

setInterval(() => {
  for (const element of document.querySelectorAll("time.relative-time"))
    element.firstChild.data = formatRelativeTime(element.dateTime);
}, 20_000);
