// The child sessions that a session's handoffs created.

import { getSessionUrl } from "../../app/urls.js";
import { showErrorToast } from "../../components/actions.js";
import { getAgentName } from "../../components/agents.js";
import { truncateText } from "../../components/format.js";
import { renderSection } from "../../components/layout.js";
import { createPaginatedList } from "../../components/pagination.js";
import { createTable } from "../../components/table.js";
import { h } from "../../dom.js";
import { SESSION_COLUMNS } from "./list.js";

const renderAgentCell = (child) => [
  h("a.truncate", { href: getSessionUrl(child.session_id), dir: "auto" }, getAgentName(child)),
  h(".hint.truncate", { dir: "auto" }, truncateText(child.error?.message ?? child.request)),
];

/** The section is hidden and sends no requests until `handleEvent` receives a handoff event. */
export function createHandoffSection(parentId, signal) {
  const element = renderSection("Handoffs", h("span.hint", "Each handoff is a separate session"));
  const view = createTable(
    [["Agent", renderAgentCell, ".main"], ...SESSION_COLUMNS.slice(1)],
    (child) => child.session_id,
  );
  const renderEmpty = () =>
    h("p.muted.placeholder", "Handoffs to remote agents have no local session.");
  element.hidden = true;
  element.handleEvent = ({ code, server }) => {
    if (!element.hidden || !(code === "awaiting" || server === "agents")) return;
    element.hidden = false;
    createPaginatedList({
      url: "/sessions",
      params: { parent_id: parentId },
      limit: 10,
      signal,
      view,
      renderEmpty,
    }).then((childList) => element.append(childList), showErrorToast);
  };
  return element;
}
