//! Layers and optimizers, against formulas written out on the host.

use refrain::nn::{Attention, Dropout, Embedding, Layer, LayerNorm, Linear, RmsNorm};
use refrain::optim::{Adam, AdamW, Optimizer, Sgd};
use refrain::{DType, Graph, Init, Mode, Tensor};

use crate::support::{assert_close, engine, given, run_once};

#[test]
fn layers_have_pytorchs_names_layouts_and_initial_values() {
    let g = Graph::new();
    let engine = engine();
    let hidden = Linear::new("fc", 100, 50).forward(Embedding::new("table", 60, 100).forward(g.arange(3)));
    g.output("y", RmsNorm::new("rms", 50).forward(LayerNorm::new("norm", 50).forward(hidden)));
    let declared: Vec<_> = g.params("").iter().map(|param| format!("{}{:?}", param.name(), param.shape())).collect();
    assert_eq!(
        declared,
        [
            "table.weight[60, 100]",
            "fc.weight[50, 100]",
            "fc.bias[50]",
            "norm.weight[50]",
            "norm.bias[50]",
            "rms.weight[50]"
        ]
    );
    assert_eq!(g.params("norm.").len(), 2);

    engine.capture(&g).unwrap();
    let read = |name| engine.read::<f32>(name).unwrap();
    let spread = |name| (read(name).iter().map(|value| value * value).sum::<f32>() / read(name).len() as f32).sqrt();
    assert!(read("fc.weight").iter().chain(&read("fc.bias")).all(|value| value.abs() <= 0.1));
    assert!(
        (spread("fc.weight") / (0.1 / 3_f32.sqrt()) - 1.0).abs() < 0.05 && (spread("table.weight") - 1.0).abs() < 0.05
    );
    assert_eq!([read("norm.weight"), read("norm.bias"), read("rms.weight")], [[1.0; 50], [0.0; 50], [1.0; 50]]);
}

#[test]
fn layers_compute_their_formulas_and_clones_share() {
    let g = Graph::new();
    let x = given(&g, DType::F64, &[3.0, 4.0], &[1, 2]);
    let linear =
        Linear::new("fc", 2, 2).dtype(DType::F64).init(Init::values(&[1, 2, 3, 4])).bias_init(Init::Constant(0.5));
    let twice = Init::Constant(2.0);
    let cases = [
        (linear.forward(x), [11.5, 25.5]),
        (linear.clone().no_bias().forward(x), [11.0, 25.0]),
        (
            LayerNorm::new("norm", 2)
                .dtype(DType::F64)
                .eps(0.75)
                .init(twice.clone())
                .bias_init(Init::Constant(1.0))
                .forward(x),
            [0.0, 2.0],
        ),
        (RmsNorm::new("rms", 2).dtype(DType::F64).eps(3.5).init(twice).forward(x), [1.5, 2.0]),
        (g.with_mode(Mode::Eval, || Dropout::new(0.9).forward(x)), [3.0, 4.0]),
    ];
    cases.iter().enumerate().for_each(|(i, (y, _))| g.output(i.to_string(), *y));
    assert_eq!(g.params("fc").len(), 2);
    let run = run_once(&g);
    cases
        .iter()
        .enumerate()
        .for_each(|(i, (_, want))| assert_close(&i.to_string(), &run.vec(&i.to_string()).unwrap(), want, 1e-15));
}

#[test]
fn attention_masks() {
    let g = Graph::new();
    let zeros = given(&g, DType::F64, &[0.0; 3], &[3, 1]);
    let values = given(&g, DType::F64, &[1.0, 2.0, 6.0], &[3, 1]);
    let padding = g.constant(&[false, true, true], [3]);
    let cases = [
        (Attention::new().apply(zeros, zeros, values), [3.0; 3]),
        (Attention::new().causal().apply(zeros, zeros, values), [1.0, 1.5, 3.0]),
        (Attention::new().causal().mask(padding).apply(zeros, zeros, values), [0.0, 2.0, 4.0]),
        (Attention::new().mask(g.constant(&[2_f64.ln(), 0.0, 0.0], [3])).apply(zeros, zeros, values), [2.5; 3]),
        (Attention::new().scale(2_f64.ln()).apply(zeros + 1, values, values), [(2.0 + 8.0 + 384.0) / 70.0; 3]),
        (g.with_mode(Mode::Train, || Attention::new().dropout(1.0).apply(zeros, zeros, values)), [0.0; 3]),
    ];
    cases.iter().enumerate().for_each(|(i, (y, _))| g.output(i.to_string(), *y));
    let run = run_once(&g);
    cases
        .iter()
        .enumerate()
        .for_each(|(i, (_, want))| assert_close(&i.to_string(), &run.vec(&i.to_string()).unwrap(), want, 1e-14));
}

