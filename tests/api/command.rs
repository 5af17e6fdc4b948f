//! The `refrain` command. `REFRAIN_BIN` names it where it is not at the path that cargo built it to.

#![cfg(feature = "cli")]

use std::process::Command;

use refrain::{Device, HostTensor};
use serde_json::{Value, json};

use crate::tensor_files::{dictionary, npy};

pub fn program() -> Command {
    Command::new(std::env::var_os("REFRAIN_BIN").unwrap_or(env!("CARGO_BIN_EXE_refrain").into()))
}

/// The exit code, the output and the errors.
fn refrain(device: Option<&str>, args: &[&str]) -> (i32, String, String) {
    let output = program()
        .env_remove("REFRAIN_DEVICE")
        .envs(device.map(|name| ("REFRAIN_DEVICE", name)))
        .args(args)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn the_default_device_is_the_first_gpu_or_the_cpu_with_a_warning() {
    let (code, output, errors) = refrain(None, &["devices", "--json"]);
    let first = &serde_json::from_str::<Value>(&output).unwrap()["devices"][0];
    assert_eq!((code, &first["default"]), (0, &Value::Bool(true)));
    assert_eq!(errors.contains("running on the CPU"), first["name"] == "cpu");
}

#[test]
fn refrain_device_is_obeyed_or_refused() {
    let (code, output, errors) = refrain(Some(" CPU"), &["devices"]);
    assert!(code == 0 && output.contains("* cpu") && errors.is_empty(), "{output}{errors}");
    for (name, reason) in [("tpu", "REFRAIN_DEVICE"), ("cuda:-1", "cuda:<number>"), ("cuda:999", "driver")] {
        let (code, _, errors) = refrain(Some(name), &["devices"]);
        assert!(code == 1 && errors.contains(reason), "{name}: {errors}");
    }
}

#[test]
fn misuse_exits_with_2() {
    assert_eq!([refrain(None, &[]).0, refrain(None, &["devices", "--yaml"]).0], [2, 2]);
}

/// A folder with a graph that adds `rate * x` to `w`, and four batches for `x` as NumPy saves `arange(8.0).reshape(4, 2)`.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        let graph = "rfn 1\n%x: f32[2] = input\n%rate: f32[] = scalar\n%w: f32[2] = param\n%step = mul %x, %rate\n\
                     %next = add %w, %step\n%wild = lt 50, %next\nfail_if %wild message=\"too large\"\n\
                     %first: f32[1] = slice %next axis=0\n%one: f32[] = reshape %first\n%is_big = lt 3, %one\n\
                     set %w = %next\noutput \"w\" = %next\noutput \"big\" = %one if=%is_big\nend\n";
        std::fs::write(scratch.path("g.rfn"), graph).unwrap();
        let batches: Vec<_> = (0..8).flat_map(|i| f64::from(i).to_le_bytes()).collect();
        std::fs::write(scratch.path("x.npy"), npy(&dictionary("<f8", "False", "(4, 2)"), &batches)).unwrap();
        scratch
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    /// `@` in the line stands for the folder.
    fn refrain(&self, line: &str) -> (i32, String, String) {
        let args: Vec<_> = line.split(' ').map(|arg| arg.replace('@', &self.path(""))).collect();
        refrain(Some(&Device::best().unwrap().to_string()), &args.iter().map(String::as_str).collect::<Vec<_>>())
    }
}

#[test]
fn run_takes_a_batch_a_step_and_resumes() {
    let scratch = Scratch::new();
    let (code, output, errors) = scratch.refrain("run @g.rfn --feed x=@x.npy --set rate=1 --save @w --out @out");
    let expected = "step 1  w [0.0, 1.0]  big (not taken)\nstep 2  w [2.0, 4.0]  big (not taken)\n\
                    step 3  w [6.0, 9.0]  big 6.0\nstep 4  w [12.0, 16.0]  big 12.0\n";
    assert_eq!((code, &*output, &*errors), (0, expected, ""));
    let results = HostTensor::load_all(scratch.path("out")).unwrap();
    assert_eq!(results["w"], HostTensor::new(&[0_f32, 1., 2., 4., 6., 9., 12., 16.], [4, 2]).unwrap());
    assert_eq!(
        [&results["big"], &results["big.steps"]].map(|tensor| tensor.to_vec::<i64>().unwrap()),
        [[6, 12], [3, 4]]
    );

    let feeds = [("x", HostTensor::new(&[1, 2], [2])), ("rate", HostTensor::new(&[0.5, 2.0], [2]))];
    HostTensor::save_all(
        scratch.path("feeds"),
        &feeds.into_iter().map(|(name, tensor)| (name.to_owned(), tensor.unwrap())).collect(),
    )
    .unwrap();
    let (code, output, _) = scratch.refrain("run @g.rfn --feed @feeds --load @w --steps 3 --json");
    let last: Value = serde_json::from_str(output.lines().last().unwrap()).unwrap();
    assert_eq!((code, last), (0, json!({ "step": 3, "outputs": { "w": [15.0, 22.0], "big": 15.0 } })));
}

#[test]
fn a_failed_run_keeps_the_steps_before_it() {
    let scratch = Scratch::new();
    let (code, output, errors) =
        scratch.refrain("run @g.rfn --feed x=@x.npy --set rate=2 --steps 100 --save @w --out @out");
    assert!(
        code == 1 && output.lines().count() == 7 && errors.contains("launch 8 changed nothing: too large (fail_if at "),
        "{output}{errors}"
    );
    assert_eq!(HostTensor::load(scratch.path("w"), "w").unwrap().to_vec::<f32>().unwrap(), [36.0, 50.0]);
    assert_eq!(HostTensor::load(scratch.path("out"), "w").unwrap().shape(), [7, 2]);
}

