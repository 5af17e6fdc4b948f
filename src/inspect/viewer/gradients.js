// Links each call to its gradient. The two have the same scope and source line.
//
// A line that runs several times has as many gradients, in the opposite order, so they are paired if their numbers
// agree. Otherwise all are listed.

class GradientLinks {
  /** @param {Step} step */
  constructor(step) {
    this.step = step;
    /** @type {Map<string, [forward: StepNode[][], backward: StepNode[][]]> | null} The visits to each call, built on demand. */
    this.visits = null;
  }

  /**
   * The calls of a node, each with a key for the call and one for only its place, since PyTorch's gradients have other
   * names than their calls.
   * @param {StepNode} node
   */
  callsOf({ calls, pass }) {
    return calls.flatMap(({ label, call, site }) => {
      const [prefix = ""] = ["gradient of ", "recomputed "].filter((prefix) => label.startsWith(prefix + call));
      const backward = prefix === "gradient of ";
      // A backward kernel computes forward ops again only for itself.
      if (!backward && (prefix || pass === "backward")) return [];
      const place = `${label.slice(prefix.length + call.length)} ${site}`;
      return [{ backward, keys: [`call ${call}${place}`, `place ${place}`] }];
    });
  }

  findVisits() {
    /** @type {NonNullable<GradientLinks["visits"]>} */
    const visits = new Map();
    for (const node of this.step.nodes) {
      for (const { backward, keys } of this.callsOf(node)) {
        for (const key of keys) {
          const own = visits.get(key) ?? [[], []];
          visits.set(key, own);
          const side = own[Number(backward)];
          const last = side.at(-1);
          // The ops of one call follow one another.
          if (last?.at(-1) === node) continue;
          if (!this.step.isPlan && last?.at(-1)?.id === node.id - 1) last.push(node);
          else side.push([node]);
        }
      }
    }
    return visits;
  }

  /**
   * The nodes that compute a node's gradient, or for a backward node those whose gradient it computes. Of several fused
   * calls, it follows the main one if it can.
   * @param {StepNode} node
   */
  counterparts(node) {
    const visits = (this.visits ??= this.findVisits());
    const isBackward = node.pass === "backward";
    const calls = this.callsOf({ ...node, calls: [mainCall(node) ?? [], node.calls].flat() });
    for (const { keys } of calls.filter(({ backward }) => backward === isBackward)) {
      const both = keys.map((key) => visits.get(key)).find((sides) => sides?.every((side) => side.length));
      if (!both) continue;
      const [own, others] = isBackward ? both.toReversed() : both;
      const place = own.findIndex((visit) => visit.includes(node));
      const paired = own.length === others.length ? others[others.length - 1 - place] : others.flat();
      const found = paired.filter((other) => other !== node);
      // The last op of a call gives its value.
      if (found.length) return isBackward ? found.reverse() : found;
    }
    return [];
  }
}
