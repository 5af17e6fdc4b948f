//! Goes through the launches with a cap on the live bytes. Above the cap it drops the buffer that is cheapest to make again
//! for the bytes and the time that this frees. A launch that needs a dropped buffer is preceded by the repeats that give it.

use std::collections::BTreeSet;

use super::sources::Sources;
use crate::base::SharedSort;
use crate::compile::{Arg, Buffer, Launch};

/// The most buffers that are compared to drop one. A longer list is sampled.
const MAX_CANDIDATES: usize = 512;
/// The most sources that are followed to price one buffer.
const MAX_VISITS: usize = 128;
/// It gives up once the repeats are this many times the launches.
const MAX_REPEATS: usize = 3;

pub(super) struct Simulation<'a> {
    sources: &'a Sources,
    original: &'a [Launch<Buffer>],
    cap: usize,
    /// The original launch that is next.
    now: usize,
    launches: Vec<Launch<Buffer>>,
    live: BTreeSet<usize>,
    live_bytes: usize,
    /// For each buffer, the copy that launches use now.
    copies: Vec<Buffer>,
    /// For each buffer, how many launches that are about to run need it.
    pins: Vec<usize>,
    /// For each source, the last search that has reached it.
    visited: Vec<usize>,
    searches: usize,
}

impl<'a> Simulation<'a> {
    /// The launches with their repeats. They pass `cap` only where nothing can be dropped. It is `None` if they thrash.
    pub fn run(sources: &'a Sources, original: &'a [Launch<Buffer>], cap: usize) -> Option<Vec<Launch<Buffer>>> {
        let mut simulation = Self {
            sources,
            original,
            cap,
            now: 0,
            launches: Vec::new(),
            live: BTreeSet::new(),
            live_bytes: 0,
            copies: sources.tracked.iter().map(|tracked| tracked.buffer).collect(),
            pins: vec![0; sources.tracked.len()],
            visited: vec![0; sources.all.len()],
            searches: 0,
        };
        (0..original.len()).try_for_each(|number| simulation.step(number))?;
        Some(simulation.launches)
    }

    fn step(&mut self, number: usize) -> Option<()> {
        let sources = self.sources;
        self.now = number;
        let last = if number == sources.first_commit { self.original.len() } else { number + 1 };
        let regions = self.original[number..last].iter().flat_map(Launch::regions);
        let touched = Vec::from_iter(regions.filter_map(|region| sources.numbers.get(&region.space).copied()));
        let (new, old): (Vec<_>, Vec<_>) =
            touched.iter().partition(|&&index| sources.tracked[index].users[0] >= number);
        self.restore(&old)?;
        for &index in &new {
            self.pins[index] += 1;
            self.set_live(index, !sources.tracked[index].is_in_place);
        }
        self.evict();
        self.emit(number, false);
        new.into_iter().for_each(|index| self.set_live(index, true));
        self.now += 1;
        self.unpin(&touched);
        Some(())
    }

    /// Makes these buffers live, and pins them.
    fn restore(&mut self, wanted: &[usize]) -> Option<()> {
        let sources = self.sources;
        wanted.iter().for_each(|&index| self.pins[index] += 1);
        let mut pending = wanted.to_vec();
        let mut repeats = Vec::new();
        self.searches += 1;
        while let Some(index) = pending.pop() {
            match self.source_of(index).filter(|_| !self.live.contains(&index)) {
                Some(source) if self.visit(source) => {
                    let operands = &sources.all[source].operands;
                    operands.iter().for_each(|&operand| self.pins[operand] += 1);
                    pending.extend(operands);
                    repeats.push((sources.all[source].launches[0], source));
                }
                Some(_) => {}
                // What cannot be made again has to stay until now, even if it seemed done with.
                None => self.set_live(index, true),
            }
        }
        repeats.order_by(Ord::cmp);
        for (_, source) in repeats {
            let source = &sources.all[source];
            for &result in &source.results {
                self.copies[result] = sources.tracked[result].buffer.repeated(self.launches.len());
                self.pins[result] += 1;
                self.set_live(result, true);
            }
            self.evict();
            source.launches.iter().for_each(|&number| self.emit(number, true));
            self.unpin(&source.operands);
            self.unpin(&source.results);
        }
        (self.launches.len() <= (1 + MAX_REPEATS) * self.original.len()).then_some(())
    }

