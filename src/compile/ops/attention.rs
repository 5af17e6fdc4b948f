//! Attention: one launch for the forward pass, one for the gradients of the queries, keys and values, and one for a mask's.
//!
//! Each reads its operands through their views. Gradients of a packed QKV projection are written straight into their
//! concat.

use std::collections::{HashMap, HashSet};

use super::strides::{self, Strided};
use super::{OpKernel, OpNode, flags, precision_name};
use crate::base::{DType, Value, random, shape};
use crate::compile::{Arg, Assignment, Buffer, Destination, GpuSpec, Launch, VECTOR_BYTES, kernel_args};
use crate::graph::{AttentionOp, AttentionPart, NodeId, Op, Trace};

/// The longest path of nodes that is followed from a result to its slice of a concat.
const MAX_PATH: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionKernel {
    pub pass: AttentionPass,
    pub dtype: DType,
    pub tf32: bool,
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub scale: Value,
    pub causal: bool,
    pub mask: Option<MaskLayout>,
    /// The strides of the [spans](crate::graph::AttentionOperands::spans).
    pub spans: Option<[usize; 3]>,
    pub dropout: bool,
    pub q: HeadsLayout,
    pub k: HeadsLayout,
    pub v: HeadsLayout,
    /// Only a backward pass has it.
    pub output_gradient: Option<HeadsLayout>,
    /// Whether it has the softmax statistics. The forward pass writes them only if a gradient needs them.
    pub statistics: bool,
    /// The layouts of `result`, `key_gradient` and `value_gradient`. One that is `None` is not written.
    pub results: [Option<HeadsLayout>; 3],
    /// For each of those, whether it also gives the sums of each [`SUMMED_ROWS`](Self::SUMMED_ROWS) positions.
    pub sums: [bool; 3],
}

impl AttentionKernel {
    /// The positions that a block owns, where it can sum them.
    pub const SUMMED_ROWS: usize = 64;

    /// Whether the blocks for a result with this type and so many positions each own [`SUMMED_ROWS`](Self::SUMMED_ROWS).
    pub fn can_sum(dtype: DType, positions: usize, gpu: GpuSpec) -> bool {
        gpu.has_wgmma() && dtype != dtype.wide() && positions.is_multiple_of(Self::SUMMED_ROWS)
    }
}

kernel_args! {
    struct AttentionArgs for AttentionKernel {
        q: In,
        k: In,
        v: In,
        mask: OptionalIn,
        spans: OptionalIn,
        /// For dropout: the generator's seed and counter, and the threshold.
        seed: OptionalIn,
        counter: OptionalIn,
        threshold: OptionalIn,
        /// Where dropout's stream starts in the generator's sequence.
        stream_start: Number,
        /// The forward pass writes these, and the others read them.
        statistics: OptionalInOrOut,
        output_gradient: OptionalIn,
        delta: OptionalIn,
        /// The output, or the gradient of the queries or the mask.
        result: OptionalOut,
        key_gradient: OptionalOut,
        value_gradient: OptionalOut,
        /// The sums of those three, in `f32`. A row of sums is laid out like a position of its result.
        result_sums: OptionalOut,
        key_sums: OptionalOut,
        value_sums: OptionalOut,
    }
}

/// The passes by queries and by keys each own their results, so neither needs an atomic. The price is that both compute the scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AttentionPass {
    Forward,
    /// Computes the gradient of the queries.
    Queries,
    /// Computes the gradients of the keys and of the values.
    Keys,
    /// Does the work of those two side by side, so that they share what they read through the cache.
    Both,
    /// Computes the gradient of the scores, summed over each `items` of the batch, as a row-major `result`.
    Mask {
        items: usize,
    },
}

/// The memory layout of `[batch, positions, heads, size]`. The last axis is contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HeadsLayout {
    pub strides: [usize; 3],
    /// Whether the first element's address is a multiple of 16.
    pub aligned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MaskLayout {
    /// Whether it holds floats of the wide type, and not booleans.
    pub additive: bool,
    /// Of `[batch, heads, queries, keys]`.
    pub strides: [usize; 4],
}

