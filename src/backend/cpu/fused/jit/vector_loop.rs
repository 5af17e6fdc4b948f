//! A loop over the rows of a tile, and over the vectors of each row.
//!
//! A row is what lies side by side in a register: a lane in a row kernel, and otherwise the tile's points.

use crate::base::DType;
use crate::compile::Index;
use crate::graph::Compare;

/// The most instructions that become one loop.
pub(super) const MAX_INSTRUCTIONS: usize = 48;
/// The most of them that are reductions, whose accumulators stay in registers.
pub(super) const MAX_REDUCTIONS: usize = 3;
/// An instruction needs up to three arguments for its operands and one for its result.
pub(super) const MAX_ARGS: usize = 4 * MAX_INSTRUCTIONS;
/// It loads up to three vectors, and computes up to three.
pub(super) const MAX_VECTORS: usize = 6 * MAX_INSTRUCTIONS;

/// A [`VectorLoop`] as an instruction of one kernel.
pub(in crate::backend::cpu::fused) struct CompiledLoop {
    pub(super) body: VectorLoop,
    /// Where each of the body's arguments is.
    pub(super) places: Vec<ArgPlace>,
    /// The registers that it writes, none of which it reads.
    pub results: Vec<usize>,
    /// Whether it has to take a tile row by row. Otherwise each argument's rows follow one another, and count as one.
    pub has_rows: bool,
    /// Which of the kernel's loops this is.
    pub number: usize,
}

/// It holds no sizes or addresses, so many kernels share its machine code.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct VectorLoop {
    pub args: Vec<ArgForm>,
    /// An op names another's result by that op's position.
    pub ops: Vec<VectorOp>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ArgForm {
    /// `f32` or `bool`.
    pub dtype: DType,
    /// Whether one element stands for a whole row.
    pub is_scalar: bool,
}

/// In a vector, a boolean is the sign bit of 32 bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum VectorOp {
    Load {
        arg: usize,
    },
    Store {
        arg: usize,
        value: usize,
    },
    /// Reduces `value` over each row, and stores that in the scalar `arg`. `identity` is an argument too.
    ///
    /// Element `i` goes to accumulator `i % 16`, whatever the vectors' width, and those are folded in half until one is left.
    Reduce {
        op: VectorBinary,
        value: usize,
        identity: usize,
        arg: usize,
    },
    Sqrt(usize),
    Binary(VectorBinary, usize, usize),
    Compare(Compare, usize, usize),
    Select(usize, usize, usize),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum VectorBinary {
    Add,
    Sub,
    Mul,
    Div,
    /// These two give NaN if either operand is.
    Max,
    Min,
    And,
    /// `!a & b`.
    AndNot,
    Or,
    Xor,
}

pub(super) enum ArgPlace {
    Constant(&'static f32),
    /// The register that is this operand of the instruction. It has one row for all, unless it `has_rows`.
    Operand {
        number: usize,
        has_rows: bool,
    },
    /// The register with this position in [`CompiledLoop::results`].
    Result(usize),
    /// `index` moves by `pitch` from row to row.
    Buffer {
        param: usize,
        index: Index,
        pitch: i64,
    },
}

impl VectorOp {
    pub fn operands(self) -> impl Iterator<Item = usize> {
        let (operands, count) = match self {
            Self::Load { .. } => ([0; 3], 0),
            Self::Store { value, .. } | Self::Reduce { value, .. } | Self::Sqrt(value) => ([value; 3], 1),
            Self::Binary(_, a, b) | Self::Compare(_, a, b) => ([a, b, 0], 2),
            Self::Select(mask, a, b) => ([mask, a, b], 3),
        };
        operands.into_iter().take(count)
    }
}

impl CompiledLoop {
    pub fn op_count(&self) -> usize {
        self.body.ops.len()
    }

    pub fn arg_count(&self) -> usize {
        self.places.len()
    }

    /// How many of its arguments have an element for each element of a row.
    pub fn stream_count(&self) -> usize {
        self.body.args.iter().filter(|form| !form.is_scalar).count()
    }
}
