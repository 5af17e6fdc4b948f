//! Device plug-ins, built from `examples/plugin/sample.c`.

#![cfg(feature = "cli")]

use std::path::Path;
use std::process::Command;

use refrain::{DType, Device, Engine, Error, Graph};

use crate::command::program;
use crate::support::{build_plugin, child, fill_late, floats, on_device, passes, pinned, refused, role};

fn both_samples() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    build_plugin(folder.path(), "sample.so", &["-Wall", "-Wextra", "-Werror"], &[]);
    build_plugin(folder.path(), "opaque.so", &["-DOPAQUE"], &[]);
    folder
}

fn open(name: &str) -> Engine {
    Engine::new(name.parse().unwrap()).unwrap()
}

fn devices(root: &Path, variables: &[(&str, &str)]) -> (bool, Vec<String>, String) {
    let mut command = program();
    let output = command
        .args(["devices", "--json"])
        .env("CUSTOM_DEVICE_ROOT", root)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let listing: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let names = listing["devices"].as_array().unwrap().iter().map(|device| device["name"].as_str().unwrap().to_owned());
    let problems = format!("{}{}", listing["problems"], String::from_utf8_lossy(&output.stderr));
    (output.status.success(), names.filter(|name| !name.starts_with("cuda")).collect(), problems)
}

#[test]
fn plug_ins_are_listed_and_can_be_selected() {
    let folder = both_samples();
    assert_eq!(devices(folder.path(), &[]).1, ["cpu", "opaque:0", "opaque:1", "sample:0", "sample:1"]);
    assert_eq!(devices(folder.path(), &[("REFRAIN_DEVICES", "sample:1,opaque:-1")]).1, ["cpu", "sample:1"]);
    assert_eq!(devices(&folder.path().join("absent"), &[]).1, ["cpu"]);
    let (has_passed, _, problems) = devices(folder.path(), &[("REFRAIN_DEVICE", "sample:2")]);
    assert!(!has_passed && problems.contains("lists 2 devices"), "{problems}");
}

#[test]
fn a_broken_library_is_reported_by_name_and_the_others_load() {
    let folder = tempfile::tempdir().unwrap();
    let version = ".version = REFRAIN_PLUGIN_VERSION";
    let edited = [
        ("a-good.so", (version, version), ""),
        ("future.so", (version, ".version = 2"), " has version 2, but 1 is needed"),
        ("twin.so", (version, version), ": the name \\\"sample\\\" is taken"),
        ("other.so", ("*refrain_plugin(", "*something_else("), ": it has no function `refrain_plugin`"),
        ("unwilling.so", ("return &table", "return NULL"), ": the plug-in says that it cannot work here"),
        ("partial.so", (".copy = copy,", ""), ": the plug-in's `copy` is null"),
        ("nameless.so", (".name = NAME,", ""), ": the name \\\"\\\" is not"),
        ("shouting.so", (".name = NAME", ".name = \"\\33[2J\""), ": the name"),
        ("unlinked.so", ("(void)newest_version;", "extern int absent; absent = 1;"), ": "),
    ];
    edited.iter().for_each(|&(name, edit, _)| build_plugin(folder.path(), name, &[], &[edit]));
    let whole = std::fs::read(folder.path().join("a-good.so")).unwrap();
    let written = [("cut.so", &whole[..5000]), ("empty.so", &[]), ("text.so", b"not a library, whatever its name")];
    written.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());

    let (has_passed, names, problems) = devices(folder.path(), &[]);
    assert!(has_passed && names == ["cpu", "sample:0", "sample:1"], "{names:?} {problems}");
    let reports = edited[1..]
        .iter()
        .map(|(name, _, words)| format!("{name}{words}"))
        .chain(written.map(|(name, _)| name.to_owned()));
    reports.for_each(|report| assert!(problems.contains(&report), "{report} is not in {problems}"));
    let output = program()
        .args(["check", "graphs/mlp.rfn", "--refrain-device=future", "--refrain-plugin-root"])
        .arg(folder.path())
        .output();
    assert!(String::from_utf8_lossy(&output.unwrap().stderr).contains("future.so has version 2"));
}

