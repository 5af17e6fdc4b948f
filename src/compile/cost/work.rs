//! The least work that a launch does. Divided by its time, it says how near the device's limits the launch is.

use crate::compile::{Effect, Expr, FusedKernel, FusedKernels, Launch, LoopLevel, Work};
use crate::graph::Cost;

impl<S> Launch<S> {
    /// The bytes that it has to move, with each counted once, and its floating-point operations.
    pub fn cost(&self) -> Cost {
        let moving = |bytes: usize| Cost { bytes: bytes as u128, flops: 0 };
        match &self.work {
            Work::Fused(FusedKernels { members, .. }) => members.iter().map(|kernel| kernel.cost()).sum(),
            Work::Sequences(sequences) => {
                self.op_cost + sequences.iter().flat_map(|sequence| &sequence.stages).map(|stage| stage.cost()).sum()
            }
            Work::Op(_) => self.op_cost,
            Work::WriteRows(writes) => moving(writes.count * (2 * writes.row_bytes + size_of::<i64>())),
            Work::Upload | Work::CastVote | Work::ApplyVote | Work::Report => {
                self.regions().map(|region| moving(region.bytes.len())).sum()
            }
        }
    }
}

impl FusedKernel {
    /// A function such as `exp` counts as one operation.
    fn cost(&self) -> Cost {
        let flops = self.values.iter().filter(|value| value.dtype.is_float()).map(|value| match value.expr {
            Expr::Unary(..) | Expr::Binary(..) => self.repeats(value.level),
            Expr::Reduce(..) => self.repeats(LoopLevel::Element),
            _ => 0,
        });
        Cost { bytes: self.traffic().map(|(_, bytes)| bytes).sum(), flops: flops.sum() }
    }

    /// For each load and each store, its parameter and the distinct bytes that it touches.
    pub fn traffic(&self) -> impl Iterator<Item = (usize, u128)> {
        let loads = self.values.iter().filter_map(|value| match &value.expr {
            Expr::Load { param, index } if self.accumulator != Some(*param) => {
                let sizes = index.terms().iter().map(|(atom, _)| atom.size() as u128);
                Some((*param, sizes.fold(1, u128::saturating_mul).min(self.repeats(value.level)), 1))
            }
            _ => None,
        });
        let stores = self.effects.iter().filter_map(|effect| {
            let Effect::Store { param, level, .. } = effect else { return None };
            let sums = self.column_sums.as_ref().filter(|sums| sums.params.contains(param));
            Some((*param, self.repeats(*level), sums.map_or(1, |sums| sums.rows as u128)))
        });
        let bytes = |(param, elements, summed): (usize, u128, u128)| {
            (param, elements * self.params[param].dtype().size() as u128 / summed)
        };
        loads.chain(stores).map(bytes)
    }

    fn repeats(&self, level: LoopLevel) -> u128 {
        match level {
            LoopLevel::Uniform => 1,
            LoopLevel::Point => self.lanes.points() as u128,
            LoopLevel::Element => self.lanes.elements() as u128,
        }
    }
}
