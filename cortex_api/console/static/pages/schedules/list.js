// The schedule list page.

import { hasWriteScope } from "../../app/caller.js";
import { getScheduleUrl } from "../../app/urls.js";
import { renderRelativeTime, truncateText } from "../../components/format.js";
import { renderHeading, renderPage } from "../../components/layout.js";
import { createPaginatedList } from "../../components/pagination.js";
import { renderStatusBadge } from "../../components/status.js";
import { createTable } from "../../components/table.js";
import { h, renderEmptyState } from "../../dom.js";

const SCHEDULE_COLUMNS = [
  [
    "Schedule",
    (schedule) => [
      h(
        ".row.nowrap",
        h("a.truncate", { href: getScheduleUrl(schedule.name) }, schedule.name),
        schedule.paused && renderStatusBadge("paused"),
      ),
      h(".hint.truncate", truncateText(schedule.request ?? "A batch")),
    ],
    ".main",
  ],
  [
    "When",
    (schedule) => [h(".truncate", schedule.in_words), h(".hint", schedule.timezone)],
    ".recurrence.desktop-only",
  ],
  [
    "Next run",
    (schedule) => !schedule.paused && renderRelativeTime(schedule.next_at),
    ".number.desktop-only",
  ],
  [
    "Last run",
    ({ last_tick: tick }) => (tick ? renderStatusBadge(tick.status) : h("span.muted", "None yet")),
    ".number",
  ],
];

export async function renderScheduleListPage({ signal }) {
  const renderCreateLink = (label) =>
    hasWriteScope() && h("a.button.primary", { href: "#/schedules/+" }, label);
  const renderEmpty = () =>
    renderEmptyState(
      "No schedules yet",
      h("p", "A schedule sends the agent a request at set times, such as a report each morning."),
      renderCreateLink("Add one"),
    );
  const view = createTable(SCHEDULE_COLUMNS, (schedule) => schedule.name);
  return renderPage(
    renderHeading("Schedules", renderCreateLink("New schedule")),
    h(".card.flush", await createPaginatedList({ url: "/schedules", signal, view, renderEmpty })),
  );
}
