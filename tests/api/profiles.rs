//! Profiles and checks of whole steps. No test here depends on how long anything takes.

use refrain::inspect::{Check, Feeds, Format, Profiler};
use refrain::nn::{Layer, Linear};
use refrain::optim::{Optimizer, Sgd};
use refrain::{DType, Error, Graph, HostTensor, Init, Precision, Target};
use serde_json::Value;

use crate::support::engine;

fn made_up(g: &Graph) -> Feeds {
    let mut feeds = Feeds::new(g).unwrap();
    feeds.make_up().unwrap();
    feeds
}

#[test]
fn a_profile_times_every_launch_and_its_trace_has_no_overlap_on_a_track() {
    let g = Graph::load("graphs/mlp.rfn").unwrap();
    let profile = Profiler::new().steps(3).run(&engine(), &g, &made_up(&g)).unwrap();
    let report: Value = serde_json::from_str(&profile.render(Format::Json)).unwrap();
    let nodes = report["nodes"].as_array().unwrap();
    let number = |value: &Value, key: &str| value[key].as_f64().unwrap();
    let matmul = nodes.iter().find(|node| node["kind"] == "matmul").unwrap();
    let flops = 2.0 * 128.0 * 784.0 * 256.0;
    let bytes = 4.0 * (128.0 * 784.0 + 784.0 * 256.0 + 128.0 * 256.0);
    if matmul["title"].as_str().unwrap().contains("generated") {
        // It also adds the bias and stores the activation, beside the count of the labels.
        let fused = 128.0 * 256.0;
        let stored = 4.0 * (256.0 + 128.0 * 256.0);
        assert!((0.0..=256.0).contains(&(number(matmul, "flops") - flops - fused)), "{matmul}");
        assert!((0.0..=4096.0).contains(&(number(matmul, "bytes") - bytes - stored)), "{matmul}");
    } else {
        assert_eq!([number(matmul, "flops"), number(matmul, "bytes")], [flops, bytes]);
    }
    assert!(
        (number(matmul, "flops_per_s") * number(matmul, "time_us") / 1e6 / number(matmul, "flops") - 1.0).abs() < 1e-6
    );

    let critical: Vec<_> = nodes.iter().filter(|node| node["critical"] == true).collect();
    assert!(
        critical.windows(2).all(|pair| pair[1]["after"]
            .as_array()
            .unwrap()
            .iter()
            .any(|edge| edge["from"] == pair[0]["id"]))
    );
    let total = |nodes: &[&Value]| nodes.iter().map(|node| number(node, "time_us")).sum::<f64>();
    assert!((total(&critical) - number(&report["profile"], "critical_path_us")).abs() < 1e-6);
    assert!((total(&Vec::from_iter(nodes)) - number(&report["profile"], "busy_us")).abs() < 1e-6);
    assert!(profile.dropped_records() == 0 && profile.to_string().contains("#2 matmul"), "{profile}");

    let trace: Value = serde_json::from_str(&profile.trace()).unwrap();
    let slices: Vec<_> = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").collect();
    assert_eq!(slices.len(), nodes.len());
    for (i, slice) in slices.iter().enumerate() {
        let mut before = slices[..i].iter().filter(|other| other["tid"] == slice["tid"]);
        assert!(before.all(|other| number(other, "ts") + number(other, "dur") <= number(slice, "ts") + 1e-6));
    }
}

