//! Collectives and data parallelism.

use std::time::{Duration, Instant};

use clap::Parser;
use refrain::inspect::{Check, Dump, Feeds, Format, Profiler, Stage};
use refrain::nn::{Layer, Linear};
use refrain::optim::{AdamW, LossScale, Optimizer, Sgd};
use refrain::{
    DType, Device, Engine, Error, Graph, HostTensor, Init, Precision, Ranks, Reduction, Step, Target, Tensor,
};
use serde_json::Value;

use crate::examples::train_text;
use crate::multi_rank::{die, keep_to_one_core, run_ranks};
use crate::support::{child, engine, late, passes, refused, role};

/// An engine that is the only rank on purpose, whatever a launcher says.
fn lone_engine() -> Engine {
    Engine::with_ranks(Device::best().unwrap(), Ranks::threads(1).unwrap().remove(0)).unwrap()
}

fn rank_of(engine: &Engine) -> usize {
    engine.ranks().rank()
}

/// Adds the sum of all ranks' `x` to `total`, if it is finite on every rank.
fn summing(engine: &Engine) -> Step {
    let g = Graph::new();
    let x = g.scalar("x", DType::F32);
    let total = g.state("total", DType::F32, [], Init::Zeros);
    g.require_finite(x);
    total.set(total + x.clamp_max(100).all_reduce(Reduction::Sum));
    engine.capture(&g).unwrap()
}

fn add(step: &mut Step, x: f32) -> refrain::Result<refrain::Run> {
    step.set("x", x).and_then(|()| step.replay())
}

fn total(engine: &Engine) -> f32 {
    engine.read("total").unwrap()[0]
}

#[test]
fn each_collective_gives_its_result_with_many_launches_in_flight() {
    run_ranks(3, |join| {
        let engine = join();
        let g = Graph::new();
        let rank = rank_of(&engine) as f64;
        let x = g.input("x", DType::F64, [3, 2]);
        let types = [DType::F64, DType::F32, DType::BF16, DType::F16, DType::I32, DType::I64, DType::U8];
        for dtype in types {
            let x = x.cast(dtype);
            g.output(format!("sum {dtype}"), x.all_reduce(Reduction::Sum));
            g.output(format!("max {dtype}"), x.t().all_reduce(Reduction::Max).t());
            g.output(format!("own {dtype}"), x.reduce_scatter(Reduction::Min));
        }
        g.output("mean", x.all_reduce(Reduction::Mean));
        g.output("all", x.select(0, 0).all_gather(3));
        g.output("odd", (x % 2).eq(1).broadcast_from(1));
        g.output("twice", (x.all_reduce(Reduction::Sum) + x).all_reduce(Reduction::Sum));
        g.output("constant", g.ones(DType::I64, [2]).all_reduce(Reduction::Sum));
        g.output("empty", g.zeros(DType::F32, [0]).all_gather(3));
        let mut step = engine.capture(&Graph::parse(&Dump::new(Stage::Graph).render(&g).unwrap()).unwrap()).unwrap();
        let of = |round: f64, rank: f64| (0..6).map(move |i| round + 3.0 * rank + f64::from(i));
        let runs = (0..9)
            .map(|round| step.feed("x", &Vec::from_iter(of(round.into(), rank))).and_then(|()| step.replay()).unwrap());
        for (run, round) in runs.collect::<Vec<_>>().into_iter().zip((0..9).map(f64::from)) {
            let is = |name: &str, wanted: &mut dyn Iterator<Item = f64>| {
                let found = run.tensor(name).unwrap().to_vec().unwrap();
                let wanted = wanted.collect::<Vec<_>>();
                crate::support::assert_close(name, &found, &wanted, if name == "mean" { 1e-15 } else { 0.0 });
            };
            for dtype in types {
                is(&format!("sum {dtype}"), &mut of(round, 1.0).map(|x| 3.0 * x));
                is(&format!("max {dtype}"), &mut of(round, 2.0));
                is(&format!("own {dtype}"), &mut of(round, 0.0).skip(2 * rank as usize).take(2));
            }
            is("mean", &mut of(round, 1.0));
            is("all", &mut [0.0, 1.0, 2.0].into_iter().flat_map(|rank| of(round, rank).take(2)));
            is("odd", &mut of(round, 1.0).map(|x| x % 2.0));
            is("twice", &mut of(round, 1.0).map(|x| 12.0 * x));
            is("constant", &mut [3.0; 2].into_iter());
            is("empty", &mut std::iter::empty());
        }
    });
}

