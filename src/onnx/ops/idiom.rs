//! The operators that `onnx::idioms` puts in place of several nodes.

use super::InputUse::{Coefficient, Data, NoGradient, TypeOnly};
use super::{NodeContext, Operator, Outputs, TrainingSwitch, one, op};
use crate::graph::{Mistake, Mode};

/// `NonZero` is read only so that a masked assignment can be found.
pub(super) const OPERATORS: &[Operator] = &[op("NonZero", &[NoGradient], &[], |_| {
    Err(Mistake::argument("the shape of its result depends on values, but shapes are static"))
})];

/// A dropout's mask, divided by the share that it keeps.
pub(in crate::onnx) const SCALED_MASK: Operator = op("Div", &[Data, Coefficient], &[], |c| {
    let mask = c.float_input(0)?;
    let scales = mask / c.input_like(1, mask)?;
    one(if c.mode == Some(Mode::Eval) { scales.ones_like() } else { scales })
})
.with_training_switch(TrainingSwitch::Always);

/// A scaled tensor times a dropout's mask. The third input is the tensor before its scaling.
pub(in crate::onnx) const DROP_PATH: Operator = op("Mul", &[Data, Data, Data], &[], |c| {
    let dropped = c.input(0)? * c.input_like(1, c.input(0)?)?;
    one(if c.mode == Some(Mode::Eval) { c.input(2)?.expand_to(&dropped.dims()?)? } else { dropped })
})
.with_training_switch(TrainingSwitch::Always);

/// `x[mask] = value`. The fourth input is the mask before it was expanded to the shape of `x`.
pub(in crate::onnx) const MASKED_ASSIGNMENT: Operator =
    op("ScatterND of NonZero", &[Data, NoGradient, Data, TypeOnly], &["reduction"], assign)
        .with_choices(&[("reduction", &["none", "add"])]);

fn assign<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let dims = x.dims()?;
    let mask = c.shaped_input(1, &dims)?.ne(0);
    let value = c.input_like(2, x)?.cast(x.dtype());
    let row: Vec<_> = value.shape().into_iter().skip_while(|&size| size == 1).collect();
    if !dims.ends_with(&row) || c.dtype_and_shape(3)?.1.iter().rev().take(row.len()).any(|&size| size != 1) {
        return Err(Mistake::shape("one number or one row for all places of the mask", &value.dims()?));
    }
    let value = value.reshape_to(&row)?;
    one(match c.choice("reduction")? {
        "none" => mask.if_else(value, x),
        "add" => mask.if_else(x + value, x),
        other => return Err(Mistake::argument(format!("a mask cannot be combined with the reduction {other}"))),
    })
}
