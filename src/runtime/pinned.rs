//! `Pinned`: a user's own slot in the arena.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Engine;
use super::arena::Slot;
use crate::backend::{Backend, Span};
use crate::base::{Element, Error, IntoShape, Result, Site, shape};

/// A host buffer that the device can read without a copy; see [`Step::feed_pinned`](crate::Step::feed_pinned).
pub struct Pinned<T> {
    slot: Slot,
    shape: Vec<usize>,
    backend: Arc<dyn Backend>,
    /// Whether an upload may still be reading it.
    lent: AtomicBool,
    element: PhantomData<T>,
}

impl Engine {
    /// A pinned buffer of zeros.
    #[track_caller]
    pub fn pinned<T: Element>(&self, shape: impl IntoShape) -> Result<Pinned<T>> {
        drop(self.queue()?);
        let shape = shape.into_shape();
        if !shape::is_legal(&shape) {
            return Err(Error::SizeOverflow { what: "pinned".to_owned(), shape, at: Site::caller() });
        }
        let slot = self.0.arena.allocate(shape::count(&shape) * size_of::<T>())?;
        Ok(Pinned {
            slot,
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

    /// The elements, in row-major order.
    pub fn as_slice(&self) -> &[T] {
        // SAFETY: the slot is aligned, starts as zeros, which every element type allows, and is
        // written only through `&mut self`. The device only reads it.
        unsafe { std::slice::from_raw_parts(self.slot.span().address() as *const T, shape::count(&self.shape)) }
    }

    /// The elements, for writing. It first waits until every feed of this buffer has been read.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.reclaim()?;
        // SAFETY: as in `as_slice`, and no upload is reading it any more.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.slot.span().address() as *mut T, shape::count(&self.shape)) })
    }

    pub(super) fn belongs_to(&self, engine: &Engine) -> bool {
        Arc::ptr_eq(&self.backend, &engine.0.allocator.backend)
    }

    /// The bytes, for an upload that starts while `self` is still borrowed.
    pub(super) fn lend(&self) -> &Span {
        self.lent.store(true, Ordering::Relaxed);
        self.slot.span()
    }
}

impl<T> Pinned<T> {
    fn reclaim(&mut self) -> Result<()> {
        if *self.lent.get_mut() {
            self.backend.finish_uploads()?;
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
