//! The `rotary` pass: lets the GEMM that gives q, k and v apply the rotary embeddings in its epilogue.
//!
//! An epilogue is one map over the whole result. So `rotate-all-heads` makes one of the maps over the queries and the keys, with a select
//! that leaves the values as they are. It takes any elementwise ops on a head, on that head with its pairs swapped, and on tensors that
//! all heads share. That covers each spelling of the rotation.

use std::collections::HashMap;

use super::RuleLog;
use super::rewriter::Rewriter;
use crate::base::{DType, Value};
use crate::compile::ir::MAX_VIEWS;
use crate::compile::ops::strides::unreshaped;
use crate::compile::{Gemm, Index, Machine, PersistentTiling};
use crate::graph::{Binary, Coarse, Compare, Dag, Node, NodeId, Op, Trace, View};

/// The axes of attention's operands, which are also the counters of every index here.
const HEADS: usize = 2;
const SIZE: usize = 3;
/// The most nodes of a rotation, counted once for each path.
const MAX_VISITS: usize = 64;

/// How an element of the queries or the keys is computed.
enum Formula {
    /// The projection's element in the same place, or with `Some(distance)` the other one of its pair.
    Projected(Option<usize>),
    /// A node that is the same for all heads, and the views that lead from it to attention's axes, the last one first.
    Shared(NodeId, Index, Vec<NodeId>),
    Elementwise(NodeId, Vec<Formula>),
}

struct Rotation {
    projection: NodeId,
    formula: Formula,
    /// The first head of q, k and v among all.
    first_heads: [usize; 3],
}

pub(in crate::compile) fn rotary(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let dag = &trace.dag;
    let qkv = |id: NodeId| {
        matches!(dag[id].op, Op::Coarse(Coarse::Attention(_))).then(|| [0, 1, 2].map(|i| dag.operands(id)[i]))
    };
    let found = dag.ids().filter_map(qkv).filter_map(|qkv| Some((qkv, Rotation::of(dag, qkv, machine)?)));
    let found = Some(HashMap::<_, _>::from_iter(found)).filter(|found| !found.is_empty())?;
    let mut made = HashMap::new();
    Some(Rewriter::new(trace, machine, log).rebuild(trace, |rewriter, id| {
        let (&qkv, rotation) = found.get_key_value(&qkv(id)?)?;
        let mut operands = Vec::from_iter(dag.operands(id).into_iter().map(|x| rewriter.new_id(x)));
        operands[..3].copy_from_slice(made.entry(qkv).or_insert_with(|| rotation.of_all_heads(rewriter, qkv)));
        Some(rewriter.add(dag[id].clone(), &operands))
    }))
}

impl Rotation {
    fn of(dag: &Dag, [q, k, v]: [NodeId; 3], machine: Machine) -> Option<Self> {
        let [batch, length, _, size] = dag[q].dims().ok()?;
        let mut projection = v;
        while matches!(dag[projection].op, Op::View(_) | Op::Materialize) {
            projection = dag.operand(projection);
        }
        let matmul = terms(dag, projection).into_iter().map(|x| unreshaped(dag, x)).find(|&x| dag[x].op.is_matmul())?;
        let gemm = Gemm::of(dag, matmul, machine);
        let tiling = PersistentTiling::choose(&gemm, machine)?;
        let heads: usize = [q, k, v].iter().map(|&x| dag[x].shape[HEADS]).sum();
        let fits = [gemm.m, gemm.n] == [batch * length, heads * size] && dag[v].dtype == gemm.dtype;
        (fits && dag[k].shape == dag[v].shape && dag[k].shape[1] == length && tiling.columns.is_multiple_of(size))
            .then_some(())?;

        let read = |x: NodeId| {
            let sizes = dag[x].dims().ok()?;
            let mut reader = FormulaReader { dag, projection, sizes, heads, first_head: None, visits: 0 };
            Some((reader.read(x, Index::row_major(&sizes), Vec::new())?, reader.first_head?))
        };
        let (formula @ Formula::Elementwise(..), first_query) = read(q)? else { return None };
        let (of_keys, first_key) = read(k)?;
        let (Formula::Projected(None), first_value) = read(v)? else { return None };
        let values_are_last = (first_query + dag[q].shape[HEADS]).max(first_key + dag[k].shape[HEADS]) <= first_value;
        let first_heads = [first_query, first_key, first_value];
        (values_are_last && formula.equals(&of_keys, dag)).then_some(Self { projection, formula, first_heads })
    }

