//! The `table-writes` pass: makes each write to a table name no row twice, so that its threads need no order.

use super::RuleLog;
use crate::base::{DType, Value};
use crate::compile::Machine;
use crate::graph::{Argsort, Compare, Node, NodeId, Op, Round, RowWrite, Trace, View};

/// Sorts each write by row, and gives all but the last of equal rows the index -1, which the write skips. It also drops
/// empty writes.
pub(in crate::compile) fn table_writes(trace: &Trace, _: Machine, log: &mut RuleLog) -> Option<Trace> {
    if trace.writes.is_empty() {
        return None;
    }
    let mut trace = trace.clone();
    let Trace { dag, writes, variables, .. } = &mut trace;
    writes.retain(|write| dag[write.values].count() > 0 && variables[write.variable].port.count() > 0);
    for RowWrite { rows, values, origin, .. } in writes {
        let count = dag[*rows].count();
        let sorted_values =
            Node { op: Op::Gather { axis: 0 }, round: Round::NONE, origin: origin.clone(), ..dag[*values].clone() };
        log.fired("last-write-wins", &sorted_values);
        let mut push = |op, dtype, len: usize, operands: &[NodeId]| {
            dag.push(Node { op, dtype, shape: [len][..].into(), ..sorted_values.clone() }, operands)
        };
        // The sort is stable, so the last of equal rows is the one that differs from the next.
        let order = push(Argsort { axis: 0, descending: false }.into(), DType::I64, count, &[*rows]);
        let sorted = push(Op::Gather { axis: 0 }, DType::I64, count, &[*rows, order]);
        let [end, skipped] = [1, count].map(|len| push(Op::Literal(Value::Int(-1)), DType::I64, len, &[]));
        let rest = push(Op::View(View::Slice { axis: 0, start: 1, step: 1 }), DType::I64, count - 1, &[sorted]);
        let next = push(Op::Concat { axis: 0 }, DType::I64, count, &[rest, end]);
        let is_last = push(Op::Compare(Compare::Ne), DType::Bool, count, &[sorted, next]);
        *rows = push(Op::Select, DType::I64, count, &[is_last, sorted, skipped]);
        *values = dag.push(sorted_values, &[*values, order]);
    }
    Some(trace)
}
