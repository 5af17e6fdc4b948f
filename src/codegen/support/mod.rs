//! The small kernels around a step's own work.

mod helper;
mod latch;
mod rows;

pub(crate) use self::helper::{DrawArgs, FillArgs, Helper, RecastArgs};
pub(super) use self::latch::{apply_vote, cast_vote, report};
pub(super) use self::rows::write_rows;
pub(crate) use self::rows::{CopyListArgs, CopyOutputArgs, GatherRowsArgs};
