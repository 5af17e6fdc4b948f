//! Collectives: one launch each, until the `buckets` pass joins them.

use super::{OpKernel, OpNode};
use crate::base::DType;
use crate::compile::{ArgKind, ArgKinds, ArgList, Buffer, Launch, kernel_args};
use crate::graph::{CoarseOp, Collective};

/// One collective on each of some tensors. Its arguments are the [`CollectiveArgs`] of each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    pub op: Collective,
    /// The type of each, and its number of elements, not counting an axis of ranks.
    pub tensors: Vec<(DType, usize)>,
}

kernel_args! {
    /// The two may be the same bytes.
    struct CollectiveArgs {
        operand: In,
        result: Out,
    }
}

impl Bucket {
    pub fn bytes(&self) -> usize {
        self.tensors.iter().map(|(dtype, count)| count * dtype.size()).sum()
    }

    /// Names the arguments of each tensor.
    pub fn args<T: Clone>(list: &[T]) -> impl Iterator<Item = CollectiveArgs<T>> {
        list.chunks(<CollectiveArgs>::SIGNATURE.fields.len()).map(CollectiveArgs::from_list)
    }
}

pub(super) fn lower(op: &Collective, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let count = node.result().count().min(node.operand(0).count());
    let bucket = Bucket { op: *op, tensors: vec![(node.result().dtype, count)] };
    let args = CollectiveArgs { operand: node.read(node.operands[0]), result: node.written(node.id) };
    vec![node.launch_with_list(bucket.into(), args.into_list())]
}

impl ArgKinds for Bucket {
    fn arg_kinds(&self) -> Vec<ArgKind> {
        <CollectiveArgs>::SIGNATURE.kinds().repeat(self.tensors.len())
    }
}

impl OpKernel for Bucket {
    fn kind(&self) -> &'static str {
        self.op.name()
    }

    fn details(&self) -> String {
        let how = self.op.reduction().map_or(String::new(), |how| format!("by {} of ", how.name()));
        let tensors =
            if self.tensors.len() > 1 { format!(" in {} tensors", self.tensors.len()) } else { String::new() };
        format!("{how}{} bytes{tensors}", self.bytes())
    }

    fn why_unfused(&self) -> &'static str {
        "a collective takes and gives whole buffers"
    }

    fn is_library_call(&self) -> bool {
        true
    }
}
