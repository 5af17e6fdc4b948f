//! Arithmetic on single numbers that needs nothing from the device: an optimizer's step count, a Python counter, or the
//! condition of a branch on either. The host computes these at the call, so no call has to wait for them.

use crate::base::{DType, Value};
use crate::graph::{Dag, NodeId, Op, Recorded, Tensor, scalar};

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

#[derive(Clone, Debug)]
struct HostOp {
    op: Op,
    dtype: DType,
    /// Earlier ops, by their numbers.
    operands: [usize; 3],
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
        for id in dag.ids().filter(|id| is_needed[id.index()]) {
            let given = dag.operands(id);
            let operands = [0, 1, 2].map(|position| given.get(position).map_or(0, |operand| numbers[operand.index()]));
            numbers[id.index()] = ops.len();
            ops.push(HostOp { op: dag[id].op.clone(), dtype: dag[id].dtype, operands });
        }
        let renumbered = |ids: &[NodeId]| ids.iter().map(|id| numbers[id.index()]).collect();
        let values = vec![Value::Int(0); ops.len()];
        Self { ops, assumptions: renumbered(assumptions), results: renumbered(results), values }
    }

    /// Computes all values from the graph's scalars, and says whether the recording's assumptions hold.
    pub fn run(&mut self, scalars: &[Value]) -> bool {
        for (number, HostOp { op, dtype, operands }) in self.ops.iter().enumerate() {
            let [a, b, c] = operands.map(|operand| self.values[operand]);
            let exact = match *op {
                Op::Scalar(scalar) => scalars[scalar],
                Op::Literal(value) => value,
                Op::Unary(op) => scalar::unary(op, a),
                Op::Binary(op) => scalar::binary(op, a, b),
                Op::Compare(op) => scalar::compare(op, a, b),
                Op::Select if a.is_true() => b,
                Op::Select => c,
                _ => a,
            };
            self.values[number] = exact.cast(*dtype);
        }
        self.assumptions.iter().all(|&assumption| self.values[assumption].is_true())
    }

    /// A result of the last [`run`](Self::run).
    pub fn result(&self, number: usize) -> Value {
        self.values[self.results[number]]
    }
}
