// Draws the part of the layout that is in the window, with less detail as the view zooms out.

/** Below this scale, boxes lose their second line. */
const TWO_LINES = 0.62;
/** Below this scale, boxes lose their text. */
const ONE_LINE = 0.3;
/** Below this scale, boxes lose their outlines and edges. */
const OUTLINES = 0.16;
/** With more long edges than this, they start hidden. */
const FEW_LONG_EDGES = 24;
/** The most edges of the selection that are drawn. More would hide the graph and slow every frame. */
const SELECTED_EDGES = 200;
/** The width of the part of a folded box that unfolds it with one click. */
const HANDLE = 24;

class Graph extends Surface {
  x = 0;
  y = 0;
  scale = 1;
  /** Whether the user has left the whole graph in view, so that it should follow the window. */
  fitted = true;
  /** @type {boolean | null} Unset until the user chooses. */
  wantsLongEdges = null;
  /** @type {Map<Box, {matches: number, lit: boolean}>} */
  marks = new Map();
  /** The longest time of any box that is not open. The time bars are scaled to it. */
  slowest = 0;
  longEdges = 0;
  /** @type {Box | null} */
  lastClicked = null;

  /** @param {View} view */
  constructor(view) {
    super("graph", view);
    unfoldToFit(view.step, view.root, this);
    this.layout = this.arrange();
    this.fit();
  }

  get showsLongEdges() {
    return this.wantsLongEdges ?? this.longEdges <= FEW_LONG_EDGES;
  }

  /**
   * Lays out again after folding.
   * @param {Box} [anchor] A visible box that keeps its place in the window.
   * @returns {Layout}
   */
  arrange(anchor) {
    const x = anchor?.x ?? 0;
    const y = anchor?.y ?? 0;
    const layout = (this.layout = new Layout(this.view.step, this.view.root, this));
    if (anchor) {
      this.x += (x - anchor.x) * this.scale;
      this.y += (y - anchor.y) * this.scale;
    }
    this.slowest = maxOf(layout.boxes, (box) => (box.open ? 0 : box.time));
    this.longEdges = sum(layout.links, ({ route }) => Number(route === "long"));
    this.updateMarks();
    return layout;
  }

  updateMarks() {
    const { view } = this;
    this.marks.clear();
    for (const box of view.matches || view.isolating ? this.layout.boxes : []) {
      const matches = sum(box.nodes, (node) => Number(view.matches?.has(node) ?? 0));
      this.marks.set(box, { matches, lit: box.nodes.some((node) => !isDimmed(view, node)) });
    }
    this.redraw();
  }

  /** @override */
  fit() {
    const { root } = this.view;
    this.scale = Math.min(scaleToFit(root, this), 1.25);
    this.x = (this.width - root.width * this.scale) / 2;
    this.y = (this.height - root.height * this.scale) / 2;
    this.fitted = true;
    this.redraw();
  }

  /** @override */
  resized() {
    if (!this.fitted) return;
    this.arrange();
    this.fit();
  }

  /** @override @param {number} x @param {number} y */
  pan(x, y) {
    this.x += x;
    this.y += y;
    this.fitted = false;
    this.redraw();
  }

  /** @override @param {number} factor @param {number} x @param {number} y */
  zoom(factor, x, y) {
    const scale = clamp(this.scale * factor, Math.min(scaleToFit(this.view.root, this), 1) / 2, 3);
    const growth = scale / this.scale - 1;
    this.scale = scale;
    this.pan((this.x - x) * growth, (this.y - y) * growth);
  }

  /**
   * Pans and zooms as little as needed to make a box legible and bring it into the window.
   * @param {Box} box
   */
  reveal(box) {
    const wanted = clamp(scaleToFit(box, this), 0.05, Math.max(this.scale, 0.9));
    if (this.scale < TWO_LINES || wanted < this.scale) {
      const { x, y, width, height } = this.onScreen(box);
      this.zoom(wanted / this.scale, x + width / 2, y + height / 2);
    }
    /** @type {(start: number, length: number, room: number) => number} */
    const shift = (start, length, room) => {
      if (start >= 0 && start + length <= room) return 0;
      const margin = Math.min(80, (room - length) / 2);
      const isFar = start + length < -margin || start > room + margin;
      return (isFar ? (room - length) / 2 : clamp(start, margin, room - margin - length)) - start;
    };
    const { x, y, width, height } = this.onScreen(box);
    const right = shift(x, width, this.width);
    const down = shift(y, height, this.height);
    if (right || down) this.pan(right, down);
  }

  /** @param {Rectangle} rectangle */
  onScreen({ x, y, width, height }) {
    const { scale } = this;
    return { x: this.x + x * scale, y: this.y + y * scale, width: width * scale, height: height * scale };
  }

