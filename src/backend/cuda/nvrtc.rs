//! Compiles generated kernels to cubins, in parallel and through the disk cache.
//!
//! A cubin, unlike PTX, needs no compiler in the driver, so NVRTC may be a minor version ahead of it.

use std::ffi::{CString, c_char, c_int};
use std::num::NonZero;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::nvrtc::sys::nvrtcProgram;
use parking_lot::Mutex;

use super::cache::Cache;
use super::libraries::{LibrarySpec, NEWEST_MAJOR, Version, functions};
use crate::base::{Error, Result};
use crate::codegen::{self, Helper, KernelSource};
use crate::compile::{CustomCall, OpWork, Plan};

functions!(Functions {
    nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
    ) -> c_int;
    nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> c_int;
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> c_int;
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> c_int;
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> c_int;
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> c_int;
    nvrtcDestroyProgram(*mut nvrtcProgram) -> c_int;
});

pub(super) struct Nvrtc {
    functions: Functions,
    version: Version,
}

impl Nvrtc {
    /// The process's NVRTC, for a driver of this major version.
    pub fn get(major: u32) -> Result<Arc<Self>> {
        const LIBRARY: LibrarySpec = LibrarySpec {
            stem: "libnvrtc",
            companion: Some("libnvrtc-builtins"),
            pip: "nvidia-cuda-nvrtc",
            conda: "cuda-nvrtc",
        };
        static LOADED: Mutex<Vec<Arc<Nvrtc>>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock();
        if let Some(nvrtc) = loaded.iter().find(|nvrtc| nvrtc.version.major <= major) {
            return Ok(nvrtc.clone());
        }
        let nvrtc = LIBRARY.open(
            major,
            |name| std::env::var_os(name),
            |library| {
                let functions = Functions::load(library)?;
                let mut major = 0;
                let mut minor = 0;
                // SAFETY: it writes two integers.
                unsafe { (functions.nvrtcVersion)(&mut major, &mut minor) };
                let version = Version { major: major as u32, minor: minor as u32 };
                Ok((Arc::new(Self { functions, version }), version))
            },
        )?;
        loaded.push(nvrtc.clone());
        Ok(nvrtc)
    }

    /// A cubin for each source, in order.
    pub fn build(&self, sources: &[KernelSource], capability: u32) -> Result<Vec<Vec<u8>>> {
        // Without FMA contraction, a value has the same bits in every kernel that recomputes it.
        let options = |source: &KernelSource| {
            let architecture =
                format!("--gpu-architecture=sm_{capability}{}", if source.is_arch_specific { "a" } else { "" });
            [architecture, "--std=c++17".to_owned(), "--fmad=false".to_owned()]
        };
        let cache = Cache::open();
        let keyed = sources.iter().map(|source| {
            let text = source.translation_unit();
            let key = Cache::key(&[&self.version.to_string(), &options(source).join(" "), &text]);
            (cache.load(&key), key, text)
        });
        let mut cubins = Vec::new();
        let mut missing = Vec::new();
        for (number, (cubin, key, text)) in keyed.enumerate() {
            missing.extend(cubin.is_none().then_some((number, key, text)));
            cubins.push(cubin.unwrap_or_default());
        }
        tracing::info!(kernels = sources.len(), compiled = missing.len(), "NVRTC");

        // The longest go first, so that none of them is left to run alone at the end.
        missing.sort_by_key(|(_, _, text)| std::cmp::Reverse(text.len()));
        let next = AtomicUsize::new(0);
        let compiled = Mutex::new(Vec::new());
        let work = || {
            while let Some((number, key, text)) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                let cubin = self.compile(text, &options(&sources[*number])).inspect(|cubin| cache.store(key, cubin));
                compiled.lock().push((*number, cubin));
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..std::thread::available_parallelism().map_or(1, NonZero::get).min(missing.len()) {
                // If a thread cannot start, the others do its share.
                _ = std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
            }
            work();
        });
        for (number, cubin) in compiled.into_inner() {
            cubins[number] = cubin?;
        }
        Ok(cubins)
    }

    /// The cubin of a user's source, with NVRTC's default floating-point options.
    pub fn build_custom(&self, text: &str, capability: u32) -> Result<Vec<u8>> {
        let cache = Cache::open();
        let options = [format!("--gpu-architecture=sm_{capability}"), "--std=c++17".to_owned()];
        let key = Cache::key(&[&self.version.to_string(), &options.join(" "), text]);
        cache.load(&key).map_or_else(|| self.compile(text, &options).inspect(|cubin| cache.store(&key, cubin)), Ok)
    }

    fn compile(&self, text: &str, options: &[String]) -> Result<Vec<u8>> {
        let c_string = |text: &str| CString::new(text).expect("recording refuses a source with a NUL");
        let text = c_string(text);
        let options: Vec<_> = options.iter().map(|option| c_string(option)).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let functions = &self.functions;
        let mut program = null_mut();
        let failure = |reason| Error::Backend { call: format!("NVRTC {}", self.version), reason };
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asked for, and
        // the program is destroyed once, after its last use.
        unsafe {
            let status =
                (functions.nvrtcCreateProgram)(&mut program, text.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null());
            if status != 0 {
                return Err(failure(format!("status {status}")));
            }
            let status = (functions.nvrtcCompileProgram)(program, pointers.len() as c_int, pointers.as_ptr());
            // Fetch the cubin, or the log if compiling failed.
            let get_size = if status == 0 { functions.nvrtcGetCUBINSize } else { functions.nvrtcGetProgramLogSize };
            let get = if status == 0 { functions.nvrtcGetCUBIN } else { functions.nvrtcGetProgramLog };
            let mut size = 0;
            get_size(program, &mut size);
            let mut bytes = vec![0_u8; size];
            let fetched = size > 0 && get(program, bytes.as_mut_ptr().cast()) == 0;
            (functions.nvrtcDestroyProgram)(&mut program);
            if status == 0 && fetched {
                Ok(bytes)
            } else {
                Err(failure(format!("status {status}: {}", String::from_utf8_lossy(&bytes).trim_end_matches('\0'))))
            }
        }
    }
}

/// Compiles every kernel of a plan for `sm_<capability>`. It needs NVRTC, but no driver.
pub(crate) fn cross_compile(plan: &Plan, capability: u32) -> Result<()> {
    let helpers =
        super::program::helpers(plan).into_iter().chain([Helper::GatherRows, Helper::CopyOutput]).map(Helper::generate);
    let sources: Vec<_> = codegen::generate_all(plan).into_iter().map(|(_, source)| source).chain(helpers).collect();
    for launch in &plan.launches {
        if let Some(OpWork::Custom(CustomCall(op))) = launch.work.op() {
            super::custom::compile(op, NEWEST_MAJOR, capability)?;
        }
    }
    Nvrtc::get(NEWEST_MAJOR)?.build(&sources, capability).map(drop)
}
