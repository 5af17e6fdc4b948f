//! Compiles generated kernels to cubins, in parallel and through the disk cache.
//!
//! A cubin, unlike PTX, needs no compiler in the driver, so NVRTC may be a minor version ahead of it.

use std::collections::HashSet;
use std::ffi::{CString, OsString, c_char, c_int};
use std::num::NonZero;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::nvrtc::sys::nvrtcProgram;
use parking_lot::Mutex;

use super::cache::Cache;
use super::conditional;
use super::libraries::{LibrarySpec, NEWEST_MAJOR, Rejection, TURING, Version, functions, newest_usable_major};
use crate::base::{Error, Result, SharedSort};
use crate::codegen::{self, Helper, KernelSource};
use crate::compile::{CustomCall, OpWork, Plan};

functions!(Functions {
    nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    nvrtcGetSupportedArchs(*mut c_int) -> c_int;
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

const LIBRARY: LibrarySpec = LibrarySpec {
    stem: "libnvrtc",
    companion: Some("libnvrtc-builtins"),
    pip: "nvidia-cuda-nvrtc",
    conda: "cuda-nvrtc",
};

pub(super) struct Nvrtc {
    functions: Functions,
    pub version: Version,
    /// The compute capabilities that it compiles for.
    capabilities: Vec<u32>,
}

impl Nvrtc {
    /// The process's NVRTC for a driver of this major version and a GPU of this compute capability.
    pub fn get(major: u32, capability: u32) -> Result<Arc<Self>> {
        static LOADED: Mutex<Vec<Arc<Nvrtc>>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock();
        let fits = |nvrtc: &&Arc<Self>| nvrtc.version.major <= major && nvrtc.capabilities.contains(&capability);
        if let Some(nvrtc) = loaded.iter().find(fits) {
            return Ok(nvrtc.clone());
        }
        let nvrtc = Arc::new(Self::open(&LIBRARY, major, capability, |name| std::env::var_os(name))?);
        loaded.push(nvrtc.clone());
        Ok(nvrtc)
    }

    fn open(
        spec: &LibrarySpec,
        major: u32,
        capability: u32,
        env_var: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self> {
        let major = newest_usable_major(major, capability);
        spec.open(major, env_var, |library| {
            let nvrtc = Self::describe(Functions::load(library)?);
            let version = nvrtc.version;
            if nvrtc.capabilities.contains(&capability) {
                return Ok((nvrtc, version));
            }
            if capability < TURING && version.major > 12 {
                return Err(spec.dropped_volta(version, capability));
            }
            let known: Vec<_> = nvrtc.capabilities.iter().map(|known| format!("sm_{known}")).collect();
            let remedy = format!(
                "this one knows {}; install the newest with `pip install --upgrade {}` or `conda update -c conda-forge {}`",
                known.join(", "),
                spec.pip_package(major.min(NEWEST_MAJOR)),
                spec.conda
            );
            Err(Rejection::LacksGpu { version, capability, remedy })
        })
    }

    fn describe(functions: Functions) -> Self {
        let [mut major, mut minor, mut count] = [0; 3];
        // SAFETY: the first two calls write integers, and the list has the length that the second gives.
        let capabilities = unsafe {
            (functions.nvrtcVersion)(&mut major, &mut minor);
            (functions.nvrtcGetNumSupportedArchs)(&mut count);
            let mut capabilities = vec![0_u32; count as usize];
            (functions.nvrtcGetSupportedArchs)(capabilities.as_mut_ptr().cast());
            capabilities
        };
        Self { functions, version: Version { major: major as u32, minor: minor as u32 }, capabilities }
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
        missing.order_by_key(|(_, _, text)| std::cmp::Reverse(text.len()));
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
    let nvrtc = Nvrtc::get(NEWEST_MAJOR, capability)?;
    let helpers = super::program::helpers(plan, conditional::are_available(plan, nvrtc.version)?);
    let helpers =
        helpers.into_iter().chain([Helper::GatherRows, Helper::CopyOutput, Helper::Draw]).map(Helper::generate);
    let mut sources: Vec<_> =
        codegen::generate_all(plan).into_iter().map(|(_, source)| source).chain(helpers).collect();
    for launch in &plan.launches {
        if let Some(OpWork::Custom(CustomCall(op))) = launch.work.op() {
            super::custom::compile(op, NEWEST_MAJOR, capability)?;
        }
        let mut inner = launch.work.as_loop().into_iter().flat_map(|planned| [&planned.start, &planned.trip]);
        inner.try_for_each(|plan| cross_compile(plan, capability))?;
    }
    // The stand-ins for cuBLASLt share a template, so one for each type and epilogue is enough.
    let mut seen = HashSet::new();
    sources.extend(plan.launches.iter().filter_map(|launch| match launch.work.op()? {
        OpWork::Gemm(gemm) if seen.insert((gemm.dtype, gemm.outputs)) => Some(codegen::plain_gemm(gemm)),
        _ => None,
    }));
    nvrtc.build(&sources, capability).map(drop)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::super::libraries::build_mock;
    use super::*;

    const MOCK: LibrarySpec = LibrarySpec { stem: "librefrain_mock_nvrtc", companion: None, ..LIBRARY };

    fn install(root: &Path, folder: &str, [major, minor]: [u32; 2], capabilities: &str) {
        let source = format!(
            "static const int known[] = {{{capabilities}}}, count = sizeof known / sizeof *known;
             int nvrtcVersion(int* major, int* minor) {{ *major = {major}; *minor = {minor}; return 0; }}
             int nvrtcGetNumSupportedArchs(int* out) {{ *out = count; return 0; }}
             int nvrtcGetSupportedArchs(int* out) {{ for (int i = 0; i < count; ++i) out[i] = known[i]; return 0; }}"
        );
        build_mock(root, &format!("{folder}/{}.so.{major}", MOCK.stem), &source, Functions::NAMES);
    }

    fn choose(root: &Path, driver: u32, capability: u32) -> String {
        let chosen = Nvrtc::open(&MOCK, driver, capability, |name| (name == "CUDA_HOME").then(|| root.into()));
        chosen.map_or_else(|error| error.to_string(), |nvrtc| nvrtc.version.to_string())
    }

    #[test]
    fn the_first_nvrtc_that_knows_the_gpu_is_taken() {
        for [old_folder, new_folder, first] in [["lib64", "lib", "12.6"], ["lib", "lib64", "13.0"]] {
            let root = tempfile::tempdir().unwrap();
            install(root.path(), old_folder, [12, 6], "70, 75, 90");
            install(root.path(), new_folder, [13, 0], "75, 90, 100, 120");
            let chosen = [70, 90, 100, 120].map(|capability| choose(root.path(), 13, capability));
            assert_eq!(chosen, ["12.6", first, "13.0", "13.0"]);
        }
    }

    #[test]
    fn if_none_knows_the_gpu_the_error_names_it_and_the_package() {
        for (version, capabilities, driver, capability, words) in [
            ([13, 0], "75, 90", 13, 70, ["sm_70", "dropped Volta", "`pip install nvidia-cuda-nvrtc-cu12`"]),
            ([12, 6], "70, 90", 12, 120, ["sm_120", "knows sm_70, sm_90", "--upgrade nvidia-cuda-nvrtc-cu12`"]),
            ([12, 6], "70, 90", 13, 100, ["sm_100", "version 12.6", "--upgrade 'nvidia-cuda-nvrtc==13.*'`"]),
        ] {
            let root = tempfile::tempdir().unwrap();
            install(root.path(), "lib", version, capabilities);
            let error = choose(root.path(), driver, capability);
            assert!(words.iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
