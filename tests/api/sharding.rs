//! Sharded training beside one rank on the whole batch, and checkpoints in parts.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use refrain::inspect::{Dump, Stage};
use refrain::nn::{Layer, Linear};
use refrain::optim::{Accumulate, AdamW, Ema, LossScale, Muon, Optimizer, Sgd};
use refrain::{
    DType, Device, Engine, Error, Graph, HostTensor, Init, Precision, Ranks, SaveOptions, Sharding, Step, Tensor,
};

use crate::examples::llama::Llama;
use crate::multi_rank::run_sharded_ranks;
use crate::support::{assert_close, child, refused, role};

const KINDS: [Sharding; 2] = [Sharding::Optimizer, Sharding::Weights];
const ROWS: usize = 12;

type Rule = for<'g> fn(Tensor<'g>);

fn adamw(loss: Tensor<'_>) {
    AdamW::new(0.01).apply(loss.param_grads().all_reduce().clip_norm(0.1));
}

fn lone_engine() -> Engine {
    Engine::with_ranks(Device::best().unwrap(), Ranks::threads(1).unwrap().remove(0)).unwrap()
}

/// No weight divides by the number of ranks, and one is used twice.
fn model(g: &Graph, rows: usize) -> Tensor<'_> {
    let layer = |name, inputs, outputs| Linear::new(name, inputs, outputs).dtype(DType::F64);
    let shared = layer("shared", 37, 37).init(Init::Orthogonal { gain: 1.0 });
    let x = layer("first", 31, 37).forward(g.input("x", DType::F64, [rows, 31])).tanh();
    let x = g.recompute(|| shared.forward(shared.forward(x).tanh()));
    layer("last", 37, 3).forward(x).mse_loss(0.5) + 1e-3 * shared.weight(g).get().square().sum_all()
}

struct Trainer {
    engine: Engine,
    step: Step,
    variables: Vec<refrain::Port>,
}

impl Trainer {
    fn new(engine: Engine, rule: Rule) -> Self {
        let g = Graph::new();
        rule(model(&g, ROWS / engine.ranks().count()));
        Self { step: engine.capture(&g).unwrap(), variables: g.variables(), engine }
    }

    fn train(&mut self, steps: std::ops::Range<usize>) {
        let ranks = self.engine.ranks();
        for step in steps {
            let batch = Vec::from_iter((0..ROWS * 31).map(|at| ((at + step * 1000) as f64).sin()));
            self.step.feed("x", batch.chunks(batch.len() / ranks.count()).nth(ranks.rank()).unwrap()).unwrap();
            self.step.replay().unwrap();
        }
    }

    /// Every variable, through a step that gathers it.
    fn values(&self) -> Vec<f64> {
        let g = Graph::new();
        let all = self.variables.iter().map(|port| g.state(port.name(), port.dtype(), port.shape(), Init::Zeros).get());
        g.output("all", g.concat(&Vec::from_iter(all.map(|x| x.cast(DType::F64).reshape(-1))), 0));
        self.engine.capture(&g).unwrap().replay().unwrap().vec("all").unwrap()
    }
}

fn trained(engine: Engine, rule: Rule, steps: usize) -> Trainer {
    let mut trainer = Trainer::new(engine, rule);
    trainer.train(0..steps);
    trainer
}

