//! Choosing a device.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, Once};

use crate::backend::Backend;
use crate::backend::cpu::Cpu;
use crate::backend::cuda::{self, Cuda};
use crate::base::{Error, Result};
use crate::compile::Target;

/// A device that exists on this machine. It prints and parses as `cpu` or `cuda:0`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The number of a GPU.
    ordinal: Option<usize>,
    target: Target,
    description: String,
}

impl Device {
    /// The device that `REFRAIN_DEVICE` names (`cpu`, `cuda`, `cuda:1`), or an error if it is missing.
    /// With that variable unset it is the first GPU, or else the CPU, with one warning.
    pub fn best() -> Result<Self> {
        static WARNED: Once = Once::new();
        match std::env::var_os("REFRAIN_DEVICE").filter(|name| !name.is_empty()) {
            Some(name) => name.to_string_lossy().parse().map_err(|error| match error {
                Error::DeviceNotFound { name, reason } => {
                    Error::DeviceNotFound { name, reason: format!("{reason} (REFRAIN_DEVICE names it)") }
                }
                other => other,
            }),
            None => Ok(Self::cuda(0).unwrap_or_else(|error| {
                WARNED.call_once(|| {
                    // Few programs listen to `tracing`, and training on the CPU by accident costs hours.
                    if tracing::dispatcher::has_been_set() {
                        tracing::warn!(%error, "running on the CPU");
                    } else {
                        use std::io::Write;
                        _ = writeln!(std::io::stderr(), "refrain: running on the CPU: {error}");
                    }
                });
                Self::cpu()
            })),
        }
    }

    /// The CPU. It uses every core, or as many as `RAYON_NUM_THREADS` says.
    pub fn cpu() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { ordinal: None, target: Target::Cpu, description: format!("{}, {cores} cores", std::env::consts::ARCH) }
    }

    /// The GPU with this number.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let gpu = cuda::describe(ordinal)?;
        let target = Target::Sm(gpu.capability);
        Ok(Self {
            ordinal: Some(ordinal),
            target,
            description: format!("{}, {target}, {} MiB", gpu.name, gpu.bytes >> 20),
        })
    }

    /// The number of GPUs that the driver lists, or why there is no driver.
    pub fn cuda_count() -> Result<usize> {
        cuda::device_count()
    }

    /// What plans for this device are made for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The model and size of the device, for people to read.
    pub fn description(&self) -> &str {
        &self.description
    }

    pub(super) fn open(&self) -> Result<Arc<dyn Backend>> {
        Ok(match self.ordinal {
            Some(ordinal) => Arc::new(Cuda::new(ordinal)?),
            None => Arc::new(Cpu::new()?),
        })
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let plain = name.trim().to_ascii_lowercase();
        match (plain.as_str(), plain.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::cpu()),
            ("cuda", _) => Self::cuda(0),
            (_, Some(Ok(ordinal))) => Self::cuda(ordinal),
            _ => Err(Error::DeviceNotFound {
                name: name.to_owned(),
                reason: "the names are cpu, cuda and cuda:<number>".to_owned(),
            }),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.ordinal.map_or("cpu".to_owned(), |ordinal| format!("cuda:{ordinal}")))
    }
}
