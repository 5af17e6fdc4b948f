//! The rows that a model is trained on, and their order.

use refrain::onnx::{Input, Model, Size};
use refrain::{DType, Graph, HostTensor, Step, Tensor};

use crate::source::Open;
use crate::values::Given;
use crate::{Failure, Outcome, listed, note};

const LABELS: &str = "train.labels";
const USUAL_BATCH: usize = 32;
const USUAL_HELD_OUT: f64 = 0.1;

pub struct Data {
    /// For each input that is not bound, its name, its type in the model, and all its rows.
    inputs: Vec<(String, DType, HostTensor)>,
    pub labels: Option<HostTensor>,
    pub rows: usize,
    /// The size of a batch, if the model allows only one.
    fixed_batch: Option<usize>,
}

/// Which rows are trained on and which are held out.
pub struct Split {
    pub batch: usize,
    pub held_out: Vec<usize>,
    pub training: Vec<usize>,
    seed: u64,
}

impl Data {
    /// Takes the inputs that have a row for each example, and binds the others.
    pub fn new(mut model: Model, open: Open, labels: Option<Given>) -> Outcome<(Model, Self)> {
        let missing = listed(open.iter().filter(|(_, own)| own.is_none()).map(|(input, _)| input));
        if !missing.is_empty() {
            return Err(Failure::Misuse(format!("the model also needs {missing}; give them with --feed NAME=FILE")));
        }
        let open: Vec<_> = open.into_iter().filter_map(|(input, own)| Some((input, own?))).collect();
        let count = |own: &Given| own.tensor.shape().first().copied();
        let is_whole = |input: &Input, own: &Given| {
            count(own).is_none_or(|count| input.shape().and_then(<[Size]>::first) == Some(&Size::Fixed(count)))
        };
        // If every input has just the size that the model fixes, the data is a single batch.
        let is_one_batch = open.iter().all(|(input, own)| is_whole(input, own));
        let with_rows =
            open.iter().filter(|(input, own)| count(own) > Some(0) && (is_one_batch || !is_whole(input, own)));
        let fit = |own: &&Given| (is_one_batch && count(own) == labels.as_ref().and_then(count), count(own));
        let Some(longest) = with_rows.map(|(_, own)| own).max_by_key(fit) else {
            return Err(Failure::Failed("no input has rows to train on".to_owned()));
        };
        let rows = count(longest).unwrap_or(0);
        let longest = longest.name.clone();
        let unequal = |own: &Given| {
            let file = own.file.as_deref().unwrap_or(&own.name);
            let tensor = &own.tensor;
            Failure::Failed(format!(
                "{file} holds {tensor:?}, but {longest:?} has {rows} rows; each needs a row for each example"
            ))
        };
        if let Some(labels) = labels.as_ref().filter(|labels| count(labels) != Some(rows)) {
            return Err(unequal(labels));
        }
        let mut data = Self { inputs: Vec::new(), labels: labels.map(|own| own.tensor), rows, fixed_batch: None };
        for (input, own) in open {
            let first = input.shape().and_then(<[Size]>::first);
            if count(&own) != Some(rows) || (is_whole(&input, &own) && !is_one_batch) {
                if !is_whole(&input, &own) {
                    return Err(unequal(&own));
                }
                own.file.iter().for_each(|_| note(format!("{input} is the same for every batch")));
                model = model.bind(input.name(), &own.tensor).map_err(|error| own.blame(error))?;
                continue;
            }
            if let Some(&Size::Fixed(batch)) = first {
                data.fixed_batch = Some(batch);
            }
            let shape = [&[data.fixed_batch.unwrap_or(1)], &own.tensor.shape()[1..]].concat();
            if input.shape().is_some_and(|listed| listed.len() != shape.len()) {
                let file = own.file.unwrap_or_default();
                let tensor = own.tensor;
                return Err(Failure::Failed(format!("{file} holds {tensor:?}, which are no rows of {input}")));
            }
            _ = model.clone().shape(input.name(), shape).map_err(|error| own.blame(error))?;
            // Pixels stay bytes until they are on the device.
            let is_narrower = input.dtype().is_float() && own.tensor.dtype().size() < input.dtype().size();
            let kept = own.tensor.convert(if is_narrower { own.tensor.dtype() } else { input.dtype() });
            data.inputs.push((input.name().to_owned(), input.dtype(), kept.map_err(|error| own.blame(error))?));
        }
        Ok((model, data))
    }

