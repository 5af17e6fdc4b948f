//! Dead code, common subexpressions and constants, in passes that rebuild the DAG. The first is the same for every
//! target. One joins sums of products, if there are any. The last puts in epilogues, and the forms that the target runs.
//!
//! No rule here changes a result's bits, apart from the order of a sum and the roundings that an epilogue saves.
//! Afterwards the only empty nodes are literals, and none of them is an operand.

use std::collections::{HashMap, HashSet};

use smallvec::SmallVec;

use super::Target;
use super::epilogue::{self, Absorbed};
use super::layout::is_small;
use super::reduction::parts_of_depth;
use super::sums::{self, Terms};
use super::whole::describe;
use crate::base::shape::Lanes;
use crate::base::{DType, HostTensor, Shape, Value};
use crate::graph::{Binary, Compare, Dag, EpiloguePart, Node, NodeId, Op, Origin, Reduce, Trace, Unary, View};
use crate::reference;

/// Ops on constants are folded if no tensor in them has more elements than this.
const FOLDED_ELEMENTS: usize = 4096;
/// A scatter of up to this many values a lane becomes comparisons, which fuse.
const COMPARED_INDICES: usize = 4;
/// The most views that a cast moves beneath.
const EARLY_VIEWS: usize = 6;

/// What a pass puts in place of some nodes.
#[derive(Default)]
struct Replacements {
    sums: HashMap<NodeId, Terms>,
    epilogues: HashMap<NodeId, Absorbed>,
}

pub(super) fn simplify(recorded: &Trace, target: Target) -> Trace {
    let mut general = rewritten(recorded, None, &Replacements::default());
    let sums = sums::find(&general);
    if !sums.is_empty() {
        general = rewritten(&general, None, &Replacements { sums, ..Replacements::default() });
    }
    rewritten(
        &general,
        Some(target),
        &Replacements { epilogues: epilogue::find(&general, target), ..Replacements::default() },
    )
}

fn rewritten(given: &Trace, target: Option<Target>, Replacements { sums, epilogues }: &Replacements) -> Trace {
    let mut rewriter = Rewriter { dag: Dag::default(), known: HashMap::new(), target };
    let renumbered = rebuild(given, |id, renumbered| {
        let node = &given.dag[id];
        // A small input stays in host memory, so a GPU reads it only once. No other `Detach` is left.
        if let (&Op::Input(input), Some(Target::Sm(_))) = (&node.op, target)
            && is_small(&given.inputs[input])
        {
            let fed = rewriter.add(node.clone(), &[]);
            return rewriter.dag.push(Node { op: Op::Detach, ..node.clone() }, &[fed]);
        }
        if let Some(terms) = sums.get(&id) {
            return rewriter.joined(node, terms, &given.dag, renumbered);
        }
        if let (Op::Matmul(_), 2, Some(target)) = (&node.op, node.shape.len(), target)
            && let parts @ 2.. = parts_of_depth(&describe(&given.dag, id, target).0, target)
        {
            return rewriter.in_parts(node, [0, 1].map(|side| renumbered[given.dag.operands(id)[side].index()]), parts);
        }
        let Some(Absorbed { op, product, operands }) = epilogues.get(&id) else {
            return rewriter.add(node.clone(), &renumber(&given.dag.operands(id), renumbered));
        };
        // Row sums may be recorded before the views that their product takes.
        let early = |&operand: &NodeId| {
            let mut views: Vec<_> =
                std::iter::successors(Some(operand), |&x| (x > id).then(|| given.dag.operand(x))).collect();
            let known = renumbered[views.pop().expect("it starts with the operand").index()];
            views.into_iter().rev().fold(known, |inner, view| rewriter.add(given.dag[view].clone(), &[inner]))
        };
        let operands: Vec<_> = operands.iter().map(early).collect();
        let (product, rows) = (&given.dag[*product], given.dag[*product].shape[0]);
        let origin = if op.part == EpiloguePart::Sum { &product.origin } else { &node.origin };
        let part = rewriter.make(origin, Op::Epilogue(*op), node.dtype, &[rows, node.count() / rows], &operands);
        rewriter.like(node, Op::View(View::Reshape), &[part])
    });
    let mut trace = given.with_dag(rewriter.dag, |id| renumbered[id.index()]);

    let dag = &trace.dag;
    trace.updates.retain(|&(variable, id)| dag[id].op != Op::Read(variable) && dag[id].count() > 0);
    let mut checked = HashSet::new();
    trace.checks.retain(|check| dag[check.failed].op != Op::Literal(Value::Int(0)) && checked.insert(check.failed));
    swept(&trace)
}

