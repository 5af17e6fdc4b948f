//! The report of a fatal signal.
//!
//! It comes in two parts. The first is safe in any handler, and runs on the thread's spare stack, so it survives an overflow.
//! The second prints the stack, which needs much of it, and memory and locks too. If that faults or hangs, the process still
//! dies of the first signal.

use std::backtrace::Backtrace;
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::fmt::{self, Write};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use parking_lot::Mutex;

const FATAL: [(c_int, &str); 6] = [
    (libc::SIGSEGV, "SIGSEGV (an invalid access to memory)"),
    (libc::SIGILL, "SIGILL (an illegal instruction)"),
    (libc::SIGFPE, "SIGFPE (an arithmetic fault)"),
    (libc::SIGABRT, "SIGABRT (an abort)"),
    (libc::SIGBUS, "SIGBUS (an access to memory that is not there)"),
    (libc::SIGTERM, "SIGTERM (a request to end)"),
];
/// As many as a step has in flight.
const KEPT_LAUNCHES: usize = 4;
const PATIENCE_SECONDS: u32 = 10;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

static IS_ON: AtomicBool = AtomicBool::new(false);
/// The label and the number of each, newest first.
static LAUNCHES: Mutex<VecDeque<(Arc<str>, u64)>> = Mutex::new(VecDeque::new());
/// The thread that reports, and its signal.
static REPORTER: AtomicI32 = AtomicI32::new(0);
static SIGNAL: AtomicI32 = AtomicI32::new(0);
static IS_TRACING: AtomicBool = AtomicBool::new(false);

pub(crate) fn set_reporting(is_on: bool) {
    static REPLACED: Mutex<Option<[libc::sigaction; FATAL.len()]>> = Mutex::new(None);
    let mut replaced = REPLACED.lock();
    if is_on {
        replaced.get_or_insert_with(|| FATAL.map(|(signal, _)| install(signal, first_part, libc::SA_ONSTACK)));
    } else {
        for ((signal, _), old) in FATAL.into_iter().zip(replaced.take().iter().flatten()) {
            // SAFETY: the system gave us this action for this signal.
            unsafe { libc::sigaction(signal, old, null_mut()) };
        }
        LAUNCHES.lock().clear();
    }
    IS_ON.store(is_on, Ordering::Relaxed);
}

/// Notes that a launch is about to be queued.
pub(crate) fn note_launch(label: &Arc<str>, number: u64) {
    if IS_ON.load(Ordering::Relaxed) {
        let mut launches = LAUNCHES.lock();
        launches.truncate(KEPT_LAUNCHES - 1);
        launches.push_front((label.clone(), number));
    }
}

/// Returns the action that it replaces.
fn install(signal: c_int, handler: Handler, flags: c_int) -> libc::sigaction {
    // SAFETY: zeros are an action with an empty mask, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let (mut new, mut old): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        (new.sa_sigaction, new.sa_flags) = (handler as usize, flags | libc::SA_SIGINFO);
        libc::sigaction(signal, &new, &mut old);
        old
    }
}

/// Standard error, with no lock and no buffer.
struct Raw;

impl Write for Raw {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            // SAFETY: the bytes are valid for the call.
            let written = unsafe { libc::write(libc::STDERR_FILENO, rest.as_ptr().cast(), rest.len()) };
            rest = &rest[usize::try_from(written).ok().filter(|&written| written > 0).ok_or(fmt::Error)?..];
        }
        Ok(())
    }
}

/// Seconds since 1970, which print as a date. The C library's way to one takes a lock.
struct Utc(u64);

impl fmt::Display for Utc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut days = self.0 / 86_400;
        let seconds = self.0 % 86_400;
        let mut year = 1970_u64;
        let mut month = 0;
        loop {
            let is_leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
            let length = [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
            let Some(rest) = days.checked_sub(length) else { break };
            (days, year, month) = (rest, year + u64::from(month == 11), (month + 1) % 12);
        }
        let hour = seconds / 3600;
        let minute = seconds / 60 % 60;
        let second = seconds % 60;
        write!(f, "{year}-{:02}-{:02} {hour:02}:{minute:02}:{second:02} UTC", month + 1, days + 1)
    }
}

