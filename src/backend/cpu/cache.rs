//! Hints for the processor's caches and TLB.

use std::ops::Range;

/// The size of a cache line. A SIMD vector that straddles two lines costs twice as much to load or store.
pub(super) const LINE: usize = 64;

/// Prefetches a cache line that the hardware prefetcher would miss.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch touches nothing, wherever it points.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast())
    };
    _ = address;
}

/// Prefetches a cache line that is about to be written. This invalidates other cores' copies early, so that the store
/// does not wait for that.
#[inline(always)]
pub(super) fn prefetch_for_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: only processors from before AVX refuse the instruction. It touches nothing, wherever it points.
        unsafe { std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) };
    }
    _ = address;
}

/// Asks for transparent huge pages. With small pages, each long row of a matrix is on its own page, which overflows the
/// TLB.
#[cfg(target_os = "linux")]
pub(super) fn ask_for_huge_pages(bytes: Range<usize>) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = bytes.start.next_multiple_of(HUGE_PAGE);
    let end = bytes.end - bytes.end % HUGE_PAGE;
    if start < end {
        // SAFETY: this advice changes no contents, and a refusal does no harm.
        unsafe { libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn ask_for_huge_pages(_: Range<usize>) {}
