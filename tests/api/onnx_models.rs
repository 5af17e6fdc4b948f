//! Imported models as layers. `tests/oracles` has the operators' values.

use refrain::inspect::{Diff, Dump, Format, Stage};
use refrain::nn::{BatchNorm, Layer, Linear};
use refrain::onnx::{Model, Size};
use refrain::optim::{Optimizer, Sgd};
use refrain::{DType, Engine, Error, Graph, HostTensor, Init, Mode, Precision};

use crate::onnx_writer::{FLOAT, INT64, Message, classifier, graph, node};
use crate::support::{assert_agrees, assert_close, engine, noise, refused, run_once};

fn values(engine: &Engine, name: &str) -> Vec<f64> {
    engine.read::<f32>(name).unwrap().into_iter().map(f64::from).collect()
}

/// The names of the variables that a step of training changes.
fn trained(model: &Model, mode: Mode) -> Vec<String> {
    let g = Graph::new();
    let engine = engine();
    let x = g.constant(&[0.5_f32, -1.0, 2.0, 0.25, -0.75, 1.5, 1.0, 1.0], [4, 2]);
    Sgd::new(0.5).minimize(g.with_mode(mode, || model.forward(x)).square().sum_all());
    let mut step = engine.capture(&g).unwrap();
    let names: Vec<_> = model.variables().iter().map(|port| port.name().to_owned()).collect();
    let mut before = Vec::from_iter(names.iter().map(|name| values(&engine, name))).into_iter();
    step.replay().unwrap();
    names.into_iter().filter(|name| before.next() != Some(values(&engine, name))).collect()
}

#[test]
fn weights_train_unless_they_are_statistics_settings_or_frozen() {
    let model = classifier("batch").load().unwrap();
    let weights = ["body.weight", "norm.weight", "norm.bias", "head.weight", "head.bias"];
    assert_eq!(trained(&model, Mode::Eval), weights);
    let statistics = ["norm.running_mean", "norm.running_var"];
    assert_eq!(trained(&model, Mode::Train), [&weights[..3], &statistics, &weights[3..]].concat());
    let head = model.clone().freeze("body.").unwrap().freeze("norm.").unwrap().prefix("m.");
    assert_eq!(trained(&head, Mode::Train), ["m.head.weight", "m.head.bias"]);
    refused(model.freeze("haed."), "haed.");
}

#[test]
fn an_imported_model_trains_like_the_same_layers() {
    let ones = |graph: Message, name: &str, value| graph.floats(name, &[3], &[value; 3]);
    let file = graph().input("x", FLOAT, "n 2").floats("fc.weight", &[3, 2], &[0.5, -1.0, 0.25, 2.0, -0.5, 1.0]);
    let file = ["fc.bias", "bn.bias", "bn.running_mean"].iter().fold(file, |file, name| ones(file, name, 0.0));
    let file = ["bn.weight", "bn.running_var"].iter().fold(file, |file, name| ones(file, name, 1.0));
    let file = file.node(node("a = Gemm x fc.weight fc.bias").int("transB", 1));
    let model =
        file.nodes("y = BatchNormalization a bn.weight bn.bias bn.running_mean bn.running_var").output("y").load();
    let model = model.unwrap().prefix("onnx.");
    let fc = Linear::new("fc", 2, 3);
    let bn = BatchNorm::new("bn", 3);

    let g = Graph::new();
    let engine = engine();
    let x = noise(&g, "x", DType::F32, &[5, 2]).detach();
    let labels = g.constant(&[0_i64, 1, 2, 1, 0], [5]);
    let logits = g.with_mode(Mode::Train, || [model.forward(x), bn.forward(fc.forward(x))]);
    Sgd::new(0.5).minimize(logits[0].cross_entropy(labels) + logits[1].cross_entropy(labels));
    let mut step = engine.capture(&g).unwrap();
    let names: Vec<_> = model.variables().iter().map(|port| port.name()["onnx.".len()..].to_owned()).collect();
    names.iter().for_each(|name| engine.write(name, &engine.read::<f32>(&format!("onnx.{name}")).unwrap()).unwrap());
    (0..3).for_each(|_| drop(step.replay().unwrap()));
    for name in names.iter().filter(|name| !["fc.bias"].contains(&name.as_str())) {
        assert_close(name, &values(&engine, &format!("onnx.{name}")), &values(&engine, name), 1e-5);
    }
}

