//! Generated convolutions. Those in NCHW instantiate a template from `direct.cuh` or `implicit_gemm.cuh`.

mod channels_last;

use super::THREADS;
use crate::base::{DType, shape};
use crate::codegen::cpp::{Cpp, CppType};
use crate::codegen::entry::{EntryPoint, KernelSource};
use crate::codegen::mma;
use crate::codegen::writer::emit;
use crate::compile::{ConvKernel, ConvMethod, ConvTile, GpuSpec, SumSplits, TakesArgs};
use crate::graph::{ConvLayout, ConvPart};

/// The kernel for `conv`, unless cuDNN does it.
pub(super) fn generate(conv: &ConvKernel, gpu: GpuSpec) -> Option<KernelSource> {
    match conv.method {
        ConvMethod::Library => None,
        ConvMethod::Direct => Some(direct_conv(conv)),
        ConvMethod::Mma(tile) => Some(implicit_gemm(conv, tile)),
        ConvMethod::Im2col(tiling) => Some(channels_last::im2col(conv, tiling, gpu)),
        ConvMethod::Depthwise(tiling) => Some(channels_last::depthwise(conv, tiling)),
    }
}

/// Constants of the templates' `P`, as `NAME = 1, OTHER = 2`.
fn constants(names: &[&str], values: &[usize], suffix: &str) -> String {
    assert_eq!(names.len(), values.len(), "each constant has a name");
    Vec::from_iter(names.iter().zip(values).map(|(name, value)| format!("{name} = {value}{suffix}"))).join(", ")
}

fn largest_divisor(of: usize, max: usize) -> usize {
    (1..=max).rfind(|&divisor| of.is_multiple_of(divisor)).unwrap_or(1)
}

/// A direct convolution. It can do any, so it also stands in where cuDNN has no repeatable algorithm.
pub(crate) fn direct_conv(conv: &ConvKernel) -> KernelSource {
    let ConvKernel { op, dtype, input, weight, output, splits, .. } = *conv;
    let group_filters = weight[0] / op.groups;
    let window = weight[2] * weight[3];
    let [inputs, weights, outputs] = [input, weight, output].map(|sizes| shape::count(&sizes));
    // `block` is the number of results of one thread, or for the weight gradient of one block.
    let (template, block, blocks) = match op.part {
        ConvPart::Input => ("input", 1, inputs.div_ceil(THREADS)),
        ConvPart::Weight => {
            let block = largest_divisor(window, 32);
            ("weight", block, splits * weights / block)
        }
        ConvPart::Output => {
            let block = largest_divisor(group_filters, 8);
            ("output", block, (outputs / block).div_ceil(THREADS))
        }
    };
    let largest_index = inputs.max(weights).max(outputs) + 2 * op.padding[0].max(op.padding[1]) + THREADS;
    let index_type = if largest_index > i32::MAX as usize { CppType::U64 } else { CppType::U32 };

    let mut entry = EntryPoint::named(conv.signature()).include(include_str!("direct.cuh"));
    let code = &mut entry.code;
    emit!(code, "struct P {{");
    emit!(code, "  typedef {} T;", CppType::from(dtype));
    emit!(code, "  typedef {} Wide;", CppType::from(dtype.wide()));
    emit!(code, "  typedef {index_type} Index;");
    for (names, values) in [
        (&["N", "G", "C", "F"][..], &[input[0], op.groups, weight[1], group_filters][..]),
        (&["H", "W", "KH", "KW", "OH", "OW"], &[&input[2..], &weight[2..], &output[2..]].concat()),
        (&["SY", "SX", "PY", "PX", "DY", "DX"], &[op.stride, op.padding, op.dilation].concat()),
        (&["SPLITS", "BLOCK", "CHANNELS_LAST"], &[splits, block, (op.layout == ConvLayout::ChannelsLast).into()]),
    ] {
        emit!(code, "  static constexpr Index {};", constants(names, values, ""));
    }
    emit!(
        code,
        "  static constexpr int UNROLL = {};",
        if conv.depth() <= 32 { 32 } else { largest_divisor(window, 9) }
    );
    emit!(code, "  INLINE Wide load(T x) {{ return {}; }}", Cpp::atom("x", dtype).widened());
    emit!(code, "  INLINE T store(Wide x) {{ return {}; }}\n}};", Cpp::atom("x", dtype.wide()).narrowed(dtype));
    entry.finish(&format!("conv_{template}"), [blocks, THREADS], |code| {
        emit!(code, "direct::{template}<P>(params.args);")
    })
}

