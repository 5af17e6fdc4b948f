//! Pairs the statements of two graphs.
//!
//! Two statements are the same if they say the same about operands that are paired. Where that finds no
//! partner, the order within a scope suggests one. A changed statement counts as paired from then on,
//! so one edit does not mark all that follows it.

use std::collections::{HashMap, HashSet};

use similar::{Algorithm, DiffOp};

use super::{Change, Side};
use crate::formats::rfn::{Argument, Detail, Listing, Statement};
use crate::graph::Trace;
use crate::inspect::text::shortened;

/// Aligning takes quadratic time at worst, so longer sequences are aligned in pieces.
const ALIGNED_AT_ONCE: usize = 2000;
const SHOWN_CHARACTERS: usize = 400;
const SHOWN_VALUES: usize = 8;

/// Where a statement belongs: under the name of its port, or else in a scope and a pass.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Home<'a> {
    Port(&'static str, &'a str),
    Scope(&'a str, bool, bool),
}

/// A distinct statement. One that repeats another is left out, as the compiler would merge them.
struct Item<'a> {
    place: usize,
    home: Home<'a>,
    word: &'static str,
    /// A number for all that it says, apart from its operands.
    meaning: usize,
    operands: Vec<usize>,
}

fn number<K: std::hash::Hash + Eq>(known: &mut HashMap<K, usize>, key: K) -> usize {
    let next = known.len();
    *known.entry(key).or_insert(next)
}

/// A name for each random stream. Their numbers shift with any edit, so it is the stream's turn in its scope.
fn draws(listing: &Listing) -> HashMap<u32, String> {
    let draws = listing
        .statements
        .iter()
        .filter_map(|Statement { stream, origin, .. }| Some(((*stream)?, origin.pass.round, &origin.scope)));
    let mut draws: Vec<_> = draws.collect();
    let mut turns = HashMap::new();
    draws.sort();
    draws.dedup_by_key(|&mut (stream, ..)| stream);
    draws
        .into_iter()
        .map(|(stream, _, scope)| {
            (stream, format!("{scope} {}", turns.entry(scope).and_modify(|turn| *turn += 1).or_insert(0)))
        })
        .collect()
}

/// The two lines of a change, cut so that what differs is still there.
fn cut(lines: [Option<String>; 2]) -> [Option<String>; 2] {
    let [old, new] = lines
        .each_ref()
        .map(|line| line.as_deref().and_then(|line| line.split_once(" values=[")).map_or("", |(_, values)| values));
    let same = old.split(", ").zip(new.split(", ")).take_while(|(old, new)| old == new && !old.ends_with(']')).count();
    let is_alike = lines[0] == lines[1];
    lines.map(|line| {
        let line = line?;
        let line = match line.split_once(" values=[") {
            Some((head, values)) if same > SHOWN_VALUES => {
                format!("{head} values=[{same} equal, {}", values.splitn(same + 1, ", ").last()?)
            }
            _ => line,
        };
        Some(shortened(&line, SHOWN_CHARACTERS) + if is_alike { "  # the names stand for other values" } else { "" })
    })
}

