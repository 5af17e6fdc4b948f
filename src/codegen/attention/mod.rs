//! Fused attention, which never stores its scores.
//!
//! A kernel is a list of constants followed by the `.cuh` files of this folder. `passes.cuh` holds the algorithm, in
//! terms of tile products that one of `fma.cuh`, `mma.cuh` and `wgmma.cuh` supplies.

mod tiling;

use std::collections::BTreeSet;
use std::ops::Range;

use self::tiling::{Engine, Tiling};
use super::product::mma;
use super::scalar::{literal, type_name};
use super::text::{Text, emit};
use super::{Source, finish_with};
use crate::base::{DType, Value};
use crate::compile::{Attend, AttendPass, Rows};

/// The arguments are q, k, v, the mask, the addresses of the seed, the draw and the threshold, the first place, the
/// statistics, the gradient of the output, delta, and two results.
const ARGS: usize = 13;

pub(super) fn generate(attend: &Attend, capability: u32) -> Source {
    generate_tiled(attend, &Tiling::choose(attend, capability))
}

fn generate_tiled(attend: &Attend, tiling: &Tiling) -> Source {
    let mut text = Text::default();
    emit!(text, "namespace fused_attention {{");
    describe_problem(&mut text, attend, tiling.engine);
    describe_tiling(&mut text, attend, tiling);
    emit!(text, "{}", include_str!("tiles.cuh"));
    describe_tensors(&mut text, attend);
    define_products(&mut text, attend, tiling);
    emit!(text, "{}", include_str!("scores.cuh"));
    emit!(text, "{}", include_str!("passes.cuh"));
    emit!(text, "}}  // namespace fused_attention");

    let [first, second] = attend.results.map(|result| result.is_some());
    // Whether the sums of both of a key's gradients would overflow the registers.
    let crowded = attend.dtype == DType::F64 && attend.key_size + attend.value_size > 128;
    let (name, calls) = match attend.pass {
        AttendPass::Forward => ("attention", vec![format!("forward<{first}, {}>", attend.statistics)]),
        AttendPass::Queries => ("attention_dq", vec![format!("queries<{first}>")]),
        AttendPass::Keys if first && second && crowded => {
            ("attention_dkv", vec!["keys<true, false>".to_owned(), "keys<false, true>".to_owned()])
        }
        AttendPass::Keys => ("attention_dkv", vec![format!("keys<{first}, {second}>")]),
    };
    let launch = [tiling.blocks(attend), 32 * tiling.warps];
    let source = finish_with(text, name.to_owned(), ARGS, launch, tiling.resident, |text| {
        emit!(text, "follow();");
        for (index, call) in calls.iter().enumerate() {
            if index > 0 {
                emit!(text, "__syncthreads();");
            }
            emit!(text, "fused_attention::{call}(args.at);");
        }
    });
    Source { shared: tiling.shared_bytes(attend), specific: tiling.engine == Engine::Wgmma, ..source }
}

fn describe_problem(text: &mut Text, attend: &Attend, engine: Engine) {
    let &Attend { dtype, batch, heads, kv_heads, queries, keys, causal, mask, dropout, .. } = attend;
    let scale = attend.scale.float();
    let additive = mask.is_some_and(|mask| mask.additive);
    let accurate = engine == Engine::Fma;
    let folded = !accurate && !additive && (1e-30..1e30).contains(&scale);
    let index = if queries.saturating_mul(heads / kv_heads).max(keys) < 1 << 30 { "int" } else { "i64" };
    let [per_batch, per_head, per_query, per_key] = mask.map_or([0; 4], |mask| mask.strides);
    emit!(text, "typedef {} T;", type_name(dtype));
    emit!(text, "typedef {} W;", type_name(dtype.wide()));
    emit!(text, "typedef {} Mask;", if additive { "W" } else { "u8" });
    emit!(text, "typedef {index} Index;");
    emit!(text, "constexpr u32 BATCH = {batch}, HEADS = {heads}, KV_HEADS = {kv_heads};");
    emit!(text, "constexpr Index QUERIES = {queries}, KEYS = {keys};");
    // A scale beyond the range of W has no literal that is a constant.
    let largest = if dtype == DType::F64 { f64::MAX } else { f32::MAX.into() };
    emit!(text, "constexpr W SCALE = {};", literal(Value::Float(scale.clamp(-largest, largest)), dtype.wide()));
    emit!(text, "constexpr bool BF16 = {}, ACCURATE = {accurate}, FOLDED = {folded};", dtype == DType::BF16);
    emit!(text, "constexpr bool CAUSAL = {causal}, DROPOUT = {dropout};");
    emit!(text, "constexpr bool MASKED = {}, ADDITIVE = {additive};", mask.is_some());
    emit!(text, "constexpr u64 MASK_STRIDES[] = {{{per_batch}, {per_head}, {per_query}, {per_key}}};");
}

