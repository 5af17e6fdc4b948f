//! A fused kernel: scalar expressions in two loops, which a back end spreads over its threads.
//!
//! The outer loop runs over the points, and the inner one over the steps of each point's lane, which is what reductions
//! run along. With one step the kernel is a map. With the steps innermost in memory it is a row kernel, and otherwise a
//! column kernel. It holds no names or addresses, so equal work in different layers gives equal kernels.

use smallvec::{SmallVec, smallvec};

use super::{ArgKind, ArgKinds, Atom, Index};
use crate::base::shape::Lanes;
use crate::base::{DType, Value};
use crate::graph::{Binary, Compare, Reduce, Unary};

/// The loop counter over points.
pub(crate) const POINT: usize = 0;
/// The loop counter within a lane.
pub(crate) const STEP: usize = 1;

/// The widest vector load or store of a thread.
pub(crate) const VECTOR_BYTES: usize = 16;

/// The index of a value in [`FusedKernel::values`].
pub(crate) type ValueId = usize;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FusedKernel {
    pub lanes: Lanes,
    pub params: Vec<Param>,
    /// Parameters that each point at a boolean. If any is false, the kernel does nothing.
    pub guard: Vec<usize>,
    /// Operands come before their users.
    pub values: Vec<KernelValue>,
    /// At each element, every load comes before every effect, so a variable can be updated in place.
    pub effects: Vec<Effect>,
    /// Pairs of a loaded and a stored parameter that have the same address.
    pub in_place: Vec<[usize; 2]>,
    /// In the epilogue of a generated GEMM, the parameter that stands for its accumulators, which have no address.
    pub accumulator: Option<usize>,
    /// The parameters that may be loaded before the launch has waited for its PDL predecessor.
    pub prefetchable: Vec<usize>,
    /// Whether its PDL successor may start at once, and not only after this kernel's wait.
    pub releases_early: bool,
    pub column_sums: Option<ColumnSums>,
}

/// Stores of `f32`s at the kernel's own position that are added up instead. The kernel's elements are a matrix of `columns`,
/// and each of `params` gets one row of sums for each chunk of `rows`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ColumnSums {
    pub rows: usize,
    pub columns: usize,
    pub params: Vec<usize>,
}

impl ColumnSums {
    /// What a row kernel can do: the lengths of its rows, and the rows of a chunk, which are a power of two.
    pub const ROW_LENS: std::ops::RangeInclusive<usize> = 32..=8192;
    pub const CHUNKS: [usize; 3] = [64, 32, 16];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Param {
    Buffer {
        dtype: DType,
        written: bool,
        /// Whether the address is a multiple of [`VECTOR_BYTES`].
        aligned: bool,
    },
    /// A number that differs between launches of one kernel.
    Number,
}

impl Param {
    /// The type of its elements in memory.
    pub fn dtype(self) -> DType {
        match self {
            Self::Buffer { dtype, .. } => dtype,
            Self::Number => DType::I64,
        }
    }
}

/// The innermost loop whose counter a value depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum LoopLevel {
    /// No loop: it is the same throughout the kernel.
    Uniform,
    Point,
    /// The loop over the steps of a lane.
    Element,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KernelValue {
    pub expr: Expr,
    /// Always a wide type: `f32`, `f64`, `i64` or `bool`.
    pub dtype: DType,
    pub level: LoopLevel,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Expr {
    Literal(Value),
    /// The parameter with this number. A float has its bits there.
    Number(usize),
    Load {
        param: usize,
        index: Index,
    },
    /// The value of an index, as an `i64`.
    Position(Index),
    /// A cast between wide types.
    Convert(ValueId),
    /// Rounds or wraps to a narrow type, and widens again.
    Narrow(DType, ValueId),
    Unary(Unary, ValueId),
    Binary(Binary, ValueId, ValueId),
    Compare(Compare, ValueId, ValueId),
    Select(ValueId, ValueId, ValueId),
    /// A uniform random number in `[0, 1)` with `precision` bits, from this position in the generator's sequence.
    Uniform {
        seed: ValueId,
        counter: ValueId,
        position: ValueId,
        precision: u32,
        /// For a packed number, where its bits start among that position's.
        shift: Option<ValueId>,
    },
    /// A reduction over all steps of the point's lane, in an order that is fixed for each back end.
    Reduce(Reduce, ValueId),
}

/// A store or a check that happens at each point, or with a `level` of `Element` at each step.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Effect {
    Store {
        param: usize,
        index: Index,
        value: ValueId,
        level: LoopLevel,
    },
    /// Where `failed` holds, reports `key` and `witness` (the offending value) to the latch, which keeps the least key.
    Check {
        failed: ValueId,
        key: ValueId,
        witness: ValueId,
        level: LoopLevel,
    },
}

impl Expr {
    pub fn index(&self) -> Option<&Index> {
        match self {
            Self::Load { index, .. } | Self::Position(index) => Some(index),
            _ => None,
        }
    }

