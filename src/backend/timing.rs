//! The interface for timing the launches of a plan.

use std::ops::Range;

use parking_lot::Mutex;

use crate::base::Result;

/// For each launch of a plan, its start and end in nanoseconds from an arbitrary origin, if they are known.
pub(crate) type Times = Vec<Option<Range<u64>>>;

/// Times the replays of one program. Dropping it turns timing off.
pub(crate) trait Timer {
    /// The times of each replay since the timer was started, and the number of records that were
    /// lost. Those replays must have finished.
    fn stop(self: Box<Self>) -> Result<(Vec<Times>, u64)>;
}

/// One entry for each replay of a program, kept only while a timer runs.
pub(super) struct Log<T>(Mutex<Option<Vec<T>>>);

impl<T> Log<T> {
    pub fn closed() -> Self {
        Self(Mutex::new(None))
    }

    pub fn open(&self) {
        *self.0.lock() = Some(Vec::new());
    }

    pub fn is_open(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn add(&self, entry: impl FnOnce() -> T) {
        if let Some(entries) = &mut *self.0.lock() {
            entries.push(entry());
        }
    }

    pub fn close(&self) -> Vec<T> {
        self.0.lock().take().unwrap_or_default()
    }
}
