// The state of the page, and the keys and controls that change it.

/** @implements {View} */
class Viewer {
  /** @type {Box | null} */
  selected = null;
  /** @type {Slot | null} */
  slot = null;
  /** @type {Set<StepNode> | null} */
  matches = null;
  /** @type {SearchIndex | null} The first search builds it, to keep loading fast. */
  index = null;
  isolating = false;
  /** @type {"pushState" | "replaceState"} What a new selection does to the browser's history. */
  historyChange = "pushState";

  /** @param {StepReport} report */
  constructor(report) {
    this.step = new Step(report);
    this.root = foldStep(this.step);
    /** @type {Map<number, Box>} */
    this.leaves = new Map(this.root.descendants().flatMap((box) => (box.isGroup ? [] : [[box.nodes[0].id, box]])));
    this.search = /** @type {HTMLInputElement} */ (byId("search"));
    // The captions and the legend take their room before the graph is fitted to what is left.
    fillHeader(this.step);
    this.timeline = report.profile ? new Timeline(this) : null;
    this.memory = report.memory.length ? new MemoryChart(this) : null;
    this.graph = new Graph(this);
    this.surfaces = [this.graph, this.timeline, this.memory].filter((surface) => surface !== null);
    this.panel = new Panel(this);
    this.table = new LaunchTable(this);
    this.listen();
    this.followAddress();
  }

  /** The canvas that has the keyboard focus. It is the graph until something else takes the focus. */
  get focused() {
    const { activeElement, body } = document;
    return activeElement === body ? this.graph : this.surfaces.find(({ canvas }) => canvas === activeElement);
  }

  redraw() {
    for (const surface of this.surfaces) surface.redraw();
  }

  /**
   * Selects a box, and unfolds, pans and zooms as needed to show it.
   * @param {Box | null} box
   * @param {Slot | null} slot
   */
  select(box, slot = null) {
    this.selected = box;
    this.slot = slot;
    const folded = box?.ancestors().filter(({ open }) => !open) ?? [];
    for (const group of folded) group.open = true;
    if (folded.length) this.rearrange(folded.at(-1));
    const node = box && !box.isGroup ? box.nodes[0] : null;
    if (box) this.graph.reveal(box);
    if (node) this.memory?.reveal(node.id);
    if (node?.start_us !== undefined) this.timeline?.reveal(node.start_us);
    this.panel.showDetails();
    highlightCurrent(byId("results"), box);
    this.table.showCurrent();
    const group = box && dotted(box.name, this.graph.contents(box), box.open ? "unfolded" : "folded");
    refill(byId("spoken"), [node ? dotted(this.step.fullName(node), node.title) : (group ?? slot?.what)]);
    this.redraw();
    this.setAddress(addressOf(this));
  }

  /** @param {string} address */
  setAddress(address) {
    if (address === location.hash) return;
    try {
      history[this.historyChange](null, "", location.href.split("#")[0] + address);
    } catch {
      // A sandboxed frame has no address to keep the selection in, and some browsers refuse rapid changes.
    }
  }

  /** @param {number} id */
  selectNode(id) {
    const box = this.leaves.get(id);
    if (box) this.select(box);
  }

  /** @param {Slot} slot */
  selectSlot(slot) {
    this.select(null, slot);
  }

  /** @param {() => unknown} action Its selections leave nothing for Back to return to. */
  withoutHistory(action) {
    this.historyChange = "replaceState";
    action();
    this.historyChange = "pushState";
  }

  followAddress() {
    this.withoutHistory(() => {
      const address = location.hash;
      const notice = goTo(this, address);
      if (!notice) return;
      this.select(null);
      this.setAddress(address);
      this.panel.showDetails(notice);
    });
  }

  /** @param {boolean} shown */
  showTable(shown) {
    this.table.frame.hidden = !shown || !this.step.isPlan;
    byId("tabulate").setAttribute("aria-pressed", String(!this.table.frame.hidden));
    this.table.fill();
  }

  /** @param {Box} box */
  toggle(box) {
    if (!box.isGroup) return;
    box.open = !box.open;
    this.rearrange(box);
    this.select(box);
  }

  /**
   * The whole step stays in view for as long as it is legible. After that, the anchor stays where it is.
   * @param {Box | undefined} anchor
   */
  rearrange(anchor) {
    const { graph } = this;
    graph.arrange(anchor);
    if (graph.fitted && scaleToFit(this.root, graph) >= 0.9 * LEGIBLE_SCALE) graph.fit();
    else graph.fitted = false;
  }

  /** @param {boolean | "to fit"} open */
  foldAll(open) {
    if (open === "to fit") unfoldToFit(this.step, this.root, this.graph);
    else for (const box of this.root.descendants()) box.open = open && box.isGroup;
    this.graph.arrange();
    const hiding = this.selected?.ancestors().findLast((box) => !box.open);
    if (this.selected) this.select(hiding ?? this.selected);
    this.graph.fit();
  }