#[test]
fn dropout_follows_the_mode_and_else_the_file() {
    let kept = |training: bool, mode: Option<Mode>| {
        let flag = crate::onnx_writer::tensor("on", 9, &[]).bytes(9, [u8::from(training)]);
        let file = graph().input("x", FLOAT, "n").floats("p", &[], &[0.75]).bytes(5, flag);
        let model = file.nodes("y mask = Dropout x p on").output("y").output("mask").load().unwrap();
        let g = Graph::new();
        let apply = || model.apply(&g, &[g.ones(DType::F32, [4000])]);
        let [y, mask] = mode.map_or_else(apply, |mode| g.with_mode(mode, apply))[..] else { panic!("two outputs") };
        g.output("kept", mask.sum_all());
        g.output("is_scaled", y.eq(mask.cast(DType::F32) * y.amax(0)).all_all() & (y.amax(0).eq(4) | mask.all_all()));
        let run = run_once(&g);
        assert!(run.item::<bool>("is_scaled").unwrap());
        run.item::<i64>("kept").unwrap()
    };
    assert_eq!([kept(false, None), kept(true, Some(Mode::Eval))], [4000; 2]);
    assert!([kept(true, None), kept(false, Some(Mode::Train))].iter().all(|kept| (880..1120).contains(kept)));
}

#[test]
fn shape_arithmetic_leaves_no_ops_and_sizes_come_from_the_tensors() {
    let file = graph().input("x", FLOAT, "batch time 4").integers("zero", &[1], &[0]).integers("rest", &[1], &[-1]);
    let file = file.nodes("s = Shape x; b = Gather s zero").node(node("t = Concat b rest").int("axis", 0));
    let model = file.nodes("y = Reshape x t").output("y").load().unwrap();
    assert_eq!(
        model.inputs()[0].shape().unwrap(),
        [Size::Named("batch".into()), Size::Named("time".into()), Size::Fixed(4)]
    );
    assert!(model.variables().is_empty());
    let g = Graph::new();
    assert_eq!(
        [[2, 3, 4], [5, 1, 4]].map(|shape| model.forward(g.zeros(DType::F32, shape)).shape()),
        [[2, 12], [5, 4]]
    );

    refused(model.to_graph(), "\"x\" (f32[batch, time, 4]) has an open size");
    refused(model.clone().size("bacth", 2), "batch");
    refused(model.clone().size("time", 2).unwrap().shape("x", [1, 3, 4]), "\"time\" is 2 elsewhere");
    let text = Dump::new(Stage::Graph).render(&model.shape("x", [2, 3, 4]).unwrap().to_graph().unwrap()).unwrap();
    assert_eq!(text.matches(": ").count(), 2, "{text}");
    assert!(text.contains("f32[2, 12] = reshape %x"), "{text}");
}

#[test]
fn an_input_that_decides_a_shape_has_to_be_bound() {
    let model =
        graph().input("x", FLOAT, "6").input("to", INT64, "2").nodes("y = Reshape x to").output("y").load().unwrap();
    assert_eq!(model.inputs().iter().map(|input| input.decides_shapes()).collect::<Vec<_>>(), [false, true]);
    refused(model.to_graph(), "`bind` it");
    let bound = |to: [i32; 2]| model.clone().bind("to", &HostTensor::new(&to, [2]).unwrap()).unwrap().to_graph();
    assert_eq!(bound([3, -1]).unwrap().outputs()[0].shape(), [3, 2]);
    refused(bound([4, -1]), "ONNX node 1 (Reshape)");
}

