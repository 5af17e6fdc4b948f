//! Convolution without im2col, for few filters on small images. Each pixel is a vector with an element for each sample, so a
//! weight is one broadcast, and whatever would read padding is left out.

use std::ops::Range;

use pulp::Simd;

use super::super::gemm::{MatrixPtr, SimdFloat};
use super::inside;
use super::interleave::Images;
use crate::backend::cpu::simd::{self, fold_into, piece};
use crate::backend::cpu::team::{Team, share};
use crate::base::{Result, memory, shape};
use crate::compile::ConvKernel;
use crate::graph::ConvPart;

/// The samples that are interleaved, which make one unit.
const SAMPLES: usize = 16;
/// The channels of a result that are summed together in registers.
const CHANNELS: usize = 8;
/// The same for a weight gradient, as filters by input channels.
const TILE: [usize; 2] = [4, 3];
/// Beyond these sizes, the operands of a task leave the L2 cache.
const MAX_PIXELS: usize = 1024;
const MAX_WEIGHTS: usize = 1 << 18;

type Pixel<T> = [T; SAMPLES];

pub(in crate::backend::cpu::ops) struct DirectConv {
    conv: ConvKernel,
    /// For each pixel of the result, or each element of a filter for the weight gradient: the positions in the two operands
    /// whose products it sums.
    terms: Vec<Vec<[u32; 2]>>,
}

/// Whether it takes less time than im2col. The times are rough, in cycles, for each element of the im2col matrix.
pub(super) fn applies(conv: &ConvKernel) -> bool {
    const GEMM_MULTIPLY_ADD: f64 = 1.0 / 28.0;
    const IM2COL: f64 = 0.9;
    const MULTIPLY_ADD: f64 = 1.0 / 13.0;
    const TRANSPOSE: f64 = 2.0;
    let [filters, channels, height, width] = conv.weight;
    if conv.op.groups > 1
        || shape::count(&conv.input[2..]).max(shape::count(&conv.output[2..])) > MAX_PIXELS
        || shape::count(&conv.weight) > MAX_WEIGHTS
    {
        return false;
    }
    let used = |axis: usize, side: usize| (0..side).map(|element| inside(conv, axis, element).len()).sum::<usize>();
    let elements = (conv.terms() / filters) as f64;
    let samples = conv.input[0].next_multiple_of(SAMPLES);
    let products = match conv.op.part {
        ConvPart::Input => filters * channels.next_multiple_of(CHANNELS),
        ConvPart::Weight => filters.next_multiple_of(TILE[0]) * channels.next_multiple_of(TILE[1]),
        ConvPart::Output => filters.next_multiple_of(CHANNELS) * channels,
    };
    // Adding up the samples of a weight's gradient costs as much as this many pixels.
    let lane_sums = if conv.op.part == ConvPart::Weight { 16 * height * width } else { 0 };
    let direct = (samples * products * (used(0, height) * used(1, width) + lane_sums)) as f64 * MULTIPLY_ADD
        + (shape::count(&conv.input) + shape::count(&conv.output)) as f64 * TRANSPOSE;
    direct < elements * (filters as f64 * GEMM_MULTIPLY_ADD + IM2COL)
}

impl DirectConv {
    pub fn new(conv: &ConvKernel) -> Result<Self> {
        let op = conv.op;
        let [.., filter_height, filter_width] = conv.weight;
        let [.., height, width] = [conv.input, conv.weight, conv.output][op.part as usize];
        let mut terms = vec![Vec::new(); height * width];
        for tap in 0..filter_height * filter_width {
            let [down, across] = [tap / filter_width, tap % filter_width];
            for row in inside(conv, 0, down) {
                for column in inside(conv, 1, across) {
                    let y = row * op.stride[0] + down * op.dilation[0] - op.padding[0];
                    let x = column * op.stride[1] + across * op.dilation[1] - op.padding[1];
                    let [input, output] = [y * conv.input[3] + x, row * conv.output[3] + column];
                    let (result, term) = match op.part {
                        ConvPart::Input => (input, [tap, output]),
                        ConvPart::Weight => (tap, [output, input]),
                        ConvPart::Output => (output, [tap, input]),
                    };
                    memory::extend(&mut terms[result], std::iter::once(term.map(|position| position as u32)))?;
                }
            }
        }
        Ok(Self { conv: *conv, terms })
    }

