//! The `refrain` command on ONNX models, and `refrain train`.

#![cfg(feature = "cli")]

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use refrain::{Device, HostTensor, Target};
use safetensors::tensor::{Dtype, TensorView};
use serde_json::Value;

use crate::command::program;
use crate::multi_rank::start_ranks;
use crate::onnx_writer::{FLOAT, INT64, classifier, graph};
use crate::tensor_files::{dictionary, npy};

pub const ROWS: usize = 200;
const TRAIN: &str = "train open.onnx --feed x=x.npy --labels y.npy --lr 0.02";

/// A folder with the classifier, at an open and at a fixed batch, and points in three sectors.
pub struct Folder(pub tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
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

    pub fn npy(&self, name: &str, shape: &str, values: impl Iterator<Item = f64>) {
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
    pub fn expect(&self, line: &str, code: i32, words: &str) -> String {
        let output = self.command(line).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && errors.contains(words), "{line}: {}: {errors}", output.status);
        String::from_utf8(output.stdout).unwrap()
    }

    /// The errors, if the exit code is as expected.
    #[track_caller]
    pub fn errors(&self, line: &str, code: i32) -> String {
        let output = self.command(line).output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{line}: {errors}");
        errors
    }

    #[track_caller]
    pub fn epochs(&self, line: &str, words: &str) -> Vec<Value> {
        self.expect(&format!("{line} --json"), 0, words).lines().map(|line| line.parse().unwrap()).collect()
    }

    pub fn tensors(&self, name: &str) -> BTreeMap<String, HostTensor> {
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
    let before = folder.tensors("w");
    let after = folder.tensors("tuned");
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
    folder.npy("hole", &format!("{ROWS}, 2"), (0..2 * ROWS).map(|i| if i == 9 { f64::NAN } else { i as f64 }));
    folder.labels("none", (0..ROWS).map(|_| -100));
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
        ("open.onnx --feed x=hole.npy --labels y.npy --held-out 0", 1, "\"x\" holds NaN in row 4"),
        (
            "open.onnx --feed x=hole.npy --labels y.npy --held-out 0.99",
            1,
            "held-out loss is not finite; \"x\" holds NaN in row 4",
        ),
        (
            "open.onnx --feed x=x.npy --labels y.npy --lr 1e300 --optimizer sgd --batch 200 --held-out 0 --epochs 1",
            1,
            "a weight is not finite",
        ),
        ("open.onnx --feed x=x.npy --labels none.npy", 1, "no label counts"),
        ("open.onnx --feed x.npy --labels y.npy", 2, "--feed NAME=x.npy"),
        ("open.onnx --feed x=x.npy --labels y.npy --graph absent/g.rfn", 1, "its folder does not exist"),
        (
            "open.onnx --feed x=x.npy --labels y.npy --batch 190 --held-out 0.1",
            2,
            "200 rows, less 20 that are held out, are too few",
        ),
        ("open.onnx --feed x=x.npy --labels y.npy --output z", 2, "only \"logits\""),
        ("open.onnx --feed x=x.npy --labels y.npy --freeze z", 2, "\"z\""),
        ("open.onnx --feed x=x.npy --labels y.npy --freeze=", 2, "only on those of --freeze"),
        ("open.onnx --feed x=x.npy --labels y.npy --momentum 0.5", 2, "--optimizer sgd"),
        ("open.onnx --feed x=x.npy --labels y.npy --class-axis 7", 2, "has no --class-axis 7"),
        ("open.onnx --feed x=x.npy --labels y.npy --class-axis 0", 2, "an axis of two or more classes"),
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
fn an_input_at_its_fixed_size_is_not_taken_for_rows() {
    let folder = Folder::new();
    let mixing = |batch: &str, len: usize, line: &str| {
        let file = graph().input("x", FLOAT, &format!("{batch} 1")).input("k", FLOAT, &format!("{len} {len}"));
        file.floats("w", &[1], &[1.0]).nodes(line).nodes("y = Mul m w").output("y").save(&folder.0, "m.onnx");
        folder.npy("k", &format!("{len}, {len}"), (0..len * len).map(|i| i as f64));
    };
    let loss = |flags: &str| {
        losses(&folder.epochs(
            &format!("train m.onnx --feed x=r.npy --feed k=k.npy --labels r.npy --lr 0 --held-out 0 {flags}"),
            "",
        ))
    };
    folder.npy("r", "4, 1", [1.0, 0.0, 0.0, 0.0].into_iter());
    for batch in ["4", "batch"] {
        mixing(batch, 4, "m = MatMul k x");
        assert_eq!(loss("--batch 4"), [(1.0 + 16.0 + 64.0 + 144.0) / 4.0; 2]);
    }
    for (batch, len, top) in [("batch", 4, 15.0_f64), ("batch", 5, 24.0), ("2", 5, 24.0)] {
        mixing(batch, len, "t = ReduceMax k; m = Mul x t");
        assert_eq!(loss("--batch 2"), [(top - 1.0).powi(2) / 4.0; 2]);
    }
}

#[test]
fn weights_load_in_any_float_type_and_in_part() {
    let folder = Folder::new();
    let bias = [1.0_f64, 2.0, 3.0];
    let view = TensorView::new(Dtype::F64, vec![3], bytemuck::cast_slice(&bias)).unwrap();
    safetensors::serialize_to_file([("head.bias", view)], None, &folder.0.path().join("part")).unwrap();
    folder.expect(&format!("{TRAIN} --load part"), 1, "\"; --allow-missing keeps");
    folder.expect(&format!("{TRAIN} --load part --allow-missing --epochs 0 --save w"), 0, "");
    assert_eq!(folder.tensors("w")["head.bias"].to_vec::<f64>().unwrap(), bias);
}

#[test]
fn a_checkpoint_resumes_only_the_run_that_it_is_from() {
    let folder = Folder::new();
    folder.expect(&format!("{TRAIN} --epochs 1 --checkpoint adamw"), 0, "");
    folder.expect(&format!("{TRAIN} --epochs 1 --checkpoint sgd --optimizer sgd"), 0, "");
    let before = ["adamw", "sgd"].map(|name| folder.tensors(name));
    for flags in ["adamw --optimizer adam", "adamw --optimizer sgd", "adamw --freeze head.", "sgd"] {
        folder.expect(&format!("{TRAIN} --checkpoint {flags}"), 2, "; resume with the same model, --optimizer");
    }
    assert_eq!(before, ["adamw", "sgd"].map(|name| folder.tensors(name)));
}

#[test]
fn a_command_that_runs_out_of_memory_says_so() {
    let folder = Folder::new();
    let start = graph().input("x", FLOAT, "n 2").floats("w", &[2], &[1.0, 2.0]).nodes("v0 = Mul x w");
    for (name, copies) in [("large.onnx", 1 << 16), ("vast.onnx", 1 << 24)] {
        start.clone().integers("to", &[3], &[copies, 1, 1]).nodes("y = Expand v0 to").output("y").save(&folder.0, name);
    }
    let long = (0..100_000).fold(start, |file, i| file.nodes(&format!("v{} = Tanh v{i}", i + 1)));
    long.output("v100000").save(&folder.0, "long.onnx");
    for line in ["run vast.onnx", "run large.onnx", "check large.onnx", "train long.onnx --loss output"] {
        let mut command = folder.command(&format!("{line} --feed x=x.npy --refrain-threads=1"));
        let cap = || {
            // SAFETY: it only changes a setting of the new process.
            unsafe { libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: 1 << 28, rlim_max: 1 << 28 }) };
            Ok(())
        };
        // SAFETY: `cap` makes one system call.
        let output = unsafe { command.env("REFRAIN_DEVICE", "cpu").pre_exec(cap) }.output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && errors.contains("error: out of memory"), "{line}: {errors}");
    }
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