#[test]
fn wrong_arguments_and_files_are_named() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("three.npy"), npy(&dictionary("|u1", "False", "(3,)"), &[1; 3])).unwrap();
    for (line, expected, cause) in [
        ("run @g.rfn --set rate=1", 2, "also needs \"x\" (f32[2])"),
        ("run @g.rfn --feed y=@x.npy", 2, "takes no \"y\""),
        ("run @g.rfn --feed x=@x.npy --set rte=1", 2, "did you mean \"rate\"?\n"),
        ("run @g.rfn --feed x=@x.npy --set rate=0,1", 2, "expected a number"),
        ("run @g.rfn --feed x=@x.npy --set rate=1e39", 2, "does not fit f32"),
        ("run @g.rfn --feed x=@x.npy --set rate=1 --set rate=2", 2, "given twice"),
        ("run @g.rfn --feed x=@x.npy --set rate=1 --out @g.rfn", 2, "named twice"),
        ("run @g.rfn --feed x=@x.npy --set rate=1 --save @absent/w", 1, "cannot write"),
        ("run @g.rfn --feed x=@three.npy", 1, "three.npy: feeding \"x\": expected shape [2], or that after an axis"),
        ("run @g.rfn --feed x=@x.npy --feed rate=@three.npy", 1, "4 batches, as \"x\" has"),
        ("run @g.rfn --feed @x.npy", 2, "write --feed NAME="),
        ("run @g.rfn --feed x=@x.npy --set rate=1 --out @x.npy", 2, "named twice"),
        ("run @g.rfn --feed x=@x.npy --set rate=1 --load @three.npy --out @three.npy", 2, "named twice"),
        ("dump @x.npy", 1, "binary"),
        ("dump @absent.rfn", 1, "absent.rfn"),
        ("dump @g.rfn --target sm_9", 2, "sm_70"),
        ("dump @g.rfn --stage passes --json", 2, "only the format text"),
        ("dump @g.rfn --target cpu --this-device", 2, "cannot be used with"),
        ("dump @g.rfn --stage kernels --target cpu", 2, "sm_90"),
        ("dump @g.rfn --stage plan -o @g.rfn", 2, "named twice"),
        ("profile @g.rfn --buffer-multiple 0", 2, "1..=256"),
    ] {
        let (code, output, errors) = scratch.refrain(line);
        assert!(
            code == expected && output.is_empty() && errors.contains(cause) && !errors.contains(".rs:"),
            "{line}: {code} {errors}"
        );
    }
}

#[test]
fn h22_dumps_need_no_device_and_repeat_in_another_process() {
    let scratch = Scratch::new();
    crate::dumps::hostile_graph().0.save(scratch.path("hostile.rfn")).unwrap();
    for file in ["graphs/classify.rfn", &scratch.path("hostile.rfn")] {
        for (stage, format) in ["graph", "simplified", "plan", "kernels"]
            .into_iter()
            .flat_map(|stage| ["text", "dot", "json", "html"].map(|format| (stage, format)))
            .chain([("passes", "text")])
        {
            let dump =
                || refrain(Some("cuda:99"), &["dump", file, "--stage", stage, "--format", format, "--target", "sm_90"]);
            let first = dump();
            assert!(first.0 == 0 && first.2.is_empty() && first == dump(), "{file} {stage} {format}: {}", first.2);
        }
    }
    assert_eq!(refrain(None, &["dump", "graphs/mlp.rfn"]).1, std::fs::read_to_string("graphs/mlp.rfn").unwrap());
}

#[test]
fn the_drivers_own_graph_needs_a_gpu() {
    let (code, output, errors) = Scratch::new().refrain("dump graphs/mlp.rfn --stage driver");
    if Device::best().unwrap() == Device::cpu() {
        return assert!(code == 1 && errors.contains("CPU"), "{errors}");
    }
    assert!(code == 0 && output.contains("MEMCPY") && output.contains("commit"), "{errors}");
    assert!(crate::dumps::graphviz(&output).is_none_or(|svg| svg.contains("commit")));
}

#[test]
fn diff_check_and_profile() {
    let scratch = Scratch::new();
    std::fs::write(
        scratch.path("h.rfn"),
        std::fs::read_to_string(scratch.path("g.rfn")).unwrap().replace("add", "sub"),
    )
    .unwrap();
    assert_eq!(scratch.refrain("diff @g.rfn @g.rfn --stage plan"), (0, "no difference\n".to_owned(), String::new()));
    let (code, output, _) = scratch.refrain("diff @g.rfn @h.rfn --json");
    let changes = &serde_json::from_str::<Value>(&output).unwrap()["scopes"][0]["changes"];
    assert!(
        code == 1
            && changes.as_array().unwrap().len() == 1
            && changes[0]["new"]["text"].as_str().unwrap().contains("= sub"),
        "{output}"
    );

    let (code, output, errors) = scratch.refrain("check @g.rfn --set rate=1");
    assert!(
        code == 0
            && output.contains("agree with the reference")
            && errors.contains("made-up values for \"x\" (f32[2]);"),
        "{output}{errors}"
    );
    let (code, output, errors) =
        scratch.refrain("profile @g.rfn -o @report.html --trace @trace.json --buffer-multiple 2");
    assert!(code == 0 && output.contains("us a step on"), "{output}{errors}");
    let [page, trace] = ["report.html", "trace.json"].map(|name| std::fs::read_to_string(scratch.path(name)).unwrap());
    assert!(page.contains("\"time_us\":") && trace.contains("\"traceEvents\":"));
}
