//! Ends the command with an error where Rust would abort it for want of memory.
//!
//! The library asks before it takes much at once, and gives an error of its own. This catches the small requests that follow.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

struct Reporting;

#[global_allocator]
static ALLOCATOR: Reporting = Reporting;

/// glibc reserves 64 MiB of addresses for each thread, so on many cores those alone would use up a `ulimit -v`.
pub fn fit_address_limit() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the first call writes `limit`, and the second changes a setting before any other thread has started.
    unsafe {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        libc::getrlimit(libc::RLIMIT_AS, &mut limit);
        if limit.rlim_cur != libc::RLIM_INFINITY {
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }
}

fn granted(address: *mut u8, bytes: usize) -> *mut u8 {
    if address.is_null() {
        // Neither of these allocates.
        _ = writeln!(std::io::stderr(), "error: out of memory: the system refused {bytes} more bytes");
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(1) };
    }
    address
}

// SAFETY: each call goes to the system's allocator as it came, and none unwinds.
unsafe impl GlobalAlloc for Reporting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        granted(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        granted(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, address: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: passed on from the caller.
        granted(unsafe { System.realloc(address, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(address, layout) }
    }
}