#[test]
fn ranks_need_a_batch_that_they_can_share_and_without_an_address_each_trains_alone() {
    let folder = Folder::new();
    let errors = |line: &str, address: &[(&str, &str)]| {
        let mut command = folder.command(line);
        let output = command.envs([("WORLD_SIZE", "3"), ("RANK", "0")]).envs(address.iter().copied()).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    let address = [("NCCL_COMM_ID", "127.0.0.1:1")];
    assert!(errors(&format!("{TRAIN} --batch 8"), &address).contains("3 ranks cannot share a --batch of 8"));
    assert!(
        errors(&format!("{} --batch 9", TRAIN.replace("open", "fixed")), &address).contains("fixes the batch at 24")
    );
    assert!(errors(&format!("{TRAIN} --batch 8 --epochs 1"), &[]).contains("in batches of 8"));
}

#[test]
fn ranks_train_as_one_does_and_stop_together() {
    if Device::best().unwrap().target() == Target::Cpu {
        return crate::support::skip("`refrain train` on several ranks, which needs a GPU");
    }
    let folder = Folder::new();
    // The ranks count different numbers of labels.
    folder.labels("y", (0..ROWS as i64).map(|row| if row % 5 < 2 { -100 } else { row % 3 }));
    // It has no dropout and no batch norm, which differ between ranks.
    let linear = graph().input("x", FLOAT, "n 2").floats("w", &[2, 3], &[0.3, -1.0, 0.5, 2.0, 0.1, -0.7]);
    linear.nodes("logits = MatMul x w").output("logits").save(&folder.0, "open.onnx");
    let line = format!("{TRAIN} --optimizer sgd --batch 12 --clip-norm 0.5 --json");
    let ranks = |count, flags: &str| start_ranks(count, || folder.command(&format!("{line} {flags}")));
    let mut stopped = ranks(2, "--epochs 100000 --checkpoint run");
    let mut lines = BufReader::new(stopped[0].stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    // SAFETY: it only signals a child.
    unsafe { libc::kill(stopped[1].id() as i32, libc::SIGTERM) };
    let epochs = lines.count() + 3;
    assert_eq!(Vec::from_iter(stopped.iter_mut().map(|rank| rank.wait().unwrap().code())), [Some(130), Some(0)]);

    let resumed = ranks(3, &format!("--epochs {epochs} --checkpoint run --save together"));
    let outputs = Vec::from_iter(resumed.into_iter().map(|rank| rank.wait_with_output().unwrap()));
    assert!(outputs.iter().all(|rank| rank.status.success()) && outputs[1..].iter().all(|rank| rank.stdout.is_empty()));
    let alone = folder.expect(&format!("{line} --epochs {epochs} --save alone"), 0, "");
    let [together, alone] = [std::str::from_utf8(&outputs[0].stdout).unwrap(), &alone]
        .map(|text| text.lines().last().unwrap().parse::<Value>().unwrap()["loss"].as_f64().unwrap());
    crate::support::assert_close("loss", &[together], &[alone], 1e-5);
    for ((name, together), alone) in folder.tensors("together").iter().zip(folder.tensors("alone").values()) {
        crate::support::assert_close(name, &together.to_vec().unwrap(), &alone.to_vec().unwrap(), 1e-5);
    }
}
