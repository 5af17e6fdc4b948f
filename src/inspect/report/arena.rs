//! What a frame's slot in the pinned arena holds, and which launches use each part.

use std::ops::Range;

use super::ArenaEntry;
use super::memory::STATUS;
use crate::base::SharedSort;
use crate::compile::{Delivery, Plan, STATUS_BYTES, Space, Work};

/// The parts, in order of address.
pub(super) fn entries(plan: &Plan) -> Vec<ArenaEntry> {
    let trace = &plan.trace;
    let frame = &plan.frame;
    let on_host = SpaceUses::of(plan, Space::Host);
    let on_device = SpaceUses::of(plan, Space::Frame);
    let entry = |what, offset: usize, bytes, route, device: Option<usize>| {
        let mut users = device.map_or(Vec::new(), |start| on_device.launches(start..start + bytes));
        users.retain(|&number| plan.launches[number].work != Work::Upload);
        ArenaEntry { what, offset, bytes, launches: on_host.launches(offset..offset + bytes), route, users }
    };
    let status = (!trace.checks.is_empty() || plan.buckets().next().is_some())
        .then(|| entry(STATUS.to_owned(), 0, STATUS_BYTES, "written by", None));
    let scalars = trace.scalars.iter().zip(&frame.scalars).map(|(port, &offset)| {
        let device = Some(offset - frame.upload.start);
        entry(port.describe("scalar"), offset, port.bytes(), "read by the memcpy node", device)
    });
    let inputs = trace.inputs.iter().zip(&frame.inputs).zip(&frame.staging).map(|((port, delivery), &offset)| {
        let (route, device) = match *delivery {
            Delivery::InLaunch { .. } => ("read by", None),
            Delivery::Copied { device } => ("read by the copy stream, before the launch", Some(device)),
        };
        entry(port.describe("input"), offset, port.bytes(), route, device)
    });
    let outputs = trace.outputs.iter().zip(&frame.outputs).filter_map(|((port, _), delivery)| match *delivery {
        Delivery::InLaunch { host } => Some(entry(port.describe("output"), host, port.bytes(), "written by", None)),
        Delivery::Copied { .. } => None,
    });
    let mut entries: Vec<_> =
        status.into_iter().chain(scalars).chain(inputs).chain(outputs).filter(|entry| entry.bytes > 0).collect();
    entries.order_by_key(|entry| entry.offset);
    entries
}

/// The regions of one space that launches use, by their starts.
struct SpaceUses {
    /// The bytes of each, its launch, and the furthest end among it and those before.
    regions: Vec<(Range<usize>, usize, usize)>,
}

impl SpaceUses {
    fn of(plan: &Plan, space: Space) -> Self {
        let mut regions = Vec::new();
        for (number, launch) in plan.launches.iter().enumerate() {
            let own = launch.regions().filter(|region| region.space == space);
            regions.extend(own.map(|region| (region.bytes.clone(), number, 0)));
        }
        regions.order_by_key(|(bytes, ..)| bytes.start);
        let mut furthest = 0;
        for (bytes, _, end) in &mut regions {
            furthest = bytes.end.max(furthest);
            *end = furthest;
        }
        Self { regions }
    }

    /// The launches that touch `wanted`, in order.
    fn launches(&self, wanted: Range<usize>) -> Vec<usize> {
        let candidates = self.regions[self.regions.partition_point(|&(.., end)| end <= wanted.start)..].iter();
        let candidates = candidates.take_while(|(bytes, ..)| bytes.start < wanted.end);
        let mut launches = Vec::from_iter(candidates.filter(|(bytes, ..)| bytes.end > wanted.start).map(|used| used.1));
        launches.sort_unstable();
        launches.dedup();
        launches
    }
}
