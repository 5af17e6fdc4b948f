use std::collections::BTreeMap;
use std::panic::Location;

use super::Optimizer;
use super::hyper::{ParamUpdate, hyperparameter, is_literal_zero};
use crate::base::DType;
use crate::graph::{Grads, Mistake, Operand, Precision, Tensor, Term};

/// PyTorch's limit.
const MAX_NS_STEPS: usize = 99;

/// Muon, which orthogonalises the momentum of each matrix by Newton-Schulz iterations, as `torch.optim.Muon`.
///
/// It is meant for the matrices of hidden layers, and takes no parameter of another rank. Give biases, norms,
/// embeddings and the output layer to [`AdamW`](super::AdamW):
///
/// ```
/// # use refrain::{DType, Graph, nn::{Layer, Linear}, optim::{AdamW, Muon, Optimizer}};
/// # let g = Graph::new();
/// # let features = Linear::new("blocks.0", 8, 8).forward(g.input("x", DType::F32, [4, 8]));
/// # let loss = Linear::new("head", 8, 1).forward(features).mse_loss(0.0);
/// let grads = loss.param_grads();
/// let (hidden, others) = grads.partition(|param| param.shape().len() == 2 && param.name().starts_with("blocks."));
/// Muon::new(0.02).apply(hidden);
/// AdamW::new(3e-4).apply(others);
/// # g.check().unwrap();
/// ```
///
/// All matrices of one shape are orthogonalised as one batch, in three matmuls an iteration. Its state is
/// `muon.<parameter>.momentum_buffer`.
#[derive(Clone, Debug)]
#[must_use = "an optimizer records nothing until `minimize` or `apply`"]
pub struct Muon<'g> {
    name: String,
    lr: Term<'g>,
    weight_decay: Term<'g>,
    momentum: Term<'g>,
    nesterov: bool,
    ns_coefficients: [Term<'g>; 3],
    eps: Term<'g>,
    ns_steps: usize,
    ns_dtype: DType,
    matches_rms_adamw: bool,
    created_at: &'static Location<'static>,
}

impl<'g> Muon<'g> {
    /// PyTorch's defaults: a weight decay of 0.1, a Nesterov momentum of 0.95, and five iterations in `bf16`. A matrix's
    /// rate is `lr * sqrt(max(1, rows / columns))`.
    #[track_caller]
    pub fn new(lr: impl Operand<'g>) -> Self {
        Self {
            name: "muon".to_owned(),
            lr: Term::of(lr),
            weight_decay: Term::of(0.1),
            momentum: Term::of(0.95),
            nesterov: true,
            ns_coefficients: [3.4445, -4.775, 2.0315].map(Term::of),
            eps: Term::of(1e-7),
            ns_steps: 5,
            ns_dtype: DType::BF16,
            matches_rms_adamw: false,
            created_at: Location::caller(),
        }
    }

    /// Subtracts `lr * weight_decay * parameter` from each parameter, as [`AdamW`](super::AdamW) does.
    pub fn weight_decay(self, weight_decay: impl Operand<'g>) -> Self {
        Self { weight_decay: Term::of(weight_decay), ..self }
    }

    /// Sets the decay rate of the gradient's moving average.
    pub fn momentum(self, momentum: impl Operand<'g>) -> Self {
        Self { momentum: Term::of(momentum), ..self }
    }

    /// Orthogonalises the moving average itself, and not Nesterov's blend of it with the gradient.
    pub fn no_nesterov(self) -> Self {
        Self { nesterov: false, ..self }
    }

    /// Makes an iteration turn each singular value `s` into `a s + b s³ + c s⁵`. The defaults are 3.4445, -4.775 and
    /// 2.0315.
    pub fn ns_coefficients(self, a: impl Operand<'g>, b: impl Operand<'g>, c: impl Operand<'g>) -> Self {
        Self { ns_coefficients: [Term::of(a), Term::of(b), Term::of(c)], ..self }
    }

    /// Sets the least norm that a matrix is divided by before the iterations. The default is 1e-7.
    pub fn eps(self, eps: impl Operand<'g>) -> Self {
        Self { eps: Term::of(eps), ..self }
    }

    /// Sets the number of iterations, which is at most 99.
    pub fn ns_steps(self, ns_steps: usize) -> Self {
        Self { ns_steps, ..self }
    }

    /// Sets the float type of the iterations. `f32` is more exact, and suits a device without tensor cores for `bf16`.
    pub fn ns_dtype(self, ns_dtype: DType) -> Self {
        Self { ns_dtype, ..self }
    }

