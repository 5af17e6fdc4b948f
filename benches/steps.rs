//! Times whole training steps, and prints one JSON line a workload.
//!
//! ```text
//! cargo bench --bench steps -- [--profile] [WORKLOAD]..
//! ```
//!
//! The keys and the method are those of `peers/compare.py`: every timed step feeds a new batch from
//! pinned memory and a new learning rate. `first_step_s` includes compiling whatever the kernel cache
//! lacks, and is comparable only when a single workload is asked for. `--profile` prints the time of each
//! launch instead.

#[path = "../examples/models/mod.rs"]
mod models;
mod workloads;

use std::f64::consts::TAU;
use std::process::ExitCode;
use std::time::Instant;

use refrain::inspect::{Feeds, Format, Profiler};
use refrain::{DType, Device, Element, Engine, Pinned, Result, Target};
use serde_json::json;

use crate::workloads::Workload;

const POOLED_BATCHES: usize = 16;

fn pool<T: Element>(engine: &Engine, shape: &[usize], mut draw: impl FnMut() -> T) -> Result<Vec<Pinned<T>>> {
    let batches = (0..POOLED_BATCHES).map(|_| {
        let mut batch = engine.pinned(shape)?;
        batch.as_mut_slice()?.fill_with(&mut draw);
        Ok(batch)
    });
    batches.collect()
}

fn measure<T: Element>(workload: &Workload, draw: impl FnMut() -> T) -> Result<serde_json::Value> {
    let started = Instant::now();
    let engine = Engine::new(Device::best()?)?;
    let mut step = engine.capture(&workload.record())?;
    let inputs = pool(&engine, &workload.input.1, draw)?;
    let labels = pool(&engine, &workload.labels, || fastrand::i64(0..workload.classes as i64))?;

    let mut loss = f32::NAN;
    let mut seconds_per_step = |count: usize| -> Result<f64> {
        let begin = Instant::now();
        for i in 0..count {
            step.feed_pinned("x", &inputs[i % POOLED_BATCHES])?;
            step.feed_pinned("y", &labels[i % POOLED_BATCHES])?;
            step.set("lr", 3e-4 * (1.0 + 0.5 * (i as f64 / 7.0).cos()))?;
            let run = step.replay()?;
            if i + 1 == count {
                loss = run.item("loss")?;
            }
        }
        Ok(begin.elapsed().as_secs_f64() / count as f64)
    };
    seconds_per_step(1)?;
    let first_step = started.elapsed().as_secs_f64();
    seconds_per_step(5)?;
    let count = ((0.25 / seconds_per_step(10)?) as usize).max(5);
    let mut rounds = (0..5).map(|_| Ok(1e6 * seconds_per_step(count)?)).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);

    let rounded = |value: f64, digits: i32| (value * 10_f64.powi(digits)).round() / 10_f64.powi(digits);
    let mut row = json!({
        "workload": workload.name,
        "mode": "refrain",
        "step_us": rounded(rounds[2], 1),
        "min_us": rounded(rounds[0], 1),
        "max_us": rounded(rounds[4], 1),
        "first_step_s": rounded(first_step, 1),
        "loss": rounded(loss.into(), 3),
    });
    if engine.device().target() != Target::Cpu {
        row["peak_mib"] = (engine.memory().peak_device >> 20).into();
    }
    Ok(row)
}

fn profile(workload: &Workload) -> Result<String> {
    let (graph, profiler, device) = (workload.record(), Profiler::new().title(workload.name), Device::best()?);
    let mut feeds = Feeds::new(&graph)?;
    feeds.make_up()?;
    profiler.prepare(&device)?;
    Ok(profiler.run(&Engine::new(device)?, &graph, &feeds)?.render(Format::Text))
}

fn main() -> ExitCode {
    let all = workloads::all();
    let known = all.each_ref().map(|workload| workload.name);
    // Cargo passes `--bench`.
    let (flags, asked): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|arg| ["--bench", "--profile"].contains(&&**arg));
    if let Some(unknown) = asked.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("error: there is no workload {unknown:?}; there are {known:?}");
        return ExitCode::from(2);
    }
    for workload in all.iter().filter(|workload| asked.is_empty() || asked.iter().any(|name| name == workload.name)) {
        fastrand::seed(0);
        let normal = || ((-2.0 * (1.0 - fastrand::f64()).ln()).sqrt() * (TAU * fastrand::f64()).cos()) as f32;
        let row = match workload.input.0 {
            _ if flags.iter().any(|flag| flag == "--profile") => profile(workload),
            DType::F32 => measure(workload, normal).map(|row| row.to_string()),
            _ => measure(workload, || fastrand::i64(0..workload.classes as i64)).map(|row| row.to_string()),
        };
        match row {
            Ok(row) => println!("{row}"),
            Err(error) => {
                eprintln!("error: {}: {error}", workload.name);
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}
