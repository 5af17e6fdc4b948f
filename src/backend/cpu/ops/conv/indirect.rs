//! Convolution as an indirect GEMM, which reads a padded copy of the images through tables of offsets and needs no im2col.
//!
//! That pays for few filters with many weights, whose im2col matrix would take longer to write than to multiply.
//!
//! | Result | Its rows | The terms of a sum | Its columns, which vectors lie along |
//! |---|---|---|---|
//! | The output | Output pixels | Input channels and taps | Filters |
//! | The weights' gradient | Input channels and taps | Output pixels | Filters |
//! | The input's gradient | Input pixels of one phase of the stride | Filters, and the taps that reach those | Input channels |

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use pulp::Simd;

use super::super::gemm::{COLUMN_UNIT, SimdFloat};
use crate::backend::cpu::scratch;
use crate::backend::cpu::simd::{self, outlined};
use crate::backend::cpu::team::Team;
use crate::base::{Result, memory, shape};
use crate::compile::ConvKernel;
use crate::graph::ConvPart;

/// The rows that are summed together in registers, and the most that a task takes.
const STRIP_ROWS: usize = 6;
const TASK_ROWS: usize = 16 * STRIP_ROWS;
/// The terms whose part of a panel stays in the L1 cache while the rows of a task pass.
const BLOCK_TERMS: usize = 256;

/// One term's factors for [`COLUMN_UNIT`] columns, or one row's sums. A panel has one for each term.
type Columns<T> = [T; COLUMN_UNIT];

/// What a row or a term adds to two positions.
#[derive(Clone, Copy)]
struct Offsets {
    padded: usize,
    /// In the result for a row, and in the operand that is packed for a term.
    other: usize,
}

struct IndirectGemm {
    rows: Vec<Offsets>,
    terms: Vec<Offsets>,
}

/// The images that get padded: the output's gradient for that of the input, and otherwise the input.
#[derive(Clone, Copy)]
struct Padding {
    sizes: [usize; 4],
    /// The zeros above and to the left.
    before: [usize; 2],
    padded: [usize; 2],
}

pub(in crate::backend::cpu::ops) struct IndirectConv {
    part: ConvPart,
    padding: Padding,
    gemms: Vec<IndirectGemm>,
    columns: usize,
    /// From one column to the next: in the operand that is packed, and in the result.
    column_strides: [usize; 2],
}

impl Padding {
    fn of(conv: &ConvKernel) -> Self {
        let op = conv.op;
        let is_transposed = op.part == ConvPart::Input;
        let sizes = if is_transposed { conv.output } else { conv.input };
        let reach = |axis: usize| (conv.weight[2 + axis] - 1) * op.dilation[axis];
        let before = [0, 1].map(|axis| if is_transposed { reach(axis) / op.stride[axis] } else { op.padding[axis] });
        let padded = [0, 1].map(|axis| match is_transposed {
            true => {
                before[axis] + sizes[2 + axis].max((conv.input[2 + axis] + op.padding[axis]).div_ceil(op.stride[axis]))
            }
            false => sizes[2 + axis] + 2 * before[axis],
        });
        Self { sizes, before, padded }
    }

    fn plane_len(self) -> usize {
        self.padded[0].saturating_mul(self.padded[1])
    }

    fn planes(self) -> usize {
        self.sizes[0] * self.sizes[1]
    }

    /// Copies one plane.
    fn fill<T: SimdFloat>(self, from: &[T], to: &mut [T]) {
        to.fill(T::zeroed());
        let lines = to.chunks_exact_mut(self.padded[1]).skip(self.before[0]);
        for (to, from) in lines.zip(from.chunks_exact(self.sizes[3])) {
            to[self.before[1]..][..from.len()].copy_from_slice(from);
        }
    }
}

/// Its rough time in cycles, or `None` for one that it does not take.
pub(super) fn cycles(conv: &ConvKernel) -> Option<f64> {
    const MULTIPLY_ADD: f64 = 1.0 / 30.0;
    const SCALAR_MOVE: f64 = 1.5;
    const PADDED_MOVE: f64 = 1.0;
    let padding = Padding::of(conv);
    let [input, weight, output] = [conv.input, conv.weight, conv.output].map(|sizes| shape::count(&sizes) as f64);
    let (columns, moved) = match conv.op.part {
        ConvPart::Input => (conv.weight[1], weight + input),
        ConvPart::Weight | ConvPart::Output => (conv.weight[0], weight + output),
    };
    let products = (conv.terms() / columns) as f64 * columns.next_multiple_of(COLUMN_UNIT) as f64;
    let padded = padding.planes() as f64 * padding.plane_len() as f64;
    (conv.op.groups == 1).then_some(products * MULTIPLY_ADD + moved * SCALAR_MOVE + padded * PADDED_MOVE)
}

