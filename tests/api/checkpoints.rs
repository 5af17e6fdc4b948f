//! Saving and loading. `processes.rs` has the tests that need a second process.

use std::path::Path;

use refrain::nn::{Layer, Linear};
use refrain::optim::{Accumulate, AdamW, Ema, LossScale, ModelAverage, Optimizer, Schedule, Sgd};
use refrain::{DType, Engine, Error, Graph, Init, LoadOptions, Mode, SaveOptions, Step};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::support::{assert_close, engine};

/// A step that has every kind of state, and draws its own batches.
pub fn training_step(engine: &Engine) -> refrain::Result<Step> {
    let g = Graph::new();
    let x = g.with_mode(Mode::Train, || g.normal(DType::F32, [8, 3]).dropout(0.25));
    let loss = Linear::new("fc", 3, 2).forward(x).mse_loss(x.slice(1, ..2));
    _ = LossScale::new().growth(2, 4).step(loss, |grads| {
        _ = Accumulate::new(2).step(grads, |mean| {
            let (weights, biases) = mean.partition(|param| param.shape().len() == 2);
            AdamW::new(Schedule::cosine(0.1, 0.0, 10).rate(&g, "schedule")).apply(weights);
            Sgd::new(0.1).momentum(0.9).apply(biases);
            ModelAverage::new(0.5).window(2, 3).accumulate(g.params(""));
            Ema::new(0.9).accumulate(g.params(""));
        });
    });
    engine.capture(&g)
}

pub fn train(engine: &Engine, steps: usize) {
    let mut step = training_step(engine).unwrap();
    (0..steps).for_each(|_| drop(step.replay().unwrap()));
}

/// The bytes of a checkpoint of `engine`.
pub fn saved(engine: &Engine) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    engine.save(file.path()).unwrap();
    std::fs::read(file.path()).unwrap()
}

/// Writes `f32` tensors as another program would, with no metadata.
fn foreign(path: &Path, tensors: &[(&str, &[usize], &[f32])]) {
    let views = tensors.iter().map(|(key, shape, values)| {
        (*key, TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values)).unwrap())
    });
    std::fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

fn declare(engine: &Engine, dtype: DType, names: &[&str]) -> refrain::Result<Step> {
    let g = Graph::new();
    names.iter().for_each(|name| _ = g.param(name, dtype, [1], Init::Constant(1.0)));
    engine.capture(&g)
}

#[test]
fn h4_storage_neither_moves_nor_dies_under_a_graph() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let engine = engine();
    let mut step = {
        let g = Graph::new();
        g.output(
            "y",
            g.param("w", DType::F32, [], Init::Constant(2.0)) * g.param("x", DType::F32, [], Init::Constant(3.0)),
        );
        engine.capture(&g).unwrap()
    };
    let before = step.replay().unwrap();
    foreign(file.path(), &[("w", &[], &[5.0]), ("x", &[], &[3.0])]);
    engine.load(file.path()).unwrap();
    let loaded = step.replay().unwrap();
    foreign(file.path(), &[("w", &[], &[7.0]), ("x", &[1], &[3.0])]);
    assert!(matches!(engine.load(file.path()), Err(Error::CheckpointMismatch { name, .. }) if name == "x"));
    let refused = step.replay().unwrap();
    (0..50).for_each(|i| drop(declare(&engine, DType::F32, &[&format!("filler{i}")]).unwrap()));
    assert_eq!(
        [before, loaded, refused, step.replay().unwrap()].map(|run| run.item::<f32>("y").unwrap()),
        [6.0, 15.0, 15.0, 15.0]
    );
}

