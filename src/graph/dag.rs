//! The DAG of ops: append-only, so node numbers are a topological order.

use std::fmt;
use std::sync::Arc;

use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;
use smallvec::SmallVec;

use super::Op;
use crate::base::{DType, Label, Shape, Site, shape};

pub(crate) type NodeId = NodeIndex<u32>;

/// Where in the user's program a node comes from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Origin {
    /// The method that the user called, such as `softmax`.
    pub call: Label,
    /// The enclosing scopes, joined by `/`.
    pub scope: Arc<str>,
    pub site: Site,
    pub pass: Pass,
}

/// The part of a step that a node belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pass {
    /// Whether the node belongs to the gradient of its call.
    pub backward: bool,
    /// Each repetition of a `recompute` block has a number, from 1, which its gradient shares. The
    /// compiler takes no node of one round for that of another, nor moves it into an earlier one.
    pub round: u32,
}

impl Origin {
    /// The call and its scope, without the source line.
    pub fn label(&self) -> String {
        let pass = match self.pass {
            Pass { backward: true, .. } => "gradient of ",
            Pass { round: 1.., .. } => "recomputed ",
            Pass { .. } => "",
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
    pub origin: Origin,
}

impl Node {
    pub fn count(&self) -> usize {
        shape::count(&self.shape)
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
        let mut operands: SmallVec<[_; 3]> = edges.map(|edge| (*edge.weight(), edge.source())).collect();
        operands.sort_unstable();
        operands.into_iter().map(|(_, operand)| operand).collect()
    }

    /// Whether any node belongs to the repetition of a `recompute` block.
    pub fn recomputes(&self) -> bool {
        self.0.node_weights().any(|node| node.origin.pass.round > 0)
    }

    /// Whether it has no operands. Unlike listing them, this takes no longer for a wide concat.
    pub fn is_leaf(&self, id: NodeId) -> bool {
        self.0.edges_directed(id, Direction::Incoming).next().is_none()
    }

    /// The first operand.
    pub fn operand(&self, id: NodeId) -> NodeId {
        self.operands(id)[0]
    }

    /// `id`, then what each view is of, down to the first node that is no view.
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

    /// For each node, whether a root is reached from it through nodes that `passes` accepts.
    pub fn ancestors(&self, roots: impl IntoIterator<Item = NodeId>, passes: impl Fn(&Node) -> bool) -> Vec<bool> {
        let mut reached = vec![false; self.len()];
        let mut pending: Vec<_> = roots.into_iter().collect();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut reached[id.index()], true) && passes(&self[id]) {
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
