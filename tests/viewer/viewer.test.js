import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { dirname } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { dump, large, reportOf, saved, withTimes, written } from "./pages.js";
import { boxes, browser, camera, details, drawn, find, labels, pixels, press, selection, visit } from "./visit.js";

/** @import { Page } from "./pages.js" */

/**
 * Each node is shown once, each box lies in its parent and clear of its siblings, and each edge is drawn and leads to a
 * later row.
 * @param {Page} page
 */
async function assertSoundLayout(page) {
  const faults = await page.evaluate(() => {
    const { boxes, links, shownAs } = viewer.graph.layout;
    const { nodes } = viewer.step;
    const faults = /** @type {string[]} */ ([]);
    const shown = boxes.flatMap((box) => (box.open ? [] : box.nodes));
    if (shown.length !== nodes.length || new Set(shown).size !== nodes.length)
      faults.push("nodes are lost or repeated");
    for (const box of boxes) {
      const parent = /** @type {Box} */ (box.parent);
      const right = box.x + box.width;
      const bottom = box.y + box.height;
      const inside =
        box.x >= parent.x &&
        box.y >= parent.y &&
        right <= parent.x + parent.width &&
        bottom <= parent.y + parent.height;
      if (!inside) faults.push(`#${box.nodes[0].id} leaves its parent`);
      const overlaps = (/** @type {Box} */ other) =>
        other !== box &&
        other.x < right &&
        other.y < bottom &&
        box.x < other.x + other.width &&
        box.y < other.y + other.height;
      if (parent.children.some(overlaps)) faults.push(`#${box.nodes[0].id} overlaps a sibling`);
      if (box.sources.some(({ row }) => !row || !box.row || row.index >= box.row.index)) {
        faults.push(`#${box.nodes[0].id} is not below what it needs`);
      }
    }
    const linked = new Set(links.map(({ from, to }) => `${from.nodes[0].id} ${to.nodes[0].id}`));
    for (const { id, after } of nodes) {
      for (const [from, to] of after.map(({ from }) => [shownAs[from], shownAs[id]])) {
        if (from !== to && !linked.has(`${from.nodes[0].id} ${to.nodes[0].id}`))
          faults.push(`an edge to #${id} is lost`);
      }
    }
    if (!links.every(({ points }) => points.every(Number.isFinite))) faults.push("an edge has no route");
    return faults.slice(0, 5);
  });
  assert.deepEqual(faults, []);
}

const mlp = dump(saved("mlp"), "plan");
const gpt = dump(saved("gpt-tiny"), "plan");

for (const file of readdirSync(dirname(saved("mlp"))).filter((file) => file.endsWith(".rfn"))) {
  for (const stage of /** @type {const} */ (["plan", "graph"])) {
    test(`the ${stage} of ${file} fits the window, and is laid out soundly however it is folded`, () =>
      visit(dump(saved(file.slice(0, -4)), stage), async (page) => {
        assert.ok((await boxes(page)).every(({ inWindow }) => inWindow));
        await assertSoundLayout(page);
        for (const key of ["u", "f"]) {
          await press(page, key);
          await assertSoundLayout(page);
        }
      }));
  }
}

test("a small plan opens unfolded, with every launch named", () =>
  visit(mlp, async (page) => {
    assert.equal((await boxes(page)).filter(({ id }) => id !== null).length, reportOf(mlp).nodes.length);
    const texts = await labels(page);
    for (const text of ["layers.0", "linear, relu", "∇ layers.2"]) assert.ok(texts.includes(text), text);
    // A long title is cut to its box.
    const hasSizes = texts.some((text) => text.startsWith("#3 matmul tf32 128×256×256"));
    assert.ok(hasSizes, texts.join(" | "));
  }));

