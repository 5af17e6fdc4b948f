//! The rows that a model is trained on, and their order.

use refrain::onnx::{Input, Model, Size};
use refrain::{DType, Graph, HostTensor, Step, Tensor};

use crate::source::UnboundInputs;
use crate::values::NamedTensor;
use crate::{CommandError, CommandResult, note, short_list};

const LABELS: &str = "train.labels";
const DEFAULT_BATCH: usize = 32;
const DEFAULT_HELD_OUT: f64 = 0.1;

pub struct Dataset {
    /// For each input that is not bound, its name, its type in the model, and all its rows.
    inputs: Vec<(String, DType, HostTensor)>,
    /// The inputs that are bound, since every batch has the same.
    shared: Vec<NamedTensor>,
    pub labels: Option<HostTensor>,
    pub rows: usize,
    /// The batch size, if the model fixes it.
    pub fixed_batch: Option<usize>,
}

/// Which rows are trained on and which are held out.
pub struct DataSplit {
    /// The rows of a step, on all ranks together.
    pub batch: usize,
    pub ranks: usize,
    pub held_out: Vec<usize>,
    pub training: Vec<usize>,
    seed: u64,
}

impl Dataset {
    /// Keeps the inputs that have a row for each example, and binds the others in the model as constants.
    pub fn new(mut model: Model, open: UnboundInputs, labels: Option<NamedTensor>) -> CommandResult<(Model, Self)> {
        let missing = short_list(open.iter().filter(|(_, given)| given.is_none()).map(|(input, _)| input));
        if !missing.is_empty() {
            return Err(CommandError::Misuse(format!(
                "the model also needs {missing}; give them with --feed NAME=FILE"
            )));
        }
        let open: Vec<_> = open.into_iter().filter_map(|(input, given)| Some((input, given?))).collect();
        let row_count = |given: &NamedTensor| given.tensor.shape().first().copied();
        // Whether the tensor has no axis, or exactly the leading size that the model fixes.
        let has_fixed_rows = |input: &Input, given: &NamedTensor| {
            row_count(given)
                .is_none_or(|row_count| input.shape().and_then(<[Size]>::first) == Some(&Size::Fixed(row_count)))
        };
        // If every input has just the size that the model fixes, the data is a single batch.
        let is_one_batch = open.iter().all(|(input, given)| has_fixed_rows(input, given));
        let with_rows = open
            .iter()
            .filter(|(input, given)| row_count(given) > Some(0) && (is_one_batch || !has_fixed_rows(input, given)));
        let priority = |given: &&NamedTensor| {
            (is_one_batch && row_count(given) == labels.as_ref().and_then(row_count), row_count(given))
        };
        let Some(longest) = with_rows.map(|(_, given)| given).max_by_key(priority) else {
            return Err(CommandError::Failed("no input has rows to train on".to_owned()));
        };
        let rows = row_count(longest).unwrap_or(0);
        let longest = longest.name.clone();
        let row_mismatch = |given: &NamedTensor| {
            let file = given.file.as_deref().unwrap_or(&given.name);
            let tensor = &given.tensor;
            CommandError::Failed(format!(
                "{file} holds {tensor}, but {longest:?} has {rows} rows; each needs a row for each example"
            ))
        };
        if let Some(labels) = labels.as_ref().filter(|labels| row_count(labels) != Some(rows)) {
            return Err(row_mismatch(labels));
        }
        let mut data = Self {
            inputs: Vec::new(),
            shared: Vec::new(),
            labels: labels.map(|given| given.tensor),
            rows,
            fixed_batch: None,
        };
        for (input, given) in open {
            let first = input.shape().and_then(<[Size]>::first);
            if row_count(&given) != Some(rows) || (has_fixed_rows(&input, &given) && !is_one_batch) {
                if !has_fixed_rows(&input, &given) {
                    return Err(row_mismatch(&given));
                }
                given.file.iter().for_each(|_| note(format!("{input} is the same for every batch")));
                model = model.bind(input.name(), &given.tensor).map_err(|error| given.error_in_source(error))?;
                data.shared.push(given);
                continue;
            }
            if let Some(&Size::Fixed(batch)) = first {
                data.fixed_batch = Some(batch);
            }
            let shape = [&[data.fixed_batch.unwrap_or(1)], &given.tensor.shape()[1..]].concat();
            if input.shape().is_some_and(|declared| declared.len() != shape.len()) {
                let file = given.file.unwrap_or_default();
                let tensor = given.tensor;
                return Err(CommandError::Failed(format!("{file} holds {tensor}, which are no rows of {input}")));
            }
            _ = model.clone().shape(input.name(), shape).map_err(|error| given.error_in_source(error))?;
            data.inputs.push(stored_input(&given, input.dtype())?);
        }
        Ok((model, data))
    }

