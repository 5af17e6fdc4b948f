//! Times training steps with a `scan`, and prints one JSON line for each.
//!
//! ```text
//! cargo bench --bench loops
//! ```
//!
//! `first_step_s` covers recording, capturing and the first replay. It includes compiling whatever the kernel cache lacks.

#[path = "../examples/support/ssm.rs"]
mod ssm;
mod timing;

use std::time::Instant;

use refrain::nn::{Layer, Linear, Lstm};
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Device, Engine, Graph, Init, Precision, Result, Tensor};
use serde_json::json;

const BATCH: usize = 16;
const WIDTH: usize = 256;

fn noise<'g>(g: &'g Graph, shape: [usize; 3]) -> Tensor<'g> {
    g.state("x", DType::F32, shape, Init::Normal { mean: 0.0, std: 1.0 }).get()
}

fn scanned_lstm(g: &Graph, length: usize) -> Tensor<'_> {
    let [input, hidden] = ["input", "hidden"].map(|name| Linear::new(name, WIDTH, 4 * WIDTH));
    let (_, all) =
        g.scan([g.zeros(DType::F32, [BATCH, WIDTH]); 2], noise(g, [length, BATCH, WIDTH]), |[h, cell], x| {
            let gates = (input.forward(x) + hidden.forward(h)).chunk(4, -1);
            let cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
            let h = gates[3].sigmoid() * cell.tanh();
            ([h, cell], h)
        });
    all.square().mean_all()
}

fn lstm_layer(g: &Graph, length: usize) -> Tensor<'_> {
    Lstm::new("lstm", WIDTH, WIDTH).forward(noise(g, [BATCH, length, WIDTH])).square().mean_all()
}

fn state_space(g: &Graph, length: usize) -> Tensor<'_> {
    ssm::SelectiveSsm::new("ssm", WIDTH, 16).forward(noise(g, [length, 4, WIDTH])).square().mean_all()
}

/// Two cases of this lie on the two sides of the width up to which the CPU takes a parallel scan, and two do so for an H100.
fn decaying<const CARRIED: usize>(g: &Graph, length: usize) -> Tensor<'_> {
    let decay = g.param("decay", DType::F32, [1, CARRIED], Init::Zeros).get().sigmoid();
    let (_, all) = g.scan(decay.zeros_like(), noise(g, [length, 1, CARRIED]), |h, x| (decay * h + x, decay * h));
    all.square().mean_all()
}

fn ctc(g: &Graph, length: usize) -> Tensor<'_> {
    let scores = Linear::new("head", WIDTH, 32).forward(noise(g, [length, BATCH, WIDTH])).log_softmax(-1);
    let [frames, labels] = [length, length / 4].map(|count| g.full(DType::I64, [BATCH], count as i64));
    scores.ctc_loss(g.randint(1, 32, [BATCH, length / 4]), frames, labels).mean_all()
}

fn main() -> Result<()> {
    type Loss = fn(&Graph, usize) -> Tensor<'_>;
    let cases: [(_, Loss, _); 10] = [
        ("ctc", ctc, 200),
        ("state space", state_space, 2048),
        ("decay of 464,", decaying::<464>, 2048),
        ("decay of 480,", decaying::<480>, 2048),
        ("decay of 137,216,", decaying::<137_216>, 256),
        ("decay of 139,264,", decaying::<139_264>, 256),
        ("lstm", scanned_lstm, 100),
        ("lstm", scanned_lstm, 10_000),
        ("lstm", scanned_lstm, 1024),
        ("lstm layer", lstm_layer, 1024),
    ];
    for (name, loss, length) in cases {
        let engine = Engine::new(Device::best()?)?;
        let started = Instant::now();
        let g = Graph::new();
        AdamW::new(1e-4).minimize(g.with_precision(Precision::Tf32, || loss(&g, length)));
        let mut step = engine.capture(&g)?;
        let capture = started.elapsed();
        step.replay()?.wait()?;
        let [capture, first_step] = [capture, started.elapsed()].map(|time| time.as_millis() as f64 / 1e3);
        // The variables exist now, so this leaves out their first values.
        let started = Instant::now();
        drop(engine.capture(&g)?);
        let again = started.elapsed().as_micros() as f64 / 1e6;
        let step_us = timing::step_us(&engine, &mut step, 0.05)?;
        let (case, peak) = (format!("{name} {length}"), engine.memory().peak_device >> 20);
        println!(
            "{}",
            json!({"case": case, "step_us": step_us, "capture_s": capture, "capture_again_s": again, "first_step_s": first_step, "peak_mib": peak})
        );
    }
    Ok(())
}
