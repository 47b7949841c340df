// Ask the server for figures, again and again while the page is in view.

import { indexed } from "./cluster.js";
import { redraw } from "./dom.js";

const OVERVIEW_MS = 2000;
const HISTORY_MS = 10_000;
const PATIENCE_MS = 30_000;

export const feed = {
  cluster: null,
  server: "",
  namespace: null,
  // Why the server can't read the cluster.
  problem: null,
  // Why the page can't reach the server.
  unreachable: null,
  // When the figures were true, by this machine's clock.
  heardAt: 0,
  paused: false,
};

async function get(path, query) {
  const address = `api/${path}?${new URLSearchParams(query)}`;
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error((await response.text()).trim());
  return response.json();
}

let known = "";

async function refresh() {
  try {
    const { server, namespace, problem, ...update } = await get("overview", { known });
    Object.assign(feed, { server, namespace, problem, unreachable: null });
    feed.heardAt = Date.now() - 1000 * update.ageSeconds;
    if (update.overview) feed.cluster = indexed(update.overview);
    known = update.revision ?? "";
  } catch (error) {
    feed.unreachable = error.message;
  }
}

const isWhole = () => feed.cluster && !feed.cluster.isOutline;

function pauseMs() {
  if (isWhole() || feed.problem || feed.unreachable) return OVERVIEW_MS;
  // Each round draws the map again, once there is one.
  return feed.cluster ? 400 : 100;
}

export async function follow() {
  for (;;) {
    if (!isWhole() || !(document.hidden || feed.paused)) await refresh();
    redraw();
    await new Promise((resolve) => {
      document.onvisibilitychange = resolve;
      setTimeout(resolve, pauseMs());
    });
  }
}

const histories = new Map();

/** Use over time, as {history, problem}. Both are missing until the first answer comes. */
export function historyOf(since, by) {
  const key = `${since} ${by}`;
  if (!histories.has(key)) histories.set(key, { dueAt: 0 });
  const entry = histories.get(key);
  if (Date.now() >= entry.dueAt && !(entry.history && (document.hidden || feed.paused))) {
    entry.dueAt = Infinity;
    get("history", { since, by })
      .then((history) => Object.assign(entry, { history, problem: null }))
      .catch((error) => Object.assign(entry, { problem: error.message }))
      .finally(() => {
        entry.dueAt = Date.now() + HISTORY_MS;
        redraw();
      });
  }
  return entry;
}
