//! The `gemv` pass: on a GPU, turns the matmul of a single row into a reduction along the rows of its weights.
//!
//! Such a matmul only has to read its weights, which a fused kernel does as fast as any. It also loads them before its predecessor has
//! ended, shares a launch with a sibling, and takes what follows as its epilogue.
//!
//! | Rule | Does |
//! |---|---|
//! | `matmul-as-rows` | Replaces the matmul, with any bias and addend. Small ones of one input, such as q, k and v, are cut into slices of one size, which share a kernel |
//! | `norm-in-each-row` | Repeats a norm of the input for each row of the weights, where that takes less time than a launch |

use std::collections::HashMap;

use super::RuleLog;
use super::rewriter::Rewriter;
use crate::base::gcd;
use crate::compile::{Gemm, Machine};
use crate::graph::{Binary, Coarse, EpiloguePart, Node, NodeId, Op, Reduce, Trace, View};

/// The longest path from a norm's result to its input.
const MAX_NORM_DEPTH: usize = 20;
/// A kernel has room for so many sums beside those of a norm.
const MAX_SLICES: usize = 6;

pub(in crate::compile) fn gemv(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let gpu = machine.gpu()?;
    let dag = &trace.dag;
    let as_gemv = |id: NodeId| {
        let is_sum = |x: NodeId| !matches!(dag[x].op, Op::Coarse(Coarse::Epilogue(op)) if op.part != EpiloguePart::Sum);
        let has_terms = matches!(dag[id].op, Op::Coarse(Coarse::Epilogue(_))) && dag.users(dag.operand(id)).all(is_sum);
        (dag[id].op.is_matmul() || has_terms).then(|| Gemm::of(dag, id, machine)).filter(|gemm| gpu.is_gemv(gemm))
    };
    let mut siblings = HashMap::<_, Vec<_>>::new();
    for (id, gemm) in dag.ids().filter_map(|id| Some((id, as_gemv(id)?))) {
        siblings.entry(dag.operand(id)).or_default().push(gemm.n);
    }
    (!siblings.is_empty()).then_some(())?;
    Some(Rewriter::new(trace, machine, log).rebuild(trace, |rewriter, id| {
        let Gemm { n, k, .. } = as_gemv(id)?;
        let at = &dag[id];
        rewriter.log.fired("matmul-as-rows", at);
        let widths = &siblings[&dag.operand(id)];
        let all_rows: usize = widths.iter().sum();
        let is_small = gpu.repeats_norm(all_rows.saturating_mul(k));
        let common = widths.iter().fold(0, |common, &width| gcd(common, width as i64)) as usize;
        let rows = if is_small && all_rows / common <= MAX_SLICES { common } else { n };

        let operands = Vec::from_iter(dag.operands(id).into_iter().map(|x| rewriter.new_id(x)));
        let mut copies = RowCopies { rewriter, at, shape: [rows, k], made: HashMap::new() };
        let normalised = is_small.then(|| copies.with_norm(operands[0], MAX_NORM_DEPTH)).flatten();
        let inputs = normalised.unwrap_or_else(|| copies.repeated(operands[0]));
        normalised.inspect(|_| rewriter.log.fired("norm-in-each-row", at));
        let slices =
            Vec::from_iter((0..n).step_by(rows).map(|start| slice(rewriter, at, inputs, &operands[1..], start)));
        let all = rewriter.apply(at, Op::Concat { axis: 0 }, &slices);
        Some(rewriter.reshape(at, &at.shape, all))
    }))
}

/// The results from `start` on, one for each row of `inputs`. `others` are the weights, and then what is added.
fn slice(rewriter: &mut Rewriter<'_>, at: &Node, inputs: NodeId, others: &[NodeId], start: usize) -> NodeId {
    let [rows, k] = rewriter.dag[inputs].dims().expect("it is a matrix");
    let own_rows = |rewriter: &mut Rewriter<'_>, x: NodeId, len: usize| {
        let all = rewriter.reshape(at, &[len, at.count()], x);
        let all = rewriter.permute(at, &[1, 0], all);
        let own = rewriter.view(at, View::Slice { axis: 0, start, step: 1 }, &[rows, len], all);
        rewriter.cast(at, at.dtype.wide(), own)
    };
    let factors = [rewriter.cast(at, at.dtype.wide(), inputs), own_rows(rewriter, others[0], k)];
    let products = rewriter.apply(at, Op::Binary(Binary::Mul), &factors);
    let sums = rewriter.apply(at, Op::Reduce { kind: Reduce::Sum, axes: 1..2 }, &[products]);
    let total = others[1..].iter().fold(sums, |sum, &term| {
        let term = own_rows(rewriter, term, 1);
        rewriter.apply(at, Op::Binary(Binary::Add), &[sum, term])
    });
    rewriter.cast(at, at.dtype, total)
}

/// Copies values of the input's row, and single numbers, for each row of the weights.
struct RowCopies<'r, 'a> {
    rewriter: &'r mut Rewriter<'a>,
    at: &'r Node,
    /// That of a slice of the weights.
    shape: [usize; 2],
    made: HashMap<NodeId, Option<NodeId>>,
}

impl RowCopies<'_, '_> {
    fn shape_of(&self, x: NodeId) -> [usize; 2] {
        [self.shape[0], self.rewriter.dag[x].count()]
    }

    fn repeated(&mut self, x: NodeId) -> NodeId {
        let shape = self.shape_of(x);
        let row = self.rewriter.reshape(self.at, &[1, shape[1]], x);
        self.rewriter.view(self.at, View::Broadcast, &shape, row)
    }

    /// `x` computed anew in each row, if it comes from a reduction of a whole row.
    fn with_norm(&mut self, x: NodeId, depth: usize) -> Option<NodeId> {
        if depth == 0 || self.made.contains_key(&x) {
            return self.made.get(&x).copied().flatten();
        }
        self.made.insert(x, None);
        let node = self.rewriter.dag[x].clone();
        let operands = self.rewriter.dag.operands(x);
        let shape = self.shape_of(x);
        let copy = match node.op {
            Op::Reduce { kind, .. } if shape[1] == 1 && self.shape_of(operands[0]) == self.shape => {
                let terms = self.with_norm(operands[0], depth - 1).unwrap_or_else(|| self.repeated(operands[0]));
                self.rewriter.apply(&node, Op::Reduce { kind, axes: 1..2 }, &[terms])
            }
            Op::View(View::Reshape) => self.with_norm(operands[0], depth - 1)?,
            Op::View(View::Broadcast) if self.rewriter.dag[operands[0]].count() == 1 => {
                let number = self.with_norm(operands[0], depth - 1)?;
                self.rewriter.view(&node, View::Broadcast, &shape, number)
            }
            ref op if op.is_elementwise() && *op != Op::Gate => {
                let copies = Vec::from_iter(operands.iter().map(|&operand| self.with_norm(operand, depth - 1)));
                copies.iter().find_map(|&copy| copy)?;
                let all = copies.into_iter().zip(operands).map(|(copy, x)| copy.unwrap_or_else(|| self.repeated(x)));
                let all = Vec::from_iter(all);
                self.rewriter.declare(&node, node.op.clone(), node.dtype, &shape, &all)
            }
            _ => return None,
        };
        self.made.insert(x, Some(copy));
        Some(copy)
    }
}
