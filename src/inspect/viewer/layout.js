// Places the boxes and routes the edges.
//
// A step is mostly one long path. So each open box ranks its children in rows, with the critical path down the left in
// a straight line, and wraps the rows into columns as a newspaper does, to fill the window.

const NODE_WIDTH = 184;
const NODE_HEIGHT = 38;
const ROW_GAP = 17;
const SIDE_GAP = 14;
const COLUMN_GAP = 40;
const PADDING = 10;
const HEADING = 26;
/** A scope is wrapped into columns only if it is taller than this. */
const WRAP_HEIGHT = 1000;
/** The initial view unfolds scopes for as long as the graph fits the window at this scale. */
const LEGIBLE_SCALE = 0.76;
/** The room around the graph when it is fitted to the window. */
const MARGIN = 20;

/**
 * @typedef {{width: number, height: number}} Size
 * @typedef {Size & {x: number, y: number}} Rectangle
 * @typedef {{rows: Row[], index: number, axis: number, width: number, height: number, x: number}} Column
 * @typedef {Size & {boxes: Box[], index: number, axis: number, top?: number, column?: Column}} Row
 * @typedef {Rectangle & {
 *   from: Box, to: Box, critical: boolean, route: "down" | "wrap" | "beside" | "long", points: number[],
 * }} Link
 */

/**
 * Ranks the children of a box in rows, each child below all its sources.
 * @param {Box} group
 */
function rank({ children }) {
  const owners = new Map(children.flatMap((child) => child.nodes.map(({ id }) => [id, child])));
  for (const child of children) {
    const sources = new Set(child.nodes.flatMap(({ after }) => after.flatMap(({ from }) => owners.get(from) ?? [])));
    sources.delete(child);
    child.sources = [...sources];
  }

  /** @type {Map<Box, number>} */
  const ranks = new Map();
  const rankOf = (/** @type {Box} */ box) => ranks.get(box) ?? 0;
  for (const box of children)
    ranks.set(
      box,
      maxOf(box.sources, (source) => rankOf(source) + 1),
    );
  const last = maxOf(children, rankOf);

  // A box near the top, such as a parameter or a mask, moves down to its first use. Results move to the end.
  /** @type {Map<Box, number>} */
  const limits = new Map();
  for (const box of [...children].reverse()) {
    const limit = limits.get(box);
    if (limit === undefined ? box.pass === "effect" : rankOf(box) <= 2) ranks.set(box, limit ?? last);
    for (const source of box.sources) limits.set(source, Math.min(limits.get(source) ?? last, rankOf(box) - 1));
  }

  /** @type {Box[][]} */
  const levels = Array.from({ length: last + 1 }, () => []);
  for (const box of children) levels[rankOf(box)].push(box);
  /** @type {Map<Box, number>} */
  const places = new Map();
  const barycentre = (/** @type {Box} */ { sources }) => sum(sources, (box) => places.get(box)) / sources.length || 0;
  const weight = (/** @type {Box} */ box) => (box.critical ? Infinity : box.chain);
  return levels
    .filter((level) => level.length)
    .flatMap((level) => {
      const main = level.reduce((best, box) => (weight(box) > weight(best) ? box : best));
      const ordered = [main, ...level.filter((box) => box !== main).sort((a, b) => barycentre(a) - barycentre(b))];
      const rows = /** @type {Box[][]} */ ([]);
      const length = Math.max(4, Math.ceil(Math.sqrt(level.length / 2)));
      ordered.forEach((box, place) => {
        places.set(box, place % length);
        (rows[Math.floor(place / length)] ??= []).push(box);
      });
      return rows;
    });
}

/**
 * @param {Row[]} rows
 * @param {number} limit The height of a column.
 * @param {Row} [opening] A row that has to start one.
 */
function fillColumns(rows, limit, opening) {
  /** @type {Column[]} */
  const columns = [];
  for (const row of rows) {
    let column = columns.at(-1);
    if (!column || row === opening || column.height + ROW_GAP + row.height > limit) {
      const x = column ? column.x + column.width + COLUMN_GAP : 0;
      column = { rows: [], index: columns.length, axis: NODE_WIDTH / 2, width: NODE_WIDTH, height: -ROW_GAP, x };
      columns.push(column);
    }
    const right = Math.max(column.width - column.axis, row.width - row.axis);
    column.axis = Math.max(column.axis, row.axis);
    column.width = column.axis + right;
    column.height += ROW_GAP + row.height;
    column.rows.push(row);
  }
  return {
    columns,
    width: maxOf(columns, ({ x, width }) => x + width),
    height: maxOf(columns, ({ height }) => height),
  };
}

