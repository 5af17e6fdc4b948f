//! Operators with more to them than a formula. `tests/oracles` compares all with ONNX's and onnxruntime's values.

use refrain::nn::{Gru, Lstm};
use refrain::onnx::Model;
use refrain::{DType, Graph, Mode, Precision, Tensor};

use crate::onnx_writer::{FLOAT, INT64, Message, graph, node};
use crate::support::{assert_agrees, assert_close, engine, given, noise, refused, run_once};

fn values(tensor: Tensor<'_>) -> Vec<f64> {
    let name = format!("y{}", tensor.graph().outputs().len());
    tensor.graph().output(&name, tensor.cast(DType::F64));
    run_once(tensor.graph()).vec(&name).unwrap()
}

fn import(file: Message) -> refrain::Result<Graph> {
    file.output("y").load()?.to_graph()
}

fn result(file: Message) -> Vec<f64> {
    run_once(&import(file).unwrap()).tensor("y").unwrap().to_vec().unwrap()
}

/// Applies nodes to tensors, which they know as `a`, `b` and so on.
fn apply<'g>(file: Message, inputs: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
    let file = inputs.iter().zip('a'..).fold(file, |file, (input, name)| {
        let sizes: String = input.shape().iter().map(|size| format!("{size} ")).collect();
        file.input(&name.to_string(), if input.dtype().is_float() { FLOAT } else { INT64 }, &sizes)
    });
    file.load().unwrap().apply(inputs[0].graph(), inputs)
}

/// The inputs `W`, `R` and `B` from the weights of a bidirectional layer, with the gates in ONNX's order.
fn stacked<'g>(weights: &[refrain::Var<'g>], gates: &[usize]) -> [Tensor<'g>; 3] {
    let g = weights[0].get().graph();
    let both = |part: usize| {
        let chunks = g.stack(&[weights[part].get(), weights[4 + part].get()], 0).chunk(gates.len(), 1);
        g.concat(&Vec::from_iter(gates.iter().map(|&gate| chunks[gate])), 1)
    };
    [both(0), both(1), g.concat(&[both(2), both(3)], 1)]
}

#[test]
fn recurrent_operators_give_the_values_and_gradients_of_the_layers() {
    for (is_lstm, is_batch_first) in [(true, true), (true, false), (false, true), (false, false)] {
        let g = Graph::new();
        let x = noise(&g, "x", DType::F32, &[3, 5, 2]);
        let first = noise(&g, "first", DType::F32, &[2, 3, 4]);
        let lengths = g.constant(&[5_i64, 2, 0], [3]);
        let (expected, weights, gates, call) = if is_lstm {
            let layer = Lstm::new("layer", 2, 4).bidirectional();
            let (outputs, (_, cell)) = layer.unroll(x, Some((first, first)), Some(lengths));
            ([outputs, cell], layer.weights(&g), &[0, 3, 1, 2][..], node("y h last = LSTM a b c d e f f"))
        } else {
            let layer = Gru::new("layer", 2, 4).bidirectional();
            let call = node("y last = GRU a b c d e f").int("linear_before_reset", 1);
            (layer.unroll(x, Some(first), Some(lengths)).into(), layer.weights(&g), &[1, 0, 2][..], call)
        };
        let call = call.text("direction", "bidirectional").int("layout", is_batch_first.into());
        let [w, r, b] = stacked(&weights, gates);
        let (x, first) = if is_batch_first { (x, first.transpose(0, 1)) } else { (x.transpose(0, 1), first) };
        let found = apply(graph().node(call).output("y").output("last"), &[x, w, r, b, lengths, first]);
        let found = match is_batch_first {
            true => [found[0].flatten(2), found[1].transpose(0, 1)],
            false => [found[0].permute([2, 0, 1, 3]).flatten(2), found[1]],
        };
        let [found, expected] = [found, expected].map(|[outputs, last]| {
            let grads = (outputs.sin().sum_all() + last.square().sum_all()).param_grads();
            let all = grads.iter().map(|(_, grad)| grad).chain([outputs, last]);
            g.concat(&Vec::from_iter(all.map(|part| part.flatten(0))), 0)
        });
        assert_close("results and gradients", &values(found), &values(expected), 1e-5);
    }
}

