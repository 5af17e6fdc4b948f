//! How users name the device that a dump or a diff plans for.

use std::fmt;

/// The kind of device that a plan is made for. It is plain data: planning for a GPU needs none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// The CPU back end.
    Cpu,
    /// An NVIDIA GPU of this compute capability: 90 stands for `sm_90`. A dump plans for a common GPU of that
    /// capability, such as the H100, and an engine for the very GPU that it has.
    Sm(u32),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Sm(capability) => write!(f, "sm_{capability}"),
        }
    }
}
