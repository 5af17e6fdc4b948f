//! Runs one step launch by launch, and compares each result with the reference.

use std::collections::HashMap;
use std::rc::Rc;

use serde::Serialize;

use crate::base::shape::Lanes;
use crate::base::{DType, Error, Result, SharedSort, Value, values_of};
use crate::compile::{Assignment, Buffer, Destination, Launch, Plan, Region, RowWrites, Space, TakesArgs, Work};
use crate::graph::{Dag, NodeId, Op};
use crate::inspect::Feeds;
use crate::reference::Bounded;
use crate::runtime::Stepper;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct CheckCounts {
    pub launches: usize,
    pub skipped_launches: usize,
    pub elements: usize,
    pub undecided_elements: usize,
}

pub(super) struct WrongLaunch {
    pub launch: usize,
    pub reason: String,
}

/// An output or a variable, with the launch that wrote it and the bytes that it then had.
pub(super) struct WrittenBuffer {
    pub launch: usize,
    pub buffer: Buffer,
    pub bytes: Vec<u8>,
}

fn values(dtype: DType, bytes: &[u8]) -> Vec<Value> {
    bytes.chunks_exact(dtype.size()).map(|bytes| Value::read(dtype, bytes)).collect()
}

/// Computes the expected results of one launch, from the values that the device really has.
struct LaunchReference<'a> {
    plan: &'a Plan,
    /// The bytes that the device has for the values that later launches will read.
    stored: HashMap<NodeId, Vec<u8>>,
    /// The values computed so far for the current launch.
    computed: HashMap<NodeId, Rc<Bounded>>,
    /// How many of that launch's ops and results still need each node.
    uses: HashMap<NodeId, usize>,
}

impl LaunchReference<'_> {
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

    /// Counts one use of a node, and frees its values after the last. A long chain of ops would not fit in memory
    /// otherwise.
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
                // Stored values and leaves are evaluated last, so that they are not kept alive all the way down a
                // chain.
                operands.order_by_key(|x| !(self.stored.contains_key(x) || dag.is_leaf(*x)));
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
        let target = usize::try_from(index).ok().and_then(|index| table.chunks_exact_mut(row.len()).nth(index));
        target.into_iter().for_each(|target| target.copy_from_slice(row));
    }
    Ok((args.table, table))
}

/// Compares every launch of step number `step`, and returns the outputs and variables that they wrote. It stops early,
/// and returns none, if a check rightly fails.
pub(super) fn launches(
    plan: &Plan,
    stepper: &mut Stepper<'_>,
    feeds: &Feeds,
    step: usize,
    counts: &mut CheckCounts,
) -> Result<Result<Vec<WrittenBuffer>, WrongLaunch>> {
    let stored = leaf_values(plan, stepper, feeds, step);
    let mut comparison = StepComparison {
        plan,
        stepper,
        counts,
        reference: LaunchReference { plan, stored, computed: HashMap::new(), uses: HashMap::new() },
        updates: plan.trace.updates.iter().copied().collect(),
        last_uses: last_uses(plan),
        last_writers: last_writers(plan),
        waiting: HashMap::new(),
        effects: Vec::new(),
    };
    for launch in 0..plan.launches.len() {
        match comparison.compare_launch(launch) {
            Ok(()) => {}
            Err(EarlyExit::CheckFailed) => return Ok(Ok(Vec::new())),
            Err(EarlyExit::Mismatch(reason)) => return Ok(Err(WrongLaunch { launch, reason })),
            Err(EarlyExit::WrongResult(wrong)) => return Ok(Err(wrong)),
            Err(EarlyExit::Error(error)) => return Err(error),
        }
    }
    comparison.stepper.spoil_workspace()?;
    Ok(Ok(comparison.effects))
}

