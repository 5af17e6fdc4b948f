//! The `sliced-rows` pass: a wide layer of whose rows only some are used multiplies only those.
//!
//! A language model's loss on `logits[:, :-1]` is the usual case. The gradient of those logits would otherwise be copied between rows of
//! zeros, which is a pass over the largest tensor of the step. The slice would also keep `logit-chunks` from applying.
//!
//! | Rule | Does |
//! |---|---|
//! | `slice-before-matmul` | Slices the layer's input in place of its result |
//! | `skip-zero-rows` | Takes the gradients of the input, the weight and the bias from the rows that are not zeros |

use std::collections::{HashMap, HashSet};
use std::iter::successors;

use super::RuleLog;
use super::rewriter::Rewriter;
use crate::base::shape::Lanes;
use crate::base::{DType, Value};
use crate::compile::{Assignment, Machine};
use crate::graph::{Binary, Dag, Node, NodeId, Op, Reduce, Trace, View};

/// The most casts, views and biases between a matmul and the slice, or between the zeros and all their matmuls.
const MAX_BETWEEN: usize = 12;

/// Some rows of a matrix. With the rows seen as `all`, they are those at `len` positions of each lane, from `start` on.
#[derive(Clone, Copy)]
struct Rows {
    all: Lanes,
    start: usize,
    len: usize,
}

/// A matmul or a sum that reads `values` between rows of zeros.
#[derive(Clone, Copy)]
struct PaddedUse {
    rows: Rows,
    values: NodeId,
    /// The operand that is padded.
    side: usize,
    is_transposed: bool,
}

struct Finder<'d> {
    dag: &'d Dag,
    roots: HashSet<NodeId>,
    machine: Machine,
}

pub(in crate::compile) fn sliced_rows(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let dag = &trace.dag;
    let finder = Finder { dag, roots: HashSet::from_iter(trace.roots()), machine };
    let slices: HashMap<_, _> = dag.ids().filter_map(|id| Some((id, finder.sliced_layer(id)?))).collect();
    let uses: HashMap<_, _> = dag.ids().filter_map(|id| finder.padded_uses(id)).flatten().collect();
    (!slices.is_empty() || !uses.is_empty()).then_some(())?;
    Some(Rewriter::new(trace, machine, log).rebuild(trace, |rewriter, id| {
        let (rule, result) = match slices.get(&id) {
            Some(rows) => ("slice-before-matmul", rows.of_layer(rewriter, dag.operand(id))),
            None => ("skip-zero-rows", uses.get(&id)?.without_zeros(rewriter, id)),
        };
        rewriter.log.fired(rule, &dag[id]);
        Some(rewriter.reshape(&dag[id], &dag[id].shape, result))
    }))
}

fn width(node: &Node) -> usize {
    node.shape.last().copied().unwrap_or(1)
}

fn is_one_row_repeated(dag: &Dag, x: NodeId) -> bool {
    let is_row = |source: &Node| source.count() == width(&dag[x]) && width(source) == source.count();
    dag[x].op == Op::View(View::Broadcast) && is_row(&dag[dag.operand(x)])
}

/// The operand that has the rows of `x`, if that is a cast, a reshape of the rows, or the addition of a bias.
fn source_of_rows(dag: &Dag, x: NodeId) -> Option<NodeId> {
    match (&dag[x].op, &dag.operands(x)[..]) {
        (Op::Cast | Op::View(View::Reshape), &[source]) => (width(&dag[source]) == width(&dag[x])).then_some(source),
        (Op::Binary(Binary::Add), &[source, bias]) => is_one_row_repeated(dag, bias).then_some(source),
        _ => None,
    }
}