#[test]
fn a_profile_times_large_matmuls_whose_memsets_became_kernels() {
    let g = Graph::new();
    let engine = engine();
    let rows = if engine.device().target() == Target::Cpu { 4 } else { 16384 };
    let wide = Linear::new("wide", 384, 1536);
    let narrow = Linear::new("narrow", 1536, 384);
    let x = g.state("x", DType::F32, [rows, 384], Init::Zeros);
    let taken = g.scalar("taken", DType::Bool);
    let block = |x| g.with_precision(Precision::Bf16, || narrow.forward(wide.forward(x).gelu())).cast(DType::F32);
    Sgd::new(1e-3).minimize(block(block(x.get())).square().mean_all());
    g.when(taken, || x.set((0..4).fold(x.get(), |x, _| block(x))));
    let mut feeds = Feeds::new(&g).unwrap();
    feeds.feed("taken", &HostTensor::new(&[true], []).unwrap()).unwrap();
    let profile = Profiler::new().steps(2).run(&engine, &g, &feeds).unwrap();
    let report: Value = serde_json::from_str(&profile.render(Format::Json)).unwrap();
    assert!(report["nodes"].as_array().unwrap().iter().all(|launch| launch["time_us"].is_f64()), "{profile}");
}

#[test]
fn an_empty_graph_a_missing_feed_and_a_failed_launch_are_no_panic() {
    let empty = Graph::new();
    assert_eq!(Profiler::new().run(&engine(), &empty, &made_up(&empty)).unwrap().step_us(), 0.0);
    assert!(Check::new().run(&engine(), &empty, &made_up(&empty)).unwrap().mismatch().is_none());

    let g = Graph::new();
    let count = g.state("count", DType::I64, [], Init::Zeros);
    g.require(count.get().lt(g.scalar("limit", DType::I64)), "enough");
    count.set(count + 1);
    let none = Feeds::new(&g).unwrap();
    assert!(
        matches!(Profiler::new().run(&engine(), &g, &none), Err(Error::ScalarNotSet { at, .. }) if at.file() == file!())
    );
    assert!(matches!(Profiler::new().steps(0).run(&engine(), &g, &none), Err(Error::InvalidArgument { .. })));
    let profiled = engine();
    let checked = engine();
    assert!(Profiler::new().run(&profiled, &g, &made_up(&g)).unwrap_err().to_string().contains("enough"));
    assert!(matches!(Check::new().run(&checked, &g, &made_up(&g)), Err(Error::RequirementFailed { launch: 2, .. })));
    assert_eq!([profiled, checked].map(|engine| engine.read::<i64>("count").unwrap()), [[1]; 2]);
}

#[test]
fn the_saved_steps_agree_with_the_reference() {
    for name in ["mlp", "classify", "gan", "pinn", "lora", "model-average"] {
        let g = Graph::load(format!("graphs/{name}.rfn")).unwrap();
        let verdict = Check::new().run(&engine(), &g, &made_up(&g)).unwrap();
        let tally: Value = serde_json::from_str(&verdict.to_json()).unwrap();
        assert!(verdict.mismatch().is_none(), "{name}: {verdict}");
        assert!(
            1000 * tally["undecided_elements"].as_u64().unwrap() < tally["elements"].as_u64().unwrap(),
            "{name}: {verdict}"
        );
    }
}

#[test]
fn awkward_numbers_raise_no_false_alarm() {
    for lines in [
        "%x: f32[65536] = input; %c = exp %x; %d = mul %c, 1000; %y = rem %d, 1",
        "%x: f32[4096] = input; %c = exp %x; %d = mul %c, 1e6; %y = tan %d",
        "%x: f32[3] = param values=[1e8, 1, -1e8]; %s = sum %x axes=[0]; %f: f32[] = reshape %s; %c = lt 0.5, %f; %y: f32[] = gate %c, 3, 7",
        "%x: f32[3] = param values=[3e38, 3e38, -3e38]; %y = sum %x axes=[0]",
        "%a: f32[1, 2] = param value=1e30; %b: f32[2, 1] = param values=[1e30, -1e30]; %y = matmul %a, %b",
        "%i: i64[64] = input; %k: i64[] = scalar; %y = add %i, %k; %a = le 1, %y; fail_if %a index=%y bound=1",
    ] {
        let g = Graph::parse(&format!("rfn 1; {lines}; output \"y\" = %y; end").replace("; ", "\n")).unwrap();
        let verdict = Check::new().run(&engine(), &g, &made_up(&g)).unwrap();
        assert!(verdict.mismatch().is_none(), "{lines}: {verdict}");
    }
}
