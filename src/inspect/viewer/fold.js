// Folds the nodes into a tree of boxes: by pass, by scope, by series such as `time.1 … 31`, and by call.
//
// A scope that the data leaves and enters again would make a cycle when folded. Each such visit gets a box of its own,
// so the children of every box form a DAG, and every arrow in the picture points onwards.

/** Scopes that differ only in a number form a series if there are at least this many. */
const MIN_SERIES = 6;
/** The ops of one call always fold. Its launches fold if there are this many, unless they are most of their scope. */
const MIN_FOLDED_LAUNCHES = 6;
/** A box with more children than this is split into runs of consecutive children. */
const MAX_CHILDREN = 120;
/** The search for a cycle gives up after this many edges and assumes one, which keeps folding linear. */
const MAX_CYCLE_SEARCH = 1000;

/** A node, or a group of them. */
class Box {
  /** @type {Box | null} */
  parent = null;
  /** @type {Box[]} The siblings with an edge to this box. They are set when the parent is ranked. */
  sources = [];
  /** @type {Box[][]} The children, as `layout.js` ranks them. */
  rows = [];
  open = false;
  /** The number of scopes in a series. */
  repeats = 1;

  // Set by the layout: the rectangle, the distance from its left side to the main line of flow, and the place in the
  // parent.
  x = 0;
  y = 0;
  width = 0;
  height = 0;
  axis = 0;
  depth = 0;
  /** @type {Row | null} */
  row = null;

  /**
   * @param {Step} step
   * @param {"node" | "scope" | "series" | "call" | "run"} kind
   * @param {string} name For a node, the part of its scope that no box around it shows.
   * @param {StepNode[]} nodes
   * @param {Box[]} children In topological order.
   */
  constructor(step, kind, name, nodes, children) {
    this.kind = kind;
    this.name = name;
    this.nodes = nodes;
    this.children = children;
    for (const child of children) child.parent = this;
    this.pass = children.length ? mainPass(step, nodes) : (step.passes[nodes[0]?.id] ?? "input");
    this.critical = nodes.some((node) => node.critical);
    this.chain = maxOf(nodes, ({ id }) => step.chains[id]);
    this.time = nodes.some((node) => node.time_us !== undefined) ? sum(nodes, (node) => node.time_us) : undefined;
    this.conditional = nodes.every((node) => node.conditions?.length);
  }

  get isGroup() {
    return this.kind !== "node";
  }

  /** The boxes around this one, innermost first, without the root. */
  ancestors() {
    const found = [];
    for (let box = this.parent; box?.parent; box = box.parent) found.push(box);
    return found;
  }

  /**
   * Everything inside, parents first.
   * @param {Box[]} found
   */
  descendants(found = []) {
    for (const child of this.children) {
      found.push(child);
      child.descendants(found);
    }
    return found;
  }
}

/**
 * The most common pass among the nodes, not counting inputs.
 * @param {Step} step
 * @param {StepNode[]} nodes
 */
function mainPass(step, nodes) {
  const byPass = [...groupBy(nodes, ({ id }) => step.passes[id])].sort((a, b) => b[1].length - a[1].length);
  return /** @type {Pass} */ (byPass.find(([pass]) => pass !== "input")?.[0] ?? "input");
}

/** @param {string} name */
function namePattern(name) {
  return name.replace(/\d+/g, "0");
}

