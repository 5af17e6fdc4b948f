//! The failure latch, as it lies in device memory. `codegen/prelude.cuh` declares the same layout.

use crate::base::shape::POSITION_BITS;
use crate::compile::STATUS_BYTES;

/// The latch holds a key (the failed check and the element's position), a witness and a lock. All zeros means that no
/// check has failed.
pub(crate) const BYTES: usize = 24;

/// A key that no check has. The host may put it into a frame's status, to see when the launch has copied the latch there.
pub(crate) const UNREPORTED: u64 = 1;

/// The first failed check of a launch.
pub(crate) struct FailedCheck {
    /// The index in the trace's checks.
    pub check: usize,
    /// The flat index of the element that failed.
    pub position: usize,
    /// The offending value, for the error message.
    pub witness: i64,
}

/// Reads a launch's copy of the latch.
pub(crate) fn decode(status: &[u8]) -> Option<FailedCheck> {
    let [stored, witness]: [u64; 2] = bytemuck::pod_read_unaligned(&status[..STATUS_BYTES]);
    // The latch holds the key's complement, so that zero means no failure, and an atomic max keeps the smallest key.
    let key = !stored;
    let check = key >> POSITION_BITS;
    let position = key & ((1 << POSITION_BITS) - 1);
    (stored != 0).then_some(FailedCheck { check: check as usize, position: position as usize, witness: witness as i64 })
}
