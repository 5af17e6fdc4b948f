//! Opens and closes a loop in a recording, and passes variables, checks and random numbers through it.

use super::MAX_DEPTH;
use super::outline::refusal;
use crate::base::{DType, Value};
use crate::graph::{Dag, Graph, LoopMarker, Mistake, NodeId, Op, Origin, Recorded, Tensor};

/// An odd number with no pattern in its bits, so that the seeds of two trips never lie close together.
const SEED_STEP: i64 = 0x9E37_79B9_7F4A_7C15_u64 as i64;

/// Records a body: from the carries and one row of each tensor, to the next carries and the results.
pub(super) type Trip<'a, 'g> =
    &'a mut dyn FnMut(Vec<Tensor<'g>>, Vec<Tensor<'g>>) -> (Vec<Tensor<'g>>, Vec<Tensor<'g>>);

#[derive(Clone, Copy)]
pub(super) struct LoopSettings {
    pub trips: usize,
    pub reversed: bool,
    /// Whether the first carry is the condition of a `while`.
    pub decides: bool,
    /// Whether it and the loop around it draw the random numbers of one long loop.
    pub subdivides: bool,
}

/// A loop that is being recorded.
#[derive(Clone, Copy)]
pub(in crate::graph) struct OpenLoop {
    /// Loops and `when` blocks are counted together.
    pub number: u32,
    pub start: NodeId,
    settings: LoopSettings,
}

pub(super) struct ClosedLoop<'g> {
    pub end: NodeId,
    /// The carries after the last trip.
    pub last: Vec<Tensor<'g>>,
    /// What the body gave besides the next carries.
    pub results: Vec<NodeId>,
}

/// For each node from `start` to `end`, whether it differs between trips or belongs to a loop inside.
pub(super) fn varying_nodes(dag: &Dag, start: NodeId, end: NodeId) -> Vec<bool> {
    let mut varies = Vec::new();
    for id in (start.index()..=end.index()).map(NodeId::new) {
        let follows = dag.operands(id).iter().any(|&x| x >= start && varies[x.index() - start.index()]);
        varies.push(follows || matches!(LoopMarker::of(&dag[id]), Some(LoopMarker::Start { .. })));
    }
    varies
}

