//! The `buckets` pass: joins collectives of one kind into buckets, each of which is one group of NCCL calls.
//!
//! Buckets are made from launches and not from ops, so they change no fusion and need no copy.

use std::collections::{HashMap, HashSet};

use crate::compile::{Bucket, Buffer, Launch, Space};
use crate::graph::Collective;

/// A bucket closes once it has a quarter of all bytes, within these bounds. Smaller ones are mostly latency, and larger
/// ones start late.
const MIN_BUCKET_BYTES: usize = 256 << 10;
const MAX_BUCKET_BYTES: usize = 25 << 20;
const MAX_TENSORS: usize = 64;

/// In `launches`, each reduction is as early as it can be, and each gather just before its first user.
pub(in crate::compile) fn bucket_collectives(launches: Vec<Launch<Buffer>>) -> Vec<Launch<Buffer>> {
    let mut total_bytes = HashMap::<_, usize>::new();
    for (launch, bucket) in launches.iter().filter_map(|launch| Some((launch, launch.work.bucket()?))) {
        *total_bytes.entry(bucket.op).or_default() += whole_bytes(launch);
    }
    let is_full = |open: &OpenBucket| {
        let full_bytes = (total_bytes[&open.bucket.op] / 4).clamp(MIN_BUCKET_BYTES, MAX_BUCKET_BYTES);
        open.bytes >= full_bytes || open.bucket.tensors.len() >= MAX_TENSORS
    };
    prefetched(held_back(launches, &is_full), &is_full)
}

/// The bytes of one collective's tensor, with all ranks' parts.
fn whole_bytes(launch: &Launch<Buffer>) -> usize {
    launch.regions().map(|region| region.bytes.len()).max().unwrap_or(0)
}

/// Whether a launch gathers a variable, and so could run at any time.
fn gathers_variable(launch: &Launch<Buffer>) -> bool {
    launch.work.bucket().is_some_and(|bucket| bucket.op == Collective::AllGather)
        && launch.regions().all(|region| region.written || matches!(region.space, Buffer::Fixed(Space::Variable(_))))
}

/// Holds each collective back until its bucket is full, or until a launch needs one of its results.
fn held_back(launches: Vec<Launch<Buffer>>, is_full: &dyn Fn(&OpenBucket) -> bool) -> Vec<Launch<Buffer>> {
    let mut ordered = Vec::new();
    let mut open: Option<OpenBucket> = None;
    for launch in launches {
        if gathers_variable(&launch) {
            ordered.push(launch);
            continue;
        }
        ordered.extend(open.take_if(|open| open.has_to_precede(&launch)).map(OpenBucket::close));
        match launch.work.bucket() {
            None => ordered.push(launch),
            Some(_) => OpenBucket::add(&mut open, launch),
        }
        ordered.extend(open.take_if(|open| is_full(open)).map(OpenBucket::close));
    }
    ordered.extend(open.map(OpenBucket::close));
    ordered
}

/// Joins the gathers of variables, and starts each bucket where the one before is first needed. So a bucket travels while the
/// one before is used, and no more than that is fetched ahead.
fn prefetched(launches: Vec<Launch<Buffer>>, is_full: &dyn Fn(&OpenBucket) -> bool) -> Vec<Launch<Buffer>> {
    let mut others = Vec::new();
    let mut buckets = Vec::new();
    // For each bucket, how many other launches precede its first use.
    let mut first_uses = Vec::new();
    let mut open = None;
    for launch in launches {
        if !gathers_variable(&launch) {
            others.push(launch);
            continue;
        }
        first_uses.extend(open.is_none().then_some(others.len()));
        OpenBucket::add(&mut open, launch);
        buckets.extend(open.take_if(|open| is_full(open)).map(OpenBucket::close));
    }
    buckets.extend(open.map(OpenBucket::close));
    let starts = first_uses.first().into_iter().chain(&first_uses);
    let mut buckets = starts.zip(buckets).peekable();
    let mut ordered = Vec::new();
    for (number, launch) in others.into_iter().enumerate() {
        ordered
            .extend(std::iter::from_fn(|| buckets.next_if(|&(&start, _)| start == number)).map(|(_, bucket)| bucket));
        ordered.push(launch);
    }
    ordered.extend(buckets.map(|(_, bucket)| bucket));
    ordered
}

struct OpenBucket {
    bucket: Bucket,
    launch: Launch<Buffer>,
    bytes: usize,
    results: HashSet<Buffer>,
}

impl OpenBucket {
    /// Adds a collective, and opens a bucket for it if there is none.
    fn add(open: &mut Option<Self>, launch: Launch<Buffer>) {
        let bucket = launch.work.bucket().expect("it is a collective").clone();
        let bytes = whole_bytes(&launch);
        let results = launch.regions().filter(|region| region.written).map(|region| region.space).collect();
        let Some(open) = open else { return *open = Some(Self { bucket, launch, bytes, results }) };
        open.bucket.tensors.extend(bucket.tensors);
        open.bytes += bytes;
        open.results.extend(results);
        open.launch.absorb(launch);
    }

    /// Whether `launch` is another kind of collective, or needs one of the results.
    fn has_to_precede(&self, launch: &Launch<Buffer>) -> bool {
        launch.work.bucket().is_some_and(|other| other.op != self.bucket.op)
            || launch.regions().any(|region| self.results.contains(&region.space))
    }

    fn close(self) -> Launch<Buffer> {
        Launch { work: self.bucket.into(), ..self.launch }
    }
}
