// The small pieces that several panels are made of.

import { hueOf } from "./cluster.js";
import { h, redraw } from "./dom.js";
import { age, length, number } from "./format.js";
import { NO_FILTERS, choose, isFiltered, link, route, viewLink } from "./route.js";

const PAGE_ROWS = 100;

/** A titled box. `tools` go at the right of its title. */
export function panel({ title, note, tools }, ...body) {
  return h(
    "section.panel",
    { key: title, "aria-label": title },
    h(
      "header",
      null,
      h("h2", null, title),
      note && h("span.muted", null, note),
      h("div.tools", null, tools),
    ),
    body,
  );
}

/** The link from the start of a list to the whole of it. */
export function seeAll(view, count) {
  const text = count > 1 ? `All ${number(count)}` : "Details";
  return h("a.more", { href: viewLink(view), "aria-label": `${text}: ${view}` }, text);
}

/** What stands in place of a list with no rows. `hidden` is how many the filters left out. */
export function empty(hidden, title, ...advice) {
  if (hidden && isFiltered()) {
    const clear = h("a", { href: link(NO_FILTERS) }, "Clear the filters");
    return h("div.empty", null, h("strong", null, "Nothing matches"), h("p", null, clear));
  }
  return h("div.empty", null, h("strong", null, title), h("p", null, advice));
}

export const NOT_YET = "Working it out…";

/** In place of a list that the server has yet to send. */
export const notYet = () => h("div.empty", null, NOT_YET);

/** A row of buttons of which one is pressed, for one name of the route. */
export function switcher({ label, name, options, chosen = route[name], text = String }) {
  const button = (option) =>
    h(
      "button",
      { "aria-pressed": String(option === chosen), onclick: () => choose({ [name]: option }) },
      text(option),
    );
  return h("div.switcher", { role: "group", "aria-label": label }, options.map(button));
}

/** A bar: pale for what is granted, solid for what is used. Its figures stand beside it in text. */
export function meter({ total, granted, used }, hue) {
  return h("div.meter", {
    "aria-hidden": "true",
    "--granted": length(granted, total),
    "--used": length(used, total),
    "--hue": hue,
  });
}

export const badge = (tone, text) => h("span.badge", { "data-tone": tone }, text);
export const dot = (hue) => h("i.dot", { "--hue": hue });
export const team = (name) => h("span.team", null, dot(hueOf(name)), h("span", null, name));
export const idleBadge = (row) => row.idle && badge("idle", `idle ${age(row.idleSeconds)}`);
export const shareHue = (share) => (share.idle ? "var(--idle)" : hueOf(share.namespace));

let copied = null;

/** Text to paste somewhere, with a button that copies it. */
export function snippet(text) {
  const copy = async () => {
    await navigator.clipboard.writeText(text);
    copied = text;
    redraw();
  };
  const button = h(
    "button",
    { onclick: copy, "aria-label": `Copy ${text}` },
    copied === text ? "Copied" : "Copy",
  );
  return h("div.snippet", null, h("code", null, text), button);
}

const pages = new Map();

/** The first rows of a long list, and a button for more. */
export function paged(name, rows) {
  const count = pages.get(name) ?? PAGE_ROWS;
  const showMore = () => {
    pages.set(name, count + PAGE_ROWS);
    redraw();
  };
  const text = `Show more: ${number(count)} of ${number(rows.length)}`;
  return [
    rows.slice(0, count),
    rows.length > count && h("button.next", { onclick: showMore }, text),
  ];
}

/**
 * A table. A column has a `title`, a `cell(row)`, and may be a `figure` and have a `rank(row)` to
 * sort by. Figures sort from the largest down, and unknown ones come last.
 */
export function table({ name, columns, rows, key }) {
  const sortName = (column) => `${name}.${column.title}`.toLowerCase();
  const isReversed = route.sort.startsWith("-");
  const sorter = columns.find(
    (each) => each.rank && sortName(each) === route.sort.replace(/^-/, ""),
  );
  const descends = Boolean(sorter?.figure) !== isReversed;
  const [shown, more] = paged(name, sorter ? sorted(rows, sorter.rank, descends) : rows);
  const heading = (column) => {
    const isSorter = column === sorter;
    const onclick = () => choose({ sort: (isSorter && !isReversed ? "-" : "") + sortName(column) });
    const order = isSorter && (descends ? "descending" : "ascending");
    return h(
      column.figure ? "th.figure" : "th",
      { scope: "col", "aria-sort": order },
      column.rank ? h("button", { onclick }, column.title) : column.title,
    );
  };
  const line = (row) =>
    h(
      "tr",
      { key: key(row) },
      columns.map((each) => h(each.figure ? "td.figure" : "td", null, each.cell(row))),
    );
  const head = h("thead", null, h("tr", null, columns.map(heading)));
  const whole = h("table", { "aria-label": name }, head, h("tbody", null, shown.map(line)));
  return [h("div.table", null, whole), more];
}

function sorted(rows, rank, descends) {
  return rows.toSorted((first, second) => {
    const [a, b] = [rank(first), rank(second)];
    if (a == null || b == null) return (a == null) - (b == null);
    return (a < b ? -1 : a > b ? 1 : 0) * (descends ? -1 : 1);
  });
}

/** A column of one of the rows' figures. */
export function figure(title, rank, format = number) {
  return { title, figure: true, rank, cell: (row) => format(rank(row)) };
}
