//! From a recording to a plan. Nothing here knows about a driver or a file.
//!
//! | Pass | Decides |
//! |---|---|
//! | `tables` | Which of two writes to one row of a table takes place |
//! | `simplify` | Dead code, common subexpressions, constants, and the stages of long reductions |
//! | `sums` | Which sums of products become one product |
//! | `epilogue`, `copies` | What a GEMM does on the side, and which weights have a 16-bit copy |
//! | `realize` | Which values are computed once, and which are recomputed by each user |
//! | `guards` | Which of them an untaken `when` block lets a launch skip |
//! | `fuse`, `commit` | Which of those share a kernel |
//! | `tiles` | Which products get a generated kernel, and so fuse too |
//! | `schedule` | The launches and their order, over buffers that have no address yet |
//! | `ranks` | Which all-reduces share a bucket, and how ranks agree to commit |
//! | `chain`, `abreast` | Which small launches become one on a GPU: one after another, or side by side |
//! | `layout`, `in_place`, `memory` | The bytes of each buffer |
//! | `edges` | Which launch waits for which, from those bytes alone |
//! | `overlap` | Which launch starts before that wait is over, and what it loads meanwhile |

mod abreast;
mod chain;
mod commit;
mod copies;
mod edges;
mod epilogue;
mod fuse;
mod guards;
mod in_place;
mod index;
mod kernel;
mod layout;
mod lower;
mod memory;
mod merge;
mod overlap;
mod plan;
mod ranks;
mod realize;
mod reduction;
mod schedule;
mod simplify;
mod strides;
mod sums;
mod tables;
mod target;
mod tiles;
mod verify;
mod whole;
mod work;

pub(crate) use fuse::Stop;
pub(crate) use index::{Atom, Index, gcd};
pub(crate) use kernel::{Effect, Expr, Kernel, POINT, Param, Reach, STEP, VECTOR_BYTES, ValueId};
pub(crate) use layout::{Delivery, FrameLayout, STATUS_BYTES};
pub(crate) use lower::{Buffer, Sink, Unit};
pub(crate) use plan::{Arg, Launch, Plan, Region, Space};
pub(crate) use ranks::VERDICT_WORDS;
pub use target::Target;
pub(crate) use tiles::Tiles;
pub(crate) use work::{
    Attend, AttendPass, Bands, Chain, Convolution, Dissent, Exchange, Mask, Matrix, Product, Put, Results, Rows,
    SIDE_BY_SIDE_THREADS, Scatter, SortPass, Tiled, Work,
};

use crate::graph::Trace;

/// Plans `recorded` for `target`.
pub(crate) fn plan(recorded: &Trace, target: Target) -> Plan {
    make(recorded, target, false)
}

/// The same plan, with the reason for each place where fusion stopped.
pub(crate) fn explained(recorded: &Trace, target: Target) -> Plan {
    make(recorded, target, true)
}

fn make(recorded: &Trace, target: Target, explains: bool) -> Plan {
    let _span = tracing::info_span!("plan", %target, nodes = recorded.dag.len()).entered();
    let trace = tracing::debug_span!("simplify")
        .in_scope(|| copies::add(simplify::simplify(&tables::without_repeats(recorded), target)));
    let frame = FrameLayout::new(&trace);
    let launches = tracing::debug_span!("fuse").in_scope(|| schedule::launches(&trace, &frame, target, explains));
    let mut plan = tracing::debug_span!("place").in_scope(|| memory::place(trace, frame, launches, target));
    let edges = tracing::debug_span!("order").in_scope(|| edges::derive(&plan.launches).0);
    for (launch, after) in plan.launches.iter_mut().zip(edges) {
        launch.after = after;
    }
    overlap::arrange(&mut plan);
    debug_assert_eq!(verify::verify(&plan), Ok(()));
    plan
}
