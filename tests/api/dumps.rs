//! Dumps are readable, repeatable, and safe for any name.

use std::io::Write;
use std::process::{Command, Stdio};

use refrain::inspect::{Diff, Dump, Format, Stage};
use refrain::nn::{Layer, Linear};
use refrain::optim::{Optimizer, Sgd};
use refrain::{DType, Error, Graph, Init, Target, Tensor};
use serde_json::Value;

use crate::support::{engine, skip};

pub const HOSTILE: &str = "fc\"1<{é}>\\\n*/ &lt; </script>\0\u{1b}";

pub fn hostile_graph() -> (Graph, u32) {
    let g = Graph::new();
    let y = Linear::new(HOSTILE, 3, 2).forward(g.input(HOSTILE, DType::F32, [4, 3]));
    let line = line!() - 1;
    Sgd::new(g.scalar("lr", DType::F32)).minimize((y * 0.5).sum_all());
    g.output(HOSTILE, y);
    (g, line)
}

#[test]
fn h22_a_dump_gives_each_op_its_shape_scope_and_line() {
    let (g, line) = hostile_graph();
    let ops = Dump::new(Stage::Graph).render(&g).unwrap();
    let origin = format!("linear in {HOSTILE:?} at {:?}:{line}", file!());
    for part in [
        &format!("@ {origin}"),
        &format!("@ gradient of {origin}"),
        "f32[4, 2] = matmul %",
        "%lr: f32[] = scalar",
        ", 0.5\n",
    ] {
        assert!(ops.contains(part), "{part} is not in\n{ops}");
    }
    let nodes = json(Stage::Graph, &g)["nodes"].as_array().unwrap().clone();
    let given = |part: &str| {
        nodes.iter().find(|node| node["title"].as_str().unwrap().ends_with(part)).unwrap()["given"].clone()
    };
    assert_eq!(
        [given("= scalar"), given(", 0.5"), given("order=[1, 0]")],
        ["per launch".into(), "constant".into(), Value::Null]
    );
    let plan = Dump::new(Stage::Plan).render(&g).unwrap();
    assert!(plan.contains(&format!("linear in {HOSTILE:?} at {}:{line}: matmul", file!())), "{plan}");
}

fn json(stage: Stage, g: &Graph) -> Value {
    serde_json::from_str(&Dump::new(stage).format(Format::Json).render(g).unwrap()).unwrap()
}

