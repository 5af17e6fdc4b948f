//! `refrain run`

mod batches;

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::path::PathBuf;

use refrain::onnx::Model;
use refrain::{DType, Error, HostTensor, Mode, Port, Run};
use serde_json::{Map, Value, json};

use self::batches::Batches;
use crate::file_kind::FileKind;
use crate::session::SessionArgs;
use crate::{CommandError, CommandResult, describe, output, short_list, source, warning};

/// How many launches may be queued ahead of the one whose outputs are printed.
const MAX_IN_FLIGHT: usize = 3;
/// How many elements of an output a line of text shows.
const MAX_SHOWN_ELEMENTS: usize = 8;

#[derive(Clone, Copy, clap::ValueEnum)]
enum ModeName {
    /// Without dropout, and with the running statistics of batch norms
    Eval,
    /// With dropout, and with each batch's statistics, which update the running ones
    Train,
}

/// Replay a graph, and print each step's outputs
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  refrain run graphs/mlp.rfn --feed x=images.npy --feed y=labels.npy --set lr=0.001 --save mlp.safetensors\n  \
    refrain run model.onnx --feed x=images.npy --batch 256 --out logits.safetensors"
)]
pub struct RunArgs {
    #[command(flatten)]
    session: SessionArgs,
    /// After the last batch comes the first again [default: the number of batches, or 1]
    #[arg(long)]
    steps: Option<usize>,
    /// Predict on a whole data set, this many rows at a time. The feeds have a row for each example, and so does --out
    #[arg(long, value_name = "ROWS", value_parser = crate::count_parser(u32::MAX as usize))]
    #[arg(conflicts_with_all = ["steps", "save", "proto"])]
    batch: Option<usize>,
    /// How an ONNX model runs [default: as it was exported]
    #[arg(long, value_enum)]
    mode: Option<ModeName>,
    /// Write a checkpoint at the end
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Write the outputs as safetensors, or the only one as a .pb file (TensorProto). With a batch for each step, or
    /// several steps, each has a leading axis of steps
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Write one output of the last step as a TensorProto. If its `when` block was not taken, that has no values
    #[arg(long, value_name = "NAME=FILE")]
    proto: Vec<String>,
    /// Print one JSON object a step, with every element
    #[arg(long)]
    json: bool,
}

/// The first `limit` elements of a tensor. JSON has no NaN or infinity, so those become strings.
fn json_elements(tensor: &HostTensor, limit: usize) -> refrain::Result<Vec<Value>> {
    let float = |shortest: String| {
        shortest
            .parse()
            .ok()
            .and_then(serde_json::Number::from_f64)
            .map_or(shortest.to_lowercase().into(), Value::Number)
    };
    Ok(match tensor.dtype() {
        DType::Bool => tensor.to_vec::<bool>()?.into_iter().take(limit).map(Value::from).collect(),
        DType::F64 => tensor.to_vec::<f64>()?.iter().take(limit).map(|x| float(format!("{x:?}"))).collect(),
        // `DType` is non-exhaustive outside the library, so the types cannot be listed here.
        dtype if dtype.is_float() => {
            tensor.to_vec::<f32>()?.iter().take(limit).map(|x| float(format!("{x:?}"))).collect()
        }
        _ => tensor.to_vec::<i64>()?.into_iter().take(limit).map(Value::from).collect(),
    })
}

