//! Builds the sharded graph. A node is made whole or as a share, and is converted where a user needs the other form.

use std::collections::HashMap;

use super::analysis::{ShareAnalysis, elementwise_operands};
use super::share_len;
use crate::base::{DType, SharedSort, Value};
use crate::graph::{
    Binary, Coarse, Collective, Compare, Dag, Node, NodeId, Op, Reduce, Round, TensorType, Trace, View,
};

/// A gathered tensor is used again only while so few bytes have been gathered since its last use: a sixteenth of the sharded
/// variables, within these bounds. After that it is gathered anew, so the backward pass keeps no weight of the forward pass alive.
const KEPT_BYTES: [usize; 2] = [1 << 20, 256 << 20];
/// The most ops that are looked through for a share.
const MAX_DEPTH: usize = 16;

struct ShardedGraph<'a> {
    old: &'a Dag,
    is_share: &'a [bool],
    dag: Dag,
    ranks: usize,
    rank: NodeId,
    /// The node whose origin and round new nodes get.
    at: NodeId,
    wholes: HashMap<NodeId, NodeId>,
    shares: HashMap<NodeId, NodeId>,
    /// The views of shares, with how many lie between each and its share. They are made again on each gather.
    views: HashMap<NodeId, usize>,
    casts: HashMap<(NodeId, DType), NodeId>,
    /// By a new share: its gather, and `gathered_bytes` at the last use of that.
    gathers: HashMap<NodeId, (NodeId, usize)>,
    gathered_bytes: usize,
    kept_bytes: usize,
    last_round: Round,
}

/// `trace` has the sharded variables already, and the rank's number as its last.
pub(super) fn rewrite(trace: &Trace, analysis: &ShareAnalysis, ranks: usize) -> Trace {
    let old = &trace.dag;
    let shares = trace.variables.iter().filter(|variable| variable.share.is_some());
    let sharded_bytes =
        shares.map(|variable| variable.port.bytes().saturating_mul(ranks)).fold(0, usize::saturating_add);
    let mut new = ShardedGraph {
        old,
        is_share: &analysis.is_share,
        dag: Dag::default(),
        ranks,
        rank: NodeId::end(),
        at: NodeId::new(0),
        wholes: HashMap::new(),
        shares: HashMap::new(),
        views: HashMap::new(),
        casts: HashMap::new(),
        gathers: HashMap::new(),
        gathered_bytes: 0,
        kept_bytes: (sharded_bytes / 16).clamp(KEPT_BYTES[0], KEPT_BYTES[1]),
        last_round: old.ids().map(|id| old[id].round).max().unwrap_or_default(),
    };
    new.rank = new.declare(Op::Read(trace.variables.len() - 1), DType::I64, &[1], &[]);

    // Totals of shares that do not need each other, such as the squares of all gradients, go through one collective.
    let mut levels = Vec::<usize>::new();
    for id in old.ids() {
        let below = old.operands(id).iter().map(|x| levels[x.index()]).max().unwrap_or(0);
        levels.push(below + usize::from(new.total_kind(id).is_some()));
    }
    let is_live = old.ancestors(trace.roots(), |_| true);
    let mut order = Vec::from_iter(old.ids().filter(|id| is_live[id.index()]));
    let class =
        |&id: &NodeId| (levels[id.index()], new.total_kind(id).map(|kind| (kind as usize, old[id].dtype as usize)));
    order.order_by_key(|id| (class(id).0, class(id).1.is_none(), class(id).1, *id));
    for nodes in Vec::from_iter(order.chunk_by(|a, b| class(a) == class(b))) {
        match new.total_kind(nodes[0]) {
            Some(kind) => new.add_totals(nodes, kind),
            None => nodes.iter().for_each(|&id| new.add(id)),
        }
    }

    let observed = HashMap::<_, _>::from_iter(trace.observed().map(|id| (id, new.at(id).whole(id))));
    let update = |&(number, id): &(usize, NodeId)| match analysis.is_sharded[number] {
        true => (number, new.at(id).share(id, 0)),
        false => (number, new.at(id).whole(id)),
    };
    let updates = trace.updates.iter().map(update).collect();
    Trace { updates, ..trace.with_dag(new.dag, |id| observed.get(&id).copied().unwrap_or(id)) }
}

