// One card, drawn at each of the map's sizes. A share's width is its part of the card.

import { fullName, isOut } from "./cluster.js";
import { h } from "./dom.js";
import { age, counted, length, memory, memoryOf, percent } from "./format.js";
import { badge, dot, idleBadge, shareHue } from "./parts.js";

const LISTED_SHARES = 4;

export const modelOf = (card) => card.model.replace(/^NVIDIA /, "");

export function stateBadge(card) {
  return card.state && badge(card.state, card.state);
}

/** All that the drawing shows, in words, for screen readers and tooltips. */
export function describe(card) {
  const { memoryMiB, compute, holders } = card;
  const use = `${memory(memoryMiB.used)} of ${memory(memoryMiB.total)} used, compute ${percent(compute.used)}`;
  const share = (each) =>
    `${fullName(each)}: ${memory(each.memoryMiB.granted)}${each.idle ? `, idle ${age(each.idleSeconds)}` : ""}`;
  return [
    `${card.node}, card ${card.index}, ${card.model}${card.state ? `: ${card.state}` : ""}`,
    card.note,
    memoryMiB.used == null ? "No readings" : use,
    ...holders.map(share),
  ]
    .filter(Boolean)
    .join("\n");
}

/** The card's memory or compute, with a segment for each share. */
function bar(card, resource) {
  // A share with no compute of its own is as wide as what it uses.
  const sizeOf = (share) => share[resource].granted || share[resource].used || 0;
  const sum = (part) => card.holders.reduce((total, share) => total + part(share), 0);
  // With `-n`, other namespaces' shares are not listed, and their room must not look free.
  const unlisted = Math.max(0, card[resource].granted - sum((share) => share[resource].granted));
  const total = Math.max(card[resource].total, sum(sizeOf) + unlisted);
  const segment = (share) =>
    h("span.share", {
      key: fullName(share),
      "data-background": share.background,
      "--size": length(sizeOf(share), total),
      "--used": length(share[resource].used, sizeOf(share)),
      "--hue": shareHue(share),
    });
  return h(
    "span.bar",
    { "data-resource": resource, "aria-hidden": "true" },
    card.holders.map(segment),
    unlisted > 0 && h("span.unlisted", { "--size": length(unlisted, total) }),
  );
}

/** Both bars, each with the card's own reading. */
export function gauges(card) {
  const gauge = (name, resource, text) =>
    h(
      "span.gauge",
      null,
      h("span.muted", null, name),
      h("span.reading", null, text),
      bar(card, resource),
    );
  const { used, total } = card.memoryMiB;
  return [
    gauge("Memory", "memoryMiB", used == null ? memory(total) : memoryOf(used, total)),
    gauge("Compute", "compute", percent(card.compute.used)),
  ];
}

/** How many lines `large` lists under the bars. */
export function linesOf(card) {
  return Math.max(1, Math.min(card.holders.length, LISTED_SHARES) + (card.note ? 2 : 0));
}

export function large(card) {
  const { holders } = card;
  const listed = holders.length > LISTED_SHARES ? holders.slice(0, LISTED_SHARES - 1) : holders;
  const line = (share) =>
    h(
      "span.holder",
      { key: fullName(share) },
      dot(shareHue(share)),
      h("span.name", null, share.pod),
      idleBadge(share) || h("span.muted", null, memory(share.memoryMiB.granted)),
    );
  const rest = holders.length - listed.length;
  return [
    h(
      "span.title",
      null,
      h("b", null, card.index),
      h("span.name", null, modelOf(card)),
      stateBadge(card),
    ),
    gauges(card),
    card.note && h("span.note", null, card.note),
    listed.map(line),
    rest > 0 && h("span.holder.muted", null, `and ${counted(rest, "more share")}`),
  ];
}

export function compact(card) {
  const isBare = isOut(card) && !card.holders.length;
  return isBare
    ? h("span.fault", null, card.state)
    : [bar(card, "memoryMiB"), bar(card, "compute")];
}

// Thousands of cards have a few dozen looks. `patch` skips a stripe that is the same value as before.
const stripes = new Map();

/** A stripe: as high as the card's memory is granted, and as dark as the card is busy. */
export function dense(card, isShown) {
  const isIdle = card.holders.length > 0 && card.holders.every((share) => share.idle);
  const { granted, total } = card.memoryMiB;
  const heat = Math.ceil((card.compute.used ?? 0) / 34);
  const look = !isShown ? "dim" : isOut(card) ? card.state : isIdle ? "idle" : heat;
  const fill = Math.min(6, Math.ceil((6 * (granted ?? 0)) / total));
  const key = `${look} ${fill}`;
  if (!stripes.has(key)) stripes.set(key, h("i", { "data-look": look, "data-fill": fill }));
  return stripes.get(key);
}
