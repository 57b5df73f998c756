// Builds the console's hash URLs.

import { buildQuery, path } from "./api.js";

export const getSessionUrl = (id) => path`#/sessions/${id}`;
export const getBatchUrl = (id) => path`#/batches/${id}`;
export const getScheduleUrl = (name) => path`#/schedules/${name}`;
export const getThreadUrl = (id) => path`#/chat/${id}`;

/** Writes `params` to the URL hash, so that a reload or a copied link restores the page state. */
export function setUrlParams(params) {
  const queryString = String(buildQuery(params));
  history.replaceState(null, "", location.hash.split("?")[0] + (queryString && `?${queryString}`));
}
