//! Times a training step of each exported model, with bf16 matmuls and AdamW, and prints one JSON line for each.
//!
//! ```text
//! python3 benches/zoo/export.py vit-small /tmp
//! cargo bench --bench onnx -- [--dump] /tmp/vit-small.onnx
//! ```
//!
//! The batch stays on the device, as in `zoo/run.py`. `--dump` prints the simplified graph and the plan for `sm_90` instead.

mod timing;

use std::path::Path;

use refrain::inspect::{Dump, Stage};
use refrain::onnx::Model;
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Device, Engine, Graph, HostTensor, Init, Mode, Precision, Result};
use serde_json::json;

fn measure(path: &Path, only_dumps: bool) -> Result<()> {
    let model = Model::load(path)?;
    let batch = HostTensor::load_all(path.with_extension("safetensors"))?;
    let g = Graph::new();
    let inputs = Vec::from_iter(batch.iter().map(|(name, x)| g.state(name, x.dtype(), x.shape(), Init::Zeros).get()));
    let outputs = g.with_mode(Mode::Train, || g.with_precision(Precision::Bf16, || model.apply(&g, &inputs)));
    let loss = outputs[0].cast(DType::F32);
    AdamW::new(1e-4).minimize(loss);
    g.output("loss", loss);
    if only_dumps {
        return [Stage::Simplified, Stage::Plan]
            .into_iter()
            .try_for_each(|stage| Dump::new(stage).render(&g).map(|text| println!("{text}")));
    }

    let engine = Engine::new(Device::best()?)?;
    let mut step = engine.capture(&g)?;
    for (name, x) in &batch {
        match x.dtype() {
            DType::F32 => engine.write(name, &x.to_vec::<f32>()?)?,
            _ => engine.write(name, &x.to_vec::<i64>()?)?,
        }
    }
    let first_loss = step.replay()?.item::<f32>("loss")?;
    let step_us = timing::step_us(&engine, &mut step, 0.25)?;
    let workload = path.file_stem().map(|name| name.to_string_lossy());
    let peak = engine.memory().peak_device >> 20;
    println!(
        "{}",
        json!({"workload": workload, "mode": "refrain-onnx", "step_us": step_us, "first_loss": first_loss, "peak_mib": peak})
    );
    Ok(())
}

fn main() -> Result<()> {
    // Cargo passes `--bench`.
    let (flags, paths): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|arg| ["--bench", "--dump"].contains(&&**arg));
    paths.iter().try_for_each(|path| measure(Path::new(path), flags.iter().any(|flag| flag == "--dump")))
}