fn gru(time: &str, call: Message) -> Message {
    let file = graph().input("x", FLOAT, &format!("{time} 2 1")).floats("w", &[1, 3, 1], &[0.5, -1.0, 2.0]);
    file.floats("r", &[1, 3, 1], &[1.0, 0.25, -0.5]).floats("start", &[1, 2, 1], &[0.5; 2]).node(call)
}

#[test]
fn a_recurrent_operator_trains_its_weights_in_each_precision_and_checks_its_form() {
    let model = gru("n", node("y = GRU x w r _ _ start")).output("y").load().unwrap();
    assert_eq!(Vec::from_iter(model.constants().iter().map(|port| port.name())), ["start"]);
    for precision in [Precision::Strict, Precision::Bf16] {
        let g = Graph::new();
        let y = g.with_precision(precision, || model.apply(&g, &[noise(&g, "x", DType::F32, &[4, 2, 1])])[0]);
        let grads = y.square().sum_all().param_grads();
        assert_eq!((y.dtype(), grads.iter().count()), (DType::F32, 2));
        grads.iter().for_each(|(param, grad)| g.output(format!("d{}", param.name()), grad));
        assert_agrees("a GRU", &g);
    }
    let plain = || node("y = GRU x w r");
    assert_eq!(import(gru("0", plain())).unwrap().outputs()[0].shape(), [0, 1, 2, 1]);
    refused(import(gru("1000000000", plain())), "at most 65536 time steps");
    refused(import(gru("3", plain().int("hidden_size", 2))), "[1, 6, 1] for input 2");
    refused(import(gru("3", plain().text("direction", "sideways"))), "direction=sideways of GRU");
    let activation = |name| plain().bytes(5, Message::default().bytes(1, "activations").bytes(9, name).number(20, 8));
    refused(import(gru("3", activation("Cube"))), "the activation Cube of GRU");
    refused(import(gru("3", activation("Relu"))), "needs 2 activations");
}