    /// The name and the description of each input, for [`with_rows`](Self::with_rows).
    pub fn accepted_names(&self) -> Vec<(String, String)> {
        let names = self.inputs.iter().map(|(name, ..)| name).chain(self.shared.iter().map(|given| &given.name));
        names.map(|name| (name.clone(), format!("{name:?}"))).collect()
    }

    /// The validation set for the same model, whose rows have the shapes of these.
    pub fn with_rows(&self, given: Vec<NamedTensor>, labels: Option<NamedTensor>) -> CommandResult<Self> {
        let find = |name: &str| given.iter().find(|given| given.name == name);
        let differs = |own: &&NamedTensor| find(&own.name).is_some_and(|given| given.tensor != own.tensor);
        if let Some(NamedTensor { name, .. }) = self.shared.iter().find(differs) {
            return Err(CommandError::Misuse(format!(
                "{name:?} is the same for every batch, so --validation cannot change it"
            )));
        }
        let mut rows = None;
        let mut expect_like = |given: &NamedTensor, own: &HostTensor| {
            let first = given.tensor.shape().first().copied().unwrap_or(0);
            let rows = *rows.get_or_insert(first.max(1));
            let shape = [&[rows], &own.shape()[1..]].concat();
            if given.tensor.shape() == shape {
                return Ok(());
            }
            let file = given.file.as_deref().unwrap_or_default();
            Err(CommandError::Failed(format!(
                "{file} holds {}, and not {shape:?}: a row for each validation example, shaped as the training rows",
                given.tensor
            )))
        };
        let mut inputs = Vec::new();
        for (name, dtype, own) in &self.inputs {
            let missing = || CommandError::Misuse(format!("the validation rows also need --validation {name}=FILE"));
            let given = find(name).ok_or_else(missing)?;
            expect_like(given, own)?;
            inputs.push(stored_input(given, *dtype)?);
        }
        labels.iter().zip(&self.labels).try_for_each(|(given, own)| expect_like(given, own))?;
        let labels = labels.map(|given| given.tensor);
        Ok(Self { inputs, shared: Vec::new(), labels, rows: rows.unwrap_or(0), fixed_batch: self.fixed_batch })
    }

    pub fn split(
        &self,
        batch: Option<usize>,
        held_out: Option<f64>,
        seed: u64,
        ranks: usize,
    ) -> CommandResult<DataSplit> {
        if let Some(batch) = batch.filter(|batch| !batch.is_multiple_of(ranks)) {
            return Err(CommandError::Misuse(format!("{ranks} ranks cannot share a --batch of {batch} equally")));
        }
        let fixed_batch = self.fixed_batch.map(|fixed| fixed.saturating_mul(ranks));
        if let Some((fixed, batch)) = fixed_batch.zip(batch).filter(|(fixed, batch)| fixed != batch) {
            let advice = "an export with `dynamic_shapes` leaves it open";
            return Err(CommandError::Misuse(format!(
                "the model fixes the batch at {fixed}, and not {batch}; {advice}"
            )));
        }
        let rows = self.rows;
        let batch = batch.or(fixed_batch);
        let fraction = held_out.unwrap_or(DEFAULT_HELD_OUT);
        if batch == Some(0) {
            return Err(CommandError::Failed("the model fixes the batch at 0".to_owned()));
        }
        // A model with a fixed batch size can be evaluated only on full batches.
        let unit = self.fixed_batch.unwrap_or(1);
        let mut held_rows =
            ((rows as f64 * fraction / unit as f64).round() as usize).max((fraction > 0.0).into()) * unit;
        let min_rows = batch.unwrap_or(ranks);
        if held_out.is_none() && rows >= min_rows && rows.saturating_sub(held_rows) < min_rows {
            note(format!("{rows} rows are too few to hold any out"));
            held_rows = 0;
        }
        if rows.saturating_sub(held_rows) < min_rows {
            let less = if held_rows > 0 && rows >= min_rows {
                format!(", less {held_rows} that are held out,")
            } else {
                String::new()
            };
            return Err(CommandError::Misuse(format!("{rows} rows{less} are too few for a batch of {min_rows}")));
        }
        let mut held_out = shuffled((0..rows).collect(), seed, 0);
        let training = held_out.split_off(held_rows);
        let batch = batch.unwrap_or(DEFAULT_BATCH.div_ceil(ranks).min(training.len() / ranks) * ranks);
        Ok(DataSplit { batch, ranks, held_out, training, seed })
    }

