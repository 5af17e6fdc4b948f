//! Attention of a few queries over a cache, which instantiates `cached.cuh`.

use super::describe_problem;
use super::tiling::Instructions;
use crate::codegen::cpp::Cpp;
use crate::codegen::entry::{EntryPoint, KernelSource};
use crate::codegen::writer::emit;
use crate::compile::{AttentionKernel, CachedAttentionKernel, HeadsLayout, KeySplit, TakesArgs, VECTOR_BYTES};

/// The elements of a row that a thread takes, as in `cached.cuh`.
const VECTOR: usize = 8;

pub(in crate::codegen::ops) fn cached(kernel: &CachedAttentionKernel) -> KernelSource {
    let &CachedAttentionKernel { ref attention, new_rows, new_k, new_v, starts, split, only_joins } = kernel;
    let &AttentionKernel { dtype, batch, heads, queries, key_size, value_size, q, k, v, .. } = attention;
    let KeySplit { heads: shared, cluster, clusters } = split;
    let lanes = key_size.max(value_size).div_ceil(VECTOR).next_power_of_two();
    let mut entry = EntryPoint::named(kernel.signature());
    entry.cluster = if only_joins { 1 } else { cluster };
    let code = &mut entry.code;
    emit!(code, "namespace op {{");
    describe_problem(code, attention, Instructions::Fma);
    emit!(code, "constexpr u32 VALUE_SIZE = {value_size}, NEW_ROWS = {new_rows}, STARTS_PER_BATCH = {starts};");
    emit!(code, "constexpr u32 WARPS = {}, LANES = {lanes}, SHARED_HEADS = {shared};", KeySplit::WARPS);
    emit!(code, "constexpr u32 CLUSTER = {cluster}, CLUSTERS = {clusters};");
    emit!(code, "INLINE W widen(T x) {{ return {}; }}", Cpp::atom("x", dtype).widened());
    emit!(code, "INLINE T narrow(W x) {{ return {}; }}", Cpp::atom("x", dtype.wide()).narrowed(dtype));
    let tensors = [
        ("q", q, key_size),
        ("k", k, key_size),
        ("v", v, value_size),
        ("new_k", new_k, key_size),
        ("new_v", new_v, value_size),
    ];
    for (name, HeadsLayout { strides: [per_batch, per_row, per_head], .. }, _) in tensors {
        emit!(code, "INLINE const T* {name}_at(const CachedAttentionArgs& args, u64 batch, u64 row, u64 head) {{");
        emit!(code, "  return args.{name}.as<T>() + batch * {per_batch} + row * {per_row} + head * {per_head};\n}}");
    }
    let is_aligned = tensors.iter().all(|(_, HeadsLayout { strides, aligned }, size)| {
        *aligned
            && size.is_multiple_of(VECTOR)
            && strides.iter().all(|stride| (stride * dtype.size()).is_multiple_of(VECTOR_BYTES))
    });
    emit!(code, "constexpr u32 KEY_SIZE = {key_size};\nconstexpr bool ALIGNED = {is_aligned};");
    code.include(include_str!("cached.cuh"));
    emit!(code, "}}  // namespace op");
    let rows = batch * queries * heads;
    let (name, blocks) =
        if only_joins { ("join_splits", rows) } else { ("cached_attention", rows / shared * cluster * clusters) };
    entry.finish_without_wait(name, [blocks, 32 * KeySplit::WARPS], |code| emit!(code, "op::{name}(params.args);"))
}