  /** @param {string} label @param {StepNode[] | null} nodes */
  mark(label, nodes) {
    this.search.value = "";
    this.showMatches(label, nodes, []);
  }

  find() {
    const query = this.search.value;
    if (!query.trim()) return this.showMatches("", query ? [] : null, []);
    const { nodes, slots, notice } = (this.index ??= new SearchIndex(this.step)).find(query);
    this.showMatches(notice, nodes, slots);
  }

  /** @param {string} label @param {StepNode[] | null} nodes @param {Slot[]} slots */
  showMatches(label, nodes, slots) {
    this.matches = nodes && new Set(nodes);
    this.panel.showResults(label, nodes, slots);
    this.table.fill();
    refill(byId("spoken"), [nodes && dotted(counted(nodes.length, "match"), label)]);
    this.graph.updateMarks();
    this.redraw();
  }

  /**
   * Selects the neighbour of the selection in a list, wrapping around at the ends.
   * @param {StepNode[]} nodes
   * @param {1 | -1} direction
   */
  walk(nodes, direction) {
    const here = this.selected?.nodes[0];
    const place = here && !this.selected?.isGroup ? nodes.indexOf(here) : -1;
    const onwards = Math.max(
      0,
      nodes.findIndex(({ id }) => id >= (here?.id ?? 0)),
    );
    const next = nodes.at((place >= 0 ? place + direction : onwards + Math.min(direction, 0)) % nodes.length);
    if (next) this.selectNode(next.id);
  }

  /** @param {1 | -1} direction */
  move(direction) {
    const { boxes } = this.graph.layout;
    const next = boxes[this.selected ? boxes.indexOf(this.selected) + direction : 0];
    if (next) this.select(next);
  }

  /**
   * As in a tree: inwards unfolds and then enters, and outwards folds and then leaves.
   * @param {boolean} inwards
   */
  descend(inwards) {
    const box = this.selected;
    if (box?.isGroup && box.open !== inwards) this.toggle(box);
    else if (inwards || !box) this.move(1);
    else this.select(box.ancestors()[0] ?? box);
  }

  toggleIsolation() {
    this.isolating = !this.isolating && this.step.critical.length > 0;
    byId("isolate").setAttribute("aria-pressed", String(this.isolating));
    this.graph.updateMarks();
    this.redraw();
  }

  escape() {
    if (this.focused !== this.graph) this.graph.canvas.focus();
    else if (this.matches) this.mark("", null);
    else this.select(null);
  }

  /**
   * What a key does anywhere outside the search field.
   * @param {string} key
   * @param {Surface} surface The one that zooms.
   * @returns {(() => unknown) | undefined}
   */
  command(key, surface) {
    const zoom = (/** @type {number} */ factor) => () => surface.zoom(factor, surface.width / 2, surface.height / 2);
    return {
      "/": () => this.search.select(),
      "?": () => /** @type {HTMLDialogElement} */ (byId("help")).showModal(),
      "+": zoom(1.3),
      "=": zoom(1.3),
      "-": zoom(1 / 1.3),
      0: () => surface.fit(),
      "]": () => this.walk(this.step.critical, 1),
      "[": () => this.walk(this.step.critical, -1),
      u: () => this.foldAll(true),
      f: () => this.foldAll(false),
      r: () => this.foldAll("to fit"),
      c: () => this.toggleIsolation(),
      e: () => {
        this.graph.wantsLongEdges = !this.graph.showsLongEdges;
        this.redraw();
      },
      m: () => this.memory && this.selectNode(this.step.peak),
      l: () => this.showTable(this.table.frame.hidden === true),
      g: () => {
        const node = this.selected?.isGroup === false && this.selected.nodes[0];
        const [other] = node ? this.step.gradients.counterparts(node) : [];
        if (other) this.selectNode(other.id);
      },
      p: () => document.body.classList.toggle("no-panel"),
      d: () => byId("details").focus(),
      w: () => document.body.classList.toggle("wide"),
      t: () => {
        const dark = document.documentElement.dataset.theme !== "dark";
        setTheme(dark);
        withStorage((storage) => storage.setItem(THEME_KEY, dark ? "dark" : "light"));
        this.redraw();
      },
      Escape: () => this.escape(),
    }[key];
  }

