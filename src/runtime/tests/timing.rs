//! The times of launches, the driver's graph, and the spans of a build. Nothing here asserts a speed.

use std::sync::Arc;

use parking_lot::Mutex;
use tracing::{Dispatch, Event, Metadata, Subscriber, span};

use super::engine;
use crate::base::{DType, Error, Result};
use crate::compile::{OpWork, Plan, Target};
use crate::graph::{Graph, Init};
use crate::nn::{Layer, Linear};
use crate::optim::{Optimizer, Sgd};
use crate::runtime::{Execution, Step, Timings};

/// Long enough for cuBLASLt to make several nodes of the first matmul.
const WIDTH: usize = 4096;

fn training() -> Graph {
    let g = Graph::new();
    let hidden = Linear::new("first", WIDTH, 32).forward(g.input("x", DType::F32, [16, WIDTH])).tanh();
    let loss = Linear::new("second", 32, 8).forward(hidden).tanh().sum_all() * g.scalar("scale", DType::F32);
    g.require_finite(loss);
    g.output("loss", loss);
    Sgd::new(0.01).momentum(0.9).apply(loss.param_grads());
    g
}

fn feed(step: &mut Step, number: usize) -> Result<()> {
    step.set("scale", 1)?;
    step.feed("x", &vec![0.001 * number as f32; 16 * WIDTH])
}

/// Three independent blocks of matmuls, each of its own depth and size. Earlier ones start later.
fn blocks() -> Graph {
    let g = Graph::new();
    for block in 0..3 {
        let side = 32 << block;
        let weight = g.state(format!("weight{block}"), DType::F32, [side, side], Init::Constant(0.01)).get();
        let start = (block..3).fold(weight, |x, _| x.matmul(weight).tanh());
        g.output(format!("start{block}"), start);
        g.when(g.scalar(format!("take{block}"), DType::Bool), || {
            g.output(format!("end{block}"), (0..block + 2).fold(start, |x, _| x.matmul(weight).tanh()).matmul(start));
        });
    }
    g
}

fn is_cpu(step: &Step) -> bool {
    step.ring.plan.machine.target() == Target::Cpu
}

fn assert_ordered(plan: &Plan, timings: &Timings) {
    assert_eq!(timings.dropped, 0);
    for (replay, times) in timings.replays.iter().enumerate() {
        assert_eq!(times.len(), plan.launches.len());
        assert_eq!(times.iter().flatten().map(|time| time.start).min(), Some(0));
        for (number, (launch, time)) in plan.launches.iter().zip(times).enumerate() {
            let Some(time) = time else {
                assert!(!launch.guard.is_empty(), "launch {number} of replay {replay} has no time");
                continue;
            };
            assert!(time.start <= time.end);
            for before in launch.after.iter().filter_map(|&before| times[before].as_ref()) {
                assert!(
                    before.end <= time.start,
                    "launch {number} of replay {replay} ran at {time:?}, not after {before:?}"
                );
            }
        }
    }
}

fn time_training(step: &mut Step, replays: usize) {
    let timings = step.timed(replays, 1, &mut feed).unwrap();
    assert_eq!(timings.replays.len(), replays);
    assert_ordered(&step.ring.plan, &timings);
}

#[test]
fn every_launch_has_a_time_after_those_that_it_waits_for() {
    let mut step = engine().capture(&training()).unwrap();
    for replays in [11, 1, 0, 6] {
        // A replay that is still in flight is not counted, and moves the ring on.
        feed(&mut step, 0).and_then(|()| step.replay()).unwrap();
        time_training(&mut step, replays);
    }
}

#[test]
fn timed_replays_train_like_any_others() {
    let timed = engine();
    let plain = engine();
    time_training(&mut timed.capture(&training()).unwrap(), 5);
    let mut step = plain.capture(&training()).unwrap();
    (0..5).try_for_each(|number| feed(&mut step, number).and_then(|()| step.replay().map(drop))).unwrap();
    assert_eq!(timed.read::<f32>("first.weight").unwrap(), plain.read::<f32>("first.weight").unwrap());
}

/// CUPTI reports the bodies of conditional nodes in one way if it was attached when the graph was built, and in another
/// if not. So this test runs itself again in a child process, where CUPTI is not attached yet.
#[test]
fn untaken_blocks_have_no_time_whenever_the_step_was_captured() {
    if std::env::var_os("REFRAIN_TEST_ROLE").is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.arg("untaken_blocks_have_no_time").env("REFRAIN_TEST_ROLE", "").output().unwrap();
        return assert!(output.status.success(), "{output:?}");
    }
    let check = |step: &mut Step| {
        let mut choose = |step: &mut Step, number: usize| {
            (0..3).try_for_each(|block| step.set(&format!("take{block}"), number >> block & 1 == 1))
        };
        let timings = step.timed(40, 1, &mut choose).unwrap();
        assert_ordered(&step.ring.plan, &timings);
        for (number, times) in timings.replays.iter().enumerate() {
            let mut guarded = 0;
            for (launch, time) in step.ring.plan.launches.iter().zip(times) {
                if let (Some(OpWork::Gemm(matmul)), [_]) = (launch.work.op(), &launch.guard[..]) {
                    assert_eq!(time.is_some(), number & (matmul.m / 32) != 0, "{matmul:?} in replay {number}");
                    guarded += 1;
                }
            }
            assert_eq!(guarded, 3 + 4 + 5);
        }
    };
    let engine = engine();
    let mut before = engine.capture(&blocks()).unwrap();
    let mut during = None;
    check(&mut before);
    let mut after = engine.capture(&blocks()).unwrap();
    let mut capture = |step: &mut Step, number| {
        during = Some(engine.capture(&blocks())?);
        feed(step, number)
    };
    engine.capture(&training()).unwrap().timed(1, 1, &mut capture).unwrap();
    [&mut after, &mut during.unwrap(), &mut before].into_iter().for_each(check);
}