    fn emit(&mut self, number: usize, is_repeat: bool) {
        let mut launch = self.original[number].clone();
        let args =
            launch.args.iter_mut().filter_map(|arg| if let Arg::Memory(region) = arg { Some(region) } else { None });
        for region in args.chain(&mut launch.guard) {
            region.space = self.sources.numbers.get(&region.space).map_or(region.space, |&index| self.copies[index]);
        }
        self.launches.push(if is_repeat { Launch { is_repeat, results: Vec::new(), ..launch } } else { launch });
    }

    fn unpin(&mut self, indices: &[usize]) {
        for &index in indices {
            self.pins[index] -= 1;
            if self.pins[index] == 0 && self.next_use(index).is_none() {
                self.set_live(index, false);
            }
        }
    }

    fn set_live(&mut self, index: usize, is_live: bool) {
        let bytes = self.sources.tracked[index].bytes;
        if is_live && self.live.insert(index) {
            self.live_bytes += bytes;
        } else if !is_live && self.live.remove(&index) {
            self.live_bytes -= bytes;
        }
    }

    /// The source of a buffer, once all its launches have run.
    fn source_of(&self, index: usize) -> Option<usize> {
        self.sources.tracked[index].source.filter(|&source| self.sources.all[source].launches.last() < Some(&self.now))
    }

    fn next_use(&self, index: usize) -> Option<usize> {
        let users = &self.sources.tracked[index].users;
        users.get(users.partition_point(|&user| user < self.now)).map(|&user| user.min(self.sources.first_commit))
    }

    /// Whether the current search reaches this source for the first time.
    fn visit(&mut self, source: usize) -> bool {
        std::mem::replace(&mut self.visited[source], self.searches) != self.searches
    }

    fn evict(&mut self) {
        while self.live_bytes > self.cap && self.now < self.sources.first_commit {
            let step = self.live.len().div_ceil(MAX_CANDIDATES);
            let candidates = Vec::from_iter(self.live.iter().copied().skip(self.live_bytes % step).step_by(step));
            let mut best = (f64::INFINITY, None);
            for index in candidates {
                if let Some(price) = self.price(index, best.0) {
                    best = (price, Some(index));
                }
            }
            let Some(index) = best.1 else { break };
            self.set_live(index, false);
        }
    }

    /// What it costs to drop a buffer, for each byte and launch that this frees, if that is possible and less than `bound`.
    ///
    /// The cost is that of the sources that would run for it, and of the dropped buffers that would have to wait for it.
    fn price(&mut self, index: usize, bound: f64) -> Option<f64> {
        let sources = self.sources;
        let tracked = &sources.tracked[index];
        let own = self.source_of(index).filter(|_| self.pins[index] == 0)?;
        let needed_at = self.next_use(index)?;
        let freed = tracked.bytes as f64 * ((needed_at - self.now) as f64).sqrt();
        self.searches += 1;
        let mut pending = vec![(own, true)];
        pending.extend(tracked.readers.iter().map(|&reader| (reader, false)));
        let mut ns = 0.0;
        for _ in 0..MAX_VISITS {
            let Some((number, is_before)) = pending.pop() else { return Some(ns / freed) };
            let source = &sources.all[number];
            let is_dropped = |result: &usize| source.launches[0] < self.now && !self.live.contains(result);
            if !(is_before || source.results.iter().all(is_dropped)) || !self.visit(number) {
                continue;
            }
            if is_before {
                for &operand in &source.operands {
                    if !self.live.contains(&operand) || sources.tracked[operand].users.last() < Some(&needed_at) {
                        match sources.tracked[operand].source {
                            Some(source) => pending.push((source, true)),
                            None if sources.tracked[operand].bytes < tracked.bytes / 4 => {}
                            None => return None,
                        }
                    }
                }
            } else {
                pending.extend(
                    source
                        .results
                        .iter()
                        .flat_map(|&result| &sources.tracked[result].readers)
                        .map(|&reader| (reader, false)),
                );
            }
            ns += source.ns as f64;
            if ns >= bound * freed {
                return None;
            }
        }
        None
    }
}
