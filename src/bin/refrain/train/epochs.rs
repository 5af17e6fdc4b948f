//! The training step, and passes of it over the data.
//!
//! All that decides the rest of a run is a variable, so a resumed run has the bits of an unbroken one.

use std::collections::{HashSet, VecDeque};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressStyle};
use refrain::optim::Schedule;
use refrain::{DType, Engine, Error, Graph, HostTensor, Init, Mode, Step, StepCache};

use super::data::{Data, Split};
use super::objective::Objective;
use super::update::{RATE, Update};
use crate::{Failure, Outcome, message};

/// The steps so far.
const STEPS: &str = "train.steps";
/// The sum of the epoch's losses so far.
const LOSS_SUM: &str = "train.loss_sum";
/// The rows, the held-out rows, the batch and the seed, which decide what each step is fed.
const ORDER: &str = "train.order";
/// Launches that may be ahead of the one that the bar shows.
const IN_FLIGHT: usize = 3;

pub struct Task<'a> {
    pub objective: &'a Objective,
    pub data: &'a Data,
    pub split: &'a Split,
    pub seed: u64,
}

pub struct Recording {
    pub step: Graph,
    /// It fails unless the trained weights are finite. No loss shows that for the last update.
    pub audit: Graph,
    /// The number of those.
    pub count: usize,
}

/// The mean loss on the held-out rows, and a classifier's share of right answers.
pub struct Evaluation {
    pub loss: f64,
    pub accuracy: Option<f64>,
}

pub fn steps_taken(engine: &Engine) -> Outcome<usize> {
    usize::try_from(engine.read::<i64>(STEPS)?[0]).map_err(|_| Failure::Failed(format!("{STEPS:?} is negative")))
}

