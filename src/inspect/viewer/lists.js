// The lists that the summary of the step and the details of a box share.

class Lists {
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

  /** @param {Slot} slot */
  slotRow(slot) {
    const numbers = (/** @type {number[]} */ ids) =>
      ids
        .slice(0, 6)
        .map((id) => `#${id}`)
        .join(" ") + (ids.length > 6 ? " …" : "");
    const note = dotted(
      `${slot.route} ${numbers(slot.launches)}`,
      slot.users.length > 0 && `used by ${numbers(slot.users)}`,
    );
    return row(slot.what, { figure: format.bytes(slot.bytes), note, action: () => this.view.selectSlot(slot) });
  }

  /**
   * Sums the nodes' costs by key, highest first. Choosing a line marks its nodes in the graph.
   * @param {string} by
   * @param {StepNode[]} nodes
   * @param {(node: StepNode) => string | [key: string, share: number][]} keyOf Several keys share a node's cost.
   * @param {(members: StepNode[]) => string} [noteOf]
   */
  ranking(by, nodes, keyOf, noteOf) {
    const { cost, step } = this;
    const total = sum(nodes, cost.of);
    const parts = nodes.flatMap((node) => {
      const keys = keyOf(node);
      const shares = typeof keys === "string" ? [/** @type {const} */ ([keys, 1])] : keys;
      return shares.map(([key, share]) => ({ key, node, value: share * (cost.of(node) ?? 0) }));
    });
    const lines = [...groupBy(parts, ({ key }) => key)].map(([key, own]) => {
      return { key, members: [...new Set(own.map(({ node }) => node))], value: sum(own, ({ value }) => value) };
    });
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
        const rate = ["matmul", "attention", "conv"].includes(members[0].kind)
          ? `${format.flops(sum(members, (node) => node.flops) / seconds)}/s`
          : format.bandwidth(sum(members, (node) => node.bytes) / seconds);
        const calls = [...new Set(members.flatMap((node) => node.calls.map(({ call }) => call)))];
        const named = calls.slice(0, 3).join(", ") + (calls.length > 3 ? ", …" : "");
        const critical = format.count(sum(members, (node) => Number(node.critical)));
        return dotted(`${counted(members.length, "launch")}, ${critical} critical`, seconds > 0 && rate, named);
      },
    );
  }

  /**
   * A launch that fuses several source lines is divided among them by their work.
   * @param {StepNode[]} nodes
   */
  byLine(nodes) {
    /** @type {(node: StepNode) => string | [string, number][]} */
    const sites = ({ calls, shares }) =>
      calls.length ? calls.map(({ site }, place) => [site ?? "no line", shares?.[place] ?? 1]) : "no line";
    return nodes.some(({ calls }) => calls[0]?.site) && this.ranking("source line", nodes, sites);
  }

  /**
   * Each block by itself, if there are several.
   * @param {StepNode[]} nodes
   */
  byBlock(nodes) {
    const { cost, step } = this;
    const numbered = nodes.filter((node) => /\d/.test(blockOf(node)));
    /** @param {StepNode[]} members */
    const passes = (members) => {
      const each = [...groupBy(members, ({ id }) => PASS_NAMES[step.passes[id]])];
      return dotted(...each.map(([pass, own]) => `${pass} ${cost.text(sum(own, cost.of))}`));
    };
    const ranked = (/** @type {StepNode} */ node) => (/\d/.test(blockOf(node)) ? blockOf(node) : []);
    return new Set(numbered.map(blockOf)).size > 1 && this.ranking("block", nodes, ranked, passes);
  }
}
