//! A device's engine, with a journal of what each launch in flight has changed on the host.
//!
//! A call changes host state at once, such as an optimizer's step count. If its launch fails later, the journal takes
//! that back, and the same for all later launches, which the device has discarded.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyList, PyTuple};
use refrain::for_python::{BorrowedStep, Overwritten};
use refrain::{Error, Ranks};

use crate::capture_error;

pyo3::import_exception!(refrain._errors, LaunchError);

/// Settled entries are dropped once there are this many.
const JOURNAL_LENGTH: usize = 8;
/// A wait for a GPU spins this long before it starts to sleep.
const SPIN: Duration = Duration::from_millis(2);

pub struct JournalEntry {
    pub launch: u64,
    pub overwritten: Overwritten,
    /// Tuples of a function and its arguments, to be called from the last to the first.
    pub undo: Py<PyList>,
    /// Owners of the memory that the launch uses.
    pub _owners: [Py<PyAny>; 2],
}

#[pyclass(frozen, module = "refrain._native")]
pub struct Engine {
    pub inner: refrain::Engine,
    journal: Mutex<VecDeque<JournalEntry>>,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, device: &str) -> PyResult<Self> {
        let inner = py.detach(|| refrain::Engine::new(device.parse()?)).map_err(capture_error)?;
        Ok(Self { inner, journal: Mutex::default() })
    }

    #[staticmethod]
    fn new_id() -> PyResult<[u8; 128]> {
        Ranks::new_id().map_err(capture_error)
    }

    #[staticmethod]
    fn among_gpus(
        py: Python<'_>,
        device: &str,
        rank: usize,
        count: usize,
        timeout: f64,
        id: [u8; 128],
    ) -> PyResult<Self> {
        let ranks = Ranks::with_id(id, rank, count).map_err(capture_error)?.timeout(Duration::from_secs_f64(timeout));
        let inner = py.detach(|| refrain::Engine::with_ranks(device.parse()?, ranks));
        Ok(Self { inner: inner.map_err(capture_error)?, journal: Mutex::default() })
    }

    #[staticmethod]
    fn among_cpus(rank: usize, count: usize, timeout: f64, all_gather: Py<PyAny>) -> PyResult<Self> {
        let exchange = move |bytes: &[u8]| {
            let call = |py: Python<'_>| -> PyResult<Vec<u8>> {
                Ok(all_gather.bind(py).call1((PyBytes::new(py, bytes),))?.extract::<PyBackedBytes>()?.to_vec())
            };
            let gathered = Python::try_attach(|py| call(py).map_err(|error| error.to_string()));
            gathered.unwrap_or_else(|| Err("Python has ended".to_owned()))
        };
        let ranks = Ranks::with_all_gather(Box::new(exchange), rank, count).timeout(Duration::from_secs_f64(timeout));
        let inner = refrain::Engine::with_ranks(refrain::Device::cpu(), ranks).map_err(capture_error)?;
        Ok(Self { inner, journal: Mutex::default() })
    }

    fn counters(&self) -> PyResult<(u64, usize)> {
        let (launches, _) = BorrowedStep::first_unsettled(&self.inner).map_err(capture_error)?;
        Ok((launches, self.inner.memory().device))
    }

    pub fn sync(&self, py: Python<'_>) -> PyResult<()> {
        let last = self.journal.lock().back().map_or(0, |entry| entry.launch);
        self.wait_for(py, last, &|| false)?;
        let result = py.detach(|| self.inner.sync()).map_err(|error| self.failure(py, &error));
        self.forget_settled();
        result
    }
}

impl Engine {
    /// Waits until `launch` has ended, or one has failed, or it `is_enough`. It releases the GIL, and obeys signals.
    pub fn wait_for(&self, py: Python<'_>, launch: u64, is_enough: &(dyn Fn() -> bool + Sync)) -> PyResult<()> {
        let is_pending = || {
            !is_enough()
                && BorrowedStep::first_unsettled(&self.inner).is_ok_and(|(first, failed)| first <= launch && !failed)
        };
        if !is_pending() {
            return Ok(());
        }
        let start = Instant::now();
        // On the CPU, spinning would take a core from the launch.
        let spin = if self.inner.device().target() == refrain::Target::Cpu { Duration::ZERO } else { SPIN };
        let wait_a_little = || {
            let until = start.elapsed() + Duration::from_millis(20);
            while is_pending() {
                match start.elapsed() {
                    waited if waited > until => return false,
                    waited if waited < spin => std::hint::spin_loop(),
                    waited => std::thread::sleep((waited / 64).min(Duration::from_millis(1))),
                }
            }
            true
        };
        while !py.detach(wait_a_little) {
            py.check_signals()?;
        }
        Ok(())
    }

    pub fn note(&self, entry: JournalEntry) {
        let mut journal = self.journal.lock();
        journal.push_back(entry);
        if journal.len() >= JOURNAL_LENGTH {
            drop(journal);
            self.forget_settled();
        }
    }

    pub fn forget_settled(&self) {
        let first = BorrowedStep::first_unsettled(&self.inner).map_or(0, |(first, _)| first);
        let mut journal = self.journal.lock();
        let count = journal.partition_point(|entry| entry.launch < first);
        let settled = Vec::from_iter(journal.drain(..count));
        // Dropping an entry may run Python code, which may come here again.
        drop(journal);
        drop(settled);
    }

    /// Takes back what `launch` and all later ones have changed on the host.
    pub fn roll_back(&self, py: Python<'_>, launch: u64) -> PyResult<()> {
        let mut journal = self.journal.lock();
        let count = journal.partition_point(|entry| entry.launch < launch);
        let failed = journal.split_off(count);
        drop(journal);
        for JournalEntry { overwritten, undo, _owners, .. } in failed.into_iter().rev() {
            // SAFETY: `_owners` has kept the host tensors alive.
            unsafe { overwritten.restore() };
            take_back(undo.bind(py))?;
        }
        Ok(())
    }

    /// Rolls back the launch that `error` is about, and returns the exception to raise.
    pub fn failure(&self, py: Python<'_>, error: &Error) -> PyErr {
        let launch = match error {
            Error::Discarded { cause, .. } => return self.failure(py, cause),
            Error::IndexOutOfRange { launch, .. }
            | Error::CapacityExceeded { launch, .. }
            | Error::NotFinite { launch, .. }
            | Error::DivisionByZero { launch, .. }
            | Error::RankFailed { launch, .. }
            | Error::RequirementFailed { launch, .. } => *launch,
            _ => return LaunchError::new_err(error.to_string()),
        };
        let diagnosis = matches!(error, Error::NotFinite { .. }).then(|| py.detach(|| self.inner.diagnose().ok()));
        let message =
            diagnosis.flatten().map_or_else(|| error.to_string(), |diagnosis| format!("{error}; {diagnosis}"));
        self.roll_back(py, launch).err().unwrap_or_else(|| LaunchError::new_err(message))
    }
}

/// Calls each `(function, *args)` of `undo` from the last to the first, and empties it.
pub fn take_back(undo: &Bound<'_, PyList>) -> PyResult<()> {
    for action in undo.iter().rev() {
        let action = action.cast_into::<PyTuple>()?;
        action.get_item(0)?.call1(action.get_slice(1, action.len()))?;
    }
    undo.del_slice(0, usize::MAX)
}
