//! Computes the nodes whose operands are known, so that shape arithmetic leaves nothing in the graph.
//!
//! A node is recorded in a graph of its own, which the reference interpreter evaluates. Each operator is thus written once.

use super::call::{Call, Held};
use super::file::Attribute;
use super::ops::Slot;
use crate::base::{HostTensor, Value};
use crate::graph::{CheckKind, Graph, Mistake, Op, Recorded, Tensor};
use crate::reference;

/// The most elements that are computed for one node, and for all: first where no shape needs them, and then where one does.
const MAX_EACH: [usize; 2] = [1 << 12, 1 << 20];
const MAX_TOTAL: [usize; 2] = [1 << 22, 1 << 24];

#[derive(Default)]
pub(super) struct Folder {
    spent: [usize; 2],
}

impl Folder {
    /// The outputs of the node, if they are known and few.
    pub fn fold(&mut self, call: &Call<'_, '_>, is_needed: bool) -> Recorded<Option<Vec<HostTensor>>> {
        if let ("Constant", [(_, Attribute::Tensor(values))]) = (call.node.operator.name, &call.node.attributes[..]) {
            return Ok(Some(vec![values.clone()]));
        }
        if call.node.operator.name == "SequenceAt" {
            return Ok(call.chosen_part()?.known.clone().map(|values| vec![values]));
        }
        let spent = &mut self.spent[usize::from(is_needed)];
        let urgency = usize::from(is_needed);
        let room = MAX_EACH[urgency].min(MAX_TOTAL[urgency].saturating_sub(*spent));
        let scratch = Graph::new();
        let mut held = Vec::new();
        for (place, input) in call.inputs.iter().enumerate() {
            held.push(match input.map(|input| (&input.known, input.kind())) {
                None => None,
                Some((_, Ok((dtype, shape)))) if call.node.operator.slot(place) == Some(Slot::Kind) => {
                    Some(Held::computed(scratch.input(place.to_string(), dtype, shape)))
                }
                Some((Some(known), _)) if known.len() <= room => Some(Held::known(known.clone())),
                Some(_) => return Ok(None),
            });
        }
        let inputs = held.iter().map(Option::as_ref).collect();
        let own = Call { graph: &scratch, node: call.node, opset: call.opset, mode: call.mode, inputs };
        // A mistake is made again in the real graph, which reports it.
        let Some(outputs) = scratch.attempt("fold", || (call.node.operator.record)(&own)) else { return Ok(None) };
        evaluate(&scratch, &outputs, room, spent)
    }
}

fn evaluate(
    graph: &Graph,
    outputs: &[Tensor<'_>],
    room: usize,
    spent: &mut usize,
) -> Recorded<Option<Vec<HostTensor>>> {
    let Ok(trace) = graph.trace() else { return Ok(None) };
    let dag = &trace.dag;
    let outputs = outputs.iter().map(|output| output.id()).collect::<Recorded<Vec<_>>>()?;
    let checked = trace.checks.iter().flat_map(|check| [check.failed, check.witness]);
    let is_used = dag.ancestors(outputs.iter().copied().chain(checked), |_| true);
    let used = || dag.ids().filter(|id| is_used[id.index()]);
    let is_cheap = |op: &Op| !matches!(op, Op::Input(_) | Op::Read(_) | Op::Matmul(_) | Op::Conv(_) | Op::Attention(_));
    // The interpreter also walks the lanes of an empty tensor.
    let work = used()
        .map(|id| dag[id].shape.iter().map(|&size| size.max(1)).product::<usize>())
        .fold(0, usize::saturating_add);
    if work > room || !used().all(|id| is_cheap(&dag[id].op)) {
        return Ok(None);
    }
    *spent += work;
    let mut values: Vec<Vec<Value>> = vec![Vec::new(); dag.len()];
    for id in used() {
        let operands: Vec<_> =
            dag.operands(id).iter().map(|&operand| (&dag[operand], &values[operand.index()][..])).collect();
        values[id.index()] = reference::evaluate_alone(&dag[id], &operands);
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
