//! Turns CUPTI's records of graph nodes into the times of a plan's launches.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::cupti::{ActivityRecord, CuptiSession};
use super::nodes::NodeTable;
use super::program::CudaProgram;
use crate::backend::{Timer, Times};
use crate::base::{Error, Result};

pub(super) struct CudaTimer {
    session: CuptiSession,
    program: LoggingGuard,
}

/// A program that logs its replays until this is dropped.
struct LoggingGuard(Arc<CudaProgram>);

impl Drop for LoggingGuard {
    fn drop(&mut self) {
        self.0.log.close();
    }
}

impl CudaTimer {
    pub fn start(program: Arc<CudaProgram>, buffer_multiple: usize) -> Result<Self> {
        let session = CuptiSession::start(program.streams.context, buffer_multiple)?;
        program.log.open();
        Ok(Self { session, program: LoggingGuard(program) })
    }
}

impl Timer for CudaTimer {
    fn stop(self: Box<Self>) -> Result<(Vec<Times>, u64)> {
        let Self { session, program: LoggingGuard(ref program) } = *self;
        let launched = program.log.close();
        let ids = launched.iter().map(|graph| session.graph_id(&graph.instance)).collect::<Result<Vec<_>>>()?;
        let (records, dropped) = session.finish()?;
        let mut replays = Vec::new();
        let mut missing = 0;
        for (graph, records) in launched.iter().zip(group_by_replay(&ids, records)) {
            let (mut times, lost) = launch_times(&graph.nodes, program.plan.launches.len(), &records)?;
            let pdl_predecessor = |launch: usize| program.plan.launches[launch].pdl_after;
            trim_late_ends(&mut times, |launch| &program.plan.launches[launch].after, pdl_predecessor);
            exclude_pdl_waits(&mut times, pdl_predecessor);
            replays.push(times);
            missing += lost;
        }
        // CUPTI's own count is far too low when the device's buffers overflow.
        Ok((replays, dropped.max(missing)))
    }
}

/// Groups the records by replay. `graphs` has the id of the graph that each replay launched. Records of other graphs
/// are dropped.
fn group_by_replay(graphs: &[u32], records: Vec<ActivityRecord>) -> Vec<Vec<ActivityRecord>> {
    let mut starts: HashMap<_, _> = graphs.iter().map(|&graph| (graph, BTreeMap::new())).collect();
    let mut correlated = BTreeMap::<_, Vec<_>>::new();
    let mut uncorrelated = Vec::new();
    for record in records.into_iter().filter(|record| starts.contains_key(&record.graph)) {
        match record.correlation {
            0 => uncorrelated.push(record),
            correlation => correlated.entry(correlation).or_default().push(record),
        }
    }

    let mut replays = vec![Vec::new(); graphs.len()];
    let mut unmatched_replays = graphs.iter().enumerate();
    for records in correlated.into_values() {
        // The search skips a replay that has lost all its records.
        let Some((replay, graph)) = unmatched_replays.find(|(_, graph)| **graph == records[0].graph) else { break };
        let start = records.iter().filter_map(|record| Some(record.time.as_ref()?.start)).min();
        starts.entry(*graph).or_default().extend(start.map(|start| (start, replay)));
        replays[replay] = records;
    }
    // The remaining records come from the bodies of conditional nodes, and are assigned by time. Replays never overlap,
    // and a body starts after the kernel that sets its condition, which does have a correlation id.
    for record in uncorrelated {
        let before = record.time.as_ref().and_then(|time| starts[&record.graph].range(..=time.start).next_back());
        if let Some((_, &replay)) = before {
            replays[replay].push(record);
        }
    }
    replays
}

/// The times of one replay's launches, and the number of unconditional nodes whose launch has no time.
fn launch_times(nodes: &NodeTable, launches: usize, records: &[ActivityRecord]) -> Result<(Times, u64)> {
    let mut times: Times = vec![None; launches];
    let mut untimed = Vec::new();
    for record in records {
        // NVIDIA does not document the node numbering, and an error is better than reporting another launch's time.
        let node = nodes.get(record.node as usize);
        let Some(node) = node.filter(|node| node.blocks.is_none() || node.blocks == record.blocks) else {
            let reason = format!("this driver numbers the nodes of a graph in an unknown way, at node {}", record.node);
            return Err(Error::Backend { call: "matching CUPTI's records to launches".to_owned(), reason });
        };
        let Some(launch) = node.launch else { continue };
        if let Some(time) = &record.time {
            let merged = times[launch].get_or_insert(time.clone());
            *merged = merged.start.min(time.start)..merged.end.max(time.end);
        } else {
            untimed.push(launch);
        }
    }
    untimed.into_iter().for_each(|launch| times[launch] = None);
    let lost = nodes.unconditional().filter(|&launch| times[launch].is_none()).count();
    Ok((times, lost as u64))
}

