//! Fusion: which ops share a kernel, and the scalar expressions of that kernel.
//!
//! | File | Decides |
//! |---|---|
//! | `realize.rs` | Which nodes are computed once. Every other node is inlined into each of its users |
//! | `commit.rs` | Which updates of variables share a kernel |
//! | `bypass.rs` | Which updates need no commit in a replay that cannot fail |
//! | `fuse.rs`, `groups.rs` | Which realized nodes share a kernel |
//! | `column_sums.rs` | Which sums of columns are taken by a kernel that has their terms anyway |
//! | `guards.rs` | Which work an untaken `when` block lets a launch skip |
//! | `builder.rs` | The expressions of one kernel |

mod builder;
mod bypass;
mod column_sums;
mod commit;
mod fuse;
mod groups;
mod guards;
mod random_bits;
mod realize;

pub(super) use self::builder::KernelContext;
pub(crate) use self::commit::Commits;
pub(super) use self::commit::group_updates;
pub(super) use self::fuse::fuse;
pub(crate) use self::groups::FusionGroups;
pub(super) use self::groups::{FusionGroup, GroupId, GroupKind};
pub(super) use self::realize::{realize, sources};