    fn of_all_heads(&self, rewriter: &mut Rewriter<'_>, qkv: [NodeId; 3]) -> [NodeId; 3] {
        let old = rewriter.old;
        let at = &old[qkv[0]];
        rewriter.log.fired("rotate-all-heads", at);
        let mut shape = at.shape.clone();
        shape[HEADS] = qkv.iter().map(|&x| old[x].shape[HEADS]).sum();
        let whole = Node { shape, ..at.clone() };
        let [rotated, plain] =
            [&self.formula, &Formula::Projected(None)].map(|formula| self.build(rewriter, &whole, formula));
        let heads = rewriter.declare(at, Op::Iota, DType::I64, &[1, 1, whole.shape[HEADS], 1], &[]);
        let first_value = rewriter.literal_like(at, heads, Value::Int(self.first_heads[2] as i64));
        let is_rotated = rewriter.apply(at, Op::Compare(Compare::Lt), &[heads, first_value]);
        let is_rotated = rewriter.view(at, View::Broadcast, &whole.shape, is_rotated);
        let all = rewriter.apply(at, Op::Select, &[is_rotated, rotated, plain]);
        [0, 1, 2].map(|i| {
            rewriter.view(at, View::Slice { axis: HEADS, start: self.first_heads[i], step: 1 }, &old[qkv[i]].shape, all)
        })
    }

    /// A formula's values in the shape of `whole`.
    fn build(&self, rewriter: &mut Rewriter<'_>, whole: &Node, formula: &Formula) -> NodeId {
        let old = rewriter.old;
        match formula {
            Formula::Projected(None) => rewriter.reshape(whole, &whole.shape, rewriter.new_id(self.projection)),
            // An epilogue can read the GEMM's results in other columns, but not what it computes from them. So a bias is added again.
            &Formula::Projected(Some(distance)) => {
                let pairs = [whole.count() / (2 * distance), 2, distance];
                let swapped = Vec::from_iter(terms(old, self.projection).into_iter().map(|term| {
                    let split = rewriter.reshape(whole, &pairs, rewriter.new_id(term));
                    let swapped = rewriter.view(whole, View::Slice { axis: 1, start: 1, step: -1 }, &pairs, split);
                    rewriter.reshape(whole, &whole.shape, swapped)
                }));
                if let [only] = swapped[..] { only } else { rewriter.apply(whole, Op::Binary(Binary::Add), &swapped) }
            }
            Formula::Shared(id, _, views) => {
                let viewed = views.iter().rev().fold(rewriter.new_id(*id), |x, &view| {
                    rewriter.add(Node { dtype: old[*id].dtype, ..old[view].clone() }, &[x])
                });
                let mut shape = whole.shape.clone();
                shape[HEADS] = 1;
                let of_one_head = rewriter.view(whole, View::Slice { axis: HEADS, start: 0, step: 1 }, &shape, viewed);
                rewriter.view(whole, View::Broadcast, &whole.shape, of_one_head)
            }
            Formula::Elementwise(id, operands) => {
                let operands = Vec::from_iter(operands.iter().map(|operand| self.build(rewriter, whole, operand)));
                rewriter.add(Node { shape: whole.shape.clone(), ..old[*id].clone() }, &operands)
            }
        }
    }
}