impl ShardedGraph<'_> {
    fn at(&mut self, id: NodeId) -> &mut Self {
        self.at = id;
        self
    }

    fn declare(&mut self, op: Op, dtype: DType, shape: &[usize], operands: &[NodeId]) -> NodeId {
        self.dag.push(Node { op, dtype, shape: shape.into(), ..self.old[self.at].clone() }, operands)
    }

    fn apply(&mut self, op: impl Into<Op>, operands: &[NodeId]) -> NodeId {
        let op = op.into();
        let TensorType { dtype, shape } = self.dag.result_type(&op, operands, None).expect("the operands fit");
        self.declare(op, dtype, &shape, operands)
    }

    fn view(&mut self, view: View, shape: &[usize], x: NodeId) -> NodeId {
        self.declare(Op::View(view), self.dag[x].dtype, shape, &[x])
    }

    fn len_of(&self, id: NodeId) -> usize {
        share_len(self.old[id].count(), self.ranks)
    }

    /// The kind of a node that reduces all of a share's tensor.
    fn total_kind(&self, id: NodeId) -> Option<Reduce> {
        let Op::Reduce { kind, .. } = self.old[id].op else { return None };
        (self.old[id].count() == 1 && self.is_share[self.old.operand(id).index()]).then_some(kind)
    }

    fn add(&mut self, id: NodeId) {
        let node = &self.old[id];
        self.at = id;
        if self.is_share[id.index()] {
            self.share(id, 0);
            return;
        }
        let operands = self.old.operands(id);
        let depth_of = |x: &NodeId| self.views.get(x).copied().or(self.is_share[x.index()].then_some(0));
        let depth = operands.first().and_then(depth_of).filter(|&depth| depth < MAX_DEPTH);
        let rounds =
            node.op == Op::Cast && node.dtype.size() < self.old[operands[0]].dtype.size() && !self.is_cast(operands[0]);
        match depth.filter(|_| matches!(node.op, Op::View(_)) || rounds) {
            Some(depth) => _ = self.views.insert(id, depth + 1),
            None => {
                let operands = Vec::from_iter(operands.iter().map(|&x| self.whole(x)));
                self.wholes.insert(id, self.dag.push(node.clone(), &operands));
            }
        }
    }

    /// Whether there is a cast among the views that lead to a node.
    fn is_cast(&self, id: NodeId) -> bool {
        self.views.contains_key(&id) && (self.old[id].op == Op::Cast || self.is_cast(self.old.operand(id)))
    }

    fn whole(&mut self, id: NodeId) -> NodeId {
        self.wholes.get(&id).copied().unwrap_or_else(|| self.gathered(id, self.old[id].dtype))
    }

    /// A share's tensor, or a view of one, in this type. The share is rounded before it travels.
    fn gathered(&mut self, id: NodeId, dtype: DType) -> NodeId {
        let node = &self.old[id];
        if self.views.contains_key(&id) {
            let source = self.gathered(self.old.operand(id), dtype);
            return if node.op == Op::Cast { source } else { self.dag.push(Node { dtype, ..node.clone() }, &[source]) };
        }
        let share = self.cast(self.shares[&id], dtype);
        let padded = self.ranks * self.len_of(id);
        let all = match self.gathers.get(&share).copied() {
            Some((all, used_at)) if self.gathered_bytes - used_at <= self.kept_bytes => all,
            earlier => {
                // The compiler merges equal nodes of one round.
                self.last_round.0 += u32::from(earlier.is_some());
                let round = if earlier.is_some() { self.last_round } else { Round::NONE };
                let shape = [self.ranks, self.len_of(id)][..].into();
                let origin = self.old[self.at].origin.clone();
                self.gathered_bytes += padded * dtype.size();
                self.dag.push(Node { op: Collective::AllGather.into(), dtype, shape, round, origin }, &[share])
            }
        };
        self.gathers.insert(share, (all, self.gathered_bytes));
        let flat = self.view(View::Reshape, &[padded], all);
        let used = self.view(View::Slice { axis: 0, start: 0, step: 1 }, &[node.count()], flat);
        self.view(View::Reshape, &node.shape, used)
    }

    fn cast(&mut self, share: NodeId, dtype: DType) -> NodeId {
        if self.dag[share].dtype == dtype {
            return share;
        }
        let cast = Node { op: Op::Cast, dtype, ..self.dag[share].clone() };
        *self.casts.entry((share, dtype)).or_insert_with(|| self.dag.push(cast, &[share]))
    }

    /// This rank's share of any node that is equal on all ranks.
    fn share(&mut self, id: NodeId, depth: usize) -> NodeId {
        if let Some(&share) = self.shares.get(&id) {
            return share;
        }
        let node = &self.old[id];
        let len = self.len_of(id);
        let own = Node { shape: [len][..].into(), ..node.clone() };
        let source = self.old.through_views(id).take(MAX_DEPTH).find(|&x| self.old[x].count() == 1);
        let elementwise = elementwise_operands(self.old, id).filter(|_| depth < MAX_DEPTH);
        let share = match (&node.op, source, elementwise) {
            (Op::Literal(_), ..) => self.dag.push(own, &[]),
            (Op::Read(_), ..) if self.is_share[id.index()] => self.dag.push(own, &[]),
            (&Op::Coarse(Coarse::Collective(Collective::AllReduce(how))), ..) if self.is_share[id.index()] => {
                let rows = self.as_rows(self.old.operand(id));
                self.apply(Collective::ReduceScatter(how), &[rows])
            }
            (_, Some(single), _) => {
                let single = self.whole(single);
                let single = self.view(View::Reshape, &[1], single);
                self.view(View::Broadcast, &[len], single)
            }
            (op, _, Some(operands)) => {
                let condition = (*op == Op::Gate).then(|| self.whole(self.old.operand(id)));
                let operands = Vec::from_iter(operands.into_iter().map(|x| self.share(x, depth + 1)));
                match op {
                    Op::View(_) | Op::WithGrad | Op::Detach => operands[0],
                    Op::Cast => self.cast(operands[0], node.dtype),
                    _ => self.dag.push(own, &Vec::from_iter(condition.into_iter().chain(operands))),
                }
            }
            _ => {
                let rows = self.as_rows(id);
                let row = self.apply(Op::Gather { axis: 0 }, &[rows, self.rank]);
                self.view(View::Reshape, &[len], row)
            }
        };
        self.shares.insert(id, share);
        share
    }

    /// A whole node, with a row for the share of each rank.
    fn as_rows(&mut self, id: NodeId) -> NodeId {
        let (node, len) = (&self.old[id], self.len_of(id));
        let whole = self.whole(id);
        let mut flat = self.view(View::Reshape, &[node.count()], whole);
        if let padding @ 1.. = self.ranks * len - node.count() {
            let zeros = self.declare(Op::Literal(Value::zero(node.dtype)), node.dtype, &[padding], &[]);
            flat = self.apply(Op::Concat { axis: 0 }, &[flat, zeros]);
        }
        self.view(View::Reshape, &[self.ranks, len], flat)
    }

    /// Each rank reduces its shares, and then the results of all ranks, so all get the same bits.
    fn add_totals(&mut self, totals: &[NodeId], kind: Reduce) {
        let own = Vec::from_iter(totals.iter().map(|&id| {
            self.at = id;
            let share = self.without_padding(self.old.operand(id), kind);
            self.apply(Op::Reduce { kind, axes: 0..1 }, &[share])
        }));
        let own = self.apply(Op::Concat { axis: 0 }, &own);
        let all = self.declare(Collective::AllGather.into(), self.dag[own].dtype, &[self.ranks, totals.len()], &[own]);
        let all = self.apply(Op::Reduce { kind, axes: 0..1 }, &[all]);
        for (start, &id) in totals.iter().enumerate() {
            let total = self.at(id).view(View::Slice { axis: 1, start, step: 1 }, &[1, 1], all);
            let total = self.view(View::Reshape, &self.old[id].shape, total);
            self.wholes.insert(id, total);
        }
    }

    /// A node's share, whose padding does not change a reduction.
    fn without_padding(&mut self, id: NodeId, kind: Reduce) -> NodeId {
        let (node, len, share) = (&self.old[id], self.len_of(id), self.shares[&id]);
        if self.ranks * len == node.count() {
            return share;
        }
        let [stride, end] = [len, node.count()]
            .map(|value| self.declare(Op::Literal(Value::Int(value as i64)), DType::I64, &[len], &[]));
        let rank = self.view(View::Broadcast, &[len], self.rank);
        let first = self.apply(Op::Binary(Binary::Mul), &[rank, stride]);
        let offsets = self.declare(Op::Iota, DType::I64, &[len], &[]);
        let positions = self.apply(Op::Binary(Binary::Add), &[first, offsets]);
        let is_used = self.apply(Op::Compare(Compare::Lt), &[positions, end]);
        let neutral = self.declare(Op::Literal(kind.identity(node.dtype)), node.dtype, &[len], &[]);
        self.apply(Op::Select, &[is_used, share, neutral])
    }
}
