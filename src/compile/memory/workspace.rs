//! The best-fit allocator that lays out the workspace. It runs while planning, and only hands out offsets.

use std::ops::Range;

struct FreeBlock {
    bytes: Range<usize>,
    /// The launches that last touched it, in order.
    users: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Workspace {
    pub size: usize,
    /// In order of address.
    free: Vec<FreeBlock>,
}

impl Workspace {
    /// Takes the smallest run of free blocks that fits and whose users are all `finished`, or else grows.
    pub fn take(&mut self, bytes: usize, finished: &dyn Fn(usize) -> bool) -> usize {
        let runs = self.runs(finished);
        let fitting = runs.iter().filter(|run| run.len() >= bytes).min_by_key(|run| run.len());
        let start = fitting.or(runs.last().filter(|run| run.end == self.size)).map_or(self.size, |run| run.start);
        let end = start + bytes;
        self.size = self.size.max(end);
        self.free.retain_mut(|block| {
            if (start..end).contains(&block.bytes.start) {
                block.bytes.start = end;
            }
            !block.bytes.is_empty()
        });
        start
    }

    /// Whether [`take`](Self::take) need not grow.
    pub fn has(&self, bytes: usize, finished: &dyn Fn(usize) -> bool) -> bool {
        self.runs(finished).iter().any(|run| run.len() >= bytes)
    }

    fn runs(&self, finished: &dyn Fn(usize) -> bool) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for block in self.free.iter().filter(|block| block.users.iter().rev().all(|&user| finished(user))) {
            match runs.last_mut() {
                Some(run) if run.end == block.bytes.start => run.end = block.bytes.end,
                _ => runs.push(block.bytes.clone()),
            }
        }
        runs
    }

    pub fn give_back(&mut self, bytes: Range<usize>, users: Vec<usize>) {
        let place = self.free.partition_point(|block| block.bytes.start < bytes.start);
        self.free.insert(place, FreeBlock { bytes, users });
    }

    /// Joins neighbouring blocks whose users are long past, which keeps the list short.
    pub fn forget_users_before(&mut self, launch: usize) {
        let is_old = |block: &FreeBlock| block.users.last().is_none_or(|&user| user < launch);
        self.free.dedup_by(|next, block| {
            let joins = block.bytes.end == next.bytes.start && is_old(block) && is_old(next);
            if joins {
                block.bytes.end = next.bytes.end;
            }
            joins
        });
    }
}
