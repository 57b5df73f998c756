// The inbox page: all open questions, approvals and external tasks.

import { caller, canAccessUser } from "../app/caller.js";
import { getSessionUrl } from "../app/urls.js";
import { renderRelativeTime } from "../components/format.js";
import { renderHeading, renderPage } from "../components/layout.js";
import { createPaginatedList } from "../components/pagination.js";
import { createQuestionList } from "../components/question.js";
import { h, renderEmptyState } from "../dom.js";

const renderMetadata = ({ user_id, session_id, since }) =>
  h(
    ".row.hint",
    user_id !== caller.user_id && h("span", `From ${user_id}`),
    renderRelativeTime(since),
    canAccessUser(user_id) && h("a", { href: getSessionUrl(session_id) }, "Open the session"),
  );

/** Converts an item of GET /reports/open to the shape of a clarification. */
const convertToQuestion = ({ what, inputs, status, ...otherFields }) => ({
  ...otherFields,
  question: what,
  arguments: inputs,
  blocked: otherFields.kind === "external" && status === "blocked",
});

export async function renderInboxPage({ signal }) {
  const questionList = createQuestionList(renderMetadata);
  const view = h("div", questionList);
  view.update = (items) => {
    questionList.update(items.map(convertToQuestion));
    return view;
  };
  const renderEmpty = () =>
    h(
      ".card",
      renderEmptyState(
        "Nothing is waiting for you",
        h("p", "Questions, tool call approvals and external tasks assigned to you appear here."),
      ),
    );
  return h(
    ".narrow-layout",
    renderPage(
      renderHeading("Inbox"),
      await createPaginatedList({ url: "/reports/open", signal, view, renderEmpty }),
    ),
  );
}
