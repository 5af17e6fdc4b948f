// The report's types, as `report/mod.rs` defines them, and the data derived from the report.

/**
 * @typedef {"input" | "forward" | "recomputed" | "backward" | "effect"} Pass
 * @typedef {{from: number, reason: string}} Edge
 * @typedef {Edge & {advice?: string}} Stop
 * @typedef {{title: string, kernel: number | null}} TripLaunch
 * @typedef {{label: string, call: string, site: string | null, ops: string[]}} Call
 * @typedef {{what: string, place: string | null, bytes: number}} Access
 * @typedef {{name: string, blocks: number, threads: number, source: string, template_lines: number[][]}} Kernel
 * @typedef {{what: string, offset: number, bytes: number, first: number, last: number}} Block
 * @typedef {{what: string, offset: number, bytes: number, launches: number[], route: string, users: number[]}} Slot
 * @typedef {{
 *   id: number, kind: string, title: string, scope: string[], pass: Pass, calls: Call[], after: Edge[],
 *   given?: string, critical?: boolean, conditions?: Access[], reads?: Access[], writes?: Access[], stops?: Stop[],
 *   shares?: number[], kernel?: number | null, trip?: TripLaunch[], bytes?: number, flops?: number, live_bytes?: number,
 *   start_us?: number, end_us?: number, time_us?: number, floor_us?: number,
 *   bytes_per_s?: number | null, flops_per_s?: number | null,
 * }} StepNode
 * @typedef {{
 *   target: string, ops: number, launches: number, critical_path: number, kernels: number, distinct_kernels: number,
 *   products: number, workspace_bytes: number, peak_live_bytes: number, variable_bytes: number,
 *   constant_bytes: number, arena_bytes: number, frame_bytes: number,
 * }} Summary
 * @typedef {{
 *   device: string, replays: number, step_us: number, critical_path_us: number, busy_us: number,
 *   dropped_records: number,
 * }} Measured
 * @typedef {{
 *   title: string, stage: "graph" | "plan", summary?: Summary, profile?: Measured, nodes: StepNode[],
 *   kernels: Kernel[], prelude: string, memory: Block[], arena: Slot[],
 * }} StepReport
 */

/** @type {Record<Pass, string>} */
const PASS_NAMES = {
  input: "input",
  forward: "forward",
  recomputed: "recomputed",
  backward: "backward",
  effect: "update or result",
};

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => number | undefined} measure
 */
function sum(items, measure) {
  return items.reduce((total, item) => total + (measure(item) ?? 0), 0);
}

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => number | undefined} measure
 */
function maxOf(items, measure) {
  return items.reduce((best, item) => Math.max(best, measure(item) ?? 0), 0);
}

/**
 * Groups items by key, in order of first appearance.
 * @template T
 * @param {T[]} items
 * @param {(item: T) => string} keyOf
 */
function groupBy(items, keyOf) {
  /** @type {Map<string, T[]>} */
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.get(key)?.push(item)) groups.set(key, [item]);
  }
  return groups;
}

class Step {
  /** @param {StepReport} report */
  constructor(report) {
    const { nodes } = report;
    this.report = report;
    this.nodes = nodes;
    this.isPlan = report.stage === "plan";
    this.noun = this.isPlan ? "launch" : "op";
    this.critical = nodes.filter((node) => node.critical);
    this.passes = passesOf(nodes);

    /** @type {Edge[][]} The edges that leave each node, with `from` naming their other end. */
    this.users = nodes.map(() => []);
    const upstream = nodes.map(() => 0);
    const downstream = nodes.map(() => 0);
    for (const { id, after } of nodes) {
      for (const { from, reason } of after) {
        this.users[from].push({ from: id, reason });
        upstream[id] = Math.max(upstream[id], upstream[from] + 1);
      }
    }
    for (let id = nodes.length - 1; id >= 0; id--) {
      downstream[id] = maxOf(this.users[id], ({ from }) => downstream[from] + 1);
    }
    /** The length of the longest dependency path through each node. */
    this.chains = nodes.map(({ id }) => upstream[id] + downstream[id] + 1);

    /** The live bytes of the workspace during each launch. */
    this.live = nodes.map(({ live_bytes }) => live_bytes ?? 0);
    this.peak = this.live.indexOf(maxOf(this.live, (bytes) => bytes));

    const uses = report.arena.flatMap((slot) => [...slot.launches, ...slot.users].map((id) => ({ slot, id })));
    this.slots = groupBy(uses, ({ id }) => String(id));
    this.gradients = new GradientLinks(this);
  }