impl RunArgs {
    pub fn run(&self, out: &mut impl Write) -> CommandResult {
        if self.mode.is_some() && !source::is_onnx(&self.session.graph) {
            return Err(CommandError::Misuse(
                "--mode is for an .onnx file; a .rfn graph keeps the mode that it was recorded in".to_owned(),
            ));
        }
        let in_mode = |model| self.in_mode(model);
        let (mut batches, graph, mut feeds) = match self.batch {
            Some(batch) => Batches::new(&self.session, batch, self.mode(), in_mode)
                .map(|(all, graph, feeds)| (Some(all), graph, feeds)),
            None => self.session.graph_with(false, in_mode).map(|(graph, feeds)| (None, graph, feeds)),
        }?;
        let padded = batches.as_ref().and_then(Batches::padded);
        let ports = graph.outputs();
        let steps = self.steps.or(batches.as_ref().map(Batches::count)).or(feeds.batches()).unwrap_or(1);
        let proto_outputs = self.proto_outputs(&ports)?;
        let is_proto = self.out.as_deref().map(FileKind::of) == Some(FileKind::Proto);
        if is_proto && ports.len() != 1 {
            return Err(CommandError::Misuse(format!(
                "a .pb file holds one tensor, not {}; use --proto NAME=FILE",
                ports.len()
            )));
        }
        let files: Vec<_> =
            [&self.save, &self.out].into_iter().chain(proto_outputs.iter().map(|(_, file)| file)).collect();
        // Only `--save` may overwrite the checkpoint that the run resumed from.
        output::expect_writable(&files, &self.session.files(false))?;
        output::expect_writable(&files[1..], &self.session.files(true))?;
        self.save.iter().try_for_each(|file| self.session.weights.expect_no_part(file))?;
        if self.out.as_deref().map(FileKind::of) == Some(FileKind::Npy) {
            return Err(CommandError::Misuse("--out writes safetensors or a .pb file, and no .npy file".to_owned()));
        }
        if self.out.as_deref().map(FileKind::of) == Some(FileKind::Npz) {
            warning("--out writes safetensors, which `numpy.load` does not read, whatever the file's name");
        }
        let engine = self.session.engine(&graph)?;
        let mut step = engine.capture(&graph)?;
        batches.iter_mut().try_for_each(|batches| batches.capture(&engine))?;
        self.session.weights.report(&engine)?;
        let mut runs = VecDeque::new();
        let mut history = vec![Vec::new(); ports.len()];

        let mut steps_done = 0;
        let mut is_stdout_open = true;
        let mut last = Vec::new();
        let mut report = |run: Run| -> CommandResult {
            run.wait()?;
            let results = ports.iter().map(|port| match (run.tensor(port.name()), &padded) {
                (Err(Error::DeadOutput { .. }), _) => Ok(None),
                (Ok(tensor), Some((index, rows))) if *index == steps_done => tensor.take(rows).map(Some),
                (result, _) => result.map(Some),
            });
            let results = results.collect::<refrain::Result<Vec<_>>>()?;
            steps_done += 1;
            match if is_stdout_open { self.print(steps_done, &ports, &results, out) } else { Ok(()) } {
                // `refrain run --save .. | head` still has to finish its run.
                Err(CommandError::BrokenPipe) if files.iter().any(|file| file.is_some()) => is_stdout_open = false,
                printed => printed?,
            }
            last.clone_from(&results);
            history
                .iter_mut()
                .zip(results)
                .filter(|_| self.out.is_some())
                .for_each(|(results_so_far, result)| results_so_far.push(result));
            Ok(())
        };
        let replayed = (0..steps).try_for_each(|index| {
            runs.push_back(match &mut batches {
                Some(batches) => batches.replay(index, &mut step, &mut feeds)?,
                None => feeds.supply(&mut step, index).and_then(|()| step.replay())?,
            });
            if runs.len() > MAX_IN_FLIGHT { runs.pop_front().map_or(Ok(()), &mut report) } else { Ok(()) }
        });
        // Launches that are still in flight take effect too, up to the first that failed, so report them.
        let drained = runs.into_iter().try_for_each(&mut report);
        let outcome = replayed.and(drained);

        // The steps before a failure took effect, so they are saved too.
        if outcome.is_ok() || steps_done > 0 {
            self.save.iter().try_for_each(|file| engine.save(file))?;
            if let Some(file) = &self.out {
                let tensors = match &batches {
                    Some(batches) => batches.join(&ports, history)?,
                    None => stack_outputs(&ports, history, steps != 1 || feeds.batches().is_some())?,
                };
                match is_proto {
                    true => output::write(Some(file), proto(&ports[0], tensors.get(ports[0].name()))?, out)?,
                    false => HostTensor::save_all(file, &tensors)?,
                }
            }
            for (index, file) in proto_outputs {
                output::write(file.as_deref(), proto(&ports[index], last.get(index).and_then(Option::as_ref))?, out)?;
            }
        }
        outcome
    }

