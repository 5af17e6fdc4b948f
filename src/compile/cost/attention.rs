//! Which form of attention is faster.

use super::device::H100;
use super::time::LIBRARY_NS;
use crate::base::DType;
use crate::compile::Machine;
use crate::graph::Cost;

/// The queries and the keys of a GPU's tile, about.
const TILE_SIDE: usize = 64;
/// What a tile takes of a multiprocessor in one of the three passes, on an H100 in 16 bits with heads of 64.
const TILE_NS: usize = 600;
/// How often the composed form writes or reads a tensor of the scores' size.
const PASSES_OVER_SCORES: usize = 11;

#[derive(Clone, Copy)]
pub(in crate::compile) struct AttentionSizes {
    pub batch: usize,
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub key_size: usize,
    pub value_size: usize,
}

/// Whether spans can save rows of this length more than they cost. Before its first tile, a block waits for its spans about as
/// long as a tile takes, so it needs two more that it may skip.
pub(in crate::compile) fn spans_pay(len: usize) -> bool {
    len > 2 * TILE_SIDE
}

/// Whether so few queries do better to read a cache one by one than to wait for a copy of it and then fill part of a tile.
pub(in crate::compile) fn reads_cache_in_place(queries: usize) -> bool {
    queries <= TILE_SIDE / 4
}

impl Machine {
    /// Whether fused attention is faster than matmuls and a softmax that store the scores, forward and backward.
    pub(in crate::compile) fn fuses_attention(self, sizes: AttentionSizes, dtype: DType, tf32: bool) -> bool {
        let AttentionSizes { batch, heads, queries, keys, key_size, value_size } = sizes;
        let Some(gpu) = self.gpu() else { return true };
        let width = key_size.next_multiple_of(32) + value_size.next_multiple_of(32);
        let without_wgmma = if dtype.size() == 2 && gpu.has_wgmma() { 1 } else { 2 };
        let rate = gpu.gemm_rate(dtype, tf32);
        let tile_ns = gpu.at_clock(TILE_NS) * width.max(128) / 128 * without_wgmma * H100.rates.half / rate;
        // A block owns a tile's rows, and loops over the other side. Alone on a multiprocessor, it leaves half of it idle.
        let pass_ns = |owned: usize, other: usize| {
            let blocks = batch * heads * owned.div_ceil(TILE_SIDE);
            blocks.div_ceil(gpu.multiprocessors).max(2) * other.div_ceil(TILE_SIDE) * tile_ns
        };
        let scores = (batch * heads * queries * keys) as u128;
        let rows = (batch * heads * (queries + keys) * (key_size + value_size)) as u128;
        let bytes = (PASSES_OVER_SCORES as u128 * scores + 2 * rows) * dtype.size() as u128;
        let flops = 6 * scores * (key_size + value_size) as u128;
        let composed_ns = 4 * gpu.at_clock(LIBRARY_NS)
            + gpu.roofline_ns(Cost { bytes, flops: 0 }, None)
            + gpu.roofline_ns(Cost { bytes: 0, flops }, Some((dtype, tf32)));
        2 * pass_ns(queries, keys) + pass_ns(keys, queries) <= composed_ns
    }
}
