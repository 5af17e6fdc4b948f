//! Which tensors of an imported model train, and in which precision its own loss is computed.

use refrain::nn::Layer;
use refrain::onnx::Model;
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Graph, Mode, Precision};

use crate::onnx_writer::{FLOAT, INT64, Message, classifier, converted, graph, node, tensor};
use crate::support::{assert_close, engine, given, refused, run_once};

fn constants(model: &Model) -> Vec<String> {
    model.constants().iter().map(|port| port.name().to_owned()).collect()
}

/// The names of the variables that three steps of AdamW change.
fn trained(model: &Model) -> Vec<String> {
    let g = Graph::new();
    let engine = engine();
    AdamW::new(1e-3).minimize(model.forward(g.constant(&[0.5_f32, -1.0, 2.0, 0.25], [2, 2])).mse_loss(3));
    let mut step = engine.capture(&g).unwrap();
    let read = |name: &String| engine.read::<f32>(name).unwrap();
    let names: Vec<_> = model.variables().iter().map(|port| port.name().to_owned()).collect();
    let mut before = Vec::from_iter(names.iter().map(read)).into_iter();
    (0..3).for_each(|_| drop(step.replay().unwrap()));
    names.into_iter().filter(|name| before.next() != Some(read(name))).collect()
}

#[test]
fn the_constants_of_a_converted_model_stay_unless_they_are_unfrozen() {
    let model = converted().load().unwrap();
    assert_eq!(constants(&model), ["eps", "two", "half", "one", "root"]);
    assert_eq!(trained(&model), ["first", "second", "offset"]);
    assert_eq!(model.variables().len(), 8, "a checkpoint has the same keys, whichever of them train");

    let chosen = model.clone().freeze("").unwrap().unfreeze("half").unwrap().unfreeze("second").unwrap();
    assert_eq!(trained(&chosen), ["half", "second"]);
    assert_eq!(constants(&chosen), ["eps", "two", "one", "root"]);
    refused(model.clone().unfreeze("hafl"), "half");
    refused(model.unfreeze("last"), "cannot be trained");
}

#[test]
fn values_names_and_uses_tell_constants_from_weights() {
    // Each row has a tensor's name, its shape, its values, and the nodes that use it as `$`.
    type Row<'a> = (&'a str, &'a [i64], &'a [f32], &'a str);
    let is_held = |producer: &str, (name, shape, values, nodes): Row<'_>| {
        let file = graph().input("x", FLOAT, "2 2").floats("column", &[2, 1], &[0.5, 0.25]).floats(name, shape, values);
        let file = file.integers("axes", &[1], &[0]).nodes(&nodes.replace('$', name)).output("y");
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.onnx");
        std::fs::write(&path, Message(file.model()).bytes(2, producer)).unwrap();
        constants(&Model::load(path).unwrap()).contains(&name.to_owned())
    };
    let held: [Row<'_>; 16] = [
        ("model/gelu/mul/x:0", &[], &[0.5], "y = Mul $ x"),
        ("model/normalization/sub/y:0", &[1, 2], &[0.4, 0.5], "y = Sub x $"),
        ("const_fold_opt__12", &[1, 1], &[0.044715], "y = Mul x $"),
        ("ortshared_1_1_2_0_token_3", &[2], &[1.0, 1.0], "y = InstanceNormalization x $ $"),
        ("/norm/Constant_1_output_0", &[2], &[1.0, 1.0], "y = InstanceNormalization x $ $"),
        ("/attn/Sqrt_output_0", &[1], &[0.35], "y = Mul x $"),
        ("onnx::Pow_7", &[], &[2.0], "y = Pow x $"),
        ("c", &[1], &[1.0], "e = Erf x; y = Add e $"),
        ("c", &[], &[3.0], "c2 = CastLike $ x; y = Add x c2"),
        ("c", &[2], &[0.229, 0.224], "y = Div x $"),
        ("c", &[2], &[2.0, 3.0], "y = Pow x $"),
        ("c", &[2, 2], &[0.0, -1e9, 0.0, 0.0], "y = Add x $"),
        ("attn.bias", &[2, 2], &[1.0, 0.0, 1.0, 1.0], "y = Mul x $"),
        ("scale", &[], &[0.125], "y = Mul x $"),
        ("pixel_mean", &[2], &[0.4, 0.5], "y = Sub x $"),
        ("norm.variance_epsilon", &[1], &[1e-6], "y = Add x $"),
    ];
    let weights: [Row<'_>; 12] = [
        ("c", &[1], &[0.25], "y = PRelu x $"),
        ("c", &[], &[0.25], "u = Unsqueeze $ axes; y = PRelu x u"),
        ("c", &[1], &[0.3], "y = Gemm x column $"),
        ("c", &[1], &[0.3], "m = MatMul x column; f = Flatten m; y = Add $ f"),
        ("c", &[], &[2.6], "e = Exp $; y = Mul x e"),
        ("logit_scale", &[], &[14.3], "y = Mul x $"),
        ("model/p_re_lu/ReadVariableOp:0", &[1], &[0.2], "y = Mul x $"),
        ("c", &[1], &[1.0], "y = Mul x $"),
        ("c", &[1], &[0.0], "y = Add x $"),
        ("const_fold_opt__12", &[2], &[0.3, 0.1], "y = Add x $"),
        ("c", &[2, 2], &[1.0, 0.0, 0.0, 1.0], "y = MatMul x $"),
        ("log_std", &[2], &[0.0, 0.0], "y = Add x $"),
    ];
    for producer in ["tf2onnx", ""] {
        held.into_iter().for_each(|row| assert!(is_held(producer, row), "{row:?}"));
        weights.into_iter().for_each(|row| assert!(!is_held(producer, row), "{row:?}"));
    }
    // PyTorch's older exporter gives plain names only to what the `state_dict` holds.
    assert!(!is_held("pytorch", ("pool.p", &[1], &[3.0], "y = Pow x $")));
    assert!([3, 4, 5, 6, 12, 14, 15].iter().all(|&row| is_held("pytorch", held[row])));
}

