//! Loading other programs' checkpoints: shards, other float types, other shapes, and the report of a load.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use refrain::{DType, Engine, Error, Graph, HostTensor, Init, LoadOptions, SaveOptions, bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::support::{child, engine, passes, refused, role, skip};

/// Writes tensors of one axis and type as another program would.
fn write_raw(path: PathBuf, dtype: Dtype, tensors: &[(&str, &[u8])], metadata: &[(&str, &str)]) -> PathBuf {
    let views = tensors
        .iter()
        .map(|(key, bytes)| (*key, TensorView::new(dtype, vec![bytes.len() * 8 / dtype.bitsize()], bytes).unwrap()));
    let metadata: HashMap<_, _> = metadata.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect();
    std::fs::write(&path, safetensors::serialize(views, Some(metadata)).unwrap()).unwrap();
    path
}

pub fn write_with(path: PathBuf, tensors: &[(&str, &[f32])], metadata: &[(&str, &str)]) -> PathBuf {
    let tensors: Vec<_> = tensors.iter().map(|&(key, values)| (key, bytemuck::cast_slice(values))).collect();
    write_raw(path, Dtype::F32, &tensors, metadata)
}

pub fn write(path: PathBuf, tensors: &[(&str, &[f32])]) -> PathBuf {
    write_with(path, tensors, &[])
}

/// Captures parameters of `len` elements, which start at -1.
fn declare(engine: &Engine, dtype: DType, len: usize, names: &[&str]) -> refrain::Result<()> {
    let g = Graph::new();
    names.iter().for_each(|name| _ = g.param(name, dtype, [len], Init::Constant(-1.0)));
    engine.capture(&g).map(drop)
}

fn values(engine: &Engine, names: &[&str]) -> Vec<f32> {
    names.iter().flat_map(|name| engine.read::<f32>(name).unwrap()).collect()
}

/// Loads into parameters of one element, once before their capture and once after. Both have to end alike.
fn load_both_ways(paths: &[&Path], options: &LoadOptions, names: &[&str]) -> refrain::Result<Engine> {
    let [early, late] = [engine(), engine()];
    let before = early.load_files(paths, options).and_then(|_| declare(&early, DType::F32, 1, names));
    declare(&late, DType::F32, 1, names).unwrap();
    assert_eq!(before, late.load_files(paths, options).map(drop));
    if before.is_ok() {
        assert_eq!(values(&early, names), values(&late, names));
        assert_eq!(early.load_report().unwrap().to_string(), late.load_report().unwrap().to_string());
    } else {
        assert_eq!(values(&late, names), vec![-1.0; names.len()]);
    }
    before.map(|()| early)
}

const LAYERS: [&str; 2] = ["a.weight", "b.weight"];
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

/// The two shards of [`LAYERS`], which hold 1 and 2, and their index.
fn write_shards(folder: &Path) -> [PathBuf; 3] {
    let index = folder.join("model.safetensors.index.json");
    let map =
        json!({ "metadata": { "total_size": 8 }, "weight_map": { "a.weight": SHARDS[0], "b.weight": SHARDS[1] } });
    std::fs::write(&index, map.to_string()).unwrap();
    let first = write(folder.join(SHARDS[0]), &[("a.weight", &[1.0])]);
    [first, write(folder.join(SHARDS[1]), &[("b.weight", &[2.0])]), index]
}

#[test]
fn shards_load_by_index_folder_or_list() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second, index] = write_shards(folder.path());
    let load = |paths: &[&Path]| values(&load_both_ways(paths, &LoadOptions::new(), &LAYERS).unwrap(), &LAYERS);
    assert_eq!([load(&[&index]), load(&[folder.path()]), load(&[&second, &first])], [[1.0, 2.0]; 3]);
    std::fs::remove_file(index).unwrap();
    assert_eq!(load(&[folder.path()]), [1.0, 2.0]);

    let tuned = write(folder.path().join("tuned"), &[("b.weight", &[3.0])]);
    let stacked = load_both_ways(&[folder.path(), &tuned], &LoadOptions::new(), &LAYERS).unwrap();
    assert_eq!(values(&stacked, &LAYERS), [1.0, 3.0]);
    assert_eq!(stacked.load_report().unwrap().repeated(), ["b.weight"]);
}

