//! Finds the driver and its devices, and turns its status codes into errors.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cudarc::driver::{DriverError, sys};
use parking_lot::{Mutex, MutexGuard, RwLock};

use super::libraries::Version;
use crate::backend::fork::Process;
use crate::base::{Error, Result};
use crate::compile::GpuSpec;

/// The first driver that can capture a library's call into an existing graph, and has conditional nodes.
const MIN_DRIVER: Version = Version { major: 12, minor: 3 };
const REQUIRED_SYMBOLS: [&str; 6] = [
    "cuStreamBeginCaptureToGraph",
    "cuStreamGetCaptureInfo_v3",
    "cuGraphConditionalHandleCreate",
    "cuGraphAddNode_v2",
    "cuGraphNodeGetDependencies_v2",
    "cuGraphNodeGetDependentNodes_v2",
];
/// Generated kernels spin on a lock within a warp, and take more than 4 KiB of arguments. Both need `sm_70`.
const MIN_CAPABILITY: u32 = 70;

/// Whether CUPTI has been attached. Every driver call holds this lock: shared before CUPTI is attached, and exclusively
/// from then on. CUPTI 12.8 takes its own lock and the driver's in either order within one launch or instantiation,
/// even between sessions, so two concurrent calls can deadlock.
static CUPTI_ATTACHED: RwLock<bool> = RwLock::new(false);

/// The guard to hold while calling the driver, directly or through a library. It is not reentrant. Take
/// [`CudaContext::exclusive`] first if both are needed.
pub(super) fn enter() -> impl Sized {
    let guards = LOCK_PATIENCE.get().map(|patience| {
        let read_guard = CUPTI_ATTACHED.try_read_for(patience).filter(|is_attached| !**is_attached);
        let write_guard = read_guard.is_none().then(|| CUPTI_ATTACHED.try_write_for(patience));
        (read_guard, write_guard)
    });
    (RelaxedCaptureMode::begin(), guards)
}

thread_local! {
    /// How long [`enter`] waits for the lock before it goes on without. With `None`, it does not take the lock.
    static LOCK_PATIENCE: Cell<Option<Duration>> = const { Cell::new(Some(Duration::MAX)) };
}

/// For a thread that ends collectives which wait in vain. A call that frees memory waits for those, and holds the lock meanwhile.
pub(crate) fn overtake_stuck_calls() {
    LOCK_PATIENCE.set(Some(Duration::from_millis(250)));
}

/// For a thread whose calls may never return. Another holds [`enter`] for it, for as long as that one waits.
pub(super) fn leave_lock_to_caller() {
    LOCK_PATIENCE.set(None);
}

static HAS_CONTEXT: AtomicBool = AtomicBool::new(false);

/// Puts this thread in the relaxed stream capture mode until it is dropped. If other code is capturing in the default
/// (global) mode, an allocation, wait or query on any thread would break that capture. This is safe, since we touch
/// that code's streams only when it asks us to.
struct RelaxedCaptureMode(Option<sys::CUstreamCaptureMode>);

impl RelaxedCaptureMode {
    fn begin() -> Self {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps one integer with the thread's current mode.
        let is_swapped = HAS_CONTEXT.load(Ordering::Relaxed)
            && !IS_IN_BATCH.get()
            && unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) } == sys::CUresult::CUDA_SUCCESS;
        Self(is_swapped.then_some(mode))
    }
}

impl Drop for RelaxedCaptureMode {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.0 {
            // SAFETY: as in `begin`.
            unsafe { sys::cuThreadExchangeStreamCaptureMode(mode) };
        }
    }
}

thread_local! {
    static IS_IN_BATCH: Cell<bool> = const { Cell::new(false) };
}

/// While it lives, this thread has its context and the relaxed capture mode, so no call has to set them again.
pub(super) struct CallBatch {
    _mode: RelaxedCaptureMode,
}