impl Finder<'_> {
    /// Whether one copy of a layer's `wide` side costs more than two of its narrow one, which has this many `columns`: the input and its gradient.
    fn pays(&self, wide: NodeId, columns: usize) -> bool {
        let wide = &self.dag[wide];
        let saved = wide.bytes() / width(wide) * width(wide).saturating_sub(2 * columns);
        saved > self.machine.bytes_in_a_launch()
    }

    /// The rows that `slice` takes of a layer's result, if nothing else reads that.
    fn sliced_layer(&self, slice: NodeId) -> Option<Rows> {
        let dag = self.dag;
        let Op::View(View::Slice { axis, start, step: 1 }) = dag[slice].op else { return None };
        let mut x = dag.operand(slice);
        let rows = Rows::new(&dag[x], axis, start, &dag[slice])?;
        for _ in 0..MAX_BETWEEN {
            dag.only_user(x).filter(|_| !self.roots.contains(&x))?;
            if dag[x].op.is_matmul() {
                return (dag[x].shape.len() == 2 && self.pays(x, width(&dag[dag.operands(x)[0]]))).then_some(rows);
            }
            x = source_of_rows(dag, x)?;
        }
        None
    }

    /// If `x` is a tensor between rows of zeros, that tensor and its rows.
    fn unpadded(&self, x: NodeId) -> Option<(NodeId, Rows)> {
        let dag = self.dag;
        let is_zero = |&x: &NodeId| dag[x].op == Op::Literal(Value::Float(0.0));
        let (axis, start, values) = match (&dag[x].op, &dag.operands(x)[..]) {
            (&Op::SliceScatter { axis }, &[base, values, start]) if is_zero(&base) => {
                let Op::Literal(start) = dag[start].op else { return None };
                let last = dag[x].shape[axis] - dag[values].shape[axis];
                (axis, start.int().clamp(0, last as i64) as usize, values)
            }
            (&Op::Concat { axis }, slices) => {
                let (before, [values, after @ ..]) = slices.split_at(slices.iter().position(|x| !is_zero(x))?) else {
                    return None;
                };
                after.iter().all(is_zero).then_some(())?;
                (axis, before.iter().map(|&zeros| dag[zeros].shape[axis]).sum(), *values)
            }
            _ => return None,
        };
        Some((values, Rows::new(&dag[x], axis, start, &dag[values])?))
    }

    /// All that reads `padded`, if that is only what gives a layer's gradients.
    fn padded_uses(&self, padded: NodeId) -> Option<Vec<(NodeId, PaddedUse)>> {
        let dag = self.dag;
        let (values, rows) = self.unpadded(padded)?;
        let columns = width(&dag[padded]);
        let mut found = Vec::new();
        let mut pending = vec![(padded, false)];
        for _ in 0..MAX_BETWEEN {
            let Some((x, is_transposed)) = pending.pop() else { return Some(found) };
            (!self.roots.contains(&x)).then_some(())?;
            for user in dag.users(x) {
                let node = &dag[user];
                let side = dag.operands(user).iter().position(|&operand| operand == x)?;
                let sums_rows = || {
                    let lanes = Lanes { outer: 1, len: rows.all.elements(), inner: columns };
                    !is_transposed && Assignment::realized(user).lanes(dag) == lanes
                };
                let multiplies = || {
                    node.shape.len() == 2 && !(side == 1 && is_transposed) && self.pays(padded, node.shape[1 - side])
                };
                let own = (user, PaddedUse { rows, values, side, is_transposed });
                match node.op {
                    Op::Reduce { kind: Reduce::Sum, .. } if sums_rows() => found.push(own),
                    _ if node.op.is_matmul() && multiplies() => found.push(own),
                    Op::Cast => pending.push((user, is_transposed)),
                    Op::View(View::Permute(_)) if node.shape.len() == 2 => pending.push((user, !is_transposed)),
                    Op::View(View::Reshape) if !is_transposed && width(node) == columns => pending.push((user, false)),
                    _ => return None,
                }
            }
        }
        None
    }
}

impl Rows {
    /// Those of `whole` that `part` has, from `start` on along `axis`, unless that is the last.
    fn new(whole: &Node, axis: usize, start: usize, part: &Node) -> Option<Self> {
        let (_, leading) = whole.shape.split_last()?;
        (axis < leading.len() && part.count() > 0).then(|| Self {
            all: Lanes::along(leading, axis),
            start,
            len: part.shape[axis],
        })
    }

    fn count(self) -> usize {
        self.all.points() * self.len
    }