  /**
   * The innermost box at a point. Of an open box, only the heading counts.
   * @param {number} screenX
   * @param {number} screenY
   */
  boxAt(screenX, screenY) {
    const x = (screenX - this.x) / this.scale;
    const y = (screenY - this.y) / this.scale;
    const holds = (/** @type {Box} */ box) =>
      x >= box.x && x <= box.x + box.width && y >= box.y && y <= box.y + (box.open ? HEADING : box.height);
    const box = this.layout.boxes.find(holds) ?? null;
    return { box, onHandle: box !== null && box.isGroup && x < box.x + HANDLE };
  }

  /** @override @param {number} x @param {number} y @param {number} clicks */
  click(x, y, clicks) {
    if (clicks > 1) {
      if (clicks === 2 && this.lastClicked) this.view.toggle(this.lastClicked);
      return;
    }
    const { box, onHandle } = this.boxAt(x, y);
    // The first click may move the box from under the second.
    this.lastClicked = onHandle ? null : box;
    if (box && onHandle) this.view.toggle(box);
    else this.view.select(box);
  }

  /** @override @param {number} x @param {number} y */
  describe(x, y) {
    const { box } = this.boxAt(x, y);
    if (!box) return null;
    const { step } = this.view;
    const time = box.time !== undefined && format.time(box.time);
    if (!box.isGroup) return [step.fullName(box.nodes[0]), dotted(step.sizes(box.nodes[0]), time)];
    return [box.name, dotted(this.contents(box), time), `Double-click to ${box.open ? "fold" : "unfold"}`];
  }

  /** @param {Box} group */
  contents({ repeats, nodes, pass, kind }) {
    const size = counted(nodes.length, this.view.step.noun);
    if (repeats > 1) return `${format.count(repeats)} scopes · ${size}`;
    return dotted(size, kind !== "run" && pass !== "effect" && pass);
  }

  /** @override @param {CanvasRenderingContext2D} context */
  paint(context) {
    const { scale, view } = this;
    context.fillStyle = palette.get("page");
    context.fillRect(0, 0, this.width, this.height);
    if (!view.step.nodes.length) {
      context.font = `14px ${FONT}`;
      context.fillStyle = palette.get("muted");
      context.textAlign = "center";
      context.fillText("Nothing runs in this step.", this.width / 2, this.height / 2);
      return;
    }
    context.translate(this.x, this.y);
    context.scale(scale, scale);
    const left = -this.x / scale - PADDING;
    const top = -this.y / scale - PADDING;
    const right = (this.width - this.x) / scale + PADDING;
    const bottom = (this.height - this.y) / scale + PADDING;
    const inWindow = (/** @type {Rectangle} */ { x, y, width, height }) =>
      x < right && y < bottom && x + width > left && y + height > top;
    const boxes = this.layout.boxes.filter(inWindow);
    const frames = boxes.filter(({ open }) => open);

    for (const box of frames) this.paintFrame(context, box);
    this.paintLinks(context, this.layout.links.filter(inWindow));
    if (scale < OUTLINES) this.paintSpecks(context, boxes);
    else for (const box of boxes) if (!box.open) this.paintBox(context, box);
    if (scale >= ONE_LINE) for (const box of frames) this.paintHeading(context, box);
    else this.paintRegions(context, frames);

    if (view.selected) {
      const { x, y, width, height } = view.selected;
      const gap = Math.max(3, 2 / scale);
      context.globalAlpha = 1;
      context.strokeStyle = palette.get("selected");
      context.lineWidth = 2 / Math.min(scale, 1);
      context.beginPath();
      context.roundRect(x - gap, y - gap, width + 2 * gap, height + 2 * gap, 8);
      context.stroke();
    }
  }

  /** @param {CanvasRenderingContext2D} context @param {Box} box */
  paintFrame(context, { x, y, width, height, pass }) {
    if (this.scale < OUTLINES && width * this.scale < 40) return;
    context.fillStyle = context.strokeStyle = palette.get(pass);
    context.globalAlpha = 0.06;
    context.fillRect(x + 1, y + 1, width - 2, height - 2);
    context.globalAlpha = 0.45;
    context.lineWidth = Math.min(1 / this.scale, 8);
    context.beginPath();
    context.roundRect(x, y, width, height, 6);
    context.stroke();
  }

  /** @param {CanvasRenderingContext2D} context @param {Box} box */
  paintHeading(context, box) {
    const y = box.y + HEADING / 2 + 1;
    const right = box.x + box.width - PADDING;
    context.globalAlpha = this.marks.get(box)?.lit === false ? DIMMED : 1;
    const taken = this.paintTime(context, box, right, y);
    context.font = `600 12px ${FONT}`;
    context.fillStyle = palette.get(box.pass);
    paintTriangle(context, box.x + 13, y, true);
    context.fillStyle = palette.get("ink");
    drawText(context, this.gradientMark(box) + box.name, box.x + 22, y, right - taken - box.x - 22);
  }

