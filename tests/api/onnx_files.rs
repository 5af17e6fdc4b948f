//! Damaged and hostile ONNX files, and external data.

use std::path::Path;

use refrain::onnx::Model;
use refrain::{Device, Engine, Graph};

use crate::onnx_writer::{FLOAT, Message, classifier, graph, node, tensor, varint};
use crate::support::{child, passes, refused, role, run_once};

fn import(path: &Path) -> refrain::Result<Graph> {
    Model::load(path)?.to_graph()
}

/// A graph from `x` to `y`.
fn between(lines: &str) -> Message {
    graph().input("x", FLOAT, "2").nodes(lines).output("y")
}

#[test]
fn every_cut_and_every_changed_byte_gives_a_graph_or_an_error() {
    let whole = classifier("4").model();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    let engine = Engine::new(Device::cpu()).unwrap();
    let mut rng = fastrand::Rng::with_seed(0);
    let imported = |bytes: &[u8]| std::fs::write(&path, bytes).map(|()| import(&path)).unwrap();
    engine.capture(&imported(&whole).unwrap()).unwrap();
    (0..whole.len()).for_each(|end| refused(imported(&whole[..end]), "m.onnx"));
    let changed = (0..whole.len())
        .flat_map(|place| [0, 0xff, rng.u8(..)].map(|byte| [&whole[..place], &[byte], &whole[place + 1..]].concat()));
    let errors = changed.filter(|bytes| imported(bytes).is_err()).count();
    assert!(errors > whole.len(), "{errors}");
}

#[test]
fn a_graph_that_cannot_run_is_refused_by_its_fault() {
    for (file, words) in [
        (between("a = Add x y; y = Relu a"), "a cycle through ONNX node"),
        (between("y = Relu y"), "a cycle through ONNX node 1 (Relu)"),
        (between("y = Relu x; y = Neg x"), "\"y\" is defined twice"),
        (between("y = Add x z"), "nothing defines \"z\""),
        (between("z = Relu x"), "nothing defines the output \"y\""),
        (between("y = Add x"), "its input 2 is missing"),
        (between("y = Relu x x"), "2 inputs are too many"),
        (between("y z = Relu x").output("z"), "it has 1 outputs"),
        (between("y = Add x w").floats("w", &[3], &[0.0; 3]), "ONNX node 1 (Add)"),
        (between("y = Add x w").floats("w", &[2], &[0.0; 3]), "in the tensor \"w\""),
        (between("y = Add x w").floats("w", &[-2], &[0.0; 2]), "-2"),
    ] {
        refused(file.load().and_then(|model| model.to_graph()), words);
    }
    let in_any_order = graph().floats("x", &[1], &[-3.0]).nodes("y = Neg a; a = Abs x").output("y");
    assert_eq!(run_once(&in_any_order.load().unwrap().to_graph().unwrap()).vec::<f32>("y").unwrap(), [-3.0]);
}

/// `If` nodes inside one another, written from the outside in.
fn nested(depth: usize) -> Message {
    let mut heads = Vec::new();
    let mut len = 0;
    let attribute = Message::default().bytes(1, "then_branch").number(20, 5);
    for (before, field) in [(attribute, 6), (node("y = If x"), 5), (graph(), 1)].iter().cycle().take(3 * depth) {
        heads.push([&before.0[..], &varint(field << 3 | 2), &varint(len as u64)].concat());
        len += heads.last().unwrap().len();
    }
    Message(heads.into_iter().rev().flatten().collect()).input("x", FLOAT, "2").output("y")
}

