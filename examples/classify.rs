//! Trains a classifier on Fashion-MNIST, with gradient accumulation and averaged weights.
//!
//! Ctrl-C saves a checkpoint, and the same command then resumes from it. Everything that determines the
//! rest of the run is a variable of the engine, so the result is bit-identical to an uninterrupted run's.
//!
//! ```text
//! apt install dataset-fashion-mnist
//! cargo run --release --example classify -- [DIRECTORY] [--cnn] [--checkpoint FILE]
//! ```

#[path = "models/cnn.rs"]
mod cnn;
#[path = "support/idx.rs"]
mod idx;

use std::error::Error;
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{Parser, value_parser};
use refrain::nn::{Layer, Linear};
use refrain::optim::{Accumulate, AdamW, Average, ModelAverage, Optimizer, Schedule};
use refrain::{DType, Device, Engine, Graph, Init, Mode, StepCache, Tensor};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::cnn::Cnn;
use self::idx::Images;

const CLASSES: usize = 10;
/// What a shell reports for a program that Ctrl-C has stopped.
const INTERRUPTED: u8 = 130;

/// Trains a classifier on Fashion-MNIST; Ctrl-C saves, and the same command resumes
#[derive(Parser)]
pub struct Options {
    /// The folder of the four IDX files, plain or gzipped
    #[arg(default_value = "/usr/share/datasets/fashion-mnist")]
    directory: PathBuf,
    /// Train a convolutional net, in place of a multilayer perceptron
    #[arg(long)]
    cnn: bool,
    /// Saved after each epoch and on Ctrl-C, and resumed from if it exists
    #[arg(long, default_value = "classify.safetensors")]
    checkpoint: PathBuf,
    /// Passes over the training set
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    epochs: u32,
    /// Images in one launch
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u32).range(1..))]
    batch: u32,
    /// Launches in one update
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(1..))]
    accumulate: u32,
    /// Decides the first weights, the order of the images and the dropout
    #[arg(long, default_value_t = 0)]
    seed: u32,
}

pub struct Model {
    pixels: usize,
    net: Net,
}

enum Net {
    Dense(Box<[Linear; 3]>),
    /// The CNN, and the side length of an image.
    Convolutional(Box<Cnn>, usize),
}

impl Model {
    pub fn new(pixels: usize) -> Self {
        let sizes = [("first", pixels, 512), ("second", 512, 256), ("head", 256, CLASSES)];
        Self {
            pixels,
            net: Net::Dense(Box::new(sizes.map(|(name, inputs, outputs)| Linear::new(name, inputs, outputs)))),
        }
    }

    fn convolutional(pixels: usize) -> Result<Self, String> {
        match pixels.isqrt() {
            side @ 4.. if side * side == pixels => Ok(Self {
                pixels,
                net: Net::Convolutional(Box::new(Cnn::new(&[1, 32, 64], side, CLASSES, DType::F32)), side),
            }),
            _ => Err(format!("--cnn needs square images of at least 4 x 4, and these have {pixels} pixels")),
        }
    }

    /// The logits and the labels of a batch.
    fn record<'g>(&self, g: &'g Graph, rows: usize, mode: Mode) -> (Tensor<'g>, Tensor<'g>) {
        let images = g.input("images", DType::U8, [rows, self.pixels]) / 127.5 - 1.0;
        let logits = g.with_mode(mode, || match &self.net {
            Net::Dense(layers) => {
                layers[2].forward(layers[..2].iter().fold(images, |x, layer| layer.forward(x).relu().dropout(0.1)))
            }
            Net::Convolutional(net, side) => net.forward(images.reshape([rows, 1, *side, *side])),
        });
        (logits, g.input("labels", DType::U8, [rows]))
    }
}

/// Returns the weight average, which is `None` only after a recording mistake. `capture` reports that.
pub fn record_training(g: &Graph, model: &Model, options: &Options, rows: usize, updates: u64) -> Option<Average> {
    let (logits, labels) = model.record(g, rows, Mode::Train);
    let loss = logits.cross_entropy(labels);
    g.require_finite(loss);
    g.output("loss", loss);
    let batches = g.state("batches", DType::I64, [], Init::Zeros);
    batches.set(batches + 1);

    let mut average = None;
    // Each batch is weighted by its number of rows, so that a short last batch counts for less.
    _ = Accumulate::new(i64::from(options.accumulate)).weight(rows as i64).step(loss.param_grads(), |mean| {
        let schedule = Schedule::cosine(2e-3, 2e-4, updates - updates / 20).warm_up(updates / 20);
        AdamW::new(schedule.rate(g, "schedule")).apply(mean);
        average = Some(ModelAverage::new(0.15).window(50, 1000).accumulate(g.params("")));
    });
    average
}

