//! Convolution as im2col and a GEMM. The output pixels and the input channels are taken a block at a time, so that the
//! im2col matrix stays in the cache. Where that is faster, several samples are interleaved and taken as one.

use std::ops::RangeInclusive;
use std::slice::from_raw_parts_mut;

use super::super::gemm::{COLUMN_UNIT, CpuGemm, MatrixPtr, SimdFloat};
use super::add_partial_sums;
use super::im2col::Im2colBlock;
use super::interleave::Images;
use crate::backend::cpu::scratch::{self, ScratchTasks};
use crate::backend::cpu::team::{Team, share};
use crate::base::{Result, shape};
use crate::compile::ConvKernel;
use crate::graph::ConvPart;

/// The usual number of elements in one block's im2col matrix.
const BLOCK_ELEMENTS: usize = 1 << 16;
/// Large filters get a larger matrix, up to this size, so that it has [`EFFICIENT_COLUMNS`].
const MAX_BLOCK_ELEMENTS: usize = 1 << 22;
/// The columns that make a block's GEMM efficient.
const EFFICIENT_COLUMNS: usize = 128;
/// The weight gradient is summed over shards of the batch, whose number does not depend on that of the threads, so that they
/// change no bit.
const BATCH_SHARDS: RangeInclusive<usize> = 2..=8;
/// With fewer output pixels, a shard spends much of its time on clearing its partial sum and adding it to the others.
const SHARD_PIXELS: usize = 512;
/// The samples that are interleaved.
const INTERLEAVED: usize = 8;

pub(in crate::backend::cpu::ops) struct DenseConv {
    conv: ConvKernel,
    /// The samples that are taken as one: 1 or [`INTERLEAVED`].
    samples: usize,
    /// The input channels of a block.
    channels: usize,
    blocks: Vec<Im2colBlock>,
}

/// Its rough time in cycles.
pub(super) fn cycles(conv: &ConvKernel) -> f64 {
    let [plain, interleaved] = row_cycles(conv);
    plain.min(interleaved) * (conv.depth() * conv.op.groups) as f64
}

/// The same for one row of the im2col matrices of all samples: without interleaving, and with it.
fn row_cycles(conv: &ConvKernel) -> [f64; 2] {
    const MULTIPLY_ADD: f64 = 1.0 / 32.0;
    const VECTOR_MOVE: f64 = 0.3;
    const SCALAR_MOVE: f64 = 1.0;
    const SPAN: f64 = 10.0;
    let [batch, .., width] = conv.input;
    let [.., out_height, out_width] = conv.output;
    let pixels = out_height * out_width;
    let filters = conv.weight[0] / conv.op.groups;
    let gemm = |columns: usize| (filters * columns) as f64 * MULTIPLY_ADD;
    let spans = if conv.op.stride == [1; 2] && width == out_width { 1 } else { out_height };
    let padding = conv.op.padding[0].min(out_height) * out_width + conv.op.padding[1].min(out_width) * out_height;
    let each_move = if conv.op.stride[1] == 1 { VECTOR_MOVE } else { SCALAR_MOVE };
    let plain = gemm(pixels.next_multiple_of(COLUMN_UNIT))
        + pixels as f64 * each_move
        + spans as f64 * SPAN
        + padding as f64 * SCALAR_MOVE;
    let transposed = (shape::count(&conv.input[1..]) + shape::count(&conv.output[1..])) / conv.op.groups;
    let interleaved =
        gemm(pixels) + pixels as f64 * VECTOR_MOVE + transposed as f64 * SCALAR_MOVE / conv.depth() as f64;
    // Samples that are missing from a vector cost as much as any, and so does a thread that is left without one.
    [plain * batch as f64, interleaved * batch.next_multiple_of(2 * INTERLEAVED) as f64]
}