fn describe_tiling(text: &mut Text, attend: &Attend, tiling: &Tiling) {
    let Tiling { engine, warps, step, prefetch, held, .. } = *tiling;
    emit!(text, "typedef {} Stored;", type_name(tiling.stored(attend)));
    emit!(text, "constexpr u32 WARPS = {warps}, STEP = {step}, TOGETHER = {};", tiling.heads_together(attend));
    emit!(text, "constexpr u32 GRAIN = {}, SHARED_BYTES = {};", tiling.grain(attend), tiling.shared_bytes(attend));
    emit!(text, "constexpr bool PREFETCH = {prefetch}, HELD = {held}, WGMMA = {};", engine == Engine::Wgmma);
}

/// Names every tensor of every pass. One that this pass lacks is never touched.
fn describe_tensors(text: &mut Text, attend: &Attend) {
    let &Attend { batch, heads, kv_heads, queries, keys, key_size, value_size, results, .. } = attend;
    let by_query = [batch, queries, heads];
    let by_key = [batch, keys, kv_heads];
    let tensors = [
        ("Q", 0, Some(attend.q), by_query, key_size),
        ("K", 1, Some(attend.k), by_key, key_size),
        ("V", 2, Some(attend.v), by_key, value_size),
        ("DOut", 9, attend.gradient, by_query, value_size),
        ("Out", 11, results[0], by_query, value_size),
        ("DQuery", 11, results[0], by_query, key_size),
        ("DKey", 11, results[0], by_key, key_size),
        ("DValue", 12, results[1], by_key, value_size),
    ];
    let is_whole = |elements: usize| (elements * attend.dtype.size()).is_multiple_of(16);
    for (name, slot, rows, lengths, size) in tensors {
        let Rows { strides, aligned } = rows.unwrap_or(Rows { strides: [0; 3], aligned: false });
        let chunked = aligned && is_whole(size) && (0..3).all(|axis| lengths[axis] == 1 || is_whole(strides[axis]));
        let length = lengths[1];
        let [per_batch, per_row, per_head] = strides;
        emit!(text, "typedef Tensor<{slot}, {length}, {size}, {per_batch}, {per_row}, {per_head}, {chunked}> {name};");
    }
}

fn define_products(text: &mut Text, attend: &Attend, tiling: &Tiling) {
    let element = &attend.dtype.to_string();
    match tiling.engine {
        Engine::Fma => emit!(text, "{}", include_str!("fma.cuh")),
        Engine::Mma => {
            emit!(text, "#define MMA \"{}\"", mma(attend.dtype));
            emit!(text, "{}", include_str!("fragments.cuh"));
            emit!(text, "{}", include_str!("mma.cuh"));
        }
        Engine::Wgmma => {
            emit!(text, "{}", include_str!("fragments.cuh"));
            for width in BTreeSet::from(tiling.widths(attend)) {
                define_wgmma(text, element, width, true);
            }
            define_wgmma(text, element, tiling.step, false);
            emit!(text, "{}", include_str!("wgmma.cuh"));
        }
    }
}

/// Defines `wgmma` for sums of `width` columns. With `mixes` it multiplies a fragment by a tile, and otherwise a tile
/// by the transpose of another. Inline assembly names each register, so a template cannot do this.
fn define_wgmma(text: &mut Text, element: &str, width: usize, mixes: bool) {
    let list = |range: Range<usize>, item: fn(usize) -> String| range.map(item).collect::<Vec<_>>().join(", ");
    let places = |range| list(range, |place| format!("%{place}"));
    let sums = width / 2;
    let right = sums;
    let add = sums + 1;
    let left = sums + 2;
    let (left_type, left_places, left_inputs, layouts) = if mixes {
        ("Fragment", format!("{{{}}}", places(left..left + 4)), list(0..4, |i| format!(r#""r"(left.at[{i}])"#)), "1")
    } else {
        ("u64", format!("%{left}"), r#""l"(left)"#.to_owned(), "0, 0")
    };
    text.block(format_args!("INLINE void wgmma(Strip<{width}>& sums, {left_type} left, u64 right, u32 add)"), |text| {
        emit!(text, r#"asm volatile("{{ .reg .pred add; setp.ne.u32 add, %{add}, 0; ""#);
        emit!(text, r#"  "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{element}.{element} ""#);
        emit!(text, r#"  "{{{}}}, {left_places}, %{right}, add, 1, 1, {layouts}; }}""#, places(0..sums));
        emit!(text, "  : {}", list(0..sums, |e| format!(r#""+f"(sums.at[{e}])"#)));
        emit!(text, r#"  : "l"(right), "r"(add), {left_inputs} : "memory");"#);
    });
}