/// With PDL, a kernel starts early and then waits for its predecessor. Its own time is counted from the predecessor's
/// end.
fn exclude_pdl_waits(times: &mut Times, pdl_predecessor: impl Fn(usize) -> Option<usize>) {
    for launch in 0..times.len() {
        let before = pdl_predecessor(launch).and_then(|before| times[before].clone());
        if let (Some(before), Some(time)) = (before, &mut times[launch]) {
            time.start = time.start.max(before.end);
            time.end = time.end.max(time.start);
        }
    }
}

/// CUPTI sometimes stamps the end of a launch a few microseconds late, after a dependent launch has started. The launch
/// had ended by then, so its end is moved back to the earliest such start. A PDL successor may start early, so only its
/// end is a bound.
fn trim_late_ends<'a>(
    times: &mut Times,
    waits_for: impl Fn(usize) -> &'a [usize],
    pdl_predecessor: impl Fn(usize) -> Option<usize>,
) {
    let mut bounds = vec![u64::MAX; times.len()];
    for (launch, time) in times.iter_mut().enumerate().rev() {
        if let Some(time) = time.as_mut().filter(|time| time.contains(&bounds[launch])) {
            time.end = bounds[launch];
        }
        let interval = time.clone().unwrap_or(bounds[launch]..bounds[launch]);
        for &before in waits_for(launch) {
            bounds[before] =
                bounds[before].min(if pdl_predecessor(launch) == Some(before) { interval.end } else { interval.start });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(graph: u32, node: u32, correlation: u32, start: u64) -> ActivityRecord {
        ActivityRecord { graph, node, correlation, time: (start > 0).then_some(start..start + 5), blocks: Some(1) }
    }

    #[test]
    fn records_find_their_replay_among_strangers_and_after_a_loss() {
        let records = [(7, 9, 400), (7, 0, 410), (3, 2, 150), (7, 1, 100), (7, 0, 110), (8, 12, 500), (3, 0, 120)];
        let records = records.map(|(graph, correlation, start)| record(graph, 0, correlation, start));
        let starts =
            |records: Vec<ActivityRecord>| records.into_iter().map(|record| record.time.unwrap().start).collect();
        let replays: Vec<Vec<_>> = group_by_replay(&[7, 8, 7, 8], records.into()).into_iter().map(starts).collect();
        assert_eq!(replays, [vec![100, 110], vec![], vec![400, 410], vec![500]]);
    }

    #[test]
    fn late_ends_are_trimmed_across_skipped_launches_but_not_across_branches() {
        let after = [vec![], vec![], vec![0], vec![2], vec![1, 3]];
        let mut times = vec![Some(0..12), Some(0..15), None, Some(10..21), Some(20..30)];
        trim_late_ends(&mut times, |launch| &after[launch], |_| None);
        assert_eq!(times, [Some(0..10), Some(0..15), None, Some(10..20), Some(20..30)]);
    }

    #[test]
    fn a_launch_that_starts_early_is_timed_from_the_end_of_its_wait() {
        let after = [vec![], vec![0], vec![1], vec![2]];
        let pdl_predecessor = |launch: usize| [None, Some(0), Some(1), None][launch];
        let mut times = vec![Some(0..10), Some(4..17), Some(12..15), Some(14..20)];
        trim_late_ends(&mut times, |launch| &after[launch], pdl_predecessor);
        exclude_pdl_waits(&mut times, pdl_predecessor);
        assert_eq!(times, [Some(0..10), Some(10..14), Some(14..14), Some(14..20)]);
    }

    #[test]
    fn a_launch_spans_its_nodes_and_has_no_time_if_one_is_lost() {
        // A matmul of two nodes, a conditional node with a kernel in it, and another kernel.
        let mut nodes = NodeTable::default();
        nodes.add(0, 2, None, false);
        nodes.add_others(2, false);
        nodes.add(1, 1, Some(1), true);
        nodes.add(2, 1, Some(1), false);
        let times = |starts: [u64; 5]| {
            let records = [0, 1, 2, 5, 4].into_iter().zip(starts).map(|(node, start)| record(1, node, 1, start));
            launch_times(&nodes, 3, &records.collect::<Vec<_>>()).unwrap()
        };
        assert_eq!(times([20, 10, 30, 40, 50]), (vec![Some(10..25), Some(40..45), Some(50..55)], 0));
        assert_eq!(times([0, 10, 30, 0, 50]), (vec![None, None, Some(50..55)], 2));
        assert_eq!(launch_times(&nodes, 3, &[]).unwrap(), (vec![None; 3], 3));
        for unknown in [record(1, 6, 1, 10), ActivityRecord { blocks: Some(2), ..record(1, 4, 1, 10) }] {
            assert!(matches!(launch_times(&nodes, 3, &[unknown]), Err(Error::Backend { .. })));
        }
    }
}
