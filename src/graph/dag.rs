//! The DAG of ops: append-only, so node numbers are a topological order.

use std::collections::BinaryHeap;
use std::fmt;
use std::sync::Arc;

use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;
use smallvec::SmallVec;

use super::{Misfit, Op, TensorType};
use crate::base::{DType, Label, Shape, Site, shape};

pub(crate) type NodeId = NodeIndex<u32>;

/// Where in the user's program a node comes from. Dumps and errors show it, and it never changes a plan.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Origin {
    /// The method that the user called, such as `softmax`.
    pub call: Label,
    /// The enclosing scopes, joined by `/`.
    pub scope: Arc<str>,
    pub site: Site,
    pub phase: Phase,
}

/// The part of a training step that a node was recorded for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Phase {
    #[default]
    Forward,
    /// The forward pass of a `recompute` block, repeated for its gradient.
    Recomputed,
    Backward,
}

/// A round of recomputation (rematerialization): one repetition of a `recompute` block, together with its gradient.
///
/// The compiler never merges nodes of two rounds, and never moves work into an earlier round. Either would keep the
/// block's activations alive, which recomputing is meant to avoid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Round(pub u32);

impl Round {
    /// The round of all work outside recomputed blocks.
    pub const NONE: Self = Self(0);
}

impl Origin {
    /// The call and its scope, without the source line.
    pub fn label(&self) -> String {
        let pass = match self.phase {
            Phase::Forward => "",
            Phase::Recomputed => "recomputed ",
            Phase::Backward => "gradient of ",
        };
        match &*self.scope {
            "" => format!("{pass}{}", &*self.call),
            scope => format!("{pass}{} in {scope:?}", &*self.call),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.label(), self.site)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub dtype: DType,
    pub shape: Shape,
    pub round: Round,
    pub origin: Origin,
}

impl Node {
    pub fn count(&self) -> usize {
        shape::count(&self.shape)
    }

    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }

    pub fn tensor_type(&self) -> TensorType {
        TensorType::new(self.dtype, &self.shape)
    }

    /// Whether it has this type and shape.
    pub fn is(&self, dtype: DType, shape: &[usize]) -> bool {
        self.dtype == dtype && *self.shape == *shape
    }

    /// The size of each axis, if there are `N`.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N], Misfit> {
        self.shape[..].try_into().map_err(|_| Misfit::Operands)
    }

    /// The same node outside any round, for a value such as a literal that all rounds share.
    pub fn outside_rounds(mut self) -> Self {
        self.round = Round::NONE;
        if self.origin.phase == Phase::Recomputed {
            self.origin.phase = Phase::Forward;
        }
        self
    }
}

/// An edge runs from an operand to its user, and carries the operand's position.
#[derive(Clone, Debug, Default)]
pub(crate) struct Dag(DiGraph<Node, u32>);

impl Dag {
    pub fn push(&mut self, node: Node, operands: &[NodeId]) -> NodeId {
        let id = self.0.add_node(node);
        for (position, &operand) in (0..).zip(operands) {
            self.0.add_edge(operand, id, position);
        }
        id
    }

    pub fn len(&self) -> usize {
        self.0.node_count()
    }

    /// Every node, operands before their users.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        self.0.node_indices()
    }

    pub fn operands(&self, id: NodeId) -> SmallVec<[NodeId; 3]> {
        let edges = self.0.edges_directed(id, Direction::Incoming);
        let mut operands = SmallVec::from_elem(id, edges.clone().count());
        edges.for_each(|edge| operands[*edge.weight() as usize] = edge.source());
        operands
    }

    pub fn nodes(&self, ids: &[NodeId]) -> SmallVec<[&Node; 3]> {
        ids.iter().map(|&id| &self[id]).collect()
    }

    /// Whether any node belongs to the recomputation of a `recompute` block.
    pub fn recomputes(&self) -> bool {
        self.0.node_weights().any(|node| node.round != Round::NONE)
    }

    /// Whether `id` has no operands. This takes constant time, even for a wide concat.
    pub fn is_leaf(&self, id: NodeId) -> bool {
        self.0.edges_directed(id, Direction::Incoming).next().is_none()
    }

    /// The first operand.
    pub fn operand(&self, id: NodeId) -> NodeId {
        self.operands(id)[0]
    }

    /// `id`, then the operand of each view in turn, up to and including the first node that is not a view.
    pub fn through_views(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |&id| matches!(self[id].op, Op::View(_)).then(|| self.operand(id)))
    }

    /// The nodes that use `id`, once for each use.
    pub fn users(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.0.neighbors_directed(id, Direction::Outgoing)
    }

    /// The node that uses `id`, if it is used just once.
    pub fn only_user(&self, id: NodeId) -> Option<NodeId> {
        let mut users = self.users(id);
        users.next().filter(|_| users.next().is_none())
    }

    /// `roots` and those of their ancestors that come no earlier than `first`, in order. The search goes on to the operands only
    /// of nodes that `traverse` accepts. Its time does not depend on the rest of the graph.
    pub fn ancestors_from(&self, first: NodeId, roots: &[NodeId], traverse: impl Fn(&Node) -> bool) -> Vec<NodeId> {
        let mut found = Vec::new();
        let mut pending = BinaryHeap::from(roots.to_vec());
        while let Some(id) = pending.pop().filter(|&id| id >= first) {
            if found.last() != Some(&id) {
                found.push(id);
                pending.extend(self.0.neighbors_directed(id, Direction::Incoming).filter(|_| traverse(&self[id])));
            }
        }
        found.reverse();
        found
    }

    /// For each node, whether it is a root or one of their ancestors. The search goes on to the operands only of nodes
    /// that `traverse` accepts.
    pub fn ancestors(&self, roots: impl IntoIterator<Item = NodeId>, traverse: impl Fn(&Node) -> bool) -> Vec<bool> {
        let mut reached = vec![false; self.len()];
        let mut pending: Vec<_> = roots.into_iter().collect();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut reached[id.index()], true) && traverse(&self[id]) {
                pending.extend(self.0.neighbors_directed(id, Direction::Incoming));
            }
        }
        reached
    }
}

impl std::ops::Index<NodeId> for Dag {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.0[id]
    }
}
