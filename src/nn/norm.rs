use super::Layer;
use super::parameters::LayerVariables;
use crate::base::DType;
use crate::graph::{Graph, Init, Tensor, Var};

/// [`Tensor::layer_norm`], times `<name>.weight` and plus `<name>.bias`, which start at 1 and 0.
#[derive(Clone, Debug)]
#[must_use]
pub struct LayerNorm {
    parameters: LayerVariables,
    width: usize,
    eps: f64,
    weight: Init,
    bias: Option<Init>,
}

impl LayerNorm {
    /// An `f32` layer for a last axis of size `width`, with an `eps` of 1e-5.
    #[track_caller]
    pub fn new(name: impl AsRef<str>, width: usize) -> Self {
        let parameters = LayerVariables::new(name.as_ref());
        Self { parameters, width, eps: 1e-5, weight: Init::Constant(1.0), bias: Some(Init::Zeros) }
    }

    /// Sets the epsilon that is added to the variance.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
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
        self.parameters.declare(graph, "weight", &[self.width], &self.weight)
    }

    /// The bias, declared in `graph`, if the layer has one.
    #[track_caller]
    pub fn bias<'g>(&self, graph: &'g Graph) -> Option<Var<'g>> {
        Some(self.parameters.declare(graph, "bias", &[self.width], self.bias.as_ref()?))
    }
}

impl Layer for LayerNorm {
    #[track_caller]
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        let graph = input.graph();
        self.parameters.record("layer_norm", graph, || {
            self.parameters.expect_input(input, self.width)?;
            let scaled = input.cast(input.dtype().wide()).layer_norm(self.eps) * self.weight(graph);
            Ok(self.bias(graph).map_or(scaled, |bias| scaled + bias).cast(result_dtype(input, &self.parameters)))
        })
    }
}

/// [`Tensor::rms_norm`], times `<name>.weight`, which starts at 1.
#[derive(Clone, Debug)]
#[must_use]
pub struct RmsNorm {
    parameters: LayerVariables,
    width: usize,
    eps: Option<f64>,
    weight: Init,
}

impl RmsNorm {
    /// An `f32` layer for a last axis of size `width`. As in PyTorch, `eps` is the machine epsilon
    /// of the type that it computes in.
    #[track_caller]
    pub fn new(name: impl AsRef<str>, width: usize) -> Self {
        Self { parameters: LayerVariables::new(name.as_ref()), width, eps: None, weight: Init::Constant(1.0) }
    }

    /// Sets the epsilon that is added to the mean square.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps: Some(eps), ..self }
    }

    /// Sets the element type of the weight, which the input has to match.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.parameters.dtype = dtype;
        self
    }

    /// Sets the weight's initializer.
    pub fn init(self, weight: Init) -> Self {
        Self { weight, ..self }
    }

    /// The weight, declared in `graph`.
    #[track_caller]
    pub fn weight<'g>(&self, graph: &'g Graph) -> Var<'g> {
        self.parameters.declare(graph, "weight", &[self.width], &self.weight)
    }
}

impl Layer for RmsNorm {
    #[track_caller]
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        let graph = input.graph();
        self.parameters.record("rms_norm", graph, || {
            self.parameters.expect_input(input, self.width)?;
            let epsilon = match input.dtype() {
                DType::F64 => f64::EPSILON,
                DType::F32 | DType::BF16 | DType::F16 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => {
                    f32::EPSILON.into()
                }
            };
            let normalised = input.cast(input.dtype().wide()).rms_norm(self.eps.unwrap_or(epsilon));
            Ok((normalised * self.weight(graph)).cast(result_dtype(input, &self.parameters)))
        })
    }
}

/// The type that a norm rounds to, once, after its weight and bias. The two types differ only under mixed precision.
fn result_dtype(input: Tensor<'_>, parameters: &LayerVariables) -> DType {
    if input.dtype() == parameters.dtype { parameters.dtype } else { parameters.dtype.wide() }
}
