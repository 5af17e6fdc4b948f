//! Matches the statements of two graphs.
//!
//! Two statements match exactly if they have the same text and their operands are matched. A statement with no exact
//! match is paired by its order within its scope, and reported as changed. From then on it counts as matched, so one
//! edit does not mark everything downstream.

use std::collections::{HashMap, HashSet};

use similar::{Algorithm, DiffOp};

use super::{Change, ChangeSide};
use crate::base::SharedSort;
use crate::formats::rfn::{Detail, Fragment, Listing, Statement};
use crate::graph::{Phase, Round, Trace};
use crate::inspect::text::shortened;

/// Alignment takes quadratic time at worst, so longer sequences are aligned in chunks of this size.
const MAX_ALIGNED: usize = 2000;
const MAX_SHOWN_CHARACTERS: usize = 400;
const MAX_SHOWN_VALUES: usize = 8;

/// Statements are aligned only within one group: that of their port's name, or else of their scope and pass.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum AlignmentGroup<'a> {
    Port(&'static str, &'a str),
    /// The scope, whether the pass is backward, and whether it is a recomputation.
    Scope(&'a str, bool, bool),
}

/// A statement after deduplication. One that repeats another is left out, as the compiler would merge them.
struct DistinctStatement<'a> {
    /// The statement's index in its listing.
    position: usize,
    group: AlignmentGroup<'a>,
    word: &'static str,
    /// The interned group and text of the statement, without its operands.
    signature: usize,
    operands: Vec<usize>,
}

/// A number for `key`. Equal keys get equal numbers.
fn intern<K: std::hash::Hash + Eq>(ids: &mut HashMap<K, usize>, key: K) -> usize {
    let next = ids.len();
    *ids.entry(key).or_insert(next)
}

/// A stable name for each random stream: its scope and its ordinal there. The streams' own numbers shift with any edit.
fn stream_names(listing: &Listing) -> HashMap<u32, String> {
    let streams = listing
        .statements
        .iter()
        .filter_map(|Statement { stream, origin, round, .. }| Some(((*stream)?, *round, &origin.scope)));
    let mut streams: Vec<_> = streams.collect();
    let mut counts = HashMap::new();
    streams.order_by(Ord::cmp);
    streams.dedup_by_key(|&mut (stream, ..)| stream);
    streams
        .into_iter()
        .map(|(stream, _, scope)| {
            (stream, format!("{scope} {}", counts.entry(scope).and_modify(|count| *count += 1).or_insert(0)))
        })
        .collect()
}

/// Shortens the two lines of a change. A long common prefix of `values=[..]` is elided, so that the difference still
/// shows.
fn truncate_lines(lines: [Option<String>; 2]) -> [Option<String>; 2] {
    let [old, new] = lines
        .each_ref()
        .map(|line| line.as_deref().and_then(|line| line.split_once(" values=[")).map_or("", |(_, values)| values));
    let same = old.split(", ").zip(new.split(", ")).take_while(|(old, new)| old == new && !old.ends_with(']')).count();
    let is_same_text = lines[0] == lines[1];
    lines.map(|line| {
        let line = line?;
        let line = match line.split_once(" values=[") {
            Some((head, values)) if same > MAX_SHOWN_VALUES => {
                format!("{head} values=[{same} equal, {}", values.splitn(same + 1, ", ").last()?)
            }
            _ => line,
        };
        Some(
            shortened(&line, MAX_SHOWN_CHARACTERS)
                + if is_same_text { "  # the names stand for other values" } else { "" },
        )
    })
}

fn items<'a>(
    listing: &'a Listing,
    signatures: &mut HashMap<(AlignmentGroup<'a>, String), usize>,
) -> Vec<DistinctStatement<'a>> {
    let mut items = Vec::new();
    let mut ids = HashMap::new();
    let mut item_of_statement = Vec::new();
    let stream_names = stream_names(listing);
    for (position, Statement { defines, word, port, rest, origin, round, stream, .. }) in
        listing.statements.iter().enumerate()
    {
        let group = match port {
            Some(port) if ["param", "state", "data"].contains(word) => AlignmentGroup::Port("variable", port),
            Some(port) => AlignmentGroup::Port(word, port),
            None => AlignmentGroup::Scope(&origin.scope, origin.phase == Phase::Backward, *round != Round::NONE),
        };
        let mut text = format!("{word} {}", defines.as_ref().map_or("", |(_, kind)| kind));
        let mut operands = Vec::new();
        for argument in rest {
            match argument {
                Fragment::Value(operand) => {
                    operands.push(item_of_statement[*operand]);
                    text.push('%');
                }
                Fragment::Text(literal) if stream.is_none() && !literal.starts_with(" name=") => text += literal,
                Fragment::Text(_) => {}
            }
        }
        text.extend(stream.map(|stream| stream_names[&stream].as_str()));
        let signature = intern(signatures, (group, text));
        item_of_statement.push(intern(&mut ids, (signature, operands.clone())));
        if ids.len() > items.len() {
            items.push(DistinctStatement { position, group, word, signature, operands });
        }
    }
    items
}

