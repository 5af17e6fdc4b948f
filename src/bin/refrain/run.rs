//! `refrain run`

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::path::PathBuf;

use refrain::{DType, Error, HostTensor, Port, Run};
use serde_json::{Map, Value, json};

use crate::session::Session;
use crate::{Failure, Outcome, describe, listed, output};

/// Launches that may be ahead of the one that is printed.
const IN_FLIGHT: usize = 3;
/// The elements of an output that a line of text shows.
const SHOWN: usize = 8;

/// Replay a graph, and print each step's outputs
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  refrain run graphs/mlp.rfn --feed x=images.npy --feed y=labels.npy --set lr=0.001 --save mlp.safetensors\n  \
    refrain run model.onnx --feed x=images.npy --out logits.safetensors"
)]
pub struct Replay {
    #[command(flatten)]
    session: Session,
    /// After the last batch comes the first again [default: the number of batches, or 1]
    #[arg(long)]
    steps: Option<usize>,
    /// Write a checkpoint at the end
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Write the outputs as safetensors, or the only one as a .pb file (TensorProto). With batches or several steps, each
    /// has a leading axis of steps
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Write one output of the last step as a TensorProto. If its `when` block was not taken, that has no values
    #[arg(long, value_name = "NAME=FILE")]
    proto: Vec<String>,
    /// Print one JSON object a step, with every element
    #[arg(long)]
    json: bool,
}

/// The first elements of a tensor. JSON has no NaN or infinity, so those are text.
fn elements(tensor: &HostTensor, limit: usize) -> refrain::Result<Vec<Value>> {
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
        dtype if dtype.is_float() => {
            tensor.to_vec::<f32>()?.iter().take(limit).map(|x| float(format!("{x:?}"))).collect()
        }
        _ => tensor.to_vec::<i64>()?.into_iter().take(limit).map(Value::from).collect(),
    })
}

impl Replay {
    pub fn run(&self, out: &mut impl Write) -> Outcome {
        let (graph, feeds) = self.session.graph(false)?;
        let ports = graph.outputs();
        let steps = self.steps.or(feeds.batches()).unwrap_or(1);
        // A run may save over the checkpoint that it resumed from.
        let protos = self.protos(&ports)?;
        let is_proto = self.out.as_deref().is_some_and(|file| output::has_extension(file, "pb"));
        if is_proto && ports.len() != 1 {
            return Err(Failure::Misuse(format!(
                "a .pb file holds one tensor, not {}; use --proto NAME=FILE",
                ports.len()
            )));
        }
        let files: Vec<_> = [&self.save, &self.out].into_iter().chain(protos.iter().map(|(_, file)| file)).collect();
        output::expect_writable(&files, &self.session.files(false))?;
        output::expect_writable(&files[1..], &self.session.files(true))?;
        if self.out.as_deref().is_some_and(|file| output::has_extension(file, "npy")) {
            return Err(Failure::Misuse("--out writes safetensors or a .pb file, and no .npy file".to_owned()));
        }
        let engine = self.session.engine()?;
        let mut step = engine.capture(&graph)?;
        let mut runs = VecDeque::new();
        let mut kept = vec![Vec::new(); ports.len()];

        let mut done = 0;
        let mut is_read = true;
        let mut last = Vec::new();
        let mut report = |run: Run| -> Outcome {
            run.wait()?;
            let results = ports.iter().map(|port| match run.tensor(port.name()) {
                Err(Error::DeadOutput { .. }) => Ok(None),
                result => result.map(Some),
            });
            let results = results.collect::<refrain::Result<Vec<_>>>()?;
            done += 1;
            match if is_read { self.print(done, &ports, &results, out) } else { Ok(()) } {
                // `refrain run --save .. | head` still has to finish its run.
                Err(Failure::Unread) if files.iter().any(|file| file.is_some()) => is_read = false,
                printed => printed?,
            }
            last.clone_from(&results);
            kept.iter_mut().zip(results).filter(|_| self.out.is_some()).for_each(|(all, result)| all.push(result));
            Ok(())
        };
        let replayed = (0..steps).try_for_each(|number| {
            runs.push_back(feeds.supply(&mut step, number).and_then(|()| step.replay())?);
            if runs.len() > IN_FLIGHT { runs.pop_front().map_or(Ok(()), &mut report) } else { Ok(()) }
        });
        // Launches in flight have happened, up to the first that failed.
        let drained = runs.into_iter().try_for_each(&mut report);
        let ended = replayed.and(drained);

        // The steps before a failure have happened, so they are saved too.
        if ended.is_ok() || done > 0 {
            self.save.iter().try_for_each(|file| engine.save(file))?;
            if let Some(file) = &self.out {
                let tensors = stacked(&ports, kept, steps != 1 || feeds.batches().is_some())?;
                match is_proto {
                    true => output::write(Some(file), proto(&ports[0], tensors.get(ports[0].name()))?, out)?,
                    false => HostTensor::save_all(file, &tensors)?,
                }
            }
            for (number, file) in protos {
                output::write(file.as_deref(), proto(&ports[number], last.get(number).and_then(Option::as_ref))?, out)?;
            }
        }
        ended
    }