#[test]
fn gradients_are_those_of_the_sum_of_all_ranks_losses() {
    run_ranks(2, |join| {
        let engine = join();
        let g = Graph::new();
        let x = g.input("x", DType::F32, [2]);
        let weights = g.input("weights", DType::F32, [2]);
        let results = [
            ("sum", x.all_reduce(Reduction::Sum) * weights),
            ("mean", x.all_reduce(Reduction::Mean) * weights),
            ("gathered", x.all_gather(2) * weights.unsqueeze(1)),
            ("scattered", x.reduce_scatter(Reduction::Mean) * weights),
        ];
        results.iter().for_each(|(name, y)| g.output(name, y.sum_all().grad(x)));
        let mut step = engine.capture(&g).unwrap();
        let rank = rank_of(&engine);
        step.feed("x", &[0.0_f32; 2])
            .and_then(|()| step.feed("weights", &[[1.0_f32, 2.0], [10.0, 20.0]][rank]))
            .unwrap();
        let run = step.replay().unwrap();
        let wanted = [[11.0, 22.0], [5.5, 11.0], [[11.0, 22.0][rank]; 2], [1.5, 15.0]];
        assert_eq!(results.map(|(name, _)| run.vec::<f32>(name).unwrap()), wanted);
    });
}

fn perceptron<'g>(g: &'g Graph, widths: &[usize], rows: usize) -> Tensor<'g> {
    let layers = widths.windows(2).enumerate();
    let x = g.input("x", DType::F32, [rows, widths[0]]);
    layers
        .fold(x, |x, (i, sides)| Linear::new(format!("l{i}"), sides[0], sides[1]).forward(x).tanh())
        .square()
        .mean_all()
}

fn plan(g: &Graph, target: Target, ranks: usize) -> Vec<Value> {
    let text =
        Dump::new(Stage::Plan).format(Format::Json).target(target).ranks(ranks).source_lines(false).render(g).unwrap();
    serde_json::from_str::<Value>(&text).unwrap()["nodes"].as_array().unwrap().clone()
}

fn ancestors(plan: &[Value], launch: usize) -> Vec<usize> {
    let mut all = vec![launch];
    for later in (0..=launch).rev() {
        if all.contains(&later) {
            all.extend(
                plan[later]["after"].as_array().unwrap().iter().map(|edge| edge["from"].as_u64().unwrap() as usize),
            );
        }
    }
    all
}

#[test]
fn buckets_are_reduced_in_place_beside_the_rest_of_backward() {
    for (target, precision, width) in [
        (Target::Sm(90), Precision::Tf32, 256),
        (Target::Sm(90), Precision::Bf16, 4096),
        (Target::Cpu, Precision::Strict, 256),
    ] {
        let g = Graph::new();
        let loss = g.with_precision(precision, || perceptron(&g, &[width; 9], 2048));
        AdamW::new(1e-3).apply(loss.param_grads().all_reduce().clip_norm(1.0));
        let plan = plan(&g, target, 2);
        let having = |key: &str, words: &str| {
            Vec::from_iter((0..plan.len()).filter(|&i| plan[i][key].to_string().contains(words)))
        };
        let buckets = having("title", "all_reduce by mean");
        let verdict = having("title", "all_reduce by max")[0];
        let last_matmul = *having("kind", "matmul").last().unwrap();
        assert!((3..=9).contains(&buckets.len()), "{buckets:?}");
        assert!(buckets[0] < last_matmul && ancestors(&plan, *buckets.last().unwrap()).contains(&buckets[0]));
        if target != Target::Cpu {
            assert!(!ancestors(&plan, last_matmul).contains(&buckets[0]), "backward does not wait for it either");
        }
        for &bucket in &buckets {
            let places =
                |key: &str| Vec::from_iter(plan[bucket][key].as_array().unwrap().iter().map(|each| &each["place"]));
            assert!(!places("reads").is_empty() && places("reads") == places("writes"), "{}", plan[bucket]);
        }
        assert!(having("kind", "commit").iter().all(|&commit| ancestors(&plan, commit).contains(&verdict)));
    }
}