    fn mode(&self) -> Option<Mode> {
        self.mode.map(|name| match name {
            ModeName::Eval => Mode::Eval,
            ModeName::Train => Mode::Train,
        })
    }

    fn in_mode(&self, model: Model) -> Model {
        match self.mode() {
            Some(mode) => model.mode(mode),
            None if model.is_in_training_mode() => {
                warning(
                    "the model was exported in training mode, so it runs with dropout or with each batch's statistics; \
                    --mode eval turns those off, and --mode train keeps them",
                );
                model
            }
            None => model,
        }
    }

    /// The output index and the file of each `--proto`. Names and paths may both contain a `=`, so the graph's output
    /// names decide where to split.
    fn proto_outputs(&self, ports: &[Port]) -> CommandResult<Vec<(usize, Option<PathBuf>)>> {
        let parsed = self.proto.iter().map(|argument| {
            let mut splits = argument.rmatch_indices('=').map(|(end, _)| (&argument[..end], &argument[end + 1..]));
            let found = splits
                .find_map(|(name, file)| Some((ports.iter().position(|port| port.name() == name)?, Some(file.into()))));
            found.ok_or_else(|| {
                CommandError::Misuse(format!(
                    "{argument:?} is not NAME=FILE for one of {}",
                    short_list(ports.iter().map(describe))
                ))
            })
        });
        parsed.collect()
    }

    fn print(
        &self,
        step: usize,
        ports: &[Port],
        results: &[Option<HostTensor>],
        out: &mut impl Write,
    ) -> CommandResult {
        let mut line = format!("step {step}");
        let mut object = Map::new();
        for (port, result) in ports.iter().zip(results) {
            let mut elements = result
                .as_ref()
                .map(|tensor| json_elements(tensor, if self.json { usize::MAX } else { MAX_SHOWN_ELEMENTS }))
                .transpose()?;
            let value =
                if port.shape().is_empty() { elements.as_mut().and_then(Vec::pop) } else { elements.map(Value::Array) };
            let text = value
                .as_ref()
                .map_or("(not taken)".to_owned(), |value| value.to_string().replace('"', "").replace(',', ", "));
            let is_truncated =
                result.as_ref().is_some_and(|tensor| tensor.shape().iter().product::<usize>() > MAX_SHOWN_ELEMENTS);
            line += &format!(
                "  {} {}",
                port.name().escape_debug(),
                if is_truncated { text.replace(']', ", ..]") } else { text }
            );
            object.insert(port.name().to_owned(), value.unwrap_or_default());
        }
        Ok(if self.json {
            writeln!(out, "{}", json!({ "step": step, "outputs": object }))
        } else {
            writeln!(out, "{line}")
        }?)
    }
}

fn proto(port: &Port, tensor: Option<&HostTensor>) -> refrain::Result<Vec<u8>> {
    tensor.map_or_else(|| Ok(port.to_dead_proto()), HostTensor::to_proto)
}

/// The tensors for `--out`, stacked along a leading axis of steps if `has_steps`. An output of a `when` block holds
/// only the steps that took the block, and `<name>.steps` lists those.
fn stack_outputs(
    ports: &[Port],
    history: Vec<Vec<Option<HostTensor>>>,
    has_steps: bool,
) -> CommandResult<BTreeMap<String, HostTensor>> {
    let mut tensors = BTreeMap::new();
    for (port, results) in ports.iter().zip(history) {
        let (steps, mut taken): (Vec<i64>, Vec<_>) =
            (1..).zip(&results).filter_map(|(step, result)| Some((step, result.clone()?))).unzip();
        if steps.len() < results.len() {
            let mut key = format!("{}.steps", port.name());
            while ports.iter().any(|port| port.name() == key) {
                key.push('_');
            }
            tensors.insert(key, HostTensor::new(&steps, [steps.len()])?);
        }
        let tensor = if has_steps && !taken.is_empty() { Some(HostTensor::stack(&taken)?) } else { taken.pop() };
        tensors.extend(tensor.map(|tensor| (port.name().to_owned(), tensor)));
    }
    Ok(tensors)
}