/// A tensor of heads as a kernel takes it.
type Heads = (HeadsLayout, Arg<Buffer>);

pub(super) fn heads_of(
    node: &OpNode<'_>,
    Strided { node: id, elements, layout }: Strided<[usize; 3]>,
    written: bool,
) -> Heads {
    let aligned = (elements.start * node.dag[id].dtype.size()).is_multiple_of(VECTOR_BYTES);
    (HeadsLayout { strides: layout, aligned }, node.elements(id, &elements, written))
}

pub(super) fn lower(op: &AttentionOp, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let (kernel, args) = describe(op, &node.operands, node);
    vec![node.launch(kernel, args)]
}

/// The kernel of `op` on these operands, with those results that are among the parts of `node`.
pub(super) fn describe(
    op: &AttentionOp,
    operands: &[NodeId],
    node: &OpNode<'_>,
) -> (AttentionKernel, AttentionArgs<Arg<Buffer>>) {
    let dag = node.dag;
    let operands = op.operands(operands).expect("the node was admitted");
    let dtype = dag[operands.q].dtype;
    let operand = |id| heads_of(node, strides::heads(dag, id), false);
    let part = |wanted| node.parts.iter().copied().find(|&id| AttentionPart::of(&dag[id].op) == Some(wanted));
    let result = |wanted| part(wanted).map(|id| heads_of(node, destination(node, id), true));

    let (pass, [result, key_gradient, value_gradient]) = match op.part {
        AttentionPart::Output | AttentionPart::Statistics => {
            (AttentionPass::Forward, [result(AttentionPart::Output), None, None])
        }
        AttentionPart::QueryGradient | AttentionPart::KeyGradient | AttentionPart::ValueGradient => {
            match [AttentionPart::QueryGradient, AttentionPart::KeyGradient, AttentionPart::ValueGradient].map(result) {
                results @ [_, None, None] => (AttentionPass::Queries, results),
                results @ [None, ..] => (AttentionPass::Keys, results),
                results => (AttentionPass::Both, results),
            }
        }
        AttentionPart::MaskGradient { items } => (AttentionPass::Mask { items }, [None, None, None]),
    };
    let [q, k, v] = [operands.q, operands.k, operands.v].map(operand);
    let output_gradient = operands.backward.map(|backward| operand(backward.output_gradient));
    let statistics = match operands.backward {
        Some(backward) => Some(node.read(backward.statistics)),
        None => part(AttentionPart::Statistics).map(|id| node.written(id)),
    };
    let mask = operands.mask.map(|mask| strides::axes(dag, mask));
    let spans = operands.spans.map(|spans| strides::axes(dag, spans));

    let [batch, queries, heads, key_size] = dag[operands.q].dims().expect("the node was admitted");
    let [_, keys, kv_heads, value_size] = dag[operands.v].dims().expect("the node was admitted");
    let layout = |heads: &Option<Heads>| heads.as_ref().map(|(layout, _)| *layout);
    let kernel = AttentionKernel {
        pass,
        dtype,
        tf32: node.uses_tf32(),
        batch,
        heads,
        kv_heads,
        queries,
        keys,
        key_size,
        value_size,
        scale: op.scale,
        causal: op.causal,
        mask: mask.as_ref().map(|mask| MaskLayout { additive: dag[mask.node].dtype.is_float(), strides: mask.layout }),
        spans: spans.as_ref().map(|spans| spans.layout),
        dropout: op.stream.is_some(),
        q: q.0,
        k: k.0,
        v: v.0,
        output_gradient: layout(&output_gradient),
        statistics: statistics.is_some(),
        results: [&result, &key_gradient, &value_gradient].map(layout),
        sums: [false; 3],
    };
    let arg = |heads: Option<Heads>| heads.map(|(_, arg)| arg).into();
    let args = AttentionArgs {
        q: q.1,
        k: k.1,
        v: v.1,
        mask: mask.map(|mask| node.elements(mask.node, &mask.elements, false)).into(),
        spans: spans.map(|spans| node.elements(spans.node, &spans.elements, false)).into(),
        seed: operands.dropout.map(|dropout| node.read(dropout.seed)).into(),
        counter: operands.dropout.map(|dropout| node.read(dropout.counter)).into(),
        threshold: operands.dropout.map(|dropout| node.read(dropout.threshold)).into(),
        stream_start: Arg::Number(op.stream.map_or(0, random::first_place)),
        statistics: statistics.into(),
        output_gradient: arg(output_gradient),
        delta: operands.backward.map(|backward| node.read(backward.delta)).into(),
        result: if matches!(pass, AttentionPass::Mask { .. }) { node.written(node.id) } else { arg(result) },
        key_gradient: arg(key_gradient),
        value_gradient: arg(value_gradient),
        result_sums: Arg::Absent,
        key_sums: Arg::Absent,
        value_sums: Arg::Absent,
    };
    (kernel, args)
}

