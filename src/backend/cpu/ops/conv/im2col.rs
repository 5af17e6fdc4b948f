//! im2col and its transpose, col2im. The im2col matrix has a row for each input channel and filter element, and a column
//! for each output pixel.

use std::ops::Range;

use super::inside;
use crate::backend::cpu::math::Float;
use crate::backend::cpu::simd::{fold_into, for_each_piece, piece, piece_mut, vectorized};
use crate::base::{Result, memory};
use crate::compile::ConvKernel;

/// A vectorised loop goes through this many flags in the time that one element is zeroed on its own.
const FLAGS_PER_STORE: usize = 8;

/// The copies that im2col makes for a block of output pixels. They are the same for every channel and sample.
pub(super) struct Im2colBlock {
    pub out_pixels: Range<usize>,
    /// The input pixels of one channel.
    channel_pixels: usize,
    /// The matrix's elements for one channel.
    channel_len: usize,
    /// The convolution's stride along the width.
    stride: usize,
    /// Ranges of a channel's matrix elements, each with the input pixel of its first element. The other pixels follow at
    /// the stride.
    spans: Vec<(Range<usize>, usize)>,
    /// A channel's matrix elements that are zero padding. A span continues over them if its later pixels stay on the
    /// stride. So if the output is as wide as the input, each filter element has a single span.
    padding: Vec<usize>,
    /// The same as a flag for each element, if so many are padding that a pass over all is faster. Otherwise it is empty.
    is_padding: Vec<bool>,
}

impl Im2colBlock {
    pub fn new(conv: &ConvKernel, out_pixels: Range<usize>) -> Result<Self> {
        let op = conv.op;
        let [.., height, width] = conv.input;
        let [.., filter_height, filter_width] = conv.weight;
        let out_width = conv.output[3];
        let stride = op.stride[1];
        let channel_len = filter_height * filter_width * out_pixels.len();
        let mut spans = Vec::<(Range<usize>, usize)>::new();
        let mut padding = Vec::new();
        let mut done = 0;
        for filter_element in 0..filter_height * filter_width {
            let dy = filter_element / filter_width * op.dilation[0];
            let dx = filter_element % filter_width * op.dilation[1];
            let Range { start: left, end: right } = inside(conv, 1, filter_element % filter_width);
            for out_row in out_pixels.start / out_width..out_pixels.end.div_ceil(out_width) {
                let in_row = (out_row * op.stride[0] + dy).checked_sub(op.padding[0]);
                let first = (out_row * out_width + left).max(out_pixels.start);
                let end = (out_row * out_width + right).min(out_pixels.end);
                let Some(in_row) = in_row.filter(|&in_row| in_row < height && first < end) else { continue };
                let start = filter_element * out_pixels.len() + first - out_pixels.start;
                let in_pixel = in_row * width + (first - out_row * out_width) * stride + dx - op.padding[1];
                memory::extend(&mut padding, done..start)?;
                done = start + end - first;
                match spans.last_mut() {
                    Some((span, span_pixel)) if *span_pixel + (start - span.start) * stride == in_pixel => {
                        span.end = done
                    }
                    _ => memory::extend(&mut spans, std::iter::once((start..done, in_pixel)))?,
                }
            }
        }
        memory::extend(&mut padding, done..channel_len)?;
        let mut is_padding = Vec::new();
        if padding.len() * FLAGS_PER_STORE > channel_len {
            memory::extend(&mut is_padding, std::iter::repeat_n(false, channel_len))?;
            padding.iter().for_each(|&element| is_padding[element] = true);
        }
        Ok(Self { out_pixels, channel_pixels: height * width, channel_len, stride, spans, padding, is_padding })
    }

    /// `rows` are those of one channel.
    fn zero_padding<T: Float, const N: usize>(&self, rows: &mut [[T; N]]) {
        if N > 1 || self.is_padding.is_empty() {
            return self.padding.iter().for_each(|&element| rows[element] = [T::zeroed(); N]);
        }
        let is_padding = &self.is_padding[..];
        let elements = &mut rows.as_flattened_mut()[..is_padding.len()];
        vectorized!(for i in 0..is_padding.len().min(elements.len()) {
            elements[i] = std::hint::select_unpredictable(is_padding[i], T::zeroed(), elements[i]);
        })
    }

    /// Each pixel has `N` samples.
    pub fn im2col<T: Float, const N: usize>(&self, image: &[[T; N]], columns: &mut [[T; N]]) {
        for (channel, rows) in columns.chunks_exact_mut(self.channel_len).enumerate() {
            for (span, first_pixel) in &self.spans {
                let to = &mut rows[span.clone()];
                let from = &image[channel * self.channel_pixels + first_pixel..];
                match self.stride {
                    1 => to.copy_from_slice(&from[..to.len()]),
                    stride => to.iter_mut().enumerate().for_each(|(i, to)| *to = from[i * stride]),
                }
            }
            self.zero_padding(rows);
        }
    }

    /// Adds each element of `columns` to its pixel of `image`. It zeroes the padding in `columns` first.
    pub fn col2im<T: Float, const N: usize>(&self, columns: &mut [[T; N]], image: &mut [[T; N]]) {
        vectorized!(for (channel, rows) in columns.chunks_exact_mut(self.channel_len).enumerate() {
            self.zero_padding(rows);
            for (span, first_pixel) in &self.spans {
                let terms = &rows[span.clone()];
                let sums = &mut image[channel * self.channel_pixels + first_pixel..];
                if self.stride == 1 {
                    let sums = sums.as_flattened_mut();
                    let terms = terms.as_flattened();
                    for_each_piece!(terms.len(), |at, M| fold_into::<T, M>(
                        piece_mut(sums, at),
                        piece(terms, at),
                        T::plus
                    ));
                    continue;
                }
                for (i, term) in terms.iter().enumerate() {
                    fold_into(&mut sums[i * self.stride], term, T::plus);
                }
            }
        })
    }
}
