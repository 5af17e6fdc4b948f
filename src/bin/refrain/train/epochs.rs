//! Records the training step, and runs epochs of it.
//!
//! Everything that determines the rest of a run is a variable, so a resumed run is bit-identical to an uninterrupted
//! one.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::fmt;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use refrain::optim::Schedule;
use refrain::{
    DType, Diagnosis, Engine, Error, Graph, HostTensor, Init, LoadOptions, Mode, Port, Reduction, SaveOptions, Step,
    StepCache,
};

use super::data::{DataSplit, Dataset};
use super::objective::{BatchMetrics, Objective};
use super::ranks::{self, Agreement};
use super::update::{GRADIENT_CHECK, LEARNING_RATE, OptimizerArgs};
use crate::load::variable_names;
use crate::{CommandError, CommandResult, note, short_list, user_message};

/// The variable that counts the steps so far.
const STEPS: &str = "train.steps";
/// The variable that sums the current epoch's losses.
const LOSS_SUM: &str = "train.loss_sum";
/// The variable that holds the numbers of rows and held-out rows, the batch size and the seed. Together they determine
/// what each step is fed.
const ORDER: &str = "train.order";
/// How many launches may be queued ahead of the one that the progress bar shows.
const MAX_IN_FLIGHT: usize = 3;

pub struct Trainer<'a> {
    pub objective: &'a Objective,
    pub data: &'a Dataset,
    pub split: &'a DataSplit,
    /// The rows to evaluate on, if they are not a part of `data`.
    pub validation: Option<&'a Dataset>,
    pub seed: u64,
}

pub struct TrainingGraphs {
    pub step: Graph,
    /// A graph that fails unless the trained weights are finite. No later loss would reveal a bad last update.
    pub finite_check: Graph,
    /// The parameters that the step updates.
    pub trained: HashSet<String>,
    /// The parameters that are not frozen, but that the loss does not depend on.
    pub unreached: Vec<String>,
}

/// The mean loss on the held-out rows, and the accuracy if the model is a classifier.
pub struct Evaluation {
    pub loss: f64,
    pub accuracy: Option<f64>,
}

impl fmt::Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "held-out loss {}", format_loss(self.loss))?;
        self.accuracy.iter().try_for_each(|fraction| write!(f, "  accuracy {:.2}%", 100.0 * fraction))
    }
}

pub fn format_loss(loss: f64) -> String {
    if loss == 0.0 || (1e-3..1e6).contains(&loss.abs()) { format!("{loss:.4}") } else { format!("{loss:.3e}") }
}

pub fn steps_taken(engine: &Engine) -> CommandResult<usize> {
    usize::try_from(engine.read::<i64>(STEPS)?[0]).map_err(|_| CommandError::Failed(format!("{STEPS:?} is negative")))
}

pub fn is_checkpoint(file: &Path) -> bool {
    HostTensor::load_some(file, |key| key == ORDER).is_ok_and(|stored| !stored.is_empty())
}

/// Saves the variables of `step`, without the tensors of `--load` that none of them has taken.
pub fn save_checkpoint(engine: &Engine, step: &Graph, file: &Path) -> refrain::Result<()> {
    let names = variable_names(step);
    engine.save_with(file, &SaveOptions::new().only(move |name| names.contains(name) || name.starts_with("refrain.")))
}

/// A diagnosis without its source line if that is in this program, as the line of a loss is.
fn describe(diagnosis: &Diagnosis) -> String {
    let text = diagnosis.to_string();
    let is_own_line = diagnosis.site().file().starts_with(file!().trim_end_matches("epochs.rs"));
    if is_own_line { text.replace(&format!(" at {}", diagnosis.site()), "") } else { text }
}

