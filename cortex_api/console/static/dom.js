// DOM construction helpers. Strings always become text nodes, so content is never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const DOM_PROPERTIES = new Set(["value", "checked", "selected"]);
const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => child || child === 0);

function buildElement(createElement, selector, children) {
  const [tag, ...classes] = selector.split(".");
  const element = createElement(tag || "div");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  // Children are appended first, because setting `value` on a <select> requires its options.
  element.append(...flattenChildren(children));
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style")
      Object.entries(value).forEach((declaration) => element.style.setProperty(...declaration));
    else if (DOM_PROPERTIES.has(name)) element[name] = value;
    else if (name.startsWith("aria-")) element.setAttribute(name, value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  return element;
}

/**
 * Creates an HTML element: h("button.primary", {onclick, disabled: false}, "Save").
 * Arrays in `children` are flattened, and falsy values other than 0 are omitted.
 */
export const h = (selector, ...children) =>
  buildElement((tag) => document.createElement(tag), selector, children);

/** The SVG equivalent of `h`. */
export const svg = (selector, ...children) =>
  buildElement((tag) => document.createElementNS(SVG_NAMESPACE, tag), selector, children);

/** Replaces the children of `element`, and returns `element`. */
export function setChildren(element, ...children) {
  element.replaceChildren(...flattenChildren(children));
  return element;
}

let fieldCount = 0;

/** Renders `control` with its `label` and an optional `hint`, linked by aria-describedby. */
export function renderField(label, control, hint) {
  control.id ||= `field-${++fieldCount}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const hintElement = hint && h(".hint", { id: `${control.id}-hint` }, hint);
  return h(".field", h("label", { for: control.id }, label), control, hintElement);
}

/** `variant` is "neutral", "info", "success", "warning" or "error". */
export const renderNotice = (variant, ...children) =>
  h(`.notice.${variant}`, { role: variant === "error" ? "alert" : "status" }, ...children);

export const renderEmptyState = (title, ...children) => h(".empty", h("h2", title), ...children);

export const renderLogo = () => h("img", { src: "icon.svg", alt: "" });

/** Renders `text`, with each backtick-delimited span as a <code> element. */
export const renderInlineCode = (text = "") =>
  text.split("`").map((segment, index) => (index % 2 ? h("code", segment) : segment));
