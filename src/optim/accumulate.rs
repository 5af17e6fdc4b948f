use super::hyper::{claim, hyper};
use crate::base::{DType, random};
use crate::graph::{Grads, Init, Operand, Tensor, Term};

/// Adds gradients up over several launches, and hands on their mean.
///
/// Its state is `accumulate.<parameter>.sum`, `accumulate.count`, `.weight` and `.members`.
///
/// ```
/// # use refrain::{DType, Graph, Init, optim::{Accumulate, AdamW, Optimizer}};
/// # let g = Graph::new();
/// # let loss = g.param("w", DType::F32, [], Init::Zeros).get();
/// Accumulate::new(4).step(loss.param_grads(), |mean| AdamW::new(1e-3).apply(mean.clip_norm(1.0)));
/// # g.check().unwrap();
/// ```
#[derive(Clone, Debug)]
#[must_use = "it records nothing until `step`"]
pub struct Accumulate<'g> {
    name: String,
    every: Term<'g>,
    weight: Term<'g>,
}

impl<'g> Accumulate<'g> {
    /// Hands on once `every` launches have been added. As a scalar, set it to 1 to flush early.
    pub fn new(every: impl Operand<'g>) -> Self {
        Self { name: "accumulate".to_owned(), every: Term::of(every), weight: Term::of(1.0) }
    }

    /// Sets this launch's weight in the mean, such as its number of rows. The default is 1.
    pub fn weight(self, weight: impl Operand<'g>) -> Self {
        Self { weight: Term::of(weight), ..self }
    }

    /// Replaces `accumulate` in the names of the state. Each accumulator of an engine needs its own.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Adds `grads`, and records `apply` on their mean in a [`when`](crate::Graph::when) block that
    /// also clears the sums. Returns whether that block is taken.
    #[track_caller]
    pub fn step(&self, grads: Grads<'g>, apply: impl FnOnce(Grads<'g>)) -> Tensor<'g> {
        let graph = grads.graph();
        let state = |part: &str, dtype, shape: Vec<usize>| {
            graph.state(format!("{}.{part}", self.name), dtype, shape, Init::Zeros)
        };
        let mut sums = Vec::new();
        let added = graph.attempt_in_scope(&self.name, "accumulate", || {
            let (every, weight) =
                (hyper(graph, "the count", self.every, 1.0..)?, hyper(graph, "the weight", self.weight, 0.0..)?);
            let (count, total) = (claim(state("count", DType::I64, vec![]))?, state("weight", DType::F64, vec![]));
            // One count serves all sums, so a graph with other parameters would leave some of them behind.
            let (members, own) = (state("members", DType::I64, vec![]), fingerprint(&grads));
            graph.require(
                count.get().eq(0) | members.get().eq(own),
                "launches that accumulate together must have gradients for the same parameters",
            );
            members.set(own);
            count.set(count + 1);
            total.set(total + weight);
            let summed = grads.map(|variable, gradient| {
                let sum = state(&format!("{}.sum", variable.name()), variable.dtype().wide(), variable.shape());
                sum.set(sum + gradient.cast(sum.dtype()) * weight.cast(sum.dtype()));
                sums.push(sum);
                sum.get()
            });
            sums.extend([count, total]);
            // Launches that all have no weight leave sums of zero, and so a mean of zero.
            Ok((count.get().ge(every), summed, total.get().eq(0).if_else(1, total)))
        });
        let Some((is_due, summed, total)) = added else { return Tensor::invalid(graph) };
        let site = graph.origin_in_scope(&self.name, "accumulate");
        graph.when(is_due, || {
            apply(graph.with_origin(site, || {
                sums.iter().for_each(|sum| sum.set(0));
                summed.map(|_, sum| sum / total.cast(sum.dtype()))
            }));
        });
        is_due
    }
}

/// A hash of the variables' names, in any order. Checkpoints hold it, so it must never change.
fn fingerprint(grads: &Grads<'_>) -> i64 {
    grads.iter().fold(0, |all, (variable, _)| all ^ random::name_bits(&variable.name()) as i64)
}
