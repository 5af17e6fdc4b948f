//! Short training runs of PyTorch in `f64`, with the models of `benches/peers/torch_steps.py`.
//!
//! `NAME.json` gives the model, its sizes, the optimizer, `clip_norm` and `accumulate`.
//! `NAME.safetensors` holds the initial weights (`init/*`), each step's `x`, `y`, `lr` and `loss`, the
//! first step's gradients (`grad/*`), and the final weights (`final/*`).

use std::path::{Path, PathBuf};
use std::process::Command;

use refrain::nn::Layer;
use refrain::optim::{Accumulate, Adam, AdamW, Optimizer, Sgd};
use refrain::{DType, Device, Engine, Grads, Graph, Init, Mode, Precision, Reduction, Tensor};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::Real;
use crate::models::gpt::{Gpt, Sizes};
use crate::models::{cnn::Cnn, mlp::Mlp, rnn::Rnn};
use crate::multi_rank::{Join, run_ranks};

fn numbers(file: &SafeTensors, key: &str) -> Vec<f64> {
    let tensor = file.tensor(key).unwrap_or_else(|error| panic!("{key}: {error}"));
    match tensor.dtype() {
        Dtype::F32 => tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()).collect(),
        Dtype::F64 => tensor.data().as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes)).collect(),
        Dtype::I64 => tensor.data().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes) as f64).collect(),
        other => panic!("{key} is {other}"),
    }
}

fn model(case: &Value, dtype: DType) -> Box<dyn Layer> {
    let size = |key: &str| case[key].as_u64().unwrap() as usize;
    let list = |key: &str| serde_json::from_value::<Vec<usize>>(case[key].clone()).unwrap();
    match case["model"].as_str().unwrap() {
        "mlp" => Box::new(Mlp::new(&list("widths"), dtype)),
        "rnn" => Box::new(Rnn::new(size("vocab"), size("width"), dtype)),
        "gpt" => {
            let sizes = Sizes {
                vocab: size("vocab"),
                width: size("width"),
                layers: size("layers"),
                heads: size("heads"),
                context: size("seq"),
            };
            Box::new(Gpt::new(sizes, dtype))
        }
        "cnn" => {
            Box::new(Cnn::new(&[vec![size("planes")], list("channels")].concat(), size("side"), size("classes"), dtype))
        }
        other => panic!("unknown model {other}"),
    }
}

fn update<'g>(case: &Value, lr: Tensor<'g>, grads: Grads<'g>) {
    let grads = case["clip_norm"].as_f64().map_or(grads.clone(), |limit| grads.clip_norm(limit));
    let rule = &case["optimizer"];
    let number = |key: &str| rule[key].as_f64().unwrap_or(0.0);
    let beta = |i: usize| rule["betas"][i].as_f64().unwrap();
    let decay = number("weight_decay");
    match rule["kind"].as_str().unwrap() {
        "sgd" => {
            let sgd = Sgd::new(lr).momentum(number("momentum")).weight_decay(decay);
            if rule["nesterov"] == true { sgd.nesterov() } else { sgd }.apply(grads)
        }
        "adam" => Adam::new(lr).betas(beta(0), beta(1)).eps(number("eps")).weight_decay(decay).apply(grads),
        "adamw" => AdamW::new(lr).betas(beta(0), beta(1)).eps(number("eps")).weight_decay(decay).apply(grads),
        other => panic!("unknown optimizer {other}"),
    }
}

fn run<T: Real>(path: &Path, precision: Precision, tolerance: f64) {
    run_on::<T>(&|| Engine::new(Device::best().unwrap()).unwrap(), path, precision, tolerance);
}

