//! The host's memory: how much is left, and large allocations that give an error where `vec!` would abort the process.

use super::{Error, Result};

/// The number after `key` in a file of `/proc`.
fn figure(file: &str, key: &str) -> Option<usize> {
    let report = std::fs::read_to_string(file).ok()?;
    report.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// The bytes that the system has, where it says so.
pub(crate) fn total() -> Option<usize> {
    Some(figure("/proc/meminfo", "MemTotal:")? << 10)
}

/// The bytes that the system could still give this process, where it says so. `ulimit -v` counts.
pub(crate) fn available() -> Option<usize> {
    let allowed = figure("/proc/self/limits", "Max address space")
        .and_then(|limit| Some(limit.saturating_sub(figure("/proc/self/status", "VmSize:")? << 10)));
    Some((figure("/proc/meminfo", "MemAvailable:")? << 10).min(allowed.unwrap_or(usize::MAX)))
}

pub(crate) fn exhausted(needed: usize) -> Error {
    Error::OutOfMemory { needed, available: available().filter(|&available| available < needed).unwrap_or(0) }
}

/// Linux grants more than it has, and kills the process later. So large requests ask first.
pub(crate) fn expect(needed: usize) -> Result<()> {
    const ASKED_ABOVE: usize = 64 << 20;
    let is_short = needed > ASKED_ABOVE && available().is_some_and(|available| available < needed);
    if is_short { Err(exhausted(needed)) } else { Ok(()) }
}

pub(crate) fn zeroed_bytes(len: usize) -> Result<Vec<u8>> {
    expect(len)?;
    bytemuck::try_zeroed_vec(len).map_err(|()| exhausted(len))
}

pub(crate) fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = more.saturating_mul(size_of::<T>());
    expect(bytes).and_then(|()| list.try_reserve_exact(more).map_err(|_| exhausted(bytes)))
}

pub(crate) fn collected<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    reserve(&mut all, items.len())?;
    all.extend(items);
    Ok(all)
}