impl CallBatch {
    pub fn begin(context: &CudaContext) -> Result<Self> {
        let batch = Self { _mode: RelaxedCaptureMode::begin() };
        context.bind()?;
        IS_IN_BATCH.set(true);
        Ok(batch)
    }
}

impl Drop for CallBatch {
    fn drop(&mut self) {
        IS_IN_BATCH.set(false);
    }
}

/// Like [`enter`], for a call that attaches CUPTI.
pub(super) fn enter_attaching_cupti() -> impl Sized {
    let mut is_attached = CUPTI_ATTACHED.write();
    *is_attached = true;
    is_attached
}

/// Whether CUPTI is attached. Driver calls are then serialised, so one that waits for the device would block other
/// threads.
pub(super) fn is_cupti_attached() -> bool {
    *CUPTI_ATTACHED.read()
}

/// Calls a driver function, and names it in the error.
macro_rules! call {
    ($function:ident $args:tt) => {{
        let _entered = $crate::backend::cuda::driver::enter();
        $crate::backend::cuda::driver::check(cudarc::driver::sys::$function $args, stringify!($function))
    }};
}

pub(super) use call;

pub(super) fn check(status: sys::CUresult, call: &str) -> Result<()> {
    use sys::CUresult::*;
    let reason = || match DriverError(status).error_string() {
        Ok(text) => format!("{} ({status:?})", text.to_string_lossy()),
        Err(_) => format!("{status:?}"),
    };
    match status {
        CUDA_SUCCESS => Ok(()),
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => Err(Error::CaptureInvalidated),
        CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_LAUNCH_FAILED
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_CONTEXT_IS_DESTROYED => Err(Error::DeviceLost { reason: format!("{call}: {}", reason()) }),
        _ => Err(Error::Backend { call: call.to_owned(), reason: reason() }),
    }
}

/// Starts the driver once, and returns the CUDA version that it supports.
pub(super) fn start() -> Result<Version> {
    static STARTED: OnceLock<Result<Version>> = OnceLock::new();
    let missing = |reason: String| Error::DriverNotFound { reason };
    // SAFETY: loading the driver runs only its own initialisers, and the calls write one integer.
    // cudarc would panic on a missing library or symbol, so both are looked for first.
    let started = STARTED.get_or_init(|| unsafe {
        if !sys::is_culib_present() {
            return Err(missing("libcuda.so.1 is not on the library path".to_owned()));
        }
        let has_symbol = |symbol: &str| sys::culib().get::<*const ()>(symbol).is_ok();
        let mut number = 0;
        if !has_symbol("cuDriverGetVersion") || sys::cuDriverGetVersion(&mut number) != sys::CUresult::CUDA_SUCCESS {
            return Err(missing("libcuda is there, but does not work".to_owned()));
        }
        let version = Version { major: number as u32 / 1000, minor: number as u32 % 1000 / 10 };
        if version < MIN_DRIVER || !REQUIRED_SYMBOLS.into_iter().all(has_symbol) {
            let library = "the NVIDIA driver's CUDA".to_owned();
            let needed = format!("{MIN_DRIVER} or later");
            return Err(Error::VersionMismatch { library, found: version.to_string(), needed });
        }
        call!(cuInit(0)).map(|()| version).map_err(|error| missing(error.to_string()))
    });
    started.clone()
}

pub(crate) fn device_count() -> Result<usize> {
    start()?;
    let mut count = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(cuDeviceGetCount(&mut count))? };
    Ok(count as usize)
}

pub(crate) struct DeviceProperties {
    device: sys::CUdevice,
    pub name: String,
    pub gpu: GpuSpec,
    pub bytes: usize,
}

