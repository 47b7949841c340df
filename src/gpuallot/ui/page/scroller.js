// The map's window: it draws only the lines in view, and is one stop for the Tab key.

import { h, redraw } from "./dom.js";

// Lines this far out of view are drawn too, so that scrolling and the arrow keys find them ready.
const MARGIN = 300;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

let width = 0;
let watched = null;
const resizes = new ResizeObserver(([entry]) => {
  if (entry.contentRect.width && entry.contentRect.width !== width) {
    width = entry.contentRect.width;
    requestAnimationFrame(redraw);
  }
});

export const scrollerWidth = () => width;

/** `lines` each have a `key`, a `height` and a `draw()`. */
export function scroller({ lines, size, label }) {
  queueMicrotask(watch);
  const scrolled = document.querySelector(".scroller")?.scrollTop ?? 0;
  const focused = document.activeElement?.closest(".line")?.dataset.key;
  const shown = [];
  let top = 0;
  for (const { key, height, draw } of lines) {
    const isInView = top + height > scrolled - MARGIN && top < scrolled + innerHeight + MARGIN;
    if (width && (isInView || String(key) === focused)) {
      const properties = { key, "data-key": key, "--top": `${top}px`, "--height": `${height}px` };
      shown.push(h("div.line", properties, draw()));
    }
    top += height;
  }
  const hasFocus = focused !== undefined;
  return h(
    "div.scroller",
    {
      role: "group",
      "aria-label": label,
      "data-size": size,
      // Else Shift+Tab from a cell would stop here, and be sent back in.
      tabindex: hasFocus ? -1 : 0,
      onscroll: redraw,
      onfocus: enter,
      onkeydown: move,
    },
    h("div.lines", { key: size, "--height": `${top}px` }, shown),
  );
}

/** A link in the map, which the arrow keys reach. */
export function cell(selector, key, properties, body) {
  return h(
    selector,
    { key, tabindex: -1, onfocus: redraw, onblur: afterBlur, ...properties },
    body,
  );
}

// The next element has no focus yet while this one loses it.
const afterBlur = () => setTimeout(redraw);

function watch() {
  const lines = document.querySelector(".scroller .lines");
  if (lines === watched) return;
  resizes.disconnect();
  if (lines) resizes.observe(lines);
  watched = lines;
  // It was drawn for the scroll position of the one before it.
  redraw();
}

function enter({ currentTarget: box }) {
  // A press on the scroll bar gives it the focus too.
  if (!box.matches(":focus-visible")) return;
  const top = box.getBoundingClientRect().top;
  [...box.querySelectorAll("a")].find((link) => link.getBoundingClientRect().top >= top)?.focus();
}

function move(event) {
  const direction = DIRECTIONS[event.key];
  const links = [...event.currentTarget.querySelectorAll("a")];
  if (!direction || event.altKey || event.metaKey || !links.includes(event.target)) return;
  event.preventDefault();
  const [across, down] = direction;
  const next = across ? links[links.indexOf(event.target) + across] : nearest(event.target, down);
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest" });
}

/** The link straight above or below, on the next line. */
function nearest(link, down) {
  const line = link.closest(".line");
  const sibling = (element) =>
    down > 0 ? element.nextElementSibling : element.previousElementSibling;
  let other = sibling(line);
  while (other && !other.querySelector("a")) other = sibling(other);
  const left = link.getBoundingClientRect().left;
  const distance = (each) => Math.abs(each.getBoundingClientRect().left - left);
  return [...(other?.querySelectorAll("a") ?? [])].sort((a, b) => distance(a) - distance(b))[0];
}