impl Task<'_> {
    fn order(&self) -> [i64; 4] {
        [self.data.rows as i64, self.split.held_out.len() as i64, self.split.batch as i64, self.seed as i64]
    }

    pub fn record(&self, update: &Update) -> Outcome<Recording> {
        let g = Graph::new();
        let audit = Graph::new();
        let loss = self.objective.record(&g, self.data, self.split.batch, Mode::Train).loss;
        g.require_finite(loss);
        g.output("loss", loss);
        g.check()?;
        let params = update.record(loss)?;
        let count = params.iter().map(|param| param.get().numel()).sum();
        for param in params {
            audit.require_finite(audit.param(param.name(), param.dtype(), param.shape(), Init::Zeros).get());
        }
        let steps = g.state(STEPS, DType::I64, [], Init::Zeros);
        let sum = g.state(LOSS_SUM, DType::F64, [], Init::Zeros);
        steps.set(steps + 1);
        sum.set(sum + loss.cast(DType::F64));
        g.state(ORDER, DType::I64, [4], Init::values(&self.order()));
        Ok(Recording { step: g, audit, count })
    }

    /// Loads a checkpoint that has just the variables of `step`.
    pub fn resume(&self, engine: &Engine, step: &Graph, checkpoint: &Path) -> Outcome {
        let own: HashSet<_> = step.variables().iter().map(|port| port.name().to_owned()).collect();
        let is_foreign = |key: &str| !own.contains(key) && !key.starts_with("refrain.");
        let stored = HostTensor::load_some(checkpoint, |key| key == ORDER || is_foreign(key))?;
        let file = checkpoint.display();
        let misfit =
            |cause: String| Failure::Misuse(format!("{cause}; resume with the same model, --optimizer and --freeze"));
        match stored.get(ORDER).map(HostTensor::to_vec::<i64>).transpose()?.as_deref() {
            Some(order) if *order == self.order() => match stored.keys().find(|key| is_foreign(key)) {
                Some(key) => Err(misfit(format!("{file} holds {key:?}, which this run lacks"))),
                None => engine.load(checkpoint).map_err(|error| match error {
                    Error::CheckpointMismatch { .. } => misfit(message(&error)),
                    other => other.into(),
                }),
            },
            Some(&[rows, held, batch, seed]) => Err(Failure::Misuse(format!(
                "{file} is from a run on {rows} rows with {held} held out, --batch {batch} and --seed {}; \
                use those, or start another --checkpoint with --load {file}",
                seed as u64
            ))),
            _ => Err(Failure::Misuse(format!("{file} is no checkpoint of `refrain train`; --load takes weights"))),
        }
    }

    /// Takes the remaining steps of the current epoch. It gives their mean loss, or `None` if it was stopped.
    pub fn epoch(
        &self,
        engine: &Engine,
        step: &mut Step,
        schedule: Schedule,
        stop: &AtomicBool,
    ) -> Outcome<Option<f64>> {
        let taken = steps_taken(engine)?;
        let batches = self.split.batches();
        let mut runs = VecDeque::new();
        let epoch = taken / batches;
        let first = taken % batches;
        let style = ProgressStyle::with_template("epoch {prefix} {wide_bar} {pos}/{len} {msg} {eta} left");
        let bar = ProgressBar::new(batches as u64).with_style(style.unwrap_or(ProgressStyle::default_bar()));
        let bar = bar.with_prefix((epoch + 1).to_string()).with_position(first as u64);
        let order = self.split.order(epoch);
        let mut replay = || {
            for (number, rows) in (taken as u64..).zip(order.chunks_exact(self.split.batch).skip(first)) {
                if stop.load(Ordering::Relaxed) {
                    return engine.sync().map(|()| false);
                }
                step.set(RATE, schedule.at(number))?;
                self.data.feed(step, rows)?;
                runs.push_back(step.replay()?);
                if let Some(run) = (runs.len() > IN_FLIGHT && !bar.is_hidden()).then(|| runs.pop_front()).flatten() {
                    bar.inc(1);
                    // A new message is drawn at once.
                    if bar.position().is_multiple_of(batches.div_ceil(200) as u64) {
                        bar.set_message(format!("loss {:.4},", run.tensor("loss")?.to_vec::<f64>()?[0]));
                    }
                }
                runs.truncate(IN_FLIGHT);
            }
            engine.sync().map(|()| true)
        };
        let replayed = replay();
        bar.finish_and_clear();
        if !replayed.map_err(|error| self.explain(engine, error))? {
            return Ok(None);
        }
        let sum = engine.read::<f64>(LOSS_SUM)?[0];
        engine.write(LOSS_SUM, &[0.0])?;
        Ok(Some(sum / batches as f64))
    }

    fn explain(&self, engine: &Engine, error: Error) -> Failure {
        let (Ok(taken), batches) = (steps_taken(engine), self.split.batches()) else { return error.into() };
        let cause = match error {
            Error::NotFinite { .. } => {
                let order = self.split.order(taken / batches);
                let batch = self.split.batch;
                format!("the loss is not finite; {}", self.data.suspicion(&order[taken % batches * batch..][..batch]))
            }
            other => message(&other),
        };
        Failure::Failed(format!("in batch {} of epoch {}, {cause}", taken % batches + 1, taken / batches + 1))
    }

    /// What evaluates the model as it then is, unless no rows are held out.
    pub fn evaluator(&self, engine: &Engine) -> impl FnMut() -> Outcome<Option<Evaluation>> {
        let mut steps = StepCache::new(engine, 2, |g, &rows| {
            let score = self.objective.record(g, self.data, rows, Mode::Eval);
            let parts = [
                score.count,
                score.count.gt(0).if_else(score.loss.cast(DType::F64) * score.count.cast(DType::F64), 0),
                score.right.unwrap_or(score.count),
            ];
            g.output("sums", g.stack(&parts.map(|part| part.cast(DType::F64)), 0));
        });
        move || {
            let mut runs = Vec::new();
            let mut sums = [0.0; 3];
            for rows in self.split.held_out.chunks(self.split.batch) {
                let step = steps.get(rows.len())?;
                self.data.feed(step, rows)?;
                runs.push(step.replay()?);
            }
            for run in &runs {
                sums.iter_mut().zip(run.vec::<f64>("sums")?).for_each(|(sum, part)| *sum += part);
            }
            let [count, loss, right] = sums;
            if !loss.is_finite() {
                let suspicion = self.data.suspicion(&self.split.held_out);
                return Err(Failure::Failed(format!("the held-out loss is not finite; {suspicion}")));
            }
            let accuracy = self.objective.is_classifier().then_some(right / count);
            Ok((count > 0.0).then_some(Evaluation { loss: loss / count, accuracy }))
        }
    }
}
