//! The `buckets` pass: joins the all-reduces of gradients into buckets, each of which is one group of NCCL calls.
//!
//! Buckets are made from launches and not from ops, so they change no fusion and need no copy.

use std::collections::HashSet;

use crate::compile::{Bucket, Buffer, Launch};
use crate::graph::Collective;

/// A bucket closes once it has a quarter of all bytes, within these bounds. Smaller ones are mostly latency, and larger
/// ones start late.
const MIN_BUCKET_BYTES: usize = 256 << 10;
const MAX_BUCKET_BYTES: usize = 25 << 20;
const MAX_TENSORS: usize = 64;

fn all_reduce(launch: &Launch<Buffer>) -> Option<&Bucket> {
    launch.work.bucket().filter(|bucket| matches!(bucket.op, Collective::AllReduce(_)))
}

/// Holds each all-reduce back until its bucket is full, or until a launch needs one of its results. In `launches`, each
/// is as early as it can be.
pub(in crate::compile) fn bucket_all_reduces(launches: Vec<Launch<Buffer>>) -> Vec<Launch<Buffer>> {
    let total_bytes: usize = launches.iter().filter_map(all_reduce).map(Bucket::bytes).sum();
    let full_bytes = (total_bytes / 4).clamp(MIN_BUCKET_BYTES, MAX_BUCKET_BYTES);
    let mut ordered = Vec::new();
    let mut open: Option<OpenBucket> = None;
    for launch in launches {
        ordered.extend(open.take_if(|open| open.has_to_precede(&launch)).map(OpenBucket::close));
        match (all_reduce(&launch).cloned(), &mut open) {
            (None, _) => ordered.push(launch),
            (Some(bucket), None) => open = Some(OpenBucket::new(bucket, launch)),
            (Some(bucket), Some(open)) => open.add(bucket, launch),
        }
        let is_full = |bucket: &Bucket| bucket.bytes() >= full_bytes || bucket.tensors.len() >= MAX_TENSORS;
        ordered.extend(open.take_if(|open| is_full(&open.bucket)).map(OpenBucket::close));
    }
    ordered.extend(open.map(OpenBucket::close));
    ordered
}

struct OpenBucket {
    bucket: Bucket,
    launch: Launch<Buffer>,
    results: HashSet<Buffer>,
}

fn written(launch: &Launch<Buffer>) -> impl Iterator<Item = Buffer> {
    launch.regions().filter(|region| region.written).map(|region| region.space)
}

impl OpenBucket {
    fn new(bucket: Bucket, launch: Launch<Buffer>) -> Self {
        Self { bucket, results: written(&launch).collect(), launch }
    }

    fn add(&mut self, bucket: Bucket, launch: Launch<Buffer>) {
        self.bucket.tensors.extend(bucket.tensors);
        self.results.extend(written(&launch));
        self.launch.absorb(launch);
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
