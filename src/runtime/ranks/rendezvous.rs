//! Rank 0 hands NCCL's unique id to the other ranks, over TCP.
//!
//! A rank sends [`GREETING`], its job, the number of ranks and its own. Rank 0 answers with the greeting, the number of ranks
//! that it knows of, and the id if the two agree. It does not answer another job. It listens only at the given address, and only until every rank has the id.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use crate::base::{Error, Result};

type UniqueId = [u8; 128];

const GREETING: u64 = u64::from_be_bytes(*b"refrain2");
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long a rank waits before it calls again, if rank 0 is not there yet.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The longest wait for one call. Rank 0 takes one at a time, so a caller that stays silent delays the rest by this.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// Gives `id` to each of the other ranks, or times out.
pub(super) fn hand_out(address: &str, job: u64, id: &UniqueId, count: usize, timeout: Duration) -> Result<()> {
    let failed = |error: io::Error| Error::Backend {
        call: format!("listening for the other ranks at {address}"),
        reason: format!("{error}; MASTER_ADDR has to be rank 0's host, and the port after MASTER_PORT has to be free"),
    };
    let listener = TcpListener::bind(address).map_err(failed)?;
    listener.set_nonblocking(true).map_err(failed)?;
    let start = Instant::now();
    let mut served = HashSet::new();
    while served.len() < count - 1 {
        let patience = time_for_call(start, timeout)?;
        match listener.accept() {
            // A rank whose call fails calls again.
            Ok((caller, _)) => served.extend(answer(caller, job, id, count as u64, patience).ok().flatten()),
            Err(_) => std::thread::sleep(POLL_INTERVAL),
        }
    }
    Ok(())
}

/// The caller's rank, if it is one of this job and has been sent the id.
fn answer(mut caller: TcpStream, job: u64, id: &UniqueId, count: u64, patience: Duration) -> io::Result<Option<u64>> {
    caller.set_nonblocking(false)?;
    caller.set_read_timeout(Some(patience))?;
    let [greeting, their_job, their_count, rank] = read_words(&mut caller)?;
    if [greeting, their_job] != [GREETING, job] {
        return Ok(None);
    }
    let is_ours = their_count == count && (1..count).contains(&rank);
    let header = [GREETING, count].map(u64::to_be_bytes);
    caller.write_all(&[header.as_flattened(), if is_ours { id } else { &[] }].concat())?;
    Ok(is_ours.then_some(rank))
}

