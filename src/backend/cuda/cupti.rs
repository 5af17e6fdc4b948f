//! Collects CUPTI's records of the kernels, copies and fills that CUDA graphs run.
//!
//! CUPTI traces the whole process and has one client at a time, so only one session runs at a time. CUPTI is never
//! detached: `cuptiFinalize` races with the CUDA calls of other threads.

use std::alloc::Layout;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::driver::sys::{CUcontext, CUgraphExec};
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::driver::{self, CudaContext};
use super::graph::GraphExec;
use super::libraries::{LibrarySpec, Version, functions};
use crate::base::{Error, Result};

type SubscriberCallback = extern "C" fn(*mut c_void, c_int, u32, *const c_void);
type BufferRequestedFn = extern "C" fn(&mut *mut u8, &mut usize, &mut usize);
type BufferCompletedFn = unsafe extern "C" fn(CUcontext, u32, *mut u8, usize, usize);

functions!(CuptiFunctions {
    cuptiGetVersion(*mut u32) -> c_int;
    cuptiGetResultString(c_int, *mut *const c_char) -> c_int;
    cuptiSubscribe(*mut *mut c_void, SubscriberCallback, *mut c_void) -> c_int;
    cuptiUnsubscribe(*mut c_void) -> c_int;
    cuptiGetGraphExecId(CUgraphExec, *mut u32) -> c_int;
    cuptiActivityGetAttribute(c_int, *mut usize, *mut usize) -> c_int;
    cuptiActivitySetAttribute(c_int, *mut usize, *mut usize) -> c_int;
    cuptiActivityRegisterCallbacks(BufferRequestedFn, BufferCompletedFn) -> c_int;
    cuptiActivityEnable(c_int) -> c_int;
    cuptiActivityDisable(c_int) -> c_int;
    cuptiActivityFlushAll(u32) -> c_int;
    cuptiActivityGetNextRecord(*mut u8, usize, *mut *mut u8) -> c_int;
    cuptiActivityGetNumDroppedRecords(CUcontext, u32, *mut usize) -> c_int;
});

const MEMCPY: c_int = 1;
const MEMSET: c_int = 2;
const CONCURRENT_KERNEL: c_int = 10;
const KINDS: [c_int; 3] = [CONCURRENT_KERNEL, MEMCPY, MEMSET];
const DEVICE_BUFFER_SIZE: c_int = 0;
const FLUSH_FORCED: u32 = 1;
const MULTIPLE_SUBSCRIBERS: c_int = 39;

/// A host buffer for records, which CUPTI wants aligned to 8.
const BUFFER_LAYOUT: Layout = Layout::new::<[u64; 1 << 17]>();

static FUNCTIONS: OnceLock<CuptiFunctions> = OnceLock::new();
/// Reentrant, so that CUPTI refuses a nested session, which would otherwise deadlock.
static SESSION_LOCK: ReentrantMutex<()> = ReentrantMutex::new(());
/// The records that CUPTI has delivered so far, on any thread.
static RECORDS: Mutex<Vec<ActivityRecord>> = Mutex::new(Vec::new());

/// Calls a CUPTI function, and names it in the error.
macro_rules! cupti {
    ($functions:expr, $function:ident $args:tt) => {
        $functions.check(($functions.$function) $args, stringify!($function))
    };
}

impl CuptiFunctions {
    fn get(major: u32) -> Result<&'static Self> {
        const SPEC: LibrarySpec =
            LibrarySpec { stem: "libcupti", companion: None, pip: "nvidia-cuda-cupti", conda: "cuda-cupti" };
        if let Some(functions) = FUNCTIONS.get() {
            return Ok(functions);
        }
        let functions = SPEC.open(
            major,
            |name| std::env::var_os(name),
            |library| {
                let functions = Self::load(library)?;
                let mut number = 0;
                // SAFETY: it writes one integer.
                unsafe { (functions.cuptiGetVersion)(&mut number) };
                Ok((functions, version(number)))
            },
        )?;
        Ok(FUNCTIONS.get_or_init(|| functions))
    }

    fn check(&self, status: c_int, call: &str) -> Result<()> {
        let reason = match status {
            0 => return Ok(()),
            MULTIPLE_SUBSCRIBERS => {
                "another profiler or debugger holds CUPTI, which serves one at a time; run without it".to_owned()
            }
            _ => {
                let mut text = null();
                // SAFETY: it writes one pointer, to a string that lives as long as the library.
                let text = unsafe {
                    (self.cuptiGetResultString)(status, &mut text);
                    if text.is_null() { c"unknown" } else { CStr::from_ptr(text) }
                };
                format!("{} (status {status})", text.to_string_lossy())
            }
        };
        Err(Error::Backend { call: call.to_owned(), reason })
    }

    /// Sizes the device buffers that CUPTI allocates from now on.
    fn scale_buffers(&self, multiple: usize) -> Result<()> {
        static DEFAULT: OnceLock<usize> = OnceLock::new();
        let mut bytes = 0;
        let mut attribute_size = size_of::<usize>();
        // SAFETY: this attribute is one `size_t`.
        unsafe {
            cupti!(self, cuptiActivityGetAttribute(DEVICE_BUFFER_SIZE, &mut attribute_size, &mut bytes))?;
            bytes = DEFAULT.get_or_init(|| bytes).saturating_mul(multiple);
            cupti!(self, cuptiActivitySetAttribute(DEVICE_BUFFER_SIZE, &mut attribute_size, &mut bytes))
        }
    }
}