test("repeated scopes fold into one series for each pass, beside an open example", () =>
  visit(dump(saved("rnn"), "plan"), async (page) => {
    assert.ok((await find(page, "time.0")).open);
    assert.equal((await find(page, "time.1 … 31")).pass, "forward");
    assert.equal((await find(page, "time.30 … 0")).pass, "backward");
    assert.ok((await camera(page)).scale > 0.7);
  }));

test("a scope that is entered twice gets a box for each visit", () => {
  const calls = ["shared", "shared", "other", "other", "shared", "shared"].flatMap((scope, id) => [
    `@ exp in "${scope}" at "a.rs":1`,
    `  %v${id + 1}: f32[4] = exp %v${id}`,
  ]);
  const graph = written("twice", ['@ input at "a.rs":1', "  %v0: f32[4] = input", ...calls, 'output "y" = %v6']);
  return visit(dump(graph, "graph"), async (page) => {
    const groups = (await boxes(page)).filter(({ id }) => id === null);
    assert.deepEqual(
      groups.map(({ name }) => name),
      ["shared", "other", "shared"],
    );
  });
});

test("the mouse unfolds, folds, pans and zooms", () =>
  visit(gpt, async (page) => {
    const folded = await find(page, "block 2");
    assert.equal(folded.open, false);
    await page.mouse.dblclick(folded.x + folded.width / 2, folded.y + 10);
    const open = await find(page, "block 2");
    assert.ok(open.open && open.inWindow);
    await page.mouse.click(open.x + 8, open.y + 8);
    assert.equal((await find(page, "block 2")).open, false);

    const before = await camera(page);
    await page.mouse.move(600, 100);
    await page.mouse.down();
    await page.mouse.move(650, 130, { steps: 3 });
    await page.mouse.up();
    const moved = await camera(page);
    assert.deepEqual([moved.x - before.x, moved.y - before.y].map(Math.round), [50, 30]);
    assert.equal(await selection(page), "block 2", "a drag is not a click");
    await page.mouse.wheel(0, -200);
    await page.waitForFunction((scale) => viewer.graph.scale > scale, moved.scale);
  }));

test("clicking a kernel shows its source, shapes, fused ops, source lines and why fusion stopped", () =>
  visit(mlp, async (page) => {
    const { nodes, kernels } = reportOf(mlp);
    const node = nodes.find(({ calls, stops }) => stops?.length && calls.some(({ call }) => call === "relu"));
    assert.ok(node?.kernel != null && node.stops);
    const box = await find(page, node.id);
    await page.mouse.click(box.x + 60, box.y + 10);
    const text = await details(page);
    for (const part of [
      "f32[128, 256]",
      "le select",
      "examples/models/mlp.rs:",
      node.stops[0].reason,
      "on the critical path",
    ]) {
      assert.ok(text.includes(part), part);
    }
    const shown = (await page.locator("#details pre").first().textContent()) ?? "";
    assert.ok(shown.includes(kernels[node.kernel].name) && kernels[node.kernel].source.endsWith(shown.slice(-500)));

    await page.reload();
    assert.equal(await selection(page), node.id, "the address keeps the selection");
    await page.getByRole("button", { name: node.stops[0].reason }).first().click();
    assert.equal(await selection(page), node.stops[0].from);
  }));

test("search finds nodes inside folded scopes, and visits them", () =>
  visit(gpt, async (page) => {
    const wanted = reportOf(gpt)
      .nodes.filter(({ scope, calls }) => scope[0] === "block 2" && calls.some(({ call }) => call === "gelu_tanh"))
      .map(({ id }) => id);
    const plain = await pixels(page, "graph");
    await press(page, "/");
    await page.keyboard.type('GELU "block 2"');
    assert.match(await page.innerText("#results"), new RegExp(`^${wanted.length} matches`, "i"));
    assert.notEqual(await pixels(page, "graph"), plain);
    for (const id of [...wanted, wanted[0]]) {
      await press(page, "Enter");
      assert.equal(await selection(page), id);
      assert.ok((await find(page, id)).inWindow);
    }
    await press(page, "Shift+Enter");
    assert.equal(await selection(page), wanted.at(-1));

    await page.fill("#search", "#7");
    await press(page, "Enter");
    assert.equal(await selection(page), 7);
    await page.fill("#search", "nothing(like[this");
    await press(page, "Enter");
    assert.match(await page.innerText("#results"), /^0 matches/i);
    await press(page, "Escape", "Escape");
    assert.ok(await page.isHidden("#results"));
    await press(page, "Escape");
    assert.equal(await selection(page), undefined);
  }));