    pub fn operands(&self) -> SmallVec<[ValueId; 3]> {
        match *self {
            Self::Literal(_) | Self::Number(_) => SmallVec::new(),
            Self::Load { ref index, .. } | Self::Position(ref index) => index.values(),
            Self::Convert(x) | Self::Narrow(_, x) | Self::Unary(_, x) | Self::Reduce(_, x) => smallvec![x],
            Self::Binary(_, a, b) | Self::Compare(_, a, b) => smallvec![a, b],
            Self::Select(a, b, c) => smallvec![a, b, c],
            Self::Uniform { seed, counter, position, shift, .. } => {
                [seed, counter, position].into_iter().chain(shift).collect()
            }
        }
    }
}

impl Effect {
    pub fn level(&self) -> LoopLevel {
        match *self {
            Self::Store { level, .. } | Self::Check { level, .. } => level,
        }
    }

    pub fn operands(&self) -> SmallVec<[ValueId; 3]> {
        match *self {
            Self::Store { value, ref index, .. } => [value].into_iter().chain(index.values()).collect(),
            Self::Check { failed, key, witness, .. } => smallvec![failed, key, witness],
        }
    }

    /// The pass over the lane in which it happens, given those of the values.
    pub fn pass(&self, passes: &[usize]) -> usize {
        self.operands().iter().map(|&operand| passes[operand]).max().unwrap_or(0)
    }
}

impl ArgKinds for FusedKernel {
    fn arg_kinds(&self) -> Vec<ArgKind> {
        let kinds = self.params.iter().enumerate().map(|(number, param)| match param {
            _ if self.accumulator == Some(number) => ArgKind::OptionalIn,
            Param::Buffer { written: false, .. } => ArgKind::In,
            Param::Buffer { written: true, .. } => ArgKind::Out,
            Param::Number => ArgKind::Number,
        });
        kinds.collect()
    }
}

impl FusedKernel {
    pub fn empty(lanes: Lanes) -> Self {
        Self {
            lanes,
            params: Vec::new(),
            guard: Vec::new(),
            values: Vec::new(),
            effects: Vec::new(),
            in_place: Vec::new(),
            accumulator: None,
            prefetchable: Vec::new(),
            releases_early: false,
            column_sums: None,
        }
    }

    /// Adds a value, at the level of the innermost loop that it depends on.
    pub fn push(&mut self, expr: Expr, dtype: DType) -> ValueId {
        let operand_levels = expr.operands().into_iter().map(|operand| self.values[operand].level);
        let mut level = operand_levels.max().unwrap_or(LoopLevel::Uniform);
        if let Some(index) = expr.index() {
            index.visit(&mut |atom| {
                if let Atom::Axis { axis, .. } = atom {
                    level = level.max(if *axis == POINT { LoopLevel::Point } else { LoopLevel::Element });
                }
            });
        }
        let level = if matches!(expr, Expr::Reduce(..)) { LoopLevel::Point } else { level };
        self.values.push(KernelValue { expr, dtype, level });
        self.values.len() - 1
    }

    /// For each value, how many passes over a lane have to end before it is known.
    pub fn passes(&self) -> Vec<usize> {
        let mut passes = Vec::with_capacity(self.values.len());
        for KernelValue { expr, .. } in &self.values {
            let latest = expr.operands().iter().map(|&operand| passes[operand]).max().unwrap_or(0);
            passes.push(latest + usize::from(matches!(expr, Expr::Reduce(..))));
        }
        passes
    }

    /// The parameter and the index of each load, and then of each store.
    pub fn accesses(&self) -> impl Iterator<Item = (usize, &Index)> {
        let loads = self.values.iter().filter_map(|value| match &value.expr {
            Expr::Load { param, index } => Some((*param, index)),
            _ => None,
        });
        loads.chain(self.effects.iter().filter_map(|effect| match effect {
            Effect::Store { param, index, .. } => Some((*param, index)),
            Effect::Check { .. } => None,
        }))
    }

    /// The load of the [`accumulator`](Self::accumulator).
    pub fn accumulator_value(&self) -> Option<ValueId> {
        let param = self.accumulator?;
        self.values.iter().position(|value| matches!(value.expr, Expr::Load { param: own, .. } if own == param))
    }

    pub fn summed_params(&self) -> &[usize] {
        self.column_sums.as_ref().map_or(&[], |sums| &sums.params)
    }

    pub fn reductions(&self) -> usize {
        self.values.iter().filter(|value| matches!(value.expr, Expr::Reduce(..))).count()
    }

    /// `map`, `row` or `column`.
    pub fn template(&self) -> &'static str {
        match self.lanes {
            Lanes { len: 1, .. } => "map",
            Lanes { inner: 1, .. } => "row",
            _ => "column",
        }
    }
}

/// The loops of a map over `count` elements.
pub(in crate::compile) fn map_lanes(count: usize) -> Lanes {
    Lanes { outer: count, len: 1, inner: 1 }
}

/// The row-major position of the current iteration, in a tensor of `count` elements: one for each point, or one for
/// each step of each point.
pub(crate) fn own_position(lanes: Lanes, count: usize) -> (Index, LoopLevel) {
    let point = Index::axis(POINT, lanes.points());
    if count == lanes.points() {
        return (point, LoopLevel::Point);
    }
    let (outer, inner) = point.div_rem(lanes.inner);
    let coordinates = [outer, Index::axis(STEP, lanes.len), inner];
    (Index::position(&coordinates, &[lanes.outer, lanes.len, lanes.inner]), LoopLevel::Element)
}