/// Attaches CUPTI with larger buffers. CUPTI allocates a device's first buffers as soon as it is attached and the
/// device has a context, so only a call before [`CudaContext::get`] affects those.
pub(crate) fn scale_trace_buffers(multiple: usize) -> Result<()> {
    let functions = CuptiFunctions::get(driver::start()?.major)?;
    let _session_lock = SESSION_LOCK.lock();
    let _exclusive = driver::enter_attaching_cupti();
    functions.scale_buffers(multiple)
}

/// The CUDA version for a CUPTI version. Before CUDA 13, CUPTI reported its own API version: 21 for CUDA 12.3.
fn version(number: u32) -> Version {
    match number {
        10_000.. => Version { major: number / 10_000, minor: number / 100 % 100 },
        _ => Version { major: 12, minor: number.saturating_sub(18).min(9) },
    }
}

/// One run of one node of a graph.
#[derive(Clone, Debug)]
pub(super) struct ActivityRecord {
    /// The [id](CuptiSession::graph_id) of the executable graph.
    pub graph: u32,
    /// The node's number in that graph.
    pub node: u32,
    /// The correlation id, which grows with each launch of any graph. In the body of a conditional node it may be zero.
    pub correlation: u32,
    /// In nanoseconds. `None` if the node did not run, or the device had no room for its times.
    pub time: Option<Range<u64>>,
    /// The width of the grid, if it is a kernel.
    pub blocks: Option<u32>,
}

impl ActivityRecord {
    /// Reads a record, unless it is of something other than a graph's node.
    ///
    /// Each CUPTI release has its own revision of these structures, but revisions only append fields. The offsets are
    /// the same in the headers of 12.1, 12.4, 12.9, 13.0 and 13.5.
    ///
    /// # Safety
    /// `raw` points at a whole activity record.
    unsafe fn read(raw: *const u8) -> Option<Self> {
        // SAFETY: every record starts with its kind, which decides the fields that it has.
        unsafe {
            let read_u32 = |offset: usize| raw.add(offset).cast::<u32>().read_unaligned();
            let read_u64 = |offset: usize| raw.add(offset).cast::<u64>().read_unaligned();
            let (correlation, id, blocks) = match read_u32(0) as c_int {
                CONCURRENT_KERNEL => (read_u32(92), read_u64(144), Some(read_u32(52))),
                MEMCPY | MEMSET => (read_u32(44), read_u64(64), None),
                _ => return None,
            };
            let time = Some(read_u64(16)..read_u64(24)).filter(|time| 0 < time.start && time.start <= time.end);
            (id != 0).then_some(Self { graph: (id >> 32) as u32, node: id as u32, correlation, time, blocks })
        }
    }
}

/// Gives CUPTI an empty buffer. If the allocation fails, CUPTI counts the records as dropped.
extern "C" fn buffer_requested(buffer: &mut *mut u8, bytes: &mut usize, max_records: &mut usize) {
    // SAFETY: the layout is not empty.
    *buffer = unsafe { std::alloc::alloc(BUFFER_LAYOUT) };
    *bytes = if buffer.is_null() { 0 } else { BUFFER_LAYOUT.size() };
    *max_records = 0;
}