#[test]
fn a_load_before_capture_is_held_checked_then_and_not_lost_by_a_save() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let first = engine();
    train(&first, 5);
    first.save(file.path()).unwrap();

    let second = engine();
    second.load(file.path()).unwrap();
    assert!(saved(&second) == saved(&first));
    let g = Graph::new();
    Linear::new("fc", 3, 3).weight(&g);
    assert!(matches!(second.capture(&g), Err(Error::CheckpointMismatch { name, .. }) if name == "fc.weight"));
    let missing = declare(&second, DType::F32, &["model.fc.bias"]).unwrap_err().to_string();
    assert!(missing.contains("no key \"model.fc.bias\", but has \"fc.bias\""), "{missing}");

    // An evaluation claims the weights, and the optimizer's state waits for its own graph.
    let g = Graph::new();
    g.output("y", Linear::new("fc", 3, 2).forward(g.ones(DType::F32, [3])));
    second.capture(&g).unwrap();
    assert!(saved(&second) == saved(&first));
    [&first, &second].iter().for_each(|engine| train(engine, 5));
    assert!(saved(&second) == saved(&first));
}

#[test]
fn a_graph_lists_the_variables_that_a_checkpoint_holds_of_it() {
    let g = Graph::new();
    let engine = engine();
    let x = g.data("rows", DType::F32, [4, 3], Init::Zeros) + g.normal(DType::F32, [4, 3]);
    Sgd::new(0.1).momentum(0.9).minimize(Linear::new("fc", 3, 2).forward(x).mse_loss(0.0));
    let mut names: Vec<_> = g.variables().iter().map(|port| port.name().to_owned()).collect();
    assert_eq!(names, ["fc.weight", "fc.bias", "sgd.fc.weight.momentum_buffer", "sgd.fc.bias.momentum_buffer"]);

    let _step = engine.capture(&g).unwrap();
    let bytes = saved(&engine);
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let mut keys = file.names();
    names.extend(["refrain.seed", "refrain.draws"].map(str::to_owned));
    keys.sort();
    names.sort();
    assert_eq!(keys, names);
}

#[test]
fn what_a_file_must_hold_depends_on_who_wrote_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let trained = engine();
    train(&trained, 3);
    let is_refused = |wanted: &str| matches!(trained.load(file.path()), Err(Error::CheckpointMismatch { name, .. }) if name.starts_with(wanted));

    foreign(file.path(), &[("fc.weight", &[2, 3], &[1.0; 6])]);
    assert!(is_refused("fc.bias"));
    trained.load_with(file.path(), &LoadOptions::new().allow_missing()).unwrap();
    foreign(file.path(), &[("fc.weight", &[2, 3], &[2.0; 6]), ("fc.bias", &[2], &[2.0; 2]), ("unused", &[], &[0.0])]);
    trained.load(file.path()).unwrap();
    assert_eq!(trained.read::<f32>("fc.weight").unwrap(), [2.0; 6]);

    engine().save(file.path()).unwrap();
    assert!(is_refused("accumulate."), "our own whole checkpoint lacks the optimizer's state");
    trained.save_with(file.path(), &SaveOptions::new().only(|name| name == "fc.bias")).unwrap();
    trained.write("fc.bias", &[0.0_f32; 2]).and_then(|()| trained.load(file.path())).unwrap();
    assert_eq!(trained.read::<f32>("fc.bias").unwrap(), [2.0; 2]);
}