/// The bytes of each input, scalar and variable at the start of the step.
fn leaf_values(plan: &Plan, stepper: &Stepper<'_>, feeds: &Feeds, step: usize) -> HashMap<NodeId, Vec<u8>> {
    let trace = &plan.trace;
    let leaves = trace.dag.ids().filter_map(|id| {
        let bytes = match trace.dag[id].op {
            Op::Input(input) => feeds.bytes(&trace.inputs[input].name, step)?,
            Op::Scalar(scalar) => feeds.bytes(&trace.scalars[scalar].name, step)?,
            Op::Read(variable) => stepper.initial_value(variable),
            _ => return None,
        };
        Some((id, bytes.to_vec()))
    });
    leaves.collect()
}

/// The nodes, other than leaves, whose buffers a launch reads or writes.
fn intermediates(plan: &Plan, launch: &Launch) -> impl Iterator<Item = NodeId> {
    launch.buffers.iter().filter_map(|buffer| match *buffer {
        Buffer::Node(id) | Buffer::Snapshot(id) | Buffer::Repeated { node: id, is_scratch: false, .. }
            if !plan.trace.dag.is_leaf(id) =>
        {
            Some(id)
        }
        _ => None,
    })
}

/// The last launch that touches each intermediate value.
fn last_uses(plan: &Plan) -> HashMap<NodeId, usize> {
    let launches = plan.launches.iter().enumerate();
    launches.flat_map(|(number, launch)| intermediates(plan, launch).map(move |id| (id, number))).collect()
}

/// The last launch that writes each buffer.
fn last_writers(plan: &Plan) -> HashMap<Buffer, usize> {
    let mut writers = HashMap::new();
    for (number, launch) in plan.launches.iter().enumerate() {
        let written = launch.regions().zip(&launch.buffers).filter(|(region, _)| region.written);
        writers.extend(written.map(|(_, &buffer)| (buffer, number)));
    }
    writers
}

/// Why the comparison of a step ends before its last launch.
enum EarlyExit {
    /// A check failed on the device, as the reference allows.
    CheckFailed,
    /// The launch is wrong, for this reason.
    Mismatch(String),
    /// A result of this launch or of an earlier one is wrong.
    WrongResult(WrongLaunch),
    Error(Error),
}

impl From<Error> for EarlyExit {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// What the reference expects of a launch's checks.
#[derive(Default)]
struct ExpectedChecks {
    must_fail: bool,
    /// Also true if rounding could decide a check either way.
    may_fail: bool,
}

impl ExpectedChecks {
    fn add(&mut self, mask: &Bounded) {
        for (position, failed) in mask.values.iter().enumerate() {
            let is_certain = mask.bound(position) == 0.0;
            self.must_fail |= failed.is_true() && is_certain;
            self.may_fail |= failed.is_true() || !is_certain;
        }
    }
}

/// Where a launch stores one result.
struct ResultLocation {
    buffer: Buffer,
    /// The node whose value fills the buffer: the result itself, or the concat that it is a slice of.
    owner: NodeId,
    /// For a slice of a concat, its axis and its start.
    slice: Option<(usize, usize)>,
}

impl ResultLocation {
    fn whole(buffer: Buffer, node: NodeId) -> Self {
        Self { buffer, owner: node, slice: None }
    }

