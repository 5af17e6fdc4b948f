//! Launches that are being merged, and an order for those that remain.

use std::collections::BTreeSet;

use super::edges::{self, Ancestry};
use super::{Buffer, Chain, Launch, Work};

pub(super) struct Merger {
    /// `None` for one that another has taken in.
    launches: Vec<Option<Launch<Buffer>>>,
    /// The launch that holds each one's work.
    heads: Vec<usize>,
    after: Vec<Vec<usize>>,
    /// As it was before any merging.
    pub ancestry: Ancestry,
}

impl Merger {
    pub fn new(launches: Vec<Launch<Buffer>>) -> Self {
        let (after, ancestry) = edges::derive(&launches);
        let heads = (0..launches.len()).collect();
        Self { launches: launches.into_iter().map(Some).collect(), heads, after, ancestry }
    }

    pub fn len(&self) -> usize {
        self.launches.len()
    }

    pub fn launch(&self, number: usize) -> &Launch<Buffer> {
        self.launches[self.heads[number]].as_ref().expect("a head is never taken in")
    }

    /// The launches that now hold what `number` itself waits for.
    pub fn before(&self, number: usize) -> BTreeSet<usize> {
        self.after[number].iter().map(|&each| self.heads[each]).collect()
    }

    /// The work of a launch as chains, if it is one that may be merged.
    pub fn chains(&self, number: usize) -> Option<Vec<Chain>> {
        let launch = self.launch(number);
        match &launch.work {
            _ if !launch.guard.is_empty() => None,
            Work::Chains(chains) => Some(chains.clone()),
            Work::Kernels { members, commits: false, .. } if members.len() == 1 => {
                Some(vec![Chain { product: None, stages: members.clone(), rows: None }])
            }
            _ => None,
        }
    }

    /// Moves a launch that has taken in no other to the end of `head`, which then does `chains`.
    pub fn merge(&mut self, number: usize, head: usize, chains: Vec<Chain>) {
        let (Some(mut gone), Some(kept)) = (self.launches[number].take(), &mut self.launches[head]) else {
            unreachable!("both are heads")
        };
        kept.work = Work::Chains(chains);
        kept.absorb(&mut gone);
        self.heads[number] = head;
    }

    /// The launches, as close to their old order as their edges allow.
    pub fn finish(mut self) -> Vec<Launch<Buffer>> {
        let mut users = vec![Vec::new(); self.len()];
        let mut waiting = vec![0_usize; self.len()];
        for (number, &head) in self.heads.iter().enumerate() {
            for before in self.before(number).into_iter().filter(|&before| before != head) {
                users[before].push(head);
                waiting[head] += 1;
            }
        }
        let mut ready = BTreeSet::from_iter((0..self.len()).filter(|&each| waiting[each] == 0));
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
