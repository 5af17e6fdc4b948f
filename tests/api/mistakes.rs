//! Misuse gives an error that names the cause and the caller's line, and never a panic.

use refrain::nn::{Attention, CrossEntropy, Dropout, Gru, Layer, Linear, Lstm, Parameter, Sequential};
use refrain::optim::{Adam, Optimizer, Sgd};
use refrain::{DType, Error, Graph, Init, Mode, Tensor};

use crate::support::engine;

/// Records each mistake in a graph of its own, with `x` as an `f32[2, 3]` and `i` as an `i64[2]`.
macro_rules! mistakes {
    (|$g:ident, $x:ident, $i:ident| $($variant:ident $text:literal: $body:expr;)*) => {$(
        let $g = Graph::new();
        #[allow(unused_variables)]
        let $x = $g.input("x", DType::F32, [2, 3]);
        #[allow(unused_variables)]
        let $i = $g.input("i", DType::I64, [2]);
        _ = $body;
        let error = $g.check().expect_err(stringify!($body));
        let message = error.to_string();
        assert!(matches!(error, Error::$variant { .. }) && message.contains($text) && message.contains(file!()), "{}: {message}", stringify!($body));
    )*};
}

#[test]
fn shapes_and_axes() {
    mistakes! { |g, x, i|
        ShapeMismatch "[2, 3]": x + i;
        ShapeMismatch "matmul": x.matmul(x);
        ShapeMismatch "at least one axis": x.sum_all().matmul(x);
        ShapeMismatch "6 elements": x.reshape([4]);
        ShapeMismatch "-1": x.reshape((4, -1));
        InvalidArgument "one -1": x.reshape((-1, -1));
        InvalidArgument "no axis 2": x.sum(2);
        InvalidArgument "no axis": x.softmax(i64::MIN);
        InvalidArgument "no axis": x.size(usize::MAX);
        InvalidArgument "twice": x.sum([1, -1]);
        InvalidArgument "all 2 axes": x.permute([0]);
        InvalidArgument "1..4": x.slice(1, 1..4);
        InvalidArgument "range": x.narrow(1, 1, usize::MAX);
        InvalidArgument "step": x.slice_step(1, 0.., 0);
        InvalidArgument "range": x.select(0, 2);
        InvalidArgument "make up": x.split([1, 1], 1);
        InvalidArgument "make up": x.split(0, 1);
        InvalidArgument "make up": x.split([2], 1);
        DTypeMismatch "pow": i.pow(i);
        InvalidArgument "4 chunks": x.chunk(4, 1)[3];
        InvalidArgument "limit": g.arange(1 << 30).unbind(0);
        InvalidArgument "nothing": g.concat(&[], 0);
        ShapeMismatch "apart from axis 0": g.concat(&[x, x.t()], 0);
        ShapeMismatch "size 1": x.squeeze(0);
        ShapeMismatch "broadcasts": x.broadcast_to([3]);
        ShapeMismatch "two axes": i.tril(0);
        ShapeMismatch "rank": x.gather(0, i);
        ShapeMismatch "labels": x.t().cross_entropy(i);
        ShapeMismatch "target": x.mse_loss(x.slice(1, ..1));
        ShapeMismatch "4 values": g.constant(&[1.0_f32], [2, 2]);
        ShapeMismatch "two axes": Attention::new().apply(x, x.select(0, 0), x);
        EmptyReduction "amax": x.slice(1, ..0).amax(1);
        EmptyReduction "argmin": x.slice(1, ..0).argmin(1);
        SizeOverflow "2^40": g.input("huge", DType::F32, [1 << 40, 1 << 40]);
        SizeOverflow "16 axes": g.zeros(DType::F32, [1; 17]);
        SizeOverflow "pad": x.pad(0, usize::MAX, usize::MAX, 0);
        SizeOverflow "one_hot": i.one_hot(usize::MAX);
        SizeOverflow "mul": g.arange(1 << 30) * g.arange(1 << 30).unsqueeze(1);
    }
}

#[test]
fn types_and_values() {
    mistakes! { |g, x, i|
        DTypeMismatch "bool": x.if_else(1, 0);
        DTypeMismatch "bool": x & x;
        DTypeMismatch "number": -x.gt(0);
        DTypeMismatch "float": i.mean_all();
        DTypeMismatch "float": g.uniform(DType::I64, [2]);
        DTypeMismatch "integer": x.index_select(0, x);
        DTypeMismatch "left operand": x.matmul(x.t().cast(DType::F64));
        DTypeMismatch "f32": g.concat(&[x, x.cast(DType::F64)], 0);
        InvalidArgument "300 does not fit u8": i.cast(DType::U8) + 300;
        InvalidArgument "by 0": i % 0;
        InvalidArgument "probability": g.with_mode(Mode::Train, || x.dropout(1.5));
        ModeNotSet "with_mode": Dropout::new(0.5).forward(x);
    }
}

