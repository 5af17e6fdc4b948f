//! Convolutions in NHWC. A kernel is a list of constants followed by the files of `im2col/`, or by `depthwise.cuh`.

use super::constants;
use crate::base::DType;
use crate::codegen::cpp::{Cpp, CppType};
use crate::codegen::entry::{EntryPoint, KernelSource};
use crate::codegen::mma;
use crate::codegen::writer::emit;
use crate::compile::{ConvKernel, DepthwiseTiling, GpuSpec, Im2colTiling, TakesArgs};
use crate::graph::{Conv, ConvPart};

/// A kernel that starts with the convolution's sizes, and the name of its pass.
fn described(conv: &ConvKernel) -> (EntryPoint, &'static str) {
    let ConvKernel { op, input, weight, output, .. } = *conv;
    let pass = match op.part {
        ConvPart::Input => "input",
        ConvPart::Weight => "weight",
        ConvPart::Output => "output",
    };
    let mut entry = EntryPoint::named(conv.signature());
    emit!(entry.code, "typedef {} T;", CppType::from(conv.dtype));
    emit!(entry.code, "enum Pass {{ INPUT, WEIGHT, OUTPUT }};");
    emit!(entry.code, "constexpr Pass PASS = {};", pass.to_uppercase());
    for (names, values) in [
        (&["N", "G", "C", "F"][..], &[input[0], op.groups, weight[1], weight[0] / op.groups][..]),
        (&["H", "W", "KH", "KW", "OH", "OW"], &[&input[2..], &weight[2..], &output[2..]].concat()),
        (&["SY", "SX", "PY", "PX", "DY", "DX"], &[op.stride, op.padding, op.dilation].concat()),
    ] {
        emit!(entry.code, "constexpr u32 {};", constants(names, values, ""));
    }
    (entry, pass)
}

pub(super) fn im2col(conv: &ConvKernel, tiling: Im2colTiling, gpu: GpuSpec) -> KernelSource {
    let Im2colTiling { warpgroups, columns, stages, cluster } = tiling;
    let ConvKernel { op: Conv { part, .. }, dtype, splits, .. } = *conv;
    let (mut entry, pass) = described(conv);
    entry.cluster = cluster;
    entry.shared_bytes = tiling.shared_bytes(dtype, splits);
    entry.min_resident_blocks = Some(tiling.resident_blocks(dtype, splits, gpu));
    let code = &mut entry.code;
    let names = ["WARPGROUPS", "COLUMNS", "STAGES", "CLUSTER", "SPLITS"];
    emit!(code, "constexpr u32 {};", constants(&names, &[warpgroups, columns, stages, cluster, cluster * splits], ""));
    // With few channels, the taps of one step read the same lines of memory.
    let [[_, channels, ..], _] = conv.images();
    let is_cached = channels / conv.op.groups * dtype.size() < Im2colTiling::LINE_BYTES;
    emit!(code, "constexpr bool BF16 = {}, CACHED = {is_cached};", dtype == DType::BF16);
    emit!(code, "template <u32 WIDTH> struct Strip {{ float at[WIDTH / 2]; }};");
    let is_arch_specific = dtype != DType::F32;
    let step = if is_arch_specific {
        mma::define_wgmma(code, dtype, columns, Some(part == ConvPart::Weight), part != ConvPart::Output);
        include_str!("im2col/wgmma.cuh")
    } else {
        mma::define(code, dtype);
        include_str!("im2col/tf32.cuh")
    };
    let entry =
        entry.include(include_str!("im2col/operands.cuh")).include(step).include(include_str!("im2col/block.cuh"));
    let grid = [tiling.tiles(conv) * cluster * splits, tiling.threads()];
    let name = format!("conv_{pass}_im2col");
    let source = entry.finish_without_wait(&name, grid, |code| emit!(code, "convolve(params.args);"));
    KernelSource { is_arch_specific, ..source }
}

pub(super) fn depthwise(conv: &ConvKernel, tiling: DepthwiseTiling) -> KernelSource {
    let DepthwiseTiling { vector, lanes, strip, threads, is_streaming } = tiling;
    let dtype = conv.dtype;
    let (mut entry, pass) = described(conv);
    let code = &mut entry.code;
    let names = ["VECTOR", "LANES", "STRIP", "THREADS", "SPLITS"];
    emit!(code, "constexpr u32 {};", constants(&names, &[vector, lanes, strip, threads, conv.splits], ""));
    emit!(code, "constexpr int UNROLL = {};", if is_streaming { conv.weight[2] } else { 1 });
    emit!(code, "INLINE float widen(T x) {{ return {}; }}", Cpp::atom("x", dtype).widened());
    emit!(code, "INLINE T narrow(float x) {{ return {}; }}", Cpp::atom("x", DType::F32).narrowed(dtype));
    let function = if conv.op.part == ConvPart::Weight { "weight_gradient" } else { "convolve" };
    let entry = entry.include(include_str!("depthwise.cuh"));
    entry.finish(&format!("conv_{pass}_depthwise"), [tiling.blocks(conv), threads], |code| {
        emit!(code, "{function}(params.args);");
    })
}
