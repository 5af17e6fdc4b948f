//! NVTX ranges, which Nsight Systems shows on its timeline.
//!
//! NVTX 3 is a C header, with no library to link. A profiler names its injection library in an environment variable,
//! and that library writes its functions into tables that the program owns. This module implements the program's side
//! of that protocol, so nothing needs to be installed.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use libloading::Library;

/// Opens a stage of a build, as a `tracing` span and an NVTX range. Dropping the result ends both.
macro_rules! stage {
    ($name:literal $($fields:tt)*) => {
        (tracing::info_span!($name $($fields)*).entered(), $crate::backend::nvtx::range!($name))
    };
}

/// Opens a [`Range`].
macro_rules! range {
    ($name:literal) => {
        $crate::backend::nvtx::Range::open(
            const {
                match std::ffi::CStr::from_bytes_with_nul(concat!("refrain ", $name, "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => panic!("a name holds no NUL"),
                }
            },
        )
    };
}

pub(crate) use {range, stage};

/// A named interval on this thread's timeline, which lasts until it is dropped.
#[must_use]
pub(crate) struct Range {
    tool: Option<NvtxTool>,
    /// Each thread has its own stack of ranges.
    _not_send: PhantomData<*const ()>,
}

impl Range {
    pub fn open(name: &'static CStr) -> Self {
        static TOOL: LazyLock<Option<NvtxTool>> =
            LazyLock::new(|| NvtxTool::attach(&std::env::var_os("NVTX_INJECTION64_PATH")?));
        Self::open_in(*TOOL, name)
    }

    fn open_in(tool: Option<NvtxTool>, name: &'static CStr) -> Self {
        if let Some(tool) = tool {
            // SAFETY: the profiler stays loaded, and the name is static.
            unsafe { (tool.push)(name.as_ptr()) };
        }
        Self { tool, _not_send: PhantomData }
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        if let Some(tool) = self.tool {
            // SAFETY: the profiler stays loaded.
            unsafe { (tool.pop)() };
        }
    }
}

type RangePushFn = unsafe extern "C" fn(*const c_char) -> c_int;
type RangePopFn = unsafe extern "C" fn() -> c_int;

/// The entry points of an attached profiler.
#[derive(Clone, Copy)]
struct NvtxTool {
    push: RangePushFn,
    pop: RangePopFn,
}

/// The length of the table of each NVTX module. Both modules and functions count from 1.
const TABLE_LENGTHS: [usize; 7] = [0, 16, 9, 15, 7, 16, 7];
const CORE: usize = 1;
const RANGE_PUSH_A: usize = 9;
const RANGE_POP: usize = 11;

type FunctionSlot = AtomicPtr<c_void>;

/// The tables that the profiler fills with its functions. A profiler may require all modules, though we only call the
/// core one.
static SLOTS: [[FunctionSlot; 16]; TABLE_LENGTHS.len()] =
    [const { [const { FunctionSlot::new(null_mut()) }; 16] }; TABLE_LENGTHS.len()];

impl NvtxTool {
    fn attach(path: &OsStr) -> Option<Self> {
        type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;
        // SAFETY: whoever started the process named this library for this purpose. It is never
        // unloaded once it has been called, and the signatures are those of NVTX's header.
        unsafe {
            let library = Library::new(path).inspect_err(|error| tracing::warn!(%error, "NVTX is off")).ok()?;
            let initialize = *library.get::<Initialize>("InitializeInjectionNvtx2").ok()?;
            std::mem::forget(library);
            if initialize(export_table) == 0 {
                return None;
            }
            let [push, pop] = [RANGE_PUSH_A, RANGE_POP].map(|function| SLOTS[CORE][function].load(Ordering::Acquire));
            Some(Self {
                push: std::mem::transmute::<*mut c_void, Option<RangePushFn>>(push)?,
                pop: std::mem::transmute::<*mut c_void, Option<RangePopFn>>(pop)?,
            })
        }
    }
}

/// NVTX's `GetExportTable`: the structures that a profiler asks for by number.
extern "C" fn export_table(number: u32) -> *const c_void {
    #[repr(C)]
    struct CallbackExports {
        size: usize,
        module_table: extern "C" fn(c_uint, Option<&mut *const *const FunctionSlot>, Option<&mut c_uint>) -> c_int,
    }
    #[repr(C)]
    struct VersionExports {
        size: usize,
        nvtx_version: u32,
        reserved: u32,
        set_tool_version: extern "C" fn(u32),
    }
    extern "C" fn ignore(_: u32) {}
    static CALLBACKS: CallbackExports = CallbackExports { size: size_of::<CallbackExports>(), module_table };
    static VERSIONS: VersionExports =
        VersionExports { size: size_of::<VersionExports>(), nvtx_version: 3, reserved: 0, set_tool_version: ignore };
    match number {
        1 => (&raw const CALLBACKS).cast(),
        3 => (&raw const VERSIONS).cast(),
        _ => null(),
    }
}

/// NVTX's `GetModuleFunctionTable`: gives a profiler the addresses of a module's slots, in a list that it may keep. It
/// returns zero on failure.
extern "C" fn module_table(
    module: c_uint,
    table: Option<&mut *const *const FunctionSlot>,
    len: Option<&mut c_uint>,
) -> c_int {
    let Some(&length @ 1..) = TABLE_LENGTHS.get(module as usize) else { return 0 };
    if let Some(table) = table {
        let slots = SLOTS[module as usize][..length].iter().map(std::ptr::from_ref);
        *table = slots.chain([null()]).collect::<Vec<_>>().leak().as_ptr();
    }
    if let Some(len) = len {
        *len = length as c_uint;
    }
    1
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOCK: &str = r#"
        #include <string.h>
        char seen[64];
        static int push(const char* name) { strcat(strcat(seen, name), "("); return 0; }
        static int pop(void) { strcat(seen, ")"); return 0; }
        struct callbacks { size_t size; int (*table)(int, void****, unsigned*); };
        int InitializeInjectionNvtx2(const struct callbacks* (*export)(unsigned)) {
            void*** slots;
            unsigned length;
            if (export(2) || export(1)->table(7, &slots, &length) || !export(1)->table(1, &slots, &length)) return 0;
            *slots[9] = push;
            *slots[11] = pop;
            return length == 16;
        }"#;

    #[test]
    fn a_profiler_sees_nested_ranges_and_a_broken_one_is_ignored() {
        let root = tempfile::tempdir().unwrap();
        let source = root.path().join("mock.c");
        let library = root.path().join("mock.so");
        std::fs::write(&source, MOCK).unwrap();
        let built =
            std::process::Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
        assert!(built.unwrap().success());
        assert!(NvtxTool::attach(source.as_os_str()).is_none());

        let tool = NvtxTool::attach(library.as_os_str());
        let outer = Range::open_in(tool, c"outer");
        drop(Range::open_in(tool, c"inner"));
        drop(outer);
        // SAFETY: the mock stays loaded, and `seen` is a C string.
        let seen = unsafe { CStr::from_ptr(*Library::new(&library).unwrap().get::<*const c_char>("seen").unwrap()) };
        assert_eq!(seen, c"outer(inner())");
    }
}
