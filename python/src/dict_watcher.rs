//! A log of the dicts that have changed, so that a call need not compare the thousands that a large model has.
//!
//! It uses the dict watchers of Python 3.12. They are outside the stable ABI, so they are looked up at run time.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use parking_lot::Mutex;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Whoever falls further behind than this compares all of their dicts.
const LOG_LENGTH: usize = 1024;

type Callback = extern "C" fn(c_int, *mut PyObject, *mut PyObject, *mut PyObject) -> c_int;
type AddWatcher = unsafe extern "C" fn(Callback) -> c_int;
type Watch = unsafe extern "C" fn(c_int, *mut PyObject) -> c_int;

struct Log {
    /// The addresses of the last dicts that have changed.
    dicts: VecDeque<usize>,
    /// How many entries there have ever been, and how many of those someone has read.
    written: u64,
    read: u64,
}

static LOG: Mutex<Log> = Mutex::new(Log { dicts: VecDeque::new(), written: 0, read: 0 });

extern "C" fn note_change(_event: c_int, dict: *mut PyObject, _key: *mut PyObject, _value: *mut PyObject) -> c_int {
    let mut log = LOG.lock();
    // A loop at the top level of a script changes its globals again and again.
    if log.written == log.read || log.dicts.back() != Some(&dict.addr()) {
        if log.dicts.len() == LOG_LENGTH {
            log.dicts.pop_front();
        }
        log.dicts.push_back(dict.addr());
        log.written += 1;
    }
    0
}

fn watcher(py: Python<'_>) -> Option<(c_int, Watch)> {
    static WATCHER: OnceLock<Option<(c_int, Watch)>> = OnceLock::new();
    *WATCHER.get_or_init(|| {
        let version = py.version_info();
        // That release does not report a change to the attributes of an object.
        if (version.minor, version.patch) == (13, 0) {
            return None;
        }
        // SAFETY: these are the signatures of Python's `dictobject.h`, and the thread is attached.
        unsafe {
            let [add, watch] =
                [c"PyDict_AddWatcher", c"PyDict_Watch"].map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
            let id = transmute::<*mut c_void, Option<AddWatcher>>(add)?(note_change);
            // Python has room for only a few watchers.
            drop(PyErr::take(py));
            Some((id, transmute::<*mut c_void, Option<Watch>>(watch)?)).filter(|_| id >= 0)
        }
    })
}

pub fn watch(dict: &Bound<'_, PyDict>) {
    if let Some((id, watch)) = watcher(dict.py()) {
        // SAFETY: the thread is attached. It cannot fail for a dict and a watcher that exists.
        unsafe { watch(id, dict.as_ptr()) };
    }
}

/// The present position in the log, and the watched dicts that have changed since `position`, if that is known.
pub fn changed_since(py: Python<'_>, position: Option<u64>) -> (u64, Option<Vec<usize>>) {
    let position = position.filter(|_| watcher(py).is_some());
    let mut log = LOG.lock();
    log.read = log.written;
    let first = position.and_then(|position| log.dicts.len().checked_sub((log.written - position) as usize));
    (log.written, first.map(|first| log.dicts.range(first..).copied().collect()))
}