/**
 * @param {Size} content
 * @param {Size} window
 */
function scaleToFit(content, window) {
  const [width, height] = [window.width, window.height].map((length) => Math.max(length - 2 * MARGIN, MARGIN));
  return Math.min(width / content.width, height / content.height);
}

/**
 * Sizes a box, and places its children relative to it.
 * @param {Box} box
 * @param {Size} window
 */
function measure(box, window) {
  box.width = NODE_WIDTH;
  box.height = NODE_HEIGHT;
  box.axis = NODE_WIDTH / 2;
  if (!box.open || !box.children.length) return;
  for (const child of box.children) measure(child, window);
  if (!box.rows.length) box.rows = rank(box);
  /** @type {Row[]} */
  const rows = box.rows.map((boxes, index) => ({
    boxes,
    index,
    // The critical path must not seem to pass through a box that is not on it.
    axis: box.critical && !boxes[0].critical ? -NODE_WIDTH / 2 - SIDE_GAP : boxes[0].axis,
    width: sum(boxes, ({ width }) => width + SIDE_GAP) - SIDE_GAP,
    height: maxOf(boxes, ({ height }) => height),
  }));

  let best = fillColumns(rows, Infinity);
  if (!box.parent || best.height > WRAP_HEIGHT) {
    // A scale beyond full size earns nothing. Each column break costs a little, except that one at the start of the
    // backward pass helps.
    const isBackward = (/** @type {number} */ index) => rows[index]?.boxes[0].pass === "backward";
    const backward = box.parent ? undefined : rows.find(({ index }) => isBackward(index) && isBackward(index + 1));
    const score = (/** @type {typeof best} */ filled) => {
      const bonus = filled.columns.some((column) => column.rows[0] === backward) ? 1.08 : 1;
      return (Math.min(scaleToFit(filled, window), 1.1) * bonus) / (1 + 0.03 * Math.log(filled.columns.length));
    };
    for (let limit = best.height; limit > 3 * NODE_HEIGHT; limit *= 0.96) {
      for (const filled of [fillColumns(rows, limit), fillColumns(rows, limit, backward)]) {
        if (score(filled) >= score(best)) best = filled;
      }
    }
  }

  const wrapGap = best.columns.length > 1 ? ROW_GAP : 0;
  const [side, top, bottom] = box.parent ? [PADDING, HEADING + wrapGap, PADDING + wrapGap] : [0, wrapGap, wrapGap];
  for (const column of best.columns) {
    let y = top;
    for (const row of column.rows) {
      row.column = column;
      row.top = y - top;
      let x = side + column.x + column.axis - row.axis;
      for (const child of row.boxes) {
        child.x = x;
        child.y = y;
        child.row = row;
        x += child.width + SIDE_GAP;
      }
      y += row.height + ROW_GAP;
    }
  }
  box.width = best.width + 2 * side;
  box.height = best.height + top + bottom;
  box.axis = side + best.columns[0].axis;
}

/** The boxes and edges that the folds leave visible. */
class Layout {
  /**
   * @param {Step} step
   * @param {Box} root
   * @param {Size} window
   */
  constructor(step, root, window) {
    measure(root, window);
    /** @type {Box[]} In reading order, each before those inside it. */
    this.boxes = [];
    /** @type {Box[]} The box that stands for each node. */
    this.shownAs = new Array(step.nodes.length).fill(root);
    this.place(root);

    const previous = new Map(step.critical.map(({ id }, place) => [id, step.critical[place - 1]?.id]));
    /** @type {Link[]} */
    this.links = [];
    for (const to of this.boxes.filter(({ open }) => !open)) {
      /** @type {Map<Box, boolean>} */
      const sources = new Map();
      for (const { id, after } of to.nodes) {
        for (const { from } of after) {
          sources.set(this.shownAs[from], sources.get(this.shownAs[from]) || previous.get(id) === from);
        }
      }
      for (const [from, critical] of sources) if (from !== to) this.links.push(connect(from, to, critical));
    }
  }

  /** @param {Box} group */
  place(group) {
    for (const box of group.rows.flat()) {
      box.x += group.x;
      box.y += group.y;
      box.depth = group.depth + 1;
      this.boxes.push(box);
      if (box.open) this.place(box);
      else for (const { id } of box.nodes) this.shownAs[id] = box;
    }
  }
}

/**
 * Edges between consecutive rows are routed, and those that skip a few rows pass beside them. Routing the rest, mostly
 * from the forward pass to the backward, would take more room than the nodes, so they are plain curves.
 * @param {Box} from
 * @param {Box} to
 * @param {boolean} critical
 * @returns {Link}
 */