/** @param {Step} step */
function foldStep(step) {
  /**
   * An op that reads a parameter belongs with the layer that uses it. A commit waits for the whole step, and so stays
   * apart from the rest of its scope.
   * @param {StepNode} node
   */
  function passOf({ id, kind }) {
    return kind === "commit" ? kind : step.passes[id] === "input" ? "forward" : step.passes[id];
  }

  const callOf = (/** @type {StepNode} */ node) => (step.isPlan ? step.name(node) : node.calls[0].call);

  /**
   * @param {StepNode[]} nodes
   * @param {number} depth How many parts of their scope they share.
   * @param {Box["kind"]} within
   * @returns {Box[]}
   */
  function childrenOf(nodes, depth, within) {
    const scoped = nodes.filter(({ scope }) => scope.length > depth);
    const patternOf = (/** @type {StepNode} */ node) => `${passOf(node)} ${namePattern(node.scope[depth])}`;
    /** @type {Set<StepNode>} The first scope of a series stays out of it, to show what the others hold. */
    const repeated = new Set();
    for (const members of within === "series" ? [] : groupBy(scoped, patternOf).values()) {
      const [, ...others] = groupBy(members, ({ scope }) => scope[depth]).values();
      if (others.length + 1 >= MIN_SERIES) for (const node of others.flat()) repeated.add(node);
    }
    const parts = partition(nodes, (node) => {
      if (repeated.has(node)) return `series ${patternOf(node)}`;
      if (node.scope.length > depth) return `scope ${passOf(node)} ${node.scope[depth]}`;
      return within === "call" ? null : `call ${passOf(node)} ${callOf(node)} ${node.calls[0]?.site}`;
    });
    const leaf = (/** @type {StepNode} */ node) => new Box(step, "node", node.scope.slice(depth).join("/"), [node], []);
    return parts.flatMap((part) => {
      const [first] = part;
      const isCall = first.scope.length === depth;
      const isMostOfScope = depth > 0 && 2 * part.length > nodes.length;
      const staysApart = isCall && step.isPlan && (part.length < MIN_FOLDED_LAUNCHES || isMostOfScope);
      if (part.length === 1 || staysApart) return part.map(leaf);
      if (repeated.has(first)) return series(part, childrenOf(part, depth, "series"));
      if (isCall) return group("call", callOf(first), part, childrenOf(part, depth, "call"));
      const children = childrenOf(part, depth + 1, "scope");
      if (children.length > 1) return group("scope", first.scope[depth], part, children);
      // A box with a single child would cost a click and add nothing, so the two are merged.
      const [only] = children;
      only.name = first.scope[depth] + (only.kind === "call" ? "" : `/${only.name}`);
      only.kind = "scope";
      return only;
    });
  }

  /**
   * @param {StepNode[]} nodes
   * @param {Box[]} members
   */
  function series(nodes, members) {
    if (members.length === 1) return members[0];
    const names = [...new Set(members.map(({ name }) => name.split("/")[0]))];
    const last = names.length > 1 ? ` … ${names.at(-1)?.replace(/^\D+/, "")}` : "";
    const box = group("series", names[0] + last, nodes, members);
    box.repeats = names.length;
    return box;
  }

  /**
   * @param {Box["kind"]} kind
   * @param {string} name
   * @param {StepNode[]} nodes
   * @param {Box[]} children
   * @returns {Box}
   */
  function group(kind, name, nodes, children) {
    if (children.length > MAX_CHILDREN) {
      const runs = /** @type {Box[]} */ ([]);
      const length = Math.min(MAX_CHILDREN, Math.ceil(Math.sqrt(children.length)));
      for (let start = 0; start < children.length; start += length) {
        const run = children.slice(start, start + length);
        const members = run.flatMap((box) => box.nodes).sort((a, b) => a.id - b.id);
        if (kind === "series" || run.length === 1) runs.push(series(members, run));
        else runs.push(group("run", `#${members[0].id} … #${members.at(-1)?.id}`, members, run));
      }
      return group(kind, name, nodes, runs);
    }
    return new Box(step, kind, name, nodes, children);
  }

  const root = group("scope", "", step.nodes, childrenOf(step.nodes, 0, "scope"));
  root.open = true;
  return root;
}

/**
 * Groups nodes with the same key wherever that makes no cycle. The parts are returned in topological order.
 * @param {StepNode[]} nodes In order of id.
 * @param {(node: StepNode) => string | null} keyOf
 */
function partition(nodes, keyOf) {
  /** @typedef {{nodes: StepNode[], sources: Set<Part>, users: Part[]}} Part */
  /** @type {Part[]} */
  const parts = [];
  /** @type {Map<string | null, Part>} */
  const latest = new Map();
  /** @type {Map<number, Part>} */
  const owners = new Map();

  /** @type {(start: Part, goals: Set<Part>) => boolean} */
  const mayReach = (start, goals) => {
    let budget = MAX_CYCLE_SEARCH;
    const seen = new Set([start]);
    for (const part of seen) {
      for (const user of part.users) {
        if (goals.has(user) || --budget < 0) return true;
        seen.add(user);
      }
    }
    return false;
  };

  for (const node of nodes) {
    const key = keyOf(node);
    const needed = node.after.flatMap(({ from }) => owners.get(from) ?? []);
    let part = key === null ? undefined : latest.get(key);
    const fresh = new Set(needed.filter((source) => source !== part && !part?.sources.has(source)));
    if (!part || (fresh.size && mayReach(part, fresh))) {
      part = { nodes: [], sources: new Set(), users: [] };
      parts.push(part);
      latest.set(key, part);
    }
    part.nodes.push(node);
    owners.set(node.id, part);
    for (const source of needed) {
      if (source === part || part.sources.has(source)) continue;
      part.sources.add(source);
      source.users.push(part);
    }
  }

  // Depth first, which keeps the order of the ids wherever the edges allow.
  /** @type {StepNode[][]} */
  const ordered = [];
  const entered = new Set();
  const stack = [{ nodes: /** @type {StepNode[]} */ ([]), rest: /** @type {Iterator<Part>} */ (parts.values()) }];
  while (stack.length) {
    const { nodes, rest } = stack[stack.length - 1];
    const next = rest.next();
    if (next.done) {
      stack.pop();
      if (nodes.length) ordered.push(nodes);
    } else if (!entered.has(next.value)) {
      entered.add(next.value);
      stack.push({ nodes: next.value.nodes, rest: next.value.sources.values() });
    }
  }
  return ordered;
}
