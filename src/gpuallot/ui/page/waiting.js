// The pods and gangs that wait, each with the reason that `gpuallot explain` gives.

import { fullName } from "./cluster.js";
import { h } from "./dom.js";
import { age, capitalised, counted } from "./format.js";
import { badge, empty, notYet, paged, panel, seeAll, snippet, team } from "./parts.js";
import { podLink } from "./route.js";

const BRIEF_ROWS = 3;

const nobody = (cluster) =>
  cluster.isOutline
    ? notYet()
    : empty(cluster.waiting.length, "Nothing is waiting", "Every GPU pod has its cards.");

export function waitingInBrief(cluster, { waiting }) {
  const items = waiting.slice(0, BRIEF_ROWS).map((row) => h("li", { key: keyOf(row) }, facts(row)));
  return panel(
    { title: "Waiting", tools: items.length > 0 && seeAll("waiting", waiting.length) },
    items.length ? h("ul.rows.brief", null, items) : nobody(cluster),
  );
}

export function waitingInFull(cluster, { waiting }) {
  const [shown, more] = paged("waiting", waiting);
  const item = (row) => {
    const command = `gpuallot explain -n ${row.namespace} ${row.kind}/${row.name}`;
    const advice = h("div", null, row.fix && h("p", null, row.fix), snippet(command));
    return h("li.halves", { key: keyOf(row) }, h("div", null, facts(row)), advice);
  };
  return panel(
    { title: "Waiting", note: "the longest wait first" },
    shown.length ? [h("ul.rows", null, shown.map(item)), more] : nobody(cluster),
  );
}

const keyOf = (row) => `${row.kind} ${fullName(row)}`;

function facts(row) {
  const name = h("b", null, row.name);
  const asked = [
    row.request,
    row.queue && row.queue !== row.namespace && `queue ${row.queue}`,
    row.place != null && `place ${row.place} in line`,
  ];
  return [
    h(
      "div.split",
      null,
      row.kind === "pod" ? h("a", { href: podLink(row.namespace, row.name) }, name) : name,
      row.kind === "gang" && badge("shared", `gang of ${counted(row.pods, "pod")}`),
      h("span.end.muted", null, age(row.waitedSeconds)),
    ),
    h(
      "p.muted",
      null,
      team(row.namespace),
      asked.filter(Boolean).map((text) => ` · ${text}`),
    ),
    h("p.reason", null, capitalised(row.reason)),
  ];
}