/// `trace` without its dead nodes.
pub(super) fn swept(trace: &Trace) -> Trace {
    let mut dag = Dag::default();
    let renumbered = rebuild(trace, |id, renumbered| {
        dag.push(trace.dag[id].clone(), &renumber(&trace.dag.operands(id), renumbered))
    });
    trace.with_dag(dag, |id| renumbered[id.index()])
}

/// Passes each live node to `add`, with what stands for the nodes before it, and returns what stands for each.
fn rebuild(trace: &Trace, mut add: impl FnMut(NodeId, &[NodeId]) -> NodeId) -> Vec<NodeId> {
    let live = trace.dag.ancestors(trace.roots(), |_| true);
    let mut renumbered = vec![NodeId::end(); trace.dag.len()];
    for id in trace.dag.ids().filter(|id| live[id.index()]) {
        renumbered[id.index()] = add(id, &renumbered);
    }
    renumbered
}

fn renumber(operands: &[NodeId], renumbered: &[NodeId]) -> SmallVec<[NodeId; 3]> {
    operands.iter().map(|operand| renumbered[operand.index()]).collect()
}

/// What makes two nodes the same. The last part is their round of recomputation.
type Key = (Op, DType, Shape, SmallVec<[NodeId; 3]>, u32);

pub(super) struct Rewriter {
    pub dag: Dag,
    known: HashMap<Key, NodeId>,
    /// `None` in the first pass.
    target: Option<Target>,
}

impl Rewriter {
    /// Returns a node that equals `node` on these operands.
    fn add(&mut self, mut node: Node, operands: &[NodeId]) -> NodeId {
        debug_assert!(self.dag.admits(&node, operands), "ill-formed node {node:?}");
        if node.op == Op::WithGrad {
            return operands[0];
        }
        if operands.is_empty() {
            node.origin.pass.round = 0;
        }
        let key = (node.op.clone(), node.dtype, node.shape.clone(), operands.into(), node.origin.pass.round);
        if let Some(&id) = self.known.get(&key) {
            return id;
        }
        let rules = [
            Self::without_empties,
            Self::folded,
            Self::identity,
            Self::merged_views,
            Self::early_cast,
            Self::early_collective,
            Self::lowered,
        ];
        let rewritten = rules.iter().find_map(|rule| rule(self, &node, operands));
        let id = rewritten.unwrap_or_else(|| self.dag.push(node, operands));
        self.known.insert(key, id);
        id
    }

    pub fn make(&mut self, origin: &Origin, op: Op, dtype: DType, shape: &[usize], operands: &[NodeId]) -> NodeId {
        self.add(Node { op, dtype, shape: shape.into(), origin: origin.clone() }, operands)
    }

    /// Another op with the type, shape and origin of `node`.
    pub fn like(&mut self, node: &Node, op: Op, operands: &[NodeId]) -> NodeId {
        self.make(&node.origin, op, node.dtype, &node.shape, operands)
    }

    pub fn view(&mut self, origin: &Origin, view: View, shape: &[usize], operand: NodeId) -> NodeId {
        self.make(origin, Op::View(view), self.dag[operand].dtype, shape, &[operand])
    }

    fn literal(&self, id: NodeId) -> Option<Value> {
        if let Op::Literal(value) = self.dag[id].op { Some(value) } else { None }
    }

    /// An empty result is a literal, and so is a sum, product or lookup over nothing.
    fn without_empties(&mut self, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
        let zero = Op::Literal(Value::zero(node.dtype));
        let filled: Vec<_> = operands.iter().copied().filter(|&id| self.dag[id].count() > 0).collect();
        match node.op {
            _ if node.count() == 0 => (node.op != zero).then(|| self.like(node, zero, &[])),
            _ if filled.len() == operands.len() => None,
            Op::Concat { .. } => Some(self.like(node, node.op.clone(), &filled)),
            Op::SliceScatter { .. } => Some(operands[0]),
            _ => Some(self.like(node, zero, &[])),
        }
    }