#[test]
fn huge_and_deep_files_are_refused_within_a_gibibyte() {
    if role().is_none() {
        // So many threads would exhaust the address space, if an import started them.
        let mut capped = child("onnx_files::huge_and_deep_files_are_refused_within_a_gibibyte", "capped");
        return passes(capped.env("RAYON_NUM_THREADS", "32"));
    }
    // SAFETY: it only changes a setting of this process, which runs this test alone.
    unsafe { libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: 1 << 30, rlim_max: 1 << 30 }) };
    let folder = tempfile::tempdir().unwrap();
    let check = |file: Message, words: &str| refused(import(&file.save(&folder, "m.onnx")), words);
    let repeated = |part: Message, times| Message([between("y = Relu x").0, part.0.repeat(times)].concat());
    let chain = |first: Message, line: fn(usize) -> String, len| (0..len).fold(first, |file, i| file.nodes(&line(i)));

    check(nested(100_000), "limit of 32 nested subgraphs");
    check(Message(vec![3 << 3 | 3; 1 << 20]), "no whole ONNX model");
    check(repeated(graph().nodes("= Relu"), 200_000), "limit of 131072 nodes");
    check(repeated(graph().bytes(13, ""), 6 << 20), "limit of 256 MiB");
    check(repeated(graph().output(&"n".repeat(5000)), 1), "limit of 4096 bytes");
    check(between("y = Relu x").input("deep", FLOAT, &"1 ".repeat(100)), "axes");
    check(between("y = Add x w").floats("w", &[1 << 20, 1 << 18], &[0.0]), "in the tensor \"w\"");
    check(between("y = Add x w").bytes(5, tensor("w", FLOAT, &[1 << 40, 1 << 40])), "[1099511627776, 1099511627776]");
    check(between("y = Expand x to").integers("to", &[3], &[1 << 40, 1 << 40, 2]), "ONNX node 1 (Expand)");
    check(between("to = Expand n n; y = Reshape x to").integers("n", &[1], &[1 << 32]), "decides a shape");
    for line in ["t = Expand x n", "t = ConstantOfShape n"] {
        let unstored = between(&format!("{line}; y = ReduceSum t")).integers("n", &[2], &[1 << 34, 2]);
        check(unstored, "[17179869184, 2] passes the limit of 2^34 elements");
    }
    let doubling =
        chain(between("y = Reshape x s60").integers("s0", &[1], &[1]), |i| format!("s{} = Tile s{i} two", i + 1), 60);
    check(doubling.integers("two", &[1], &[2]), "ONNX node");
    let powers = chain(graph().input("p0", 7, "2"), |i| format!("p{} = Pow p{i} p0", i + 1), 100_000);
    check(powers.output("p100000"), "limit of 1000000 ops");

    let path = folder.path().join("m.onnx");
    for (len, words) in [(3 << 30, "limit"), (3 << 29, "memory"), (1 << 28, "no whole ONNX model")] {
        std::fs::File::create(&path).unwrap().set_len(len).unwrap();
        refused(import(&path), words);
    }
    let long = chain(graph().input("v0", FLOAT, "2"), |i| format!("v{} = Neg v{i}", i + 1), 100_000);
    assert_eq!(import(&long.output("v100000").save(&folder, "m.onnx")).unwrap().outputs()[0].shape(), [2]);
}

#[test]
fn external_data_is_read_only_from_inside_the_models_folder() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    let bytes = bytemuck::cast_slice(&[1_f32, 2.0, 3.0]);
    std::fs::create_dir_all(folder.join("data")).unwrap();
    [folder.join("data/w"), root.path().join("outside")].iter().for_each(|path| std::fs::write(path, bytes).unwrap());
    std::os::unix::fs::symlink("../outside", folder.join("link")).unwrap();
    let read = |location: &str, offset: &str, length: &str| {
        let entries = [("location", location), ("offset", offset), ("length", length)];
        let stored =
            entries.iter().fold(tensor("w", FLOAT, &[2]).number(14, 1), |own, (key, text)| own.entry(13, key, text));
        let g = import(&graph().bytes(5, stored).nodes("y = Neg w").output("y").save(&folder, "m.onnx"))?;
        run_once(&g).vec::<f32>("y")
    };
    assert_eq!(read("data/w", "4", "8").unwrap(), [-2.0, -3.0]);
    for location in ["../outside", "data/../../outside", "link", root.path().join("outside").to_str().unwrap()] {
        refused(read(location, "0", "8"), "not inside the model's folder");
    }
    refused(read("absent", "0", "8"), "\"absent\" cannot be read");
    refused(read("data", "0", "8"), "not a regular file");
    refused(read("data/w", "8", "8"), "pass the end");
    refused(read("data/w", &u64::MAX.to_string(), "8"), "pass the end");
    refused(read("data/w", "-4", "8"), "no number");
    refused(read("data/w", "0", "12"), "takes 8 bytes");
}
