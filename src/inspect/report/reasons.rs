//! Why a launch waits for another, and why two launches are not one.

use std::collections::{BTreeMap, HashMap};

use super::Edge;
use super::memory::describe;
use super::plan::extent;
use crate::base::shape::Lanes;
use crate::compile::{Buffer, Launch, Plan, Space, Stop, Work};

/// The reason for each edge into a launch. If there are several, a true dependence is the one given.
pub(super) fn edges(plan: &Plan, number: usize) -> Vec<Edge> {
    let launch = &plan.launches[number];
    let mut own: Vec<_> = launch.regions().zip(launch.buffers.iter().copied()).collect();
    own.sort_by_key(|(region, _)| (region.space, region.bytes.start));
    // How far the regions up to each one reach, so that a search among thousands can stop.
    let ends = own.iter().scan(None, |far, (region, _)| {
        *far = (*far).max(Some((region.space, region.bytes.end)));
        *far
    });
    let ends = &ends.collect::<Vec<_>>();
    let own = &own;
    let reason = |earlier: &Launch| {
        let pairs = earlier.regions().zip(&earlier.buffers).flat_map(|(old, &held)| {
            let near = own[ends.partition_point(|&end| end <= (old.space, old.bytes.start))..].iter();
            let near = near.take_while(move |(new, _)| (new.space, new.bytes.start) < (old.space, old.bytes.end));
            near.filter(move |(new, _)| old.bytes.start < new.bytes.end)
                .map(move |&(new, wanted)| (old, held, new, wanted))
        });
        let is_checked = launch.reads_latch() && earlier.may_set_latch();
        match pairs.filter(|(old, _, new, _)| old.written || new.written).min_by_key(|(_, _, new, _)| new.written) {
            Some((_, _, new, wanted)) if !new.written => format!("reads {}", describe(plan, wanted)),
            _ if is_checked => "needs the outcome of its checks".to_owned(),
            _ if launch.work.exchange().and(earlier.work.exchange()).is_some() => {
                "all ranks run collectives in one order".to_owned()
            }
            Some((old, held, ..)) if matches!(old.space, Space::Variable(_)) => {
                format!("updates {}, which that reads first", describe(plan, held))
            }
            Some((_, held, _, wanted)) if held == wanted => format!("writes another part of {}", describe(plan, held)),
            Some((_, held, ..)) => format!("reuses the bytes of {}", describe(plan, held)),
            None => "needs the outcome of the checks that it waits for".to_owned(),
        }
    };
    let early = |from| if launch.overlaps == Some(from) { ", and starts before that ends" } else { "" };
    launch.after.iter().map(|&from| Edge { from, reason: reason(&plan.launches[from]) + early(from) }).collect()
}

/// Each launch whose results this one reads, with the reason why they are not fused.
pub(super) fn stops(plan: &Plan, number: usize, writers: &HashMap<Buffer, Vec<usize>>) -> Vec<Edge> {
    let launch = &plan.launches[number];
    let mut reasons = BTreeMap::new();
    let known: HashMap<_, _> = launch.stops.iter().map(|&(node, stop)| (Buffer::Node(node), stop)).collect();
    for (_, buffer) in launch.regions().zip(&launch.buffers).filter(|(region, _)| !region.written) {
        let all = writers.get(buffer).filter(|_| !matches!(buffer, Buffer::Fixed(_))).map_or(&[][..], Vec::as_slice);
        // The last writer stands for all parts of a concat, which may be thousands.
        if let Some(&from) = all[..all.partition_point(|&from| from < number)].last() {
            reasons.entry(from).or_insert_with(|| explain(known.get(buffer).copied(), &plan.launches[from], launch));
        }
    }
    reasons.into_iter().map(|(from, reason)| Edge { from, reason }).collect()
}

fn explain(stop: Option<Stop>, writer: &Launch, reader: &Launch) -> String {
    let loops = |lanes: Lanes| match lanes {
        Lanes { len: 1, .. } => format!("{} elements", extent(lanes)),
        Lanes { inner: 1, .. } => format!("the rows of {}", extent(lanes)),
        _ => format!("the columns of {}", extent(lanes)),
    };
    let whole = [&reader.work, &writer.work].into_iter().find_map(|work| match work {
        Work::Matmul(_) => Some("a product is a library call, which takes and gives whole buffers"),
        Work::Cumsum { .. } => Some("a running sum has a kernel of its own"),
        Work::Sort(_) => Some("each pass of a sort has a kernel of its own"),
        Work::Attention(_) => Some("attention has kernels of its own"),
        Work::Conv(_) | Work::SumParts { .. } => Some("a convolution takes and gives whole buffers"),
        Work::ScatterAdd(_) | Work::ScatterChunks(_) => Some("a scatter has a kernel of its own"),
        Work::Collective(_) | Work::Declare | Work::Concur => Some("a collective takes and gives whole buffers"),
        Work::Custom(_) => Some("a custom op takes and gives whole buffers"),
        Work::Upload | Work::Kernels { .. } | Work::Chains(_) | Work::Put(_) | Work::Report => None,
    });
    match stop {
        None if reader.reads_latch() => "variables change only at the end, after every check and every read of them",
        None | Some(Stop::Whole) => whole.unwrap_or("it has a launch of its own"),
        Some(Stop::Product) => "a product starts its kernel, and only maps of its result can join that",
        Some(Stop::Concat) => "a concat lies between them, whose parts are all written before it is read",
        Some(Stop::Guard) => "they run under different `when` conditions",
        Some(Stop::Round) => "this belongs to a later recomputation, and must not be moved before it",
        Some(Stop::Loops(theirs, own)) => {
            return format!("that loops over {}, and this over {}", loops(theirs), loops(own));
        }
        Some(Stop::Size) => "one kernel would have too many values, buffers or reductions",
        Some(Stop::Elements) => "this reads other elements than the thread made, through a view or a lookup",
        Some(Stop::Depth) => "this also needs later work, which joining would make that wait for",
        Some(Stop::Order) => "they did not fit each other yet when their ops were placed",
    }
    .to_owned()
}
