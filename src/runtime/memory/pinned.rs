//! `Pinned`: a user's own slot in the arena.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::tracked_buffer::Buffer;
use crate::backend::{Backend, Span, StreamId};
use crate::base::{Element, Error, IntoShape, Result, Site, shape};
use crate::runtime::Engine;

/// A host buffer that the device can read and write without a further copy; see
/// [`Step::feed_pinned`](crate::Step::feed_pinned) and [`DeviceTensor`](crate::DeviceTensor).
pub struct Pinned<T> {
    /// Work that writes it is queued only through `&mut self`.
    buffer: Buffer,
    shape: Vec<usize>,
    backend: Arc<dyn Backend>,
    /// Whether a feed may still be reading it. Feeds are too frequent to have marks.
    lent: AtomicBool,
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
            buffer: Buffer::new(self.0.allocator.pinned.zeros(shape::count(&shape) * size_of::<T>())?),
            shape,
            backend: self.0.allocator.backend.clone(),
            lent: AtomicBool::new(false),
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
        if self.buffer.wait(false).is_err() {
            // A copy that has failed no longer stands for the write that it was to follow.
            for track in [StreamId::Compute, StreamId::Downloads] {
                _ = self.backend.record_event(track).and_then(|mark| mark.wait());
            }
        }
        // SAFETY: the slot is aligned, starts as zeros, which every element type allows, and gets only values of its type.
        // No write is under way, and the next needs `&mut self`.
        unsafe { std::slice::from_raw_parts(self.buffer.span.address() as *const T, shape::count(&self.shape)) }
    }

    /// The elements, for writing. It first waits for every feed and copy that uses this buffer.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.reclaim()?;
        self.buffer.wait(true)?;
        // SAFETY: as in `as_slice`, and nothing is reading it any more.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.buffer.span.address() as *mut T, shape::count(&self.shape)) })
    }

    pub(in crate::runtime) fn belongs_to(&self, engine: &Engine) -> bool {
        Arc::ptr_eq(&self.backend, &engine.0.allocator.backend)
    }

    /// Fails unless it belongs to `engine`. `what` is the call, and `which` its argument.
    #[track_caller]
    pub(in crate::runtime) fn expect_of(&self, what: &str, which: &str, engine: &Engine) -> Result<()> {
        if self.belongs_to(engine) {
            return engine.ensure_alive();
        }
        Err(Error::argument(
            what,
            format!("{which} belongs to another engine, whose pinned memory this one may not reach"),
        ))
    }

    /// The bytes, for a feed that starts while `self` is still borrowed.
    pub(in crate::runtime) fn lend(&self) -> Result<&Span> {
        let written = self.buffer.before(false);
        if !written.is_empty() {
            self.backend.wait_events(StreamId::Feeds, &written)?;
        }
        self.lent.store(true, Ordering::Relaxed);
        Ok(&self.buffer.span)
    }

    pub(in crate::runtime) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The buffer, once it also knows of the feeds that read it.
    pub(in crate::runtime) fn buffer_to_write(&mut self) -> Result<&Buffer> {
        if *self.lent.get_mut() {
            Buffer::order(StreamId::Feeds, &[&self.buffer], &[], |_| self.backend.record_event(StreamId::Feeds))?;
        }
        Ok(&self.buffer)
    }
}

impl<T> Pinned<T> {
    fn reclaim(&mut self) -> Result<()> {
        if *self.lent.get_mut() {
            self.backend.wait_for_feeds()?;
            *self.lent.get_mut() = false;
        }
        Ok(())
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // It fails only on a lost device, which reads nothing any more. If the buffer is forgotten
        // instead, its slot is never freed, which is safe too.
        _ = self.reclaim();
    }
}

impl<T: Element> fmt::Debug for Pinned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pinned({}{:?})", T::DTYPE, self.shape)
    }
}
