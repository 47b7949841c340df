// What is around every view: the tabs, the search and filters, and word of anything amiss.

import { STATES } from "./cluster.js";
import { h, redraw } from "./dom.js";
import { feed } from "./feed.js";
import { age, capitalised, number } from "./format.js";
import { NO_FILTERS, VIEWS, choose, isFiltered, link, route, viewLink } from "./route.js";
import { nextTheme, theme } from "./theme.js";

// A large cluster's figures come less often, and then show their age.
const FRESH_SECONDS = 10;

const ageSeconds = () => (Date.now() - feed.heardAt) / 1000;
export const isStale = () => Boolean(feed.problem || feed.unreachable);

export function togglePause() {
  feed.paused = !feed.paused;
  redraw();
}

export function masthead() {
  const tab = (view, index) => {
    const count =
      view === "waiting" && feed.cluster?.waiting.reduce((pods, row) => pods + row.pods, 0);
    return h(
      "a",
      {
        href: viewLink(view),
        "aria-current": view === route.view && "page",
        "aria-keyshortcuts": index + 1,
      },
      capitalised(view),
      count > 0 && h("span.count", null, number(count)),
    );
  };
  const state = isStale() ? "stale" : feed.paused ? "paused" : feed.cluster ? "live" : "connecting";
  const since =
    feed.cluster &&
    (state !== "live" || ageSeconds() > FRESH_SECONDS) &&
    `, ${age(ageSeconds())} old`;
  const pause = {
    onclick: togglePause,
    "data-state": state,
    title: feed.paused ? "Resume (p)" : "Pause (p)",
  };
  return h(
    "header.masthead",
    null,
    h(
      "button.skip",
      { onclick: () => document.querySelector("main").focus() },
      "Skip to the content",
    ),
    h("h1", null, h("img", { src: "icon.svg", alt: "" }), "gpuallot"),
    h("nav", { "aria-label": "Views" }, VIEWS.map(tab)),
    h(
      "div.tools",
      null,
      h(
        "span.server",
        null,
        feed.server.replace(/^https?:\/\//, ""),
        feed.namespace && ` · ${feed.namespace}`,
      ),
      h("button.status", pause, h("i.dot"), capitalised(state), since),
      h("button", { onclick: nextTheme, title: "Change the theme (t)" }, `Theme: ${theme()}`),
    ),
  );
}

export function filters(cluster) {
  const select = (name, all, options) => {
    const isListed = !route[name] || options.some(([value]) => value === route[name]);
    const listed = [["", all], ...options, ...(isListed ? [] : [[route[name], route[name]]])];
    return h(
      "select",
      {
        "aria-label": capitalised(name),
        "data-set": Boolean(route[name]),
        value: route[name],
        onchange: ({ target }) => choose({ [name]: target.value }),
      },
      listed.map(([value, text]) => h("option", { key: value, value }, text)),
    );
  };
  const names = (rows) => rows.map(({ name }) => [name, name]);
  const isOfCards = ["overview", "cards", "pods"].includes(route.view);
  return h(
    "div.filters",
    { role: "search" },
    h(
      "label.search",
      null,
      h("input", {
        type: "search",
        "aria-label": "Search",
        placeholder: "Search nodes, cards, pods and teams",
        spellcheck: "false",
        value: route.q,
        oninput: ({ target }) => choose({ q: target.value }),
      }),
      !route.q && h("kbd", { "aria-hidden": "true" }, "/"),
    ),
    select("namespace", "All namespaces", names(cluster.namespaces)),
    isOfCards && [
      cluster.models.length > 0 && select("model", "All models", names(cluster.models)),
      select(
        "state",
        "Any state",
        Object.entries(STATES).map(([value, [text]]) => [value, text]),
      ),
    ],
    isFiltered() && h("a.more", { href: link(NO_FILTERS) }, "Clear"),
  );
}

/** Ages are kept out of the alert, which a screen reader would otherwise repeat at each refresh. */
export function notices() {
  const gaps = isStale() ? [] : (feed.cluster?.gaps ?? []);
  return h(
    "div.notices",
    null,
    isStale() &&
      h(
        "div.notice",
        { "data-tone": "unhealthy" },
        h("p", { role: "alert" }, trouble()),
        h(
          "p",
          null,
          feed.cluster && `What you see is ${age(ageSeconds())} old. `,
          "The page keeps trying.",
        ),
      ),
    gaps.length > 0 &&
      h(
        "div.notice",
        { role: "status" },
        h("p", null, h("b", null, "You see a part of the cluster: "), gaps.join("; "), "."),
      ),
  );
}

function trouble() {
  if (feed.unreachable)
    return [
      h("b", null, "gpuallot ui doesn't answer. "),
      `Is it still running? (${feed.unreachable})`,
    ];
  return [h("b", null, `Can't read the API server at ${feed.server}: `), feed.problem];
}

export function keys() {
  const key = (name, text) => h("span", null, h("kbd", null, name), text);
  return h(
    "footer.keys",
    null,
    key("/", "search"),
    key("1–6", "views"),
    key("← ↑ ↓ →", "move in the map"),
    key("Enter", "open"),
    key("Esc", "close or clear"),
    key("p", "pause"),
    key("t", "theme"),
  );
}
