//! Hazards at the edges: failed recordings, threads, libraries, memory, and empty or huge sizes.

use std::sync::atomic::{AtomicBool, Ordering};

use refrain::inspect::{Dump, Stage};
use refrain::{DType, Device, Engine, Error, Graph, Init, Step};

use crate::support::{assert_close, engine, given, run_once, skip};

/// `1 + 2`, computed by a matmul so that a library call is captured too.
fn one_plus_two(engine: &Engine) -> f32 {
    let g = Graph::new();
    let terms = g.input("terms", DType::F32, [2]);
    g.output("sum", terms.matmul(terms.ones_like()));
    let mut step = engine.capture(&g).unwrap();
    step.feed("terms", &[1.0_f32, 2.0]).and_then(|()| step.replay()).unwrap().item("sum").unwrap()
}

#[test]
fn h8_a_failed_recording_leaves_no_trace() {
    let engine = engine();
    let start = engine.memory();
    let half = |g: &Graph| g.state("w", DType::F32, [1000], Init::Zeros).set(g.input("x", DType::F32, [1000]));
    let failures: [&dyn Fn() -> refrain::Result<Step>; 3] = [
        &|| {
            let g = Graph::new();
            g.when(g.scalar("go", DType::Bool), || {
                half(&g);
                "tpu".parse::<Device>()
            })?;
            engine.capture(&g)
        },
        &|| {
            let g = Graph::new();
            half(&g);
            _ = g.arange(2) + g.arange(3);
            engine.capture(&g)
        },
        &|| {
            let g = Graph::new();
            g.scope("outer", || {
                g.when(g.scalar("go", DType::Bool), || {
                    half(&g);
                    std::panic::resume_unwind(Box::new(()))
                })
            })
        },
    ];
    for failure in failures {
        assert!(!matches!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(failure)), Ok(Ok(_))));
        assert_eq!(one_plus_two(&engine), 3.0);
        assert_eq!((engine.memory().device, engine.memory().pinned), (start.device, start.pinned));
        assert!(matches!(engine.read::<f32>("w"), Err(Error::UnknownName { .. })));
    }
}

#[test]
fn h9_other_threads_and_drops_cannot_break_a_build() {
    let engine = engine();
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let builder = scope.spawn(|| (0..200).all(|_| one_plus_two(&engine) == 3.0));
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                let g = Graph::new();
                let buffer = engine.pinned::<u8>([2 << 20]).unwrap();
                g.output("any", g.input("x", DType::U8, [2 << 20]).amax_all());
                let mut old = engine.capture(&g).unwrap();
                old.feed_pinned("x", &buffer).and_then(|()| old.replay()).and_then(|_| engine.sync()).unwrap();
                g.scope("recording", || drop(old));
            }
        });
        let all_three = builder.join();
        done.store(true, Ordering::Relaxed);
        assert!(all_three.unwrap());
    });
    engine.sync().unwrap();
}

#[test]
fn h11_a_step_outlives_the_thread_that_built_it() {
    const TEST: &str = "limits::h11_a_step_outlives_the_thread_that_built_it";
    // In a process of its own, this is the first use of cuBLASLt.
    if crate::support::role().is_none() {
        return crate::support::passes(&mut crate::support::child(TEST, ""));
    }
    let build = || {
        let g = Graph::new();
        let filled = |name, shape: [usize; 2], value| g.state(name, DType::F32, shape, Init::Constant(value)).get();
        let left = filled("left", [64, 4096], 1.0);
        [("ones", 1.0), ("twos", 2.0)]
            .into_iter()
            .for_each(|(name, value)| g.output(name, left.matmul(filled(name, [4096, 64], value))));
        engine().capture(&g).unwrap()
    };
    let mut step = std::thread::spawn(build).join().unwrap();
    for run in std::thread::spawn(move || (0..100).map(|_| step.replay().unwrap()).collect::<Vec<_>>()).join().unwrap()
    {
        assert_eq!(["ones", "twos"].map(|name| run.vec::<f32>(name).unwrap()), [[4096.0; 4096], [8192.0; 4096]]);
    }
}

#[test]
fn h13_a_thousand_graphs_give_all_their_memory_back() {
    let engine = engine();
    let start = engine.memory();
    for len in 1..=1000 {
        // The matmul's shape changes and no kernel's does, so this does not compile 1,000 kernels.
        let g = Graph::new();
        let x = g.input("x", DType::F32, [len * 8]);
        g.output("y", x.matmul(x));
        let mut step = engine.capture(&g).unwrap();
        assert_eq!(
            step.feed("x", &vec![1.0_f32; len * 8]).and_then(|()| step.replay()).unwrap().item::<f32>("y").unwrap(),
            (len * 8) as f32
        );
    }
    assert_eq!((engine.memory().device, engine.memory().pinned), (start.device, start.pinned));
}

#[test]
fn h13_scratch_space_is_planned_and_replays_allocate_nothing() {
    let g = Graph::new();
    let engine = engine();
    let x = g.state("x", DType::F32, [1 << 20], Init::Zeros);
    x.set((0..100).fold(x.get(), |x, i| if i % 2 == 0 { x.sin() } else { x.tanh() }));
    engine.capture(&g).unwrap();
    assert!(engine.memory().peak_device <= (4 + 8) << 20, "{}", Dump::new(Stage::Plan).render(&g).unwrap());

    let g = Graph::new();
    let engine = crate::support::engine();
    g.output("y", g.input("x", DType::F32, [5000]).cumsum(0));
    let mut step = engine.capture(&g).unwrap();
    let built = engine.memory();
    for _ in 0..10_000 {
        step.feed("x", &[1.0_f32; 5000]).and_then(|()| step.replay()).unwrap();
    }
    assert_eq!(engine.memory(), built);
}

