//! Times steps whose true sizes are known only on the device, and prints one JSON line for each.
//!
//! ```text
//! cargo bench --bench sizes -- [--profile | --graph] [START OF A CASE'S NAME]..
//! ```
//!
//! `peers/sizes.py` has the training steps in PyTorch. All are meant for a GPU.

mod cases;
#[allow(dead_code, reason = "it uses one of the sizes")]
#[path = "../examples/support/llama.rs"]
mod llama;
mod timing;

use refrain::nn::{Attention, Layer, Linear, MixtureOfExperts, Sampler};
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Graph, Init, Precision, Result, Tensor};

use self::llama::Llama;

const NORMAL: Init = Init::Normal { mean: 0.0, std: 1.0 };
const ROWS: usize = 8;
const LENGTH: usize = 1024;
const MODEL: Llama = Llama::SMOLLM2_135M;

/// Numbers that the compiler cannot take as constants.
fn stored<'g>(g: &'g Graph, name: &str, values: &[i64], shape: &[usize]) -> Tensor<'g> {
    g.data(name, DType::I64, shape, Init::values(values)).get()
}

/// Where each document of each row starts. They have from 64 to 447 tokens.
fn offsets(g: &Graph) -> Tensor<'_> {
    let mut lengths = (0..).map(|document: i64| 64 + document * document * 7919 % 384);
    let mut row = || {
        let starts = (0..LENGTH / 64).scan(0, |start, _| Some(std::mem::replace(start, *start + lengths.next()?)));
        Vec::from_iter(starts.map(|start| start.min(LENGTH as i64)))
    };
    stored(g, "offsets", &(0..ROWS).flat_map(|_| row()).collect::<Vec<_>>(), &[ROWS, LENGTH / 64])
}

fn train_llama(g: &Graph, is_packed: bool) {
    let tokens = g.randint(0, MODEL.vocab as i64, [ROWS, LENGTH]);
    let offsets = offsets(g).unsqueeze(1);
    let places = g.arange(LENGTH).unsqueeze(1);
    let positions = (places - offsets.le(places).if_else(offsets, 0).amax_keepdim(2)).squeeze(2);
    let logits = g.with_precision(Precision::Bf16, || match is_packed {
        true => MODEL.logits_with(tokens, positions, Attention::new().causal().offsets(offsets.squeeze(1))),
        false => MODEL.logits(tokens),
    });
    let labels = positions.slice(1, 1..).gt(0).if_else(tokens.slice(1, 1..), -100).pad(1, 0, 1, -100);
    AdamW::new(1e-4).apply(logits.cross_entropy(labels).param_grads().clip_norm(1.0));
}

/// One layer, with the gradient of its input. If it `is_skewed`, the first expert is among the two of every token.
fn train_experts(g: &Graph, is_skewed: bool) {
    let [tokens, width, hidden, experts] = [8192, 1024, 2048, 8];
    let [x, target] = ["x", "target"].map(|name| g.state(name, DType::F32, [tokens, width], NORMAL).get());
    let layer = MixtureOfExperts::new("moe", width, hidden, experts).init(Init::Normal { mean: 0.0, std: 0.02 });
    // The router scores this direction far above any other for its first expert.
    let first = layer.router(g).get().select(0, 0).detach();
    let x = x + first * if is_skewed { 16.0 } else { 0.0 };
    let (y, imbalance) = g.with_precision(Precision::Bf16, || layer.forward_with_loss(x));
    let loss = y.mse_loss(target) + 0.01 * imbalance;
    g.data("dx", DType::F32, [tokens, width], Init::Zeros).set(loss.grad(x));
    // The rate is so low that the routing stays as it is.
    AdamW::new(1e-9).minimize(loss);
}

/// One token for each of `rows` sequences, whose caches hold `filled` tokens.
fn decode(g: &Graph, [rows, filled, capacity]: [usize; 3]) {
    let last = g.data("last", DType::I64, [rows, 1], Init::Zeros);
    let filled = stored(g, "filled", &vec![filled as i64; rows], &[rows]);
    let logits = Llama { dtype: DType::BF16, ..MODEL }.continued(last.get(), filled, capacity);
    last.set(Sampler::new().temperature(0.8).top_p(0.9).sample(logits));
}

/// Weights of 16 matrices are too many for the L2 cache.
fn few_rows(g: &Graph, [rows, width]: [usize; 2]) {
    let x = g.state("x", DType::BF16, [rows, width], NORMAL);
    let layer = |x, number| Linear::new(format!("layer{number}"), width, width).no_bias().dtype(DType::BF16).forward(x);
    g.data("y", DType::BF16, [rows, width], Init::Zeros).set((0..16).fold(x.get(), layer));
}

fn main() -> Result<()> {
    let mut all: Vec<cases::Case> = vec![
        ("llama causal".into(), Box::new(|g| train_llama(g, false))),
        ("llama packed".into(), Box::new(|g| train_llama(g, true))),
        ("experts even".into(), Box::new(|g| train_experts(g, false))),
        ("experts skewed".into(), Box::new(|g| train_experts(g, true))),
    ];
    for sizes @ [rows, filled, capacity] in
        [[1, 255, 1024], [1, 1023, 1024], [1, 255, 32_768], [1, 32_767, 32_768], [8, 1023, 1024]]
    {
        all.push((format!("decode {rows} x {filled} of {capacity}"), Box::new(move |g| decode(g, sizes))));
    }
    for sizes @ [rows, width] in
        [1024, 2048, 4096, 8192].into_iter().flat_map(|width| [1, 2, 8, 16].map(|rows| [rows, width]))
    {
        all.push((format!("few rows {rows} x {width}"), Box::new(move |g| few_rows(g, sizes))));
    }
    cases::run(all)
}
