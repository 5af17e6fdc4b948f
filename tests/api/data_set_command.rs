//! The `refrain` command on whole data sets: `.npz` feeds, `run --batch`, validation files and the best epoch.

#![cfg(feature = "cli")]

use refrain::{HostTensor, Result};
use serde_json::Value;

use crate::npz::archive;
use crate::onnx_command::{Folder, ROWS};
use crate::onnx_writer::{FLOAT, graph};
use crate::support::assert_close;

const TRAIN: &str = "train open.onnx --feed x=x.npy --labels y.npy --lr 0.02";

/// Packs the folder's `.npy` files, each under a key.
fn pack(folder: &Folder, name: &str, arrays: &[(&str, &str)]) {
    let read = |file: &str| std::fs::read(folder.0.path().join(format!("{file}.npy"))).unwrap();
    let members = Vec::from_iter(arrays.iter().map(|(key, file)| (format!("{key}.npy"), read(file))));
    let members = Vec::from_iter(members.iter().map(|(name, bytes)| (name.as_str(), bytes.as_slice())));
    std::fs::write(folder.0.path().join(name), archive(&members, true)).unwrap();
}

/// Adds `vx.npy` and `vy.npy`, with 13 points in the training set's sectors, whose labels are shifted by `shift`.
fn with_validation(shift: usize) -> Folder {
    let folder = Folder::new();
    let angles = (0..13).map(|row| (row % 3) as f64 * 2.1 + (row as f64).cos() * 0.5);
    folder.npy("vx", "13, 2", angles.flat_map(|angle| [angle.cos(), angle.sin()]));
    folder.npy("vy", "13", (0..13).map(|row| ((row + shift) % 3) as f64));
    folder
}

fn numbers(folder: &Folder, file: &str, key: &str) -> Vec<f64> {
    folder.tensors(file)[key].to_vec().unwrap()
}

#[test]
fn an_npz_file_feeds_by_the_inputs_name_or_by_a_key() {
    let folder = Folder::new();
    pack(&folder, "data.npz", &[("x", "x"), ("labels", "y")]);
    pack(&folder, "a:b.npz", &[("x_train", "x"), ("y_train", "y")]);
    let expected = folder.epochs(&format!("{TRAIN} --epochs 1"), "");
    for data in ["--feed data.npz --labels data.npz", "--feed x=a:b.npz:x_train --labels a:b.npz:y_train"] {
        assert_eq!(folder.epochs(&format!("train open.onnx {data} --lr 0.02 --epochs 1"), ""), expected);
    }
    folder.expect("run open.onnx --feed x=a:b.npz", 1, "a:b.npz:KEY picks one");
    folder.expect("run open.onnx --feed a:b.npz", 1, "--feed NAME=a:b.npz:KEY");
    folder.expect("run open.onnx --feed x=data.npz:z", 1, "no key \"z\", only \"labels\", \"x\"");
    folder.expect("run open.onnx --feed data.npz:x", 2, "write --feed NAME=data.npz:x");
    folder.expect("run open.onnx --feed x=data.npz:x --out data.npz", 2, "named twice");
    folder.expect("train open.onnx --feed x=x.npy --labels data.npz:labels --save data.npz", 2, "named twice");
}

#[test]
fn batches_give_what_one_step_on_all_rows_does() {
    let folder = with_validation(0);
    folder.expect("run open.onnx --feed x=vx.npy --out whole", 0, "");
    folder.expect("dump fixed.onnx -o fixed.rfn", 0, "");
    for (flags, steps, words) in [
        ("open.onnx --batch 5", 3, ""),
        ("open.onnx --batch 1", 13, ""),
        ("open.onnx --batch 1000", 1, ""),
        ("open.onnx --batch 20 --dim batch=20", 1, "padded"),
        ("fixed.onnx --batch 8", 2, "the last 5 of 13 rows"),
        ("fixed.rfn --batch 8", 2, "padded"),
    ] {
        let lines = folder.epochs(&format!("run {flags} --feed x=vx.npy --out joined"), words);
        let printed: usize = lines.iter().map(|line| line["outputs"]["logits"].as_array().unwrap().len()).sum();
        assert_eq!((lines.len(), printed, folder.tensors("joined")["logits"].shape()), (steps, 39, &[13, 3][..]));
        assert_close(flags, &numbers(&folder, "joined", "logits"), &numbers(&folder, "whole", "logits"), 1e-5);
    }
    folder.npy("none", "0, 2", std::iter::empty());
    folder.expect("run open.onnx --feed x=none.npy --batch 8", 1, "none.npy has no rows");
    folder.expect("run open.onnx --feed x=y.npy --batch 8", 1, "takes 2 axes");
    folder.expect("run open.onnx --batch 8", 2, "--batch needs a --feed");
    folder.expect("run fixed.onnx --feed x=vx.npy --batch 4", 2, "fixes the batch at 8");
    folder.expect("run fixed.onnx --feed x=vx.npy --batch 8 --mode train", 2, "padding would change");
    folder.expect("run open.onnx --feed x=vx.npy --batch 8 --steps 2", 2, "cannot be used with");
}

