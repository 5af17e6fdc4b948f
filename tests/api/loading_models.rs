//! Loading weights into ONNX models, in the library and with the command.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::Path;

use refrain::onnx::Model;
use refrain::{DType, HostTensor};

use crate::loading::{write, write_with};
use crate::onnx_writer::{FLOAT, Message, graph, node, tensor};
use crate::support::{engine, refused, run_once};

/// `x * embed.weight * head.decoder.weight + head.decoder.bias`, as PyTorch exports it if the two weights are tied.
fn tied() -> Message {
    let declared = ["shared.weight", "embed.weight", "head.bias", "head.decoder.weight", "head.decoder.bias"];
    let signature = declared.map(|name| format!("p_{}: PARAMETER target='{name}'\n", name.replace('.', "_"))).concat();
    let within =
        |module: &str, line| node(line).entry(9, "pkg.torch.onnx.name_scopes", &format!("['', '{module}', 'op']"));
    graph()
        .entry(
            16,
            "pkg.torch.export.ExportedProgram.graph_signature",
            &format!("\n# inputs\n{signature}x: USER_INPUT\n"),
        )
        .input("x", FLOAT, "batch 2")
        .floats("head.decoder.weight", &[2], &[1.0, 1.5])
        .floats("head.decoder.bias", &[2], &[0.0, 0.25])
        .node(within("embed", "a = Mul x head.decoder.weight"))
        .node(within("head.decoder", "b = Mul a head.decoder.weight"))
        .node(within("head.decoder", "y = Add b head.decoder.bias"))
        .output("y")
}

const WEIGHT: &[f32] = &[2.0, 3.0];
const BIAS: &[f32] = &[10.0, 20.0];

fn predict(model: Model, weights: &Path) -> refrain::Result<Vec<f32>> {
    let engine = engine();
    engine.load(weights)?;
    let mut step = engine.capture(&model.shape("x", [1, 2])?.to_graph()?)?;
    assert!(engine.load_report()?.unused().is_empty());
    step.feed("x", &[1.0_f32; 2])?;
    step.replay()?.vec("y")
}

#[test]
fn a_tied_initializer_loads_by_any_of_its_names() {
    let folder = tempfile::tempdir().unwrap();
    let file = || folder.path().join("w");
    let model = tied().load().unwrap();
    for weight in ["embed.weight", "head.decoder.weight", "shared.weight"] {
        for bias in ["head.decoder.bias", "head.bias"] {
            let weights = write(file(), &[(weight, WEIGHT), (bias, BIAS)]);
            assert_eq!(predict(model.clone(), &weights).unwrap(), [14.0, 29.0], "{weight} {bias}");
        }
    }
    let noted = write_with(file(), &[("other", WEIGHT), ("head.bias", BIAS)], &[("embed.weight", "other")]);
    assert_eq!(predict(model.clone(), &noted).unwrap(), [14.0, 29.0]);
    let prefixed = write(file(), &[("lm.embed.weight", WEIGHT), ("lm.head.bias", BIAS)]);
    assert_eq!(predict(model.clone().prefix("lm."), &prefixed).unwrap(), [14.0, 29.0]);
    let unrelated = write(file(), &[("shared.weight", &[1.0; 3]), ("head.bias", BIAS)]);
    refused(predict(model, &unrelated), "no key \"head.decoder.weight\"");
}

#[test]
fn weights_that_the_exporter_merged_have_to_be_equal() {
    let folder = tempfile::tempdir().unwrap();
    let start = graph().input("x", FLOAT, "batch 2").floats("a.weight", &[2], &[1.0, 1.5]);
    let copied = start.node(node("b.weight = Identity a.weight").bytes(3, "Identity_0"));
    let model = copied.nodes("h = Mul x a.weight; y = Mul h b.weight").output("y").load().unwrap();
    let one = write(folder.path().join("one"), &[("b.weight", WEIGHT)]);
    assert_eq!(predict(model.clone(), &one).unwrap(), [4.0, 9.0]);
    let two = write(folder.path().join("two"), &[("a.weight", BIAS), ("b.weight", WEIGHT)]);
    refused(predict(model, &two), "\"a.weight\" and \"b.weight\" differ");
}

