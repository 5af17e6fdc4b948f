//! Moves pixels between an image and the matrix of its patches, which has a row for each channel and tap.

use std::ops::Range;

use super::math::Float;
use crate::compile::Convolution;

/// Where the patches of a band of the output's places lie in an image. All channels and samples share it.
pub(super) struct Band {
    pub places: Range<usize>,
    /// The pixels of one channel.
    plane: usize,
    stride: usize,
    /// Stretches of one channel's rows, each with the position of its first pixel. The others follow at the stride.
    runs: Vec<(Range<usize>, usize)>,
    /// The elements of those rows that stand for padding. A run goes on over them if its pixels are in step, which
    /// makes one run of a whole tap where the output is as wide as the image.
    padding: Vec<usize>,
    /// The elements of one channel's rows.
    len: usize,
}

impl Band {
    pub fn new(conv: &Convolution, places: Range<usize>) -> Self {
        let op = conv.op;
        let [.., height, width] = conv.input;
        let [.., down, across] = conv.weight;
        let columns = conv.output[3];
        let stride = op.stride[1];
        let len = down * across * places.len();
        let mut runs = Vec::<(Range<usize>, usize)>::new();
        let mut padding = Vec::new();
        let mut done = 0;
        for tap in 0..down * across {
            let shift = tap % across * op.dilation[1];
            let [left, right] =
                [0, width].map(|edge| (edge + op.padding[1]).saturating_sub(shift).div_ceil(stride).min(columns));
            for row in places.start / columns..places.end.div_ceil(columns) {
                let source = (row * op.stride[0] + tap / across * op.dilation[0]).checked_sub(op.padding[0]);
                let first = (row * columns + left).max(places.start);
                let end = (row * columns + right).min(places.end);
                let Some(source) = source.filter(|&source| source < height && first < end) else { continue };
                let start = tap * places.len() + first - places.start;
                let pixel = source * width + (first - row * columns) * stride + shift - op.padding[1];
                padding.extend(done..start);
                done = start + end - first;
                match runs.last_mut() {
                    Some((run, from)) if *from + (start - run.start) * stride == pixel => run.end = done,
                    _ => runs.push((start..done, pixel)),
                }
            }
        }
        padding.extend(done..len);
        Self { places, plane: height * width, stride, runs, padding, len }
    }

    pub fn cut<T: Float>(&self, image: &[T], patches: &mut [T]) {
        for (channel, rows) in patches.chunks_exact_mut(self.len).enumerate() {
            for (run, first) in &self.runs {
                let to = &mut rows[run.clone()];
                let from = &image[channel * self.plane + first..];
                match self.stride {
                    1 => to.copy_from_slice(&from[..to.len()]),
                    stride => to.iter_mut().enumerate().for_each(|(i, to)| *to = from[i * stride]),
                }
            }
            self.padding.iter().for_each(|&element| rows[element] = T::from_i64(0));
        }
    }

    /// Adds each element of the patches to its pixel.
    pub fn paste<T: Float>(&self, patches: &mut [T], image: &mut [T]) {
        for (channel, rows) in patches.chunks_exact_mut(self.len).enumerate() {
            self.padding.iter().for_each(|&element| rows[element] = T::from_i64(0));
            for (run, first) in &self.runs {
                let terms = &rows[run.clone()];
                let sums = &mut image[channel * self.plane + first..];
                match self.stride {
                    1 => sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = *sum + term),
                    stride => {
                        terms.iter().enumerate().for_each(|(i, &term)| sums[i * stride] = sums[i * stride] + term)
                    }
                }
            }
        }
    }
}
