//! `refrain train`

mod data;
mod epochs;
mod objective;
mod update;

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use refrain::{Device, Engine, Error, HostTensor, LoadOptions, SaveOptions};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};

use self::data::Data;
use self::epochs::{Evaluation, Recording, Task, steps_taken};
use crate::values::{Given, Values};
use crate::{Failure, INTERRUPTED, Outcome, message, note, output, source};

/// Add a loss and an optimizer to an ONNX model, and train it
#[derive(clap::Args)]
#[command(
    mut_arg("feed", |feed| feed.help("An input, with a row for each example, from a .npy, .pb or safetensors file")),
    after_help = "Examples:\n  refrain train model.onnx --feed x=images.npy --labels labels.npy --save weights.safetensors\n  \
    refrain train model.onnx --feed x=x.npy --labels y.npy --loss l1 --freeze encoder. --checkpoint run.safetensors"
)]
pub struct Train {
    /// An .onnx file
    model: PathBuf,
    #[command(flatten)]
    values: Values,
    /// What the model should give, with a row for each example
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// Passes over the rows, each in a new order
    #[arg(long, default_value_t = 10)]
    epochs: u32,
    /// Rows in one step [default: what the model fixes, or else 32]
    #[arg(long, value_parser = crate::count(u32::MAX as usize))]
    batch: Option<usize>,
    /// The share of the rows that is never trained on, and is evaluated after each epoch [default: 0.1]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    held_out: Option<f64>,
    /// Leave the variables whose names start with this as they are
    #[arg(long, value_name = "PREFIX")]
    freeze: Vec<String>,
    /// Decides the held-out rows, the order of the others, and dropout
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Start from these weights, in place of the model's own
    #[arg(long, value_name = "FILE")]
    load: Option<PathBuf>,
    /// Keep the model's own values for the weights that the file of --load lacks
    #[arg(long, requires = "load")]
    allow_missing: bool,
    /// Write the weights as safetensors, at the end or on Ctrl-C
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Write the whole run after each epoch and on Ctrl-C, and resume from it if it exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Write the training step as a .rfn file, for dump, profile and check
    #[arg(long, value_name = "FILE")]
    graph: Option<PathBuf>,
    /// Print one JSON object an epoch
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: objective::Choice,
    #[command(flatten)]
    update: update::Update,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|x| (0.0..1.0).contains(x)).ok_or("expected a number from 0 to below 1")
}

impl Train {
    pub fn run(&self, out: &mut impl Write) -> Outcome {
        if !source::is_onnx(&self.model) {
            return Err(Failure::Misuse("train takes an .onnx file; `refrain run` replays a recorded step".to_owned()));
        }
        // A run may save over the weights that it started from.
        let read: Vec<_> = self.values.files().chain([&*self.model]).chain(self.labels.as_deref()).collect();
        output::expect_writable(&[&self.save, &self.checkpoint, &self.graph], &read)?;
        output::expect_writable(&[&self.graph], &Vec::from_iter(self.load.as_deref()))?;

        let (mut model, open) = source::model(&self.model, &self.values)?;
        for prefix in &self.freeze {
            model = model.freeze(prefix).map_err(|error| Failure::Misuse(message(&error)))?;
        }
        if model.has_folded_weights() {
            let effect = "so they train differently and do not load back into PyTorch; export with `optimize=False`";
            _ = writeln!(std::io::stderr(), "warning: the exporter has merged or renamed weights, {effect}");
        }
        let names: Arc<HashSet<_>> = Arc::new(model.variables().iter().map(|port| port.name().to_owned()).collect());
        let is_weight = move |name: &str| names.contains(name);
        let (model, mut data) = Data::new(model, open, self.labels()?)?;
        let split = data.split(self.batch, self.held_out, self.seed)?;
        let objective = self.choice.objective(model, &mut data, split.batch)?;
        let task = Task { objective: &objective, data: &data, split: &split, seed: self.seed };
        let Recording { step: graph, audit, count } = task.record(&self.update)?;
        self.graph.iter().try_for_each(|file| graph.save(file))?;

        let engine = Engine::new(Device::best()?)?;
        engine.seed(self.seed)?;
        let mut step = engine.capture(&graph)?;
        let mut audit = engine.capture(&audit)?;
        match (self.checkpoint.as_ref().filter(|file| file.exists()), &self.load) {
            (Some(checkpoint), _) => task.resume(&engine, &graph, checkpoint)?,
            (None, Some(weights)) => self.start_from(weights, &engine, LoadOptions::new().only(is_weight.clone()))?,
            (None, None) => {}
        }
        let taken = steps_taken(&engine)?;
        let batches = split.batches();
        let is_kept = self.save.is_some() || self.checkpoint.is_some();
        let rows = split.training.len();
        let held = split.held_out.len();
        let device = engine.device();
        note(format!(
            "training {count} parameters on {device}: {rows} rows in batches of {}, and {held} held out",
            split.batch
        ));
        let total = batches as u64 * u64::from(self.epochs);
        if taken as u64 >= total.max(1) {
            note(format!("the checkpoint is at step {taken} already; more --epochs would go on from there"));
        } else if taken > 0 {
            let unread = if self.load.is_some() { ", so --load is not read" } else { "" };
            note(format!("resuming after step {taken} of {total}{unread}"));
        }
        let stop = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM].into_iter().filter(|_| is_kept) {
            // A second signal does not wait for the save.
            signal_hook::flag::register_conditional_shutdown(signal, INTERRUPTED.into(), stop.clone())?;
            signal_hook::flag::register(signal, stop.clone())?;
        }
        if !is_kept && total > 0 {
            note("the weights will not be kept; --save FILE writes them");
        }

