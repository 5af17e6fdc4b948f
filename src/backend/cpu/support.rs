//! The small launches around a step's own work: initial values, rounded copies, tables, and the ranks' vote.

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::atomic::{AtomicU8, Ordering};

use half::{bf16, f16};

use super::team::Team;
use crate::backend::Span;
use crate::base::{DType, RandomFill};
use crate::compile::{AbortReason, ApplyVoteArgs, CastVoteArgs, RowWrites, RowWritesArgs, VOTE_WORDS};

/// # Safety
/// `to` is host memory that nothing else touches.
pub(super) unsafe fn draw(team: &Team, to: &Span, fill: &RandomFill) {
    const TASK_BYTES: usize = 64 << 10;
    team.for_each(to.len().div_ceil(TASK_BYTES), |task| {
        let start = task * TASK_BYTES;
        // SAFETY: passed on from the caller, and no other task has these bytes.
        let bytes = unsafe { from_raw_parts_mut((to.address() + start) as *mut u8, TASK_BYTES.min(to.len() - start)) };
        super::simd::dispatch(DrawTask { fill, first: start / fill.dtype.size(), bytes });
    });
}

struct DrawTask<'a> {
    fill: &'a RandomFill,
    first: usize,
    bytes: &'a mut [u8],
}

impl pulp::WithSimd for DrawTask<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        self.fill.write(self.first, self.bytes);
    }
}

/// Rounds `count` elements of `f32` to a 16-bit type.
///
/// # Safety
/// Both addresses have that many elements, do not overlap, and are touched by nothing else.
pub(super) unsafe fn recast(dtype: DType, count: usize, from: usize, to: usize) {
    // SAFETY: passed on from the caller.
    let pairs =
        unsafe { from_raw_parts_mut(to as *mut u16, count).iter_mut().zip(from_raw_parts(from as *const f32, count)) };
    match dtype {
        DType::BF16 => pairs.for_each(|(to, &from)| *to = bf16::from_f32(from).to_bits()),
        DType::F16 => pairs.for_each(|(to, &from)| *to = f16::from_f32(from).to_bits()),
        DType::F32 | DType::F64 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => {
            unreachable!("a copy has 16 bits")
        }
    }
}

/// # Safety
/// `args` are those of a launch of `writes`, and nothing else touches them.
pub(super) unsafe fn write_rows(writes: &RowWrites, args: RowWritesArgs<usize>) {
    let RowWrites { count, row_bytes, table_rows } = *writes;
    // SAFETY: each argument has the size that `writes` gives it, and a row outside the table is left out.
    unsafe {
        let indices = from_raw_parts(args.indices as *const i64, count).iter().enumerate();
        for (row, &index) in indices.filter(|&(_, &index)| (0..table_rows as i64).contains(&index)) {
            let from = args.values + row * row_bytes;
            let to = args.table + index as usize * row_bytes;
            std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, row_bytes);
        }
    }
}

/// # Safety
/// `args` are those of such a launch, and nothing else touches them.
pub(super) unsafe fn cast_vote(args: CastVoteArgs<usize>, has_failed: bool) {
    let step = args.step as i64;
    // SAFETY: the vote has these words.
    unsafe { *(args.vote as *mut [i64; VOTE_WORDS]) = [has_failed.into(), step, -step] };
}

/// The latch's key after the vote, given the one before.
///
/// # Safety
/// `args` are those of such a launch. Nothing else touches the vote, and the host sets the flag atomically.
pub(super) unsafe fn apply_vote(args: ApplyVoteArgs<usize>, key: u64) -> u64 {
    // SAFETY: the vote has these words.
    let [any_failed, max_step, negated_min_step] = unsafe { *(args.vote as *const [i64; VOTE_WORDS]) };
    // SAFETY: the flag is one byte.
    let is_aborted = unsafe { AtomicU8::from_ptr(args.abort_flag as *mut u8) }.load(Ordering::SeqCst) != 0;
    let reason = AbortReason::ALL.into_iter().find(|reason| match reason {
        AbortReason::HostAborted => is_aborted,
        AbortReason::OutOfStep => max_step != negated_min_step.wrapping_neg(),
        AbortReason::RankFailed => any_failed != 0,
    });
    // The latch holds the complement of the least key.
    reason.map_or(key, |reason| if reason.overrules_checks() { 0 } else { key }.max(!reason.key()))
}
