//! The data that the passes after the rewrites hand on, and that the back ends run. It is plain data, with no address.

mod access;
mod args;
mod buffer;
mod buffer_names;
mod frame;
mod index;
mod kernel;
mod launch;
mod plan;
mod vote;
mod work;

pub(crate) use access::gates_of;
pub(super) use access::{Access, MAX_GATES, keep_to_units};
pub(crate) use args::{Arg, ArgKind, ArgKinds, ArgList, MAX_ARGS, Signature, TakesArgs, kernel_args};
pub(crate) use buffer::{Buffer, Region, Space};
pub(super) use frame::{ALIGNMENT, append, is_read_from_host};
pub(crate) use frame::{Delivery, FrameLayout, STATUS_BYTES};
pub(super) use index::MAX_VIEWS;
pub(crate) use index::{Atom, Index};
pub(super) use kernel::map_lanes;
pub(crate) use kernel::own_position;
pub(crate) use kernel::{
    ColumnSums, Effect, Expr, FusedKernel, KernelValue, LoopLevel, POINT, Param, STEP, VECTOR_BYTES, ValueId,
};
pub(crate) use launch::{Assignment, Destination, FusionStop, Guard, Launch};
pub(crate) use plan::Plan;
pub(crate) use vote::{AbortReason, ApplyVoteArgs, CastVoteArgs, VOTE_WORDS};
pub(crate) use work::{
    FusedKernels, GemmMethod, GeneratedGemm, GeneratedGemmArgs, KernelSequence, MERGED_THREADS, ReportArgs, RowWrites,
    RowWritesArgs, UploadArgs, Work,
};