#[test]
fn some_variables_other_keys_and_another_float_type() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let source = engine();
    declare(&source, DType::F32, &["a", "b", "c"]).unwrap();
    source.write("a", &[257.0_f32]).and(source.write("b", &[1e6_f32])).unwrap();
    let renamed = |name: &str| format!("model.{name}");
    source
        .save_with(file.path(), &SaveOptions::new().only(|name| name < "c").rename(renamed).float(DType::BF16))
        .unwrap();
    let bytes = std::fs::read(file.path()).unwrap();
    let mut listed: Vec<_> = SafeTensors::deserialize(&bytes)
        .unwrap()
        .iter()
        .map(|(key, tensor)| (key.to_owned(), tensor.dtype()))
        .collect();
    listed.sort();
    assert_eq!(listed, [(renamed("a"), Dtype::BF16), (renamed("b"), Dtype::BF16)]);

    let refused = [
        SaveOptions::new().float(DType::F16),
        SaveOptions::new().float(DType::I32),
        SaveOptions::new().rename(|_| "same".into()),
        SaveOptions::new().only(|_| false),
    ];
    assert!(
        refused
            .iter()
            .all(|options| matches!(source.save_with(file.path(), options), Err(Error::InvalidArgument { .. })))
    );
    assert_eq!(std::fs::read(file.path()).unwrap(), bytes);

    let target = engine();
    let options = LoadOptions::new().rename(renamed);
    declare(&target, DType::F16, &["a", "b"]).unwrap();
    let values = || ["a", "b"].map(|name| target.read::<refrain::f16>(name).unwrap()[0].to_f32());
    assert!(target.load_with(file.path(), &options).unwrap_err().to_string().contains("convert_floats"));
    assert!(
        target
            .load_with(file.path(), &options.clone().convert_floats())
            .unwrap_err()
            .to_string()
            .contains("overflows f16")
    );
    assert!(
        target.load(file.path()).unwrap_err().to_string().contains("model.a"),
        "a load that would do nothing is refused"
    );
    assert_eq!(values(), [1.0, 1.0]);
    target.load_with(file.path(), &options.convert_floats().only(|name| name == "a")).unwrap();
    assert_eq!(values(), [256.0, 1.0]);
}

