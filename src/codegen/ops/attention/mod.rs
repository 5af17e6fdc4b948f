//! Fused attention, which never stores its scores.
//!
//! A kernel is a list of constants followed by the `.cuh` files of this folder. `passes.cuh` holds the algorithm, in
//! terms of tile matmuls that one of `fma.cuh`, `mma.cuh` and `wgmma.cuh` supplies.

mod cached;
mod tiling;

use std::collections::BTreeSet;

pub(super) use self::cached::cached;
use self::tiling::{AttentionTiling, Instructions};
use crate::base::{DType, Value};
use crate::codegen::cpp::{Cpp, CppType};
use crate::codegen::entry::{EntryPoint, KernelSource};
use crate::codegen::mma;
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{AttentionKernel, AttentionPass, GpuSpec, HeadsLayout, TakesArgs};

pub(super) fn generate(kernel: &AttentionKernel, gpu: GpuSpec) -> KernelSource {
    let tiling = &AttentionTiling::choose(kernel, gpu);
    let mut entry = EntryPoint::named(kernel.signature());
    entry.min_resident_blocks = Some(tiling.resident_blocks);
    entry.shared_bytes = tiling.shared_bytes(kernel);
    let code = &mut entry.code;
    emit!(code, "namespace fused_attention {{");
    describe_problem(code, kernel, tiling.instructions);
    describe_tiling(code, kernel, tiling);
    code.include(include_str!("tiles.cuh"));
    describe_tensors(code, kernel);
    define_matmuls(code, kernel, tiling);
    code.include(include_str!("spans.cuh"));
    code.include(include_str!("scores.cuh"));
    code.include(include_str!("blocks.cuh"));
    code.include(include_str!("passes.cuh"));
    emit!(code, "}}  // namespace fused_attention");

    let [out, dk, dv] = kernel.results.map(|result| result.is_some());
    let (name, call) = match kernel.pass {
        AttentionPass::Forward => ("attention", format!("forward<{out}, {}>", kernel.statistics)),
        AttentionPass::Queries => ("attention_dq", "query_gradient".to_owned()),
        AttentionPass::Keys => ("attention_dkv", format!("key_gradients<{dk}, {dv}>")),
        AttentionPass::Both => ("attention_dqkv", format!("all_gradients<{dk}, {dv}>")),
        AttentionPass::Mask { items } => ("attention_dmask", format!("mask_gradient<{items}>")),
    };
    let grid = [tiling.blocks(kernel), 32 * tiling.warps];
    let source = entry.finish(name, grid, |code| emit!(code, "fused_attention::{call}(params.args);"));
    KernelSource { is_arch_specific: tiling.instructions == Instructions::Wgmma, ..source }
}

fn describe_problem(code: &mut CodeWriter, kernel: &AttentionKernel, instructions: Instructions) {
    let &AttentionKernel { dtype, batch, heads, kv_heads, queries, keys, causal, mask, dropout, .. } = kernel;
    let scale = kernel.scale.float();
    let additive = mask.is_some_and(|mask| mask.additive);
    let accurate = instructions == Instructions::Fma;
    let folded = !accurate && !additive && (1e-30..1e30).contains(&scale);
    let index = if queries.saturating_mul(heads / kv_heads).max(keys) < 1 << 30 { "int" } else { "i64" };
    let [per_batch, per_head, per_query, per_key] = mask.map_or([0; 4], |mask| mask.strides);
    emit!(code, "typedef {} T;", CppType::from(dtype));
    emit!(code, "typedef {} W;", CppType::from(dtype.wide()));
    emit!(code, "typedef {} Mask;", if additive { "W" } else { "u8" });
    emit!(code, "typedef {index} Index;");
    emit!(code, "constexpr u32 BATCH = {batch}, HEADS = {heads}, KV_HEADS = {kv_heads};");
    emit!(code, "constexpr Index QUERIES = {queries}, KEYS = {keys};");
    // A scale beyond the range of W has no literal that is a constant.
    let largest = if dtype == DType::F64 { f64::MAX } else { f32::MAX.into() };
    emit!(code, "constexpr W SCALE = {};", Cpp::literal(Value::Float(scale.clamp(-largest, largest)), dtype.wide()));
    emit!(code, "constexpr bool BF16 = {}, ACCURATE = {accurate}, FOLDED = {folded};", dtype == DType::BF16);
    emit!(code, "constexpr bool CAUSAL = {causal}, DROPOUT = {dropout};");
    emit!(code, "constexpr bool MASKED = {}, ADDITIVE = {additive};", mask.is_some());
    emit!(code, "constexpr u64 MASK_STRIDES[] = {{{per_batch}, {per_head}, {per_query}, {per_key}}};");
    let [per_batch, per_row, per_number] = kernel.spans.unwrap_or_default();
    emit!(code, "constexpr bool SPANNED = {};", kernel.spans.is_some());
    emit!(
        code,
        "constexpr u64 SPANS_PER_BATCH = {per_batch}, SPANS_PER_ROW = {per_row}, SPANS_PER_NUMBER = {per_number};"
    );
}

