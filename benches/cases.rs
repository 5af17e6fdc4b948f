//! Runs the named steps of a benchmark, which need no inputs, as its command line asks.

use std::time::Instant;

use refrain::inspect::{Dump, Feeds, Format, Profiler, Stage};
use refrain::{Device, Engine, Graph, Result};
use serde_json::json;

use crate::timing;

/// A name, and what records the step.
pub type Case = (String, Box<dyn Fn(&Graph)>);

/// Any arguments are the starts of the names to run. `--profile` prints the time of each launch, and `--graph` the step as `.rfn`.
pub fn run(cases: impl IntoIterator<Item = Case>) -> Result<()> {
    let (flags, asked): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|arg| arg.starts_with("--"));
    for (case, step) in cases {
        let record = || {
            let g = Graph::new();
            step(&g);
            g
        };
        if !asked.is_empty() && !asked.iter().any(|start| case.starts_with(start)) {
            continue;
        }
        match flags.iter().find(|&flag| flag != "--bench").map(String::as_str) {
            Some("--graph") => print!("{}", Dump::new(Stage::Graph).render(&record())?),
            Some("--profile") => println!("{}", profile(&case, &record())?),
            _ => println!("{}", measure(&case, record)?),
        }
    }
    Ok(())
}

fn measure(case: &str, record: impl FnOnce() -> Graph) -> Result<serde_json::Value> {
    let engine = Engine::new(Device::best()?)?;
    let started = Instant::now();
    let g = record();
    let mut step = engine.capture(&g)?;
    let capture = started.elapsed();
    step.replay()?.wait()?;
    let [capture, first_step] = [capture, started.elapsed()].map(|time| time.as_millis() as f64 / 1e3);
    // The variables exist now, so this leaves out their first values.
    let started = Instant::now();
    drop(engine.capture(&g)?);
    let again = started.elapsed().as_micros() as f64 / 1e6;
    let step_us = timing::step_us(&engine, &mut step, 0.1)?;
    let peak = engine.memory().peak_device >> 20;
    Ok(json!({
        "case": case, "mode": "refrain", "step_us": step_us, "capture_s": capture, "capture_again_s": again,
        "first_step_s": first_step, "peak_mib": peak,
    }))
}

fn profile(case: &str, g: &Graph) -> Result<String> {
    let (profiler, device) = (Profiler::new().title(case), Device::best()?);
    profiler.prepare(&device)?;
    Ok(profiler.run(&Engine::new(device)?, g, &Feeds::new(g)?)?.render(Format::Text))
}
