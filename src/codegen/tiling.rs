//! How a fused kernel's loops are spread over threads, and which of its accesses are vectors.
//!
//! In a large kernel, a thread takes a *run* of neighbouring elements at a time: of a lane in a row kernel, and of
//! the points otherwise. An access that moves in step with the run is one vector.

use crate::base::shape::Lanes;
use crate::compile::{Atom, Expr, Index, Kernel, POINT, Param, STEP, VECTOR_BYTES};

pub(super) const WARP: usize = 32;
pub(super) const MOST_THREADS: usize = 1024;
const MAP_THREADS: usize = 256;
/// A smaller kernel is bound by latency, so it spreads over more threads.
const LARGE_ELEMENTS: usize = 1 << 17;
/// With runs, a column kernel shares up to 1,024 parts of each total, in 48 KiB.
const SHARED_TOTAL_BYTES: usize = 48;
/// A thread keeps values in registers between two passes over a lane if it has at most this many
/// elements of it. With more, it computes them again.
pub(super) const KEPT_ELEMENTS: usize = 16;

/// What a block takes of a kernel.
#[derive(Clone, Copy)]
pub(super) enum Share {
    /// Whatever suits the kernel.
    Free { most_threads: usize },
    /// A `band` of all `rows`.
    Rows { band: usize, rows: usize, threads: usize },
    /// The tile of a product, whose rows have this `width`.
    Tile { sides: [usize; 2], width: usize, threads: usize },
}

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub share: Share,
    /// The points, or runs of points, that a block works on at once.
    pub slots: usize,
    /// The threads that share a slot's lanes.
    pub sharers: usize,
    /// How many runs each thread takes in turn.
    pub turns: usize,
    pub run: usize,
    pub blocks: usize,
}

impl Tiling {
    pub fn new(kernel: &Kernel, share: Share) -> Self {
        let lanes = kernel.lanes;
        let (band, rows, width, extent, threads) = match share {
            Share::Free { most_threads } => return Self::free(kernel, most_threads),
            Share::Rows { band, rows, threads } => {
                (band, rows, lanes.elements() / rows, lanes.elements() / rows, threads)
            }
            Share::Tile { sides: [band, columns], width, threads } => (band, band, columns, width, threads),
        };
        let run = Runs::choose(kernel, extent, band * width / threads);
        let slots = if lanes.len == 1 { threads } else { band };
        let turns = (band * width / run).div_ceil(threads);
        Self { share, slots, sharers: threads / slots, turns, run, blocks: rows.div_ceil(band) }
    }

    fn free(kernel: &Kernel, most_threads: usize) -> Self {
        let share = Share::Free { most_threads };
        let lanes = kernel.lanes;
        let extent = if along(lanes) == STEP { lanes.len } else { lanes.points() };
        let is_long = along(lanes) == STEP && lanes.len >= 4 * WARP;
        let run = Runs::choose(
            kernel,
            extent,
            if lanes.elements() > LARGE_ELEMENTS {
                8
            } else if is_long {
                4
            } else {
                1
            },
        );
        let all = lanes.points() / if along(lanes) == POINT { run } else { 1 };
        let len = lanes.len;
        if len == 1 {
            let turns = if lanes.elements() <= 1 << 19 {
                1
            } else if run == 1 {
                4
            } else {
                2
            };
            return Self {
                share,
                slots: MAP_THREADS,
                sharers: 1,
                turns,
                run,
                blocks: all.div_ceil(MAP_THREADS * turns),
            };
        }
        let wanted = len.div_ceil(if lanes.elements() <= LARGE_ELEMENTS { 2 } else { 4 }).next_power_of_two();
        let (slots, sharers) = match (lanes.inner, run) {
            (1, _) => {
                // Runs give a thread enough loads in flight, so it takes more elements, and shares with fewer.
                let wanted = if run == 1 {
                    wanted
                } else if lanes.elements() <= LARGE_ELEMENTS {
                    (len / run).next_power_of_two()
                } else {
                    len.div_ceil(KEPT_ELEMENTS).next_power_of_two()
                };
                let sharers = wanted.clamp((len / run).next_power_of_two().min(WARP), most_threads);
                ((128 / sharers).max(1), sharers)
            }
            (_, 1) => {
                let across = all.next_power_of_two().min(WARP);
                let sharers = wanted.min(if all >= 1 << 15 { 8 } else { most_threads.min(512) / across });
                (across.max(128 / sharers), sharers)
            }
            _ => {
                let sharers = wanted.min(16);
                ((64 / run).max(128 / sharers), sharers)
            }
        };
        let steps = len / if along(lanes) == STEP { run } else { 1 };
        Self { share, slots, sharers, turns: steps.div_ceil(sharers), run, blocks: all.div_ceil(slots) }
    }

