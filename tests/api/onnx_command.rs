//! The `refrain` command on ONNX models, and `refrain train`.

#![cfg(feature = "cli")]

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use refrain::{Device, HostTensor};
use serde_json::Value;

use crate::command::program;
use crate::onnx_writer::{FLOAT, INT64, classifier, graph};
use crate::tensor_files::{dictionary, npy};

const ROWS: usize = 200;
const TRAIN: &str = "train open.onnx --feed x=x.npy --labels y.npy --lr 0.02";

/// A folder with the classifier, at an open and at a fixed batch, and points in three sectors.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        classifier("batch").save(&folder.0, "open.onnx");
        classifier("8").save(&folder.0, "fixed.onnx");
        let angles = (0..ROWS).map(|row| (row % 3) as f64 * 2.1 + (row as f64).sin() * 0.7);
        folder.npy("x", &format!("{ROWS}, 2"), angles.flat_map(|angle| [angle.cos(), angle.sin()]));
        folder.labels("y", (0..ROWS as i64).map(|row| row % 3));
        folder
    }

    fn write(&self, name: &str, kind: &str, shape: &str, bytes: Vec<u8>) {
        let file = npy(&dictionary(kind, "False", &format!("({shape},)")), &bytes);
        std::fs::write(self.0.path().join(format!("{name}.npy")), file).unwrap();
    }

    fn npy(&self, name: &str, shape: &str, values: impl Iterator<Item = f64>) {
        self.write(name, "<f8", shape, values.flat_map(f64::to_le_bytes).collect());
    }

    fn labels(&self, name: &str, labels: impl Iterator<Item = i64>) {
        let bytes: Vec<_> = labels.flat_map(i64::to_le_bytes).collect();
        self.write(name, "<i8", &(bytes.len() / 8).to_string(), bytes);
    }

    fn command(&self, line: &str) -> Command {
        let mut command = program();
        command.current_dir(&self.0).env("REFRAIN_DEVICE", Device::best().unwrap().to_string()).args(line.split(' '));
        command
    }

    /// The output, if the exit code and the errors are as expected.
    #[track_caller]
    fn expect(&self, line: &str, code: i32, words: &str) -> String {
        let output = self.command(line).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && errors.contains(words), "{line}: {}: {errors}", output.status);
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn epochs(&self, line: &str, words: &str) -> Vec<Value> {
        self.expect(&format!("{line} --json"), 0, words).lines().map(|line| line.parse().unwrap()).collect()
    }

    fn tensors(&self, name: &str) -> BTreeMap<String, HostTensor> {
        HostTensor::load_all(self.0.path().join(name)).unwrap()
    }
}

fn losses(epochs: &[Value]) -> [f64; 2] {
    [&epochs[0], epochs.last().unwrap()].map(|epoch| epoch["loss"].as_f64().unwrap())
}

#[test]
fn every_command_takes_a_model_at_the_sizes_of_its_feeds_or_flags() {
    let folder = Folder::new();
    folder.npy("steps", "3, 5, 2", (0..30).map(f64::from));
    assert_eq!(folder.expect("run open.onnx --feed x=steps.npy --out out", 0, "").lines().count(), 3);
    assert_eq!(folder.tensors("out")["logits"].shape(), [3, 5, 3]);
    assert!(folder.expect("dump open.onnx --dim batch=7", 0, "").contains("%x: f32[7, 2] = input"));
    assert!(folder.expect("dump open.onnx --feed x=x.npy --stage plan", 0, "").contains("200 x 2 x 16"));
    folder.expect("dump fixed.onnx -o fixed.rfn", 0, "");
    folder.expect("diff fixed.rfn open.onnx --dim batch=8", 0, "");
    assert!(folder.expect("diff fixed.onnx open.onnx --dim batch=9", 1, "").contains("f32[9, 2]"));
    folder.expect("check open.onnx --dim batch=4", 0, "made-up values");
    assert!(folder.expect("profile fixed.onnx --steps 2 --refrain-device=cpu", 0, "").contains("Gemm"));

    folder.expect("dump open.onnx", 2, "--dim batch=SIZE");
    folder.expect("dump open.onnx --dim bath=2", 2, "only \"batch\"");
    folder.expect("dump fixed.rfn --dim batch=2", 2, "no size is open");
    folder.expect("run open.onnx --dim batch=2 --feed x=x.npy", 1, "x.npy");
    folder.expect("dump fixed.onnx -o fixed.onnx", 2, "named twice");

    graph()
        .input("x", FLOAT, "n m")
        .input("times", INT64, "1")
        .nodes("s = Shape x; t = Mul s times; y = ConstantOfShape t")
        .output("y")
        .save(&folder.0, "m.onnx");
    folder.expect("run m.onnx --feed x=x.npy", 2, "decide a shape");
    assert!(folder.expect("dump m.onnx --feed x=x.npy --set times=2", 0, "").contains("f32[400, 4]"));
}

