// Figures as text. Null is a figure that is not known.

export const UNKNOWN = "–";

const formats = [0, 1, 2].map(
  (digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }),
);

/** With fewer decimals the larger it is. */
export function number(value) {
  if (value == null) return UNKNOWN;
  return formats[value >= 100 ? 0 : value >= 10 ? 1 : 2].format(value);
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (value) => (value == null ? UNKNOWN : `${formats[0].format(value)}%`);
export const percentOf = (part, whole) =>
  percent(part == null ? null : (100 * part) / (whole || 1));

/** A part as a length in CSS. */
export function length(part, whole) {
  return `${Math.min(100, (100 * (part ?? 0)) / (whole || 1)).toFixed(2)}%`;
}

export function memory(mib) {
  if (mib == null) return UNKNOWN;
  if (mib >= 2 ** 20) return `${formats[1].format(mib / 2 ** 20)} TiB`;
  return mib >= 1024 ? `${formats[1].format(mib / 1024)} GiB` : `${mib} MiB`;
}

/** A part of some memory, with the unit once where both have the same. */
export function memoryOf(part, whole) {
  const [figure, unit] = memory(part).split(" ");
  return `${memory(whole).endsWith(unit) ? figure : memory(part)} of ${memory(whole)}`;
}

/** As the commands round it. */
export function age(seconds) {
  for (const [unit, size] of [
    ["d", 86400],
    ["h", 3600],
    ["m", 60],
  ]) {
    if (seconds >= 2 * size) return `${Math.floor(seconds / size)}${unit}`;
  }
  return `${Math.max(0, Math.floor(seconds))}s`;
}

export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);
