//! What goes around an optimizer: accumulation, loss scaling, schedules, averages and several shapes.

use refrain::optim::{Accumulate, Adam, Counters, Ema, LossScale, ModelAverage, Optimizer, Schedule, Sgd};
use refrain::{DType, Engine, Error, Graph, Init, Step, StepCache, Var};

use crate::support::{assert_close, engine, slow_zero};

fn weight<'g>(g: &'g Graph, name: &str, value: f64) -> Var<'g> {
    g.param(name, DType::F32, [], Init::Constant(value))
}

fn value(engine: &Engine, name: &str) -> f32 {
    engine.read(name).unwrap()[0]
}

#[test]
fn h14_accumulated_gradients_add_up_across_replays() {
    let g = Graph::new();
    let w = weight(&g, "w", 10.0);
    let applied = Accumulate::new(4)
        .step((w * g.scalar("slope", DType::F32) + slow_zero(&g)).param_grads(), |mean| Sgd::new(0.5).apply(mean));
    g.output("w", w);
    g.output("applied", applied);
    let mut step = engine().capture(&g).unwrap();
    let runs = [1, 2, 3, 4, 1, 2, 3, 4].map(|slope| step.set("slope", slope).and_then(|()| step.replay()).unwrap());
    assert_eq!(
        runs.each_ref().map(|run| run.item::<f32>("w").unwrap()),
        [10.0, 10.0, 10.0, 8.75, 8.75, 8.75, 8.75, 7.5]
    );
    assert!(runs.iter().all(|run| run.item::<bool>("applied").unwrap() == (run.number() % 4 == 0)));
}

#[test]
fn h14_weighted_batches_of_several_shapes_give_the_mean_over_all_rows() {
    let engine = engine();
    let mut steps = StepCache::new(&engine, 2, |g, &rows: &usize| {
        let loss = (weight(g, "w", 0.0) * g.input("x", DType::F32, [rows])).mean_all();
        _ = Accumulate::new(g.scalar("every", DType::I64))
            .weight(rows as i64)
            .step(loss.param_grads(), |mean| Sgd::new(1).apply(mean));
    });
    for (every, batch) in [(9, &[1.0_f32, 2.0, 3.0, 4.0][..]), (9, &[5.0, 6.0]), (1, &[7.0])] {
        assert_eq!(engine.read::<f32>("w").unwrap_or(vec![0.0]), [0.0]);
        steps.set("every", every).unwrap();
        steps.get(batch.len()).and_then(|step| step.feed("x", batch).and_then(|()| step.replay())).unwrap();
    }
    assert_eq!(value(&engine, "w"), -4.0);
}

#[test]
fn h15_a_skipped_step_is_decided_on_the_device_is_complete_and_is_reported() {
    let g = Graph::new();
    let engine = engine();
    let w = weight(&g, "w", 1.0);
    let other = weight(&g, "other", 1.0);
    let loss = w * g.scalar("slope", DType::F32) + other.get().square();
    let skipped = LossScale::new().initial(1024.0).growth(4, 2).step(loss, |grads| {
        let (first, second) = grads.partition(|param| param.name() == "w");
        Sgd::new(Schedule::constant(0.25).rate(&g, "schedule")).apply(first);
        Adam::new(0.1).apply(second);
    });
    g.output("skipped", skipped);
    let mut step = engine.capture(&g).unwrap();
    let others = || ["other", "adam.other.exp_avg", "adam.other.exp_avg_sq"].map(|name| value(&engine, name));
    for (slope, w, applied, scale) in [
        (1.0, 0.75, 1, 1024.0),
        (f32::INFINITY, 0.75, 1, 512.0),
        (1.0, 0.5, 2, 512.0),
        (1.0, 0.25, 3, 2048.0),
        (f32::NAN, 0.25, 3, 1024.0),
    ] {
        let before = others();
        let skipped: bool = step.set("slope", slope).and_then(|()| step.replay()).unwrap().item("skipped").unwrap();
        assert_eq!((skipped, others() == before), (!slope.is_finite(), skipped));
        assert_eq!((value(&engine, "w"), value(&engine, "loss_scale.scale")), (w, scale));
        assert_eq!(["schedule.step", "adam.other.step"].map(|name| engine.read::<i64>(name).unwrap()[0]), [applied; 2]);
    }
    (0..300).for_each(|_| drop(step.replay().unwrap()));
    step.set("slope", 1).and_then(|()| step.replay()).unwrap();
    assert_eq!(value(&engine, "w"), 0.0, "a long run of overflows does not take the scale to zero");
}