    /// The pixels of one unit of the input and of the output, over all channels.
    fn unit_lens(&self) -> [usize; 2] {
        [self.conv.input, self.conv.output].map(|sizes| shape::count(&sizes[1..]))
    }

    /// Room for one unit of both images.
    pub fn reserved_bytes(&self) -> usize {
        self.unit_lens().iter().sum::<usize>() * SAMPLES * self.conv.dtype.size()
    }

    /// # Safety
    /// As in [`ops`](crate::backend::cpu::ops), for the addresses of the input, the weights and the output.
    pub unsafe fn run<T: SimdFloat>(&self, team: &Team, [x, w, y]: [usize; 3], reserved: &mut [u8]) {
        let conv = &self.conv;
        let part = conv.op.part;
        let lens = self.unit_lens();
        let start = reserved[..self.reserved_bytes()].as_mut_ptr() as usize;
        let interleaved = [start, start + lens[0] * size_of::<Pixel<T>>()];
        let items = match part {
            ConvPart::Weight => conv.weight[1].div_ceil(TILE[1]),
            ConvPart::Input | ConvPart::Output => self.terms.len(),
        };
        let tasks = items.min(4 * team.size());
        for first in (0..conv.input[0]).step_by(SAMPLES) {
            // Moves the input (0) or the output (1) into the unit's layout, or out of it if it is the result.
            let transpose = |image: usize, is_result: bool| {
                team.for_each(team.size(), |task| {
                    let pixels = share(lens[image], team.size(), task);
                    let rows = MatrixPtr::from_address([x, y][image], first * lens[image] + pixels.start, lens[image]);
                    let images = Images::<T> { rows, count: SAMPLES.min(conv.input[0] - first) };
                    // SAFETY: both layouts have these pixels, and no other task has them.
                    unsafe {
                        let own = std::slice::from_raw_parts_mut(
                            (interleaved[image] as *mut Pixel<T>).add(pixels.start),
                            pixels.len(),
                        );
                        if is_result { images.deinterleave(own) } else { images.interleave(own) }
                    }
                })
            };
            let result = [ConvPart::Input, ConvPart::Output].iter().position(|&image| image == part);
            (0..2).filter(|&image| Some(image) != result).for_each(|image| transpose(image, false));
            team.for_each(tasks, |task| {
                let addresses = [interleaved[0], w, interleaved[1]].map(|address| address as *mut T);
                simd::dispatch(DirectTask {
                    direct: self,
                    addresses,
                    items: share(items, tasks, task),
                    is_first_unit: first == 0,
                })
            });
            result.into_iter().for_each(|image| transpose(image, true));
        }
    }
}

/// Only [`DirectConv::run`] makes one, and passes its safety contract on.
struct DirectTask<'a, T> {
    direct: &'a DirectConv,
    /// One unit of the input, the weights, and one unit of the output.
    addresses: [*mut T; 3],
    /// Pixels of the result, or tiles of input channels for the weight gradient. No other task has them.
    items: Range<usize>,
    is_first_unit: bool,
}

impl<T: SimdFloat> pulp::WithSimd for DirectTask<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // SAFETY: see the type.
        unsafe {
            if self.direct.conv.op.part == ConvPart::Weight { self.weight_gradient(simd) } else { self.convolve(simd) }
        }
    }
}

