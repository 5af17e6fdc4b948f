//! Convolution as im2col and a GEMM. The output pixels are taken a block at a time, so that the im2col matrix stays in the
//! cache.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::OpContext;
use super::gemm::{CpuGemm, MatrixPtr, SimdFloat};
use super::im2col::Im2colBlock;
use crate::backend::cpu::math::Float;
use crate::backend::cpu::scratch::{self, ScratchTasks};
use crate::backend::cpu::team::Team;
use crate::base::{Result, shape};
use crate::compile::{ConvArgs, ConvKernel, SumSplits, SumSplitsArgs};
use crate::graph::ConvPart;

/// The usual number of elements in one block's im2col matrix.
const BLOCK_ELEMENTS: usize = 1 << 17;
/// Large filters get a larger matrix, up to this size, so that a block has [`EFFICIENT_PIXELS`].
const MAX_BLOCK_ELEMENTS: usize = 1 << 22;
/// The output pixels in a block that make its GEMM efficient.
const EFFICIENT_PIXELS: usize = 128;
/// The weight gradient is summed over this many shards of the batch, so that the number of threads changes no bit.
const BATCH_SHARDS: usize = 8;

/// The output pixels of a block.
fn block_pixels(conv: &ConvKernel) -> usize {
    let filter_len = conv.depth();
    let out_pixels = shape::count(&conv.output[2..]);
    let max_pixels = (BLOCK_ELEMENTS / filter_len).max(EFFICIENT_PIXELS.min(MAX_BLOCK_ELEMENTS / filter_len)).max(1);
    out_pixels.div_ceil(out_pixels.div_ceil(max_pixels))
}

pub(super) fn blocks(conv: &ConvKernel) -> Result<Vec<Im2colBlock>> {
    let out_pixels = shape::count(&conv.output[2..]);
    let block_pixels = block_pixels(conv);
    let block_at = |start: usize| Im2colBlock::new(conv, start..out_pixels.min(start + block_pixels));
    (0..out_pixels).step_by(block_pixels).map(block_at).collect()
}

/// A task is one group of one sample, or a shard of the batch for the weight gradient. It needs one im2col matrix.
///
/// With fewer tasks than threads, the tasks run one after another, and their GEMMs run in parallel instead.
fn tasks(team: &Team, conv: &ConvKernel) -> ScratchTasks {
    let [batch, ..] = conv.input;
    let count = if conv.op.part == ConvPart::Weight { BATCH_SHARDS.min(batch) } else { batch * conv.op.groups };
    let bytes = conv.depth() * block_pixels(conv) * conv.dtype.size();
    ScratchTasks { count, bytes, is_parallel: count >= team.size() }
}

/// Room for the tasks, and for each shard's weight gradient.
pub(super) fn reserved_bytes(team: &Team, conv: &ConvKernel) -> usize {
    let tasks = tasks(team, conv);
    let partial_sums = scratch::padded(tasks.count * shape::count(&conv.weight) * conv.dtype.size());
    tasks.reserved_bytes(team) + if conv.op.part == ConvPart::Weight { partial_sums } else { 0 }
}

