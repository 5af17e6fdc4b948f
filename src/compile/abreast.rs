//! Puts small launches that could run side by side into one, such as the three gradients of a small layer.
//!
//! Branches of a CUDA graph overlap, but each costs the host and the device about as much as one of these launches,
//! and only one edge into a launch can be programmatic. Launches of one level cannot depend on each other, so the
//! merged ones stay acyclic.

use std::cmp::Reverse;

use super::merge::Merger;
use super::{Buffer, Chain, Launch, SIDE_BY_SIDE_THREADS, Tiled};
use crate::graph::{Dag, Op};

/// All blocks have to be on the GPU at once.
const MOST_THREADS: usize = 300 * SIDE_BY_SIDE_THREADS;
const MOST_CHAINS: usize = 6;
/// Their totals share a block's memory.
const MOST_REDUCTIONS: usize = 12;
/// A chain that takes more nanoseconds has little to gain.
const MOST_TIME: usize = 3200;
/// How much longer than the launch that it joins a chain may take, in nanoseconds.
const PATIENCE: usize = 1000;
/// How many launches of its level a launch tries to join.
const TRIED: usize = 4;

pub(super) fn join(dag: &Dag, launches: Vec<Launch<Buffer>>) -> Vec<Launch<Buffer>> {
    let mut merger = Merger::new(launches);
    let mut levels = Vec::<usize>::new();
    let mut heights = vec![0; merger.len()];
    for number in 0..merger.len() {
        levels.push(merger.before(number).into_iter().map(|before| levels[before] + 1).max().unwrap_or(0));
    }
    for number in (0..merger.len()).rev() {
        merger.before(number).into_iter().for_each(|before| heights[before] = heights[before].max(heights[number] + 1));
    }
    // Scalars arrive late, and no other work should have to wait for them.
    let is_scalar = |buffer| matches!(buffer, Buffer::Node(id) if matches!(dag[id].op, Op::Scalar(_)));
    let mut order: Vec<_> = (0..merger.len()).collect();
    order.retain(|&number| !merger.launch(number).regions().any(|region| is_scalar(region.space)));
    // The launch with the longest way ahead of it comes first, and so do its blocks.
    order.sort_by_key(|&number| (levels[number], Reverse(heights[number])));
    for level in order.chunk_by(|&a, &b| levels[a] == levels[b]) {
        let mut heads = Vec::new();
        for &number in level {
            let mut tried = heads.iter().take(TRIED);
            match tried.find_map(|&head| Some((head, together(&merger, head, number)?))) {
                Some((head, chains)) => merger.merge(number, head, chains),
                None => heads.extend(merger.chains(number).map(|_| number)),
            }
        }
    }
    merger.finish()
}

/// The work of both launches, if `head` loses next to nothing by it.
fn together(merger: &Merger, head: usize, number: usize) -> Option<Vec<Chain>> {
    let chains = [merger.chains(head)?, merger.chains(number)?].concat();
    let sizes: Vec<_> = chains.iter().map(size).collect::<Option<_>>()?;
    let blocks = sizes.iter().map(|size| size.blocks).sum::<usize>();
    let threads = sizes.iter().map(|size| size.threads).max()?;
    let own = merger.before(head);
    let is_awaited = |before: usize| own.contains(&before) || (before < head && merger.ancestry.precedes(before, head));
    let fits = chains.len() <= MOST_CHAINS
        && blocks * threads <= MOST_THREADS
        && chains.iter().flat_map(|chain| &chain.stages).map(|stage| stage.reductions()).sum::<usize>()
            <= MOST_REDUCTIONS
        && sizes.iter().all(|size| size.time <= MOST_TIME.min(sizes[0].time + PATIENCE))
        && merger.before(number).into_iter().all(is_awaited);
    fits.then_some(chains)
}

struct Size {
    blocks: usize,
    threads: usize,
    /// Rough nanoseconds.
    time: usize,
}

/// `None` if the chain is large.
fn size(chain: &Chain) -> Option<Size> {
    let mut stages = &chain.stages[..];
    let mut size = Size { blocks: 0, threads: SIDE_BY_SIDE_THREADS, time: 700 };
    if let Some(Tiled { product, tiles, .. }) = chain.product {
        size = Size { blocks: tiles.blocks(&product), threads: tiles.threads(), time: tiles.time(&product) };
        stages = &stages[1..];
    }
    for stage in stages {
        let lanes = stage.lanes;
        // A thread has one load in flight for each of its turns at a lane.
        let turns = lanes.len.div_ceil(if lanes.inner > 1 { 8 } else { SIDE_BY_SIDE_THREADS });
        let blocks = lanes.elements().div_ceil(SIDE_BY_SIDE_THREADS * turns);
        size.blocks = if chain.product.is_some() { size.blocks } else { size.blocks.max(blocks) };
        size.time += 400 + 30 * turns;
        if lanes.elements() > 1 << 17 {
            return None;
        }
    }
    Some(size)
}
