//! The ways in which record and replay goes wrong elsewhere, by their numbers in `docs/replay.md`.

use refrain::inspect::{Dump, Stage};
use refrain::optim::{Adam, Optimizer, Sgd};
use refrain::{DType, Error, Graph, Init, Mode, Var};

use crate::support::{engine, run_once, slow_zero};

fn weight<'g>(g: &'g Graph, name: &str, value: f64) -> Var<'g> {
    g.param(name, DType::F32, [], Init::Constant(value))
}

#[test]
fn h1_a_learning_rate_does_not_freeze() {
    let g = Graph::new();
    let engine = engine();
    Sgd::new(g.scalar("lr", DType::F32)).minimize(weight(&g, "w", 1.0).get());
    let mut step = engine.capture(&g).unwrap();
    for rate in [0.5_f32, 0.25, 0.125] {
        step.set("lr", rate).unwrap();
        step.replay().unwrap();
        assert_eq!(engine.read::<f32>("w").unwrap(), [rate]);
    }
}

#[test]
fn h1_bias_correction_does_not_freeze() {
    let g = Graph::new();
    let engine = engine();
    Adam::new(0.125).betas(0.9, 0.999).eps(0.0).minimize(weight(&g, "w", 1.0).get());
    let mut step = engine.capture(&g).unwrap();
    for want in [0.875, 0.75, 0.625] {
        step.replay().unwrap();
        assert!((engine.read::<f32>("w").unwrap()[0] - want).abs() < 1e-4);
    }
    assert_eq!(engine.read::<i64>("adam.w.step").unwrap(), [3]);
}

#[test]
fn h2_recorded_host_values_outlive_their_source() {
    let g = Graph::new();
    let engine = engine();
    let mut temporary = vec![1.0_f32, 2.0, 3.0];
    g.output("y", g.input("x", DType::F32, [3]) + g.constant(&temporary, [3]));
    temporary.fill(f32::NAN);
    drop(temporary);
    let g = Box::new(g);
    let mut step = Box::new(engine.capture(&g).unwrap());
    drop(g);

    let crowd = Graph::new();
    let scalars: Vec<_> = (0..10_000).map(|i| crowd.scalar(format!("s{i}"), DType::F64)).collect();
    crowd.output("ends", scalars[1] + scalars[9_999]);
    let mut others: Vec<_> = (0..4).map(|_| engine.capture(&crowd).unwrap()).collect();
    (0..10_000).for_each(|i| others[3].set(&format!("s{i}"), i).unwrap());
    assert_eq!(others[3].replay().unwrap().item::<f64>("ends").unwrap(), 10_000.0);
    assert!(engine.memory().pinned > 1 << 20, "the arena has grown past its first chunk");

    for x in [10.0_f32, 20.0, 30.0] {
        step.feed("x", &[x; 3]).unwrap();
        assert_eq!(step.replay().unwrap().vec::<f32>("y").unwrap(), [x + 1.0, x + 2.0, x + 3.0]);
    }
}

#[test]
fn h3_a_launch_sees_the_values_it_was_launched_with() {
    const LARGE: usize = 50_000;
    let g = Graph::new();
    let engine = engine();
    let log = g.state("log", DType::F32, [4, 1000], Init::Zeros);
    let next = g.state("next", DType::I64, [], Init::Zeros);
    let wait = slow_zero(&g);
    let large = |name| (g.input(name, DType::F32, [LARGE]) + wait).amin_all();
    let seen =
        [g.scalar("s", DType::F32) + wait, g.input("small", DType::F32, []) + wait, large("copied"), large("pinned")];
    log.set(g.arange(1000).eq(next).if_else(g.stack(&seen, 0).unsqueeze(1), log));
    next.set(next + 1);

    let mut step = engine.capture(&g).unwrap();
    let mut buffer = engine.pinned::<f32>([LARGE]).unwrap();
    for i in (1..=1000_u16).map(f32::from) {
        step.set("s", i).unwrap();
        step.feed("small", &[i]).unwrap();
        step.feed("copied", &vec![i; LARGE]).unwrap();
        buffer.as_mut_slice().unwrap().fill(i);
        step.feed_pinned("pinned", &buffer).unwrap();
        buffer.as_mut_slice().unwrap().fill(-1.0);
        step.replay().unwrap();
    }
    assert_eq!(engine.read::<f32>("log").unwrap(), (1..=1000_u16).map(f32::from).collect::<Vec<_>>().repeat(4));
}

#[test]
fn h5_inputs_are_fresh() {
    let g = Graph::new();
    g.output("y", 2.0 * g.input("x", DType::F32, [1]));
    let mut step = engine().capture(&g).unwrap();
    for x in [1.0_f32, 2.0, 3.0] {
        step.feed("x", &[-1.0_f32]).unwrap();
        step.feed("x", &[x]).unwrap();
        assert_eq!(step.replay().unwrap().vec::<f32>("y").unwrap(), [2.0 * x]);
        assert!(matches!(step.replay(), Err(Error::InputNotSet { name, .. }) if name == "x"));
    }
}

