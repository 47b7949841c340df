// The row of headline figures. They are the whole cluster's, whatever the filters.

import { h } from "./dom.js";
import { age, counted, length, memory, number, percentOf } from "./format.js";
import { NOT_YET, dot, meter } from "./parts.js";
import { NO_SELECTION, link, viewLink } from "./route.js";

const CARD_STATES = ["whole", "shared", "free", "cordoned", "closed", "unhealthy"];
const sum = (rows, part) => rows.reduce((total, row) => total + (part(row) ?? 0), 0);

export function summary(cluster) {
  const capacity = cluster.cards.length ? ofCluster(cluster) : ofOwnPods(cluster);
  return h(
    "section.summary",
    { "aria-label": "Summary" },
    capacity,
    waiting(cluster),
    waste(cluster),
  );
}

function tile({ title, href, value, unit }, ...rest) {
  const headline = h("p.headline", null, h("strong", null, value), " ", unit);
  return h("div.tile", null, h("h2", null, href ? h("a", { href }, title) : title), headline, rest);
}

function ofCluster({ cluster: all, nodes }) {
  const { memoryMiB, compute } = all;
  return [
    tile(
      {
        title: "Cards",
        href: viewLink("cards"),
        value: number(all.cards),
        unit: `on ${counted(nodes.length, "node")}`,
      },
      states(all),
    ),
    amounts("Memory", memoryMiB, `of ${memory(memoryMiB.total)}`),
    amounts("Compute", compute, `of ${counted(all.cards, "card")}`),
  ];
}

function states(all) {
  const present = CARD_STATES.filter((state) => all.states[state]);
  const hue = (state) => `var(--${state})`;
  const part = (state) =>
    h("i", { key: state, "--hue": hue(state), "--size": length(all.states[state], all.cards) });
  const entry = (state) => {
    const filter = CARD_STATES.indexOf(state) > 2 ? "out" : state;
    const href = link({ ...NO_SELECTION, view: "cards", state: filter });
    return h("a", { key: state, href }, dot(hue(state)), `${number(all.states[state])} ${state}`);
  };
  return [
    h("div.strip", { "aria-hidden": "true" }, present.map(part)),
    h("p.legend", null, present.map(entry)),
  ];
}

function amounts(title, { total, granted, used }, ofTotal) {
  const entries = [
    h(
      "span",
      null,
      dot("var(--accent)"),
      used == null ? "no readings" : `${percentOf(used, total)} used`,
    ),
    h("span", null, dot("var(--shared)"), `${percentOf(granted, total)} granted`),
  ];
  return tile(
    {
      title: `${title} ${used == null ? "granted" : "used"}`,
      value: percentOf(used ?? granted, total),
      unit: ofTotal,
    },
    meter({ total, granted, used }),
    h("p.legend", null, entries),
  );
}

/** For a user who may not see the nodes. */
function ofOwnPods({ namespaces }) {
  const granted = sum(namespaces, (row) => row.granted);
  const busy = namespaces.some((row) => row.busy != null)
    ? sum(namespaces, (row) => row.busy)
    : null;
  const holders = counted(
    sum(namespaces, (row) => row.pods),
    "pod",
  );
  return [
    tile({
      title: "Granted",
      href: viewLink("pods"),
      value: number(granted),
      unit: `cards, to ${holders}`,
    }),
    tile(
      { title: "Busy", value: number(busy), unit: "cards" },
      meter({ total: granted, granted, used: busy }),
    ),
  ];
}

function waiting({ waiting: rows, isOutline }) {
  const pods = sum(rows, (row) => row.pods);
  const longest = rows.reduce((most, row) => Math.max(most, row.waitedSeconds), 0);
  const remark = pods ? `The longest for ${age(longest)}` : "Nobody waits for a card";
  return tile(
    {
      title: "Waiting",
      href: viewLink("waiting"),
      value: isOutline ? "…" : number(pods),
      unit: pods === 1 ? "pod" : "pods",
    },
    h("p.muted", null, isOutline ? NOT_YET : remark),
  );
}

function waste({ namespaces, waste: rows, isOutline }) {
  const frees = sum(rows, (row) => Math.max(0, row.frees));
  const idle = sum(namespaces, (row) => row.idle);
  const remark = frees ? `Right sizes would free ${number(frees)}` : "No smaller size to suggest";
  return tile(
    {
      title: "Idle",
      href: viewLink("waste"),
      value: number(idle),
      unit: idle === 1 ? "card held" : "cards held",
    },
    h("p.muted", null, isOutline ? NOT_YET : remark),
  );
}