  /**
   * When zoomed far out, labels the outermost scopes, as regions are labelled on a map.
   * @param {CanvasRenderingContext2D} context
   * @param {Box[]} frames
   */
  paintRegions(context, frames) {
    context.scale(1 / this.scale, 1 / this.scale);
    context.globalAlpha = 1;
    context.font = `600 11px ${FONT}`;
    /** @type {Set<Box | null>} */
    const named = new Set();
    for (const box of frames) {
      const [x, y, width, height] = [box.x, box.y, box.width, box.height].map((length) => length * this.scale);
      const fillsWindow = width > this.width / 2 || height > this.height;
      if (named.has(box.parent)) named.add(box);
      else if (width > 48 && height > 24 && !fillsWindow) {
        named.add(box);
        context.fillStyle = palette.get("panel");
        context.fillRect(x, y, Math.min(width, 6.5 * box.name.length + 18), 15);
        context.fillStyle = palette.get("ink");
        drawText(context, this.gradientMark(box) + box.name, x + 3, y + 8, width - 6);
      }
    }
    context.scale(this.scale, this.scale);
  }

  /** @param {Box} box */
  gradientMark({ pass, kind }) {
    return pass === "backward" && kind !== "run" ? "∇ " : "";
  }

  /**
   * Draws a box's time, and returns the width that the text takes.
   * @param {CanvasRenderingContext2D} context @param {Box} box @param {number} right @param {number} y
   */
  paintTime(context, { time }, right, y, fontSize = 11) {
    if (!this.view.step.report.profile) return 0;
    context.font = `${fontSize}px ${FONT}`;
    context.textAlign = "right";
    context.fillStyle = palette.get(time === undefined ? "muted" : "ink");
    const width = drawText(context, time === undefined ? "not run" : format.time(time), right, y, 80);
    context.textAlign = "left";
    return width + 6;
  }

  /**
   * When zoomed far out there may be thousands of boxes, and changing the colour costs more than filling one.
   * @param {CanvasRenderingContext2D} context
   * @param {Box[]} boxes
   */
  paintSpecks(context, boxes) {
    let colour = "";
    let alpha = NaN;
    for (const box of boxes) {
      if (box.open) continue;
      const mark = this.marks.get(box);
      const boxColour = mark?.matches ? "match" : box.pass;
      const strength = mark?.lit === false ? DIMMED : box.critical || mark?.matches ? 1 : 0.6;
      if (boxColour !== colour) context.fillStyle = palette.get((colour = boxColour));
      if (strength !== alpha) context.globalAlpha = alpha = strength;
      context.fillRect(box.x, box.y, box.width, box.height);
    }
  }

  /** @param {CanvasRenderingContext2D} context @param {Box} box */
  paintBox(context, box) {
    const { x, y, width, height, pass } = box;
    const { scale } = this;
    const mark = this.marks.get(box);
    const alpha = (context.globalAlpha = mark?.lit === false ? DIMMED : 1);

    // A folded box is a stack of cards, and a series a deeper one.
    context.fillStyle = palette.get(`${pass}-fill`);
    context.strokeStyle = palette.get(pass);
    context.lineWidth = 1;
    if (box.conditional) context.setLineDash([4, 3]);
    for (let card = box.repeats > 1 ? 2 : Number(box.isGroup); card >= 0; card--) {
      if (!card && mark?.matches) {
        context.strokeStyle = palette.get("match");
        context.lineWidth = 3;
      }
      if (scale < ONE_LINE) {
        context.fillRect(x + 3 * card, y + 3 * card, width, height);
        context.strokeRect(x + 3 * card, y + 3 * card, width, height);
      } else if (alpha === 1 || !card) {
        context.beginPath();
        context.roundRect(x + 3 * card, y + 3 * card, width, height, 5);
        context.fill();
        context.stroke();
      }
    }
    if (box.conditional) context.setLineDash([]);
    if (box.time) {
      context.fillStyle = palette.get(pass);
      context.globalAlpha = 0.24 * alpha;
      context.fillRect(x + 1, y + 1, ((width - 2) * box.time) / this.slowest, height - 2);
      context.globalAlpha = alpha;
    }
    if (box.critical) {
      context.fillStyle = palette.get("critical");
      context.fillRect(x - 0.5, y + 4, 3, height - 8);
    }
    if (scale >= ONE_LINE) this.paintLabel(context, box, mark?.matches ?? 0);
  }

