//! The failure latch, as it lies in device memory. `codegen/prelude.cuh` declares the same layout.

use crate::base::shape::POSITION_BITS;
use crate::compile::STATUS_BYTES;

/// A key, a witness and a lock. All zeros means that no check has failed.
pub(crate) const BYTES: usize = 24;

/// The first failed check of a launch.
pub(crate) struct Tripped {
    pub check: usize,
    pub position: usize,
    pub witness: i64,
}

/// Reads a launch's copy of the latch.
pub(crate) fn decode(status: &[u8]) -> Option<Tripped> {
    let [stored, witness]: [u64; 2] = bytemuck::pod_read_unaligned(&status[..STATUS_BYTES]);
    // The latch holds the key's complement, so that zero is clear and the least key is the largest.
    let key = !stored;
    let check = key >> POSITION_BITS;
    let position = key & ((1 << POSITION_BITS) - 1);
    (stored != 0).then_some(Tripped { check: check as usize, position: position as usize, witness: witness as i64 })
}
