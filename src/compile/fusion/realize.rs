//! The `realize` pass: chooses the nodes that are computed once.
//!
//! Every other node is inlined into each of its users, and so computed again by each. A realized node is stored in memory
//! only if `fuse` leaves one of its users in another kernel.

use std::iter::successors;

use smallvec::SmallVec;

use crate::base::shape::Lanes;
use crate::base::{DType, SharedSort, random};
use crate::compile::ops::OpLowering;
use crate::compile::ops::strides::unreshaped;
use crate::graph::{Binary, Dag, NodeId, Op, Round, Trace, Unary, View};

/// The most work, in simple ops, that is repeated for each element of a broadcast.
const MAX_BROADCAST_WORK: usize = 4;
/// The most work that is repeated for each of several users.
const MAX_SHARED_WORK: usize = 32;
/// Bounds on one inlined expression. They keep kernels small, and recursion over them shallow.
const LIMITS: ExprSize = ExprSize { work: 96, loads: 26, depth: 96, reshapes: 3 };

/// The size of a node's expression, down to realized nodes. A shared operand's work counts once for each path.
#[derive(Clone, Copy, Default)]
struct ExprSize {
    work: usize,
    loads: usize,
    depth: usize,
    /// Reshapes of rearranged values along one path. Each can multiply the size of an index expression.
    reshapes: usize,
}

impl ExprSize {
    fn fits(self, max: Self) -> bool {
        self.work <= max.work && self.loads <= max.loads && self.depth <= max.depth && self.reshapes <= max.reshapes
    }
}

/// What inlining a node would take.
#[derive(Clone, Default)]
struct Inlining {
    size: ExprSize,
    /// The realized nodes and the rearranged values that it reads at its own position, with the loads of each. A kernel
    /// computes each of them once, however many paths lead there.
    sources: SmallVec<[(NodeId, usize); 4]>,
    /// Whether a view or a gather has moved its elements since the last reshape.
    rearranged: bool,
    /// Up to three of the realized nodes that it reads at full size, and not through a broadcast.
    full_reads: SmallVec<[NodeId; 3]>,
}

/// How a node is used, looking through views and widening casts.
#[derive(Clone, Copy, Default)]
struct Demand {
    /// How often an element is used, on average. Slices that lie side by side count as one use.
    uses: f64,
    broadcast: bool,
    /// Whether anything needs it but the kernel that updates the variables.
    before_commit: bool,
}

/// For each node, whether it is realized.
pub(in crate::compile) fn realize(trace: &Trace, ops: &OpLowering) -> Vec<bool> {
    let dag = &trace.dag;
    let mut realized = required(trace, ops);
    let demands = demands(trace, &realized);
    let mut inlinings: Vec<Inlining> = Vec::with_capacity(dag.len());
    for id in dag.ids() {
        let mut inlining = Inlining::default();
        if is_fusible(&dag[id].op) {
            let mut operands = dag.operands(id);
            operands.order_by_key(|x| inlinings[x.index()].size.work + inlinings[x.index()].size.depth);
            inlining = combine(dag, id, &operands, &inlinings, &realized);
            for &largest in operands.iter().rev() {
                if !inlining.size.fits(LIMITS) {
                    // A widened value is stored as it was.
                    let is_widening = dag[largest].op == Op::Cast && is_transparent(dag, largest);
                    let stored = if is_widening && !realized[dag.operand(largest).index()] {
                        dag.operand(largest)
                    } else {
                        largest
                    };
                    realized[stored.index()] = true;
                    if stored != largest {
                        inlinings[largest.index()] = combine(dag, largest, &[stored], &inlinings, &realized);
                    }
                    inlining = combine(dag, id, &operands, &inlinings, &realized);
                }
            }
        }
        let Demand { uses, broadcast, before_commit } = demands[id.index()];
        // Recomputing from one tensor moves no more bytes than storing the result would. A second is free if the users read it anyway.
        let is_costly = || match inlining.full_reads[..] {
            [a, b] if is_read_by_a_user(dag, id, [a, b]) => {
                inlining.size.work > MAX_SHARED_WORK * dag[id].dtype.size() / 2
            }
            ref reads => inlining.size.work > MAX_SHARED_WORK || (reads.len() > 1 && dag[id].count() > 1),
        };
        let pays = (broadcast && inlining.size.work > MAX_BROADCAST_WORK)
            || (before_commit && ((uses > 1.01 && is_costly()) || narrows_reduction(dag, id)));
        let pays = pays || (broadcast && is_mean_of_columns(dag, id)) || (uses > 1.01 && adds_bias(dag, ops, id));
        realized[id.index()] |= pays && !is_transparent(dag, id);
        inlinings.push(inlining);
    }
    // The views between an op's result and the concat that it is written into take place in that op's kernel.
    ops.written_into_concats().for_each(|(node, result)| realized[node.index()] = node == result);
    realized
}