/// For each of `count` planes, every pair of a position down and one across. Those are in the padded plane, and in the
/// other tensor's, which is `width` wide. `strides` lead from one plane to the next.
fn table(
    padding: Padding,
    count: usize,
    strides: Offsets,
    axes: [Vec<Offsets>; 2],
    width: usize,
) -> Result<Vec<Offsets>> {
    let [downs, acrosses] = &axes;
    let mut all = Vec::new();
    for (plane, down) in (0..count).flat_map(|plane| downs.iter().map(move |down| (plane, down))) {
        let offsets = acrosses.iter().map(|across| Offsets {
            padded: plane * strides.padded + down.padded * padding.padded[1] + across.padded,
            other: plane * strides.other + down.other * width + across.other,
        });
        memory::extend(&mut all, offsets)?;
    }
    Ok(all)
}

impl IndirectConv {
    pub fn new(conv: &ConvKernel) -> Result<Self> {
        let op = conv.op;
        let padding = Padding::of(conv);
        let [filters, channels, ..] = conv.weight;
        let [input_pixels, taps, output_pixels] =
            [conv.input, conv.weight, conv.output].map(|sizes| shape::count(&sizes[2..]));
        let pixels = |of: [usize; 4], axes| {
            let strides = Offsets { padded: padding.sizes[1] * padding.plane_len(), other: shape::count(&of[1..]) };
            table(padding, of[0], strides, axes, of[3])
        };
        let weights = |stride: usize, axes| {
            let strides = Offsets { padded: padding.plane_len(), other: stride };
            table(padding, padding.sizes[1], strides, axes, conv.weight[3])
        };
        if op.part != ConvPart::Input {
            let spaced = |sizes: [usize; 4], steps: [usize; 2]| {
                [0, 1].map(|axis| {
                    Vec::from_iter((0..sizes[2 + axis]).map(|i| Offsets { padded: i * steps[axis], other: i }))
                })
            };
            let pixels = pixels(conv.output, spaced(conv.output, op.stride))?;
            let weights = weights(taps, spaced(conv.weight, op.dilation))?;
            let (gemm, column_strides) = match op.part {
                ConvPart::Output => (IndirectGemm { rows: pixels, terms: weights }, [conv.depth(), output_pixels]),
                _ => (IndirectGemm { rows: weights, terms: pixels }, [output_pixels, conv.depth()]),
            };
            return Ok(Self { part: op.part, padding, gemms: vec![gemm], columns: filters, column_strides });
        }
        // A tap reaches an input pixel if their distances from the padding's corner leave the same remainder by the stride.
        let phases = |axis: usize| 0..op.stride[axis].min(conv.input[2 + axis]);
        let gemms = phases(0).flat_map(|down| phases(1).map(move |across| [down, across])).map(|first| {
            let places = [0, 1].map(|axis| {
                let own = (first[axis]..conv.input[2 + axis]).step_by(op.stride[axis]);
                own.map(|i| Offsets { padded: (i + op.padding[axis]) / op.stride[axis], other: i }).collect()
            });
            let reaching = [0, 1].map(|axis| {
                let [stride, dilation] = [op.stride[axis], op.dilation[axis]];
                let phase = (first[axis] + op.padding[axis]) % stride;
                let own = (0..conv.weight[2 + axis]).filter(|tap| tap * dilation % stride == phase);
                own.map(|tap| Offsets { padded: padding.before[axis] - tap * dilation / stride, other: tap }).collect()
            });
            Ok(IndirectGemm { rows: pixels(conv.input, places)?, terms: weights(conv.depth(), reaching)? })
        });
        let gemms = gemms.collect::<Result<_>>()?;
        Ok(Self { part: op.part, padding, gemms, columns: channels, column_strides: [taps, input_pixels] })
    }

    fn panels(&self) -> usize {
        self.columns.div_ceil(COLUMN_UNIT)
    }

    /// The elements of the padded images, and of the panels of the largest GEMM.
    fn scratch_lens(&self) -> [usize; 2] {
        let terms = self.gemms.iter().map(|gemm| gemm.terms.len()).max().unwrap_or(0);
        [self.padding.planes() * self.padding.plane_len(), self.panels() * terms * COLUMN_UNIT]
    }

    pub fn reserved_bytes(&self, element_size: usize) -> usize {
        self.scratch_lens().map(|len| scratch::padded(len * element_size)).iter().sum()
    }

