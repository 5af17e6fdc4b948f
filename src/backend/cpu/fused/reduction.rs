//! Reductions of a register. The order of a sum depends on the lengths alone, and not on the SIMD width.
//! The JIT reduces most rows of `f32` itself, in an order of its own.

use super::super::math::{Numeric, reduce_row};
use super::super::simd::{fill, fold_into, for_each_piece, piece, piece_mut, vectorized};
use super::bytecode::Instruction;
use super::registers::{Registers, typed};
use super::tiling::TileRanges;
use crate::base::DType;
use crate::compile::{POINT, STEP};
use crate::graph::Reduce;

/// Rows up to this length are reduced several at a time, since adding up the accumulators of each would cost the most.
const MAX_SHORT_ROW: usize = 256;
const SHORT_ROWS_AT_ONCE: usize = 16;
/// The interleaved accumulators of a short row.
const ACCUMULATORS: usize = 8;

/// Reduces the lane of each point in a tile. In a column kernel, a total carries over from the lane's earlier tiles.
pub(super) fn reduce(
    kind: Reduce,
    instruction: &Instruction,
    registers: &mut Registers<'_>,
    tile: &TileRanges,
    is_column: bool,
) {
    let points = tile[POINT].len();
    let steps = tile[STEP].len();
    let from = instruction.operands[0];
    typed!(F32 | F64 | I64: instruction.dtype, |T| {
        registers.materialize::<T>(from, points * steps);
        let identity = T::from_value(kind.identity(instruction.dtype));
        registers.write(instruction.result, points, |registers, totals: &mut [T]| {
            let terms = registers.elements(from, points * steps);
            if is_column && tile[STEP].start == 0 {
                fill(totals, identity);
            }
            match kind {
                Reduce::Sum => accumulate(totals, terms, is_column, identity, Numeric::plus),
                Reduce::Max => accumulate(totals, terms, is_column, identity, Numeric::maximum),
                Reduce::Min => accumulate(totals, terms, is_column, identity, Numeric::minimum),
            }
        })
    })
}

/// Sets each total to the reduction of a row of `terms`, or folds a column of them into it.
fn accumulate<T: Numeric>(totals: &mut [T], terms: &[T], is_column: bool, identity: T, op: impl Fn(T, T) -> T + Copy) {
    let steps = terms.len() / totals.len();
    match steps {
        _ if is_column => vectorized!(fold_columns(totals, terms, op)),
        ..ACCUMULATORS => {
            for (point, total) in totals.iter_mut().enumerate() {
                *total = terms[point * steps..][..steps].iter().fold(identity, |total, &term| op(total, term));
            }
        }
        ACCUMULATORS..=MAX_SHORT_ROW => vectorized!(reduce_short_rows(totals, terms, steps, identity, op)),
        _ => vectorized!(for (point, total) in totals.iter_mut().enumerate() {
            *total = reduce_row(&terms[point * steps..][..steps], identity, op);
        }),
    }
}

#[inline(always)]
fn fold_columns<T: Numeric>(totals: &mut [T], terms: &[T], op: impl Fn(T, T) -> T + Copy) {
    let points = totals.len();
    for_each_piece!(points, |first, N| {
        let mut own = *piece::<T, N>(totals, first);
        let mut at = first;
        while at < terms.len() {
            fold_into(&mut own, piece(terms, at), op);
            at += points;
        }
        *piece_mut(totals, first) = own;
    });
}

#[inline(always)]
fn reduce_short_rows<T: Numeric>(
    totals: &mut [T],
    terms: &[T],
    steps: usize,
    identity: T,
    op: impl Fn(T, T) -> T + Copy,
) {
    // A row's last vector overlaps the one before, so only its end counts.
    let repeated = ACCUMULATORS - (steps - 1) % ACCUMULATORS - 1;
    let mut partial = [[identity; ACCUMULATORS]; SHORT_ROWS_AT_ONCE];
    for (block, totals) in totals.chunks_mut(SHORT_ROWS_AT_ONCE).enumerate() {
        for (row, partial) in partial[..totals.len()].iter_mut().enumerate() {
            let row = &terms[(block * SHORT_ROWS_AT_ONCE + row) * steps..][..steps];
            let mut own = *piece::<T, ACCUMULATORS>(row, steps - ACCUMULATORS);
            for (i, term) in own.iter_mut().enumerate() {
                *term = op(identity, std::hint::select_unpredictable((i as u32) < repeated as u32, identity, *term));
            }
            for terms in row[..steps - 1].as_chunks().0 {
                fold_into(&mut own, terms, op);
            }
            *partial = own;
        }
        let quarters: [T; 4 * SHORT_ROWS_AT_ONCE] = fold_pairs(partial.as_flattened(), op);
        let halves: [T; 2 * SHORT_ROWS_AT_ONCE] = fold_pairs(&quarters, op);
        let wholes: [T; SHORT_ROWS_AT_ONCE] = fold_pairs(&halves, op);
        totals.copy_from_slice(&wholes[..totals.len()]);
    }
}

#[inline(always)]
fn fold_pairs<T: Numeric, const N: usize>(terms: &[T], op: impl Fn(T, T) -> T) -> [T; N] {
    let mut results = [T::zeroed(); N];
    let pairs = piece::<_, N>(terms.as_chunks::<2>().0, 0);
    for i in 0..N {
        results[i] = op(pairs[i][0], pairs[i][1]);
    }
    results
}
