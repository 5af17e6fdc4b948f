// The questions that users bring to the viewer, each answered as they would go about it.

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { dirname } from "node:path";
import { test } from "node:test";
import { dump, profile, recorded, reportOf, saved, withTimes, written } from "./pages.js";
import { boxes, details, find, labels, press, selection, visit } from "./visit.js";

/** @import { Page } from "./pages.js" */

const mlp = dump(saved("mlp"), "plan");
const gpt = recorded();

/** @param {Page} page @param {string} list A selector. */
const listed = (page, list) =>
  page.$$eval(`${list} [data-node]`, (rows) => rows.map((row) => Number(row.getAttribute("data-node"))));

/** @param {Page} page @param {string} query */
async function search(page, query) {
  await page.fill("#search", query);
  return listed(page, "#results");
}

/** @param {Page} page @param {string} heading */
const sectionOf = (page, heading) => page.locator("#details div", { has: page.locator(`> h3:text-is("${heading}")`) });

for (const target of ["cpu", "sm_90"]) {
  test(`where memory peaks, in each plan for ${target}`, async () => {
    for (const file of readdirSync(dirname(saved("mlp"))).filter((file) => file.endsWith(".rfn"))) {
      const path = dump(saved(file.slice(0, -4)), "plan", "--target", target);
      const { summary, memory } = reportOf(path);
      await visit(path, async (page) => {
        const peak = await page.evaluate((bytes) => format.bytes(bytes), summary?.peak_live_bytes ?? NaN);
        assert.ok((await page.innerText("#memory-note")).startsWith(`at most ${peak} live`), file);
        await page.getByRole("button", { name: "The peak, at" }).click();
        const id = Number(await selection(page));
        // Buffers with one address hold one value at a time.
        const live = new Map(
          memory.filter(({ first, last }) => first <= id && id <= last).map((b) => [b.offset, b.bytes]),
        );
        const total = [...live.values()].reduce((all, bytes) => all + bytes, 0);
        assert.equal(total, summary?.peak_live_bytes, file);
      });
    }
  });
}

for (const [name, path] of Object.entries({ measured: profile(saved("mlp")), recorded: gpt })) {
  test(`the ${name} timeline is one real replay, in which no launch starts before what it waits for has ended`, () =>
    visit(path, async (page) => {
      const bars = await page.evaluate(() => viewer.timeline?.bars ?? []);
      const ends = new Map(bars.map(({ node, end }) => [node.id, end]));
      assert.ok(bars.length > 5);
      for (const { node, start } of bars) assert.ok(node.after.every(({ from }) => (ends.get(from) ?? 0) <= start));
      assert.equal(Math.max(...ends.values()), await page.evaluate(() => viewer.step.report.profile?.step_us));
    }));
}

test("the casts that the forward pass needs are marked as forward", () =>
  visit(gpt, async (page) => {
    const { nodes } = reportOf(gpt);
    const firstBackward = Math.min(...(await search(page, "backward")));
    const lastForward = Math.max(...(await search(page, "block 3 forward")));
    const needed = new Set([lastForward]);
    for (const { id, after } of nodes.toReversed()) if (needed.has(id)) after.forEach(({ from }) => needed.add(from));
    assert.ok(firstBackward > lastForward && [...needed].every((id) => nodes[id].pass !== "backward"));
  }));

test("matmuls count for the lines that record them", () =>
  visit(withTimes(dump(saved("mlp"), "plan")), async (page) => {
    assert.match(await details(page), /9 launches, which hold 8 matmuls/);
    const first = await sectionOf(page, "Time by source line").locator(".row").first().innerText();
    assert.match(first, /models\/mlp\.rs:\d+\s+[\d.]+ µs · [7-9]\d%/);
  }));

test("a launch lists its bias, and only the bytes of a slice that it reads", () => {
  const graph = written("slices", [
    "%x: f32[64, 512] = input",
    "%w: f32[32, 32] = param",
    "%b: f32[32] = param",
    "%part: f32[64, 32] = slice %x axis=1 start=64",
    "%product = matmul %part, %w",
    "%sum = add %product, %b",
    "%negated = neg %x",
    "%column: f32[64, 1] = slice %negated axis=1",
    'output "sum" = %sum',
    'output "column" = %column',
  ]);
  return visit(dump(graph, "plan", "--target", "cpu"), async (page) => {
    for (const [query, wanted] of /** @type {const} */ ([
      ["matmul", /matmul add[^]*"x" f32\[64, 512\]\s+8 KiB/],
      ["neg", /"x" f32\[64, 512\]\s+256 B/],
    ])) {
      await search(page, query);
      await press(page, "Enter");
      assert.match(await details(page), wanted);
    }
  });
});