fn describe_tiling(code: &mut CodeWriter, kernel: &AttentionKernel, tiling: &AttentionTiling) {
    let AttentionTiling { instructions, warps, step, prefetch, held, .. } = *tiling;
    emit!(code, "typedef {} Stored;", CppType::from(tiling.stored(kernel)));
    emit!(code, "constexpr u32 WARPS = {warps}, STEP = {step}, INTERLEAVED = {};", tiling.interleaved_heads);
    emit!(
        code,
        "constexpr u32 ROW_MULTIPLE = {}, SHARED_BYTES = {};",
        tiling.row_multiple(kernel),
        tiling.shared_bytes(kernel)
    );
    emit!(
        code,
        "constexpr bool PREFETCH = {prefetch}, HELD = {held}, WGMMA = {};",
        instructions == Instructions::Wgmma
    );
}

/// Names every tensor of every pass. One that this pass lacks is never touched.
fn describe_tensors(code: &mut CodeWriter, kernel: &AttentionKernel) {
    let &AttentionKernel { batch, heads, kv_heads, queries, keys, key_size, value_size, results, .. } = kernel;
    let by_query = [batch, queries, heads];
    let by_key = [batch, keys, kv_heads];
    let tensors = [
        ("Q", "q", Some(kernel.q), by_query, key_size),
        ("K", "k", Some(kernel.k), by_key, key_size),
        ("V", "v", Some(kernel.v), by_key, value_size),
        ("DOut", "output_gradient", kernel.output_gradient, by_query, value_size),
        ("Out", "result", results[0], by_query, value_size),
        ("DQuery", "result", results[0], by_query, key_size),
        ("DKey", "key_gradient", results[1], by_key, key_size),
        ("DValue", "value_gradient", results[2], by_key, value_size),
    ];
    let is_whole = |elements: usize| (elements * kernel.dtype.size()).is_multiple_of(16);
    for (name, field, rows, lengths, size) in tensors {
        let HeadsLayout { strides, aligned } = rows.unwrap_or(HeadsLayout { strides: [0; 3], aligned: false });
        let chunked = aligned && is_whole(size) && (0..3).all(|axis| lengths[axis] == 1 || is_whole(strides[axis]));
        let length = lengths[1];
        let [per_batch, per_row, per_head] = strides;
        let layout = format!("{length}, {size}, {per_batch}, {per_row}, {per_head}, {chunked}");
        emit!(code, "typedef Tensor<&AttentionArgs::{field}, {layout}> {name};");
    }
    let [dq, dk, dv] = kernel.sums;
    emit!(code, "constexpr bool SUMS_DQ = {dq}, SUMS_DK = {dk}, SUMS_DV = {dv};");
    emit!(code, "constexpr u32 SUMMED_ROWS = {};", AttentionKernel::SUMMED_ROWS);
}

fn define_matmuls(code: &mut CodeWriter, kernel: &AttentionKernel, tiling: &AttentionTiling) {
    match tiling.instructions {
        Instructions::Fma => code.include(include_str!("fma.cuh")),
        Instructions::Mma => {
            emit!(code, "#define MMA \"{}\"", mma::instruction(kernel.dtype));
            code.include(include_str!("fragments.cuh"));
            code.include(include_str!("mma.cuh"));
        }
        Instructions::Wgmma => {
            code.include(include_str!("fragments.cuh"));
            for width in BTreeSet::from(tiling.widths(kernel)) {
                mma::define_wgmma(code, kernel.dtype, width, None, true);
            }
            mma::define_wgmma(code, kernel.dtype, tiling.step, Some(false), false);
            code.include(include_str!("wgmma.cuh"));
        }
    }
}