  /** @param {StepNode} node */
  kernel(node) {
    return node.kernel == null ? undefined : this.report.kernels[node.kernel];
  }

  /**
   * What a node computes, in the user's words.
   * @param {StepNode} node
   */
  name(node) {
    if (!this.isPlan) return node.kind;
    const calls = [mainCall(node) ?? [], node.calls].flat();
    return [...new Set(calls.map(({ call }) => call))].join(", ") || node.kind;
  }

  /**
   * The kind and sizes of a launch, or the type and name of an op's value.
   * @param {StepNode} node
   */
  sizes(node) {
    if (this.isPlan) return node.title.replaceAll(" x ", "×");
    const [, name, type] = /^(%.*?): (\w+\[[\d, ]*\]) = /s.exec(node.title) ?? [];
    return type ? `${type} ${name}` : node.title;
  }

  /**
   * A name with the node's id and scope, for use outside the graph.
   * @param {StepNode} node
   */
  fullName(node) {
    const scope = node.scope.join("/");
    const name = (node.pass === "backward" ? "∇ " : "") + this.name(node);
    return `#${node.id} ${dotted(scope !== name && scope, name)}`;
  }

  /**
   * The workspace's buffers during a launch, largest first.
   * @param {number} id
   */
  liveAt(id) {
    return this.report.memory.filter(({ first, last }) => first <= id && id <= last).sort((a, b) => b.bytes - a.bytes);
  }

  /**
   * The slots of the arena that a launch reads, writes or uses.
   * @param {StepNode} node
   */
  slotsOf({ id }) {
    return this.slots.get(String(id))?.map(({ slot }) => slot) ?? [];
  }

  /** @param {string} digits A number that no node has. */
  unknown(digits) {
    const range = this.nodes.length > 0 ? `: the numbers go from 0 to ${this.nodes.length - 1}` : "";
    return `There is no ${this.noun} #${digits}${range}.`;
  }
}

/**
 * A node's scope up to the first part with a number, such as `model/layers/3`, or else its outermost part.
 * @param {StepNode} node
 */
function blockOf({ scope }) {
  return scope
    .slice(
      0,
      Math.max(
        0,
        scope.findIndex((part) => /\d/.test(part)),
      ) + 1,
    )
    .join("/");
}

/**
 * The call with the largest share of a node's work.
 * @param {StepNode} node
 * @returns {Call | undefined}
 */
function mainCall({ calls, shares = [1] }) {
  return calls[shares.indexOf(maxOf(shares, (share) => share))];
}

/**
 * The pass to show for each node. An optimizer's arithmetic is recorded as a forward pass, but is shown as an update.
 * It is recognised by its scope, which has no backward nodes and updates variables, from gradients or from the same calls.
 * @param {StepNode[]} nodes
 */
function passesOf(nodes) {
  const passes = nodes.map(({ pass }) => pass);
  for (const [scope, members] of groupBy(nodes, (node) => node.scope.join("/"))) {
    if (!scope || members.some(({ pass }) => pass === "backward")) continue;
    const updates = members.filter(({ kind }) => kind === "set" || kind === "commit");
    const updating = new Set(updates.flatMap(({ calls }) => calls.map(({ call }) => call)));
    const takesGradients = members.some(({ after }) => after.some(({ from }) => nodes[from].pass === "backward"));
    for (const { id, calls } of members) {
      if (updates.length && takesGradients) passes[id] = "effect";
      if (calls.length && calls.every(({ call }) => updating.has(call))) passes[id] = "effect";
    }
  }
  return passes;
}
