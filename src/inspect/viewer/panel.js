// The side panel: a summary of the whole step, of a scope or of a node, and the results of a search.

/** @type {Record<string, string | undefined>} */
const KINDS = {
  upload: "The copy of this step's scalars to the device.",
  map: "One kernel of fused elementwise ops.",
  row: "One kernel that reduces along rows, with the ops around that.",
  column: "One kernel that reduces down columns, with the ops around that.",
  pack: "Small independent maps that share one kernel.",
  matmul: "A matmul, M×K×N, by a library unless it is small.",
  attention: "One pass of attention, which stores no scores.",
  conv: "A convolution or one of its gradients, of an input by a weight.",
  report: "Tells the host whether a check failed.",
  commit: "Updates the variables in place, unless a check failed.",
};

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
  const built = element("div", "", element("h3", "", heading));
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

class Panel {
  /** @param {View} view */
  constructor(view) {
    this.view = view;
    this.step = view.step;
    /** What the lists rank by: time if it was measured, else bytes to move, and for ops their number. */
    this.cost = view.step.report.profile
      ? { name: "Time", of: (/** @type {StepNode} */ node) => node.time_us, text: format.time }
      : view.step.isPlan
        ? { name: "Bytes moved", of: (/** @type {StepNode} */ node) => node.bytes, text: format.bytes }
        : { name: "Ops", of: () => 1, text: format.count };
  }

  showDetails() {
    const { selected } = this.view;
    const details = byId("details");
    const hadFocus = details.contains(document.activeElement);
    const widen = button("Widen", () => document.body.classList.toggle("wide"));
    const bar = element(
      "div",
      "bar",
      button("← Whole step", () => this.view.select(null)),
      widen,
    );
    refill(
      details,
      !selected ? this.overview() : [bar, ...(selected.isGroup ? this.group(selected) : this.node(selected))],
    );
    details.scrollTop = 0;
    if (hadFocus) details.focus();
  }

  /** @param {string} label @param {StepNode[] | null} nodes */
  showResults(label, nodes) {
    const results = byId("results");
    results.hidden = !nodes;
    if (!nodes) return;
    const cost = this.step.isPlan && nodes.length > 0 && `${this.cost.text(sum(nodes, this.cost.of))} in all`;
    const heading = element("h3", "", counted(nodes.length, "match"));
    const list = section("Matches", nodes, (node) => this.nodeRow(node), 50);
    list?.firstChild?.remove();
    refill(results, [heading, element("p", "muted", dotted(label, cost)), list]);
    results.scrollTop = 0;
  }

  /** Highlights the selected node among the results. */
  showCurrent() {
    const { selected } = this.view;
    for (const line of byId("results").querySelectorAll(".row")) {
      const isCurrent = selected?.isGroup === false && line.getAttribute("data-node") === String(selected.nodes[0].id);
      line.setAttribute("aria-current", String(isCurrent));
      if (isCurrent) line.scrollIntoView({ block: "nearest" });
    }
  }

  /** @param {StepNode} node @param {string} note */
  nodeRow(node, note = this.step.sizes(node)) {
    const figure = node.time_us !== undefined && format.time(node.time_us);
    const built = row(this.step.fullName(node), { figure, note, action: () => this.view.selectNode(node.id) });
    built.dataset.node = String(node.id);
    return built;
  }

  /** @param {Block} block */
  blockRow({ what, bytes, first, last }) {
    const note = dotted(this.step.nodes[first].scope.join("/"), `#${first} to #${last}`);
    return row(what, { figure: format.bytes(bytes), note, action: () => this.view.selectNode(first) });
  }

  /**
   * Sums the nodes' costs by key, highest first. Choosing a line marks its nodes in the graph.
   * @param {string} by
   * @param {StepNode[]} nodes
   * @param {(node: StepNode) => string} keyOf
   * @param {(members: StepNode[]) => string} [noteOf]
   */
  ranking(by, nodes, keyOf, noteOf) {
    const { cost, step } = this;
    const total = sum(nodes, cost.of);
    const lines = [...groupBy(nodes, keyOf)].map(([key, members]) => ({ key, members, value: sum(members, cost.of) }));
    lines.sort((a, b) => b.value - a.value);
    return section(
      `${cost.name} by ${by}`,
      lines.filter(({ value }) => value > 0),
      ({ key, members, value }) => {
        const passes = new Set(members.map(({ id }) => step.passes[id]));
        return row(key, {
          figure: dotted(cost.text(value), format.percent(value / total)),
          note: noteOf?.(members),
          share: value / total,
          colour: passes.size === 1 ? [...passes][0] : undefined,
          action: () => (members.length > 1 ? this.view.mark(key, members) : this.view.selectNode(members[0].id)),
        });
      },
      4,
    );
  }

