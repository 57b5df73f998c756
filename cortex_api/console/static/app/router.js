// Hash router. Each page renderer takes {id, params, signal} and resolves to the page's element.

import { h, renderEmptyState, setChildren } from "../dom.js";
import { renderBatchPage } from "../pages/batches/batch.js";
import { renderBatchListPage } from "../pages/batches/list.js";
import { renderBatchUploadPage } from "../pages/batches/upload.js";
import { renderChatPage } from "../pages/chat/chat.js";
import { renderInboxPage } from "../pages/inbox.js";
import { renderOverviewPage } from "../pages/overview/overview.js";
import { renderScheduleEditPage } from "../pages/schedules/edit.js";
import { renderScheduleListPage } from "../pages/schedules/list.js";
import { renderSchedulePage } from "../pages/schedules/schedule.js";
import { renderSessionListPage } from "../pages/sessions/list.js";
import { renderSessionPage } from "../pages/sessions/session.js";
import { ApiError } from "./api.js";

const ROUTES = new Map([
  ["overview", renderOverviewPage],
  ["sessions", renderSessionListPage],
  ["sessions/*", renderSessionPage],
  ["chat", renderChatPage],
  ["chat/*", renderChatPage],
  ["inbox", renderInboxPage],
  ["batches", renderBatchListPage],
  ["batches/*", renderBatchPage],
  ["batches/+", renderBatchUploadPage],
  ["schedules", renderScheduleListPage],
  ["schedules/*", renderSchedulePage],
  ["schedules/+", renderScheduleEditPage],
  ["schedules/*/edit", renderScheduleEditPage],
]);
const ERROR_HEADINGS = { 403: "Not allowed", 404: "Not found" };

export function renderErrorPage(error) {
  if (!(error instanceof ApiError)) reportError(error);
  return renderEmptyState(
    ERROR_HEADINGS[error.status] ?? (error.isTransient ? "No connection" : "Something went wrong"),
    h("p", { role: "alert" }, error.message, error.isTransient && " Retrying automatically."),
    !error.isTransient && h("a.button", { href: "#/" }, "Go to the overview"),
  );
}

async function renderRoute(segments, params, signal) {
  const isNew = segments[1] === "+"; // A "+" in an ID is percent-encoded, so it cannot match.
  const renderPage = ROUTES.get(
    segments.map((segment, index) => (index === 1 && !isNew ? "*" : segment)).join("/"),
  );
  if (!renderPage) throw new ApiError(404, "not_found", "There is no such page.");
  return renderPage({
    id: segments[1] && !isNew ? decodeURIComponent(segments[1]) : null,
    params,
    signal,
  });
}

/** Renders each route into `main`, then calls `onNavigate(section, heading)`. */
export function startRouter(main, onNavigate) {
  let activeController = new AbortController();

  async function showCurrentRoute() {
    activeController.abort();
    const controller = (activeController = new AbortController());
    const [routePath, queryString] = location.hash.slice(2).split("?");
    const segments = (routePath || "overview").split("/");
    main.ariaBusy = "true";
    const page = await renderRoute(
      segments,
      Object.fromEntries(new URLSearchParams(queryString)),
      controller.signal,
    ).catch((error) => {
      controller.abort();
      if (error.isTransient)
        setTimeout(() => activeController === controller && showCurrentRoute(), 2000);
      return renderErrorPage(error);
    });
    if (activeController !== controller) return;
    setChildren(main, page).ariaBusy = null;
    onNavigate(segments[0], main.querySelector("h1, h2").textContent.slice(0, 60));
    scrollTo(0, 0);
    (main.querySelector("[data-autofocus]") ?? main).focus({ preventScroll: true });
  }

  addEventListener("hashchange", showCurrentRoute);
  showCurrentRoute();
}