#[test]
fn a_numbered_copy_is_no_alias_of_a_named_weight() {
    for (source, copy, is_alias) in [("fc.weight", "input.1", false), ("list.0", "list.1", true)] {
        let start = graph().input("x", FLOAT, "2").floats(source, &[2], &[1.0, 1.5]);
        let copied = start.node(node(&format!("{copy} = Identity {source}")).bytes(3, "Identity_0"));
        let model = copied.nodes(&format!("y = Mul x {copy}")).output("y").load().unwrap();
        assert_eq!(model.to_graph().unwrap().aliases(), Vec::from_iter(is_alias.then_some(copy)));
    }
}

#[test]
fn external_data_is_found_in_hugging_faces_cache() {
    let load = |model_blob: &str, data_blob: &str| {
        let cache = tempfile::tempdir().unwrap();
        let snapshot = cache.path().join("models--a--b/snapshots/0/onnx");
        let stored = tensor("w", FLOAT, &[2]).number(14, 1).entry(13, "location", "data");
        let model = graph().bytes(5, stored).nodes("y = Neg w").output("y").model();
        for (name, blob, bytes) in
            [("m.onnx", model_blob, &model[..]), ("data", data_blob, bytemuck::cast_slice(WEIGHT))]
        {
            let blob = cache.path().join(blob);
            [&snapshot, blob.parent().unwrap()].iter().try_for_each(std::fs::create_dir_all).unwrap();
            std::fs::write(&blob, bytes).and_then(|()| symlink(&blob, snapshot.join(name))).unwrap();
        }
        run_once(&Model::load(snapshot.join("m.onnx"))?.to_graph()?).vec::<f32>("y")
    };
    for model_blob in ["blobs/aa/1", "models--a--b/blobs/1", "models--a--b/blobs/aa/1"] {
        for data_blob in ["blobs/bb/2", "models--a--b/blobs/2", "models--a--b/blobs/bb/2"] {
            assert_eq!(load(model_blob, data_blob).unwrap(), [-2.0, -3.0], "{model_blob} {data_blob}");
        }
        refused(load(model_blob, "token"), "not inside the model's folder");
    }
}

/// A folder with the tied model, its inputs and labels, and a function that runs the command there. That checks the
/// exit code and the words of the errors, and returns the output.
#[cfg(feature = "cli")]
fn workplace(folder: &Path) -> impl Fn(&str, i32, &[&str]) -> String {
    tied().save(folder, "m.onnx");
    let ones = HostTensor::new(&[1.0_f32; 2], [1, 2]).unwrap();
    HostTensor::save_all(folder.join("x"), &BTreeMap::from([("x".to_owned(), ones)])).unwrap();
    move |line, code, words| {
        let mut command = crate::command::program();
        command.current_dir(folder).env("REFRAIN_DEVICE", refrain::Device::best().unwrap().to_string());
        let output = command.args(line.split(' ')).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(code) && words.iter().all(|word| errors.contains(word)),
            "{line}: {errors}"
        );
        String::from_utf8(output.stdout).unwrap()
    }
}

#[cfg(feature = "cli")]
const TRAIN: &str = "train m.onnx --feed x=x --labels x --held-out 0 --batch 1 --epochs 2";

