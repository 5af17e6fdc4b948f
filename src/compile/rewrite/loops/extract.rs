//! Makes a loop of a part of another's body.

use std::collections::{BTreeSet, HashMap};

use crate::graph::{BodyBuilder, Dag, LoopBody, LoopEntry, LoopExit, NodeId, Op, Origin};

/// The loop whose first exits are the `wanted` values of `body`. It has only the carries and the operands that those need.
/// For a node among `rows`, it takes the rows of that node of `outer` instead.
pub(super) fn extract(
    outer: &Dag,
    origin: &Origin,
    body: &LoopBody,
    operands: &[NodeId],
    wanted: &[(LoopExit, NodeId)],
    rows: &HashMap<NodeId, NodeId>,
) -> BodyBuilder {
    let dag = &body.trace.dag;
    let exits = body.exits.iter().enumerate().map(|(number, &exit)| (exit, body.exit_value(number)));
    let next: HashMap<_, _> = exits.filter_map(|(exit, value)| Some((carry_of(exit)?, value))).collect();

    let mut entries =
        BTreeSet::from_iter(wanted.iter().filter_map(|&(exit, _)| carry_of(exit)).chain(body.condition()));
    let mut pending =
        Vec::from_iter(wanted.iter().map(|&(_, value)| value).chain(entries.iter().map(|entry| next[entry])));
    let mut nodes = BTreeSet::new();
    while let Some(id) = pending.pop() {
        if nodes.insert(id) && !rows.contains_key(&id) {
            entries.extend(body.entry_of(id));
            pending.extend(body.entry_of(id).and_then(|entry| next.get(&entry)));
            pending.extend(dag.operands(id));
        }
    }

    let mut builder = BodyBuilder::new(body.trips, body.reversed, origin);
    let mut new_entries = HashMap::new();
    for &entry in &entries {
        new_entries.insert(entry, (builder.operands.len(), builder.enter(body.entries[entry], outer, operands[entry])));
    }
    let mut new_ids = HashMap::new();
    for id in nodes {
        let new = match (rows.get(&id), body.entry_of(id)) {
            (Some(&all), _) => builder.enter(LoopEntry::Row, outer, all),
            (_, Some(entry)) => new_entries[&entry].1,
            _ if dag[id].op == Op::Read(0) => builder.trip,
            _ => builder
                .body
                .trace
                .dag
                .push(dag[id].clone(), &Vec::from_iter(dag.operands(id).iter().map(|x| new_ids[x]))),
        };
        new_ids.insert(id, new);
    }
    let others = entries.iter().filter_map(|&entry| Some((LoopExit::Last(entry), *next.get(&entry)?)));
    for (exit, value) in wanted.iter().copied().chain(others.filter(|other| !wanted.contains(other))) {
        builder.body.leave(carry_of(exit).map_or(exit, |entry| LoopExit::Last(new_entries[&entry].0)), new_ids[&value]);
    }
    builder
}

pub(super) fn carry_of(exit: LoopExit) -> Option<usize> {
    if let LoopExit::Last(entry) = exit { Some(entry) } else { None }
}