/// Returns whether the case has run. Several ranks need a batch that they can share, and a model with no BatchNorm.
fn run_on<T: Real>(join: Join, path: &Path, precision: Precision, tolerance: f64) -> bool {
    let name = path.file_stem().unwrap().to_string_lossy();
    let case: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let model = model(&case, T::DTYPE);
    let bytes = std::fs::read(path.with_extension("safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let reals = |values: &[f64]| values.iter().map(|&value| T::of(value)).collect::<Vec<_>>();
    let integers = |values: &[f64]| values.iter().map(|&value| value as i64).collect::<Vec<_>>();
    let is_text = file.tensor("x").unwrap().dtype() == Dtype::I64;

    let engine = join();
    let rank = engine.ranks().rank();
    let ranks = engine.ranks().count();
    let shape = |key| file.tensor(key).unwrap().shape().to_vec();
    if ranks > 1 && (case["model"] == "cnn" || !shape("x")[1].is_multiple_of(ranks)) {
        return false;
    }

    let g = Graph::new();
    let apply = Graph::new();
    let input = |key, dtype| g.input(key, dtype, [&[shape(key)[1] / ranks], &shape(key)[2..]].concat());
    let x = input("x", if is_text { DType::I64 } else { T::DTYPE });
    let logits = g.with_mode(Mode::Train, || g.with_precision(precision, || model.forward(x)));
    let loss = logits.cross_entropy(input("y", DType::I64));
    let lr = g.scalar("lr", DType::F32);
    g.output("loss", loss.all_reduce(Reduction::Mean));
    let grads = loss.param_grads();
    let means = grads.all_reduce();
    means.iter().for_each(|(param, gradient)| g.output(param.name(), gradient));
    let every = case["accumulate"].as_u64().unwrap() as usize;
    let accumulate = Accumulate::new(every as i64);
    match (every, ranks) {
        (1, _) => update(&case, lr, means),
        (_, 1) => _ = accumulate.step(grads, |mean| update(&case, lr, mean)),
        _ => update(&case, apply.scalar("lr", DType::F32), accumulate.add(grads).take(&apply)),
    }
    let mut step = engine.capture(&g).unwrap();
    let mut apply = (every > 1 && ranks > 1).then(|| engine.capture(&apply).unwrap());
    let keys =
        |prefix: &'static str| file.names().into_iter().filter_map(move |key| Some((key, key.strip_prefix(prefix)?)));
    assert_eq!(keys("grad/").count(), g.params("").len());
    keys("init/").for_each(|(key, param)| engine.write(param, &reals(&numbers(&file, key))).unwrap());

    let rates = numbers(&file, "lr");
    let x = numbers(&file, "x");
    let y = numbers(&file, "y");
    let batches = x.chunks(x.len() / rates.len()).zip(y.chunks(y.len() / rates.len())).zip(&rates);
    let runs = batches.zip(1..).map(|(((x, y), &lr), number)| {
        let [x, y] = [x, y].map(|all| &all[rank * all.len() / ranks..][..all.len() / ranks]);
        if is_text { step.feed("x", &integers(x)) } else { step.feed("x", &reals(x)) }.unwrap();
        step.feed("y", &integers(y)).unwrap();
        step.set("lr", lr).unwrap();
        let run = step.replay().unwrap();
        if let Some(apply) = apply.as_mut().filter(|_| number % every == 0) {
            apply.set("lr", lr).and_then(|()| apply.replay()).unwrap();
        }
        run
    });
    let runs: Vec<_> = runs.collect();

    let mut worst = 0.0_f64;
    let mut compare = |key: &str, got: Vec<T>| {
        let want = numbers(&file, key);
        assert_eq!(got.len(), want.len(), "{name}: {key}");
        let distance: f64 = got.into_iter().zip(&want).map(|(got, want)| (got.into() - want).powi(2)).sum();
        let error = (distance / want.iter().map(|want| want * want).sum::<f64>().max(f64::MIN_POSITIVE)).sqrt();
        assert!(error <= tolerance, "{name} in {}: {key} is off by {error:e}", T::DTYPE);
        worst = worst.max(error);
    };
    compare("loss", runs.iter().map(|run| run.item("loss").unwrap()).collect());
    if precision == Precision::Strict {
        keys("grad/").for_each(|(key, param)| compare(key, runs[0].vec(param).unwrap()));
        keys("final/").for_each(|(key, param)| compare(key, engine.read(param).unwrap()));
    }
    if ranks > 1 {
        let all = Graph::new();
        for param in g.params("") {
            all.output(
                param.name(),
                all.param(param.name(), T::DTYPE, param.shape(), Init::Zeros).get().all_gather(ranks),
            );
        }
        let run = engine.capture(&all).unwrap().replay().unwrap();
        for param in g.params("") {
            let bits: Vec<_> = run.vec::<T>(&param.name()).unwrap().into_iter().map(|x| x.into().to_bits()).collect();
            assert!(
                bits.chunks(bits.len() / ranks).all(|own| bits.starts_with(own)),
                "{name}: {param:?} differs by rank"
            );
        }
    }
    println!("{name} in {} ({precision:?}) on {ranks} x {}: worst error {worst:.1e}", T::DTYPE, engine.device());
    true
}

#[test]
fn training_in_f64() {
    crate::cases("training", "json").iter().for_each(|case| run::<f64>(case, Precision::Strict, 1e-9));
}

#[test]
fn training_in_f32() {
    crate::cases("training", "json").iter().for_each(|case| run::<f32>(case, Precision::Strict, 5e-5));
}

#[test]
fn training_losses_in_tf32() {
    crate::cases("training", "json").iter().for_each(|case| run::<f32>(case, Precision::Tf32, 5e-4));
}

#[test]
fn training_losses_in_mixed_precision() {
    for precision in [Precision::Bf16, Precision::F16] {
        crate::cases("training", "json").iter().for_each(|case| run::<f32>(case, precision, 5e-2));
    }
}

#[test]
fn training_on_the_sample_plug_in() {
    if crate::cases("training", "json").is_empty() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-pthread", "-Iinclude", "examples/plugin/sample.c", "-o"])
        .arg(folder.path().join("sample.so"));
    assert!(cc.status().unwrap().success());
    let mut tests = Command::new(std::env::current_exe().unwrap());
    tests
        .args(["training_in_f", "--nocapture"])
        .env("CUSTOM_DEVICE_ROOT", folder.path())
        .env("REFRAIN_DEVICE", "sample");
    let output = tests.env_remove("REFRAIN_CROSS_COMPILE").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("2 passed") && text.contains("x sample:0"), "{text}");
    println!("{text}");
}

#[test]
fn two_ranks_on_half_batches_match_one_and_hold_equal_bits() {
    let cases = crate::cases("training", "json");
    if cases.is_empty() {
        return;
    }
    run_ranks(2, |join| {
        let both = |case: &&PathBuf| {
            run_on::<f64>(join, case, Precision::Strict, 1e-9) & run_on::<f32>(join, case, Precision::Strict, 5e-5)
        };
        assert!(cases.iter().filter(both).count() > 0);
    });
}
