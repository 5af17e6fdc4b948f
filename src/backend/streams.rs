//! What a device's streams can be asked to do.

use std::any::Any;
use std::sync::Arc;

use super::{Place, Span};
use crate::base::Result;

/// One of an engine's streams. Each does its work in order, and none waits for another unless it is told to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Track {
    /// The queue of launches.
    Compute,
    /// Inputs on their way into frames. A launch waits for all of them, so no other copy goes here.
    Feeds,
    Uploads,
    Downloads,
    Peer(usize),
}

/// A point in a stream.
pub(crate) trait Event: Any + Send + Sync {
    /// Waits until all work before that point has finished.
    fn wait(&self) -> Result<()>;

    fn has_passed(&self) -> Result<bool>;
}

pub(crate) type Mark = Arc<dyn Event>;

#[derive(Clone)]
pub(crate) enum Move {
    /// The spans have one length.
    Copy { from: Span, to: Span },
    /// Fills device memory with zeros.
    Clear(Span),
    /// Row `i` of `to` becomes row `indices[i]` of `table`. Both of those are pinned, and there is at least one index. All
    /// are `i64` and in range.
    Gather { table: Span, indices: Span, to: Span },
}

/// An output that goes into a tensor at the end of its launch, unless the latch is set or the boolean `taken` is false.
#[derive(Clone)]
pub(crate) struct Handover {
    pub from: Span,
    pub to: Span,
    pub taken: Option<Span>,
}

/// A plain copy between addresses.
pub(super) struct Stretch {
    pub from: (Place, usize),
    pub to: (Place, usize),
    pub bytes: usize,
}

impl Move {
    /// Passes `copy` the plain copies that have this move's effect, none of which is empty.
    ///
    /// # Safety
    /// Nothing writes a gather's indices meanwhile.
    pub(super) unsafe fn split(&self, mut copy: impl FnMut(Stretch) -> Result<()>) -> Result<()> {
        static ZEROS: [u8; 1 << 16] = [0; _];
        let at = |span: &Span, offset: usize| (span.place(), span.address() + offset);
        match self {
            Self::Copy { to, .. } | Self::Gather { to, .. } if to.len() == 0 => Ok(()),
            Self::Copy { from, to } => copy(Stretch { from: at(from, 0), to: at(to, 0), bytes: to.len() }),
            Self::Clear(to) => (0..to.len()).step_by(ZEROS.len()).try_for_each(|start| {
                let from = (Place::Pinned, ZEROS.as_ptr() as usize);
                let bytes = ZEROS.len().min(to.len() - start);
                copy(Stretch { from, to: at(to, start), bytes })
            }),
            Self::Gather { table, indices, to } => {
                // SAFETY: the indices are pinned, and the caller keeps writers away.
                let indices: &[i64] = bytemuck::cast_slice(unsafe { indices.bytes() });
                let bytes = to.len() / indices.len();
                indices.iter().enumerate().try_for_each(|(row, &index)| {
                    copy(Stretch { from: at(table, index as usize * bytes), to: at(to, row * bytes), bytes })
                })
            }
        }
    }
}
