//! Joins small kernels that work row by row into one launch, with a barrier in place of each edge.
//!
//! Fusion needs a value at the very position where it was computed. A chain needs it only in the same row, since a
//! block owns whole rows throughout. So the gates of a recurrent cell follow their norm, and a loss its logits.
//!
//! A launch joins a chain only if all else that it waits for has a lower level than the chain's first launch. Levels
//! then still rise along every edge, and the launches stay acyclic.

use super::merge::Merger;
use super::{Arg, Buffer, Chain, Index, Kernel, Launch, STEP, Tiled, tiles};
use crate::graph::Dag;

/// A larger kernel gains little by saving a launch, and does better with loops of its own.
const MOST_ELEMENTS: usize = 1 << 18;
/// Few blocks must not be left with the work of many.
const MOST_IN_BLOCK: usize = 4096;
const MOST_STAGES: usize = 4;

pub(super) fn join(dag: &Dag, launches: Vec<Launch<Buffer>>) -> Vec<Launch<Buffer>> {
    let mut merger = Merger::new(launches);
    let mut levels = Vec::<usize>::new();
    for number in 0..merger.len() {
        let mut before = Vec::from_iter(merger.before(number));
        before.sort_by_key(|&head| levels[head]);
        levels.push(before.last().map_or(0, |&head| levels[head] + 1));
        if let Some((&head, others)) = before.split_last()
            && others.last().is_none_or(|&other| levels[other] < levels[head])
            && let Some(chain) = chained(dag, &merger, head, number)
        {
            merger.merge(number, head, vec![chain]);
        }
    }
    merger.finish()
}

/// The work of both launches as one, if that is right and pays.
fn chained(dag: &Dag, merger: &Merger, first: usize, second: usize) -> Option<Chain> {
    let mut chain = merger.chains(first)?.pop()?;
    let next = merger.chains(second)?.pop().filter(|next| next.product.is_none())?;
    chain.stages.extend(next.stages);
    let rows = chain.stages.iter().find(|stage| stage.lanes.len > 1)?.lanes.points();
    let fits = |stage: &Kernel| {
        let lanes = stage.lanes;
        lanes.elements() <= MOST_ELEMENTS
            && if lanes.len > 1 { lanes.inner == 1 && lanes.outer == rows } else { lanes.points().is_multiple_of(rows) }
    };
    // Recomputed work that ran early would be stored from then on after all.
    let round = |number: usize| merger.launch(number).nodes.iter().map(|&id| dag[id].origin.pass.round).max();
    if chain.stages.len() > MOST_STAGES
        || round(first) != round(second)
        || !chain.stages.iter().all(|stage| fits(stage))
    {
        return None;
    }
    if let Some(Tiled { product, tiles, .. }) = &mut chain.product
        && chain.rows.is_none()
    {
        *tiles = tiles::of_whole_rows(product, *tiles).filter(|_| product.m == rows)?;
    }
    // Without a product, a block takes no more short rows than make 256 elements.
    let longest = chain.stages.iter().map(|stage| stage.lanes.len).max()?;
    let band = chain.product.map_or(256 / longest.next_power_of_two().min(256), |tiled| tiled.tiles.sides()[0]);
    if chain.stages.iter().any(|stage| stage.lanes.elements() / rows * band.min(rows) > MOST_IN_BLOCK) {
        return None;
    }
    chain.rows = Some(rows);
    let args: Vec<_> = [first, second].into_iter().flat_map(|number| &merger.launch(number).args).collect();
    keeps_to_rows(dag, &chain, &args, rows).then_some(chain)
}

/// Whether each buffer that passes from one stage to another is written and read only in the row at hand.
fn keeps_to_rows(dag: &Dag, chain: &Chain, args: &[&Arg<Buffer>], rows: usize) -> bool {
    /// The counters that stand for the row, and for the place of a map's point in it.
    const ROW: usize = 2;
    const WITHIN: usize = 3;
    let row = Index::axis(ROW, rows);
    let mut accesses = Vec::new();
    for (stage, first) in chain.stages_with_args() {
        let width = stage.lanes.points() / rows;
        let counters = [Index::axis(WITHIN, width).plus(&row, width as i64), Index::axis(STEP, stage.lanes.len)];
        for (param, index) in stage.accesses() {
            if let Arg::Memory(region) = args[first + param] {
                accesses.push((region, index, counters.clone()));
            }
        }
    }
    let touches = |buffer, written| accesses.iter().any(|(own, ..)| own.space == buffer && own.written == written);
    accesses.iter().all(|(region, index, counters)| match region.space {
        buffer if !touches(buffer, !region.written) => true,
        Buffer::Node(id) if dag[id].count().is_multiple_of(rows) => {
            let position = index.substituted(counters).shifted((region.bytes.start / dag[id].dtype.size()) as i64);
            position.div_rem(dag[id].count() / rows).0 == row
        }
        _ => false,
    })
}