#[test]
fn training_lowers_the_loss_and_saves_just_the_models_variables() {
    let folder = Folder::new();
    let epochs =
        folder.epochs(&format!("{TRAIN} --save w --graph step.rfn"), "180 rows in batches of 32, and 20 held out");
    let [first, last] = losses(&epochs);
    assert!(epochs.len() == 10 && last < first / 3.0 && epochs[9]["held_out"]["accuracy"] == 1.0, "{epochs:?}");
    let names = "body.weight head.bias head.weight norm.bias norm.running_mean norm.running_var norm.weight rate";
    assert_eq!(Vec::from_iter(folder.tensors("w").into_keys()).join(" "), names);
    folder.expect("run open.onnx --feed x=x.npy --load w --out out", 0, "");
    let logits = folder.tensors("out")["logits"].to_vec::<f32>().unwrap();
    assert!(logits.chunks(3).enumerate().all(|(row, own)| own.iter().all(|&other| other <= own[row % 3])));
    folder.expect("check step.rfn", 0, "");

    folder.expect(
        &format!("{TRAIN} --load w --freeze body. --freeze norm. --epochs 1 --save tuned"),
        0,
        "51 parameters",
    );
    let (before, after) = (folder.tensors("w"), folder.tensors("tuned"));
    assert_eq!(Vec::from_iter(before.keys().filter(|&name| before[name] != after[name])), ["head.bias", "head.weight"]);
    let fixed = "train fixed.onnx --feed x=x.npy --labels y.npy --epochs 1";
    assert!(folder.expect(fixed, 0, "176 rows in batches of 8, and 24 held out").starts_with("epoch 1  loss "));
}

#[test]
fn each_row_is_either_trained_on_once_an_epoch_or_held_out() {
    // Row `i` is one-hot, so a step of SGD on the model's output takes 1 from the weights of its rows.
    let folder = Folder::new();
    graph()
        .input("x", FLOAT, "n 40")
        .floats("w", &[40], &[0.0; 40])
        .nodes("y = MatMul x w")
        .output("y")
        .save(&folder.0, "m.onnx");
    folder.write("rows", "|u1", "40, 40", (0..1600).map(|i| u8::from(i % 41 == 0)).collect());
    let line = "train m.onnx --feed x=rows.npy --loss output --optimizer sgd --lr 4 --batch 4 --epochs 3 --save w";
    let visits = |flags: &str| {
        folder.expect(&format!("{line} {flags}"), 0, "");
        Vec::from_iter(folder.tensors("w")["w"].to_vec::<i32>().unwrap().into_iter().map(|weight| -weight))
    };
    let held = |visits: Vec<i32>| Vec::from_iter((0..40).filter(|&row| visits[row] != 3).map(|row| (row, visits[row])));
    // The sample is a checkpoint after one epoch. Every release has to hold out the rows that it did.
    std::fs::copy("tests/samples/train-v1.safetensors", folder.0.path().join("run")).unwrap();
    for flags in ["--seed 0", "--checkpoint run"] {
        assert_eq!(held(visits(flags)), [(3, 0), (11, 0), (12, 0), (14, 0)]);
    }
    assert_ne!(held(visits("--seed 1")), held(visits("--seed 0")));
    // The rows that fill no batch are other ones in each epoch.
    let uneven = visits("--held-out 0.025");
    assert_eq!((uneven.iter().sum::<i32>(), uneven.iter().filter(|&&count| count == 0).count()), (3 * 36, 1));
}

#[test]
fn each_loss_and_optimizer_learns() {
    let folder = Folder::new();
    folder.npy("hot", &format!("{ROWS}, 3"), (0..3 * ROWS).map(|i| f64::from(i / 3 % 3 == i % 3)));
    folder.labels("sparse", (0..ROWS as i64).map(|row| if row % 20 < 19 { -100 } else { row % 3 }));
    classifier("n").nodes("p = Sigmoid logits").output("p").save(&folder.0, "two.onnx");
    for flags in [
        "hot.npy",
        "hot.npy --loss l1 --optimizer adam --schedule cosine --warm-up 5",
        "hot.npy --loss cross-entropy --optimizer sgd --momentum 0.9 --clip-norm 1",
        "hot.npy --loss bce --output p --precision tf32",
        "hot.npy --loss bce-with-logits --schedule linear --weight-decay 0",
        "y.npy --precision bf16",
        "sparse.npy --batch 8",
    ] {
        let [first, last] =
            losses(&folder.epochs(&format!("train two.onnx --feed x=x.npy --lr 0.02 --labels {flags}"), ""));
        assert!(last < 0.6 * first, "{flags}: from {first} to {last}");
    }
}

