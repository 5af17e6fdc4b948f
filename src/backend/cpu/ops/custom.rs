//! Runs the CPU version of a user's op.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::base::Result;
use crate::compile::CustomCall;

/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run(call @ CustomCall(op): &CustomCall, addresses: &[usize]) -> Result<()> {
    let (inputs, outputs) = call.args(addresses);
    // SAFETY: the plan gives each argument the size of its port, and no output overlaps another argument.
    unsafe {
        let inputs = inputs.iter().zip(&op.inputs).map(|(&at, port)| from_raw_parts(at as *const u8, port.bytes()));
        let outputs =
            outputs.iter().zip(&op.outputs).map(|(&at, port)| from_raw_parts_mut(at as *mut u8, port.bytes()));
        op.run(inputs, outputs)
    }
}
