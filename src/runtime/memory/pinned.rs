//! `Pinned`: a user's buffer in page-locked host memory.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::tracked_buffer::{BufferAccess, TrackedBuffer};
use crate::backend::{Backend, Span, StreamId};
use crate::base::{Element, Error, IntoShape, Result, Site, shape};
use crate::runtime::Engine;

/// A host buffer that the device can read and write without a further copy; see
/// [`Step::feed_pinned`](crate::Step::feed_pinned) and [`DeviceTensor`](crate::DeviceTensor).
pub struct Pinned<T> {
    /// Work that writes it is queued only through `&mut self`.
    buffer: TrackedBuffer,
    shape: Vec<usize>,
    backend: Arc<dyn Backend>,
    /// Whether a feed may still be reading the buffer. Feeds are too frequent to record an event each.
    is_feeding: AtomicBool,
    element: PhantomData<T>,
}

impl Engine {
    /// A pinned buffer of zeros.
    #[track_caller]
    pub fn pinned<T: Element>(&self, shape: impl IntoShape) -> Result<Pinned<T>> {
        self.ensure_alive()?;
        let shape = shape.into_shape();
        if !shape::is_legal(&shape) {
            return Err(Error::SizeOverflow { what: "pinned".to_owned(), shape, at: Site::caller() });
        }
        Ok(Pinned {
            buffer: TrackedBuffer::new(self.0.allocator.pinned.alloc_zeroed(shape::count(&shape) * size_of::<T>())?),
            shape,
            backend: self.0.allocator.backend.clone(),
            is_feeding: AtomicBool::new(false),
            element: PhantomData,
        })
    }
}

impl<T: Element> Pinned<T> {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, in row-major order. It first waits for any copy into this buffer; if the device is lost meanwhile,
    /// that copy's [`Transfer`](crate::Transfer) says so.
    pub fn as_slice(&self) -> &[T] {
        if self.buffer.wait(BufferAccess::Read).is_err() {
            // The event of a failed copy says nothing about earlier writes, so wait for both streams that can write
            // here.
            for stream_id in [StreamId::Compute, StreamId::Downloads] {
                _ = self.backend.record_event(stream_id).and_then(|event| event.wait());
            }
        }
        // SAFETY: the slot is aligned, starts as zeros, which every element type allows, and gets only values of its type.
        // No write is under way, and the next needs `&mut self`.
        unsafe { std::slice::from_raw_parts(self.buffer.span.address() as *const T, shape::count(&self.shape)) }
    }

    /// The elements, for writing. It first waits for every feed and copy that uses this buffer.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.wait_for_feeds()?;
        self.buffer.wait(BufferAccess::Write)?;
        // SAFETY: as in `as_slice`, and nothing is reading it any more.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.buffer.span.address() as *mut T, shape::count(&self.shape)) })
    }

    pub(in crate::runtime) fn belongs_to(&self, engine: &Engine) -> bool {
        Arc::ptr_eq(&self.backend, &engine.0.allocator.backend)
    }

    /// Fails unless the buffer belongs to `engine`. For the error, `what` names the call and `which` its argument.
    #[track_caller]
    pub(in crate::runtime) fn expect_engine(&self, what: &str, which: &str, engine: &Engine) -> Result<()> {
        if self.belongs_to(engine) {
            return engine.ensure_alive();
        }
        Err(Error::argument(
            what,
            format!("{which} belongs to another engine, whose pinned memory this one may not reach"),
        ))
    }

    /// The memory for a feed, which must be queued while `self` is still borrowed. The feed stream is first made to
    /// wait for unfinished writes.
    pub(in crate::runtime) fn span_for_feed(&self) -> Result<&Span> {
        let pending_writes = self.buffer.dependencies(BufferAccess::Read);
        if !pending_writes.is_empty() {
            self.backend.wait_events(StreamId::Feeds, &pending_writes)?;
        }
        self.is_feeding.store(true, Ordering::Relaxed);
        Ok(&self.buffer.span)
    }

    pub(in crate::runtime) fn buffer(&self) -> &TrackedBuffer {
        &self.buffer
    }

    /// The buffer, for a copy that will write it. Unfinished feeds are first recorded as a read, so that the copy waits
    /// for them.
    pub(in crate::runtime) fn buffer_to_write(&mut self) -> Result<&TrackedBuffer> {
        if *self.is_feeding.get_mut() {
            TrackedBuffer::enqueue_ordered(StreamId::Feeds, &[&self.buffer], &[], |_| {
                self.backend.record_event(StreamId::Feeds)
            })?;
        }
        Ok(&self.buffer)
    }
}

impl<T> Pinned<T> {
    fn wait_for_feeds(&mut self) -> Result<()> {
        if *self.is_feeding.get_mut() {
            self.backend.wait_for_feeds()?;
            *self.is_feeding.get_mut() = false;
        }
        Ok(())
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // Waiting fails only on a lost device, which reads nothing any more. If the buffer is leaked with
        // `mem::forget`, its slot is never freed, which is safe too.
        _ = self.wait_for_feeds();
    }
}

impl<T: Element> fmt::Debug for Pinned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pinned({}{:?})", T::DTYPE, self.shape)
    }
}
