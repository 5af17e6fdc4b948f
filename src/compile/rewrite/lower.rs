//! The `lower` pass: replaces ops with forms that the machine runs faster, or that it needs.
//!
//! Splitting a sum changes its order, in a way that depends only on the shapes and the machine.

use std::collections::BTreeSet;

use super::RuleLog;
use super::deviations::one_pass_deviations;
use super::fast_functions::{fast_function, fast_tanh};
use super::halves::halves_as_select;
use super::rewriter::{RewriteRule, Rewriter};
use super::scatters::{compact_scatter, flatten_scatter, scatter_as_compare, sort_scatter};
use super::split_k::split_k;
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::cost::FUSED_SPLITS;
use crate::compile::ir::is_read_from_host;
use crate::compile::launch::widened_terms;
use crate::compile::ops::strides::unreshaped;
use crate::compile::{AttentionKernel, ColumnSums, Gemm, Machine, PersistentTiling};
use crate::graph::{AttentionOp, AttentionPart, Binary, Coarse, Node, NodeId, Op, Reduce, Scan, Trace, View};

/// A column reduction of up to this many rows is written out as elementwise ops, which fuse into their users.
const MAX_UNROLLED_ROWS: usize = FUSED_SPLITS;
/// The most rows of a column that a GPU sums at once.
pub(super) const MAX_GPU_CHUNK: usize = 2048;
/// The neighbouring columns that the CPU reduces well together.
const CPU_COLUMNS: usize = 128;
/// This many fill its vectors well enough as they are.
const CPU_WIDE_COLUMNS: usize = 24;

const RULES: &[RewriteRule] = &[
    ("materialize-input", materialize_input),
    ("split-k", split_k),
    ("sum-mask-gradient", sum_mask_gradient),
    ("one-pass-deviations", one_pass_deviations),
    ("split-reduction", split_reduction),
    ("unroll-reduction", unroll_reduction),
    ("fast-function", fast_function),
    ("permute-before-concat", permute_before_concat),
    ("halves-as-select", halves_as_select),
    ("reverse-scan", reverse_scan),
    ("widen-on-cpu", widen_on_cpu),
    ("compare-bytes-as-floats", compare_bytes_as_floats),
    ("scatter-as-compare", scatter_as_compare),
    ("compact-scatter", compact_scatter),
    ("flatten-scatter", flatten_scatter),
    ("sort-scatter", sort_scatter),
];

pub(in crate::compile) fn lower(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    Some(Rewriter::new(trace, machine, log).with_rules(RULES).rebuild(trace, fast_tanh))
}

/// The same for the body of a persistent loop, where a launch more is a barrier more, and no library can be called.
pub(in crate::compile) fn lower_to_stages(trace: &Trace, machine: Machine) -> Trace {
    const RULES: &[RewriteRule] = &[
        ("matmul-as-sum", matmul_as_sum),
        ("unroll-reduction", unroll_reduction),
        ("cast-before-concat", cast_before_concat),
    ];
    Rewriter::new(trace, machine, &mut RuleLog::new(false)).with_rules(RULES).rebuild(trace, |_, _| None)
}

/// The kernels that compute a concat's slices also cast them.
fn cast_before_concat(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (Op::Cast, &[concat]) = (&node.op, operands) else { return None };
    let op @ Op::Concat { .. } = rewriter.dag[concat].op.clone() else { return None };
    (node.dtype.size() < rewriter.dag[concat].dtype.size()).then_some(())?;
    let slices = Vec::from_iter(rewriter.dag.operands(concat).into_iter().map(|x| rewriter.cast(node, node.dtype, x)));
    Some(rewriter.like(node, op, &slices))
}

