//! The `join-sums` pass: turns a sum of many like matmuls, or of many column sums, into one over concatenated operands.
//!
//! An unrolled loop gives a weight a gradient at each time step. One by one, those are many launches with little to
//! do, which each read and write the whole gradient.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::RuleLog;
use super::rewriter::Rewriter;
use crate::base::shape::Lanes;
use crate::base::{DType, SharedSort};
use crate::compile::Machine;
use crate::graph::{Binary, Coarse, Dag, Node, NodeId, Op, Precision, Reduce, Round, Trace, View};

const MIN_TERMS: usize = 4;
/// A deeper or larger term keeps a device busy by itself, and joining would only keep its operands alive.
const MAX_DEPTH: usize = 512;
const MAX_ELEMENTS: usize = 1 << 18;
/// The most reshapes and casts between a term and its matmul or reduction.
const MAX_BETWEEN: usize = 5;

/// What the terms that can be joined have in common, besides their shape.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum TermKind {
    Matmul { is_tf32: bool, dtype: u8 },
    ColumnSum,
}

/// The terms of a sum.
struct Terms {
    /// Groups of matmuls, or of reductions, that each become one.
    groups: Vec<Vec<NodeId>>,
    others: Vec<NodeId>,
}

pub(in crate::compile) fn join_sums(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let sums = find(trace);
    let replace = |rewriter: &mut Rewriter<'_>, id| Some(joined(rewriter, &trace.dag[id], sums.get(&id)?));
    (!sums.is_empty()).then(|| Rewriter::new(trace, machine, log).rebuild(trace, replace))
}

/// The sums that have terms to join, by their last `add`.
fn find(trace: &Trace) -> HashMap<NodeId, Terms> {
    let dag = &trace.dag;
    let roots: HashSet<_> = trace.roots().collect();
    // Only the sum may use a term. Work that is recomputed to save memory must not be kept for the end.
    let is_private = |id: NodeId| dag.only_user(id).is_some() && !roots.contains(&id) && dag[id].round == Round::NONE;
    let is_add = |id: NodeId| dag[id].op == Op::Binary(Binary::Add) && dag[id].dtype.is_float();
    let mut sums = HashMap::new();
    let mut inner_adds = HashSet::new();
    for last in dag.ids().rev().filter(|&id| is_add(id)) {
        if inner_adds.contains(&last) {
            continue;
        }
        let mut pending = dag.operands(last).to_vec();
        let mut terms = Terms { groups: Vec::new(), others: Vec::new() };
        let mut candidates = BTreeMap::<_, Vec<_>>::new();
        while let Some(term) = pending.pop() {
            if is_add(term) && is_private(term) {
                inner_adds.insert(term);
                pending.extend(dag.operands(term));
            } else if let Some((kind, core)) = joinable(dag, term, &is_private) {
                candidates.entry((kind, dag[core].shape.clone())).or_default().push((core, term));
            } else {
                terms.others.push(term);
            }
        }
        for mut group in candidates.into_values() {
            group.order_by(Ord::cmp);
            if group.len() >= MIN_TERMS {
                terms.groups.push(group.into_iter().map(|(core, _)| core).collect());
            } else {
                terms.others.extend(group.into_iter().map(|(_, term)| term));
            }
        }
        terms.others.sort_unstable();
        if !terms.groups.is_empty() {
            sums.insert(last, terms);
        }
    }
    sums
}

/// The matmul or the reduction that a term is, beneath reshapes and the casts of mixed precision.
fn joinable(dag: &Dag, term: NodeId, is_private: &impl Fn(NodeId) -> bool) -> Option<(TermKind, NodeId)> {
    let term_dtype = dag[term].dtype;
    let is_transparent = |id: NodeId| match dag[id].op {
        Op::Cast => [id, dag.operand(id)].iter().all(|&side| dag[side].dtype.wide() == term_dtype.wide()),
        _ => dag[id].op == Op::View(View::Reshape),
    };
    let path = std::iter::successors(Some(term), |&id| is_transparent(id).then(|| dag.operand(id)));
    let path: Vec<_> = path.take(MAX_BETWEEN + 1).collect();
    let core = *path.last().filter(|_| path.iter().all(|&id| is_private(id)))?;
    if dag.operands(core).into_iter().any(|operand| dag[operand].count() > MAX_ELEMENTS) {
        return None;
    }
    // No rounding is dropped but that of each matmul, whose sum is rounded once instead.
    let core_dtype = dag[core].dtype;
    let is_exact = |&id: &NodeId| [term_dtype, term_dtype.wide()].contains(&dag[id].dtype);
    match &dag[core].op {
        Op::Coarse(Coarse::Matmul(op)) if dag[core].shape.len() == 2 => {
            let left = &dag[dag.operand(core)];
            // With a transposed left operand, each term's share of both joined operands is a run of whole rows.
            let fits = matches!(left.op, Op::View(View::Permute(_)))
                && left.shape[1] <= MAX_DEPTH
                && path.iter().all(|id| is_exact(id) || dag[*id].dtype == core_dtype)
                // A sum in `f16` could overflow where the wider one does not.
                && (core_dtype != DType::F16 || term_dtype == core_dtype);
            let kind = TermKind::Matmul { is_tf32: op.precision == Precision::Tf32, dtype: core_dtype as u8 };
            fits.then_some((kind, core))
        }
        Op::Reduce { kind: Reduce::Sum, axes } if path.iter().all(is_exact) => {
            let lanes = Lanes::across(&dag[dag.operand(core)].shape, axes.clone());
            (lanes.outer == 1 && lanes.inner > 1 && lanes.len <= MAX_DEPTH).then_some((TermKind::ColumnSum, core))
        }
        _ => None,
    }
}

/// What stands for `sum`.
fn joined(rewriter: &mut Rewriter<'_>, sum: &Node, terms: &Terms) -> NodeId {
    let old = rewriter.old;
    let mut addends: Vec<_> = terms.others.iter().map(|&id| rewriter.new_id(id)).collect();
    for group in &terms.groups {
        let first = &old[group[0]];
        let operands = |rewriter: &Rewriter<'_>, position: usize| -> Vec<NodeId> {
            group.iter().map(|&id| rewriter.new_id(old.operands(id)[position])).collect()
        };
        let total = if first.op.is_matmul() {
            rewriter.log.fired("join-matmuls", first);
            let lefts: Vec<_> = operands(rewriter, 0).iter().map(|&x| rewriter.permute(first, &[1, 0], x)).collect();
            let left = rewriter.apply(first, Op::Concat { axis: 0 }, &lefts);
            let right = rewriter.apply(first, Op::Concat { axis: 0 }, &operands(rewriter, 1));
            let left = rewriter.permute(first, &[1, 0], left);
            rewriter.apply(first, first.op.clone(), &[left, right])
        } else {
            rewriter.log.fired("join-column-sums", first);
            let columns = sum.count();
            let matrices = operands(rewriter, 0);
            let as_matrix = |x: NodeId| rewriter.reshape(first, &[rewriter.dag[x].count() / columns, columns], x);
            let matrices: Vec<_> = matrices.into_iter().map(as_matrix).collect();
            let rows = rewriter.apply(first, Op::Concat { axis: 0 }, &matrices);
            rewriter.apply(first, Op::Reduce { kind: Reduce::Sum, axes: 0..1 }, &[rows])
        };
        let total = rewriter.reshape(first, &sum.shape, total);
        addends.push(rewriter.cast(sum, sum.dtype, total));
    }
    addends.into_iter().reduce(|a, b| rewriter.apply(sum, sum.op.clone(), &[a, b])).expect("a sum has terms")
}
