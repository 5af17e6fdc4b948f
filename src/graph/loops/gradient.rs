//! The gradient of a loop is a loop in the other direction.
//!
//! The forward loop stacks its carries and the results of its matmuls. Each backward trip computes the rest of the body again
//! from those, and differentiates that copy. The compiler drops the stacks that no gradient needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::record::{ClosedLoop, LoopSettings, varying_nodes};
use crate::graph::grad::carries_gradient;
use crate::graph::{Coarse, Dag, Graph, LoopMarker, Mistake, NodeId, Op, Origin, Phase, Recorded, Tensor, View};

struct ForwardLoop<'g> {
    graph: &'g Graph,
    start: NodeId,
    end: NodeId,
    varies: Vec<bool>,
    /// The next value of each carry.
    next: HashMap<NodeId, NodeId>,
}

/// How the gradients that the trips give add up to that of a node outside the loop.
#[derive(Clone, Copy)]
struct Outflow {
    to: NodeId,
    exit: LoopMarker,
}

/// One trip's gradients of nodes outside the loop.
type Leaving<'g> = Vec<(Outflow, Tensor<'g>)>;

impl Graph {
    /// From the gradients of some `exits` of the loop that ends at `end`, those of the wanted nodes that enter it.
    pub(in crate::graph) fn loop_gradients<'g>(
        &'g self,
        end: NodeId,
        exits: &[(NodeId, Tensor<'g>)],
        is_wanted: &dyn Fn(NodeId) -> bool,
    ) -> Recorded<Vec<(NodeId, Tensor<'g>)>> {
        let operands = self.with_dag(|dag| dag.operands(end));
        let start = operands[0];
        let next = HashMap::from_iter(operands[1..].chunks(2).map(|pair| (pair[0], pair[1])));
        let forward =
            ForwardLoop { graph: self, start, end, varies: self.with_dag(|dag| varying_nodes(dag, start, end)), next };
        if forward.next.keys().any(|&carry| forward.marker(carry) == Some(LoopMarker::Carry { decides: true })) {
            return Err(Mistake::argument(
                "no gradient passes a `while_loop`; `detach` its results, or use `scan` with a `cond` inside",
            ));
        }
        let Some(LoopMarker::Start { trips, reversed }) = forward.marker(start) else {
            unreachable!("the end was admitted")
        };

        let exits_by = |marker| {
            exits
                .iter()
                .filter(|(exit, _)| forward.marker(*exit) == Some(marker))
                .map(|&(exit, gradient)| (forward.source(exit), gradient))
                .collect::<Vec<_>>()
        };
        let [of_last, of_stacks, of_totals] = [LoopMarker::Last, LoopMarker::Stack, LoopMarker::Total].map(exits_by);
        let roots = Vec::from_iter(exits.iter().map(|&(exit, _)| forward.source(exit)));
        let carries = forward.carries_with_gradient(&roots);
        let first = carries.iter().map(|&carry| {
            let given = of_last.iter().filter(|(own, _)| *own == carry).map(|&(_, gradient)| gradient);
            given.reduce(|a, b| a + b).unwrap_or_else(|| Tensor::new(self, forward.source(carry)).zeros_like())
        });
        let first = Vec::from_iter(first);

        let origin = self.origin();
        let mut outflows = Vec::new();
        let mut trip = |of_carries: Vec<Tensor<'g>>, of_rows: Vec<Tensor<'g>>| {
            let seeds = carries.iter().map(|carry| forward.next[carry]).zip(of_carries);
            let seeds =
                seeds.chain(of_stacks.iter().map(|&(value, _)| value).zip(of_rows)).chain(of_totals.iter().copied());
            let recorded = self
                .attempt_from(origin.clone(), || forward.backward_trip(&carries, &Vec::from_iter(seeds), is_wanted));
            let (next, results) = recorded.unwrap_or_default();
            outflows.extend(results.iter().map(|&(outflow, _)| outflow));
            (next, results.into_iter().map(|(_, gradient)| gradient).collect())
        };
        let settings = LoopSettings { trips, reversed: !reversed, decides: false, subdivides: false };
        let rows = Vec::from_iter(of_stacks.iter().map(|&(_, gradient)| gradient));
        let ClosedLoop { end, last, results } = self.record_loop(&origin, settings, &first, &rows, &mut trip)?;

        let mut gradients = Vec::from_iter(
            carries.iter().map(|&carry| forward.source(carry)).zip(last).filter(|&(first, _)| is_wanted(first)),
        );
        for (Outflow { to, exit }, result) in outflows.into_iter().zip(results) {
            gradients.push((to, self.mark(exit, &[end, result])?.cast(Tensor::new(self, to).dtype())));
        }
        Ok(gradients)
    }
}

impl<'g> ForwardLoop<'g> {
    fn marker(&self, id: NodeId) -> Option<LoopMarker> {
        self.graph.with_dag(|dag| LoopMarker::of(&dag[id]))
    }

    /// What a carry, a row or an exit is made of.
    fn source(&self, marker: NodeId) -> NodeId {
        self.graph.with_dag(|dag| dag.operands(marker)[1])
    }

    fn varies(&self, id: NodeId) -> bool {
        (self.start..=self.end).contains(&id) && self.varies[id.index() - self.start.index()]
    }

    /// No gradient passes a variable's update, so each trip's goes straight to the variable.
    fn is_variable(&self, carry: NodeId) -> bool {
        self.graph.state.borrow().first_reads.contains_key(&carry)
    }