#[test]
fn a_damaged_file_is_named_and_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let engine = engine();
    let path = directory.path().join("damaged");
    train(&engine, 1);
    let old = saved(&engine);
    train(&engine, 2);
    let current = saved(&engine);
    let load = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        engine.load(&path)
    };
    let with_header = |header: &str| [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat();
    let claiming = |shape: &str, end: u64| {
        with_header(&format!(r#"{{"w":{{"dtype":"F32","shape":{shape},"data_offsets":[0,{end}]}}}}"#))
    };
    let mut damaged: Vec<_> = (0..old.len()).step_by(7).map(|len| (old[..len].to_vec(), "")).collect();
    damaged.extend([
        (old[..old.len() - 1].to_vec(), "cut short"),
        ([&old[..], &[0]].concat(), "stray bytes"),
        (claiming("[1000000,1000000]", 4_000_000_000_000), "claims 4000000000000 bytes"),
        (claiming("[4294967296,4294967296,4]", 4), "header is wrong"),
        (claiming("[1]", u64::MAX), "header is wrong"),
        (with_header(&"[".repeat(100_000)), "header is wrong"),
        (u64::MAX.to_le_bytes().to_vec(), "claims a header"),
        (b"PK\x03\x04\0\0\x08\x08 and so on".to_vec(), "torch.save"),
    ]);
    for (bytes, cause) in damaged {
        assert!(
            matches!(load(&bytes), Err(Error::InvalidCheckpoint { reason, .. }) if reason.contains(cause)),
            "{cause}: {:?}",
            load(&bytes)
        );
    }
    let newer =
        with_header(r#"{"__metadata__":{"refrain.version":"2"},"w":{"dtype":"F32","shape":[],"data_offsets":[0,4]}}"#);
    assert!(matches!(load(&newer), Err(Error::VersionMismatch { .. })));
    assert!(matches!(engine.load(directory.path()), Err(Error::InvalidCheckpoint { .. })));
    assert!(matches!(
        engine.load(path.with_extension("absent")),
        Err(Error::Io { kind: std::io::ErrorKind::NotFound, .. })
    ));
    assert!(
        [directory.path().to_owned(), path.join("below a file")]
            .iter()
            .all(|path| matches!(engine.save(path), Err(Error::Io { .. })))
    );
    assert!(saved(&engine) == current);

    // Any change to the header loads or is refused, and a refusal changes nothing.
    let mut random = fastrand::Rng::with_seed(0);
    let header = u64::from_le_bytes(old[..8].try_into().unwrap()) as usize;
    for _ in 0..300 {
        let mut mutated = old.clone();
        mutated[random.usize(..8 + header)] = b"0123456789\",[]{}-e\xff"[random.usize(..19)];
        load(&current).unwrap();
        assert!(load(&mutated).is_ok() || engine.read::<i64>("refrain.draws").unwrap() == [3]);
    }
}

#[test]
fn concurrent_saves_take_turns_and_a_link_is_followed() {
    let directory = tempfile::tempdir().unwrap();
    let [path, link] = ["real", "link"].map(|name| directory.path().join(name));
    engine().save(&path).unwrap();
    std::os::unix::fs::symlink(&path, &link).unwrap();
    std::thread::scope(|scope| {
        for len in [10, 100_000, 300_000] {
            let link = &link;
            scope.spawn(move || {
                let g = Graph::new();
                let engine = engine();
                g.state("w", DType::F32, [len], Init::Zeros);
                engine.capture(&g).unwrap();
                for _ in 0..20 {
                    engine.save(link).unwrap();
                    SafeTensors::deserialize(&std::fs::read(link).unwrap()).unwrap();
                }
            });
        }
    });
    assert!(link.is_symlink() && directory.path().read_dir().unwrap().count() == 2);
}

/// The sample was saved after five launches of `training_step`. It must load in every later release.
#[test]
fn version_1_loads_whole_and_trains_on() {
    const SAMPLE: &str = "tests/samples/checkpoint-v1.safetensors";
    let resumed = engine();
    let unbroken = engine();
    training_step(&resumed).unwrap();
    resumed.load(SAMPLE).unwrap();
    let sample = std::fs::read(SAMPLE).unwrap();
    let again = saved(&resumed);
    let sample = SafeTensors::deserialize(&sample).unwrap();
    let again = SafeTensors::deserialize(&again).unwrap();
    assert!(sample.iter().all(|(key, tensor)| again.tensor(key).unwrap() == tensor));

    train(&resumed, 5);
    train(&unbroken, 10);
    for name in ["fc.weight", "fc.bias", "ema.fc.weight.average", "average.fc.bias.sum_3"] {
        let [got, want] = [&resumed, &unbroken]
            .map(|engine| engine.read::<f32>(name).unwrap().into_iter().map(f64::from).collect::<Vec<_>>());
        assert_close(name, &got, &want, 1e-5);
    }
}

#[test]
fn loads_before_a_capture_add_up_and_none_passes_without_effect() {
    let [backbone, head, again] = [(); 3].map(|()| tempfile::NamedTempFile::new().unwrap());
    foreign(backbone.path(), &[("enc", &[1], &[5.0]), ("head", &[1], &[6.0])]);
    foreign(head.path(), &[("head", &[1], &[7.0])]);
    let stacked = engine();
    stacked
        .load(backbone.path())
        .and_then(|()| stacked.load_with(head.path(), &LoadOptions::new().only(|name| name == "head")))
        .unwrap();
    declare(&stacked, DType::F32, &["enc", "head"]).unwrap();
    assert_eq!(["enc", "head"].map(|name| stacked.read::<f32>(name).unwrap()[0]), [5.0, 7.0]);
    assert!(stacked.load_with(backbone.path(), &LoadOptions::new().only(|name| name == "encc")).is_err());

    stacked.save_with(again.path(), &SaveOptions::new().only(|name| name == "enc")).unwrap();
    for file in [&again, &backbone] {
        let g = Graph::new();
        let engine = engine();
        g.state("unrelated", DType::I64, [], Init::Zeros);
        engine.capture(&g).and_then(|_| engine.load(file.path())).unwrap();
        assert!(matches!(declare(&engine, DType::F32, &["model.enc"]), Err(Error::CheckpointMismatch { .. })));
    }

    let renamed = engine();
    renamed.load_with(backbone.path(), &LoadOptions::new().rename(|name| name.replace("model.", ""))).unwrap();
    declare(&renamed, DType::F32, &["model.enc"]).unwrap();
    assert!(
        SafeTensors::deserialize(&saved(&renamed)).unwrap().tensor("head").is_ok(),
        "a save drops nothing that is held"
    );
}
