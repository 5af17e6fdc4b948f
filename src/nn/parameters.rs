//! What the layers with variables have in common.

use std::panic::Location;

use crate::base::{DType, IntoShape};
use crate::graph::{Graph, Init, Mistake, Owner, Recorded, Tensor, Var};

/// A parameter for a layer of your own, as PyTorch's `nn.Parameter`. It borrows no graph.
///
/// Clones share the variable. Unlike with [`Graph::param`], two separately constructed parameters with one name are a
/// recording mistake, so layers cannot share weights by accident.
#[derive(Clone, Debug)]
#[must_use]
pub struct Parameter {
    name: String,
    parameters: LayerVariables,
    shape: Vec<usize>,
    init: Init,
}

impl Parameter {
    /// An `f32` parameter.
    pub fn new(name: impl AsRef<str>, shape: impl IntoShape, init: Init) -> Self {
        Self { name: name.as_ref().to_owned(), parameters: LayerVariables::new(""), shape: shape.into_shape(), init }
    }

    /// Sets the element type.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.parameters.dtype = dtype;
        self
    }

    /// The variable, declared in `graph`.
    #[track_caller]
    pub fn var<'g>(&self, graph: &'g Graph) -> Var<'g> {
        self.parameters.declare(graph, &self.name, &self.shape, &self.init)
    }
}

/// Declares a layer's variables. It holds the layer's name and element type, and an `Owner` that only the layer's
/// clones share.
#[derive(Clone, Debug)]
pub(super) struct LayerVariables {
    name: String,
    pub dtype: DType,
    owner: Owner,
    /// Where the layer was constructed. Errors fall back on it if a call through `dyn` loses the caller's line.
    created_at: &'static Location<'static>,
}

impl LayerVariables {
    #[track_caller]
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), dtype: DType::F32, owner: Owner::unique(), created_at: Location::caller() }
    }

    /// Declares the parameter `<layer>.<part>`.
    #[track_caller]
    pub fn declare<'g>(&self, graph: &'g Graph, part: &str, shape: &[usize], init: &Init) -> Var<'g> {
        self.claim(graph.param(self.full_name(part), self.dtype, shape, init.clone()))
    }

    /// Declares the state `<layer>.<part>`.
    #[track_caller]
    pub fn state<'g>(&self, graph: &'g Graph, part: &str, dtype: DType, shape: &[usize], init: Init) -> Var<'g> {
        self.claim(graph.state(self.full_name(part), dtype, shape, init))
    }

    fn full_name(&self, part: &str) -> String {
        if self.name.is_empty() { part.to_owned() } else { format!("{}.{part}", self.name) }
    }

    /// Marks `variable` as this layer's. It is a mistake if another layer already owns it.
    #[track_caller]
    fn claim<'g>(&self, variable: Var<'g>) -> Var<'g> {
        let reason = "belongs to another layer; rename one, or clone the layer to share its weights";
        variable.graph().attempt("param", || variable.claim(self.owner, reason));
        variable
    }

    /// Records `body` under the layer's name and the caller's line.
    #[track_caller]
    pub fn record<'g>(
        &self,
        call: &'static str,
        graph: &'g Graph,
        body: impl FnOnce() -> Recorded<Tensor<'g>>,
    ) -> Tensor<'g> {
        self.attempt(call, graph, body).unwrap_or(Tensor::invalid(graph))
    }

    /// [`record`](Self::record) for any result, which is `None` after a mistake.
    #[track_caller]
    pub fn attempt<T>(&self, call: &'static str, graph: &Graph, body: impl FnOnce() -> Recorded<T>) -> Option<T> {
        graph.attempt_for(self.created_at, &self.name, call, body)
    }

    /// Checks that `input` has the layer's type, and `width` elements along its last axis.
    pub fn expect_input(&self, input: Tensor<'_>, width: usize) -> Recorded<()> {
        let dims = input.dims()?;
        if dims.last() != Some(&width) {
            let advice = match dims.last() {
                Some(found) => format!("make the layer for {found} inputs, or `flatten` or `transpose` the tensor"),
                None => "add an axis with `unsqueeze`".to_owned(),
            };
            return Err(Mistake::shape(format!("a last axis of size {width}"), &dims).advise(advice));
        }
        self.expect_dtype(input)
    }

    /// Checks that `input` has the layer's type. Under mixed precision, `f32` and the 16-bit floats count as one.
    pub fn expect_dtype(&self, input: Tensor<'_>) -> Recorded<()> {
        let is_mixed_precision = input.graph().precision().narrow().is_some();
        if input.dtype() != self.dtype && !(is_mixed_precision && input.dtype().wide() == self.dtype.wide()) {
            let mistake = Mistake::dtype(format!("{}, the layer's type", self.dtype), input.dtype());
            return Err(mistake.advise("convert the input with `cast`, or make the layer with that `dtype`"));
        }
        Ok(())
    }
}