#[test]
fn scatter_nd_gives_gradients_only_to_what_survives() {
    let scatter = |rows: &[i64], reduction: &str| {
        let g = Graph::new();
        let x = given(&g, DType::F32, &[1.0, 2.0, 3.0, 4.0], &[4]);
        let updates = given(&g, DType::F32, &[5.0, 0.5], &[2]);
        let file =
            graph().integers("rows", &[2, 1], rows).node(node("y = ScatterND a rows b").text("reduction", reduction));
        let y = apply(file.output("y"), &[x, updates])[0];
        values(g.concat(&[y, y.sum_all().grad(x), y.sum_all().grad(updates)], 0))
    };
    assert_eq!(scatter(&[1, 2], "none"), [1.0, 5.0, 0.5, 4.0, 1.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
    assert_eq!(scatter(&[-1, 3], "none"), [1.0, 2.0, 3.0, 0.5, 1.0, 1.0, 1.0, 0.0, 0.0, 1.0]);
    assert_eq!(scatter(&[1, 1], "add"), [1.0, 7.5, 3.0, 4.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(scatter(&[1, 1], "mul"), [1.0, 5.0, 3.0, 4.0, 1.0, 2.5, 1.0, 1.0, 1.0, 10.0]);
    assert_eq!(scatter(&[1, 2], "max"), [1.0, 5.0, 3.0, 4.0, 1.0, 0.0, 1.0, 1.0, 1.0, 0.0]);

    let file = graph().floats("x", &[2], &[0.0; 2]).integers("rows", &[2, 1], &[1, 2]).nodes("y = ScatterND x rows x");
    refused(engine().capture(&import(file).unwrap()).and_then(|mut step| step.replay()?.tensor("y")), "index 2");
}

#[test]
fn an_assignment_through_a_mask_needs_no_dynamic_shape() {
    let assignment = graph()
        .floats("x", &[2, 2], &[1.0, -2.0, -3.0, 4.0])
        .floats("zero", &[], &[0.0])
        .nodes("all = Shape x; wide = Expand mask all; listed = NonZero wide; at = Transpose listed")
        .nodes("count = Shape at; copies = Expand value count; y = ScatterND x at copies");
    let by_element = assignment.clone().nodes("mask = Less x zero");
    assert_eq!(result(by_element.clone().floats("value", &[], &[9.0])), [1.0, 9.0, 9.0, 4.0]);
    refused(import(by_element.floats("value", &[2], &[8.0, 9.0])), "one number or one row");
    let by_row = assignment.floats("sign", &[2, 1], &[1.0, -1.0]).nodes("mask = Less sign zero");
    assert_eq!(result(by_row.floats("value", &[2], &[8.0, 9.0])), [1.0, -2.0, 8.0, 9.0]);
    refused(import(graph().input("x", FLOAT, "2").nodes("y = NonZero x")), "the operator NonZero");
}

#[test]
fn operators_that_select_and_contract_give_onnxs_values() {
    let file = || graph().floats("x", &[2, 2], &[3.0, 1.0, 1.0, 1.0]).integers("one", &[1], &[1]);
    assert_eq!(result(file().node(node("v y = TopK x one").int("largest", 0))), [1.0, 0.0]);
    assert_eq!(result(file().node(node("y = TopK x one").int("axis", 0))), [3.0, 1.0]);
    refused(import(file().integers("k", &[1], &[-1]).nodes("y = TopK x k")), "k is -1");
    assert_eq!(result(file().node(node("y = Einsum x x").text("equation", "ii, ij -> j"))), [10.0, 4.0]);
    refused(import(file().node(node("y = Einsum x").text("equation", "ij,jk"))), "ONNX node 1 (Einsum)");
    let classes = graph().integers("at", &[3], &[-1, 0, 2]).integers("depth", &[], &[2]).floats("v", &[2], &[5.0, 7.0]);
    assert_eq!(result(classes.nodes("y = OneHot at depth v")), [5.0, 7.0, 7.0, 5.0, 5.0, 5.0]);
    let turn = graph().floats("x", &[1, 1, 1, 2], &[1.0, 2.0]).floats("cos", &[1, 1, 1], &[0.0]);
    assert_eq!(result(turn.floats("sin", &[1, 1, 1], &[1.0]).nodes("y = RotaryEmbedding x cos sin")), [-2.0, 1.0]);
    let bits = graph().integers("a", &[3], &[6, -1, i64::MIN]).integers("b", &[3], &[3, 5, i64::MIN + 1]);
    assert_eq!(result(bits.nodes("y = BitwiseXor a b")), [5.0, -6.0, 1.0]);
}

#[test]
fn a_one_sided_transform_and_its_inverse_give_the_signal_back() {
    let signal = graph().floats("x", &[1, 4, 1], &[1.0, 2.0, 4.0, 8.0]);
    let forward = |line| signal.clone().node(node(line).int("onesided", 1));
    assert_close("spectrum", &result(forward("y = DFT x")), &[15.0, 0.0, -3.0, 6.0, -5.0, 0.0], 1e-6);
    let back = forward("f = DFT x").node(node("y = DFT f").int("onesided", 1).int("inverse", 1));
    assert_close("signal", &result(back), &[1.0, 2.0, 4.0, 8.0], 1e-6);
    refused(import(forward("y = DFT x n").integers("n", &[], &[1 << 40])), "outside 1..=4096");
}

#[test]
fn overlapping_windows_are_transformed_and_added() {
    let signal = || graph().floats("x", &[1, 4, 1], &[1.0, 2.0, 4.0, 8.0]).integers("one", &[], &[1]);
    let frames = signal().floats("window", &[2], &[1.0, 0.5]).nodes("y = STFT x one window");
    assert_close("frames", &result(frames), &[2.0, 0.0, 0.0, 0.0, 4.0, 0.0, 0.0, 0.0, 8.0, 0.0, 0.0, 0.0], 1e-6);
    let blocks = graph().floats("x", &[1, 2, 3], &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0]).integers("block", &[1], &[2]);
    let image = |size| {
        blocks.clone().integers("size", &[1], &[size]).node(node("y = Col2Im x size block").ints("pads", &[1, 0]))
    };
    assert_eq!(result(image(3)), [10.0, 20.0, 32.0]);
    refused(import(image(4)), "[batch, channels * 2, 4]");
}

#[test]
fn random_operators_have_their_distributions_and_draw_anew() {
    let file = graph().integers("size", &[1], &[4000]).floats("p", &[], &[0.25]).nodes("x = Expand p size");
    let file = file.floats("logits", &[1, 3], &[0.0, f32::NEG_INFINITY, 3_f32.ln()]);
    for (call, mean, variance) in [
        (node("y = RandomNormal").ints("shape", &[4000]).float("mean", 3.0).float("scale", 2.0), 3.0, 4.0),
        (node("y = RandomNormalLike x").int("dtype", 10), 0.0, 1.0),
        (node("y = RandomUniform").ints("shape", &[4000]).float("low", -2.0).float("high", 4.0), 1.0, 3.0),
        (node("y = RandomUniformLike x"), 0.5, 1.0 / 12.0),
        (node("y = Bernoulli x").int("dtype", INT64), 0.25, 0.1875),
        (node("y = Multinomial logits").int("sample_size", 4000), 1.5, 0.75),
    ] {
        let mut step = engine().capture(&import(file.clone().node(call)).unwrap()).unwrap();
        let [drawn, next] = [(); 2].map(|()| step.replay().unwrap().tensor("y").unwrap().to_vec::<f64>().unwrap());
        let found = drawn.iter().sum::<f64>() / 4000.0;
        let spread = drawn.iter().map(|value| (value - found).powi(2)).sum::<f64>() / 4000.0;
        assert!((found - mean).abs() < 0.08 * f64::sqrt(variance), "a mean of {found}, not {mean}");
        assert!((spread / variance - 1.0).abs() < 0.1, "a variance of {spread}, not {variance}");
        assert_ne!(drawn, next);
    }
    refused(import(file.nodes("y = RandomNormalLike size")), "a float type");
}

#[test]
fn a_dropout_that_is_spelled_with_random_numbers_follows_the_mode() {
    let file = graph().input("x", FLOAT, "n").floats("p", &[], &[0.25]).floats("half", &[], &[0.5]);
    let load = |lines| file.clone().nodes("u = RandomUniformLike x").nodes(lines).output("y").load().unwrap();
    let ones = |model: Model| {
        let g = Graph::new();
        values(model.apply(&g, &[g.ones(DType::F32, [400])])[0])
    };
    for lines in [
        "b = Less u p; m = CastLike b x; s = Div m p; y = Mul x s",
        "b = Add p u; m = Floor b; s = Div x p; y = Mul s m",
    ] {
        let model = load(lines);
        assert!(model.is_in_training_mode());
        let dropped = ones(model.clone());
        assert!(dropped.contains(&4.0) && dropped.contains(&0.0));
        assert_eq!(ones(model.mode(Mode::Eval)), [1.0; 400]);
    }
    let noise = load("b = Less u p; m = CastLike b x; y = Div m half");
    assert!(!noise.is_in_training_mode() && ones(noise.mode(Mode::Eval)).contains(&0.0));
}

#[test]
fn a_weight_that_a_batch_norm_standardises_gets_gradients_through_its_mean() {
    let file = graph().floats("w", &[2, 1], &[1.0, 4.0]).floats("one", &[1], &[1.0]).integers("rows", &[1], &[0]);
    let file = file.node(node("mean = ReduceMean w rows").int("keepdims", 0));
    let model = file.node(node("y = BatchNormalization w one one mean mean").float("momentum", 1.0)).output("y");
    let model = model.load().unwrap();
    assert!(model.training_warnings().is_empty());
    let g = Graph::new();
    let grads = model.apply(&g, &[])[0].sum_all().param_grads();
    assert_close("w", &values(grads.iter().find(|(param, _)| param.name() == "w").unwrap().1), &[0.0; 2], 1e-6);
}

#[test]
fn an_option_that_the_exporter_drops_is_warned_of() {
    let warnings = |reduction: &str| {
        let call =
            format!("[target=torch.ops.aten.scatter_reduce.two](args = (%x, 0, %i, %x, {reduction}), kwargs = {{}})");
        let file = graph().input("x", FLOAT, "2").input("i", INT64, "2");
        let file = file.node(node("y = ScatterElements x i x").entry(9, "pkg.torch.onnx.fx_node", &call));
        file.output("y").load().unwrap().training_warnings()
    };
    assert!(warnings("mean")[0].contains("as an overwriting scatter") && warnings("sum").is_empty());
}

fn branches(line: &str, then: Message, otherwise: Message) -> Message {
    node(line).subgraph("then_branch", then).subgraph("else_branch", otherwise)
}

#[test]
fn an_if_records_only_the_branch_that_shapes_choose() {
    // Both branches have a `w` and a `t` of their own, and the second cannot be recorded for one element.
    let short = graph().floats("w", &[], &[10.0]).nodes("t = Mul x w").output("t");
    let inner = branches("t = If is_pair", graph().nodes("t = Reshape x two").output("t"), graph().output("w"));
    let long = graph().floats("w", &[1], &[7.0]).node(inner).nodes("r = Neg t").output("r");
    let file =
        graph().input("x", FLOAT, "n").integers("two", &[1], &[2]).node(branches("y = If is_short", short, long));
    let model = file.nodes("n = Shape x; is_short = Less n two; is_pair = Equal n two").output("y").load().unwrap();
    let g = Graph::new();
    let found = [1, 2, 3].map(|size| values(model.apply(&g, &[g.ones(DType::F32, [size])])[0]));
    assert_eq!(found, [vec![10.0], vec![-1.0; 2], vec![-7.0]]);
}

#[test]
fn an_if_that_is_not_whole_is_refused() {
    let file = || graph().input("x", FLOAT, "2").input("flag", INT64, "");
    let pass = || graph().output("x");
    let switched = file().node(branches("y = If flag", graph().nodes("t = ReduceSum x").output("t"), pass()));
    refused(import(switched.clone()), "for tensor 0 of the result");
    let bound = switched.output("y").load().unwrap().bind("flag", &refrain::HostTensor::new(&[1_i64], []).unwrap());
    let g = Graph::new();
    assert_eq!(values(bound.unwrap().apply(&g, &[g.ones(DType::F32, [2])])[0]), [2.0]);

    refused(import(file().node(branches("y = If x", pass(), pass()))), "a single boolean");
    refused(import(file().node(node("y = If flag").subgraph("then_branch", pass()))), "no else_branch");
    refused(import(file().node(branches("y = If flag", pass().output("x"), pass()))), "as many outputs");
    refused(import(file().node(branches("y = If flag", graph().output("y"), pass()))), "cycle");
    refused(import(file().node(branches("y = If flag", pass().input("i", FLOAT, ""), pass()))), "too many inputs");
    let private = branches("z = If flag", graph().nodes("t = Neg x").output("t"), pass());
    refused(import(file().node(private).nodes("y = Add z t")), "nothing defines \"t\"");
    let nest = |depth| {
        let wrap = |inner, _| graph().node(branches("y = If yes", inner, pass())).output("y");
        (0..depth).fold(pass(), wrap).floats("x", &[], &[3.0]).integers("yes", &[], &[1])
    };
    assert_eq!(result(nest(32)), [3.0]);
    refused(import(nest(33)), "limit of 32 nested subgraphs");
}

#[test]
fn a_sequence_map_repeats_its_body() {
    let body = graph().input("e", FLOAT, "").nodes("r = Add e a").output("r");
    let file = graph().floats("a", &[1], &[1.0]).floats("b", &[2], &[2.0, 3.0]).integers("last", &[], &[-1]);
    let mapped = |source| file.clone().nodes(source).node(node("m = SequenceMap s").subgraph("body", body.clone()));
    assert_eq!(result(mapped("s = SequenceConstruct a b").nodes("y = SequenceAt m last")), [3.0, 4.0]);
    refused(import(mapped("s = SplitToSequence b")), "SequenceMap, other than");
}