fn accuracy(steps: &mut StepCache<usize, impl FnMut(&Graph, &usize)>, images: &Images) -> refrain::Result<f64> {
    let mut runs = Vec::new();
    for rows in (0..images.len()).collect::<Vec<_>>().chunks(768) {
        let step = steps.get(rows.len())?;
        let (pixels, labels) = images.batch(rows);
        step.feed("images", &pixels)?;
        step.feed("labels", &labels)?;
        runs.push(step.replay()?);
    }
    let right = runs.iter().map(|run| run.item::<i64>("right")).sum::<refrain::Result<i64>>()?;
    Ok(100.0 * right as f64 / images.len() as f64)
}

fn run(options: &Options) -> Result<ExitCode, Box<dyn Error>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let training = Images::load(&options.directory, "train")?;
    let test = Images::load(&options.directory, "t10k")?;
    let batch = training.len().min(options.batch as usize);
    let per_epoch = training.len().div_ceil(batch);
    let updates = per_epoch as u64 * u64::from(options.epochs) / u64::from(options.accumulate);
    if options.accumulate as usize > per_epoch {
        return Err(
            format!("--accumulate {} is more than the {per_epoch} batches of an epoch", options.accumulate).into()
        );
    }

    let engine = Engine::new(Device::best()?)?;
    let pixels = training.pixels_each();
    let model = if options.cnn { Model::convolutional(pixels)? } else { Model::new(pixels) };
    engine.seed(options.seed.into())?;
    let settings = [options.epochs, options.batch, options.accumulate, options.seed].map(i64::from);
    let g = Graph::new();
    g.state("settings", DType::I64, [4], Init::values(&settings));
    let average = record_training(&g, &model, options, batch, updates);
    engine.capture(&g)?;
    let average = average.ok_or("a graph without mistakes has its average")?;
    if options.checkpoint.exists() {
        engine.load(&options.checkpoint)?;
        if let [epochs, batch, accumulate, seed] = engine.read::<i64>("settings")?[..]
            && [epochs, batch, accumulate, seed] != settings
        {
            let saved_flags = format!("--epochs {epochs} --batch {batch} --accumulate {accumulate} --seed {seed}");
            return Err(format!(
                "{} is from a run with {saved_flags}; use those, or another --checkpoint",
                options.checkpoint.display()
            )
            .into());
        }
    }
    let mut train = StepCache::new(&engine, 2, |g, &rows| _ = record_training(g, &model, options, rows, updates));
    let mut evaluate = StepCache::new(&engine, 2, |g, &rows| {
        let (logits, labels) = model.record(g, rows, Mode::Eval);
        g.output("right", logits.argmax(-1).eq(labels).sum_all());
    });

    let done = engine.read::<i64>("batches")?[0] as usize;
    writeln!(
        stdout(),
        "{} images on {}, from batch {done} of {}",
        training.len(),
        engine.device(),
        per_epoch * options.epochs as usize
    )?;
    for epoch in done / per_epoch..options.epochs as usize {
        let mut order: Vec<_> = (0..training.len()).collect();
        fastrand::Rng::with_seed(u64::from(options.seed) << 32 | epoch as u64).shuffle(&mut order);
        let mut losses = Vec::new();
        for rows in order.chunks(batch).skip(done.saturating_sub(epoch * per_epoch)) {
            if stop.load(Ordering::Relaxed) {
                engine.save(&options.checkpoint)?;
                writeln!(stdout(), "saved {}; run the same command to resume", options.checkpoint.display())?;
                return Ok(INTERRUPTED.into());
            }
            let step = train.get(rows.len())?;
            let (pixels, labels) = training.batch(rows);
            step.feed("images", &pixels)?;
            step.feed("labels", &labels)?;
            losses.push(step.replay()?);
        }
        engine.save(&options.checkpoint)?;
        let loss =
            losses.iter().map(|run| run.item::<f32>("loss")).sum::<refrain::Result<f32>>()? / losses.len() as f32;
        writeln!(
            stdout(),
            "epoch {:>2}  loss {loss:.4}  test accuracy {:.2}%",
            epoch + 1,
            accuracy(&mut evaluate, &test)?
        )?;
    }

    average.apply(&engine)?;
    writeln!(stdout(), "averaged weights: test accuracy {:.2}%", accuracy(&mut evaluate, &test)?)?;
    average.restore(&engine)?;
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}
