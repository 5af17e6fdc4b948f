//! The loss that is put on a model's output.

use clap::ValueEnum;
use refrain::onnx::Model;
use refrain::{DType, Graph, HostTensor, Mode, Precision, Tensor};

use super::data::Data;
use crate::{Failure, Outcome, listed, note};

/// The label that a cross-entropy leaves out.
const IGNORED: i64 = -100;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Loss {
    /// Of logits, against class numbers or probabilities. A label of -100 is left out
    CrossEntropy,
    /// The mean squared difference
    Mse,
    /// The mean absolute difference
    L1,
    /// The binary cross-entropy of probabilities
    Bce,
    /// The binary cross-entropy of logits
    BceWithLogits,
    /// The mean of the output, for a model that computes its own loss. It takes no labels
    Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum Products {
    /// In the model's own type
    Strict,
    /// On a GPU's tensor cores, with 11 significant bits
    Tf32,
    /// Mixed precision
    Bf16,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Loss")]
pub struct Choice {
    /// [default: cross-entropy for integer labels, and mse for floats]
    #[arg(long, value_enum)]
    loss: Option<Loss>,
    /// The output that the loss is taken of [default: the first]
    #[arg(long, value_name = "NAME")]
    output: Option<String>,
    /// The axis of the classes [default: the last, or else 1, whichever fits the labels]
    #[arg(long, value_name = "AXIS", allow_negative_numbers = true)]
    class_axis: Option<isize>,
    /// How products and convolutions are computed
    #[arg(long, value_enum, default_value = "strict")]
    precision: Products,
}

pub struct Objective {
    model: Model,
    precision: Precision,
    output: usize,
    loss: Loss,
    class_axis: usize,
}

/// What a batch gives.
pub struct Score<'g> {
    pub loss: Tensor<'g>,
    /// What the loss is a mean over.
    pub count: Tensor<'g>,
    /// How many of those a classifier has right.
    pub right: Option<Tensor<'g>>,
}

/// Whether two shapes are the same but for axes of size 1.
fn is_alike(first: &[usize], second: &[usize]) -> bool {
    first.iter().filter(|&&size| size != 1).eq(second.iter().filter(|&&size| size != 1))
}

impl Choice {
    /// Fits the loss to the model's output, and converts the labels for it.
    pub fn objective(&self, model: Model, data: &mut Data, batch: usize) -> Outcome<Objective> {
        let names = model.outputs();
        let Some(output) = names.iter().position(|name| self.output.as_ref().is_none_or(|wanted| wanted == name))
        else {
            let wanted = self.output.as_deref().unwrap_or("");
            let names = names.iter().map(|name| format!("{name:?}"));
            return Err(Failure::Misuse(format!("the model has no output {wanted:?}, only {}", listed(names))));
        };
        let precision = match self.precision {
            Products::Strict => Precision::Strict,
            Products::Tf32 => Precision::Tf32,
            Products::Bf16 => Precision::Bf16,
        };
        let mut objective = Objective { model, precision, output, loss: Loss::Output, class_axis: 0 };
        let g = Graph::new();
        let result = objective.result(&g, &data.record(&g, batch).0, Mode::Train);
        g.check()?;
        let dtype = result.dtype();
        let shape = result.shape();
        let what = format!("the output {:?} ({dtype}{shape:?})", names[output]);
        if !dtype.is_float() {
            return Err(Failure::Misuse(format!("{what} has no gradient; choose one of floats with --output")));
        }
        let labels = match (&mut data.labels, self.loss) {
            (None, Some(Loss::Output)) => return Ok(objective),
            (Some(_), Some(Loss::Output)) => return Err(Failure::Misuse("--loss output takes no --labels".to_owned())),
            (None, _) => {
                return Err(Failure::Misuse("give --labels, or --loss output if the model has a loss".to_owned()));
            }
            (Some(labels), _) => labels,
        };
        let own = [&[batch], &labels.shape()[1..]].concat();
        let misfit = |advice: &str| Failure::Misuse(format!("labels of shape {own:?} do not fit {what}; {advice}"));
        let is_each = is_alike(&own, &shape);
        objective.loss = match (self.loss, labels.dtype().is_float()) {
            (Some(loss), _) => loss,
            (None, true) => Loss::Mse,
            (None, false) if !is_each => Loss::CrossEntropy,
            (None, false) => {
                return Err(Failure::Misuse(format!("{what} has one value for each label, so choose a --loss")));
            }
        };
        if objective.loss == Loss::CrossEntropy {
            let fits = |axis: usize| is_each || is_alike(&own, &[&shape[..axis], &shape[axis + 1..]].concat());
            let rank = shape.len() as isize;
            let chosen = self.class_axis.map_or(vec![-1, 1], |axis| vec![axis]);
            if let Some(axis) = self.class_axis.filter(|axis| !(-rank..rank).contains(axis)) {
                return Err(Failure::Misuse(format!("{what} has no --class-axis {axis}")));
            }
            let axes = chosen.into_iter().filter(|axis| (-rank..rank).contains(axis)).map(|axis| axis.rem_euclid(rank));
            let axes: Vec<_> = axes.map(|axis| axis as usize).filter(|&axis| shape[axis] > 1 && fits(axis)).collect();
            let advice =
                "a cross-entropy needs an axis of two or more classes, and a label for each place of the others";
            objective.class_axis = *axes.first().ok_or_else(|| misfit(advice))?;
            if axes.first() != axes.last() {
                note(format!(
                    "the classes are taken to be on the last axis of {what}; --class-axis 1 is the other choice"
                ));
            }
            if !is_each {
                return class_numbers(labels, shape[objective.class_axis])
                    .map(|numbers| *labels = numbers)
                    .map(|()| objective);
            }
        }
        if !is_each {
            return Err(misfit("for class numbers, use --loss cross-entropy"));
        }
        let is_share = ![Loss::Mse, Loss::L1].contains(&objective.loss);
        *labels = labels.convert(dtype)?;
        checked(labels, if is_share { "is not from 0 to 1" } else { "is not finite" }, |label: f64| {
            if is_share { (0.0..=1.0).contains(&label) } else { label.is_finite() }
        })?;
        Ok(objective)
    }
}

fn class_numbers(labels: &HostTensor, classes: usize) -> Outcome<HostTensor> {
    let numbers = labels.convert(DType::I64)?;
    let fault = format!("is none of the model's classes, 0 to {}", classes - 1);
    let all = checked(&numbers, &fault, |label: i64| label == IGNORED || (0..classes as i64).contains(&label))?;
    if all.iter().all(|&label| label == IGNORED) {
        return Err(Failure::Failed(format!("no label counts, since {IGNORED} is left out")));
    }
    Ok(numbers)
}

/// The elements of `labels`, if all are valid.
fn checked<T: refrain::Element + std::fmt::Display>(
    labels: &HostTensor,
    fault: &str,
    is_valid: impl Fn(T) -> bool,
) -> Outcome<Vec<T>> {
    let all = labels.to_vec::<T>()?;
    let each = labels.shape()[1..].iter().product::<usize>();
    match all.iter().position(|&label| !is_valid(label)) {
        Some(place) => Err(Failure::Failed(format!("the label {} in row {} {fault}", all[place], place / each))),
        None => Ok(all),
    }
}

impl Objective {
    pub fn is_classifier(&self) -> bool {
        [Loss::CrossEntropy, Loss::Bce, Loss::BceWithLogits].contains(&self.loss)
    }

    fn result<'g>(&self, g: &'g Graph, inputs: &[Tensor<'g>], mode: Mode) -> Tensor<'g> {
        let result =
            g.with_mode(mode, || g.with_precision(self.precision, || self.model.apply(g, inputs)))[self.output];
        if [DType::F16, DType::BF16].contains(&result.dtype()) { result.cast(DType::F32) } else { result }
    }

    pub fn record<'g>(&self, g: &'g Graph, data: &Data, rows: usize, mode: Mode) -> Score<'g> {
        let (inputs, labels) = data.record(g, rows);
        let result = self.result(g, &inputs, mode);
        let score = |loss: Tensor<'g>, count: usize, right: Option<Tensor<'g>>| Score {
            loss,
            count: g.full(DType::I64, [], count as i64),
            right: right.map(Tensor::sum_all),
        };
        let Some(labels) = labels else { return score(result.mean_all(), rows, None) };
        let shape = result.shape();
        let axis = self.class_axis;
        if !labels.dtype().is_float() {
            let order: Vec<_> = (0..shape.len()).filter(|&other| other != axis).chain([axis]).collect();
            let logits = result.permute(order);
            let guesses = result.argmax(axis);
            let labels = labels.reshape(guesses.shape());
            let count = labels.ne(IGNORED).sum_all();
            let loss = count.gt(0).if_else(logits.cross_entropy(labels), 0);
            return Score { loss, count, right: Some(guesses.eq(labels).sum_all()) };
        }
        let count = shape.iter().product();
        let labels = labels.reshape(shape.clone());
        let above = |threshold: f64| Some(result.gt(threshold).eq(labels.gt(0.5)));
        match self.loss {
            Loss::CrossEntropy => {
                let losses = -labels.gt(0).if_else(labels * result.log_softmax(axis), 0).sum(axis);
                score(
                    losses.mean_all(),
                    losses.shape().iter().product(),
                    Some(result.argmax(axis).eq(labels.argmax(axis))),
                )
            }
            Loss::Bce => score(result.binary_cross_entropy(labels), count, above(0.5)),
            Loss::BceWithLogits => score(result.binary_cross_entropy_with_logits(labels), count, above(0.0)),
            Loss::L1 => score(result.l1_loss(labels), count, None),
            Loss::Mse | Loss::Output => score(result.mse_loss(labels), count, None),
        }
    }
}