fn matches_one_rank(count: usize) {
    let rules: [Rule; 4] = [
        adamw,
        |loss| {
            let accumulate = Accumulate::new(2);
            _ = accumulate.step(loss.param_grads().all_reduce(), |mean| AdamW::new(0.01).apply(mean.clip_norm(0.1)));
        },
        |loss| {
            // The first step overflows.
            let scale = LossScale::new().initial(2e38).backoff(1e-20).all_reduce();
            _ = scale.step(loss * 1e280, |grads| {
                Sgd::new(0.1).momentum(0.9).apply(grads.map(|_, gradient| gradient * 1e-280))
            });
            _ = Ema::new(0.9).accumulate(loss.graph().params(""));
        },
        |loss| {
            let (matrices, rest) = loss.param_grads().all_reduce().partition(|param| param.shape().len() == 2);
            Muon::new(0.01).apply(matrices);
            Sgd::new(0.1).apply(rest);
        },
    ];
    run_sharded_ranks(count, |join| {
        for (number, rule) in rules.into_iter().enumerate() {
            let want = trained(lone_engine(), rule, 7).values();
            for sharding in KINDS {
                let found = trained(join(sharding), rule, 7).values();
                assert_close(&format!("rule {number}, {sharding:?}"), &found, &want, 1e-9);
            }
        }
    });
}

#[test]
fn two_ranks_match_one_on_the_whole_batch() {
    matches_one_rank(2);
}

#[test]
fn three_ranks_match_one_on_the_whole_batch() {
    matches_one_rank(3);
}

#[test]
fn four_ranks_match_one_on_the_whole_batch() {
    matches_one_rank(4);
}

#[test]
fn sharded_averages_are_applied_and_restored() {
    let values = |engine: Engine| {
        let g = Graph::new();
        adamw(model(&g, ROWS / engine.ranks().count()));
        let average = Ema::new(0.5).accumulate(g.params(""));
        let mut trainer = Trainer { step: engine.capture(&g).unwrap(), variables: g.variables(), engine };
        trainer.train(0..3);
        let applied = average.apply(&trainer.engine).map(|()| trainer.values()).unwrap();
        [applied, average.restore(&trainer.engine).map(|()| trainer.values()).unwrap()].concat()
    };
    run_sharded_ranks(3, |join| {
        KINDS
            .into_iter()
            .for_each(|sharding| assert_close("averages", &values(join(sharding)), &values(lone_engine()), 1e-9));
    });
}

fn llama_step(sizes: Llama) -> Graph {
    let g = Graph::new();
    let tokens = g.input("tokens", DType::I64, [1, 9]);
    let loss = g
        .with_precision(Precision::Bf16, || sizes.logits(tokens.narrow(1, 0, 8)))
        .cross_entropy(tokens.narrow(1, 1, 8));
    AdamW::new(1e-3).apply(loss.param_grads().all_reduce().clip_norm(1.0));
    g.output("loss", loss);
    g
}

#[test]
fn a_llama_in_mixed_precision_has_the_same_losses_in_less_memory() {
    let g = || {
        llama_step(Llama {
            vocab: 50,
            width: 96,
            hidden: 256,
            layers: 8,
            heads: 2,
            key_heads: 1,
            ..Llama::EIGHT_BILLION
        })
    };
    run_sharded_ranks(4, |join| {
        let [plain, optimizer, weights] = [Sharding::None, KINDS[0], KINDS[1]].map(|sharding| {
            let engine = join(sharding);
            let mut step = engine.capture(&g()).unwrap();
            let tokens = Vec::from_iter((0..9).map(|at| at * 5 + engine.ranks().rank() as i64));
            let losses =
                [0; 3].map(|_| step.feed("tokens", &tokens).and_then(|()| step.replay()?.item::<f32>("loss")).unwrap());
            (losses.map(f64::from), engine.memory().peak_device)
        });
        assert_close("optimizer", &optimizer.0, &plain.0, 5e-3);
        assert_close("weights", &weights.0, &plain.0, 5e-3);
        assert!(optimizer.1 < plain.1 && 2 * weights.1 < plain.1, "{:?}", [plain.1, optimizer.1, weights.1]);
    });
}

