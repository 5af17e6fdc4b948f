//! What the optimizers have in common: checked hyperparameters, and one parameter's update.

use std::ops::RangeBounds;

use crate::base::DType;
use crate::graph::{Grads, Graph, Init, Mistake, Owner, Recorded, Tensor, Term, Var};

/// A hyperparameter as a single `f64`, so that terms such as `1 - beta` lose no precision. A literal must lie in
/// `range`.
pub(super) fn hyperparameter<'g>(
    graph: &'g Graph,
    name: &str,
    term: Term<'g>,
    range: impl RangeBounds<f64> + std::fmt::Debug,
) -> Recorded<Tensor<'g>> {
    if let Some(value) = term.literal().filter(|value| !range.contains(value) || !value.is_finite()) {
        return Err(Mistake::argument(format!("{name} is {value}, outside {range:?}")));
    }
    let tensor = term.to(graph, DType::F64)?;
    if tensor.numel() != 1 {
        return Err(Mistake::shape(format!("a single number for {name}"), &tensor.dims()?));
    }
    Ok(tensor.reshape([]))
}

/// Takes sole ownership of `state`, so that a second call in the graph that would advance it is a mistake.
pub(super) fn claim_state(state: Var<'_>) -> Recorded<Var<'_>> {
    state.claim(Owner::unique(), "is already in use in this graph; give each user its own name").map(|()| state)
}

/// Whether a hyperparameter is the literal 0, so that its term can be left out.
pub(super) fn is_literal_zero(term: Term<'_>) -> bool {
    term.literal() == Some(0.0)
}

/// One parameter and its gradient, both in the type that the update is computed in.
pub(super) struct ParamUpdate<'a, 'g> {
    optimizer: &'a str,
    variable: Var<'g>,
    pub value: Tensor<'g>,
    pub gradient: Tensor<'g>,
}

impl<'a, 'g> ParamUpdate<'a, 'g> {
    pub fn new(optimizer: &'a str, variable: Var<'g>, gradient: Tensor<'g>) -> Recorded<Self> {
        let dims = variable.get().dims()?;
        let found = gradient.dims()?;
        if found != dims {
            return Err(Mistake::shape(format!("a gradient of shape {dims:?} for {:?}", variable.name()), &found));
        }
        let dtype = variable.dtype().wide();
        Ok(Self { optimizer, variable, value: variable.get().cast(dtype), gradient: gradient.cast(dtype) })
    }

    /// Sets each variable in `grads` to the new value that `rule` computes for it.
    pub fn apply_all(optimizer: &'a str, grads: &Grads<'g>, rule: impl Fn(&Self) -> Tensor<'g>) -> Recorded<()> {
        for (variable, gradient) in grads.iter() {
            let update = Self::new(optimizer, variable, grads.graph().own(gradient)?)?;
            update.finish(rule(&update));
        }
        Ok(())
    }

    /// Gives the parameter its new value.
    pub fn finish(&self, value: Tensor<'g>) {
        self.variable.set(value.cast(self.variable.dtype()));
    }

    /// Casts a hyperparameter to the update's type.
    pub fn cast(&self, hyperparameter: Tensor<'g>) -> Tensor<'g> {
        hyperparameter.cast(self.value.dtype())
    }

    /// Declares optimizer state with the parameter's shape, in the update's type.
    pub fn moment(&self, part: &str) -> Var<'g> {
        self.moment_from(part, Init::Zeros)
    }

    /// A [`moment`](Self::moment) that does not start at zero.
    pub fn moment_from(&self, part: &str, init: Init) -> Var<'g> {
        self.state(part, self.value.dtype(), self.value.shape(), init)
    }

    /// `old` and `new`, each times its weight.
    pub fn blend(&self, weights: [Tensor<'g>; 2], old: Tensor<'g>, new: Tensor<'g>) -> Tensor<'g> {
        self.cast(weights[0]) * old + self.cast(weights[1]) * new
    }

    /// [Blends](Self::blend) `new` into a [`moment`](Self::moment), and returns the result.
    pub fn moving_average(&self, part: &str, weights: [Tensor<'g>; 2], new: Tensor<'g>) -> Tensor<'g> {
        let average = self.moment(part);
        average.set(self.blend(weights, average.get(), new));
        average.get()
    }

    /// Increments the parameter's step counter, and returns the new count.
    pub fn count_step(&self) -> Tensor<'g> {
        let step = self.state("step", DType::I64, Vec::new(), Init::Zeros);
        step.set(step + 1);
        step.get()
    }

    fn state(&self, part: &str, dtype: DType, shape: Vec<usize>, init: Init) -> Var<'g> {
        self.variable.graph().state(format!("{}.{}.{part}", self.optimizer, self.variable.name()), dtype, shape, init)
    }
}
