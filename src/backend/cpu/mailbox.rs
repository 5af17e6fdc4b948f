//! Collectives among threads. Each rank posts a copy of its operands to all, and works its result out alone, in the order of
//! the ranks. All therefore get the same bits, and none touches another's memory.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::fused::Argument;
use crate::base::{DType, Value};
use crate::compile::{Dissent, Exchange, VERDICT_WORDS};
use crate::graph::{Binary, Collective, Reduction, scalar};

struct Letter {
    exchange: Exchange,
    operands: Vec<Vec<u8>>,
}

struct Inbox {
    /// From each rank.
    letters: Vec<VecDeque<Arc<Letter>>>,
    is_aborted: bool,
}

/// One rank's place among all.
pub(crate) struct Mailbox {
    rank: usize,
    inboxes: Arc<[(Mutex<Inbox>, Condvar)]>,
}

impl Mailbox {
    pub fn for_ranks(count: usize) -> impl Iterator<Item = Self> {
        let empty = |_| (Inbox { letters: vec![VecDeque::new(); count], is_aborted: false }.into(), Condvar::new());
        let inboxes: Arc<[_]> = (0..count).map(empty).collect();
        (0..count).map(move |rank| Self { rank, inboxes: inboxes.clone() })
    }

    pub fn abort(&self) {
        let (inbox, changed) = &self.inboxes[self.rank];
        inbox.lock().is_aborted = true;
        changed.notify_all();
    }

    /// The letter of each rank. If one is for another collective, this waits for the abort, as NCCL would.
    fn swap(&self, letter: Letter) -> Option<Vec<Arc<Letter>>> {
        let letter = Arc::new(letter);
        let (inbox, changed) = &self.inboxes[self.rank];
        if inbox.lock().is_aborted {
            return None;
        }
        for (other, changed) in self.inboxes.iter() {
            other.lock().letters[self.rank].push_back(letter.clone());
            changed.notify_all();
        }
        let is_there =
            |letters: &VecDeque<Arc<Letter>>| letters.front().is_some_and(|own| own.exchange == letter.exchange);
        let mut inbox = inbox.lock();
        changed.wait_while(&mut inbox, |inbox| !inbox.is_aborted && !inbox.letters.iter().all(is_there));
        if inbox.is_aborted { None } else { inbox.letters.iter_mut().map(VecDeque::pop_front).collect() }
    }

    /// # Safety
    /// `args` are those of a launch of `exchange` in a plan for this many ranks, and nothing else touches them.
    pub(super) unsafe fn run(&self, exchange: &Exchange, args: &[Argument]) {
        let pairs = args.as_chunks::<2>().0;
        let copy = |[from, _]: &[Argument; 2]| {
            // SAFETY: each argument has the bytes that it says.
            unsafe { std::slice::from_raw_parts(from.value as *const u8, from.bytes) }.to_vec()
        };
        let Some(letters) =
            self.swap(Letter { exchange: exchange.clone(), operands: pairs.iter().map(copy).collect() })
        else {
            return;
        };
        for (part, ([_, to], &(dtype, _))) in pairs.iter().zip(&exchange.parts).enumerate() {
            // SAFETY: as above, and the operands have been copied, so none is borrowed.
            let result = unsafe { std::slice::from_raw_parts_mut(to.value as *mut u8, to.bytes) };
            let all: Vec<_> = letters.iter().map(|letter| &letter.operands[part][..]).collect();
            match exchange.op {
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

/// What the ranks' words say, once each is their maximum.
pub(super) fn dissent(
    [has_failed, greatest, negated_least]: [i64; VERDICT_WORDS],
    is_abandoned: bool,
) -> Option<Dissent> {
    let holds = [is_abandoned, greatest != negated_least.wrapping_neg(), has_failed != 0];
    Dissent::ALL.into_iter().zip(holds).find_map(|(dissent, holds)| holds.then_some(dissent))
}