#[test]
fn casts_that_the_forward_pass_needs_belong_to_it() {
    let g = Graph::new();
    let weights = ["a", "b"].map(|name| g.input(name, DType::F32, [64, 64]));
    let narrow = weights.map(|weight| weight.cast(DType::BF16));
    // The first gradient needs nothing of the forward pass, so it shares the casts' launch.
    let loss = (narrow[0].matmul(narrow[1]).cast(DType::F32).sum(0) * g.input("c", DType::F32, [64]).exp()).sum_all();
    g.output("loss", loss);
    g.output("gradient", loss.grad(weights[0]));
    let plan = json(Stage::Plan, &g);
    let nodes = plan["nodes"].as_array().unwrap();
    let casts = Vec::from_iter(nodes.iter().filter(|node| node["reads"].to_string().contains(r#"input \"a\""#)));
    assert!(!casts.is_empty() && casts.iter().all(|node| node["pass"] == "forward"), "{casts:?}");
}

#[test]
fn a_plan_says_why_fusion_stopped() {
    fn stops(function: impl for<'g> Fn(Tensor<'g>) -> Tensor<'g>) -> String {
        let g = Graph::new();
        g.output("y", function(g.input("x", DType::F32, [600, 600])));
        let plan = json(Stage::Plan, &g);
        let stops = plan["nodes"].as_array().unwrap().iter().flat_map(|node| node["stops"].as_array().unwrap());
        stops.map(|stop| stop["reason"].to_string()).collect()
    }
    let long = |x: Tensor<'_>| x.graph().state("s", DType::F32, [], Init::Zeros).set(x.sum_all());
    for (reasons, expected) in [
        (stops(|x| x.exp().matmul(x)), "a matmul is a library call"),
        (
            stops(|x| x.graph().with_precision(refrain::Precision::Tf32, || x.exp().matmul(x.narrow(1, 0, 8)))),
            "#1 starts with a matmul",
        ),
        (stops(|x| x.exp().cumsum(0)), "a running sum"),
        (stops(|x| x.graph().concat(&[x.exp(), x], 0).sin()), "a concat lies between them"),
        (
            stops(|x| x.softmax(1).sum(0)),
            "#0 loops over the rows of 600 x 600, and #1 over the columns of 8 x 75 x 600",
        ),
        (stops(|x| x - x.sum_keepdim(1).flip(0)), "reads elements that other threads"),
        (stops(|x| (0..9).fold(x, |x, _| x - x.mean_keepdim(1))), "too many values, buffers or reductions"),
        (stops(|x| (x - x.sum_keepdim(1)).matmul(x) * x.sum_keepdim(1)), "also needs later work"),
        (
            stops(|x| (x.graph().when(x.sum_all().gt(0), || x.graph().output("z", x.sum(1))), x).1),
            "different `when` conditions",
        ),
        (stops(|x| (long(x), x).1), "variables change only at the end"),
    ] {
        assert!(reasons.contains(expected), "{expected} is not in {reasons}");
    }
}

#[test]
fn a_plan_gives_the_reasons_of_its_edges_its_memory_and_its_arena() {
    let g = Graph::new();
    let w = g.param("w", DType::F32, [64, 64], Init::Zeros);
    let x = g.input("x", DType::F32, [128, 64]);
    let table = g.data("table", DType::F32, [4], Init::Zeros);
    g.output("row", table.get().index_select(0, g.input("row", DType::I64, [])));
    g.output("y", (0..3).fold(x, |x, _| x.matmul(w).tanh()));
    w.set(w * g.scalar("decay", DType::F32));
    let text = Dump::new(Stage::Plan).render(&g).unwrap();
    for part in [
        ": reads tanh f32[128, 64]",
        ": updates param \"w\" f32[64, 64], which that reads first",
        ": needs the outcome of its checks",
        "scalar \"decay\" f32[], read by the memcpy node #0",
        "input \"x\" f32[128, 64], read by the copy stream",
        "output \"row\" f32[], written by #",
    ] {
        assert!(text.contains(part), "{part} is not in\n{text}");
    }
    let branches = Graph::new();
    let x = branches.input("x", DType::F32, [128, 128]);
    branches.output("y", x.matmul(x).matmul(x).sum_all() + x.exp().matmul(x).sum_all());
    assert!(Dump::new(Stage::Plan).target(Target::Cpu).render(&branches).unwrap().contains(": reuses the bytes of "));

    // No two buffers that are live together share a byte, unless a launch writes one over the other.
    for (_, g) in crate::saved_graphs::all() {
        let plan = json(Stage::Plan, &g);
        let number = |block: &Value, key: &str| block[key].as_u64().unwrap();
        let blocks: Vec<_> = plan["memory"]
            .as_array()
            .unwrap()
            .iter()
            .map(|block| ["offset", "bytes", "first", "last"].map(|key| number(block, key)))
            .collect();
        for (i, &[offset, bytes, first, _]) in blocks.iter().enumerate() {
            assert!(offset + bytes <= number(&plan["summary"], "workspace_bytes"));
            assert!(blocks[..i].iter().all(|&[start, size, _, last]| {
                last < first
                    || start + size <= offset
                    || offset + bytes <= start
                    || [start, size, last] == [offset, bytes, first]
            }));
        }
    }
}

/// The SVG that Graphviz makes, unless it is not installed.
pub fn graphviz(dot: &str) -> Option<String> {
    // Long edges make the full layout of a large graph take minutes.
    let engine = if dot.lines().count() > 1000 { "-Kosage" } else { "-Kdot" };
    let Ok(mut child) = Command::new("dot")
        .args([engine, "-Tsvg"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
    else {
        assert!(std::env::var_os("CI").is_none(), "CI installs Graphviz");
        skip("rendering DOT, since Graphviz is not installed");
        return None;
    };
    child.stdin.take().unwrap().write_all(dot.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(String::from_utf8(output.stdout).unwrap())
}

#[test]
fn graphviz_renders_every_saved_graph() {
    for (name, g) in crate::saved_graphs::all() {
        for stage in [Stage::Graph, Stage::Plan] {
            let Some(svg) = graphviz(&Dump::new(stage).format(Format::Dot).render(&g).unwrap()) else { return };
            assert_eq!(
                svg.matches("class=\"node\"").count(),
                json(stage, &g)["nodes"].as_array().unwrap().len(),
                "{name}"
            );
        }
    }
}

#[test]
fn a_graph_of_100_000_ops_overflows_no_stack() {
    let deep = || {
        let g = Graph::new();
        let layer = Linear::new("fc", 4, 4);
        let y = (0..4400).fold(g.input("x", DType::F32, [2, 4]), |x, i| {
            g.scope(format!("layer {i}"), || x + layer.forward(x).sin().cos().tanh())
        });
        Sgd::new(0.1).minimize(y.sum_all());
        let text = Dump::new(Stage::Graph).render(&g).unwrap();
        assert!(text.lines().filter(|line| line.starts_with("  %")).count() > 100_000);
        let parsed = Graph::parse(&text).unwrap();
        assert!(Dump::new(Stage::Plan).format(Format::Html).render(&parsed).unwrap().contains("layer 3999"));
        assert!(Diff::new(Stage::Graph).between(&g, &parsed).unwrap().is_empty());
    };
    std::thread::Builder::new().stack_size(1 << 20).spawn(deep).unwrap().join().unwrap();
}

#[test]
fn names_stay_text() {
    let (g, _) = hostile_graph();
    let kernels = Dump::new(Stage::Kernels).render(&g).unwrap();
    assert!(kernels.contains("__global__") && kernels.is_ascii() && !kernels.contains("lr"));
    assert!(matches!(Dump::new(Stage::Kernels).target(Target::Cpu).render(&g), Err(Error::InvalidArgument { .. })));
    let mut step = engine().capture(&g).unwrap();
    step.set("lr", 0.1).and_then(|()| step.feed(HOSTILE, &[0.0_f32; 12])).unwrap();
    assert_eq!(step.replay().unwrap().vec::<f32>(HOSTILE).unwrap().len(), 8);

    for stage in [Stage::Graph, Stage::Plan] {
        let [text, dot, html] = [Format::Text, Format::Dot, Format::Html]
            .map(|format| Dump::new(stage).format(format).title(HOSTILE).render(&g).unwrap());
        assert!((text + &dot + &html).chars().all(|character| character == '\n' || !character.is_control()));
        assert!(!html.contains("&lt; </script>"));
        assert!(json(stage, &g)["nodes"].as_array().unwrap().iter().any(|node| node["scope"][0] == "fc\"1<{é}>\\\n*"));
        let Some(svg) = graphviz(&dot) else { continue };
        assert!(svg.contains(r"fc\&quot;1&lt;{é}&gt;\\\n*/ &amp;lt; &lt;/script&gt;\0\u{1b}"), "{svg}");
    }
}
