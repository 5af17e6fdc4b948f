//! Attention of a few queries over a cache. It is bound by reading the keys, so a GPU shares them out among its blocks, as in
//! Flash-Decoding. The blocks of a cluster join their results themselves, and a second launch joins those of several clusters.

use super::attention::{describe, heads_of};
use super::{AttentionArgs, AttentionKernel, HeadsLayout, OpKernel, OpNode, strides};
use crate::compile::{Arg, Buffer, GpuSpec, Launch, kernel_args};
use crate::graph::CachedAttention;

/// Registers and static shared memory hold the results of this many heads.
const MAX_HEADS: usize = 8;
const SHARED_BYTES: usize = 48 << 10;
/// The fewest bytes of keys and values that are worth a block, and what a block reads in the time of a second launch.
const MIN_BLOCK_BYTES: usize = 16 << 10;
const LAUNCH_BYTES: usize = 128 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CachedAttentionKernel {
    pub attention: AttentionKernel,
    pub new_rows: usize,
    pub new_k: HeadsLayout,
    pub new_v: HeadsLayout,
    /// The stride of the starts.
    pub starts: usize,
    pub split: KeySplit,
    /// Whether it is the second launch.
    pub only_joins: bool,
}

kernel_args! {
    struct CachedAttentionArgs for CachedAttentionKernel {
        q: In,
        k: In,
        v: In,
        new_k: In,
        new_v: In,
        starts: In,
        mask: OptionalIn,
        spans: OptionalIn,
        /// For each cluster and head: the weighted sum of its values, its largest score, and the sum of its weights.
        partial: OptionalInOrOut,
        result: OptionalOut,
    }
}

/// How blocks share the work for one query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KeySplit {
    /// The heads of a block, which have the same keys.
    pub heads: usize,
    /// The blocks of a cluster and the clusters, which all take keys in turn.
    pub cluster: usize,
    pub clusters: usize,
}

impl KeySplit {
    pub const WARPS: usize = 8;
    const NONE: Self = Self { heads: 1, cluster: 1, clusters: 1 };

    fn choose(kernel: &AttentionKernel, gpu: GpuSpec) -> Self {
        let &AttentionKernel { dtype, batch, heads, kv_heads, queries, keys, key_size, value_size, .. } = kernel;
        let bytes = keys * (key_size + value_size) * dtype.size();
        let most_blocks = bytes.div_ceil(MIN_BLOCK_BYTES);
        let partial_bytes = (Self::WARPS + GpuSpec::MAX_CLUSTER) * (value_size + 2) * dtype.wide().size();
        let fits = |&shared: &usize| {
            (heads / kv_heads).is_multiple_of(shared)
                && shared * partial_bytes < SHARED_BYTES
                && batch * queries * heads / shared * most_blocks >= 2 * gpu.multiprocessors
        };
        let shared = (2..=MAX_HEADS).rev().find(fits).unwrap_or(1);
        let blocks = (2 * gpu.multiprocessors / (batch * queries * heads / shared)).clamp(1, most_blocks);
        let cluster = if gpu.has_clusters() { 1 << blocks.min(GpuSpec::MAX_CLUSTER).ilog2() } else { 1 };
        Self { heads: shared, cluster, clusters: if bytes / cluster > 2 * LAUNCH_BYTES { blocks / cluster } else { 1 } }
    }
}

pub(super) fn lower(CachedAttention(op): &CachedAttention, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let (attention, AttentionArgs { q, k, v, mask, spans, .. }) =
        describe(op, &node.operands[CachedAttention::OWN_OPERANDS..], node);
    let [new_k, new_v] = [0, 1].map(|i| heads_of(node, strides::heads(node.dag, node.operands[i]), false));
    let starts = strides::axes::<1>(node.dag, node.operands[2]);
    let split = node.machine.gpu().map_or(KeySplit::NONE, |gpu| KeySplit::choose(&attention, gpu));
    let AttentionKernel { dtype, batch, heads, queries, value_size, .. } = attention;
    let kernel = CachedAttentionKernel {
        attention,
        new_rows: node.operand(0).shape[1],
        new_k: new_k.0,
        new_v: new_v.0,
        starts: starts.layout[0],
        split,
        only_joins: false,
    };
    let args = CachedAttentionArgs {
        q,
        k,
        v,
        new_k: new_k.1,
        new_v: new_v.1,
        starts: node.elements(starts.node, &starts.elements, false),
        mask,
        spans,
        partial: Arg::Absent,
        result: node.written(node.id),
    };
    if split.clusters == 1 {
        return vec![node.launch(kernel, args)];
    }
    let bytes = batch * queries * heads * split.clusters * (value_size + 2) * dtype.wide().size();
    let first = CachedAttentionArgs { partial: node.scratch(0..bytes, true), result: Arg::Absent, ..args.clone() };
    let second = CachedAttentionArgs { partial: node.scratch(0..bytes, false), ..args };
    let op_cost = crate::graph::Cost { bytes: (bytes + second.result.bytes()) as u128, flops: 0 };
    let joining = node.launch(CachedAttentionKernel { only_joins: true, ..kernel.clone() }, second);
    vec![node.launch(kernel, first), Launch { op_cost, ..joining }]
}

impl OpKernel for CachedAttentionKernel {
    fn kind(&self) -> &'static str {
        "cached_attention"
    }

    fn details(&self) -> String {
        self.attention.details() + &super::flags([(self.only_joins, "joining its splits")])
    }

    fn why_unfused(&self) -> &'static str {
        self.attention.why_unfused()
    }
}