    pub fn threads(self) -> usize {
        self.slots * self.sharers
    }
}

/// The counter that runs lie along.
pub(super) fn along(lanes: Lanes) -> usize {
    if lanes.len > 1 && lanes.inner == 1 { STEP } else { POINT }
}

/// How an access moves within a run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    Steady,
    /// By one at each element, from a multiple of the run's length.
    Vector,
    Scattered,
}

pub(super) struct Runs<'a> {
    kernel: &'a Kernel,
    len: i64,
    /// For each value, whether it is the same throughout a run.
    steady: Vec<bool>,
}

impl<'a> Runs<'a> {
    pub fn new(kernel: &'a Kernel, len: usize) -> Self {
        let mut runs = Self { kernel, len: len as i64, steady: Vec::new() };
        for value in &kernel.values {
            runs.steady.push(match value.expr.index() {
                Some(index) => runs.of_index(index) == Pace::Steady,
                None if matches!(value.expr, Expr::Reduce(..)) => along(kernel.lanes) == STEP,
                None => value.expr.operands().iter().all(|&operand| runs.steady[operand]),
            });
        }
        runs
    }

    /// The longest run, of at `most` so many elements, that divides `extent` and whose vectors fit [`VECTOR_BYTES`], if
    /// that makes most of the traffic vectors.
    fn choose(kernel: &Kernel, extent: usize, most: usize) -> usize {
        let lanes = kernel.lanes;
        let accesses: Vec<_> = kernel.accesses().filter(|&(param, _)| kernel.product != Some(param)).collect();
        // The totals of a column kernel pass through shared memory, which has room for only so many.
        let totals = kernel.values.iter().filter(|value| lanes.inner > 1 && matches!(value.expr, Expr::Reduce(..)));
        let sizes = totals.map(|total| total.dtype.size());
        let widest_total = sizes.clone().max().unwrap_or(0);
        let have_room = sizes.sum::<usize>() <= SHARED_TOTAL_BYTES;
        let pays = |&len: &usize| {
            let runs = Runs::new(kernel, len);
            let mut widest = widest_total;
            let mut balance = 0_i128;
            for &(param, index) in &accesses {
                let Param::Buffer { dtype, .. } = kernel.params[param] else { continue };
                let bytes = i128::from(index.greatest() + 1).min(lanes.elements() as i128) * dtype.size() as i128;
                match runs.of_access(param, index) {
                    Pace::Vector => (widest, balance) = (widest.max(dtype.size()), balance + bytes),
                    Pace::Scattered => balance -= bytes,
                    Pace::Steady => {}
                }
            }
            have_room && balance > 0 && widest * len <= VECTOR_BYTES
        };
        [8, 4, 2].into_iter().filter(|&len| len <= most && extent.is_multiple_of(len)).find(pays).unwrap_or(1)
    }

    pub fn of_access(&self, param: usize, index: &Index) -> Pace {
        match (self.of_index(index), self.kernel.params[param]) {
            (Pace::Vector, Param::Buffer { aligned: false, .. }) => Pace::Scattered,
            (pace, _) => pace,
        }
    }

    fn of_index(&self, index: &Index) -> Pace {
        let mut moving = 0;
        let mut is_aligned = index.offset() % self.len == 0;
        for (atom, factor) in index.terms() {
            match (self.of_atom(atom), factor) {
                (Pace::Steady, _) => is_aligned &= factor % self.len == 0,
                (Pace::Vector, 1) => moving += 1,
                _ => return Pace::Scattered,
            }
        }
        match moving {
            0 => Pace::Steady,
            1 if is_aligned => Pace::Vector,
            _ => Pace::Scattered,
        }
    }

    fn of_atom(&self, atom: &Atom) -> Pace {
        match atom {
            Atom::Axis { axis, .. } if *axis == along(self.kernel.lanes) => Pace::Vector,
            Atom::Axis { .. } => Pace::Steady,
            Atom::Value { value, .. } if self.steady[*value] => Pace::Steady,
            Atom::Value { .. } => Pace::Scattered,
            Atom::Digit { of, divisor, size } => match self.of_index(of) {
                Pace::Vector if divisor % self.len == 0 => Pace::Steady,
                Pace::Vector if *divisor == 1 && size % self.len == 0 => Pace::Vector,
                Pace::Steady => Pace::Steady,
                _ => Pace::Scattered,
            },
        }
    }
}
