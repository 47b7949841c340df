// Light or dark. It is kept in the browser and not in the address, since it is no part of a link.

import { redraw } from "./dom.js";

const root = document.documentElement;

export const theme = () => root.dataset.theme ?? "auto";

/** From `auto`, the opposite of the system's comes first, so that the first press shows. */
export function nextTheme() {
  const isDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const order = isDark ? ["auto", "light", "dark"] : ["auto", "dark", "light"];
  root.dataset.theme = order[(order.indexOf(theme()) + 1) % order.length];
  redraw();
  withStorage((storage) => storage.setItem("theme", theme()));
}

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    // A browser may forbid storage. The theme then lasts as long as the page.
  }
}

withStorage((storage) => (root.dataset.theme = storage.getItem("theme") ?? "auto"));