#[test]
fn wrong_tensors_and_clashing_names_are_mistakes() {
    let model = classifier("4").load().unwrap();
    let mistake = |record: &dyn Fn(&Graph), words| {
        let g = Graph::new();
        record(&g);
        refused(g.check(), words);
    };
    mistake(&|g| _ = model.forward(g.zeros(DType::F32, [5, 2])), "the file fixes that size");
    mistake(&|g| _ = model.forward(g.zeros(DType::I64, [4, 2])), "\"x\" (f32[4, 2])");
    mistake(&|g| _ = model.apply(g, &[]), "takes 1 inputs");
    let other = classifier("4").load().unwrap();
    mistake(
        &|g| _ = [&model, &other].map(|model| model.forward(g.zeros(DType::F32, [4, 2]))),
        "give the model a `prefix`",
    );
}

#[test]
fn an_index_out_of_range_fails_the_launch() {
    let file = graph().input("i", INT64, "2").floats("table", &[3], &[1.0, 2.0, 3.0]);
    let g = file.nodes("y = Gather table i").output("y").load().unwrap().to_graph().unwrap();
    let mut step = engine().capture(&g).unwrap();
    let mut look_up = |indices: [i64; 2]| step.feed("i", &indices).and_then(|()| step.replay()?.vec::<f32>("y"));
    assert_eq!(look_up([-1, 0]).unwrap(), [3.0, 1.0]);
    refused(look_up([0, -4]), "-4");
}

#[test]
fn an_imported_step_agrees_with_the_interpreter_in_each_precision_and_saves_as_text() {
    for precision in [Precision::Strict, Precision::Bf16] {
        let model = classifier("n").load().unwrap();
        let g = Graph::new();
        let folder = tempfile::tempdir().unwrap();
        let x = noise(&g, "x", DType::F32, &[24, 2]);
        let logits = g.with_mode(Mode::Train, || g.with_precision(precision, || model.forward(x)));
        Sgd::new(0.1).minimize(logits.cross_entropy(g.arange(24) % 3));
        assert_agrees("the classifier", &g);
        g.save(folder.path().join("step.rfn")).unwrap();
        assert!(
            Diff::new(Stage::Graph)
                .between(&g, &Graph::load(folder.path().join("step.rfn")).unwrap())
                .unwrap()
                .is_empty()
        );
    }
}

#[test]
fn one_error_lists_all_that_is_missing() {
    let file = graph().input("x", FLOAT, "2").input("text", 8, "1").nodes("a = Unique x; b = Unique a; c = Det b");
    let file = file.node(node("d = Relu c").int("leak", 1)).node(node("e = Add d d").bytes(7, "com.example"));
    let Err(Error::Unsupported { missing, .. }) = file.output("e").load() else { panic!("it is refused") };
    let expected = [
        "the attribute leak of Relu",
        "the element type string",
        "the operator Add of com.example",
        "the operator Det",
        "the operator Unique (2 times)",
    ];
    assert_eq!(missing, expected);
}

#[test]
fn the_marks_of_pytorchs_exporter_decide_what_trains() {
    let mark = |file: Message, name: &str, kind: &str| {
        let info = Message::default().bytes(1, name).entry(4, "pkg.torch.export.graph_signature.InputSpec.kind", kind);
        file.floats(name, &[2], &[1.0, 2.0]).bytes(13, info)
    };
    let file = [("w", "PARAMETER"), ("b", "BUFFER"), ("c", "CONSTANT_TENSOR")]
        .iter()
        .fold(graph().input("x", FLOAT, "n 2"), |file, (name, kind)| mark(file, name, kind));
    let model =
        |last: Message| file.clone().floats("half", &[], &[0.5]).nodes("s = Sum x w b c half").node(last).output("y");
    let kept = model(node("y = Mul s w").entry(9, "pkg.torch.onnx.fx_node", "(args = (%s, %p_w), kwargs = {})"))
        .load()
        .unwrap();
    assert_eq!(kept.variables().iter().map(|port| port.name()).collect::<Vec<_>>(), ["w", "b"]);
    assert_eq!(trained(&kept, Mode::Train), ["w"]);
    let merged =
        model(node("y = Sum s w w").entry(9, "pkg.torch.onnx.fx_node", "(args = (%s, %p_w, %p_v), kwargs = {})"));
    let computed = model(node("y = Mul s val_3")).floats("val_3", &[2], &[3.0, 4.0]);
    assert_eq!(
        [kept, merged.load().unwrap(), computed.load().unwrap()].map(|model| model.has_folded_weights()),
        [false, true, true]
    );
}