    /// Maps the position of an element of `node` to its position in the buffer.
    fn positions(&self, dag: &Dag, node: NodeId) -> impl Fn(usize) -> usize + use<> {
        let lanes = |id: NodeId| match self.slice {
            Some((axis, _)) => Lanes::along(&dag[id].shape, axis),
            None => Lanes { outer: 1, len: dag[id].count(), inner: 1 },
        };
        let part = lanes(node);
        let all = lanes(self.owner);
        let start = self.slice.map_or(0, |(_, start)| start);
        move |i| (i / (part.len * part.inner) * all.len + start) * all.inner + i % (part.len * part.inner)
    }
}

/// What a launch should have stored, and where.
struct ExpectedResult {
    launch: usize,
    node: NodeId,
    expected: Rc<Bounded>,
    location: ResultLocation,
}

/// A buffer as it was read from the device after a launch.
struct Readback {
    buffer: Buffer,
    owner: NodeId,
    bytes: Vec<u8>,
}

struct StepComparison<'a, 's> {
    plan: &'a Plan,
    stepper: &'a mut Stepper<'s>,
    counts: &'a mut CheckCounts,
    reference: LaunchReference<'a>,
    /// The next value of each variable that changes.
    updates: HashMap<usize, NodeId>,
    last_uses: HashMap<NodeId, usize>,
    last_writers: HashMap<Buffer, usize>,
    /// The slices of a concat are compared once all are written. Reading it after each launch would take quadratic time.
    waiting: HashMap<Buffer, Vec<ExpectedResult>>,
    /// The outputs and variables written so far.
    effects: Vec<WrittenBuffer>,
}

impl StepComparison<'_, '_> {
    fn compare_launch(&mut self, number: usize) -> Result<(), EarlyExit> {
        let launch = &self.plan.launches[number];
        self.run_launch(number)?;
        self.reference.begin(launch);
        let mut checks = ExpectedChecks::default();
        let mut readbacks = Vec::new();
        let mut has_run = launch.results.is_empty();
        for (assignment, guard) in &launch.results {
            let Some(Assignment { node, to }) = self.expected_assignment(*assignment, guard) else { continue };
            has_run = true;
            let expected = self.reference.get(node);
            let location = match to {
                Destination::Check(_) => {
                    checks.add(&expected);
                    continue;
                }
                Destination::Realized | Destination::ColumnSums => ResultLocation::whole(Buffer::Node(node), node),
                Destination::Copy(buffer) | Destination::Slice { buffer, .. } => ResultLocation::whole(buffer, node),
                Destination::ConcatSlice { concat, axis, start } => {
                    ResultLocation { buffer: Buffer::Node(concat), owner: concat, slice: Some((axis, start)) }
                }
            };
            self.reference.release(node);
            let buffer = location.buffer;
            let is_complete = location.slice.is_none() || self.last_writers[&buffer] == number;
            self.waiting.entry(buffer).or_default().push(ExpectedResult { launch: number, node, expected, location });
            for result in is_complete.then(|| self.waiting.remove(&buffer)).flatten().into_iter().flatten() {
                let bytes = self.read_back(&result.location, &mut readbacks)?;
                self.compare_elements(&result, bytes)?;
            }
        }
        if has_run {
            self.counts.launches += 1;
        } else {
            self.counts.skipped_launches += 1;
        }
        self.compare_checks(launch, &checks)?;
        self.keep_results(number, readbacks);
        Ok(())
    }

    /// Runs a launch on the device. If it writes rows of a table, the table is compared too.
    fn run_launch(&mut self, number: usize) -> Result<(), EarlyExit> {
        let launch = &self.plan.launches[number];
        let Work::WriteRows(writes) = &launch.work else { return Ok(self.stepper.launch(number)?) };
        let (region, expected) = expected_table(writes, launch, self.stepper)?;
        self.stepper.launch(number)?;
        let table = Buffer::Fixed(region.space);
        if self.stepper.read(region)? != expected {
            let what = self.plan.describe(table);
            return Err(EarlyExit::Mismatch(format!("it writes other bytes to {what} than its rows name")));
        }
        self.effects.retain(|earlier| earlier.buffer != table);
        self.effects.push(WrittenBuffer { launch: number, buffer: table, bytes: expected });
        Ok(())
    }

    /// What to compare for one result, or `None` if its guard skips it.
    fn expected_assignment(&mut self, assignment: Assignment, guard: &[NodeId]) -> Option<Assignment> {
        match assignment.to {
            // A variable is compared in full, and has a right value even if its update is skipped.
            Destination::Slice { buffer: Buffer::Fixed(Space::Variable(variable)), .. }
            | Destination::Copy(Buffer::Fixed(Space::Variable(variable))) => {
                let to = Destination::Copy(Buffer::Fixed(Space::Variable(variable)));
                Some(Assignment { node: self.updates[&variable], to })
            }
            Destination::Slice { scatter, .. } => {
                self.reference.holds(guard).then_some(Assignment { node: scatter, ..assignment })
            }
            _ => self.reference.holds(guard).then_some(assignment),
        }
    }