impl Trainer<'_> {
    fn order_settings(&self) -> [i64; 4] {
        [self.data.rows as i64, self.split.held_out.len() as i64, self.split.batch as i64, self.seed as i64]
    }

    /// The data that is evaluated, and which of its rows.
    pub fn held_out(&self) -> (&Dataset, Vec<usize>) {
        self.validation
            .map_or_else(|| (self.data, self.split.held_out.clone()), |data| (data, (0..data.rows).collect()))
    }

    pub fn record(&self, optimizer_args: &OptimizerArgs) -> CommandResult<TrainingGraphs> {
        let g = Graph::new();
        let finite_check = Graph::new();
        let ranks = self.split.ranks;
        let BatchMetrics { loss: own, count, .. } =
            self.objective.record(&g, self.data, self.split.share(), Mode::Train);
        g.require_finite(own);
        let own = if ranks > 1 { ranks::weighted(own, count, ranks) } else { own };
        let loss = if ranks > 1 { own.all_reduce(Reduction::Mean) } else { own };
        g.output("loss", loss);
        g.check()?;
        let params = optimizer_args.record(own, ranks)?;
        let trained: HashSet<_> = params.iter().map(|param| param.name().to_string()).collect();
        let unreached =
            g.params("").iter().map(|param| param.name().to_string()).filter(|name| !trained.contains(name)).collect();
        for param in params {
            finite_check
                .require_finite(finite_check.param(param.name(), param.dtype(), param.shape(), Init::Zeros).get());
        }
        let steps = g.state(STEPS, DType::I64, [], Init::Zeros);
        let sum = g.state(LOSS_SUM, DType::F64, [], Init::Zeros);
        steps.set(steps + 1);
        sum.set(sum + loss.cast(DType::F64));
        g.state(ORDER, DType::I64, [4], Init::values(&self.order_settings()));
        Ok(TrainingGraphs { step: g, finite_check, trained, unreached })
    }

    /// Loads a checkpoint, which must come from the same run and hold exactly the variables of `step`. It may also hold
    /// an optimizer's state for `constants`, if its run trained those, and other names of tied weights.
    pub fn resume(&self, engine: &Engine, step: &Graph, constants: &[Port], checkpoint: &Path) -> CommandResult {
        let expected = variable_names(step);
        let constants: HashSet<_> = constants.iter().map(Port::name).collect();
        let is_extra = |key: &str| !expected.contains(key) && !key.starts_with("refrain.");
        // An optimizer's state is named `optimizer.variable.part`.
        let constant_of = |key: &str| constants.get(key.split_once('.')?.1.rsplit_once('.')?.0).copied();
        let is_foreign = |key: &str| is_extra(key) && constant_of(key).is_none();
        let stored = HostTensor::load_some(checkpoint, |key| key == ORDER || is_extra(key))?;
        let once_trained: BTreeSet<_> = stored.keys().filter_map(|key| constant_of(key)).collect();
        if !once_trained.is_empty() {
            let names = short_list(once_trained.iter().map(|name| format!("{name:?}")));
            note(format!(
                "the checkpoint's run trained {names}, which keep its values from here on; --unfreeze NAME trains one"
            ));
        }
        let dropped: HashSet<_> = stored.keys().filter(|key| is_extra(key)).cloned().collect();
        let is_kept = move |name: &str| !dropped.contains(name);
        let file = checkpoint.display();
        let mismatch = |cause: String| {
            CommandError::Misuse(format!("{cause}; resume with the same model, --optimizer, --freeze and --unfreeze"))
        };
        let load = |options: LoadOptions| {
            engine.load_files(&[checkpoint], &options.only(is_kept.clone())).map_err(|error| match error {
                Error::CheckpointMismatch { .. } => mismatch(user_message(&error)),
                other => other.into(),
            })
        };
        match stored.get(ORDER).map(HostTensor::to_vec::<i64>).transpose()?.as_deref() {
            Some(order) if *order == self.order_settings() => {
                if stored.keys().any(|key| is_foreign(key)) {
                    // A key that the file ties to a variable is not among the unused ones.
                    let report = load(LoadOptions::new().allow_missing().skip_mismatched())?;
                    if let Some(key) = report.unused().into_iter().find(|key| is_foreign(key)) {
                        return Err(mismatch(format!("{file} holds {key:?}, which this run lacks")));
                    }
                }
                // A load does not require every variable of a file that was saved without some tensors.
                let report = load(LoadOptions::new())?;
                match report.missing().into_iter().chain(report.missing_state()).next() {
                    Some(name) => Err(mismatch(format!("{file} has no key {name:?}"))),
                    None => Ok(()),
                }
            }
            Some(&[rows, held, batch, seed]) => Err(CommandError::Misuse(format!(
                "{file} is from a run on {rows} rows with {held} held out, --batch {batch} and --seed {}; \
                use those, or start another --checkpoint with --load {file}",
                seed as u64
            ))),
            _ => Err(CommandError::Misuse(format!("{file} is no checkpoint of `refrain train`; --load takes weights"))),
        }
    }

    /// Runs the remaining steps of the current epoch. Returns the epoch's mean loss, or `None` if a signal stopped it.
    pub fn epoch(
        &self,
        engine: &Engine,
        step: &mut Step,
        schedule: Schedule,
        agreement: &mut Agreement,
    ) -> CommandResult<Option<f64>> {
        let steps_done = steps_taken(engine)?;
        let batches = self.split.batches();
        let mut runs = VecDeque::new();
        let epoch = steps_done / batches;
        let first = steps_done % batches;
        let style = ProgressStyle::with_template("epoch {prefix} {wide_bar} {pos}/{len} {msg} {eta} left");
        let bar = if engine.ranks().rank() == 0 { ProgressBar::new(batches as u64) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style.unwrap_or(ProgressStyle::default_bar()));
        let bar = bar.with_prefix((epoch + 1).to_string()).with_position(first as u64);
        let order = self.split.order(epoch);
        let mut replay = || {
            for (step_number, batch) in (steps_done..).zip(first..batches) {
                if agreement.stops_at(step_number)? {
                    return engine.sync().map(|()| false);
                }
                step.set(LEARNING_RATE, schedule.at(step_number as u64))?;
                self.data.feed(step, self.own_rows(engine, &order, batch))?;
                runs.push_back(step.replay()?);
                if let Some(run) = (runs.len() > MAX_IN_FLIGHT && !bar.is_hidden()).then(|| runs.pop_front()).flatten()
                {
                    bar.inc(1);
                    // Setting the message redraws the bar at once, so do that at most about 200 times an epoch.
                    if bar.position().is_multiple_of(batches.div_ceil(200) as u64) {
                        bar.set_message(format!("loss {:.4},", run.tensor("loss")?.to_vec::<f64>()?[0]));
                    }
                }
                runs.truncate(MAX_IN_FLIGHT);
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

    /// This rank's rows of a batch, from those of its epoch.
    fn own_rows<'a>(&self, engine: &Engine, order: &'a [usize], batch: usize) -> &'a [usize] {
        let share = self.split.share();
        &order[batch * self.split.batch + engine.ranks().rank() * share..][..share]
    }

    fn explain(&self, engine: &Engine, error: Error) -> CommandError {
        let Ok(steps_done) = steps_taken(engine) else { return error.into() };
        let batches = self.split.batches();
        let cause = match error {
            Error::NotFinite { node, .. } => {
                let order = self.split.order(steps_done / batches);
                let what = if node.contains(GRADIENT_CHECK) { "a gradient" } else { "the loss" };
                format!(
                    "{what} is not finite; {}",
                    self.cause(engine, self.data, self.own_rows(engine, &order, steps_done % batches))
                )
            }
            other => user_message(&other),
        };
        CommandError::Failed(format!(
            "in batch {} of epoch {}, {cause}",
            steps_done % batches + 1,
            steps_done / batches + 1
        ))
    }

    /// Why the launch that has just failed on some of `rows` made a value that is not finite.
    fn cause(&self, engine: &Engine, data: &Dataset, rows: &[usize]) -> String {
        if let Some(input) = data.non_finite_input(rows) {
            return input;
        }
        let diagnosis = match engine.diagnose() {
            Ok(diagnosis) => diagnosis,
            Err(error) => return format!("its cause was not found: {}", user_message(&error)),
        };
        if let Some(misuse) = self.objective.misuse(&diagnosis) {
            return misuse;
        }
        // Only an update can have made the weights too large.
        let may_diverge = !diagnosis.is_backward() && steps_taken(engine).is_ok_and(|steps| steps > 0);
        let advice = if may_diverge { "; if the run has diverged, try a lower --lr, or --clip-norm" } else { "" };
        format!("{}{advice}", describe(&diagnosis))
    }

    /// A function that evaluates the current weights on the held-out rows. It returns `None` if there is nothing to
    /// evaluate.
    pub fn evaluator(&self, engine: &Engine) -> impl FnMut() -> CommandResult<Option<Evaluation>> {
        let (data, held_out) = self.held_out();
        let mut steps = StepCache::new(engine, 2, move |g, &rows| {
            let metrics = self.objective.record(g, data, rows, Mode::Eval);
            let parts = [
                metrics.count,
                metrics.count.gt(0).if_else(metrics.loss.cast(DType::F64) * metrics.count.cast(DType::F64), 0),
                metrics.correct.unwrap_or(metrics.count),
            ];
            g.require_finite(parts[1]);
            g.output("sums", g.stack(&parts.map(|part| part.cast(DType::F64)), 0));
        });
        let mut sum_batches = move |held_out: &[usize]| -> refrain::Result<[f64; 3]> {
            let mut runs = Vec::new();
            let mut sums = [0.0; 3];
            for rows in held_out.chunks(self.split.share()) {
                let step = steps.get(rows.len())?;
                data.feed(step, rows)?;
                runs.push(step.replay()?);
            }
            for run in &runs {
                sums.iter_mut().zip(run.vec::<f64>("sums")?).for_each(|(sum, part)| *sum += part);
            }
            Ok(sums)
        };
        move || {
            let [count, loss, correct] = sum_batches(&held_out).map_err(|error| match error {
                Error::NotFinite { .. } => CommandError::Failed(format!(
                    "the held-out loss is not finite; {}",
                    self.cause(engine, data, &held_out)
                )),
                other => other.into(),
            })?;
            let accuracy = self.objective.is_classifier().then_some(correct / count);
            Ok((count > 0.0).then_some(Evaluation { loss: loss / count, accuracy }))
        }
    }
}