/// Where a result is written: into a concat, or else into its own buffer.
fn destination(node: &OpNode<'_>, result: NodeId) -> Strided<[usize; 3]> {
    node.concat_writes.get(&result).map(|write| write.slice.clone()).unwrap_or_else(|| {
        let strides = shape::strides(&node.dag[result].shape);
        Strided { node: result, elements: 0..node.dag[result].count(), layout: [strides[0], strides[1], strides[2]] }
    })
}

/// A result whose only use is, through views, as an operand of a concat.
pub(super) struct ConcatWrite {
    /// The result, and those views.
    pub path: Vec<NodeId>,
    to: Destination,
    slice: Strided<[usize; 3]>,
}

impl ConcatWrite {
    pub fn assignment(&self) -> Assignment {
        Assignment { node: self.path[self.path.len() - 1], to: self.to }
    }
}

/// The results of attention that its kernels can write straight into a concat.
pub(super) fn concat_writes(trace: &Trace) -> HashMap<NodeId, ConcatWrite> {
    let dag = &trace.dag;
    let roots: HashSet<_> = trace.roots().collect();
    let mut writes = HashMap::new();
    for concat in dag.ids() {
        let Op::Concat { axis } = dag[concat].op else { continue };
        let mut start = 0;
        for operand in dag.operands(concat) {
            let mut path: Vec<_> = dag.through_views(operand).take(MAX_PATH).collect();
            path.reverse();
            if AttentionPart::of(&dag[path[0]].op)
                .is_some_and(|part| !matches!(part, AttentionPart::Statistics | AttentionPart::MaskGradient { .. }))
                && path.iter().all(|id| dag.only_user(*id).is_some() && !roots.contains(id))
                && let Some(slice) = strides::heads_in_concat(dag, &path, concat, axis, start)
            {
                writes
                    .insert(path[0], ConcatWrite { path, to: Destination::ConcatSlice { concat, axis, start }, slice });
            }
            start += dag[operand].shape[axis];
        }
    }
    writes
}

impl OpKernel for AttentionKernel {
    fn kind(&self) -> &'static str {
        "attention"
    }

    fn details(&self) -> String {
        let Self { dtype, tf32, batch, heads, queries, keys, key_size, .. } = *self;
        let pass = match self.pass {
            AttentionPass::Forward => "",
            AttentionPass::Queries => "dq ",
            AttentionPass::Keys => "dk dv ",
            AttentionPass::Both => "dq dk dv ",
            AttentionPass::Mask { .. } => "dmask ",
        };
        let options = flags([
            (self.causal, "causal"),
            (self.mask.is_some(), "mask"),
            (self.spans.is_some(), "spans"),
            (self.dropout, "dropout"),
            (self.sums.contains(&true), "with sums of columns"),
        ]);
        format!("{pass}{} {} of {queries} x {key_size} x {keys}{options}", precision_name(dtype, tf32), batch * heads)
    }

    fn why_unfused(&self) -> &'static str {
        "attention has kernels of its own"
    }

    fn matmul_type(&self) -> Option<(DType, bool)> {
        Some((self.dtype, self.tf32))
    }
}
