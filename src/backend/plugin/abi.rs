//! Loads plug-ins. `include/refrain_plugin.h` declares the same table.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::base::{Error, Printable, Result, SharedSort};

const VERSION: u32 = 1;
const HOST_ADDRESSABLE: u32 = 1;
const MAX_DEVICES: u32 = 1024;
const MAX_NAME_BYTES: usize = 32;
pub(super) const OUT_OF_MEMORY: c_int = 1;
pub(super) const HOST_TO_DEVICE: u32 = 0;
pub(super) const DEVICE_TO_HOST: u32 = 1;
pub(super) const DEVICE_TO_DEVICE: u32 = 2;

pub(super) type PluginHandle = *mut c_void;

/// Declares `RawPluginTable`, the C struct that a plug-in returns, and `PluginFunctions`, the same functions checked
/// for null.
macro_rules! table {
    ($($name:ident($($arg:ty),*) $(-> $result:ty)?;)*) => {
        #[repr(C)]
        struct RawPluginTable {
            version: u32,
            flags: u32,
            name: *const c_char,
            description: *const c_char,
            $($name: Option<unsafe extern "C" fn($($arg),*) $(-> $result)?>,)*
        }

        #[derive(Debug)]
        pub(super) struct PluginFunctions {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $result)?,)*
        }

        impl RawPluginTable {
            /// The error is the name of a function that is missing.
            fn functions(&self) -> Result<PluginFunctions, &'static str> {
                Ok(PluginFunctions { $($name: self.$name.ok_or(stringify!($name))?,)* })
            }
        }
    };
}

table! {
    status_text(c_int) -> *const c_char;
    device_count(*mut u32) -> c_int;
    capacity(u32, *mut usize, *mut usize) -> c_int;
    allocate(u32, usize, *mut u64) -> c_int;
    release(u32, u64, usize);
    stream_create(u32, *mut PluginHandle) -> c_int;
    stream_destroy(PluginHandle);
    event_create(u32, *mut PluginHandle) -> c_int;
    event_destroy(PluginHandle);
    event_record(PluginHandle, PluginHandle) -> c_int;
    event_wait(PluginHandle) -> c_int;
    copy(PluginHandle, u32, u64, u64, usize) -> c_int;
}

/// A plug-in, which is never unloaded.
#[derive(Debug)]
pub(crate) struct Plugin {
    pub name: String,
    pub description: String,
    pub devices: usize,
    /// Whether the host can address the device's memory, and so run the CPU's kernels on it.
    pub is_addressable: bool,
    pub(super) functions: PluginFunctions,
}

/// # Safety
/// `text` is null, or a C string.
unsafe fn text_of(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: passed on from the caller.
    Printable(&unsafe { CStr::from_ptr(text) }.to_string_lossy()).to_string()
}

/// Loads each `*.so` directly in `folder`, in order of name, with an error for each that cannot be used. A missing
/// folder has none. The result is cached by folder.
pub(crate) fn load_all(folder: &Path) -> &'static [Result<Plugin>] {
    static LOADED: Mutex<BTreeMap<PathBuf, &[Result<Plugin>]>> = Mutex::new(BTreeMap::new());
    LOADED.lock().entry(folder.to_owned()).or_insert_with(|| load_folder(folder).leak())
}

fn load_folder(folder: &Path) -> Vec<Result<Plugin>> {
    let listed = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = match listed {
        Ok(paths) => paths,
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Vec::new(),
        Err(error) => return vec![Err(Error::io("list the plug-ins in", folder, &error))],
    };
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "so") && !path.is_dir());
    paths.order_by(Ord::cmp);
    let mut plugins = Vec::<Result<Plugin>>::new();
    for path in paths {
        let is_taken =
            |name: &str| ["cpu", "cuda"].contains(&name) || plugins.iter().flatten().any(|other| other.name == name);
        plugins.push(Plugin::load(&path, is_taken));
    }
    plugins
}

/// Whether an ELF file ends before one of its loadable segments does. `dlopen` would map the segment, and die of
/// `SIGBUS`.
fn is_truncated_elf(bytes: &[u8]) -> bool {
    const PT_LOAD: usize = 1;
    let read_le = |offset: usize, width: usize| {
        Some(bytes.get(offset..)?.get(..width)?.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    };
    let check_segments = || {
        let table_offset = read_le(32, 8)?;
        let entry_bytes = read_le(54, 2)?;
        let count = read_le(56, 2)?;
        (0..count).try_for_each(|segment| {
            let offset = table_offset.checked_add(segment * entry_bytes)?;
            let kind = read_le(offset, 4)?;
            let start = read_le(offset + 8, 8)?;
            let len = read_le(offset + 32, 8)?;
            (kind != PT_LOAD || start.checked_add(len)? <= bytes.len()).then_some(())
        })
    };
    bytes.starts_with(b"\x7fELF\x02\x01") && check_segments().is_none()
}

impl Plugin {
    fn load(path: &Path, is_taken: impl Fn(&str) -> bool) -> Result<Self> {
        let invalid = |reason: &str| Error::InvalidFile { path: path.to_owned(), reason: reason.to_owned() };
        if is_truncated_elf(&crate::formats::read_file(path, 4 << 30)?) {
            return Err(invalid("the library is cut short"));
        }
        // SAFETY: whoever names the folder vouches for the code in it, and that code has to follow the header. Nothing
        // but the table's version is read until the version is known to match.
        unsafe {
            let library = libloading::Library::new(path).map_err(|error| {
                invalid(&std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
            })?;
            let entry = Box::leak(Box::new(library))
                .get::<unsafe extern "C" fn(u32) -> *const RawPluginTable>("refrain_plugin");
            let table =
                entry.map_err(|_| invalid("it has no function `refrain_plugin`, so it is no plug-in"))?(VERSION);
            match table.cast::<u32>().as_ref() {
                None => return Err(invalid("the plug-in says that it cannot work here")),
                Some(&VERSION) => {}
                Some(found) => {
                    let library = format!("the interface of the plug-in {}", path.display());
                    return Err(Error::VersionMismatch {
                        library,
                        found: found.to_string(),
                        needed: VERSION.to_string(),
                    });
                }
            }
            let table = &*table;
            let mut devices = 0;
            let functions = table.functions().map_err(|name| invalid(&format!("the plug-in's `{name}` is null")))?;
            let name = text_of(table.name);
            let is_addressable = table.flags & HOST_ADDRESSABLE != 0;
            let is_identifier = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            if !is_identifier || !name.starts_with(char::is_lowercase) || name.len() > MAX_NAME_BYTES {
                return Err(invalid(&format!(
                    "the name {name:?} is not a lower-case word of up to {MAX_NAME_BYTES} bytes"
                )));
            }
            if is_taken(&name) {
                return Err(invalid(&format!("the name {name:?} is taken")));
            }
            let plugin = Self { name, description: text_of(table.description), devices: 0, is_addressable, functions };
            let counted = plugin.check((plugin.functions.device_count)(&mut devices), "device_count");
            counted.map_err(|error| invalid(&error.to_string()))?;
            if devices > MAX_DEVICES {
                return Err(invalid(&format!("it has {devices} devices, and the limit is {MAX_DEVICES}")));
            }
            Ok(Self { devices: devices as usize, ..plugin })
        }
    }

    pub(super) fn check(&self, status: c_int, call: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the header requires a string that stays valid.
        let text = unsafe { text_of((self.functions.status_text)(status)) };
        Err(Error::Backend {
            call: format!("`{call}` of the plug-in {:?}", self.name),
            reason: format!("{text} (status {status})"),
        })
    }
}
