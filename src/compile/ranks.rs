//! The launches by which ranks work together: buckets of all-reduces, and the verdict that precedes every commit.

use std::collections::HashSet;

use super::whole::memory;
use super::{Arg, Buffer, Exchange, Launch, Space, Work};
use crate::base::DType;
use crate::graph::{Collective, Reduction};

/// A bucket closes once it has a quarter of all bytes, within these bounds. Smaller ones are mostly latency, and larger
/// ones start late.
const BUCKET_BYTES: [usize; 2] = [256 << 10, 25 << 20];
const MOST_IN_BUCKET: usize = 64;
/// The `i64`s of a [`Work::Declare`].
pub(crate) const VERDICT_WORDS: usize = 3;

fn all_reduce(launch: &Launch<Buffer>) -> Option<&Exchange> {
    launch.work.exchange().filter(|exchange| matches!(exchange.op, Collective::AllReduce(_)))
}

/// Holds each all-reduce back until its bucket is full, or some launch needs a result. `launches` have them as early as they
/// can be.
pub(super) fn bucket(launches: Vec<Launch<Buffer>>) -> Vec<Launch<Buffer>> {
    let total: usize = launches.iter().filter_map(all_reduce).map(Exchange::bytes).sum();
    let limit = (total / 4).clamp(BUCKET_BYTES[0], BUCKET_BYTES[1]);
    let mut all = Vec::new();
    let mut open = None::<Launch<Buffer>>;
    let mut results = HashSet::new();
    for mut launch in launches {
        let held = open.as_ref().and_then(all_reduce);
        let is_other_kind = held.zip(launch.work.exchange()).is_some_and(|(held, own)| held.op != own.op);
        if is_other_kind || launch.regions().any(|region| results.contains(&region.space)) {
            all.extend(open.take());
            results.clear();
        }
        let Some(parts) = all_reduce(&launch).map(|own| own.parts.clone()) else {
            all.push(launch);
            continue;
        };
        results.extend(launch.regions().filter(|region| region.written).map(|region| region.space));
        match &mut open {
            Some(bucket) => {
                bucket.absorb(&mut launch);
                if let Work::Collective(exchange) = &mut bucket.work {
                    exchange.parts.extend(parts);
                }
            }
            None => open = Some(launch),
        }
        if open
            .as_ref()
            .and_then(all_reduce)
            .is_some_and(|own| own.bytes() >= limit || own.parts.len() >= MOST_IN_BUCKET)
        {
            all.extend(open.take());
            results.clear();
        }
    }
    all.extend(open);
    all
}

/// The launches that set the latch of every rank if any has failed. There are none without a collective in `body`.
pub(super) fn verdict(body: &[Launch<Buffer>]) -> Vec<Launch<Buffer>> {
    let Some(first) = body.iter().find(|launch| launch.work.exchange().is_some()) else { return Vec::new() };
    let words = |written| memory(Buffer::Scratch(first.nodes[0]), 0..VERDICT_WORDS * DType::I64.size(), written);
    let exchange = Exchange { op: Collective::AllReduce(Reduction::Max), parts: vec![(DType::I64, VERDICT_WORDS)] };
    let calls = [
        (Work::Declare, vec![words(true), Arg::Number(0)]),
        (Work::Collective(exchange), vec![words(false), words(true)]),
        (Work::Concur, vec![words(false), memory(Buffer::Fixed(Space::Abandoned), 0..1, false)]),
    ];
    calls.into_iter().map(|(work, args)| Launch::new(work, args, Vec::new())).collect()
}
