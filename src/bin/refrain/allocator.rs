//! A global allocator that exits with an error message where Rust would abort on running out of memory.
//!
//! The library checks before each large allocation, and returns an error of its own. This catches the small allocations
//! that fail afterwards.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

struct ExitOnOutOfMemory;

#[global_allocator]
static ALLOCATOR: ExitOnOutOfMemory = ExitOnOutOfMemory;

/// Limits glibc to one malloc arena under `ulimit -v`. It reserves 64 MiB of address space for each thread's arena,
/// which on many cores would use up the limit.
pub fn fit_address_limit() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if refrain::address_limit().is_some() {
        // SAFETY: it changes a setting before any other thread has started.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

fn exit_if_null(address: *mut u8, bytes: usize) -> *mut u8 {
    if address.is_null() {
        // Neither of these allocates.
        _ = writeln!(std::io::stderr(), "error: out of memory: the system refused {bytes} more bytes");
        // SAFETY: `_exit` only ends the process.
        unsafe { libc::_exit(1) };
    }
    address
}

// SAFETY: each call is forwarded unchanged to the system allocator, and none unwinds.
unsafe impl GlobalAlloc for ExitOnOutOfMemory {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        exit_if_null(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        exit_if_null(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, address: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: passed on from the caller.
        exit_if_null(unsafe { System.realloc(address, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(address, layout) }
    }
}