// A tile that reaches past the last channel repeats that channel, and stores it once.
#[allow(clippy::needless_range_loop, reason = "plain counted loops unroll, which keeps the accumulators in registers")]
impl<T: SimdFloat> DirectTask<'_, T> {
    /// The forward pass or the data gradient.
    #[inline(always)]
    unsafe fn convolve<S: Simd>(&self, simd: S) {
        let conv = &self.direct.conv;
        let [x, w, y] = self.addresses;
        let taps = conv.weight[2] * conv.weight[3];
        let (source, target, [source_step, target_step]) =
            if conv.op.part == ConvPart::Input { (y, x, [conv.depth(), taps]) } else { (x, y, [taps, conv.depth()]) };
        let [[_, sources, height, width], [_, targets, ..]] = conv.images();
        for first in (0..targets).step_by(CHANNELS) {
            let mut filters = [w; CHANNELS];
            for i in 0..CHANNELS {
                filters[i] = w.wrapping_add((first + i).min(targets - 1) * target_step);
            }
            for pixel in self.items.clone() {
                let terms = &self.direct.terms[pixel][..];
                for lane in (0..SAMPLES).step_by(T::vector_len::<S>()) {
                    let mut sums = [T::from_i64(0).splat(simd); CHANNELS];
                    // SAFETY: the terms are positions within a channel and a filter.
                    unsafe {
                        for channel in 0..sources {
                            let image = source.add(channel * height * width * SAMPLES + lane);
                            for &[tap, position] in terms {
                                let values =
                                    image.add(position as usize * SAMPLES).cast::<T::SimdVector<S>>().read_unaligned();
                                let at = channel * source_step + tap as usize;
                                for i in 0..CHANNELS {
                                    sums[i] =
                                        T::vector_mul_add(simd, filters[i].add(at).read().splat(simd), values, sums[i]);
                                }
                            }
                        }
                        for i in 0..CHANNELS {
                            let at = ((first + i).min(targets - 1) * self.direct.terms.len() + pixel) * SAMPLES + lane;
                            target.add(at).cast::<T::SimdVector<S>>().write_unaligned(sums[i]);
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn weight_gradient<S: Simd>(&self, simd: S) {
        const FILTERS: usize = TILE[0];
        const INPUTS: usize = TILE[1];
        let conv = &self.direct.conv;
        let [x, w, y] = self.addresses;
        let [filters, channels, ..] = conv.weight;
        let taps = self.direct.terms.len();
        for first_channel in self.items.clone().map(|tile| tile * INPUTS) {
            let mut inputs = [x; INPUTS];
            for j in 0..INPUTS {
                inputs[j] =
                    x.wrapping_add((first_channel + j).min(channels - 1) * conv.input[2] * conv.input[3] * SAMPLES);
            }
            for first_filter in (0..filters).step_by(FILTERS) {
                let mut outputs = [y; FILTERS];
                for i in 0..FILTERS {
                    outputs[i] =
                        y.wrapping_add((first_filter + i).min(filters - 1) * conv.output[2] * conv.output[3] * SAMPLES);
                }
                for tap in 0..taps {
                    let mut by_sample = [[[T::zeroed(); SAMPLES]; INPUTS]; FILTERS];
                    // SAFETY: the terms are positions within a channel, and a vector lies within a pixel.
                    unsafe {
                        for lane in (0..SAMPLES).step_by(T::vector_len::<S>()) {
                            let mut sums = [[T::from_i64(0).splat(simd); INPUTS]; FILTERS];
                            for &[output, input] in &self.direct.terms[tap] {
                                for i in 0..FILTERS {
                                    let above = outputs[i]
                                        .add(output as usize * SAMPLES + lane)
                                        .cast::<T::SimdVector<S>>()
                                        .read_unaligned();
                                    for j in 0..INPUTS {
                                        let values = inputs[j]
                                            .add(input as usize * SAMPLES + lane)
                                            .cast::<T::SimdVector<S>>()
                                            .read_unaligned();
                                        sums[i][j] = T::vector_mul_add(simd, above, values, sums[i][j]);
                                    }
                                }
                            }
                            for i in 0..FILTERS {
                                for j in 0..INPUTS {
                                    by_sample[i][j]
                                        .as_mut_ptr()
                                        .add(lane)
                                        .cast::<T::SimdVector<S>>()
                                        .write_unaligned(sums[i][j]);
                                }
                            }
                        }
                        for i in 0..FILTERS.min(filters - first_filter) {
                            for j in 0..INPUTS.min(channels - first_channel) {
                                let weight = w.add(((first_filter + i) * channels + first_channel + j) * taps + tap);
                                let sum = sum_of_samples(&by_sample[i][j]);
                                *weight = if self.is_first_unit { sum } else { *weight + sum };
                            }
                        }
                    }
                }
            }
        }
    }
}

/// It adds halves, so its order is the same in every instruction set.
#[inline(always)]
fn sum_of_samples<T: SimdFloat>(pixel: &Pixel<T>) -> T {
    let mut halves = *piece::<T, 8>(pixel, 0);
    fold_into(&mut halves, piece(pixel, 8), T::plus);
    let mut quarters = *piece::<T, 4>(&halves, 0);
    fold_into(&mut quarters, piece(&halves, 4), T::plus);
    (quarters[0] + quarters[2]) + (quarters[1] + quarters[3])
}