test("which launches are slowest, move most, and are furthest from their floors", () =>
  visit(gpt, async (page) => {
    const { nodes } = reportOf(gpt);
    await page.getByRole("button", { name: "as a table" }).click();
    /** @type {(of: (node: StepNode) => number, sign: number) => Promise<void>} */
    const assertSorted = async (of, sign) => {
      const wanted = nodes.map(of).sort((a, b) => sign * (a - b));
      assert.deepEqual(
        (await listed(page, "#table")).map((id) => of(nodes[id])),
        wanted,
      );
    };
    await assertSorted(({ time_us = 0 }) => time_us, -1);
    assert.match(await page.innerText("#table tbody tr"), /\d µs[^]*\.rs:\d+/);
    await page.click("#table >> text=Over its floor");
    await assertSorted(({ time_us = 0, floor_us = 0 }) => Math.max(0, time_us - floor_us), -1);
    await page.click("#table >> text=Bytes");
    await press(page, "Enter");
    await assertSorted(({ bytes = 0 }) => bytes, 1);

    const found = await search(page, "block 2");
    assert.deepEqual(new Set(await listed(page, "#table")), new Set(found));
    assert.match(await page.innerText("#table tbody"), /block 2\/blocks\.2\.qkv\s+\S+gpt\.rs:\d+/);
    await page.click(`#table [data-node="${found[3]}"]`);
    assert.equal(await selection(page), found[3]);
  }));

test("how long each block takes", () =>
  visit(gpt, async (page) => {
    const own = reportOf(gpt).nodes.filter(({ scope }) => scope[0] === "block 2");
    const time = own.reduce((total, { time_us = 0 }) => total + time_us, 0);
    const shown = await page.evaluate((time) => format.time(time), time);
    assert.match(await sectionOf(page, "Time by block").innerText(), new RegExp(`block 2\\s+${shown}.*\\sforward`));
  }));

