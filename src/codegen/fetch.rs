//! The loads that a small kernel starts before it computes anything.
//!
//! Such a kernel is bound by the latency of memory, and a load behind a barrier or a store would pay that again. Settled
//! loads even go before the wait for the launch before.

use super::tiling::{KEPT_ELEMENTS, Pace, Runs, Share, Tiling};
use crate::compile::{Expr, Index, Kernel, Reach, ValueId};

/// In a larger kernel, other blocks hide a block's latency, and registers are better spent on having more of them.
const MOST_ELEMENTS: usize = 1 << 19;

pub(super) struct Fetch<'a> {
    pub id: ValueId,
    pub param: usize,
    pub index: &'a Index,
    pub is_settled: bool,
    /// How it moves within a run, unless a thread loads it only once.
    pub pace: Option<Pace>,
}

/// None if the kernel is better left to load as it goes.
pub(super) fn choose<'a>(kernel: &'a Kernel, tiling: Tiling) -> Vec<Fetch<'a>> {
    let lanes = kernel.lanes;
    let runs = Runs::new(kernel, tiling.run);
    let once = if lanes.len == 1 { Reach::Uniform } else { Reach::Point };
    let all = kernel.values.iter().enumerate().filter_map(|(id, value)| match &value.expr {
        &Expr::Load { param, ref index } if index.values().is_empty() && kernel.product != Some(param) => {
            let pace = if tiling.run == 1 { Pace::Steady } else { runs.of_access(param, index) };
            let is_settled = kernel.settled.contains(&param);
            let pace = (value.reach > once).then_some(pace);
            Some(Fetch { id, param, index, is_settled, pace })
        }
        _ => None,
    });
    let all: Vec<_> = all.collect();
    let registers = all.iter().map(|fetch| {
        let words = kernel.values[fetch.id].dtype.size().div_ceil(4);
        fetch.pace.map_or(words, |pace| words * tiling.turns * if pace == Pace::Steady { 1 } else { tiling.run })
    });
    let most = (32768 / tiling.threads()).min(if matches!(tiling.share, Share::Tile { .. }) { 40 } else { 64 });
    let pays = lanes.elements() <= MOST_ELEMENTS
        && (lanes.inner == 1 || tiling.run == 1)
        && kernel.guard.is_empty()
        && tiling.turns * tiling.run <= KEPT_ELEMENTS
        && registers.sum::<usize>() <= most;
    if pays { all } else { Vec::new() }
}