fn items<'a>(listing: &'a Listing, meanings: &mut HashMap<(Home<'a>, String), usize>) -> Vec<Item<'a>> {
    let mut items = Vec::new();
    let mut known = HashMap::new();
    let mut numbers = Vec::new();
    let draws = draws(listing);
    for (place, Statement { defines, word, port, rest, origin, stream }) in listing.statements.iter().enumerate() {
        let home = match port {
            Some(port) if ["param", "state", "data"].contains(word) => Home::Port("variable", port),
            Some(port) => Home::Port(word, port),
            None => Home::Scope(&origin.scope, origin.pass.backward, origin.pass.round > 0),
        };
        let mut text = format!("{word} {}", defines.as_ref().map_or("", |(_, kind)| kind));
        let mut operands = Vec::new();
        for argument in rest {
            match argument {
                Argument::Value(operand) => {
                    operands.push(numbers[*operand]);
                    text.push('%');
                }
                Argument::Text(own) if stream.is_none() && !own.starts_with(" name=") => text += own,
                Argument::Text(_) => {}
            }
        }
        text.extend(stream.map(|stream| draws[&stream].as_str()));
        let meaning = number(meanings, (home, text));
        numbers.push(number(&mut known, (meaning, operands.clone())));
        if known.len() > items.len() {
            items.push(Item { place, home, word, meaning, operands });
        }
    }
    items
}

/// For items of `new` that have no equal in `old`, an item that has their place in the order of their home.
fn suggestions(old: &[Item<'_>], new: &[Item<'_>]) -> HashMap<usize, usize> {
    let mut known = HashMap::new();
    let [old_cones, new_cones] = [old, new].map(|items| {
        items.iter().fold(Vec::new(), |mut cones: Vec<usize>, item| {
            cones.push(number(
                &mut known,
                (item.meaning, item.operands.iter().map(|&operand| cones[operand]).collect::<Vec<_>>()),
            ));
            cones
        })
    });
    let mut homes: HashMap<Home<'_>, [Vec<usize>; 2]> = HashMap::new();
    for (side, (items, own, other)) in
        [(old, &old_cones, &new_cones), (new, &new_cones, &old_cones)].into_iter().enumerate()
    {
        let other: HashSet<_> = other.iter().collect();
        (0..items.len())
            .filter(|&i| !other.contains(&own[i]))
            .for_each(|i| homes.entry(items[i].home).or_default()[side].push(i));
    }
    let mut pairs = HashMap::new();
    for [before, after] in homes.values() {
        for (before, after) in before.chunks(ALIGNED_AT_ONCE).zip(after.chunks(ALIGNED_AT_ONCE)) {
            align([old, new], [before, after], true, &mut pairs);
        }
    }
    pairs
}

/// Aligns by meaning, then what is left between by word, and what is left then if the two are equally long.
fn align(items: [&[Item<'_>]; 2], [before, after]: [&[usize]; 2], by_meaning: bool, pairs: &mut HashMap<usize, usize>) {
    let keys = |side: usize, places: &[usize]| -> Vec<_> {
        places.iter().map(|&i| (items[side][i].word, by_meaning.then_some(items[side][i].meaning))).collect()
    };
    for change in similar::capture_diff_slices(Algorithm::Myers, &keys(0, before), &keys(1, after)) {
        let before = &before[change.old_range()];
        let after = &after[change.new_range()];
        match change {
            DiffOp::Replace { .. } if by_meaning => align(items, [before, after], false, pairs),
            _ if before.len() == after.len() => pairs.extend(after.iter().copied().zip(before.iter().copied())),
            _ => {}
        }
    }
}

/// Each change with its scope.
pub(super) fn changes(traces: &[Trace; 2]) -> Vec<(String, Change)> {
    let listings = traces.each_ref().map(|trace| Listing::new(trace, Detail::Brief));
    let mut meanings = HashMap::new();
    let [old, new] = listings.each_ref().map(|listing| items(listing, &mut meanings));
    let suggested = suggestions(&old, &new);
    let equals: HashMap<_, _> =
        old.iter().enumerate().map(|(i, item)| ((item.meaning, item.operands.clone()), i)).collect();

    let mut partners = Vec::<Option<usize>>::new();
    let mut is_taken = vec![false; old.len()];
    let mut changed = Vec::new();
    for (i, item) in new.iter().enumerate() {
        let operands: Option<Vec<_>> = item.operands.iter().map(|&operand| partners[operand]).collect();
        let free = |found: Option<&usize>| found.copied().filter(|&other| !is_taken[other]);
        let equal = free(operands.and_then(|operands| equals.get(&(item.meaning, operands))));
        let partner = equal.or(free(suggested.get(&i)));
        partner.into_iter().for_each(|other| is_taken[other] = true);
        changed.extend(equal.is_none().then_some([partner, Some(i)]));
        partners.push(partner);
    }
    // A removal is shown where the statements around it are now.
    let mut places = vec![0; old.len()];
    partners.iter().enumerate().for_each(|(i, partner)| partner.iter().for_each(|&other| places[other] = i + 1));
    for i in (0..old.len()).filter(|&i| !is_taken[i]) {
        places[i] = i.checked_sub(1).map_or(0, |before| places[before]);
        changed.push([Some(i), None]);
    }
    changed.sort_by_key(|&[before, after]| (after.or(before.map(|before| places[before])), after));

    let described = changed.into_iter().map(|[before, after]| {
        let places = [before.map(|i| old[i].place), after.map(|i| new[i].place)];
        let mut lines = cut([0, 1].map(|side| Some(listings[side].line(places[side]?))));
        let [before, after] = [0, 1].map(|side| {
            let origin = &listings[side].statements[places[side]?].origin;
            Some((origin.scope.to_string(), Side { text: lines[side].take()?, origin: origin.to_string() }))
        });
        let scope = after.as_ref().or(before.as_ref()).map(|(scope, _)| scope.clone()).unwrap_or_default();
        (scope, Change { old: before.map(|(_, side)| side), new: after.map(|(_, side)| side) })
    });
    described.collect()
}