/// The properties of a GPU. It fails if there is none with this number, or if Refrain cannot use it.
pub(crate) fn describe(ordinal: usize) -> Result<DeviceProperties> {
    use sys::CUdevice_attribute::*;
    let count = device_count()?;
    let label = format!("cuda:{ordinal}");
    if ordinal >= count {
        return Err(Error::DeviceNotFound { name: label, reason: format!("the driver lists {count} GPUs") });
    }
    let mut device = 0;
    let mut name = [0_u8; 256];
    let mut bytes = 0;
    // SAFETY: each call writes only what it is given, and the name's length is passed along.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        call!(cuDeviceTotalMem_v2(&mut bytes, device))?;
    }
    let major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let capability = (10 * major + attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32;
    if capability < MIN_CAPABILITY {
        let reason = format!("it is sm_{capability}, and sm_{MIN_CAPABILITY} or later is needed");
        return Err(Error::DeviceNotFound { name: label, reason });
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    Ok(DeviceProperties { device, name, gpu: read_spec(device, capability)?, bytes })
}

fn attribute(device: sys::CUdevice, attribute: sys::CUdevice_attribute) -> Result<usize> {
    let mut value = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device))? };
    Ok(value.max(0) as usize)
}

/// The GPU as the planner sees it.
fn read_spec(device: sys::CUdevice, capability: u32) -> Result<GpuSpec> {
    use sys::CUdevice_attribute::*;
    let tabled = GpuSpec::tabled(capability);
    let read = |name| attribute(device, name);
    // Clocks are in kHz, and memory transfers twice in each. Integrated and virtual GPUs may report either as 0.
    let bus_bytes = read(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8;
    let bandwidth = 2 * read(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)? * bus_bytes / 1_000_000;
    let clock_mhz = read(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? / 1000;
    Ok(GpuSpec {
        multiprocessors: read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        clock_mhz: if clock_mhz > 0 { clock_mhz } else { tabled.clock_mhz },
        shared_bytes: read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        bandwidth: if bandwidth > 0 { bandwidth } else { tabled.bandwidth },
        ..tabled
    })
}

/// A device's primary context. It lives as long as the process, since making one takes 0.1 s.
pub(super) struct CudaContext {
    raw: usize,
    pub gpu: GpuSpec,
    pub driver: Version,
    process: Process,
    /// Held while a stream is captured, and by calls that may wait for the whole device, which
    /// could break a capture on another thread.
    exclusive: Mutex<()>,
}

impl CudaContext {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static CONTEXTS: Mutex<Vec<(usize, &CudaContext)>> = Mutex::new(Vec::new());
        let mut contexts = CONTEXTS.lock();
        if let Some((_, context)) = contexts.iter().find(|(known, _)| *known == ordinal) {
            return Ok(context);
        }
        let DeviceProperties { device, gpu, .. } = describe(ordinal)?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: it writes one handle, which is never released.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut raw, device))? };
        HAS_CONTEXT.store(true, Ordering::Relaxed);
        let context =
            Self { raw: raw as usize, gpu, driver: start()?, process: Process::current(), exclusive: Mutex::new(()) };
        Ok(contexts.push_mut((ordinal, Box::leak(Box::new(context)))).1)
    }

    pub fn raw(&self) -> sys::CUcontext {
        self.raw as sys::CUcontext
    }

    /// Makes this the calling thread's context.
    pub fn bind(&self) -> Result<()> {
        if !self.process.is_current() {
            return Err(Error::DeviceLost { reason: "CUDA cannot be used in a forked process".to_owned() });
        }
        if IS_IN_BATCH.get() {
            return Ok(());
        }
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.raw())) }
    }

    pub fn exclusive(&self) -> Result<MutexGuard<'_, ()>> {
        self.bind().map(|()| self.exclusive.lock())
    }

    /// Frees a CUDA resource. Errors are only logged: freeing fails only on a lost device, which the next call reports.
    pub fn release(&self, free: impl FnOnce() -> sys::CUresult) {
        let freed = self.exclusive().and_then(|_exclusive| {
            let _entered = enter();
            check(free(), "freeing")
        });
        if let Err(error) = freed {
            tracing::debug!(%error, "a CUDA resource was not freed");
        }
    }

    /// The free and the total bytes.
    pub fn capacity(&self) -> Result<[usize; 2]> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: it writes two integers.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok([free, total])
    }
}
