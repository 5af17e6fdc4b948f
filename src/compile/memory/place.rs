//! The `place` pass: gives every buffer its space and its offset.
//!
//! Inputs, scalars and outputs lie in the frame, and variables and constants have spaces of their own. Every other buffer
//! is a temporary, which has bytes of the workspace from the first launch that touches it to the last.

use std::collections::HashMap;

use super::temporaries::{Temporaries, Temporary};
use super::{Aliases, ReusePolicy};
use crate::base::HostTensor;
use crate::compile::ir::{ALIGNMENT, append};
use crate::compile::{Arg, Buffer, Delivery, FrameLayout, Launch, Machine, Plan, Region, Space};
use crate::graph::{Op, Trace};

/// Where each buffer starts.
type Places = HashMap<Buffer, (Space, usize)>;

#[derive(Default)]
struct Constants {
    tensors: Vec<(usize, HostTensor)>,
    bytes: usize,
}

impl Constants {
    fn add_those_of_a_loop(&mut self, launch: &mut Launch<Buffer>) {
        if let (Some(planned), Some(Arg::Memory(region))) = (launch.work.as_loop(), launch.args.last_mut()) {
            let start = append(&mut self.bytes, planned.trip.constant_bytes, ALIGNMENT);
            self.tensors.extend(planned.trip.constants.iter().map(|(offset, values)| (start + offset, values.clone())));
            region.bytes = start..self.bytes;
        }
    }
}

pub(in crate::compile) fn place(
    trace: Trace,
    frame: FrameLayout,
    mut launches: Vec<Launch<Buffer>>,
    aliases: &Aliases,
    reuse: ReusePolicy,
    machine: Machine,
) -> Plan {
    let mut constants = Constants::default();
    launches.iter_mut().for_each(|launch| constants.add_those_of_a_loop(launch));
    let mut places = Places::new();
    let mut temporaries: HashMap<Buffer, Temporary> = HashMap::new();
    for (number, launch) in launches.iter().enumerate() {
        for region in launch.regions() {
            let buffer = aliases.owner(region.space);
            if places.contains_key(&buffer) {
                continue;
            }
            if let Some(place) = fixed_place(&trace, &frame, buffer, &mut constants) {
                places.insert(buffer, place);
                continue;
            }
            let temporary = temporaries.entry(buffer).or_default();
            assert!(region.written || !temporary.users.is_empty(), "a buffer is written before it is read");
            temporary.bytes = temporary.bytes.max(region.bytes.end.next_multiple_of(ALIGNMENT));
            temporary.users.push(number);
        }
    }
    let (workspace_bytes, starts) = Temporaries::new(&launches, temporaries, aliases, reuse).place();
    places.extend(starts.into_iter().map(|(buffer, start)| (buffer, (Space::Workspace, start))));
    for (alias, owner) in aliases.pairs() {
        places.insert(alias, places[&owner]);
    }
    let launches = launches.into_iter().map(|launch| with_addresses(launch, &places)).collect();
    let Constants { tensors: constants, bytes: constant_bytes } = constants;
    Plan { machine, trace, outlined: None, launches, frame, workspace_bytes, constants, constant_bytes, places }
}

/// The place of any buffer but a temporary.
fn fixed_place(
    trace: &Trace,
    frame: &FrameLayout,
    buffer: Buffer,
    constants: &mut Constants,
) -> Option<(Space, usize)> {
    let delivered = |delivery| match delivery {
        Delivery::InLaunch { host } => (Space::Host, host),
        Delivery::Copied { device } => (Space::Frame, device),
    };
    match buffer {
        Buffer::Fixed(space) => Some((space, 0)),
        Buffer::Output(output) => Some(delivered(frame.outputs[output])),
        Buffer::Snapshot(_) | Buffer::Scratch(_) | Buffer::Repeated { .. } => None,
        Buffer::Node(node) => match &trace.dag[node].op {
            Op::Scalar(scalar) => Some((Space::Frame, frame.scalars[*scalar] - frame.upload.start)),
            Op::Input(input) => Some(delivered(frame.inputs[*input])),
            Op::Constant(values) => {
                let offset = append(&mut constants.bytes, values.bytes().len(), ALIGNMENT);
                constants.tensors.push((offset, values.clone()));
                Some((Space::Constants, offset))
            }
            _ => None,
        },
    }
}

fn with_addresses(launch: Launch<Buffer>, places: &Places) -> Launch {
    let placed = |Region { space: buffer, bytes, written }| {
        let (space, start) = places[&buffer];
        Region { space, bytes: start + bytes.start..start + bytes.end, written }
    };
    let buffers = launch.regions().map(|region| region.space).collect();
    let Launch { work, args, guard, checks, nodes, results, op_cost, stops, bypassed, is_repeat, .. } = launch;
    let args = args.into_iter().map(|arg| match arg {
        Arg::Memory(region) => Arg::Memory(placed(region)),
        Arg::Number(number) => Arg::Number(number),
        Arg::Absent => Arg::Absent,
    });
    let guard = guard.into_iter().map(placed).collect();
    Launch {
        guard,
        checks,
        nodes,
        results,
        op_cost,
        buffers,
        stops,
        bypassed,
        is_repeat,
        ..Launch::new(work, args.collect())
    }
}
