// The map of nodes and cards, as lines of known heights for `scroller.js`.

import * as drawing from "./card.js";
import { isOut } from "./cluster.js";
import { h } from "./dom.js";
import { counted, memory, number, percentOf } from "./format.js";
import { dot, empty, panel, switcher } from "./parts.js";
import { SIZES, isFiltered, nodeLink, route } from "./route.js";
import { cell, scroller, scrollerWidth } from "./scroller.js";

// In pixels. map.css draws to the same measures.
const LARGE = { heading: 32, base: 130, line: 20 };
const COMPACT = { height: 36 };
const DENSE = { width: 27, height: 15 };
const CARDS_IN_A_ROW = 8;

export function map(cluster, rows) {
  const size = route.size || fittingSize(rows.nodes);
  const shown = isFiltered() ? `${number(rows.cards.size)} of ` : "";
  const heading = {
    title: "Map",
    note: cluster.cards.length > 0 && shown + counted(cluster.cards.length, "card"),
    tools: switcher({ label: "Size of the map", name: "size", options: SIZES, chosen: size }),
  };
  if (!rows.nodes.length) {
    const doctor = h("code", null, "gpuallot doctor");
    const advice = [
      "A node appears once its agent has found cards. ",
      doctor,
      " says what is missing.",
    ];
    return panel(heading, empty(cluster.nodes.length, "No GPU nodes to show", advice));
  }
  const lines = { large, compact, dense }[size](rows);
  return panel(
    heading,
    scroller({ lines, size, label: "Map of cards. Use the arrow keys." }),
    legend(size),
  );
}

function fittingSize(nodes) {
  const cards = nodes.reduce((sum, node) => sum + node.cards, 0);
  return cards <= 24 ? "large" : nodes.length <= 100 ? "compact" : "dense";
}

/** In runs of `size`. There is always one, so that a node with no cards has its line. */
function chunks(items, size) {
  const count = Math.max(1, Math.ceil(items.length / size));
  return Array.from({ length: count }, (_, index) => items.slice(index * size, (index + 1) * size));
}

function cardCell(card, rows, body) {
  const words = drawing.describe(card);
  const properties = {
    href: nodeLink(card.node, card.index),
    "aria-label": words,
    title: words,
    "aria-current": route.node === card.node && route.card === String(card.index),
    "data-state": card.state,
    "data-dim": !rows.cards.has(card),
  };
  return cell("a.card", `${card.node} ${card.index}`, properties, body);
}

function nodeName(node) {
  const properties = { href: nodeLink(node.name), title: node.note ?? node.name };
  return cell("a.node", node.name, properties, node.name);
}

function large(rows) {
  // Nodes have 2, 4 or 8 cards, which then fill their lines.
  const columns = scrollerWidth() >= 800 ? 4 : scrollerWidth() >= 400 ? 2 : 1;
  const heading = (node) => {
    const { memoryMiB, compute } = node;
    const granted = `${percentOf(memoryMiB.granted, memoryMiB.total)} of ${memory(memoryMiB.total)} granted`;
    const facts = `${granted} · compute ${percentOf(compute.used, compute.total)}`;
    const isClosed = node.note && node.cardRows.every(isOut);
    return [
      nodeName(node),
      h(isClosed ? "span.note" : "span.muted", null, isClosed ? node.note : facts),
    ];
  };
  return rows.nodes.flatMap((node) => [
    { key: node.name, height: LARGE.heading, draw: () => h("div.heading", null, heading(node)) },
    ...chunks(node.cardRows, columns).map((cards, index) => ({
      key: `${node.name} ${index}`,
      height: cards.length && LARGE.base + LARGE.line * Math.max(...cards.map(drawing.linesOf)),
      draw: () =>
        h(
          "div.cards",
          { "--columns": columns },
          cards.map((card) => cardCell(card, rows, drawing.large(card))),
        ),
    })),
  ]);
}

function compact(rows) {
  return rows.nodes.flatMap((node) =>
    chunks(node.cardRows, CARDS_IN_A_ROW).map((cards, index) => ({
      key: `${node.name} ${index}`,
      height: COMPACT.height,
      draw: () => [
        index ? h("span") : nodeName(node),
        h(
          "div.cards",
          { "--columns": CARDS_IN_A_ROW },
          cards.map((card) => cardCell(card, rows, drawing.compact(card))),
        ),
      ],
    })),
  );
}

function dense(rows) {
  const blocks = rows.nodes.flatMap((node) =>
    chunks(node.cardRows, CARDS_IN_A_ROW).map((cards, index) => ({ node, cards, index })),
  );
  const block = ({ node, cards, index }) => {
    const states = Object.entries(node.states).map(([state, count]) => `${count} ${state}`);
    const busy = `compute ${percentOf(node.compute.used, node.compute.total)}`;
    const words = [`${node.name}: ${[...states, busy].join(", ")}`, node.note]
      .filter(Boolean)
      .join("\n");
    const properties = {
      href: nodeLink(node.name),
      "aria-label": words,
      title: words,
      "aria-current": route.node === node.name,
    };
    const stripes = cards.map((card) => drawing.dense(card, rows.cards.has(card)));
    return cell("a.block", `${node.name} ${index}`, properties, stripes);
  };
  return chunks(blocks, Math.max(1, Math.floor(scrollerWidth() / DENSE.width))).map(
    (line, index) => ({
      key: index,
      height: DENSE.height,
      draw: () => line.map(block),
    }),
  );
}

function legend(size) {
  const entry = (hue, text) => h("span", null, dot(`var(--${hue})`), text);
  const isDense = size === "dense";
  const hint = {
    large: "Each segment is a share, in its namespace's colour",
    compact: "Memory above, compute below. Each segment is a share",
    dense: "A block is a node, and a stripe a card, as high as its memory is granted",
  };
  return h(
    "footer.legend",
    null,
    entry("accent", isDense ? "busy" : "used"),
    entry("shared", "granted"),
    entry("idle", "idle"),
    entry("free", "free"),
    entry("cordoned", "cordoned or closed"),
    entry("unhealthy", "unhealthy"),
    h("span.hint", null, hint[size]),
  );
}
