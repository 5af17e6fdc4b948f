//! Turns a sum of many like products, or of many column sums, into one over joined operands.
//!
//! An unrolled loop gives a weight a gradient at each time step. One by one, those are many launches with little to
//! do, which each read and write the whole gradient.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::simplify::Rewriter;
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::graph::{Binary, Dag, Node, NodeId, Op, Origin, Precision, Reduce, Trace, View};

const LEAST_TERMS: usize = 4;
/// A deeper or larger term keeps a device busy by itself, and joining would only keep its operands alive.
const MOST_DEPTH: usize = 512;
const MOST_ELEMENTS: usize = 1 << 18;

/// What the terms that can be joined have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Product { is_tf32: bool, dtype: u8 },
    ColumnSum,
}

/// The terms of a sum: groups of products or of reductions to join, and the others.
pub(super) struct Terms {
    joined: Vec<Vec<NodeId>>,
    rest: Vec<NodeId>,
}

/// By the last node of each sum that has terms to join.
pub(super) fn find(trace: &Trace) -> HashMap<NodeId, Terms> {
    let dag = &trace.dag;
    let roots = trace.roots().collect::<HashSet<_>>();
    // Work that is recomputed to save memory must not be kept for the end.
    let is_inner = |id: NodeId| dag.only_user(id).is_some() && !roots.contains(&id) && dag[id].origin.pass.round == 0;
    let is_sum = |id: NodeId| dag[id].op == Op::Binary(Binary::Add) && dag[id].dtype.is_float();
    let mut found = HashMap::new();
    let mut seen = HashSet::new();
    for last in dag.ids().rev().filter(|&id| is_sum(id)) {
        if seen.contains(&last) {
            continue;
        }
        let mut pending = dag.operands(last).to_vec();
        let mut rest = Vec::new();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        while let Some(id) = pending.pop() {
            if is_sum(id) && is_inner(id) {
                seen.insert(id);
                pending.extend(dag.operands(id));
            } else if let Some((kind, inner)) = joinable(dag, id, &is_inner) {
                groups.entry((kind, dag[inner].shape.clone())).or_default().push((inner, id));
            } else {
                rest.push(id);
            }
        }
        let mut joined = Vec::new();
        for mut group in groups.into_values() {
            group.sort_unstable();
            if group.len() >= LEAST_TERMS {
                joined.push(group.into_iter().map(|(inner, _)| inner).collect());
            } else {
                rest.extend(group.into_iter().map(|(_, term)| term));
            }
        }
        rest.sort_unstable();
        found.extend((!joined.is_empty()).then_some((last, Terms { joined, rest })));
    }
    found
}

/// The product or the reduction that a term is, beneath reshapes and the casts of mixed precision.
fn joinable(dag: &Dag, term: NodeId, is_inner: &impl Fn(NodeId) -> bool) -> Option<(Kind, NodeId)> {
    let passes = |id: NodeId| match dag[id].op {
        Op::Cast => [id, dag.operand(id)].map(|own| dag[own].dtype.wide()) == [dag[term].dtype.wide(); 2],
        _ => dag[id].op == Op::View(View::Reshape),
    };
    let path: Vec<_> = std::iter::successors(Some(term), |&id| passes(id).then(|| dag.operand(id))).take(6).collect();
    let id = *path.last().filter(|_| path.iter().all(|&id| is_inner(id)))?;
    // No rounding is dropped but that of each product, whose sum is rounded once instead.
    let dtype = dag[term].dtype;
    let own = dag[id].dtype;
    let is_exact = |&id: &NodeId| [dtype, dtype.wide()].contains(&dag[id].dtype);
    let is_small = dag.operands(id).into_iter().all(|operand| dag[operand].count() <= MOST_ELEMENTS);
    match dag[id].op {
        _ if !is_small => None,
        Op::Matmul(precision) if dag[id].shape.len() == 2 => {
            let left = &dag[dag.operand(id)];
            // Only a transposed left operand makes each part a whole stretch of rows.
            let fits = matches!(left.op, Op::View(View::Permute(_)))
                && left.shape[1] <= MOST_DEPTH
                && path.iter().all(|id| is_exact(id) || dag[*id].dtype == own)
                // A sum in `f16` could overflow where the wider one does not.
                && (own != DType::F16 || dtype == own);
            fits.then_some((Kind::Product { is_tf32: precision == Precision::Tf32, dtype: own as u8 }, id))
        }
        Op::Reduce { kind: Reduce::Sum, ref axes } if path.iter().all(is_exact) => {
            let lanes = Lanes::across(&dag[dag.operand(id)].shape, axes.clone());
            (lanes.outer == 1 && lanes.inner > 1 && lanes.len <= MOST_DEPTH).then_some((Kind::ColumnSum, id))
        }
        _ => None,
    }
}

impl Rewriter {
    /// What stands for `sum`, given the old DAG and what stands for its earlier nodes.
    pub(super) fn joined(&mut self, sum: &Node, terms: &Terms, old: &Dag, renumbered: &[NodeId]) -> NodeId {
        let mut all: Vec<_> = terms.rest.iter().map(|id| renumbered[id.index()]).collect();
        for group in &terms.joined {
            let Node { op, dtype, shape, origin } = &old[group[0]];
            let operands =
                |position: usize| group.iter().map(move |&id| renumbered[old.operands(id)[position].index()]);
            let total = if let Op::Matmul(_) = op {
                let turned = operands(0).map(|id| self.turned(origin, id)).collect();
                let [left, right] = [turned, operands(1).collect()].map(|parts| self.stacked(origin, parts));
                let left = self.turned(origin, left);
                self.make(origin, op.clone(), *dtype, shape, &[left, right])
            } else {
                let columns = sum.count();
                let as_rows =
                    |id: NodeId| self.view(origin, View::Reshape, &[self.dag[id].count() / columns, columns], id);
                let parts = operands(0).map(as_rows).collect();
                let rows = self.stacked(origin, parts);
                self.make(origin, Op::Reduce { kind: Reduce::Sum, axes: 0..1 }, *dtype, &[1, columns], &[rows])
            };
            let total = self.view(origin, View::Reshape, &sum.shape, total);
            all.push(self.like(sum, Op::Cast, &[total]));
        }
        all.into_iter().reduce(|a, b| self.like(sum, sum.op.clone(), &[a, b])).expect("a sum has terms")
    }

    fn turned(&mut self, origin: &Origin, matrix: NodeId) -> NodeId {
        let shape = [1, 0].map(|axis| self.dag[matrix].shape[axis]);
        self.view(origin, View::Permute([1, 0][..].into()), &shape, matrix)
    }

    fn stacked(&mut self, origin: &Origin, matrices: Vec<NodeId>) -> NodeId {
        let first = &self.dag[matrices[0]];
        let rows = matrices.iter().map(|&id| self.dag[id].shape[0]).sum();
        self.make(origin, Op::Concat { axis: 0 }, first.dtype, &[rows, first.shape[1]], &matrices)
    }
}
