// Polls the API for page data, and shows a banner while any poll is failing.

import { h, renderNotice, setChildren } from "../dom.js";
import { apiEvents } from "./api.js";

const pollErrors = new Map();
export const errorBanner = h(".banner");

/** Records the latest `error` of `poll` (null clears it), and updates the banner. */
function setPollError(poll, error) {
  if (error) pollErrors.set(poll, error);
  else if (!pollErrors.delete(poll)) return;
  const [firstError] = pollErrors.values();
  const text = firstError
    ? `${firstError.message} What you see may be out of date. Trying again…`
    : "";
  if (errorBanner.textContent !== text)
    setChildren(errorBanner, text && renderNotice("warning", text));
}

export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

async function waitUntilVisible() {
  while (document.hidden)
    await new Promise((resolve) =>
      document.addEventListener("visibilitychange", resolve, { once: true }),
    );
}

/**
 * `wait(timeoutMs)` resolves early after `wake()` or an "invalidate" event, including one that
 * occurred before `wait` was called. It never resolves while the tab is hidden.
 */
export function createWakeableTimer(signal) {
  let wakeup = Promise.withResolvers();
  const wake = () => wakeup.resolve();
  apiEvents.addEventListener("invalidate", wake, { signal });
  async function wait(timeoutMs) {
    await Promise.race([wakeup.promise, sleep(timeoutMs)]);
    await waitUntilVisible();
    wakeup = Promise.withResolvers();
  }
  return { wake, wait };
}

/**
 * Calls `poll` immediately, then every `intervalMs` until `signal` aborts. Returns a function that
 * requests an early poll. The interval grows with the duration of `poll`, which bounds the load
 * that an open tab puts on the API.
 */
export async function startPolling(signal, intervalMs, poll) {
  const { wake, wait } = createWakeableTimer(signal);
  async function runTimedPoll() {
    const startTime = performance.now();
    await poll();
    return performance.now() - startTime;
  }
  async function runPollLoop(lastDurationMs) {
    while (!signal.aborted) {
      await sleep(Math.min(Math.max(300, 2 * lastDurationMs), 3000));
      await wait(pollErrors.has(poll) ? 1000 : Math.max(intervalMs, 10 * lastDurationMs));
      if (signal.aborted) break;
      try {
        lastDurationMs = await runTimedPoll();
        setPollError(poll, null);
      } catch (error) {
        if (error.status === undefined) reportError(error);
        setPollError(poll, error);
      }
    }
    setPollError(poll, null);
  }
  runPollLoop(await runTimedPoll());
  return wake;
}
