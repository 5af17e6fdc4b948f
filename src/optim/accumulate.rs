use super::hyper::{claim, hyper};
use crate::base::{DType, random};
use crate::graph::{Grads, Graph, Init, Operand, Recorded, Reduction, Tensor, Term, Var, Variable};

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
        let added = graph.attempt_in_scope(&self.name, "accumulate", || {
            let every = hyper(graph, "the count", self.every, 1.0..)?;
            let sums = self.add_up(&grads)?;
            Ok((sums.counts(graph)[0].get().ge(every), sums))
        });
        let Some((is_due, sums)) = added else { return Tensor::invalid(graph) };
        let site = graph.origin_in_scope(&self.name, "accumulate");
        graph.when(is_due, || apply(graph.with_origin(site, || sums.mean(graph, |own| own))));
        is_due
    }

    /// Only adds `grads`, whatever the count. Another graph [takes](Sums::take) the mean.
    ///
    /// Ranks accumulate this way, since a collective cannot stand in the block of [`step`](Self::step). They all capture
    /// this graph too, so that its frozen weights also start as rank 0's.
    #[track_caller]
    pub fn add(&self, grads: Grads<'g>) -> Sums {
        grads.graph().share();
        let added = grads.graph().attempt_in_scope(&self.name, "accumulate", || self.add_up(&grads));
        added.unwrap_or(Sums { name: self.name.clone(), members: Vec::new() })
    }

    fn add_up(&self, grads: &Grads<'g>) -> Recorded<Sums> {
        let graph = grads.graph();
        let members = grads.iter().map(|(variable, _)| variable.declaration());
        let sums = Sums { name: self.name.clone(), members: members.collect::<Recorded<_>>()? };
        let weight = hyper(graph, "the weight", self.weight, 0.0..)?;
        let [count, total] = sums.counts(graph);
        claim(count)?;
        // One count serves all sums, so a graph with other parameters would leave some of them behind.
        let members = sums.state(graph, "members", DType::I64, &[]);
        let own = fingerprint(grads);
        graph.require(
            count.get().eq(0) | members.get().eq(own),
            "launches that accumulate together must have gradients for the same parameters",
        );
        members.set(own);
        count.set(count + 1);
        total.set(total + weight);
        for (variable, gradient) in grads {
            let sum = sums.of(variable);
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
    members: Vec<Variable>,
}

impl Sums {
    /// The weighted mean of all that every rank has added since the last such launch. It clears the sums.
    #[track_caller]
    pub fn take<'g>(&self, graph: &'g Graph) -> Grads<'g> {
        let mean = graph
            .attempt_in_scope(&self.name, "accumulate", || Ok(self.mean(graph, |own| own.all_reduce(Reduction::Sum))));
        mean.unwrap_or(Grads::new(graph, Vec::new()))
    }

    /// Clears the sums, and returns their mean. `all` gives the total of a sum.
    fn mean<'g>(&self, graph: &'g Graph, all: fn(Tensor<'g>) -> Tensor<'g>) -> Grads<'g> {
        let [count, total] = self.counts(graph);
        // Launches that all have no weight leave sums of zero, and so a mean of zero.
        let weight = all(total.get());
        let weight = weight.eq(0).if_else(1, weight);
        let means = self.members.iter().map(|Variable { port, init, role, .. }| {
            let variable = graph.user_variable(*role, &port.name, port.dtype, &port.shape, init.clone());
            let sum = self.of(variable);
            let mean = all(sum.get()) / weight.cast(sum.dtype());
            sum.set(0);
            (variable, mean)
        });
        let means = Grads::new(graph, means.collect());
        count.set(0);
        total.set(0);
        means
    }

    fn state<'g>(&self, graph: &'g Graph, part: &str, dtype: DType, shape: &[usize]) -> Var<'g> {
        graph.state(format!("{}.{part}", self.name), dtype, shape, Init::Zeros)
    }

    /// The launches so far, and their weight.
    fn counts<'g>(&self, graph: &'g Graph) -> [Var<'g>; 2] {
        [("count", DType::I64), ("weight", DType::F64)].map(|(part, dtype)| self.state(graph, part, dtype, &[]))
    }

    fn of<'g>(&self, variable: Var<'g>) -> Var<'g> {
        self.state(variable.graph(), &format!("{}.sum", variable.name()), variable.dtype().wide(), &variable.shape())
    }
}

/// A hash of the variables' names, in any order. Checkpoints hold it, so it must never change.
fn fingerprint(grads: &Grads<'_>) -> i64 {
    grads.iter().fold(0, |all, (variable, _)| all ^ random::name_bits(&variable.name()) as i64)
}
