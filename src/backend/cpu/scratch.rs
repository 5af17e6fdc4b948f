//! Thread-local scratch buffers. They are reused between tasks, so a steady loop allocates nothing and finds them in
//! its cache.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::cache::LINE;

thread_local! {
    /// A stack, so that each depth of nesting gets the same buffer every time.
    static FREE_BUFFERS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A slice with arbitrary contents, aligned to a cache line.
pub(super) struct Scratch<T> {
    buffer: Vec<u8>,
    bytes: std::ops::Range<usize>,
    element: PhantomData<T>,
}

impl<T: Pod> Scratch<T> {
    pub fn new(len: usize) -> Self {
        let mut buffer = FREE_BUFFERS.with_borrow_mut(Vec::pop).unwrap_or_default();
        let size = len * size_of::<T>();
        if buffer.len() < size + LINE {
            buffer = vec![0; size + LINE];
        }
        let start = buffer.as_ptr().addr().wrapping_neg() % LINE;
        Self { buffer, bytes: start..start + size, element: PhantomData }
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.buffer[self.bytes.clone()])
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.buffer[self.bytes.clone()])
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        FREE_BUFFERS.with_borrow_mut(|free_buffers| free_buffers.push(std::mem::take(&mut self.buffer)));
    }
}