/// A matmul that tensor cores cannot take, or gain nothing on, becomes products and their sums, which read the right operand in the order of its memory.
fn matmul_as_sum(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (true, &[left, right]) = (node.op.is_matmul(), operands) else { return None };
    let (gemm @ Gemm { batch, m, n, k, .. }, _) =
        Gemm::with_operands(&rewriter.dag, &node.op, [left, right], rewriter.machine);
    let terms = [batch, m, n, k].into_iter().fold(1, usize::saturating_mul);
    // So few terms take less time than the stage that tensor cores would need.
    let is_thin = k <= 2;
    if (gemm.tf32 && !is_thin) || gemm.dtype != gemm.dtype.wide() || terms > rewriter.machine.gpu()?.negligible_terms()
    {
        return None;
    }
    let mut factors = [(left, [batch, m, k, 1]), (right, [batch, 1, k, n])].map(|(x, shape)| {
        let x = rewriter.reshape(node, &shape, x);
        rewriter.view(node, View::Broadcast, &[batch, m, k, n], x)
    });
    if gemm.right.column_major {
        factors = factors.map(|x| rewriter.permute(node, &[0, 1, 3, 2], x));
    }
    let products = rewriter.apply(node, Op::Binary(Binary::Mul), &factors);
    let axes = if gemm.right.column_major { 3..4 } else { 2..3 };
    let sums = rewriter.apply(node, Op::Reduce { kind: Reduce::Sum, axes }, &[products]);
    Some(rewriter.reshape(node, &node.shape, sums))
}

/// A small input stays in pinned host memory. One copy to the device keeps each kernel from reading it over PCIe.
fn materialize_input(rewriter: &mut Rewriter<'_>, node: &Node, _: &[NodeId]) -> Option<NodeId> {
    let Op::Input(number) = node.op else { return None };
    if rewriter.machine == Machine::Cpu || !is_read_from_host(rewriter.trace, number) {
        return None;
    }
    // `add` would apply this rule again.
    let input = rewriter.dag.push(node.clone(), &[]);
    Some(rewriter.apply(node, Op::Materialize, &[input]))
}

/// The gradient of a bias that a whole batch of attention shares is summed as it is computed, in as few parts as fill the machine.
fn sum_mask_gradient(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    /// The scores that a block or a task takes.
    const TILE: usize = 64 * 64;
    const CPU_TASKS: usize = 32;
    let (Reduce::Sum, Lanes { outer: 1, len, inner }) = as_reduction(rewriter, node, operands)? else { return None };
    let each = unreshaped(&rewriter.dag, operands[0]);
    let whole = rewriter.dag[each].clone();
    let Op::Coarse(Coarse::Attention(op @ AttentionOp { part: AttentionPart::MaskGradient { items: 1 }, .. })) =
        whole.op
    else {
        return None;
    };
    let batch = whole.shape[0];
    let wanted = TILE * rewriter.machine.gpu().map_or(CPU_TASKS, |gpu| 2 * gpu.blocks_to_fill());
    let most = batch.min(whole.count() / wanted);
    let items = (2..=most).rev().find(|&items| batch.is_multiple_of(items) && len.is_multiple_of(batch))?;
    let op = AttentionOp { part: AttentionPart::MaskGradient { items }, ..op };
    let parts = rewriter.apply(&whole, op, &rewriter.dag.operands(each));
    let parts = rewriter.reshape(node, &[len / items, inner], parts);
    let total = rewriter.apply(node, Op::Reduce { kind: Reduce::Sum, axes: 0..1 }, &[parts]);
    // Fused into its users, the sum would keep its parts alive.
    let total = rewriter.apply(node, Op::Materialize, &[total]);
    Some(rewriter.reshape(node, &node.shape, total))
}

/// The longest chunk in which a lane is reduced first, if it is too long to do at once.
fn max_chunk(lanes: Lanes, machine: Machine) -> Option<usize> {
    let len = lanes.len;
    match (machine, lanes.inner) {
        // A tile holds whole lanes, and should stay in the cache.
        (Machine::Cpu, 1) => (len > 1 << 16).then_some(1 << 13),
        (Machine::Cpu, _) => (len > 64).then_some(32),
        // One block reduces a row. Half of the multiprocessors keep memory busy, but fewer would not.
        (Machine::Gpu(gpu), 1) => (len > 1 << 13 && lanes.points() < gpu.blocks_to_fill() / 2).then_some(1 << 12),
        // Chunks that are few enough to unroll save a launch. They grow to that end while their blocks still fill the GPU.
        (Machine::Gpu(gpu), _) => (len > 256 && lanes.points() < 256 * gpu.blocks_to_fill()).then(|| {
            let filling = lanes.elements() / (512 * gpu.blocks_to_fill());
            len.div_ceil(MAX_UNROLLED_ROWS).clamp(64, filling.clamp(256, MAX_GPU_CHUNK))
        }),
    }
}