#[test]
fn h13_a_budget_is_enforced_at_build() {
    let engine = engine();
    engine.set_memory_budget(Some(64 << 20));
    let needs_128_mib: [fn(&Graph); 2] = [
        |g| _ = g.state("w", DType::U8, [128 << 20], Init::Zeros),
        |g| g.output("y", g.uniform(DType::F32, [16 << 20]).cumsum(0).amax_all()),
    ];
    for record in needs_128_mib {
        let g = Graph::new();
        record(&g);
        let Err(Error::OutOfMemory { needed, available, .. }) = engine.capture(&g) else { panic!() };
        assert_eq!((needed >> 20, available.div_ceil(1 << 20)), (128, 64));
        assert_eq!(one_plus_two(&engine), 3.0);
    }
}

#[test]
fn h17_empty_sizes_work() {
    let g = Graph::new();
    let [rows, wide, none] =
        [[0, 4], [2, 0], [0, 3]].map(|shape| g.param(format!("{shape:?}"), DType::F32, shape, Init::Zeros));
    let full = g.param("full", DType::F32, [4, 3], Init::Constant(1.0));
    let no_rows = rows.get().matmul(full);
    let zeros = wide.get().matmul(none);
    assert_eq!([no_rows.shape(), zeros.shape()], [[0, 3], [2, 3]]);
    let sum =
        no_rows.softmax(1).sum_all() + zeros.sum_all() + full.get().index_select(0, g.arange(0)).cumsum(0).sum_all();
    [("no rows", no_rows), ("zeros", zeros), ("sum", sum), ("gradient", sum.grad(full))]
        .iter()
        .for_each(|&(name, value)| g.output(name, value));
    refrain::optim::Optimizer::minimize(&refrain::optim::Adam::new(0.1), sum);
    let run = run_once(&g);
    assert_eq!(
        ["no rows", "zeros", "sum", "gradient"].map(|name| run.vec::<f32>(name).unwrap()),
        [0, 6, 1, 12].map(|len| vec![0.0; len])
    );
    _ = no_rows.amax_all();
    assert!(matches!(g.check(), Err(Error::EmptyReduction { .. })));

    let g = Graph::new();
    let _ = g.param("w", DType::F32, [1 << 40, 1 << 40], Init::Zeros);
    let line = line!() - 1;
    assert!(matches!(g.check(), Err(Error::SizeOverflow { at, .. }) if at.line() == line));
}

#[test]
fn h17_positions_past_2_to_the_31_work() {
    const HALF: usize = 1 << 31;
    const LEN: usize = HALF + 8;
    let g = Graph::new();
    let engine = engine();
    if *engine.device() == Device::cpu() {
        return skip("2^31 elements, which need a GPU");
    }
    let x = g.state("x", DType::F32, [LEN], Init::Zeros);
    x.set(x + 1);
    let mut add = engine.capture(&g).unwrap();

    let g = Graph::new();
    let x = g.state("x", DType::F32, [LEN], Init::Zeros).get();
    let places = g.constant(&[0, HALF as i64 - 1, HALF as i64, LEN as i64 - 1], [4]);
    g.output("picked", x.index_select(0, places));
    g.output("flipped", x.flip(0).slice(0, ..4));
    g.output("counts", g.stack(&[x.cast(DType::I64).sum_all(), (x + g.arange(LEN).eq(LEN as i64 - 2)).argmax(0)], 0));
    let mut look = engine.capture(&g).unwrap();
    for times in 1..=3_u8 {
        let run = add.replay().and_then(|_| look.replay()).unwrap();
        assert_eq!(["picked", "flipped"].map(|name| run.vec::<f32>(name).unwrap()), [[f32::from(times); 4]; 2]);
        assert_eq!(run.vec::<i64>("counts").unwrap(), [i64::from(times) * LEN as i64, LEN as i64 - 2]);
    }
}

#[test]
fn h18_masked_softmax_stays_finite() {
    for dtype in [DType::F32, DType::F64, DType::BF16, DType::F16] {
        let g = Graph::new();
        let x = given(&g, dtype, &[0.0, 0.0, 0.0, 0.0, 1000.0, 1000.0, -30000.0, -30000.0], &[4, 2]);
        let masked = g.constant(&[false, true, true, true, false, false, false, false], [4, 2]);
        let ways = [x.masked_fill(masked, f64::NEG_INFINITY), x + masked.if_else(f64::NEG_INFINITY, 0.0).cast(dtype)];
        for (way, scores) in ways.into_iter().enumerate() {
            let p = scores.softmax(1);
            g.output(format!("p{way}"), p.cast(DType::F64));
            g.output(format!("gradient{way}"), (p * g.arange(2)).sum_all().grad(x).cast(DType::F64));
        }
        let run = run_once(&g);
        for way in 0..2 {
            assert_close("p", &run.vec(&format!("p{way}")).unwrap(), &[1.0, 0.0, 0.0, 0.0, 0.5, 0.5, 0.5, 0.5], 0.0);
            assert_close(
                "gradient",
                &run.vec(&format!("gradient{way}")).unwrap(),
                &[0.0, 0.0, 0.0, 0.0, -0.25, 0.25, -0.25, 0.25],
                0.0,
            );
        }
    }
}
