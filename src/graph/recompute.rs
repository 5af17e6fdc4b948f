//! Recomputation (activation checkpointing): blocks whose forward pass the backward pass records again, instead of
//! keeping their activations.

use std::collections::HashMap;
use std::ops::Range;

use super::{Graph, LoopMarker, NodeId, Origin, Phase, Recorded, Round, Tensor};

/// A graph's `recompute` blocks, and what backward passes have recomputed of them.
#[derive(Default)]
pub(super) struct RecomputeLog {
    /// The nodes of each finished block, in the order in which the blocks ended.
    blocks: Vec<Range<usize>>,
    rounds: u32,
    /// The node that each copy was made of.
    originals: HashMap<NodeId, NodeId>,
}

impl RecomputeLog {
    /// Forgets the blocks of a loop's body once it is closed. The loop's gradient computes that body again anyway.
    pub fn forget_from(&mut self, first: NodeId) {
        while self.blocks.pop_if(|block| block.start > first.index()).is_some() {}
    }

    /// `id`, the node that it is a copy of, and so on. A gradient that was recorded from a copy depends on the original
    /// through it.
    pub fn with_originals(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |id| self.originals.get(id).copied())
    }
}

impl Graph {
    /// Records `body` so that a gradient does not keep its intermediate values, but computes them again
    /// from what the block reads. That takes a second forward pass, and saves most of its memory.
    ///
    /// Results and gradients stay the same. Random ops repeat their values, so dropout has the same
    /// mask both times, and `set`s, checks and outputs take effect once. Blocks nest. A gradient of
    /// a gradient keeps what the first one computed, so it saves nothing.
    ///
    /// ```
    /// # use refrain::{DType, Graph, nn::{Layer, Linear}, optim::{Optimizer, Sgd}};
    /// # let g = Graph::new();
    /// # let layers = ["a", "b"].map(|name| Linear::new(name, 8, 8));
    /// let mut x = g.input("x", DType::F32, [4, 8]);
    /// for layer in &layers {
    ///     x = g.recompute(|| x + layer.forward(x.layer_norm(1e-5)).gelu());
    /// }
    /// Sgd::new(0.1).minimize(x.square().mean_all());
    /// # g.check().unwrap();
    /// ```
    #[doc(alias = "checkpoint")]
    pub fn recompute<R>(&self, body: impl FnOnce() -> R) -> R {
        let start = self.state.borrow().trace.dag.len();
        let result = body();
        let state = &mut *self.state.borrow_mut();
        state.recomputed.blocks.push(start..state.trace.dag.len());
        result
    }
}

/// One recomputation of a block.
struct RecomputedBlock {
    round: Round,
    start: usize,
    /// The recomputed copy of each of the block's nodes. A leaf is its own copy.
    copies: Vec<NodeId>,
}

/// Supplies forward values to a backward pass, recomputing blocks as the pass moves from the last node to the first.
pub(super) struct Recomputation<'g> {
    graph: &'g Graph,
    /// The blocks that the pass has yet to reach, with the next one last. A block is reached before those nested in it.
    pending: Vec<Range<usize>>,
    /// The blocks that the pass is inside, outermost first.
    open: Vec<RecomputedBlock>,
}

impl<'g> Recomputation<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        Self { graph, pending: graph.state.borrow().recomputed.blocks.clone(), open: Vec::new() }
    }

    /// Recomputes the blocks that the pass enters on reaching `id`, and returns the round of the innermost open one.
    pub fn move_to(&mut self, id: NodeId) -> Recorded<Option<Round>> {
        while self.open.pop_if(|open| open.start > id.index()).is_some() {}
        while let Some(block) = self.pending.pop_if(|block| block.end > id.index()) {
            if block.start <= id.index() {
                self.recompute_nodes(block.start..id.index() + 1)?;
            }
        }
        Ok(self.open.last().map(|open| open.round))
    }

    /// The value of a node at or before the current one: its recomputed copy, if it is in an open block.
    pub fn value_of(&self, id: NodeId) -> Tensor<'g> {
        let innermost = self.open[..self.open.partition_point(|open| open.start <= id.index())].last();
        Tensor::new(self.graph, innermost.map_or(id, |open| open.copies[id.index() - open.start]))
    }

    /// Copies all of `nodes`. The compiler drops those that no gradient needs.
    fn recompute_nodes(&mut self, nodes: Range<usize>) -> Recorded<()> {
        let graph = self.graph;
        graph.state.borrow_mut().recomputed.rounds += 1;
        let round = Round(graph.state.borrow().recomputed.rounds);
        let depth = self.open.len();
        self.open.push(RecomputedBlock { round, start: nodes.start, copies: Vec::with_capacity(nodes.len()) });
        let mut open_loops = 0_usize;
        for id in nodes.map(NodeId::new) {
            let node = graph.state.borrow().trace.dag[id].clone();
            let operands = graph.state.borrow().trace.dag.operands(id);
            let mut copy = id;
            // A loop keeps what its gradient needs by itself.
            let marker = LoopMarker::of(&node);
            open_loops += usize::from(matches!(marker, Some(LoopMarker::Start { .. })));
            open_loops = open_loops.saturating_sub(usize::from(marker == Some(LoopMarker::End)));
            if !operands.is_empty() && open_loops == 0 && marker.is_none() {
                let operands =
                    operands.iter().map(|&operand| self.value_of(operand).id()).collect::<Recorded<Vec<_>>>()?;
                let declared = node.tensor_type();
                let origin = Origin { phase: node.origin.phase.max(Phase::Recomputed), ..node.origin };
                copy = graph
                    .with_provenance(origin, round, || graph.add_node(node.op, Some(&declared), &operands))?
                    .id()?;
                let state = &mut *graph.state.borrow_mut();
                state.recomputed.originals.insert(copy, id);
                state.custom_rules.extend(state.custom_rules.get(&id).cloned().map(|rule| (copy, rule)));
            }
            self.open[depth].copies.push(copy);
        }
        Ok(())
    }
}
