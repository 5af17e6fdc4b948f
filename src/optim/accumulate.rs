use super::hyper::{claim_state, hyperparameter};
use crate::base::{DType, random};
use crate::graph::{Grads, Graph, Init, Operand, Recorded, Reduction, Tensor, Term, Var, Variable};

/// Gradient accumulation: sums gradients over several launches, and passes their mean on.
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
    /// Passes the mean on once `every` launches have been added. If `every` is a scalar, set it to 1 to flush early.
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
        let added = graph.attempt_in_scope(&self.name, "accumulate", || {
            let every = hyperparameter(graph, "the count", self.every, 1.0..)?;
            let sums = self.add_up(&grads)?;
            Ok((sums.count_and_weight(graph)[0].get().ge(every), sums))
        });
        let Some((is_due, sums)) = added else { return Tensor::invalid(graph) };
        let origin = graph.origin_in_scope(&self.name, "accumulate");
        graph.when(is_due, || apply(graph.with_origin(origin, || sums.mean(graph, |sum| sum))));
        is_due
    }

    /// Only adds `grads`, and ignores `every`. Another graph [takes](Sums::take) the mean.
    ///
    /// Use this with several ranks, since a collective is not allowed in the `when` block of [`step`](Self::step). All
    /// ranks have to capture this graph too, so that its frozen weights also start from rank 0's values.
    #[track_caller]
    pub fn add(&self, grads: Grads<'g>) -> Sums {
        grads.graph().share();
        let added = grads.graph().attempt_in_scope(&self.name, "accumulate", || self.add_up(&grads));
        added.unwrap_or(Sums { name: self.name.clone(), variables: Vec::new() })
    }

    fn add_up(&self, grads: &Grads<'g>) -> Recorded<Sums> {
        let graph = grads.graph();
        let variables = grads.iter().map(|(variable, _)| variable.declaration());
        let sums = Sums { name: self.name.clone(), variables: variables.collect::<Recorded<_>>()? };
        let weight = hyperparameter(graph, "the weight", self.weight, 0.0..)?;
        let [count, total_weight] = sums.count_and_weight(graph);
        claim_state(count)?;
        // All sums share one count, so a graph with other parameters would leave some of the sums out of step with it.
        let stored = sums.state(graph, "members", DType::I64, &[]);
        let current = fingerprint(grads);
        graph.require(
            count.get().eq(0) | stored.get().eq(current),
            "launches that accumulate together must have gradients for the same parameters",
        );
        stored.set(current);
        count.set(count + 1);
        total_weight.set(total_weight + weight);
        for (variable, gradient) in grads {
            let sum = sums.sum_of(variable);
            sum.set(sum + gradient.cast(sum.dtype()) * weight.cast(sum.dtype()));
        }
        Ok(sums)
    }
}

/// The sums that [`Accumulate::add`] keeps. It borrows no graph.
#[derive(Clone, Debug)]
#[must_use = "the sums have no effect until a graph takes them"]
pub struct Sums {
    name: String,
    variables: Vec<Variable>,
}

impl Sums {
    /// Returns the weighted mean of the gradients that all ranks have added since the sums were last taken, and clears
    /// the sums.
    #[track_caller]
    pub fn take<'g>(&self, graph: &'g Graph) -> Grads<'g> {
        let mean = graph
            .attempt_in_scope(&self.name, "accumulate", || Ok(self.mean(graph, |sum| sum.all_reduce(Reduction::Sum))));
        mean.unwrap_or(Grads::new(graph, Vec::new()))
    }

    /// Clears the sums, and returns the mean gradients. `reduce` totals a sum over the ranks, or is the identity.
    fn mean<'g>(&self, graph: &'g Graph, reduce: fn(Tensor<'g>) -> Tensor<'g>) -> Grads<'g> {
        let [count, total_weight] = self.count_and_weight(graph);
        // If every launch had weight 0, the sums are zero. Dividing by 1 then gives a mean of zero, not NaN.
        let weight = reduce(total_weight.get());
        let weight = weight.eq(0).if_else(1, weight);
        let means = self.variables.iter().map(|Variable { port, init, role, .. }| {
            let variable = graph.user_variable(*role, &port.name, port.dtype, &port.shape, init.clone());
            let sum = self.sum_of(variable);
            let mean = reduce(sum.get()) / weight.cast(sum.dtype());
            sum.set(0);
            (variable, mean)
        });
        let means = Grads::new(graph, means.collect());
        count.set(0);
        total_weight.set(0);
        means
    }

    fn state<'g>(&self, graph: &'g Graph, part: &str, dtype: DType, shape: &[usize]) -> Var<'g> {
        graph.state(format!("{}.{part}", self.name), dtype, shape, Init::Zeros)
    }

    /// The number of launches accumulated so far, and their total weight.
    fn count_and_weight<'g>(&self, graph: &'g Graph) -> [Var<'g>; 2] {
        [("count", DType::I64), ("weight", DType::F64)].map(|(part, dtype)| self.state(graph, part, dtype, &[]))
    }

    fn sum_of<'g>(&self, variable: Var<'g>) -> Var<'g> {
        self.state(variable.graph(), &format!("{}.sum", variable.name()), variable.dtype().wide(), &variable.shape())
    }
}

/// An order-independent hash of the variables' names. Checkpoints hold it, so it must never change.
fn fingerprint(grads: &Grads<'_>) -> i64 {
    grads.iter().fold(0, |hash, (variable, _)| hash ^ random::name_bits(&variable.name()) as i64)
}
