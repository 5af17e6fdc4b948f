//! Depthwise convolution, in which each channel has one filter of its own. It is direct, on several planes at once.
//!
//! A plane is one channel of one sample. The weight gradient is summed within each plane, and then over the batch.

use super::super::gemm::{MatrixPtr, SimdFloat};
use super::interleave::Images;
use super::{add_partial_sums, inside};
use crate::backend::cpu::scratch::{self, ScratchTasks};
use crate::backend::cpu::simd::vectorized;
use crate::backend::cpu::team::{Team, share};
use crate::base::shape;
use crate::compile::ConvKernel;
use crate::graph::ConvPart;

/// The planes of a vector.
const PLANES: usize = 16;
/// The fewest multiply-adds that are worth a task.
const MIN_TASK_WORK: usize = 1 << 15;
/// The input pixels of a band of rows.
const BAND_PIXELS: usize = 256;

type Vector<T> = [T; PLANES];

/// Whether this is a depthwise convolution, with enough planes to fill much of a vector.
pub(super) fn applies(conv: &ConvKernel) -> bool {
    conv.weight[1] == 1 && conv.weight[0] == conv.op.groups && plane_count(conv) >= PLANES / 2
}

fn plane_count(conv: &ConvKernel) -> usize {
    shape::count(&conv.input[..2])
}

/// The elements of one plane of the input, the weights and the output.
fn plane_lens(conv: &ConvKernel) -> [usize; 3] {
    [conv.input, conv.weight, conv.output].map(|dims| shape::count(&dims[2..]))
}

fn tasks(team: &Team, conv: &ConvKernel) -> ScratchTasks {
    let work = shape::count(&conv.output).saturating_mul(conv.depth());
    let count = team.task_count(work, MIN_TASK_WORK).min(plane_count(conv).div_ceil(PLANES));
    let bytes = plane_lens(conv).iter().sum::<usize>() * PLANES * conv.dtype.size();
    ScratchTasks { count, bytes, is_parallel: true }
}

/// Those of each plane's weight gradient.
fn partial_sum_bytes(conv: &ConvKernel) -> usize {
    if conv.op.part == ConvPart::Weight { plane_count(conv) * conv.depth() * conv.dtype.size() } else { 0 }
}

pub(super) fn reserved_bytes(team: &Team, conv: &ConvKernel) -> usize {
    tasks(team, conv).reserved_bytes(team) + scratch::padded(partial_sum_bytes(conv))
}

/// # Safety
/// As in [`ops`](crate::backend::cpu::ops), for the addresses of the input, the weights and the output.
pub(super) unsafe fn run<T: SimdFloat>(team: &Team, conv: &ConvKernel, [x, w, y]: [usize; 3], mut reserved: &mut [u8]) {
    let part = conv.op.part;
    let channels = conv.op.groups;
    let planes = plane_count(conv);
    let [input_len, taps, output_len] = plane_lens(conv);
    let partial_sums: &mut [T] = bytemuck::cast_slice_mut(scratch::take(&mut reserved, partial_sum_bytes(conv)));
    let partial_sums_address = partial_sums.as_mut_ptr() as usize;
    let tasks = tasks(team, conv);
    tasks.run(team, reserved, |task, scratch| {
        let (input, rest) = bytemuck::cast_slice_mut::<_, T>(scratch).as_chunks_mut().0.split_at_mut(input_len);
        let (filter, output) = rest.split_at_mut(taps);
        for first in share(planes.div_ceil(PLANES), tasks.count, task).map(|vector| vector * PLANES) {
            let count = PLANES.min(planes - first);
            let images = |address, len| Images { rows: MatrixPtr::<T>::from_address(address, first * len, len), count };
            let [inputs, sums, outputs] =
                [images(x, input_len), images(partial_sums_address, taps), images(y, output_len)];
            // SAFETY: the tensors have these planes, and only this task writes them.
            unsafe {
                match part {
                    ConvPart::Input => input.fill([T::zeroed(); PLANES]),
                    ConvPart::Output | ConvPart::Weight => inputs.interleave(input),
                }
                match part {
                    ConvPart::Output => output.fill([T::zeroed(); PLANES]),
                    ConvPart::Input | ConvPart::Weight => outputs.interleave(output),
                }
                filter.fill([T::zeroed(); PLANES]);
                for plane in 0..if part == ConvPart::Weight { 0 } else { count } {
                    let own = std::slice::from_raw_parts((w as *const T).add((first + plane) % channels * taps), taps);
                    filter.iter_mut().zip(own).for_each(|(vector, &weight)| vector[plane] = weight);
                }
                accumulate(conv, input, filter, output);
                match part {
                    ConvPart::Input => inputs.deinterleave(input),
                    ConvPart::Weight => sums.deinterleave(filter),
                    ConvPart::Output => outputs.deinterleave(output),
                }
            }
        }
    });
    if part == ConvPart::Weight {
        // SAFETY: the weights are the result.
        add_partial_sums(partial_sums, unsafe { std::slice::from_raw_parts_mut(w as *mut T, channels * taps) });
    }
}

/// Adds the products of two of the operands to the third, which is the one that the convolution computes.
fn accumulate<T: SimdFloat>(
    conv: &ConvKernel,
    input: &mut [Vector<T>],
    filter: &mut [Vector<T>],
    output: &mut [Vector<T>],
) {
    let op = conv.op;
    let [.., width] = conv.input;
    let [.., filter_height, filter_width] = conv.weight;
    let [.., out_height, out_width] = conv.output;
    let stride = op.stride[1];
    // A band of rows stays in the L1 cache for all of the filter's elements.
    let band = (BAND_PIXELS / (width * op.stride[0])).max(1);
    vectorized!(for first_row in (0..out_height).step_by(band) {
        for dx in 0..filter_width {
            let columns = inside(conv, 1, dx);
            for dy in 0..if columns.is_empty() { 0 } else { filter_height } {
                let rows = inside(conv, 0, dy);
                let weight = &mut filter[dy * filter_width + dx];
                for row in rows.start.max(first_row)..rows.end.min(first_row + band) {
                    let in_row = row * op.stride[0] + dy * op.dilation[0] - op.padding[0];
                    let in_column = columns.start * stride + dx * op.dilation[1] - op.padding[1];
                    let outputs = &mut output[row * out_width..][columns.clone()];
                    let inputs = &mut input[in_row * width + in_column..];
                    let factor = *weight;
                    match op.part {
                        ConvPart::Output => {
                            for (i, y) in outputs.iter_mut().enumerate() {
                                *y = mul_add(factor, inputs[i * stride], *y);
                            }
                        }
                        ConvPart::Input => {
                            for (i, y) in outputs.iter().enumerate() {
                                inputs[i * stride] = mul_add(factor, *y, inputs[i * stride]);
                            }
                        }
                        ConvPart::Weight => {
                            let mut sum = [T::zeroed(); PLANES];
                            for (i, y) in outputs.iter().enumerate() {
                                sum = mul_add(inputs[i * stride], *y, sum);
                            }
                            *weight = mul_add([T::ONE; PLANES], sum, factor);
                        }
                    }
                }
            }
        }
    })
}

#[inline(always)]
fn mul_add<T: SimdFloat>(a: Vector<T>, b: Vector<T>, mut sum: Vector<T>) -> Vector<T> {
    for i in 0..PLANES {
        sum[i] = sum[i] + a[i] * b[i];
    }
    sum
}