impl DenseConv {
    pub fn new(conv: &ConvKernel) -> Result<Self> {
        let [plain, interleaved] = row_cycles(conv);
        let samples = if interleaved < plain { INTERLEAVED } else { 1 };
        let taps = shape::count(&conv.weight[2..]);
        let most_channels = (BLOCK_ELEMENTS / EFFICIENT_COLUMNS / taps).max(1);
        let channels = conv.weight[1].div_ceil(conv.weight[1].div_ceil(most_channels));
        let depth = channels * taps;
        let out_pixels = shape::count(&conv.output[2..]);
        let columns = (BLOCK_ELEMENTS / depth).max(EFFICIENT_COLUMNS.min(MAX_BLOCK_ELEMENTS / depth));
        let even_pixels = out_pixels.div_ceil(out_pixels.div_ceil((columns / samples).max(1)));
        let unit = if columns < EFFICIENT_COLUMNS { 1 } else { EFFICIENT_COLUMNS / 2 / samples };
        let pixels = even_pixels.next_multiple_of(unit);
        let block_at = |start: usize| Im2colBlock::new(conv, start..out_pixels.min(start + pixels));
        Ok(Self {
            conv: *conv,
            samples,
            channels,
            blocks: (0..out_pixels).step_by(pixels).map(block_at).collect::<Result<_>>()?,
        })
    }

    /// The elements of one group of one sample, in the input and in the output.
    fn group_lens(&self) -> [usize; 2] {
        [self.conv.input, self.conv.output].map(|dims| shape::count(&dims[1..]) / self.conv.op.groups)
    }

    /// A task is one group of the samples that are taken as one, or a shard of the batch for the weight gradient. It needs
    /// one im2col matrix, and room for what it interleaves.
    ///
    /// With fewer tasks than threads, the tasks run one after another, and their GEMMs run in parallel instead.
    fn tasks(&self, team: &Team) -> ScratchTasks {
        let conv = &self.conv;
        let units = conv.input[0].div_ceil(self.samples);
        let pixels = conv.output[0] * shape::count(&conv.output[2..]);
        let shards = (pixels / SHARD_PIXELS).clamp(*BATCH_SHARDS.start(), *BATCH_SHARDS.end());
        let count = if conv.op.part == ConvPart::Weight { shards.min(units) } else { units * conv.op.groups };
        let images = if self.samples > 1 { self.group_lens().iter().sum() } else { 0 };
        let depth = self.channels * shape::count(&conv.weight[2..]);
        let bytes = (depth * self.blocks[0].out_pixels.len() + images) * self.samples * conv.dtype.size();
        ScratchTasks { count, bytes, is_parallel: count >= team.size() }
    }

    /// Room for the tasks, and for each shard's weight gradient.
    pub fn reserved_bytes(&self, team: &Team) -> usize {
        let tasks = self.tasks(team);
        let partial_sums = scratch::padded(tasks.count * shape::count(&self.conv.weight) * self.conv.dtype.size());
        tasks.reserved_bytes(team) + if self.conv.op.part == ConvPart::Weight { partial_sums } else { 0 }
    }

    /// # Safety
    /// As in [`ops`](crate::backend::cpu::ops), for the addresses of the input, the weights and the output.
    pub unsafe fn run<T: SimdFloat>(&self, team: &Team, [x, w, y]: [usize; 3], mut reserved: &mut [u8]) {
        let conv = &self.conv;
        let groups = conv.op.groups;
        let tasks = self.tasks(team);
        let gemm_team = (!tasks.is_parallel).then_some(team);
        // SAFETY: each unit and group has one task, and each shard has its own partial sum.
        let run_unit = |index: usize, w: usize, scratch: &mut [u8]| unsafe {
            self.run_unit::<T>(
                gemm_team,
                [index / groups, index % groups],
                [x, w, y],
                bytemuck::cast_slice_mut(scratch),
            )
        };
        if conv.op.part != ConvPart::Weight {
            return tasks.run(team, reserved, |index, scratch| run_unit(index, w, scratch));
        }
        let weight_len = shape::count(&conv.weight);
        let partial_sums: &mut [T] =
            bytemuck::cast_slice_mut(scratch::take(&mut reserved, tasks.count * weight_len * size_of::<T>()));
        let partial_sums_address = partial_sums.as_mut_ptr() as usize;
        tasks.run(team, reserved, |shard, scratch| {
            let partial_sum = partial_sums_address + shard * weight_len * size_of::<T>();
            // SAFETY: only this task has this partial sum.
            unsafe { from_raw_parts_mut(partial_sum as *mut T, weight_len) }.fill(T::zeroed());
            let units = share(conv.input[0].div_ceil(self.samples), tasks.count, shard);
            (units.start * groups..units.end * groups).for_each(|index| run_unit(index, partial_sum, scratch));
        });
        // SAFETY: the weights are the result.
        add_partial_sums(partial_sums, unsafe { from_raw_parts_mut(w as *mut T, weight_len) });
    }