/// Whether it is better to store the operand of `id` than its result: it is a view, or widens 16-bit floats.
fn is_transparent(dag: &Dag, id: NodeId) -> bool {
    match dag[id].op {
        Op::View(_) => true,
        Op::Cast => dag[id].dtype == DType::F32 && dag[dag.operand(id)].dtype.size() == 2,
        _ => false,
    }
}

/// `id`, and then the tensors that it is a cheap function of: each is the only full-sized operand of the one before.
pub(in crate::compile) fn sources(dag: &Dag, id: NodeId) -> impl Iterator<Item = NodeId> {
    const MAX_OPS: usize = 12;
    let source = |&x: &NodeId| {
        (dag[x].op.is_elementwise() || dag[x].op == Op::View(View::Reshape)).then_some(())?;
        let mut full =
            dag.operands(x).into_iter().filter(|&x| !matches!(dag[x].op, Op::Literal(_) | Op::View(View::Broadcast)));
        full.next().filter(|_| full.next().is_none())
    };
    successors(Some(id), source).take(MAX_OPS)
}

/// Whether `id` is multiplied with a function of one of `reads`, as a gradient is with a norm's normalised input.
fn is_read_by_a_user(dag: &Dag, id: NodeId, reads: [NodeId; 2]) -> bool {
    let mut pending = vec![id];
    while let Some(x) = pending.pop() {
        let products = dag.users(x).filter(|&user| dag[user].op == Op::Binary(Binary::Mul));
        let factors = products.flat_map(|product| dag.operands(product));
        if factors.flat_map(|factor| sources(dag, factor)).any(|source| reads.contains(&source)) {
            return true;
        }
        pending.extend(dag.users(x).filter(|&user| matches!(dag[user].op, Op::Cast | Op::View(View::Reshape))));
    }
    false
}

/// Whether `id` adds a bias to a persistent GEMM's result, and can be stored in its place.
fn adds_bias(dag: &Dag, ops: &OpLowering, id: NodeId) -> bool {
    let is_persistent = |x: NodeId| ops.get(x).and_then(|op| op.generated?.persistent()).is_some();
    let is_result = |x: NodeId| {
        [x, unreshaped(dag, x)].iter().all(|&x| dag.only_user(x).is_some()) && is_persistent(unreshaped(dag, x))
    };
    let operands = dag.operands(id);
    dag[id].op == Op::Binary(Binary::Add)
        && operands.iter().any(|&x| dag[x].op == Op::View(View::Broadcast))
        && operands.into_iter().any(is_result)
}

/// Whether `id` divides the sums of columns. Its users could not share that division along a vector, as they can for rows.
fn is_mean_of_columns(dag: &Dag, id: NodeId) -> bool {
    let sums = (dag[id].op == Op::Binary(Binary::Div)).then(|| unreshaped(dag, dag.operand(id)));
    sums.is_some_and(|sums| matches!(&dag[sums].op, Op::Reduce { axes, .. } if Lanes::across(&dag[sums].shape, axes.clone()).inner > 1))
}

/// Whether `id` narrows the result of a reduction that has no other use, so that storing it moves fewer bytes.
fn narrows_reduction(dag: &Dag, id: NodeId) -> bool {
    let is_wider = |x: NodeId| matches!(dag[x].op, Op::Reduce { .. }) && dag[x].dtype.size() > dag[id].dtype.size();
    dag[id].op == Op::Cast && is_wider(dag.operand(id)) && dag.only_user(dag.operand(id)).is_some()
}

/// Whether a fused kernel can compute the op from expressions for its operands.
pub(super) fn is_fusible(op: &Op) -> bool {
    !matches!(op, Op::Input(_) | Op::Scalar(_) | Op::Read(_) | Op::Constant(_) | Op::Concat { .. } | Op::Coarse(_))
}

