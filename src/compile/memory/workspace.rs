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
    pub fn of_size(size: usize) -> Self {
        Self { size, free: Vec::from_iter((size > 0).then_some(FreeBlock { bytes: 0..size, users: Vec::new() })) }
    }

    /// Takes the smallest run of free blocks that fits and whose users are all `finished`, or else grows. It takes nothing of `reserved`.
    pub fn take(&mut self, bytes: usize, finished: &dyn Fn(usize) -> bool, reserved: &Range<usize>) -> usize {
        let runs = self.runs(finished, reserved);
        let fitting = runs.iter().filter(|run| run.len() >= bytes).min_by_key(|run| run.len());
        let start = fitting.or(runs.last().filter(|run| run.end == self.size)).map_or(self.size, |run| run.start);
        self.take_at(start..start + bytes)
    }

    /// Takes these bytes, which are free or past the end.
    pub fn take_at(&mut self, Range { start, end }: Range<usize>) -> usize {
        self.size = self.size.max(end);
        if let Some(place) = self.free.iter().position(|block| block.bytes.start < start && start < block.bytes.end) {
            let block = &mut self.free[place];
            let rest = FreeBlock { bytes: start..block.bytes.end, users: block.users.clone() };
            block.bytes.end = start;
            self.free.insert(place + 1, rest);
        }
        self.free.retain_mut(|block| {
            if (start..end).contains(&block.bytes.start) {
                block.bytes.start = end;
            }
            !block.bytes.is_empty()
        });
        start
    }

    /// Whether [`take`](Self::take) need not grow.
    pub fn has(&self, bytes: usize, finished: &dyn Fn(usize) -> bool, reserved: &Range<usize>) -> bool {
        self.runs(finished, reserved).iter().any(|run| run.len() >= bytes)
    }

    fn runs(&self, finished: &dyn Fn(usize) -> bool, reserved: &Range<usize>) -> Vec<Range<usize>> {
        let blocks = self.free.iter().filter(|block| block.users.iter().rev().all(|&user| finished(user)));
        let parts = blocks.flat_map(|FreeBlock { bytes, .. }| {
            [bytes.start..bytes.end.min(reserved.start), bytes.start.max(reserved.end)..bytes.end]
        });
        let mut runs: Vec<Range<usize>> = Vec::new();
        for part in parts.filter(|part| !part.is_empty()) {
            match runs.last_mut() {
                Some(run) if run.end == part.start => run.end = part.end,
                _ => runs.push(part),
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
