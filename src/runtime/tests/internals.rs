//! The halves of the replay hazards that only show from inside. `tests/api/hazards.rs` has the rest.

use super::{engine, shuffled};
use crate::base::{DType, Error};
use crate::compile::plan;
use crate::graph::{Graph, Init};
use crate::nn::{Layer, Linear};
use crate::optim::{Optimizer, Sgd};
use crate::runtime::Step;

fn copy_sources(step: &Step) -> Vec<Vec<std::ops::Range<usize>>> {
    step.ring.frames.iter().map(|frame| frame.executable.copy_sources()).collect()
}

#[test]
fn h2_copy_nodes_read_the_arena_and_never_move() {
    let engine = engine();
    let g = Graph::new();
    let scale = g.scalar("a", DType::F32) * g.scalar("b", DType::I64) * g.scalar("c", DType::F64);
    g.output("y", g.input("x", DType::F32, [3]) * scale);
    let mut step = engine.capture(&g).unwrap();
    let (sources, chunks) = (copy_sources(&step), engine.0.arena.addresses());

    let slots: Vec<_> = (0..10_000).map(|_| engine.pinned::<f32>([]).unwrap()).collect();
    assert!(engine.0.arena.addresses().len() > chunks.len(), "the arena has grown");
    for i in 0..10_u8 {
        ["a", "b", "c"].iter().for_each(|name| step.set(name, i).unwrap());
        step.feed("x", &[1.0_f32; 3]).unwrap();
        assert_eq!(step.replay().unwrap().vec::<f32>("y").unwrap(), [f32::from(i).powi(3); 3]);
    }
    drop(slots);

    assert_eq!(copy_sources(&step), sources);
    assert_eq!(engine.0.arena.addresses(), chunks, "chunks go with their last slot");
    for (frame, own) in sources.iter().enumerate() {
        let [bytes] = &own[..] else { panic!("all scalars go up in one node, not {own:?}") };
        assert!(chunks.iter().any(|chunk| chunk.start <= bytes.start && bytes.end <= chunk.end));
        assert!(sources[..frame].iter().all(|other| other[0].end <= bytes.start || bytes.end <= other[0].start));
    }
}

#[test]
fn h23_a_late_check_stops_every_commit_in_any_order() {
    let g = Graph::new();
    let layers: Vec<_> = (0..3).map(|i| Linear::new(format!("layer{i}"), 4, 4).init(Init::Constant(0.25))).collect();
    let x = g.input("x", DType::F32, [2, 4]);
    // Only the gradient of `first`, which the backward pass reaches last, is infinite at `x = 0`.
    let first = g.param("first", DType::F32, [4], Init::Zeros);
    let loss = layers.iter().fold((x + first).sqrt(), |x, layer| layer.forward(x).tanh()).sum_all();
    let grads = loss.param_grads();
    g.require_finite(grads.get(first).unwrap());
    Sgd::new(0.01).momentum(0.9).apply(grads);

    let trace = g.trace().unwrap();
    for seed in 0..16 {
        let engine = engine();
        let plan = plan(&trace, engine.device().target());
        let order = shuffled(&plan, seed);
        let mut step = engine.build(plan, Some(&order)).unwrap();
        let state = || {
            trace.variables.iter().map(|variable| engine.read::<f32>(&variable.port.name).unwrap()).collect::<Vec<_>>()
        };
        let before = state();
        step.feed("x", &[0.0_f32; 8]).unwrap();
        assert!(matches!(step.replay().unwrap().wait(), Err(Error::NotFinite { .. })));
        assert_eq!(state(), before);
        step.feed("x", &[1.0_f32; 8]).unwrap();
        step.replay().unwrap().wait().unwrap();
        assert!(state().iter().zip(&before).all(|(after, before)| after != before));
    }
}