fn implicit_gemm(conv: &ConvKernel, tile: ConvTile) -> KernelSource {
    let ConvKernel { op, weight, splits, .. } = *conv;
    let [source, target] = conv.images();
    // The data gradient is a convolution with flipped filters. Its padding may be negative, and wraps as positions do.
    let is_flipped = op.part == ConvPart::Input;
    let padding = [0, 1].map(|axis| {
        let span = (weight[2 + axis] - 1) * op.dilation[axis];
        (if is_flipped { span.wrapping_sub(op.padding[axis]) } else { op.padding[axis] }) as u32 as usize
    });
    let mut entry = EntryPoint::named(conv.signature()).include(include_str!("implicit_gemm.cuh"));
    entry.min_resident_blocks = Some(2);
    entry.shared_bytes = tile.shared_bytes(conv);
    let code = &mut entry.code;
    emit!(code, "struct P {{");
    for (names, values) in [
        (&["N", "C", "H", "W"][..], &source[..]),
        (&["F", "OH", "OW", "KH", "KW"], &[&target[1..], &weight[2..]].concat()),
        (&["SY", "SX", "PY", "PX", "DY", "DX"], &[op.stride, padding, op.dilation].concat()),
        (&["SPLITS", "ROWS", "CHANNELS", "FLIPPED"], &[splits, tile.rows, tile.channels, is_flipped.into()]),
    ] {
        emit!(code, "  static constexpr u32 {};", constants(names, values, "u"));
    }
    mma::define(code, DType::F32);
    emit!(code, "}};");
    let (template, tiles) = match op.part {
        ConvPart::Weight => ("weight", splits * source[1].div_ceil(tile.channels)),
        ConvPart::Input | ConvPart::Output => ("output", source[0] * target[2].div_ceil(tile.rows)),
    };
    let name = format!("conv_{}_implicit_gemm", if is_flipped { "input" } else { template });
    let grid = [tiles * target[1].div_ceil(ConvTile::FILTERS), THREADS];
    entry.finish(&name, grid, |code| emit!(code, "implicit_gemm::{template}<P>(params.args);"))
}

/// A block adds up 32 vectors. Its warps take the splits in turn, and then combine their sums.
pub(super) fn sum_splits(kernel: &SumSplits, gpu: GpuSpec) -> KernelSource {
    let SumSplits { dtype, splits, count } = *kernel;
    let fills_gpu = count >= 4 * 32 * 2 * gpu.blocks_to_fill();
    let width = if fills_gpu && count.is_multiple_of(4) && dtype != DType::F64 { 4 } else { 1 };
    let vectors = count / width;
    let sum = Cpp::atom("sum.at[j]", dtype.wide());
    let wide = format!("Vec<{}, {width}>", sum.ty());
    let narrow = format!("Vec<{}, {width}>", CppType::from(dtype));
    let warps = (THREADS / 32).min(splits.div_ceil(width));
    EntryPoint::named(kernel.signature()).finish("sum_splits", [vectors.div_ceil(32), 32 * warps], |code| {
        emit!(
            code,
            "const u64 warp = threadIdx.x / 32, lane = threadIdx.x % 32, vector = (u64)blockIdx.x * 32 + lane;"
        );
        emit!(code, "{wide} sum = {{}};");
        emit!(code, "const auto add = [&]({wide} terms) {{ EACH(j, {width}) {sum} += terms.at[j]; }};");
        emit!(code, "#pragma unroll {}", 16 / width);
        code.block(format_args!("for (u64 split = warp; split < {splits}; split += {warps})"), |code| {
            let position = format!("split * {vectors} + (vector < {vectors} ? vector : 0)");
            emit!(code, "add(params.args.partial_sums.as<{wide}>()[{position}]);");
        });
        emit!(code, "__shared__ {wide} partial[{warps}][32];");
        emit!(code, "partial[warp][lane] = sum;");
        emit!(code, "__syncthreads();");
        emit!(code, "if (warp > 0 || vector >= {vectors}) return;");
        emit!(code, "for (u32 other = 1; other < {warps}; ++other) add(partial[other][lane]);");
        emit!(code, "{narrow} result;");
        emit!(code, "EACH(j, {width}) result.at[j] = {};", sum.narrowed(dtype));
        emit!(code, "params.args.result.as<{narrow}>()[vector] = result;");
    })
}
