//! Choosing a device.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, Once};

use super::config::{self, warn};
use crate::backend::Backend;
use crate::backend::cpu::Cpu;
use crate::backend::cuda::{self, Cuda};
use crate::backend::plugin::{Plugin, PluginDevice};
use crate::base::{Error, Result};
use crate::compile::{Machine, Target};

/// A device that exists on this machine. It prints and parses as `cpu`, `cuda:0`, or a plug-in's name with a number.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    kind: String,
    ordinal: usize,
    machine: Machine,
    description: String,
}

const CPU: &str = "cpu";
const CUDA: &str = "cuda";

impl Device {
    /// The device that `REFRAIN_DEVICE` or the [`Config`](crate::Config) names, or an error if it is missing.
    /// With neither, it is the first selected GPU, or else the CPU, with one warning.
    pub fn best() -> Result<Self> {
        static WARNED: Once = Once::new();
        let settings = config::settings()?;
        if let Some((source, name)) = settings.device() {
            return name.parse().map_err(|error| match error {
                Error::DeviceNotFound { name, reason } => {
                    Error::DeviceNotFound { name, reason: format!("{reason} ({source} names it)") }
                }
                other => other,
            });
        }
        Ok(Self::cuda(settings.first_selected(CUDA)).unwrap_or_else(|error| {
            WARNED.call_once(|| warn(&format!("running on the CPU: {error}")));
            Self::cpu()
        }))
    }

    /// Every selected device: the GPUs, the CPU, and those of plug-ins. The errors say why there are no more, and name
    /// each plug-in that could not be loaded.
    pub fn all() -> Vec<Result<Self>> {
        let settings = match config::settings() {
            Ok(settings) => settings,
            Err(error) => return vec![Err(error)],
        };
        let mut devices = match Self::cuda_count() {
            Ok(count) => settings.selected(CUDA, count).into_iter().map(Self::cuda).collect(),
            Err(error) => vec![Err(error)],
        };
        devices.push(Ok(Self::cpu()));
        for plugin in settings.plugins() {
            match plugin {
                Ok(Plugin { name, devices: count, .. }) => {
                    devices.extend(
                        settings.selected(name, *count).into_iter().map(|ordinal| Self::of_plugin(name, ordinal)),
                    );
                }
                Err(error) => devices.push(Err(error.clone())),
            }
        }
        devices
    }

    /// The CPU. It uses every core, or as many threads as `REFRAIN_THREADS` says.
    pub fn cpu() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let description = format!("{}, {cores} cores", std::env::consts::ARCH);
        Self { kind: CPU.to_owned(), ordinal: 0, machine: Machine::Cpu, description }
    }

    /// The GPU with this number.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        config::settings()?.expect_selected(CUDA, ordinal)?;
        let properties = cuda::describe(ordinal)?;
        let machine = Machine::Gpu(properties.gpu);
        let description = format!("{}, {}, {} MiB", properties.name, machine.target(), properties.bytes >> 20);
        Ok(Self { kind: CUDA.to_owned(), ordinal, machine, description })
    }

    /// The number of GPUs that the driver lists, selected or not, or why there is no driver.
    pub(super) fn cuda_count() -> Result<usize> {
        cuda::device_count()
    }

    /// The kind of device that it is, as [`Dump::target`](crate::inspect::Dump::target) takes it.
    pub fn target(&self) -> Target {
        self.machine.target()
    }

    pub(crate) fn machine(&self) -> Machine {
        self.machine
    }

    /// The model and size of the device, for people to read.
    pub fn description(&self) -> &str {
        &self.description
    }

    fn of_plugin(kind: &str, ordinal: usize) -> Result<Self> {
        let Plugin { devices, description, .. } = plugin(kind)?;
        config::settings()?.expect_selected(kind, ordinal)?;
        if ordinal >= *devices {
            let name = format!("{kind}:{ordinal}");
            let reason = format!("the plug-in lists {devices} devices");
            return Err(Error::DeviceNotFound { name, reason });
        }
        Ok(Self { kind: kind.to_owned(), ordinal, machine: Machine::Cpu, description: description.clone() })
    }

    pub(super) fn is_cuda(&self) -> bool {
        self.kind == CUDA
    }

    pub(super) fn cuda_ordinal(&self) -> Option<usize> {
        self.is_cuda().then_some(self.ordinal)
    }

    /// Whether this device's streams can copy straight to the other's memory.
    pub(super) fn can_copy_directly_to(&self, other: &Self) -> bool {
        self.kind == other.kind && (self.is_cuda() || self.ordinal == other.ordinal)
    }

    pub(super) fn open(&self) -> Result<Arc<dyn Backend>> {
        Ok(match &*self.kind {
            CPU => Arc::new(Cpu::new()?),
            CUDA => Arc::new(Cuda::new(self.ordinal)?),
            kind => Arc::new(PluginDevice::new(plugin(kind)?, self.ordinal)?),
        })
    }
}

fn plugin(name: &str) -> Result<&'static Plugin> {
    let plugins = config::settings()?.plugins();
    plugins.iter().flatten().find(|plugin| plugin.name == name).ok_or_else(|| unknown_device(name, plugins))
}

/// The error for an unknown name. It lists the plug-ins that failed to load, since the name may be one of theirs.
fn unknown_device(name: &str, plugins: &[Result<Plugin>]) -> Error {
    let others = plugins.iter().map(|plugin| match plugin {
        Ok(plugin) => format!("; a plug-in has {}:<number>", plugin.name),
        Err(error) => format!("; {error}"),
    });
    let reason = format!("the names are cpu, cuda and cuda:<number>{}", others.collect::<String>());
    Error::DeviceNotFound { name: name.to_owned(), reason }
}

impl FromStr for Device {
    type Err = Error;

    /// A kind without a number stands for its first selected device.
    fn from_str(name: &str) -> Result<Self> {
        let settings = config::settings()?;
        let normalized = name.trim().to_ascii_lowercase();
        let (kind, ordinal) = match normalized.split_once(':') {
            Some((kind, number)) => (kind, number.parse().ok()),
            None => (&*normalized, Some(settings.first_selected(&normalized))),
        };
        match (kind, ordinal) {
            _ if normalized == CPU => Ok(Self::cpu()),
            (CUDA, Some(ordinal)) => Self::cuda(ordinal),
            (_, Some(ordinal)) if plugin(kind).is_ok() => Self::of_plugin(kind, ordinal),
            _ => Err(unknown_device(name, settings.plugins())),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind == CPU { f.pad(CPU) } else { f.pad(&format!("{}:{}", self.kind, self.ordinal)) }
    }
}