/// The two operands of an add, or else `id` itself.
fn terms(dag: &Dag, id: NodeId) -> Vec<NodeId> {
    if dag[id].op == Op::Binary(Binary::Add) { dag.operands(id).to_vec() } else { vec![id] }
}

impl Formula {
    fn equals(&self, other: &Self, dag: &Dag) -> bool {
        let is_same_op = |a: NodeId, b: NodeId| dag[a].op == dag[b].op && dag[a].dtype == dag[b].dtype;
        match (self, other) {
            (Self::Projected(a), Self::Projected(b)) => a == b,
            (&Self::Shared(a, ..), &Self::Shared(b, ..)) if matches!(dag[a].op, Op::Literal(_)) => is_same_op(a, b),
            (Self::Shared(a, a_index, _), Self::Shared(b, b_index, _)) => a == b && a_index == b_index,
            (Self::Elementwise(a, a_operands), Self::Elementwise(b, b_operands)) => {
                is_same_op(*a, *b) && a_operands.iter().zip(b_operands).all(|(a, b)| a.equals(b, dag))
            }
            _ => false,
        }
    }
}

struct FormulaReader<'d> {
    dag: &'d Dag,
    projection: NodeId,
    /// Those of the queries, the keys or the values.
    sizes: [usize; 4],
    /// How many the projection has, and where among them the first of these lies.
    heads: usize,
    first_head: Option<usize>,
    visits: usize,
}

impl FormulaReader<'_> {
    fn read(&mut self, id: NodeId, index: Index, mut views: Vec<NodeId>) -> Option<Formula> {
        let dag = self.dag;
        self.visits += 1;
        match &dag[id].op {
            _ if self.visits > MAX_VISITS || views.len() > MAX_VIEWS => None,
            _ if id == self.projection => self.projected(&index),
            Op::Materialize => self.read(dag.operand(id), index, views),
            Op::View(view) => {
                views.push(id);
                self.read(dag.operand(id), index.through(view, &dag[id].shape, &dag[dag.operand(id)].shape), views)
            }
            op if matches!(op, Op::Literal(_)) || self.is_shared(id, &index) => Some(Formula::Shared(id, index, views)),
            op if op.is_elementwise() => {
                let operands = dag.operands(id).into_iter().map(|x| self.read(x, index.clone(), views.clone()));
                Some(Formula::Elementwise(id, operands.collect::<Option<_>>()?))
            }
            _ => None,
        }
    }

    /// With a single head, no index depends on the head. What comes from the projection is still that head's own.
    fn is_shared(&self, id: NodeId, index: &Index) -> bool {
        let mut sources = vec![id];
        let ancestors = std::iter::from_fn(|| {
            let x = sources.pop()?;
            sources.extend(self.dag.operands(x).into_iter().filter(|&operand| operand >= self.projection));
            Some(x)
        });
        !index.depends_on(HEADS) && !ancestors.take(MAX_VISITS).any(|x| x == self.projection)
    }

    fn projected(&mut self, index: &Index) -> Option<Formula> {
        let [batch, length, _, size] = self.sizes;
        let head = [0, 1, HEADS].map(|axis| Index::axis(axis, self.sizes[axis]));
        let within = index.clone().plus(&Index::position(&head, &[batch, length, self.heads]), -(size as i64));
        (0..SIZE).all(|axis| !within.depends_on(axis)).then_some(())?;
        let column = |element: usize| within.evaluate(&[0, 0, 0, element], &|_| 0) as usize;
        let first_head = *self.first_head.get_or_insert(column(0) / size);
        let distance = column(0) % size;
        let partner = |element: usize| match distance {
            0 => element,
            _ if (element / distance).is_multiple_of(2) => element + distance,
            _ => element - distance,
        };
        let fits =
            (0..size).all(|element| partner(element) < size && column(element) == first_head * size + partner(element));
        fits.then_some(Formula::Projected((distance > 0).then_some(distance)))
    }
}
