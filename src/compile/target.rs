//! What a plan is made for.

use std::fmt;

use crate::base::DType;
use crate::graph::{Node, Precision};

/// The kind of device that a plan is made for. It is plain data: planning for a GPU needs none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// The CPU back end.
    Cpu,
    /// An NVIDIA GPU of this compute capability: 90 stands for `sm_90`, the H100.
    Sm(u32),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Sm(capability) => write!(f, "sm_{capability}"),
        }
    }
}

impl Target {
    /// Whether it rounds the operands of this product to TF32.
    pub(crate) fn uses_tf32(self, node: &Node) -> bool {
        node.op.precision() == Some(Precision::Tf32) && node.dtype == DType::F32 && self != Self::Cpu
    }
}
