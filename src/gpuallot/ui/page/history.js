// Use over time: solid bands for the teams' busy cards, under pale ones for the rest of their grants.

import { hueOf } from "./cluster.js";
import { h, redraw } from "./dom.js";
import { feed, historyOf } from "./feed.js";
import { length, number, percentOf } from "./format.js";
import { dot, empty, figure, meter, panel, switcher, table, team } from "./parts.js";
import { GROUPINGS, PERIODS, route } from "./route.js";

const TICKS = [0, 0.25, 0.5, 0.75, 1];
// The step under the pointer, or chosen by the arrow keys.
let pointed = null;

/** With `inFull`, the period's card-hours follow, as `gpuallot usage` gives them. */
export function useOverTime({ inFull }) {
  const { history, problem } = historyOf(route.since, route.by);
  const tools = [
    switcher({ label: "Group by", name: "by", options: GROUPINGS }),
    switcher({ label: "Period", name: "since", options: PERIODS }),
  ];
  const isOwn = (row) =>
    route.by !== "namespace" || !route.namespace || row.name === route.namespace;
  const series = history?.series.filter(isOwn) ?? [];
  const rows = history?.rows.filter(isOwn) ?? [];
  let body;
  if (series.length && history.starts.length) body = chart(history, series);
  else if (rows.length)
    body = empty(0, "Too small to have a band of its own", "Its card-hours are under Teams.");
  else if (history)
    body = empty(0, "No use in this period", "Use is counted while a pod holds a card.");
  else
    body = problem
      ? empty(0, "The accounts can't be read", problem)
      : h("div.empty.loading", null, "Reading the accounts…");
  const gaps = (history?.gaps ?? []).filter((gap) => !feed.cluster.gaps.includes(gap));
  const notes = history && problem ? [`Not up to date: ${problem}`, ...gaps] : gaps;
  return panel(
    { title: "Use over time", note: "cards busy, under those held but not busy", tools },
    body,
    notes.map((note) => h("p.remark", null, note)),
    inFull && rows.length > 0 && hours(rows),
  );
}

/** A round number that is no less, and whose quarters are round too. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= value * 0.999);
}

/** The outline of a run of steps, from left to right. */
const stairs = (values) =>
  values.flatMap((value, step) => [`${step},${-value}`, `${step + 1},${-value}`]);
const band = (floor, roof) => `M${[...stairs(roof), ...stairs(floor).reverse()].join("L")}Z`;

function chart(history, series) {
  const { starts, stepSeconds } = history;
  const capacity = series.length === history.series.length ? history.capacity : null;
  let floor = starts.map(() => 0);
  const stack = (selector, heights) =>
    series.map((each) => {
      const below = floor;
      floor = below.map((base, step) => base + heights(each, step));
      return h(selector, { key: each.name, "--hue": hueOf(each.name), d: band(below, floor) });
    });
  // A share may burst past its grant, and then has none of it unused.
  const bands = [
    stack("path.busy", ({ busy }, step) => busy[step]),
    stack("path.granted", ({ granted, busy }, step) => Math.max(0, granted[step] - busy[step])),
  ];
  const top = ceiling(Math.max(...floor, ...(capacity ?? []), 0.1));
  const span = starts.length * stepSeconds;
  const step = pointed == null ? null : Math.min(pointed, starts.length - 1);
  const plot = h(
    "div.plot",
    {
      tabindex: 0,
      role: "slider",
      "aria-label": "Chart of cards granted and busy",
      "aria-valuemin": 0,
      "aria-valuemax": starts.length - 1,
      "aria-valuenow": step ?? starts.length - 1,
      "aria-valuetext": inWords(history, series, step ?? starts.length - 1),
      ...pointing(starts.length),
    },
    h(
      "svg",
      { viewBox: `0 ${-top} ${starts.length} ${top}`, preserveAspectRatio: "none" },
      bands,
      capacity && h("path.capacity", { d: `M${stairs(capacity).join("L")}` }),
    ),
    step != null && h("i.cursor", { "--at": length(step + 0.5, starts.length) }),
  );
  const axis = (selector, label) =>
    h(
      selector,
      { "aria-hidden": "true" },
      TICKS.map((part) => h("span", null, label(part))),
    );
  return [
    h(
      "div.chart",
      null,
      axis("div.y-axis", (part) => number(top * (1 - part))),
      plot,
      axis("div.x-axis", (part) => timeText(starts[0] + span * part, span)),
    ),
    legend(history, series, capacity, step ?? starts.length - 1),
  ];
}

function pointing(steps) {
  const point = (step) => {
    pointed = step == null ? null : Math.max(0, Math.min(steps - 1, step));
    redraw();
  };
  return {
    onpointermove({ clientX, currentTarget }) {
      const { left, width } = currentTarget.getBoundingClientRect();
      const step = Math.floor((steps * (clientX - left)) / width);
      if (step !== pointed) point(step);
    },
    onpointerleave: () => point(null),
    onblur: () => point(null),
    onkeydown(event) {
      const change = { ArrowLeft: -1, ArrowRight: 1, Home: -steps, End: steps }[event.key];
      if (!change) return;
      event.preventDefault();
      point((pointed ?? steps - 1) + change);
    },
  };
}

function timeText(seconds, span, { exact = false } = {}) {
  const day = span > 2 * 86400 ? { month: "short", day: "numeric" } : null;
  const clock = {
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
    second: span < 600 ? "2-digit" : undefined,
  };
  return new Date(1000 * seconds).toLocaleString("en", {
    ...day,
    ...(exact || !day ? clock : null),
  });
}

const stepText = ({ starts, stepSeconds }, step) =>
  timeText(starts[step], starts.length * stepSeconds, { exact: true });
const useText = ({ granted, busy }, step) =>
  `${number(busy[step])} busy of ${number(granted[step])}`;

function inWords(history, series, step) {
  return `${stepText(history, step)}: ${series.map((each) => `${each.name} ${useText(each, step)}`).join(", ")}`;
}

function legend(history, series, capacity, step) {
  const entry = (each) =>
    h(
      "span",
      { key: each.name },
      dot(hueOf(each.name)),
      h("b", null, each.name),
      useText(each, step),
    );
  return h(
    "footer.legend",
    null,
    series.map(entry),
    capacity && h("span", null, h("i.dashes"), `${number(capacity[step])} in all`),
    h("span.hint", null, `At ${stepText(history, step)}`),
  );
}

function hours(rows) {
  const granted = (row) => row.granted_card_hours;
  const busy = (row) => row.busy_card_hours;
  const total = rows.reduce((most, row) => Math.max(most, granted(row)), 0);
  const share = (row) =>
    h(
      "div.use",
      null,
      percentOf(busy(row), granted(row)),
      meter({ total, granted: granted(row), used: busy(row) }, hueOf(row.name)),
    );
  const columns = [
    { title: "Name", rank: (row) => row.name, cell: (row) => team(row.name) },
    figure("Granted card-hours", granted),
    figure("Busy card-hours", busy),
    { title: "Busy", figure: true, rank: (row) => busy(row) / (granted(row) || 1), cell: share },
  ];
  return table({ name: "hours", columns, rows, key: (row) => row.name });
}
