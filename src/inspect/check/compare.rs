//! Runs one step launch by launch, and compares each result with the reference.

use std::collections::HashMap;
use std::rc::Rc;

use serde::Serialize;

use crate::base::shape::Lanes;
use crate::base::{DType, Result, Value, values_of};
use crate::compile::{Assignment, Buffer, Destination, Launch, Plan, Region, RowWrites, Space, TakesArgs, Work};
use crate::graph::{NodeId, Op};
use crate::inspect::Feeds;
use crate::inspect::report::describe;
use crate::reference::Bounded;
use crate::runtime::Stepper;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Tally {
    pub launches: usize,
    pub skipped_launches: usize,
    pub elements: usize,
    pub undecided_elements: usize,
}

pub(super) struct Fault {
    pub launch: usize,
    pub reason: String,
}

/// Each output and variable that was written, with its launch and its bytes.
type Effects = Vec<(usize, Buffer, Vec<u8>)>;

fn values(dtype: DType, bytes: &[u8]) -> Vec<Value> {
    bytes.chunks_exact(dtype.size()).map(|bytes| Value::read(dtype, bytes)).collect()
}

struct Reference<'a> {
    plan: &'a Plan,
    /// The bytes that the device has for the values that later launches will read.
    stored: HashMap<NodeId, Vec<u8>>,
    /// What has been worked out for the current launch.
    computed: HashMap<NodeId, Rc<Bounded>>,
    /// How many of that launch's ops and results still need each node.
    uses: HashMap<NodeId, usize>,
}

impl Reference<'_> {
    fn begin(&mut self, launch: &Launch) {
        self.computed.clear();
        self.uses.clear();
        // A concat is compared part by part, and may have far more parts than this launch writes.
        let dag = &self.plan.trace.dag;
        let evaluated = launch.nodes.iter().filter(|&&id| !matches!(dag[id].op, Op::Concat { .. }));
        let operands = evaluated.flat_map(|&id| dag.operands(id));
        operands
            .chain(launch.results.iter().map(|(assignment, _)| assignment.node))
            .for_each(|id| *self.uses.entry(id).or_default() += 1);
    }

    /// Notes one use of a node, and forgets its values after the last. A long chain of ops would not fit otherwise.
    fn release(&mut self, id: NodeId) {
        if let Some(uses @ 1..) = self.uses.get_mut(&id) {
            *uses -= 1;
            if *uses == 0 {
                self.computed.remove(&id);
            }
        }
    }

    fn get(&mut self, wanted: NodeId) -> Rc<Bounded> {
        let dag = &self.plan.trace.dag;
        let mut pending = vec![wanted];
        while let Some(id) = pending.pop() {
            if self.computed.contains_key(&id) {
                continue;
            }
            let node = &dag[id];
            let mut operands = dag.operands(id);
            if let Some(bytes) = self.stored.get(&id) {
                self.computed.insert(id, Rc::new(Bounded::exact(values(node.dtype, bytes))));
                continue;
            }
            if node.op == Op::Gate {
                // The side that is not chosen may never have been computed.
                let chosen = self
                    .computed
                    .get(&operands[0])
                    .map(|condition| operands[if condition.values[0].is_true() { 1 } else { 2 }]);
                operands = [operands[0]].into_iter().chain(chosen).collect();
            }
            let Some(arguments) =
                operands.iter().map(|x| Some((&dag[*x], &**self.computed.get(x)?))).collect::<Option<Vec<_>>>()
            else {
                // What is quick to get comes last, so that it is not held all the way down a chain.
                operands.sort_by_key(|x| !(self.stored.contains_key(x) || dag.is_leaf(*x)));
                pending.extend([id].into_iter().chain(operands));
                continue;
            };
            let tf32 = self.plan.machine.uses_tf32(node.op.precision(), node.dtype);
            let value = match node.op {
                Op::Gate if arguments[0].1.bound(0) > 0.0 => Rc::new(arguments[1].1.undecided()),
                Op::Gate => self.computed[&operands[1]].clone(),
                _ => Rc::new(Bounded::evaluate(node, &arguments, tf32)),
            };
            self.computed.insert(id, value);
            operands.into_iter().for_each(|operand| self.release(operand));
        }
        self.computed[&wanted].clone()
    }

    fn holds(&mut self, conditions: &[NodeId]) -> bool {
        conditions.iter().all(|&condition| self.get(condition).values[0].is_true())
    }
}

