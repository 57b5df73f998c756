// Policy labels and the due time list, shared by the schedule detail and edit pages.

import { formatDateTime, renderRelativeTime } from "../../components/format.js";
import { h } from "../../dom.js";

export const OVERLAP_LABELS = new Map([
  ["skip", "Skip the new run"],
  ["queue", "Queue the new run"],
  ["allow", "Run both"],
  ["replace", "Cancel the old run"],
]);
export const CATCH_UP_LABELS = new Map([
  ["latest", "Start the latest missed run"],
  ["all", "Start every missed run"],
  ["none", "Skip missed runs"],
]);

export const renderDueTimes = (dueTimes, timeZone) =>
  h(
    "ul.entries",
    dueTimes.map((time) =>
      h(
        "li.row.space-between",
        h("span", formatDateTime(time, timeZone)),
        h("span.hint", renderRelativeTime(time)),
      ),
    ),
  );
