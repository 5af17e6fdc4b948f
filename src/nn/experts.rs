use super::Layer;
use super::parameters::LayerVariables;
use crate::base::DType;
use crate::graph::{Graph, Init, Mistake, Recorded, Tensor, Var};

/// A mixture of SwiGLU experts, as in Mixtral, which drops no token however unevenly they are routed.
///
/// Its parameters are `<name>.router` of `[experts, width]`, `<name>.gate_proj` and `<name>.up_proj` of `[experts, hidden, width]`, and
/// `<name>.down_proj` of `[experts, width, hidden]`. Each starts uniform within `±1 / sqrt(inputs)`.
///
/// ```
/// # use refrain::{DType, Graph, nn::MixtureOfExperts};
/// let g = Graph::new();
/// let x = g.input("x", DType::F32, [4, 16, 32]);
/// let (y, imbalance) = MixtureOfExperts::new("moe", 32, 64, 8).top_k(2).forward_with_loss(x);
/// g.output("loss", y.square().mean_all() + 0.01 * imbalance);
/// # g.check().unwrap();
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "moe")]
pub struct MixtureOfExperts {
    parameters: LayerVariables,
    width: usize,
    hidden: usize,
    experts: usize,
    top_k: usize,
    init: Option<Init>,
}

impl MixtureOfExperts {
    /// An `f32` layer that sends each token to two experts, or to the only one.
    #[track_caller]
    pub fn new(name: impl AsRef<str>, width: usize, hidden: usize, experts: usize) -> Self {
        Self {
            parameters: LayerVariables::new(name.as_ref()),
            width,
            hidden,
            experts,
            top_k: experts.min(2),
            init: None,
        }
    }

    /// Sets how many experts each token goes to. Their probabilities are scaled to add up to 1, unless there is only one, whose
    /// probability the router needs for its gradient.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Sets the element type of the parameters, which the input has to match.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.parameters.dtype = dtype;
        self
    }

    /// Sets the initializer of all parameters.
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }

    /// The router's weights, declared in `graph`.
    #[track_caller]
    pub fn router<'g>(&self, graph: &'g Graph) -> Var<'g> {
        self.declare(graph, "router", &[self.experts, self.width])
    }

    /// The output, and the Switch Transformer's loss for balancing the load, which is 1 if all experts get as many tokens.
    #[track_caller]
    pub fn forward_with_loss<'g>(&self, input: Tensor<'g>) -> (Tensor<'g>, Tensor<'g>) {
        let graph = input.graph();
        let recorded = self.parameters.attempt("mixture_of_experts", graph, || self.mix(input));
        recorded.unwrap_or((Tensor::invalid(graph), Tensor::invalid(graph)))
    }

    fn mix<'g>(&self, input: Tensor<'g>) -> Recorded<(Tensor<'g>, Tensor<'g>)> {
        let Self { width, hidden, experts, top_k, .. } = *self;
        let graph = input.graph();
        self.parameters.expect_input(input, width)?;
        if !(1..=experts).contains(&top_k) {
            return Err(Mistake::argument(format!("a token cannot go to {top_k} of {experts} experts")));
        }
        let tokens = input.dims()?.iter().rev().skip(1).product();
        let x = input.reshape([tokens, width]);
        let logits = x.matmul(self.router(graph).get().t());
        let probabilities = logits.cast(logits.dtype().wide()).softmax(-1);
        let (gates, chosen) = probabilities.topk(top_k, -1);
        let gates = if top_k > 1 { gates / gates.sum_keepdim(-1) } else { gates };

        let (sorted, order) = chosen.flatten(0).sort(0);
        let places = order.argsort(0);
        let ends = sorted.le(graph.arange(experts).unsqueeze(1)).cast(DType::I64).sum(1);
        let copies = x.autocast().unsqueeze(1).expand([tokens, top_k, width]).reshape([tokens * top_k, width]);
        let rows = permuted(copies, order, places);
        let [gate, up] = ["gate_proj", "up_proj"]
            .map(|name| rows.grouped_matmul(self.declare(graph, name, &[experts, hidden, width]).get().t(), ends));
        let results = (gate.silu() * up)
            .grouped_matmul(self.declare(graph, "down_proj", &[experts, width, hidden]).get().t(), ends);
        let results = permuted(results, places, order).reshape([tokens, top_k, width]);
        let output = (results * gates.unsqueeze(2)).sum(1).cast(results.dtype()).reshape(input.shape());

        let counts = ends - ends.pad(0, 1, 0, 0).slice(0, ..-1);
        let shares = counts.cast(probabilities.dtype()) / (tokens * top_k) as f64;
        Ok((output, (shares * probabilities.mean(0)).sum_all() * experts as f64))
    }

    /// A parameter whose last axis is its inputs.
    #[track_caller]
    fn declare<'g>(&self, graph: &'g Graph, name: &str, shape: &[usize]) -> Var<'g> {
        let bound = 1.0 / (shape[shape.len() - 1].max(1) as f64).sqrt();
        let init = self.init.clone().unwrap_or(Init::Uniform { low: -bound, high: bound });
        self.parameters.declare(graph, name, shape, &init)
    }
}

impl Layer for MixtureOfExperts {
    #[track_caller]
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        self.forward_with_loss(input).0
    }
}

/// The rows of `x` in `order`. Given the `inverse` of that permutation, the gradient is a gather too, and needs no scatter.
fn permuted<'g>(x: Tensor<'g>, order: Tensor<'g>, inverse: Tensor<'g>) -> Tensor<'g> {
    let rows = x.graph().call("permute_rows", || x.gather_unchecked(0, order));
    rows.with_grad([x, order, inverse], |gradient, [_, order, inverse], _| {
        [permuted(gradient, inverse, order), order, inverse]
    })
}
