// The base of the graph and the charts: a canvas that follows its size and the theme, and handles the pointer.

/**
 * The state of the page, and the operations that change it. `main.js` implements it.
 * @typedef {object} View
 * @property {Step} step
 * @property {Box} root
 * @property {Box | null} selected
 * @property {Slot | null} slot A selected slot of the arena. No box is selected then.
 * @property {Set<StepNode> | null} matches
 * @property {boolean} isolating Whether all but the critical path is dimmed.
 * @property {(box: Box | null) => void} select
 * @property {(id: number) => void} selectNode
 * @property {(slot: Slot) => void} selectSlot
 * @property {(shown: boolean) => void} showTable
 * @property {(box: Box) => void} toggle
 * @property {(label: string, nodes: StepNode[] | null) => void} mark Shows nodes as the results of a search.
 */

/** The colours in the custom properties of `style.css`, which a canvas cannot refer to by name. */
const palette = {
  /** @type {Map<string, string>} */
  cache: new Map(),
  /** @param {string} name */
  get(name) {
    const colour = this.cache.get(name) ?? getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
    this.cache.set(name, colour);
    return colour;
  },
};

const FONT = getComputedStyle(document.body).fontFamily;
const DIMMED = 0.25;

/** @type {(value: number, low: number, high: number) => number} */
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/** @param {View} view @param {StepNode} node */
function isDimmed(view, node) {
  return (view.isolating && !node.critical) || (view.matches !== null && !view.matches.has(node));
}

/** Subclasses override the methods from `paint` on. */
class Surface {
  width = 0;
  height = 0;
  stale = false;

  /**
   * @param {string} id
   * @param {View} view
   */
  constructor(id, view) {
    this.view = view;
    this.canvas = /** @type {HTMLCanvasElement} */ (byId(id));
    this.context = /** @type {CanvasRenderingContext2D} */ (this.canvas.getContext("2d", { alpha: false }));
    this.readSize();
    new ResizeObserver(() => {
      const { width, height } = this;
      this.readSize();
      if (width !== this.width || height !== this.height) this.resized();
      this.draw();
    }).observe(this.canvas);
    this.listen();
  }

  readSize() {
    this.width = this.canvas.clientWidth;
    this.height = this.canvas.clientHeight;
  }

  /** Draws once in the next animation frame, however often it is called. */
  redraw() {
    if (!this.stale) requestAnimationFrame(() => this.stale && this.draw());
    this.stale = true;
  }

  draw() {
    const { canvas, context } = this;
    const [width, height] = [this.width, this.height].map((length) => Math.round(length * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) {
      canvas.width = width;
      canvas.height = height;
    }
    this.stale = false;
    context.save();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.textBaseline = "middle";
    this.paint(context);
    context.restore();
  }

  listen() {
    const { canvas } = this;
    /** @type {Map<number, {x: number, y: number}>} */
    const pressed = new Map();
    let travelled = 0;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      if (!pressed.size) travelled = 0;
      pressed.set(event.pointerId, { x: event.offsetX, y: event.offsetY });
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      const x = event.offsetX;
      const y = event.offsetY;
      const last = pressed.get(event.pointerId);
      const lines = last ? null : this.describe(x, y);
      showTip(lines, event);
      canvas.style.cursor = last ? "grabbing" : lines ? "pointer" : "grab";
      if (!last) return;
      const other = [...pressed.values()].find((pointer) => pointer !== last);
      const spread = (/** @type {typeof last} */ at) => (other && Math.hypot(at.x - other.x, at.y - other.y)) || 1;
      if (other) this.zoom(spread({ x, y }) / spread(last), other.x, other.y);
      else this.pan(x - last.x, y - last.y);
      travelled += Math.hypot(x - last.x, y - last.y);
      pressed.set(event.pointerId, { x, y });
    });
    canvas.addEventListener("lostpointercapture", (event) => pressed.delete(event.pointerId));
    canvas.addEventListener("pointerleave", (event) => showTip(null, event));
    canvas.addEventListener("click", (event) => {
      showTip(null, event);
      if (travelled < 5) this.click(event.offsetX, event.offsetY, event.detail);
    });
    const wheel = (/** @type {WheelEvent} */ event) => {
      event.preventDefault();
      showTip(null, event);
      const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
      // A pinch on a trackpad arrives as small turns of the wheel with Ctrl.
      const turn = clamp(event.deltaY * unit * (event.ctrlKey ? 0.01 : 0.002), -0.5, 0.5);
      if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(-event.deltaX * unit, 0);
      else this.zoom(Math.exp(-turn), event.offsetX, event.offsetY);
    };
    canvas.addEventListener("wheel", wheel, { passive: false });
  }

  /** @param {CanvasRenderingContext2D} _context */
  paint(_context) {}
  resized() {}
  fit() {}
  /** @param {number} _x @param {number} _y */
  pan(_x, _y) {}
  /** @param {number} _factor @param {number} _x @param {number} _y */
  zoom(_factor, _x, _y) {}
  /** @param {number} _x @param {number} _y @param {number} _clicks */
  click(_x, _y, _clicks) {}
  /** @param {number} _x @param {number} _y @returns {string[] | null} The lines of the tip at a point. */
  describe(_x, _y) {
    return null;
  }
}

/**
 * @param {string[] | null} lines
 * @param {MouseEvent} event
 */
function showTip(lines, { clientX, clientY }) {
  const tip = byId("tip");
  tip.hidden = !lines;
  if (!lines) return;
  refill(
    tip,
    lines.map((line) => element("div", "", line)),
  );
  tip.style.left = `${Math.min(clientX + 14, innerWidth - tip.offsetWidth - 4)}px`;
  tip.style.top = `${clientY + 18 + tip.offsetHeight > innerHeight ? clientY - 10 - tip.offsetHeight : clientY + 18}px`;
}

/** @type {Map<string, {text: string, width: number}>} Measuring text costs more than drawing it. */
const fittedTexts = new Map();

/**
 * Draws text, cut to fit the room, and returns its width.
 * @param {CanvasRenderingContext2D} context
 * @param {string} text
 * @param {number} x
 * @param {number} y
 * @param {number} room
 */
function drawText(context, text, x, y, room) {
  if (!text || room < 16) return 0;
  const key = `${context.font} ${Math.floor(room)} ${text}`;
  let fitted = fittedTexts.get(key);
  if (!fitted) {
    const characters = [...escaped(text)];
    const cut = (/** @type {number} */ count) =>
      characters.slice(0, count).join("") + (count < characters.length ? "…" : "");
    let fits = 0;
    let over = characters.length + 1;
    for (let count = characters.length; over - fits > 1; count = (fits + over) >> 1) {
      if (context.measureText(cut(count)).width <= room) fits = count;
      else over = count;
    }
    if (fittedTexts.size > 50_000) fittedTexts.clear();
    fittedTexts.set(key, (fitted = { text: cut(fits), width: context.measureText(cut(fits)).width }));
  }
  context.fillText(fitted.text, x, y);
  return fitted.width;
}