function connect(from, to, critical) {
  // Climb to the two sibling boxes that hold the ends. `clear` stays true if no row lies in the edge's way.
  let source = from;
  let target = to;
  let clear = true;
  while (source.parent && target.parent && source.parent !== target.parent) {
    if (source.depth >= target.depth) {
      clear &&= source.row === source.row?.column?.rows.at(-1);
      source = source.parent;
    } else {
      clear &&= target.row === target.row?.column?.rows[0];
      target = target.parent;
    }
  }
  const [upper, lower] = /** @type {Required<Row>[]} */ ([source.row, target.row]);
  const x0 = from.x + from.axis;
  const y0 = from.y + from.height;
  const x1 = to.x + to.axis;
  const y1 = to.y;
  // Rows leave room for the critical path, so it may skip any number of them.
  const consecutive = critical || (clear && lower.index === upper.index + 1);

  /** @type {(route: Link["route"], ...points: number[]) => Link} */
  const link = (route, ...points) => {
    const [xs, ys] = [0, 1].map((axis) => points.filter((_, place) => place % 2 === axis));
    const x = Math.min(...xs);
    const y = Math.min(...ys);
    return { from, to, critical, route, points, x, y, width: Math.max(...xs) - x, height: Math.max(...ys) - y };
  };
  if (consecutive && upper.column === lower.column) {
    // A branch leaves and joins off centre, so that it does not merge with the main line.
    const offset = Math.abs(x1 - x0) > NODE_WIDTH / 2 ? (Math.sign(x1 - x0) * NODE_WIDTH) / 4 : 0;
    return link("down", x0 + offset, y0, x0 + offset, target.y - ROW_GAP, x1 - offset, target.y, x1 - offset, y1);
  }
  if (consecutive && lower.column.index === upper.column.index + 1) {
    const top = source.y - upper.top;
    const gutter = lower.boxes[0].x + lower.axis - lower.column.axis - COLUMN_GAP / 2;
    const below = top + upper.column.height + ROW_GAP * 0.7;
    const above = top - ROW_GAP * 0.9;
    return link("wrap", x0, y0, x0, below, gutter, below, gutter, above, x1, above, x1, y1);
  }
  if (y1 > y0 && y1 - y0 < 4 * (NODE_HEIGHT + ROW_GAP) && upper.column === lower.column) {
    const [left, right] = x0 <= x1 ? [from, to] : [to, from];
    const gutter = left.x + left.width + SIDE_GAP / 2;
    const offset = NODE_WIDTH * 0.38;
    const [start, end] = [from, to].map((box) => box.x + box.axis + (box.x < gutter ? offset : -offset));
    const below = y0 + ROW_GAP * 0.4;
    const above = y1 - ROW_GAP * 0.65;
    if (right.x - left.x < 3 * NODE_WIDTH) {
      return link("beside", start, y0, start, below, gutter, below, gutter, above, end, above, end, y1);
    }
  }
  const start = x0 + NODE_WIDTH / 8;
  const end = x1 - NODE_WIDTH / 8;
  return link("long", start, y0, start, y0 + 60, end, y1 - 60, end, y1);
}

/**
 * Sets the initial folds: all open if that is legible. Otherwise as many as stay legible, with one of each repeated
 * scope.
 * @param {Step} step
 * @param {Box} root
 * @param {Size} window
 */
function unfoldToFit(step, root, window) {
  const groups = root.descendants().filter(({ isGroup }) => isGroup);
  const scale = () => {
    measure(root, window);
    return scaleToFit(root, window);
  };
  for (const box of groups) box.open = true;
  if (root.nodes.length <= MAX_CHILDREN && scale() >= 0.9 * LEGIBLE_SCALE) return;
  for (const box of groups) box.open = false;

  const queue = [...root.children];
  const seen = new Set();
  for (const box of queue) {
    const key = `${box.ancestors().length} ${box.pass} ${namePattern(box.name)}`;
    const isAlone = box.parent?.children.length === 1;
    // A few launches say what a scope does, but a layer's bare ops say less than its name.
    const isInformative = box.kind === "scope" && (step.isPlan || box.children.some(({ isGroup }) => isGroup));
    if (!box.isGroup || seen.has(key) || !(isAlone || isInformative)) continue;
    seen.add(key);
    box.open = true;
    if (isAlone || scale() >= LEGIBLE_SCALE) queue.push(...box.children);
    else box.open = false;
  }
}