/// The chunk in which a lane is reduced first. It divides the lane, if one of nearly the longest size does.
pub(super) fn chunk_len(lanes: Lanes, machine: Machine) -> Option<usize> {
    let longest = max_chunk(lanes, machine)?;
    Some((longest / 2..=longest).rev().find(|&chunk| lanes.len.is_multiple_of(chunk)).unwrap_or(longest))
}

/// The chunk for a large sum of columns that `fuse` is likely to move into a row kernel or a persistent GEMM, or `attention-sums` into attention.
fn hosted_chunk(rewriter: &Rewriter<'_>, node: &Node, terms: NodeId, lanes: Lanes) -> Option<usize> {
    /// How far back a matmul is looked for.
    const MAX_VISITS: usize = 64;
    let gpu = rewriter.machine.gpu()?;
    let Lanes { outer, len: rows, inner: columns } = lanes;
    let is_sum = matches!(node.op, Op::Reduce { kind: Reduce::Sum, .. }) && node.dtype == DType::F32;
    if !is_sum || outer > 1 || columns == 1 || lanes.elements() <= 2 * gpu.latency_bound_elements() {
        return None;
    }
    let dag = &rewriter.dag;
    let is_summed_by_attention = |x: NodeId| {
        let source = &dag[dag.through_views(x).last().unwrap_or(x)];
        AttentionPart::of(&source.op).is_some_and(|part| part.is_of_keys() || part == AttentionPart::QueryGradient)
            && AttentionKernel::can_sum(source.dtype, source.shape[1], gpu)
    };
    let slices = |x: NodeId| if matches!(dag[x].op, Op::Concat { .. }) { dag.operands(x) } else { [x][..].into() };
    if rows > AttentionKernel::SUMMED_ROWS
        && widened_terms(dag, terms).is_some_and(|x| slices(x).into_iter().all(is_summed_by_attention))
    {
        return Some(AttentionKernel::SUMMED_ROWS);
    }
    if ColumnSums::ROW_LENS.contains(&columns) && rewriter.reduces_rows(rows, columns) {
        let fills_gpu = |&chunk: &usize| rows.is_multiple_of(chunk) && rows / chunk >= 2 * gpu.blocks_to_fill();
        return ColumnSums::CHUNKS.into_iter().find(fills_gpu);
    }
    // The latest of the results that the terms are made of is the only one whose kernel can have all of them.
    let mut pending = BTreeSet::from([terms]);
    for _ in 0..MAX_VISITS {
        let id = pending.pop_last()?;
        if dag[id].op.is_elementwise() || dag[id].op == Op::View(View::Reshape) {
            pending.extend(dag.operands(id));
        } else if dag[id].op.coarse().is_some() {
            let is_matmul = dag[id].op.is_matmul() && dag[id].shape[..] == [rows, columns];
            let gemm = is_matmul.then(|| Gemm::of(dag, id, rewriter.machine))?;
            let chunk = PersistentTiling::choose(&gemm, rewriter.machine)?.warp_rows();
            return (rows > chunk && rows.is_multiple_of(chunk)).then_some(chunk);
        }
    }
    None
}

/// How many chunks take their rows in turn. On the CPU, that makes narrow columns wide enough for its vectors.
fn interleaved_chunks(Lanes { len, inner, .. }: Lanes, chunk: usize, machine: Machine) -> usize {
    if machine != Machine::Cpu || inner == 1 || inner >= CPU_WIDE_COLUMNS {
        return 1;
    }
    let chunks = len / chunk;
    let most = (CPU_COLUMNS / inner).clamp(1, chunks);
    (most.div_ceil(4)..=most).rev().find(|&count| chunks.is_multiple_of(count)).unwrap_or(most)
}