    /// Makes a matrix's rate `lr * 0.2 * sqrt(max(rows, columns))`. Steps are then about as large as AdamW's, whose rate
    /// and weight decay can be reused.
    #[doc(alias = "adjust_lr_fn")]
    pub fn match_rms_adamw(self) -> Self {
        Self { matches_rms_adamw: true, ..self }
    }

    /// Replaces `muon` in the names of the state, to keep two optimizers of one parameter apart.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    fn rate_factor(&self, [rows, columns]: [usize; 2]) -> f64 {
        match self.matches_rms_adamw {
            true => 0.2 * (rows.max(columns) as f64).sqrt(),
            false => (rows as f64 / columns.max(1) as f64).max(1.0).sqrt(),
        }
    }

    /// Brings the singular values of each matrix in a batch close to 1.
    fn orthogonalise(&self, batch: Tensor<'g>, coefficients: [Tensor<'g>; 3], eps: Tensor<'g>) -> Tensor<'g> {
        let shape = batch.shape();
        let wide = self.ns_dtype.wide();
        let [a, b, c] = coefficients.map(|coefficient| coefficient.cast(wide));
        let diagonal = a * batch.graph().eye(wide, shape[1].min(shape[2]));
        let norm = batch.cast(wide).square().sum_keepdim([1, 2]).sqrt();
        let mut x = (batch.cast(wide) / norm.maximum(eps.cast(wide))).cast(self.ns_dtype);
        // The Gram matrix is taken over the longer side. With `a` on its polynomial's diagonal, only matmuls touch `x`.
        let is_tall = shape[1] > shape[2];
        for _ in 0..self.ns_steps {
            let gram = if is_tall { x.t().matmul(x) } else { x.matmul(x.t()) };
            let polynomial = (b * gram.cast(wide) + c * gram.matmul(gram).cast(wide) + diagonal).cast(self.ns_dtype);
            x = if is_tall { x.matmul(polynomial) } else { polynomial.matmul(x) };
        }
        x
    }
}

impl<'g> Optimizer<'g> for Muon<'g> {
    #[track_caller]
    fn apply(&self, grads: Grads<'g>) {
        let graph = grads.graph();
        graph.attempt_for(self.created_at, &self.name, "muon", || {
            let lr = hyperparameter(graph, "the learning rate", self.lr, 0.0..)?;
            let shrink = 1.0 - lr * hyperparameter(graph, "weight decay", self.weight_decay, 0.0..)?;
            let momentum = hyperparameter(graph, "momentum", self.momentum, 0.0..1.0)?;
            let weights = [momentum, 1.0 - momentum];
            let eps = hyperparameter(graph, "eps", self.eps, 0.0..)?;
            let [a, b, c] = self.ns_coefficients.map(|term| hyperparameter(graph, "a coefficient", term, f64::MIN..));
            let coefficients = [a?, b?, c?];
            if self.ns_steps > MAX_NS_STEPS {
                return Err(Mistake::argument(format!("ns_steps is {}, above {MAX_NS_STEPS}", self.ns_steps)));
            }
            if !self.ns_dtype.is_float() {
                return Err(Mistake::dtype("a float type for the iterations", self.ns_dtype));
            }

            let mut by_shape = BTreeMap::<_, Vec<_>>::new();
            for (variable, gradient) in &grads {
                let update = ParamUpdate::new(&self.name, variable, graph.own(gradient)?)?;
                let [rows, columns] = variable.shape()[..] else {
                    let mistake = Mistake::shape(format!("a matrix for {:?}", variable.name()), &variable.shape());
                    return Err(mistake.advise("split the gradients with `partition`, and give the others to `AdamW`"));
                };
                by_shape.entry([rows, columns]).or_default().push(update);
            }
            // Mixed precision around the call must not change the type of the iterations.
            let precision = if graph.precision().narrow().is_some() { Precision::Strict } else { graph.precision() };
            for (shape, updates) in by_shape {
                let directions = Vec::from_iter(updates.iter().map(|update| {
                    let average = update.moving_average("momentum_buffer", weights, update.gradient);
                    let ahead = if self.nesterov { update.blend(weights, average, update.gradient) } else { average };
                    ahead.cast(self.ns_dtype)
                }));
                let batch = graph.stack(&directions, 0);
                batch.dims()?;
                let batch = graph.with_precision(precision, || self.orthogonalise(batch, coefficients, eps));
                let rate = lr * self.rate_factor(shape);
                for (update, direction) in updates.iter().zip(batch.unbind(0)) {
                    let mut value = update.value;
                    if !is_literal_zero(self.weight_decay) {
                        value *= update.cast(shrink);
                    }
                    update.finish(value - update.cast(rate) * update.cast(direction));
                }
            }
            Ok(())
        });
    }
}
