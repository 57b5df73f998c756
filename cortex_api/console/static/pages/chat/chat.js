// The chat page. Each turn is a session, and the model receives the thread's earlier turns.

import { getJson, sendMutation } from "../../app/api.js";
import { caller, getChatUserId, hasWriteScope } from "../../app/caller.js";
import { watchSession } from "../../app/events.js";
import { startPolling } from "../../app/polling.js";
import { getThreadUrl } from "../../app/urls.js";
import { renderActionButton } from "../../components/actions.js";
import { createAgentPicker } from "../../components/agents.js";
import { cancelSession } from "../../components/answer.js";
import { renderRelativeTime } from "../../components/format.js";
import { renderIcon } from "../../components/icons.js";
import { createPaginatedList } from "../../components/pagination.js";
import { createKeyedList } from "../../components/rendering.js";
import { renderStatusBadge } from "../../components/status.js";
import { h, renderEmptyState } from "../../dom.js";
import { createComposer } from "./composer.js";
import { createTurnView } from "./turn.js";

const TURNS_PER_PAGE = 15;

function createThreadList(currentThreadId, userId, signal) {
  const renderThreadLink = ({ thread_id, title, status, last_at }) =>
    h(
      "a.thread",
      { href: getThreadUrl(thread_id), "aria-current": thread_id === currentThreadId && "page" },
      h("span.truncate", { dir: "auto" }, title),
      h(
        "span.row.hint",
        renderRelativeTime(last_at),
        status !== "completed" && renderStatusBadge(status),
      ),
    );
  const view = createKeyedList(h("div"), (thread) => thread.thread_id, renderThreadLink);
  const renderEmpty = () => h("p.muted.placeholder", "Your chats will be listed here.");
  return createPaginatedList({
    url: "/threads",
    params: { user_id: userId },
    intervalMs: 5000,
    signal,
    view,
    renderEmpty,
  });
}

/**
 * Renders a thread's turns and watches the latest unfinished session. `onActiveSession` receives
 * that session's ID, or null if all sessions have finished.
 */
async function createConversation(threadId, userId, signal, onActiveSession) {
  const [sessionsById, turnViews] = [new Map(), new Map()];
  const turnList = createKeyedList(
    h(".stack.turns"),
    (session) => session.session_id,
    (session) => turnViews.set(session.session_id, createTurnView(session)).get(session.session_id),
  );
  let [subscription, earlierCursor] = [null, undefined];

  function switchSubscription(sessionId) {
    subscription?.controller.abort();
    subscription = sessionId && { sessionId, controller: new AbortController() };
    if (!sessionId) return;
    const handlers = {
      onSession: (session) => mergeSessions([session]),
      onEvent() {},
      onText: turnViews.get(sessionId).setDraft,
    };
    // On failure the subscription is cleared, so that the next poll subscribes again.
    watchSession(
      sessionId,
      AbortSignal.any([signal, subscription.controller.signal]),
      handlers,
    ).catch(() => (subscription = null));
  }

  function mergeSessions(sessions) {
    for (const session of sessions) {
      if (!(sessionsById.get(session.session_id)?.last_event_id > session.last_event_id))
        sessionsById.set(session.session_id, session);
    }
    const sortedSessions = [...sessionsById.keys()].sort().map((id) => sessionsById.get(id));
    const activeSessionId = sortedSessions.findLast((session) => !session.finished_at)?.session_id;
    turnList.update(sortedSessions);
    if (activeSessionId !== subscription?.sessionId) switchSubscription(activeSessionId);
    onActiveSession(activeSessionId ?? null);
  }

  async function loadTurns(cursor) {
    const { data, next_cursor } = await getJson("/sessions", {
      thread_id: threadId,
      user_id: userId,
      limit: TURNS_PER_PAGE,
      cursor,
    });
    if (cursor || earlierCursor === undefined) earlierCursor = next_cursor;
    earlierButton.hidden = !earlierCursor;
    mergeSessions(data);
  }

  const earlierButton = renderActionButton("button.tertiary", "Show earlier messages", () =>
    loadTurns(earlierCursor),
  );
  await startPolling(signal, 10_000, () => loadTurns());
  return { element: h(".stack", earlierButton, turnList), mergeSessions };
}

export async function renderChatPage({ id: threadId, signal }) {
  const userId = getChatUserId();
  let activeSessionId = null;

  async function onSend(message, idempotencyKey, clearDraft) {
    const session = await sendMutation("/sessions", {
      json: { ...message, thread_id: threadId ?? idempotencyKey },
      idempotencyKey,
    });
    clearDraft();
    if (threadId) conversation.mergeSessions([session]);
    else if (!signal.aborted) location.hash = getThreadUrl(session.thread_id);
    scrollContainer.scrollTop = 0;
  }
  const composer = createComposer(threadId, await createAgentPicker(), {
    onSend,
    onStop: () => cancelSession(activeSessionId),
  });
  const setActiveSession = (sessionId) => composer.update(Boolean((activeSessionId = sessionId)));
  setActiveSession(null);

  const [threadList, conversation] = await Promise.all([
    createThreadList(threadId, userId, signal),
    threadId && createConversation(threadId, userId, signal, setActiveSession),
  ]);
  const emptyState = renderEmptyState(caller.agent_name, h("p", caller.agent_description));
  const scrollContainer = h(".messages", h(".column", conversation?.element ?? emptyState));
  const toggleButton = h(
    "button.threads-toggle",
    {
      "aria-expanded": false,
      onclick: () => (toggleButton.ariaExpanded = toggleButton.ariaExpanded !== "true"),
    },
    "Chats",
  );
  return h(
    ".chat",
    h(
      "aside.threads",
      { "aria-label": "Chats" },
      h(
        ".row.space-between",
        h("h1", "Chat"),
        h(".row", toggleButton, h("a.button", { href: "#/chat" }, renderIcon("plus"), "New")),
      ),
      threadList,
    ),
    h(
      ".conversation",
      scrollContainer,
      h(
        ".column.composer-area",
        hasWriteScope() ? composer : h("p.muted", "Sending a message needs the write scope."),
      ),
    ),
  );
}
