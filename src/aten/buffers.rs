//! The present contents of each buffer, as a value of the graph.

use std::collections::HashMap;

use super::program::{AtenBuffer, AtenProgram, BufferKind, StridedView};
use super::strided::Contents;
use crate::base::HostTensor;
use crate::graph::{Graph, Init, Recorded, Tensor, Var};

pub(super) struct Buffers<'g> {
    graph: &'g Graph,
    program: &'g AtenProgram,
    states: Vec<BufferState<'g>>,
}

#[derive(Default)]
struct BufferState<'g> {
    /// `None` for a temporary that nothing has written.
    contents: Option<Contents<'g>>,
    variable: Option<Var<'g>>,
    is_written: bool,
    /// The views that have been read or written since the last write.
    known: HashMap<usize, Tensor<'g>>,
}

impl<'g> Buffers<'g> {
    /// Declares the graph's variables, inputs and scalars, each kind in the order of the buffers.
    pub fn declare(graph: &'g Graph, program: &'g AtenProgram, values: &[&[u8]]) -> Self {
        let mut values = values.iter();
        let declare = |AtenBuffer { kind, name, dtype, shape }: &AtenBuffer| {
            let mut next_init = || {
                values
                    .next()
                    .map_or(Init::Zeros, |bytes| Init::Values(HostTensor::from_bytes(*dtype, shape, bytes.to_vec())))
            };
            let variable = match kind {
                BufferKind::Param => Some(graph.param(name, *dtype, shape, next_init())),
                BufferKind::State => Some(graph.state(name, *dtype, shape, next_init())),
                _ => None,
            };
            let value = match kind {
                BufferKind::Temporary | BufferKind::Param | BufferKind::State => variable.map(Var::get),
                BufferKind::Scalar => Some(graph.scalar(name, *dtype)),
                _ => Some(graph.input(name, *dtype, shape)),
            };
            BufferState { contents: value.map(Contents::row_major), variable, ..BufferState::default() }
        };
        let states = graph.with_origin(program.origin(0, "argument"), || program.buffers.iter().map(declare).collect());
        Self { graph, program, states }
    }

    /// What `torch.empty` leaves in a buffer is zeros here.
    fn contents(&self, buffer: usize) -> Contents<'g> {
        let AtenBuffer { dtype, shape, .. } = &self.program.buffers[buffer];
        self.states[buffer].contents.clone().unwrap_or_else(|| Contents::row_major(self.graph.zeros(*dtype, shape)))
    }

    pub fn read(&mut self, number: usize) -> Recorded<Tensor<'g>> {
        let view @ &StridedView { buffer, .. } = &self.program.views[number];
        if let Some(&known) = self.states[buffer].known.get(&number) {
            return Ok(known);
        }
        let value = match view.shape.contains(&0) {
            true => self.graph.zeros(self.program.buffers[buffer].dtype, &view.shape),
            false => self.contents(buffer).read(view)?,
        };
        self.states[buffer].known.insert(number, value);
        Ok(value)
    }

    /// Converts `value` to the view's type and shape, as PyTorch does for a result, and writes it.
    pub fn write(&mut self, number: usize, value: Tensor<'g>) -> Recorded<()> {
        let view @ StridedView { buffer, shape, .. } = &self.program.views[number];
        let count: usize = shape.iter().product();
        if count == 0 {
            return Ok(());
        }
        let declared = &self.program.buffers[*buffer];
        let value = value.cast(declared.dtype);
        let value = if value.dims()?.iter().product::<usize>() == count {
            value.reshape_to(shape)
        } else {
            value.expand_to(shape)
        }?;
        let contents = match Contents::covering(view, declared.shape.iter().product(), value)? {
            Some(contents) => contents,
            None => self.contents(*buffer).with(view, value)?,
        };
        let state = &mut self.states[*buffer];
        state.contents = Some(contents);
        state.is_written = true;
        state.known = HashMap::from([(number, value)]);
        Ok(())
    }

    /// Gives each variable that has been written its last contents.
    pub fn commit(&self) {
        for state in self.states.iter().filter(|state| state.is_written) {
            if let Some((variable, contents)) = state.variable.zip(state.contents.as_ref()) {
                variable.set(contents.in_memory_order().reshape(variable.shape()));
            }
        }
    }
}
