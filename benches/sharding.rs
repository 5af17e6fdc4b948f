//! Plans a Llama of 8 billion parameters for H100s, with each kind of sharding. It needs no device.
//!
//! ```text
//! cargo bench --bench sharding
//! ```
//!
//! Each rank trains on 8,192 tokens, in mixed precision, with clipping and AdamW, and recomputes each block. Each line of JSON has
//! the time to record and plan, and the first lines of the plan.

#[allow(dead_code, reason = "it does not generate")]
#[path = "../examples/support/llama.rs"]
mod llama;

use std::time::Instant;

use refrain::inspect::{Dump, Stage};
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Graph, Precision, Result, Sharding};
use serde_json::json;

fn main() -> Result<()> {
    for (ranks, sharding) in
        [(8, Sharding::None), (8, Sharding::Optimizer), (8, Sharding::Weights), (64, Sharding::Weights)]
    {
        let started = Instant::now();
        let g = Graph::new();
        let [tokens, labels] = ["tokens", "labels"].map(|name| g.input(name, DType::I64, [1, 8192]));
        let loss =
            g.with_precision(Precision::Bf16, || llama::Llama::EIGHT_BILLION.logits(tokens)).cross_entropy(labels);
        AdamW::new(1e-4).apply(loss.param_grads().all_reduce().clip_norm(1.0));
        let plan = Dump::new(Stage::Plan).ranks(ranks).sharding(sharding).render(&g)?;
        let seconds = started.elapsed().as_millis() as f64 / 1e3;
        let summary = Vec::from_iter(plan.lines().take_while(|line| !line.is_empty()));
        println!(
            "{}",
            json!({"ranks": ranks, "sharding": format!("{sharding:?}"), "plan_s": seconds, "plan": summary})
        );
    }
    Ok(())
}
