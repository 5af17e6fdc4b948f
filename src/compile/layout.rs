//! The layout of a frame: everything that belongs to one launch in flight.
//!
//! ```text
//! host:   status | scalars, small inputs | small outputs | staging for large inputs
//! device:          scalars, small inputs | large inputs and outputs
//! ```

use std::ops::Range;

use super::VECTOR_BYTES;
use crate::graph::{Port, Trace};

/// The latch's key and witness, as the launch left them.
pub(crate) const STATUS_BYTES: usize = 16;
/// Every buffer starts at a multiple of this, which is what cuBLASLt's fastest kernels ask for.
pub(super) const ALIGNMENT: usize = 256;
/// Up to this size, an input rides in the launch's one copy node, and kernels store an output
/// straight into host memory. Both would hold up the launch if they were larger.
const SMALL_BYTES: usize = 16 << 10;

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
pub(super) fn append(end: &mut usize, bytes: usize, alignment: usize) -> usize {
    let offset = end.next_multiple_of(alignment);
    *end = offset + bytes;
    offset
}

impl FrameLayout {
    pub(super) fn new(trace: &Trace) -> Self {
        let is_small = |port: &Port| port.bytes() <= SMALL_BYTES;
        let (mut host, mut staging) = (ALIGNMENT, vec![0; trace.inputs.len()]);
        let scalars = trace.scalars.iter().map(|port| append(&mut host, port.bytes(), port.bytes())).collect();
        for (offset, port) in staging.iter_mut().zip(&trace.inputs).filter(|(_, port)| is_small(port)) {
            *offset = append(&mut host, port.bytes(), ALIGNMENT);
        }
        let upload = ALIGNMENT..host;
        let mut device = upload.len();
        let mut copied = |port: &Port| Delivery::Copied { device: append(&mut device, port.bytes(), ALIGNMENT) };

        let outputs = trace.outputs.iter().map(|(port, _)| {
            if is_small(port) {
                Delivery::InLaunch { host: append(&mut host, port.bytes(), VECTOR_BYTES) }
            } else {
                copied(port)
            }
        });
        let outputs = outputs.collect();
        let inputs = staging.iter_mut().zip(&trace.inputs).map(|(offset, port)| {
            if is_small(port) {
                return Delivery::InLaunch { host: *offset };
            }
            *offset = append(&mut host, port.bytes(), ALIGNMENT);
            copied(port)
        });
        let inputs = inputs.collect();
        Self { upload, scalars, inputs, staging, outputs, host_bytes: host, device_bytes: device }
    }
}