#[test]
fn a_schedule_is_the_same_on_the_host_and_on_the_device() {
    let cases = [
        (Schedule::constant(2.0).warm_up(4), [0.5, 1.0, 1.5, 2.0, 2.0, 2.0]),
        (Schedule::linear(2.0, 1.0, 4), [2.0, 1.75, 1.5, 1.25, 1.0, 1.0]),
        (Schedule::cosine(4.0, 0.0, 3).warm_up(1), [4.0, 4.0, 3.0, 1.0, 0.0, 0.0]),
        (Schedule::stepwise(8.0, 0.5, 2), [8.0, 8.0, 4.0, 4.0, 2.0, 2.0]),
        (Schedule::cosine(4.0, 1.0, 0), [1.0; 6]),
    ];
    let g = Graph::new();
    cases.iter().enumerate().for_each(|(i, (schedule, _))| g.output(i.to_string(), schedule.rate(&g, i.to_string())));
    let mut step = engine().capture(&g).unwrap();
    let runs = [(); 6].map(|()| step.replay().unwrap());
    for (i, (schedule, want)) in cases.iter().enumerate() {
        assert_close("host", &[0, 1, 2, 3, 4, 5].map(|step| schedule.at(step)), want, 1e-15);
        assert_close("device", &runs.each_ref().map(|run| run.item(&i.to_string()).unwrap()), want, 1e-15);
    }
    _ = cases[0].0.rate(&g, "0");
    assert!(matches!(g.check(), Err(Error::NameConflict { .. })), "one counter would advance twice a step");
}

/// A step in which `w` counts 1, 2, 3, and so on.
fn counting(g: &Graph) -> Var<'_> {
    let w = weight(g, "w", 0.0);
    w.set(w + 1);
    w
}

fn replay(step: &mut Step, times: usize) {
    (0..times).for_each(|_| drop(step.replay().unwrap()));
}

#[test]
fn applying_and_restoring_an_average_never_loses_the_trained_weights() {
    for (is_ema, mean) in [(false, 2.0), (true, 2.25)] {
        let g = Graph::new();
        let engine = engine();
        let average = if is_ema {
            Ema::new(0.5).accumulate([counting(&g)])
        } else {
            ModelAverage::new(0.5).accumulate([counting(&g)])
        };
        assert!(matches!(average.apply(&engine), Err(Error::UnknownName { .. })));
        let mut step = engine.capture(&g).unwrap();
        assert!(average.apply(&engine).unwrap_err().to_string().contains("no step has been accumulated"));
        replay(&mut step, 3);
        for _ in 0..2 {
            average.apply(&engine).unwrap();
            assert_eq!(value(&engine, "w"), mean);
        }
        assert!(
            matches!(step.replay().unwrap().wait(), Err(Error::RequirementFailed { message, .. }) if message.contains("restore"))
        );
        for _ in 0..2 {
            average.restore(&engine).unwrap();
            assert_eq!(value(&engine, "w"), 3.0);
        }
        replay(&mut step, 1);
        assert_eq!(value(&engine, "w"), 4.0);
    }
}

