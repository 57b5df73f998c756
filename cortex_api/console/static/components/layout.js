// Layout components and simple controls shared by the pages.

import { h } from "../dom.js";

export const renderPage = (...children) => h(".page.stack", children);

export const renderHeading = (title, ...actions) =>
  h(".heading", h("h1", title), h(".row", actions));

export const renderBackLink = (href, label) =>
  h("a.back-link", { href }, h("span", { "aria-hidden": true }, "‹ "), label);

export const renderSection = (title, aside, ...children) =>
  h(
    "section.card.stack",
    { "aria-label": title },
    h(".row.space-between", h("h2", title), aside),
    children,
  );

/** Renders [name, value] pairs as a <dl>, omitting pairs whose value is falsy and not 0. */
export const renderProperties = (...properties) =>
  h(
    "dl.properties",
    properties.map(
      ([name, value]) => (value || value === 0) && h("div", h("dt", name), h("dd", value)),
    ),
  );

/** `options` is an array of [value, label] pairs. */
export const renderSelect = (attributes, options) =>
  h(
    "select",
    attributes,
    options.map(([value, label]) => h("option", { value }, label)),
  );

/** Renders single-selection toggle buttons. `options` is an array of [value, text] pairs. */
export const renderToggleGroup = (label, options, selectedValue, onSelect) =>
  h(
    ".button-group",
    { role: "group", "aria-label": label },
    options.map(([value, text]) =>
      h(
        "button",
        { "aria-pressed": value === selectedValue, onclick: () => onSelect(value) },
        text,
      ),
    ),
  );

/** `variantSelector` is an optional class selector, such as ".error". */
export const renderTile = (name, value, hint, variantSelector = "") =>
  h(
    `.card.tile${variantSelector}`,
    { role: "group", "aria-label": name },
    h(".muted", name),
    h("strong", value),
    h(".hint", hint),
  );