impl Graph {
    /// A marker's operands may belong to a loop that has been closed.
    pub(super) fn mark(&self, marker: LoopMarker, operands: &[NodeId]) -> Recorded<Tensor<'_>> {
        self.add_node(marker.into(), None, operands)
    }

    /// The last carries, and the stacked results.
    pub(super) fn record_scan<'g>(
        &'g self,
        origin: &Origin,
        settings: LoopSettings,
        first: &[Tensor<'g>],
        rows: &[Tensor<'g>],
        body: Trip<'_, 'g>,
    ) -> Recorded<(Vec<Tensor<'g>>, Vec<Tensor<'g>>)> {
        let ClosedLoop { end, last, results } = self.record_loop(origin, settings, first, rows, body)?;
        let stacks = results.into_iter().map(|result| self.mark(LoopMarker::Stack, &[end, result]));
        Ok((last, self.with_origin(origin.clone(), || stacks.collect::<Recorded<_>>())?))
    }

    /// The markers get `origin`, and the body's calls their own.
    pub(super) fn record_loop<'g>(
        &'g self,
        origin: &Origin,
        settings: LoopSettings,
        first: &[Tensor<'g>],
        rows: &[Tensor<'g>],
        body: Trip<'_, 'g>,
    ) -> Recorded<ClosedLoop<'g>> {
        if self.state.borrow().context.loops.len() == MAX_DEPTH {
            return Err(Mistake::argument(format!("loops nest at most {MAX_DEPTH} deep")));
        }
        let mark = |marker, operands: &[NodeId]| self.with_origin(origin.clone(), || self.mark(marker, operands));
        let ids = |all: &[Tensor<'g>]| all.iter().map(|&x| self.own(x)?.id()).collect::<Recorded<Vec<_>>>();
        let [first, rows] = [ids(first)?, ids(rows)?];
        let LoopSettings { trips, reversed, decides, .. } = settings;
        let start = mark(LoopMarker::Start { trips, reversed }, &[])?.id()?;
        self.state.borrow_mut().block_count += 1;
        self.state.borrow_mut().unfinished_loops += 1;
        let open = OpenLoop { number: self.state.borrow().block_count, start, settings };
        let earlier_checks = self.state.borrow().trace.checks.len();

        let inside = || {
            let carries = (0..)
                .zip(first)
                .map(|(number, x)| mark(LoopMarker::Carry { decides: decides && number == 0 }, &[start, x]));
            let carries = carries.collect::<Recorded<Vec<_>>>()?;
            let row = rows.into_iter().map(|x| mark(LoopMarker::Row, &[start, x])).collect::<Recorded<_>>()?;
            let (next, results) = body(carries.clone(), row);
            let [carry_ids, next_ids, results] = [ids(&carries)?, ids(&next)?, ids(&results)?];
            expect_same_types("carry", &carries[usize::from(decides)..], &next[usize::from(decides)..])?;
            Ok((carry_ids, next_ids, results))
        };
        let (carries, next, results) = self.block(|context, _| context.loops.push(open), inside)?;

        self.with_origin(origin.clone(), || {
            let variables = self.carried_variables(open);
            let of_variables =
                variables.iter().map(|&(variable, carry)| (carry, self.state.borrow().bindings[variable].current()));
            let pairs = carries.iter().copied().zip(next).chain(of_variables).flat_map(<[_; 2]>::from);
            let end = self.mark(LoopMarker::End, &Vec::from_iter([start].into_iter().chain(pairs)))?.id()?;
            self.close(open, end)?;
            variables.into_iter().try_for_each(|(variable, carry)| self.rebind(variable, carry, end))?;
            self.stack_checks(earlier_checks, end)?;
            let last = carries.into_iter().map(|carry| self.mark(LoopMarker::Last, &[end, carry]));
            Ok(ClosedLoop { end, last: last.collect::<Recorded<_>>()?, results })
        })
    }

    /// What does not differ between trips stays usable after the loop, since gradients need it there.
    fn close(&self, open: OpenLoop, end: NodeId) -> Recorded<()> {
        let state = &mut *self.state.borrow_mut();
        state.unfinished_loops -= 1;
        state.recomputed.forget_from(open.start);
        let around = state.context.innermost_block();
        for (id, varies) in (open.start.index()..).zip(varying_nodes(&state.trace.dag, open.start, end)) {
            if let Some(reason) = refusal(&state.trace, NodeId::new(id)).filter(|_| varies) {
                return Err(Mistake::argument(reason));
            }
            if !varies && state.node_blocks[id] == open.number {
                state.node_blocks[id] = around;
            }
        }
        Ok(())
    }

    /// Gives a variable a carry in each open loop that has none yet. A loop may go on to set it.
    pub(in crate::graph) fn carry_variable(&self, variable: usize) {
        let loops = self.state.borrow().context.loops.clone();
        for OpenLoop { number, start, .. } in loops {
            if self.state.borrow().variable_carries.contains_key(&(number, variable)) {
                continue;
            }
            let before = self.state.borrow().bindings[variable].current();
            let origin = self.state.borrow().trace.dag[start].origin.clone();
            let carry =
                self.with_origin(origin, || self.mark(LoopMarker::Carry { decides: false }, &[start, before])?.id());
            let carry = carry.expect("any value can be carried");
            let state = &mut *self.state.borrow_mut();
            state.node_blocks[carry.index()] = number;
            state.variable_carries.insert((number, variable), carry);
            state.first_reads.insert(carry, state.bindings[variable].first_read);
            state.bindings[variable].last_read = carry;
        }
    }

    fn carried_variables(&self, open: OpenLoop) -> Vec<(usize, NodeId)> {
        let carries = &self.state.borrow().variable_carries;
        carries
            .range((open.number, 0)..(open.number + 1, 0))
            .map(|(&(_, variable), &carry)| (variable, carry))
            .collect()
    }

    /// Gives a variable the value that it has after the loop.
    fn rebind(&self, variable: usize, carry: NodeId, end: NodeId) -> Recorded<()> {
        let before = self.state.borrow().trace.dag.operands(carry)[1];
        let inside = std::mem::replace(&mut self.state.borrow_mut().bindings[variable].last_read, before);
        if inside == carry { Ok(()) } else { self.bind(variable, before, self.mark(LoopMarker::Last, &[end, carry])?) }
    }

    /// The body's checks are made after the loop, on all trips at once.
    fn stack_checks(&self, first: usize, end: NodeId) -> Recorded<()> {
        let checks = self.state.borrow_mut().trace.checks.split_off(first);
        for mut check in checks {
            let failed = self.mark(LoopMarker::Stack, &[end, check.failed])?;
            let has_witness = !matches!(self.state.borrow().trace.dag[check.witness].op, Op::Literal(_));
            let witness = match has_witness {
                true => self.mark(LoopMarker::Stack, &[end, check.witness])?,
                false => self.literal(Value::Int(0), DType::I64, &failed.dims()?)?,
            };
            (check.failed, check.witness) = (failed.id()?, witness.id()?);
            self.state.borrow_mut().trace.checks.push(check);
        }
        Ok(())
    }

    /// What the open loops add to the generator's seed, so that each trip draws other numbers.
    pub(in crate::graph) fn salt(&self) -> Option<Tensor<'_>> {
        let loops = self.state.borrow().context.loops.clone();
        let mut positions = Vec::new();
        for OpenLoop { start, settings, .. } in loops {
            let trip = Tensor::new(self, start);
            let outer = positions.pop_if(|_| settings.subdivides);
            positions.push(outer.map_or(trip, |outer: Tensor<'_>| outer * settings.trips as i64 + trip));
        }
        let given = self.state.borrow().context.salt.map(|id| Tensor::new(self, id));
        positions
            .into_iter()
            .fold(given, |salt, position| Some((salt.map_or(position, |salt| salt + position) + 1) * SEED_STEP))
    }

    pub(in crate::graph) fn refuse_in_loop(&self, what: &str) -> Recorded<()> {
        match self.state.borrow().context.loops.is_empty() {
            true => Ok(()),
            false => Err(Mistake::argument(format!("a loop cannot hold {what}; let its body return the value"))),
        }
    }

    /// Records the op of `id` again on other operands, with its gradient rule.
    pub(super) fn copy_node(&self, id: NodeId, operands: &[NodeId], origin: Origin) -> Recorded<NodeId> {
        let node = self.state.borrow().trace.dag[id].clone();
        let copy =
            self.with_origin(origin, || self.add_node(node.op.clone(), Some(&node.tensor_type()), operands))?.id()?;
        let state = &mut *self.state.borrow_mut();
        state.custom_rules.extend(state.custom_rules.get(&id).cloned().map(|rule| (copy, rule)));
        state.first_reads.extend(state.first_reads.get(&id).copied().map(|first_read| (copy, first_read)));
        Ok(copy)
    }
}

/// `what` is the word for one of the tensors.
pub(super) fn expect_same_types(what: &str, wanted: &[Tensor<'_>], found: &[Tensor<'_>]) -> Recorded<()> {
    if wanted.len() != found.len() {
        return Err(Mistake::argument(format!(
            "the {what} has {} tensors at first, and then {}",
            wanted.len(),
            found.len()
        )));
    }
    for (number, (wanted, found)) in wanted.iter().zip(found).enumerate() {
        if wanted.dims()? != found.dims()? {
            return Err(Mistake::shape(
                format!("{:?} for tensor {number} of the {what}", wanted.shape()),
                &found.dims()?,
            ));
        }
        if wanted.dtype() != found.dtype() {
            return Err(Mistake::dtype(format!("{} for tensor {number} of the {what}", wanted.dtype()), found.dtype()));
        }
    }
    Ok(())
}
