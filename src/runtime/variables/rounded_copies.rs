//! The rounded copies of parameters, and which of them are stale.
//!
//! The host marks a copy as stale when it queues a write of the parameter, and queues a recast just before the copy's
//! next reader. A recast ignores the latch, and a discarded launch changes neither the parameter nor the copy. So a
//! failure can leave a fresh copy marked as stale, but never the other way round.

use std::collections::HashMap;

use super::StoredVariable;
use crate::base::Result;
use crate::runtime::replay::Ring;

struct RoundedCopy {
    stored: StoredVariable,
    /// The name of the parameter.
    original: String,
    is_stale: bool,
}

/// How a step uses the copies. It is computed at the step's first launch.
#[derive(Default)]
struct StepUsage {
    /// For each copy that the step reads: its index in `all`, and the step's variable numbers of the parameter and of
    /// the copy.
    reads: Vec<(usize, [usize; 2])>,
    /// The copies that the step makes stale, by updating only their parameter.
    invalidates: Vec<usize>,
}

#[derive(Default)]
pub(in crate::runtime) struct RoundedCopies {
    all: Vec<RoundedCopy>,
    by_name: HashMap<String, usize>,
    by_original: HashMap<String, Vec<usize>>,
    /// A cache, which is cleared when a copy is added.
    usage_by_step: HashMap<u64, StepUsage>,
}

impl RoundedCopies {
    pub fn get(&self, name: &str) -> Option<&StoredVariable> {
        self.by_name.get(name).map(|&copy| &self.all[copy].stored)
    }

    /// Registers a copy, which is stale if it is new.
    pub fn insert(&mut self, stored: StoredVariable, original: &str) {
        if self.get(&stored.port.name).is_none() {
            self.by_name.insert(stored.port.name.clone(), self.all.len());
            self.by_original.entry(original.to_owned()).or_default().push(self.all.len());
            self.all.push(RoundedCopy { stored, original: original.to_owned(), is_stale: true });
            self.usage_by_step.clear();
        }
    }

    pub fn forget_step(&mut self, step: u64) {
        self.usage_by_step.remove(&step);
    }

    /// Marks the copies of a variable as stale, since the variable has been written.
    pub fn mark_stale(&mut self, name: &str) {
        self.by_original.get(name).into_iter().flatten().for_each(|&copy| self.all[copy].is_stale = true);
    }

    /// Queues a recast of each stale copy that the step reads.
    ///
    /// # Safety
    /// As for [`Program::recast`](crate::backend::Program::recast).
    pub unsafe fn recast_stale(&mut self, ring: &Ring) -> Result<()> {
        if !self.all.is_empty() && !self.usage_by_step.contains_key(&ring.step) {
            self.usage_by_step.insert(ring.step, self.usage_of(ring));
        }
        for &(copy, numbers) in self.usage_by_step.get(&ring.step).into_iter().flat_map(|usage| &usage.reads) {
            let copy = &mut self.all[copy];
            let [from, to] = numbers.map(|number| &ring.frames[0].bindings.variables[number]);
            if std::mem::take(&mut copy.is_stale) && to.len() > 0 {
                // SAFETY: passed on from the caller.
                unsafe { ring.program.recast(from, to, copy.stored.port.dtype)? };
            }
        }
        Ok(())
    }

    /// Notes that a launch of the step has been queued, after a [`recast_stale`](Self::recast_stale).
    pub fn note_updates(&mut self, ring: &Ring) {
        let invalidated = self.usage_by_step.get(&ring.step).into_iter().flat_map(|usage| &usage.invalidates);
        invalidated.for_each(|&copy| self.all[copy].is_stale = true);
    }

    fn usage_of(&self, ring: &Ring) -> StepUsage {
        let trace = &ring.plan.trace;
        let numbers: HashMap<_, usize> = trace.variables.iter().map(|variable| &variable.port.name).zip(0..).collect();
        let reads = self.all.iter().enumerate().filter_map(|(index, copy)| {
            Some((index, [*numbers.get(&copy.original)?, *numbers.get(&copy.stored.port.name)?]))
        });
        let updated =
            trace.updates.iter().filter_map(|&(number, _)| self.by_original.get(&trace.variables[number].port.name));
        let invalidates = updated.flatten().filter(|&&copy| !numbers.contains_key(&self.all[copy].stored.port.name));
        StepUsage { reads: reads.collect(), invalidates: invalidates.copied().collect() }
    }
}
