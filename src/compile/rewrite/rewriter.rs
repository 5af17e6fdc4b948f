//! Rebuilds a DAG node by node, and applies rules to each node as it is added.
//!
//! Whatever a rule makes goes through the rules too, and equal nodes are made only once. Only nodes that an output, a
//! check or an update needs are added at all.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use smallvec::SmallVec;

use super::{RuleLog, simplify};
use crate::base::shape::Lanes;
use crate::base::{DType, Shape, Value};
use crate::compile::{Assignment, Machine};
use crate::graph::{Dag, Node, NodeId, Op, Round, TensorType, Trace, View};

/// A rule's name, and a function that gives the node to use in place of `node` on these operands, if the rule applies.
pub(super) type RewriteRule = (&'static str, fn(&mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId>);

/// What makes two nodes the same, for common subexpression elimination.
type NodeKey = (Op, DType, Shape, SmallVec<[NodeId; 3]>, Round);

fn key(node: &Node, operands: &[NodeId]) -> NodeKey {
    (node.op.clone(), node.dtype, node.shape.clone(), operands.into(), node.round)
}

pub(super) struct Rewriter<'a> {
    pub trace: &'a Trace,
    pub old: &'a Dag,
    /// The DAG that is being built. All operands that a rule sees are its nodes.
    pub dag: Dag,
    pub machine: Machine,
    pub log: &'a mut RuleLog,
    /// Rules that are tried after those of `simplify`.
    more_rules: &'static [RewriteRule],
    /// What stands for each node of the old DAG, as far as it has been rebuilt.
    new_ids: Vec<NodeId>,
    existing: HashMap<NodeKey, NodeId>,
    row_reductions: OnceCell<HashSet<Lanes>>,
}

impl<'a> Rewriter<'a> {
    pub fn new(trace: &'a Trace, machine: Machine, log: &'a mut RuleLog) -> Self {
        let new_ids = vec![NodeId::end(); trace.dag.len()];
        Self {
            trace,
            old: &trace.dag,
            dag: Dag::default(),
            machine,
            log,
            more_rules: &[],
            new_ids,
            existing: HashMap::new(),
            row_reductions: OnceCell::new(),
        }
    }

    pub fn with_rules(self, more_rules: &'static [RewriteRule]) -> Self {
        Self { more_rules, ..self }
    }

    /// Rebuilds `trace`. For a pattern of many nodes, `replace` may give what stands for a node of the old DAG.
    pub fn rebuild(self, trace: &Trace, mut replace: impl FnMut(&mut Self, NodeId) -> Option<NodeId>) -> Trace {
        self.rebuild_in_order(trace, &Vec::from_iter(trace.dag.ids()), &mut replace)
    }

    /// The same, in another topological order of the nodes.
    pub fn rebuild_in_order(
        mut self,
        trace: &Trace,
        order: &[NodeId],
        replace: &mut dyn FnMut(&mut Self, NodeId) -> Option<NodeId>,
    ) -> Trace {
        let is_live = trace.dag.ancestors(trace.roots(), |_| true);
        for &id in order {
            let node = &trace.dag[id];
            if !is_live[id.index()] {
                self.log.fired("dead-code", node);
                continue;
            }
            self.new_ids[id.index()] = replace(&mut self, id).unwrap_or_else(|| {
                let operands: SmallVec<[_; 3]> = trace.dag.operands(id).iter().map(|&old| self.new_id(old)).collect();
                self.add(node.clone(), &operands)
            });
        }
        let mut trace = trace.with_dag(self.dag, |id| self.new_ids[id.index()]);
        drop_idle_effects(&mut trace, self.log);
        without_dead_nodes(&trace)
    }

    /// What stands for a node of the old DAG that has been rebuilt.
    pub fn new_id(&self, old: NodeId) -> NodeId {
        self.new_ids[old.index()]
    }

    /// Whether the old DAG reduces each row of a matrix of this size.
    pub fn reduces_rows(&self, rows: usize, columns: usize) -> bool {
        let all = || self.old.ids().map(|id| Assignment::realized(id).lanes(self.old)).collect();
        self.row_reductions.get_or_init(all).contains(&Lanes { outer: rows, len: columns, inner: 1 })
    }

    /// A node that equals `node` on these operands.
    pub fn add(&mut self, node: Node, operands: &[NodeId]) -> NodeId {
        debug_assert!(self.dag.admits(&node, operands), "ill-formed node {node:?}");
        let node = if operands.is_empty() { node.outside_rounds() } else { node };
        let key = key(&node, operands);
        if let Some(&id) = self.existing.get(&key) {
            if !operands.is_empty() {
                self.log.fired("common-subexpression", &node);
            }
            return id;
        }
        let rewritten = simplify::RULES.iter().chain(self.more_rules).find_map(|&(name, rule)| {
            let id = rule(self, &node, operands)?;
            self.log.fired(name, &node);
            Some(id)
        });
        let id = rewritten.unwrap_or_else(|| self.dag.push(node, operands));
        self.existing.insert(key, id);
        id
    }

