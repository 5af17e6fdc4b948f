//! The graph of a `.rfn` file, or of an `.onnx` file at the sizes that the command line gives.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use refrain::onnx::{Input, Model, Size};
use refrain::{Graph, HostTensor};

use crate::values::{Given, Values};
use crate::{Failure, Outcome, describe, listed, message, output};

/// The inputs of a model that are not bound, each with its values if they were given.
pub type Open = Vec<(Input, Option<Given>)>;

enum Source {
    Graph(Box<Graph>),
    Model(Model),
}

pub fn is_onnx(path: &Path) -> bool {
    output::has_extension(path, "onnx")
}

/// The graph of each file, and the given values that the last one still takes.
pub fn graphs<const N: usize>(paths: [&Path; N], values: &Values) -> Outcome<([Graph; N], Vec<Given>)> {
    let mut sources = Vec::new();
    let mut takes = Vec::new();
    let mut sizes = BTreeSet::new();
    for path in paths {
        sources.push(if is_onnx(path) {
            let model = Model::load(path)?;
            takes.extend(taken_by(&model));
            sizes.extend(open_sizes(&model.inputs()));
            Source::Model(model)
        } else {
            let graph = Graph::load(path)?;
            let ports = [graph.inputs(), graph.scalars()].concat();
            takes.extend(ports.iter().map(|port| (port.name().to_owned(), describe(port))));
            Source::Graph(graph.into())
        });
    }
    expect_sizes(values, &sizes)?;
    let given = values.read(&takes)?;
    let mut graphs = paths.map(|_| Graph::new());
    let mut left = Vec::new();
    for (graph, source) in graphs.iter_mut().zip(sources) {
        (*graph, left) = match source {
            Source::Graph(graph) => (*graph, given.clone()),
            Source::Model(model) => graph_of(model, values, &given)?,
        };
    }
    Ok((graphs, left))
}

/// The model, with the sizes of `--dim` and the inputs that decide shapes, and the values of each other input.
pub fn model(path: &Path, values: &Values) -> Outcome<(Model, Open)> {
    let model = Model::load(path)?;
    expect_sizes(values, &open_sizes(&model.inputs()))?;
    let given = values.read(&taken_by(&model))?;
    settle(model, values, &given)
}

fn taken_by(model: &Model) -> Vec<(String, String)> {
    model.inputs().iter().map(|input| (input.name().to_owned(), input.to_string())).collect()
}

fn open_sizes(inputs: &[Input]) -> BTreeSet<String> {
    let sizes = inputs.iter().flat_map(|input| input.shape().unwrap_or_default());
    sizes.filter_map(|size| if let Size::Named(name) = size { Some(name.clone()) } else { None }).collect()
}

fn expect_sizes(values: &Values, sizes: &BTreeSet<String>) -> Outcome {
    let Some((name, _)) = values.dim.iter().find(|(name, _)| !sizes.contains(name)) else { return Ok(()) };
    Err(Failure::Misuse(match sizes.len() {
        0 => format!("no size is open, so --dim cannot set {name:?}"),
        _ => format!("no open size is named {name:?}, only {}", listed(sizes.iter().map(|size| format!("{size:?}")))),
    }))
}

fn settle(mut model: Model, values: &Values, given: &[Given]) -> Outcome<(Model, Open)> {
    let sizes = open_sizes(&model.inputs());
    let mut open = Vec::new();
    for (name, size) in values.dim.iter().filter(|(name, _)| sizes.contains(name)) {
        model = model.size(name, *size).map_err(|error| Failure::Misuse(message(&error)))?;
    }
    let given: HashMap<_, _> = given.iter().map(|own| (own.name.as_str(), own)).collect();
    for input in model.inputs() {
        let mut own = given.get(input.name()).copied().cloned();
        // ONNX often holds one number in a list.
        if let Some(own) = own.as_mut().filter(|own| own.file.is_none() && input.shape() == Some(&[Size::Fixed(1)])) {
            own.tensor = HostTensor::stack(std::slice::from_ref(&own.tensor))?;
        }
        match (own, input.decides_shapes()) {
            (Some(own), true) => model = model.bind(input.name(), &own.tensor).map_err(|error| own.blame(error))?,
            (None, true) => {
                let advice = "give them with --feed NAME=FILE or --set NAME=NUMBER";
                return Err(Failure::Misuse(format!("the values of {input} decide a shape; {advice}")));
            }
            (own, false) => open.push((input, own)),
        }
    }
    Ok((model, open))
}

fn graph_of(model: Model, values: &Values, given: &[Given]) -> Outcome<(Graph, Vec<Given>)> {
    let (mut model, open) = settle(model, values, given)?;
    let mut left = Vec::new();
    for (input, own) in open {
        let Some(own) = own else { continue };
        let has_steps = input.shape().is_some_and(|shape| shape.len() + 1 == own.tensor.shape().len());
        let shape = &own.tensor.shape()[usize::from(has_steps)..];
        model = model.shape(input.name(), shape).map_err(|error| own.blame(error))?;
        left.push(own);
    }
    let open: Vec<_> = model.inputs().into_iter().filter(|input| input.fixed_shape().is_none()).collect();
    if open.is_empty() {
        return Ok((model.to_graph()?, left));
    }
    let flags = open_sizes(&open).into_iter().map(|size| format!("--dim {}=SIZE", size.escape_debug()));
    let flags = Some(listed(flags)).filter(|_| open.iter().all(|input| input.shape().is_some()));
    let advice = flags.map_or(String::new(), |flags| format!("{flags}, or ")) + "--feed NAME=FILE";
    Err(Failure::Misuse(format!("sizes are open in {}; give them with {advice}", listed(open.iter()))))
}