#[test]
fn two_ranks_on_half_batches_match_one_with_and_without_accumulation() {
    const WIDTHS: [usize; 4] = [7, 300, 200, 3];
    let trained = |engine: &Engine, accumulates: bool| {
        let rank = rank_of(engine);
        let rows = 8 / engine.ranks().count();
        let g = Graph::new();
        let apply = Graph::new();
        let grads = perceptron(&g, &WIDTHS, rows).param_grads();
        let grads =
            if accumulates { refrain::optim::Accumulate::new(1).add(grads).take(&apply) } else { grads.all_reduce() };
        Sgd::new(0.5).momentum(0.9).apply(grads.clip_norm(0.05));
        let [mut step, mut apply] = [&g, &apply].map(|g| engine.capture(g).unwrap());
        for round in 0..12 {
            let x = (rank * rows * 7..(rank + 1) * rows * 7).map(|i| ((i * 31 + round * 17) % 23) as f32 / 11.0 - 1.0);
            step.feed("x", &x.collect::<Vec<_>>()).and_then(|()| step.replay()).unwrap();
            (round % 3 == 2).then(|| apply.replay().unwrap());
        }
        let all = Graph::new();
        let each = g
            .params("")
            .into_iter()
            .map(|own| all.param(own.name(), DType::F32, own.shape(), Init::Zeros).get().flatten(0));
        all.output("all", all.concat(&each.collect::<Vec<_>>(), 0).all_gather(engine.ranks().count()));
        engine.capture(&all).unwrap().replay().unwrap().tensor("all").unwrap().to_vec::<f64>().unwrap()
    };
    run_ranks(2, |join| {
        for accumulates in [false, true] {
            let both = trained(&join(), accumulates);
            let alone = trained(&lone_engine(), accumulates);
            assert!(both[..alone.len()] == both[alone.len()..], "the ranks hold equal bits");
            crate::support::assert_close("weights", &both[..alone.len()], &alone, 1e-5);
        }
    });
}

#[test]
fn a_profile_times_the_collectives_too() {
    run_ranks(2, |join| {
        let engine = join();
        let g = Graph::new();
        // Conditional nodes and collective nodes share one numbering.
        let taken = g.scalar("taken", DType::Bool);
        let busy = g.state("busy", DType::F32, [1024; 2], Init::Zeros);
        let work = || g.when(taken, || busy.set((0..8).fold(busy.get(), |x, _| x.matmul(x).relu())));
        work();
        AdamW::new(1e-3).apply(perceptron(&g, &[512; 5], 64).param_grads().all_reduce());
        work();
        let mut feeds = Feeds::new(&g).unwrap();
        feeds.make_up().unwrap();
        let profile = Profiler::new().steps(3).run(&engine, &g, &feeds).unwrap();
        let report: Value = serde_json::from_str(&profile.render(Format::Json)).unwrap();
        let launches = report["nodes"].as_array().unwrap();
        assert!(launches.iter().filter(|launch| launch["title"].to_string().contains("all_reduce")).count() > 2);
        assert!(launches.iter().all(|launch| launch["time_us"].as_f64().is_some()), "{profile}");
    });
}

#[test]
fn one_rank_pays_nothing() {
    let titles = |reduces: bool| {
        let g = Graph::new();
        let grads = perceptron(&g, &[64; 4], 32).param_grads();
        AdamW::new(1e-3).apply(if reduces { grads.all_reduce() } else { grads });
        plan(&g, Target::Sm(90), 1).iter().map(|launch| launch["title"].to_string()).collect::<Vec<_>>()
    };
    assert_eq!(titles(true), titles(false));
    let engine = engine();
    let g = Graph::new();
    g.output("y", g.constant(&[1_i32, 2], [2]).all_gather(1).reduce_scatter(Reduction::Sum).broadcast_from(0));
    assert_eq!(engine.capture(&g).unwrap().replay().unwrap().vec::<i32>("y").unwrap(), [1, 2]);
}