/// # Safety
/// `buffer` comes from [`buffer_requested`], its first `filled` bytes are records, and CUPTI is done with it.
unsafe extern "C" fn buffer_completed(_: CUcontext, _: u32, buffer: *mut u8, _: usize, filled: usize) {
    let Some(functions) = FUNCTIONS.get().filter(|_| !buffer.is_null()) else { return };
    let mut records = Vec::new();
    let mut raw = null_mut();
    // SAFETY: by the caller's promise. CUPTI steps from one whole record to the next.
    unsafe {
        while (functions.cuptiActivityGetNextRecord)(buffer, filled, &mut raw) == 0 {
            records.extend(ActivityRecord::read(raw));
        }
        std::alloc::dealloc(buffer, BUFFER_LAYOUT);
    }
    RECORDS.lock().append(&mut records);
}

/// Keeps our other threads from calling the driver or capturing a stream. CUPTI may allocate, which would break a
/// capture.
fn exclusive_access(context: &CudaContext) -> Result<impl Sized> {
    Ok((context.exclusive()?, driver::enter_attaching_cupti()))
}

/// Exclusive use of CUPTI. Tracing is on until the session is finished or dropped.
pub(super) struct CuptiSession {
    functions: &'static CuptiFunctions,
    context: &'static CudaContext,
    subscriber: *mut c_void,
    _session_lock: ReentrantMutexGuard<'static, ()>,
}

impl CuptiSession {
    /// `buffer_multiple` sizes the device buffers that CUPTI allocates meanwhile.
    pub fn start(context: &'static CudaContext, buffer_multiple: usize) -> Result<Self> {
        extern "C" fn ignore(_: *mut c_void, _: c_int, _: u32, _: *const c_void) {}

        let _session_lock = SESSION_LOCK.lock();
        let functions = CuptiFunctions::get(context.driver.major)?;
        let mut subscriber = null_mut();
        // We want no callbacks, but subscribing is how CUPTI's clients learn of each other.
        exclusive_access(context).and_then(|_exclusive| {
            // SAFETY: the callback has the header's signature.
            unsafe { cupti!(functions, cuptiSubscribe(&mut subscriber, ignore, null_mut())) }
        })?;
        let session = Self { functions, context, subscriber, _session_lock };
        let _exclusive = exclusive_access(context)?;
        functions.scale_buffers(buffer_multiple)?;
        // SAFETY: the callbacks have the header's signatures, and may be called at any time.
        unsafe {
            cupti!(functions, cuptiActivityRegisterCallbacks(buffer_requested, buffer_completed))?;
            session.flush()?;
            KINDS.into_iter().try_for_each(|kind| cupti!(functions, cuptiActivityEnable(kind)))?;
        }
        Ok(session)
    }

    /// The number by which records name an executable graph.
    pub fn graph_id(&self, instance: &GraphExec) -> Result<u32> {
        let _entered = driver::enter();
        let mut id = 0;
        // SAFETY: the instance is alive, and the call writes one integer.
        unsafe { cupti!(self.functions, cuptiGetGraphExecId(instance.raw(), &mut id)).map(|()| id) }
    }

    /// The records of all graphs in the process, and the number that CUPTI says it dropped.
    pub fn finish(self) -> Result<(Vec<ActivityRecord>, u64)> {
        exclusive_access(self.context).and_then(|_exclusive| self.flush())
    }

    fn flush(&self) -> Result<(Vec<ActivityRecord>, u64)> {
        let mut dropped = 0;
        // SAFETY: our callbacks are registered, and the second call writes one integer.
        unsafe {
            // An unforced flush would hold back each buffer in which another thread has work pending.
            cupti!(self.functions, cuptiActivityFlushAll(FLUSH_FORCED))?;
            cupti!(self.functions, cuptiActivityGetNumDroppedRecords(null_mut(), 0, &mut dropped))?;
        }
        Ok((std::mem::take(&mut RECORDS.lock()), dropped as u64))
    }
}

impl Drop for CuptiSession {
    fn drop(&mut self) {
        // These calls fail only on a lost device, which traces nothing more.
        let Ok(_exclusive) = exclusive_access(self.context) else { return };
        _ = self.functions.scale_buffers(1);
        // SAFETY: the subscription is ours, and ends here.
        unsafe {
            KINDS.into_iter().for_each(|kind| _ = (self.functions.cuptiActivityDisable)(kind));
            _ = self.flush();
            (self.functions.cuptiUnsubscribe)(self.subscriber);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_numbering_cupti_give_its_cuda() {
        let versions = [21, 22, 26, 28, 130_001, 130_501].map(|number| version(number).to_string());
        assert_eq!(versions, ["12.3", "12.4", "12.8", "12.9", "13.0", "13.5"]);
    }
}
