//! Times the runtime itself, and prints one JSON line for each measurement.
//!
//! ```text
//! cargo bench --bench replay
//! ```
//!
//! `soak` replays a million times, with a new scalar each and no waiting, and fails if a launch saw
//! a wrong value or memory grew. `untaken-block` times a heavy `when` block, taken and not.
//! `recompute` trains a 12-layer transformer, with and without recomputing its blocks.

#[path = "../examples/models/gpt.rs"]
mod gpt;

use std::error::Error;
use std::time::Instant;

use refrain::nn::Layer;
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Device, Engine, Graph, Init, Precision, Step};
use serde_json::{Value, json};

type BenchResult<T> = Result<T, Box<dyn Error>>;

fn resident_kib() -> BenchResult<i64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("the system does not report VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

/// Microseconds per replay, with `scalar` set to each of `values` in turn.
fn time(
    engine: &Engine,
    step: &mut Step,
    scalar: &str,
    values: impl ExactSizeIterator<Item = u32>,
) -> BenchResult<f64> {
    let count = values.len();
    let started = Instant::now();
    for value in values {
        step.set(scalar, value)?;
        step.replay()?;
    }
    engine.sync()?;
    Ok((1e7 * started.elapsed().as_secs_f64() / count as f64).round() / 10.0)
}

fn soak(engine: &Engine) -> BenchResult<(Value, bool)> {
    const WARM_UP: u32 = 10_000;
    const REPLAYS: u32 = 1_000_000;
    let g = Graph::new();
    let [count, wrong] = ["count", "wrong"].map(|name| g.state(name, DType::I64, [], Init::Zeros));
    wrong.set(wrong + g.scalar("number", DType::I64).ne(count));
    count.set(count + 1);
    g.output("count", count);
    let mut step = engine.capture(&g)?;

    time(engine, &mut step, "number", 0..WARM_UP)?;
    let memory_before = engine.memory();
    let resident = resident_kib()?;
    let replay_us = time(engine, &mut step, "number", WARM_UP..WARM_UP + REPLAYS)?;
    let memory_after = engine.memory();
    let host_growth = resident_kib()? - resident;
    let replays = engine.read::<i64>("count")?[0] - i64::from(WARM_UP);
    let wrong = engine.read::<i64>("wrong")?[0];
    let row = json!({
        "measurement": "soak",
        "replays": replays,
        "wrong_values": wrong,
        "replay_us": replay_us,
        "host_growth_kib": host_growth,
        "pinned_growth_bytes": memory_after.pinned.abs_diff(memory_before.pinned),
        "device_growth_bytes": memory_after.device.abs_diff(memory_before.device),
    });
    // The smallest possible leak, of one allocation per replay, would be 16 MB.
    Ok((row, replays == i64::from(REPLAYS) && wrong == 0 && memory_after == memory_before && host_growth < 1024))
}

fn untaken_block(engine: &Engine) -> BenchResult<Value> {
    let record = |has_block: bool| {
        let g = Graph::new();
        let taken = g.scalar("taken", DType::Bool);
        let launches = g.state("launches", DType::I64, [], Init::Zeros);
        launches.set(launches + taken + 1);
        let w = g.param("w", DType::F32, [512, 512], Init::Normal { mean: 0.0, std: 0.05 });
        if has_block {
            g.when(taken, || {
                w.set(w - 1e-3 * (0..16).fold(w.get(), |x, _| x.matmul(w).tanh()).square().mean_all().grad(w))
            });
        }
        engine.capture(&g)
    };
    let mut with = record(true)?;
    let mut without = record(false)?;
    let median = |step: &mut Step, taken: u32, count: usize| {
        let mut rounds = (0..5)
            .map(|_| time(engine, step, "taken", std::iter::repeat_n(taken, count)))
            .collect::<BenchResult<Vec<_>>>()?;
        rounds.sort_by(f64::total_cmp);
        BenchResult::Ok(rounds[2])
    };
    Ok(json!({
        "measurement": "untaken-block",
        "taken_us": median(&mut with, 1, 10)?,
        "untaken_us": median(&mut with, 0, 2000)?,
        "no_block_us": median(&mut without, 0, 2000)?,
    }))
}

fn recompute(is_on: bool) -> BenchResult<Value> {
    let mut model = gpt::Gpt::new(gpt::Sizes { vocab: 256, width: 128, layers: 12, heads: 4, context: 64 }, DType::F32);
    model.recompute = is_on;
    let engine = Engine::new(Device::best()?)?;
    let g = Graph::new();
    let tokens = g.randint(0, 256, [16, 65]);
    let logits = g.with_precision(Precision::Tf32, || model.forward(tokens.slice(1, ..-1)));
    AdamW::new(1e-4 * g.scalar("rate", DType::F32)).minimize(logits.cross_entropy(tokens.slice(1, 1..)));
    let mut step = engine.capture(&g)?;
    let mut rounds = (0..5)
        .map(|_| time(&engine, &mut step, "rate", std::iter::repeat_n(1, 20)))
        .collect::<BenchResult<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);
    Ok(
        json!({ "measurement": "recompute", "on": is_on, "step_us": rounds[2], "peak_mib": engine.memory().peak_device >> 20 }),
    )
}

fn main() -> BenchResult<()> {
    let engine = Engine::new(Device::best()?)?;
    let (row, passed) = soak(&engine)?;
    println!("{row}\n{}\n{}\n{}", untaken_block(&engine)?, recompute(false)?, recompute(true)?);
    if passed { Ok(()) } else { Err("the soak saw a wrong value, or memory grew".into()) }
}
