//! Scans: one launch.

use super::{OpKernel, OpNode};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Arg, Buffer, Launch, kernel_args};
use crate::graph::{Fold, Scan, ScanKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScanKernel {
    pub kind: ScanKind,
    pub dtype: DType,
    pub lanes: Lanes,
}

kernel_args! {
    struct ScanArgs for ScanKernel {
        input: In,
        /// Only a linear recurrence has them.
        factors: OptionalIn,
        output: Out,
    }
}

pub(super) fn lower(&Scan { axis, kind }: &Scan, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let kernel = ScanKernel { kind, dtype: node.result().dtype, lanes: Lanes::along(&node.result().shape, axis) };
    let factors = node.operands.get(1).map_or(Arg::Absent, |&factors| node.read(factors));
    vec![node.launch(kernel, ScanArgs { input: node.read(node.operands[0]), factors, output: node.written(node.id) })]
}

impl OpKernel for ScanKernel {
    fn kind(&self) -> &'static str {
        self.kind.name()
    }

    fn details(&self) -> String {
        self.lanes.to_string()
    }

    fn why_unfused(&self) -> &'static str {
        match self.kind {
            ScanKind::Fold(Fold::Sum) => "a running sum has a kernel of its own",
            _ => "a scan has a kernel of its own",
        }
    }
}
