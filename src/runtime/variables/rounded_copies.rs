//! The rounded copies of parameters, and which of them are stale.
//!
//! The host decides that when it queues a write, and recasts a stale copy in the queue just before its next reader.
//! A recast ignores the latch and a discarded launch changes neither side, so a failure can leave a fresh copy marked
//! as stale, but never the other way round.

use std::collections::HashMap;

use super::Stored;
use crate::base::Result;
use crate::runtime::replay::Ring;

struct Copy {
    stored: Stored,
    original: String,
    is_stale: bool,
}

/// What a step has to do with copies, worked out once.
#[derive(Default)]
struct Dealings {
    /// For each copy that it reads: that, and the step's numbers of the parameter and of the copy.
    reads: Vec<(usize, [usize; 2])>,
    /// The copies whose parameter it updates without them.
    outdates: Vec<usize>,
}

#[derive(Default)]
pub(in crate::runtime) struct Copies {
    all: Vec<Copy>,
    by_name: HashMap<String, usize>,
    by_original: HashMap<String, Vec<usize>>,
    /// By step. A new copy voids them.
    dealings: HashMap<u64, Dealings>,
}

impl Copies {
    pub fn get(&self, name: &str) -> Option<&Stored> {
        self.by_name.get(name).map(|&copy| &self.all[copy].stored)
    }

    /// Registers a copy, which is stale if it is new.
    pub fn insert(&mut self, stored: Stored, original: &str) {
        if self.get(&stored.port.name).is_none() {
            self.by_name.insert(stored.port.name.clone(), self.all.len());
            self.by_original.entry(original.to_owned()).or_default().push(self.all.len());
            self.all.push(Copy { stored, original: original.to_owned(), is_stale: true });
            self.dealings.clear();
        }
    }

    pub fn forget(&mut self, step: u64) {
        self.dealings.remove(&step);
    }

    /// Notes that the host has written a variable.
    pub fn outdate(&mut self, name: &str) {
        self.by_original.get(name).into_iter().flatten().for_each(|&copy| self.all[copy].is_stale = true);
    }

    /// Queues a recast of each stale copy that the step reads.
    ///
    /// # Safety
    /// As for [`Program::recast`](crate::backend::Program::recast).
    pub unsafe fn refresh(&mut self, ring: &Ring) -> Result<()> {
        if !self.all.is_empty() && !self.dealings.contains_key(&ring.step) {
            self.dealings.insert(ring.step, self.work_out(ring));
        }
        for &(copy, numbers) in self.dealings.get(&ring.step).into_iter().flat_map(|own| &own.reads) {
            let copy = &mut self.all[copy];
            let [from, to] = numbers.map(|number| &ring.frames[0].bindings.variables[number]);
            if std::mem::take(&mut copy.is_stale) && to.len() > 0 {
                // SAFETY: passed on from the caller.
                unsafe { ring.program.recast(from, to, copy.stored.port.dtype)? };
            }
        }
        Ok(())
    }

    /// Notes that a launch of the step has been queued, after a [`refresh`](Self::refresh).
    pub fn note_updates(&mut self, ring: &Ring) {
        let outdated = self.dealings.get(&ring.step).into_iter().flat_map(|own| &own.outdates);
        outdated.for_each(|&copy| self.all[copy].is_stale = true);
    }

    fn work_out(&self, ring: &Ring) -> Dealings {
        let trace = &ring.plan.trace;
        let numbers: HashMap<_, usize> = trace.variables.iter().map(|variable| &variable.port.name).zip(0..).collect();
        let reads = self.all.iter().enumerate().filter_map(|(place, copy)| {
            Some((place, [*numbers.get(&copy.original)?, *numbers.get(&copy.stored.port.name)?]))
        });
        let updated =
            trace.updates.iter().filter_map(|&(number, _)| self.by_original.get(&trace.variables[number].port.name));
        let outdates = updated.flatten().filter(|&&copy| !numbers.contains_key(&self.all[copy].stored.port.name));
        Dealings { reads: reads.collect(), outdates: outdates.copied().collect() }
    }
}
