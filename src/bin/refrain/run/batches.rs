//! `refrain run --batch`: cuts a data set into batches, and joins their outputs.

use std::collections::BTreeMap;
use std::ops::Range;

use refrain::inspect::Feeds;
use refrain::onnx::{Model, Size};
use refrain::{Engine, Graph, HostTensor, Mode, Port, Run, Step};

use crate::session::{SessionArgs, feeds_of};
use crate::source::{self, LoadedFile};
use crate::values::NamedTensor;
use crate::{CommandError, CommandResult, describe, note, user_message};

/// A data set in batches.
pub struct Batches {
    /// The inputs that have a row for each example.
    data: Vec<NamedTensor>,
    rows: usize,
    batch: usize,
    /// The graph of a last, partial batch, if the model leaves the size open. Otherwise that batch is padded.
    partial: Option<(Graph, Feeds)>,
    partial_step: Option<Step>,
    /// For each output, the axis of its rows. One that has none gets a leading axis of batches.
    axes: Vec<Option<usize>>,
}

/// How many rows a graph takes of an input.
#[derive(Clone, Copy, PartialEq)]
enum RowCount {
    Open,
    Fixed(usize),
}

impl Batches {
    /// Also returns the graph of a whole batch, and its feeds. `prepare` puts a model into `mode`.
    pub fn new(
        session: &SessionArgs,
        batch: usize,
        mode: Option<Mode>,
        prepare: impl Fn(Model) -> Model,
    ) -> CommandResult<(Self, Graph, Feeds)> {
        let values = &session.values;
        let (mut files, given) = source::load_files(&[&session.graph], values)?;
        let file = match files.remove(0) {
            LoadedFile::Model(model) => LoadedFile::Model(prepare(model)),
            graph => graph,
        };
        let counts = given.iter().map(|value| row_count(&file, &values.dim, value)).collect::<CommandResult<_>>()?;
        let (data, shared, fixed) = split_by_rows(given, counts, batch)?;
        let rows = data[0].tensor.shape()[0];
        if let Some(fixed) = fixed.filter(|&fixed| fixed != batch) {
            return Err(CommandError::Misuse(format!("the graph fixes the batch at {fixed}, and not {batch}")));
        }
        let batch = fixed.unwrap_or(batch.min(rows));
        for value in shared.iter().filter(|value| rows > batch && !value.tensor.shape().is_empty()) {
            note(format!("{:?} is the same for every batch", value.name));
        }
        let given_for = |count: usize| {
            let first = |value| rows_of(value, &(0..rows.min(count)), count);
            data.iter().map(first).chain(shared.iter().cloned().map(Ok)).collect::<CommandResult<Vec<_>>>()
        };
        let leftover = rows % batch;
        let mut partial = None;
        let mut other_outputs = None;
        let mut mixes_rows = false;
        let (graph, remaining) = match file {
            LoadedFile::Graph(graph) => (*graph, given_for(batch)?),
            LoadedFile::Model(model) => {
                let graph_for = |count| source::graph_of(model.clone(), values, &given_for(count)?);
                let whole = graph_for(batch)?;
                if fixed.is_some() {
                    mixes_rows = mode.map_or(model.is_in_training_mode(), |mode| mode == Mode::Train);
                } else if leftover > 0 {
                    let (graph, remaining) = graph_for(leftover)?;
                    let feeds = feeds_of(&graph, &remaining, false)?;
                    other_outputs = Some(graph.outputs());
                    partial = Some((graph, feeds));
                } else {
                    other_outputs = graph_for(2 * batch).ok().map(|(graph, _)| graph.outputs());
                }
                whole
            }
        };
        let feeds = feeds_of(&graph, &remaining, false)?;
        let ports = graph.outputs();
        let axes: Vec<_> = match other_outputs {
            Some(others) => ports.iter().zip(&others).map(varying_axis).collect::<CommandResult<_>>()?,
            None => ports.iter().map(|port| (port.shape().first() == Some(&batch)).then_some(0)).collect(),
        };
        let rowless = ports.iter().zip(&axes).filter(|(_, axis)| axis.is_none()).map(|(port, _)| describe(port));
        let rowless = crate::short_list(rowless);
        if fixed.is_some() && leftover > 0 {
            let problem =
                format!("the graph fixes the batch at {batch}, and the last {leftover} of {rows} rows fill none");
            if !rowless.is_empty() || mixes_rows {
                let affected = if mixes_rows { "a model in training mode" } else { &rowless };
                return Err(CommandError::Misuse(format!(
                    "{problem}; padding would change {affected}, so give whole batches, or export with `dynamic_shapes`"
                )));
            }
            note(format!("{problem}; they are padded with copies of the last, whose outputs are dropped"));
        } else if !rowless.is_empty() {
            note(format!("--out has a leading axis of batches for what has no rows: {rowless}"));
        }
        Ok((Self { data, rows, batch, partial, partial_step: None, axes }, graph, feeds))
    }

