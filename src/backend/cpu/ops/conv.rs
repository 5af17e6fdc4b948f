//! Convolution as im2col and a GEMM. The output pixels are taken a block at a time, so that the im2col matrix stays in the
//! cache.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::gemm::{CpuGemm, MatrixPtr, SimdFloat};
use super::im2col::Im2colBlock;
use crate::backend::cpu::math::Float;
use crate::backend::cpu::scratch::Scratch;
use crate::backend::cpu::team::Team;
use crate::base::shape;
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

/// # Safety
/// As in [`ops`](crate::backend::cpu::ops).
pub(super) unsafe fn run<T: SimdFloat>(team: &Team, conv: &ConvKernel, args: ConvArgs<usize>) {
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
    let max_pixels = (BLOCK_ELEMENTS / filter_len).max(EFFICIENT_PIXELS.min(MAX_BLOCK_ELEMENTS / filter_len)).max(1);
    let block_pixels = out_pixels.div_ceil(out_pixels.div_ceil(max_pixels));
    let block_at = |start: usize| Im2colBlock::new(conv, start..out_pixels.min(start + block_pixels));
    let blocks: Vec<_> = (0..out_pixels).step_by(block_pixels).map(block_at).collect();

    // Computes one group of one sample. `index` is `sample * groups + group`, and `w` is the address of the weights.
    let run_group = |index: usize, w: usize, is_parallel: bool| {
        let mut scratch = Scratch::<T>::new(filter_len * block_pixels);
        let image = (x as *mut T).wrapping_add(index * group_input_len);
        let weights = MatrixPtr::from_address(w, index % op.groups * group_filters * filter_len, filter_len);
        // SAFETY: only this call touches the input and the output of this group and sample, and the weights if it
        // writes them. `columns` has `filter_len` rows of `pixels`.
        unsafe {
            if op.part == ConvPart::Input {
                from_raw_parts_mut(image, group_input_len).fill(zero);
            }
            let run = |gemm: CpuGemm<T>| if is_parallel { gemm.run_parallel(team) } else { gemm.run() };
            for block in &blocks {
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
    // With fewer tasks than threads, the tasks run one after another, and their GEMMs run in parallel instead.
    let run_tasks = |tasks: usize, task: &(dyn Fn(usize, bool) + Sync)| match tasks < team.size() {
        true => (0..tasks).for_each(|index| task(index, true)),
        false => team.for_each(tasks, |index| task(index, false)),
    };
    if op.part != ConvPart::Weight {
        return run_tasks(batch * op.groups, &|index, is_parallel| run_group(index, w, is_parallel));
    }
    let shards = BATCH_SHARDS.min(batch);
    let mut partial_sums = Scratch::<T>::new(shards * weight_len);
    partial_sums.fill(zero);
    let partial_sums_address = partial_sums.as_mut_ptr() as usize;
    run_tasks(shards, &|shard, is_parallel| {
        let partial_sum = partial_sums_address + shard * weight_len * size_of::<T>();
        for index in batch * shard / shards * op.groups..batch * (shard + 1) / shards * op.groups {
            run_group(index, partial_sum, is_parallel);
        }
    });
    // A GPU's plan may ask for several partial sums. The first gets the total, and the others get zeros.
    // SAFETY: the result has `splits` times the weight's elements.
    let (total, others) = unsafe { from_raw_parts_mut(w as *mut T, conv.splits * weight_len) }.split_at_mut(weight_len);
    others.fill(zero);
    add_partial_sums(&partial_sums, total);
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