#[test]
fn threads_time_their_own_steps_while_others_capture_and_replay() {
    let shared = engine();
    std::thread::scope(|scope| {
        let timing = [shared.clone(), shared.clone(), engine()].map(|engine| {
            scope.spawn(move || {
                let mut step = engine.capture(&training()).unwrap();
                (0..3).for_each(|_| time_training(&mut step, 7));
            })
        });
        for _ in 0..3 {
            scope.spawn(|| (0..4).for_each(|_| drop(engine().capture(&blocks()).unwrap())));
        }
        let mut untimed = engine().capture(&training()).unwrap();
        while !timing.iter().all(|thread| thread.is_finished()) {
            feed(&mut untimed, 0).and_then(|()| untimed.replay()).unwrap();
        }
    });
}

#[test]
fn errors_are_returned_and_leave_the_step_ready_to_be_timed() {
    let mut step = engine().capture(&training()).unwrap();
    assert!(matches!(step.timed(2, 1, &mut |_, _| Ok(())), Err(Error::InputNotSet { .. })));
    for failing in [0, 7] {
        let mut overflow = |step: &mut Step, number| {
            feed(step, number)?;
            step.set("scale", if number == failing { f32::INFINITY } else { 1.0 })
        };
        assert!(matches!(step.timed(8, 1, &mut overflow), Err(Error::NotFinite { .. })));
        let mut misspell = |step: &mut Step, number| if number == failing { step.set("y", 0) } else { feed(step, 0) };
        assert!(matches!(step.timed(8, 1, &mut misspell), Err(Error::UnknownName { .. })));
        time_training(&mut step, 3);
    }
    for multiple in [0, 257, usize::MAX] {
        assert!(matches!(step.timed(1, multiple, &mut feed), Err(Error::InvalidArgument { .. })));
    }
    assert!(matches!(Timings::reserve(step.engine.device(), 0), Err(Error::InvalidArgument { .. })));
    Timings::reserve(step.engine.device(), 4).unwrap();
    assert_eq!(step.timed(2, 4, &mut feed).unwrap().replays.len(), 2);
}

#[test]
fn cupti_refuses_a_second_client_and_goes_on_serving_the_first() {
    let [mut outer, mut inner] = [(); 2].map(|()| engine().capture(&training()).unwrap());
    let mut nest = |step: &mut Step, number| {
        match inner.timed(1, 1, &mut feed) {
            Ok(_) => assert!(is_cpu(step)),
            Err(error) => assert!(error.to_string().contains("another profiler"), "{error}"),
        }
        feed(step, number)
    };
    let timings = outer.timed(3, 1, &mut nest).unwrap();
    assert_ordered(&outer.ring.plan, &timings);
}

#[test]
fn a_stream_has_no_graph_to_time_or_to_draw() {
    let mut step = engine().capture_with(&training(), Execution::Stream).unwrap();
    assert!(matches!(step.driver_dot(), Err(Error::InvalidArgument { at, .. }) if at.file() == file!()));
    if is_cpu(&step) {
        time_training(&mut step, 2);
    } else {
        assert!(matches!(step.timed(2, 1, &mut feed), Err(Error::InvalidArgument { .. })));
    }
}

#[test]
fn the_driver_draws_kernels_copies_and_conditional_nodes() {
    let step = engine().capture(&blocks()).unwrap();
    match step.driver_dot() {
        Ok(dot) => ["digraph", "map_tanh", "MEMCPY", "CONDITIONAL"]
            .iter()
            .for_each(|part| assert!(dot.contains(part), "{dot}")),
        Err(error) => assert!(is_cpu(&step) && error.to_string().contains("on the CPU"), "{error}"),
    }
}

struct SpanNames(Arc<Mutex<Vec<&'static str>>>);

impl Subscriber for SpanNames {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &span::Attributes<'_>) -> span::Id {
        let mut names = self.0.lock();
        names.push(span.metadata().name());
        span::Id::from_u64(names.len() as u64)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn each_stage_of_a_build_is_a_span() {
    // While `tracing` knows only one subscriber, another thread that reaches a span first turns it off for all.
    let _second = Dispatch::new(SpanNames(Arc::default()));
    let names = Arc::default();
    let engine = engine();
    tracing::subscriber::with_default(SpanNames(Arc::clone(&names)), || engine.capture(&training())).unwrap();
    let mut names = names.lock();
    names.dedup();
    // Cross-compiling plans the graph too, ahead of the build.
    let stages = ["plan", "simplify", "fuse", "place", "order", "compile", "generate", "bind", "instantiate"];
    assert!(names.ends_with(&stages), "{names:?}");
}
