// The overview's spending section, by day and by model.

import { renderChart } from "../../components/chart.js";
import { formatCompact, formatPlural, formatUsd, sumValues } from "../../components/format.js";
import { h } from "../../dom.js";

export function renderSpending(stats, days) {
  const hasPrices = stats.every((row) => row.cost_usd !== null);
  const sumSpending = (rows) =>
    sumValues(rows.map((row) => (hasPrices ? row.cost_usd : row.total_tokens)));
  const formatValue = hasPrices ? formatUsd : formatCompact;
  const columns = days.map((day) => ({
    label: new Date(day).toLocaleDateString(undefined, {
      day: "numeric",
      month: "short",
      timeZone: "UTC",
    }),
    values: [sumSpending(stats.filter((row) => row.group.day === day))],
  }));
  const modelGroups = [...Map.groupBy(stats, (row) => row.group.model)].sort(
    (a, b) => sumSpending(b[1]) - sumSpending(a[1]),
  );
  const renderModel = ([name, rows]) =>
    h(
      "li.row.nowrap",
      h("span.truncate.grow.mono", name),
      h("span.hint", formatPlural(sumValues(rows.map((row) => row.calls)), "call")),
      formatValue(sumSpending(rows)),
    );
  return [
    renderChart({
      series: [[hasPrices ? "Cost" : "Tokens", "info"]],
      columns,
      formatValue,
      minAxisMax: hasPrices ? 0.01 : 2,
      emptyText: "No model has been called.",
    }),
    !hasPrices && h("p.hint", "Shown in tokens, because at least one model has no known price."),
    modelGroups.length > 0 && h("ul.entries", modelGroups.map(renderModel)),
  ];
}
