// How long the viewer takes to open 10,000 nodes, and to draw a frame while they are dragged. See docs/viewer.md.

import { statSync } from "node:fs";
import { cpus } from "node:os";
import { pathToFileURL } from "node:url";
import { WINDOW, dump, large, launch, withTimes } from "../tests/viewer/pages.js";

const OPENINGS = 5;
const FRAMES = 120;
/** Besides the one that fits, the smallest scales at which the viewer draws outlines, names, and everything. */
const SCALES = [0.16, 0.3, 0.62];

/** @param {number[]} values @param {number} share */
const quantile = (values, share) => values.toSorted((a, b) => a - b)[Math.floor(share * (values.length - 1))];

/**
 * The intervals between frames, in ms, while the graph moves in a circle.
 * @param {import("../tests/viewer/pages.js").Page} page
 * @param {number | null} scale
 */
function drag(page, scale) {
  return page.evaluate(
    async ({ scale, frames }) => {
      const { graph } = viewer;
      graph.fit();
      if (scale) graph.zoom((1.001 * scale) / graph.scale, graph.width / 2, graph.height / 2);
      /** @type {number[]} */
      const times = [];
      for (let frame = 0; frame <= frames; frame++) {
        graph.pan(12 * Math.cos(frame / 20), 12 * Math.sin(frame / 20));
        await new Promise(requestAnimationFrame);
        times.push(performance.now());
      }
      return times.slice(1).map((time, frame) => time - times[frame]);
    },
    { scale, frames: FRAMES },
  );
}

const browser = await launch();
console.log(
  `Chromium ${browser.version()}, no GPU, ${WINDOW.width} x ${WINDOW.height}, ${cpus().length} x ${cpus()[0].model}`,
);
console.log("Times are in ms. A frame is the median / 95th percentile interval; 16.7 is the display's rate.\n");
const columns = [
  "Graph",
  "Nodes",
  "Page",
  "Open",
  "Unfold all",
  "Frame, all in view",
  ...SCALES.map((scale) => `at ${scale}`),
];
console.log(`| ${columns.join(" | ")} |\n|${"---|".repeat(columns.length)}`);

for (const shape of /** @type {const} */ (["layers", "flat", "wide"])) {
  const path = shape === "wide" ? dump(large(shape), "graph") : withTimes(dump(large(shape), "plan"));
  const openings = [];
  let page = await browser.newPage();
  for (let turn = 0; turn < OPENINGS; turn++) {
    await page.close();
    page = await browser.newPage({ viewport: WINDOW });
    await page.goto(pathToFileURL(path).href);
    // From the start of the navigation until a frame has been drawn.
    openings.push(
      await page.evaluate(async () => {
        for (let frame = 0; frame < 2; frame++) await new Promise(requestAnimationFrame);
        return performance.now();
      }),
    );
  }
  const unfolding = await page.evaluate(async () => {
    const start = performance.now();
    viewer.foldAll(true);
    for (let frame = 0; frame < 2; frame++) await new Promise(requestAnimationFrame);
    return performance.now() - start;
  });
  const nodes = await page.evaluate(() => format.count(viewer.step.nodes.length));
  const cells = [
    shape,
    nodes,
    `${(statSync(path).size / 1e6).toFixed(1)} MB`,
    quantile(openings, 0.5).toFixed(0),
    unfolding.toFixed(0),
  ];
  for (const scale of [null, ...SCALES]) {
    const intervals = await drag(page, scale);
    cells.push([0.5, 0.95].map((share) => quantile(intervals, share).toFixed(1)).join(" / "));
  }
  console.log(`| ${cells.join(" | ")} |`);
  await page.close();
}
await browser.close();