    /// # Safety
    /// As in [`ops`](crate::backend::cpu::ops), for the addresses of the input, the weights and the output.
    pub unsafe fn run<T: SimdFloat>(&self, team: &Team, [x, w, y]: [usize; 3], mut reserved: &mut [u8]) {
        let [images, operand, result] = match self.part {
            ConvPart::Input => [y, w, x],
            ConvPart::Weight => [x, y, w],
            ConvPart::Output => [x, w, y],
        };
        let [padded, panels] =
            self.scratch_lens().map(|len| scratch::take(&mut reserved, len * size_of::<T>()).as_mut_ptr() as usize);
        let most_tasks = 4 * team.size();
        let lens = [shape::count(&self.padding.sizes[2..]), self.padding.plane_len()];
        // SAFETY: both tensors have this plane, and no other task has it.
        team.for_each_share(self.padding.planes(), most_tasks, |plane| unsafe {
            let from = from_raw_parts((images as *const T).add(plane * lens[0]), lens[0]);
            self.padding.fill(from, from_raw_parts_mut((padded as *mut T).add(plane * lens[1]), lens[1]));
        });
        for IndirectGemm { rows, terms } in &self.gemms {
            let panel_at = |number: usize| (panels as *mut Columns<T>).wrapping_add(number * terms.len());
            let blocks = terms.len().div_ceil(BLOCK_TERMS);
            team.for_each_share(self.panels() * blocks, most_tasks, |task| {
                let first = task % blocks * BLOCK_TERMS;
                let terms = &terms[first..terms.len().min(first + BLOCK_TERMS)];
                // SAFETY: no other task has this part of a panel, and the offsets lie within the operand.
                unsafe {
                    let to = from_raw_parts_mut(panel_at(task / blocks).add(first), terms.len());
                    to.fill([T::zeroed(); COLUMN_UNIT]);
                    for (lane, column) in self.columns_of(task / blocks).enumerate() {
                        let from = (operand as *const T).add(column * self.column_strides[0]);
                        to.iter_mut().zip(terms).for_each(|(to, term)| to[lane] = *from.add(term.other));
                    }
                }
            });
            // A row's sum does not depend on which others a task has.
            let task_rows =
                (rows.len() * self.panels()).div_ceil(most_tasks).next_multiple_of(STRIP_ROWS).min(TASK_ROWS);
            team.for_each(rows.len().div_ceil(task_rows) * self.panels(), |task| {
                let [first, panel] = [task / self.panels() * task_rows, task % self.panels()];
                let rows = &rows[first..rows.len().min(first + task_rows)];
                let sums = &mut [[T::zeroed(); COLUMN_UNIT]; TASK_ROWS];
                // SAFETY: the panel has been packed, the offsets lie within their tensors, and no other task has these results.
                unsafe {
                    let factors = from_raw_parts(panel_at(panel), terms.len());
                    simd::dispatch(IndirectTask { padded: padded as *const T, rows, terms, factors, sums });
                    for (lane, column) in self.columns_of(panel).enumerate() {
                        let to = (result as *mut T).add(column * self.column_strides[1]);
                        rows.iter().zip(&*sums).for_each(|(row, sums)| *to.add(row.other) = sums[lane]);
                    }
                }
            });
        }
    }

    fn columns_of(&self, panel: usize) -> Range<usize> {
        panel * COLUMN_UNIT..self.columns.min((panel + 1) * COLUMN_UNIT)
    }
}

/// Only [`IndirectConv::run`] makes one. The offsets of any row and any term add up to a position within `padded`.
struct IndirectTask<'a, T> {
    padded: *const T,
    rows: &'a [Offsets],
    terms: &'a [Offsets],
    factors: &'a [Columns<T>],
    sums: &'a mut [Columns<T>; TASK_ROWS],
}

impl<T: SimdFloat> pulp::WithSimd for IndirectTask<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if T::vector_len::<S>() == COLUMN_UNIT { self.run::<S, 1>(simd) } else { self.run::<S, 2>(simd) }
    }
}

#[allow(clippy::needless_range_loop, reason = "plain counted loops unroll, which keeps the accumulators in registers")]
impl<T: SimdFloat> IndirectTask<'_, T> {
    /// Takes `V` vectors of the columns at a time.
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        for (terms, factors) in self.terms.chunks(BLOCK_TERMS).zip(self.factors.chunks(BLOCK_TERMS)) {
            for (rows, totals) in self.rows.chunks(STRIP_ROWS).zip(self.sums.as_chunks_mut::<STRIP_ROWS>().0) {
                // A strip that reaches past the last row repeats that row.
                let starts: [_; STRIP_ROWS] =
                    std::array::from_fn(|row| self.padded.wrapping_add(rows[row.min(rows.len() - 1)].padded));
                for lane in (0..COLUMN_UNIT).step_by(V * T::vector_len::<S>()) {
                    // SAFETY: see the type, and the vectors lie within the columns.
                    outlined(
                        simd,
                        #[inline(always)]
                        || unsafe {
                            let mut sums = [[T::from_i64(0).splat(simd); V]; STRIP_ROWS];
                            for (term, factors) in terms.iter().zip(factors) {
                                let right = factors.as_ptr().add(lane).cast::<[T::SimdVector<S>; V]>().read_unaligned();
                                for row in 0..STRIP_ROWS {
                                    let left = starts[row].add(term.padded).read().splat(simd);
                                    for vector in 0..V {
                                        sums[row][vector] =
                                            T::vector_mul_add(simd, left, right[vector], sums[row][vector]);
                                    }
                                }
                            }
                            for row in 0..STRIP_ROWS {
                                for vector in 0..V {
                                    let total =
                                        totals[row].as_mut_ptr().add(lane).cast::<T::SimdVector<S>>().add(vector);
                                    total.write_unaligned(T::vector_add(
                                        simd,
                                        total.read_unaligned(),
                                        sums[row][vector],
                                    ));
                                }
                            }
                        },
                    );
                }
            }
        }
    }
}
