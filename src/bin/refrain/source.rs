//! The graph of a `.rfn` file, or of an `.onnx` file at the sizes that the command line gives.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use refrain::onnx::{Input, Model, Size};
use refrain::{Graph, HostTensor};

use crate::file_kind::FileKind;
use crate::values::{NamedTensor, ValueArgs};
use crate::{CommandError, CommandResult, describe, short_list, user_message};

/// The inputs of a model that are not bound, each with its tensor if the command line gives one.
pub type UnboundInputs = Vec<(Input, Option<NamedTensor>)>;

pub enum LoadedFile {
    Graph(Box<Graph>),
    Model(Model),
}

pub fn is_onnx(path: &Path) -> bool {
    FileKind::of(path) == FileKind::Onnx
}

/// The graph of each file, and the given tensors that remain to be fed to the last graph.
pub fn graphs<const N: usize>(paths: [&Path; N], values: &ValueArgs) -> CommandResult<([Graph; N], Vec<NamedTensor>)> {
    graphs_with(paths, values, |model| model)
}

/// [`graphs`], with each ONNX model passed through `prepare` before it is recorded.
pub fn graphs_with<const N: usize>(
    paths: [&Path; N],
    values: &ValueArgs,
    prepare: impl Fn(Model) -> Model,
) -> CommandResult<([Graph; N], Vec<NamedTensor>)> {
    let (sources, given) = load_files(&paths, values)?;
    let mut graphs = paths.map(|_| Graph::new());
    let mut remaining = Vec::new();
    for (graph, source) in graphs.iter_mut().zip(sources) {
        (*graph, remaining) = match source {
            LoadedFile::Graph(graph) => (*graph, given.clone()),
            LoadedFile::Model(model) => graph_of(prepare(model), values, &given)?,
        };
    }
    Ok((graphs, remaining))
}

/// Each file, and the tensors that the command line gives for any of them.
pub fn load_files(paths: &[&Path], values: &ValueArgs) -> CommandResult<(Vec<LoadedFile>, Vec<NamedTensor>)> {
    let mut sources = Vec::new();
    let mut accepted = Vec::new();
    let mut sizes = BTreeSet::new();
    for path in paths {
        sources.push(if is_onnx(path) {
            let model = Model::load(path)?;
            accepted.extend(accepted_names(&model));
            sizes.extend(open_sizes(&model.inputs()));
            LoadedFile::Model(model)
        } else {
            let graph = Graph::load(path)?;
            let ports = [graph.inputs(), graph.scalars()].concat();
            accepted.extend(ports.iter().map(|port| (port.name().to_owned(), describe(port))));
            LoadedFile::Graph(graph.into())
        });
    }
    check_dim_names(values, &sizes)?;
    Ok((sources, values.read(&accepted)?))
}

/// Loads a model, sets the sizes of `--dim`, and binds the inputs that decide shapes. Also returns the other inputs.
pub fn model(path: &Path, values: &ValueArgs) -> CommandResult<(Model, UnboundInputs)> {
    let model = Model::load(path)?;
    check_dim_names(values, &open_sizes(&model.inputs()))?;
    let given = values.read(&accepted_names(&model))?;
    apply_dims_and_bind(model, values, &given)
}

/// The name and the description of each input.
fn accepted_names(model: &Model) -> Vec<(String, String)> {
    model.inputs().iter().map(|input| (input.name().to_owned(), input.to_string())).collect()
}

fn open_sizes(inputs: &[Input]) -> BTreeSet<String> {
    let sizes = inputs.iter().flat_map(|input| input.shape().unwrap_or_default());
    sizes.filter_map(|size| if let Size::Named(name) = size { Some(name.clone()) } else { None }).collect()
}

fn check_dim_names(values: &ValueArgs, sizes: &BTreeSet<String>) -> CommandResult {
    let Some((name, _)) = values.dim.iter().find(|(name, _)| !sizes.contains(name)) else { return Ok(()) };
    Err(CommandError::Misuse(match sizes.len() {
        0 => format!("no size is open, so --dim cannot set {name:?}"),
        _ => {
            format!("no open size is named {name:?}, only {}", short_list(sizes.iter().map(|size| format!("{size:?}"))))
        }
    }))
}

fn apply_dims_and_bind(
    mut model: Model,
    values: &ValueArgs,
    given: &[NamedTensor],
) -> CommandResult<(Model, UnboundInputs)> {
    let sizes = open_sizes(&model.inputs());
    let mut open = Vec::new();
    for (name, size) in values.dim.iter().filter(|(name, _)| sizes.contains(name)) {
        model = model.size(name, *size).map_err(|error| CommandError::Misuse(user_message(&error)))?;
    }
    let given: HashMap<_, _> = given.iter().map(|value| (value.name.as_str(), value)).collect();
    for input in model.inputs() {
        let mut value = given.get(input.name()).copied().cloned();
        // ONNX models often take a single number as a tensor of shape `[1]`, which `--set` has to fit.
        if let Some(value) =
            value.as_mut().filter(|value| value.file.is_none() && input.shape() == Some(&[Size::Fixed(1)]))
        {
            value.tensor = HostTensor::stack(std::slice::from_ref(&value.tensor))?;
        }
        match (value, input.decides_shapes()) {
            (Some(value), true) => {
                model = model.bind(input.name(), &value.tensor).map_err(|error| value.error_in_source(error))?
            }
            (None, true) => {
                let advice = "give them with --feed NAME=FILE or --set NAME=NUMBER";
                return Err(CommandError::Misuse(format!("the values of {input} decide a shape; {advice}")));
            }
            (value, false) => open.push((input, value)),
        }
    }
    Ok((model, open))
}

/// The graph of `model` at the sizes of `given`, and those of `given` that remain to be fed.
pub fn graph_of(model: Model, values: &ValueArgs, given: &[NamedTensor]) -> CommandResult<(Graph, Vec<NamedTensor>)> {
    let (mut model, open) = apply_dims_and_bind(model, values, given)?;
    let mut remaining = Vec::new();
    for (input, value) in open {
        let Some(value) = value else { continue };
        let has_steps = input.shape().is_some_and(|shape| shape.len() + 1 == value.tensor.shape().len());
        let shape = &value.tensor.shape()[usize::from(has_steps)..];
        model = model.shape(input.name(), shape).map_err(|error| value.error_in_source(error))?;
        remaining.push(value);
    }
    let open: Vec<_> = model.inputs().into_iter().filter(|input| input.fixed_shape().is_none()).collect();
    if open.is_empty() {
        return Ok((model.to_graph()?, remaining));
    }
    let flags = open_sizes(&open).into_iter().map(|size| format!("--dim {}=SIZE", size.escape_debug()));
    let flags = Some(short_list(flags)).filter(|_| open.iter().all(|input| input.shape().is_some()));
    let advice = flags.map_or(String::new(), |flags| format!("{flags}, or ")) + "--feed NAME=FILE";
    Err(CommandError::Misuse(format!("sizes are open in {}; give them with {advice}", short_list(open.iter()))))
}
