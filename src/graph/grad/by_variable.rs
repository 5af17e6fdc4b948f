//! `Grads`: gradients by variable, on their way to an optimizer.

use crate::base::DType;
use crate::graph::{Graph, Mistake, Operand, Reduction, Tensor, Term, Var};

/// A gradient for each of some variables.
#[derive(Clone, Debug)]
#[must_use = "gradients have no effect until an optimizer applies them"]
pub struct Grads<'g> {
    graph: &'g Graph,
    pairs: Vec<(Var<'g>, Tensor<'g>)>,
}

impl<'g> Grads<'g> {
    pub(crate) fn new(graph: &'g Graph, pairs: Vec<(Var<'g>, Tensor<'g>)>) -> Self {
        Self { graph, pairs }
    }

    /// The graph that the gradients belong to.
    pub fn graph(&self) -> &'g Graph {
        self.graph
    }

    /// Each variable with its gradient.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Var<'g>, Tensor<'g>)> + '_ {
        self.pairs.iter().copied()
    }

    /// The gradient of one variable, if it is among these.
    pub fn get(&self, variable: Var<'g>) -> Option<Tensor<'g>> {
        let number = variable.number().ok().filter(|_| std::ptr::eq(variable.graph(), self.graph))?;
        self.iter().find(|(own, _)| own.number().ok() == Some(number)).map(|(_, gradient)| gradient)
    }

    /// The 2-norm of all the gradients together. It is `f64` if any of them is, and `f32` otherwise.
    #[track_caller]
    pub fn norm(&self) -> Tensor<'g> {
        self.graph.call("norm", || {
            let double = self.iter().any(|(_, gradient)| gradient.dtype() == DType::F64);
            let dtype = if double { DType::F64 } else { DType::F32 };
            let squares: Vec<_> = self.iter().map(|(_, gradient)| gradient.cast(dtype).square().sum_all()).collect();
            Ok(if squares.is_empty() {
                self.graph.zeros(dtype, [])
            } else {
                self.graph.stack(&squares, 0).sum_all().sqrt()
            })
        })
    }

    /// Whether no gradient holds a NaN or an infinity, for a [`when`](Graph::when) that skips bad steps.
    #[track_caller]
    pub fn all_finite(&self) -> Tensor<'g> {
        self.graph.call("all_finite", || {
            let each = self.iter().map(|(_, gradient)| gradient.isfinite().all_all());
            let flags: Vec<_> = each.chain([self.graph.ones(DType::Bool, [])]).collect();
            Ok(self.graph.stack(&flags, 0).all_all())
        })
    }

    /// Scales the gradients so that their [`norm`](Self::norm) is at most `limit`, as PyTorch's
    /// `clip_grad_norm_` does.
    #[track_caller]
    #[doc(alias = "clip_grad_norm_")]
    pub fn clip_norm(&self, limit: impl Operand<'g>) -> Self {
        let limit = Term::of(limit);
        let clipped = self.graph.attempt("clip_norm", || {
            if let Some(limit) = limit.literal().filter(|limit| limit.is_nan() || *limit < 0.0) {
                return Err(Mistake::argument(format!("the limit {limit} is not a norm")));
            }
            let norm = self.norm();
            let scale = (limit.to(self.graph, norm.dtype())? / (norm + 1e-6)).clamp_max(1);
            Ok(self.map(|_, gradient| (gradient * scale).cast(gradient.dtype())))
        });
        clipped.unwrap_or(Self::new(self.graph, Vec::new()))
    }

    /// The mean of each gradient over all [ranks](crate::Ranks): the one line that makes a step data-parallel. With one
    /// rank it costs nothing.
    ///
    /// The gradients are all-reduced in place, in buckets, each as soon as the backward pass has filled it.
    ///
    /// ```
    /// # use refrain::{DType, Graph, Init, optim::{AdamW, Optimizer}};
    /// # let g = Graph::new();
    /// # let loss = g.param("w", DType::F32, [], Init::Zeros).get();
    /// AdamW::new(1e-3).apply(loss.param_grads().all_reduce().clip_norm(1.0));
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn all_reduce(&self) -> Self {
        let means =
            self.graph.attempt("all_reduce", || Ok(self.map(|_, gradient| gradient.all_reduce(Reduction::Mean))));
        means.unwrap_or(Self::new(self.graph, Vec::new()))
    }

    /// Splits into the gradients whose variable `first` accepts, and the rest.
    pub fn partition(&self, mut first: impl FnMut(Var<'g>) -> bool) -> (Self, Self) {
        let (accepted, rest) = self.iter().partition(|&(variable, _)| first(variable));
        (Self::new(self.graph, accepted), Self::new(self.graph, rest))
    }

    /// Replaces each gradient by what `change` makes of it.
    pub fn map(&self, mut change: impl FnMut(Var<'g>, Tensor<'g>) -> Tensor<'g>) -> Self {
        Self::new(self.graph, self.iter().map(|(variable, gradient)| (variable, change(variable, gradient))).collect())
    }
}

impl<'g> IntoIterator for Grads<'g> {
    type Item = (Var<'g>, Tensor<'g>);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.pairs.into_iter()
    }
}

impl<'a, 'g> IntoIterator for &'a Grads<'g> {
    type Item = (Var<'g>, Tensor<'g>);
    type IntoIter = std::iter::Copied<std::slice::Iter<'a, Self::Item>>;

    fn into_iter(self) -> Self::IntoIter {
        self.pairs.iter().copied()
    }
}