/// The gradient for `w` of the sum of a model's output times 1, 2, 3 and so on.
fn gradient(file: Message) -> Vec<f32> {
    let g = Graph::new();
    let model = file.output("y").load().unwrap();
    let inputs: Vec<_> = model.inputs().iter().map(|_| g.constant(&[0.5_f32, -1.0, 2.0, 0.25], [2, 2])).collect();
    let y = model.apply(&g, &inputs)[0].flatten(0);
    let grads = (y * (g.arange(y.numel()) + 1).cast(DType::F32)).sum_all().param_grads();
    g.output("grad", grads.iter().find(|(param, _)| param.name() == "w").unwrap().1);
    run_once(&g).vec("grad").unwrap()
}

#[test]
fn gradients_stop_where_pytorchs_did() {
    let noted = |line: &str, call: &str| {
        node(line).entry(
            9,
            "pkg.torch.onnx.fx_node",
            &format!("%y = call_function[target=torch.ops.aten.{call}, kwargs = {{}})"),
        )
    };
    let file = graph().floats("w", &[3, 1], &[1.0, 2.0, 3.0]).integers("at", &[3], &[2, 1, 0]);
    let squared = |call| gradient(file.clone().node(noted("d = Identity w", call)).nodes("y = Mul d w"));
    assert_eq!(squared("detach.default](args = (%p_w,)"), [1.0, 4.0, 9.0]);
    assert_eq!(squared("clone.default](args = (%p_w,)"), [2.0, 8.0, 18.0]);
    let looked_up = |rest| {
        gradient(file.clone().node(noted("y = Gather w at", &format!("embedding.default](args = (%p_w, %at{rest})"))))
    };
    assert_eq!(
        [looked_up(", 1"), looked_up(""), looked_up(", -1, True")],
        [[3.0, 0.0, 1.0], [3.0, 2.0, 1.0], [3.0, 2.0, 1.0]]
    );
}

#[test]
fn a_batch_norm_takes_gradients_through_statistics_of_the_batch() {
    let file = graph().input("x", FLOAT, "2 2").floats("w", &[2], &[0.0; 2]).floats("one", &[2], &[1.0; 2]);
    let file = file
        .integers("rows", &[1], &[0])
        .nodes("a = Add x w")
        .node(node("mean = ReduceMean a rows").int("keepdims", 0));
    // Subtracting the mean cancels a shift of the whole batch.
    let found = gradient(file.nodes("y = BatchNormalization a one one mean one"));
    assert!(found.iter().all(|grad| grad.abs() < 1e-5), "{found:?}");
}

#[test]
fn a_batch_norm_that_is_called_twice_updates_its_statistics_twice() {
    let buffer = |file: Message, name: &str| {
        let info =
            Message::default().bytes(1, name).entry(4, "pkg.torch.export.graph_signature.InputSpec.kind", "BUFFER");
        file.floats(name, &[1], &[1.0]).bytes(13, info)
    };
    let file = ["m", "v", "k"].into_iter().fold(graph().input("x", FLOAT, "2 1"), buffer);
    let file = file.nodes("a = BatchNormalization x k k m v; m2 = Identity m; v2 = Identity v");
    let model = file.nodes("y = BatchNormalization a k k m2 v2").output("y").load().unwrap();
    let g = Graph::new();
    let engine = engine();
    g.output("y", g.with_mode(Mode::Train, || model.forward(g.constant(&[10_f32, 12.0], [2, 1]))));
    engine.capture(&g).unwrap().replay().unwrap();
    assert_close("m", &values(&engine, "m"), &[(0.9 + 1.1) * 0.9 + 0.1], 1e-5);
}

