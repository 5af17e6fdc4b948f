//! Turns CUPTI's records of graph nodes into the times of a plan's launches.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::cupti::{Record, Recording};
use super::nodes::NodeTable;
use super::program::CudaProgram;
use crate::backend::{Timer, Times};
use crate::base::{Error, Result};

pub(super) struct CudaTimer {
    recording: Recording,
    program: Logging,
}

/// A program that logs its replays until this is dropped.
struct Logging(Arc<CudaProgram>);

impl Drop for Logging {
    fn drop(&mut self) {
        self.0.log.close();
    }
}

impl CudaTimer {
    pub fn start(program: Arc<CudaProgram>, buffer_multiple: usize) -> Result<Self> {
        let recording = Recording::start(program.streams.context, buffer_multiple)?;
        program.log.open();
        Ok(Self { recording, program: Logging(program) })
    }
}

impl Timer for CudaTimer {
    fn stop(self: Box<Self>) -> Result<(Vec<Times>, u64)> {
        let Self { recording, program: Logging(ref program) } = *self;
        let launched = program.log.close();
        let ids = launched.iter().map(|graph| recording.id_of(&graph.instance)).collect::<Result<Vec<_>>>()?;
        let (records, dropped) = recording.finish()?;
        let mut replays = Vec::new();
        let mut missing = 0;
        for (graph, records) in launched.iter().zip(by_replay(&ids, records)) {
            let (mut times, lost) = by_launch(&graph.nodes, program.plan.launches.len(), &records)?;
            let overlaps = |launch: usize| program.plan.launches[launch].overlaps;
            trim_late_ends(&mut times, |launch| &program.plan.launches[launch].after, overlaps);
            leave_out_waits(&mut times, overlaps);
            replays.push(times);
            missing += lost;
        }
        // CUPTI's own count falls far short when it is the device's buffers that are full.
        Ok((replays, dropped.max(missing)))
    }
}

/// The records of each replay, given the graph that each one launched. Those of other graphs are left out.
fn by_replay(graphs: &[u32], records: Vec<Record>) -> Vec<Vec<Record>> {
    let mut starts: HashMap<_, _> = graphs.iter().map(|&graph| (graph, BTreeMap::new())).collect();
    let mut correlated = BTreeMap::<_, Vec<_>>::new();
    let mut loose = Vec::new();
    for record in records.into_iter().filter(|record| starts.contains_key(&record.graph)) {
        match record.correlation {
            0 => loose.push(record),
            correlation => correlated.entry(correlation).or_default().push(record),
        }
    }

    let mut replays = vec![Vec::new(); graphs.len()];
    let mut rest = graphs.iter().enumerate();
    for records in correlated.into_values() {
        // Searching passes over a replay that has lost all its records.
        let Some((replay, graph)) = rest.find(|(_, graph)| **graph == records[0].graph) else { break };
        let start = records.iter().filter_map(|record| Some(record.time.as_ref()?.start)).min();
        starts.entry(*graph).or_default().extend(start.map(|start| (start, replay)));
        replays[replay] = records;
    }
    // Replays never overlap, and a body starts after the kernel that decides on it, which is correlated.
    for record in loose {
        let before = record.time.as_ref().and_then(|time| starts[&record.graph].range(..=time.start).next_back());
        if let Some((_, &replay)) = before {
            replays[replay].push(record);
        }
    }
    replays
}

/// The times of one replay's launches, and the number of nodes that surely ran, but whose launch has none.
fn by_launch(nodes: &NodeTable, launches: usize, records: &[Record]) -> Result<(Times, u64)> {
    let mut times: Times = vec![None; launches];
    let mut untimed = Vec::new();
    for record in records {
        // NVIDIA does not promise its numbering, and an error is better than another launch's time.
        let node = nodes.get(record.node as usize);
        let Some(node) = node.filter(|node| node.blocks.is_none() || node.blocks == record.blocks) else {
            let reason = format!("this driver numbers the nodes of a graph in an unknown way, at node {}", record.node);
            return Err(Error::Backend { call: "matching CUPTI's records to launches".to_owned(), reason });
        };
        let Some(launch) = node.launch else { continue };
        if let Some(time) = &record.time {
            let whole = times[launch].get_or_insert(time.clone());
            *whole = whole.start.min(time.start)..whole.end.max(time.end);
        } else {
            untimed.push(launch);
        }
    }
    untimed.into_iter().for_each(|launch| times[launch] = None);
    let lost = nodes.unconditional().filter(|&launch| times[launch].is_none()).count();
    Ok((times, lost as u64))
}

