//! Runs a test as several ranks: as threads on the CPU, and as processes over NCCL on a GPU.

use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use refrain::{Device, Engine, Ranks, Sharding, Target};

/// Only a fault makes a rank wait this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// Makes a rank's next engine. All ranks call it equally often.
pub type Join<'a> = &'a dyn Fn() -> Engine;

fn join(ranks: Ranks) -> Engine {
    Engine::with_ranks(ranks.device().unwrap(), ranks.timeout(PATIENCE)).unwrap()
}

/// Ends a rank as a crash would, if it is a process. A thread only stops answering.
#[allow(dead_code, reason = "the oracles have no use for it")]
pub fn die(engine: &Engine) {
    if engine.device().target() != Target::Cpu {
        // SAFETY: it only ends this process.
        unsafe { libc::raise(libc::SIGKILL) };
    }
}

/// If this rank is a process, the threads that it starts from now on share one core with this one.
#[allow(dead_code, reason = "the oracles have no use for it")]
pub fn keep_to_one_core() {
    if Ranks::from_env().unwrap().count() > 1 {
        // SAFETY: zeros are the empty set, and the size is that of the set.
        unsafe {
            let mut cores: libc::cpu_set_t = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
        }
    }
}

/// Runs `body` on each of `count` ranks. Under a launcher, this process is one of them.
pub fn run_ranks(count: usize, body: impl Fn(Join) + Sync) {
    run_sharded_ranks(count, |join| body(&|| join(Sharding::None)));
}

/// The same, with a kind of sharding for each engine.
pub fn run_sharded_ranks(count: usize, body: impl Fn(&dyn Fn(Sharding) -> Engine) + Sync) {
    if Ranks::from_env().unwrap().count() > 1 {
        return body(&|sharding| join(Ranks::from_env().unwrap().sharding(sharding)));
    }
    if Device::best().unwrap().target() != Target::Cpu {
        return in_processes(count);
    }
    let meetings = std::sync::Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for rank in 0..count {
            let body = &body;
            let meetings = &meetings;
            let joined = std::cell::Cell::new(0);
            scope.spawn(move || {
                body(&|sharding| {
                    let mut meetings = meetings.lock().unwrap();
                    let number = joined.replace(joined.get() + 1);
                    if meetings.len() == number {
                        meetings.push(Ranks::threads(count).unwrap());
                    }
                    join(meetings[number][rank].clone().sharding(sharding))
                })
            });
        }
    });
}

/// One that the system would not give to another test before the ranks listen there: its port is below the ephemeral ones.
fn free_address() -> SocketAddr {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || 20_000 + (std::process::id() * 64 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 10_000;
    let mut addresses = std::iter::repeat_with(next).map(|port| SocketAddr::from(([127, 0, 0, 1], port as u16)));
    addresses.find(|address| TcpListener::bind(address).is_ok()).unwrap()
}

/// Starts `count` ranks of a command. NCCL lets them share a GPU if it takes them for different hosts. They listen on loopback only.
pub fn start_ranks(count: usize, command: impl Fn() -> Command) -> Vec<Child> {
    let address = free_address();
    let start = |rank: usize| {
        let mut command = command();
        command.stdout(Stdio::piped()).env("WORLD_SIZE", count.to_string()).env("RANK", rank.to_string());
        // Both ways to meet are tested.
        if count == 2 {
            command.env("MASTER_ADDR", address.ip().to_string()).env("MASTER_PORT", (address.port() - 1).to_string());
        } else {
            command.env("NCCL_COMM_ID", address.to_string());
        }
        command
            .env("NCCL_HOSTID", format!("rank{rank}"))
            .envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
        command.env("NCCL_RAS_ENABLE", "0").spawn().unwrap()
    };
    (0..count).map(start).collect()
}

fn in_processes(count: usize) {
    let test = std::thread::current().name().unwrap().to_owned();
    let ranks = start_ranks(count, || {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &test, "--nocapture"]);
        command
    });
    let outputs = Vec::from_iter(ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()));
    for (rank, output) in outputs.iter().enumerate() {
        let text = String::from_utf8_lossy(&output.stdout);
        let was_killed =
            rank > 0 && std::os::unix::process::ExitStatusExt::signal(&output.status) == Some(libc::SIGKILL);
        assert!(
            (was_killed && test.contains("dies")) || (output.status.success() && text.contains("1 passed")),
            "rank {rank}: {text}"
        );
    }
}
