// The charts below the graph: measured launches against time, and the workspace against the order of launches.

const CHART_LEFT = 14;
const CHART_RIGHT = 14;
const CHART_TOP = 6;
const CHART_BOTTOM = 20;

/**
 * A round tick spacing (1, 2 or 5 times a power of ten) that cuts `length` into about `parts` parts.
 * @param {number} length
 * @param {number} parts
 */
function roundStep(length, parts) {
  const power = 10 ** Math.floor(Math.log10(length / parts));
  return power * ([1, 2, 5].find((digit) => digit * power * parts >= length) ?? 10);
}

/** A chart that pans and zooms along its horizontal axis. */
class Chart extends Surface {
  /**
   * @param {string} id
   * @param {View} view
   * @param {StepNode[]} order The launches from left to right.
   * @param {number} extent The length of the axis.
   * @param {number} minSpan The shortest part of it that may fill the chart.
   */
  constructor(id, view, order, extent, minSpan) {
    super(id, view);
    this.order = order;
    this.extent = extent;
    this.minSpan = Math.min(minSpan, extent);
    this.start = 0;
    this.span = extent;
  }

  get plot() {
    const width = this.width - CHART_LEFT - CHART_RIGHT;
    const height = this.height - CHART_TOP - CHART_BOTTOM;
    return { width: Math.max(width, 1), height: Math.max(height, 1) };
  }

  /** @param {number} value */
  xOf(value) {
    return CHART_LEFT + ((value - this.start) / this.span) * this.plot.width;
  }

  /** @param {number} x */
  valueAt(x) {
    return this.start + ((x - CHART_LEFT) / this.plot.width) * this.span;
  }

  /** @override */
  fit() {
    this.zoom(0, 0);
  }

  /** @override @param {number} x */
  pan(x) {
    this.start = clamp(this.start - (x / this.plot.width) * this.span, 0, this.extent - this.span);
    this.redraw();
  }

  /** @override @param {number} factor @param {number} x */
  zoom(factor, x) {
    const fixed = this.valueAt(x);
    this.span = clamp(this.span / factor, this.minSpan, this.extent);
    this.pan(x - this.xOf(fixed));
  }

  /** @param {number} value */
  reveal(value) {
    if (value < this.start || value >= this.start + this.span) this.pan(this.width / 2 - this.xOf(value));
  }

  /**
   * Clears the chart and draws its axis.
   * @param {CanvasRenderingContext2D} context
   * @param {(value: number) => string} label
   * @param {number} minStep
   */
  paintAxis(context, label, minStep) {
    context.fillStyle = palette.get("panel");
    context.fillRect(0, 0, this.width, this.height);
    context.font = `11px ${FONT}`;
    const step = Math.max(minStep, roundStep(this.span, Math.max(1, this.plot.width / 70)));
    for (let tick = Math.ceil(this.start / step); tick * step < this.start + this.span; tick++) {
      const x = Math.round(this.xOf(tick * step));
      context.fillStyle = palette.get("line");
      context.fillRect(x, CHART_TOP, 1, this.plot.height + 14);
      context.fillStyle = palette.get("muted");
      drawText(context, label(tick * step), x + 4, this.height - 10, this.width - x - 4 > 44 ? 80 : 0);
    }
  }
}

class Timeline extends Chart {
  /** @param {View} view */
  constructor(view) {
    const ran = view.step.nodes.filter((node) => node.time_us !== undefined);
    const bars = ran.map((node) => ({ node, start: node.start_us ?? 0, end: node.end_us ?? 0, row: 0 }));
    bars.sort((a, b) => a.start - b.start);
    const extent =
      Math.max(
        maxOf(bars, ({ end }) => end),
        view.step.report.profile?.step_us ?? 0,
      ) || 1;
    super(
      "timeline",
      view,
      bars.map(({ node }) => node),
      extent,
      2,
    );

    // The critical path has the first row to itself, so that its gaps show. The rest take the first free row.
    const ends = [Infinity];
    for (const bar of bars.filter(({ node }) => !node.critical)) {
      const free = ends.findIndex((end) => end <= bar.start);
      bar.row = free < 0 ? ends.length : free;
      ends[bar.row] = bar.end;
    }
    this.bars = bars;
    this.rows = ends.length;
  }

  /** @param {Timeline["bars"][number]} bar */
  rectangleOf({ start, end, row }) {
    const first = Math.min(28, this.plot.height / 2);
    const rowHeight = Math.min(22, (this.plot.height - first) / Math.max(1, this.rows - 1));
    const x = this.xOf(start);
    const y = CHART_TOP + (row ? first + (row - 1) * rowHeight : 0);
    return { x, y, width: Math.max(this.xOf(end) - x, 0.75), height: row ? rowHeight * 0.88 : first - 8 };
  }

