//! The loss function that is applied to a model's output.

use clap::ValueEnum;
use refrain::onnx::Model;
use refrain::{DType, Diagnosis, Graph, HostTensor, Mode, Precision, Tensor};

use super::data::Dataset;
use crate::{CommandError, CommandResult, note, short_list};

/// The label that a cross-entropy ignores.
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
enum PrecisionName {
    /// In the model's own type
    Strict,
    /// On a GPU's tensor cores, with 11 significant bits
    Tf32,
    /// Mixed precision
    Bf16,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Loss")]
pub struct LossArgs {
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
    precision: PrecisionName,
}

pub struct Objective {
    model: Model,
    precision: Precision,
    output: usize,
    loss: Loss,
    class_axis: usize,
    /// The number of classes, if the labels are class numbers.
    classes: Option<usize>,
    /// The type of the model's output.
    dtype: DType,
    /// Whether that output's first axis is the batch.
    pub has_rows: bool,
}

pub struct BatchMetrics<'g> {
    pub loss: Tensor<'g>,
    /// The number of terms that the loss is the mean of.
    pub count: Tensor<'g>,
    /// For a classifier, how many of those terms it predicts correctly.
    pub correct: Option<Tensor<'g>>,
}

/// Whether two shapes are equal apart from axes of size 1.
fn equal_when_squeezed(first: &[usize], second: &[usize]) -> bool {
    first.iter().filter(|&&size| size != 1).eq(second.iter().filter(|&&size| size != 1))
}

impl LossArgs {
    /// Chooses the loss and its class axis from the model's output and the labels, and converts the labels to suit.
    pub fn objective(&self, model: Model, data: &mut Dataset, batch: usize) -> CommandResult<Objective> {
        let names = model.outputs();
        let Some(output) = names.iter().position(|name| self.output.as_ref().is_none_or(|wanted| wanted == name))
        else {
            let wanted = self.output.as_deref().unwrap_or("");
            let names = names.iter().map(|name| format!("{name:?}"));
            return Err(CommandError::Misuse(format!(
                "the model has no output {wanted:?}, only {}",
                short_list(names)
            )));
        };
        let precision = match self.precision {
            PrecisionName::Strict => Precision::Strict,
            PrecisionName::Tf32 => Precision::Tf32,
            PrecisionName::Bf16 => Precision::Bf16,
        };
        let mut objective = Objective {
            model,
            precision,
            output,
            loss: Loss::Output,
            class_axis: 0,
            classes: None,
            dtype: DType::F32,
            has_rows: false,
        };
        let g = Graph::new();
        let result = objective.model_output(&g, &data.record(&g, batch).0, Mode::Train);
        g.check()?;
        let dtype = result.dtype();
        let shape = result.shape();
        objective.dtype = dtype;
        objective.has_rows = shape.first() == Some(&batch);
        let what = format!("the output {:?} ({dtype}{shape:?})", names[output]);
        if !dtype.is_float() {
            return Err(CommandError::Misuse(format!("{what} has no gradient; choose one of floats with --output")));
        }
        let labels = match (&mut data.labels, self.loss) {
            (None, Some(Loss::Output)) => return Ok(objective),
            (Some(_), Some(Loss::Output)) => {
                return Err(CommandError::Misuse("--loss output takes no --labels".to_owned()));
            }
            (None, _) => {
                return Err(CommandError::Misuse("give --labels, or --loss output if the model has a loss".to_owned()));
            }
            (Some(labels), _) => labels,
        };
        let label_shape = [&[batch], &labels.shape()[1..]].concat();
        let mismatch =
            |advice: &str| CommandError::Misuse(format!("labels of shape {label_shape:?} do not fit {what}; {advice}"));
        let is_elementwise = equal_when_squeezed(&label_shape, &shape);
        objective.loss = match (self.loss, labels.dtype().is_float()) {
            (Some(loss), _) => loss,
            (None, true) => Loss::Mse,
            (None, false) if !is_elementwise => Loss::CrossEntropy,
            (None, false) => {
                return Err(CommandError::Misuse(format!("{what} has one value for each label, so choose a --loss")));
            }
        };
        if objective.loss == Loss::CrossEntropy {
            let fits = |axis: usize| {
                is_elementwise || equal_when_squeezed(&label_shape, &[&shape[..axis], &shape[axis + 1..]].concat())
            };
            let rank = shape.len() as isize;
            let chosen = self.class_axis.map_or(vec![-1, 1], |axis| vec![axis]);
            if let Some(axis) = self.class_axis.filter(|axis| !(-rank..rank).contains(axis)) {
                return Err(CommandError::Misuse(format!("{what} has no --class-axis {axis}")));
            }
            let axes = chosen.into_iter().filter(|axis| (-rank..rank).contains(axis)).map(|axis| axis.rem_euclid(rank));
            let axes: Vec<_> = axes.map(|axis| axis as usize).filter(|&axis| shape[axis] > 1 && fits(axis)).collect();
            let advice =
                "a cross-entropy needs an axis of two or more classes, and a label for each place of the others";
            objective.class_axis = *axes.first().ok_or_else(|| mismatch(advice))?;
            if axes.first() != axes.last() {
                note(format!(
                    "the classes are taken to be on the last axis of {what}; --class-axis 1 is the other choice"
                ));
            }
            objective.classes = (!is_elementwise).then_some(shape[objective.class_axis]);
        } else if !is_elementwise {
            return Err(mismatch("for class numbers, use --loss cross-entropy"));
        }
        *labels = objective.checked_labels(labels)?;
        Ok(objective)
    }
}

