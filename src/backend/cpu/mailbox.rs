//! Collectives among threads. Each rank posts a copy of its operands to all, and works its result out alone, in the order of
//! the ranks. All therefore get the same bits, and none touches another's memory.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::fused::CpuArg;
use crate::base::{DType, Value};
use crate::compile::{Bucket, CollectiveArgs};
use crate::graph::{Binary, Collective, Reduction, scalar};

struct Message {
    bucket: Bucket,
    operands: Vec<Vec<u8>>,
}

struct Inbox {
    /// From each rank.
    messages: Vec<VecDeque<Arc<Message>>>,
    is_aborted: bool,
}

/// One rank's place among all.
pub(crate) struct Mailbox {
    rank: usize,
    inboxes: Arc<[(Mutex<Inbox>, Condvar)]>,
}

impl Mailbox {
    pub fn for_ranks(count: usize) -> impl Iterator<Item = Self> {
        let empty = |_| (Inbox { messages: vec![VecDeque::new(); count], is_aborted: false }.into(), Condvar::new());
        let inboxes: Arc<[_]> = (0..count).map(empty).collect();
        (0..count).map(move |rank| Self { rank, inboxes: inboxes.clone() })
    }

    pub fn abort(&self) {
        let (inbox, changed) = &self.inboxes[self.rank];
        inbox.lock().is_aborted = true;
        changed.notify_all();
    }

    /// The message of each rank. If one is for another collective, this waits for the abort, as NCCL would.
    fn exchange(&self, message: Message) -> Option<Vec<Arc<Message>>> {
        let message = Arc::new(message);
        let (inbox, changed) = &self.inboxes[self.rank];
        if inbox.lock().is_aborted {
            return None;
        }
        for (other, changed) in self.inboxes.iter() {
            other.lock().messages[self.rank].push_back(message.clone());
            changed.notify_all();
        }
        let is_there =
            |messages: &VecDeque<Arc<Message>>| messages.front().is_some_and(|front| front.bucket == message.bucket);
        let mut inbox = inbox.lock();
        changed.wait_while(&mut inbox, |inbox| !inbox.is_aborted && !inbox.messages.iter().all(is_there));
        if inbox.is_aborted { None } else { inbox.messages.iter_mut().map(VecDeque::pop_front).collect() }
    }

    /// # Safety
    /// `args` are those of a launch of `bucket` in a plan for this many ranks, and nothing else touches them.
    pub(super) unsafe fn run(&self, bucket: &Bucket, args: &[CpuArg]) {
        let tensors: Vec<_> = Bucket::args(args).collect();
        let copy = |CollectiveArgs { operand: from, .. }: &CollectiveArgs<CpuArg>| {
            // SAFETY: each argument has the bytes that it says.
            unsafe { std::slice::from_raw_parts(from.value as *const u8, from.bytes) }.to_vec()
        };
        let Some(messages) =
            self.exchange(Message { bucket: bucket.clone(), operands: tensors.iter().map(copy).collect() })
        else {
            return;
        };
        for (tensor, (CollectiveArgs { result: to, .. }, &(dtype, _))) in
            tensors.iter().zip(&bucket.tensors).enumerate()
        {
            // SAFETY: as above, and the operands have been copied, so none is borrowed.
            let result = unsafe { std::slice::from_raw_parts_mut(to.value as *mut u8, to.bytes) };
            let all: Vec<_> = messages.iter().map(|message| &message.operands[tensor][..]).collect();
            match bucket.op {
                Collective::AllGather => result.copy_from_slice(&all.concat()),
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
