//! An output layer whose logits are sliced or transposed on the way to the loss, beside the same ops left as they are.

use refrain::inspect::{Dump, Stage};
use refrain::{DType, Graph, Target};

use crate::support::{assert_close, launches, noise, run_once};

const CLASSES: usize = 1201;

/// Outputs of the whole logits and of their gradient keep the ops as they are.
fn sliced_layer(seed: u64, keeps_logits: bool) -> Graph {
    let mut random = fastrand::Rng::with_seed(seed);
    let g = Graph::new();
    let rows = Vec::from_iter((0..random.usize(1..4)).map(|_| random.usize(3..6)));
    let x = noise(&g, "x", DType::F64, &[&rows[..], &[5]].concat());
    let is_transposed = random.bool();
    let weight = noise(&g, "weight", DType::F64, &if is_transposed { [CLASSES, 5] } else { [5, CLASSES] });
    let bias = noise(&g, "bias", DType::F64, &[CLASSES]);
    let has_bias = random.bool();
    let logits = x.matmul(if is_transposed { weight.t() } else { weight });
    let logits = if has_bias { logits + bias } else { logits };

    let axis = random.usize(..rows.len());
    let len = random.usize(1..rows[axis]);
    let used = logits.narrow(axis, random.usize(..=rows[axis] - len), len);
    let loss = (used.log_softmax(-1) * noise(&g, "above", DType::F64, &used.shape())).sum_all();
    if keeps_logits {
        g.output("logits", logits);
        g.output("gradient", loss.grad(logits));
    }
    let trained = [x, weight].into_iter().chain(has_bias.then_some(bias));
    let results = trained.map(|x| loss.grad(x)).chain([loss]);
    g.output("all", g.concat(&Vec::from_iter(results.map(|x| x.reshape([x.numel()]))), 0));
    g
}

#[test]
fn a_layer_multiplies_only_the_rows_that_are_used() {
    for seed in 0..30 {
        let [own, kept] = [false, true].map(|keeps_logits| {
            let g = sliced_layer(seed, keeps_logits);
            let listing = Dump::new(Stage::Simplified).target(Target::Cpu).render(&g).unwrap();
            for rule in ["slice-before-matmul", "skip-zero-rows"] {
                assert_eq!(listing.contains(rule), !keeps_logits, "seed {seed}, {rule}: {listing}");
            }
            run_once(&g).vec::<f64>("all").unwrap()
        });
        assert_close(&format!("seed {seed}"), &own, &kept, 1e-12);
    }
}

#[test]
fn a_softmax_of_transposed_logits_reads_rows() {
    let record = |is_transposed: bool| {
        let g = Graph::new();
        let logits = noise(&g, "logits", DType::F32, &[3, 40, CLASSES]);
        let above = noise(&g, "above", DType::F32, &[3, 40, CLASSES]);
        let terms = if is_transposed { logits.t().log_softmax(1) * above.t() } else { logits.log_softmax(2) * above };
        g.output("gradient", terms.sum_all().grad(logits).cast(DType::F64));
        g
    };
    let titles = launches(&record(true));
    assert!(!titles.iter().any(|title| title.contains("column")), "{titles:?}");
    let [own, plain] = [true, false].map(|is_transposed| run_once(&record(is_transposed)).vec("gradient").unwrap());
    assert_close("gradient", &own, &plain, 1e-5);
}
