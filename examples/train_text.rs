//! Trains a small character-level GPT on a text file, and prints a sample.
//!
//! Three graphs share the model's weights by name: one trains, one measures the held-out loss, and
//! one samples the next character.
//!
//! ```text
//! cargo run --release --example train_text -- [FILE] [--steps N]
//! torchrun --no-python --nproc-per-node 8 target/release/examples/train_text FILE --batch 256
//! ```

#[path = "support/corpus.rs"]
mod corpus;
#[path = "models/gpt.rs"]
pub mod gpt;

use std::collections::VecDeque;
use std::error::Error;
use std::f64::consts::PI;
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressStyle};
use refrain::nn::Layer;
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Engine, Graph, Init, Precision, Reduction, Step, Target};

use self::corpus::Corpus;
use self::gpt::{Gpt, Sizes};

/// Trains a character-level GPT on the first nine tenths of a text, and tests it on the last
#[derive(Parser)]
pub struct Options {
    /// A text file in UTF-8, or in UTF-16 with a byte-order mark [default: Refrain's own sources]
    file: Option<PathBuf>,
    /// Training steps [default: 3000 on a GPU, 600 on the CPU]
    #[arg(long, value_parser = positive_count())]
    steps: Option<usize>,
    /// Sequences in a step, which the ranks share [default: 32 a rank on a GPU, 16 on the CPU]
    #[arg(long, value_parser = positive_count())]
    batch: Option<usize>,
    /// Transformer blocks [default: 4 on a GPU, 2 on the CPU]
    #[arg(long, value_parser = RangedU64ValueParser::<usize>::from(1..=1000))]
    layers: Option<usize>,
    /// The model's width, a multiple of --heads
    #[arg(long, default_value_t = 128, value_parser = positive_count())]
    width: usize,
    /// Attention heads
    #[arg(long, default_value_t = 4, value_parser = positive_count())]
    heads: usize,
    /// The characters that the model sees at once
    #[arg(long, default_value_t = 64, value_parser = positive_count())]
    context: usize,
    /// The peak learning rate
    #[arg(long, default_value_t = 3e-3)]
    lr: f64,
    /// Steps between two lines of the log [default: a tenth of --steps]
    #[arg(long, value_parser = positive_count())]
    log_every: Option<usize>,
    /// Compute each block again in the backward pass, which saves most of the memory
    #[arg(long)]
    recompute: bool,
    /// Save to this file with each line of the log, and resume from it if it exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// The characters to sample at the end
    #[arg(long, default_value_t = 400)]
    sample: usize,
    /// Decides the first weights, the batches and the sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn positive_count() -> RangedU64ValueParser<usize> {
    (1..=u64::from(u32::MAX)).into()
}

/// A linear warm-up over the first twentieth, then a cosine down to a tenth of the peak.
fn schedule(step: usize, steps: usize) -> f64 {
    let warm_up = ((step + 1) as f64 / (steps as f64 / 20.0)).min(1.0);
    warm_up * (0.55 + 0.45 * (PI * step as f64 / steps as f64).cos())
}

/// The loss of a batch of windows, in which the label of each character is the next one.
fn record_loss<'g>(g: &'g Graph, model: &Gpt, batch: usize, context: usize) -> refrain::Tensor<'g> {
    let windows = g.input("windows", DType::I64, [batch, context + 1]);
    // Padding is a label that the loss ignores, but the embedding needs a row for it.
    let logits = g.with_precision(Precision::Tf32, || model.forward(windows.slice(1, ..-1).clamp_min(0)));
    logits.cross_entropy_ignoring(windows.slice(1, 1..), corpus::PADDING)
}

pub fn record_training(g: &Graph, model: &Gpt, batch: usize, context: usize) {
    let loss = record_loss(g, model, batch, context);
    let grads = loss.param_grads().all_reduce();
    g.output("loss", loss.all_reduce(Reduction::Mean));
    g.require_finite(grads.norm());
    AdamW::new(g.scalar("lr", DType::F32)).betas(0.9, 0.95).apply(grads.clip_norm(1.0));
}

/// The mean loss over every held-out character but the first.
fn held_out_loss(evaluate: &mut Step, corpus: &Corpus, batch: usize, context: usize) -> refrain::Result<f64> {
    let mut runs = Vec::new();
    for (windows, labels) in corpus.held_out_batches(batch, context) {
        evaluate.feed("windows", &windows)?;
        runs.push((evaluate.replay()?, labels as f64));
    }
    let mut sum = 0.0;
    let mut count = 0.0;
    for (run, labels) in runs {
        sum += f64::from(run.item::<f32>("loss")?) * labels;
        count += labels;
    }
    Ok(sum / count)
}

