// Writes pages with the real command and opens them in Chromium, for the tests and the benchmark.

import { execFileSync } from "node:child_process";
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { gunzipSync } from "node:zlib";
import { chromium } from "playwright-core";

/** @typedef {import("playwright-core").Page} Page */

const ROOT = fileURLToPath(new URL("../..", import.meta.url));
const COMMAND = resolve(ROOT, process.env.REFRAIN_BIN ?? "target/debug/refrain");
const SCRATCH = mkdtempSync(join(tmpdir(), "refrain-viewer-"));
process.on("exit", () => rmSync(SCRATCH, { recursive: true, force: true }));
let pages = 0;

export const WINDOW = { width: 1440, height: 900 };

export function launch() {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const candidates = ["chromium", "chromium-browser", "google-chrome"].flatMap((name) =>
    folders.map((at) => join(at, name)),
  );
  const executablePath = process.env.CHROMIUM ?? candidates.find((path) => existsSync(path));
  if (!executablePath) throw new Error("Chromium is not on PATH; set CHROMIUM to its path");
  const quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"];
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--no-first-run", ...quiet] });
}

/** @param {string} name One of the graphs in `graphs/`. */
export function saved(name) {
  return join(ROOT, "graphs", `${name}.rfn`);
}

/**
 * Writes a graph, and returns its path.
 * @param {string} name
 * @param {string[]} lines
 */
export function written(name, lines) {
  const path = join(SCRATCH, `${name}.rfn`);
  writeFileSync(path, ["rfn 1", ...lines, "end", ""].join("\n"));
  return path;
}

/**
 * Returns the path of a graph's page.
 * @param {string} graph
 * @param {"graph" | "plan"} stage
 * @param {string[]} options
 */
export function dump(graph, stage, ...options) {
  const path = join(SCRATCH, `${pages++}.html`);
  execFileSync(COMMAND, ["dump", graph, "--stage", stage, ...options, "-o", path], { stdio: "pipe" });
  return path;
}

/**
 * Returns the path of a page with times that are measured, on the CPU unless there is a GPU.
 * @param {string} graph
 */
export function profile(graph) {
  const path = join(SCRATCH, `${pages++}.html`);
  execFileSync(COMMAND, ["profile", graph, "--steps", "5", "-o", path], { stdio: "pipe" });
  return path;
}

const DATA = /(?<=<script type="application\/json" id="report">).*?(?=<\/script>)/s;

/**
 * @param {string} page
 * @returns {StepReport}
 */
export function reportOf(page) {
  return JSON.parse(DATA.exec(readFileSync(page, "utf8"))?.[0] ?? "");
}

/**
 * Gives a plan's page made-up times, since real ones need a GPU. A matmul takes 10 µs and any other launch 2 µs, each
 * starts 1 µs after what it waits for, and conditional launches do not run.
 * @param {string} page
 */
export function withTimes(page) {
  const report = reportOf(page);
  const ends = report.nodes.map(() => 0);
  const profile = {
    device: "a made-up GPU",
    replays: 7,
    step_us: 0,
    critical_path_us: 0,
    busy_us: 0,
    dropped_records: 0,
  };
  for (const node of report.nodes) {
    ends[node.id] = node.after.reduce((latest, { from }) => Math.max(latest, ends[from] + 1), 0);
    if (node.conditions?.length) continue;
    const time = node.kind === "matmul" ? 10 : 2;
    const [bytes_per_s, flops_per_s] = [node.bytes, node.flops].map((work) => ((work ?? 0) / time) * 1e6);
    Object.assign(node, { time_us: time, floor_us: 1 + (node.id % 3) / 4, bytes_per_s, flops_per_s });
    Object.assign(node, { start_us: ends[node.id], end_us: ends[node.id] + time });
    profile.step_us = Math.max(profile.step_us, (ends[node.id] += time));
    profile.busy_us += time;
    if (node.critical) profile.critical_path_us += time;
  }
  return withReport(page, JSON.stringify({ ...report, profile }));
}

/** Returns the path of today's page around what `refrain profile graphs/gpt-tiny.rfn -o FILE.json` wrote on an H100. */
export function recorded() {
  const report = gunzipSync(readFileSync(new URL("gpt-tiny-h100.json.gz", import.meta.url)));
  return withReport(dump(saved("gpt-tiny"), "plan"), report.toString());
}

/** @param {string} page @param {string} json */
function withReport(page, json) {
  const html = readFileSync(page, "utf8").replace(DATA, () => json.replaceAll("<", "\\u003c"));
  writeFileSync(page, html);
  return page;
}

/**
 * A graph of at least 10,000 nodes at both stages. Its matmuls cannot be fused, and its second half reads the first
 * in reverse, as a backward pass does.
 * @param {"layers" | "flat" | "wide"} shape In 500 scopes, in one chain without a scope, or side by side in one.
 */
export function large(shape) {
  const lines = ['@ input at "large.rs":1', "  %v0: f32[8, 8] = input"];
  for (let id = 1; id < 10_000; id++) {
    const backward = shape !== "wide" && id >= 5000;
    const twin = backward ? 9999 - id : id;
    const scope = { layers: ` in "layer.${Math.floor(twin / 10)}"`, flat: "", wide: ' in "all"' }[shape];
    lines.push(`@ ${backward ? "gradient of " : ""}matmul${scope} at "large.rs":${id + 1}`);
    const left = shape === "wide" ? id >> 6 : id - 1;
    const right = shape === "wide" ? id & 63 : backward ? twin : 0;
    lines.push(`  %v${id}: f32[8, 8] = matmul %v${left}, %v${Math.min(right, id - 1)} precision=tf32`);
  }
  if (shape !== "wide") return written(shape, [...lines, 'output "last" = %v9999']);
  return written(shape, [...lines, ...Array.from({ length: 9999 }, (_, id) => `output "o${id}" = %v${id + 1}`)]);
}
