//! `refrain train`

mod best;
mod data;
mod epochs;
mod objective;
mod ranks;
mod summary;
mod update;
mod validation;

use std::collections::HashSet;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use refrain::{Device, Engine, Error, LoadOptions, SaveOptions};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};

use self::data::Dataset;
use self::epochs::{Evaluation, Trainer, TrainingGraphs, format_loss, steps_taken};
use self::ranks::Agreement;
use self::summary::Summary;
use crate::command::IS_QUIET;
use crate::load::LoadArgs;
use crate::values::{TensorFile, ValueArgs};
use crate::{CommandError, CommandResult, INTERRUPTED, note, output, source, user_message, warning};

/// Add a loss and an optimizer to an ONNX model, and train it
#[derive(clap::Args)]
#[command(
    mut_arg("feed", |feed| feed.help("An input, with a row for each example, from a .npy, .npz, .pb or safetensors file. FILE:KEY picks an array, and a FILE alone supplies all that it has keys for")),
    after_help = "Examples:\n  refrain train model.onnx --feed x=images.npy --labels labels.npy --save weights.safetensors\n  \
    refrain train model.onnx --feed x=x.npy --labels y.npy --loss l1 --freeze encoder. --checkpoint run.safetensors\n  \
    refrain train model.onnx --feed train.npz --labels train.npz:y --validation val.npz --save-best best.safetensors"
)]
pub struct TrainArgs {
    /// An .onnx file
    model: PathBuf,
    #[command(flatten)]
    values: ValueArgs,
    /// What the model should give, with a row for each example. FILE:KEY picks an array other than "labels"
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// Passes over the rows, each in a new order
    #[arg(long, default_value_t = 10)]
    epochs: u32,
    /// Rows in one step, which the ranks of a launcher share [default: what the model fixes, or else 32]
    #[arg(long, value_parser = crate::count_parser(u32::MAX as usize))]
    batch: Option<usize>,
    /// The share of the rows that is never trained on, and is evaluated after each epoch [default: 0.1]
    #[arg(long, value_name = "SHARE", value_parser = parse_fraction)]
    held_out: Option<f64>,
    #[command(flatten)]
    validation: validation::ValidationArgs,
    /// Leave the variables whose names start with this as they are
    #[arg(long, value_name = "PREFIX")]
    freeze: Vec<String>,
    /// Train this tensor, even if it is taken for a constant or --freeze matches it
    #[arg(long, value_name = "NAME")]
    unfreeze: Vec<String>,
    /// Decides the held-out rows, the order of the others, and dropout
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    weights: LoadArgs,
    /// Write the weights as safetensors, at the end or on Ctrl-C
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    best: best::BestArgs,
    /// Write the whole run after each epoch and on Ctrl-C, and resume from it if it exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Write the training step as a .rfn file, for dump, profile and check
    #[arg(long, value_name = "FILE")]
    graph: Option<PathBuf>,
    /// Keep that graph's long lists of values in a safetensors file beside it
    #[arg(long, requires = "graph")]
    values_beside: bool,
    /// Print one JSON object an epoch
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loss_args: objective::LossArgs,
    #[command(flatten)]
    optimizer_args: update::OptimizerArgs,
}

fn parse_fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|x| (0.0..1.0).contains(x)).ok_or("expected a number from 0 to below 1")
}