    /// Reads a result's buffer from the device, once per launch: the slices of a concat share one read.
    fn read_back<'r>(&mut self, location: &ResultLocation, readbacks: &'r mut Vec<Readback>) -> Result<&'r [u8]> {
        let &ResultLocation { buffer, owner, slice } = location;
        if let Some(index) = readbacks.iter().position(|readback| readback.buffer == buffer) {
            return Ok(&readbacks[index].bytes);
        }
        let (space, offset) = self.plan.places[&buffer];
        let region = Region { space, bytes: offset..offset + self.plan.trace.dag[owner].bytes(), written: false };
        let bytes = self.stepper.read(&region)?;
        if slice.is_some() {
            // A later stage of this launch may read the concat.
            self.reference.stored.insert(owner, bytes.clone());
        }
        readbacks.push(Readback { buffer, owner, bytes });
        Ok(&readbacks[readbacks.len() - 1].bytes)
    }

    /// Compares the elements of a result within `bytes`, which are those of its whole buffer.
    fn compare_elements(&mut self, result: &ExpectedResult, bytes: &[u8]) -> Result<(), EarlyExit> {
        let &ExpectedResult { launch, node, ref expected, ref location } = result;
        let dag = &self.plan.trace.dag;
        let dtype = dag[location.owner].dtype;
        let position = location.positions(dag, node);
        let found = |i: usize| Value::read(dtype, &bytes[position(i) * dtype.size()..][..dtype.size()]);
        let total = expected.values.len();
        let mut wrong = (0..total).filter(|&i| !expected.allows(i, found(i)));
        if let Some(first) = wrong.next() {
            let count = 1 + wrong.count();
            let what = self.plan.describe(location.buffer);
            let found = found(first);
            let bound = expected.bound(first);
            let expected = expected.values[first];
            let reason = format!(
                "{count} of {total} elements differ in {what}; \
                 element {first} is {found}, not {expected} within {bound:.1e}"
            );
            return Err(EarlyExit::WrongResult(WrongLaunch { launch, reason }));
        }
        let undecided = (0..total).filter(|&i| expected.bound(i).is_infinite()).count();
        self.counts.elements += total - undecided;
        self.counts.undecided_elements += undecided;
        Ok(())
    }

    fn compare_checks(&mut self, launch: &Launch, expected: &ExpectedChecks) -> Result<(), EarlyExit> {
        let has_failed = !launch.checks.is_empty() && self.stepper.has_failed()?;
        match has_failed {
            true if expected.may_fail => Err(EarlyExit::CheckFailed),
            true => Err(EarlyExit::Mismatch("it fails a check that holds".to_owned())),
            false if expected.must_fail => Err(EarlyExit::Mismatch("it passes a check that does not hold".to_owned())),
            false => Ok(()),
        }
    }

    /// Keeps what a launch wrote, for later launches and for the whole replay, and frees the values that are now dead.
    fn keep_results(&mut self, number: usize, readbacks: Vec<Readback>) {
        for Readback { buffer, owner, bytes } in readbacks {
            if self.plan.trace.buffer_owners.contains_key(&owner) {
                self.reference.stored.remove(&self.plan.trace.dag.operand(owner));
            }
            match buffer {
                Buffer::Node(_) | Buffer::Snapshot(_) => _ = self.reference.stored.insert(owner, bytes),
                _ => self.effects.push(WrittenBuffer { launch: number, buffer, bytes }),
            }
        }
        for id in intermediates(self.plan, &self.plan.launches[number]).filter(|id| self.last_uses[id] == number) {
            self.reference.stored.remove(&id);
        }
    }
}
