//! The coarse ops: those that fusion cannot compute element by element, and that have kernels of their own.
//!
//! Each has one file or folder here, with its `Tensor` methods and its [`CoarseOp`]: name, operands, shape rule, cost,
//! text form, gradient and reference implementation. `docs/architecture.md` walks through adding one.
//!
//! A node has one result. Where one kernel gives several, each is a part: a node that is defined without the others.

mod argsort;
mod attention;
mod collective;
mod conv;
mod custom;
mod epilogue;
mod fold;
mod grouped_matmul;
mod loop_marker;
mod loop_part;
mod matmul;
mod scan;
mod scatter;
mod sorted_scatter;

use std::iter::Sum;
use std::ops::{Add, Deref};

pub(crate) use self::argsort::Argsort;
pub(crate) use self::attention::{
    AttentionOp, AttentionOperands, AttentionOptions, AttentionPart, BackwardOperands, CachedAttention,
    DropoutOperands, max_fused_head_size, repeat_kv_heads, scores,
};
pub(crate) use self::collective::Collective;
pub use self::collective::Reduction;
pub(crate) use self::conv::{Conv, ConvLayout, ConvOptions, ConvPart, MAX_SPACING, per_axis};
pub(crate) use self::custom::CustomPart;
pub(crate) use self::epilogue::{Epilogue, EpiloguePart};
pub(crate) use self::fold::Fold;
pub(crate) use self::grouped_matmul::{Grouped, GroupedMatmul, group_rows};
pub(crate) use self::loop_marker::LoopMarker;
pub(crate) use self::loop_part::LoopPart;
pub(crate) use self::matmul::Matmul;
pub(crate) use self::scan::{Scan, ScanKind};
pub(crate) use self::scatter::Scatter;
pub(crate) use self::sorted_scatter::SortedScatter;
use super::infer::{Declared, Inferred};
use super::naive::{ErrorModel, Evaluated};
use super::settings::{Setting, SettingReader};
use super::{Node, Op, Precision, Recorded, Tensor};
use crate::base::Value;

macro_rules! coarse_ops {
    ($($variant:ident($op:ty),)*) => {
        /// Any coarse op. It dereferences to the op's [`CoarseOp`].
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Coarse {
            $($variant($op),)*
        }

        $(impl From<$op> for Op {
            fn from(op: $op) -> Self {
                Self::Coarse(Coarse::$variant(op))
            }
        })*

        impl Deref for Coarse {
            type Target = dyn CoarseOp;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Self::$variant(op) => op,)*
                }
            }
        }

        impl Coarse {
            /// Every word that stands for a coarse op in a `.rfn` file.
            pub fn words() -> impl Iterator<Item = &'static str> {
                std::iter::empty()$(.chain(<$op>::words()))*
            }

            /// The op that `word` stands for, if it is one of [`words`](Self::words).
            pub fn read<R: SettingReader>(word: &str, settings: &mut R) -> Option<Result<Self, R::Error>> {
                $(if let Some(number) = <$op>::words().iter().position(|&known| known == word) {
                    return Some(<$op>::read(number, settings).map(Self::$variant));
                })*
                None
            }
        }
    };
}

coarse_ops! {
    Argsort(Argsort),
    Attention(AttentionOp),
    CachedAttention(CachedAttention),
    Collective(Collective),
    Conv(Conv),
    Custom(CustomPart),
    Epilogue(Epilogue),
    GroupedMatmul(GroupedMatmul),
    Loop(LoopPart),
    LoopMarker(LoopMarker),
    Matmul(Matmul),
    Scan(Scan),
    Scatter(Scatter),
    SortedScatter(SortedScatter),
}

/// All that is known of a coarse op without a device.
pub(crate) trait CoarseOp {
    /// Its name in dumps, and its word in a `.rfn` file.
    fn name(&self) -> &'static str;

    /// What it asks of its operands. The text follows the name in the error for operands that do not fit.
    fn signature(&self) -> &'static str;

    /// The shape rule. It takes from `declared` only what the operands and the settings leave open.
    fn result_type(&self, operands: &[&Node], declared: Declared<'_>) -> Inferred;

    /// The least work of computing `results`, which are the parts that share a launch.
    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        Cost::of_moving(operands, results)
    }

    /// The words that [`read`](Self::read) takes. An op that no file can hold has none.
    fn words() -> Vec<&'static str>
    where
        Self: Sized;

    /// The op for the word with this number among [`words`](Self::words), and the `key=value` pairs after it.
    fn read<R: SettingReader>(word: usize, settings: &mut R) -> Result<Self, R::Error>
    where
        Self: Sized;

    /// The `key=value` pairs that `read` takes, without those that have their default.
    fn settings(&self) -> Vec<(&'static str, Setting)>;

    /// Records the gradient of the float operand at `position`. `None` stands for zeros.
    fn gradient<'g>(&self, node: Backprop<'_, 'g>, position: usize) -> Recorded<Option<Tensor<'g>>>;

    /// The reference implementation: the result's elements in `f64` or `i64`, which the caller rounds.
    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value>;

    /// How far a correct kernel may be from [`evaluate`](Self::evaluate). `tf32` says whether it may use TF32.
    fn error_model(&self, operands: &[Evaluated<'_>], result: &Node, tf32: bool) -> ErrorModel;

    /// Whether the compiler may evaluate it on small constants.
    fn is_foldable(&self) -> bool {
        true
    }

    /// The precision of an op that multiplies matrices.
    fn precision(&self) -> Option<Precision> {
        None
    }

    /// The stream of random bits that it draws from. Its last two operands are then the generator's seed and counter.
    fn stream(&self) -> Option<u32> {
        None
    }

    /// The first of the parts that one kernel computes together with this one. Nodes that have the same first part and
    /// the same operands share their launches.
    fn first_part(&self) -> Option<Coarse> {
        None
    }
}

/// A node of the forward pass, as a gradient rule sees it.
#[derive(Clone, Copy)]
pub(crate) struct Backprop<'a, 'g> {
    pub operands: &'a [Tensor<'g>],
    pub result: Tensor<'g>,
    /// The gradient of the result.
    pub gradient: Tensor<'g>,
}

/// An amount of work: the bytes that have to move, each counted once, and the floating-point operations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cost {
    pub bytes: u128,
    pub flops: u128,
}

impl Cost {
    /// Reading each operand and writing each result.
    pub fn of_moving(operands: &[&Node], results: &[&Node]) -> Self {
        Self { bytes: operands.iter().chain(results).map(|node| node.bytes() as u128).sum(), flops: 0 }
    }

    pub fn with_flops(self, flops: u128) -> Self {
        Self { flops, ..self }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, flops: self.flops + other.flops }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}
