//! Turns the writes of a table's rows into launches.

use std::borrow::Cow;

use super::whole::memory;
use super::{Buffer, Launch, Put, Space, Work};
use crate::base::{DType, Value};
use crate::graph::{Compare, Node, NodeId, Op, RowWrite, Trace, View};

/// `trace` with writes that are not empty, and that name no row twice. Their threads then need no order.
pub(super) fn without_repeats(trace: &Trace) -> Cow<'_, Trace> {
    if trace.writes.is_empty() {
        return Cow::Borrowed(trace);
    }
    let mut trace = trace.clone();
    let Trace { dag, writes, variables, .. } = &mut trace;
    writes.retain(|write| dag[write.values].count() > 0 && variables[write.variable].port.count() > 0);
    for RowWrite { rows, values, origin, .. } in writes {
        let count = dag[*rows].count();
        let all = Node { op: Op::Gather { axis: 0 }, origin: origin.clone(), ..dag[*values].clone() };
        let mut push = |op, dtype, len: usize, operands: &[NodeId]| {
            dag.push(Node { op, dtype, shape: [len][..].into(), origin: origin.clone() }, operands)
        };
        // The sort is stable, so the last of equal rows is the one that differs from the next.
        let order = push(Op::Argsort { axis: 0, descending: false }, DType::I64, count, &[*rows]);
        let sorted = push(Op::Gather { axis: 0 }, DType::I64, count, &[*rows, order]);
        let [end, none] = [1, count].map(|len| push(Op::Literal(Value::Int(-1)), DType::I64, len, &[]));
        let rest = push(Op::View(View::Slice { axis: 0, start: 1, step: 1 }), DType::I64, count - 1, &[sorted]);
        let next = push(Op::Concat { axis: 0 }, DType::I64, count, &[rest, end]);
        let is_last = push(Op::Compare(Compare::Ne), DType::Bool, count, &[sorted, next]);
        *rows = push(Op::Select, DType::I64, count, &[is_last, sorted, none]);
        *values = dag.push(all, &[*values, order]);
    }
    Cow::Owned(trace)
}

/// A launch for each write, which takes its operands from their snapshots.
pub(super) fn launches(trace: &Trace) -> impl Iterator<Item = Launch<Buffer>> {
    trace.writes.iter().map(|write| {
        let table = &trace.variables[write.variable].port;
        let count = trace.dag[write.rows].count();
        let put = Put { count, row_bytes: table.bytes() / table.shape[0], size: table.shape[0] };
        let args = vec![
            memory(Buffer::Snapshot(write.values), 0..count * put.row_bytes, false),
            memory(Buffer::Snapshot(write.rows), 0..count * DType::I64.size(), false),
            memory(Buffer::Fixed(Space::Variable(write.variable)), 0..table.bytes(), true),
        ];
        Launch::new(Work::Put(put), args, Vec::new())
    })
}