#[test]
fn outputs_are_joined_on_the_axis_of_their_rows() {
    let folder = with_validation(0);
    let model = |batch: &str| {
        let inputs = graph().input("x", FLOAT, &format!("{batch} 2")).input("scale", FLOAT, "2");
        inputs.nodes("a = Mul x scale; turned = Transpose a; total = ReduceSum a").output("turned").output("total")
    };
    model("n").save(&folder.0, "m.onnx");
    model("2").save(&folder.0, "two.onnx");
    model("n").nodes("pairs = MatMul x turned").output("pairs").save(&folder.0, "pairs.onnx");
    folder.npy("x", "5, 2", (0..10).map(f64::from));
    folder.npy("scale", "2", [1.0, 10.0].into_iter());
    let feeds = "--feed x=x.npy --feed scale=scale.npy --out out";
    for (batch, totals) in [(2, &[42.0, 130.0, 98.0][..]), (5, &[270.0])] {
        folder.expect(&format!("run m.onnx {feeds} --batch {batch}"), 0, "what has no rows: \"total\"");
        assert_eq!(numbers(&folder, "out", "turned"), [0.0, 2.0, 4.0, 6.0, 8.0, 10.0, 30.0, 50.0, 70.0, 90.0]);
        assert_eq!(numbers(&folder, "out", "total"), totals);
    }
    folder.expect(&format!("run two.onnx {feeds} --batch 2"), 2, "padding would change \"total\"");
    folder.expect(&format!("run pairs.onnx {feeds} --batch 2"), 2, "cannot be joined along one axis");
    graph()
        .input("x", FLOAT, "n 2")
        .input("z", FLOAT, "n 2")
        .nodes("y = Add x z")
        .output("y")
        .save(&folder.0, "add.onnx");
    folder.expect("run add.onnx --feed x=x.npy --feed z=vx.npy --batch 2", 1, "\"x\" has 5 rows");
}

#[test]
fn host_tensors_are_joined_along_any_axis() -> Result<()> {
    let parts = [
        HostTensor::new(&[1, 4], [2, 1])?,
        HostTensor::new::<i32>(&[], [2, 0])?,
        HostTensor::new(&[2, 3, 5, 6], [2, 2])?,
    ];
    assert_eq!(HostTensor::concat(&parts, 1), HostTensor::new(&[1, 2, 3, 4, 5, 6], [2, 3]));
    assert!([0, 2, usize::MAX].iter().all(|&axis| HostTensor::concat(&parts, axis).is_err()));
    assert!(HostTensor::concat(&[], 0).is_err());
    Ok(())
}

/// The cross-entropy on the validation set of the weights in `file`.
fn validation_loss(folder: &Folder, file: &str) -> f64 {
    folder.expect(&format!("run open.onnx --feed x=vx.npy --load {file} --out logits"), 0, "");
    let labels = HostTensor::load(folder.0.path().join("vy.npy"), "").unwrap().to_vec::<i64>().unwrap();
    let loss = |(row, label): (&[f64], i64)| row.iter().map(|x| x.exp()).sum::<f64>().ln() - row[label as usize];
    numbers(folder, "logits", "logits").chunks(3).zip(labels).map(loss).sum::<f64>() / 13.0
}

fn held_out_losses(epochs: &[Value]) -> Vec<f64> {
    epochs.iter().map(|epoch| epoch["held_out"]["loss"].as_f64().unwrap()).collect()
}

#[test]
fn every_validation_row_is_evaluated_and_none_is_trained_on() {
    let folder = with_validation(0);
    pack(&folder, "train.npz", &[("x", "x"), ("y", "y")]);
    pack(&folder, "val.npz", &[("x", "vx"), ("y", "vy")]);
    for model in ["open.onnx --batch 8", "fixed.onnx"] {
        let line = format!("train {model} --feed train.npz --labels train.npz:y --epochs 1");
        let words = format!("{ROWS} rows in batches of 8, and 13 held out");
        let epochs = folder.epochs(&format!("{line} --validation val.npz --save w"), &words);
        assert_close(model, &held_out_losses(&epochs), &[validation_loss(&folder, "w")], 1e-5);
        folder.expect(&format!("{line} --held-out 0 --save alone"), 0, "");
        assert!(folder.tensors("w") == folder.tensors("alone"));
    }
    folder.npy("bad", "13", (0..13).map(f64::from));
    for (flags, code, words) in [
        ("x=vx.npy", 2, "give --validation-labels"),
        ("vx.npy", 2, "write --validation NAME=vx.npy"),
        ("x=vx.npy --validation-labels y.npy", 1, "y.npy holds i64[200], and not [13]"),
        ("x=vy.npy --validation-labels vy.npy", 1, "and not [13, 2]"),
        ("x=vx.npy --validation-labels bad.npy", 1, "in the validation labels, the label 3 in row 3"),
        ("val.npz --validation-labels vy.npy --save val.npz", 2, "named twice"),
        ("val.npz --held-out 0.2", 2, "cannot be used with"),
    ] {
        folder.expect(&format!("{TRAIN} --validation {flags}"), code, words);
    }
}

