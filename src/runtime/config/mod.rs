//! The settings of a process, which are fixed once at start-up.
//!
//! - this file: `Config`, and where each setting comes from
//! - `values`: the parsers of their values

mod values;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::OnceLock;

use parking_lot::Mutex;

use self::values::Selection;
use super::debug::MAX_BUFFER_MULTIPLE;
use crate::backend::plugin::{self, Plugin};
use crate::backend::{cpu, cuda, signals};
use crate::base::{Error, Result, nearest};

const FLAG_PREFIX: &str = "--refrain-";
const MAX_THREADS: usize = 1024;

/// Each setting's key, which follows `--refrain-` in its flag, and its environment variable.
const SETTINGS: [(&str, &str); 9] = [
    ("device", "REFRAIN_DEVICE"),
    ("devices", "REFRAIN_DEVICES"),
    ("threads", "REFRAIN_THREADS"),
    ("simd", "REFRAIN_SIMD"),
    ("log", "REFRAIN_LOG"),
    ("memory-budget", "REFRAIN_MEMORY_BUDGET"),
    ("signal-report", "REFRAIN_SIGNAL_REPORT"),
    ("trace-buffers", "REFRAIN_TRACE_BUFFERS"),
    ("plugin-root", "CUSTOM_DEVICE_ROOT"),
];

static FIXED: OnceLock<ProcessSettings> = OnceLock::new();

/// The settings of a process. [`init`](Self::init) fixes them; without it, the first use of a device does.
///
/// Each comes from the last call that gave it, or else from its variable. `docs/devices.md` lists them.
///
/// ```no_run
/// let mut args: Vec<_> = std::env::args_os().collect();
/// refrain::Config::new().threads(4).signal_report(true).args(&mut args)?.init()?;
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "settings have no effect until `init`"]
pub struct Config {
    /// By the setting's key: where the value came from, for errors, and the value.
    given: BTreeMap<&'static str, (String, OsString)>,
}

pub(super) struct ProcessSettings {
    config: Config,
    selection: Selection,
    /// The flag, call or variable that the selection came from, for errors.
    selection_source: String,
    pub memory_budget: Option<usize>,
    plugin_root: Option<PathBuf>,
}

impl Config {
    /// Leaves everything to the variables.
    pub fn new() -> Self {
        Self::default()
    }

    /// What [`Device::best`](crate::Device::best) gives, such as `cpu` or `cuda:1`. It is that call which checks the name,
    /// and which reads `REFRAIN_DEVICE` if there is none.
    pub fn device(self, name: &str) -> Self {
        self.with("device", name)
    }

    /// Hides all devices of a kind but those listed, as in `0,2` for GPUs or `cuda:1,sample:0`.
    pub fn devices(self, list: &str) -> Self {
        self.with("devices", list)
    }

    /// The threads of the CPU back end, from 1 to 1,024.
    pub fn threads(self, count: usize) -> Self {
        self.with("threads", count.to_string())
    }

    /// The widest instructions that the CPU back end may use: `avx512`, `avx2` or `baseline`.
    pub fn simd(self, limit: &str) -> Self {
        self.with("simd", limit)
    }

    /// Prints `tracing` events up to this level to stderr, unless the program has a subscriber of its own. The levels
    /// are `off`, `error`, `warn`, `info`, `debug` and `trace`.
    pub fn log(self, level: &str) -> Self {
        self.with("log", level)
    }

    /// What [`Engine::set_memory_budget`](crate::Engine::set_memory_budget) starts as, for each engine.
    pub fn memory_budget(self, bytes: usize) -> Self {
        self.with("memory-budget", bytes.to_string())
    }

    /// Whether to start with [`set_signal_report`] on.
    pub fn signal_report(self, is_on: bool) -> Self {
        self.with("signal-report", is_on.to_string())
    }

    /// Scales the buffers that CUPTI starts with, from 1 to 256. Above 1 it needs CUPTI and a GPU's driver.
    pub fn trace_buffers(self, multiple: usize) -> Self {
        self.with("trace-buffers", multiple.to_string())
    }

    /// The folder whose `*.so` files are device plug-ins. Their code runs in this process.
    pub fn plugin_root(self, folder: impl Into<PathBuf>) -> Self {
        self.with("plugin-root", folder.into())
    }

    /// Takes flags such as `--refrain-threads=4` or `--refrain-threads 4` out of `args`, up to a `--`. All other arguments
    /// stay, for the program's own parser. After an error, all do.
    pub fn args(mut self, args: &mut Vec<OsString>) -> Result<Self> {
        let mut remaining = args.iter();
        let mut other_args = Vec::new();
        while let Some(arg) = remaining.next() {
            let text = arg.to_string_lossy();
            let (flag, inline_value) = text.split_once('=').map_or((&*text, None), |(flag, value)| (flag, Some(value)));
            let Some(key) = flag.strip_prefix(FLAG_PREFIX) else {
                other_args.push(arg.clone());
                if arg == "--" {
                    other_args.extend(remaining.by_ref().cloned());
                }
                continue;
            };
            let refused = |reason| Error::InvalidSetting { name: "a flag".to_owned(), value: text.to_string(), reason };
            let keys = SETTINGS.map(|(key, _)| key);
            let Some(key) = keys.into_iter().find(|&candidate| candidate == key) else {
                let hint =
                    nearest(key, keys).map_or(String::new(), |key| format!("; did you mean {FLAG_PREFIX}{key}?"));
                return Err(refused(format!("there is no such setting{hint}")));
            };
            if inline_value.is_some() && arg.to_str().is_none() {
                return Err(refused("it is not UTF-8; give the value as an argument of its own".to_owned()));
            }
            let value = inline_value.map(OsString::from).or_else(|| remaining.next().cloned());
            self.given.insert(key, (flag.to_owned(), value.ok_or_else(|| refused("it needs a value".to_owned()))?));
        }
        *args = other_args;
        Ok(self)
    }

