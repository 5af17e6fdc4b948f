//! Arithmetic on single numbers that needs nothing from the device: an optimizer's step count, a Python counter, or the
//! condition of a branch on either. The host computes these at the call, so no call has to wait for them.

use crate::base::{DType, Value};
use crate::graph::{Binary, Compare, Dag, NodeId, Op, Recorded, Tensor, Unary, scalar};

/// Which nodes the host can compute, as far as the graph has been looked at.
#[derive(Default)]
pub(super) struct HostValues(Vec<bool>);

impl HostValues {
    pub fn contains(&mut self, value: Tensor<'_>) -> Recorded<bool> {
        value.graph().with_dag(|dag| {
            for id in (self.0.len()..dag.len()).map(NodeId::new) {
                let op = &dag[id].op;
                let is_simple =
                    op.is_elementwise() || matches!(op, Op::Scalar(_) | Op::Literal(_) | Op::View(_) | Op::WithGrad);
                let is_single = is_simple && dag[id].count() == 1;
                self.0.push(is_single && dag.operands(id).iter().all(|operand| self.0[operand.index()]));
            }
        });
        Ok(self.0[value.id()?.index()])
    }
}

/// It is small, since a large model's optimizer has hundreds, and they have left the cache by the next call.
#[derive(Clone, Copy, Debug)]
struct HostOp {
    kind: HostOpKind,
    dtype: DType,
    /// Earlier ops, by their numbers.
    operands: [u32; 3],
}

#[derive(Clone, Copy, Debug)]
enum HostOpKind {
    Scalar(u32),
    /// Its value is set once.
    Literal,
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    Select,
    Cast,
}

#[derive(Clone, Debug)]
pub(crate) struct HostProgram {
    ops: Vec<HostOp>,
    assumptions: Vec<usize>,
    results: Vec<usize>,
    values: Vec<Value>,
}

impl HostProgram {
    pub(super) fn new(dag: &Dag, assumptions: &[NodeId], results: &[NodeId]) -> Self {
        let is_needed = dag.ancestors(assumptions.iter().chain(results).copied(), |_| true);
        let mut numbers = vec![0; dag.len()];
        let mut ops = Vec::new();
        let mut values = Vec::new();
        for id in dag.ids().filter(|id| is_needed[id.index()]) {
            let given = dag.operands(id);
            let operands =
                [0, 1, 2].map(|position| given.get(position).map_or(0, |operand| numbers[operand.index()] as u32));
            numbers[id.index()] = ops.len();
            let dtype = dag[id].dtype;
            let kind = match dag[id].op {
                Op::Scalar(scalar) => HostOpKind::Scalar(scalar as u32),
                Op::Literal(_) => HostOpKind::Literal,
                Op::Unary(op) => HostOpKind::Unary(op),
                Op::Binary(op) => HostOpKind::Binary(op),
                Op::Compare(op) => HostOpKind::Compare(op),
                Op::Select => HostOpKind::Select,
                _ => HostOpKind::Cast,
            };
            ops.push(HostOp { kind, dtype, operands });
            values.push(if let Op::Literal(value) = dag[id].op { value.cast(dtype) } else { Value::Int(0) });
        }
        let renumbered = |ids: &[NodeId]| ids.iter().map(|id| numbers[id.index()]).collect();
        Self { ops, assumptions: renumbered(assumptions), results: renumbered(results), values }
    }

    /// Computes all values from the graph's scalars, and says whether the recording's assumptions hold.
    pub fn run(&mut self, scalars: &[Value]) -> bool {
        for (number, &HostOp { kind, dtype, operands }) in self.ops.iter().enumerate() {
            let operand = |position: usize| self.values[operands[position] as usize];
            let exact = match kind {
                HostOpKind::Scalar(scalar) => scalars[scalar as usize],
                HostOpKind::Literal => continue,
                HostOpKind::Unary(op) => scalar::unary(op, operand(0)),
                HostOpKind::Binary(op) => scalar::binary(op, operand(0), operand(1)),
                HostOpKind::Compare(op) => scalar::compare(op, operand(0), operand(1)),
                HostOpKind::Select => operand(if operand(0).is_true() { 1 } else { 2 }),
                HostOpKind::Cast => operand(0),
            };
            self.values[number] = exact.cast(dtype);
        }
        self.assumptions.iter().all(|&assumption| self.values[assumption].is_true())
    }

    /// A result of the last [`run`](Self::run).
    pub fn result(&self, number: usize) -> Value {
        self.values[self.results[number]]
    }
}