#[test]
fn a_run_that_is_stopped_resumes_with_the_same_bits() {
    let folder = Folder::new();
    let mut running = folder.command(&format!("{TRAIN} --batch 2 --epochs 1000000 --checkpoint run --json"));
    let mut running = running.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(running.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    // SAFETY: it only signals the child.
    unsafe { libc::kill(running.id() as i32, libc::SIGINT) };
    let done = 1 + lines.count();
    assert_eq!(running.wait().unwrap().code(), Some(130));

    let line = format!("{TRAIN} --batch 2 --epochs {}", done + 2);
    let resumed = folder.epochs(&format!("{line} --checkpoint run"), "resuming after step");
    assert_eq!(resumed, folder.epochs(&format!("{line} --checkpoint unbroken"), "")[done..]);
    assert_eq!(folder.tensors("run"), folder.tensors("unbroken"));
    folder.expect(&format!("{TRAIN} --checkpoint run"), 2, "--batch 2 and --seed 0");
    folder.expect(&format!("{TRAIN} --checkpoint other --load run --epochs 1"), 0, "");
}

#[test]
fn training_names_what_is_wrong_and_overwrites_nothing() {
    let folder = Folder::new();
    folder.labels("few", 0..3);
    folder.labels("high", (0..ROWS as i64).map(|row| row / 50));
    folder.npy("wide", &format!("{ROWS}, 3"), (0..3 * ROWS).map(|i| i as f64));
    folder.npy("nan", &format!("{ROWS}, 2"), (0..2 * ROWS).map(|_| f64::NAN));
    folder.npy("short", "3, 2", (0..6).map(f64::from));
    std::fs::write(folder.0.path().join("w"), "kept").unwrap();
    for (flags, code, words) in [
        ("open.onnx --labels y.npy", 2, "also needs \"x\" (f32[batch, 2])"),
        ("open.onnx --feed x=x.npy", 2, "give --labels"),
        ("open.onnx --feed x=x.npy --labels few.npy", 1, "few.npy holds i64[3], but \"x\" has 200 rows"),
        (
            "open.onnx --feed x=x.npy --labels high.npy",
            1,
            "the label 3 in row 150 is none of the model's classes, 0 to 2",
        ),
        ("open.onnx --feed x=x.npy --labels x.npy", 2, "labels of shape [32, 2] do not fit the output \"logits\""),
        ("open.onnx --feed x=x.npy --labels wide.npy --loss bce", 1, "the label 2 in row 0 is not from 0 to 1"),
        ("open.onnx --feed x=wide.npy --labels y.npy", 1, "wide.npy"),
        ("open.onnx --feed x=y.npy --labels y.npy", 1, "no rows of \"x\""),
        ("open.onnx --feed x=nan.npy --labels y.npy", 1, "in batch 1 of epoch 1, the loss is not finite"),
        (
            "open.onnx --feed x=x.npy --labels y.npy --batch 190 --held-out 0.1",
            2,
            "200 rows, less 20 that are held out, are too few",
        ),
        ("open.onnx --feed x=x.npy --labels y.npy --output z", 2, "only \"logits\""),
        ("open.onnx --feed x=x.npy --labels y.npy --freeze z", 2, "\"z\""),
        ("open.onnx --feed x=x.npy --labels y.npy --freeze=", 1, "parameter"),
        ("open.onnx --feed x=x.npy --labels y.npy --momentum 0.5", 2, "--optimizer sgd"),
        ("open.onnx --feed x=x.npy --labels y.npy --class-axis 7", 2, "an axis of two or more classes"),
        ("open.onnx --feed x=x.npy --labels y.npy --held-out 1", 2, "below 1"),
        ("open.onnx --feed x=x.npy --labels y.npy --checkpoint y.npy", 2, "named twice"),
        ("open.onnx --feed x=x.npy --labels y.npy --checkpoint few.npy", 1, "few.npy"),
        ("fixed.onnx --feed x=x.npy --labels y.npy --batch 4", 2, "fixes the batch at 8"),
        ("fixed.onnx --feed x=short.npy --labels few.npy", 2, "3 rows are too few for a batch of 8"),
        ("step.rfn", 2, "takes an .onnx file"),
    ] {
        folder.expect(&format!("train {flags} --save w"), code, words);
    }
    assert_eq!(std::fs::read(folder.0.path().join("w")).unwrap(), b"kept");
}

#[test]
fn each_command_has_an_example_and_is_completed() {
    let folder = Folder::new();
    let scripts = ["bash", "zsh", "fish"].map(|shell| folder.expect(&format!("completions {shell}"), 0, ""));
    for name in ["devices", "run", "train", "dump", "profile", "diff", "check", "completions"] {
        let help = folder.expect(&format!("{name} --help"), 0, "");
        assert!(
            help.split_once("Example").is_some_and(|(_, example)| example.contains(&format!("refrain {name} "))),
            "{help}"
        );
        assert!(scripts.iter().all(|script| script.contains(name) && script.contains("held-out")));
    }
}