#[test]
fn shards_are_checked_together() {
    let check = |damage: &dyn Fn([PathBuf; 3]), words: &str| {
        let folder = tempfile::tempdir().unwrap();
        damage(write_shards(folder.path()));
        refused(load_both_ways(&[folder.path()], &LoadOptions::new(), &LAYERS), words);
    };
    let remove = |paths: &[PathBuf]| paths.iter().for_each(|path| std::fs::remove_file(path).unwrap());
    let rewrite = |index: PathBuf, text: &str| std::fs::write(index, text).unwrap();
    check(
        &|[_, second, _]| drop(write(second, &[("b.weight", &[2.0, 2.0])])),
        "00002-of-00002.safetensors does not fit",
    );
    check(&|[_, second, _]| drop(write(second, &[("c.weight", &[2.0])])), "lists \"b.weight\" in");
    check(&|paths| remove(&paths[1..2]), SHARDS[1]);
    check(&|paths| remove(&paths[1..]), "00002-of-00002.safetensors\" is missing");
    check(&|paths| remove(&paths), "holds no .safetensors file");
    check(&|[.., index]| rewrite(index, "{}"), "no JSON index");
    check(&|[.., index]| rewrite(index, r#"{"weight_map": {"a.weight": "../a"}}"#), "not inside the index's folder");
    check(&|[first, ..]| drop(write(first.with_file_name("model.safetensors"), &[])), "name the one to load");
    let repeat = |paths: [PathBuf; 3]| {
        remove(&paths[2..]);
        write(paths[1].clone(), &[("a.weight", &[3.0]), ("b.weight", &[2.0])]);
    };
    check(&repeat, "\"a.weight\" is in both");
}

#[test]
fn foreign_files_add_up_before_a_capture() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second, _] = write_shards(folder.path());
    let loaded = |paths: [&Path; 2]| {
        let engine = engine();
        paths.iter().for_each(|path| engine.load(path).unwrap());
        engine
    };
    let engine = loaded([&first, &second]);
    refused(declare(&engine, DType::F32, 1, &["a.weight", "b.weight", "c.weight"]), "no key \"c.weight\"");
    assert_eq!(engine.load_report().unwrap().unused(), LAYERS);
    declare(&engine, DType::F32, 1, &LAYERS).unwrap();
    assert_eq!(values(&engine, &LAYERS), [1.0, 2.0]);
    assert_eq!(engine.load_report().unwrap().to_string(), "loaded 2 variables");

    let wrapped = write(folder.path().join("wrapped"), &[("module.a.weight", &[3.0])]);
    refused(declare(&loaded([&first, &wrapped]), DType::F32, 1, &LAYERS[..1]), "prefix \"module.\"");
    refused(declare(&loaded([&wrapped, &second]), DType::F32, 1, &LAYERS), "prefix \"module.\"");
}

#[test]
fn another_load_corrects_one_that_a_capture_has_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = write(folder.path().join("w"), &[("module.a.weight", &[1.0]), ("module.b.weight", &[2.0, 2.0])]);
    let renamed = || LoadOptions::new().rename(|name| format!("module.{name}"));
    let names = ["a.weight", "b.weight", "c.weight"];
    let engine = engine();
    let attempt = |options| engine.load_with(&file, &options).and_then(|()| declare(&engine, DType::F32, 1, &names));
    refused(attempt(LoadOptions::new()), "prefix \"module.\"");
    refused(attempt(renamed()), "skip_mismatched");
    refused(attempt(renamed().skip_mismatched()), "no key \"module.c.weight\"");
    attempt(renamed().skip_mismatched().allow_missing()).unwrap();
    assert_eq!(values(&engine, &names), [1.0, -1.0, -1.0]);
    assert!(engine.load_report().unwrap().repeated().is_empty());
}

