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
        let repeats = |level| match level {
            LoopLevel::Uniform => 1,
            LoopLevel::Point => self.lanes.points() as u128,
            LoopLevel::Element => self.lanes.elements() as u128,
        };
        let element_bytes = |param: usize| self.params[param].dtype().size() as u128;
        let mut cost = Cost::default();
        for value in &self.values {
            match &value.expr {
                Expr::Load { param, index } if self.accumulator != Some(*param) => {
                    let sizes = index.terms().iter().map(|(atom, _)| atom.size() as u128);
                    let distinct = sizes.fold(1, u128::saturating_mul);
                    cost.bytes += distinct.min(repeats(value.level)) * element_bytes(*param);
                }
                Expr::Unary(..) | Expr::Binary(..) if value.dtype.is_float() => cost.flops += repeats(value.level),
                Expr::Reduce(..) if value.dtype.is_float() => cost.flops += repeats(LoopLevel::Element),
                _ => {}
            }
        }
        for effect in &self.effects {
            if let Effect::Store { param, level, .. } = effect {
                let sums = self.column_sums.as_ref().filter(|sums| sums.params.contains(param));
                cost.bytes += repeats(*level) * element_bytes(*param) / sums.map_or(1, |sums| sums.rows as u128);
            }
        }
        cost
    }
}
