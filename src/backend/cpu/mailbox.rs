//! Collectives on the CPU. Each rank posts a copy of its operands to all, and works its result out alone, in the order of
//! the ranks. All therefore get the same bits, and none touches another's memory.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Condvar, Mutex, RwLock};
use smallvec::SmallVec;

use super::fused::CpuArg;
use crate::base::{DType, Error, Result, Value, memory};
use crate::compile::{Bucket, CollectiveArgs};
use crate::graph::{Binary, Collective, Reduction, scalar};

/// The copies of one rank's operands, for its even and its odd collectives. Two are enough: a rank finishes a collective
/// only once all have posted for it, and so have read what it posted for the one before.
type Outbox = [RwLock<Vec<u8>>; 2];

struct Inbox {
    /// From each rank, the hashes of the buckets that it has posted.
    messages: Vec<VecDeque<u64>>,
    is_aborted: bool,
}

/// For ranks that are processes: gives the bytes of every rank in turn, from this rank's. All pass equally many.
pub type AllGather = Box<dyn Fn(&[u8]) -> Result<Vec<u8>, String> + Send + Sync>;

/// One rank's place among all.
pub(crate) struct Mailbox {
    rank: usize,
    inboxes: Arc<[(Mutex<Inbox>, Condvar)]>,
    outboxes: Arc<[Outbox]>,
    /// How many collectives this rank has posted.
    posted: AtomicUsize,
    /// If the other ranks are processes, this fetches what they post.
    all_gather: Option<AllGather>,
    failure: OnceLock<Error>,
}

impl Mailbox {
    pub fn for_ranks(count: usize) -> impl Iterator<Item = Self> {
        let empty = |_| (Inbox { messages: vec![VecDeque::new(); count], is_aborted: false }.into(), Condvar::new());
        let inboxes: Arc<[_]> = (0..count).map(empty).collect();
        let outboxes: Arc<[_]> = (0..count).map(|_| Outbox::default()).collect();
        (0..count).map(move |rank| Self {
            rank,
            inboxes: inboxes.clone(),
            outboxes: outboxes.clone(),
            posted: 0.into(),
            all_gather: None,
            failure: OnceLock::new(),
        })
    }

    #[cfg(feature = "aten")]
    pub fn for_process(rank: usize, count: usize, all_gather: AllGather) -> Self {
        Self { all_gather: Some(all_gather), ..Self::for_ranks(count).nth(rank).expect("the rank is one of them") }
    }

    /// Why a collective cannot end. It waits for the abort.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Makes room for a bucket whose operands have this many bytes.
    pub(super) fn reserve(&self, bytes: usize) -> Result<()> {
        self.outboxes[self.rank].iter().try_for_each(|copy| {
            let mut copy = copy.write();
            let additional = if bytes > copy.capacity() { bytes - copy.len() } else { 0 };
            memory::reserve(&mut copy, additional)
        })
    }

    pub fn abort(&self) {
        let (inbox, changed) = &self.inboxes[self.rank];
        inbox.lock().is_aborted = true;
        changed.notify_all();
    }

