//! The report of a fatal signal.
//!
//! Two handlers run in turn. [`print_summary`] is async-signal-safe, and runs on the alternate signal stack, so it
//! survives a stack overflow. [`print_backtrace`] needs a lot of stack, and allocates and takes locks. If it faults or
//! hangs, the process still dies of the original signal.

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
/// As many as a step can have in flight.
const MAX_RECENT_LAUNCHES: usize = 4;
const REPORT_TIMEOUT_SECONDS: u32 = 10;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

static IS_ON: AtomicBool = AtomicBool::new(false);
/// The step's label and the launch's number, newest first.
static RECENT_LAUNCHES: Mutex<VecDeque<(Arc<str>, u64)>> = Mutex::new(VecDeque::new());
/// The id of the thread that writes the report, and the signal that it received.
static REPORTER: AtomicI32 = AtomicI32::new(0);
static SIGNAL: AtomicI32 = AtomicI32::new(0);
static BACKTRACE_STARTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn set_reporting(is_on: bool) {
    static PREVIOUS_ACTIONS: Mutex<Option<[libc::sigaction; FATAL.len()]>> = Mutex::new(None);
    let mut previous = PREVIOUS_ACTIONS.lock();
    if is_on {
        previous.get_or_insert_with(|| FATAL.map(|(signal, _)| install(signal, print_summary, libc::SA_ONSTACK)));
    } else {
        for ((signal, _), old) in FATAL.into_iter().zip(previous.take().iter().flatten()) {
            // SAFETY: the system gave us this action for this signal.
            unsafe { libc::sigaction(signal, old, null_mut()) };
        }
        RECENT_LAUNCHES.lock().clear();
    }
    IS_ON.store(is_on, Ordering::Relaxed);
}

/// Notes that a launch is about to be queued.
pub(crate) fn note_launch(label: &Arc<str>, number: u64) {
    if IS_ON.load(Ordering::Relaxed) {
        let mut launches = RECENT_LAUNCHES.lock();
        launches.truncate(MAX_RECENT_LAUNCHES - 1);
        launches.push_front((label.clone(), number));
    }
}

/// Installs `handler`, and returns the previous action.
fn install(signal: c_int, handler: Handler, flags: c_int) -> libc::sigaction {
    // SAFETY: zeros are an action with an empty mask, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut new: libc::sigaction = std::mem::zeroed();
        let mut old: libc::sigaction = std::mem::zeroed();
        new.sa_sigaction = handler as usize;
        new.sa_flags = flags | libc::SA_SIGINFO;
        libc::sigaction(signal, &new, &mut old);
        old
    }
}

/// Standard error, with no lock and no buffer.
struct RawStderr;

impl Write for RawStderr {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let mut unwritten = text.as_bytes();
        while !unwritten.is_empty() {
            // SAFETY: the bytes are valid for the call.
            let written = unsafe { libc::write(libc::STDERR_FILENO, unwritten.as_ptr().cast(), unwritten.len()) };
            unwritten = &unwritten[usize::try_from(written).ok().filter(|&written| written > 0).ok_or(fmt::Error)?..];
        }
        Ok(())
    }
}

/// Seconds since 1970, which print as a date. The C library's date functions take a lock, which a handler must not.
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
            let Some(days_left) = days.checked_sub(length) else { break };
            days = days_left;
            year += u64::from(month == 11);
            month = (month + 1) % 12;
        }
        let hour = seconds / 3600;
        let minute = seconds / 60 % 60;
        let second = seconds % 60;
        write!(f, "{year}-{:02}-{:02} {hour:02}:{minute:02}:{second:02} UTC", month + 1, days + 1)
    }
}

/// Makes the first caller the reporting thread, and returns its id. Any other thread blocks here until the process
/// dies.
fn become_reporter(signal: c_int) -> c_int {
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

extern "C" fn print_summary(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let is_reentered = REPORTER.load(Ordering::SeqCst) != 0;
    let thread = become_reporter(signal);
    if is_reentered {
        die();
    }
    install(libc::SIGALRM, give_up, libc::SA_ONSTACK);
    // A closed stderr pipe must not change which signal kills the process.
    install(libc::SIGPIPE, give_up, libc::SA_ONSTACK);
    let mut name = [0_u8; 16];
    // SAFETY: all of these calls are async-signal-safe, the system has filled `info`, and a thread's name has 16 bytes.
    unsafe {
        libc::alarm(REPORT_TIMEOUT_SECONDS);
        libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
        let meaning = FATAL.iter().find(|(fatal, _)| *fatal == signal).map_or("", |(_, meaning)| meaning);
        _ = write!(RawStderr, "\nrefrain: fatal signal {meaning}");
        _ = match (*info).si_code {
            ..=0 => writeln!(RawStderr, ", sent by process {}", (*info).si_pid()),
            _ => writeln!(RawStderr, ", at address {:?}", (*info).si_addr()),
        };
        let name = name.split(|&byte| byte == 0).next().and_then(|name| str::from_utf8(name).ok()).unwrap_or_default();
        _ = writeln!(RawStderr, "  time: {}", Utc(libc::time(null_mut()) as u64));
        _ = writeln!(RawStderr, "  thread: {thread} {name:?}, of process {}", libc::getpid());
    }
    // The lock is never released, since releasing it may have to wake a thread.
    _ = match RECENT_LAUNCHES.try_lock().map(parking_lot::MutexGuard::leak) {
        Some(launches) if launches.is_empty() => writeln!(RawStderr, "  no step has been replayed"),
        Some(launches) => {
            launches.iter().try_for_each(|(label, number)| writeln!(RawStderr, "  launch {number}: {label}"))
        }
        None => writeln!(RawStderr, "  a launch is being queued"),
    };
    _ = writeln!(RawStderr, "  stack (none follows if it has overflowed):");
    install(signal, print_backtrace, 0);
    // SAFETY: `raise` is async-signal-safe. The signal stays blocked until this handler returns.
    unsafe { libc::raise(signal) };
}

extern "C" fn print_backtrace(signal: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    become_reporter(signal);
    if !BACKTRACE_STARTED.swap(true, Ordering::SeqCst) {
        _ = writeln!(RawStderr, "{}", Backtrace::force_capture());
    }
    die();
}

extern "C" fn give_up(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    die();
}

fn die() -> ! {
    let signal = SIGNAL.load(Ordering::SeqCst);
    // SAFETY: all of these calls are async-signal-safe, and zeros are an empty set.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, null_mut());
        libc::raise(signal);
        // PID 1 in a container ignores the signals that it raises itself.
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
