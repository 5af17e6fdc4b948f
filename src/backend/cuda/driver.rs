//! Finds the driver and its devices, and turns its status codes into errors.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::{DriverError, sys};
use parking_lot::{Mutex, MutexGuard, RwLock};

use super::libraries::Version;
use crate::backend::fork::Process;
use crate::base::{Error, Result};

/// The first driver that can capture a library's call into an existing graph, and has conditional nodes.
const OLDEST_DRIVER: Version = Version { major: 12, minor: 3 };
const NEWER_CALLS: [&str; 6] = [
    "cuStreamBeginCaptureToGraph",
    "cuStreamGetCaptureInfo_v3",
    "cuGraphConditionalHandleCreate",
    "cuGraphAddNode_v2",
    "cuGraphNodeGetDependencies_v2",
    "cuGraphNodeGetDependentNodes_v2",
];
/// Generated kernels wait for a lock within a warp, and take more than 4 KiB of arguments.
const OLDEST_CAPABILITY: u32 = 70;

/// Whether CUPTI has been attached. Whatever reaches the driver holds this lock: shared until then, and
/// alone ever after. CUPTI 12.8 takes its own lock and the driver's in either order within one launch or
/// instantiation, even between recordings, so two such calls deadlock.
static WATCHED: RwLock<bool> = RwLock::new(false);

/// Leave to call the driver, directly or through a library. It is not reentrant, and comes after
/// [`Context::exclusive`].
pub(super) fn enter() -> impl Sized {
    let shared = Some(WATCHED.read()).filter(|watched| !**watched);
    let alone = shared.is_none().then(|| WATCHED.write());
    (Relaxed::begin(), shared, alone)
}

static HAS_CONTEXT: AtomicBool = AtomicBool::new(false);

/// Keeps this thread's calls from breaking a capture that other code has begun in the default mode, which forbids every
/// thread to allocate, wait or query. None of our calls touches that code's streams unless it asks us to.
struct Relaxed(Option<sys::CUstreamCaptureMode>);

impl Relaxed {
    fn begin() -> Self {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one integer with the thread's own.
        let is_swapped = HAS_CONTEXT.load(Ordering::Relaxed)
            && unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) } == sys::CUresult::CUDA_SUCCESS;
        Self(is_swapped.then_some(mode))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.0 {
            // SAFETY: as in `begin`.
            unsafe { sys::cuThreadExchangeStreamCaptureMode(mode) };
        }
    }
}

/// Like [`enter`], for a call that attaches CUPTI.
pub(super) fn enter_watched() -> impl Sized {
    let mut watched = WATCHED.write();
    *watched = true;
    watched
}

/// Whether calls take turns, so that one which waits for the device would hold up other threads.
pub(super) fn is_watched() -> bool {
    *WATCHED.read()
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
        let has = |symbol: &str| sys::culib().get::<*const ()>(symbol).is_ok();
        let mut number = 0;
        if !has("cuDriverGetVersion") || sys::cuDriverGetVersion(&mut number) != sys::CUresult::CUDA_SUCCESS {
            return Err(missing("libcuda is there, but does not work".to_owned()));
        }
        let version = Version { major: number as u32 / 1000, minor: number as u32 % 1000 / 10 };
        if version < OLDEST_DRIVER || !NEWER_CALLS.into_iter().all(has) {
            let library = "the NVIDIA driver's CUDA".to_owned();
            let needed = format!("{OLDEST_DRIVER} or later");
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

pub(crate) struct Description {
    device: sys::CUdevice,
    pub name: String,
    pub capability: u32,
    pub bytes: usize,
}

/// What a device is. It fails if there is none with this number, or Refrain cannot use it.
pub(crate) fn describe(ordinal: usize) -> Result<Description> {
    use sys::CUdevice_attribute::*;
    let count = device_count()?;
    let label = format!("cuda:{ordinal}");
    if ordinal >= count {
        return Err(Error::DeviceNotFound { name: label, reason: format!("the driver lists {count} GPUs") });
    }
    let mut device = 0;
    let mut name = [0_u8; 256];
    let mut major = 0;
    let mut minor = 0;
    let mut bytes = 0;
    // SAFETY: each call writes only what it is given, and the name's length is passed along.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        call!(cuDeviceGetAttribute(&mut major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))?;
        call!(cuDeviceGetAttribute(&mut minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))?;
        call!(cuDeviceTotalMem_v2(&mut bytes, device))?;
    }
    let capability = (10 * major + minor) as u32;
    if capability < OLDEST_CAPABILITY {
        let reason = format!("it is sm_{capability}, and sm_{OLDEST_CAPABILITY} or later is needed");
        return Err(Error::DeviceNotFound { name: label, reason });
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    Ok(Description { device, name, capability, bytes })
}

/// A device's primary context. It lives as long as the process, since making one takes 0.1 s.
pub(super) struct Context {
    raw: usize,
    pub capability: u32,
    pub driver: Version,
    process: Process,
    /// Held while a stream is captured, and by calls that may wait for the whole device, which
    /// could break a capture on another thread.
    exclusive: Mutex<()>,
}

impl Context {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static CONTEXTS: Mutex<BTreeMap<usize, &Context>> = Mutex::new(BTreeMap::new());
        let mut contexts = CONTEXTS.lock();
        if let Some(context) = contexts.get(&ordinal) {
            return Ok(context);
        }
        let Description { device, capability, .. } = describe(ordinal)?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: it writes one handle, which is never released.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut raw, device))? };
        HAS_CONTEXT.store(true, Ordering::Relaxed);
        let context = Self {
            raw: raw as usize,
            capability,
            driver: start()?,
            process: Process::current(),
            exclusive: Mutex::new(()),
        };
        Ok(contexts.entry(ordinal).or_insert(Box::leak(Box::new(context))))
    }

    pub fn raw(&self) -> sys::CUcontext {
        self.raw as sys::CUcontext
    }

    /// Makes this the calling thread's context.
    pub fn bind(&self) -> Result<()> {
        if !self.process.is_current() {
            return Err(Error::DeviceLost { reason: "CUDA cannot be used in a forked process".to_owned() });
        }
        // SAFETY: the context is retained for good.
        unsafe { call!(cuCtxSetCurrent(self.raw())) }
    }

    pub fn exclusive(&self) -> Result<MutexGuard<'_, ()>> {
        self.bind().map(|()| self.exclusive.lock())
    }

    /// Frees something. That fails only on a lost device, which the next real call reports.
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
