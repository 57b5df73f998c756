// The browser's copy of the draft, which is stored on the server. Requests are sent one at a time, in order.
// A path is an array of keys and list indexes. The server's JSON calls it `where`.

import { callApi } from "./api.js";
import { waitForPointerRelease } from "./app/pointer.js";
import { h, setChildren } from "./dom.js";

export const draft = { errorMessage: "", secretRevision: 0 };
export const formMetadata = {}; // The JSON Schema, and the model names and capability hints to suggest.

export const serializePath = (path) => JSON.stringify(path);
export const hasPathPrefix = (path, prefix) =>
  prefix.every((segment, index) => String(segment) === String(path[index]));
export const getValue = (path) =>
  path.reduce(
    (value, segment) => (isObject(value) && Object.hasOwn(value, segment) ? value[segment] : null),
    draft.values,
  );
export const isObject = (value) => value !== null && typeof value === "object";
/** Returns the value for `path` in `entries`, a list of [path, value] pairs such as `draft.locks`. */
export const findByPath = (entries, path) =>
  entries.find(([entryPath]) => serializePath(entryPath) === serializePath(path))?.[1];

const watchers = new Map();
let requestQueue = Promise.resolve();

/** Calls `onUpdate` immediately, and after each draft update while `element` is in the document. */
export function watchDraft(element, onUpdate) {
  watchers.set(onUpdate, element);
  onUpdate();
  return element;
}

/** Renders into `container`. To avoid interrupting typing, it renders again only if `getDependencies()` changes. */
export function renderReactive(getDependencies, render, container = h(".reactive")) {
  let renderedDependencies;
  return watchDraft(container, () => {
    const dependencies = JSON.stringify([getDependencies()]);
    if (dependencies === renderedDependencies) return;
    const focusedId = container.contains(document.activeElement) && document.activeElement.id;
    renderedDependencies = dependencies;
    setChildren(container, render());
    if (focusedId) document.getElementById(focusedId)?.focus();
  });
}

function applyState(state) {
  Object.assign(draft, state);
  for (const [onUpdate, element] of [...watchers]) {
    if (element.isConnected) onUpdate();
    else watchers.delete(onUpdate);
  }
  document.dispatchEvent(new Event("draftchange"));
}

function enqueueRequest(route, body, version) {
  const request = requestQueue.then(async () => {
    try {
      const state = await callApi(body ? `${route}?version=${version ?? draft.version}` : route, body);
      // Pressing a button blurs and submits the edited control. Rendering before the pointer is released could
      // move the button and lose the click.
      await waitForPointerRelease();
      applyState({ ...state, errorMessage: "" });
    } catch (error) {
      if (error.code === "stale") applyState(await callApi("draft"));
      if (["stopped", "unreadable", "unauthorized"].includes(error.code)) applyState({ errorMessage: error.message });
      throw error;
    }
  });
  requestQueue = request.catch(() => {});
  return request;
}

export async function loadDraft() {
  Object.assign(formMetadata, await callApi("form"));
  await refreshDraft();
}

export const waitForRequests = () => requestQueue;
export const refreshDraft = () => enqueueRequest("draft");
export const fetchReview = () => enqueueRequest("review");
export const submitEdit = (path, value, keepDepth = 0) =>
  enqueueRequest("edits", { where: path, value, keep: keepDepth });
export const discardDraft = () => enqueueRequest("discard", {});
export const saveDraft = () => enqueueRequest("save", {}, draft.review?.version);

export const setKey = (path, value) => sendSecret("keys", { where: path, value });
export const setVariable = (name, value) => sendSecret("variables", { name, value });

function sendSecret(route, body) {
  draft.secretRevision++; // The server never returns a secret, so this counter invalidates cached check results.
  return enqueueRequest(route, body);
}
