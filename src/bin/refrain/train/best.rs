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
        let file = self.file.display();
        let evaluation = if self.file.exists() {
            let evaluate_file = || {
                let own = Engine::new(engine.device().clone())?;
                own.load_files(&[&self.file], &LoadOptions::new())?;
                trainer.evaluator(&own)()
            };
            evaluate_file().map_err(|error| match error {
                CommandError::Failed(cause) => {
                    CommandError::Failed(format!("a resumed run has to evaluate {file} of --save-best, but {cause}"))
                }
                other => other,
            })?
        } else {
            note(format!("{file} does not exist, so the checkpoint's weights are the best so far"));
            engine.save_with(&self.file, &self.weights)?;
            trainer.evaluator(engine)()?
        };
        let Some(evaluation) = evaluation else { return Ok(()) };
        self.score = Some(self.score_of(&evaluation));
        self.contents = format!("weights from before the run resumed, with {evaluation}");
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