  /**
   * What a key does on a canvas. Elsewhere these keys scroll and press buttons.
   * @param {KeyboardEvent} event
   * @param {Surface} surface
   * @returns {(() => unknown) | undefined}
   */
  motion({ key, shiftKey }, surface) {
    const arrow = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[key];
    if (!arrow) return key === "Enter" || key === " " ? () => this.selected && this.toggle(this.selected) : undefined;
    const [x, y] = arrow;
    const direction = x + y > 0 ? 1 : -1;
    if (shiftKey) return () => surface.pan(-80 * x, -80 * y);
    if (surface instanceof Chart) return () => this.walk(surface.order, direction);
    return () => (y ? this.move(direction) : this.descend(x > 0));
  }

  /** @param {KeyboardEvent} event */
  actionFor(event) {
    const { key, target } = event;
    // Some keyboards type brackets with AltGr, which is reported as Ctrl and Alt.
    const isShortcut = event.metaKey || ((event.ctrlKey || event.altKey) && /^(\w|Arrow.*|[-+=])$/.test(key));
    if (isShortcut || event.isComposing || byId("help").hasAttribute("open")) return undefined;
    if (target !== this.search) {
      const { focused } = this;
      return (focused && this.motion(event, focused)) ?? this.command(key, focused ?? this.graph);
    }
    if (key === "Escape") return () => this.escape();
    if (!["Enter", "ArrowDown", "ArrowUp"].includes(key)) return undefined;
    return () => this.walk([...(this.matches ?? [])], event.shiftKey || key === "ArrowUp" ? -1 : 1);
  }

  listen() {
    addEventListener("keydown", (event) => {
      const action = this.actionFor(event);
      if (!action) return;
      event.preventDefault();
      if (event.repeat) this.withoutHistory(action);
      else action();
    });
    for (const control of document.querySelectorAll("button[data-key]")) {
      // A click does not move the keyboard focus.
      control.addEventListener("mousedown", (event) => event.preventDefault());
      control.addEventListener("click", () => this.command(control.getAttribute("data-key") ?? "", this.graph)?.());
    }
    this.search.addEventListener("input", () => this.find());
    addEventListener("hashchange", () => this.followAddress());
    PREFERS_DARK.addEventListener("change", ({ matches }) => {
      setTheme(isDarkChosen() ?? matches);
      this.redraw();
    });
  }
}

const PREFERS_DARK = matchMedia("(prefers-color-scheme: dark)");

const THEME_KEY = "refrain-theme";

/**
 * A sandboxed frame may not use storage.
 * @template T
 * @param {(storage: Storage) => T} use
 */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function isDarkChosen() {
  const theme = withStorage((storage) => storage.getItem(THEME_KEY));
  return theme === null ? null : theme === "dark";
}

/** @param {boolean} dark */
function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  palette.cache.clear();
}

/**
 * Fills in the header, the legend and the captions, and hides what the report has nothing for.
 * @param {Step} step
 */
function fillHeader({ report, nodes, passes, critical, live, peak }) {
  const { title, summary, profile, memory } = report;
  document.title = escaped(dotted(title, "Refrain"));
  refill(byId("title"), [title || "Refrain"]);
  const measured = profile && `measured on ${profile.device}, median of ${counted(profile.replays, "replay")}`;
  refill(byId("subtitle"), [dotted(summary ? `plan for ${summary.target}` : "recorded ops", measured)]);
  byId("isolate").hidden = !critical.length;
  byId("tabulate").hidden = !summary;

  /** @type {(label: string, colour: string, shape?: "solid" | "dashed" | "stroke") => HTMLElement} */
  const entry = (label, colour, shape = "solid") => {
    const swatch = element("i", shape);
    Object.assign(swatch.style, { color: `var(--${colour})`, background: `var(--${colour}-fill)`, borderStyle: shape });
    return element("span", "", swatch, label);
  };
  const present = /** @type {Set<string>} */ (new Set(passes));
  refill(byId("legend"), [
    ...Object.entries(PASS_NAMES).map(
      ([pass, name]) => present.has(pass) && entry(pass === "backward" ? `${name} (∇)` : name, pass),
    ),
    nodes.some(({ conditions }) => conditions?.length) && entry("conditional", "muted", "dashed"),
    critical.length > 0 && entry("critical path", "critical", "stroke"),
    profile && element("span", "", "shading: time"),
    nodes.length > 0 && element("span", "hint", "Read down each column. Click for details; double-click to unfold."),
  ]);

  byId("timeline-figure").hidden = !profile;
  refill(byId("timeline-note"), ["of the median replay, with the critical path on top"]);
  byId("memory-figure").hidden = !memory.length;
  const [highest, all] = [live[peak] ?? 0, summary?.workspace_bytes ?? 0].map(format.bytes);
  refill(byId("memory-note"), [`at most ${highest} live, at #${peak}, in ${all} of buffers`]);
}

setTheme(isDarkChosen() ?? PREFERS_DARK.matches);
/** Global, for the console and the tests. */
const viewer = new Viewer(JSON.parse(byId("report").textContent ?? ""));