test("the keyboard alone reaches every launch", () =>
  visit(mlp, async (page) => {
    await press(page, "f", "ArrowDown");
    const seen = new Set();
    for (let turn = 0; turn < 40; turn++) {
      seen.add(await selection(page));
      await press(page, "ArrowRight");
    }
    assert.ok(reportOf(mlp).nodes.every(({ id }) => seen.has(id)));
    assert.match((await page.textContent("#spoken")) ?? "", /^#\d+/);
  }));

test("keys fold, pan, zoom, open the help and reach the details", () =>
  visit(gpt, async (page) => {
    const first = await boxes(page);
    await press(page, "ArrowDown", "ArrowDown", "ArrowDown", "ArrowLeft");
    assert.equal(await selection(page), "block 0");
    await press(page, "ArrowLeft");
    assert.equal((await find(page, "block 0")).open, false);
    await press(page, "Enter");
    assert.equal((await find(page, "block 0")).open, true);

    const before = await camera(page);
    await press(page, "Shift+ArrowLeft");
    assert.ok((await camera(page)).x > before.x);
    await press(page, "+");
    assert.ok((await camera(page)).scale > before.scale);
    await press(page, "u", "r");
    assert.deepEqual(await boxes(page), first);

    await press(page, "?");
    assert.ok(await page.isVisible("#help"));
    await press(page, "Escape");
    assert.ok(await page.isHidden("#help"));
    await press(page, "d", "Tab", "Enter");
    assert.match(await details(page), /^The whole step/);
  }));

test("the critical path can be walked and isolated", () =>
  visit(mlp, async (page) => {
    const plain = await pixels(page, "graph");
    await press(page, "c");
    assert.equal(await page.getAttribute("#isolate", "aria-pressed"), "true");
    assert.notEqual(await pixels(page, "graph"), plain);
    const path = reportOf(mlp).nodes.filter(({ critical }) => critical);
    for (const { id } of path) {
      await press(page, "]");
      assert.equal(await selection(page), id);
    }
    await press(page, "[");
    assert.equal(await selection(page), path.at(-2)?.id);
    assert.equal(
      await page.evaluate(() => viewer.graph.layout.links.filter((link) => link.critical).length),
      path.length - 1,
    );
  }));

test("the theme follows the system until a key changes it for good", async () => {
  /** @param {Page} page */
  const shades = async (page) => {
    await drawn(page);
    return page.evaluate(() => {
      // Reading from the page's own canvases would make Chromium log advice.
      const reds = viewer.surfaces.map(({ canvas }) => {
        const copy = new OffscreenCanvas(1, 1).getContext("2d");
        copy?.drawImage(canvas, -3, -3);
        return copy?.getImageData(0, 0, 1, 1).data[0] ?? NaN;
      });
      reds.push(Number(/\d+/.exec(getComputedStyle(document.body).backgroundColor)));
      return [...new Set(reds.map((red) => (red > 128 ? "light" : "dark")))];
    });
  };
  await visit(
    mlp,
    async (page) => {
      assert.deepEqual(await shades(page), ["dark"]);
      await page.emulateMedia({ colorScheme: "light" });
      assert.deepEqual(await shades(page), ["light"]);
      await press(page, "t");
      assert.deepEqual(await shades(page), ["dark"]);
      await page.reload();
      assert.deepEqual(await shades(page), ["dark"]);
    },
    { colorScheme: "dark" },
  );
});

test("the memory chart agrees with the plan's peak, and selects launches", () =>
  visit(gpt, async (page) => {
    await press(page, "m");
    const peak = Number(await selection(page));
    const live = reportOf(gpt).memory.filter(({ first, last }) => first <= peak && peak <= last);
    assert.equal(
      live.reduce((total, { bytes }) => total + bytes, 0),
      reportOf(gpt).summary?.peak_live_bytes,
    );
    assert.match(await details(page), /Live meanwhile/i);
    await page.click("#memory", { position: { x: await page.evaluate(() => viewer.memory?.xOf(20.5) ?? 0), y: 40 } });
    assert.equal(await selection(page), 20);
    await press(page, "ArrowRight");
    assert.equal(await selection(page), 21);
    assert.ok(await page.isHidden("#timeline"));
  }));

test("a profile puts times on launches and scopes, and adds a timeline", () => {
  const path = withTimes(dump(saved("gpt-tiny"), "plan"));
  const { nodes, profile } = reportOf(path);
  return visit(path, async (page) => {
    assert.match(await page.innerText("header"), /a made-up GPU, median of 7 replays/);
    assert.ok((await details(page)).includes(`${profile?.step_us} µs`));
    assert.match(await details(page), /Time by launch\s+matmul/i);
    const block = nodes.filter(({ scope, pass }) => scope[0] === "block 2" && pass === "forward");
    const time = block.reduce((total, node) => total + (node.time_us ?? 0), 0);
    assert.equal((await find(page, "block 2")).time, time);
    assert.ok((await labels(page)).includes(`${time} µs`));

    const matmul = block.find(({ kind }) => kind === "matmul");
    const x = await page.evaluate((start) => viewer.timeline?.xOf(start + 5) ?? 0, matmul?.start_us ?? 0);
    await page.click("#timeline", { position: { x, y: 14 } });
    assert.equal(await selection(page), matmul?.id);
    assert.match(await details(page), /10 µs[^]*B\/s[^]*FLOP\/s/);
  });
});

test("conditional launches show their conditions, and that they did not run", () => {
  const path = withTimes(dump(saved("classify"), "plan"));
  return visit(path, async (page) => {
    assert.match(await details(page), /did not run/);
    await page.fill("#search", `#${reportOf(path).nodes.find(({ conditions }) => conditions?.length)?.id}`);
    await press(page, "Enter");
    assert.match(await details(page), /not run[^]*Runs only if[^]*bool\[\]/i);
  });
});

test("a recording shows statements, and no charts", () =>
  visit(dump(saved("mlp"), "graph"), async (page) => {
    await page.fill("#search", "matmul %x");
    await press(page, "Enter");
    assert.match(await details(page), /= matmul %x[^]*mlp\.rs:\d+[^]*Operands[^]*Used by/i);
    for (const id of ["#memory", "#timeline", "#isolate"]) assert.ok(await page.isHidden(id), id);
  }));

test("a plan for the CPU without source lines leaves both out", () =>
  visit(dump(saved("mlp"), "plan", "--target", "cpu", "--no-source-lines"), async (page) => {
    assert.doesNotMatch(await details(page), /source line/i);
    await page.fill("#search", "relu");
    await press(page, "Enter");
    assert.match(await details(page), /no generated source/);
    assert.doesNotMatch(await details(page), /\.rs|null|undefined|NaN/);
  }));

for (const stage of /** @type {const} */ (["plan", "graph"])) {
  test(`an empty ${stage} says so, and takes every key`, () =>
    visit(dump(written("empty", []), stage), async (page) => {
      await press(page, ..."ufrcem0+-][tgllpp", "ArrowDown", "ArrowRight", "ArrowLeft", "Enter", "/", "x", "Enter");
      assert.deepEqual(await labels(page), ["Nothing runs in this step."]);
      assert.doesNotMatch(await page.innerText("body"), /undefined|NaN/);
    }));

  test(`hostile names in a ${stage} stay text`, () => {
    // As a graph's file writes them, which is also how the page shows them, but for the quotes.
    const names = [
      '\\"é\\"\\n',
      "<img src=x onerror=alert(1)>",
      "<!--<script>",
      "\\u{202e}dlrow",
      "__proto__",
      "&amp; ${a} $&",
    ];
    const closing = "</script><script>alert(1)</script>";
    const calls = names.flatMap((name, id) => [
      `@ matmul in "${name}" at "${closing}${name}":1`,
      `  %v${id + 1}: f32[4, 4] = matmul %v${id}, %v${id} precision=tf32`,
    ]);
    const input = ['@ input at "a.rs":1', `  %v0: f32[4, 4] = input name="${closing}"`];
    const graph = written("<b>'é&", [...input, ...calls, `output "${closing}" = %v${names.length}`]);
    return visit(dump(graph, stage), async (page) => {
      assert.equal(await page.title(), "<b>'é&.rfn · Refrain");
      const texts = await labels(page);
      for (const text of ['"é"\\n', "<!--<script>", "\\u{202e}dlrow", "__proto__"])
        assert.ok(texts.includes(text), text);
      for (const name of names.map((name) => name.replaceAll('\\"', '"'))) {
        await page.fill("#search", `matmul ${name.replaceAll('"', " ")}`);
        assert.ok((await page.innerText("#results")).includes(name), name);
        await page.locator("#results .row", { hasText: name }).first().click();
        assert.ok((await details(page)).includes(`${closing}${name}:1`), name);
        assert.doesNotMatch(await page.innerText("body"), /\u202e/);
        assert.equal(await page.locator("script").count(), 2);
        assert.equal(await page.locator("img").count(), 0);
      }
    });
  });
}

test("the page's policy forbids fetching, and turning text into markup", async () => {
  const page = await browser.newPage({ offline: true });
  await page.goto(pathToFileURL(mlp).href);
  await assert.rejects(
    page.evaluate(() => fetch("data:,text").then(() => {})),
    /fetch/i,
  );
  await assert.rejects(
    page.evaluate(() => void (document.body.innerHTML = "<p>")),
    /TrustedHTML/,
  );
  await page.close();
});

test("a page is the same bytes, and the same picture, each time", async () => {
  const again = dump(saved("gpt-tiny"), "plan");
  assert.ok(readFileSync(again).equals(readFileSync(gpt)));
  /** @type {Set<string>} */
  const pictures = new Set();
  for (const path of [gpt, again]) await visit(path, async (page) => pictures.add(await pixels(page, "graph")));
  assert.equal(pictures.size, 1);
});

test("the graph follows the window's size", () =>
  visit(
    gpt,
    async (page) => {
      await page.setViewportSize({ width: 600, height: 800 });
      await drawn(page);
      assert.ok((await boxes(page)).every(({ inWindow }) => inWindow));
      assert.ok(await page.isVisible("#details"));
    },
    { deviceScaleFactor: 2 },
  ));

for (const [shape, stage] of /** @type {const} */ ([
  ["layers", "plan"],
  ["flat", "plan"],
  ["wide", "graph"],
])) {
  test(`10,000 nodes open folded, unfold and are found: ${shape}`, () => {
    const path = dump(large(shape), stage);
    const { length } = reportOf(path).nodes;
    assert.ok(length >= 10_000);
    return visit(path, async (page) => {
      const first = await boxes(page);
      assert.ok(first.length > 1 && first.length < 200 && first.every(({ inWindow }) => inWindow));
      await assertSoundLayout(page);
      await page.fill("#search", "large.rs:7777");
      await press(page, "Enter");
      assert.ok((await find(page, Number(await selection(page)))).inWindow);
      assert.match(await details(page), /large\.rs:7777/);
      await press(page, "Escape", "Escape", "u");
      assert.equal((await boxes(page)).filter(({ id }) => id !== null).length, length);
      await assertSoundLayout(page);
    });
  });
}