    fn folded(&mut self, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
        if let Op::Constant(values) = &node.op {
            let first = values.values().next()?;
            return values.values().all(|value| value == first).then(|| self.like(node, Op::Literal(first), &[]));
        }
        // The work of the first two grows with the square of their size, and a build runs no code of the user's.
        // Other ranks have a say in a collective.
        if operands.is_empty()
            || matches!(node.op, Op::Attention(_) | Op::Conv(_) | Op::Custom { .. } | Op::Collective(_))
            || !operands.iter().all(|&id| matches!(self.dag[id].op, Op::Literal(_) | Op::Constant(_)))
        {
            return None;
        }
        let literals: Option<Vec<_>> = operands.iter().map(|&id| self.literal(id)).collect();
        let op = match (&node.op, literals) {
            (Op::View(_), Some(values)) => Op::Literal(values[0]),
            (op, Some(values)) if op.is_elementwise() => {
                let single = Node { shape: Shape::new(), ..node.clone() };
                let arguments: Vec<_> = values.iter().map(|value| (&single, std::slice::from_ref(value))).collect();
                Op::Literal(reference::evaluate(&single, &arguments)[0])
            }
            _ if operands.iter().map(|&id| &self.dag[id]).chain([node]).any(|each| each.count() > FOLDED_ELEMENTS) => {
                return None;
            }
            _ => {
                let nodes = operands.iter().map(|&id| &self.dag[id]);
                let values: Vec<_> = nodes.clone().map(|operand| reference::evaluate(operand, &[])).collect();
                let arguments: Vec<_> = nodes.zip(values.iter().map(Vec::as_slice)).collect();
                Op::Constant(HostTensor::collect(node.dtype, reference::evaluate(node, &arguments).into_iter()))
            }
        };
        Some(self.like(node, op, &[]))
    }

    /// Ops that give one of their operands back.
    fn identity(&mut self, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
        let dag = &self.dag;
        let is = |id, wanted: i64| self.literal(id) == Some(Value::Int(wanted).cast(node.dtype));
        match (&node.op, operands) {
            (Op::Detach | Op::Concat { .. }, &[x]) => Some(x),
            (Op::Cast, &[x]) if dag[x].dtype == node.dtype => Some(x),
            (Op::View(View::Reshape | View::Broadcast | View::Slice { step: 1, .. }) | Op::Reduce { .. }, &[x]) => {
                (dag[x].shape == node.shape).then_some(x)
            }
            (Op::View(View::Permute(order)), &[x]) => order.is_sorted().then_some(x),
            (Op::Binary(Binary::Mul | Binary::Div | Binary::And), &[x, one]) if is(one, 1) => Some(x),
            (Op::Binary(Binary::Mul | Binary::And), &[one, x]) if is(one, 1) => Some(x),
            // Adding a float zero is no identity: it turns -0 into 0.
            (Op::Binary(Binary::Sub | Binary::Or), &[x, zero]) if is(zero, 0) => Some(x),
            (Op::Unary(op @ (Unary::Neg | Unary::Not)), &[x]) if dag[x].op == Op::Unary(*op) => Some(dag.operand(x)),
            (Op::Cast, &[x]) if dag[x].op == Op::Cast && node.dtype.is_float() => {
                let source = dag.operand(x);
                let between = dag[x].dtype;
                (dag[source].dtype == node.dtype && between.is_float() && between.size() > node.dtype.size())
                    .then_some(source)
            }
            (Op::Select | Op::Gate, &[_, a, b]) if a == b => Some(a),
            (Op::Select | Op::Gate, &[mask, a, b]) => self.literal(mask).map(|mask| if mask.is_true() { a } else { b }),
            _ => None,
        }
    }

    fn merged_views(&mut self, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
        let (Op::View(outer), &[x]) = (&node.op, operands) else { return None };
        let Op::View(inner) = &self.dag[x].op else { return None };
        let source = self.dag.operand(x);
        match (outer, inner) {
            (View::Reshape, View::Reshape) | (View::Broadcast, View::Broadcast) => {
                Some(self.like(node, node.op.clone(), &[source]))
            }
            // Other pairs stay apart, so that a product and its gradient share one copy of the inner view.
            (View::Permute(outer), View::Permute(inner)) => {
                outer.iter().map(|&axis| inner[axis]).is_sorted().then_some(source)
            }
            _ => None,
        }
    }