  /** @param {StepNode[]} nodes */
  byWork(nodes) {
    const { step } = this;
    if (!step.isPlan) return this.ranking("kind", nodes, ({ kind }) => kind);
    return this.ranking(
      "launch",
      nodes,
      (node) => step.sizes(node),
      (members) => {
        const seconds = sum(members, (node) => node.time_us) / 1e6;
        const rate =
          ["matmul", "attention", "conv"].includes(members[0].kind)
            ? `${format.flops(sum(members, (node) => node.flops) / seconds)}/s`
            : format.bandwidth(sum(members, (node) => node.bytes) / seconds);
        const calls = [...new Set(members.flatMap((node) => node.calls.map(({ call }) => call)))];
        const named = calls.slice(0, 3).join(", ") + (calls.length > 3 ? ", …" : "");
        const critical = format.count(sum(members, (node) => Number(node.critical)));
        return dotted(`${counted(members.length, "launch")}, ${critical} critical`, seconds > 0 && rate, named);
      },
    );
  }

  /** @param {StepNode[]} nodes */
  byLine(nodes) {
    /** A launch that fuses several source lines counts for the line that contributes the most ops. */
    const siteOf = (/** @type {StepNode} */ { calls }) =>
      [...calls].sort((a, b) => b.ops.length - a.ops.length)[0]?.site ?? "";
    return nodes.some(siteOf) && this.ranking("source line", nodes, (node) => siteOf(node) || "no line");
  }

  /** @returns {Child[]} */
  overview() {
    const { step } = this;
    const { summary, profile, nodes, arena, memory } = step.report;
    const scopes = groupBy(nodes, ({ scope }) => namePattern(scope[0] ?? ""));
    const scopeNames = new Map(
      [...scopes].map(([key, members]) => {
        const names = [...new Set(members.map(({ scope }) => scope[0] ?? "outside any scope"))];
        return [key, names.length > 1 ? `${names[0].replace(/\d+/g, "*")} (${names.length} scopes)` : names[0]];
      }),
    );
    const stops = nodes.flatMap((node) => (node.stops ?? []).map(({ reason }) => ({ node, reason })));
    const reasons = [...groupBy(stops, ({ reason }) => reason)].sort((a, b) => b[1].length - a[1].length);
    const sizes =
      summary &&
      Object.entries({
        Workspace: summary.workspace_bytes,
        Variables: summary.variable_bytes,
        Constants: summary.constant_bytes,
        "Frame, for each step in flight": summary.frame_bytes,
        "Pinned arena, for each step in flight": summary.arena_bytes,
      });
    return [
      element("h2", "", "The whole step"),
      ...(summary
        ? this.headline(summary, profile)
        : [element("p", "", `${counted(nodes.length, "op")}, before fusion.`)]),
      this.byWork(nodes),
      this.ranking("scope", nodes, ({ scope }) => scopeNames.get(namePattern(scope[0] ?? "")) ?? ""),
      this.ranking("pass", nodes, ({ id }) => PASS_NAMES[step.passes[id]]),
      this.byLine(nodes),
      section(
        "Why fusion stopped",
        reasons,
        ([reason, cases]) => {
          const action = () => this.view.mark(reason, [...new Set(cases.map(({ node }) => node))]);
          return row(reason, { figure: counted(cases.length, "edge"), action });
        },
        3,
      ),
      section(
        "Memory",
        sizes?.filter(([, bytes]) => bytes),
        ([name, bytes]) => row(name, { figure: format.bytes(bytes) }),
      ),
      memory.length > 0 &&
        section(`Live at the peak, #${step.peak}`, step.liveAt(step.peak), (block) => this.blockRow(block), 4),
      section("In the arena", arena, ({ what, bytes, route, launches }) => {
        const note = [route, ...launches.map((id) => `#${id}`)].join(" ");
        return row(what, { figure: format.bytes(bytes), note });
      }),
    ];
  }

  /**
   * The few figures and sentences to read first.
   * @param {Summary} summary
   * @param {Measured | undefined} profile
   * @returns {Child[]}
   */
  headline(summary, profile) {
    const { nodes, critical } = this.step;
    const fusion = element(
      "p",
      "",
      `${counted(summary.ops, "op")} run as ${counted(summary.launches, "launch")}, with `,
      `${counted(summary.kernels, "kernel")} and ${counted(summary.products, "matmul")}. `,
      critical.length > 1 && `${format.count(critical.length)} must follow one another: the critical path.`,
    );
    if (!profile) {
      return [
        figures(
          [format.count(summary.launches), "launches"],
          [format.bytes(sum(nodes, (node) => node.bytes)), "moved, at least"],
          [format.flops(sum(nodes, (node) => node.flops)), "of arithmetic"],
        ),
        fusion,
        element("p", "muted", "Not measured: ", element("code", "", "refrain profile"), " adds times."),
      ];
    }
    const gaps = profile.step_us - profile.critical_path_us;
    const skipped = sum(nodes, (node) => Number(node.time_us === undefined));
    return [
      figures(
        [format.time(profile.step_us), "a step"],
        [format.time(profile.critical_path_us), "critical path"],
        [format.time(profile.busy_us), "sum of launches"],
      ),
      fusion,
      gaps > 0 &&
        element(
          "p",
          "",
          `The launches of that path take ${format.percent(profile.critical_path_us / profile.step_us)} of the step. `,
          `The other ${format.time(gaps)} pass between and around them.`,
        ),
      skipped > 0 && element("p", "muted", `${counted(skipped, "launch")} did not run in any measured replay.`),
      profile.dropped_records > 0 &&
        element("p", "warning", `The profiler dropped ${counted(profile.dropped_records, "record")}.`),
    ];
  }