#[test]
fn the_slope_of_a_prelu_trains() {
    let file = graph().input("x", FLOAT, "3").floats("slope", &[1], &[0.25]).nodes("y = PRelu x slope");
    // The exporter's optimizer leaves the slope without a mark, beside the parameters that keep theirs.
    let mark = graph().bytes(1, "w").entry(4, "pkg.torch.export.graph_signature.InputSpec.kind", "PARAMETER");
    let file = file.floats("w", &[1], &[1.0]).bytes(13, mark);
    let g = Graph::new();
    let y = file.output("y").load().unwrap().forward(g.constant(&[-4_f32, 2.0, -1.0], [3]));
    g.output("y", y);
    g.output("grad", y.sum_all().param_grads().iter().next().unwrap().1);
    let run = run_once(&g);
    assert_eq!(run.vec::<f32>("y").unwrap(), [-1.0, 2.0, -0.25]);
    assert_eq!(run.vec::<f32>("grad").unwrap(), [-5.0]);
}

#[test]
fn an_autograd_function_shows_as_a_forward_that_is_no_modules() {
    let warns = |call: &str, classes: &str| {
        let stack =
            format!("File \"a.py\", line 9, in forward\n    {call}\n  File \"a.py\", line 3, in forward\n    -x");
        let noted = node("y = Neg x").entry(9, "pkg.torch.onnx.stack_trace", &stack);
        let file = graph().input("x", FLOAT, "n").node(noted.entry(9, "pkg.torch.onnx.class_hierarchy", classes));
        !file.output("y").load().unwrap().training_warnings().is_empty()
    };
    assert!(warns("Reverse.apply(x)", "['Net', 'aten.neg.default']"));
    assert!(warns("reverse(x)", "['Net', 'aten.neg.default']"));
    assert!(!warns("super().forward(x)", "['Net', 'aten.neg.default']"));
    assert!(!warns("inner(*args, **kwargs)", "['Net', 'aten.neg.default']"));
    assert!(!warns("self.block(x)", "['Net', 'Block', 'aten.neg.default']"));
}

#[test]
fn a_file_shows_whether_it_is_in_training_mode() {
    let flag = |is_on: bool| tensor("on", 9, &[]).bytes(9, [u8::from(is_on)]);
    let is_training = |file: Message| {
        let file = file.input("x", FLOAT, "n").floats("p", &[], &[0.5]).nodes("y = Dropout x p on");
        file.output("y").load().unwrap().is_in_training_mode()
    };
    let constant = |is_on| node("c = Constant").bytes(5, graph().bytes(1, "value").bytes(5, flag(is_on)).number(20, 4));
    for is_on in [false, true] {
        assert_eq!(is_training(graph().bytes(5, flag(is_on))), is_on);
        assert_eq!(is_training(graph().node(constant(is_on)).nodes("on = Identity c")), is_on);
        let norm = node("y = BatchNormalization x k k k k").int("training_mode", is_on.into());
        let file = graph().input("x", FLOAT, "n 1").floats("k", &[1], &[1.0]).node(norm);
        assert_eq!(file.output("y").load().unwrap().is_in_training_mode(), is_on);
    }
    assert!(!is_training(graph().input("on", 9, "")));
    assert!(!classifier("n").load().unwrap().is_in_training_mode());
}

