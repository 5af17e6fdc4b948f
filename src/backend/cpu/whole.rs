//! The ops that are not fused. Each takes the addresses that [`Work`](crate::compile::Work) lists.
//!
//! They share one contract: the memory has the sizes that the op's description implies, the result
//! overlaps no operand, and nothing else touches it during the call.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::{bf16, f16};

use super::math::Number;
use super::team::Team;
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Put, Scatter, SortPass};
use crate::graph::scalar::nan_last;

/// The fewest keys that are worth a task.
const SORTED_KEYS: usize = 1 << 10;

/// Calls `$function` with the register type of `$dtype`.
macro_rules! typed {
    ($dtype:expr, $function:ident $args:tt) => {
        match $dtype {
            DType::F32 => $function::<f32> $args,
            DType::F64 => $function::<f64> $args,
            DType::I64 => $function::<i64> $args,
            other => unreachable!("the compiler widens {other}"),
        }
    };
}

/// # Safety
/// See the module.
pub(super) unsafe fn cumsum(dtype: DType, lanes: Lanes, addresses: [usize; 2]) {
    unsafe fn run<T: Number>(lanes: Lanes, [from, to]: [usize; 2]) {
        // SAFETY: both hold the elements of `lanes`, and do not overlap.
        let (from, to) = unsafe {
            (from_raw_parts(from as *const T, lanes.elements()), from_raw_parts_mut(to as *mut T, lanes.elements()))
        };
        to.copy_from_slice(from);
        for block in to.chunks_exact_mut(lanes.len * lanes.inner) {
            for i in lanes.inner..block.len() {
                block[i] = block[i - lanes.inner].plus(block[i]);
            }
        }
    }
    // SAFETY: passed on from the caller.
    unsafe { typed!(dtype, run(lanes, addresses)) }
}

/// # Safety
/// See the module.
pub(super) unsafe fn scatter_add(scatter: &Scatter, addresses: [usize; 3]) {
    unsafe fn run<T: Number>(&Scatter { lanes, size, shared, .. }: &Scatter, [values, indices, sums]: [usize; 3]) {
        // SAFETY: these are the sizes that `Scatter` describes, and the result overlaps neither operand.
        let (values, indices, sums) = unsafe {
            (
                from_raw_parts(values as *const T, lanes.elements()),
                from_raw_parts(indices as *const i64, if shared { lanes.len } else { lanes.elements() }),
                from_raw_parts_mut(sums as *mut T, lanes.points() * size),
            )
        };
        sums.fill(T::from_i64(0));
        // One index stands for `width` neighbouring values.
        let width = if shared { lanes.inner } else { 1 };
        for ((number, terms), &index) in values.chunks_exact(width).enumerate().zip(indices.iter().cycle()) {
            if (0..size as i64).contains(&index) {
                let outer = number * width / (lanes.len * lanes.inner);
                let inner = number * width % lanes.inner;
                let row = &mut sums[(outer * size + index as usize) * lanes.inner + inner..][..width];
                row.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = sum.plus(term));
            }
        }
    }
    // SAFETY: passed on from the caller.
    unsafe { typed!(scatter.dtype, run(scatter, addresses)) }
}

/// Sorts each run afresh, so it needs nothing from the pass before.
///
/// # Safety
/// See the module.
pub(super) unsafe fn sort(team: &Team, pass: SortPass, addresses: [usize; 2]) {
    unsafe fn run<T: Number>(team: &Team, pass: SortPass, [keys, result]: [usize; 2]) {
        let lanes = pass.lanes;
        let runs = pass.runs_of(pass.to);
        let kept = pass.kept.min(pass.to);
        let of_keys = lanes.len * lanes.inner;
        let of_result = runs.len * runs.inner;
        let sort_block = |block: usize, order: &mut Vec<_>| {
            // SAFETY: these are the sizes that `SortPass` describes, the two do not overlap, and one task has the block.
            let (keys, result) = unsafe {
                (
                    from_raw_parts((keys as *const T).add(block * of_keys), of_keys),
                    from_raw_parts_mut((result as *mut i64).add(block * of_result), of_result),
                )
            };
            for (inner, first) in
                (0..lanes.inner).flat_map(|inner| (0..lanes.len).step_by(pass.to).map(move |first| (inner, first)))
            {
                order.clear();
                order.extend(
                    (first..lanes.len.min(first + pass.to)).map(|step| (keys[step * lanes.inner + inner], step)),
                );
                let compare = |&(a, i): &(T, usize), &(b, j): &(T, usize)| {
                    if pass.descending { nan_last(b, a) } else { nan_last(a, b) }.then(i.cmp(&j))
                };
                if kept < order.len() {
                    order.select_nth_unstable_by(kept, compare);
                    order.truncate(kept);
                }
                order.sort_unstable_by(compare);
                for (slot, &(_, step)) in (first / pass.to * kept..).zip(&*order) {
                    result[slot * runs.inner + inner] = step as i64;
                }
            }
        };
        let each = SORTED_KEYS.div_ceil(of_keys);
        team.for_each(lanes.outer.div_ceil(each), |task| {
            let mut order = Vec::new();
            (task * each..lanes.outer.min((task + 1) * each)).for_each(|block| sort_block(block, &mut order));
        });
    }
    // SAFETY: passed on from the caller.
    unsafe { typed!(pass.dtype, run(team, pass, addresses)) }
}

/// Rounds `count` elements of `f32` to a 16-bit type.
///
/// # Safety
/// See the module.
pub(super) unsafe fn recast(dtype: DType, count: usize, [from, to]: [usize; 2]) {
    // SAFETY: these are their sizes, and they do not overlap.
    let (from, to) = unsafe { (from_raw_parts(from as *const f32, count), from_raw_parts_mut(to as *mut u16, count)) };
    let round = |x| if dtype == DType::BF16 { bf16::from_f32(x).to_bits() } else { f16::from_f32(x).to_bits() };
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = round(from));
}

/// # Safety
/// See the module's contract.
pub(super) unsafe fn put(Put { count, row_bytes, size }: Put, [values, rows, table]: [usize; 3]) {
    // SAFETY: each argument has the size that `Put` gives it, and a row outside the table is left out.
    unsafe {
        let rows = std::slice::from_raw_parts(rows as *const i64, count).iter().enumerate();
        for (own, &row) in rows.filter(|&(_, &row)| (0..size as i64).contains(&row)) {
            let from = values + own * row_bytes;
            let to = table + row as usize * row_bytes;
            std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, row_bytes);
        }
    }
}
