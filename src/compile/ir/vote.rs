//! The vote by which ranks agree to commit a launch, or to discard it.
//!
//! Each rank casts three words: whether its latch is set, the number of its step, and the negative of that number. An
//! all-reduce takes the maximum of each word, which shows whether any rank failed and whether all ran the same step.

use super::kernel_args;
use crate::base::shape::POSITION_BITS;
use crate::graph::MAX_CHECKS;

/// The `i64`s of a vote.
pub(crate) const VOTE_WORDS: usize = 3;

kernel_args! {
    struct CastVoteArgs {
        vote: Out,
        /// The step's number among the engine's steps with collectives.
        step: Number,
    }
}

kernel_args! {
    struct ApplyVoteArgs {
        /// The maximum over all ranks.
        vote: In,
        abort_flag: In,
    }
}

/// Why the ranks do not commit a launch. Of several, the first is the one that counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AbortReason {
    /// The host has aborted the collectives, so their results mean nothing.
    HostAborted,
    /// The ranks have replayed different steps.
    OutOfStep,
    /// The latch of some rank is set.
    RankFailed,
}

impl AbortReason {
    pub const ALL: [Self; 3] = [Self::HostAborted, Self::OutOfStep, Self::RankFailed];

    /// Whether it takes the place of a failed check, which may only have seen what a broken collective left behind.
    pub fn overrules_checks(self) -> bool {
        self != Self::RankFailed
    }

    /// Its key in the latch. That is greater than any check's, so a rank's own failure is the one that it reports.
    pub fn key(self) -> u64 {
        (MAX_CHECKS as u64) << POSITION_BITS | self as u64
    }
}
