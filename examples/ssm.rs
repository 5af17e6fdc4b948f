//! A selective state-space model learns to name the last marked token of a long sequence of noise.
//!
//! Its recurrence is a `scan`, so the graph has the same size for any length. The device makes up each batch.

#[path = "support/ssm.rs"]
mod ssm;

use std::error::Error;

use refrain::nn::{Embedding, Layer, Linear};
use refrain::optim::{Adam, Optimizer};
use refrain::{DType, Device, Engine, Graph};

use self::ssm::SelectiveSsm;

const LENGTH: usize = 96;
const BATCH: usize = 32;
const WIDTH: usize = 16;
/// Each symbol has a plain token and a marked one.
const SYMBOLS: usize = 4;
const STEPS: usize = 300;

fn record(g: &Graph) {
    let symbols = g.randint(0, SYMBOLS as i64, [LENGTH, BATCH]);
    let position = g.arange(LENGTH).unsqueeze(1);
    let is_marked = g.uniform(DType::F32, [LENGTH, BATCH]).lt(0.04) | position.eq(0);
    let labels = symbols.gather(0, is_marked.if_else(position, 0).amax_keepdim(0)).squeeze(0);

    let x = Embedding::new("embed", 2 * SYMBOLS, WIDTH).forward(is_marked.if_else(symbols + SYMBOLS as i64, symbols));
    let last = SelectiveSsm::new("ssm", WIDTH, 4).forward(x).select(0, -1);
    let logits = Linear::new("head", WIDTH, SYMBOLS).forward(last.rms_norm(1e-5));
    Adam::new(1e-2).minimize(logits.cross_entropy(labels));
    g.output("accuracy", logits.argmax(-1).eq(labels).cast(DType::F32).mean_all());
}

fn main() -> Result<(), Box<dyn Error>> {
    let g = Graph::new();
    record(&g);
    let mut train = Engine::new(Device::best()?)?.capture(&g)?;
    let mut accuracy = 0.0;
    for step in (50..=STEPS).step_by(50) {
        let each = (0..50).map(|_| train.replay()?.item::<f32>("accuracy"));
        accuracy = each.sum::<refrain::Result<f32>>()? / 50.0;
        println!("step {step:>3}  accuracy {accuracy:.3}");
    }
    if accuracy > 0.9 { Ok(()) } else { Err("the model has not learnt the task".into()) }
}
