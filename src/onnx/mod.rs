//! Models in ONNX files, as layers of an ordinary graph.
//!
//! ```no_run
//! use refrain::{DType, Graph, Mode, nn::Layer, onnx::Model, optim::{AdamW, Optimizer}};
//!
//! let model = Model::load("resnet.onnx")?.freeze("conv1.")?;
//!
//! let g = Graph::new();
//! let x = g.input("x", DType::F32, [32, 3, 224, 224]);
//! let y = g.input("y", DType::I64, [32]);
//! let loss = g.with_mode(Mode::Train, || model.forward(x)).cross_entropy(y);
//! AdamW::new(1e-3).minimize(loss);
//! # Ok::<(), refrain::Error>(())
//! ```
//!
//! `docs/onnx.md` lists the operators and the limits, and says how to export from PyTorch.

mod call;
mod constants;
mod control;
mod deciders;
mod external;
mod file;
mod fold;
mod idioms;
mod import;
mod input;
mod loss_nodes;
mod ops;
mod order;
mod provenance;
mod read;
mod roles;
mod ties;
mod training;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;

pub use input::{Input, Size};

use self::file::{Initializer, InitializerRole, OnnxFile, OnnxValueId};
use crate::base::{Error, HostTensor, IntoShape, Result, Site, inserted};
use crate::graph::{Graph, Mistake, Mode, Origin, Owner, Port, Tensor, TiedNames};
use crate::nn::Layer;

/// An ONNX model. Like any layer it borrows no graph, and declares its variables by name in each graph that it is
/// recorded in. Clones share the weights.
///
/// Outside [`Graph::with_mode`] it computes exactly what the file says. Under [`Mode::Train`]
/// dropout is active, and batch norms use the batch's statistics and update their running ones. Under
/// [`Mode::Eval`] dropout is off, and batch norms use their running statistics.
#[derive(Clone)]
#[must_use]
pub struct Model {
    file: Arc<OnnxFile>,
    /// The other names of tied initializers, without the prefix.
    ties: Arc<HashMap<OnnxValueId, TiedNames>>,
    owner: Owner,
    created_at: &'static Location<'static>,
    prefix: String,
    frozen: Vec<String>,
    /// The initializers that train, whatever their roles and `frozen` say.
    unfrozen: BTreeSet<OnnxValueId>,
    /// The mode outside [`Graph::with_mode`].
    mode: Option<Mode>,
    bound: BTreeMap<OnnxValueId, HostTensor>,
    /// The shapes of inputs for which the file gives none.
    shapes: BTreeMap<OnnxValueId, Vec<usize>>,
    /// The values of symbolic sizes.
    sizes: BTreeMap<String, usize>,
}