#[test]
fn copies_cross_every_pair_of_devices() {
    if role().is_none() {
        return passes(
            child("plugins::copies_cross_every_pair_of_devices", "").env("CUSTOM_DEVICE_ROOT", both_samples().path()),
        );
    }
    let engines = ["cpu", "sample:0", "sample:0", "sample:1", "opaque:0", "opaque:0", "opaque:1"].map(open);
    let best = Engine::new(Device::best().unwrap()).unwrap();
    let values = Vec::from_iter((0..70_000).map(|i| i as f32));
    for (sender, receiver) in
        engines.iter().chain([&best]).flat_map(|own| engines.iter().chain([&best]).map(move |other| (own, other)))
    {
        let mut received = receiver.zeros(DType::F32, [values.len()]).unwrap();
        on_device(sender, &values, &[values.len()]).copy_to(&mut received, 1).unwrap();
        assert!(floats(&received) == values, "{sender:?} to {receiver:?}");
    }
    // A copy through pinned memory waits for a slow launch at either end.
    for [sender, receiver] in [[&best, &engines[1]], [&engines[1], &best]] {
        let [mut sent, mut received] = [sender, receiver].map(|engine| engine.zeros(DType::F32, [3]).unwrap());
        fill_late(&mut sent, 1.0);
        fill_late(&mut received, 2.0);
        sent.copy_to(&mut received, 0).unwrap();
        assert_eq!(floats(&received), [1.0; 3]);
    }

    let opaque = &engines[4];
    let table = pinned(opaque, &[1.0_f32, 2.0, 3.0], &[3]);
    let mut rows = opaque.zeros(DType::F32, [4]).unwrap();
    opaque.async_read(&table, &mut rows, &[2, 0], &[1], &[1]).unwrap();
    assert_eq!(floats(&rows), [2.0, 3.0, 1.0, 0.0]);
    refused(opaque.capture(&Graph::new()), "cannot address its memory");
    assert!(
        matches!(opaque.zeros(DType::U8, [1 << 30]), Err(Error::OutOfMemory { available, .. }) if available > 1 << 29)
    );
    assert!(
        opaque.available_memory().unwrap() < opaque.total_memory().unwrap()
            && opaque.total_memory().unwrap() == 1 << 30
    );
}

#[test]
fn a_stream_that_fails_tells_each_handle_and_aborts_nothing() {
    if role().is_none() {
        let folder = tempfile::tempdir().unwrap();
        let wait = "  if (direction != REFRAIN_DEVICE_TO_HOST) to";
        build_plugin(
            folder.path(),
            "faulty.so",
            &[],
            &[(wait, &format!("  if (bytes == 77) return NO_THREAD;\n{wait}"))],
        );
        let mut command = child("plugins::a_stream_that_fails_tells_each_handle_and_aborts_nothing", "");
        return passes(command.env("CUSTOM_DEVICE_ROOT", folder.path()));
    }
    let engine = open("sample");
    let (sender, heard) = std::sync::mpsc::channel();
    let mut busy = engine.zeros(DType::F32, [1]).unwrap();
    let table = engine.pinned::<u8>([100]).unwrap();
    let mut rows = engine.zeros(DType::U8, [100]).unwrap();
    fill_late(&mut busy, 1.0);
    let failing = engine.async_read(&table, &mut rows, &[], &[0], &[77]).unwrap();
    match rows.to_host() {
        Ok(behind) => behind.on_done(move |status| sender.send(status).unwrap()),
        Err(error) => { sender }.send(Err(error)).unwrap(),
    }
    let statuses: Vec<_> =
        heard.iter().map(|status| status.map(drop)).chain([failing.wait(), engine.sync(), engine.sync_all()]).collect();
    assert_eq!(statuses.len(), 4);
    statuses
        .into_iter()
        .for_each(|status| refused(status, "the device is lost: `copy` of the plug-in \"sample\" failed"));
}

#[test]
fn the_tests_of_copies_and_tables_pass_on_the_sample() {
    let folder = both_samples();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["transfers::", "rows::", "tables::", "custom_ops::"]).env("REFRAIN_DEVICE", "sample:1");
    let output = command.env("CUSTOM_DEVICE_ROOT", folder.path()).env_remove("REFRAIN_CROSS_COMPILE").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.matches(" ... ok").count() > 25, "{text}");
}