fn sample(engine: &Engine, model: &Gpt, corpus: &Corpus, context: usize, len: usize) -> refrain::Result<String> {
    const TEMPERATURE: f64 = 0.8;
    let g = Graph::new();
    let logits = model.forward(g.input("window", DType::I64, [1, context])).select(1, -1);
    g.output("next", (logits / TEMPERATURE).softmax(-1).multinomial(1));
    let mut step = engine.capture(&g)?;

    let mut tokens = corpus.training()[..context].to_vec();
    for start in 0..len {
        step.feed("window", &tokens[start..])?;
        tokens.push(step.replay()?.item("next")?);
    }
    Ok(corpus.decode(&tokens[context..]))
}

pub fn run(options: Options, start: impl FnOnce() -> refrain::Result<Engine>) -> Result<(), Box<dyn Error>> {
    let started = Instant::now();
    let Options { width, heads, context, lr, seed, .. } = options;
    if !width.is_multiple_of(heads) {
        return Err(format!("--width {width} is not a multiple of --heads {heads}").into());
    }
    if !(lr > 0.0 && lr.is_finite()) {
        return Err(format!("--lr {lr} is not a positive number").into());
    }
    let corpus = Corpus::load(options.file.as_deref(), context)?;
    let engine = start()?;
    let rank = engine.ranks().rank();
    let world_size = engine.ranks().count();
    engine.seed(seed)?;
    let on_cpu = engine.device().target() == Target::Cpu;
    let steps = options.steps.unwrap_or(if on_cpu { 600 } else { 3000 });
    let batch = options.batch.unwrap_or(if on_cpu { 16 } else { 32 * world_size });
    let layers = options.layers.unwrap_or(if on_cpu { 2 } else { 4 });
    if !batch.is_multiple_of(world_size) {
        return Err(format!("--batch {batch} is not a multiple of the {world_size} ranks").into());
    }
    let mut model = Gpt::new(Sizes { vocab: corpus.vocab(), width, layers, heads, context }, DType::F32);
    model.recompute = options.recompute;

    let g = Graph::new();
    record_training(&g, &model, batch / world_size, context);
    let steps_done = g.state("steps", DType::I64, [], Init::Zeros);
    steps_done.set(steps_done + 1);
    // Only rank 0 touches the file, and the capture broadcasts its values to the other ranks.
    let checkpoint = options.checkpoint.filter(|_| rank == 0);
    checkpoint.iter().filter(|file| file.exists()).try_for_each(|file| engine.load(file))?;
    let mut train = engine.capture(&g)?;
    let first_step = engine.read::<i64>("steps")?[0].try_into()?;
    let parameters: usize = g.params("").iter().map(|param| param.get().numel()).sum();

    let bar = if rank == 0 {
        let hardware = if world_size == 1 { engine.device().to_string() } else { format!("{world_size} ranks") };
        writeln!(stdout(), "{corpus}\n{parameters} parameters, {steps} steps of {batch} x {context} on {hardware}")?;
        writeln!(stdout(), "built in {:.1} s", started.elapsed().as_secs_f64())?;
        ProgressBar::new(steps as u64).with_position(first_step as u64)
    } else {
        ProgressBar::hidden()
    };
    let bar = bar.with_style(ProgressStyle::with_template("{bar:40} {pos}/{len} steps, {eta} left{msg}")?);
    let log_every = options.log_every.unwrap_or(steps.div_ceil(10));
    let mut recent_runs = VecDeque::new();
    for (step, windows) in corpus.training_batches(batch, context, seed).take(steps).enumerate().skip(first_step) {
        train.set("lr", lr * schedule(step, steps))?;
        let shard_len = windows.len() / world_size;
        train.feed("windows", &windows[rank * shard_len..][..shard_len])?;
        recent_runs.push_back(train.replay()?);
        // Reading a launch from a few steps ago does not make the device wait for the host.
        if recent_runs.len() > 4
            && let Some(earlier) = recent_runs.pop_front()
        {
            bar.set_message(format!(", loss {:.3}", earlier.item::<f32>("loss")?));
        }
        bar.inc(1);
        if rank == 0
            && ((step + 1) % log_every == 0 || step + 1 == steps)
            && let Some(latest) = recent_runs.back()
        {
            let loss: f32 = latest.item("loss")?;
            bar.suspend(|| writeln!(stdout(), "step {:>5}  loss {loss:.4}", step + 1))?;
            checkpoint.iter().try_for_each(|file| engine.save(file))?;
        }
    }
    bar.finish_and_clear();
    engine.sync()?;
    if rank > 0 {
        return Ok(());
    }

    let g = Graph::new();
    let batch = batch / world_size;
    g.output("loss", record_loss(&g, &model, batch, context));
    let mut evaluate = engine.capture(&g)?;
    writeln!(stdout(), "held-out loss {:.4} nats a character", held_out_loss(&mut evaluate, &corpus, batch, context)?)?;
    if options.sample > 0 {
        writeln!(stdout(), "\n{}\n", sample(&engine, &model, &corpus, context, options.sample)?)?;
    }
    Ok(writeln!(stdout(), "done in {:.1} s", started.elapsed().as_secs_f64())?)
}

fn main() -> ExitCode {
    run(Options::parse(), Engine::from_env).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