#[test]
fn a_load_reports_what_it_has_not_filled() {
    let folder = tempfile::tempdir().unwrap();
    let tensors: [(_, &[f32]); 3] = [("a.weight", &[1.0]), ("bb.weight", &[2.0]), ("head", &[3.0; 1000])];
    let file = write(folder.path().join("w"), &tensors);
    let names = ["a.weight", "b.weight", "head"];
    let load = |options: LoadOptions| load_both_ways(&[&file], &options, &names);
    refused(
        load(LoadOptions::new().allow_missing()),
        "shape [1000], and the variable [1]; `LoadOptions::skip_mismatched`",
    );
    refused(load(LoadOptions::new().skip_mismatched()), "no key \"b.weight\", but has \"bb.weight\"");

    let engine = load(LoadOptions::new().allow_missing().skip_mismatched()).unwrap();
    assert_eq!(values(&engine, &names), [1.0, -1.0, -1.0]);
    let g = Graph::new();
    g.state("a.running_mean", DType::F32, [1], Init::Zeros);
    engine.capture(&g).unwrap();
    let report = engine.load_report().unwrap();
    assert_eq!(
        [report.loaded(), report.missing(), report.missing_state(), report.unused(), report.mismatched()],
        [["a.weight"], ["b.weight"], ["a.running_mean"], ["bb.weight"], ["head"]]
    );
}

#[test]
fn a_load_that_matches_nothing_suggests_the_prefix() {
    let folder = tempfile::tempdir().unwrap();
    let file = write(folder.path().join("w"), &[("module.a.weight", &[1.0]), ("module.b.weight", &[2.0])]);
    for options in [LoadOptions::new(), LoadOptions::new().allow_missing()] {
        refused(load_both_ways(&[&file], &options, &LAYERS), "its keys have the prefix \"module.\"");
        refused(load_both_ways(&[&file], &options, &["x.y.module.a.weight"]), "variables have the prefix \"x.y.\"");
        refused(load_both_ways(&[&file], &options, &["other"]), "its keys start with [\"module.a.weight\"");
    }
    let renamed = LoadOptions::new().rename(|name| format!("module.{name}"));
    assert_eq!(values(&load_both_ways(&[&file], &renamed, &LAYERS).unwrap(), &LAYERS), [1.0, 2.0]);
}

#[test]
fn a_file_is_as_incomplete_after_save_all() {
    let folder = tempfile::tempdir().unwrap();
    let [first, ..] = write_shards(folder.path());
    HostTensor::save_all(&first, &HostTensor::load_all(&first).unwrap()).unwrap();
    refused(load_both_ways(&[&first], &LoadOptions::new(), &LAYERS), "no key \"b.weight\"");
}

#[test]
fn an_alias_in_the_metadata_loads_and_follows_its_variable() {
    let folder = tempfile::tempdir().unwrap();
    let file = write_with(folder.path().join("w"), &[("head", &[5.0])], &[("embedding", "head")]);
    assert_eq!(HostTensor::load(&file, "embedding"), HostTensor::new(&[5.0_f32], [1]));
    for names in [&["embedding"][..], &["head"], &["embedding", "head"]] {
        let engine = load_both_ways(&[&file], &LoadOptions::new(), names).unwrap();
        assert_eq!(values(&engine, names), vec![5.0; names.len()]);
        assert!(engine.load_report().unwrap().unused().is_empty());

        names.iter().for_each(|name| engine.write(name, &[6.0_f32]).unwrap());
        let saved = folder.path().join("saved");
        engine.save(&saved).unwrap();
        let both = ["embedding", "head"];
        assert_eq!(values(&load_both_ways(&[&saved], &LoadOptions::new(), &both).unwrap(), &both), [6.0; 2]);
    }
}

#[test]
fn the_last_path_supplies_a_tied_weight_under_any_name() {
    let folder = tempfile::tempdir().unwrap();
    let base = write(folder.path().join("base"), &[("embedding", &[1.0])]);
    let noted = write_with(folder.path().join("noted"), &[("head", &[5.0])], &[("embedding", "head")]);
    for (paths, expected) in [([&*base, &*noted], 5.0), ([&*noted, &*base], 1.0)] {
        let engine = load_both_ways(&paths, &LoadOptions::new(), &["embedding"]).unwrap();
        assert_eq!(values(&engine, &["embedding"]), [expected]);
        assert_eq!(engine.load_report().unwrap().repeated(), ["embedding"]);
    }

    let both = write(folder.path().join("both"), &[("embedding", &[2.0]), ("head", &[2.0])]);
    let head = write(folder.path().join("head"), &[("head", &[3.0])]);
    let g = Graph::new();
    g.param("embedding", DType::F32, [1], Init::Zeros).alias("head");
    for (paths, expected) in
        [([&both, &base], 1.0), ([&both, &head], 3.0), ([&head, &base], 1.0), ([&head, &both], 2.0)]
    {
        let engine = engine();
        engine.load_files(&paths, &LoadOptions::new()).unwrap();
        engine.capture(&g).unwrap();
        assert_eq!(values(&engine, &["embedding"]), [expected], "{paths:?}");
    }
}

