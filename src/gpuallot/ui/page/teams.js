// Teams against their quotas: Queues, namespaces and ResourceQuotas.

import { hueOf } from "./cluster.js";
import { h } from "./dom.js";
import { counted, length, memory, number, percent } from "./format.js";
import { badge, dot, empty, figure, meter, paged, panel, seeAll, table, team } from "./parts.js";
import { link } from "./route.js";

const BRIEF_ROWS = 6;

/** For the overview: the queues, or the namespaces where there are none. */
export function teamsInBrief(cluster, rows) {
  const byQueue = cluster.queues.length > 0;
  const all = byQueue ? rows.queues : rows.namespaces.toSorted((a, b) => b.granted - a.granted);
  const shown = all.slice(0, BRIEF_ROWS);
  const hidden = cluster.queues.length + cluster.namespaces.length;
  return panel(
    {
      title: "Teams",
      note: byQueue ? "cards against quota" : "cards by namespace",
      tools: seeAll("teams", all.length),
    },
    shown.length
      ? h("ul.rows", null, byQueue ? queueItems(shown) : namespaceItems(shown))
      : empty(
          hidden,
          "No team holds a card",
          "Teams appear with their first GPU pod, or with a Queue.",
        ),
  );
}

function queueItems(queues) {
  const scale = queues.reduce((most, row) => Math.max(most, row.quota, row.granted), 0);
  return queues.map((row) => {
    const hue = hueOf(row.namespaces[0] ?? row.name);
    const bar = h("div.quota", {
      "aria-hidden": "true",
      "--hue": hue,
      "--quota": length(row.quota, scale),
      "--owed": length(row.granted - row.borrowed, scale),
      "--granted": length(row.granted, scale),
    });
    const ofModel = (each) =>
      `${each.model}: ${number(each.granted)} of ${number(each.quota)}` +
      (each.limit == null ? "" : `, limit ${number(each.limit)}`);
    return h(
      "li",
      { key: row.name, "--depth": row.depth },
      h(
        "div.split",
        null,
        h("span.team", null, dot(hue), h("b", null, row.name)),
        row.borrowed > 0 && badge("shared", `${number(row.borrowed)} borrowed`),
        row.waiting > 0 && badge("waiting", `${number(row.waiting)} waiting`),
        h(
          "span.end",
          null,
          h("b", null, number(row.granted)),
          h(
            "span.muted",
            null,
            ` of ${number(row.quota)}`,
            row.limit != null && `, limit ${number(row.limit)}`,
          ),
        ),
      ),
      bar,
      row.models.length > 0 && h("p.muted", null, row.models.map(ofModel).join(" · ")),
      row.note && h("p.note", null, row.note),
    );
  });
}

function namespaceItems(namespaces) {
  const total = namespaces[0].granted;
  return namespaces.map((row) =>
    h(
      "li",
      { key: row.name },
      h(
        "div.split",
        null,
        h("a", { href: link({ namespace: row.name }) }, team(row.name)),
        row.waiting > 0 && badge("waiting", `${number(row.waiting)} waiting`),
        h(
          "span.end",
          null,
          h("b", null, number(row.granted)),
          h("span.muted", null, ` granted, ${number(row.busy)} busy`),
        ),
      ),
      meter({ total, granted: row.granted, used: row.busy }, hueOf(row.name)),
    ),
  );
}

export function queues(cluster, rows) {
  const [shown, more] = paged("queues", rows.queues);
  return panel(
    { title: "Queues", note: "cards against quota" },
    shown.length
      ? [h("ul.rows", null, queueItems(shown)), more]
      : empty(cluster.queues.length, "No queues to show", "A Queue gives a team a quota of cards."),
  );
}

export function namespaces(cluster, rows) {
  const name = (row) =>
    h("a", { href: link({ view: "pods", namespace: row.name, sort: "" }) }, team(row.name));
  const columns = [
    { title: "Namespace", rank: (row) => row.name, cell: name },
    figure("Pods", (row) => row.pods),
    figure("Waiting", (row) => row.waiting),
    figure("Granted", (row) => row.granted),
    figure("Busy", (row) => row.busy),
    figure("Idle", (row) => row.idle),
  ];
  return panel(
    { title: "Namespaces", note: "in cards, now" },
    rows.namespaces.length
      ? table({ name: "namespaces", columns, rows: rows.namespaces, key: (row) => row.name })
      : empty(cluster.namespaces.length, "No namespace has a GPU pod"),
  );
}

export function quotas(rows) {
  const [shown, more] = paged("quotas", rows.quotas);
  const item = (row) => {
    const amount = { MiB: memory, "%": percent }[row.unit] ?? number;
    const figures = [
      h("b", null, amount(row.used)),
      h("span.muted", null, ` of ${amount(row.limit)}`),
    ];
    return h(
      "li",
      { key: `${row.namespace} ${row.name} ${row.key}` },
      h("div.split", null, team(row.namespace), h("span.end", null, figures)),
      meter({ total: row.limit, granted: row.used, used: row.used }, hueOf(row.namespace)),
      h("p.muted", null, `${row.name}: ${row.key}`),
      row.note && h("p.note", null, row.note),
    );
  };
  const heading = { title: "Resource quotas", note: counted(rows.quotas.length, "limit") };
  return shown.length > 0 && panel(heading, h("ul.rows", null, shown.map(item)), more);
}
