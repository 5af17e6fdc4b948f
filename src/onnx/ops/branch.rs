//! `If`, whose condition is known at import. Only the nodes of the chosen branch are recorded.

use super::InputUse::{DecidesShape, Variadic};
use super::{NodeContext, Operator, op};
use crate::graph::{Mistake, Recorded};
use crate::onnx::call::ImportedValue;

/// The attributes that hold a graph. The reader appends their outputs to the node's inputs, in this order.
pub(in crate::onnx) const BRANCHES: &[&str] = &["then_branch", "else_branch"];

pub(super) const OPERATORS: &[Operator] =
    &[op("If", &[DecidesShape, Variadic], BRANCHES, |_| Ok(Vec::new())).choosing(outputs_of_branch)];

fn outputs_of_branch<'a, 'g>(c: &NodeContext<'a, 'g>) -> Recorded<Vec<&'a ImportedValue<'g>>> {
    let Some(condition) = c.required(0)?.as_condition() else {
        return Err(Mistake::argument(
            "its condition has to be one value that follows from shapes and small constants alone",
        ));
    };
    let count = c.node.outputs.len();
    let first = if condition { 1 } else { 1 + count };
    (first..first + count).map(|index| c.required(index)).collect()
}
