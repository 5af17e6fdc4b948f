//! The replay hazards that can only be tested from inside the crate. `tests/api/hazards.rs` has the rest.

use super::{engine, random_topological_order};
use crate::base::{DType, Error};
use crate::compile::{Arg, ArgList, ConvArgs, GemmArgs, OpWork, Target, plan};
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
    let sources = copy_sources(&step);
    let chunks = engine.0.allocator.pinned.addresses();

    let slots: Vec<_> = (0..10_000).map(|_| engine.pinned::<f32>([]).unwrap()).collect();
    assert!(engine.0.allocator.pinned.addresses().len() > chunks.len(), "the arena has grown");
    for i in 0..10_u8 {
        ["a", "b", "c"].iter().for_each(|name| step.set(name, i).unwrap());
        step.feed("x", &[1.0_f32; 3]).unwrap();
        assert_eq!(step.replay().unwrap().vec::<f32>("y").unwrap(), [f32::from(i).powi(3); 3]);
    }
    drop(slots);
    engine.release_memory().unwrap();

    assert_eq!(copy_sources(&step), sources);
    assert_eq!(engine.0.allocator.pinned.addresses(), chunks, "only idle chunks go");
    for (frame, frame_sources) in sources.iter().enumerate() {
        let [bytes] = &frame_sources[..] else { panic!("all scalars go up in one node, not {frame_sources:?}") };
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
        let plan = plan(&trace, engine.device().machine());
        let order = random_topological_order(&plan, seed);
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

#[test]
fn h11_matmuls_that_may_run_together_share_no_scratch_and_allocate_nothing() {
    let g = Graph::new();
    for name in ["a", "b"] {
        let left = g.input(format!("left of {name}"), DType::F32, [64, 4096]);
        g.output(name, left.matmul(g.state(name, DType::F32, [4096, 64], Init::Zeros)));
    }
    let gpu = plan(&g.trace().unwrap(), Target::Sm(90).into());
    let matmuls: Vec<_> =
        gpu.launches.iter().filter(|launch| matches!(launch.work.op(), Some(OpWork::Gemm(_)))).collect();
    let [first, second] = [0, 1].map(|i| GemmArgs::from_list(&matmuls[i].args).scratch.region().unwrap().bytes.clone());
    assert!(
        matmuls.iter().all(|matmul| matmul.after.is_empty())
            && (first.end <= second.start || second.end <= first.start)
    );
    // Listing a CUDA graph's copies also fails on any node that allocates or frees.
    assert!(copy_sources(&engine().capture(&g).unwrap()).concat().is_empty());
}

#[test]
fn a_convolution_that_cudnn_has_no_room_for_is_done_directly() {
    let g = Graph::new();
    let integers = |name, shape| g.state(name, DType::F32, shape, Init::Normal { mean: 0.0, std: 2.0 }).get().round();
    let x = integers("x", [8, 32, 14, 14]);
    let w = integers("w", [64, 32, 3, 3]);
    let y = x.conv2d(w, 1, 1, 1, 1);
    let loss = (y * integers("above", [8, 64, 14, 14])).sum_all();
    g.output("all", g.concat(&[y, loss.grad(x), loss.grad(w)].map(|part| part.flatten(0)), 0));
    let [with_scratch, without_scratch] = [usize::MAX, 1].map(|max_scratch| {
        let engine = engine();
        let mut plan = plan(&g.trace().unwrap(), engine.device().machine());
        for launch in plan.launches.iter_mut().filter(|launch| launch.work.is_library_call()) {
            let mut args = ConvArgs::from_list(&launch.args);
            if let Arg::Memory(scratch) = &mut args.scratch {
                scratch.bytes.end = scratch.bytes.end.min(scratch.bytes.start.saturating_add(max_scratch));
            }
            launch.args = args.into_list();
        }
        engine.build(plan, None).unwrap().replay().unwrap().vec::<f32>("all").unwrap()
    });
    assert!(with_scratch == without_scratch && with_scratch.iter().any(|&x| x != 0.0));
}

/// Synchronising the whole device breaks a capture. It would break those of other tests too, so this test runs itself
/// again in a child process.
#[test]
fn h9_a_build_that_foreign_code_breaks_can_be_retried() {
    use cudarc::driver::result::{ctx, device, primary_ctx};

    if std::env::var_os("REFRAIN_TEST_ROLE").is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output =
            child.arg("h9_a_build_that_foreign").arg("--nocapture").env("REFRAIN_TEST_ROLE", "").output().unwrap();

        return assert!(output.status.success(), "{output:?}");
    }
    fn wait_for_the_device() {
        // SAFETY: the primary context of a device that exists stays retained.
        unsafe { ctx::set_current(primary_ctx::retain(device::get(0).unwrap()).unwrap()).unwrap() };
        _ = ctx::synchronize();
    }
    let engine = engine();
    for is_conditional in [false, true, false, true] {
        let g = Graph::new();
        let one = g.state("one", DType::F32, [], Init::Constant(1.0)).get();
        let add = || g.output("sum", (g.constant(&[1.0_f32, 2.0], [2]) * one).matmul(one.broadcast_to([2])));
        if is_conditional {
            g.when(one.gt(0), add)
        } else {
            add()
        }
        let sum = || engine.capture(&g)?.replay()?.item::<f32>("sum");
        crate::backend::cuda::DURING_CAPTURE.set(Some(|| std::thread::spawn(wait_for_the_device).join().unwrap()));
        // The CPU back end has no capture to break.
        assert_eq!(
            sum(),
            if engine.device().target() == crate::Target::Cpu { Ok(3.0) } else { Err(Error::CaptureInvalidated) }
        );
        assert_eq!(sum(), Ok(3.0));
    }
}
