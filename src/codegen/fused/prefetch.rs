//! The loads that a small kernel starts before it computes anything.
//!
//! Such a kernel is bound by the latency of memory, and each load behind a barrier or a store would pay that again. Loads
//! of prefetchable parameters even go before the PDL wait.

use super::tiling::{BlockShare, ThreadTiling};
use super::vectorize::{AccessPattern, Vectorizer};
use crate::compile::{Expr, FusedKernel, GpuSpec, Index, LoopLevel, POINT, ValueId};

pub(super) struct Prefetch<'a> {
    pub id: ValueId,
    pub param: usize,
    pub index: &'a Index,
    pub is_before_wait: bool,
    /// How it moves within a vector. It is `None` if a thread loads it once, and not in each iteration.
    pub pattern: Option<AccessPattern>,
}

/// All loads whose addresses are known from the start, or none if the kernel is better left to load as it goes.
pub(super) fn choose<'a>(kernel: &'a FusedKernel, tiling: ThreadTiling, gpu: GpuSpec) -> Vec<Prefetch<'a>> {
    let lanes = kernel.lanes;
    let vectorizer = Vectorizer::new(kernel, tiling.vector);
    let per_thread = if lanes.len == 1 { LoopLevel::Uniform } else { LoopLevel::Point };
    let loads = kernel.values.iter().enumerate().filter_map(|(id, value)| match &value.expr {
        &Expr::Load { param, ref index } if index.values().is_empty() && kernel.accumulator != Some(param) => {
            let pattern =
                if tiling.vector == 1 { AccessPattern::Broadcast } else { vectorizer.of_access(param, index) };
            let pattern = (value.level > per_thread).then_some(pattern);
            Some(Prefetch { id, param, index, is_before_wait: kernel.prefetchable.contains(&param), pattern })
        }
        _ => None,
    });
    let loads: Vec<_> = loads.collect();
    let spare_registers = if matches!(tiling.share, BlockShare::GemmTile { .. }) { 40 } else { 64 };
    // In a larger kernel, other blocks hide a block's latency, and registers are better spent on having more of them.
    // Sums of columns leave room for few.
    let is_small = lanes.elements() <= 4 * gpu.latency_bound_elements() || kernel.column_sums.is_some();
    // A matmul of one row can have all of its weights on their way before its input is ready.
    let is_weight = |load: &Prefetch<'_>| load.pattern.is_some() && load.index.depends_on(POINT);
    let loads_weights = lanes.len > 1
        && tiling.blocks * tiling.threads() <= 1024 * gpu.multiprocessors
        && loads.iter().all(|load| load.is_before_wait || !is_weight(load))
        && loads.iter().any(|load| !load.is_before_wait && load.pattern.is_some());
    let registers = loads.iter().map(|load| {
        let words = kernel.values[load.id].dtype.size().div_ceil(4);
        match load.pattern {
            None => words,
            Some(AccessPattern::Broadcast) => tiling.iterations * words,
            // Weights stay packed until they are used.
            Some(AccessPattern::Contiguous) if loads_weights && !is_small => {
                tiling.iterations * (tiling.vector * kernel.params[load.param].dtype().size()).div_ceil(4)
            }
            Some(AccessPattern::Contiguous | AccessPattern::Strided) => tiling.iterations * tiling.vector * words,
        }
    });
    let pays = (is_small || loads_weights)
        && (lanes.inner == 1 || tiling.vector == 1)
        && (kernel.guard.is_empty() || kernel.column_sums.is_none())
        && tiling.iterations * tiling.vector <= tiling.max_kept
        && registers.sum::<usize>() <= spare_registers.min(GpuSpec::REGISTERS / 2 / tiling.threads());
    if pays { loads } else { Vec::new() }
}