    pub fn count(&self) -> usize {
        self.rows.div_ceil(self.batch)
    }

    /// Captures the graph of the partial batch, if there is one.
    pub fn capture(&mut self, engine: &Engine) -> CommandResult {
        self.partial_step = self.partial.as_ref().map(|(graph, _)| engine.capture(graph)).transpose()?;
        Ok(())
    }

    /// Launches batch number `index`. `step` and `feeds` are those of a whole batch.
    pub fn replay(&mut self, index: usize, step: &mut Step, feeds: &mut Feeds) -> CommandResult<Run> {
        let rows = index * self.batch..self.rows.min((index + 1) * self.batch);
        let (step, feeds, count) = match (&mut self.partial_step, &mut self.partial) {
            (Some(step), Some((_, feeds))) if rows.len() < self.batch => (step, feeds, rows.len()),
            _ => (step, feeds, self.batch),
        };
        for value in &self.data {
            feeds.feed(&value.name, &rows_of(value, &rows, count)?.tensor).map_err(|error| {
                let file = value.file.as_deref().unwrap_or_default();
                CommandError::Failed(format!("{file}, in the batch from row {}: {}", rows.start, user_message(&error)))
            })?;
        }
        feeds.supply(step, 0)?;
        Ok(step.replay()?)
    }

    /// The number of the batch that is padded, if one is, and its real rows.
    pub fn padded(&self) -> Option<(usize, Vec<usize>)> {
        let leftover = self.rows % self.batch;
        (leftover > 0 && self.partial.is_none()).then(|| (self.rows / self.batch, (0..leftover).collect()))
    }

    /// The tensors for `--out`, from each output's results so far.
    pub fn join(
        &self,
        ports: &[Port],
        history: Vec<Vec<Option<HostTensor>>>,
    ) -> CommandResult<BTreeMap<String, HostTensor>> {
        let joined = ports.iter().zip(history).zip(&self.axes).map(|((port, results), axis)| {
            let Some(parts) = results.into_iter().collect::<Option<Vec<_>>>() else {
                let reason = "is in a `when` block that some batches did not take, so its rows cannot be joined";
                return Err(CommandError::Failed(format!("{} {reason}", describe(port))));
            };
            let tensor = axis.map_or_else(|| HostTensor::stack(&parts), |axis| HostTensor::concat(&parts, axis))?;
            Ok((port.name().to_owned(), tensor))
        });
        joined.collect()
    }
}

