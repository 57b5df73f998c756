// A stacked column chart.

import { h } from "../dom.js";
import { sumValues } from "./format.js";

/** Rounds `maxValue` up so that the top and middle ticks of the axis are both round numbers. */
function computeAxisMax(maxValue) {
  const magnitude = 10 ** Math.floor(Math.log10(maxValue));
  return [1, 2, 4, 6, 8, 10].find((factor) => factor * magnitude >= maxValue) * magnitude;
}

/**
 * `series` is an array of [name, variant] pairs. Each of `columns` has a `label`, and `values` in
 * the order of `series`. The y-axis extends to at least `minAxisMax`.
 */
export function renderChart({ series, columns, formatValue, emptyText, minAxisMax = 2 }) {
  const maxTotal = Math.max(...columns.map(({ values }) => sumValues(values)));
  const axisMax = computeAxisMax(Math.max(maxTotal, minAxisMax));
  const describeValues = (values) =>
    series.map(([name], index) => `${name}: ${formatValue(values[index] ?? 0)}`).join(", ");
  const renderColumn = ({ label, values }) =>
    h(
      ".column",
      { title: values.length > 0 && `${label}\n${describeValues(values)}` },
      values.map(
        (value, index) =>
          value > 0 &&
          h(`span.${series[index][1]}`, { style: { height: `${(100 * value) / axisMax}%` } }),
      ),
    );
  const columnDescriptions = columns
    .filter(({ values }) => sumValues(values))
    .slice(-5)
    .map(({ label, values }) => `${label}, ${describeValues(values)}`);
  return h(
    "figure.chart",
    h(
      ".y-axis",
      { "aria-hidden": true },
      [axisMax, axisMax / 2, 0].map((value) => h("span", formatValue(value))),
    ),
    h(
      ".plot",
      { role: "img", "aria-label": columnDescriptions.join(". ") || emptyText },
      columns.map(renderColumn),
      !maxTotal && h("p.muted", emptyText),
    ),
    h(
      "figcaption",
      h("span", columns[0].label),
      series.length > 1 &&
        h(
          ".row.legend",
          series.map(([name, variant]) => h(`span.legend-item.${variant}`, name)),
        ),
      h("span", columns.at(-1).label),
    ),
  );
}