#[test]
fn a_variable_loads_saves_and_freezes_by_either_name() {
    let folder = tempfile::tempdir().unwrap();
    let g = Graph::new();
    g.param("embedding", DType::F32, [1], Init::Zeros).alias("head");
    g.freeze(g.params("head"));
    assert!(g.params("").is_empty());
    for key in ["embedding", "head"] {
        let engine = engine();
        engine.load(write(folder.path().join("w"), &[(key, &[5.0])])).unwrap();
        engine.capture(&g).unwrap();
        assert_eq!(values(&engine, &["embedding"]), [5.0]);
        engine.load(write(folder.path().join("w"), &[(key, &[6.0])])).unwrap();
        let untied = write(folder.path().join("w"), &[("embedding", &[7.0]), ("head", &[8.0])]);
        refused(engine.load(&untied), "differ in the file, but are one tied weight");

        engine.save_with(&untied, &SaveOptions::new().only(move |name| name == key)).unwrap();
        let six = HostTensor::new(&[6.0_f32], [1]).unwrap();
        let expected = BTreeMap::from(["embedding", "head"].map(|name| (name.to_owned(), six.clone())));
        assert_eq!(HostTensor::load_all(&untied).unwrap(), expected);
    }
    g.param("other", DType::F32, [1], Init::Zeros).alias("embedding");
    refused(g.check(), "is a variable already");
}

#[test]
fn floats_convert_as_single_values_do() {
    const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::BF16, DType::F16];
    let folder = tempfile::tempdir().unwrap();
    let [file, saved] = ["w", "saved"].map(|name| folder.path().join(name));
    let waves = (0..70_001).map(|i| f64::from(i).sin() * 2_f64.powi(i % 45 - 30));
    let wide: Vec<_> = waves.chain([-0.0, f64::INFINITY]).collect();
    for from in FLOATS {
        let tensor = HostTensor::new(&wide, [wide.len()]).unwrap().convert(from).unwrap();
        HostTensor::save_all(&file, &BTreeMap::from([("w".to_owned(), tensor.clone())])).unwrap();
        for to in FLOATS {
            let engine = engine();
            engine.load_with(&file, &LoadOptions::new().convert_floats()).unwrap();
            declare(&engine, to, wide.len(), &["w"]).unwrap();
            engine.save(&saved).unwrap();
            // The cast op rounds an `f64` to 16 bits by way of `f32`.
            let expected = if from == to { Ok(tensor.clone()) } else { tensor.convert(DType::F32) };
            assert!(HostTensor::load(&saved, "w") == expected.unwrap().convert(to), "{from} to {to}");
        }
    }
}

#[test]
fn an_overflow_in_the_last_tensor_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let file = write(folder.path().join("w"), &[("a.weight", &[1.0]), ("b.weight", &[1e5])]);
    let engine = engine();
    declare(&engine, DType::F16, 1, &LAYERS).unwrap();
    refused(engine.load_with(file, &LoadOptions::new().convert_floats()), "100000.0, which overflows f16");
    assert_eq!(engine.read::<f16>("a.weight").unwrap(), [f16::NEG_ONE]);
}

#[test]
fn floats_of_8_bits_are_converted_unless_they_are_scaled() {
    const NAN: f32 = f32::NAN;
    let folder = tempfile::tempdir().unwrap();
    let bits = [0x01, 0x3c, 0x7e, 0x7f, 0x80, 0xfc];
    let two = |power| 2_f32.powi(power);
    let converted = LoadOptions::new().convert_floats();
    for (dtype, expected) in [
        (Dtype::F8_E4M3, [two(-9), 1.5, 448.0, NAN, -0.0, -384.0]),
        (Dtype::F8_E5M2, [two(-16), 1.0, NAN, NAN, -0.0, f32::NEG_INFINITY]),
        (Dtype::F8_E4M3FNUZ, [two(-10), 0.75, 224.0, 240.0, NAN, -192.0]),
        (Dtype::F8_E5M2FNUZ, [two(-17), 0.5, 49152.0, 57344.0, NAN, -32768.0]),
        (Dtype::F8_E8M0, [two(-126), two(-67), 0.5, 1.0, 2.0, two(125)]),
    ] {
        let file = write_raw(folder.path().join("w"), dtype, &[("w", &bits)], &[]);
        let engine = engine();
        declare(&engine, DType::BF16, bits.len(), &["w"]).unwrap();
        refused(engine.load(&file), "convert_floats");
        engine.load_with(&file, &converted).unwrap();
        let loaded = engine.read::<bf16>("w").unwrap().into_iter().map(bf16::to_f32).collect();
        for found in [loaded, HostTensor::load(&file, "w").unwrap().to_vec::<f32>().unwrap()] {
            assert_eq!(format!("{found:?}"), format!("{expected:?}"), "{dtype}");
        }
    }
    let file = write_raw(folder.path().join("w"), Dtype::F8_E4M3, &[("w", &[0x38]), ("w_scale_inv", &[0x40])], &[]);
    refused(load_both_ways(&[&file], &converted, &["w"]), "scaled by \"w_scale_inv\"");
    let both = ["w", "w_scale_inv"];
    assert_eq!(values(&load_both_ways(&[&file], &converted, &both).unwrap(), &both), [1.0, 2.0]);
}