/// Goes on only in the thread that reports. Any other waits for the end.
fn claim(signal: c_int) -> c_int {
    // SAFETY: neither call touches memory.
    unsafe {
        let thread = libc::gettid();
        match REPORTER.compare_exchange(0, thread, Ordering::SeqCst, Ordering::SeqCst) {
            Ok(_) => SIGNAL.store(signal, Ordering::SeqCst),
            Err(reporter) if reporter == thread => {}
            Err(_) => loop {
                libc::pause();
            },
        }
        thread
    }
}

extern "C" fn first_part(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let is_again = REPORTER.load(Ordering::SeqCst) != 0;
    let thread = claim(signal);
    if is_again {
        die();
    }
    install(libc::SIGALRM, give_up, libc::SA_ONSTACK);
    // A reader of stderr that has gone must not change the signal either.
    install(libc::SIGPIPE, give_up, libc::SA_ONSTACK);
    let mut name = [0_u8; 16];
    // SAFETY: all of these calls are allowed in a handler, the system has filled `info`, and a thread's name has 16 bytes.
    unsafe {
        libc::alarm(PATIENCE_SECONDS);
        libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
        let meaning = FATAL.iter().find(|(own, _)| *own == signal).map_or("", |(_, meaning)| meaning);
        _ = write!(Raw, "\nrefrain: fatal signal {meaning}");
        _ = match (*info).si_code {
            ..=0 => writeln!(Raw, ", sent by process {}", (*info).si_pid()),
            _ => writeln!(Raw, ", at address {:?}", (*info).si_addr()),
        };
        let name = name.split(|&byte| byte == 0).next().and_then(|name| str::from_utf8(name).ok()).unwrap_or_default();
        _ = writeln!(Raw, "  time: {}", Utc(libc::time(null_mut()) as u64));
        _ = writeln!(Raw, "  thread: {thread} {name:?}, of process {}", libc::getpid());
    }
    // The lock is never given back, since that may have to wake a thread.
    _ = match LAUNCHES.try_lock().map(parking_lot::MutexGuard::leak) {
        Some(all) if all.is_empty() => writeln!(Raw, "  no step has been replayed"),
        Some(all) => all.iter().try_for_each(|(label, number)| writeln!(Raw, "  launch {number}: {label}")),
        None => writeln!(Raw, "  a launch is being queued"),
    };
    _ = writeln!(Raw, "  stack (none follows if it has overflowed):");
    install(signal, second_part, 0);
    // SAFETY: it is allowed in a handler. The signal stays blocked until this one returns.
    unsafe { libc::raise(signal) };
}

extern "C" fn second_part(signal: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    claim(signal);
    if !IS_TRACING.swap(true, Ordering::SeqCst) {
        _ = writeln!(Raw, "{}", Backtrace::force_capture());
    }
    die();
}

extern "C" fn give_up(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    die();
}

fn die() -> ! {
    let signal = SIGNAL.load(Ordering::SeqCst);
    // SAFETY: all of these calls are allowed in a handler, and zeros are an empty set.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, null_mut());
        libc::raise(signal);
        // The first process of a container is deaf to its own signals.
        libc::_exit(128 + signal)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn dates_follow_the_leap_years() {
        let dates = [0, 951_868_799, 951_868_800, 4_107_542_400].map(|seconds| super::Utc(seconds).to_string());
        let expected = ["1970-01-01 00:00:00", "2000-02-29 23:59:59", "2000-03-01 00:00:00", "2100-03-01 00:00:00"];
        assert_eq!(dates, expected.map(|date| format!("{date} UTC")));
    }
}