    /// Computes one group of one unit: the samples that are taken as one.
    ///
    /// # Safety
    /// Nothing else touches the part of the result that this gives, which is all of `w` for the weight gradient.
    unsafe fn run_unit<T: SimdFloat>(
        &self,
        team: Option<&Team>,
        [unit, group]: [usize; 2],
        [x, w, y]: [usize; 3],
        scratch: &mut [T],
    ) {
        let conv = &self.conv;
        let groups = conv.op.groups;
        let part = conv.op.part;
        let weights = MatrixPtr::from_address(w, group * (shape::count(&conv.weight) / groups), conv.depth());
        let [input_len, output_len] = self.group_lens();
        let first = unit * self.samples;
        let [inputs, outputs] = [(x, input_len), (y, output_len)].map(|(address, len)| Images::<T> {
            rows: MatrixPtr::from_address(address, (first * groups + group) * len, groups * len),
            count: self.samples.min(conv.input[0] - first),
        });
        // SAFETY: the tensors have these images, and the caller answers for the one that is written.
        unsafe {
            if self.samples == 1 {
                let [image, output] = [inputs, outputs].map(|images| images.rows.element(0, 0));
                return self.multiply::<T, 1>(team, image.cast(), weights, output, scratch.as_chunks_mut().0);
            }
            let (image, rest) = scratch.as_chunks_mut::<INTERLEAVED>().0.split_at_mut(input_len);
            let (output, columns) = rest.split_at_mut(output_len);
            if part != ConvPart::Input {
                inputs.interleave(image);
            }
            if part != ConvPart::Output {
                outputs.interleave(output);
            }
            self.multiply(team, image.as_mut_ptr(), weights, output.as_mut_ptr().cast(), columns);
            match part {
                ConvPart::Input => inputs.deinterleave(image),
                ConvPart::Output => outputs.deinterleave(output),
                ConvPart::Weight => {}
            }
        }
    }

    /// Computes one of the three from the others. Each pixel of `image` and `output` has `N` samples.
    ///
    /// # Safety
    /// They have the sizes of one group, and nothing else touches the one that is computed.
    unsafe fn multiply<T: SimdFloat, const N: usize>(
        &self,
        team: Option<&Team>,
        image: *mut [T; N],
        weights: MatrixPtr<T>,
        output: *mut T,
        scratch: &mut [[T; N]],
    ) {
        let conv = &self.conv;
        let part = conv.op.part;
        let taps = shape::count(&conv.weight[2..]);
        let filters = conv.weight[0] / conv.op.groups;
        let channels = conv.weight[1];
        let [image_len, output_len] = self.group_lens();
        // SAFETY: passed on from the caller, and `columns` has `depth` rows of `width`.
        unsafe {
            let run = |gemm: CpuGemm<T>| team.map_or_else(|| gemm.run(), |team| gemm.run_parallel(team));
            if part == ConvPart::Input {
                from_raw_parts_mut(image, image_len).fill([T::zeroed(); N]);
            }
            let firsts = || (0..channels).step_by(self.channels);
            for (block, first) in self.blocks.iter().flat_map(|block| firsts().map(move |first| (block, first))) {
                let count = self.channels.min(channels - first);
                let depth = count * taps;
                let weights = weights.offset(0, first * taps);
                let image = image.add(first * (image_len / channels));
                let image_len = count * (image_len / channels);
                let columns = &mut scratch[..depth * block.out_pixels.len()];
                let width = block.out_pixels.len() * N;
                let output =
                    MatrixPtr::from_address(output as usize, block.out_pixels.start * N, output_len / filters * N);
                if part == ConvPart::Input {
                    let matrices = [MatrixPtr::from_slice(columns.as_flattened_mut(), width), weights.t(), output];
                    run(CpuGemm::new(matrices, [depth, width, filters]));
                    block.col2im(columns, from_raw_parts_mut(image, image_len));
                    continue;
                }
                block.im2col(std::slice::from_raw_parts(image, image_len), columns);
                let columns = MatrixPtr::from_slice(columns.as_flattened_mut(), width);
                run(if part == ConvPart::Output {
                    CpuGemm::new([output, weights, columns], [filters, width, depth]).accumulate(first > 0)
                } else {
                    CpuGemm::new([weights, output, columns.t()], [filters, depth, width]).accumulate(true)
                });
            }
        }
    }
}