#[test]
fn h5_inputs_that_do_not_fit_launch_nothing() {
    let g = Graph::new();
    let engine = engine();
    let total = g.state("total", DType::F32, [], Init::Zeros);
    total.set(total + g.input("rows", DType::F32, [4, 2]).sum_all());
    let mut step = engine.capture(&g).unwrap();
    assert!(matches!(step.replay(), Err(Error::InputNotSet { name, .. }) if name == "rows"));
    step.feed("rows", &[1.0_f32; 8]).unwrap();
    for rows in [3, 1] {
        assert!(
            matches!(step.feed("rows", &vec![1.0_f32; 2 * rows]), Err(Error::ShapeMismatch { what, .. }) if what.contains("rows"))
        );
    }
    assert!(
        matches!(step.feed("rows", &[1.0_f64; 8]), Err(Error::DTypeMismatch { what, .. }) if what.contains("rows"))
    );
    assert!(matches!(
        step.feed_pinned("rows", &engine.pinned::<f32>([2, 4]).unwrap()),
        Err(Error::ShapeMismatch { .. })
    ));
    assert!(
        matches!(step.replay(), Err(Error::InputNotSet { .. })),
        "a refused feed does not fall back on an older one"
    );
    assert_eq!(engine.read::<f32>("total").unwrap(), [0.0]);
}

#[test]
fn h5_a_mask_leaves_out_the_rows_of_the_batch_before() {
    let g = Graph::new();
    let valid = g.scalar("valid", DType::I64);
    g.output("mean", g.arange(4).lt(valid).if_else(g.input("x", DType::F32, [4]), 0).sum_all() / valid);
    let mut step = engine().capture(&g).unwrap();
    for (x, valid, mean) in [([9.0_f32; 4], 4, 9.0), ([1.0, 2.0, 3.0, 9.0], 3, 2.0), ([5.0, 2.0, 3.0, 9.0], 1, 5.0)] {
        step.feed("x", &x).unwrap();
        step.set("valid", valid).unwrap();
        assert_eq!(step.replay().unwrap().item::<f32>("mean").unwrap(), mean);
    }
}

#[test]
fn h6_kept_results_do_not_change() {
    let g = Graph::new();
    let sum = g.input("x", DType::F32, [2]).sum_all();
    g.output("small", sum);
    g.output("large", sum.broadcast_to([5000]));
    let mut step = engine().capture(&g).unwrap();
    let mut replay = |x: f32| step.feed("x", &[x, x]).and_then(|()| step.replay()).unwrap();
    let runs: Vec<_> = (1..=1000_u16).map(f32::from).map(|x| (x, replay(x))).collect();
    drop(step);
    for (x, run) in runs.iter().rev() {
        assert_eq!(run.item::<f32>("small").unwrap(), 2.0 * x);
        assert_eq!(run.vec::<f32>("large").unwrap(), [2.0 * x; 5000]);
    }
}

#[test]
fn h7_randomness_advances_and_follows_the_seed() {
    let g = Graph::new();
    let x = g.param("x", DType::F32, [4096], Init::Constant(1.0));
    for name in ["a", "b"] {
        let dropped = g.with_mode(Mode::Train, || x.get().dropout(0.5));
        g.output(name, dropped);
        g.output(format!("grad {name}"), dropped.sum_all().grad(x));
    }
    let masks = |engine: refrain::Engine, seed| {
        engine.seed(seed).unwrap();
        let mut step = engine.capture(&g).unwrap();
        let runs: Vec<_> = (0..3).map(|_| step.replay().unwrap()).collect();
        let masks = runs.iter().flat_map(|run| {
            ["a", "b"].map(|name| (run.vec::<f32>(name).unwrap(), run.vec::<f32>(&format!("grad {name}")).unwrap()))
        });
        masks
            .map(|(mask, gradient)| (mask == gradient).then_some(mask).expect("backward sees forward's mask"))
            .collect::<Vec<_>>()
    };
    let reused = engine();
    let first = masks(reused.clone(), 1);
    for (i, mask) in first.iter().enumerate() {
        assert!(mask.iter().all(|&value| value == 0.0 || value == 2.0));
        assert!((1856..=2240).contains(&mask.iter().filter(|&&value| value == 2.0).count()));
        assert!(!first[..i].contains(mask));
    }
    assert_eq!(masks(engine(), 1), first);
    assert_eq!(masks(reused, 1), first, "seeding again restarts the generator");
    assert_eq!(
        masks(refrain::Engine::new(refrain::Device::cpu()).unwrap(), 1),
        first,
        "every device draws the same bits"
    );
    assert!(masks(engine(), 2).iter().all(|mask| !first.contains(mask)));
}