    /// Fixes the settings, and returns true. If they are fixed already, it changes nothing and returns false. A bad value
    /// is an error that names it, and fixes nothing. Any thread may call it.
    pub fn init(self) -> Result<bool> {
        static INIT_LOCK: Mutex<()> = Mutex::new(());
        let init_lock = INIT_LOCK.lock();
        if FIXED.get().is_some() {
            return Ok(false);
        }
        let plugin_root = self.find("plugin-root").map(|(_, folder)| PathBuf::from(folder));
        let plugins = || plugin_root.as_deref().map_or(&[][..], plugin::load_all);
        let is_kind = |kind: &str| kind == "cuda" || plugins().iter().flatten().any(|plugin| plugin.name == kind);
        let (selection, skipped) = self.parsed("devices", |list| Selection::parse(list, is_kind))?.unwrap_or_default();
        let rayon_threads = || std::env::var("RAYON_NUM_THREADS").ok()?.parse().ok();
        let threads = self.parsed("threads", |text| values::count(text, MAX_THREADS))?.or_else(rayon_threads);
        let simd_limit = self.parsed("simd", values::simd_limit)?;
        let level = self.parsed("log", values::level)?;
        let is_reported = self.parsed("signal-report", values::switch)?;
        let memory_budget = self.parsed("memory-budget", values::bytes)?;
        // Applying this setting may fail, so it comes after all other parsing and before all other effects.
        self.parsed("trace-buffers", |text| match values::count(text, MAX_BUFFER_MULTIPLE)? {
            NonZeroUsize::MIN => Ok(()),
            multiple => cuda::scale_trace_buffers(multiple.get()).map_err(|error| error.to_string()),
        })?;

        threads.into_iter().for_each(cpu::set_threads);
        simd_limit.into_iter().for_each(cpu::limit_simd);
        is_reported.into_iter().for_each(set_signal_report);
        if let Some(level) = level {
            let subscriber = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).finish();
            _ = tracing::subscriber::set_global_default(subscriber);
        }
        let selection_source = self.find("devices").map(|(name, _)| name).unwrap_or_default();
        let settings = ProcessSettings { config: self, selection, selection_source, memory_budget, plugin_root };
        let selection_source = &FIXED.get_or_init(|| settings).selection_source;
        drop(init_lock);
        skipped.iter().for_each(|id| warn(&format!("{selection_source}: skipping the negative device number {id}")));
        Ok(true)
    }

    fn with(mut self, key: &'static str, value: impl Into<OsString>) -> Self {
        self.given.insert(key, (format!("Config::{}", key.replace('-', "_")), value.into()));
        self
    }

    /// A setting's source and value. An empty value counts as unset.
    fn find(&self, key: &str) -> Option<(String, OsString)> {
        let (_, variable) = SETTINGS.into_iter().find(|&(candidate, _)| candidate == key)?;
        let found = self.given.get(key).cloned().or_else(|| Some((variable.to_owned(), std::env::var_os(variable)?)));
        found.filter(|(_, value)| !value.is_empty())
    }

    fn parsed<T>(&self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
        let Some((name, value)) = self.find(key) else { return Ok(None) };
        let value = value.to_string_lossy().into_owned();
        parse(&value.trim().to_ascii_lowercase()).map(Some).map_err(|reason| Error::InvalidSetting {
            name,
            value,
            reason,
        })
    }
}

/// Turns the report of fatal signals on or off. It is off unless a program or its [`Config`] asks for it.
///
/// While it is on, `SIGSEGV`, `SIGILL`, `SIGFPE`, `SIGABRT`, `SIGBUS` and `SIGTERM` print the signal, the time, the thread,
/// the latest launches and the stack to stderr. The process then dies of that signal. Turning it off puts back the
/// handlers that were there before.
pub fn set_signal_report(is_on: bool) {
    signals::set_reporting(is_on);
}

pub(super) fn settings() -> Result<&'static ProcessSettings> {
    if FIXED.get().is_none() {
        Config::new().init()?;
    }
    Ok(FIXED.get().expect("`init` has fixed them"))
}

/// Warns through `tracing`, or on stderr if there is no subscriber. Few programs have one, and training on the wrong
/// device by accident costs hours.
pub(super) fn warn(message: &str) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!("{message}");
    } else {
        _ = writeln!(std::io::stderr(), "refrain: {message}");
    }
}

impl ProcessSettings {
    /// The source of the default device's name, and the name.
    pub fn device(&self) -> Option<(String, String)> {
        self.config.find("device").map(|(source, name)| (source, name.to_string_lossy().into_owned()))
    }

    /// The plug-ins, which are loaded on first use.
    pub fn plugins(&self) -> &[Result<Plugin>] {
        self.plugin_root.as_deref().map_or(&[], plugin::load_all)
    }

    /// The selected ordinals of a kind of device. Without a selection, that is all `count` of them.
    pub fn selected(&self, kind: &str, count: usize) -> Vec<usize> {
        self.selection.of(kind).map_or_else(|| (0..count).collect(), <[usize]>::to_vec)
    }

    pub fn first_selected(&self, kind: &str) -> usize {
        self.selected(kind, 1).first().copied().unwrap_or(0)
    }

    pub fn expect_selected(&self, kind: &str, ordinal: usize) -> Result<()> {
        if self.selection.of(kind).is_none_or(|listed| listed.contains(&ordinal)) {
            return Ok(());
        }
        Err(Error::DeviceNotFound {
            name: format!("{kind}:{ordinal}"),
            reason: format!("{} does not select it", self.selection_source),
        })
    }
}