    /// Declares the model's inputs and the labels in `g`, for a batch of `rows`.
    pub fn record<'g>(&self, g: &'g Graph, rows: usize) -> (Vec<Tensor<'g>>, Option<Tensor<'g>>) {
        let input =
            |name: &str, tensor: &HostTensor| g.input(name, tensor.dtype(), [&[rows], &tensor.shape()[1..]].concat());
        let inputs = self.inputs.iter().map(|(name, dtype, tensor)| input(name, tensor).cast(*dtype)).collect();
        (inputs, self.labels.as_ref().map(|tensor| input(LABELS, tensor)))
    }

    /// Describes the first input that is not finite in these rows.
    pub fn non_finite_input(&self, rows: &[usize]) -> Option<String> {
        let non_finite_in_row = |(name, _, tensor): &(String, DType, HostTensor), row: usize| {
            let value = tensor.take(&[row]).ok()?.to_vec::<f64>().ok()?.into_iter().find(|value| !value.is_finite())?;
            Some(format!("{name:?} holds {value} in row {row}"))
        };
        self.inputs.iter().find_map(|input| rows.iter().find_map(|&row| non_finite_in_row(input, row)))
    }

    pub fn feed(&self, step: &mut Step, rows: &[usize]) -> refrain::Result<()> {
        let inputs = self.inputs.iter().map(|(name, _, tensor)| (name.as_str(), tensor));
        let mut feeds = inputs.chain(self.labels.iter().map(|tensor| (LABELS, tensor)));
        feeds.try_for_each(|(name, tensor)| step.feed_host(name, &tensor.take(rows)?))
    }
}

/// An entry of [`Dataset::inputs`], for an input of type `dtype`.
fn stored_input(given: &NamedTensor, dtype: DType) -> CommandResult<(String, DType, HostTensor)> {
    // Narrower data, such as bytes of pixels, keeps its type, and is cast on the device.
    let is_narrower = dtype.is_float() && given.tensor.dtype().size() < dtype.size();
    let converted = given.tensor.convert(if is_narrower { given.tensor.dtype() } else { dtype });
    Ok((given.name.clone(), dtype, converted.map_err(|error| given.error_in_source(error))?))
}

impl DataSplit {
    /// The rows of a step on one rank.
    pub fn share(&self) -> usize {
        self.batch / self.ranks
    }

    /// The number of batches in an epoch. A last, partial batch is dropped.
    pub fn batches(&self) -> usize {
        self.training.len() / self.batch
    }

    /// The training rows in the order of `epoch`, counted from 0. A single batch of all rows keeps the files' order,
    /// since the model may relate rows by position, as a graph neural network does with its nodes.
    pub fn order(&self, epoch: usize) -> Vec<usize> {
        if self.held_out.is_empty() && self.training.len() == self.batch {
            return (0..self.batch).collect();
        }
        shuffled(self.training.clone(), self.seed, epoch as u64 + 1)
    }
}

/// A Fisher-Yates shuffle driven by SplitMix64. It decides which rows a checkpoint has held out, so it must never
/// change.
fn shuffled(mut rows: Vec<usize>, seed: u64, stream: u64) -> Vec<usize> {
    let mix = |key: u64, count: u64| {
        let bits = key.wrapping_add((count + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        bits ^ bits >> 31
    };
    let key = mix(seed, stream);
    (1..rows.len()).for_each(|last| rows.swap(last, (mix(key, last as u64) % (last as u64 + 1)) as usize));
    rows
}
