// The panel when nothing is selected: a summary of the whole step.

class Overview extends Lists {
  /** @returns {Child[]} */
  build() {
    const { step } = this;
    const { summary, profile, nodes, arena, memory } = step.report;
    const scopeNames = new Map(
      [...groupBy(nodes, (node) => namePattern(blockOf(node)))].map(([key, members]) => {
        const names = [...new Set(members.map((node) => blockOf(node) || "outside any scope"))];
        return [key, names.length > 1 ? `${names[0].replace(/\d+/g, "*")} (${names.length} scopes)` : names[0]];
      }),
    );
    const sizes =
      summary &&
      Object.entries({
        Workspace: summary.workspace_bytes,
        Variables: summary.variable_bytes,
        Constants: summary.constant_bytes,
        "Frame, for each step in flight": summary.frame_bytes,
        "Pinned arena, for each step in flight": summary.arena_bytes,
      });
    const table = button(`All ${counted(nodes.length, "launch")} as a table`, () => this.view.showTable(true), "more");
    return [
      element("h2", "", "The whole step"),
      ...(summary
        ? this.headline(summary, profile)
        : [element("p", "", `${counted(nodes.length, "op")}, before fusion.`)]),
      this.byWork(nodes),
      step.isPlan && nodes.length > 0 && table,
      this.ranking("scope", nodes, (node) => scopeNames.get(namePattern(blockOf(node))) ?? ""),
      this.byBlock(nodes),
      this.ranking("pass", nodes, ({ id }) => PASS_NAMES[step.passes[id]]),
      this.byLine(nodes),
      section("In the arena", arena, (slot) => this.slotRow(slot)),
      section(
        "Memory",
        sizes?.filter(([, bytes]) => bytes),
        ([name, bytes]) => row(name, { figure: format.bytes(bytes) }),
      ),
      memory.length > 0 &&
        row(`The peak, at ${step.fullName(nodes[step.peak])}`, {
          figure: format.bytes(step.live[step.peak]),
          action: () => this.view.selectNode(step.peak),
        }),
      section("Live at the peak", step.liveAt(step.peak), (block) => this.blockRow(block), 4),
      this.stops(),
    ];
  }

  /** The reasons why fusion stopped, without their launches' numbers, so that like ones count together. */
  stops() {
    const stops = this.step.nodes.flatMap((node) =>
      (node.stops ?? []).map(({ reason }) => {
        const role = (/** @type {string} */ number) => (number === `#${node.id}` ? "the reader" : "the writer");
        return { node, reason: reason.replace(/#\d+/g, role) };
      }),
    );
    return section(
      "Why fusion stopped",
      [...groupBy(stops, ({ reason }) => reason)].sort((a, b) => b[1].length - a[1].length),
      ([reason, cases]) => {
        const action = () => this.view.mark(reason, [...new Set(cases.map(({ node }) => node))]);
        return row(reason, { figure: counted(cases.length, "edge"), action });
      },
      3,
    );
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
      `${counted(summary.ops, "op")} run as ${counted(summary.launches, "launch")}, `,
      `which hold ${counted(summary.products, "matmul")}. `,
      critical.length > 1 && `The critical path has ${format.count(critical.length)}, which must follow one another.`,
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
}
