// All that the user has chosen is in the address, so that a link shows others the same.

import { redraw } from "./dom.js";

export const VIEWS = ["overview", "cards", "pods", "teams", "waiting", "waste"];
export const PERIODS = ["1h", "24h", "7d", "30d", "90d"];
export const GROUPINGS = ["namespace", "queue", "model"];
export const SIZES = ["large", "compact", "dense"];
export const NO_FILTERS = { q: "", namespace: "", model: "", state: "" };
export const NO_SELECTION = { node: "", card: "", pod: "" };

const CHOICES = { view: VIEWS, since: PERIODS, by: GROUPINGS, size: SIZES };
const DEFAULTS = {
  view: "overview",
  ...NO_FILTERS,
  ...NO_SELECTION,
  since: "24h",
  by: "namespace",
  size: "",
  sort: "",
};

export const route = {};

function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const [name, fallback] of Object.entries(DEFAULTS)) {
    const value = given.get(name) ?? fallback;
    route[name] = CHOICES[name]?.includes(value) === false ? fallback : value;
  }
}

/** The address of this page with those changes. */
export function link(changes) {
  const chosen = Object.entries({ ...route, ...changes });
  return `#${new URLSearchParams(chosen.filter(([name, value]) => value !== DEFAULTS[name]))}`;
}

export const nodeLink = (node, card = "") => link({ ...NO_SELECTION, node, card: String(card) });
export const podLink = (namespace, name) => link({ ...NO_SELECTION, pod: `${namespace}/${name}` });
export const viewLink = (view) => link({ ...NO_SELECTION, view, sort: "" });
export const isFiltered = () => Object.keys(NO_FILTERS).some((name) => route[name]);

/** Change the address with no new step in the browser's history. */
export function choose(changes) {
  history.replaceState(null, "", link(changes));
  read();
  redraw();
}

read();
addEventListener("hashchange", () => {
  read();
  redraw();
});
