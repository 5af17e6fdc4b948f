//! Notices a `fork`. The child has neither the parent's CUDA context nor its threads.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::{Error, Result};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// Identifies the process that created an object, by the number of forks so far. Checking it takes no system call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u64);

impl Process {
    pub fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn count() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            static REGISTERED: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only touches an atomic, which is allowed in a forked child.
            REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    pub fn ensure_current(self) -> Result<()> {
        let reason = "the process has forked since the engine was made";
        if self.is_current() { Ok(()) } else { Err(Error::DeviceLost { reason: reason.to_owned() }) }
    }
}
