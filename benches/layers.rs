//! Times the gradients of single layers at demanding sizes, and prints one JSON line for each case.
//!
//! ```text
//! cargo bench --bench layers -- [--profile | --graph] [START OF A CASE'S NAME]..
//! ```
//!
//! `peers/layers.py` has the same cases and the same method. They are meant for a GPU.

mod cases;
mod timing;

use refrain::nn::Attention;
use refrain::{DType, Graph, Init, Result, Tensor};

fn noise<'g>(g: &'g Graph, name: &str, dtype: DType, shape: &[usize]) -> Tensor<'g> {
    g.state(name, dtype, shape, Init::Normal { mean: 0.0, std: 1.0 }).get()
}

/// Stores the gradient of `x`, for a random upstream gradient of `y`.
fn keep_gradient<'g>(y: Tensor<'g>, x: Tensor<'g>) {
    let g = x.graph();
    let gradient = (y * noise(g, "above", y.dtype(), &y.shape())).sum_all().grad(x);
    g.state("gradient", x.dtype(), x.shape(), Init::Zeros).set(gradient);
}

/// Attention in `bf16`, forward and backward, over 12 packed heads of 64.
fn attend<'g>(g: &'g Graph, attention: Attention<'g>, batch: usize, length: usize) {
    let packed = noise(g, "packed", DType::BF16, &[batch, length, 3 * 768]);
    let parts = packed.chunk(3, -1);
    let [q, k, v] = [0, 1, 2].map(|i| parts[i].unflatten(-1, (12, 64)).transpose(1, 2));
    keep_gradient(attention.apply(q, k, v).transpose(1, 2), packed);
}

fn attention(g: &Graph, batch: usize, length: usize) {
    attend(g, Attention::new().causal(), batch, length);
}

/// Each query sees the last eighth of a row's length.
fn window(g: &Graph, batch: usize, length: usize) {
    attend(g, Attention::new().causal().window(length / 8), batch, length);
}

/// Only the first half of each row has keys.
fn padding(g: &Graph, batch: usize, length: usize) {
    let lengths = g.state("lengths", DType::I64, [batch, 1, 1, 1], Init::Constant(length as f64 / 2.0)).get();
    attend(g, Attention::new().mask(g.arange(length).lt(lengths)), batch, length);
}

/// The gradient of a table of width 768, for random indices that change at every step.
fn embedding(g: &Graph, indices: usize, rows: usize) {
    let table = noise(g, "table", DType::F32, &[rows, 768]);
    keep_gradient(table.index_select(0, g.randint(0, rows as i64, [indices])), table);
}

fn main() -> Result<()> {
    type RecordFn = fn(&Graph, usize, usize);
    let all: [(_, RecordFn, _, _); 11] = [
        ("attention", attention, 8, 1024),
        ("attention", attention, 1, 8192),
        ("attention", attention, 1, 16_384),
        ("window", window, 64, 128),
        ("window", window, 32, 256),
        ("window", window, 1, 8192),
        ("padding", padding, 64, 128),
        ("padding", padding, 32, 256),
        ("padding", padding, 8, 1024),
        ("embedding", embedding, 65_536, 8),
        ("embedding", embedding, 8192, 50_304),
    ];
    cases::run(all.map(|(name, record, first, second)| -> cases::Case {
        (format!("{name} {first} x {second}"), Box::new(move |g| record(g, first, second)))
    }))
}
