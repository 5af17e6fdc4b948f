//! Host memory: how much is available, and large allocations that return an error where `vec!` would abort the process.

use super::{Error, Result};

/// The number after `key` in a file of `/proc`.
fn read_proc_number(file: &str, key: &str) -> Option<usize> {
    let report = std::fs::read_to_string(file).ok()?;
    report.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// The system's memory in bytes, if `/proc` reports it.
pub(crate) fn total() -> Option<usize> {
    Some(read_proc_number("/proc/meminfo", "MemTotal:")? << 10)
}

/// The bytes of address space that this process may use, if `ulimit -v` limits them. It is known only on Linux.
///
/// The engine keeps within the limit by itself. A program may want to know it to set up its allocator.
pub fn address_limit() -> Option<usize> {
    read_proc_number("/proc/self/limits", "Max address space")
}

/// The bytes that this process could still allocate, within `ulimit -v`, if `/proc` reports it.
pub(crate) fn available() -> Option<usize> {
    let allowed = address_limit()
        .and_then(|limit| Some(limit.saturating_sub(read_proc_number("/proc/self/status", "VmSize:")? << 10)));
    Some((read_proc_number("/proc/meminfo", "MemAvailable:")? << 10).min(allowed.unwrap_or(usize::MAX)))
}

/// The [`Error::OutOfMemory`] for a failed allocation of `needed` bytes.
pub(crate) fn exhausted(needed: usize) -> Error {
    Error::out_of_memory(needed, available().filter(|&available| available < needed).unwrap_or(0))
}

/// Fails if a large allocation of `needed` bytes would not fit. Linux overcommits memory and kills the process later,
/// so a successful allocation proves nothing.
pub(crate) fn expect(needed: usize) -> Result<()> {
    const MAX_UNCHECKED_BYTES: usize = 64 << 20;
    let is_short = needed > MAX_UNCHECKED_BYTES && available().is_some_and(|available| available < needed);
    if is_short { Err(exhausted(needed)) } else { Ok(()) }
}

/// A fallible `vec![0; len]`.
pub(crate) fn zeroed_bytes(len: usize) -> Result<Vec<u8>> {
    expect(len)?;
    bytemuck::try_zeroed_vec(len).map_err(|()| exhausted(len))
}

/// A fallible `Vec::reserve_exact`.
pub(crate) fn reserve<T>(list: &mut Vec<T>, additional: usize) -> Result<()> {
    let bytes = additional.saturating_mul(size_of::<T>());
    expect(bytes).and_then(|()| list.try_reserve_exact(additional).map_err(|_| exhausted(bytes)))
}

/// A fallible `Vec::extend`.
pub(crate) fn extend<T>(list: &mut Vec<T>, items: impl ExactSizeIterator<Item = T>) -> Result<()> {
    let bytes = (list.len() + items.len()).saturating_mul(size_of::<T>());
    list.try_reserve(items.len()).map(|()| list.extend(items)).map_err(|_| exhausted(bytes))
}

/// A fallible `collect`.
pub(crate) fn collected<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut list = Vec::new();
    reserve(&mut list, items.len())?;
    list.extend(items);
    Ok(list)
}
