// The session list page, sorted newest first.

import { caller } from "../../app/caller.js";
import { getSessionUrl, setUrlParams } from "../../app/urls.js";
import { showErrorToast } from "../../components/actions.js";
import { getAgentName } from "../../components/agents.js";
import {
  formatCompact,
  formatDuration,
  formatLabel,
  formatUsd,
  renderRelativeTime,
  truncateText,
} from "../../components/format.js";
import { renderHeading, renderPage, renderSelect } from "../../components/layout.js";
import { createPaginatedList } from "../../components/pagination.js";
import { renderStatusBadge, SESSION_STATUSES } from "../../components/status.js";
import { createTable } from "../../components/table.js";
import { h, renderEmptyState } from "../../dom.js";

const FILTER_LABELS = {
  user_id: "User",
  schedule: "Schedule",
  batch_id: "Batch id",
  thread_id: "Thread id",
};

function renderRequestCell(session) {
  const metadata = [
    caller.user_id === null && session.user_id,
    getAgentName(session),
    session.custom_id && `item ${session.custom_id} of a batch`,
    session.error?.message,
  ];
  return [
    h(
      "a.truncate",
      { href: getSessionUrl(session.session_id), dir: "auto" },
      truncateText(session.request),
    ),
    h(".hint.truncate", truncateText(metadata.filter(Boolean).join(" · "))),
  ];
}

export const SESSION_COLUMNS = [
  ["Request", renderRequestCell, ".main"],
  ["Status", (session) => renderStatusBadge(session.status)],
  [
    "Tasks",
    ({ task_completion: completion }) =>
      completion.total_tasks > 0 && `${completion.completed_tasks}/${completion.total_tasks}`,
    ".number.desktop-only",
  ],
  ["Tokens", (session) => formatCompact(session.token_usage.total_tokens), ".number.desktop-only"],
  ["Cost", (session) => formatUsd(session.token_usage.cost_usd), ".number.desktop-only"],
  [
    "Duration",
    (session) => session.duration_seconds !== null && formatDuration(session.duration_seconds),
    ".number.desktop-only",
  ],
  ["Submitted", (session) => renderRelativeTime(session.created_at), ".number.desktop-only.muted"],
];

const renderEmpty = ({ single: excludesBatchItems, ...filters }) =>
  Object.values(filters).some(Boolean)
    ? renderEmptyState(
        "No session matches",
        h("p", "A name or an id must match exactly."),
        h("a.button", { href: "#/sessions" }, "Clear the filters"),
      )
    : renderEmptyState(
        "No sessions yet",
        h(
          "p",
          "Each request to the agent is a session. Send a request, and watch its tasks run here.",
          excludesBatchItems && " Batch items are excluded from this list.",
        ),
        h("a.button.primary", { href: "#/chat" }, "Start a chat"),
      );

export async function renderSessionListPage({ params, signal }) {
  const statusOptions = [
    ["", "Any status"],
    ...SESSION_STATUSES.map((status) => [status, formatLabel(status)]),
  ];
  const filterNames = Object.keys(FILTER_LABELS).filter(
    (name) => name !== "user_id" || caller.user_id === null,
  );
  const inputs = [
    renderSelect(
      { name: "status", "aria-label": "Status", value: params.status ?? "" },
      statusOptions,
    ),
    renderSelect({ name: "items", "aria-label": "Batch items", value: params.items ?? "" }, [
      ["", "No batch items"],
      ["1", "With batch items"],
    ]),
    ...filterNames.map((name) =>
      h("input", {
        type: "search",
        name,
        "aria-label": FILTER_LABELS[name],
        placeholder: FILTER_LABELS[name],
        value: params[name],
      }),
    ),
  ];
  const readFilters = () =>
    Object.fromEntries(inputs.map(({ name, value }) => [name, value.trim()]));
  const buildApiParams = ({ items, ...filters }) => ({
    ...filters,
    single: !items && !filters.batch_id,
  });
  const view = createTable(SESSION_COLUMNS, (session) => session.session_id);
  const sessionList = await createPaginatedList({
    url: "/sessions",
    params: buildApiParams(readFilters()),
    signal,
    view,
    renderEmpty,
  });
  let debounceTimer;
  function oninput() {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(() => {
      if (signal.aborted) return;
      setUrlParams(readFilters());
      sessionList.setFilter(buildApiParams(readFilters())).catch(showErrorToast);
    }, 200);
  }
  return renderPage(
    renderHeading("Sessions"),
    h(".filters", { role: "search", oninput }, inputs),
    h(".card.flush", sessionList),
  );
}
