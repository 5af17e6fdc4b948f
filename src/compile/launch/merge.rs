//! What row fusion and horizontal fusion share: launches that are being merged, and an order for those that remain.

use std::collections::BTreeSet;

use crate::compile::deps::{Ancestry, Dependencies};
use crate::compile::{Buffer, Destination, KernelSequence, Launch, Work};

/// Launches keep their numbers. One that has taken in others is their head.
pub(super) struct Merger {
    /// `None` for one that another has taken in.
    launches: Vec<Option<Launch<Buffer>>>,
    heads: Vec<usize>,
    after: Vec<Vec<usize>>,
    /// As it was before any merging.
    pub ancestry: Ancestry,
}

impl Merger {
    pub fn new(launches: Vec<Launch<Buffer>>) -> Self {
        let Dependencies { after, ancestry } = Dependencies::of(&launches);
        let heads = (0..launches.len()).collect();
        Self { launches: launches.into_iter().map(Some).collect(), heads, after, ancestry }
    }

    pub fn len(&self) -> usize {
        self.launches.len()
    }

    /// The launch that holds the work of `number`.
    pub fn launch(&self, number: usize) -> &Launch<Buffer> {
        self.launches[self.heads[number]].as_ref().expect("a head is never taken in")
    }

    /// The heads of the launches that `number` itself waits for.
    pub fn predecessors(&self, number: usize) -> BTreeSet<usize> {
        self.after[number].iter().map(|&before| self.heads[before]).collect()
    }

    /// The work of a launch as sequences, if it is one that may be merged.
    pub fn sequences(&self, number: usize) -> Option<Vec<KernelSequence>> {
        let launch = self.launch(number);
        let writes_in_place = launch.results.iter().any(|(result, _)| matches!(result.to, Destination::Slice { .. }));
        // A launch that prepares an op's scratch memory has to stay with that op, or a memory budget could not repeat the two.
        let has_scratch = launch.regions().any(|region| matches!(region.space, Buffer::Scratch(_)));
        match &launch.work {
            _ if writes_in_place || has_scratch => None,
            Work::Sequences(sequences) => {
                let KernelSequence { gemm, stages, .. } = &sequences[0];
                let is_large = gemm.is_some_and(|gemm| gemm.persistent().is_some()) || stages[0].column_sums.is_some();
                (!is_large).then(|| sequences.clone())
            }
            Work::Fused(kernels) => {
                Some(vec![KernelSequence { gemm: None, stages: vec![kernels.as_single()?.clone()], rows: None }])
            }
            _ => None,
        }
    }

    /// Whether two launches run under the same conditions.
    pub fn have_one_guard(&self, first: usize, second: usize) -> bool {
        self.launch(first).guard == self.launch(second).guard
    }

    /// Moves a launch that has taken in no other to the end of `head`, whose work becomes `sequences`.
    pub fn merge(&mut self, number: usize, head: usize, sequences: Vec<KernelSequence>) {
        let moved = self.launches[number].take().expect("it is a head");
        let kept = self.launches[head].as_mut().expect("it is a head");
        kept.work = Work::Sequences(sequences);
        kept.absorb(moved);
        self.heads[number] = head;
    }

    /// The launches, as close to their old order as their edges allow.
    pub fn finish(mut self) -> Vec<Launch<Buffer>> {
        let mut users = vec![Vec::new(); self.len()];
        let mut waiting = vec![0_usize; self.len()];
        for (number, &head) in self.heads.iter().enumerate() {
            for before in self.predecessors(number).into_iter().filter(|&before| before != head) {
                users[before].push(head);
                waiting[head] += 1;
            }
        }
        let mut ready = BTreeSet::from_iter((0..self.len()).filter(|&number| waiting[number] == 0));
        let mut ordered = Vec::new();
        while let Some(number) = ready.pop_first() {
            ordered.extend(self.launches[number].take());
            for &user in &users[number] {
                waiting[user] -= 1;
                ready.extend((waiting[user] == 0).then_some(user));
            }
        }
        assert!(self.launches.iter().all(Option::is_none), "merging keeps the launches acyclic");
        ordered
    }
}
