// The pieces that the panel and the table are built from.

/** @param {string} label @param {() => void} action @param {string} [className] */
function button(label, action, className = "") {
  const built = element("button", className, label);
  built.addEventListener("click", action);
  return built;
}

/**
 * A line of a list: a name, a figure beside it, a note below, and a bar for its share of a whole.
 * @param {Child} name
 * @param {{figure?: Child, note?: Child, share?: number, colour?: string, action?: () => void}} parts
 */
function row(name, { figure, note, share, colour, action }) {
  const built = element(action ? "button" : "div", "row", element("span", "", name), element("span", "", figure));
  if (note) built.append(element("small", "", note));
  if (share !== undefined) {
    const { style } = built.appendChild(element("span", "share"));
    style.width = `${100 * share}%`;
    if (colour) style.background = `var(--${colour})`;
  }
  if (action) built.addEventListener("click", action);
  return built;
}

/**
 * A heading and a list, whose rows beyond `shown` are built on demand. Returns null if the list is empty.
 * @template T
 * @param {string} heading
 * @param {T[] | undefined} items
 * @param {(item: T) => HTMLElement} build
 * @param {number} shown
 */
function section(heading, items, build, shown = 6) {
  if (!items?.length) return null;
  const built = element("div", "", heading && element("h3", "", heading));
  /** @type {(start: number, count: number) => HTMLElement} */
  const extend = (start, count) => {
    const end = items.length - start <= count + 1 ? items.length : start + count;
    const rows = items.slice(start, end).map(build);
    const more = button(
      `${format.count(items.length - end)} more`,
      () => {
        const first = extend(end, 200);
        if (first.tabIndex < 0) first.tabIndex = -1;
        first.focus();
        more.remove();
      },
      "more",
    );
    built.append(...rows, ...(end < items.length ? [more] : []));
    return rows[0];
  };
  extend(0, shown);
  return built;
}

/** @param {([value: string, label: string] | false)[]} pairs */
function figures(...pairs) {
  return element(
    "div",
    "figures",
    ...pairs.map((pair) => pair && element("div", "", element("b", "", pair[0]), pair[1])),
  );
}

/** @param {string} label @param {string} colour */
function tag(label, colour) {
  const built = element("span", "tag", label);
  built.style.borderColor = `var(--${colour})`;
  return built;
}

/**
 * Highlights the selected node in a list, and scrolls to it.
 * @param {HTMLElement} list
 * @param {Box | null} selected
 */
function highlightCurrent(list, selected) {
  for (const line of list.querySelectorAll("[data-node]")) {
    const isCurrent = selected?.isGroup === false && line.getAttribute("data-node") === String(selected.nodes[0].id);
    line.setAttribute("aria-current", String(isCurrent));
    if (isCurrent) line.scrollIntoView({ block: "nearest" });
  }
}