/// A launch that overlaps another only waits until that has ended, so its own time starts there.
fn leave_out_waits(times: &mut Times, overlaps: impl Fn(usize) -> Option<usize>) {
    for launch in 0..times.len() {
        let before = overlaps(launch).and_then(|before| times[before].clone());
        if let (Some(before), Some(time)) = (before, &mut times[launch]) {
            time.start = time.start.max(before.end);
            time.end = time.end.max(time.start);
        }
    }
}

/// The end of a launch is sometimes stamped a few microseconds late, after the start of one that
/// waits for it. It had ended by then, so the earliest such start is the better bound. Of one that
/// overlaps it, only the end is a bound.
fn trim_late_ends<'a>(
    times: &mut Times,
    waits_for: impl Fn(usize) -> &'a [usize],
    overlaps: impl Fn(usize) -> Option<usize>,
) {
    let mut bounds = vec![u64::MAX; times.len()];
    for (launch, time) in times.iter_mut().enumerate().rev() {
        if let Some(time) = time.as_mut().filter(|time| time.contains(&bounds[launch])) {
            time.end = bounds[launch];
        }
        let own = time.clone().unwrap_or(bounds[launch]..bounds[launch]);
        for &before in waits_for(launch) {
            bounds[before] = bounds[before].min(if overlaps(launch) == Some(before) { own.end } else { own.start });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(graph: u32, node: u32, correlation: u32, start: u64) -> Record {
        Record { graph, node, correlation, time: (start > 0).then_some(start..start + 5), blocks: Some(1) }
    }

    #[test]
    fn records_find_their_replay_among_strangers_and_after_a_loss() {
        let records = [(7, 9, 400), (7, 0, 410), (3, 2, 150), (7, 1, 100), (7, 0, 110), (8, 12, 500), (3, 0, 120)];
        let records = records.map(|(graph, correlation, start)| record(graph, 0, correlation, start));
        let starts = |records: Vec<Record>| records.into_iter().map(|record| record.time.unwrap().start).collect();
        let replays: Vec<Vec<_>> = by_replay(&[7, 8, 7, 8], records.into()).into_iter().map(starts).collect();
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
        let overlaps = |launch: usize| [None, Some(0), Some(1), None][launch];
        let mut times = vec![Some(0..10), Some(4..17), Some(12..15), Some(14..20)];
        trim_late_ends(&mut times, |launch| &after[launch], overlaps);
        leave_out_waits(&mut times, overlaps);
        assert_eq!(times, [Some(0..10), Some(10..14), Some(14..14), Some(14..20)]);
    }

    #[test]
    fn a_launch_spans_its_nodes_and_has_no_time_if_one_is_lost() {
        // A product of two nodes, a conditional node with a kernel in it, and another kernel.
        let mut nodes = NodeTable::default();
        nodes.add(0, 2, None, false);
        nodes.add_conditional();
        nodes.add(1, 1, Some(1), true);
        nodes.add(2, 1, Some(1), false);
        let times = |starts: [u64; 5]| {
            let records = [0, 1, 2, 5, 4].into_iter().zip(starts).map(|(node, start)| record(1, node, 1, start));
            by_launch(&nodes, 3, &records.collect::<Vec<_>>()).unwrap()
        };
        assert_eq!(times([20, 10, 30, 40, 50]), (vec![Some(10..25), Some(40..45), Some(50..55)], 0));
        assert_eq!(times([0, 10, 30, 0, 50]), (vec![None, None, Some(50..55)], 2));
        assert_eq!(by_launch(&nodes, 3, &[]).unwrap(), (vec![None; 3], 3));
        for strange in [record(1, 6, 1, 10), Record { blocks: Some(2), ..record(1, 4, 1, 10) }] {
            assert!(matches!(by_launch(&nodes, 3, &[strange]), Err(Error::Backend { .. })));
        }
    }
}
