//! Maps that read or write an operand across its rows, as through a transpose.
//!
//! If a warp took 32 neighbouring points, each of its loads would use one element of 32 lines of memory. So a block takes
//! a tile of both axes, and a warp 8 vectors on each of 4 rows. The block uses all of each sector that it has fetched
//! while that is still in its L1 cache, so no shared memory is needed.

use crate::compile::{Atom, FusedKernel, Index, POINT};

/// A tile has this many rows, and as many vectors in each.
const SIDE: usize = 32;
/// With a shorter row, or fewer of them, a block's neighbouring points already share their sectors.
const MIN_SIDE: usize = 8;

/// The points as matrices, along whose columns some operand is contiguous.
#[derive(Clone, Copy)]
pub(super) struct Transposition {
    rows: usize,
    /// The vectors of a row.
    width: usize,
    matrices: usize,
}

impl Transposition {
    pub const THREADS: usize = 256;
    pub const ITERATIONS: usize = SIDE * SIDE / Self::THREADS;

    /// The one for the largest such operand of a map, unless that is small beside the map.
    pub fn of(kernel: &FusedKernel, vector: usize) -> Option<Self> {
        let points = kernel.lanes.points();
        let all = Index::axis(POINT, points);
        let of_access = |(_, index): (usize, &Index)| {
            let (row_len, rows) = index.terms().iter().find_map(|(atom, factor)| match atom {
                Atom::Digit { of, divisor, size } if *factor == 1 && **of == all => {
                    Some((*divisor as usize, *size as usize))
                }
                _ => None,
            })?;
            let elements = index.terms().iter().map(|(atom, _)| atom.size() as usize).fold(1, usize::saturating_mul);
            let fits = row_len.is_multiple_of(vector) && points.is_multiple_of(rows * row_len);
            let pays = rows >= MIN_SIDE && row_len / vector >= 2 * MIN_SIDE && elements >= points / 2;
            (fits && pays)
                .then_some((elements, Self { rows, width: row_len / vector, matrices: points / rows / row_len }))
        };
        kernel.accesses().filter_map(of_access).max_by_key(|&(elements, _)| elements).map(|(_, found)| found)
    }

    pub fn blocks(self) -> usize {
        self.matrices * self.rows.div_ceil(SIDE) * self.width.div_ceil(SIDE)
    }

    /// The number of the vector that a thread takes in iteration `i`, and the conditions for there being one.
    pub fn vector_number(self) -> (String, Vec<Option<String>>) {
        let Self { rows, width, .. } = self;
        let [down, across] = [rows, width].map(|size| size.div_ceil(SIDE));
        let row =
            format!("idx(block) / {across} % {down} * {SIDE} + i * 8 + threadIdx.x / 128 * 4 + threadIdx.x % 32 / 8");
        let column = format!("idx(block) % {across} * {SIDE} + threadIdx.x / 32 % 4 * 8 + threadIdx.x % 8");
        let number = format!("(idx(block) / {} * {rows} + {row}) * {width} + {column}", across * down);
        let inside =
            |(number, size): (String, usize)| (!size.is_multiple_of(SIDE)).then(|| format!("{number} < {size}"));
        (number, [(row, rows), (column, width)].map(inside).into())
    }
}