    /// The number and the file of each `--proto`. Names and paths may both hold a `=`, so the graph decides where one ends.
    fn protos(&self, ports: &[Port]) -> Outcome<Vec<(usize, Option<PathBuf>)>> {
        let each = self.proto.iter().map(|argument| {
            let mut splits = argument.rmatch_indices('=').map(|(end, _)| (&argument[..end], &argument[end + 1..]));
            let found = splits
                .find_map(|(name, file)| Some((ports.iter().position(|port| port.name() == name)?, Some(file.into()))));
            found.ok_or_else(|| {
                Failure::Misuse(format!(
                    "{argument:?} is not NAME=FILE for one of {}",
                    listed(ports.iter().map(describe))
                ))
            })
        });
        each.collect()
    }

    fn print(&self, step: usize, ports: &[Port], results: &[Option<HostTensor>], out: &mut impl Write) -> Outcome {
        let mut line = format!("step {step}");
        let mut object = Map::new();
        for (port, result) in ports.iter().zip(results) {
            let mut all = result
                .as_ref()
                .map(|tensor| elements(tensor, if self.json { usize::MAX } else { SHOWN }))
                .transpose()?;
            let value = if port.shape().is_empty() { all.as_mut().and_then(Vec::pop) } else { all.map(Value::Array) };
            let text = value
                .as_ref()
                .map_or("(not taken)".to_owned(), |value| value.to_string().replace('"', "").replace(',', ", "));
            let is_cut = value.is_some() && port.shape().iter().product::<usize>() > SHOWN;
            line +=
                &format!("  {} {}", port.name().escape_debug(), if is_cut { text.replace(']', ", ..]") } else { text });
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

/// An output of a `when` block holds only the steps that took it, and `<name>.steps` says which those are.
fn stacked(
    ports: &[Port],
    kept: Vec<Vec<Option<HostTensor>>>,
    has_steps: bool,
) -> Outcome<BTreeMap<String, HostTensor>> {
    let mut tensors = BTreeMap::new();
    for (port, results) in ports.iter().zip(kept) {
        let (steps, mut taken): (Vec<i64>, Vec<_>) =
            (1..).zip(&results).filter_map(|(step, result)| Some((step, result.clone()?))).unzip();
        if steps.len() < results.len() {
            let mut key = format!("{}.steps", port.name());
            while ports.iter().any(|port| port.name() == key) {
                key.push('_');
            }
            tensors.insert(key, HostTensor::new(&steps, [steps.len()])?);
        }
        let all = if has_steps && !taken.is_empty() { Some(HostTensor::stack(&taken)?) } else { taken.pop() };
        tensors.extend(all.map(|all| (port.name().to_owned(), all)));
    }
    Ok(tensors)
}