#[test]
fn h10_every_effect_happens_in_recorded_order() {
    const N: usize = 1 << 24;
    let g = Graph::new();
    let engine = engine();
    let [a, b, c, d, copy] = ["a", "b", "c", "d", "copy"].map(|name| g.state(name, DType::F32, [N], Init::Zeros));
    // As a scalar, 1 cannot be folded away.
    let one = g.scalar("one", DType::F32);
    a.set(one);
    b.set(2.0 * a);
    a.set(5.0 * one);
    c.set(a + b);
    d.set(g.concat(&[one.broadcast_to([N / 2]), d.get().slice(0, N / 2..)], 0));
    d.set(g.concat(&[d.get().slice(0, ..N / 2), (2.0 * one).broadcast_to([N / 2])], 0));
    copy.set(d);
    let mut step = engine.capture(&g).unwrap();
    step.set("one", 1).unwrap();

    // A second graph looks at the results, and fills them with NaN for the next replay.
    let g = Graph::new();
    let [a, b, c, d, copy] = ["a", "b", "c", "d", "copy"].map(|name| g.state(name, DType::F32, [N], Init::Zeros));
    let halves = g.arange(N).lt(N as i64 / 2).if_else(1.0, 2.0);
    g.output("right", (a.get().eq(5) & b.get().eq(2) & c.get().eq(7) & copy.get().eq(halves)).all_all());
    [a, b, c, d, copy].iter().for_each(|variable| variable.set(f64::NAN));
    let mut inspect = engine.capture(&g).unwrap();
    assert!(!inspect.replay().unwrap().item::<bool>("right").unwrap());
    let runs: Vec<_> = (0..100).map(|_| step.replay().and_then(|_| inspect.replay()).unwrap()).collect();
    assert!(runs.iter().all(|run| run.item::<bool>("right").unwrap()));
}

#[test]
fn h10_updates_in_place_read_old_values() {
    const SIDE: usize = 300;
    let g = Graph::new();
    let engine = engine();
    let counting: Vec<i64> = (0..(SIDE * SIDE) as i64).collect();
    let square = g.state("square", DType::I64, [SIDE, SIDE], Init::values(&counting));
    let offset = g.state("offset", DType::I64, [], Init::Constant(1.0));
    square.set(square.get().t() + offset);
    offset.set(offset * 10);
    // More variables than one kernel updates together, each taking the old value of the next.
    let ring: Vec<_> =
        (0..40).map(|i| g.state(format!("ring{i}"), DType::I32, [1000], Init::Constant(i.into()))).collect();
    let old: Vec<_> = ring.iter().map(|variable| variable.get()).collect();
    (0..40).for_each(|i| ring[i].set(old[(i + 1) % 40]));

    let mut step = engine.capture(&g).unwrap();
    (0..4).for_each(|_| drop(step.replay().unwrap()));
    assert_eq!(engine.read::<i64>("square").unwrap(), counting.iter().map(|value| value + 1111).collect::<Vec<_>>());
    (0..40).for_each(|i| assert_eq!(engine.read::<i32>(&format!("ring{i}")).unwrap(), [(i + 4) % 40; 1000]));
}

#[test]
fn h12_building_runs_nothing() {
    let g = Graph::new();
    let w = weight(&g, "w", 1.0);
    let count = g.state("count", DType::I64, [], Init::Zeros);
    w.set(w - 0.5);
    count.set(count + 1);
    g.output("drawn", g.uniform(DType::F64, []));

    let engine = engine();
    let state = || (engine.read::<f32>("w").unwrap()[0], engine.read::<i64>("count").unwrap()[0]);
    let mut step = engine.capture(&g).unwrap();
    let _again = engine.capture(&g).unwrap();
    Dump::new(Stage::Plan).render(&g).unwrap();
    assert_eq!(state(), (1.0, 0));
    let drawn: f64 = step.replay().unwrap().item("drawn").unwrap();
    assert_eq!(state(), (0.5, 1));
    assert_eq!(drawn, run_once(&g).item::<f64>("drawn").unwrap(), "it is the generator's first draw");
    assert_ne!(drawn, step.replay().unwrap().item::<f64>("drawn").unwrap());
}

#[test]
fn h25_gradients_do_not_flow_through_updates() {
    let g = Graph::new();
    let engine = engine();
    let d = weight(&g, "d", 2.0);
    let w = weight(&g, "w", 3.0);
    d.set(d * w);
    let loss = d * w;
    g.output("gradient", loss.grad(w));
    Adam::new(0.0).apply(loss.grads([w]));
    let mut step = engine.capture(&g).unwrap();
    for want in [6.0, 18.0, 54.0] {
        assert_eq!(step.replay().unwrap().item::<f32>("gradient").unwrap(), want);
        assert_eq!(engine.read::<f32>("d").unwrap(), [want]);
    }
    assert_eq!(engine.read::<i64>("adam.w.step").unwrap(), [3]);
    assert!(matches!(engine.read::<f32>("adam.d.exp_avg"), Err(Error::UnknownName { .. })));
}