#[test]
fn weights_start_as_rank_0s_and_random_numbers_differ() {
    run_ranks(2, |join| {
        let engine = join();
        let alone = lone_engine();
        let g = Graph::new();
        engine.seed(5 + rank_of(&engine) as u64).and_then(|()| alone.seed(5)).unwrap();
        let own = g.state("own", DType::I64, [], Init::Constant(rank_of(&engine) as f64));
        let w = g.param("w", DType::F32, [50], Init::Normal { mean: 0.0, std: 1.0 });
        let noise = g.uniform(DType::F32, [4]);
        g.output("noise", noise);
        g.output("apart", noise.all_reduce(Reduction::Max) - noise.all_reduce(Reduction::Min));
        let [run, single] = [&engine, &alone].map(|engine| engine.capture(&g).unwrap().replay().unwrap());
        assert!(engine.read::<f32>(&w.name()) == alone.read("w") && engine.read::<i64>(&own.name()).unwrap() == [0]);
        assert!(run.vec::<f32>("apart").unwrap().iter().all(|&gap| gap > 0.0));
        assert_eq!(run.vec::<f32>("noise") == single.vec("noise"), rank_of(&engine) == 0);

        // Later captures do not overwrite a rank's own values with rank 0's.
        engine.write("own", &[rank_of(&engine) as i64]).and_then(|()| engine.capture(&g)).unwrap();
        assert_eq!(engine.read::<i64>("own").unwrap(), [rank_of(&engine) as i64]);
    });
}

#[test]
fn a_graph_that_only_accumulates_starts_from_rank_0s_frozen_weights() {
    run_ranks(2, |join| {
        let engine = join();
        let g = Graph::new();
        let apply = Graph::new();
        let base = g.param("base", DType::F32, [], Init::Constant(1.0 + rank_of(&engine) as f64));
        let loss = base * g.param("w", DType::F32, [], Init::Zeros) * g.scalar("x", DType::F32);
        g.freeze([base]);
        Sgd::new(1.0).apply(refrain::optim::Accumulate::new(1).add(loss.param_grads()).take(&apply));
        add(&mut engine.capture(&g).unwrap(), [2.0, 4.0][rank_of(&engine)]).unwrap();
        engine.capture(&apply).unwrap().replay().unwrap();
        assert_eq!(engine.read::<f32>("w").unwrap(), [-3.0]);
    });
}

#[test]
fn different_graphs_are_an_error_at_build_on_every_rank() {
    run_ranks(2, |join| {
        let engine = join();
        let rank = rank_of(&engine);
        for (size, factor, name, aspect) in
            [(3 + rank, 1, "w", "ops"), (3, 1 + rank, "w", "ops"), (3, 1, ["w", "v"][rank], "variables")]
        {
            let g = Graph::new();
            let w = g.state(name, DType::F32, [], Init::Zeros);
            w.set((g.input("x", DType::F32, [size]) * factor as f64).all_reduce(Reduction::Sum).sum_all());
            refused(engine.capture(&g), &format!("rank 0 and rank 1 have different {aspect}"));
        }
        let g = Graph::new();
        g.output("y", g.arange(2).all_gather(3));
        refused(engine.capture(&g), "it needs 3 ranks, and the number of ranks is 2");
        refused(Check::new().run(&engine, &g, &Feeds::new(&g).unwrap()), "the reference is one rank");
        add(&mut summing(&engine), 1.0).unwrap();
        assert_eq!(total(&engine), 2.0);
    });
}

#[test]
fn ranks_that_replay_different_steps_commit_neither() {
    run_ranks(2, |join| {
        let engine = join();
        let mut steps = [summing(&engine), summing(&engine)];
        let outcome = add(&mut steps[rank_of(&engine)], 1.0).unwrap().wait();
        assert!(matches!(outcome, Err(Error::RankMismatch { .. })), "{outcome:?}");
        assert_eq!(total(&engine), 0.0);
    });
}

