// The report's types, as `report/mod.rs` defines them, and the data derived from the report.

/**
 * @typedef {"input" | "forward" | "recomputed" | "backward" | "effect"} Pass
 * @typedef {{from: number, reason: string}} Edge
 * @typedef {{label: string, call: string, site: string | null, ops: string[]}} Call
 * @typedef {{what: string, place: string | null, bytes: number}} Access
 * @typedef {{name: string, blocks: number, threads: number, source: string}} Kernel
 * @typedef {{what: string, offset: number, bytes: number, first: number, last: number}} Block
 * @typedef {{what: string, offset: number, bytes: number, launches: number[], route: string}} Slot
 * @typedef {{
 *   id: number, kind: string, title: string, scope: string[], pass: Pass, calls: Call[], after: Edge[],
 *   given?: string, critical?: boolean, conditions?: Access[], reads?: Access[], writes?: Access[], stops?: Edge[],
 *   kernel?: number | null, bytes?: number, flops?: number,
 *   start_us?: number, time_us?: number, floor_us?: number,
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

    const changes = new Float64Array(nodes.length + 1);
    for (const { first, last, bytes } of report.memory) {
      changes[first] += bytes;
      changes[last + 1] -= bytes;
    }
    let live = 0;
    /** The live bytes of the workspace during each launch. */
    this.live = nodes.map(({ id }) => (live += changes[id]));
    this.peak = this.live.indexOf(maxOf(this.live, (bytes) => bytes));

    /** @type {string[] | null} Each node's searchable text. The first search builds it, to keep loading fast. */
    this.haystacks = null;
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
    return [...new Set(node.calls.map(({ call }) => call))].join(", ") || node.kind;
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
   * The nodes that mention every word. Words in double quotes must be adjacent, and `#12` is node 12.
   * @param {string} query
   */
  search(query) {
    const id = /^#(\d+)$/.exec(query.trim());
    if (id) return this.nodes.slice(Number(id[1]), Number(id[1]) + 1);
    /** @param {string} text */
    const plain = (text) => escaped(text).normalize().toLowerCase();
    const haystacks = (this.haystacks ??= this.nodes.map((node) => {
      const calls = node.calls.flatMap(({ label, site, ops }) => [label, site, ...ops]);
      // A computed value is named after the call that made it, so its readers would match that call too. Only its type
      // is indexed.
      const accesses = [node.reads, node.writes, node.conditions].flatMap((list) => list ?? []);
      const values = accesses.map(({ what }) => (what.includes('"') ? what : /\w+\[[\d, ]*\]/.exec(what)?.[0]));
      const names = [node.title, this.sizes(node), node.scope.join("/"), node.pass, this.kernel(node)?.name];
      return plain(dotted(...names, calls.join(" "), values.join(" ")));
    }));
    const words = [...plain(query).matchAll(/"([^"]+)"|\S+/g)].map(([word, phrase]) => phrase ?? word);
    return this.nodes.filter(({ id }) => words.every((word) => haystacks[id].includes(word)));
  }
}

/**
 * The pass to show for each node. An optimizer's arithmetic is recorded as a forward pass, but is shown as an update.
 * It is recognised by its scope, which has no backward nodes and updates variables from the same calls.
 * @param {StepNode[]} nodes
 */
function passesOf(nodes) {
  const passes = nodes.map(({ pass }) => pass);
  for (const [scope, members] of groupBy(nodes, (node) => node.scope.join("/"))) {
    if (!scope || members.some(({ pass }) => pass === "backward")) continue;
    const updates = members.filter(({ kind }) => kind === "set" || kind === "commit");
    const updating = new Set(updates.flatMap(({ calls }) => calls.map(({ call }) => call)));
    for (const { id, calls } of members) {
      if (calls.length && calls.every(({ call }) => updating.has(call))) passes[id] = "effect";
    }
  }
  return passes;
}
