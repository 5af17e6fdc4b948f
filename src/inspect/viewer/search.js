// Finds nodes and slots of the arena by whole words, shapes and numbers.

/** @param {string} text */
function plain(text) {
  return escaped(text).normalize().toLowerCase();
}

/**
 * Joins the sizes of a shape, however it is written, as in `128×256`.
 * @param {string} text
 */
function withJoinedSizes(text) {
  return text.replace(/(?<=\d) ?[x×,] ?(?=\d)/g, "×");
}

/**
 * The words of a text, each between spaces, so that `includes` finds whole words and phrases.
 * @param {string} text
 */
function spaced(text) {
  return ` ${
    withJoinedSizes(plain(text))
      .match(/[\p{L}\p{M}\p{N}]+/gu)
      ?.join(" ") ?? ""
  } `;
}

/** @typedef {{text: string, words: string}} Indexed */

/**
 * No phrase runs from one field into the next.
 * @param {(string | null | undefined)[]} fields
 * @returns {Indexed}
 */
function indexed(fields) {
  const present = fields.map((field) => field ?? "");
  return { text: plain(present.join(" ")), words: present.map(spaced).join("|") };
}

class SearchIndex {
  /** @param {Step} step */
  constructor(step) {
    this.step = step;
    this.scopes = [...new Set(step.nodes.map(({ scope }) => scope.join("/")))].map(spaced).join("|");
    this.slots = step.report.arena.map(({ what }) => indexed([what, "arena"]));
    this.nodes = step.nodes.map((node) => {
      const calls = node.calls.flatMap(({ label, site, ops }) => [label, site, ...ops]);
      // A computed value is named after the call that made it, so its readers would match that call too. Only its type
      // is indexed.
      const accesses = [node.reads, node.writes, node.conditions].flatMap((list) => list ?? []);
      const values = accesses.map(({ what }) => (what.includes('"') ? what : /\w+\[[\d, ]*\]/.exec(what)?.[0]));
      const slots = step.slotsOf(node).flatMap(({ what }) => [what, "arena"]);
      const names = [node.title, node.scope.join("/"), node.pass, step.kernel(node)?.name];
      return indexed([...names, ...calls, ...values, ...slots, ...(node.trip ?? []).map(({ title }) => title)]);
    });
  }

  /**
   * Words in double quotes are one term. So are a word and a number that name a scope together, as `block 2` does.
   * @param {string} query
   */
  terms(query) {
    /** @type {string[]} */
    const terms = [];
    for (const [word, phrase] of withJoinedSizes(plain(query)).matchAll(/"([^"]+)"|\S+/g)) {
      const joined = `${terms.at(-1)} ${word}`;
      const isScope = terms.length > 0 && /^\d+$/.test(word) && this.scopes.includes(spaced(joined));
      if (isScope) terms[terms.length - 1] = joined;
      else terms.push(phrase ?? word);
    }
    return terms;
  }

  /**
   * What mentions every term. If nothing does, the last term may be the start of a word that is still being typed.
   * @param {string} query
   * @returns {{nodes: StepNode[], slots: Slot[], notice: string}}
   */
  find(query) {
    const { step } = this;
    const [, mark, digits] = /^(#?)(\d+)$/.exec(query.trim()) ?? [];
    const numbered = digits === undefined ? undefined : step.nodes[Number(digits)];
    if (mark) return { nodes: numbered ? [numbered] : [], slots: [], notice: numbered ? "" : step.unknown(digits) };

    const terms = this.terms(query);
    const matching = (/** @type {boolean} */ isUnfinished) => {
      const wanted = terms.map(spaced);
      if (isUnfinished) wanted.push(wanted.pop()?.trimEnd() ?? "");
      const matches = (/** @type {Indexed} */ { text, words }) =>
        wanted.every((term, place) => (term.trim() ? words.includes(term) : text.includes(terms[place])));
      const nodes = step.nodes.filter((node) => node !== numbered && matches(this.nodes[node.id]));
      const slots = step.report.arena.filter((_, place) => matches(this.slots[place]));
      return { nodes: numbered ? [numbered, ...nodes] : nodes, slots, notice: "" };
    };
    const whole = matching(false);
    return whole.nodes.length + whole.slots.length > 0 || !/\p{L}$/u.test(query) ? whole : matching(true);
  }
}
