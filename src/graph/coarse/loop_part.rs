//! A whole loop as one op, whose body is a graph of its own. Only `graph/loops/outline.rs` and the compiler make it.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Backprop, Coarse, CoarseOp, Cost};
use crate::base::Value;
use crate::graph::infer::{Declared, Inferred, require};
use crate::graph::naive::{ErrorModel, Evaluated};
use crate::graph::{LoopBody, LoopEntry, Node, Recorded, Setting, SettingReader, Tensor};

/// One exit of a loop, whose operands are those of its entries.
#[derive(Clone, Debug)]
pub(crate) struct LoopPart {
    pub body: Arc<LoopBody>,
    pub exit: usize,
}

impl PartialEq for LoopPart {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.body, &other.body) && self.exit == other.exit
    }
}

impl Eq for LoopPart {}

impl Hash for LoopPart {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (Arc::as_ptr(&self.body), self.exit).hash(state);
    }
}

impl CoarseOp for LoopPart {
    fn name(&self) -> &'static str {
        "loop_result"
    }

    fn signature(&self) -> &'static str {
        "takes the operands of its body's entries"
    }

    fn result_type(&self, operands: &[&Node], _: Declared<'_>) -> Inferred {
        let body = &self.body;
        let fits = |(entry, operand): (usize, &&Node)| {
            let port = body.port(entry);
            let trips = (body.entries[entry] == LoopEntry::Row).then_some(&body.trips);
            operand.dtype == port.dtype && operand.shape.iter().eq(trips.into_iter().chain(&port.shape))
        };
        require(operands.len() == body.entries.len() && operands.iter().enumerate().all(fits))?;
        Ok(body.exit_type(self.exit))
    }

    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        let dag = &self.body.trace.dag;
        let each =
            dag.ids().filter_map(|id| Some(dag[id].op.coarse()?.cost(&dag.nodes(&dag.operands(id)), &[&dag[id]])));
        Cost::of_moving(operands, results).with_flops(each.sum::<Cost>().flops.saturating_mul(self.body.trips as u128))
    }

    fn words() -> Vec<&'static str> {
        Vec::new()
    }

    fn read<R: SettingReader>(_: usize, _: &mut R) -> Result<Self, R::Error> {
        unreachable!("it has no words")
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        vec![("trips", Setting::Integer(self.body.trips)), ("exit", Setting::Integer(self.exit))]
    }

    fn gradient<'g>(&self, _: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        unreachable!("no recording has it")
    }

    fn evaluate(&self, _: &[Evaluated<'_>], _: &Node) -> Vec<Value> {
        unreachable!("the reference interpreter runs the body itself")
    }

    fn error_model(&self, _: &[Evaluated<'_>], _: &Node, _: bool) -> ErrorModel {
        ErrorModel::Unknown
    }

    fn is_foldable(&self) -> bool {
        false
    }

    fn first_part(&self) -> Option<Coarse> {
        Some(Coarse::Loop(Self { body: self.body.clone(), exit: 0 }))
    }
}