/// On one core, NCCL's thread is apt to send the last bytes only after the rank has seen its launch fail.
#[test]
fn the_first_rank_to_see_a_failure_does_not_cut_the_others_off() {
    run_ranks(2, |join| {
        keep_to_one_core();
        for culprit in [0, 1, 0, 1] {
            let engine = join();
            let mut step = summing(&engine);
            let is_culprit = rank_of(&engine) == culprit;
            match add(&mut step, if is_culprit { f32::NAN } else { 1.0 }).unwrap().wait() {
                Err(Error::NotFinite { .. }) if is_culprit => {}
                Err(Error::RankFailed { .. }) if !is_culprit => {}
                outcome => panic!("{outcome:?}"),
            }
        }
    });
}

#[test]
fn mistakes_with_collectives_are_named() {
    type Record = for<'g> fn(&'g Graph, Tensor<'g>);
    let mistakes: [(&str, Record); 8] = [
        ("cannot stand in a `when` block", |g, x| g.when(x.sum_all().gt(0), || _ = x.all_reduce(Reduction::Sum))),
        ("cannot stand in a `when` block", |g, x| {
            _ = refrain::optim::Accumulate::new(2)
                .step((x * g.param("w", DType::F32, [], Init::Zeros)).sum_all().param_grads(), |mean| {
                    _ = mean.all_reduce()
                })
        }),
        ("a float type", |g, _| _ = g.arange(2).all_reduce(Reduction::Mean)),
        ("a number type", |_, x| _ = x.gt(0).all_reduce(Reduction::Max)),
        ("at least one rank", |_, x| _ = x.all_gather(0)),
        ("a slice for each rank", |_, x| _ = x.sum_all().reduce_scatter(Reduction::Sum)),
        ("only sums, means and gathers", |_, x| _ = x.broadcast_from(0).sum_all().grad(x)),
        ("another graph", |_, x| {
            let other = Box::leak(Box::new(Graph::new()));
            _ = (x + other.ones(DType::F32, [2])).all_reduce(Reduction::Sum);
        }),
    ];
    for (words, record) in mistakes {
        let g = Graph::new();
        record(&g, g.input("x", DType::F32, [2]));
        refused(g.check(), words);
    }
    refused(Ranks::threads(0), "1 to 256");
    refused(Ranks::with_id([0; 128], 2, 2), "no rank 2 among 2");
    refused(Engine::with_ranks(Device::cpu(), Ranks::with_id([0; 128], 0, 2).unwrap()), "need GPUs");
    let twice = Ranks::threads(2).unwrap().remove(0);
    let _first = Engine::with_ranks(Device::cpu(), twice.clone()).unwrap();
    refused(Engine::with_ranks(Device::cpu(), twice), "has an engine already");
}

#[test]
fn an_engine_that_ignores_its_launcher_does_not_train_alone() {
    if role().is_none() {
        let variables =
            [("WORLD_SIZE", "2"), ("RANK", "1"), ("NCCL_COMM_ID", "127.0.0.1:1"), ("REFRAIN_DEVICE", "cpu")];
        assert_eq!(
            Engine::from_env().map(|alone| (alone.ranks().count(), alone.device().target())),
            Ok((1, engine().device().target()))
        );
        return passes(child("ranks::an_engine_that_ignores_its_launcher_does_not_train_alone", "").envs(variables));
    }
    let g = Graph::new();
    g.output("y", g.arange(2).all_reduce(Reduction::Sum));
    refused(engine().capture(&g), "`Engine::from_env`");
    refused(Engine::from_env(), "ranks that are processes need GPUs");
}

#[test]
fn a_collective_runs_even_if_only_an_untaken_block_needs_it() {
    run_ranks(2, |join| {
        let engine = join();
        let g = Graph::new();
        let go = g.scalar("go", DType::Bool);
        let sum = (g.scalar("x", DType::F32) * 2).all_reduce(Reduction::Sum);
        g.when(go, || g.output("sum", sum));
        let mut step = engine.capture(&g).unwrap();
        let rank = rank_of(&engine);
        step.set("go", rank == 0).unwrap();
        assert_eq!(add(&mut step, 1.0 + rank as f32).unwrap().item::<f32>("sum").ok(), (rank == 0).then_some(6.0));
    });
}