/// Calls rank 0 until it gives the id, or times out.
pub(super) fn fetch(address: &str, job: u64, [rank, count]: [usize; 2], timeout: Duration) -> Result<UniqueId> {
    let start = Instant::now();
    let mut last_failure = None;
    loop {
        let patience = time_for_call(start, timeout).map_err(|timed_out| last_failure.take().unwrap_or(timed_out))?;
        // A cluster may publish rank 0's name only once that has started, so a failed lookup is repeated too.
        let hosts = address.to_socket_addrs();
        last_failure = hosts.as_ref().err().map(|error| Error::Backend {
            call: format!("looking up rank 0 at {address}"),
            reason: format!("{error}; MASTER_ADDR has to be rank 0's host"),
        });
        for host in hosts.into_iter().flatten() {
            let answer = TcpStream::connect_timeout(&host, patience)
                .and_then(|stream| ask(stream, job, [rank, count], timeout.saturating_sub(start.elapsed())));
            match answer {
                Ok(id) => return id,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    let reason =
                        "another job listens there; all ranks need the same REFRAIN_JOB, and each job its own port";
                    last_failure = Some(Error::Backend {
                        call: format!("calling rank 0 at {address}"),
                        reason: reason.to_owned(),
                    });
                }
                Err(error) => tracing::debug!(%host, %error, "rank 0 has not answered"),
            }
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// One call. The outer error is worth another call, and the inner one is not.
fn ask(mut stream: TcpStream, job: u64, [rank, count]: [usize; 2], patience: Duration) -> io::Result<Result<UniqueId>> {
    // Rank 0 counts this rank once it has answered, so hanging up early could lose the id for good.
    stream.set_read_timeout(Some(patience))?;
    stream.write_all([GREETING, job, count as u64, rank as u64].map(u64::to_be_bytes).as_flattened())?;
    let [greeting, their_count] = read_words(&mut stream)?;
    if greeting != GREETING {
        return Err(io::Error::other("another program listens there"));
    }
    if their_count != count as u64 {
        let reason = format!("rank 0 is one of {their_count} ranks, and rank {rank} one of {count}");
        return Ok(Err(Error::RankMismatch { reason }));
    }
    let mut id = [0; _];
    stream.read_exact(&mut id).map(|()| Ok(id))
}

fn read_words<const N: usize>(stream: &mut TcpStream) -> io::Result<[u64; N]> {
    let mut words = [[0; 8]; N];
    stream.read_exact(words.as_flattened_mut()).map(|()| words.map(u64::from_be_bytes))
}

fn time_for_call(start: Instant, timeout: Duration) -> Result<Duration> {
    let left = timeout.saturating_sub(start.elapsed());
    if left.is_zero() { Err(Error::timed_out(timeout)) } else { Ok(left.min(CALL_TIMEOUT)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENT: Duration = Duration::from_secs(120);

    fn free_address() -> String {
        TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
    }

    #[test]
    fn every_rank_gets_the_id_whoever_starts_first_and_the_port_can_be_used_again() {
        let address = &free_address();
        for meeting in 0..2 {
            let id = std::array::from_fn(|i| i as u8 + meeting);
            std::thread::scope(|scope| {
                let early = scope.spawn(|| fetch(address, 0, [1, 3], Duration::MAX));
                std::thread::sleep(2 * RETRY_INTERVAL);
                let first = scope.spawn(|| hand_out(address, 0, &id, 3, PATIENT));
                assert_eq!(early.join().unwrap(), Ok(id));
                assert_eq!(fetch(address, 0, [2, 3], PATIENT), Ok(id));
                assert_eq!(first.join().unwrap(), Ok(()));
            });
        }
    }

    #[test]
    fn only_the_jobs_own_ranks_get_the_id_and_each_counts_once() {
        let address = &free_address();
        std::thread::scope(|scope| {
            let first = scope.spawn(|| hand_out(address, 0, &[7; 128], 3, PATIENT));
            let mismatch = fetch(address, 0, [1, 4], PATIENT).unwrap_err();
            assert!(mismatch.to_string().contains("rank 0 is one of 3 ranks, and rank 1 one of 4"), "{mismatch}");
            let mut stranger = TcpStream::connect(address).unwrap();
            stranger.write_all(&[b'?'; 32]).unwrap();
            assert_eq!(stranger.read(&mut [0; 1]).unwrap(), 0);
            let other_job = fetch(address, 1, [2, 3], 10 * RETRY_INTERVAL).unwrap_err();
            assert!(other_job.to_string().contains("another job listens"), "{other_job}");
            let _silent = TcpStream::connect(address).unwrap();
            for rank in [1, 1, 2] {
                assert_eq!(fetch(address, 0, [rank, 3], PATIENT), Ok([7; 128]));
            }
            assert_eq!(first.join().unwrap(), Ok(()));
        });
    }

    #[test]
    fn a_missing_rank_is_a_timeout_and_a_taken_port_is_named() {
        let timeout = Duration::from_millis(50);
        assert_eq!(hand_out(&free_address(), 0, &[0; 128], 2, timeout), Err(Error::timed_out(timeout)));
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let taken = silent.local_addr().unwrap().to_string();
        assert_eq!(fetch(&taken, 0, [1, 2], timeout), Err(Error::timed_out(timeout)));
        let error = hand_out(&taken, 0, &[0; 128], 2, timeout).unwrap_err().to_string();
        assert!(error.contains(&taken) && error.contains("MASTER_PORT"), "{error}");
    }
}