#[test]
#[cfg(feature = "cli")]
fn the_commands_load_shards_of_any_float_type_and_report() {
    let folder = tempfile::tempdir().unwrap();
    let refrain = workplace(folder.path());
    let file = |name: &str| folder.path().join(name);
    let weight = HostTensor::new(WEIGHT, [2]).unwrap().convert(DType::BF16).unwrap();
    HostTensor::save_all(file("1.safetensors"), &BTreeMap::from([("embed.weight".to_owned(), weight)])).unwrap();
    write(file("2.safetensors"), &[("head.decoder.bias", BIAS), ("pooler", BIAS)]);
    write(file("wrapped"), &[("module.embed.weight", WEIGHT), ("module.head.decoder.bias", BIAS)]);
    write(file("wide"), &[("embed.weight", WEIGHT), ("head.decoder.bias", &[0.0; 1000])]);
    write(file("bare"), &[("decoder.weight", WEIGHT), ("decoder.bias", BIAS)]);
    std::fs::write(file("x.csv"), "a,b\n1.0,1.0\n").unwrap();

    let whole = Some("[14.0, 29.0]");
    let without_bias = Some("[4.0, 9.25]");
    let cases: [(&str, Option<&str>, &[&str]); 10] = [
        (".", whole, &["loaded 2 variables", "unused keys: \"pooler\""]),
        ("1.safetensors --load 2.safetensors", whole, &["loaded 2 variables"]),
        ("1.safetensors", None, &["no key \"head.decoder.bias\"; --allow-missing"]),
        ("1.safetensors --allow-missing", without_bias, &["missing parameters", "\"head.decoder.bias\""]),
        ("wrapped --allow-missing", None, &["prefix \"module.\"", "--key-prefix"]),
        ("wrapped --key-prefix module.", whole, &["loaded 2 variables"]),
        ("bare --variable-prefix head.", whole, &["loaded 2 variables"]),
        ("wide --allow-missing", None, &["--skip-mismatched"]),
        ("wide --skip-mismatched", without_bias, &["\"head.decoder.bias\" ([1000], not [2])"]),
        ("x.csv", None, &["seems to be CSV"]),
    ];
    for (flags, prediction, words) in cases {
        let code = i32::from(prediction.is_none());
        let output = refrain(&format!("run m.onnx --feed x=x --load {flags}"), code, words);
        assert_eq!(output.split_once(" y ").map(|(_, values)| values.trim()), prediction, "{flags}");
        refrain(&format!("{TRAIN} --load {flags}"), code, words);
    }
    refrain("check m.onnx --feed x=x --load .", 0, &["unused keys: \"pooler\""]);
    refrain("run m.onnx --feed x=x.csv", 1, &["seems to be CSV", "from .npy, .npz, .pb and safetensors files"]);
}

#[test]
#[cfg(feature = "cli")]
fn a_tied_weight_is_frozen_by_either_name_and_saved_under_both() {
    let folder = tempfile::tempdir().unwrap();
    let refrain = workplace(folder.path());
    for (frozen, stays) in [("embed.", true), ("head.decoder.weight", true), ("head.decoder.bias", false)] {
        refrain(&format!("{TRAIN} --freeze {frozen} --save w --checkpoint {frozen}run"), 0, &[]);
        let saved = HostTensor::load_all(folder.path().join("w")).unwrap();
        assert_eq!(Vec::from_iter(saved.keys()), ["embed.weight", "head.decoder.bias", "head.decoder.weight"]);
        assert_eq!(saved["embed.weight"], saved["head.decoder.weight"]);
        assert_eq!(saved["embed.weight"].to_vec::<f32>().unwrap() == [1.0, 1.5], stays, "{frozen}");
        refrain(&format!("{TRAIN} --freeze {frozen} --checkpoint {frozen}run"), 0, &["at step 2 already"]);
    }
}

#[test]
#[cfg(feature = "cli")]
fn a_read_only_output_is_refused_before_the_run() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    let refrain = workplace(folder.path());
    let kept = folder.path().join("kept");
    std::fs::write(&kept, "old")
        .and_then(|()| std::fs::set_permissions(&kept, PermissionsExt::from_mode(0o444)))
        .unwrap();
    for line in [&format!("{TRAIN} --save kept"), "dump m.onnx --dim batch=1 -o kept"] {
        assert_eq!(refrain(line, 1, &["kept: it is read-only"]), "");
    }
    assert_eq!(std::fs::read(kept).unwrap(), b"old");
}

#[test]
#[cfg(feature = "cli")]
fn a_later_path_supplies_a_tied_initializer_by_a_name_that_no_module_reads() {
    let folder = tempfile::tempdir().unwrap();
    let refrain = workplace(folder.path());
    write(folder.path().join("base"), &[("embed.weight", BIAS), ("head.decoder.bias", BIAS)]);
    write(folder.path().join("tuned"), &[("shared.weight", WEIGHT)]);
    assert!(refrain("run m.onnx --feed x=x --load base --load tuned", 0, &[]).contains("[14.0, 29.0]"));
}