    pub fn split(&self, batch: Option<usize>, held_out: Option<f64>, seed: u64) -> Outcome<Split> {
        if let Some((fixed, batch)) = self.fixed_batch.zip(batch).filter(|(fixed, batch)| fixed != batch) {
            let advice = "an export with `dynamic_shapes` leaves it open";
            return Err(Failure::Misuse(format!("the model fixes the batch at {fixed}, and not {batch}; {advice}")));
        }
        let rows = self.rows;
        let batch = batch.or(self.fixed_batch);
        let share = held_out.unwrap_or(USUAL_HELD_OUT);
        if batch == Some(0) {
            return Err(Failure::Failed("the model fixes the batch at 0".to_owned()));
        }
        // A model with a fixed batch can only be evaluated on whole ones.
        let unit = self.fixed_batch.unwrap_or(1);
        let mut held = ((rows as f64 * share / unit as f64).round() as usize).max((share > 0.0).into()) * unit;
        let least = batch.unwrap_or(1);
        if held_out.is_none() && rows >= least && rows.saturating_sub(held) < least {
            note(format!("{rows} rows are too few to hold any out"));
            held = 0;
        }
        if rows.saturating_sub(held) < least {
            let less =
                if held > 0 && rows >= least { format!(", less {held} that are held out,") } else { String::new() };
            return Err(Failure::Misuse(format!("{rows} rows{less} are too few for a batch of {least}")));
        }
        let mut held_out = shuffled((0..rows).collect(), seed, 0);
        let training = held_out.split_off(held);
        Ok(Split { batch: batch.unwrap_or(USUAL_BATCH.min(training.len())), held_out, training, seed })
    }

    /// The model's inputs and the labels, for a batch of `rows`.
    pub fn record<'g>(&self, g: &'g Graph, rows: usize) -> (Vec<Tensor<'g>>, Option<Tensor<'g>>) {
        let input = |name: &str, all: &HostTensor| g.input(name, all.dtype(), [&[rows], &all.shape()[1..]].concat());
        let inputs = self.inputs.iter().map(|(name, dtype, all)| input(name, all).cast(*dtype)).collect();
        (inputs, self.labels.as_ref().map(|all| input(LABELS, all)))
    }

    /// Why a loss on these rows may not be finite.
    pub fn suspicion(&self, rows: &[usize]) -> String {
        let odd = |(name, _, all): &(String, DType, HostTensor), row: usize| {
            let value = all.take(&[row]).ok()?.to_vec::<f64>().ok()?.into_iter().find(|value| !value.is_finite())?;
            Some(format!("{name:?} holds {value} in row {row}"))
        };
        let found = self.inputs.iter().find_map(|input| rows.iter().find_map(|&row| odd(input, row)));
        found.unwrap_or_else(|| "try a lower --lr, or --clip-norm".to_owned())
    }

    pub fn feed(&self, step: &mut Step, rows: &[usize]) -> refrain::Result<()> {
        let inputs = self.inputs.iter().map(|(name, _, all)| (name.as_str(), all));
        let mut all = inputs.chain(self.labels.iter().map(|all| (LABELS, all)));
        all.try_for_each(|(name, all)| step.feed_host(name, &all.take(rows)?))
    }
}

impl Split {
    /// Rows that fill no batch wait for another epoch.
    pub fn batches(&self) -> usize {
        self.training.len() / self.batch
    }

    /// The training rows in the order of an epoch, counted from 0. A batch of all rows keeps the files' order, since the model
    /// may relate them, as one of a graph's nodes does.
    pub fn order(&self, epoch: usize) -> Vec<usize> {
        if self.held_out.is_empty() && self.training.len() == self.batch {
            return (0..self.batch).collect();
        }
        shuffled(self.training.clone(), self.seed, epoch as u64 + 1)
    }
}

/// Fisher and Yates's shuffle on SplitMix64. A checkpoint's held-out rows follow from it, so it must never change.
fn shuffled(mut rows: Vec<usize>, seed: u64, round: u64) -> Vec<usize> {
    let mix = |key: u64, count: u64| {
        let bits = key.wrapping_add((count + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        bits ^ bits >> 31
    };
    let key = mix(seed, round);
    (1..rows.len()).for_each(|last| rows.swap(last, (mix(key, last as u64) % (last as u64 + 1)) as usize));
    rows
}
