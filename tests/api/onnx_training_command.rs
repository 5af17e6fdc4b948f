//! What `refrain run` and `refrain train` say about an ONNX model.

#![cfg(feature = "cli")]

use crate::onnx_command::{Folder, ROWS};
use crate::onnx_writer::{FLOAT, Message, converted, graph, node, tensor};

const TRAIN: &str = "train m.onnx --feed x=x.npy --labels t.npy";

/// A folder with `file` as `m.onnx`, and targets of 0 and 1.
fn folder_with(file: &Message) -> Folder {
    let folder = Folder::new();
    file.save(&folder.0, "m.onnx");
    folder.npy("t", &format!("{ROWS}, 1"), (0..ROWS).map(|row| f64::from(row % 3 == 0)));
    folder
}

#[track_caller]
fn assert_says(errors: &str, sentences: &[&str]) {
    sentences.iter().for_each(|sentence| assert!(errors.contains(sentence), "{sentence} is not in {errors}"));
}

#[test]
fn train_says_what_it_trains_what_it_holds_and_which_loss_it_takes() {
    let folder = folder_with(&converted().floats("spare", &[2], &[1.0, 2.0]).nodes("z = Mul x spare").output("z"));
    assert_says(
        &folder.errors(&format!("{TRAIN} --epochs 1 --freeze first --save w"), 0),
        &[
            "training 4 parameters",
            "trained weights: \"second\"\n",
            "trained single numbers: \"offset\";",
            "held as constants: \"eps\", \"two\", \"half\", \"one\", \"root\";",
            "held by --freeze: \"first\"\n",
            "no gradient for them: \"spare\"\n",
            "the loss is mse of the output \"y\"",
        ],
    );
    assert_eq!(folder.tensors("w")["eps"].to_vec::<f32>().unwrap(), [1e-12]);
    folder.expect(&format!("{TRAIN} --unfreeze hafl"), 2, "half");
    let line = "train open.onnx --feed x=x.npy --labels y.npy --epochs 0";
    folder.expect(line, 0, "the loss is cross-entropy of the logits \"logits\", with the classes on axis 1");
}

#[test]
fn a_checkpoint_in_which_constants_were_trained_loads_and_resumes() {
    let folder = folder_with(&converted());
    // The sample is from release 0.1.0, with `--freeze two`. It trained every other float of this model.
    std::fs::copy("tests/samples/train-v1-constants.safetensors", folder.0.path().join("run")).unwrap();
    let before = folder.tensors("run");
    folder.expect("run m.onnx --feed x=x.npy --load run", 0, "");
    folder.expect(&format!("{TRAIN} --epochs 2 --checkpoint run"), 0, "run trained \"eps\", \"half\"");
    let after = folder.tensors("run");
    assert!(before["eps"] == after["eps"] && before["first"] != after["first"]);
    assert!(!folder.errors(&format!("{TRAIN} --epochs 3 --checkpoint run"), 0).contains("run trained"));
}

#[test]
fn run_warns_of_a_model_in_training_mode_and_takes_a_mode() {
    let dropping = |is_on: bool| {
        let file = graph().input("x", FLOAT, "n 2").floats("p", &[], &[0.5]);
        file.bytes(5, tensor("on", 9, &[]).bytes(9, [u8::from(is_on)])).nodes("y = Dropout x p on").output("y")
    };
    for is_on in [false, true] {
        let folder = folder_with(&dropping(is_on));
        folder.npy("ones", "100, 2", (0..200).map(|_| 1.0));
        for (flag, drops) in [("", is_on), (" --mode eval", false), (" --mode train", true)] {
            let errors = folder.errors(&format!("run m.onnx --feed x=ones.npy --out out{flag}"), 0);
            assert_eq!(errors.contains("warning: the model was exported in training mode"), is_on && flag.is_empty());
            assert_eq!(folder.tensors("out")["y"].to_vec::<f32>().unwrap().contains(&0.0), drops);
        }
        folder.expect("run step.rfn --mode eval", 2, "--mode is for an .onnx file");
    }
}

#[test]
fn train_warns_of_what_pytorch_trained_differently() {
    let errors = |momentum: f32, call: &str, flags: &str| {
        let stack = format!(
            "File \"net.py\", line 20, in forward\n    x = {call}(x)\nFile \"net.py\", line 7, in forward\n    return -x"
        );
        let file = ["k", "bn.mean", "bn.var"].iter().fold(graph(), |file, name| file.floats(name, &[2], &[1.0; 2]));
        let file = file
            .input("x", FLOAT, "n 2")
            .node(node("a = BatchNormalization x k k bn.mean bn.var").float("momentum", momentum));
        let file = file.node(node("y = Neg a").entry(9, "pkg.torch.onnx.stack_trace", &stack)).output("y");
        folder_with(&file).errors(&format!("train m.onnx --feed x=x.npy --loss output --epochs 0{flags}"), 0)
    };
    assert_says(
        &errors(1.0, "Reverse.apply", ""),
        &[
            "never move in ONNX node 1",
            "momentum=None",
            "`autograd.Function` seems to have made ONNX node 2 (Neg) at net.py:7",
        ],
    );
    assert_says(&errors(0.0, "self.layer", ""), &["those of the last batch"]);
    for errors in [errors(0.9, "self.layer", ""), errors(1.0, "self.layer", " --freeze bn.")] {
        assert!(!errors.contains("momentum") && !errors.contains("autograd"), "{errors}");
    }
}

#[test]
fn a_gradient_whose_square_overflows_is_finite() {
    let linear =
        graph().input("x", FLOAT, "n 2").floats("w", &[2, 1], &[3e-22, -3e-22]).floats("Const/y:0", &[], &[1e22]);
    let model = linear.nodes("a = MatMul x w; y = Mul a Const/y:0").output("y");
    assert_says(&folder_with(&model).errors(&format!("{TRAIN} --optimizer sgd --lr 1e-50"), 0), &["trained weights"]);
}

#[test]
fn train_names_the_cause_of_a_loss_or_a_gradient_that_is_not_finite() {
    let linear = graph().input("x", FLOAT, "n 2").floats("w", &[2, 1], &[3.0, -3.0]).nodes("a = MatMul x w");
    let errors = |nodes: &str, flags: &str| {
        folder_with(&linear.clone().nodes(nodes).output("y")).errors(&format!("{TRAIN}{flags}"), 1)
    };
    for (errors, sentences) in [
        (errors("y = Identity a", " --loss bce"), ["the loss is not finite", "use --loss bce-with-logits"]),
        (errors("y = Log a", ""), ["the loss is not finite", "`log` made NaN in Log at m.onnx:2"]),
        (errors("z = Sub a a; y = Sqrt z", ""), ["a gradient is not finite", "in gradient of Sqrt at m.onnx:3"]),
    ] {
        assert_says(&errors, &sentences);
        assert!(errors.contains("in batch 1 of epoch 1") && !errors.contains("--lr"), "{errors}");
    }
    let diverged = errors("y = Identity a", " --optimizer sgd --lr 1e12");
    assert_says(&diverged, &["made an infinity in mse_loss; ", "try a lower --lr"]);
}