/// Minimises `w³` from `w = 1` for five steps, with hyperparameters that change at each. `rule` takes
/// `w`, its gradient, the step's number and `h`, and gives the next `w`.
fn follows(record: for<'g> fn(Tensor<'g>, Tensor<'g>), mut rule: impl FnMut(f64, f64, i32, f64) -> f64) {
    let g = Graph::new();
    let engine = engine();
    record(g.param("w", DType::F64, [], Init::Constant(1.0)).get().pow(3), g.scalar("h", DType::F64));
    let mut step = engine.capture(&g).unwrap();
    let mut w = 1.0;
    for t in 1..=5 {
        let h = 0.9 - 0.1 * f64::from(t);
        step.set("h", h).and_then(|()| step.replay()).unwrap();
        w = rule(w, 3.0 * w * w, t, h);
        assert_close("w", &engine.read("w").unwrap(), &[w], 1e-13);
    }
}

#[test]
fn sgd_with_nesterov_momentum() {
    let mut buffer = 0.0;
    follows(
        |loss, h| Sgd::new(h / 10).momentum(h).nesterov().weight_decay(h).minimize(loss),
        |w, gradient, _, h| {
            buffer = h * buffer + gradient + h * w;
            w - h / 10.0 * (gradient + h * w + h * buffer)
        },
    );
}

#[test]
fn adam_and_adamw_take_every_hyperparameter_as_a_scalar() {
    for decoupled in [false, true] {
        let mut mean = 0.0;
        let mut square = 0.0;
        follows(
            match decoupled {
                true => |loss, h| AdamW::new(h / 10).betas(h, h.sqrt()).eps(h).weight_decay(h).minimize(loss),
                false => |loss, h| Adam::new(h / 10).betas(h, h.sqrt()).eps(h).weight_decay(h).minimize(loss),
            },
            |w, gradient, t, h| {
                let (w, gradient) =
                    if decoupled { (w * (1.0 - h / 10.0 * h), gradient) } else { (w, gradient + h * w) };
                mean = h * mean + (1.0 - h) * gradient;
                square = h.sqrt() * square + (1.0 - h.sqrt()) * gradient * gradient;
                w - h / 10.0 * mean / (1.0 - h.powi(t)) / ((square / (1.0 - h.sqrt().powi(t))).sqrt() + h)
            },
        );
    }
}

#[test]
fn gradients_clip_by_their_joint_norm_and_split_into_groups() {
    let g = Graph::new();
    let engine = engine();
    let [a, b, unused] = ["a", "b", "unused"].map(|name| g.param(name, DType::F64, [1], Init::Zeros));
    let grads = (3.0 * a + 4.0 * b).sum_all().param_grads();
    assert!(grads.get(unused).is_none());
    g.output("norms", g.stack(&[grads.norm(), grads.clip_norm(1).norm(), grads.clip_norm(10).norm()], 0));
    let (first, rest) = grads.clip_norm(1).partition(|param| param.name() == "a");
    Sgd::new(1).apply(first);
    Sgd::new(10).momentum(0.5).name("fast").apply(rest);

    let run = engine.capture(&g).unwrap().replay().unwrap();
    assert_close("norms", &run.vec("norms").unwrap(), &[5.0, 1.0, 5.0], 1e-6);
    assert_close(
        "values",
        &["a", "b", "fast.b.momentum_buffer"].map(|name| engine.read(name).unwrap()[0]),
        &[-0.6, -8.0, 0.8],
        1e-6,
    );
}