    /// The shape in which a matrix of so many columns has `len` positions on its axis 1.
    fn shape(self, len: usize, columns: usize) -> [usize; 3] {
        [self.all.outer, len, self.all.inner * columns]
    }

    fn taken(self, rewriter: &mut Rewriter<'_>, at: &Node, matrix: NodeId) -> NodeId {
        let columns = width(&rewriter.dag[matrix]);
        let all = rewriter.reshape(at, &self.shape(self.all.len, columns), matrix);
        let slice = View::Slice { axis: 1, start: self.start, step: 1 };
        let own = rewriter.view(at, slice, &self.shape(self.len, columns), all);
        rewriter.reshape(at, &[self.count(), columns], own)
    }

    /// The inverse of [`taken`](Self::taken), with zeros for the other rows.
    fn padded(self, rewriter: &mut Rewriter<'_>, at: &Node, matrix: NodeId) -> NodeId {
        let columns = width(&rewriter.dag[matrix]);
        let operands = [
            rewriter.declare(at, Op::Literal(Value::zero(at.dtype)), at.dtype, &self.shape(self.all.len, columns), &[]),
            rewriter.reshape(at, &self.shape(self.len, columns), matrix),
            rewriter.declare(at, Op::Literal(Value::Int(self.start as i64)), DType::I64, &[], &[]),
        ];
        rewriter.apply(at, Op::SliceScatter { axis: 1 }, &operands)
    }

    /// These rows of `x`, which is in the old graph and lies between a matmul and its slice.
    fn of_layer(self, rewriter: &mut Rewriter<'_>, x: NodeId) -> NodeId {
        let old = rewriter.old;
        let node = &old[x];
        let shape = [self.count(), width(node)];
        let operands = match old.operands(x)[..] {
            [input, weight] if node.op.is_matmul() => {
                vec![self.taken(rewriter, node, rewriter.new_id(input)), rewriter.new_id(weight)]
            }
            [source, bias] => {
                let row = rewriter.reshape(node, &[1, shape[1]], rewriter.new_id(old.operand(bias)));
                vec![self.of_layer(rewriter, source), rewriter.view(node, View::Broadcast, &shape, row)]
            }
            _ => vec![self.of_layer(rewriter, old.operand(x))],
        };
        rewriter.declare(node, node.op.clone(), node.dtype, &shape, &operands)
    }
}

impl PaddedUse {
    /// What stands for `user`, in any shape.
    fn without_zeros(self, rewriter: &mut Rewriter<'_>, user: NodeId) -> NodeId {
        let old = rewriter.old;
        let node = &old[user];
        let operands = old.operands(user);
        let between = |&x: &NodeId| matches!(old[x].op, Op::Cast | Op::View(_)).then(|| old.operand(x));
        let types = Vec::from_iter(successors(Some(operands[self.side]), between).map(|x| old[x].dtype));
        let values = types.into_iter().rfold(rewriter.new_id(self.values), |x, dtype| rewriter.cast(node, dtype, x));
        let values = rewriter.reshape(node, &[self.rows.count(), width(&old[self.values])], values);
        if !node.op.is_matmul() {
            return rewriter.apply(node, Op::Reduce { kind: Reduce::Sum, axes: 0..1 }, &[values]);
        }
        let other = rewriter.new_id(operands[1 - self.side]);
        let transposed = |rewriter: &mut Rewriter<'_>, x| rewriter.permute(node, &[1, 0], x);
        let factors = match (self.side, self.is_transposed) {
            (0, false) => {
                let shape = [self.rows.count(), width(node)];
                let product = rewriter.declare(node, node.op.clone(), node.dtype, &shape, &[values, other]);
                return self.rows.padded(rewriter, node, product);
            }
            (0, true) => [transposed(rewriter, values), self.rows.taken(rewriter, node, other)],
            _ => {
                let input = transposed(rewriter, other);
                let input = self.rows.taken(rewriter, node, input);
                [transposed(rewriter, input), values]
            }
        };
        rewriter.like(node, node.op.clone(), &factors)
    }
}