/// The table that a launch is about to write rows into, and the bytes that it has to have afterwards.
fn expected_table<'a>(
    writes: &RowWrites,
    launch: &'a Launch,
    stepper: &mut Stepper<'_>,
) -> Result<(&'a Region, Vec<u8>)> {
    let args = writes.args(&Vec::from_iter(launch.regions()));
    let values = stepper.read(args.values)?;
    let indices = stepper.read(args.indices)?;
    let mut table = stepper.read(args.table)?;
    for (&index, row) in values_of::<i64>(&indices)?.iter().zip(values.chunks_exact(writes.row_bytes)) {
        let place = usize::try_from(index).ok().and_then(|index| table.chunks_exact_mut(row.len()).nth(index));
        place.into_iter().for_each(|place| place.copy_from_slice(row));
    }
    Ok((args.table, table))
}

/// Compares every launch of step `number`. It stops early, with no effects, if a check rightly fails.
pub(super) fn launches(
    plan: &Plan,
    stepper: &mut Stepper<'_>,
    feeds: &Feeds,
    number: usize,
    tally: &mut Tally,
) -> Result<Result<Effects, Fault>> {
    let trace = &plan.trace;
    let dag = &plan.trace.dag;
    let given = dag.ids().filter_map(|id| {
        let bytes = match dag[id].op {
            Op::Input(input) => feeds.bytes(&trace.inputs[input].name, number)?,
            Op::Scalar(scalar) => feeds.bytes(&trace.scalars[scalar].name, number)?,
            Op::Read(variable) => stepper.first_value(variable),
            _ => return None,
        };
        Some((id, bytes.to_vec()))
    });
    let mut reference = Reference { plan, stored: given.collect(), computed: HashMap::new(), uses: HashMap::new() };
    let updates: HashMap<_, _> = trace.updates.iter().copied().collect();
    let computed_node = |buffer: &Buffer| match *buffer {
        Buffer::Node(id) | Buffer::Snapshot(id) if !dag.is_leaf(id) => Some(id),
        _ => None,
    };
    let uses = plan
        .launches
        .iter()
        .enumerate()
        .flat_map(|(number, launch)| launch.buffers.iter().filter_map(computed_node).map(move |id| (id, number)));
    let last_uses: HashMap<_, _> = uses.collect();
    let mut effects: Effects = Vec::new();

    for (number, launch) in plan.launches.iter().enumerate() {
        let fault = |reason: String| Ok(Err(Fault { launch: number, reason }));
        let wanted_table = match &launch.work {
            Work::WriteRows(writes) => Some(expected_table(writes, launch, stepper)?),
            _ => None,
        };
        stepper.launch(number)?;
        if let Some((region, wanted)) = wanted_table {
            let table = Buffer::Fixed(region.space);
            if stepper.read(region)? != wanted {
                return fault(format!("it writes other bytes to {} than its rows name", describe(plan, table)));
            }
            effects.retain(|&(_, earlier, _)| earlier != table);
            effects.push((number, table, wanted));
        }
        reference.begin(launch);
        let mut must_fail = false;
        let mut may_fail = false;
        let mut written = Vec::<(Buffer, NodeId, Vec<u8>)>::new();
        let mut has_run = launch.results.is_empty();

        for &(Assignment { mut node, mut to }, ref conditions) in &launch.results {
            if let Destination::VariableSlice { variable, .. } = to {
                to = Destination::Copy(Buffer::Fixed(Space::Variable(variable)));
            }
            // A variable also has a right value if its update is skipped.
            if let Destination::Copy(Buffer::Fixed(Space::Variable(variable))) = to {
                node = updates[&variable];
            } else if !reference.holds(conditions) {
                continue;
            }
            has_run = true;
            let (want, (buffer, whole, axis, start)) = match (reference.get(node), to) {
                (want, Destination::Check(_)) => {
                    let outcomes =
                        || want.values.iter().enumerate().map(|(i, failed)| (failed.is_true(), want.bound(i) == 0.0));
                    must_fail |= outcomes().any(|(failed, is_sure)| failed && is_sure);
                    may_fail |= outcomes().any(|(failed, is_sure)| failed || !is_sure);
                    continue;
                }
                (want, Destination::Realized | Destination::VariableSlice { .. }) => {
                    (want, (Buffer::Node(node), node, None, 0))
                }
                (want, Destination::Copy(buffer)) => (want, (buffer, node, None, 0)),
                (want, Destination::ConcatSlice { concat, axis, start }) => {
                    (want, (Buffer::Node(concat), concat, Some(axis), start))
                }
            };
            reference.release(node);
            let lanes = |id: NodeId| {
                axis.map_or(Lanes { outer: 1, len: dag[id].count(), inner: 1 }, |axis| {
                    Lanes::along(&dag[id].shape, axis)
                })
            };
            let part = lanes(node);
            let all = lanes(whole);
            let dtype = dag[whole].dtype;
            // The parts of a concat share one reading. It is whole after the last launch that writes it.
            if !written.iter().any(|&(known, ..)| known == buffer) {
                let (space, offset) = plan.places[&buffer];
                let bytes = offset..offset + dag[whole].count() * dtype.size();
                written.push((buffer, whole, stepper.read(&Region { space, bytes, written: false })?));
                // A later stage of this launch may read it.
                reference
                    .stored
                    .extend(written.last().filter(|_| axis.is_some()).map(|(.., bytes)| (whole, bytes.clone())));
            }
            let bytes = written.iter().rfind(|&&(known, ..)| known == buffer).map_or(&[][..], |(.., bytes)| bytes);
            let found = |i: usize| {
                let position =
                    (i / (part.len * part.inner) * all.len + start) * all.inner + i % (part.len * part.inner);
                Value::read(dtype, &bytes[position * dtype.size()..][..dtype.size()])
            };
            let mut wrong = (0..want.values.len()).filter(|&i| !want.allows(i, found(i)));
            if let Some(first) = wrong.next() {
                let count = 1 + wrong.count();
                let total = want.values.len();
                let what = describe(plan, buffer);
                let found = found(first);
                let bound = want.bound(first);
                let want = want.values[first];
                return fault(format!(
                    "{count} of {total} elements differ in {what}; element {first} is {found}, not {want} within {bound:.1e}"
                ));
            }
            let undecided = (0..want.values.len()).filter(|&i| want.bound(i).is_infinite()).count();
            tally.elements += want.values.len() - undecided;
            tally.undecided_elements += undecided;
        }
        *if has_run { &mut tally.launches } else { &mut tally.skipped_launches } += 1;
        match !launch.checks.is_empty() && stepper.has_failed()? {
            true if may_fail => return Ok(Ok(Vec::new())),
            true => return fault("it fails a check that holds".to_owned()),
            false if must_fail => return fault("it passes a check that does not hold".to_owned()),
            false => {}
        }
        for (buffer, node, bytes) in written {
            match buffer {
                Buffer::Node(_) | Buffer::Snapshot(_) => _ = reference.stored.insert(node, bytes),
                _ => effects.push((number, buffer, bytes)),
            }
        }
        for id in launch.buffers.iter().filter_map(computed_node).filter(|id| last_uses[id] == number) {
            reference.stored.remove(&id);
        }
    }
    stepper.spoil_workspace().map(|()| Ok(effects))
}
