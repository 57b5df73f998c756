// Stores the open state of each <details> element, so that it persists when the element is rendered again.

const openStateById = new Map();

/** Returns the attributes that restore and record the open state of the <details> element identified by `id`. */
export const buildDetailsAttributes = (id, isInitiallyOpen) => ({
  open: openStateById.get(id) ?? isInitiallyOpen,
  ontoggle: ({ target }) => openStateById.set(id, target.open),
});

/** Opens every <details> element that contains `element`. */
export function expandAncestors(element) {
  for (let details = element.closest("details"); details; details = details.parentElement.closest("details"))
    details.open = true;
}
