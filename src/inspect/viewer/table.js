// The launches as a table that sorts by any column. It takes the graph's place, and lists only the marked launches if there are any.

const TABLE_ROWS = 200;

/**
 * @typedef {object} TableColumn
 * @property {string} name
 * @property {(node: StepNode) => number | string | undefined} of
 * @property {(value: number) => string} [text] Set for a column of figures, which sorts largest first.
 */

class LaunchTable {
  shown = TABLE_ROWS;
  descending = true;

  /** @param {View} view */
  constructor(view) {
    const { step } = view;
    this.view = view;
    this.frame = byId("table");
    const excess = (/** @type {StepNode} */ { time_us, floor_us }) =>
      time_us === undefined || floor_us === undefined ? undefined : Math.max(0, time_us - floor_us);
    /** @type {TableColumn[]} */
    const columns = [
      { name: "#", of: ({ id }) => id },
      { name: "Time", of: (node) => node.time_us, text: format.time },
      { name: "Over its floor", of: excess, text: format.time },
      { name: "Bytes", of: (node) => node.bytes, text: format.bytes },
      { name: "Arithmetic", of: (node) => node.flops, text: format.flops },
      { name: "Launch", of: (node) => step.sizes(node) },
      { name: "Computes", of: (node) => (node.pass === "backward" ? "∇ " : "") + step.name(node) },
      { name: "Layer", of: ({ scope }) => scope.join("/") || undefined },
      { name: "Source line", of: (node) => mainCall(node)?.site ?? undefined },
    ];
    this.columns = columns.filter((column) => step.nodes.some((node) => column.of(node) !== undefined));
    this.sortedBy = this.columns.find(({ text }) => text);
  }

  /** @param {TableColumn} column */
  sortBy(column) {
    this.descending = column === this.sortedBy ? !this.descending : column.text !== undefined;
    this.sortedBy = column;
    this.fill();
    /** @type {HTMLElement | null} */ (this.frame.querySelector("[aria-sort] button"))?.focus();
  }

  /** Launches that have no value come last. */
  sorted() {
    const { matches, step } = this.view;
    const keyed = (matches ? [...matches] : step.nodes).map((node) => ({ node, key: this.sortedBy?.of(node) }));
    const byName = new Intl.Collator("en", { numeric: true });
    keyed.sort(({ key: a }, { key: b }) => {
      if (a === undefined || b === undefined) return Number(a === undefined) - Number(b === undefined);
      const order = typeof a === "number" ? a - Number(b) : byName.compare(a, String(b));
      return this.descending ? -order : order;
    });
    return keyed.map(({ node }) => node);
  }

  fill() {
    if (this.frame.hidden) return;
    const headings = this.columns.map((column) => {
      const built = element(
        "th",
        column.text ? "figure" : "",
        button(column.name, () => this.sortBy(column)),
      );
      if (column === this.sortedBy) built.setAttribute("aria-sort", this.descending ? "descending" : "ascending");
      return built;
    });
    const nodes = this.sorted();
    const rows = nodes.slice(0, this.shown).map((node) => this.rowOf(node));
    const extend = () => {
      this.shown += TABLE_ROWS;
      this.fill();
    };
    refill(this.frame, [
      element("table", "", element("thead", "", element("tr", "", ...headings)), element("tbody", "", ...rows)),
      nodes.length > rows.length && button(`${format.count(nodes.length - rows.length)} more`, extend, "more"),
    ]);
    this.showCurrent();
  }

  /** @param {StepNode} node */
  rowOf(node) {
    const cells = this.columns.map(({ of, text }, place) => {
      const value = of(node);
      if (place === 0) return element("td", "", element("button", "", `#${value}`));
      const content = value === undefined ? "" : text ? text(Number(value)) : String(value);
      const cell = element("td", text ? "figure" : "", content);
      cell.title = escaped(content);
      return cell;
    });
    const built = element("tr", "", ...cells);
    built.dataset.node = String(node.id);
    built.style.setProperty("--pass", `var(--${this.view.step.passes[node.id]})`);
    built.addEventListener("click", () => this.view.selectNode(node.id));
    return built;
  }

  showCurrent() {
    highlightCurrent(this.frame, this.view.selected);
  }
}
