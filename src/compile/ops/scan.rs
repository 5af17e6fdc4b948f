//! Cumulative sums: one launch.

use super::{OpKernel, OpNode};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Buffer, Launch, kernel_args};
use crate::graph::Cumsum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CumsumKernel {
    pub dtype: DType,
    pub lanes: Lanes,
}

kernel_args! {
    struct CumsumArgs for CumsumKernel {
        input: In,
        output: Out,
    }
}

pub(super) fn lower(op: &Cumsum, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let kernel = CumsumKernel { dtype: node.result().dtype, lanes: Lanes::along(&node.result().shape, op.axis) };
    vec![node.launch(kernel, CumsumArgs { input: node.read(node.operands[0]), output: node.written(node.id) })]
}

impl OpKernel for CumsumKernel {
    fn kind(&self) -> &'static str {
        "cumsum"
    }

    fn details(&self) -> String {
        self.lanes.to_string()
    }

    fn why_unfused(&self) -> &'static str {
        "a running sum has a kernel of its own"
    }
}