#[test]
#[cfg(feature = "cli")]
fn a_run_resumes_whatever_other_names_its_first_weights_had() {
    let folder = tempfile::tempdir().unwrap();
    let refrain = workplace(folder.path());
    let file = |name: &str| folder.path().join(name);
    let bias = ("head.decoder.bias", BIAS);
    write_with(file("noted"), &[("other", WEIGHT), bias], &[("embed.weight", "other")]);
    write_with(file("remark"), &[("embed.weight", WEIGHT), bias], &[("target", "embed.weight")]);
    write(file("wrapped"), &[("m.embed.weight", WEIGHT), ("m.head.decoder.bias", BIAS), ("m.pooler", BIAS)]);
    std::fs::create_dir(file("dir")).unwrap();
    write(file("dir/model.safetensors"), &[("embed.weight", WEIGHT), bias]);
    for flags in ["noted", "remark", "wrapped --key-prefix m.", "dir"] {
        refrain(&format!("{TRAIN} --load {flags} --save whole"), 0, &[]);
        let line = format!("{TRAIN} --load {flags} --checkpoint dir/run.safetensors --save resumed");
        refrain(&line.replace("--epochs 2", "--epochs 1"), 0, &[]);
        refrain(&format!("{line} --freeze embed."), 2, &["which this run lacks"]);
        refrain(&line, 0, &["resuming after step 1"]);
        assert_eq!(HostTensor::load_all(file("resumed")), HostTensor::load_all(file("whole")), "{flags}");
        std::fs::remove_file(file("dir/run.safetensors")).unwrap();
    }
    let line = format!("{TRAIN} --load wrapped --key-prefix m. --checkpoint frozen");
    refrain(&format!("{line} --freeze embed."), 0, &[]);
    refrain(&line, 2, &["has no key"]);
}

#[test]
#[cfg(feature = "cli")]
fn no_output_destroys_a_loaded_folder_or_its_shards() {
    let folder = tempfile::tempdir().unwrap();
    let refrain = workplace(folder.path());
    let file = |name: &str| folder.path().join(name);
    ["one", "two"].map(file).iter().try_for_each(std::fs::create_dir).unwrap();
    let whole = "one/model.safetensors";
    let index = "two/model.safetensors.index.json";
    let shard = "two/m-1-of-2.safetensors";
    write(file(whole), &[("embed.weight", WEIGHT), ("head.decoder.bias", BIAS)]);
    write(file(shard), &[("embed.weight", WEIGHT)]);
    write(file("two/m-2-of-2.safetensors"), &[("head.decoder.bias", BIAS)]);
    let map =
        r#"{"weight_map": {"embed.weight": "m-1-of-2.safetensors", "head.decoder.bias": "m-2-of-2.safetensors"}}"#;
    std::fs::write(file(index), map).unwrap();
    let contents = || [whole, index, shard].map(|name| std::fs::read(file(name)).unwrap());
    let before = contents();

    let run = "run m.onnx --feed x=x";
    refrain(&format!("{run} --load one --out {whole}"), 2, &["named twice"]);
    for (path, part) in [("two", index), ("two", shard), (index, index), (index, shard), (shard, shard)] {
        refrain(&format!("{run} --load {path} --out {part}"), 2, &["named twice"]);
        refrain(&format!("{TRAIN} --load {path} --graph {part}"), 2, &["named twice"]);
        for (command, flag) in [(run, "--save"), (TRAIN, "--save"), (TRAIN, "--checkpoint")] {
            refrain(&format!("{command} --load {path} {flag} {part}"), 2, &["an index or a shard of --load"]);
        }
    }
    assert_eq!(contents(), before);
    refrain(&format!("{TRAIN} --load one --save {whole}"), 0, &[]);
    assert_ne!(contents()[0], before[0]);
}

#[test]
#[cfg(feature = "cli")]
fn a_variable_prefix_loads_no_key_into_two_variables() {
    let folder = tempfile::tempdir().unwrap();
    let refrain = workplace(folder.path());
    let start = graph().input("x", FLOAT, "batch 2").floats("enc.fc.weight", &[2], &[1.0, 1.5]);
    let both = start.floats("fc.weight", &[2], &[0.5, 4.0]).nodes("h = Mul x enc.fc.weight; y = Mul h fc.weight");
    both.output("y").save(folder.path(), "m.onnx");
    write(folder.path().join("w"), &[("fc.weight", WEIGHT)]);
    let line = "run m.onnx --feed x=x --load w --variable-prefix enc.";
    refrain(line, 1, &["outside --variable-prefix", "--allow-missing"]);
    let output = refrain(&format!("{line} --allow-missing"), 0, &["loaded 1 variable", "values: \"fc.weight\""]);
    assert!(output.contains("[1.0, 12.0]"), "{output}");
}
