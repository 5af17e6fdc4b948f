//! `slice_scatter`, and generation through a cache that it updates in place.

use refrain::nn::Layer;
use refrain::{DType, Error, Graph, Init, Precision, Target};

use crate::examples::gpt2::{Config, Gpt2};
use crate::support::{assert_close, engine, given, launches, run_once, workspace};

#[test]
fn it_replaces_a_slice_and_splits_the_gradient() {
    let g = Graph::new();
    let x = given(&g, DType::F64, &[1., 2., 3., 4., 5., 6., 7., 8.], &[2, 4]);
    let new = given(&g, DType::F64, &[9., 10., 11., 12.], &[2, 2]);
    let y = x.slice_scatter(new, -1, 1);
    let loss = y.square().sum_all() / 2;
    g.output("all", g.concat(&[y, loss.grad(x), loss.grad(new)].map(|part| part.flatten(0)), 0));
    let wanted = [1., 9., 10., 4., 5., 11., 12., 8., 1., 0., 0., 4., 5., 0., 0., 8., 9., 10., 11., 12.];
    assert_eq!(run_once(&g).vec::<f64>("all").unwrap(), wanted);
}

#[test]
fn a_variable_has_only_its_slice_written() {
    let g = Graph::new();
    let engine = engine();
    let log = g.data("log", DType::I64, [2, 3], Init::Zeros);
    let count = g.state("count", DType::I64, [], Init::Zeros);
    // Each column is made from the one before it, and the start changes in the same launch.
    let last = log.get().index_select(1, (count - 1).clamp_min(0).unsqueeze(0));
    log.set(log.get().slice_scatter(last + g.constant(&[1_i64, 10], [2, 1]), 1, count));
    count.set(count + 1);
    assert!(launches(&g).contains(&"commit 2 maps of 3 elements".to_owned()), "{:?}", launches(&g));
    let mut step = engine.capture(&g).unwrap();
    let runs: Vec<_> = (0..4).map(|_| step.replay().unwrap()).collect();
    assert!(matches!(runs[3].wait(), Err(Error::IndexOutOfRange { index: 3, .. })));
    assert_eq!(engine.read::<i64>("log").unwrap(), [1, 2, 3, 10, 20, 30]);
}

#[test]
fn one_token_at_a_time_gives_the_logits_of_a_whole_pass() {
    const ROOM: usize = 512;
    let model = Gpt2::new(Config { vocab_size: 11, n_positions: ROOM, n_embd: 64, n_layer: 2, n_head: 2 });
    let tokens = [3_i64, 1, 4, 1, 5, 9, 2, 6, 10];
    for (precision, tolerance) in [(Precision::Strict, 1e-5), (Precision::Bf16, 2e-2)] {
        let whole = Graph::new();
        let single = Graph::new();
        let engine = engine();
        let logits = whole.with_precision(precision, || model.forward(whole.constant(&tokens, [1, tokens.len()])));
        whole.output("logits", logits.cast(DType::F64));
        let [token, position] = ["token", "position"].map(|name| single.scalar(name, DType::I64));
        single
            .output("logits", single.with_precision(precision, || model.next(token, position, ROOM)).cast(DType::F64));
        assert!(workspace(&single, Target::Sm(90)) < ROOM * 64 * 2, "a cache is copied");

        let mut step = engine.capture(&single).unwrap();
        let runs = (0_i64..).zip(tokens).map(|(position, token)| {
            step.set("token", token).and_then(|()| step.set("position", position)).and_then(|()| step.replay()).unwrap()
        });
        let cached: Vec<f64> =
            runs.collect::<Vec<_>>().iter().flat_map(|run| run.vec::<f64>("logits").unwrap()).collect();
        let wanted = engine.capture(&whole).unwrap().replay().unwrap().vec("logits").unwrap();
        assert_close(&format!("{precision:?}"), &cached, &wanted, tolerance);
    }
}
