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
mod loops;
mod mistake;
pub(crate) mod naive;
mod op;
mod operand;
mod ops;
mod orthogonal;
mod print;
mod ranks;
mod raw;
mod recompute;
mod record;
pub(crate) mod scalar;
mod settings;
mod sharding;
mod table;
mod tensor;
mod trace;
mod variable;

pub use blocks::{Mode, Precision};
pub use coarse::Reduction;
pub(crate) use coarse::*;
#[cfg(feature = "aten")]
pub use custom::port_addresses;
pub(crate) use custom::{Custom, OnGpu};
pub use custom::{CustomInput, CustomOp, CustomOutput, Kernel};
pub(crate) use dag::{Dag, Node, NodeId, Origin, Phase, Round};
pub use grad::{Grads, Wrt};
pub(crate) use infer::{Misfit, TensorType};
pub use init::{Fan, Init};
pub(crate) use loops::{BodyBuilder, LoopBody, LoopEntry, LoopExit, outline};
pub use loops::{Loop, Tensors};
pub(crate) use mistake::{Mistake, Recorded};
pub(crate) use op::{Binary, Compare, Op, Reduce, Unary, View};
pub use operand::Operand;
pub(crate) use operand::Term;
pub(crate) use ops::{GELU_TANH, IGNORED, Merge, Moments, Pooling};
pub use ops::{GridPadding, Interpolation};
pub(crate) use ops::{PadMode, ResizeFilter, Resizing, Taps};
pub(crate) use orthogonal::orthogonal;
pub(crate) use print::printed_label;
pub use record::Graph;
pub(crate) use record::MAX_CHECKS;
pub(crate) use settings::{Setting, SettingReader};
pub use sharding::Sharding;
pub(crate) use sharding::Share;
pub use table::Table;
pub use tensor::Tensor;
pub use trace::Port;
pub(crate) use trace::{CheckKind, DRAWS, RecordedCheck, Role, RowWrite, SEED, TiedNames, Trace, Variable, taken_flag};
pub use variable::Var;
pub(crate) use variable::{Owner, is_reserved};