  /** @override @param {CanvasRenderingContext2D} context */
  paint(context) {
    const { view } = this;
    const selected = new Set(view.selected?.nodes);
    this.paintAxis(context, (us) => `${format.count(us)} µs`, 0);
    /** @type {number[]} The last x drawn in each row. Of many unmarked slivers in one pixel, one is enough. */
    const drawn = [];
    for (const bar of this.bars) {
      const { x, y, width, height } = this.rectangleOf(bar);
      const { node } = bar;
      const standsOut = selected.has(node) || ((view.matches !== null || view.isolating) && !isDimmed(view, node));
      if (x > this.width || x + width < 0 || (width < 1 && x < drawn[bar.row] + 0.5 && !standsOut)) continue;
      drawn[bar.row] = x;
      context.globalAlpha = selected.has(node) ? 1 : isDimmed(view, node) ? 0.15 : selected.size ? 0.45 : 1;
      context.fillStyle = palette.get(view.step.passes[node.id]);
      context.fillRect(x, y, width > 3 ? width - 0.5 : width, height);
      if (node.critical) {
        context.fillStyle = palette.get("critical");
        context.fillRect(x, y + height + 1, width, 3);
      }
      if (selected.size === 1 && selected.has(node)) {
        context.strokeStyle = palette.get("ink");
        context.lineWidth = 1.5;
        context.strokeRect(x - 1, y - 1, width + 2, height + 2);
      }
      if (width > 36 && height > 12) {
        context.fillStyle = palette.get("panel");
        drawText(context, view.step.name(node), Math.max(x, 0) + 4, y + height / 2 + 1, width + Math.min(x, 0) - 8);
      }
    }
  }

  /** @param {number} x @param {number} y */
  barAt(x, y) {
    const within = (/** @type {number} */ slack) =>
      this.bars.find((bar) => {
        const box = this.rectangleOf(bar);
        return x >= box.x - slack && x <= box.x + box.width + slack && y >= box.y && y <= box.y + box.height + slack;
      });
    return within(0) ?? within(3);
  }

  /** @override @param {number} x @param {number} y */
  click(x, y) {
    const bar = this.barAt(x, y);
    if (bar) this.view.selectNode(bar.node.id);
  }

  /** @override @param {number} x @param {number} y */
  describe(x, y) {
    const bar = this.barAt(x, y);
    const { step } = this.view;
    if (!bar) return null;
    const when = `${format.time(bar.end - bar.start)}, from ${format.time(bar.start)}, in this replay`;
    return [step.fullName(bar.node), step.sizes(bar.node), when];
  }
}

/** Each buffer is a rectangle: its lifetime in launches along x, and its address range along y. */
class MemoryChart extends Chart {
  /** @param {View} view */
  constructor(view) {
    super("memory", view, view.step.nodes, view.step.nodes.length, 8);
    this.bytes = maxOf(view.step.report.memory, ({ offset, bytes }) => offset + bytes) || 1;
  }

  /** @param {number} bytes */
  yOf(bytes) {
    return CHART_TOP + this.plot.height * (1 - bytes / this.bytes);
  }

  /** @override @param {CanvasRenderingContext2D} context */
  paint(context) {
    const { view } = this;
    const { step } = view;
    const selected = new Set(view.selected?.nodes);
    this.paintAxis(context, (id) => `#${id}`, 1);
    for (const { first, last, offset, bytes } of step.report.memory) {
      // Whole pixels, because thousands of blended slivers would add up to a wrong colour.
      const x = Math.round(this.xOf(first));
      const y = Math.round(this.yOf(offset + bytes));
      const writer = step.nodes[first];
      const width = Math.round(this.xOf(last + 1)) - x;
      const height = Math.max(Math.round(this.yOf(offset)) - y, Number(selected.has(writer)));
      if (!width || !height || x > this.width || x + width < 0) continue;
      context.globalAlpha = selected.has(writer) ? 1 : isDimmed(view, writer) ? 0.12 : 0.45;
      context.fillStyle = palette.get(step.passes[first]);
      context.fillRect(x, y, width > 6 ? width - 1 : width, height > 3 ? height - 1 : height);
    }

    context.globalAlpha = 0.2;
    context.fillStyle = palette.get("selected");
    for (const { id } of selected) {
      const [left, right] = [id, id + 1].map((edge) => Math.round(this.xOf(edge)));
      const width = right - left;
      context.fillRect(left, CHART_TOP, selected.size > 1 ? width : Math.max(width, 3), this.plot.height);
    }

    // Draw only the highest level in each pixel, which keeps the line cheap and preserves its peaks.
    context.globalAlpha = 1;
    context.strokeStyle = palette.get("ink");
    context.lineWidth = 1.25;
    context.lineJoin = "round";
    context.beginPath();
    const stride = Math.ceil(this.span / this.plot.width);
    for (let id = Math.floor(this.start); id < this.start + this.span; id += stride) {
      const y = this.yOf(maxOf(step.live.slice(id, id + stride), (bytes) => bytes));
      context.lineTo(this.xOf(id), y);
      context.lineTo(this.xOf(id + stride), y);
    }
    context.stroke();
    context.fillStyle = palette.get("ink");
    context.beginPath();
    context.arc(this.xOf(step.peak + 0.5), this.yOf(step.live[step.peak]), 3.5, 0, 2 * Math.PI);
    context.fill();
  }

  /** @param {number} x */
  launchAt(x) {
    return clamp(Math.floor(this.valueAt(x)), 0, this.extent - 1);
  }

  /** @override @param {number} x */
  click(x) {
    this.view.selectNode(this.launchAt(x));
  }

  /** @override @param {number} x @param {number} y */
  describe(x, y) {
    const id = this.launchAt(x);
    const { step } = this.view;
    const block = step.liveAt(id).find(({ offset, bytes }) => y <= this.yOf(offset) && y >= this.yOf(offset + bytes));
    const held = block ? [`${block.what}: ${format.bytes(block.bytes)}, #${block.first} to #${block.last}`] : [];
    return [step.fullName(step.nodes[id]), `${format.bytes(step.live[id])} live`, ...held];
  }
}
