// The server's rows, linked to each other, and those of them that pass the filters.

import { NO_FILTERS, isFiltered, route } from "./route.js";

export const fullName = (row) => `${row.namespace}/${row.pod ?? row.name}`;
export const isOut = (card) => ["unhealthy", "cordoned", "closed"].includes(card.state);

/** The overview, with each node's `cardRows`, each card's `holders` and each pod's `shares`. */
export function indexed({ top, shares, waiting, waste }) {
  const nodeByName = new Map(top.nodes.map((node) => [node.name, node]));
  const cardByPlace = new Map(top.cards.map((card) => [`${card.node} ${card.uuid}`, card]));
  const podByName = new Map(top.pods.map((pod) => [fullName(pod), pod]));
  for (const node of top.nodes) node.cardRows = [];
  for (const pod of top.pods) pod.shares = [];
  for (const card of top.cards) {
    card.holders = [];
    nodeByName.get(card.node).cardRows.push(card);
  }
  for (const share of shares) {
    share.card = cardByPlace.get(`${share.node} ${share.uuid}`);
    share.card?.holders.push(share);
    share.podRow = podByName.get(fullName(share));
    share.podRow?.shares.push(share);
  }
  // The largest first, so that those in the chart have different colours.
  for (const row of top.namespaces.toSorted((a, b) => b.granted - a.granted)) hueOf(row.name);
  // A server that has just started sends the cards first.
  const isOutline = !waiting;
  return { ...top, waiting: waiting ?? [], waste: waste ?? [], isOutline, nodeByName, podByName };
}

const HUES = 8;
const hues = new Map();

/** A name's colour, which it keeps for as long as the page is open. */
export function hueOf(name) {
  if (name.startsWith("(")) return "var(--faint)";
  if (!hues.has(name)) hues.set(name, `var(--hue-${hues.size % HUES})`);
  return hues.get(name);
}

/** The states that one can filter by, each with its name and its test of a card. */
export const STATES = {
  free: ["Free", (card) => card.state === "free"],
  shared: ["Shared", (card) => card.state === "shared"],
  whole: ["Held whole", (card) => card.state === "whole"],
  idle: ["Idle", (card) => card.holders.some((share) => share.idle)],
  out: ["Out of service", isOut],
};

let last = {};

/** The rows that pass the filters. `cards` is a Set, and `nodes` have at least one of them. */
export function filtered(cluster) {
  const key = JSON.stringify(Object.keys(NO_FILTERS).map((name) => route[name]));
  if (last.cluster !== cluster || last.key !== key) last = { cluster, key, rows: filter(cluster) };
  return last.rows;
}

function filter(cluster) {
  const { namespace, model, state } = route;
  const words = route.q.toLowerCase().split(/\s+/).filter(Boolean);
  const isFound = (texts) => {
    const text = words.length ? texts().flat().join(" ").toLowerCase() : "";
    return words.every((word) => text.includes(word));
  };
  const isOwn = (row) => !namespace || row.namespace === namespace;
  const isOfState = Object.hasOwn(STATES, state) ? STATES[state][1] : () => true;
  const isOfKind = (card) => (!model || card.model === model) && isOfState(card);
  const ofShare = (share) => [fullName(share), share.queue, share.podRow?.workload];
  const cards = new Set(
    cluster.cards.filter(
      (card) =>
        isOfKind(card) &&
        (!namespace || card.holders.some(isOwn)) &&
        isFound(() => [
          card.node,
          card.uuid,
          card.model,
          card.state,
          card.note,
          card.holders.map(ofShare),
        ]),
    ),
  );
  const isOnSuchCards = (pod) =>
    !(model || state) || pod.shares.some((share) => (share.card ? isOfKind(share.card) : !model));
  const named = (rows, texts) => rows.filter((row) => isOwn(row) && isFound(() => texts(row)));
  return {
    cards,
    nodes: cluster.nodes.filter((node) => !isFiltered() || node.cardRows.some((c) => cards.has(c))),
    pods: named(cluster.pods, (pod) => [
      [fullName(pod), pod.node, pod.queue, pod.gang, pod.workload, pod.state, pod.note],
      pod.shares.map((share) => [share.uuid, share.card?.model]),
    ]).filter((pod) => isOnSuchCards(pod) && (state !== "idle" || pod.idle)),
    waiting: named(cluster.waiting, (row) => [fullName(row), row.queue, row.request, row.reason]),
    waste: named(cluster.waste, (row) => [`${row.namespace}/${row.workload}`]),
    quotas: named(cluster.quotas, (row) => [fullName(row), row.key]),
    queues: cluster.queues.filter(
      (row) =>
        (!namespace || row.namespaces.includes(namespace)) &&
        isFound(() => [row.name, row.parent, row.namespaces]),
    ),
    namespaces: cluster.namespaces.filter(
      (row) => (!namespace || row.name === namespace) && isFound(() => [row.name]),
    ),
  };
}