#[test]
fn the_best_epoch_is_kept_across_a_resumed_run() {
    // The validation labels are wrong, so training makes their loss worse.
    let folder = with_validation(1);
    let line = format!("{TRAIN} --validation x=vx.npy --validation-labels vy.npy");
    let epochs =
        folder.epochs(&format!("{line} --epochs 3 --save-best best --save last"), "best has the weights of epoch 1");
    let losses = held_out_losses(&epochs);
    assert!(epochs.iter().map(|epoch| &epoch["best"]).eq(&[true, false, false].map(Value::from)), "{epochs:?}");
    assert_close("losses", &["best", "last"].map(|file| validation_loss(&folder, file)), &[losses[0], losses[2]], 1e-5);

    folder.expect(&format!("{line} --epochs 2 --save-best resumed --checkpoint run"), 0, "");
    let rest = folder
        .epochs(&format!("{line} --epochs 3 --save-best resumed --checkpoint run"), "from before the run resumed");
    assert!(rest == epochs[2..] && folder.tensors("resumed") == folder.tensors("best"));
    folder.expect(&format!("{line} --epochs 3 --save-best new --checkpoint run"), 0, "new does not exist");
    assert!(folder.tensors("new") == folder.tensors("last"));
    folder.expect(&format!("{line} --save-best logits --checkpoint run"), 1, "has to evaluate logits of --save-best");

    let epochs = folder.epochs(&format!("{TRAIN} --epochs 4 --save-best best --best-by accuracy"), "");
    let mut best = [-1.0; 2];
    for epoch in epochs {
        let score = [epoch["held_out"]["accuracy"].as_f64().unwrap(), -epoch["held_out"]["loss"].as_f64().unwrap()];
        assert_eq!(epoch["best"], score > best);
        best = if score > best { score } else { best };
    }
    folder.expect(&format!("{TRAIN} --held-out 0 --save-best w"), 2, "needs --held-out rows or --validation");
    folder.expect(&format!("{TRAIN} --save-best w --save w"), 2, "named twice");
    folder.npy("t", &format!("{ROWS}, 3"), (0..3 * ROWS).map(|_| 0.0));
    folder.expect("train open.onnx --feed x=x.npy --labels t.npy --save-best w --best-by accuracy", 2, "a classifier");
}

#[test]
fn each_optimizer_trains_and_resumes() {
    let folder = Folder::new();
    for (flags, state) in [
        ("rmsprop --momentum 0.5", &["rmsprop.head.bias.momentum_buffer"][..]),
        ("adagrad", &["adagrad.head.bias.sum"]),
        ("lion", &["lion.head.bias.exp_avg"]),
        ("muon --adamw-for head.", &["muon.body.weight.momentum_buffer", "adamw.head.weight.exp_avg"]),
    ] {
        let line = format!("{TRAIN} --checkpoint run --optimizer {flags}");
        let first = folder.epochs(&format!("{line} --epochs 1"), "");
        let rest = folder.epochs(&format!("{line} --epochs 5"), "resuming");
        assert!(rest[3]["loss"].as_f64().unwrap() < 0.7 * first[0]["loss"].as_f64().unwrap(), "{flags}: {rest:?}");
        assert!(state.iter().all(|&name| folder.tensors("run").contains_key(name)), "{flags}");
        std::fs::remove_file(folder.0.path().join("run")).unwrap();
    }
    folder.expect(&format!("{TRAIN} --optimizer lion --momentum 0.9"), 2, "--momentum needs");
    folder.expect(&format!("{TRAIN} --adamw-for head."), 2, "needs --optimizer muon");
    folder.expect(&format!("{TRAIN} --optimizer muon --adamw-for haed."), 2, "no trained weight starts with");
    folder.expect(&format!("{TRAIN} --optimizer muon --adamw-for head. --adamw-for body."), 2, "is left for muon");
}