/// Pairs the items of `new` that have no exact match in `old` with items of `old`, by their order within each group.
fn align_unmatched(old: &[DistinctStatement<'_>], new: &[DistinctStatement<'_>]) -> HashMap<usize, usize> {
    let mut ids = HashMap::new();
    // Value numbering: two items get one id if they and everything upstream of them are equal.
    let [old_ids, new_ids] = [old, new].map(|items| {
        items.iter().fold(Vec::new(), |mut subgraph_ids: Vec<usize>, item| {
            subgraph_ids.push(intern(
                &mut ids,
                (item.signature, item.operands.iter().map(|&operand| subgraph_ids[operand]).collect::<Vec<_>>()),
            ));
            subgraph_ids
        })
    });
    let mut groups: HashMap<AlignmentGroup<'_>, [Vec<usize>; 2]> = HashMap::new();
    for (side, (items, these, other)) in [(old, &old_ids, &new_ids), (new, &new_ids, &old_ids)].into_iter().enumerate()
    {
        let other: HashSet<_> = other.iter().collect();
        (0..items.len())
            .filter(|&i| !other.contains(&these[i]))
            .for_each(|i| groups.entry(items[i].group).or_default()[side].push(i));
    }
    let mut pairs = HashMap::new();
    for [before, after] in groups.values() {
        for (before, after) in before.chunks(MAX_ALIGNED).zip(after.chunks(MAX_ALIGNED)) {
            align([old, new], [before, after], true, &mut pairs);
        }
    }
    pairs
}

/// Aligns by signature first, and the gaps by `word`. What then remains of a gap is paired in order if both sides are
/// equally long.
fn align(
    items: [&[DistinctStatement<'_>]; 2],
    [before, after]: [&[usize]; 2],
    by_signature: bool,
    pairs: &mut HashMap<usize, usize>,
) {
    let keys = |side: usize, positions: &[usize]| -> Vec<_> {
        positions.iter().map(|&i| (items[side][i].word, by_signature.then_some(items[side][i].signature))).collect()
    };
    for change in similar::capture_diff_slices(Algorithm::Myers, &keys(0, before), &keys(1, after)) {
        let before = &before[change.old_range()];
        let after = &after[change.new_range()];
        match change {
            DiffOp::Replace { .. } if by_signature => align(items, [before, after], false, pairs),
            _ if before.len() == after.len() => pairs.extend(after.iter().copied().zip(before.iter().copied())),
            _ => {}
        }
    }
}

/// Each change with its scope.
pub(super) fn changes(traces: &[Trace; 2]) -> Vec<(String, Change)> {
    let listings = traces.each_ref().map(|trace| Listing::new(trace, Detail::Brief));
    let mut signatures = HashMap::new();
    let [old, new] = listings.each_ref().map(|listing| items(listing, &mut signatures));
    let aligned = align_unmatched(&old, &new);
    let equals: HashMap<_, _> =
        old.iter().enumerate().map(|(i, item)| ((item.signature, item.operands.clone()), i)).collect();

    let mut partners = Vec::<Option<usize>>::new();
    let mut is_taken = vec![false; old.len()];
    let mut changed = Vec::new();
    for (i, item) in new.iter().enumerate() {
        let operands: Option<Vec<_>> = item.operands.iter().map(|&operand| partners[operand]).collect();
        let free = |found: Option<&usize>| found.copied().filter(|&other| !is_taken[other]);
        let equal = free(operands.and_then(|operands| equals.get(&(item.signature, operands))));
        let partner = equal.or(free(aligned.get(&i)));
        partner.into_iter().for_each(|other| is_taken[other] = true);
        changed.extend(equal.is_none().then_some([partner, Some(i)]));
        partners.push(partner);
    }
    // A removal is listed where its neighbours are in the new graph.
    let mut positions = vec![0; old.len()];
    partners.iter().enumerate().for_each(|(i, partner)| partner.iter().for_each(|&other| positions[other] = i + 1));
    for i in (0..old.len()).filter(|&i| !is_taken[i]) {
        positions[i] = i.checked_sub(1).map_or(0, |before| positions[before]);
        changed.push([Some(i), None]);
    }
    changed.order_by_key(|&[before, after]| (after.or(before.map(|before| positions[before])), after));

    let described = changed.into_iter().map(|[before, after]| {
        let positions = [before.map(|i| old[i].position), after.map(|i| new[i].position)];
        let mut lines = truncate_lines([0, 1].map(|side| Some(listings[side].line(positions[side]?))));
        let [before, after] = [0, 1].map(|side| {
            let origin = &listings[side].statements[positions[side]?].origin;
            Some((origin.scope.to_string(), ChangeSide { text: lines[side].take()?, origin: origin.to_string() }))
        });
        let scope = after.as_ref().or(before.as_ref()).map(|(scope, _)| scope.clone()).unwrap_or_default();
        (scope, Change { old: before.map(|(_, side)| side), new: after.map(|(_, side)| side) })
    });
    described.collect()
}
