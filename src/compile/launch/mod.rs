//! The list of launches: its order, the merging of small launches, and the launches that frame a step.

mod assemble;
mod attention_sums;
mod buckets;
mod early_commits;
mod horizontal_fusion;
mod literals;
mod merge;
mod multi_tensor;
mod row_fusion;
mod schedule;

pub(super) use self::assemble::assemble;
pub(super) use self::attention_sums::{sum_in_attention, widened_terms};
pub(super) use self::buckets::bucket_collectives;
pub(super) use self::horizontal_fusion::fuse_horizontally;
pub(super) use self::literals::share_across_literals;
pub(super) use self::multi_tensor::{pack_casts, pack_column_sums, pack_reductions};
pub(super) use self::row_fusion::fuse_rows;
pub(super) use self::schedule::schedule;
