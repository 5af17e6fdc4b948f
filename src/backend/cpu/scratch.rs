//! The kernels' scratch memory. It is all allocated before a launch, where a failure can be an error.
//!
//! Each thread starts with a few small buffers, which it finds in its cache from one task to the next. What is larger,
//! such as the keys of a long sort, comes from one buffer that is reserved when a step is built.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::Pod;

use super::cache::LINE;
use super::team::Team;
use crate::base::{Result, zeroed_bytes};

/// The size of a thread's own buffers.
const THREAD_BYTES: usize = 1 << 20;

thread_local! {
    /// A stack, so that each depth of nesting gets the same buffer every time.
    static FREE_BUFFERS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// The buffers for a thread that is about to start: one for a task, and one for a GEMM inside it.
pub(super) struct ThreadBuffers(Vec<Vec<u8>>);

impl ThreadBuffers {
    pub fn new() -> Result<Self> {
        (0..2).map(|_| zeroed_bytes(THREAD_BYTES + LINE)).collect::<Result<_>>().map(Self)
    }

    /// Gives them to the calling thread.
    pub fn install(self) {
        FREE_BUFFERS.set(self.0);
    }
}

/// A slice of one of this thread's buffers, with arbitrary contents, aligned to a cache line. It is for tiles of a
/// bounded size: one that does not fit [`THREAD_BYTES`] is allocated.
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

/// The bytes of reserved memory from which [`take`] can cut `bytes`.
pub(super) fn padded(bytes: usize) -> usize {
    bytes.saturating_add(LINE)
}

/// Cuts `bytes` that start at a cache line off the front of `reserved`.
pub(super) fn take<'a>(reserved: &mut &'a mut [u8], bytes: usize) -> &'a mut [u8] {
    let start = reserved.as_ptr().addr().wrapping_neg() % LINE;
    &mut reserved.split_off_mut(..start + bytes).expect("the build has reserved it")[start..]
}

/// Some tasks that each need scratch memory.
#[derive(Clone, Copy, Default)]
pub(super) struct ScratchTasks {
    pub count: usize,
    /// For each task.
    pub bytes: usize,
    /// Otherwise they run in order, on the calling thread.
    pub is_parallel: bool,
}

impl ScratchTasks {
    /// The reserved memory that [`run`](Self::run) needs.
    pub fn reserved_bytes(self, team: &Team) -> usize {
        if self.bytes <= THREAD_BYTES { 0 } else { padded(self.bytes).saturating_mul(self.threads(team)) }
    }

    fn threads(self, team: &Team) -> usize {
        self.count.min(if self.is_parallel { team.size() } else { 1 })
    }

    /// Calls `task` with each number, and bytes of arbitrary contents that start at a cache line.
    pub fn run(self, team: &Team, reserved: &mut [u8], task: impl Fn(usize, &mut [u8]) + Sync) {
        if self.bytes <= THREAD_BYTES {
            let task = |number| task(number, &mut Scratch::new(self.bytes));
            return if self.is_parallel { team.for_each(self.count, task) } else { (0..self.count).for_each(task) };
        }
        let reserved = parking_lot::Mutex::new(reserved);
        let next = AtomicUsize::new(0);
        team.for_each(self.threads(team), |_| {
            let scratch = take(&mut reserved.lock(), self.bytes);
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            numbers.take_while(|&number| number < self.count).for_each(|number| task(number, scratch));
        });
    }
}
