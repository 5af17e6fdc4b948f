//! Keeps the weights of the epoch that does best on the held-out rows.
//!
//! The file is the only record of that epoch. A resumed run evaluates it again, so its score holds for that run's rows.

use std::path::PathBuf;

use refrain::{Engine, LoadOptions, SaveOptions};

use super::epochs::{Evaluation, Trainer};
use crate::{CommandError, CommandResult, note};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Metric {
    /// The lowest held-out loss
    Loss,
    /// The highest held-out accuracy, and then the lowest loss
    Accuracy,
}

#[derive(clap::Args)]
pub struct BestArgs {
    /// Write the weights as safetensors after each epoch that is the best so far on the held-out rows
    #[arg(long, value_name = "FILE")]
    pub save_best: Option<PathBuf>,
    /// What makes an epoch the best
    #[arg(long, value_enum, default_value = "loss", requires = "save_best")]
    best_by: Metric,
}

pub struct BestEpoch {
    file: PathBuf,
    metric: Metric,
    weights: SaveOptions,
    /// Lower is better.
    score: Option<[f64; 2]>,
    /// What the file holds, in words.
    contents: String,
}

impl BestArgs {
    /// `None` without `--save-best`. `weights` chooses what is saved.
    pub fn keeper(&self, trainer: &Trainer<'_>, weights: SaveOptions) -> CommandResult<Option<BestEpoch>> {
        let Some(file) = self.save_best.clone() else { return Ok(None) };
        if trainer.held_out().1.is_empty() {
            return Err(CommandError::Misuse("--save-best needs --held-out rows or --validation".to_owned()));
        }
        if self.best_by == Metric::Accuracy && !trainer.objective.is_classifier() {
            let loss = trainer.objective.describe();
            return Err(CommandError::Misuse(format!("--best-by accuracy needs a classifier, but the loss is {loss}")));
        }
        Ok(Some(BestEpoch { file, metric: self.best_by, weights, score: None, contents: String::new() }))
    }
}

impl BestEpoch {
    /// Finds the score to beat for a run that `engine` has resumed.
    pub fn resume(&mut self, trainer: &Trainer<'_>, engine: &Engine) -> CommandResult {
        let contents = "the weights of an earlier epoch than this command ran";
        let is_saved = self.file.exists();
        let own = Engine::new(engine.device().clone())?;
        if is_saved {
            own.load_files(&[&self.file], &LoadOptions::new())?;
        }
        let Some(evaluation) = trainer.evaluator(if is_saved { &own } else { engine })()? else { return Ok(()) };
        if !is_saved {
            note(format!("{} does not exist, so the checkpoint's weights are the best so far", self.file.display()));
            engine.save_with(&self.file, &self.weights)?;
        }
        self.score = Some(self.score_of(&evaluation));
        self.contents = format!("{contents}, with {evaluation}");
        Ok(())
    }

    /// Saves the weights if `epoch` is the best so far, and returns whether it is.
    pub fn offer(&mut self, engine: &Engine, epoch: usize, evaluation: &Evaluation) -> CommandResult<bool> {
        let score = self.score_of(evaluation);
        let is_best = self.score.is_none_or(|best| score < best);
        if is_best {
            engine.save_with(&self.file, &self.weights)?;
            self.score = Some(score);
            self.contents = format!("the weights of epoch {epoch}, with {evaluation}");
        }
        Ok(is_best)
    }

    pub fn report(&self) {
        match self.score {
            Some(_) => note(format!("{} has {}", self.file.display(), self.contents)),
            None => note(format!("no epoch was evaluated, so {} is not written", self.file.display())),
        }
    }

    fn score_of(&self, evaluation: &Evaluation) -> [f64; 2] {
        let accuracy = evaluation.accuracy.filter(|_| self.metric == Metric::Accuracy);
        [-accuracy.unwrap_or(0.0), evaluation.loss]
    }
}