#[test]
fn counters_are_read_and_written_directly_and_from_a_graph() {
    let g = Graph::new();
    let engine = engine();
    let average = ModelAverage::new(1).window(2, g.scalar("max", DType::I64)).accumulate([counting(&g)]);
    let mut step = engine.capture(&g).unwrap();
    let counters = |[num_updates, num_accumulates, old_num_accumulates]: [i64; 3]| Counters {
        num_updates,
        num_accumulates,
        old_num_accumulates,
    };
    step.set("max", 1).unwrap();
    assert!(matches!(step.replay().unwrap().wait(), Err(Error::RequirementFailed { .. })), "min is above max");
    step.set("max", 100).unwrap();
    replay(&mut step, 3);
    assert_eq!(average.counters(&engine, "w").unwrap(), counters([3, 1, 2]));
    average.set_counters(&engine, "w", counters([16_383, 7, 5])).unwrap();
    replay(&mut step, 1);
    assert_eq!(
        (average.counters(&engine, "w").unwrap(), value(&engine, "average.w.sum_2")),
        (counters([16_384, 8, 5]), 7.0)
    );
    assert!(
        average.set_counters(&engine, "w", counters([1, -1, 0])).is_err() && average.counters(&engine, "v").is_err()
    );

    let g = Graph::new();
    let updates = g.state("average.w.num_updates", DType::I64, [], Init::Zeros);
    g.output("before", updates + slow_zero(&g).cast(DType::I64));
    average.record_counters(weight(&g, "w", 0.0), ["u", "n", "o"].map(|name| g.scalar(name, DType::I64)));
    let mut writer = engine.capture(&g).unwrap();
    let runs = (0..50_i64).map(|i| {
        writer.set("u", 1000 * i).and(writer.set("n", 1)).and(writer.set("o", i)).unwrap();
        writer.replay().and_then(|run| step.replay().map(|_| run)).unwrap()
    });
    let seen: Vec<i64> = runs.collect::<Vec<_>>().iter().skip(1).map(|run| run.item("before").unwrap()).collect();
    assert_eq!(seen, (0..49).map(|i| 1000 * i + 1).collect::<Vec<_>>());
    assert_eq!(average.counters(&engine, "w").unwrap(), counters([49_001, 2, 49]));
}

#[test]
fn h13_a_step_cache_is_bounded_and_keeps_no_stale_scalar_or_failure() {
    let engine = engine();
    let builds = std::cell::Cell::new(0);
    let mut steps = StepCache::new(&engine, 2, |g, &len: &usize| {
        builds.set(builds.get() + 1);
        let scale = g.scalar("scale", DType::F32);
        g.require_finite(scale);
        g.output("y", g.full(DType::F32, [len], scale));
    });
    let mut held = Vec::new();
    for (i, len) in [10_000, 20_000, 10_000, 30_000, 10_000, 20_000, 30_000, 10_000, 20_000].into_iter().enumerate() {
        steps.set("scale", i).unwrap();
        assert_eq!(steps.get(len).unwrap().replay().unwrap().vec::<f32>("y").unwrap(), vec![i as f32; len]);
        held.push(engine.memory().device);
    }
    assert_eq!((builds.get(), held[8]), (7, held[1]));

    assert!(matches!(steps.set("scael", 1), Err(Error::UnknownName { .. })));
    steps.set("scale", f32::NAN).unwrap();
    std::mem::forget(steps.get(10_000).unwrap().replay().unwrap());
    steps.get(20_000).unwrap();
    assert!(matches!(steps.get(1), Err(Error::NotFinite { .. })), "the step that makes room reports first");
    assert!(steps.get(1).is_ok() && matches!(steps.get(usize::MAX), Err(Error::SizeOverflow { .. })));
}

#[test]
fn state_that_two_users_would_corrupt_is_refused() {
    let g = Graph::new();
    let engine = engine();
    assert!(Ema::new(0.5).accumulate(g.params("")).apply(&engine).unwrap_err().to_string().contains("no variables"));
    let w = counting(&g);
    [0.5, 0.9].iter().for_each(|&decay| _ = Ema::new(decay).accumulate([w]));
    assert!(matches!(g.check(), Err(Error::NameConflict { .. })));

    let mut steps = StepCache::new(&engine, 2, |g, head: &&str| {
        _ = Accumulate::new(2).step(weight(g, head, 0.0).get().param_grads(), |mean| Sgd::new(1).apply(mean));
    });
    let outcomes = ["a", "b", "a"].map(|head| steps.get(head).unwrap().replay().unwrap().wait());
    assert!(matches!(outcomes, [Ok(()), Err(Error::RequirementFailed { .. }), Ok(())]), "{outcomes:?}");
    assert_eq!([value(&engine, "a"), value(&engine, "b")], [-1.0, 0.0]);
}

#[test]
fn not_even_a_gradient_is_gathered_at_applied_averages() {
    let g = Graph::new();
    let engine = engine();
    let mut average = None;
    _ = Accumulate::new(2)
        .step(weight(&g, "w", 0.0).get().param_grads(), |_| average = Some(Ema::new(0.5).accumulate(g.params(""))));
    let mut step = engine.capture(&g).unwrap();
    replay(&mut step, 2);
    average.unwrap().apply(&engine).unwrap();
    assert!(matches!(step.replay().unwrap().wait(), Err(Error::RequirementFailed { .. })));
}
