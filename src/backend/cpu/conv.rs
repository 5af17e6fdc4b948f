//! Convolutions as matrix products. The patches of a band of an image are copied into the columns of a matrix,
//! which stays in the cache.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::math::Float;
use super::patches::Band;
use super::product::{Grid, Multiply, Real};
use super::scratch::Scratch;
use super::team::Team;
use crate::base::shape;
use crate::compile::Convolution;
use crate::graph::ConvPart;

/// The elements of the patches of one band. Deep filters get more, up to the second number, so that a band
/// has the places that make a product efficient.
const BAND: [usize; 2] = [1 << 17, 1 << 22];
const EFFICIENT_PLACES: usize = 128;
/// A weight's gradient is summed in this many shares of the batch, however many threads there are.
const SHARES: usize = 8;

/// # Safety
/// As in [`whole`](super::whole).
pub(super) unsafe fn conv<T: Real>(team: &Team, conv: &Convolution, [first, second, result]: [usize; 3]) {
    let op = conv.op;
    let [batch, ..] = conv.input;
    let [.., down, across] = conv.output;
    let depth = conv.depth();
    let [x, w, y] = op.part.arrange(result, [first, second]);
    let zero = T::from_i64(0);
    let filters = conv.weight[0] / op.groups;
    let image = shape::count(&conv.input[1..]) / op.groups;
    let all = down * across;
    let count = shape::count(&conv.weight);
    let longest = (BAND[0] / depth).max(EFFICIENT_PLACES.min(BAND[1] / depth)).max(1);
    let length = all.div_ceil(all.div_ceil(longest));
    let bands: Vec<_> = (0..all).step_by(length).map(|first| Band::new(conv, first..all.min(first + length))).collect();

    // Does one group of one sample, with the weights at `w`.
    let run = |number: usize, w: usize, is_alone: bool| {
        let mut scratch = Scratch::<T>::new(depth * length);
        let pixels = Grid::<T>::at(x, number * image, 1).0;
        let weights = Grid::at(w, number % op.groups * filters * depth, depth);
        // SAFETY: only this call touches the image and the output of this group and sample, and the weights if it
        // writes them. The patches have `depth` rows of `places`.
        unsafe {
            if op.part == ConvPart::Input {
                from_raw_parts_mut(pixels, image).fill(zero);
            }
            for band in &bands {
                let places = band.places.len();
                let patches = &mut scratch[..depth * band.places.len()];
                let multiply = |product: Multiply<T>| if is_alone { product.run_on(team) } else { product.run() };
                let output = Grid::at(y, number * filters * all + band.places.start, all);
                if op.part == ConvPart::Input {
                    multiply(Multiply::new([Grid::of(patches, places), weights.t(), output], [depth, places, filters]));
                    band.paste(patches, from_raw_parts_mut(pixels, image));
                    continue;
                }
                band.cut(from_raw_parts(pixels, image), patches);
                let patches = Grid::of(patches, places);
                match op.part {
                    ConvPart::Output => multiply(Multiply::new([output, weights, patches], [filters, places, depth])),
                    _ => multiply(Multiply::new([weights, output, patches.t()], [filters, depth, places]).adding(true)),
                }
            }
        }
    };
    // Tasks that are too few for the team take turns, and share it within their products.
    let spread = |tasks: usize, task: &(dyn Fn(usize, bool) + Sync)| match tasks < team.size() {
        true => (0..tasks).for_each(|number| task(number, true)),
        false => team.for_each(tasks, |number| task(number, false)),
    };
    if op.part != ConvPart::Weight {
        return spread(batch * op.groups, &|number, is_alone| run(number, w, is_alone));
    }
    let shares = SHARES.min(batch);
    let mut sums = Scratch::<T>::new(shares * count);
    sums.fill(zero);
    let start = sums.as_mut_ptr() as usize;
    spread(shares, &|share, is_alone| {
        let numbers = batch * share / shares * op.groups..batch * (share + 1) / shares * op.groups;
        numbers.for_each(|number| run(number, start + share * count * size_of::<T>(), is_alone));
    });
    // SAFETY: the result has `parts` times these elements.
    let (total, others) = unsafe { from_raw_parts_mut(w as *mut T, conv.parts * count) }.split_at_mut(count);
    others.fill(zero);
    add_up(&sums, total);
}

/// # Safety
/// As in [`whole`](super::whole).
pub(super) unsafe fn sum_parts<T: Float>(parts: usize, count: usize, [from, to]: [usize; 2]) {
    // SAFETY: these are their sizes, and they do not overlap.
    unsafe { add_up(from_raw_parts(from as *const T, parts * count), from_raw_parts_mut(to as *mut T, count)) }
}

fn add_up<T: Float>(parts: &[T], total: &mut [T]) {
    total.copy_from_slice(&parts[..total.len()]);
    for part in parts.chunks_exact(total.len()).skip(1) {
        total.iter_mut().zip(part).for_each(|(sum, &term)| *sum = *sum + term);
    }
}
