// A kernel's generated source.

const TOKENS = new RegExp(
  [
    /(\/\/.*)/,
    /(#\w+|\b(?:__\w+__|INLINE|const|extern|typedef|struct|template|for|while|if|else|return|void)\b)/,
    /(\b\d[\w.]*)/,
  ]
    .map(({ source }) => source)
    .join("|"),
);
/** Longer source is not coloured, because a span for each token would stall the page. */
const COLOURED_CHARACTERS = 40_000;

/** @param {string} source */
function listing(source) {
  const pre = element("pre", "");
  const text = source.split("\n").map(escaped).join("\n");
  // Splitting keeps the three groups, so the pieces come in fours.
  (text.length > COLOURED_CHARACTERS ? [text] : text.split(TOKENS)).forEach((piece, place) => {
    if (piece)
      pre.append(place % 4 ? element("span", ["comment", "keyword", "number"][(place % 4) - 1], piece) : piece);
  });
  pre.tabIndex = 0;
  return pre;
}

/**
 * The kernel's own code, between the folded templates that it shares with others.
 * @param {Kernel} kernel
 * @param {string} prelude
 */
function kernelSource({ source, template_lines }, prelude) {
  const lines = source.split("\n");
  /** @type {(title: string, text: string) => HTMLElement} */
  const folded = (title, text) => {
    const built = element("details", "", element("summary", "", title));
    built.addEventListener("toggle", () => built.append(listing(text)), { once: true });
    return built;
  };
  const isShared = (/** @type {number} */ line) => template_lines.some(([first, end]) => first <= line && line < end);
  const shared = lines.filter((_, line) => isShared(line));
  return [
    listing(lines.filter((_, line) => !isShared(line)).join("\n")),
    shared.length > 0 && folded(`${counted(shared.length, "line")} of templates that it uses`, shared.join("\n")),
    folded("The prelude of every kernel", prelude),
  ];
}