/// `None` for what has no rows: a single number, or a value that decides shapes.
fn row_count(file: &LoadedFile, dims: &[(String, usize)], value: &NamedTensor) -> CommandResult<Option<RowCount>> {
    let declared = match file {
        _ if value.file.is_none() => return Ok(None),
        LoadedFile::Graph(graph) => {
            let mut ports = graph.inputs().into_iter().chain(graph.scalars());
            ports
                .find(|port| port.name() == value.name)
                .map(|port| port.shape().iter().copied().map(Size::Fixed).collect())
        }
        LoadedFile::Model(model) => match model.inputs().into_iter().find(|input| input.name() == value.name) {
            Some(input) if !input.decides_shapes() => input.shape().map(<[Size]>::to_vec),
            _ => return Ok(None),
        },
    };
    let NamedTensor { name, tensor, .. } = value;
    if let Some(rank) = declared.as_ref().map(Vec::len).filter(|&rank| rank != tensor.shape().len()) {
        let file = value.file.as_deref().unwrap_or_default();
        return Err(CommandError::Failed(format!(
            "{file} holds {tensor}, but with --batch, {name:?} takes {rank} axes"
        )));
    }
    let set_by_flag = |name| dims.iter().find(|(dim, _)| dim == name).map(|&(_, size)| RowCount::Fixed(size));
    Ok(match declared.as_deref() {
        _ if tensor.shape().is_empty() => None,
        Some([Size::Fixed(size), ..]) => Some(RowCount::Fixed(*size)),
        Some([Size::Named(name), ..]) => set_by_flag(name).or(Some(RowCount::Open)),
        _ => Some(RowCount::Open),
    })
}

/// The tensors with a row for each example, of which there is at least one; those that every batch gets whole, since
/// they have just the size that the graph fixes; and the batch size, if the graph fixes it.
fn split_by_rows(
    given: Vec<NamedTensor>,
    counts: Vec<Option<RowCount>>,
    batch: usize,
) -> CommandResult<(Vec<NamedTensor>, Vec<NamedTensor>, Option<usize>)> {
    let len = |value: &NamedTensor| value.tensor.shape()[0];
    let is_cut =
        |value: &NamedTensor, count: Option<_>| count.is_some_and(|count| count != RowCount::Fixed(len(value)));
    let mut has_rows = Vec::from_iter(given.iter().zip(&counts).map(|(value, &count)| is_cut(value, count)));
    // If nothing is cut, the data is a single batch.
    let fitting = counts.iter().position(|&count| count == Some(RowCount::Fixed(batch)));
    if let Some(first) = fitting.or(counts.iter().position(Option::is_some)).filter(|_| !has_rows.contains(&true)) {
        has_rows[first] = true;
    }
    let mut data: Vec<NamedTensor> = Vec::new();
    let mut shared = Vec::new();
    let mut fixed = None;
    for ((value, count), has_rows) in given.into_iter().zip(counts).zip(has_rows) {
        if !has_rows {
            shared.push(value);
            continue;
        }
        let file = value.file.as_deref().unwrap_or_default();
        if let Some(first) = data.first().filter(|first| len(first) != len(&value)) {
            return Err(CommandError::Failed(format!(
                "{file} holds {} for {:?}, but {:?} has {} rows; each needs a row for each example",
                value.tensor,
                value.name,
                first.name,
                len(first)
            )));
        }
        if len(&value) == 0 {
            return Err(CommandError::Failed(format!("{file} has no rows")));
        }
        if let Some(RowCount::Fixed(size)) = count {
            fixed = Some(size);
        }
        data.push(value);
    }
    if data.is_empty() {
        return Err(CommandError::Misuse("--batch needs a --feed with a row for each example".to_owned()));
    }
    Ok((data, shared, fixed))
}

/// These `rows` of `value`, and then copies of the last, up to `count`.
fn rows_of(value: &NamedTensor, rows: &Range<usize>, count: usize) -> CommandResult<NamedTensor> {
    let taken = Vec::from_iter((rows.start..rows.start + count).map(|row| row.min(rows.end - 1)));
    Ok(NamedTensor { tensor: value.tensor.take(&taken)?, ..value.clone() })
}

/// The axis of an output whose size differs between two batch sizes, if one does.
fn varying_axis((port, other): (&Port, &Port)) -> CommandResult<Option<usize>> {
    let mut axes = (0..port.shape().len()).filter(|&axis| other.shape().get(axis) != Some(&port.shape()[axis]));
    match (axes.next(), axes.next()) {
        (axis, None) if port.shape().len() == other.shape().len() => Ok(axis),
        _ => Err(CommandError::Misuse(format!(
            "the output {} is {:?} at another batch size, so its batches cannot be joined along one axis",
            describe(port),
            other.shape()
        ))),
    }
}
