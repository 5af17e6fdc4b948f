//! Streams, events and the copies that can be queued, on any back end.

use std::any::Any;
use std::sync::Arc;

use super::{Place, Span};
use crate::base::Result;

/// Names one of an engine's streams. As in CUDA, each runs its work in order, and waits for another only through an
/// event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum StreamId {
    /// The launches of steps, and the copies that are ordered among them.
    Compute,
    /// Copies of inputs into frames. A launch waits for this whole stream, so no other copy goes here.
    Feeds,
    /// Host-to-device copies into users' tensors.
    Uploads,
    /// Device-to-host copies out of users' tensors.
    Downloads,
    /// Copies to the tensors of other engines.
    Peer(usize),
}

/// A point in a stream, like a recorded CUDA event.
pub(crate) trait Event: Any + Send + Sync {
    /// Blocks until all work before the event has finished.
    fn wait(&self) -> Result<()>;

    fn is_complete(&self) -> Result<bool>;
}

pub(crate) type EventRef = Arc<dyn Event>;

/// A copy or a fill that can be queued on a stream.
#[derive(Clone)]
pub(crate) enum CopyOp {
    /// The spans have one length.
    Memcpy { from: Span, to: Span },
    /// Fills device memory with zeros.
    Zero(Span),
    /// Row `i` of `to` becomes row `indices[i]` of `table`. The table and the indices are pinned. There is at least one
    /// index, and all are `i64` and in range.
    Gather { table: Span, indices: Span, to: Span },
}

/// Copies an output into a user's tensor at the end of its launch, unless the latch is set or `taken` is false.
#[derive(Clone)]
pub(crate) struct OutputCopy {
    pub from: Span,
    pub to: Span,
    /// The boolean that says whether the output's `when` block was taken, if it is in one.
    pub taken: Option<Span>,
    /// Whether a failed launch sets all bits of `to`, which makes floats NaN. A new tensor has no values to keep.
    pub marks_failure: bool,
}

/// A contiguous copy. Each end is a place and an address.
pub(super) struct RawCopy {
    pub from: (Place, usize),
    pub to: (Place, usize),
    pub bytes: usize,
}

impl CopyOp {
    /// Lowers the op to contiguous, non-empty copies, and calls `copy` with each.
    ///
    /// # Safety
    /// Nothing writes a gather's indices meanwhile.
    pub(super) unsafe fn for_each_raw_copy(&self, mut copy: impl FnMut(RawCopy) -> Result<()>) -> Result<()> {
        static ZEROS: [u8; 1 << 16] = [0; _];
        let endpoint = |span: &Span, offset: usize| (span.place(), span.address() + offset);
        match self {
            Self::Memcpy { to, .. } | Self::Gather { to, .. } if to.len() == 0 => Ok(()),
            Self::Memcpy { from, to } => {
                copy(RawCopy { from: endpoint(from, 0), to: endpoint(to, 0), bytes: to.len() })
            }
            Self::Zero(to) => (0..to.len()).step_by(ZEROS.len()).try_for_each(|start| {
                let from = (Place::Pinned, ZEROS.as_ptr() as usize);
                let bytes = ZEROS.len().min(to.len() - start);
                copy(RawCopy { from, to: endpoint(to, start), bytes })
            }),
            Self::Gather { table, indices, to } => {
                // SAFETY: the indices are pinned, and the caller keeps writers away.
                let indices: &[i64] = bytemuck::cast_slice(unsafe { indices.bytes() });
                let bytes = to.len() / indices.len();
                indices.iter().enumerate().try_for_each(|(row, &index)| {
                    copy(RawCopy {
                        from: endpoint(table, index as usize * bytes),
                        to: endpoint(to, row * bytes),
                        bytes,
                    })
                })
            }
        }
    }
}
