// Reads a session's server-sent events with fetch, because EventSource cannot send an
// Authorization header.

import { apiEvents, fetchResponse, getJson, path } from "./api.js";
import { createWakeableTimer, startPolling } from "./polling.js";

const IDLE_TIMEOUT_MS = 40_000; // The API sends a keep-alive every 15 s.

async function* streamEvents(sessionId, lastEventId, signal) {
  const controller = new AbortController();
  const closeStream = () => controller.abort();
  // Browsers allow six connections per host, which streams in hidden tabs would exhaust.
  document.addEventListener("visibilitychange", closeStream, { signal: controller.signal });
  signal.addEventListener("abort", closeStream, { signal: controller.signal });
  let idleTimer = setTimeout(closeStream, IDLE_TIMEOUT_MS);
  try {
    const headers = { "Last-Event-ID": String(lastEventId) };
    const response = await fetchResponse(path`/sessions/${sessionId}/events`, {
      headers,
      signal: controller.signal,
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let buffer = "", chunk; !(chunk = await reader.read()).done;) {
      clearTimeout(idleTimer);
      idleTimer = setTimeout(closeStream, IDLE_TIMEOUT_MS);
      buffer += chunk.value;
      if (!chunk.value.includes("\n")) continue; // Avoids rescanning a long line for every chunk.
      const lines = buffer.split("\n");
      buffer = lines.pop();
      for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
    }
  } catch {
    // `watchSession` reconnects. If the API stays unavailable, the summary poll reports the error.
  } finally {
    clearTimeout(idleTimer);
    closeStream();
  }
}

/**
 * Returns a function that appends an answer chunk and returns the accumulated text.
 * `offset` is in code points. A missed chunk is replaced with "…".
 */
function createChunkAccumulator() {
  let [text, nextOffset] = ["", 0];
  return ({ offset, content }) => {
    text = (offset === 0 ? "" : text + (offset === nextOffset ? "" : " … ")) + content;
    nextOffset = offset + [...content].length;
    return text;
  };
}

/**
 * Watches a session until `signal` aborts. `onSession` receives each polled summary. `onEvent`
 * receives each stored event once and in order, including across reconnects. `onText` receives the
 * answer text streamed so far.
 */
export async function watchSession(sessionId, signal, { onSession, onEvent, onText }) {
  const { wake, wait } = createWakeableTimer(signal);
  const appendChunk = createChunkAccumulator();
  let [lastEventId, session] = [0, null];
  const requestPoll = await startPolling(signal, 4000, async () => {
    const previousSession = session;
    onSession((session = await getJson(path`/sessions/${sessionId}/summary`)));
    if (previousSession && previousSession.status !== session.status)
      apiEvents.dispatchEvent(new Event("invalidate"));
    if (session.last_event_id > lastEventId) wake();
  });
  (async () => {
    for (; !signal.aborted; await wait(1000)) {
      // A finished session emits no more events unless it is resumed.
      if (session.finished_at && session.last_event_id <= lastEventId) continue;
      for await (const event of streamEvents(sessionId, lastEventId, signal)) {
        if (event.partial) onText(appendChunk(event));
        else {
          lastEventId = event.id;
          onEvent(event);
          requestPoll();
        }
      }
      requestPoll();
    }
  })();
}
