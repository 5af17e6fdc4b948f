//! `If`, `Loop` and `Scan` on the device. `tests/oracles` compares their values with ONNX's and onnxruntime's.

use refrain::{DType, Error, Graph, HostTensor, Precision};

use crate::onnx_writer::{FLOAT, INT64, Message, graph, node};
use crate::support::{assert_close, engine, refused, run_once};

const BOOL: i64 = 9;

fn import(file: Message) -> refrain::Result<Graph> {
    file.output("y").load()?.to_graph()
}

/// The body of a `Loop`, with the arguments `i`, `going` and `h`.
fn body(lines: &str, outputs: &str) -> Message {
    let arguments = graph().input("i", INT64, "").input("going", BOOL, "").input("h", FLOAT, "");
    outputs.split(' ').fold(arguments.nodes(lines), Message::output)
}

fn with_loop(trips: i64, line: &str, body: Message) -> Message {
    let file = graph().floats("layer.weight", &[1], &[1.01]).floats("x", &[1], &[1.0]).floats("most", &[], &[1.1]);
    file.integers("n", &[], &[trips]).nodes("yes = Equal n n").node(node(line).subgraph("body", body))
}

/// The sum of the output, and its gradient for the weight.
fn value_and_gradient(file: Message, precision: Precision) -> Vec<f64> {
    let g = Graph::new();
    let y = g.with_precision(precision, || file.output("y").load().unwrap().apply(&g, &[]))[0].sum_all();
    g.output("both", g.stack(&[y, y.grad(g.params("layer.")[0]).sum_all()], 0).cast(DType::F64));
    run_once(&g).vec("both").unwrap()
}

#[test]
fn a_loop_trains_however_it_is_recorded() {
    let power = |n: i64| vec![1.01_f64.powi(n as i32), n as f64 * 1.01_f64.powi(n as i32 - 1)];
    for trips in [0, 5, 37] {
        let counted = body("next = Mul h layer.weight; on = Identity going", "on next");
        let file = with_loop(trips, "y = Loop n yes x", counted);
        assert_close("for", &value_and_gradient(file, Precision::Strict), &power(trips), 1e-5);
        // 1.01 to the 10th is the first power above 1.1.
        let ending = body("next = Mul h layer.weight; on = Less next most", "on next");
        let file = with_loop(trips, "y = Loop n yes x", ending);
        assert_close("break", &value_and_gradient(file, Precision::Strict), &power(trips.min(10)), 1e-5);
    }
    let product =
        body("row = Unsqueeze h zero; next = MatMul row layer.weight", "going next").integers("zero", &[1], &[0]);
    let rounded = value_and_gradient(with_loop(40, "y = Loop n _ x", product), Precision::Bf16);
    assert_close("mixed precision", &rounded, &power(40), 0.2);
}

#[test]
fn a_loop_that_grows_a_list_or_a_tensor_is_written_out() {
    let appending = body("f = CastLike i x; term = Mul f layer.weight; next = SequenceInsert h term", "going next");
    let listed = with_loop(40, "all = Loop n yes none", appending).nodes("none = SequenceEmpty");
    let listed = listed.node(node("y = ConcatFromSequence all").int("axis", 0).int("new_axis", 1));
    assert_close("list", &value_and_gradient(listed, Precision::Strict), &[780.0 * 1.01, 780.0], 1e-5);

    let growing = || body("same = Identity going", "same next").node(node("next = Concat h x").int("axis", 0));
    assert_eq!(import(with_loop(32, "y = Loop n yes x", growing())).unwrap().outputs()[0].shape(), [33]);
    refused(import(with_loop(33, "y = Loop n yes x", growing())), "for tensor 0 of the carry");
}

#[test]
fn the_device_ends_a_loop_that_has_no_known_limit() {
    let halving = body("next = Mul h factor; on = Greater next one", "on next");
    let file =
        graph().input("x", FLOAT, "").input("factor", FLOAT, "").input("n", INT64, "").floats("one", &[], &[1.0]);
    let g = import(file.nodes("starts = Greater x one").node(node("y = Loop n starts x").subgraph("body", halving)));
    let mut step = engine().capture(&g.unwrap()).unwrap();
    let mut run = |x: f32, factor: f32, n: i64| {
        step.feed("x", &[x]).and(step.feed("factor", &[factor])).and(step.feed("n", &[n])).unwrap();
        step.replay()?.item::<f32>("y")
    };
    assert_eq!(
        [run(48.0, 0.5, i64::MAX), run(48.0, 0.5, 2), run(0.25, 0.5, 9)].map(Result::unwrap),
        [0.75, 12.0, 0.25]
    );
    assert!(
        matches!(run(2.0, 1.0, i64::MAX), Err(Error::RequirementFailed { message, .. }) if message.contains("65536"))
    );
}

