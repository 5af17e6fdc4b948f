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
use super::debug::LARGEST_BUFFER_MULTIPLE;
use crate::backend::plugin::{self, Plugin};
use crate::backend::{cpu, cuda, signals};
use crate::base::{Error, Result, nearest};

const FLAG_PREFIX: &str = "--refrain-";
const MAX_THREADS: usize = 1024;

/// The word of each setting's flag, and its variable.
const SETTINGS: [(&str, &str); 8] = [
    ("device", "REFRAIN_DEVICE"),
    ("devices", "REFRAIN_DEVICES"),
    ("threads", "REFRAIN_THREADS"),
    ("log", "REFRAIN_LOG"),
    ("memory-budget", "REFRAIN_MEMORY_BUDGET"),
    ("signal-report", "REFRAIN_SIGNAL_REPORT"),
    ("trace-buffers", "REFRAIN_TRACE_BUFFERS"),
    ("plugin-root", "CUSTOM_DEVICE_ROOT"),
];

static FIXED: OnceLock<Settings> = OnceLock::new();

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
    /// By the setting's word: what to call it in an error, and its value.
    given: BTreeMap<&'static str, (String, OsString)>,
}

pub(super) struct Settings {
    config: Config,
    selection: Selection,
    /// What to call the selection in an error.
    selector: String,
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
        let mut rest = args.iter();
        let mut others = Vec::new();
        while let Some(arg) = rest.next() {
            let text = arg.to_string_lossy();
            let (flag, joined) = text.split_once('=').map_or((&*text, None), |(flag, value)| (flag, Some(value)));
            let Some(word) = flag.strip_prefix(FLAG_PREFIX) else {
                others.push(arg.clone());
                if arg == "--" {
                    others.extend(rest.by_ref().cloned());
                }
                continue;
            };
            let refused = |reason| Error::InvalidSetting { name: "a flag".to_owned(), value: text.to_string(), reason };
            let words = SETTINGS.map(|(word, _)| word);
            let Some(word) = words.into_iter().find(|&own| own == word) else {
                let hint =
                    nearest(word, words).map_or(String::new(), |word| format!("; did you mean {FLAG_PREFIX}{word}?"));
                return Err(refused(format!("there is no such setting{hint}")));
            };
            if joined.is_some() && arg.to_str().is_none() {
                return Err(refused("it is not UTF-8; give the value as an argument of its own".to_owned()));
            }
            let value = joined.map(OsString::from).or_else(|| rest.next().cloned());
            self.given.insert(word, (flag.to_owned(), value.ok_or_else(|| refused("it needs a value".to_owned()))?));
        }
        *args = others;
        Ok(self)
    }

    /// Fixes the settings, and returns true. If they are fixed already, it changes nothing and returns false. A bad value
    /// is an error that names it, and fixes nothing. Any thread may call it.
    pub fn init(self) -> Result<bool> {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock();
        if FIXED.get().is_some() {
            return Ok(false);
        }
        let plugin_root = self.find("plugin-root").map(|(_, folder)| PathBuf::from(folder));
        let plugins = || plugin_root.as_deref().map_or(&[][..], plugin::load_all);
        let is_kind = |kind: &str| kind == "cuda" || plugins().iter().flatten().any(|plugin| plugin.name == kind);
        let (selection, skipped) = self.parsed("devices", |list| Selection::parse(list, is_kind))?.unwrap_or_default();
        let rayons = || std::env::var("RAYON_NUM_THREADS").ok()?.parse().ok();
        let threads = self.parsed("threads", |text| values::count(text, MAX_THREADS))?.or_else(rayons);
        let level = self.parsed("log", values::level)?;
        let is_reported = self.parsed("signal-report", values::switch)?;
        let memory_budget = self.parsed("memory-budget", values::bytes)?;
        // It may fail, so it is the last to be read and the first to take effect.
        self.parsed("trace-buffers", |text| match values::count(text, LARGEST_BUFFER_MULTIPLE)? {
            NonZeroUsize::MIN => Ok(()),
            multiple => cuda::scale_trace_buffers(multiple.get()).map_err(|error| error.to_string()),
        })?;

        threads.into_iter().for_each(cpu::set_threads);
        is_reported.into_iter().for_each(set_signal_report);
        if let Some(level) = level {
            let subscriber = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).finish();
            _ = tracing::subscriber::set_global_default(subscriber);
        }
        let selector = self.find("devices").map(|(name, _)| name).unwrap_or_default();
        let settings = Settings { config: self, selection, selector, memory_budget, plugin_root };
        let selector = &FIXED.get_or_init(|| settings).selector;
        drop(turn);
        skipped.iter().for_each(|id| warn(&format!("{selector}: skipping the negative device number {id}")));
        Ok(true)
    }

    fn with(mut self, word: &'static str, value: impl Into<OsString>) -> Self {
        self.given.insert(word, (format!("Config::{}", word.replace('-', "_")), value.into()));
        self
    }

    /// A setting's name and value. An empty value is none.
    fn find(&self, word: &str) -> Option<(String, OsString)> {
        let (_, variable) = SETTINGS.into_iter().find(|&(own, _)| own == word)?;
        let found = self.given.get(word).cloned().or_else(|| Some((variable.to_owned(), std::env::var_os(variable)?)));
        found.filter(|(_, value)| !value.is_empty())
    }

    fn parsed<T>(&self, word: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
        let Some((name, value)) = self.find(word) else { return Ok(None) };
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

pub(super) fn settings() -> Result<&'static Settings> {
    if FIXED.get().is_none() {
        Config::new().init()?;
    }
    Ok(FIXED.get().expect("`init` has fixed them"))
}

/// Few programs listen to `tracing`, and training on the wrong device by accident costs hours.
pub(super) fn warn(message: &str) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!("{message}");
    } else {
        _ = writeln!(std::io::stderr(), "refrain: {message}");
    }
}

impl Settings {
    /// What names the default device, and that name.
    pub fn device(&self) -> Option<(String, String)> {
        self.config.find("device").map(|(source, name)| (source, name.to_string_lossy().into_owned()))
    }

    /// They are loaded when they are first asked for.
    pub fn plugins(&self) -> &[Result<Plugin>] {
        self.plugin_root.as_deref().map_or(&[], plugin::load_all)
    }

    /// The numbers of a kind's selected devices, if it has `count` of them.
    pub fn selected(&self, kind: &str, count: usize) -> Vec<usize> {
        self.selection.of(kind).map_or_else(|| (0..count).collect(), <[usize]>::to_vec)
    }

    pub fn first(&self, kind: &str) -> usize {
        self.selected(kind, 1).first().copied().unwrap_or(0)
    }

    pub fn expect_selected(&self, kind: &str, ordinal: usize) -> Result<()> {
        if self.selection.of(kind).is_none_or(|listed| listed.contains(&ordinal)) {
            return Ok(());
        }
        Err(Error::DeviceNotFound {
            name: format!("{kind}:{ordinal}"),
            reason: format!("{} does not select it", self.selector),
        })
    }
}