#[test]
fn names_variables_and_gradients() {
    let other = Graph::new();
    let foreign = other.input("x", DType::F32, [2, 3]);
    fn weight(g: &Graph) -> refrain::Var<'_> {
        g.param("w", DType::F32, [3], Init::Zeros)
    }
    mistakes! { |g, x, i|
        ForeignTensor "add": x + foreign;
        ForeignTensor "output": g.output("y", foreign);
        ForeignTensor "stack": g.stack(&[x, foreign], 0);
        ForeignTensor "grad": x.sum_all().grad(foreign);
        NameConflict "input f32[2, 3]": g.scalar("x", DType::F32);
        NameConflict "output": (g.output("y", x), g.output("y", i));
        NameConflict "param f32[3]": (weight(&g), g.state("w", DType::F32, [3], Init::Zeros));
        NameConflict "engine": g.state("refrain.seed", DType::I64, [], Init::Zeros);
        NameConflict "another layer": Linear::new("fc", 3, 3).forward(Linear::new("fc", 3, 3).forward(x));
        ShapeMismatch "linear in \"fc\"": Linear::new("fc", 2, 3).forward(x);
        DTypeMismatch "`dtype`": Linear::new("fc", 3, 3).forward(x.cast(DType::F64));
        DTypeMismatch "`state`": g.param("n", DType::I64, [], Init::Zeros);
        ShapeMismatch "3 values": g.param("w", DType::F32, [3], Init::values(&[1.0]));
        InvalidArgument "does not fit": g.state("n", DType::U8, [], Init::Constant(0.5));
        InvalidArgument "distribution": g.param("w", DType::F32, [], Init::Normal { mean: 0.0, std: -1.0 });
        InvalidArgument "declare it first": g.state("copy", DType::F32, [], Init::CopyOf("w".into()));
        ShapeMismatch "\"w\"": weight(&g).set(x);
        DTypeMismatch "\"w\"": weight(&g).set(g.arange(3));
        ShapeMismatch "single number": x.grad(x);
        DTypeMismatch "float": x.sum_all().grad(i);
        NoGradient "\"w\"": x.sum_all().grad(weight(&g));
        NoGradient "detach": x.detach().sum_all().grad(x);
        NoGradient "any parameter": Sgd::new(0.1).minimize(x.sum_all());
        InvalidArgument "no variables": x.sum_all().grads(g.params("absent"));
        InvalidArgument "learning rate": Sgd::new(-0.1).minimize((x * weight(&g)).sum_all());
        InvalidArgument "Nesterov": Sgd::new(0.1).nesterov().minimize((x * weight(&g)).sum_all());
        InvalidArgument "beta": Adam::new(0.1).betas(0.9, 1.0).minimize((x * weight(&g)).sum_all());
        ShapeMismatch "gradient of shape": Sgd::new(0.1).apply((x * weight(&g)).sum_all().param_grads().map(|_, _| x));
    }
}

#[test]
fn sampling_layers_freezing_and_custom_gradients() {
    fn weight(g: &Graph) -> refrain::Var<'_> {
        g.param("w", DType::F32, [3], Init::Zeros)
    }
    mistakes! { |g, x, i|
        InvalidArgument "k is 4": x.topk(4, 1);
        InvalidArgument "no axis": x.sort(2);
        InvalidArgument "3..3": g.randint(3, 3, [2]);
        InvalidArgument "2^63": g.randint(i64::MIN, i64::MAX, [2]);
        InvalidArgument "does not fit": g.randint(0, 0.5, [2]);
        DTypeMismatch "integer": g.randint(0, x, [2, 3]);
        ShapeMismatch "broadcasts": g.randint(0, i, [3]);
        SizeOverflow "randperm": g.randperm(usize::MAX);
        InvalidArgument "4 of 3": x.multinomial(4);
        InvalidArgument "1 of 0": x.slice(1, ..0).multinomial_with_replacement(2);
        SizeOverflow "multinomial": x.multinomial_with_replacement(usize::MAX);
        ShapeMismatch "at least 3 axes": x.upsample_nearest([2, 2, 2]);
        InvalidArgument "empty": x.resize_nearest([0]);
        SizeOverflow "upsample_nearest": x.upsample_nearest([usize::MAX]);
        InvalidArgument "smoothing": CrossEntropy::new().smoothing(1.5).mean(x, i);
        ShapeMismatch "3 classes": CrossEntropy::new().weights(x).each(x, i);
        ShapeMismatch "[batch, time, inputs]": Gru::new("gru", 3, 2).forward(x);
        InvalidArgument "cells": Lstm::new("lstm", 3, 2).layers(usize::MAX).bidirectional().forward(x.unsqueeze(0));
        InvalidArgument "cells": Lstm::new("lstm", 3, 2).layers(0).weights(&g);
        SizeOverflow "lstm": Lstm::new("lstm", 3, usize::MAX).forward(x.unsqueeze(0));
        ShapeMismatch "state of shape [1, 1, 2]": Gru::new("gru", 3, 2).unroll(x.unsqueeze(0), Some(x), None);
        ShapeMismatch "one length": Gru::new("gru", 3, 2).unroll(x.unsqueeze(0), None, Some(i));
        ShapeMismatch "linear": Sequential::new().then(Linear::new("fc", 2, 2)).forward(x);
        NameConflict "another layer": [(); 2].map(|()| Parameter::new("p", [], Init::Zeros).var(&g));
        InvalidArgument "no variables": g.freeze(g.params("absent"));
        InvalidArgument "no parameter": g.freeze([g.state("s", DType::F32, [], Init::Zeros)]);
        InvalidArgument "resumed": g.data("d", DType::F32, [], Init::Normal { mean: 0.0, std: 1.0 });
        DTypeMismatch "float": x.with_grad([x], |grad, _, _| [grad.gt(0)]).sum_all().grad(x);
        InvalidArgument "is frozen": (g.freeze([weight(&g)]), (x * weight(&g)).sum_all().grad(weight(&g)));
        InvalidArgument "before the optimizer": (Sgd::new(0.1).minimize((x * weight(&g)).sum_all()), g.freeze([weight(&g)]));
        NoGradient "not frozen": (g.freeze([weight(&g)]), Sgd::new(0.1).minimize((x * weight(&g)).sum_all()));
        ShapeMismatch "for input 0": x.with_grad([x], |grad, _, _| [grad.t()]).sum_all().grad(x);
        ShapeMismatch "gradient of matmul": x.with_grad([x], |grad, _, _| [grad.matmul(grad)]).sum_all().grad(x);
    }
}