/// A long reduction becomes one over chunks, and one over the chunks' results.
fn split_reduction(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (kind, lanes) = as_reduction(rewriter, node, operands)?;
    let Lanes { outer, len, inner } = lanes;
    let hosted = hosted_chunk(rewriter, node, operands[0], lanes);
    let chunk = hosted.or_else(|| chunk_len(lanes, rewriter.machine))?;
    let interleaved = interleaved_chunks(lanes, chunk, rewriter.machine);
    let chunks = len / chunk / interleaved * interleaved;
    let rest = len - chunks * chunk;
    let reduce = Op::Reduce { kind, axes: 1..2 };

    let flat = rewriter.reshape(node, &[outer, len, inner], operands[0]);
    let whole_chunks = rows(rewriter, node, flat, 0, chunks * chunk);
    let whole_chunks =
        rewriter.reshape(node, &[outer * chunks / interleaved, chunk, interleaved * inner], whole_chunks);
    let partial = rewriter.apply(node, reduce.clone(), &[whole_chunks]);
    let mut remaining = vec![rewriter.reshape(node, &[outer, chunks, inner], partial)];
    if hosted.is_some() && (MAX_UNROLLED_ROWS + 1..=MAX_GPU_CHUNK / 2).contains(&chunks) {
        // Many such sums share a launch, so each need not fill the GPU.
        let total = Node { op: reduce, shape: [outer, 1, inner][..].into(), ..node.clone() };
        let total = rewriter.add_as_is(total, &remaining);
        return Some(rewriter.reshape(node, &node.shape, total));
    }
    if rest > 0 {
        remaining.push(rows(rewriter, node, flat, chunks * chunk, rest));
    }
    let results = remaining.into_iter().map(|x| rewriter.apply(node, reduce.clone(), &[x])).collect();
    combine(rewriter, node, kind, results)
}

/// A reduction over a few rows becomes elementwise ops on those rows.
fn unroll_reduction(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (kind, Lanes { outer, len, inner }) = as_reduction(rewriter, node, operands)?;
    if inner == 1 || len > MAX_UNROLLED_ROWS {
        return None;
    }
    let flat = rewriter.reshape(node, &[outer, len, inner], operands[0]);
    let terms = (0..len).map(|row| rows(rewriter, node, flat, row, 1)).collect();
    combine(rewriter, node, kind, terms)
}