impl TrainArgs {
    pub fn run(&self, out: &mut impl Write) -> CommandResult {
        if !source::is_onnx(&self.model) {
            return Err(CommandError::Misuse(
                "train takes an .onnx file; `refrain run` replays a recorded step".to_owned(),
            ));
        }
        let ranks = ranks::of_launcher()?;
        let (is_first, rank_count) = ranks.as_ref().map_or((true, 1), |ranks| (ranks.rank() == 0, ranks.count()));
        IS_QUIET.store(!is_first, Ordering::Relaxed);
        // The saved weights and `--checkpoint` may overwrite the weights of `--load`, but `--graph` may not.
        let labels = self.labels.as_deref().map(TensorFile::new);
        let data_files = self.values.files().chain(self.validation.files()).chain(labels.iter().map(|file| file.path));
        let input_files: Vec<_> = data_files.chain([&*self.model]).collect();
        output::expect_writable(&[&self.save, &self.best.save_best, &self.checkpoint, &self.graph], &input_files)?;
        output::expect_writable(&[&self.graph], &self.weights.files())?;
        // A run's own checkpoint may lie in the folder of `--load`.
        let new_checkpoint = self.checkpoint.iter().filter(|file| !epochs::is_checkpoint(file));
        let new_files = [&self.save, &self.best.save_best].into_iter().flatten();
        new_files.chain(new_checkpoint).try_for_each(|file| self.weights.expect_no_part(file))?;

        let (mut model, open) = source::model(&self.model, &self.values)?;
        for prefix in &self.freeze {
            model = model.freeze(prefix).map_err(|error| CommandError::Misuse(user_message(&error)))?;
        }
        for name in &self.unfreeze {
            model = model.unfreeze(name).map_err(|error| CommandError::Misuse(user_message(&error)))?;
        }
        model.training_warnings().into_iter().for_each(warning);
        if model.has_folded_weights() {
            let effect = "so they train differently and do not load back into PyTorch; export with `optimize=False`";
            warning(format!("the exporter has merged or renamed weights, {effect}"));
        }
        let names: Arc<HashSet<_>> = Arc::new(model.variables().iter().map(|port| port.name().to_owned()).collect());
        let is_weight = move |name: &str| names.contains(name);
        let (model, mut data) = Dataset::new(model, open, labels.map(|file| file.load("labels")).transpose()?)?;
        let held_out = self.held_out.or(self.validation.is_given().then_some(0.0));
        let split = data.split(self.batch, held_out, self.seed, rank_count)?;
        let objective = self.loss_args.objective(model.clone(), &mut data, split.share())?;
        let validation = self.validation.read(&data, self.labels.as_deref(), &objective)?;
        let validation = validation.as_ref();
        let trainer = Trainer { objective: &objective, data: &data, split: &split, validation, seed: self.seed };
        let weights = SaveOptions::new().only(is_weight.clone());
        let mut best = self.best.keeper(&trainer, weights.clone())?.filter(|_| is_first);
        let graphs = trainer.record(&self.optimizer_args)?;
        let summary = Summary::new(&model, &graphs, &self.freeze);
        let TrainingGraphs { step: graph, finite_check, .. } = graphs;
        if let Some(file) = self.graph.as_ref().filter(|_| is_first) {
            if self.values_beside { graph.save_with_values_beside(file) } else { graph.save(file) }?;
        }

        let engine = match ranks {
            Some(ranks) => Engine::with_ranks(ranks.device()?, ranks)?,
            None => Engine::new(Device::best()?)?,
        };
        engine.seed(self.seed)?;
        let mut step = engine.capture(&graph)?;
        let mut finite_check = engine.capture(&finite_check)?;
        if let Some(checkpoint) = self.checkpoint.as_ref().filter(|file| file.exists()) {
            trainer.resume(&engine, &graph, &model.constants(), checkpoint)?;
            best.iter_mut().try_for_each(|best| best.resume(&trainer, &engine))?;
        } else {
            self.weights.load(&engine, &graph, LoadOptions::new().only(is_weight.clone()))?;
            self.weights.report(&engine)?;
        }
        let steps_done = steps_taken(&engine)?;
        let mut agreement = Agreement::new(&engine)?;
        agreement.expect_same_start(steps_done)?;
        let batches = split.batches();
        let is_saved = self.save.is_some() || self.checkpoint.is_some() || self.best.save_best.is_some();
        let rows = split.training.len();
        let held_rows = trainer.held_out().1.len();
        let device = if rank_count > 1 { format!("{rank_count} ranks") } else { engine.device().to_string() };
        note(format!(
            "training {} parameters on {device}: {rows} rows in batches of {}, and {held_rows} held out",
            summary.param_count, split.batch
        ));
        summary.print();
        note(format!("the loss is {}", objective.describe()));
        let total_steps = batches as u64 * u64::from(self.epochs);
        if steps_done as u64 >= total_steps.max(1) {
            note(format!("the checkpoint is at step {steps_done} already; more --epochs would go on from there"));
        } else if steps_done > 0 {
            let load_note = if self.weights.is_given() { ", so --load is not read" } else { "" };
            note(format!("resuming after step {steps_done} of {total_steps}{load_note}"));
        }
        let stop = &agreement.is_interrupted;
        for signal in [SIGINT, SIGTERM].into_iter().filter(|_| is_saved) {
            // A second signal exits at once, without waiting for the save.
            signal_hook::flag::register_conditional_shutdown(signal, INTERRUPTED.into(), stop.clone())?;
            signal_hook::flag::register(signal, stop.clone())?;
        }
        if !is_saved && total_steps > 0 {
            note("the weights will not be kept; --save FILE writes them");
        }

        let mut evaluate = trainer.evaluator(&engine);
        let mut result = Ok(());
        for epoch in steps_done / batches..self.epochs as usize {
            let loss = trainer.epoch(&engine, &mut step, self.optimizer_args.schedule(total_steps), &mut agreement)?;
            finite_check.replay()?.wait().map_err(|error| match error {
                Error::NotFinite { .. } => {
                    CommandError::Failed(format!("after epoch {}, a weight is not finite; try a lower --lr", epoch + 1))
                }
                other => other.into(),
            })?;
            match loss {
                Some(_) if !is_first => continue,
                // A launcher ends all ranks once one fails, and rank 0 has yet to save.
                None if !is_first => break,
                _ => {}
            }
            let held_out = if loss.is_some() { evaluate()? } else { None };
            // This comes before the checkpoint, so a run that is killed between the two repeats the epoch.
            let offered = best.as_mut().zip(held_out.as_ref());
            let is_best = offered.map(|(best, evaluation)| best.offer(&engine, epoch + 1, evaluation)).transpose()?;
            self.checkpoint.iter().try_for_each(|file| epochs::save_checkpoint(&engine, &graph, file))?;
            let Some(loss) = loss else {
                self.checkpoint.iter().for_each(|_| note("stopped; the same command resumes from the checkpoint"));
                result = Err(CommandError::Interrupted);
                break;
            };
            match self.print(epoch + 1, loss, held_out, is_best, out) {
                // `refrain train --save .. | head` still has to finish its run.
                Err(CommandError::BrokenPipe) if is_saved => {}
                printed => printed?,
            }
        }
        self.save.iter().filter(|_| is_first).try_for_each(|file| engine.save_with(file, &weights))?;
        best.iter().for_each(best::BestEpoch::report);
        result
    }

    /// `is_best` is `None` without `--save-best`.
    fn print(
        &self,
        epoch: usize,
        loss: f64,
        held_out: Option<Evaluation>,
        is_best: Option<bool>,
        out: &mut impl Write,
    ) -> CommandResult {
        if self.json {
            let held_out =
                held_out.map(|evaluation| json!({ "loss": evaluation.loss, "accuracy": evaluation.accuracy }));
            let mut object = json!({ "epoch": epoch, "loss": loss, "held_out": held_out });
            is_best.into_iter().for_each(|is_best| object["best"] = is_best.into());
            return Ok(writeln!(out, "{object}")?);
        }
        let held_out = held_out.map_or(String::new(), |evaluation| format!("  {evaluation}"));
        let mark = if is_best == Some(true) { "  best" } else { "" };
        Ok(writeln!(out, "epoch {epoch}  loss {}{held_out}{mark}", format_loss(loss))?)
    }
}