#[test]
fn a_sequence_gives_the_parts_of_a_split() {
    let file = |split: Message, place: i64| {
        let file = graph().floats("w", &[5], &[1.0, 2.0, 3.0, 4.0, 5.0]).integers("two", &[], &[2]).integers(
            "zero",
            &[],
            &[0],
        );
        file.integers("each", &[2], &[1, 4]).integers("at", &[], &[place]).node(split).nodes("y = SequenceAt s at")
    };
    let graph_of = |file: Message| file.output("y").load()?.to_graph();
    let part = |split, place| run_once(&graph_of(file(split, place)).unwrap()).tensor("y").unwrap();
    assert_eq!(part(node("s = SplitToSequence w two"), -1), HostTensor::new(&[5_f32], [1]).unwrap());
    assert_eq!(part(node("s = SplitToSequence w each"), 1), HostTensor::new(&[2_f32, 3.0, 4.0, 5.0], [4]).unwrap());
    assert_eq!(part(node("s = SplitToSequence w").int("keepdims", 0), 2), HostTensor::new(&[3_f32], []).unwrap());
    assert_eq!(gradient(file(node("s = SplitToSequence w two"), 1)), [0.0, 0.0, 1.0, 2.0, 0.0]);

    refused(graph_of(file(node("s = SplitToSequence w two"), 3)), "among 3 tensors");
    refused(graph_of(file(node("s = SplitToSequence w zero"), 0)), "no parts of length 0");
    refused(graph_of(file(node("s = Neg w"), 0)), "is no sequence");
    refused(graph_of(file(node("s = SplitToSequence w"), 0).output("s")), "has got a sequence");
    let vast = file(node("s = SplitToSequence x"), 0).input("x", FLOAT, "1000000000");
    refused(graph_of(vast), "limit of 65536 parts");
}

#[test]
fn dumps_shorten_long_lists_and_a_diff_still_sees_every_value() {
    let with_last = |last: f32| {
        let g = Graph::new();
        let mut all = vec![0.25; 5000];
        all[4999] = last;
        g.output("y", g.param("w", DType::F32, [5000], Init::values(&all)).get());
        g
    };
    let dump = Dump::new(Stage::Graph);
    let g = with_last(7.5);
    assert!(dump.render(&g).unwrap().contains("0.25, 7.5]"));
    for short in [dump.clone().brief(true), dump.format(Format::Json)].map(|dump| dump.render(&g).unwrap()) {
        assert!(short.contains("0.25, .. 5000 in all, sha256 ") && short.len() < 2000, "{short}");
    }
    assert_eq!(
        [7.5, 7.25].map(|last| Diff::new(Stage::Graph).between(&g, &with_last(last)).unwrap().is_empty()),
        [true, false]
    );
}

#[test]
fn rows_are_taken_from_a_host_tensor_and_fed() {
    let all = HostTensor::new(&[1, 2, 3, 4, 5, 6], [3, 2]).unwrap();
    let g = Graph::new();
    g.output("y", g.input("x", DType::I32, [2, 2]) * 2);
    let mut step = engine().capture(&g).unwrap();
    step.feed_host("x", &all.take(&[2, 0]).unwrap()).unwrap();
    assert_eq!(step.replay().unwrap().vec::<i32>("y").unwrap(), [10, 12, 2, 4]);
    refused(step.feed_host("x", &all), "[3, 2]");
    refused(all.take(&[3]), "has no row 3");
    refused(HostTensor::new(&[1], []).unwrap().take(&[]), "has no axis");
}