#[test]
fn a_held_file_may_be_deleted_but_not_changed_in_place() {
    const LEN: usize = 3 << 20;
    let folder = tempfile::tempdir().unwrap();
    let file = write(folder.path().join("w"), &[("a", &vec![1.0; LEN]), ("b", &vec![2.0; LEN])]);
    let writer = std::fs::File::options().write(true).open(&file).unwrap();
    let engine = engine();
    engine.load(&file).unwrap();
    std::fs::remove_file(&file).unwrap();
    declare(&engine, DType::F32, LEN, &["a"]).unwrap();
    writer.set_len(100).unwrap();
    let changed = declare(&engine, DType::F32, LEN, &["b"]);
    assert!(matches!(changed, Err(Error::InvalidCheckpoint { reason, .. }) if reason.contains("changed in place")));
    engine.save(&file).unwrap();
    assert!(HostTensor::load(&file, "a") == HostTensor::new(&vec![1.0_f32; LEN], [LEN]));
}

/// The most memory that this process has held, in bytes.
fn peak_memory() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}

#[test]
fn a_load_holds_one_tensor_at_a_time() {
    const LEN: usize = 1 << 20;
    let names: Vec<_> = (0..32).map(|i| format!("w{i}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let Some(file) = role() else {
        let folder = tempfile::tempdir().unwrap();
        let twos = vec![2.0; LEN];
        let file = write(folder.path().join("w"), &Vec::from_iter(names.iter().map(|&name| (name, &twos[..]))));
        return passes(&mut child("loading::a_load_holds_one_tensor_at_a_time", file.to_str().unwrap()));
    };
    let [early, late] = [engine(), engine()];
    let g = Graph::new();
    names.iter().for_each(|name| _ = g.param(name, DType::F32, [LEN], Init::Zeros));
    late.capture(&g).unwrap();
    let Some(before) = peak_memory() else { return skip("the memory of a load, since /proc does not report it") };
    early.load(&file).and_then(|()| late.load(&file)).unwrap();
    let growth = peak_memory().unwrap() - before;
    assert!(growth < 4 * LEN * size_of::<f32>(), "{growth}");
    early.capture(&g).unwrap();
    assert_eq!([early, late].map(|engine| engine.read::<f32>("w31").unwrap()[LEN - 1]), [2.0; 2]);
}

#[test]
fn a_file_of_another_format_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let cases: [(&[u8], _); 10] = [
        (b"x,y\n1.0,2.0\n", "CSV text"),
        (b"1,2\n", "CSV text"),
        ("\u{feff}größe;preis\r\n1;2\r\n".as_bytes(), "CSV text"),
        (b"{\"x\": [1, 2, 3]}", "JSON"),
        (b"<!doctype html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04\0\0\x08\x08\0\0", "torch.save"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j", "pickle"),
        (b"\x89HDF\r\n\x1a\n\0\0\0\0", "HDF5"),
        (b"GGUF\x03\0\0\0\0\0\0\0", "GGUF"),
    ];
    for (bytes, what) in cases {
        std::fs::write(&file, bytes).unwrap();
        refused(engine().load(&file), what);
        refused(HostTensor::load(&file, "x"), what);
        refused(HostTensor::load_all(&file), "read from .npy, .npz, .pb and safetensors files");
    }
}