fn as_reduction(rewriter: &Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<(Reduce, Lanes)> {
    let (Op::Reduce { kind, axes }, &[x]) = (&node.op, operands) else { return None };
    Some((*kind, Lanes::across(&rewriter.dag[x].shape, axes.clone())))
}

/// A slice of the middle one of three axes.
pub(super) fn rows(rewriter: &mut Rewriter<'_>, at: &Node, x: NodeId, start: usize, count: usize) -> NodeId {
    let shape = [rewriter.dag[x].shape[0], count, rewriter.dag[x].shape[2]];
    rewriter.view(at, View::Slice { axis: 1, start, step: 1 }, &shape, x)
}

/// The result of the reduction `node`, from partial results.
pub(super) fn combine(rewriter: &mut Rewriter<'_>, node: &Node, kind: Reduce, partial: Vec<NodeId>) -> Option<NodeId> {
    let total = partial.into_iter().reduce(|a, b| rewriter.apply(node, Op::Binary(kind.combine()), &[a, b]))?;
    Some(rewriter.reshape(node, &node.shape, total))
}

/// A permuted concat of attention's gradients becomes a concat of their permutes, which attention's kernels write straight into.
fn permute_before_concat(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let dag = &rewriter.dag;
    let (Op::View(View::Permute(order)), &[concat]) = (&node.op, operands) else { return None };
    // A matmul takes a transposed matrix as it lies.
    let (&Op::Concat { axis }, 3..) = (&dag[concat].op, order.len()) else { return None };
    let is_attention = |x: NodeId| matches!(dag[x].op, Op::Coarse(Coarse::Attention(_)));
    let parts =
        Some(dag.operands(concat)).filter(|parts| parts.iter().all(|&x| dag.through_views(x).any(is_attention)))?;
    let axis = order.iter().position(|&own| own == axis)?;
    let parts = Vec::from_iter(parts.into_iter().map(|x| rewriter.permute(node, order, x)));
    Some(rewriter.apply(node, Op::Concat { axis }, &parts))
}

/// A scan between two flips, such as the gradient of a running sum, becomes one that runs from the end.
fn reverse_scan(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let dag = &rewriter.dag;
    let scanned = *operands.first()?;
    let (&Op::Coarse(Coarse::Scan(scan)), &[flipped]) = (&dag[scanned].op, &dag.operands(scanned)[..]) else {
        return None;
    };
    let len = dag[scanned].shape[scan.axis];
    let flip = Op::View(View::Slice { axis: scan.axis, start: len.checked_sub(1)?, step: -1 });
    let source = (node.op == flip && dag[flipped].op == flip).then(|| dag.operand(flipped))?;
    let are_whole = dag[source].shape == node.shape;
    are_whole.then(|| rewriter.apply(node, Scan { reversed: !scan.reversed, ..scan }, &[source]))
}

/// The CPU has no 16-bit matmul, attention or convolution, so it computes them in `f32`.
fn widen_on_cpu(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let first = rewriter.dag[*operands.first()?].dtype;
    if rewriter.machine != Machine::Cpu || node.op.precision().is_none() || first == first.wide() {
        return None;
    }
    let wide: Vec<_> = operands.iter().map(|&x| widened(rewriter, node, x)).collect();
    let result = rewriter.declare(node, node.op.clone(), node.dtype.wide(), &node.shape, &wide);
    Some(rewriter.cast(node, node.dtype, result))
}

/// The CPU gathers and compares `f32`s by vectors, but bytes one by one. So bytes that are each compared several times, as
/// the positions of a pool's maxima are, get widened first.
fn compare_bytes_as_floats(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let dag = &rewriter.dag;
    if rewriter.machine != Machine::Cpu || !matches!(node.op, Op::Compare(_)) || dag[operands[0]].dtype != DType::U8 {
        return None;
    }
    let source = |&x: &NodeId| matches!(dag[x].op, Op::View(_) | Op::Gather { .. }).then(|| dag.operand(x));
    let paths = [0, 1].map(|side| Vec::from_iter(std::iter::successors(Some(operands[side]), source)));
    let gathers = paths.iter().flatten().any(|&x| matches!(dag[x].op, Op::Gather { .. }));
    if !gathers || paths.iter().any(|path| 2 * dag[path[path.len() - 1]].count() > node.count()) {
        return None;
    }
    let floats = paths.map(|mut path| {
        let cast = rewriter.cast(node, DType::F32, path.pop().expect("it starts with the operand"));
        let source = rewriter.apply(node, Op::Materialize, &[cast]);
        path.into_iter().rev().fold(source, |data, old| {
            let mut operands = rewriter.dag.operands(old);
            operands[0] = data;
            rewriter.add(Node { dtype: DType::F32, ..rewriter.dag[old].clone() }, &operands)
        })
    });
    Some(rewriter.like(node, node.op.clone(), &floats))
}

/// `x` in its wide type. The cast goes beneath transposes, so that it is contiguous and a GEMM can take them as strides.
fn widened(rewriter: &mut Rewriter<'_>, at: &Node, x: NodeId) -> NodeId {
    let Node { op, dtype, shape, .. } = rewriter.dag[x].clone();
    if !dtype.is_float() {
        return x;
    }
    let Op::View(view @ View::Permute(_)) = op else { return rewriter.cast(at, dtype.wide(), x) };
    let source = rewriter.cast(at, dtype.wide(), rewriter.dag.operand(x));
    rewriter.view(at, view, &shape, source)
}