  /** @param {CanvasRenderingContext2D} context @param {Box} box @param {number} matches */
  paintLabel(context, box, matches) {
    const { step } = this.view;
    const { y, isGroup } = box;
    const [node] = box.nodes;
    const left = box.x + (isGroup ? 22 : 9);
    const right = box.x + box.width - 6;
    const [name, aside] = isGroup ? [box.name, ""] : box.name ? [box.name, step.name(node)] : [step.name(node), ""];
    context.fillStyle = palette.get("ink");
    if (this.scale < TWO_LINES) {
      const middle = y + box.height / 2 + 1;
      const taken = this.paintTime(context, box, right, middle, 18);
      context.font = `20px ${FONT}`;
      context.fillStyle = palette.get("ink");
      drawText(context, isGroup ? name : `#${node.id} ${name}`, box.x + 8, middle, box.width - 12 - taken);
      return;
    }
    const room = right - left - this.paintTime(context, box, right, y + 13);
    context.font = `600 12.5px ${FONT}`;
    context.fillStyle = palette.get("ink");
    const used = drawText(context, this.gradientMark(box) + name, left, y + 13, room) + 5;
    context.font = `11.5px ${FONT}`;
    context.fillStyle = palette.get("muted");
    if (room - used > 30 && aside !== name) drawText(context, aside, left + used, y + 13, room - used);
    const found = matches > 0 && `${format.count(matches)} of ${counted(box.nodes.length, step.noun)}`;
    drawText(
      context,
      isGroup ? found || this.contents(box) : `#${node.id} ${step.sizes(node)}`,
      left,
      y + 28,
      right - left,
    );
    context.fillStyle = palette.get(box.pass);
    if (isGroup) paintTriangle(context, box.x + 13, y + 13, false);
  }

  /** @param {CanvasRenderingContext2D} context @param {Link[]} links */
  paintLinks(context, links) {
    const { selected, matches, isolating } = this.view;
    const inside = new Set(selected ? [selected, ...selected.descendants()] : []);
    const touches = (/** @type {Link} */ { from, to }) => inside.has(from) !== inside.has(to);
    /** @type {(colour: string, alpha: number, width: number, chosen: (link: Link) => boolean) => void} */
    const layer = (colour, alpha, width, chosen) => {
      context.strokeStyle = context.fillStyle = palette.get(colour);
      context.globalAlpha = alpha;
      context.lineWidth = Math.max(width, 0.7 / this.scale);
      for (const link of links) if (chosen(link)) paintLink(context, link, this.scale >= ONE_LINE);
    };
    if (this.scale >= OUTLINES) {
      const alpha = matches || isolating ? DIMMED : 1;
      if (this.showsLongEdges) layer("edge", 0.3 * alpha, 1, ({ route, critical }) => route === "long" && !critical);
      layer("edge", alpha, 1.1, ({ route, critical }) => route !== "long" && !critical);
      layer("critical", matches ? DIMMED : 1, 1.8, ({ critical }) => critical);
    }
    let count = 0;
    if (selected) layer("selected", 0.9, 1.5, (link) => touches(link) && !link.critical && count++ < SELECTED_EDGES);
  }
}

/** @param {CanvasRenderingContext2D} context @param {Link} link @param {boolean} withHead */
function paintLink(context, { route, points }, withHead) {
  const [x0, y0, x1, y1, x2, y2] = points;
  const [x, y] = points.slice(-2);
  const end = withHead ? y - 5 : y;
  context.beginPath();
  context.moveTo(x0, y0);
  if (route === "long") context.bezierCurveTo(x1, y1, x2, y2, x, end);
  else if (route === "down" && x1 !== x2) {
    context.lineTo(x1, y1);
    context.bezierCurveTo(x1, y2 - 5, x2, y1 - 1, x2, Math.min(y2, end));
  } else if (route !== "down") {
    for (let at = 2; at + 2 < points.length; at += 2) {
      context.arcTo(points[at], points[at + 1], points[at + 2], points[at + 3], route === "wrap" ? 8 : 5);
    }
  }
  context.lineTo(x, end);
  context.stroke();
  if (!withHead) return;
  context.beginPath();
  context.moveTo(x, y);
  context.lineTo(x - 3.5, y - 6);
  context.lineTo(x + 3.5, y - 6);
  context.fill();
}

/** @param {CanvasRenderingContext2D} context @param {number} x @param {number} y @param {boolean} down */
function paintTriangle(context, x, y, down) {
  context.beginPath();
  for (const [across, along] of [
    [-4, -3],
    [4, -3],
    [0, 3],
  ]) {
    context.lineTo(x + (down ? across : along), y - 0.5 + (down ? along : across));
  }
  context.fill();
}