impl Model {
    /// Reads a file of less than 2 GiB, and any external data inside its folder.
    ///
    /// A model that uses unsupported features gives one [`Error::Unsupported`], which lists all of them.
    #[track_caller]
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let mut file = read::read(path.as_ref())?;
        order::sort_and_prune(&mut file)?;
        deciders::find(&mut file);
        roles::assign(&mut file);
        Ok(Self {
            ties: ties::find(&file).into(),
            file: file.into(),
            owner: Owner::unique(),
            created_at: Location::caller(),
            prefix: String::new(),
            frozen: Vec::new(),
            unfrozen: BTreeSet::new(),
            mode: None,
            bound: BTreeMap::new(),
            shapes: BTreeMap::new(),
            sizes: BTreeMap::new(),
        })
    }

    /// The inputs that are not [bound](Self::bind), in the file's order. Sizes that have been set are filled in.
    pub fn inputs(&self) -> Vec<Input> {
        let sized = |(value, input): &(OnnxValueId, Input)| {
            let given = self.shapes.get(value).map(|shape| shape.iter().copied().map(Size::Fixed).collect());
            let declared = input.shape().map(|shape| shape.iter().map(|size| size.resolved(&self.sizes)).collect());
            Input { shape: declared.or(given), ..input.clone() }
        };
        self.unbound_inputs().map(sized).collect()
    }

    /// The names of the outputs, in the file's order.
    pub fn outputs(&self) -> Vec<String> {
        self.file.outputs.iter().map(|&value| self.file.names[value].to_string()).collect()
    }

    /// The model's variables that a checkpoint holds: its parameters, frozen or not, and its state.
    pub fn variables(&self) -> Vec<Port> {
        self.saved_initializers().map(|initializer| self.port(initializer)).collect()
    }

    /// The floats that are taken for constants or buffers, and so never change. [`unfreeze`](Self::unfreeze) trains one.
    pub fn constants(&self) -> Vec<Port> {
        let is_held = |initializer: &&Initializer| {
            [InitializerRole::State, InitializerRole::Data].contains(&self.role(initializer))
        };
        self.trainable_initializers().filter(is_held).map(|initializer| self.port(initializer)).collect()
    }

    /// Whether the file has an active dropout, or a batch norm that uses the batch's statistics, as a model that is
    /// exported from PyTorch's `train()` has. It then predicts that way too, unless a [mode](Self::mode) is set.
    pub fn is_in_training_mode(&self) -> bool {
        training::is_in_training_mode(&self.file)
    }

    /// A sentence for each sign in the file that the model will not train as it did in PyTorch: a batch norm with
    /// `momentum=None`, an `autograd.Function`, or an option that the exporter has dropped.
    pub fn training_warnings(&self) -> Vec<String> {
        training::warnings(&self.file, |value| self.is_frozen(value))
    }

    /// Whether PyTorch's exporter has merged, transposed or renamed weights. The model still computes the same, but it
    /// trains differently, and its variables no longer match the `state_dict`.
    pub fn has_folded_weights(&self) -> bool {
        roles::has_folded_weights(&self.file)
    }

    /// Puts `prefix` in front of the name of each variable, as in `"teacher."`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Freezes the variables whose names in the file start with `prefix`. A frozen batch norm uses its running
    /// statistics in every mode, and either name of a tied weight freezes it. It is an error if no variable matches.
    #[track_caller]
    pub fn freeze(mut self, prefix: impl Into<String>) -> Result<Self> {
        let prefix = prefix.into();
        let names = || self.saved_initializers().flat_map(|initializer| self.names_of(initializer.value));
        if !names().any(|name| name.starts_with(&prefix)) {
            return Err(Error::unknown("variable", &prefix, names(), Site::caller()));
        }
        self.frozen.push(prefix);
        Ok(self)
    }

    /// Trains the tensor that has exactly this name in the file, even if it is one of the [constants](Self::constants),
    /// or under a frozen prefix.
    #[track_caller]
    pub fn unfreeze(mut self, name: &str) -> Result<Self> {
        let name_of = |initializer: &Initializer| &*self.file.names[initializer.value];
        let found =
            self.trainable_initializers().find(|initializer| self.names_of(initializer.value).any(|own| own == name));
        if let Some(&Initializer { value, .. }) = found {
            self.unfrozen.insert(value);
            return Ok(self);
        }
        if self.file.initializers.iter().any(|initializer| name_of(initializer) == name) {
            let reason = "it holds no floats, decides a shape, or is a running statistic, so it cannot be trained";
            return Err(Error::argument(format!("tensor {name:?}"), reason));
        }
        Err(Error::unknown("variable", name, self.trainable_initializers().map(name_of), Site::caller()))
    }

    /// Sets the mode that holds outside [`Graph::with_mode`], as in [`to_graph`](Self::to_graph), in place of the file's.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode: Some(mode), ..self }
    }

    /// Binds an input to constant values, [converted](HostTensor::convert) to its type. An input that [decides
    /// shapes](Input::decides_shapes) has to be bound.
    #[track_caller]
    pub fn bind(mut self, input: &str, values: &HostTensor) -> Result<Self> {
        self = self.shape(input, values.shape())?;
        let (value, input) = self.unbound_input(input)?;
        let value = *value;
        let values = values.convert(input.dtype)?;
        self.bound.insert(value, values);
        Ok(self)
    }

    /// Sets a [symbolic size](Size::Named), such as `"batch"`. [`to_graph`](Self::to_graph) needs all of them set,
    /// while [`apply`](Self::apply) takes them from its tensors.
    #[track_caller]
    pub fn size(mut self, name: &str, size: usize) -> Result<Self> {
        let declared = self.file.inputs.iter().flat_map(|(_, input)| input.shape().unwrap_or_default());
        let names: BTreeSet<_> = inserted(declared.filter_map(Size::name));
        if !names.contains(name) {
            return Err(Error::unknown("size", name, names, Site::caller()));
        }
        match self.sizes.insert(name.to_owned(), size) {
            Some(before) if before != size => {
                Err(Error::argument(format!("size {name:?}"), format!("it is {before} already")))
            }
            _ => Ok(self),
        }
    }

    /// Sets the symbolic sizes of an input from its concrete shape. It is an error if the shape contradicts the file,
    /// or a size that is already set.
    #[track_caller]
    pub fn shape(mut self, input: &str, shape: impl IntoShape) -> Result<Self> {
        let shape = shape.into_shape();
        let (value, input) = self.unbound_input(input)?.clone();
        let what = format!("input {:?}", input.name);
        match input.unify(&shape, &mut self.sizes) {
            Err(Mistake::Shape { expected, found, advice }) => {
                Err(Error::ShapeMismatch { what, expected, found, advice, at: Site::caller() })
            }
            _ => {
                self.shapes.insert(value, shape);
                Ok(self)
            }
        }
    }

    /// Records the model. It takes one tensor for each of [`inputs`](Self::inputs), and returns one for each of
    /// [`outputs`](Self::outputs).
    #[track_caller]
    pub fn apply<'g>(&self, graph: &'g Graph, inputs: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
        import::record(self, graph, inputs).unwrap_or_else(|| vec![Tensor::invalid(graph); self.file.outputs.len()])
    }

    /// A graph of the model alone, with the file's names for its inputs and outputs. Every size has to be known.
    #[track_caller]
    pub fn to_graph(&self) -> Result<Graph> {
        let graph = Graph::new();
        let mut inputs = Vec::new();
        let origin = Origin { site: self.file.site.clone(), ..graph.origin_in_scope("", "input") };
        for input in self.inputs() {
            let Some(shape) = input.fixed_shape() else {
                let reason = format!("{input} has an open size; set it with `size` or `shape`");
                return Err(Error::argument("to_graph", reason));
            };
            inputs.push(graph.with_origin(origin.clone(), || graph.input(&input.name, input.dtype, shape)));
        }
        for (name, output) in self.outputs().iter().zip(self.apply(&graph, &inputs)) {
            graph.with_origin(origin.clone(), || graph.output(name, output));
        }
        graph.check().map(|()| graph)
    }

    fn unbound_inputs(&self) -> impl Iterator<Item = &(OnnxValueId, Input)> {
        self.file.inputs.iter().filter(|(value, _)| !self.bound.contains_key(value))
    }

    #[track_caller]
    fn unbound_input(&self, name: &str) -> Result<&(OnnxValueId, Input)> {
        match self.unbound_inputs().find(|(_, input)| input.name == name) {
            Some(found) => Ok(found),
            None => {
                Err(Error::unknown("input", name, self.unbound_inputs().map(|(_, input)| input.name()), Site::caller()))
            }
        }
    }

    fn saved_initializers(&self) -> impl Iterator<Item = &Initializer> {
        self.file
            .initializers
            .iter()
            .filter(|initializer| ![InitializerRole::Constant, InitializerRole::Data].contains(&self.role(initializer)))
    }

    /// The initializers that are parameters, or could be.
    fn trainable_initializers(&self) -> impl Iterator<Item = &Initializer> {
        self.file.initializers.iter().filter(|Initializer { value, tensor, role, .. }| {
            tensor.dtype().is_float() && !self.file.decides_shapes[*value] && *role != InitializerRole::RunningStat
        })
    }

    fn role(&self, initializer: &Initializer) -> InitializerRole {
        if self.unfrozen.contains(&initializer.value) { InitializerRole::Param } else { initializer.role }
    }

    fn is_frozen(&self, value: OnnxValueId) -> bool {
        !self.unfrozen.contains(&value)
            && self.frozen.iter().any(|prefix| self.names_of(value).any(|name| name.starts_with(prefix)))
    }

    /// An initializer's name in the file, and the others that it had as a tied weight.
    fn names_of(&self, value: OnnxValueId) -> impl Iterator<Item = &str> {
        let aliases = self.ties.get(&value).into_iter().flat_map(|aliases| &aliases.certain);
        [&*self.file.names[value]].into_iter().chain(aliases.map(String::as_str))
    }

    /// The aliases of an initializer's variable.
    fn aliases(&self, value: OnnxValueId) -> Option<TiedNames> {
        let prefixed = |names: &[String]| names.iter().map(|name| format!("{}{name}", self.prefix)).collect();
        let TiedNames { certain, possible } = self.ties.get(&value)?;
        Some(TiedNames { certain: prefixed(certain), possible: prefixed(possible) })
    }

    fn port(&self, Initializer { value, tensor, .. }: &Initializer) -> Port {
        let name = format!("{}{}", self.prefix, self.file.names[*value]);
        Port { name, dtype: tensor.dtype(), shape: tensor.shape().into() }
    }
}

/// For a model with one input. The result is its first output.
impl Layer for Model {
    #[track_caller]
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        self.apply(input.graph(), &[input])[0]
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut model = f.debug_struct("Model");
        model.field("path", &self.file.path).field("inputs", &self.inputs()).field("outputs", &self.outputs());
        model.finish_non_exhaustive()
    }
}