    /// The carries that a gradient reaches from `roots`, in any number of trips.
    fn carries_with_gradient(&self, roots: &[NodeId]) -> Vec<NodeId> {
        let mut reached = BTreeSet::new();
        let mut pending = roots.to_vec();
        let is_users = |id| self.next.contains_key(&id) && !self.is_variable(id);
        while let Some(id) = pending.pop() {
            if self.varies(id) && self.graph.with_dag(|dag| carries_gradient(&dag[id])) && reached.insert(id) {
                pending.extend(self.graph.with_dag(|dag| dag.operands(id)));
                pending.extend(is_users(id).then(|| self.next[&id]));
            }
        }
        reached.into_iter().filter(|&id| is_users(id)).collect()
    }

    /// From the gradients of some of the body's values, those of `carries`, and those that leave the loop.
    fn backward_trip(
        &self,
        carries: &[NodeId],
        seeds: &[(NodeId, Tensor<'g>)],
        is_wanted: &dyn Fn(NodeId) -> bool,
    ) -> Recorded<(Vec<Tensor<'g>>, Leaving<'g>)> {
        let graph = self.graph;
        let roots = Vec::from_iter(seeds.iter().map(|&(value, _)| value).chain(carries.iter().copied()));
        let mut copy = BodyCopy { forward: self, is_wanted, values: HashMap::new(), outflows: BTreeMap::new() };
        copy.record(&roots)?;
        let seeds = seeds.iter().map(|&(value, gradient)| Ok((Tensor::new(graph, copy.value(value)?), gradient)));
        let seeds = seeds.collect::<Recorded<Vec<_>>>()?;
        let inputs = carries.iter().map(|carry| copy.values[carry]).chain(copy.outflows.keys().copied());
        let mut next = graph.vjp(&seeds, &Vec::from_iter(inputs.map(|id| Tensor::new(graph, id))))?;
        let leaving = copy.outflows.into_values().zip(next.split_off(carries.len()));
        let widened = |(outflow, gradient): (Outflow, Tensor<'g>)| {
            (outflow, if outflow.exit == LoopMarker::Total { gradient.cast(gradient.dtype().wide()) } else { gradient })
        };
        Ok((next, leaving.map(widened).collect()))
    }
}

/// The forward body, as a trip of the open backward loop sees it.
struct BodyCopy<'a, 'g> {
    forward: &'a ForwardLoop<'g>,
    is_wanted: &'a dyn Fn(NodeId) -> bool,
    values: HashMap<NodeId, NodeId>,
    /// By the node whose gradient leaves.
    outflows: BTreeMap<NodeId, Outflow>,
}

impl BodyCopy<'_, '_> {
    fn record(&mut self, roots: &[NodeId]) -> Recorded<()> {
        let forward = self.forward;
        let graph = forward.graph;
        let trip = graph.state.borrow().context.loops.last().expect("the backward loop is open").start;
        let stacked =
            |id| graph.mark(LoopMarker::Row, &[trip, graph.mark(LoopMarker::Stack, &[forward.end, id])?.id()?]);
        self.values.insert(forward.start, trip);
        let mut inner_loops = 0;
        for id in graph.with_dag(|dag| dag.ancestors_from(forward.start, roots, |_| true)) {
            if !forward.varies(id) || id == forward.start {
                continue;
            }
            let operands = graph.with_dag(|dag| dag.operands(id));
            let marker = forward.marker(id);
            let value = match marker.filter(|_| operands.first() == Some(&forward.start)) {
                Some(LoopMarker::Row) => {
                    self.leaving(graph.mark(LoopMarker::Row, &[trip, operands[1]])?, operands[1], LoopMarker::Stack)?
                }
                Some(_) if forward.is_variable(id) && forward.next[&id] == id => self.value(operands[1])?,
                Some(_) if forward.is_variable(id) => self.leaving(stacked(id)?, operands[1], LoopMarker::Total)?,
                Some(_) => stacked(id)?.id()?,
                None => {
                    inner_loops += usize::from(matches!(marker, Some(LoopMarker::Start { .. })));
                    inner_loops -= usize::from(marker == Some(LoopMarker::End));
                    let operands = operands.into_iter().map(|x| self.value(x)).collect::<Recorded<Vec<_>>>()?;
                    let origin = graph.with_dag(|dag| Origin { phase: Phase::Backward, ..dag[id].origin.clone() });
                    let copy = Tensor::new(graph, graph.copy_node(id, &operands, origin)?);
                    // The value comes from the stack, and the gradient goes on through the copy.
                    match inner_loops == 0 && graph.with_dag(|dag| is_worth_stacking(dag, id)) {
                        true => stacked(id)?.with_rule(&[copy], &[], true, |gradient, _, _| vec![gradient])?.id()?,
                        false => copy.id()?,
                    }
                }
            };
            self.values.insert(id, value);
        }
        Ok(())
    }

    /// The copy of a node of the body. Any other gets a node of its own here if it needs a gradient.
    fn value(&mut self, id: NodeId) -> Recorded<NodeId> {
        let graph = self.forward.graph;
        if !self.values.contains_key(&id) && (self.is_wanted)(id) {
            let own =
                graph.add_node(Op::View(View::Reshape), Some(&graph.with_dag(|dag| dag[id].tensor_type())), &[id])?;
            let own = self.leaving(own, id, LoopMarker::Total)?;
            self.values.insert(id, own);
        }
        Ok(self.values.get(&id).copied().unwrap_or(id))
    }

    fn leaving(&mut self, value: Tensor<'_>, to: NodeId, exit: LoopMarker) -> Recorded<NodeId> {
        let id = value.id()?;
        self.outflows.extend((self.is_wanted)(to).then_some((id, Outflow { to, exit })));
        Ok(id)
    }
}

fn is_worth_stacking(dag: &Dag, id: NodeId) -> bool {
    matches!(dag[id].op, Op::Coarse(Coarse::Matmul(_) | Coarse::Conv(_)))
}
