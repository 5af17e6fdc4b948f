//! Why a launch waits for another, and why two launches are not fused.

use std::collections::{BTreeMap, HashMap};

use super::{ReportEdge, ReportStop};
use crate::base::SharedSort;
use crate::base::shape::Lanes;
use crate::compile::{Buffer, FusionStop, Launch, Plan, Space};

/// The reason for each edge into a launch. If there are several, a read-after-write dependence is the one given.
pub(super) fn edges(plan: &Plan, number: usize) -> Vec<ReportEdge> {
    let launch = &plan.launches[number];
    let mut regions: Vec<_> = launch.regions().zip(launch.buffers.iter().copied()).collect();
    regions.order_by_key(|(region, _)| (region.space, region.bytes.start));
    // The running maximum of the regions' ends, so that a binary search finds the first that can overlap another.
    let ends = regions.iter().scan(None, |max_end, (region, _)| {
        *max_end = (*max_end).max(Some((region.space, region.bytes.end)));
        *max_end
    });
    let ends = &ends.collect::<Vec<_>>();
    let regions = &regions;
    let reason = |earlier: &Launch| {
        let overlaps = earlier.regions().zip(&earlier.buffers).flat_map(|(old, &old_buffer)| {
            let candidates = regions[ends.partition_point(|&end| end <= (old.space, old.bytes.start))..].iter();
            let candidates =
                candidates.take_while(move |(new, _)| (new.space, new.bytes.start) < (old.space, old.bytes.end));
            candidates
                .filter(move |(new, _)| old.bytes.start < new.bytes.end)
                .map(move |&(new, new_buffer)| (old, old_buffer, new, new_buffer))
        });
        let is_checked = launch.reads_latch() && earlier.may_set_latch();
        match overlaps.filter(|(old, _, new, _)| old.written || new.written).min_by_key(|(_, _, new, _)| new.written) {
            Some((_, _, new, new_buffer)) if !new.written => format!("reads {}", plan.describe(new_buffer)),
            _ if is_checked => "needs the outcome of its checks".to_owned(),
            _ if launch.work.bucket().and(earlier.work.bucket()).is_some() => {
                "all ranks run collectives in one order".to_owned()
            }
            Some((old, old_buffer, ..)) if matches!(old.space, Space::Variable(_)) => {
                format!("updates {}, which that reads first", plan.describe(old_buffer))
            }
            Some((_, old_buffer, _, new_buffer)) if old_buffer == new_buffer => {
                format!("writes another part of {}", plan.describe(old_buffer))
            }
            Some((_, old_buffer, ..)) => format!("reuses the bytes of {}", plan.describe(old_buffer)),
            None if launch.reads_latch() => "needs the outcome of the checks that it waits for".to_owned(),
            None => "needs some of the many launches that it waits for".to_owned(),
        }
    };
    let pdl_note = |from| if launch.pdl_after == Some(from) { ", and starts early by PDL" } else { "" };
    launch
        .after
        .iter()
        .map(|&from| ReportEdge { from, reason: reason(&plan.launches[from]) + pdl_note(from) })
        .collect()
}

/// Each launch whose results this one reads, with the reason why they are not fused.
pub(super) fn stops(plan: &Plan, number: usize, writers: &HashMap<Buffer, Vec<usize>>) -> Vec<ReportStop> {
    let launch = &plan.launches[number];
    let mut reasons = BTreeMap::new();
    let known: HashMap<_, _> = launch.stops.iter().map(|&(node, stop)| (Buffer::of(&plan.trace, node), stop)).collect();
    for (_, buffer) in launch.regions().zip(&launch.buffers).filter(|(region, _)| !region.written) {
        let all = writers.get(buffer).filter(|_| !matches!(buffer, Buffer::Fixed(_))).map_or(&[][..], Vec::as_slice);
        // The last writer stands for all parts of a concat, which may be thousands.
        if let Some(&from) = all[..all.partition_point(|&from| from < number)].last() {
            reasons.entry(from).or_insert(known.get(buffer).copied());
        }
    }
    let report = |(from, stop)| ReportStop {
        edge: ReportEdge { from, reason: explain(stop, plan, from, number) },
        advice: advice(stop, [&plan.launches[from], launch]),
    };
    reasons.into_iter().map(report).collect()
}

/// What the user could change for two launches to fuse, where there is anything.
fn advice(stop: Option<FusionStop>, launches: [&Launch; 2]) -> Option<&'static str> {
    let has_custom_op = launches.iter().any(|launch| launch.work.op().is_some_and(|op| op.kind() == "custom"));
    Some(match stop? {
        FusionStop::UnfusedOp if has_custom_op => "The same work in Refrain's own ops could fuse.",
        FusionStop::Concat => "If the next op can take the parts one by one, leave the concat out.",
        FusionStop::Guard => "Put both into one `when` block.",
        FusionStop::Round => "Without the `recompute` block they may fuse, and take more memory.",
        FusionStop::Loops { writer, reader } if writer.elements() == reader.elements() => {
            "Reductions fuse if they run along the same axis."
        }
        FusionStop::Elements => "If you can, transpose, slice or gather the operands, and not the result.",
        _ => return None,
    })
}

/// Why launch `reader` is not fused with launch `writer`, from which it reads a value.
fn explain(stop: Option<FusionStop>, plan: &Plan, writer: usize, reader: usize) -> String {
    let loops = |lanes: Lanes| match lanes {
        Lanes { len: 1, .. } => format!("{lanes} elements"),
        Lanes { inner: 1, .. } => format!("the rows of {lanes}"),
        _ => format!("the columns of {lanes}"),
    };
    let unfused_op = [reader, writer].into_iter().find_map(|number| plan.launches[number].work.op());
    match stop {
        None if plan.launches[reader].reads_latch() => {
            "variables change only at the end, after every check and every read of them".to_owned()
        }
        None | Some(FusionStop::UnfusedOp) => {
            unfused_op.map_or("it has a launch of its own", |op| op.why_unfused()).to_owned()
        }
        Some(FusionStop::Gemm) => {
            let matmul = if plan.launches[reader].work.has_matmul() { reader } else { writer };
            format!(
                "#{matmul} starts with a matmul, which fuses only with maps of its own result, and only if that pays"
            )
        }
        Some(FusionStop::Concat) => {
            "a concat lies between them, whose slices are all written before it is read".to_owned()
        }
        Some(FusionStop::InPlace) => "a slice_scatter that writes in place has a launch of its own".to_owned(),
        Some(FusionStop::Guard) => "they run under different `when` conditions".to_owned(),
        Some(FusionStop::Round) => {
            format!("#{reader} belongs to a later recomputation, which must not run as early as #{writer}")
        }
        Some(FusionStop::Loops { writer: writer_lanes, reader: reader_lanes }) => {
            format!("#{writer} loops over {}, and #{reader} over {}", loops(writer_lanes), loops(reader_lanes))
        }
        Some(FusionStop::Size) => "one kernel would have too many values, buffers or reductions".to_owned(),
        Some(FusionStop::Elements) => {
            format!(
                "through a view or a lookup, a thread of #{reader} reads elements \
                 that other threads of #{writer} compute"
            )
        }
        Some(FusionStop::Depth) => {
            format!("#{reader} also needs later work, so fusing it into #{writer} would delay #{writer}")
        }
        Some(FusionStop::Order) => "they did not fit each other yet when their ops were placed".to_owned(),
    }
}
