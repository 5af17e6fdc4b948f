// Opens a page for a test, and reads what it shows.

import assert from "node:assert/strict";
import { after } from "node:test";
import { pathToFileURL } from "node:url";
import { WINDOW, launch } from "./pages.js";

/** @import { Page } from "./pages.js" */

export const browser = await launch();
after(() => browser.close());

/**
 * Uses a page, and fails if it logs anything, throws, opens a dialog or requests anything but itself.
 * @param {string} path
 * @param {(page: Page) => Promise<unknown>} use
 * @param {import("playwright-core").BrowserContextOptions} [options]
 */
export async function visit(path, use, options) {
  const page = await browser.newPage({ viewport: WINDOW, offline: true, ...options });
  const address = pathToFileURL(path).href;
  /** @type {string[]} */
  const faults = [];
  page.on("console", (message) => faults.push(message.text()));
  page.on("pageerror", (error) => faults.push(error.stack ?? error.message));
  page.on("dialog", (dialog) => faults.push(`dialog: ${dialog.message()}`) && dialog.dismiss());
  page.on("request", (request) => request.url().split("#")[0] === address || faults.push(request.url()));
  try {
    await page.goto(address);
    await drawn(page);
    await use(page);
    await drawn(page);
  } finally {
    await page.close();
    assert.deepEqual(faults, []);
  }
}

/** @param {Page} page */
export const drawn = (page) =>
  page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));
/** @param {Page} page */
export const details = (page) => page.innerText("#details");
/** @param {Page} page @returns {Promise<string | number | undefined>} The id of a node, or the name of a group. */
export const selection = (page) =>
  page.evaluate(() => (viewer.selected?.isGroup ? viewer.selected.name : viewer.selected?.nodes[0].id));
/** @param {Page} page */
export const camera = (page) =>
  page.evaluate(() => ({ x: viewer.graph.x, y: viewer.graph.y, scale: viewer.graph.scale }));

/** @param {Page} page @param {string[]} keys */
export async function press(page, ...keys) {
  for (const key of keys) await page.keyboard.press(key);
}

/**
 * The visible boxes, in the window's coordinates.
 * @param {Page} page
 */
export function boxes(page) {
  return page.evaluate(() => {
    const { graph } = viewer;
    const { top, left } = graph.canvas.getBoundingClientRect();
    return graph.layout.boxes.map((box) => {
      const { x, y, width, height } = graph.onScreen(box);
      const inWindow = x >= 0 && y >= 0 && x + width <= graph.width && y + height <= graph.height;
      const { name, pass, open, time } = box;
      const id = box.isGroup ? null : box.nodes[0].id;
      return { name, pass, open, time, id, size: box.nodes.length, x: x + left, y: y + top, width, inWindow };
    });
  });
}

/** @param {Page} page @param {string | number} which The name of a group, or the id of a node. */
export async function find(page, which) {
  const box = (await boxes(page)).find(({ id, name }) => (id ?? name) === which);
  assert.ok(box, `${which} is not shown`);
  return box;
}

/**
 * Every text that the graph draws in one frame.
 * @param {Page} page
 */
export function labels(page) {
  return page.evaluate(() => {
    const { context } = viewer.graph;
    const texts = /** @type {string[]} */ ([]);
    context.fillText = (text) => void texts.push(text);
    viewer.graph.draw();
    Reflect.deleteProperty(context, "fillText");
    return texts;
  });
}

/** @param {Page} page @param {string} id */
export async function pixels(page, id) {
  await drawn(page);
  return page.evaluate((id) => /** @type {HTMLCanvasElement} */ (byId(id)).toDataURL(), id);
}
