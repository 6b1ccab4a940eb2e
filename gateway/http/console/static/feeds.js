// The answers of admin routes, kept fresh for as long as the page shows them.

import { PAGE, query, redraw } from "./view.js";

const TIMEOUT_MS = 30_000;
// After this long without an answer, the page stops calling itself live. It goes on waiting.
const LATE_MS = 2500;
const RETRY_S = 5;

// By slot, which is a place on the page.
const feeds = new Map();
let shown = new Set();

// `data` is the latest answer. While `outdated`, it answers what the slot asked before. While `late`,
// the next answer is overdue.
export function feed(slot, route, parameters = {}, everyS = 15) {
  const url = new URL(`admin/${route}${query(parameters)}`, PAGE).href;
  let found = feeds.get(slot);
  if (found?.url !== url) {
    found?.request?.abort();
    found = { url, everyS, data: found?.data, outdated: true };
    feeds.set(slot, found);
    load(found);
  }
  shown.add(found);
  return found;
}

// The feeds that `draw` reads are the ones to keep fresh from now on.
export function following(draw) {
  shown = new Set();
  draw();
  return [...shown];
}

export function refreshDue() {
  for (const found of shown) if (!found.request && performance.now() >= found.dueMs) load(found);
}

export function refreshAll() {
  for (const found of feeds.values()) found.dueMs = 0;
  refreshDue();
}

async function load(found) {
  const request = (found.request = new AbortController());
  const lateness = setTimeout(() => {
    found.late = true;
    redraw();
  }, LATE_MS);
  const { data, error } = await ask(
    found.url,
    AbortSignal.any([request.signal, AbortSignal.timeout(TIMEOUT_MS)]),
  );
  clearTimeout(lateness);
  if (request.signal.aborted) return;
  if (data) found.loadedAtS = Date.now() / 1000;
  // The last answer outlasts an outage, but not the news that its subject is gone.
  if (data || found.outdated || error.status === 404) found.data = data;
  const waitS = error ? Math.min(RETRY_S, found.everyS) : found.everyS;
  const dueMs = performance.now() + 1000 * waitS;
  Object.assign(found, { error, outdated: false, late: false, request: null, dueMs });
  redraw();
}

async function ask(url, signal) {
  let status = 0;
  try {
    const response = await fetch(url, { signal });
    status = response.ok ? 0 : response.status;
    const body = await response.json();
    return response.ok ? { data: body } : { error: { status, message: body.error.message } };
  } catch {
    // A proxy's error page is not JSON.
    return {
      error: { status, message: status ? `The server answers ${status}.` : "The gateway does not answer." },
    };
  }
}