#[test]
fn an_overflow_on_one_rank_is_skipped_by_all() {
    run_ranks(2, |join| {
        let engine = join();
        let g = Graph::new();
        let loss = g.param("w", DType::F32, [], Init::Constant(1.0)) * g.scalar("x", DType::F32);
        g.output("skipped", LossScale::new().all_reduce().step(loss, |grads| Sgd::new(0.25).apply(grads)));
        let mut step = engine.capture(&g).unwrap();
        let runs = [[1.0, 1.0, 1.0], [3.0, f32::INFINITY, 1.0]][rank_of(&engine)].map(|x| add(&mut step, x).unwrap());
        assert_eq!(runs.map(|run| run.item::<bool>("skipped").unwrap()), [false, true, false]);
        assert_eq!([engine.read::<f32>("w").unwrap(), engine.read("loss_scale.scale").unwrap()], [[0.25], [32768.0]]);
    });
}

#[test]
fn a_failure_on_one_rank_commits_on_none_and_ends_the_communicator() {
    run_ranks(3, |join| {
        let engine = join();
        let mut step = summing(&engine);
        let rank = rank_of(&engine);
        let start = Instant::now();
        // The ranks queue different numbers of launches behind the bad one, and each waits for its last first.
        let values = [1.0, if rank == 1 { f32::INFINITY } else { 1.0 }, 1.0, 1.0];
        let runs: Vec<_> = values[..2 + rank].iter().map_while(|&x| add(&mut step, x).ok()).collect();
        assert!(runs[1..].iter().rev().all(|run| run.wait().is_err()) && start.elapsed() < Duration::from_secs(60));
        let error = runs[1].wait().unwrap_err();
        assert!(
            if rank == 1 {
                matches!(error, Error::NotFinite { .. })
            } else {
                matches!(error, Error::RankFailed { .. })
            },
            "{error}"
        );

        assert_eq!(total(&engine), 3.0);
        engine.save(tempfile::NamedTempFile::new().unwrap().path()).unwrap();
        assert!(matches!(add(&mut step, 1.0), Err(Error::CommunicatorEnded { cause, .. }) if *cause == error));
        let g = Graph::new();
        g.output("y", g.arange(2).sum_all());
        assert_eq!(engine.capture(&g).unwrap().replay().unwrap().item::<i64>("y").unwrap(), 1, "local steps still run");
        g.output("z", g.arange(2).all_gather(3));
        assert!(matches!(engine.capture(&g), Err(Error::CommunicatorEnded { .. })));
    });
}

#[test]
fn a_launch_that_is_discarded_on_one_rank_commits_on_none() {
    run_ranks(2, |join| {
        let engine = join();
        let g = Graph::new();
        g.require_finite(late(g.scalar("x", DType::F32)));
        let mut local = engine.capture(&g).unwrap();
        let mut step = summing(&engine);
        // If a rank sees its failure before it launches, the other has to time out.
        engine.set_collective_timeout(Duration::from_secs(5));
        let queued = add(&mut local, [1.0, f32::NAN][rank_of(&engine)]).and_then(|_| add(&mut step, 1.0));
        assert!(queued.and_then(|_| engine.sync()).is_err());
        assert_eq!(total(&engine), 0.0);
    });
}

#[test]
fn h20_a_step_outlives_its_engine_and_ends_cleanly() {
    run_ranks(2, |join| {
        let engine = join();
        let g = Graph::new();
        g.output("sum", g.scalar("x", DType::F32).all_reduce(Reduction::Sum));
        let mut step = engine.capture(&g).unwrap();
        let x = 1.0 + rank_of(&engine) as f32;
        drop(engine);
        assert!((0..3).all(|_| add(&mut step, x).unwrap().item::<f32>("sum").unwrap() == 3.0));
        add(&mut step, x).unwrap();
    });
}

const TIMEOUT: Duration = Duration::from_millis(700);

