//! Lays out the temporary buffers in the workspace.
//!
//! They take and free bytes in the order of the launches. That can leave a small gap in each layer of a forward pass. If the gaps add up,
//! the large buffers that are alive at the peak get a *stack* with no gaps, and the others borrow the part of it that is still empty.

use std::collections::{HashMap, HashSet};

use super::workspace::Workspace;
use super::{Aliases, LARGE_BYTES, ReusePolicy, SPARE_BYTES};
use crate::compile::deps::{Ancestry, Dependencies, WINDOW};
use crate::compile::{Buffer, Launch};

/// The stack is used if it saves one part in this many.
const WORTHWHILE: usize = 200;

#[derive(Default)]
pub(super) struct Temporary {
    pub bytes: usize,
    /// The launches that touch it, in order.
    pub users: Vec<usize>,
}

impl Temporary {
    fn last_user(&self) -> usize {
        self.users[self.users.len() - 1]
    }
}

/// The size of the workspace, and where each buffer starts.
type PlacedTemporaries = (usize, HashMap<Buffer, usize>);

pub(super) struct Temporaries {
    all: HashMap<Buffer, Temporary>,
    /// For each launch, those that it touches.
    touched: Vec<Vec<Buffer>>,
    ancestry: Ancestry,
    reuse: ReusePolicy,
}

impl Temporaries {
    pub fn new(
        launches: &[Launch<Buffer>],
        all: HashMap<Buffer, Temporary>,
        aliases: &Aliases,
        reuse: ReusePolicy,
    ) -> Self {
        let touched = launches.iter().map(|launch| {
            let mut seen = HashSet::new();
            let buffers = launch.regions().map(|region| aliases.owner(region.space));
            buffers.filter(|&buffer| all.contains_key(&buffer) && seen.insert(buffer)).collect()
        });
        Self { touched: touched.collect(), all, ancestry: Dependencies::of(launches).ancestry, reuse }
    }

    pub fn place(&self) -> PlacedTemporaries {
        let plain = self.with_stack(&|_| false);
        let (live_bytes, peak) = self.peak();
        let wanted = plain.0 - plain.0 / WORTHWHILE;
        let is_stacked = |own: &Temporary| own.bytes >= LARGE_BYTES && (own.users[0]..=own.last_user()).contains(&peak);
        let stacked = (SPARE_BYTES..wanted).contains(&live_bytes).then(|| self.with_stack(&is_stacked));
        stacked.filter(|(size, _)| *size <= wanted).unwrap_or(plain)
    }

    /// The most bytes that are alive at once, and a launch at which they are.
    fn peak(&self) -> (usize, usize) {
        let mut live = 0;
        let each = (0..self.touched.len()).map(|number| {
            live += self.of(number).filter(|own| own.users[0] == number).map(|own| own.bytes).sum::<usize>();
            let during = live;
            live -= self.of(number).filter(|own| own.last_user() == number).map(|own| own.bytes).sum::<usize>();
            (during, number)
        });
        each.max().unwrap_or_default()
    }

    fn of(&self, launch: usize) -> impl Iterator<Item = &Temporary> {
        self.touched[launch].iter().map(|buffer| &self.all[buffer])
    }

    fn with_stack(&self, is_stacked: &dyn Fn(&Temporary) -> bool) -> PlacedTemporaries {
        let Self { ancestry, reuse, .. } = self;
        // How high the stack is after each launch.
        let heights = Vec::from_iter((0..self.touched.len()).scan(0, |height, number| {
            *height += self
                .of(number)
                .filter(|own| own.users[0] == number && is_stacked(own))
                .map(|own| own.bytes)
                .sum::<usize>();
            Some(*height)
        }));
        let mut workspace = Workspace::of_size(heights.last().copied().unwrap_or(0));
        let mut starts = HashMap::new();
        let mut height = 0;
        for (number, touched) in self.touched.iter().enumerate() {
            for (&buffer, own) in touched.iter().zip(self.of(number)).filter(|(_, own)| own.users[0] == number) {
                let bytes = own.bytes;
                let start = if is_stacked(own) {
                    height += bytes;
                    workspace.take_at(height - bytes..height)
                } else {
                    let reserved = &(height..heights[own.last_user()]);
                    let is_finished = |user| user + WINDOW < number || ancestry.precedes(user, number);
                    let takes_any = reuse.takes_any_bytes(bytes, workspace.size)
                        && (reuse.saves_memory || !workspace.has(bytes, &is_finished, reserved));
                    workspace.take(bytes, &|user| takes_any || is_finished(user), reserved)
                };
                starts.insert(buffer, start);
            }
            for (buffer, own) in touched.iter().zip(self.of(number)).filter(|(_, own)| own.last_user() == number) {
                workspace.give_back(starts[buffer]..starts[buffer] + own.bytes, own.users.clone());
            }
            workspace.forget_users_before(if reuse.saves_memory { usize::MAX } else { number.saturating_sub(WINDOW) });
        }
        (workspace.size, starts)
    }
}