        let mut evaluate = task.evaluator(&engine);
        let mut ended = Ok(());
        for epoch in taken / batches..self.epochs as usize {
            let loss = task.epoch(&engine, &mut step, self.update.schedule(total), &stop)?;
            audit.replay()?.wait().map_err(|error| match error {
                Error::NotFinite { .. } => {
                    Failure::Failed(format!("after epoch {}, a weight is not finite; try a lower --lr", epoch + 1))
                }
                other => other.into(),
            })?;
            let held_out = if loss.is_some() { evaluate()? } else { None };
            self.checkpoint.iter().try_for_each(|file| engine.save(file))?;
            let Some(loss) = loss else {
                self.checkpoint.iter().for_each(|_| note("stopped; the same command resumes from the checkpoint"));
                ended = Err(Failure::Interrupted);
                break;
            };
            match self.print(epoch + 1, loss, held_out, out) {
                // `refrain train --save .. | head` still has to finish its run.
                Err(Failure::Unread) if is_kept => {}
                printed => printed?,
            }
        }
        self.save.iter().try_for_each(|file| engine.save_with(file, &SaveOptions::new().only(is_weight.clone())))?;
        ended
    }

    fn start_from(&self, weights: &Path, engine: &Engine, options: LoadOptions) -> Outcome {
        let options = if self.allow_missing { options.allow_missing() } else { options };
        engine.load_with(weights, &options.convert_floats()).map_err(|error| match &error {
            // Floats are converted already, so an option could only help with a missing key.
            Error::CheckpointMismatch { advice: Some(_), .. } => {
                Failure::Failed(format!("{}; --allow-missing keeps the model's own values", message(&error)))
            }
            _ => error.into(),
        })
    }

    fn labels(&self) -> Outcome<Option<Given>> {
        let Some(file) = &self.labels else { return Ok(None) };
        let name = "labels".to_owned();
        let tensor = HostTensor::load(file, "labels")?;
        Ok(Some(Given { name, tensor, file: Some(file.display().to_string()) }))
    }

    fn print(&self, epoch: usize, loss: f64, held_out: Option<Evaluation>, out: &mut impl Write) -> Outcome {
        if self.json {
            let held_out = held_out.map(|own| json!({ "loss": own.loss, "accuracy": own.accuracy }));
            return Ok(writeln!(out, "{}", json!({ "epoch": epoch, "loss": loss, "held_out": held_out }))?);
        }
        let number =
            |x: f64| if x == 0.0 || (1e-3..1e6).contains(&x.abs()) { format!("{x:.4}") } else { format!("{x:.3e}") };
        let mut line = format!("epoch {epoch}  loss {}", number(loss));
        if let Some(Evaluation { loss, accuracy }) = held_out {
            line += &format!("  held-out loss {}", number(loss));
            line.extend(accuracy.map(|share| format!("  accuracy {:.2}%", 100.0 * share)));
        }
        Ok(writeln!(out, "{line}")?)
    }
}