fn class_indices(labels: &HostTensor, classes: usize) -> CommandResult<HostTensor> {
    let indices = labels.convert(DType::I64)?;
    let complaint = format!("is none of the model's classes, 0 to {}", classes - 1);
    let elements =
        valid_elements(&indices, &complaint, |label: i64| label == IGNORED || (0..classes as i64).contains(&label))?;
    if elements.iter().all(|&label| label == IGNORED) {
        return Err(CommandError::Failed(format!("no label counts, since {IGNORED} is left out")));
    }
    Ok(indices)
}

/// The elements of `labels`, if all are valid.
fn valid_elements<T: refrain::Element + std::fmt::Display>(
    labels: &HostTensor,
    complaint: &str,
    is_valid: impl Fn(T) -> bool,
) -> CommandResult<Vec<T>> {
    let elements = labels.to_vec::<T>()?;
    let row_len = labels.shape()[1..].iter().product::<usize>();
    match elements.iter().position(|&label| !is_valid(label)) {
        Some(position) => Err(CommandError::Failed(format!(
            "the label {} in row {} {complaint}",
            elements[position],
            position / row_len
        ))),
        None => Ok(elements),
    }
}

impl Objective {
    /// The labels in the type that the loss takes, if it can take them all.
    pub fn checked_labels(&self, labels: &HostTensor) -> CommandResult<HostTensor> {
        if let Some(classes) = self.classes {
            return class_indices(labels, classes);
        }
        let is_probability = ![Loss::Mse, Loss::L1].contains(&self.loss);
        let labels = labels.convert(self.dtype)?;
        valid_elements(&labels, if is_probability { "is not from 0 to 1" } else { "is not finite" }, |label: f64| {
            if is_probability { (0.0..=1.0).contains(&label) } else { label.is_finite() }
        })?;
        Ok(labels)
    }

    /// Which loss is taken, and of what.
    pub fn describe(&self) -> String {
        let output = &self.model.outputs()[self.output];
        let name = self.loss.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        match self.loss {
            Loss::Output => format!("the mean of the output {output:?}"),
            Loss::CrossEntropy => {
                format!("{name} of the logits {output:?}, with the classes on axis {}", self.class_axis)
            }
            _ => format!("{name} of the output {output:?}"),
        }
    }

    /// Why this loss itself was not finite, if `diagnosis` blames it and there is only one way for that to happen.
    pub fn misuse(&self, diagnosis: &Diagnosis) -> Option<String> {
        let output = &self.model.outputs()[self.output];
        (diagnosis.call() == "binary_cross_entropy" && !diagnosis.is_backward()).then(|| {
            format!("--loss bce takes probabilities, but {output:?} has values outside 0 to 1; for logits, use --loss bce-with-logits")
        })
    }

    pub fn is_classifier(&self) -> bool {
        [Loss::CrossEntropy, Loss::Bce, Loss::BceWithLogits].contains(&self.loss)
    }

    fn model_output<'g>(&self, g: &'g Graph, inputs: &[Tensor<'g>], mode: Mode) -> Tensor<'g> {
        let result =
            g.with_mode(mode, || g.with_precision(self.precision, || self.model.apply(g, inputs)))[self.output];
        if [DType::F16, DType::BF16].contains(&result.dtype()) { result.cast(DType::F32) } else { result }
    }

    pub fn record<'g>(&self, g: &'g Graph, data: &Dataset, rows: usize, mode: Mode) -> BatchMetrics<'g> {
        let (inputs, labels) = data.record(g, rows);
        let result = match data.fixed_batch.filter(|&batch| rows < batch) {
            None => self.model_output(g, &inputs, mode),
            // The model takes only whole batches, so the last row is repeated, and the copies' outputs are dropped.
            Some(batch) => {
                let taken = g.arange(batch).clamp_max(rows as i64 - 1);
                let padded: Vec<_> = inputs.iter().map(|input| input.index_select(0, taken)).collect();
                self.model_output(g, &padded, mode).narrow(0, 0, rows)
            }
        };
        let metrics = |loss: Tensor<'g>, count: usize, correct: Option<Tensor<'g>>| BatchMetrics {
            loss,
            count: g.full(DType::I64, [], count as i64),
            correct: correct.map(Tensor::sum_all),
        };
        let Some(labels) = labels else { return metrics(result.mean_all(), rows, None) };
        let shape = result.shape();
        let axis = self.class_axis;
        if !labels.dtype().is_float() {
            let order: Vec<_> = (0..shape.len()).filter(|&other| other != axis).chain([axis]).collect();
            let logits = result.permute(order);
            let predictions = result.argmax(axis);
            let labels = labels.reshape(predictions.shape());
            let count = labels.ne(IGNORED).sum_all();
            let loss = count.gt(0).if_else(logits.cross_entropy(labels), 0);
            return BatchMetrics { loss, count, correct: Some(predictions.eq(labels).sum_all()) };
        }
        let count = shape.iter().product();
        let labels = labels.reshape(shape.clone());
        let correct_above = |threshold: f64| Some(result.gt(threshold).eq(labels.gt(0.5)));
        match self.loss {
            Loss::CrossEntropy => {
                let losses = -labels.gt(0).if_else(labels * result.log_softmax(axis), 0).sum(axis);
                metrics(
                    losses.mean_all(),
                    losses.shape().iter().product(),
                    Some(result.argmax(axis).eq(labels.argmax(axis))),
                )
            }
            Loss::Bce => metrics(result.binary_cross_entropy(labels), count, correct_above(0.5)),
            Loss::BceWithLogits => metrics(result.binary_cross_entropy_with_logits(labels), count, correct_above(0.0)),
            Loss::L1 => metrics(result.l1_loss(labels), count, None),
            Loss::Mse | Loss::Output => metrics(result.mse_loss(labels), count, None),
        }
    }
}
