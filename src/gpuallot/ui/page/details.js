// The drawer with all that is known of the chosen node or pod.

import { gauges, modelOf, stateBadge } from "./card.js";
import { fullName } from "./cluster.js";
import { h } from "./dom.js";
import { capitalised, counted, memory, number } from "./format.js";
import { badge, dot, empty, idleBadge, shareHue, snippet, team } from "./parts.js";
import { podBadges, useOf } from "./pods.js";
import { NO_SELECTION, link, nodeLink, podLink, route } from "./route.js";

let shown = "";
let opener = null;

export function details(cluster) {
  const name = route.pod || route.node;
  const selection = name && `${name} ${route.card}`;
  if (selection !== shown) moveFocus(selection);
  if (!name) return null;
  const row = route.pod ? cluster.podByName.get(name) : cluster.nodeByName.get(name);
  const body = row && (route.pod ? ofPod(row, cluster) : ofNode(row));
  const kind = route.pod ? "Pod" : "Node";
  return h(
    "aside.drawer",
    { key: name, tabindex: -1, "aria-label": `${kind} ${name}` },
    h(
      "header",
      null,
      h("div", null, h("p.muted", null, kind), h("h2", null, name)),
      h("a.button", { href: link(NO_SELECTION), title: "Escape" }, "Close"),
    ),
    body ?? empty(0, "Not found", "It has gone, or you may not see it."),
  );
}

/** Into the drawer as it opens, and back to where it was as it closes. */
function moveFocus(selection) {
  if (!document.activeElement?.closest(".drawer")) opener = document.activeElement;
  shown = selection;
  queueMicrotask(() => {
    (selection ? document.querySelector(".drawer") : opener)?.focus({ preventScroll: true });
    document.querySelector(".drawer [aria-current]")?.scrollIntoView({ block: "nearest" });
  });
}

const uses = (row) => h("div.pair", null, useOf(row, "memoryMiB"), useOf(row, "compute"));

function ofNode(node) {
  const holder = (share) =>
    h(
      "div.held",
      { key: fullName(share) },
      h(
        "div.split",
        null,
        h(
          "a.team",
          { href: podLink(share.namespace, share.pod) },
          dot(shareHue(share)),
          h("span", null, fullName(share)),
        ),
        share.background && badge("shared", "background"),
        idleBadge(share),
      ),
      uses(share),
    );
  const item = (card) =>
    h(
      "li",
      { key: card.uuid, "aria-current": route.card === String(card.index) },
      h(
        "div.split",
        null,
        h("b", null, `Card ${card.index}`),
        modelOf(card),
        h("span.end", null, stateBadge(card)),
      ),
      h("p.uuid", null, card.uuid),
      card.note && h("p.note", null, capitalised(card.note)),
      h("div.pair", null, gauges(card)),
      card.holders.map(holder),
    );
  return [
    h(
      "div.facts",
      null,
      h("p", null, `${counted(node.cards, "card")}, ${memory(node.memoryMiB.total)}`),
      node.note && h("p.note", null, capitalised(node.note)),
    ),
    h("ul.rows", null, node.cardRows.map(item)),
  ];
}

function ofPod(pod, cluster) {
  const isIt = (row) =>
    row.namespace === pod.namespace && row.name === (row.kind === "gang" ? pod.gang : pod.name);
  const wait = pod.state === "waits" && cluster.waiting.find(isIt);
  const facts = {
    Namespace: team(pod.namespace),
    Workload: pod.workload,
    Queue: pod.queue,
    Gang: pod.gang,
    Node: pod.node,
    Cards: pod.state === "granted" && number(pod.fraction),
    Note: pod.note,
    "Asks for": wait?.request,
    Reason: wait?.reason,
    Advice: wait?.fix,
  };
  const fact = ([name, value]) => value && [h("dt", null, name), h("dd", null, value)];
  const item = (share) => {
    const { card } = share;
    const title =
      card && h("a", { href: nodeLink(card.node, card.index) }, h("b", null, `Card ${card.index}`));
    return h(
      "li",
      { key: share.uuid },
      card && h("div.split", null, title, modelOf(card), h("span.end", null, stateBadge(card))),
      h("p.uuid", null, share.uuid),
      uses(share),
    );
  };
  return [
    h(
      "div.facts",
      null,
      h("div.split", null, podBadges(pod)),
      h("dl", null, Object.entries(facts).map(fact)),
      snippet(`gpuallot explain -n ${pod.namespace} ${pod.name}`),
    ),
    h("ul.rows", null, pod.shares.map(item)),
  ];
}
