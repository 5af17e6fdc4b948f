//! Recording: the ops, their shape rules, the `Tensor` handle and gradients.
//!
//! Nothing mutates in a recorded graph. It reads variables and names their next values, and its
//! nodes are numbered in an order in which every operand comes before its users.

mod blocks;
mod coarse;
mod conditional;
mod custom;
mod dag;
mod grad;
mod infer;
mod init;
mod mistake;
mod op;
mod operand;
mod ops;
mod raw;
mod recompute;
mod record;
pub(crate) mod scalar;
mod table;
mod tensor;
mod trace;
mod variable;

pub use blocks::{Mode, Precision};
pub(crate) use coarse::{
    Attended, Attention, AttentionPart, Conv, ConvPart, Epilogue, EpiloguePart, MAX_HEAD_SIZE, MAX_SPACING,
};
pub(crate) use custom::{Custom, OnGpu};
pub use custom::{CustomInput, CustomOp, CustomOutput, Kernel};
pub(crate) use dag::{Dag, Node, NodeId, Origin, Pass};
pub use grad::{Grads, Wrt};
pub use init::Init;
pub(crate) use mistake::{Mistake, Recorded};
pub(crate) use op::{Binary, Compare, Op, Reduce, Unary, View};
pub use operand::Operand;
pub(crate) use operand::Term;
pub use ops::Reduction;
pub(crate) use ops::{Attending, Collective, Convolving, GELU_TANH, IGNORED, Pooling, for_each_head, per_axis, scores};
pub use record::Graph;
pub(crate) use record::MAX_CHECKS;
pub use table::Table;
pub use tensor::Tensor;
pub use trace::Port;
pub(crate) use trace::{Check, CheckKind, DRAWS, Role, RowWrite, SEED, Trace, Variable, taken_flag};
pub use variable::Var;
pub(crate) use variable::{Owner, is_reserved};
