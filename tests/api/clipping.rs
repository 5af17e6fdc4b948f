//! The norm of all gradients, whose reductions share a few launches.

use refrain::optim::{Optimizer, Sgd};
use refrain::{DType, Graph, Init};

use crate::support::{assert_agrees, assert_close, launches, run_once};

/// Parameters that are summed in one stage and in two, with and without a remainder. Each gradient is 3 everywhere.
fn record(g: &Graph, layers: usize, clips: bool) -> usize {
    let sizes = [7, 300, 5000, 20_011, 32_768].repeat(layers);
    let losses = sizes.iter().zip(0..).map(|(&size, number)| {
        let w = g.param(format!("w{number}"), DType::F32, [size], Init::Constant(1.5));
        w.get().square().sum_all()
    });
    let grads = g.stack(&Vec::from_iter(losses), 0).sum_all().param_grads();
    if clips {
        g.output("norm", grads.norm().cast(DType::F64));
    }
    Sgd::new(0.1).apply(if clips { grads.clip_norm(1.0) } else { grads });
    sizes.iter().sum()
}

#[test]
fn the_launches_do_not_grow_with_the_parameters() {
    let count = |layers, clips| {
        let g = Graph::new();
        record(&g, layers, clips);
        launches(&g).len()
    };
    for layers in [8, 40] {
        assert!(count(layers, true) <= count(layers, false) + 4, "{} for {layers} layers", count(layers, true));
    }
}

#[test]
fn packed_reductions_give_the_norm() {
    let g = Graph::new();
    let elements = record(&g, 8, true);
    assert_close("norm", &run_once(&g).vec("norm").unwrap(), &[3.0 * (elements as f64).sqrt()], 1e-6);
    assert_agrees("clipping", &g);
}