    /// Posts `operands` and waits for every rank's. It gives the half of the outboxes that holds them, or `None` after an
    /// abort. If a rank posts for another collective, this waits for the abort, as NCCL would.
    fn exchange<'a>(&self, bucket: &Bucket, operands: impl Iterator<Item = &'a [u8]>) -> Option<usize> {
        let (inbox, changed) = &self.inboxes[self.rank];
        if inbox.lock().is_aborted {
            return None;
        }
        let half = self.posted.fetch_add(1, Ordering::Relaxed) % 2;
        let mut copy = self.outboxes[self.rank][half].write();
        copy.clear();
        operands.for_each(|operand| copy.extend_from_slice(operand));
        drop(copy);

        let message = BuildHasherDefault::<DefaultHasher>::new().hash_one(bucket);
        match self.all_gather.as_ref().map(|all_gather| self.fetch(all_gather, message, half)) {
            Some(Ok(())) => return (!inbox.lock().is_aborted).then_some(half),
            Some(Err(error)) => _ = self.failure.set(error),
            None => self.inboxes.iter().for_each(|(other, changed)| {
                other.lock().messages[self.rank].push_back(message);
                changed.notify_all();
            }),
        }
        let is_there = |messages: &VecDeque<u64>| messages.front() == Some(&message);
        let mut inbox = inbox.lock();
        changed.wait_while(&mut inbox, |inbox| !inbox.is_aborted && !inbox.messages.iter().all(is_there));
        inbox.messages.iter_mut().for_each(|messages| _ = messages.pop_front());
        (!inbox.is_aborted).then_some(half)
    }

    /// Fills the outboxes of the other processes, if they all post the same `message`.
    fn fetch(&self, all_gather: &AllGather, message: u64, half: usize) -> Result<()> {
        let failed = |reason| Error::Backend { call: "a collective".to_owned(), reason };
        let message = message.to_le_bytes();
        if all_gather(&message).map_err(failed)?.chunks(message.len()).any(|other| other != message) {
            return Err(Error::RankMismatch {
                reason: "another rank runs a collective of another kind or size".to_owned(),
            });
        }
        let all = all_gather(&self.outboxes[self.rank][half].read()).map_err(failed)?;
        let len = all.len() / self.outboxes.len();
        (0..)
            .zip(&*self.outboxes)
            .for_each(|(rank, outbox)| all[rank * len..][..len].clone_into(&mut outbox[half].write()));
        Ok(())
    }

    /// # Safety
    /// `args` are those of a launch of `bucket` in a plan for this many ranks, and nothing else touches them.
    pub(super) unsafe fn run(&self, bucket: &Bucket, args: &[CpuArg]) {
        let operands = Bucket::args(args).map(|CollectiveArgs { operand, .. }| {
            // SAFETY: each argument has the bytes that it says.
            unsafe { std::slice::from_raw_parts(operand.value as *const u8, operand.bytes) }
        });
        let Some(half) = self.exchange(bucket, operands) else { return };
        let copies: SmallVec<[_; 8]> = self.outboxes.iter().map(|outbox| outbox[half].read()).collect();
        let mut start = 0;
        for (CollectiveArgs { operand, result: to }, &(dtype, _)) in Bucket::args(args).zip(&bucket.tensors) {
            // SAFETY: as above, and the operands have been copied, so none is borrowed.
            let result = unsafe { std::slice::from_raw_parts_mut(to.value as *mut u8, to.bytes) };
            let all: SmallVec<[_; 8]> = copies.iter().map(|copy| &copy[start..][..operand.bytes]).collect();
            start += operand.bytes;
            match bucket.op {
                Collective::AllGather => {
                    let parts = all.iter().enumerate();
                    parts.for_each(|(rank, part)| result[rank * part.len()..][..part.len()].copy_from_slice(part));
                }
                Collective::Broadcast { root } => result.copy_from_slice(all[root]),
                Collective::AllReduce(how) => reduce(how, dtype, &all, 0, result),
                Collective::ReduceScatter(how) => reduce(how, dtype, &all, self.rank * to.bytes, result),
            }
        }
    }
}

/// Fills `result` from the bytes of all ranks, from `start` on.
fn reduce(how: Reduction, dtype: DType, all: &[&[u8]], start: usize, result: &mut [u8]) {
    let op = match how {
        Reduction::Sum | Reduction::Mean => Binary::Add,
        Reduction::Max => Binary::Max,
        Reduction::Min => Binary::Min,
    };
    for (at, slot) in (start..).step_by(dtype.size()).zip(result.chunks_exact_mut(dtype.size())) {
        let values = all.iter().map(|bytes| Value::read(dtype, &bytes[at..at + dtype.size()]));
        let total = values.reduce(|a, b| scalar::binary(op, a, b)).expect("there is a rank");
        if how == Reduction::Mean { Value::Float(total.float() / all.len() as f64) } else { total }.write(dtype, slot);
    }
}
