use super::Layer;
use super::parameters::LayerVariables;
use crate::base::DType;
use crate::graph::{Graph, Init, Tensor, Var};

/// `x Wᵀ + b` over the last axis, with `<name>.weight` of shape `[outputs, inputs]` and `<name>.bias`.
///
/// Both start uniform within `±1 / sqrt(inputs)`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Linear {
    parameters: LayerVariables,
    inputs: usize,
    outputs: usize,
    weight: Init,
    bias: Option<Init>,
}

impl Linear {
    /// An `f32` layer with a bias.
    #[track_caller]
    pub fn new(name: impl AsRef<str>, inputs: usize, outputs: usize) -> Self {
        let bound = if inputs == 0 { 0.0 } else { 1.0 / (inputs as f64).sqrt() };
        let init = Init::Uniform { low: -bound, high: bound };
        Self { parameters: LayerVariables::new(name.as_ref()), inputs, outputs, weight: init.clone(), bias: Some(init) }
    }

    /// Leaves the bias out.
    pub fn no_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Sets the element type of the parameters, which the input has to match.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.parameters.dtype = dtype;
        self
    }

    /// Sets the weight's initializer.
    pub fn init(self, weight: Init) -> Self {
        Self { weight, ..self }
    }

    /// Adds a bias, if there is none, and sets its initializer.
    pub fn bias_init(self, bias: Init) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The weight, declared in `graph`.
    #[track_caller]
    pub fn weight<'g>(&self, graph: &'g Graph) -> Var<'g> {
        self.parameters.declare(graph, "weight", &[self.outputs, self.inputs], &self.weight)
    }

    /// The bias, declared in `graph`, if the layer has one.
    #[track_caller]
    pub fn bias<'g>(&self, graph: &'g Graph) -> Option<Var<'g>> {
        Some(self.parameters.declare(graph, "bias", &[self.outputs], self.bias.as_ref()?))
    }
}

impl Layer for Linear {
    #[track_caller]
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        let graph = input.graph();
        self.parameters.record("linear", graph, || {
            self.parameters.expect_input(input, self.inputs)?;
            let projected = input.matmul(self.weight(graph).get().t());
            Ok(self.bias(graph).map_or(projected, |bias| projected + bias.get().cast(projected.dtype())))
        })
    }
}