#[test]
fn an_if_on_the_data_leaves_the_weights_before_it_trainable() {
    let choice = node("y = If positive").subgraph("then_branch", graph().nodes("t = Sqrt a").output("t"));
    let file = graph().input("x", FLOAT, "1").floats("w", &[1], &[4.0]).floats("zero", &[], &[0.0]);
    let file = file.nodes("a = Mul x w; positive = Greater a zero");
    let model =
        file.node(choice.subgraph("else_branch", graph().nodes("t = Neg a").output("t"))).output("y").load().unwrap();
    assert!(!model.inputs()[0].decides_shapes());
    let g = Graph::new();
    let y = model.apply(&g, &[g.input("x", DType::F32, [1])])[0];
    g.output("both", g.concat(&[y, y.sum_all().grad(g.params("w")[0])], 0));
    let mut step = engine().capture(&g).unwrap();
    for (x, want) in [(1.0_f32, [2.0, 0.25]), (-3.0, [12.0, 3.0])] {
        step.feed("x", &[x]).unwrap();
        assert_eq!(step.replay().unwrap().vec::<f32>("both").unwrap(), want);
    }
}

#[test]
fn a_flag_may_be_bound_or_fed() {
    let choice = node("y = If flag").subgraph("then_branch", graph().nodes("t = Neg x").output("t"));
    let file = graph().input("flag", BOOL, "").floats("x", &[], &[3.0]);
    let model = file.node(choice.subgraph("else_branch", graph().output("x"))).output("y").load().unwrap();
    assert!(model.inputs()[0].decides_shapes());
    let mut step = engine().capture(&model.to_graph().unwrap()).unwrap();
    for (flag, want) in [(true, -3.0), (false, 3.0)] {
        step.feed("flag", &[flag]).unwrap();
        assert_eq!(step.replay().unwrap().item::<f32>("y").unwrap(), want);
        let bound = model.clone().bind("flag", &HostTensor::new(&[flag], []).unwrap()).unwrap();
        assert_eq!(run_once(&bound.to_graph().unwrap()).item::<f32>("y").unwrap(), want);
    }
}

#[test]
fn a_scan_holds_its_first_state_and_trains_its_rows() {
    let cell = graph().input("h", FLOAT, "2").input("w", FLOAT, "2").nodes("next = Mul h w").output("next");
    let file = graph().floats("first", &[2], &[1.0, 2.0]).floats("layers", &[3, 2], &[2.0; 6]);
    let model = file.node(node("y = Scan first layers").int("num_scan_inputs", 1).subgraph("body", cell)).output("y");
    let model = model.load().unwrap();
    assert_eq!(Vec::from_iter(model.constants().iter().map(|port| port.name())), ["first"]);
    assert_eq!(run_once(&model.to_graph().unwrap()).vec::<f32>("y").unwrap(), [8.0, 16.0]);
}

#[test]
fn loops_that_are_malformed_or_endless_are_refused() {
    let pass = || body("next = Neg h", "going next");
    refused(import(with_loop(3, "y = Loop n yes", pass())), "as many inputs and outputs");
    refused(import(with_loop(3, "z y = Loop n yes x", pass())), "as many inputs and outputs");
    refused(import(with_loop(3, "y = Loop n yes _", pass())), "input 3 is missing");
    refused(import(with_loop(1 << 40, "y = Loop n yes x", pass())), "limit of 65536 trips");
    refused(import(with_loop(40, "y = Loop n yes x", body("next = MatMul h n", "going next"))), "(MatMul)");
    let stacking = body("next = RandomUniformLike h; on = Less next most", "on next next");
    refused(import(with_loop(40, "z y = Loop n yes x", stacking)), "its number of trips decides a shape");
    let inner = body("next = Identity h", "going next");
    let nest =
        |inner, _| body("on = Identity going", "on next").node(node("next = Loop n yes h").subgraph("body", inner));
    refused(import(with_loop(32, "y = Loop n yes x", (0..6).fold(inner.clone(), nest))), "limit of 1000000 ops");
    refused(import(with_loop(33, "y = Loop n yes x", (0..9).fold(inner, nest))), "at most 8 deep");
    let cell = || graph().input("h", FLOAT, "").output("h");
    for rows in [-1, 0, 2] {
        let scan = node("y = Scan x").int("num_scan_inputs", rows).subgraph("body", cell());
        refused(import(graph().input("x", FLOAT, "2").node(scan)), "`num_scan_inputs` does not fit");
    }
}