  /** @param {Box} box */
  tags({ pass, critical, conditional }) {
    const tags = [tag(PASS_NAMES[pass], pass), critical && tag("on the critical path", "critical")];
    return element("div", "", ...tags, conditional && tag("conditional", "edge"));
  }

  /** @param {Box} box @returns {Child[]} */
  group(box) {
    const { nodes, time } = box;
    const { step } = this;
    const critical = nodes.filter((node) => node.critical);
    return [
      element("h2", "", box.name),
      element(
        "p",
        "muted",
        box
          .ancestors()
          .reverse()
          .map(({ name }) => name)
          .join(" › "),
      ),
      this.tags(box),
      figures(
        [format.count(nodes.length), `${step.noun}${step.isPlan ? "es" : "s"}`],
        step.isPlan && [format.bytes(sum(nodes, (node) => node.bytes)), "moved, at least"],
        step.isPlan && [format.flops(sum(nodes, (node) => node.flops)), "of arithmetic"],
        time !== undefined && [format.time(time), "sum of launches"],
        time !== undefined && [format.time(sum(critical, (node) => node.time_us)), "critical path"],
      ),
      button(box.open ? "Fold" : "Unfold", () => this.view.toggle(box)),
      this.byWork(nodes),
      this.byLine(nodes),
      section("Holds", nodes, (node) => this.nodeRow(node), 12),
    ];
  }

  /** @param {Box} box @returns {Child[]} */
  node(box) {
    const [node] = box.nodes;
    const { step } = this;
    /** @type {(heading: string, edges: Edge[] | undefined) => Child} */
    const edges = (heading, edges) =>
      section(
        heading,
        edges,
        ({ from, reason }) => this.nodeRow(step.nodes[from], step.isPlan ? reason : undefined),
        4,
      );
    /** @type {(heading: string, accesses: Access[] | undefined) => Child} */
    const values = (heading, accesses) =>
      section(
        heading,
        accesses,
        ({ what, place, bytes }) => {
          const built = row(element("code", "", what), { figure: format.bytes(bytes) });
          built.title = place ?? "";
          return built;
        },
        4,
      );
    const live = step.liveAt(node.id);
    return [
      element("h2", "", step.fullName(node)),
      step.isPlan
        ? element("p", "", node.title, element("br", ""), element("span", "muted", KINDS[node.kind]))
        : element("pre", "statement", node.title),
      this.tags(box),
      node.given && tag(node.given === "constant" ? "holds a constant" : "given per launch", "edge"),
      step.isPlan && this.work(node),
      section(step.isPlan ? "Fused ops" : "Recorded by", node.calls, ({ label, site, ops }) => {
        const note = element("code", "", ops.join(" "), site && element("br", ""), site);
        return row(label, { note });
      }),
      values("Runs only if", node.conditions),
      values("Reads", node.reads),
      values("Writes", node.writes),
      this.source(node),
      edges("Not fused with", node.stops),
      edges(step.isPlan ? "Waits for" : "Operands", node.after),
      edges(step.isPlan ? "Awaited by" : "Used by", step.users[node.id]),
      section(`Live meanwhile: ${format.bytes(step.live[node.id])}`, live, (block) => this.blockRow(block), 3),
    ];
  }

  /** @param {StepNode} node */
  work({ id, bytes = 0, flops = 0, time_us, start_us, floor_us, bytes_per_s, flops_per_s }) {
    const ran = time_us !== undefined;
    return figures(
      ran && [format.time(time_us), `from ${format.time(start_us ?? 0)}`],
      floor_us !== undefined && [format.time(floor_us), "at best"],
      ran && [format.bandwidth(bytes_per_s ?? 0), "achieved"],
      ran && [`${format.flops(flops_per_s ?? 0)}/s`, "achieved"],
      !ran && !!this.step.report.profile && ["not run", "in any replay"],
      [format.bytes(this.step.live[id]), "live workspace"],
      [format.bytes(bytes), "moved, at least"],
      [format.flops(flops), "of arithmetic"],
    );
  }

  /** @param {StepNode} node */
  source(node) {
    const kernel = this.step.kernel(node);
    const { nodes, prelude, summary } = this.step.report;
    if (!kernel)
      return summary?.target === "cpu" && element("p", "muted", "A plan for the CPU has no generated source.");
    const sharing = nodes.filter((other) => other.kernel === node.kernel);
    return element(
      "div",
      "",
      element("h3", "", "Generated source"),
      row(element("code", "", kernel.name), {
        note: dotted(
          `${counted(kernel.blocks, "block")} of ${counted(kernel.threads, "thread")}`,
          sharing.length > 1 && `shared by ${counted(sharing.length, "launch")}`,
        ),
        action: sharing.length > 1 ? () => this.view.mark(kernel.name, sharing) : undefined,
      }),
      listing(kernel.source),
      element("details", "", element("summary", "", "The prelude of every kernel"), listing(prelude)),
    );
  }
}
