//! The layout of a frame: where the scalars, inputs and outputs of one launch in flight lie.
//!
//! ```text
//! host:   status | scalars | small outputs | small inputs, staging for large ones
//! device:          scalars | large outputs and inputs
//! ```

use std::ops::Range;

use super::VECTOR_BYTES;
use crate::graph::{Port, Trace};

/// The latch's key and witness, as the launch left them.
pub(crate) const STATUS_BYTES: usize = 16;
/// Every buffer starts at a multiple of this, which is what cuBLASLt's fastest kernels ask for.
pub(in crate::compile) const ALIGNMENT: usize = 256;
/// Up to this size, a kernel loads an input straight from host memory, or stores an output there. A larger one would
/// stall the kernel. A copy node is no better for small ones, since it queues behind the uploads of other launches.
const SMALL_BYTES: usize = 16 << 10;

/// Whether the kernels read the input with this number where it lies in the pinned frame.
pub(in crate::compile) fn is_read_from_host(trace: &Trace, input: usize) -> bool {
    let comes_from_device = trace.borrowing.as_ref().is_some_and(|borrowing| borrowing.device_inputs[input]);
    trace.inputs[input].bytes() <= SMALL_BYTES && !comes_from_device
}

/// How a value gets from the host to the kernels, or back. The numbers are offsets in the frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// The launch itself moves it.
    InLaunch { host: usize },
    /// A copy stream moves it, beside other launches.
    Copied { device: usize },
}

#[derive(Clone, Debug, Default)]
pub(crate) struct FrameLayout {
    /// The host bytes that the launch copies to the start of the frame's device memory.
    pub upload: Range<usize>,
    /// The host offset of each scalar.
    pub scalars: Vec<usize>,
    pub inputs: Vec<Delivery>,
    /// For each input, the host offset that `feed` writes to.
    pub staging: Vec<usize>,
    pub outputs: Vec<Delivery>,
    pub host_bytes: usize,
    pub device_bytes: usize,
}

/// Reserves `bytes` at the end of a block.
pub(in crate::compile) fn append(end: &mut usize, bytes: usize, alignment: usize) -> usize {
    let offset = end.next_multiple_of(alignment);
    *end = offset + bytes;
    offset
}

impl FrameLayout {
    /// The frames of a step: enough to hide the host's work, but only two if they are large.
    pub fn count(&self) -> usize {
        if self.host_bytes.max(self.device_bytes) <= 64 << 20 { 4 } else { 2 }
    }

    pub(in crate::compile) fn new(trace: &Trace) -> Self {
        let mut host = ALIGNMENT;
        let mut staging = vec![0; trace.inputs.len()];
        let scalars = trace.scalars.iter().map(|port| append(&mut host, port.bytes(), port.bytes())).collect();
        let upload = ALIGNMENT..host;
        let mut device = upload.len();
        let mut copied = |port: &Port| Delivery::Copied { device: append(&mut device, port.bytes(), ALIGNMENT) };

        let outputs = trace.outputs.iter().map(|(port, _)| {
            if port.bytes() <= SMALL_BYTES && trace.borrowing.is_none() {
                Delivery::InLaunch { host: append(&mut host, port.bytes(), VECTOR_BYTES) }
            } else {
                copied(port)
            }
        });
        let outputs = outputs.collect();
        let inputs = staging.iter_mut().zip(&trace.inputs).zip(0..).map(|((offset, port), number)| {
            *offset = append(&mut host, port.bytes(), ALIGNMENT);
            if is_read_from_host(trace, number) { Delivery::InLaunch { host: *offset } } else { copied(port) }
        });
        let inputs = inputs.collect();
        Self { upload, scalars, inputs, staging, outputs, host_bytes: host, device_bytes: device }
    }
}