test("where a host scalar lives, and who reads it", () =>
  visit(mlp, async (page) => {
    const { nodes } = reportOf(mlp);
    const users = nodes.filter(({ reads }) => reads?.some(({ what }) => what.includes('"lr"'))).map(({ id }) => id);
    assert.deepEqual(await search(page, "lr"), [0, ...users]);
    await page.click('#results >> text=scalar "lr"');
    await page.reload();
    assert.match(await details(page), /256 to 260[^]*read by the memcpy node\s+#0 upload/i);
    assert.deepEqual(await listed(page, "#details"), [0, ...users]);
    await page.click(`#details [data-node="${users[1]}"]`);
    await sectionOf(page, "In the arena").getByRole("button", { name: '"lr"' }).click();
    assert.match(await page.innerText("#details h2"), /"lr"/);
  }));

for (const stage of /** @type {const} */ (["plan", "graph"])) {
  test(`from a value to its gradient and back, in the ${stage}`, () => {
    const path = dump(saved("mlp"), stage);
    const { nodes } = reportOf(path);
    return visit(path, async (page) => {
      const [first] = await search(page, "layers.1 matmul forward");
      await page.click(`#results [data-node="${first}"]`);
      await sectionOf(page, "Its gradient").locator(".row").first().click();
      const gradient = nodes[Number(await selection(page))];
      assert.deepEqual([gradient.pass, gradient.scope], ["backward", ["layers.1"]]);
      await press(page, "g");
      const value = nodes[Number(await selection(page))];
      assert.deepEqual([value.pass, value.scope], ["forward", ["layers.1"]]);
    });
  });
}

test("a line that runs twice has a gradient for each time", () => {
  const path = dump(saved("mlp"), "graph");
  return visit(path, async (page) => {
    const [backward, forward] = [await search(page, "relu backward"), await search(page, "relu forward")];
    await press(page, "Enter");
    const linked = await sectionOf(page, "Its gradient").locator("[data-node]").first().getAttribute("data-node");
    assert.equal(await selection(page), forward[0]);
    assert.ok(backward.slice(backward.length / 2).includes(Number(linked)));
  });
});

test("search takes whole words, shapes and numbers", () =>
  visit(gpt, async (page) => {
    const { nodes } = reportOf(gpt);
    const attention = nodes.filter(
      ({ scope, calls }) => scope[0] === "block 2" && calls.some(({ call }) => call === "attention"),
    );
    assert.deepEqual(
      await search(page, "block 2 attention"),
      attention.map(({ id }) => id),
    );
    assert.deepEqual(
      await search(page, "block 2 attent"),
      attention.map(({ id }) => id),
    );
    assert.deepEqual(await search(page, "ttention"), []);
    const byShape = await search(page, "[1024, 384]");
    assert.ok(byShape.length > 0 && byShape.length < 30);
    for (const shape of ["1024x384", "1024 × 384"]) assert.deepEqual(await search(page, shape), byShape);
    assert.equal((await search(page, "37"))[0], 37);
    await search(page, "#9999");
    assert.match(await page.innerText("#results"), /no launch #9999: the numbers go from 0 to \d+/);
    await page.getByRole("button", { name: "Clear" }).click();
    assert.ok((await page.isHidden("#results")) && (await page.evaluate(() => viewer.matches === null)));
  }));

test("why two launches are not one, and what would change that", () => {
  const graph = written("axes", [
    "%x: f32[256, 256] = input",
    "%y = exp %x",
    "%rows = sum %y axes=[1]",
    "%scaled = div %y, %rows",
    "%columns = sum %scaled axes=[0]",
    'output "columns" = %columns',
  ]);
  return visit(dump(graph, "plan"), async (page) => {
    await search(page, "column");
    await press(page, "Enter");
    const sentence = /#\d is not fused with #\d: #\d loops over the rows.*\s+Reductions fuse if[^]*Fused ops/i;
    assert.match(await details(page), sentence);
  });
});

test("a kernel's source opens on its own code", () =>
  visit(mlp, async (page) => {
    await search(page, "#3");
    await press(page, "Enter");
    assert.match(await page.locator("#details pre").first().innerText(), /^(.*\n){0,8}.*M = 128, N = 256, K = 256/);
    await page.click("text=of templates that it uses");
    await page.locator("#details details pre").waitFor();
  }));

test("what a loop runs in each trip", () => {
  const graph = written("loop", [
    "%first: f32[8, 16] = input",
    "%w: f32[16, 16] = param",
    "%trip = loop trips=37",
    "%h = loop_carry %trip, %first",
    "%product = matmul %h, %w precision=tf32",
    "%next = tanh %product",
    "%end = loop_end %trip, %h, %next",
    "%last = loop_last %end, %h",
    'output "last" = %last',
  ]);
  return visit(dump(graph, "plan"), async (page) => {
    await search(page, "loop matmul");
    await press(page, "Enter");
    await sectionOf(page, "In each trip").locator("summary", { hasText: "matmul" }).first().click();
    assert.match(await page.locator("#details .trip pre").first().innerText(), /__global__/);
  });
});

test("Back returns to the selection before, and each has an address", () =>
  visit(gpt, async (page) => {
    const backward = (await boxes(page)).find(({ name, pass }) => name === "block 2" && pass === "backward");
    assert.ok(backward);
    for (const { x, y } of [await find(page, 4), backward, await find(page, 7)]) await page.mouse.click(x + 60, y + 10);
    await page.goBack();
    await page.locator("#details h2", { hasText: /^block 2$/ }).waitFor();
    await page.reload();
    assert.match(page.url(), /#scope=block\+2&visit=2$/);
    assert.match(await details(page), /block 2[^]*backward/);
    for (const heading of [/^#4 /, /^The whole step/]) {
      await page.goBack();
      await page.locator("#details h2", { hasText: heading }).waitFor();
    }
    for (const [address, words] of [
      ["#9999", "no launch #9999"],
      ["#scope=<b>%", 'scope "<b>%"'],
    ]) {
      await page.goto(page.url().split("#")[0] + address);
      await page.locator("#details .warning", { hasText: words }).waitFor();
    }
  }));

for (const viewport of [
  { width: 1280, height: 720 },
  { width: 800, height: 600 },
]) {
  test(`at ${viewport.width} x ${viewport.height} the graph has room, and its boxes their numbers and times`, () =>
    visit(
      gpt,
      async (page) => {
        const graph = await page.locator("#graph").boundingBox();
        assert.ok(graph && graph.width > 0.6 * viewport.width && graph.height > 0.6 * viewport.height);
        const texts = await labels(page);
        const all = await boxes(page);
        assert.equal(texts.filter((text) => text.endsWith(" µs")).length, all.length);
        for (const { id } of all) assert.ok(id === null || texts.some((text) => text.startsWith(`#${id} `)), `#${id}`);
      },
      { viewport },
    ));
}