#[test]
fn a_models_own_loss_is_f32_under_mixed_precision_however_it_is_spelled() {
    // The logits are exact in bf16, so mixed precision has no reason to change any of these losses.
    let file = graph().input("x", FLOAT, "2 3").input("labels", INT64, "2").integers("classes", &[1], &[1]);
    let file = file.floats("w", &[3, 3], &[1.0, 0.5, 0.0, 0.0, 1.0, 2.0, -1.0, 0.0, 1.0]).floats("two", &[], &[2.0]);
    let file = file.integers("flat", &[1], &[-1]).integers("plane", &[3], &[1, 1, -1]);
    let file = file.nodes("z = MatMul x w; at = Unsqueeze labels classes");
    let picked = |from: &str| node(&format!("picked = GatherElements {from} at")).int("axis", 1);
    for (index, file) in [
        file.clone().nodes("y = SoftmaxCrossEntropyLoss z labels"),
        file.clone().nodes("l = LogSoftmax z; y = NegativeLogLikelihoodLoss l labels"),
        file.clone().node(picked("l")).nodes("l = LogSoftmax z; n = Neg picked; y = ReduceMean n"),
        file.clone().node(picked("p")).nodes("p = Softmax z; l = Log picked; y = Neg l"),
        file.clone().node(picked("z")).nodes("s = ReduceLogSumExp z classes; y = Sub s picked"),
        file.clone().nodes("p = Sigmoid z; l = Log p; y = ReduceSum l"),
        file.clone().nodes("t = Tanh z; d = Sub z t; s = Mul d d; y = ReduceMean s"),
        file.clone().nodes("y = Softplus z"),
        file.clone().nodes("f = Reshape z flat; y = MatMul f f"),
        file.clone().nodes("f = Reshape z plane; y = GlobalAveragePool f"),
    ]
    .into_iter()
    .enumerate()
    {
        let model = file.output("y").output("z").load().unwrap();
        let g = Graph::new();
        let inputs =
            [given(&g, DType::F32, &[1.5, -2.25, 3.0, 0.5, 4.0, -1.125], &[2, 3]), g.constant(&[0_i64, 2], [2])];
        let mixed = g.with_precision(Precision::Bf16, || model.apply(&g, &inputs));
        assert_eq!([mixed[0].dtype(), mixed[1].dtype()], [DType::F32, DType::BF16], "loss {index}");
        g.output("mixed", mixed[0].cast(DType::F64));
        g.output("strict", model.apply(&g, &inputs)[0].cast(DType::F64));
        let run = run_once(&g);
        assert_close(&format!("loss {index}"), &run.vec("mixed").unwrap(), &run.vec("strict").unwrap(), 1e-6);
    }

    let g = Graph::new();
    let model = classifier("n").nodes("p = Relu logits").output("p").load().unwrap().mode(Mode::Eval);
    let outputs = g.with_precision(Precision::Bf16, || model.apply(&g, &[g.ones(DType::F32, [4, 2])]));
    assert!(outputs.iter().all(|output| output.dtype() == DType::BF16), "what is no loss stays in 16 bits");
}

#[test]
fn a_convolution_of_three_axes_trains() {
    let file = graph().input("x", FLOAT, "1 1 3 1 2").floats("w", &[1, 1, 2, 1, 2], &[1.0, 2.0, 3.0, 4.0]);
    let g = Graph::new();
    let x = g.constant(&[1_f32, 2.0, 3.0, 4.0, 5.0, 6.0], [1, 1, 3, 1, 2]);
    let y = file.nodes("y = Conv x w").output("y").load().unwrap().forward(x);
    g.output("y", y);
    g.output("grad", y.sum_all().param_grads().iter().next().unwrap().1);
    let run = run_once(&g);
    assert_eq!(run.vec::<f32>("y").unwrap(), [30.0, 50.0]);
    assert_eq!(run.vec::<f32>("grad").unwrap(), [4.0, 6.0, 8.0, 10.0]);
}
