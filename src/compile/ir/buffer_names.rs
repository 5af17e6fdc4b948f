//! What dumps and errors call a plan's buffers. A computed value is named after the call that made it.

use super::{Buffer, Plan, Space};
use crate::graph::{NodeId, Op, Phase, Port};

impl Port {
    pub(crate) fn describe(&self, kind: &str) -> String {
        format!("{kind} {:?} {}{:?}", self.name, self.dtype, self.shape)
    }
}

impl Plan {
    pub fn describe(&self, buffer: Buffer) -> String {
        match buffer {
            Buffer::Node(id) => self.describe_node(id),
            Buffer::Snapshot(id) => format!("a copy of {} from before the updates", self.describe_node(id)),
            Buffer::Scratch(_) | Buffer::Repeated { is_scratch: true, .. } => "scratch memory".to_owned(),
            Buffer::Repeated { node, .. } => format!("recomputed {}", self.describe_node(node)),
            Buffer::Output(number) => self.trace.outputs[number].0.describe("output"),
            Buffer::Fixed(Space::Variable(number)) => self.describe_variable(number),
            Buffer::Fixed(Space::AbortFlag) => "whether the communicator has ended".to_owned(),
            Buffer::Fixed(_) => "the scalars".to_owned(),
        }
    }

    fn describe_variable(&self, number: usize) -> String {
        let variable = &self.trace.variables[number];
        match variable.original() {
            Some(name) => Port { name: name.to_owned(), ..variable.port.clone() }.describe("rounded copy of"),
            None => variable.port.describe(variable.role.name()),
        }
    }

    fn describe_node(&self, id: NodeId) -> String {
        let node = &self.trace.dag[id];
        match node.op {
            Op::Input(number) => self.trace.inputs[number].describe("input"),
            Op::Scalar(number) => self.trace.scalars[number].describe("scalar"),
            Op::Read(number) => self.describe_variable(number),
            _ => {
                let pass = if node.origin.phase == Phase::Backward { "gradient of " } else { "" };
                format!("{pass}{} {}{:?}", &*node.origin.call, node.dtype, node.shape)
            }
        }
    }
}
