//! Collects CUPTI's records of the kernels, copies and fills that CUDA graphs run.
//!
//! CUPTI traces the whole process and has one client at a time, so recordings take turns. It is never
//! detached: `cuptiFinalize` races with the CUDA calls of other threads.

use std::alloc::Layout;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::driver::sys::{CUcontext, CUgraphExec};
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::driver::{self, Context};
use super::graph::Instance;
use super::libraries::{Version, Wanted, functions};
use crate::base::{Error, Result};

type Callback = extern "C" fn(*mut c_void, c_int, u32, *const c_void);
type Lend = extern "C" fn(&mut *mut u8, &mut usize, &mut usize);
type TakeBack = unsafe extern "C" fn(CUcontext, u32, *mut u8, usize, usize);

functions!(Functions {
    cuptiGetVersion(*mut u32) -> c_int;
    cuptiGetResultString(c_int, *mut *const c_char) -> c_int;
    cuptiSubscribe(*mut *mut c_void, Callback, *mut c_void) -> c_int;
    cuptiUnsubscribe(*mut c_void) -> c_int;
    cuptiGetGraphExecId(CUgraphExec, *mut u32) -> c_int;
    cuptiActivityGetAttribute(c_int, *mut usize, *mut usize) -> c_int;
    cuptiActivitySetAttribute(c_int, *mut usize, *mut usize) -> c_int;
    cuptiActivityRegisterCallbacks(Lend, TakeBack) -> c_int;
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
const BUFFER: Layout = Layout::new::<[u64; 1 << 17]>();

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();
/// Reentrant, so that a recording within a recording is refused by CUPTI instead of hanging.
static TURN: ReentrantMutex<()> = ReentrantMutex::new(());
/// What CUPTI has handed back so far, from whatever thread.
static RECORDS: Mutex<Vec<Record>> = Mutex::new(Vec::new());

/// Calls a CUPTI function, and names it in the error.
macro_rules! cupti {
    ($functions:expr, $function:ident $args:tt) => {
        $functions.check(($functions.$function) $args, stringify!($function))
    };
}

impl Functions {
    fn get(major: u32) -> Result<&'static Self> {
        const WANTED: Wanted =
            Wanted { stem: "libcupti", companion: None, pip: "nvidia-cuda-cupti", conda: "cuda-cupti" };
        if let Some(functions) = FUNCTIONS.get() {
            return Ok(functions);
        }
        let functions = WANTED.open(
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
        let mut width = size_of::<usize>();
        // SAFETY: this attribute is one `size_t`.
        unsafe {
            cupti!(self, cuptiActivityGetAttribute(DEVICE_BUFFER_SIZE, &mut width, &mut bytes))?;
            bytes = DEFAULT.get_or_init(|| bytes).saturating_mul(multiple);
            cupti!(self, cuptiActivitySetAttribute(DEVICE_BUFFER_SIZE, &mut width, &mut bytes))
        }
    }
}

/// Attaches CUPTI with larger buffers. It allocates a device's first buffers as soon as it is attached
/// and the device has a context, so only a call before [`Context::get`] reaches those.
pub(crate) fn scale_trace_buffers(multiple: usize) -> Result<()> {
    let functions = Functions::get(driver::start()?.major)?;
    let _turn = TURN.lock();
    let _alone = driver::enter_watched();
    functions.scale_buffers(multiple)
}

/// The CUDA that a CUPTI belongs to. Before 13, CUPTI counted its own interfaces: 12.3 had number 21.
fn version(number: u32) -> Version {
    match number {
        10_000.. => Version { major: number / 10_000, minor: number / 100 % 100 },
        _ => Version { major: 12, minor: number.saturating_sub(18).min(9) },
    }
}

/// One run of one node of a graph.
#[derive(Clone, Debug)]
pub(super) struct Record {
    /// The [id](Recording::id_of) of the executable graph.
    pub graph: u32,
    /// The node's number in that graph.
    pub node: u32,
    /// Grows with each launch of any graph. In the body of a conditional node it may be zero instead.
    pub correlation: u32,
    /// In nanoseconds. `None` if the node did not run, or the device had no room for its times.
    pub time: Option<Range<u64>>,
    /// The width of the grid, if it is a kernel.
    pub blocks: Option<u32>,
}

impl Record {
    /// Reads a record, unless it is of something other than a graph's node.
    ///
    /// Each CUPTI has its own revision of these structures, but revisions only append. The offsets
    /// are the same in the headers of 12.1, 12.4, 12.9, 13.0 and 13.5.
    ///
    /// # Safety
    /// `raw` points at a whole activity record.
    unsafe fn read(raw: *const u8) -> Option<Self> {
        // SAFETY: every record starts with its kind, which decides the fields that it has.
        unsafe {
            let word = |offset: usize| raw.add(offset).cast::<u32>().read_unaligned();
            let long = |offset: usize| raw.add(offset).cast::<u64>().read_unaligned();
            let (correlation, id, blocks) = match word(0) as c_int {
                CONCURRENT_KERNEL => (word(92), long(144), Some(word(52))),
                MEMCPY | MEMSET => (word(44), long(64), None),
                _ => return None,
            };
            let time = Some(long(16)..long(24)).filter(|time| 0 < time.start && time.start <= time.end);
            (id != 0).then_some(Self { graph: (id >> 32) as u32, node: id as u32, correlation, time, blocks })
        }
    }
}

/// Gives CUPTI an empty buffer. With a null one, it counts the records as dropped.
extern "C" fn lend(buffer: &mut *mut u8, bytes: &mut usize, most_records: &mut usize) {
    // SAFETY: the layout is not empty.
    *buffer = unsafe { std::alloc::alloc(BUFFER) };
    (*bytes, *most_records) = (if buffer.is_null() { 0 } else { BUFFER.size() }, 0);
}

/// # Safety
/// `buffer` comes from [`lend`], its first `filled` bytes are records, and CUPTI is done with it.
unsafe extern "C" fn take_back(_: CUcontext, _: u32, buffer: *mut u8, _: usize, filled: usize) {
    let Some(functions) = FUNCTIONS.get().filter(|_| !buffer.is_null()) else { return };
    let mut records = Vec::new();
    let mut raw = null_mut();
    // SAFETY: by the caller's promise. CUPTI steps from one whole record to the next.
    unsafe {
        while (functions.cuptiActivityGetNextRecord)(buffer, filled, &mut raw) == 0 {
            records.extend(Record::read(raw));
        }
        std::alloc::dealloc(buffer, BUFFER);
    }
    RECORDS.lock().append(&mut records);
}

/// Keeps our other threads out of the driver, and out of captures, which CUPTI could break by allocating.
fn alone(context: &Context) -> Result<impl Sized> {
    Ok((context.exclusive()?, driver::enter_watched()))
}

/// The process's turn with CUPTI. Tracing is on until it is finished or dropped.
pub(super) struct Recording {
    functions: &'static Functions,
    context: &'static Context,
    subscriber: *mut c_void,
    _turn: ReentrantMutexGuard<'static, ()>,
}

impl Recording {
    /// `buffer_multiple` sizes the device buffers that CUPTI allocates meanwhile.
    pub fn start(context: &'static Context, buffer_multiple: usize) -> Result<Self> {
        extern "C" fn ignore(_: *mut c_void, _: c_int, _: u32, _: *const c_void) {}

        let _turn = TURN.lock();
        let functions = Functions::get(context.driver.major)?;
        let mut subscriber = null_mut();
        // We want no callbacks, but subscribing is how CUPTI's clients learn of each other.
        alone(context).and_then(|_alone| {
            // SAFETY: the callback has the header's signature.
            unsafe { cupti!(functions, cuptiSubscribe(&mut subscriber, ignore, null_mut())) }
        })?;
        let recording = Self { functions, context, subscriber, _turn };
        let _alone = alone(context)?;
        functions.scale_buffers(buffer_multiple)?;
        // SAFETY: the callbacks have the header's signatures, and may be called at any time.
        unsafe {
            cupti!(functions, cuptiActivityRegisterCallbacks(lend, take_back))?;
            recording.take()?;
            KINDS.into_iter().try_for_each(|kind| cupti!(functions, cuptiActivityEnable(kind)))?;
        }
        Ok(recording)
    }

    /// The number by which records name an executable graph.
    pub fn id_of(&self, instance: &Instance) -> Result<u32> {
        let _entered = driver::enter();
        let mut id = 0;
        // SAFETY: the instance is alive, and the call writes one integer.
        unsafe { cupti!(self.functions, cuptiGetGraphExecId(instance.raw(), &mut id)).map(|()| id) }
    }

    /// The records of all graphs in the process, and the number that CUPTI says it dropped.
    pub fn finish(self) -> Result<(Vec<Record>, u64)> {
        alone(self.context).and_then(|_alone| self.take())
    }

    fn take(&self) -> Result<(Vec<Record>, u64)> {
        let mut dropped = 0;
        // SAFETY: our callbacks are registered, and the second call writes one integer.
        unsafe {
            // Unless it is forced, a flush keeps back each buffer in which another thread has work pending.
            cupti!(self.functions, cuptiActivityFlushAll(FLUSH_FORCED))?;
            cupti!(self.functions, cuptiActivityGetNumDroppedRecords(null_mut(), 0, &mut dropped))?;
        }
        Ok((std::mem::take(&mut RECORDS.lock()), dropped as u64))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // These calls fail only on a lost device, which traces nothing more.
        let Ok(_alone) = alone(self.context) else { return };
        _ = self.functions.scale_buffers(1);
        // SAFETY: the subscription is ours, and ends here.
        unsafe {
            KINDS.into_iter().for_each(|kind| _ = (self.functions.cuptiActivityDisable)(kind));
            _ = self.take();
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
