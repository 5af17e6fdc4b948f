//! Constant folding: evaluates the nodes whose inputs are known, so that shape arithmetic leaves nothing in the graph.
//!
//! A node is recorded in a scratch graph, which the reference interpreter evaluates. Each operator is thus written only
//! once.

use super::call::{ImportedValue, NodeContext};
use super::ops::InputUse;
use crate::base::{HostTensor, Value};
use crate::graph::{CheckKind, Graph, Mistake, Op, Recorded, Tensor};
use crate::reference;

/// The most elements that folding may compute for one node, and for all nodes together. Index 0 is for optional
/// folding, and index 1 for values that decide a shape.
const MAX_NODE_ELEMENTS: [usize; 2] = [1 << 12, 1 << 20];
const MAX_TOTAL_ELEMENTS: [usize; 2] = [1 << 22, 1 << 24];

#[derive(Default)]
pub(super) struct ConstantFolder {
    /// The elements computed so far, indexed as the limits are.
    spent: [usize; 2],
}

impl ConstantFolder {
    /// The node's outputs, or `None` if an input is unknown or the work exceeds the budget.
    pub fn fold(&mut self, call: &NodeContext<'_, '_>, decides_shapes: bool) -> Recorded<Option<Vec<HostTensor>>> {
        if let Some(values) = (call.node.operator.known_result)(call)? {
            return Ok(Some(vec![values]));
        }
        let tier = usize::from(decides_shapes);
        let spent = &mut self.spent[tier];
        let budget = MAX_NODE_ELEMENTS[tier].min(MAX_TOTAL_ELEMENTS[tier].saturating_sub(*spent));
        let scratch = Graph::new();
        let mut operands = Vec::new();
        for (index, input) in call.inputs.iter().enumerate() {
            operands.push(match input.map(|input| (&input.known, input.dtype_and_shape())) {
                None => None,
                Some((_, Ok((dtype, shape)))) if call.node.operator.input_use(index) == Some(InputUse::TypeOnly) => {
                    Some(ImportedValue::computed(scratch.input(index.to_string(), dtype, shape)))
                }
                Some((Some(known), _)) if known.len() <= budget => Some(ImportedValue::known(known.clone())),
                Some(_) => return Ok(None),
            });
        }
        let inputs = operands.iter().map(Option::as_ref).collect();
        let scratch_call = NodeContext { graph: &scratch, node: call.node, opset: call.opset, mode: call.mode, inputs };
        // If recording fails here, it fails again in the real graph, which reports the mistake.
        let Some(outputs) = scratch.attempt("fold", || (call.node.operator.record)(&scratch_call)) else {
            return Ok(None);
        };
        evaluate(&scratch, &outputs, budget, spent)
    }
}

fn evaluate(
    graph: &Graph,
    outputs: &[Tensor<'_>],
    budget: usize,
    spent: &mut usize,
) -> Recorded<Option<Vec<HostTensor>>> {
    let Ok(trace) = graph.trace() else { return Ok(None) };
    let dag = &trace.dag;
    let outputs = outputs.iter().map(|output| output.id()).collect::<Recorded<Vec<_>>>()?;
    let checked = trace.checks.iter().flat_map(|check| [check.failed, check.witness]);
    let is_used = dag.ancestors(outputs.iter().copied().chain(checked), |_| true);
    let used = || dag.ids().filter(|id| is_used[id.index()]);
    let is_cheap = |op: &Op| !matches!(op, Op::Input(_) | Op::Read(_)) && op.precision().is_none();
    // Empty axes count as 1, since the interpreter loops over the other axes of an empty tensor too.
    let work = used()
        .map(|id| dag[id].shape.iter().map(|&size| size.max(1)).product::<usize>())
        .fold(0, usize::saturating_add);
    if work > budget || !used().all(|id| is_cheap(&dag[id].op)) {
        return Ok(None);
    }
    *spent += work;
    let mut values: Vec<Vec<Value>> = vec![Vec::new(); dag.len()];
    for id in used() {
        let operands: Vec<_> =
            dag.operands(id).iter().map(|&operand| (&dag[operand], &values[operand.index()][..])).collect();
        values[id.index()] = reference::evaluate_serially(&dag[id], &operands);
    }
    for check in &trace.checks {
        if let Some(position) = values[check.failed.index()].iter().position(|failed| failed.is_true()) {
            return Err(Mistake::argument(match check.kind {
                CheckKind::Index { bound } => {
                    format!("the index {} is outside an axis of size {bound}", values[check.witness.index()][position])
                }
                _ => "an integer is divided by 0".to_owned(),
            }));
        }
    }
    let known = outputs
        .iter()
        .map(|&id| HostTensor::collect(dag[id].dtype, values[id.index()].iter().copied()).reshaped(&dag[id].shape));
    Ok(Some(known.collect()))
}