fn expect_timeout(engine: &Engine, step: &mut Step, before: f32) {
    engine.set_collective_timeout(TIMEOUT);
    let start = Instant::now();
    let queued = (0..6).try_for_each(|_| add(step, 1.0).map(drop)).and_then(|()| engine.sync());
    assert!(matches!(queued, Err(Error::CollectiveTimeout { timeout: TIMEOUT, .. })), "{queued:?}");
    assert!(start.elapsed() >= TIMEOUT && total(engine) == before);
    engine.save(tempfile::NamedTempFile::new().unwrap().path()).unwrap();
}

#[test]
fn h20_a_rank_that_never_launches_gives_the_other_a_timeout() {
    run_ranks(2, |join| {
        let engine = join();
        let mut step = summing(&engine);
        match rank_of(&engine) {
            0 => expect_timeout(&engine, &mut step, 0.0),
            _ => std::thread::sleep(3 * TIMEOUT),
        }
    });
}

/// Its check fails unless both ranks have added 1.
fn counting(engine: &Engine) -> Step {
    let g = Graph::new();
    let count = (g.scalar("x", DType::F32) * 2).all_reduce(Reduction::Sum);
    g.require_finite(count.eq(4).cast(DType::F32).log());
    g.state("total", DType::F32, [], Init::Zeros).set(count);
    engine.capture(&g).unwrap()
}

#[test]
fn a_check_is_not_blamed_for_what_a_broken_collective_leaves() {
    run_ranks(2, |join| {
        let stalled = join();
        let astray = join();
        let mut step = counting(&stalled);
        let mut steps = [counting(&astray), counting(&astray)];
        let error = add(&mut steps[rank_of(&astray)], 3.0).and_then(|run| run.wait()).unwrap_err();
        assert!(matches!(error, Error::RankMismatch { .. }), "{error}");
        match rank_of(&stalled) {
            0 => expect_timeout(&stalled, &mut step, 0.0),
            _ => std::thread::sleep(3 * TIMEOUT),
        }
    });
}

#[test]
fn h20_a_rank_that_dies_in_mid_run_gives_the_other_a_timeout() {
    run_ranks(2, |join| {
        let engine = join();
        let mut step = summing(&engine);
        (0..20).for_each(|_| drop(add(&mut step, 1.0).unwrap()));
        assert_eq!(total(&engine), 40.0);
        if rank_of(&engine) == 0 && engine.device().target() == Target::Cpu {
            return expect_timeout(&engine, &mut step, 40.0);
        }
        if rank_of(&engine) == 0 {
            // NCCL sees the connection close, so the timeout is not needed.
            engine.set_collective_timeout(Duration::from_secs(20));
            let queued = (0..6).try_for_each(|_| add(&mut step, 1.0).map(drop)).and_then(|()| engine.sync());
            assert!(matches!(queued, Err(Error::CollectiveTimeout { cause: Some(_), .. })), "{queued:?}");
            assert_eq!(total(&engine), 40.0);
            return engine.save(tempfile::NamedTempFile::new().unwrap().path()).unwrap();
        }
        // What it has sent gets time to arrive.
        std::thread::sleep(TIMEOUT / 4);
        die(&engine);
    });
}

#[test]
fn a_missing_rank_holds_up_neither_a_build_nor_a_drop() {
    run_ranks(2, |join| {
        let building = join();
        let dropping = join();
        let g = Graph::new();
        let mut step = summing(&dropping);
        if rank_of(&building) == 1 {
            return std::thread::sleep(4 * TIMEOUT);
        }
        [&building, &dropping].iter().for_each(|engine| engine.set_collective_timeout(TIMEOUT));
        g.output("y", g.arange(2).all_gather(2));
        assert!(matches!(building.capture(&g), Err(Error::CollectiveTimeout { .. })));
        add(&mut step, 1.0).unwrap();
        drop((dropping, step));
    });
}

/// From then on, calls of the driver take turns.
fn profile_alone() {
    let g = Graph::new();
    g.output("y", g.state("x", DType::F32, [4], Init::Zeros) * 2);
    Profiler::new().steps(1).run(&lone_engine(), &g, &Feeds::new(&g).unwrap()).unwrap();
}

