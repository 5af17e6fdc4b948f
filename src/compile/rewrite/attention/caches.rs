//! The `cache-reads` pass: lets attention of a few queries read a cache where it lies.
//!
//! A variable changes only at the commit, so a read after its `set` would be a copy of all of it. `attend-in-place` gives attention the
//! old cache, and beside it the rows that replace some of it.

use crate::base::shape;
use crate::compile::Machine;
use crate::compile::cost::reads_cache_in_place;
use crate::compile::ops::strides::{self, Strided};
use crate::compile::rewrite::RuleLog;
use crate::compile::rewrite::rewriter::Rewriter;
use crate::graph::{AttentionOp, AttentionPart, CachedAttention, Coarse, Dag, NodeId, Op, Trace, View};

const KEYS: usize = 1;

pub(in crate::compile) fn cache_reads(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let dag = &trace.dag;
    dag.ids().find_map(|id| over_caches(dag, id))?;
    Some(Rewriter::new(trace, machine, log).rebuild(trace, |rewriter, id| {
        let (op, [k, v]) = over_caches(dag, id)?;
        let at = &dag[id];
        rewriter.log.fired("attend-in-place", at);
        let starts = rewriter.new_id(k.starts);
        let starts = rewriter.reshape(at, &[dag[k.starts].count()], starts);
        let starts = rewriter.view(at, View::Broadcast, &at.shape[..1], starts);
        let mut operands = Vec::from_iter(dag.operands(id).into_iter().map(|x| rewriter.new_id(x)));
        let [[old_k, new_k], [old_v, new_v]] = [k, v].map(|cache| cache.as_heads(rewriter));
        operands[1..3].copy_from_slice(&[old_k, old_v]);
        Some(rewriter.apply(at, CachedAttention(op), &[&[new_k, new_v, starts], &operands[..]].concat()))
    }))
}

/// An attention that the rule applies to, with its keys and its values.
fn over_caches(dag: &Dag, id: NodeId) -> Option<(AttentionOp, [UpdatedCache; 2])> {
    let Op::Coarse(Coarse::Attention(op)) = dag[id].op else { return None };
    let operands = op.operands(&dag.operands(id)).expect("the node was admitted");
    // A gradient needs the statistics, and the copy.
    let is_output =
        |x: NodeId| !matches!(dag[x].op, Op::Coarse(Coarse::Attention(op)) if op.part != AttentionPart::Output);
    (op.stream.is_none() && dag.users(operands.k).all(is_output) && reads_cache_in_place(dag[operands.q].shape[1]))
        .then_some(())?;
    let [k, v] = [UpdatedCache::beneath(dag, operands.k)?, UpdatedCache::beneath(dag, operands.v)?];
    (k.starts == v.starts && k.rows == v.rows).then_some((op, [k, v]))
}

/// A `slice_scatter` along the keys, of which `heads` is a view.
struct UpdatedCache {
    heads: NodeId,
    /// The axes of `heads` in the order in which they are stored.
    order: [usize; 4],
    old: NodeId,
    new: NodeId,
    starts: NodeId,
    /// How many are new.
    rows: usize,
}

impl UpdatedCache {
    fn beneath(dag: &Dag, heads: NodeId) -> Option<Self> {
        let Strided { node: scatter, layout: strides, .. } = strides::axes::<4>(dag, heads);
        let (&Op::SliceScatter { axis }, &[old, new, starts]) = (&dag[scatter].op, &dag.operands(scatter)[..]) else {
            return None;
        };
        let sizes = dag[heads].dims::<4>().ok()?;
        let stored = &dag[scatter].shape;
        let mut order = [0, 1, 2, 3];
        order.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
        let dense = shape::strides(&order.map(|axis| sizes[axis]));
        let is_all = dag[scatter].count() == dag[heads].count()
            && order.iter().zip(dense).all(|(&axis, stride)| sizes[axis] == 1 || strides[axis] == stride);
        let is_along_keys = [stored[axis], shape::count(&stored[axis + 1..])] == [sizes[KEYS], strides[KEYS]];
        let starts_fit = dag[starts].count() == 1 || (order[0] == 0 && stored[0] == sizes[0]);
        (is_all && is_along_keys && starts_fit).then(|| Self {
            heads,
            order,
            old,
            new,
            starts,
            rows: dag[new].shape[axis],
        })
    }

    /// The old cache and the new rows, with attention's axes.
    fn as_heads(&self, rewriter: &mut Rewriter<'_>) -> [NodeId; 2] {
        let at = &rewriter.old[self.heads];
        let inverse = [0, 1, 2, 3].map(|axis| self.order.iter().position(|&own| own == axis).expect("it has each"));
        [(self.old, at.shape[KEYS]), (self.new, self.rows)].map(|(x, keys)| {
            let stored = self.order.map(|axis| if axis == KEYS { keys } else { at.shape[axis] });
            let stored = rewriter.reshape(at, &stored, rewriter.new_id(x));
            rewriter.permute(at, &inverse, stored)
        })
    }
}
