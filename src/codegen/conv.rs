//! Direct convolutions. Each instantiates a template from `conv.cuh`.

use super::scalar::{narrow, type_name, widen};
use super::text::{Text, emit};
use super::{Source, finish};
use crate::base::{DType, shape};
use crate::compile::Convolution;
use crate::graph::ConvPart;

const TEMPLATES: &str = include_str!("conv.cuh");
/// It matches `conv.cuh`.
const THREADS: usize = 256;

pub(crate) fn direct_conv(conv: &Convolution) -> Source {
    let Convolution { op, dtype, input, weight, output, parts, .. } = *conv;
    let (filters, taps, counts) =
        (weight[0] / op.groups, weight[2] * weight[3], [input, weight, output].map(|sizes| shape::count(&sizes)));
    let divisor = |of: usize, most: usize| (1..=most).rfind(|&block| of.is_multiple_of(block)).unwrap_or(1);
    let (template, block) = match op.part {
        ConvPart::Input => ("input", 1),
        ConvPart::Weight => ("weight", divisor(taps, 32)),
        ConvPart::Output => ("output", divisor(filters, 8)),
    };
    let blocks = match op.part {
        ConvPart::Weight => parts * counts[1] / block,
        part => (counts[part as usize] / block).div_ceil(THREADS),
    };
    let largest = counts.into_iter().max().unwrap_or(0) + 2 * op.padding[0].max(op.padding[1]) + THREADS;
    let sizes = [
        ("N", input[0]),
        ("G", op.groups),
        ("C", weight[1]),
        ("F", filters),
        ("H", input[2]),
        ("W", input[3]),
        ("KH", weight[2]),
        ("KW", weight[3]),
        ("OH", output[2]),
        ("OW", output[3]),
        ("SY", op.stride[0]),
        ("SX", op.stride[1]),
        ("PY", op.padding[0]),
        ("PX", op.padding[1]),
        ("DY", op.dilation[0]),
        ("DX", op.dilation[1]),
        ("PARTS", parts),
        ("BLOCK", block),
    ];
    let mut text = Text::default();
    emit!(text, "{TEMPLATES}");
    emit!(text, "struct P {{");
    emit!(text, "  typedef {} T;\n  typedef {} Wide;", type_name(dtype), type_name(dtype.wide()));
    emit!(text, "  typedef {} Index;", if largest > i32::MAX as usize { "u64" } else { "u32" });
    emit!(text, "  static constexpr Index {};", sizes.map(|(name, size)| format!("{name} = {size}")).join(", "));
    emit!(text, "  static constexpr int UNROLL = {};", if conv.depth() <= 32 { 32 } else { divisor(taps, 9) });
    emit!(text, "  INLINE Wide load(T x) {{ return {}; }}", widen(dtype, "x"));
    emit!(text, "  INLINE T store(Wide x) {{ return {}; }}\n}};", narrow(dtype, "x"));
    finish(text, format!("conv_{template}"), 4, [blocks, THREADS], |text| emit!(text, "conv::{template}<P>(args.at);"))
}

/// A warp adds up the parts of one element.
pub(super) fn sum_parts(dtype: DType, parts: usize, count: usize) -> Source {
    finish(Text::default(), "sum_parts".to_owned(), 2, [(32 * count).div_ceil(THREADS), THREADS], |text| {
        let wide = type_name(dtype.wide());
        emit!(text, "const u64 element = ((u64)blockIdx.x * {THREADS} + threadIdx.x) / 32;");
        emit!(text, "if (element >= {count}) return;");
        emit!(text, "{wide} sum = 0;");
        emit!(
            text,
            "for (u64 part = threadIdx.x % 32; part < {parts}; part += 32) \
             sum += ((const {wide}*)args.at[0])[part * {count} + element];"
        );
        emit!(text, "for (u32 lane = 1; lane < 32; lane *= 2) sum += __shfl_xor_sync(~0u, sum, lane);");
        emit!(
            text,
            "if (threadIdx.x % 32 == 0) (({}*)args.at[1])[element] = {};",
            type_name(dtype),
            narrow(dtype, "sum")
        );
    })
}
