//! How the time to record, plan and dump a graph grows with its size. It needs no device, prints one JSON line for each
//! kind of graph, and fails if ten times the ops take more than 15 times as long.
//!
//! ```text
//! cargo bench --bench scale
//! ```

#[allow(dead_code, reason = "it uses some of the models")]
#[path = "../examples/models/mod.rs"]
mod models;

use std::error::Error;
use std::time::Instant;

use refrain::inspect::{Dump, Format, Stage};
use refrain::nn::{Layer, Linear};
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Graph, Init, Tensor};
use serde_json::json;

use crate::models::gpt::{Gpt, Sizes};
use crate::models::{mlp::Mlp, rnn::Rnn};

/// Records a graph whose size is proportional to the second argument, such as a number of layers.
type RecordFn = fn(&Graph, usize);

fn train(logits: Tensor<'_>) {
    let labels = logits.graph().input("y", DType::I64, &logits.shape()[..logits.ndim() - 1]);
    AdamW::new(1e-3).minimize(logits.cross_entropy(labels));
}

fn gpt(g: &Graph, layers: usize, recompute: bool) {
    let mut model = Gpt::new(Sizes { vocab: 256, width: 128, layers, heads: 4, context: 64 }, DType::F32);
    model.recompute = recompute;
    train(model.forward(g.input("x", DType::I64, [16, 64])));
}

const KINDS: [(&str, RecordFn); 7] = [
    ("mlp", |g, layers| train(Mlp::new(&vec![64; layers + 1], DType::F32).forward(g.input("x", DType::F32, [32, 64])))),
    ("rnn", |g, time| train(Rnn::new(256, 64, DType::F32).forward(g.input("x", DType::I64, [16, time])))),
    ("gpt", |g, layers| gpt(g, layers, false)),
    ("recomputed", |g, layers| gpt(g, layers, true)),
    ("chain", |g, links| g.output("y", (0..links).fold(g.input("x", DType::F32, [1000]), |x, _| x.sin() * x))),
    ("branches", |g, count| {
        let x = g.input("x", DType::F32, [32, 64]);
        (0..count).for_each(|i| g.output(format!("y{i}"), Linear::new(format!("fc{i}"), 64, 8).forward(x).softmax(1)));
    }),
    ("conditions", |g, count| {
        let x = g.input("x", DType::I64, [4]);
        let table = g.data("table", DType::F32, [16], Init::Zeros).get();
        for i in 0..count {
            let sum = g.state(format!("sum{i}"), DType::F32, [], Init::Zeros);
            g.when(sum.get().lt(1), || sum.set(sum + table.index_select(0, x + i as i64).sum_all()));
        }
    }),
];

fn ops(record: RecordFn, parts: usize) -> refrain::Result<usize> {
    let g = Graph::new();
    record(&g, parts);
    Ok(Dump::new(Stage::Graph).render(&g)?.lines().filter(|line| line.starts_with("  %")).count())
}

/// The fastest of five runs that record a graph, print and parse it, and dump its plan as text and as HTML.
fn seconds(record: RecordFn, parts: usize) -> refrain::Result<f64> {
    (0..5).try_fold(f64::INFINITY, |fastest, _| {
        let started = Instant::now();
        let g = Graph::new();
        record(&g, parts);
        let parsed = Graph::parse(&Dump::new(Stage::Graph).render(&g)?)?;
        for format in [Format::Text, Format::Html] {
            std::hint::black_box(Dump::new(Stage::Plan).format(format).render(&parsed)?);
        }
        Ok(fastest.min(started.elapsed().as_secs_f64()))
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut is_linear = true;
    let asked: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    for (name, record) in
        KINDS.into_iter().filter(|(name, _)| asked.is_empty() || asked.iter().any(|wanted| wanted == name))
    {
        let parts = 10_000_usize.div_ceil((ops(record, 20)? - ops(record, 10)?) / 10);
        let small = seconds(record, parts)?;
        let large = seconds(record, 10 * parts)?;
        let ops = [ops(record, parts)?, ops(record, 10 * parts)?];
        let rounded = |x: f64| (1e3 * x).round() / 1e3;
        println!(
            "{}",
            json!({ "graph": name, "ops": ops, "seconds": [rounded(small), rounded(large)], "ratio": rounded(large / small) })
        );
        is_linear &= large <= 15.0 * small;
    }
    if is_linear { Ok(()) } else { Err("ten times the ops took more than 15 times as long".into()) }
}
