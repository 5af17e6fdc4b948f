//! The copies from and to PyTorch's tensors, as the first and the last node of a borrowed step's graph.
//!
//! Those tensors have other addresses in each call. The two kernels read them from a table in pinned memory, which spares
//! the host a call of the driver for each.

use super::graph::{CudaGraph, CudaNode};
use super::handles::kernel_params;
use super::program::CudaProgram;
use crate::backend::{Bindings, OutputCopy, Span};
use crate::base::Result;
use crate::codegen::{CopyListArgs, CopyOutputArgs, Helper};
use crate::compile::{ArgList, VECTOR_BYTES};

/// Inputs and outputs have an entry each, which holds the arguments of one copy. It has no bytes if it is unused.
pub(super) struct CopyTable<'a> {
    program: &'a CudaProgram,
    bindings: &'a Bindings,
    entries: &'a Span,
}

impl<'a> CopyTable<'a> {
    pub fn of(program: &'a CudaProgram, bindings: &'a Bindings) -> Option<Self> {
        Some(Self { program, bindings, entries: bindings.copy_table.as_ref()? })
    }

    /// Adds the node that copies the inputs, if any comes from the device.
    ///
    /// # Safety
    /// The program and the bindings outlive the graph.
    pub unsafe fn add_inputs(&self, graph: &mut CudaGraph) -> Result<Option<CudaNode>> {
        let trace = &self.program.plan.trace;
        let on_device = trace.borrowing.iter().flat_map(|borrowing| &borrowing.device_inputs);
        let bytes = trace.inputs.iter().zip(on_device).filter(|(_, is)| **is).map(|(port, _)| port.bytes()).sum();
        // SAFETY: passed on from the caller.
        unsafe { self.add(graph, 0..trace.inputs.len(), bytes, false, &[]) }
    }

    /// # Safety
    /// As for [`add_inputs`](Self::add_inputs), and `after` are the graph's last nodes.
    pub unsafe fn add_outputs(&self, graph: &mut CudaGraph, after: &[CudaNode]) -> Result<Option<CudaNode>> {
        let trace = &self.program.plan.trace;
        let bytes = trace.outputs.iter().map(|(port, _)| port.bytes()).sum();
        let first = trace.inputs.len();
        // SAFETY: passed on from the caller.
        unsafe { self.add(graph, first..first + trace.outputs.len(), bytes, true, after) }
    }

    unsafe fn add(
        &self,
        graph: &mut CudaGraph,
        entries: std::ops::Range<usize>,
        bytes: usize,
        obeys_latch: bool,
        after: &[CudaNode],
    ) -> Result<Option<CudaNode>> {
        if bytes == 0 {
            return Ok(None);
        }
        let kernel = &self.program.helpers[&Helper::CopyList];
        let args = CopyListArgs {
            entries: (self.entries.address() + entries.start * Bindings::COPY_BYTES) as u64,
            count: entries.len() as u64,
            obeys_latch: obeys_latch.into(),
        };
        let blocks = bytes.div_ceil(4 * VECTOR_BYTES * kernel.threads as usize).min(kernel.blocks as usize);
        let params = kernel_params(self.bindings.latch.address() as u64, args);
        // SAFETY: these are the kernel's arguments, and each of its threads loops over what is left.
        unsafe { graph.add_kernel_blocks(kernel, blocks as u32, &params, after).map(Some) }
    }

    /// # Safety
    /// The frame's last launch has finished.
    pub unsafe fn set_input(&self, input: usize, from: Span, to: Span) {
        // SAFETY: passed on from the caller.
        unsafe { self.set(input, &OutputCopy { from, to, taken: None, marks_failure: false }) }
    }

    /// # Safety
    /// As for [`set_input`](Self::set_input). Each launch has as many copies.
    pub unsafe fn set_outputs(&self, copies: &[OutputCopy]) {
        let entries = self.program.plan.trace.inputs.len()..;
        // SAFETY: passed on from the caller.
        entries.zip(copies).for_each(|(entry, copy)| unsafe { self.set(entry, copy) });
    }

    unsafe fn set(&self, entry: usize, copy: &OutputCopy) {
        let words: [u64; Bindings::COPY_BYTES / 8] =
            CopyOutputArgs::from(copy).into_list().try_into().expect("an entry has a word for each argument");
        // SAFETY: no launch reads the table now.
        unsafe { self.entries.store(entry * Bindings::COPY_BYTES, bytemuck::bytes_of(&words)) }
    }
}

impl From<&OutputCopy> for CopyOutputArgs {
    fn from(OutputCopy { from, to, taken, marks_failure }: &OutputCopy) -> Self {
        Self {
            from: from.address() as u64,
            to: to.address() as u64,
            bytes: to.len() as u64,
            taken: taken.as_ref().map_or(0, Span::address) as u64,
            marks_failure: (*marks_failure).into(),
        }
    }
}