/// # Safety
/// As in [`ops`](crate::backend::cpu::ops).
pub(super) unsafe fn run<T: SimdFloat>(conv: &ConvKernel, args: ConvArgs<usize>, context: OpContext<'_>) {
    let OpContext { team, prepared, mut reserved, .. } = context;
    let op = conv.op;
    let [batch, ..] = conv.input;
    let [.., out_height, out_width] = conv.output;
    let [x, w, y] = op.part.arrange(args.result, [args.first, args.second]);
    let zero = T::from_i64(0);
    let filter_len = conv.depth();
    let group_filters = conv.weight[0] / op.groups;
    let group_input_len = shape::count(&conv.input[1..]) / op.groups;
    let out_pixels = out_height * out_width;
    let weight_len = shape::count(&conv.weight);
    let tasks = tasks(team, conv);

    // Computes one group of one sample. `index` is `sample * groups + group`, and `w` is the address of the weights.
    let run_group = |index: usize, w: usize, scratch: &mut [u8]| {
        let scratch: &mut [T] = bytemuck::cast_slice_mut(scratch);
        let image = (x as *mut T).wrapping_add(index * group_input_len);
        let weights = MatrixPtr::from_address(w, index % op.groups * group_filters * filter_len, filter_len);
        // SAFETY: only this call touches the input and the output of this group and sample, and the weights if it
        // writes them. `columns` has `filter_len` rows of `pixels`.
        unsafe {
            if op.part == ConvPart::Input {
                from_raw_parts_mut(image, group_input_len).fill(zero);
            }
            let run = |gemm: CpuGemm<T>| if tasks.is_parallel { gemm.run() } else { gemm.run_parallel(team) };
            for block in &prepared.im2col {
                let pixels = block.out_pixels.len();
                let columns = &mut scratch[..filter_len * pixels];
                let output_offset = index * group_filters * out_pixels + block.out_pixels.start;
                let output = MatrixPtr::from_address(y, output_offset, out_pixels);
                if op.part == ConvPart::Input {
                    let matrices = [MatrixPtr::from_slice(columns, pixels), weights.t(), output];
                    run(CpuGemm::new(matrices, [filter_len, pixels, group_filters]));
                    block.col2im(columns, from_raw_parts_mut(image, group_input_len));
                    continue;
                }
                block.im2col(from_raw_parts(image, group_input_len), columns);
                let columns = MatrixPtr::from_slice(columns, pixels);
                run(if op.part == ConvPart::Output {
                    CpuGemm::new([output, weights, columns], [group_filters, pixels, filter_len])
                } else {
                    CpuGemm::new([weights, output, columns.t()], [group_filters, filter_len, pixels]).accumulate(true)
                });
            }
        }
    };
    if op.part != ConvPart::Weight {
        return tasks.run(team, reserved, |index, scratch| run_group(index, w, scratch));
    }
    let shards = tasks.count;
    let partial_sums: &mut [T] =
        bytemuck::cast_slice_mut(scratch::take(&mut reserved, shards * weight_len * size_of::<T>()));
    partial_sums.fill(zero);
    let partial_sums_address = partial_sums.as_mut_ptr() as usize;
    tasks.run(team, reserved, |shard, scratch| {
        let partial_sum = partial_sums_address + shard * weight_len * size_of::<T>();
        for index in batch * shard / shards * op.groups..batch * (shard + 1) / shards * op.groups {
            run_group(index, partial_sum, scratch);
        }
    });
    // A GPU's plan may ask for several partial sums. The first gets the total, and the others get zeros.
    // SAFETY: the result has `splits` times the weight's elements.
    let (total, others) = unsafe { from_raw_parts_mut(w as *mut T, conv.splits * weight_len) }.split_at_mut(weight_len);
    others.fill(zero);
    add_partial_sums(partial_sums, total);
}

/// # Safety
/// As in [`ops`](crate::backend::cpu::ops).
pub(super) unsafe fn sum_splits<T: Float>(&SumSplits { splits, count, .. }: &SumSplits, args: SumSplitsArgs<usize>) {
    // SAFETY: the buffers have these sizes, and they do not overlap.
    unsafe {
        add_partial_sums(
            from_raw_parts(args.partial_sums as *const T, splits * count),
            from_raw_parts_mut(args.result as *mut T, count),
        )
    }
}

fn add_partial_sums<T: Float>(partial_sums: &[T], total: &mut [T]) {
    total.copy_from_slice(&partial_sums[..total.len()]);
    for partial_sum in partial_sums.chunks_exact(total.len()).skip(1) {
        total.iter_mut().zip(partial_sum).for_each(|(sum, &term)| *sum = *sum + term);
    }
}
