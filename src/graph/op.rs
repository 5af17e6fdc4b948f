//! The closed set of ops. Everything else that `Tensor` offers is composed from these.

use std::ops::Range;

use super::{Coarse, Precision};
use crate::base::random::Packing;
use crate::base::{DType, HostTensor, Shape, Value};

/// What a node computes. Its type and shape are stored beside it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// The input with this number, fed for each launch.
    Input(usize),
    /// The host scalar with this number, uploaded with each launch.
    Scalar(usize),
    /// The value that the variable with this number has when the launch starts.
    Read(usize),
    Constant(HostTensor),
    /// One value in every element.
    Literal(Value),
    /// Each element's row-major position.
    Iota,
    /// Uniform random numbers in `[0, 1)`. The operands are the generator's seed and counter.
    Uniform {
        stream: u32,
        packing: Packing,
    },
    /// Its operand, with no gradient.
    Detach,
    /// Its operand, which is stored in device memory and not recomputed by its users. Only the compiler makes it.
    Materialize,
    /// Its first operand. The gradient flows to the other operands instead, by a custom backward rule.
    WithGrad,
    Cast,
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    /// Operands: a mask, the value where it is true, and the value where it is false.
    Select,
    /// A `Select` on a single boolean, by which a value leaves a `when` block. Work that only its
    /// second operand needs may be skipped if the first is false.
    Gate,
    View(View),
    Concat {
        axis: usize,
    },
    /// Reduces neighbouring axes, each to size 1.
    Reduce {
        kind: Reduce,
        axes: Range<usize>,
    },
    /// Operands: data, and indices along `axis`. Indices have the result's shape, or one axis that
    /// all lanes share. They are clamped, so a failed launch stays within bounds.
    Gather {
        axis: usize,
    },
    /// Operands: a tensor, the values that replace a slice of it along `axis`, and the `i64` that says where the slice starts,
    /// which is clamped too. There is a single one, or one for each index of axis 0.
    SliceScatter {
        axis: usize,
    },
    /// An op that has kernels of its own.
    Coarse(Coarse),
}

/// An op that only rearranges the elements of its operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum View {
    Reshape,
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Permute(Shape),
    /// Repeats axes of size 1. The rank stays.
    Broadcast,
    /// Element `i` along `axis` is the operand's element `start + i * step`.
    Slice {
        axis: usize,
        start: usize,
        step: i64,
    },
}

macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($variant:ident $text:literal),* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum $name { $($variant),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),* }
            }
        }
    };
}

named!(
    /// `Round` takes halves to the even neighbour. Only the compiler makes the fast ones: see [`Unary::approximation_error`].
    Unary {
        Not "not", Neg "neg", Abs "abs", Sign "sign", Floor "floor", Ceil "ceil", Round "round", Trunc "trunc",
        Exp "exp", Expm1 "expm1", Log "log", Log1p "log1p", Sqrt "sqrt", Rsqrt "rsqrt", Sin "sin", Cos "cos",
        Tan "tan", Asin "asin", Acos "acos", Atan "atan", Sinh "sinh", Cosh "cosh", Tanh "tanh", Erf "erf",
        Sigmoid "sigmoid", Log2 "log2", Log10 "log10",
        Asinh "asinh", Acosh "acosh", Atanh "atanh", Erfc "erfc", Erfinv "erfinv", Lgamma "lgamma",
        FastExp "fast_exp", FastSigmoid "fast_sigmoid", FastErfPlusOne "fast_erf_plus_one"
    }
);

named!(
    /// `Div` on integers rounds down, and `Rem` has the divisor's sign; both give 0 for a divisor
    /// of 0. `Max` and `Min` propagate NaN.
    Binary {
        Add "add", Sub "sub", Mul "mul", Div "div", Rem "rem", Pow "pow", Atan2 "atan2", Max "maximum",
        Min "minimum", And "and", Or "or"
    }
);

named!(Compare { Eq "eq", Ne "ne", Lt "lt", Le "le" });

named!(Reduce { Sum "sum", Max "amax", Min "amin" });

impl Unary {
    /// For an op that trades accuracy for speed, how far it may be from the exact `result` for `x`, besides rounding.
    pub fn approximation_error(self, x: f64, result: f64) -> Option<f64> {
        match self {
            Self::FastExp | Self::FastSigmoid => {
                Some(result * x.abs().min(128.0) * f64::from(f32::EPSILON) + f64::from(f32::MIN_POSITIVE))
            }
            Self::FastErfPlusOne => Some(2.5e-6),
            _ => None,
        }
    }

    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Not => dtype == DType::Bool,
            Self::Neg | Self::Abs | Self::Sign => dtype != DType::Bool,
            _ => dtype.is_float(),
        }
    }
}

impl Binary {
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::And | Self::Or => dtype == DType::Bool,
            Self::Pow | Self::Atan2 => dtype.is_float(),
            _ => dtype != DType::Bool,
        }
    }
}

impl Reduce {
    /// The op that combines two partial results.
    pub fn combine(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Max => Binary::Max,
            Self::Min => Binary::Min,
        }
    }

    /// The identity element of the reduction, in a wide type.
    pub fn identity(self, dtype: DType) -> Value {
        match self {
            Self::Sum => Value::zero(dtype),
            Self::Max => Value::Float(f64::NEG_INFINITY).cast(dtype),
            Self::Min => Value::Float(f64::INFINITY).cast(dtype),
        }
    }
}

impl Op {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::Scalar(_) => "scalar",
            Self::Read(_) => "read",
            Self::Constant(_) => "constant",
            Self::Literal(_) => "literal",
            Self::Iota => "iota",
            Self::Uniform { .. } => "uniform",
            Self::Detach => "detach",
            Self::Materialize => "materialize",
            Self::WithGrad => "with_grad",
            Self::Cast => "cast",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => op.name(),
            Self::Select => "select",
            Self::Gate => "gate",
            Self::View(View::Reshape) => "reshape",
            Self::View(View::Permute(_)) => "permute",
            Self::View(View::Broadcast) => "broadcast",
            Self::View(View::Slice { .. }) => "slice",
            Self::Concat { .. } => "concat",
            Self::Reduce { kind, .. } => kind.name(),
            Self::Gather { .. } => "gather",
            Self::SliceScatter { .. } => "slice_scatter",
            Self::Coarse(op) => op.name(),
        }
    }

    pub fn coarse(&self) -> Option<&Coarse> {
        if let Self::Coarse(op) = self { Some(op) } else { None }
    }

    /// Whether it is a plain matmul, with no epilogue.
    pub fn is_matmul(&self) -> bool {
        matches!(self, Self::Coarse(Coarse::Matmul(_)))
    }

    pub fn is_collective(&self) -> bool {
        matches!(self, Self::Coarse(Coarse::Collective(_)))
    }

    /// The precision of an op that multiplies matrices.
    pub fn precision(&self) -> Option<Precision> {
        self.coarse()?.precision()
    }

    /// The random stream that the op draws from, if it is a random op.
    pub fn stream(&self) -> Option<u32> {
        if let Self::Uniform { stream, .. } = *self { Some(stream) } else { self.coarse()?.stream() }
    }

    /// Whether each element comes from the same position of every operand.
    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Self::Detach
                | Self::Materialize
                | Self::Cast
                | Self::Unary(_)
                | Self::Binary(_)
                | Self::Compare(_)
                | Self::Select
        )
    }
}