    /// Narrows a value beneath its views, which a product then takes through strides, or which is stored narrow. Only a variable,
    /// whose rounded copy is kept, is rounded whole for the sake of a slice.
    fn early_cast(&mut self, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
        let (Op::Cast, DType::BF16 | DType::F16 | DType::U8, &[x]) = (&node.op, node.dtype, operands) else {
            return None;
        };
        let mut chain: Vec<_> = self.dag.through_views(x).take(EARLY_VIEWS + 1).collect();
        let source = chain.pop().filter(|&source| source != x && !matches!(self.dag[source].op, Op::View(_)))?;
        if self.dag[source].count() > node.count() && !matches!(self.dag[source].op, Op::Read(_)) {
            return None;
        }
        let cast = self.make(&node.origin, Op::Cast, node.dtype, &self.dag[source].shape.clone(), &[source]);
        Some(chain.into_iter().rev().fold(cast, |inner, view| {
            let Node { op, shape, .. } = self.dag[view].clone();
            self.make(&node.origin, op, node.dtype, &shape, &[inner])
        }))
    }

    /// Reduces a transposed gradient as it lies, which saves a copy. Exact.
    fn early_collective(&mut self, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
        let (&Op::Collective(op), &[x]) = (&node.op, operands) else { return None };
        let view @ Op::View(View::Permute(_)) = self.dag[x].op.clone() else { return None };
        let source = Some(self.dag.operand(x))
            .filter(|&source| op.keeps_shape() && !matches!(self.dag[source].op, Op::View(View::Permute(_))))?;
        let inner = self.make(&node.origin, node.op.clone(), node.dtype, &self.dag[source].shape.clone(), &[source]);
        Some(self.like(node, view, &[inner]))
    }

    /// Forms that the target runs better, or that it lacks.
    fn lowered(&mut self, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
        let origin = &node.origin;
        let target = self.target?;
        let is_narrow = |dag: &Dag, id: NodeId| matches!(dag[id].dtype, DType::BF16 | DType::F16);
        match (&node.op, operands) {
            (Op::Reduce { kind, axes }, &[x]) => {
                self.staged(node, *kind, Lanes::across(&self.dag[x].shape, axes.clone()), x, target)
            }
            (op, &[first, ..]) if op.precision().is_some() && target == Target::Cpu && is_narrow(&self.dag, first) => {
                let widen = |&x: &NodeId| {
                    let Node { dtype, shape, .. } = self.dag[x].clone();
                    self.make(origin, Op::Cast, dtype.wide(), &shape, &[x])
                };
                let wide: Vec<_> = operands.iter().map(widen).collect();
                let product = self.make(origin, op.clone(), DType::F32, &node.shape, &wide);
                Some(self.like(node, Op::Cast, &[product]))
            }
            (Op::ScatterAdd { axis }, &[values, indices]) if self.dag[values].shape[*axis] <= COMPARED_INDICES => {
                let Lanes { outer, len, inner } = Lanes::along(&self.dag[values].shape, *axis);
                let size = node.shape[*axis];
                let shared = self.dag[indices].shape.len() == 1;
                let all = [outer, len, size, inner];
                if !crate::base::shape::is_legal(&all) {
                    return None;
                }
                let targets = self.make(origin, Op::Iota, DType::I64, &[size], &[]);
                let lanes = [outer, len, 1, inner];
                let [values, indices, targets] = [
                    (values, lanes),
                    (indices, if shared { [1, len, 1, 1] } else { lanes }),
                    (targets, [1, 1, size, 1]),
                ]
                .map(|(id, shape)| {
                    let aligned = self.view(origin, View::Reshape, &shape, id);
                    self.view(origin, View::Broadcast, &all, aligned)
                });
                let hit = self.make(origin, Op::Compare(Compare::Eq), DType::Bool, &all, &[indices, targets]);
                let zero = self.make(origin, Op::Literal(Value::zero(node.dtype)), node.dtype, &all, &[]);
                let terms = self.make(origin, Op::Select, node.dtype, &all, &[hit, values, zero]);
                let sums = self.make(
                    origin,
                    Op::Reduce { kind: Reduce::Sum, axes: 1..2 },
                    node.dtype,
                    &[outer, 1, size, inner],
                    &[terms],
                );
                Some(self.like(node, Op::View(View::Reshape), &[sums]))
            }
            _ => None,
        }
    }
}
