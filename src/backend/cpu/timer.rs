//! Times launches with the host's clock.

use std::sync::Arc;
use std::time::Instant;

use crate::backend::timing::Log;
use crate::backend::{Timer, Times};
use crate::base::Result;

/// Reads the clock around each launch of one replay.
pub(super) struct Stopwatch {
    origin: Instant,
    pub times: Times,
}

impl Stopwatch {
    pub fn new(launches: usize) -> Self {
        Self { times: vec![None; launches], origin: Instant::now() }
    }

    pub fn time<T>(&mut self, launch: usize, run: impl FnOnce() -> T) -> T {
        let start = self.origin.elapsed().as_nanos() as u64;
        let result = run();
        self.times[launch] = Some(start..self.origin.elapsed().as_nanos() as u64);
        result
    }
}

pub(super) struct CpuTimer(Arc<Log<Times>>);

impl CpuTimer {
    pub fn start(log: Arc<Log<Times>>) -> Self {
        log.open();
        Self(log)
    }
}

impl Timer for CpuTimer {
    fn stop(self: Box<Self>) -> Result<(Vec<Times>, u64)> {
        Ok((self.0.close(), 0))
    }
}

impl Drop for CpuTimer {
    fn drop(&mut self) {
        self.0.close();
    }
}
