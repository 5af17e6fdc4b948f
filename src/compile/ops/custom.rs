//! A user's op: one launch, which gives all of its outputs.

use super::{OpKernel, OpNode};
use crate::compile::ir::{ALIGNMENT, append};
use crate::compile::{ArgKind, ArgKinds, Buffer, Launch};
use crate::graph::{Coarse, Custom, CustomPart, Op};

/// Its arguments are the op's inputs, and then its outputs, which is the order that the user's code expects.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CustomCall(pub Custom);

impl CustomCall {
    /// The arguments of the inputs, and those of the outputs.
    pub fn args<'a, T>(&self, list: &'a [T]) -> (&'a [T], &'a [T]) {
        list.split_at(self.0.inputs.len())
    }
}

pub(super) fn lower(CustomPart { op, .. }: &CustomPart, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let mut args: Vec<_> = node.operands.iter().map(|&input| node.read(input)).collect();
    let mut scratch_bytes = 0;
    for (output, port) in op.outputs.iter().enumerate() {
        let gives = |op: &Op| matches!(op, Op::Coarse(Coarse::Custom(part)) if part.output == output);
        args.push(match node.parts.iter().find(|&&part| gives(&node.dag[part].op)) {
            Some(&part) => node.written(part),
            // The user's code also writes an output that nothing needs.
            None => node.scratch(append(&mut scratch_bytes, port.bytes(), ALIGNMENT)..scratch_bytes, true),
        });
    }
    vec![node.launch_with_list(CustomCall(op.clone()).into(), args)]
}

impl ArgKinds for CustomCall {
    fn arg_kinds(&self) -> Vec<ArgKind> {
        [vec![ArgKind::In; self.0.inputs.len()], vec![ArgKind::Out; self.0.outputs.len()]].concat()
    }
}

impl OpKernel for CustomCall {
    fn kind(&self) -> &'static str {
        "custom"
    }

    fn details(&self) -> String {
        format!("{:?}", self.0.name)
    }

    fn why_unfused(&self) -> &'static str {
        "a custom op takes and gives whole buffers"
    }

    fn is_library_call(&self) -> bool {
        true
    }
}
