// The side panel: the details of a scope, a node or a slot of the arena, and the results of a search.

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
  loop: "A loop, whose trips run the launches listed below.",
  report: "Tells the host whether a check failed.",
  commit: "Updates the variables in place, unless a check failed.",
};

class Panel extends Lists {
  /** @param {string} [notice] Shown in place of any details. */
  showDetails(notice) {
    const { selected, slot } = this.view;
    const details = byId("details");
    const hadFocus = details.contains(document.activeElement);
    const bar = element(
      "div",
      "bar",
      button("← Whole step", () => this.view.select(null)),
      button("Widen", () => document.body.classList.toggle("wide")),
    );
    if (notice) refill(details, [bar, element("p", "warning", notice)]);
    else if (slot) refill(details, [bar, ...this.slot(slot)]);
    else if (selected) refill(details, [bar, ...(selected.isGroup ? this.group(selected) : this.node(selected))]);
    else refill(details, new Overview(this.view).build());
    details.scrollTop = 0;
    if (hadFocus) details.focus();
  }

  /** @param {string} label @param {StepNode[] | null} nodes @param {Slot[]} slots */
  showResults(label, nodes, slots) {
    const results = byId("results");
    results.hidden = !nodes;
    if (!nodes) return;
    const cost = this.step.isPlan && nodes.length > 0 && `${this.cost.text(sum(nodes, this.cost.of))} in all`;
    const heading = element("h3", "", counted(nodes.length, "match"));
    const clear = button("Clear", () => this.view.mark("", null), "more");
    const list = section(slots.length ? "Launches" : "", nodes, (node) => this.nodeRow(node), 50);
    const inArena = section("In the arena", slots, (slot) => this.slotRow(slot), 3);
    refill(results, [element("div", "bar", heading, clear), element("p", "muted", dotted(label, cost)), inArena, list]);
    results.scrollTop = 0;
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
      this.byBlock(nodes),
      this.byLine(nodes),
      section("Holds", nodes, (node) => this.nodeRow(node), 12),
    ];
  }

  /** @param {Slot} slot @returns {Child[]} */
  slot({ what, offset, bytes, launches, route, users }) {
    const rows = (/** @type {string} */ heading, /** @type {number[]} */ ids) =>
      section(heading, ids, (id) => this.nodeRow(this.step.nodes[id]), 12);
    const isolation = "Each step in flight has its own copy of this slot, in pinned host memory that never moves.";
    const all = [...launches, ...users].map((id) => this.step.nodes[id]);
    return [
      element("h2", "", what),
      element("p", "muted", isolation),
      figures([`${offset} to ${offset + bytes}`, "bytes of the arena"], [format.bytes(bytes), "in size"]),
      launches.length
        ? rows(route, launches)
        : element("p", "", route.endsWith("by") ? "No launch touches it." : `It is ${route}.`),
      rows("Used on the device by", users),
      all.length > 0 && button("Mark these in the graph", () => this.view.mark(what, all), "more"),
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
    const counterpart = node.pass === "backward" ? "It is the gradient of" : "Its gradient";
    return [
      element("h2", "", step.fullName(node)),
      step.isPlan
        ? element("p", "", node.title, element("br", ""), element("span", "muted", KINDS[node.kind]))
        : element("pre", "statement", node.title),
      this.tags(box),
      node.given && tag(node.given === "constant" ? "holds a constant" : "given per launch", "edge"),
      step.isPlan && this.work(node),
      section("Why fusion stopped", node.stops, (stop) => this.stopRow(node, stop), 1),
      section(counterpart, step.gradients.counterparts(node), (other) => this.nodeRow(other), 2),
      section(step.isPlan ? "Fused ops" : "Recorded by", node.calls, ({ label, site, ops }) => {
        const note = element("code", "", ops.join(" "), site && element("br", ""), site);
        return row(label, { note });
      }),
      section("In each trip", node.trip, (launch) => this.tripRow(launch), 12),
      section("In the arena", step.slotsOf(node), (slot) => this.slotRow(slot)),
      section("Runs only if", node.conditions, (access) => this.accessRow(access), 4),
      section("Reads", node.reads, (access) => this.accessRow(access), 4),
      section("Writes", node.writes, (access) => this.accessRow(access), 4),
      this.source(node),
      edges(step.isPlan ? "Waits for" : "Operands", node.after),
      edges(step.isPlan ? "Awaited by" : "Used by", step.users[node.id]),
      section(
        `Live meanwhile: ${format.bytes(step.live[node.id])}`,
        step.liveAt(node.id),
        (block) => this.blockRow(block),
        3,
      ),
    ];
  }

  /** @param {StepNode} node @param {Stop} stop */
  stopRow({ id }, { from, reason, advice }) {
    const sentence = `#${id} is not fused with #${from}: ${reason}.`;
    return row(sentence, { note: advice, action: () => this.view.selectNode(from) });
  }

  /** @param {Access} access */
  accessRow({ what, place, bytes }) {
    const built = row(element("code", "", what), { figure: format.bytes(bytes) });
    built.title = place ?? "";
    return built;
  }

  /** @param {TripLaunch} launch */
  tripRow({ title, kernel }) {
    if (kernel === null) return element("div", "trip", title);
    const { kernels, prelude } = this.step.report;
    const built = element("details", "trip", element("summary", "", title));
    const open = () => built.append(element("div", "", ...kernelSource(kernels[kernel], prelude)));
    built.addEventListener("toggle", open, { once: true });
    return built;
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
      ...kernelSource(kernel, prelude),
    );
  }
}