    /// [`add`](Self::add) without the rules, for a node that is in its final form.
    pub fn add_as_is(&mut self, node: Node, operands: &[NodeId]) -> NodeId {
        *self.existing.entry(key(&node, operands)).or_insert_with(|| self.dag.push(node, operands))
    }

    /// Adds an op whose type follows from its operands. It gets the origin and the round of `at`.
    pub fn apply(&mut self, at: &Node, op: impl Into<Op>, operands: &[NodeId]) -> NodeId {
        let op = op.into();
        let TensorType { dtype, shape } = self.dag.result_type(&op, operands, None).expect("a rule's operands fit");
        self.declare(at, op, dtype, &shape, operands)
    }

    /// The same for an op whose operands leave its type or shape open.
    pub fn declare(&mut self, at: &Node, op: Op, dtype: DType, shape: &[usize], operands: &[NodeId]) -> NodeId {
        self.add(Node { op, dtype, shape: shape.into(), round: at.round, origin: at.origin.clone() }, operands)
    }

    /// Another op with the type and shape of `node`.
    pub fn like(&mut self, node: &Node, op: Op, operands: &[NodeId]) -> NodeId {
        self.declare(node, op, node.dtype, &node.shape, operands)
    }

    /// `value` in the type and shape of `like`.
    pub fn literal_like(&mut self, at: &Node, like: NodeId, value: Value) -> NodeId {
        let TensorType { dtype, shape } = self.dag[like].tensor_type();
        self.declare(at, Op::Literal(value.cast(dtype)), dtype, &shape, &[])
    }

    pub fn view(&mut self, at: &Node, view: View, shape: &[usize], operand: NodeId) -> NodeId {
        self.declare(at, Op::View(view), self.dag[operand].dtype, shape, &[operand])
    }

    pub fn reshape(&mut self, at: &Node, shape: &[usize], operand: NodeId) -> NodeId {
        self.view(at, View::Reshape, shape, operand)
    }

    pub fn permute(&mut self, at: &Node, order: &[usize], operand: NodeId) -> NodeId {
        self.apply(at, Op::View(View::Permute(order.into())), &[operand])
    }

    pub fn cast(&mut self, at: &Node, dtype: DType, operand: NodeId) -> NodeId {
        self.declare(at, Op::Cast, dtype, &self.dag[operand].shape.clone(), &[operand])
    }
}

/// The nodes as near to their old order as they can be, if each also has to follow those that `more` gives for it.
pub(super) fn order_with(dag: &Dag, more: &dyn Fn(NodeId) -> Vec<NodeId>) -> Option<Vec<NodeId>> {
    let mut waiting = vec![0_usize; dag.len()];
    let mut users = vec![Vec::new(); dag.len()];
    for id in dag.ids() {
        for earlier in dag.operands(id).into_iter().chain(more(id)) {
            waiting[id.index()] += 1;
            users[earlier.index()].push(id.index());
        }
    }
    let mut ready = BinaryHeap::from_iter((0..dag.len()).filter(|&number| waiting[number] == 0).map(Reverse));
    let mut order = Vec::with_capacity(dag.len());
    while let Some(Reverse(number)) = ready.pop() {
        order.push(NodeId::new(number));
        for &user in &users[number] {
            waiting[user] -= 1;
            ready.extend((waiting[user] == 0).then_some(Reverse(user)));
        }
    }
    (order.len() == dag.len()).then_some(order)
}

/// Drops updates that change nothing, and checks that cannot fail or that repeat an earlier one.
fn drop_idle_effects(trace: &mut Trace, log: &mut RuleLog) {
    let Trace { dag, updates, checks, .. } = trace;
    let is_idle = |&mut (variable, id): &mut (usize, NodeId)| dag[id].op == Op::Read(variable) || dag[id].count() == 0;
    updates.extract_if(.., is_idle).for_each(|(_, id)| log.fired("idle-update", &dag[id]));
    let mut checked = HashSet::new();
    checks
        .extract_if(.., |check| dag[check.failed].op == Op::Literal(Value::Int(0)) || !checked.insert(check.failed))
        .for_each(|check| log.fired("idle-check", &dag[check.failed]));
}

pub(super) fn without_dead_nodes(trace: &Trace) -> Trace {
    let is_live = trace.dag.ancestors(trace.roots(), |_| true);
    let mut dag = Dag::default();
    let mut new_ids = vec![NodeId::end(); trace.dag.len()];
    for id in trace.dag.ids().filter(|id| is_live[id.index()]) {
        let operands: SmallVec<[_; 3]> = trace.dag.operands(id).iter().map(|old| new_ids[old.index()]).collect();
        new_ids[id.index()] = dag.push(trace.dag[id].clone(), &operands);
    }
    trace.with_dag(dag, |id| new_ids[id.index()])
}