/// The nodes that leave no choice.
fn required(trace: &Trace, ops: &OpLowering) -> Vec<bool> {
    let dag = &trace.dag;
    let mut realized = vec![false; dag.len()];
    for id in dag.ids() {
        let node = &dag[id];
        let operands = dag.operands(id);
        realized[id.index()] = match node.op {
            Op::Reduce { .. } | Op::Materialize => true,
            // A gradient that is summed over several recomputed blocks must not keep each block's term alive.
            Op::Binary(Binary::Add) if node.round != Round::NONE => {
                operands.iter().any(|&term| ![Round::NONE, node.round].contains(&dag[term].round))
            }
            // A table's rows cross PCIe once, and before any is written.
            Op::Gather { .. } => trace.is_table(operands[0]),
            ref op => !is_fusible(op),
        };
        let loaded = match node.op {
            Op::Gate => &operands[..1],
            Op::SliceScatter { .. } => &operands[1..],
            _ => &[],
        };
        loaded.iter().for_each(|operand| realized[operand.index()] = true);
    }
    trace.buffer_owners.iter().flat_map(|(link, first)| [link, first]).for_each(|id| realized[id.index()] = true);
    ops.all().flat_map(|op| op.reads()).for_each(|operand| realized[operand.index()] = true);
    realized
}

fn demands(trace: &Trace, realized: &[bool]) -> Vec<Demand> {
    let dag = &trace.dag;
    let mut demands = vec![Demand::default(); dag.len()];
    trace.roots().for_each(|id| demands[id.index()].uses += 1.0);
    trace.observed().for_each(|id| demands[id.index()].before_commit = true);
    for id in dag.ids().rev() {
        let user = demands[id.index()];
        let mut operands = dag.operands(id);
        operands.dedup();
        for operand in operands {
            let demand = &mut demands[operand.index()];
            demand.before_commit |= user.before_commit || realized[id.index()];
            if is_transparent(dag, id) && !realized[id.index()] {
                demand.uses += user.uses * (dag[id].count() as f64 / dag[operand].count() as f64).min(1.0);
                demand.broadcast |= user.broadcast || dag[id].op == Op::View(View::Broadcast);
            } else {
                demand.uses += 1.0;
            }
        }
    }
    demands
}

/// What inlining `id` takes, given that of its operands.
fn combine(dag: &Dag, id: NodeId, operands: &[NodeId], inlinings: &[Inlining], realized: &[bool]) -> Inlining {
    let mut sum = Inlining::default();
    for (position, &operand) in operands.iter().enumerate() {
        if operands[..position].contains(&operand) {
            continue;
        }
        let load =
            Inlining { sources: [(operand, 1)][..].into(), full_reads: [operand][..].into(), ..Inlining::default() };
        let part = if realized[operand.index()] { &load } else { &inlinings[operand.index()] };
        sum.size.work += part.size.work;
        for source in &part.sources {
            if !(dag[id].op.is_elementwise() && sum.sources.contains(source)) {
                sum.sources.push(*source);
            }
        }
        sum.size.depth = sum.size.depth.max(part.size.depth + 1);
        sum.size.reshapes = sum.size.reshapes.max(part.size.reshapes);
        sum.rearranged |= part.rearranged;
        for read in &part.full_reads {
            if sum.full_reads.len() < 3 && !sum.full_reads.contains(read) {
                sum.full_reads.push(*read);
            }
        }
    }
    sum.size.loads = sum.sources.iter().map(|(_, loads)| loads).sum();
    if !dag[id].op.is_elementwise() {
        sum.sources = SmallVec::from_iter((sum.size.loads > 0).then_some((id, sum.size.loads)));
    }
    match dag[id].op {
        Op::View(View::Reshape) => sum.size.reshapes += usize::from(std::mem::take(&mut sum.rearranged)),
        Op::View(View::Broadcast) => sum = Inlining { rearranged: true, full_reads: SmallVec::new(), ..sum },
        Op::View(_) | Op::Gather { .. } => sum.rearranged = true,
        Op::Uniform { .. } => sum.full_reads.clear(),
        _ => {}
    }
    sum.size.work += work(&dag[id].op);
    sum
}

/// The work of one element, in simple ops.
fn work(op: &Op) -> usize {
    match op {
        Op::Literal(_) | Op::Iota | Op::View(_) => 0,
        Op::Uniform { packing, .. } => 40 / if *packing == random::Packing::Neighbours { random::PACKED } else { 1 },
        Op::Unary(Unary::Not | Unary::Neg | Unary::Abs) => 1,
        Op::Unary(_) | Op::Binary(Binary::Rem | Binary::Pow | Binary::Atan2) | Op::Gather { .. } => 5,
        Op::Binary(Binary::Div) | Op::SliceScatter { .. } => 3,
        _ => 1,
    }
}
