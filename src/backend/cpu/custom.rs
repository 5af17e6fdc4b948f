//! Runs the CPU version of a user's op.

use crate::base::Result;
use crate::graph::Custom;

/// # Safety
/// `address` gives the arguments of a launch of `op`, which nothing else touches.
pub(super) unsafe fn run(op: &Custom, address: impl Fn(usize) -> usize) -> Result<()> {
    // SAFETY: the plan gives each argument the size of its port, and no result overlaps another argument.
    unsafe {
        let inputs = op.inputs.iter().enumerate();
        let inputs = inputs.map(|(arg, port)| std::slice::from_raw_parts(address(arg) as *const u8, port.bytes()));
        let outputs = (op.inputs.len()..).zip(&op.outputs);
        op.run(inputs, outputs.map(|(arg, port)| std::slice::from_raw_parts_mut(address(arg) as *mut u8, port.bytes())))
    }
}
