//! What the optimizers have in common: checked hyperparameters, and one parameter's update.

use std::ops::RangeBounds;

use crate::base::DType;
use crate::graph::{Grads, Graph, Init, Mistake, Owner, Recorded, Tensor, Term, Var};

/// A hyperparameter as a single `f64`, so that terms such as `1 - beta` lose nothing. A literal
/// must lie in `range`.
pub(super) fn hyper<'g>(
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

/// State that only one call in a graph may advance.
pub(super) fn claim(state: Var<'_>) -> Recorded<Var<'_>> {
    state.claim(Owner::unique(), "is already in use in this graph; give each user its own name").map(|()| state)
}

/// Whether a hyperparameter is the literal 0, so that its term can be left out.
pub(super) fn is_off(term: Term<'_>) -> bool {
    term.literal() == Some(0.0)
}

/// One parameter and its gradient, both in the type that the update is computed in.
pub(super) struct Update<'a, 'g> {
    optimizer: &'a str,
    variable: Var<'g>,
    pub value: Tensor<'g>,
    pub gradient: Tensor<'g>,
}

impl<'g> Update<'_, 'g> {
    /// Sets each variable in `grads` to what `rule` gives for it.
    pub fn each(optimizer: &str, grads: &Grads<'g>, rule: impl Fn(Update<'_, 'g>) -> Tensor<'g>) -> Recorded<()> {
        for (variable, gradient) in grads.iter() {
            let dims = variable.get().dims()?;
            let found = grads.graph().own(gradient)?.dims()?;
            if found != dims {
                return Err(Mistake::shape(format!("a gradient of shape {dims:?} for {:?}", variable.name()), &found));
            }
            let dtype = variable.dtype().wide();
            let update =
                Update { optimizer, variable, value: variable.get().cast(dtype), gradient: gradient.cast(dtype) };
            variable.set(rule(update).cast(variable.dtype()));
        }
        Ok(())
    }

    /// A hyperparameter in the update's type.
    pub fn narrow(&self, hyper: Tensor<'g>) -> Tensor<'g> {
        hyper.cast(self.value.dtype())
    }

    /// State with one element for each of the parameter's.
    pub fn moment(&self, part: &str) -> Var<'g> {
        self.state(part, self.value.dtype(), self.value.shape())
    }

    /// Counts this update, and returns how many there have been.
    pub fn count_step(&self) -> Tensor<'g> {
        let step = self.state("step", DType::I64, Vec::new());
        step.set(step + 1);
        step.get()
    }

    fn state(&self, part: &str, dtype: DType, shape: Vec<usize>) -> Var<'g> {
        self.variable.graph().state(
            format!("{}.{}.{part}", self.optimizer, self.variable.name()),
            dtype,
            shape,
            Init::Zeros,
        )
    }
}
