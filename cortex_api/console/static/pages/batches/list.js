// The batch list page, sorted newest first.

import { caller, hasWriteScope } from "../../app/caller.js";
import { getBatchUrl } from "../../app/urls.js";
import {
  formatCount,
  formatPlural,
  formatUsd,
  renderRelativeTime,
  truncateText,
} from "../../components/format.js";
import { renderHeading, renderPage } from "../../components/layout.js";
import { createPaginatedList } from "../../components/pagination.js";
import {
  countFinishedItems,
  renderBatchProgress,
  renderStatusBadge,
} from "../../components/status.js";
import { createTable } from "../../components/table.js";
import { h, renderEmptyState } from "../../dom.js";

export const getBatchTitle = (batch) =>
  truncateText(batch.template ?? formatPlural(batch.total, "request"), 120);

const BATCH_COLUMNS = [
  [
    "Batch",
    (batch) => [
      h("a.truncate", { href: getBatchUrl(batch.batch_id), dir: "auto" }, getBatchTitle(batch)),
      h(
        ".hint.truncate",
        `${formatCount(countFinishedItems(batch))} of ${formatCount(batch.total)} ended`,
        caller.user_id === null && ` · ${batch.user_id}`,
      ),
    ],
    ".main",
  ],
  ["Status", (batch) => renderStatusBadge(batch.status)],
  ["Progress", renderBatchProgress, ".progress.desktop-only"],
  ["Cost", (batch) => formatUsd(batch.cost_usd), ".number.desktop-only"],
  ["Submitted", (batch) => renderRelativeTime(batch.created_at), ".number.desktop-only.muted"],
];

export async function renderBatchListPage({ signal }) {
  const renderCreateLink = (label) =>
    hasWriteScope() && h("a.button.primary", { href: "#/batches/+" }, label);
  const renderEmpty = () =>
    renderEmptyState(
      "No batches yet",
      h("p", "A batch runs one request for each row of a CSV, xlsx or JSON Lines file."),
      renderCreateLink("Upload a file"),
    );
  const view = createTable(BATCH_COLUMNS, (batch) => batch.batch_id);
  return renderPage(
    renderHeading("Batches", renderCreateLink("New batch")),
    h(
      ".card.flush",
      await createPaginatedList({ url: "/batches", limit: 15, signal, view, renderEmpty }),
    ),
  );
}