#[test]
fn the_backward_pass_gathers_each_weight_again() {
    let deep = |width: usize| {
        let g = Graph::new();
        let layer = |x, number| Linear::new(format!("layer{number}"), width, width).forward(x).tanh();
        let loss = (0..24).fold(g.input("x", DType::F32, [2, width]), layer).mse_loss(1.0);
        Sgd::new(0.1).apply(loss.param_grads().all_reduce());
        g.output("loss", loss);
        g
    };
    let plan = Dump::new(Stage::Plan).ranks(16).sharding(Sharding::Weights).render(&deep(4096)).unwrap();
    let workspace: usize = plan.split_once("bytes: ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    let weight = 4 * 4096 * 4096;
    assert!(workspace < 8 * weight, "{} weights", workspace / weight);
    run_sharded_ranks(2, |join| {
        let [plain, sharded] = [Sharding::None, Sharding::Weights].map(|sharding| {
            let mut step = join(sharding).capture(&deep(151)).unwrap();
            [0; 3].map(|_| {
                step.feed("x", &[0.5_f32; 302]).and_then(|()| step.replay()?.item::<f32>("loss")).unwrap().into()
            })
        });
        assert_close("losses", &sharded, &plain, 1e-5);
    });
}

#[test]
fn a_plan_gathers_weights_in_16_bits_and_scatters_gradients_during_the_backward_pass() {
    let g = llama_step(Llama {
        vocab: 512,
        width: 1024,
        hidden: 4096,
        layers: 8,
        heads: 8,
        key_heads: 2,
        ..Llama::EIGHT_BILLION
    });
    let plan = Dump::new(Stage::Plan).ranks(8).sharding(Sharding::Weights).render(&g).unwrap();
    let launches = Vec::from_iter(plan.lines().filter(|line| line.starts_with('#')));
    let last = |word| launches.iter().rposition(|line| line.contains(word)).unwrap();
    let bytes = |word| {
        let sizes = launches.iter().filter(|line| line.contains(word)).map(|line| line.split(" bytes").next().unwrap());
        8 * sizes.map(|start| start.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum::<usize>()
    };
    let weights: usize = g.params("").iter().map(|param| param.get().numel()).sum();
    assert_eq!(bytes("reduce_scatter"), 4 * weights);
    // Once for the forward pass, and once for the recomputed block with its gradient.
    assert!((3 * weights..=4 * weights + (4 << 20)).contains(&bytes("all_gather")), "{}", bytes("all_gather"));
    assert!(launches[..last("attention")].iter().filter(|line| line.contains("reduce_scatter")).count() >= 7);
}

#[test]
fn a_failed_launch_changes_no_share_and_the_ranks_can_still_save() {
    run_sharded_ranks(2, |join| {
        let engine = join(Sharding::Weights);
        let g = Graph::new();
        let x = g.input("x", DType::F32, [2000]);
        g.require_finite(x);
        let w = g.param("w", DType::F32, [2000], Init::Constant(1.0));
        Sgd::new(1.0).apply((w * x.isnan().if_else(1, x)).sum_all().param_grads().all_reduce());
        let mut step = engine.capture(&g).unwrap();
        let (owner, folder) = shared_folder(&engine);
        step.feed("x", &[if engine.ranks().rank() == 0 { 1.0 } else { f32::NAN }; 2000]).unwrap();
        let error = step.replay().unwrap().wait().unwrap_err();
        assert!(matches!(error, Error::NotFinite { .. } | Error::RankFailed { .. }), "{error}");
        engine.save_in_parts(&folder, &SaveOptions::new()).unwrap().wait().unwrap();
        // As a barrier: rank 0 removes the folder, and the other rank has to see the index first.
        shared_folder(&join(Sharding::None));
        if owner.is_some() {
            let alone = lone_engine();
            alone.load(&folder).and_then(|()| alone.capture(&g)).unwrap();
            assert_eq!(alone.read::<f32>("w").unwrap(), [1.0; 2000]);
        }
    });
}

#[test]
fn scalars_and_state_that_differ_by_rank_are_not_mixed() {
    run_sharded_ranks(3, |join| {
        let [whole, sharded] = [Sharding::None, Sharding::Weights].map(|sharding| {
            let engine = join(sharding);
            let own = engine.ranks().rank() as f64 + 1.0;
            let g = Graph::new();
            let weight = g.param("w", DType::F64, [10, 103], Init::Normal { mean: 0.0, std: 1.0 }).get();
            let local = g.state("local", DType::F64, [10, 103], Init::Zeros).get();
            let loss = (weight * g.scalar("scale", DType::F64)).sin().sum_all() + (weight * local).sum_all();
            // A loop may be a part of the update.
            let damped = |_, gradient| g.scan(gradient, g.arange(40), |x: Tensor<'_>, _| (x.sin(), ())).0;
            Sgd::new(0.1).apply(loss.param_grads().all_reduce().map(damped));
            g.output("loss", loss);
            let mut step = engine.capture(&g).unwrap();
            engine.write("local", &[own; 1030]).unwrap();
            step.set("scale", own).unwrap();
            [0, 1].map(|_| step.replay().unwrap().vec::<f64>("loss").unwrap()[0])
        });
        assert_close("losses", &sharded, &whole, 1e-9);
    });
}

#[test]
fn what_sharding_cannot_do_is_refused() {
    run_sharded_ranks(2, |join| {
        let engine = join(Sharding::Weights);
        let g = Graph::new();
        Sgd::new(0.1).minimize(model(&g, 2));
        refused(engine.capture(&g), "may differ between the ranks");
        let trainer = Trainer::new(engine.clone(), adamw);
        refused(engine.read::<f64>("first.weight"), "it is sharded");
        refused(engine.save(tempfile::tempdir().unwrap().path().join("all.safetensors")), "`save_in_parts`");
        let other = Graph::new();
        other.output("w", other.param("first.weight", DType::F64, [31, 37], Init::Zeros));
        refused(engine.capture(&other), "[37, 31]");
        let written = Vec::from_iter((0..31 * 37).map(f64::from));
        engine.write("first.weight", &written).unwrap();
        assert_eq!(trainer.values()[..written.len()], written);

        let engine = join(Sharding::Weights);
        engine.seed(engine.ranks().rank() as u64).unwrap();
        let g = Graph::new();
        adamw(model(&g, 2));
        refused(engine.capture(&g), "seeds or loads");

        let engine = join(Sharding::Weights);
        let g = Graph::new();
        let first = Init::Constant(engine.ranks().rank() as f64);
        g.output("sum", g.param("w", DType::F32, [1030], first).get().sum_all());
        refused(engine.capture(&g), "initial values");

        // The copy is made before the broadcast of its source.
        let engine = join(Sharding::Optimizer);
        engine.seed(engine.ranks().rank() as u64).unwrap();
        let g = Graph::new();
        let weight = g.param("w", DType::F32, [1030], Init::Normal { mean: 0.0, std: 1.0 });
        let master = g.state("master", DType::F32, [1030], Init::CopyOf("w".to_owned()));
        let next = master.get() - weight.get().sin().sum_all().param_grads().all_reduce().iter().next().unwrap().1;
        master.set(next);
        weight.set(next);
        refused(engine.capture(&g), "seeds or loads");
    });
}

/// A folder that the ranks of one test share, also if they are processes. Rank 0 removes it.
fn shared_folder(engine: &Engine) -> (Option<tempfile::TempDir>, PathBuf) {
    let g = Graph::new();
    g.output("name", g.scalar("name", DType::I64).broadcast_from(0));
    let mut step = engine.capture(&g).unwrap();
    step.set("name", fastrand::i64(0..)).unwrap();
    let name = format!("refrain-{}", step.replay().unwrap().item::<i64>("name").unwrap());
    let made = || tempfile::Builder::new().prefix(&name).rand_bytes(0).tempdir().unwrap();
    let owner = (engine.ranks().rank() == 0).then(made);
    step.replay().unwrap().wait().unwrap();
    (owner, std::env::temp_dir().join(&name).join("run"))
}

/// Goes on from step 3 to step 6 on ranks that are threads, whatever the device.
fn resumed(folder: &Path, count: usize, sharding: Sharding, loads_first: bool) -> Vec<f64> {
    let resume = |ranks: Ranks| {
        let engine = Engine::with_ranks(Device::cpu(), ranks.sharding(sharding)).unwrap();
        loads_first.then(|| engine.load(folder).unwrap());
        let mut trainer = Trainer::new(engine, adamw);
        (!loads_first).then(|| trainer.engine.load(folder).unwrap());
        trainer.train(3..6);
        trainer.values()
    };
    std::thread::scope(|scope| {
        let ranks =
            Vec::from_iter(Ranks::threads(count).unwrap().into_iter().map(|ranks| scope.spawn(|| resume(ranks))));
        ranks.into_iter().map(|rank| rank.join().unwrap()).next_back().unwrap()
    })
}

#[test]
fn a_run_that_three_ranks_save_resumes_on_two_and_on_one() {
    run_sharded_ranks(3, |join| {
        for sharding in KINDS {
            let mut trainer = trained(join(sharding), adamw, 1);
            let (owner, folder) = shared_folder(&trainer.engine);
            let earlier = trainer.engine.save_in_parts(&folder, &SaveOptions::new()).unwrap();
            trainer.train(1..3);
            let saving = trainer.engine.save_in_parts(&folder, &SaveOptions::new()).unwrap();
            trainer.train(3..6);
            earlier.wait().and(saving.wait()).unwrap();
            let want = trainer.values();
            if owner.is_some() {
                assert_eq!(folder.read_dir().unwrap().count(), 4);
                for (count, loads_first) in [(2, true), (2, false), (1, true)] {
                    assert_close("resumed", &resumed(&folder, count, Sharding::Weights, loads_first), &want, 1e-9);
                }
            }
        }
    });
}

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/parts-v1");

fn counting(g: &Graph) {
    let w = g.param("w", DType::F32, [5, 205], Init::values(&Vec::from_iter((0..1025).map(|x| x as f32))));
    let step = g.state("step", DType::I64, [], Init::Zeros);
    w.alias("tied");
    w.set(w + 1);
    step.set(step + 1);
}

/// The number of steps in a checkpoint of [`counting`], after checking that all of it is from that step.
fn steps_in(folder: &Path) -> refrain::Result<i64> {
    let engine = Engine::new(Device::cpu())?;
    let g = Graph::new();
    counting(&g);
    engine.load(folder).and_then(|()| engine.capture(&g))?;
    let step = engine.read::<i64>("step")?[0];
    assert_eq!(engine.read::<f32>("w")?, Vec::from_iter((step..step + 1025).map(|x| x as f32)));
    Ok(step)
}

#[test]
fn parts_of_version_1_load_and_export_as_hugging_faces_shards() {
    assert_eq!(steps_in(SAMPLE.as_ref()), Ok(1));
    let engine = Engine::new(Device::cpu()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let options = SaveOptions::new().only(|name| ["w", "step"].contains(&name)).float(DType::F16).shard_bytes(100);
    engine.load(SAMPLE).and_then(|()| engine.save_with(&folder, &options)).unwrap();
    let index = std::fs::read(folder.path().join("model.safetensors.index.json")).unwrap();
    let index: serde_json::Value = serde_json::from_slice(&index).unwrap();
    assert_eq!(index["metadata"]["total_size"], 2058);
    let w = HostTensor::load(folder.path().join(index["weight_map"]["w"].as_str().unwrap()), "w").unwrap();
    assert_eq!((w.dtype(), w.shape(), w.to_vec::<f32>().unwrap()[1024]), (DType::F16, &[5, 205][..], 1025.0));
    assert_ne!(index["weight_map"]["w"], index["weight_map"]["step"]);
    refused(engine.save_with(&folder, &options), "name a new one");
}

#[test]
fn a_damaged_folder_of_parts_is_refused() {
    let damaged = |damage: &dyn Fn(&Path, &[PathBuf])| {
        let folder = tempfile::tempdir().unwrap();
        let names = Path::new(SAMPLE).read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let mut files = Vec::from_iter(names.map(|name| folder.path().join(name)));
        files.sort();
        files
            .iter()
            .for_each(|file| _ = std::fs::copy(Path::new(SAMPLE).join(file.file_name().unwrap()), file).unwrap());
        damage(&files[3], &files[..3]);
        steps_in(folder.path())
    };
    let edited = |old: &str, new: &str| {
        damaged(&|index, _| std::fs::write(index, std::fs::read_to_string(index).unwrap().replace(old, new)).unwrap())
    };
    refused(damaged(&|_, parts| std::fs::remove_file(&parts[1]).unwrap()), "00002-of-00003");
    refused(damaged(&|_, parts| _ = std::fs::copy(&parts[2], &parts[1]).unwrap()), "do not make the tensor");
    refused(damaged(&|index, _| std::fs::remove_file(index).unwrap()), "has not been finished");
    refused(edited("205", "18446744073709551615"), "do not make the tensor");
    refused(edited("\"id\": \"", "\"id\": \"../"), "names no parts");
    refused(edited("\"version\": 1", "\"version\": 2"), "a newer Refrain");
    refused(edited("{", "["), "no index of parts");
}

#[test]
fn ranks_that_are_killed_in_a_save_leave_the_last_whole_checkpoint() {
    if let Some(folder) = role() {
        let save_for_ever = |ranks: Ranks| {
            let engine = Engine::with_ranks(Device::cpu(), ranks.sharding(Sharding::Weights)).unwrap();
            let g = Graph::new();
            counting(&g);
            let mut step = engine.capture(&g).unwrap();
            for count in 1.. {
                step.replay().and_then(|_| engine.save_in_parts(&folder, &SaveOptions::new())?.wait()).unwrap();
                (engine.ranks().rank() == 2).then(|| println!("saved {count}"));
            }
        };
        return std::thread::scope(|scope| {
            Ranks::threads(3).unwrap().into_iter().for_each(|ranks| _ = scope.spawn(|| save_for_ever(ranks)));
        });
    }
    let folder = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..30 {
        let test = "sharding::ranks_that_are_killed_in_a_save_leave_the_last_whole_checkpoint";
        let mut saver = child(test, folder.path().to_str().unwrap()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(saver.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut counts = lines.filter_map(|line| line.rsplit_once("saved ")?.1.parse::<i64>().ok());
        let first = counts.next().unwrap();
        std::thread::sleep(Duration::from_micros(random.u64(..50_000)));
        saver.kill().and_then(|()| saver.wait()).unwrap();
        let reported = counts.last().unwrap_or(first);
        assert!((reported..=reported + 1).contains(&steps_in(folder.path()).unwrap()));
    }
}

#[test]
fn a_rank_that_cannot_write_fails_the_save_of_all() {
    let folder = tempfile::tempdir().unwrap();
    let save = |ranks: Ranks| {
        let engine = Engine::with_ranks(Device::cpu(), ranks.sharding(Sharding::Weights)).unwrap();
        let g = Graph::new();
        counting(&g);
        engine.capture(&g).and_then(|mut step| step.replay()).unwrap();
        engine.save_in_parts(&folder, &SaveOptions::new()).unwrap().wait().unwrap();
        // Only the last rank's share overflows.
        engine.write("w", &Vec::from_iter((0..1025).map(|at| if at == 1024 { 1e9_f32 } else { 0.0 }))).unwrap();
        let saving = engine.save_in_parts(&folder, &SaveOptions::new().float(DType::F16)).unwrap();
        refused(saving.wait(), if engine.ranks().rank() == 0 { "another rank could not write" } else { "\"tied\"" });
    };
    std::thread::scope(|scope| {
        Ranks::threads(2).unwrap().into_iter().for_each(|ranks| _ = scope.spawn(|| save(ranks)))
    });
    assert_eq!(steps_in(folder.path()), Ok(1));
}
