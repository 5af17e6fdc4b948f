// Formats names and numbers. All text enters the document through `refill`, which escapes it.

/** Characters that are invisible or reorder their neighbours. The two zero-width joiners are ordinary in text. */
const INVISIBLE = /(?![\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const ESCAPES = new Map([
  ["\n", "\\n"],
  ["\r", "\\r"],
  ["\t", "\\t"],
]);

/** @param {string} text */
function escaped(text) {
  return text.replace(INVISIBLE, (found) => ESCAPES.get(found) ?? `\\u{${found.codePointAt(0)?.toString(16)}}`);
}

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * Strings become escaped text nodes, and absent children are left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {Child[]} children
 */
function element(tag, className, ...children) {
  const built = document.createElement(tag);
  if (className) built.className = className;
  return refill(built, children);
}

/**
 * @template {HTMLElement} Parent
 * @param {Parent} parent
 * @param {Child[]} children
 */
function refill(parent, children) {
  parent.replaceChildren();
  for (const child of children) if (child) parent.append(typeof child === "string" ? escaped(child) : child);
  return parent;
}

/** @param {string} id */
function byId(id) {
  const found = document.getElementById(id);
  if (!found) throw new Error(`the page has no #${id}`);
  return found;
}

/**
 * Three significant digits, in the largest unit in which the value is at least 1.
 * @param {number} value
 * @param {number} base
 * @param {string[]} units
 */
function scaled(value, base, units) {
  let unit = 0;
  for (; value >= base && unit < units.length - 1; unit++) value /= base;
  return `${value >= 100 ? Math.round(value) : Number(value.toPrecision(3))} ${units[unit]}`;
}

const THOUSANDS = new Intl.NumberFormat("en-US");

/** @satisfies {Record<string, (value: number) => string>} */
const format = {
  count: (value) => THOUSANDS.format(value),
  bytes: (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]),
  time: (us) => scaled(us, 1000, ["µs", "ms", "s"]),
  flops: (value) => scaled(value, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]),
  bandwidth: (value) => scaled(value, 1000, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]),
  percent: (share) => `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`,
};

/**
 * @param {number} count
 * @param {string} noun
 */
function counted(count, noun) {
  return `${format.count(count)} ${noun}${count === 1 ? "" : noun.endsWith("ch") ? "es" : "s"}`;
}

/** @param {(string | false | null | undefined)[]} parts */
function dotted(...parts) {
  return parts.filter(Boolean).join(" · ");
}
