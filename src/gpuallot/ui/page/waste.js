// The workloads that hold most and use least, with the sizes that `gpuallot suggest` gives.

import { hueOf } from "./cluster.js";
import { h } from "./dom.js";
import { age, counted, memory, number, percent } from "./format.js";
import { empty, idleBadge, meter, notYet, paged, panel, seeAll, snippet, team } from "./parts.js";

const BRIEF_ROWS = 3;

const keyOf = (row) => `${row.namespace}/${row.workload}`;
const limitLines = (limits) => Object.entries(limits).map(([name, value]) => `${name}: ${value}`);

function nothing(cluster) {
  if (cluster.isOutline) return notYet();
  return empty(
    cluster.waste.length,
    "No waste found",
    "Workloads that hold far more than they use appear here.",
  );
}

export function wasteInBrief(cluster, { waste }) {
  const item = (row) => {
    const sizes = row.containers
      .filter((each) => each.limits)
      .flatMap((each) => limitLines(each.limits));
    const advice = sizes.map((line) => h("code", null, line.replace("gpuallot.io/", "")));
    return h(
      "li",
      { key: keyOf(row) },
      facts(row),
      h(
        "p.advice",
        null,
        sizes.length ? [row.enough ? "Suggested " : "Suggested so far ", advice] : tooEarly(row),
      ),
    );
  };
  const items = waste.slice(0, BRIEF_ROWS).map(item);
  return panel(
    { title: "Largest waste", tools: items.length > 0 && seeAll("waste", waste.length) },
    items.length ? h("ul.rows.brief", null, items) : nothing(cluster),
  );
}

export function wasteInFull(cluster, { waste }) {
  const [shown, more] = paged("waste", waste);
  const item = (row) =>
    h(
      "li.halves",
      { key: keyOf(row) },
      h(
        "div",
        null,
        facts(row),
        row.containers.map((each) => measures(row, each)),
      ),
      h(
        "div",
        null,
        row.containers.map(suggestion),
        !row.enough && h("p.muted", null, tooEarly(row)),
      ),
    );
  return panel(
    { title: "Largest waste", note: "with the limits to paste" },
    shown.length ? [h("ul.rows", null, shown.map(item)), more] : nothing(cluster),
  );
}

function tooEarly(row) {
  return row.enough
    ? "Its size suits it."
    : `Seen for only ${age(row.seenSeconds)}, too little to be sure.`;
}

function facts(row) {
  const use = `${number(row.busy)} of ${counted(row.granted, "card")} busy`;
  return [
    h(
      "div.split",
      null,
      h("b", null, row.workload),
      idleBadge(row),
      h(
        "span.end",
        null,
        h("b", null, counted(row.wasted, "card")),
        h("span.muted", null, " to spare"),
      ),
    ),
    h("p.muted", null, team(row.namespace), ` · ${counted(row.pods, "pod")} · ${use}`),
  ];
}

function measures(row, container) {
  const { grantedMiB, peakMiB, grantedCompute, usualCompute, refused } = container;
  const gauge = (name, text, granted, used) =>
    h(
      "div.gauge",
      null,
      h("span.muted", null, name),
      h("span.reading", null, text),
      meter({ total: granted, granted, used }, hueOf(row.namespace)),
    );
  const cap = grantedCompute ? ` of ${percent(grantedCompute)}` : ", uncapped";
  return h(
    "div.measures",
    null,
    gauge("Peak memory", `${memory(peakMiB)} of ${memory(grantedMiB)}`, grantedMiB, peakMiB),
    gauge("Usual compute", percent(usualCompute) + cap, grantedCompute || 100, usualCompute),
    refused > 0 && h("p.note", null, `${counted(refused, "allocation")} refused`),
  );
}

function suggestion({ name, limits, notes }) {
  const remarks = notes.map((note) => h("p.muted", null, note));
  if (!limits) return remarks;
  return [
    h("p.muted", null, `Suggested limits for the container ${name}`),
    snippet(limitLines(limits).join("\n")),
    remarks,
  ];
}