#[test]
fn the_first_mistake_is_kept_with_its_line_and_later_ops_do_nothing() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, [2, 3]);
    let broken = g.scope("outer", || g.scope("inner", || x.matmul(x)));
    let line = line!() - 1;
    let later: [Tensor; 8] = [
        broken.softmax(3).t().reshape((7, -1)).argmax(0).one_hot(3),
        Linear::new("fc", 3, 3).forward(broken).cross_entropy(broken),
        Attention::new().causal().mask(broken).apply(x, x, x),
        g.stack(&broken.chunk(4, 1)[..4], 0).pad(1, 1, 1, broken),
        x.scatter_add(0, broken, broken).index_add(0, broken, x).gather(0, broken),
        broken.grad(x).flip(2).tril(0).cumsum(1).var_all(),
        x.pow(broken).clamp(broken, 1).floor_divide(broken),
        x + x.t(),
    ];
    Adam::new(broken).minimize(later[1]);
    g.param("w", DType::I64, [], Init::Zeros).set(broken);
    g.require_finite(broken);
    let Err(Error::ShapeMismatch { what, at, .. }) = engine().capture(&g) else { panic!() };
    assert_eq!((what.as_str(), at.file(), at.line()), ("matmul in \"outer/inner\"", file!(), line));
}

#[test]
fn a_panic_inside_a_block_leaves_the_graph_usable() {
    let g = Graph::new();
    let panics = || g.scope("lost", || g.with_mode(Mode::Train, || std::panic::resume_unwind(Box::new(()))));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
    assert_eq!(g.mode(), None);
    g.output("sum", g.ones(DType::F32, []) + 2);
    assert_eq!(crate::support::run_once(&g).item::<f32>("sum").unwrap(), 3.0);
}

#[test]
fn misusing_a_step_a_run_or_an_engine() {
    let g = Graph::new();
    let engine = engine();
    let w = g.state("w", DType::F32, [2], Init::Zeros);
    g.output("y", w + g.scalar("rate", DType::F32) + g.scalar("count", DType::I32));
    let mut step = engine.capture(&g).unwrap();
    step.set("rate", 0.1).unwrap();
    assert!(matches!(step.replay(), Err(Error::ScalarNotSet { name, .. }) if name == "count"));
    assert!(step.set("rte", 1).unwrap_err().to_string().contains(r#"no scalar named "rte"; did you mean "rate"?"#));
    assert!(matches!(step.feed("rate", &[1.0_f32]), Err(Error::UnknownName { .. })));
    for refused in [
        step.set("rate", 1e39),
        step.set("count", 0.5),
        step.set("count", 1_i64 << 31),
        step.set("count", f64::NAN),
        step.set("count", u64::MAX),
    ] {
        assert!(matches!(refused, Err(Error::InvalidArgument { .. })));
    }
    step.set("count", 2.0).unwrap();

    let run = step.replay().unwrap();
    assert_eq!(run.vec::<f32>("y").unwrap(), [2.1; 2]);
    assert!(matches!(run.item::<f32>("y"), Err(Error::ShapeMismatch { .. })));
    assert!(matches!(run.vec::<f64>("y"), Err(Error::DTypeMismatch { .. })));
    assert!(matches!(run.vec::<f32>("z"), Err(Error::UnknownName { .. })));
    assert!(matches!(engine.read::<i32>("w"), Err(Error::DTypeMismatch { .. })));
    assert!(matches!(engine.write("w", &[1.0_f32]), Err(Error::ShapeMismatch { .. })));
    assert!(matches!(engine.pinned::<u8>([usize::MAX, 2]), Err(Error::SizeOverflow { .. })));
}
