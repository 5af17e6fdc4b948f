//! Matches the launches of two plans by what they compute, and not by their numbers or addresses.

use std::collections::{HashMap, VecDeque};

use super::{Change, ChangeSide, SummaryChange};
use crate::base::SharedSort;
use crate::compile::{self, Target};
use crate::graph::Trace;
use crate::inspect::report::{Report, ReportNode, Summary};
use crate::inspect::text::shortened;

const MAX_SHOWN_CHARACTERS: usize = 200;

/// The summary's figures that have changed, and each change with its scope.
pub(super) fn changes(traces: &[Trace; 2], target: Target) -> (Vec<SummaryChange>, Vec<(String, Change)>) {
    // Collectives stay in these plans, so that a change to one shows.
    let plans = traces.each_ref().map(|trace| compile::plan(trace, target.into()));
    let reports = plans.each_ref().map(|plan| Report::of_plan(plan, true));
    let [old, new] = reports.each_ref().map(|report| &report.nodes);

    // The first round matches launches with the same calls and code. The second pairs the rest by their calls alone,
    // and those have changed.
    let mut partners = vec![None; new.len()];
    let mut is_taken = vec![false; old.len()];
    for by_code in [true, false] {
        let key = |side: usize, node: &ReportNode| {
            let mut calls: Vec<_> = node.calls.iter().map(|call| call.label.clone()).collect();
            calls.order_by(Ord::cmp);
            calls.dedup();
            (node.scope.clone(), node.kind, calls, by_code.then_some(&plans[side].launches[node.id].work))
        };
        let mut unmatched: HashMap<_, VecDeque<_>> = HashMap::new();
        old.iter()
            .filter(|node| !is_taken[node.id])
            .for_each(|node| unmatched.entry(key(0, node)).or_default().push_back(node.id));
        for (node, partner) in new.iter().zip(&mut partners).filter(|(_, partner)| partner.is_none()) {
            *partner = unmatched.get_mut(&key(1, node)).and_then(VecDeque::pop_front).map(|other| (other, by_code));
            partner.iter().for_each(|&(other, _)| is_taken[other] = true);
        }
    }
    let side = |node: &ReportNode| ChangeSide {
        text: shortened(
            &format!(
                "#{} {}: {}",
                node.id,
                node.title,
                node.calls.iter().flat_map(|call| call.ops.clone()).collect::<Vec<_>>().join(" ")
            ),
            MAX_SHOWN_CHARACTERS,
        ),
        origin: node.calls.last().map_or("the runtime".to_owned(), |call| call.label_with_site()),
    };
    let removed = old
        .iter()
        .filter(|node| !is_taken[node.id])
        .map(|node| (node.scope.join("/"), Change { old: Some(side(node)), new: None }));
    let added_or_changed =
        new.iter().zip(partners).filter(|(_, partner)| !partner.is_some_and(|(_, is_same)| is_same)).map(
            |(node, partner)| {
                let before = partner.map(|(other, _)| &old[other]);
                let mut after = side(node);
                if before.is_some_and(|before| before.title == node.title) {
                    after.text += " (with other code)";
                }
                (node.scope.join("/"), Change { old: before.map(side), new: Some(after) })
            },
        );

    let [before, after] = reports.each_ref().map(|report| report.summary.iter().flat_map(figures));
    let changed_figures = before
        .zip(after)
        .filter(|(old, new)| old != new)
        .map(|((name, old), (_, new))| SummaryChange { name, old, new });
    (changed_figures.collect(), removed.chain(added_or_changed).collect())
}

fn figures(summary: &Summary) -> [(&'static str, usize); 8] {
    [
        ("launches", summary.launches),
        ("critical_path", summary.critical_path),
        ("kernels", summary.kernels),
        ("products", summary.products),
        ("workspace_bytes", summary.workspace_bytes),
        ("variable_bytes", summary.variable_bytes),
        ("constant_bytes", summary.constant_bytes),
        ("arena_bytes", summary.arena_bytes),
    ]
}
