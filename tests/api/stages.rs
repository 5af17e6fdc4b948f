//! The dumps between a recording and its plan, and plans for other GPUs than the H100.

use refrain::inspect::{Diff, Dump, Format, Stage};
use refrain::{DType, Error, Graph, Init, Precision, Target};
use serde_json::Value;

use crate::dumps::{HOSTILE, hostile_graph};
use crate::support::{engine, figure};

fn scaled(scale: f64, is_wasteful: bool) -> Graph {
    let g = Graph::new();
    let x = g.input("x", DType::F32, [64, 1000]);
    let x = if is_wasteful { g.scope("waste", || (x * 1).t().t()) } else { x };
    g.output("y", (x * scale).softmax(1));
    g
}

fn json(dump: Dump, g: &Graph) -> Value {
    serde_json::from_str(&dump.format(Format::Json).render(g).unwrap()).unwrap()
}

#[test]
fn the_simplified_graph_comes_with_the_rules_that_fired() {
    let g = scaled(0.5, true);
    let text = Dump::new(Stage::Simplified).render(&g).unwrap();
    let rule = text.lines().find(|line| line.contains("neutral-element")).unwrap();
    assert!(rule.contains(&format!("mul in \"waste\" at {}:", file!())), "{text}");
    assert!(text.contains(" = exp ") && !text.contains(" = permute "), "{text}");

    let report = json(Dump::new(Stage::Simplified), &g);
    let merged = report["rules"].as_array().unwrap().iter().find(|rule| rule["rule"] == "merge-views").unwrap();
    assert_eq!(merged["pass"], "simplify");
    assert!(
        report["nodes"].as_array().unwrap().len()
            < json(Dump::new(Stage::Graph), &g)["nodes"].as_array().unwrap().len()
    );
}

#[test]
fn a_diff_of_simplified_graphs_shows_only_what_the_compiler_keeps() {
    let differs = |stage, other: &Graph| !Diff::new(stage).between(&scaled(0.5, false), other).unwrap().is_empty();
    assert!(differs(Stage::Graph, &scaled(0.5, true)));
    assert!(!differs(Stage::Simplified, &scaled(0.5, true)));
    assert!(differs(Stage::Simplified, &scaled(0.25, true)));
}

#[test]
fn names_stay_text_in_the_compilers_dumps() {
    let (g, _) = hostile_graph();
    for stage in [Stage::Simplified, Stage::Passes] {
        let text = Dump::new(stage).render(&g).unwrap();
        assert!(text.contains(&format!("{HOSTILE:?}")));
        assert!(text.chars().all(|character| character == '\n' || !character.is_control()), "{text}");
    }
    assert!(!Dump::new(Stage::Simplified).format(Format::Html).render(&g).unwrap().contains("&lt; </script>"));
    assert!(matches!(Dump::new(Stage::Passes).format(Format::Json).render(&g), Err(Error::InvalidArgument { .. })));
}

#[test]
fn a_kernel_names_the_files_that_wrote_it() {
    let generators = json(Dump::new(Stage::Plan), &scaled(0.5, false))["kernels"][0]["generators"].clone();
    assert_eq!(generators[0], "src/codegen/fused/reduction.rs");
    assert!(generators.as_array().unwrap().iter().all(|file| std::fs::exists(file.as_str().unwrap()).unwrap()));
}

#[test]
fn a_launch_names_the_passes_that_fused_it() {
    let plan = Dump::new(Stage::Plan).render(&Graph::load("graphs/mlp.rfn").unwrap()).unwrap();
    let launch = |title: &str| plan.split("\n\n").find(|launch| launch.contains(title)).unwrap();
    assert!(launch(", then row 128 x 10").contains("  passes  fuse, row-fusion\n"), "{plan}");
    assert!(launch("; row 1 x 128").contains("horizontal-fusion\n"), "{plan}");
}

#[test]
fn a_gpu_with_fewer_multiprocessors_gets_fewer_blocks() {
    let g = Graph::new();
    let w = g.param("w", DType::F32, [256, 256], Init::Zeros);
    g.output("y", g.with_precision(Precision::Tf32, || g.input("x", DType::F32, [512, 256]).matmul(w)));
    let blocks =
        |capability| json(Dump::new(Stage::Plan).target(Target::Sm(capability)), &g)["kernels"][0]["blocks"].as_u64();
    // An Orin has 16 multiprocessors, and an H100 has 132.
    assert!(blocks(87).unwrap() < blocks(90).unwrap());
}

#[test]
fn a_dump_for_a_device_is_for_its_target() {
    let engine = engine();
    let plan = Dump::new(Stage::Plan).device(engine.device()).render(&scaled(0.5, false)).unwrap();
    assert!(plan.starts_with(&format!("plan for {}:", engine.device().target())), "{plan}");
    assert_eq!(figure(&plan, "launches"), 1);
}
