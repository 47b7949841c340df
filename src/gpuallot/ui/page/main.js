// Put the views together, and handle the keys that work everywhere.

import { filtered } from "./cluster.js";
import { details } from "./details.js";
import { h, mount } from "./dom.js";
import { feed, follow } from "./feed.js";
import { capitalised } from "./format.js";
import { filters, isStale, keys, masthead, notices, togglePause } from "./frame.js";
import { useOverTime } from "./history.js";
import { map } from "./map.js";
import { pods } from "./pods.js";
import { NO_FILTERS, NO_SELECTION, VIEWS, choose, route, viewLink } from "./route.js";
import { summary } from "./summary.js";
import { namespaces, queues, quotas, teamsInBrief } from "./teams.js";
import { nextTheme } from "./theme.js";
import { waitingInBrief, waitingInFull } from "./waiting.js";
import { wasteInBrief, wasteInFull } from "./waste.js";

const columns = (wide, narrow) =>
  h("div.columns", null, h("div", null, wide), h("div", null, narrow));

function overview(cluster, rows) {
  // A tenant may not see the nodes, and has their own pods in the map's place.
  const isTenant = !cluster.nodes.length && (cluster.pods.length > 0 || cluster.gaps.length > 0);
  return [
    summary(cluster),
    columns(
      [isTenant ? pods(cluster, rows) : map(cluster, rows), useOverTime({ inFull: false })],
      [teamsInBrief(cluster, rows), waitingInBrief(cluster, rows), wasteInBrief(cluster, rows)],
    ),
  ];
}

function teams(cluster, rows) {
  return columns(
    [useOverTime({ inFull: true }), namespaces(cluster, rows)],
    [queues(cluster, rows), quotas(rows)],
  );
}

const DRAW = { overview, cards: map, pods, teams, waiting: waitingInFull, waste: wasteInFull };

function page() {
  const { cluster } = feed;
  document.title = `${capitalised(route.view)} · gpuallot`;
  const content = cluster
    ? [
        filters(cluster),
        h("div.view", { key: route.view }, DRAW[route.view](cluster, filtered(cluster))),
      ]
    : !isStale() && h("div.empty.loading", { role: "status" }, "Reading the cluster…");
  return [
    masthead(),
    h(
      "main",
      { tabindex: -1, "data-view": route.view, "data-stale": isStale() },
      notices(),
      content,
    ),
    cluster && details(cluster),
    keys(),
  ];
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") {
    choose(route.node || route.pod ? NO_SELECTION : NO_FILTERS);
  } else if (event.target.matches("input, select")) {
    return;
  } else if (event.key === "/") {
    event.preventDefault();
    document.querySelector("input[type=search]")?.select();
  } else if (VIEWS[event.key - 1]) {
    location.hash = viewLink(VIEWS[event.key - 1]);
  } else {
    ({ p: togglePause, t: nextTheme })[event.key]?.();
  }
}

addEventListener("keydown", onKey);
mount(document.getElementById("page"), page);
follow();