#[test]
fn a_rank_that_dies_during_a_build_hangs_no_rank_that_has_profiled() {
    run_ranks(2, |join| {
        profile_alone();
        let engine = join();
        drop(summing(&engine));
        // NCCL may have to connect the ranks anew for large collectives.
        let g = Graph::new();
        let x = g.state("x", DType::F32, [1 << 22], Init::Zeros);
        x.set(
            x.get()
                .all_reduce(Reduction::Sum)
                .reshape([2, 1 << 21])
                .reduce_scatter(Reduction::Sum)
                .all_gather(2)
                .reshape([1 << 22]),
        );
        if rank_of(&engine) == 1 {
            // It fails once the ranks have compared their graphs.
            engine.set_memory_budget(Some(8 << 20));
            assert!(matches!(engine.capture(&g), Err(Error::OutOfMemory { .. })));
            std::thread::sleep(TIMEOUT);
            return die(&engine);
        }
        engine.set_collective_timeout(8 * TIMEOUT);
        let error = engine.capture(&g).unwrap_err();
        assert!(matches!(error, Error::CollectiveTimeout { .. } | Error::Backend { .. }), "{error}");
        assert_eq!(total(&engine), 0.0);
        profile_alone();
    });
}

#[test]
fn a_missing_rank_hangs_no_rank_that_has_profiled_and_frees_memory() {
    run_ranks(2, |join| {
        profile_alone();
        let engine = join();
        let mut step = summing(&engine);
        let other = lone_engine();
        let memory = other.pinned::<f32>([1 << 20]).unwrap();
        if rank_of(&engine) == 1 {
            return std::thread::sleep(12 * TIMEOUT);
        }
        engine.set_collective_timeout(TIMEOUT);
        let run = add(&mut step, 1.0).unwrap();
        // On a GPU, this waits for that launch.
        drop((memory, other));
        let error = run.wait().unwrap_err();
        assert!(matches!(error, Error::CollectiveTimeout { cause: None, .. }), "{error}");
    });
}

#[test]
fn train_text_resumes_with_another_number_of_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let train = |file: &str, steps: &str, count: usize| {
        let path = folder.path().join(file);
        let sizes = "train_text README.md --batch 6 --layers 1 --width 16 --context 8 --sample 0";
        let args =
            [sizes.split(' ').collect(), vec!["--steps", steps, "--checkpoint", path.to_str().unwrap()]].concat();
        std::thread::scope(|scope| {
            for ranks in Ranks::threads(count).unwrap() {
                let start = || Engine::with_ranks(Device::cpu(), ranks);
                scope.spawn(|| train_text::run(train_text::Options::parse_from(&args), start).unwrap());
            }
        });
        HostTensor::load_all(&path).unwrap()
    };
    let [alone, mixed] = [("alone", [1, 1]), ("mixed", [2, 3])].map(|(file, [first, second])| {
        assert_eq!(train(file, "3", first)["steps"].to_vec::<i64>().unwrap(), [3]);
        train(file, "6", second)
    });
    assert!(alone.keys().eq(mixed.keys()) && mixed["steps"].to_vec::<i64>().unwrap() == [6]);
    // Adam turns the rounding noise of a gradient that is truly 0 into whole steps, so moments are compared.
    for (name, tensor) in alone.iter().filter(|(name, _)| name.contains("exp_avg")) {
        crate::support::assert_close(name, &mixed[name].to_vec().unwrap(), &tensor.to_vec().unwrap(), 1e-5);
    }
}

#[test]
fn the_sample_of_version_1_with_collectives_runs() {
    run_ranks(2, |join| {
        let engine = join();
        let mut step = engine.capture(&Graph::load("tests/samples/graph-v1-collectives.rfn").unwrap()).unwrap();
        step.feed("x", &[[1_f32, 8.0], [3.0, 4.0]][rank_of(&engine)]).unwrap();
        let run = step.replay().unwrap();
        let found = ["sum", "mean", "most", "second", "all", "own"].map(|name| run.vec::<f32>(name).unwrap()).concat();
        let own = [1.0, 4.0][rank_of(&engine)];
        assert_eq!(found, [4.0, 12.0, 2.0, 6.0, 3.0, 8.0, 3.0, 4.0, 1.0, 8.0, 3.0, 4.0, own]);
    });
}
