//! A loop as two steps that share their variables: one that starts it, and one that makes a trip.

use crate::base::{DType, Value};
use crate::graph::{
    Binary, Compare, LoopBody, LoopEntry, LoopExit, Node, NodeId, Op, Origin, Round, TensorType, Trace, View,
};

/// What memory a variable of the two steps stands for.
#[derive(Clone, Copy)]
pub(super) enum LoopSlot {
    /// The number of the trip, or whether there is another.
    Control,
    Operand(usize),
    Exit(usize),
}

/// The variables are these two, the operands, and the exits.
const TRIP: usize = 0;
pub(super) const GOES_ON: usize = 1;

pub(super) fn slots(body: &LoopBody) -> impl Iterator<Item = LoopSlot> {
    let operands = (0..body.entries.len()).map(LoopSlot::Operand);
    [LoopSlot::Control; 2].into_iter().chain(operands).chain((0..body.exits.len()).map(LoopSlot::Exit))
}

struct StepWriter<'a> {
    body: &'a LoopBody,
    origin: &'a Origin,
    /// Its first nodes read its variables, in their order.
    trace: Trace,
}

/// Sets the carries and the totals to their first values.
pub(super) fn start(body: &LoopBody, operands: &[&Node], origin: &Origin) -> Trace {
    let mut step = StepWriter::new(body, operands, origin);
    let first = step.literal(Value::Int(if body.reversed { body.trips as i64 - 1 } else { 0 }), TRIP);
    let goes_on =
        body.condition().map_or_else(|| step.literal(Value::Int(1), GOES_ON), |entry| NodeId::new(operand(entry)));
    step.trace.updates = vec![(TRIP, first), (GOES_ON, goes_on)];
    for (number, &exit) in body.exits.iter().enumerate() {
        let variable = step.exit(number);
        let first = match exit {
            LoopExit::Last(entry) => NodeId::new(operand(entry)),
            LoopExit::Stack if body.condition().is_none() => continue,
            LoopExit::Stack | LoopExit::Total => step.literal(Value::Int(0), variable),
        };
        step.trace.updates.push((variable, first));
    }
    step.trace
}

/// A trip of a `while` loop that has ended changes nothing, so a stream may simply make them all.
pub(super) fn trip(body: &LoopBody, operands: &[&Node], origin: &Origin) -> Trace {
    let dag = &body.trace.dag;
    let mut step = StepWriter::new(body, operands, origin);
    let trip = NodeId::new(TRIP);
    let exit_of = |entry| body.exits.iter().position(|&exit| exit == LoopExit::Last(entry)).expect("a carry has one");
    let mut values = Vec::<NodeId>::new();
    for id in dag.ids() {
        values.push(match body.entry_of(id).map(|entry| (entry, body.entries[entry])) {
            Some((entry, LoopEntry::Carry { .. })) => NodeId::new(step.exit(exit_of(entry))),
            Some((entry, LoopEntry::Whole)) => NodeId::new(operand(entry)),
            Some((entry, LoopEntry::Row)) => {
                let index = step.reshape(trip, &[1]);
                let row = step.apply(Op::Gather { axis: 0 }, &[NodeId::new(operand(entry)), index]);
                step.reshape(row, &dag[id].shape)
            }
            None if dag[id].op == Op::Read(0) => trip,
            None => step
                .trace
                .dag
                .push(dag[id].clone(), &Vec::from_iter(dag.operands(id).iter().map(|x| values[x.index()]))),
        });
    }
    let given = |exit| values[body.exit_value(exit).index()];

    let [stride, end] = if body.reversed { [-1, -1] } else { [1, body.trips as i64] }
        .map(|value| step.literal(Value::Int(value), TRIP));
    let next = step.apply(Op::Binary(Binary::Add), &[trip, stride]);
    let mut goes_on = step.apply(Op::Compare(Compare::Ne), &[next, end]);
    if let Some(entry) = body.condition() {
        goes_on = step.apply(Op::Binary(Binary::And), &[goes_on, given(exit_of(entry))]);
    }
    let mut updates = vec![(TRIP, next), (GOES_ON, goes_on)];
    for (number, &exit) in body.exits.iter().enumerate() {
        let old = NodeId::new(step.exit(number));
        let new = match exit {
            LoopExit::Last(_) => given(number),
            LoopExit::Total => step.apply(Op::Binary(Binary::Add), &[old, given(number)]),
            LoopExit::Stack => {
                let row = step.reshape(given(number), &[&[1], &dag[body.exit_value(number)].shape[..]].concat());
                step.apply(Op::SliceScatter { axis: 0 }, &[old, row, trip])
            }
        };
        updates.push((old.index(), new));
    }
    for (variable, new) in updates.iter_mut().filter(|_| body.condition().is_some()) {
        *new = step.apply(Op::Gate, &[NodeId::new(GOES_ON), *new, NodeId::new(*variable)]);
    }
    Trace { updates, ..step.trace }
}

fn operand(entry: usize) -> usize {
    2 + entry
}

impl<'a> StepWriter<'a> {
    fn new(body: &'a LoopBody, operands: &[&Node], origin: &'a Origin) -> Self {
        let mut trace = Trace::default();
        trace.add_data("trip".to_owned(), DType::I64, &[], origin);
        trace.add_data("goes on".to_owned(), DType::Bool, &[], origin);
        for (number, operand) in operands.iter().enumerate() {
            trace.add_data(format!("operand {number}"), operand.dtype, &operand.shape, origin);
        }
        for number in 0..body.exits.len() {
            let TensorType { dtype, shape } = body.exit_type(number);
            trace.add_data(format!("exit {number}"), dtype, &shape, origin);
        }
        Self { body, origin, trace }
    }

    fn exit(&self, number: usize) -> usize {
        operand(self.body.entries.len()) + number
    }

    fn declare(&mut self, op: Op, TensorType { dtype, shape }: TensorType, operands: &[NodeId]) -> NodeId {
        self.trace.dag.push(Node { op, dtype, shape, round: Round::NONE, origin: self.origin.clone() }, operands)
    }

    fn apply(&mut self, op: Op, operands: &[NodeId]) -> NodeId {
        let result = self.trace.dag.result_type(&op, operands, None).expect("the operands fit");
        self.declare(op, result, operands)
    }

    fn reshape(&mut self, x: NodeId, shape: &[usize]) -> NodeId {
        self.declare(Op::View(View::Reshape), TensorType::new(self.trace.dag[x].dtype, shape), &[x])
    }

    /// One with the type and the shape of a variable.
    fn literal(&mut self, value: Value, like: usize) -> NodeId {
        let like = self.trace.dag[NodeId::new(like)].tensor_type();
        self.declare(Op::Literal(value.cast(like.dtype)), like, &[])
    }
}
