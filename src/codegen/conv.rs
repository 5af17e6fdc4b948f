//! Generated convolutions. Each instantiates a template from `conv.cuh` or `bands.cuh`.

use super::scalar::{narrow, type_name, widen};
use super::text::{Text, emit};
use super::{Source, finish, finish_with, product};
use crate::base::{DType, shape};
use crate::compile::{Bands, Convolution};
use crate::graph::ConvPart;

const TEMPLATES: &str = include_str!("conv.cuh");
/// It matches both templates.
const THREADS: usize = 256;

pub(crate) fn direct_conv(conv: &Convolution) -> Source {
    let Convolution { op, dtype, input, weight, output, parts, .. } = *conv;
    let filters = weight[0] / op.groups;
    let taps = weight[2] * weight[3];
    let counts = [input, weight, output].map(|sizes| shape::count(&sizes));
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

pub(super) fn in_bands(conv: &Convolution, bands: Bands) -> Source {
    let Convolution { op, weight, parts, .. } = *conv;
    let [source, result] = conv.images();
    let turned = op.part == ConvPart::Input;
    // That of the input's gradient may be negative, and wraps as the positions do.
    let padding = [0, 1].map(|axis| {
        let span = (weight[2 + axis] - 1) * op.dilation[axis];
        (if turned { span.wrapping_sub(op.padding[axis]) } else { op.padding[axis] }) as u32 as usize
    });
    let names = ["N", "C", "H", "W", "F", "OH", "OW", "KH", "KW", "SY", "SX", "PY", "PX", "DY", "DX"];
    let sizes = [&source[..], &result[1..], &weight[2..], &op.stride, &padding, &op.dilation].concat();
    let own = [("PARTS", parts), ("ROWS", bands.rows), ("CHUNK", bands.chunk), ("TURNED", turned.into())];
    let sizes: Vec<_> =
        names.into_iter().zip(sizes).chain(own).map(|(name, size)| format!("{name} = {size}u")).collect();
    let mut text = Text::default();
    emit!(text, "{}", include_str!("bands.cuh"));
    emit!(text, "struct P {{\n  static constexpr u32 {};", sizes.join(", "));
    product::define_mma(&mut text, DType::F32);
    emit!(text, "}};");
    let (template, blocks) = match op.part {
        ConvPart::Weight => ("weight", parts * source[1].div_ceil(bands.chunk)),
        _ => ("output", source[0] * result[2].div_ceil(bands.rows)),
    };
    let grid = [blocks * result[1].div_ceil(Bands::FILTERS), THREADS];
    let name = format!("conv_{}_in_bands", if turned { "input" } else { template });
    let source = finish_with(text, name, 4, grid, 2, |text| emit!(text, "follow();\n  bands::{template}<P>(args.at);"));
    Source { shared: bands.shared_bytes(conv), ..source }
}

/// The warps of a block take turns at the parts of 32 elements.
pub(super) fn sum_parts(dtype: DType, parts: usize, count: usize) -> Source {
    finish(Text::default(), "sum_parts".to_owned(), 2, [count.div_ceil(32), THREADS], |text| {
        let wide = type_name(dtype.wide());
        let warps = THREADS / 32;
        emit!(
            text,
            "const u64 warp = threadIdx.x / 32, lane = threadIdx.x % 32, element = (u64)blockIdx.x * 32 + lane;"
        );
        emit!(text, "{wide} sum = 0;");
        emit!(text, "#pragma unroll 16");
        text.block(format_args!("for (u64 part = warp; part < {parts}; part += {warps})"), |text| {
            emit!(text, "sum += ((const {wide}*)args.at[0])[part * {count} + (element < {count} ? element : 0)];");
        });
        emit!(text, "__shared__ {wide} shares[{warps}][32];");
        emit!(text, "shares[warp][lane] = sum;");
        emit!(text, "__syncthreads();");
        emit!(text, "if (warp > 0 || element >= {count}) return;");
        emit!(text, "for (u32 other = 1; other < {warps}; ++other) sum += shares[other][lane];");
        emit!(text, "(({}*)args.at[1])[element] = {};", type_name(dtype), narrow(dtype, "sum"));
    })
}
