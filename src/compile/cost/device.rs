//! The description of the device that a plan is made for.

use super::Target;
use crate::base::DType;
use crate::graph::Precision;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Machine {
    Cpu,
    Gpu(GpuSpec),
}

/// A GPU. An engine reads the first five fields from its driver, and a [`Target`] takes them from [`GPUS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GpuSpec {
    /// The compute capability: 90 for `sm_90`.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The highest clock of the multiprocessors.
    pub clock_mhz: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// The peak bandwidth of device memory in GB/s, which is also bytes a nanosecond.
    pub bandwidth: usize,
    /// No driver reports these, so they are those of the tabled GPU with the same architecture.
    pub rates: Rates,
}

/// Multiply-adds in one clock of one multiprocessor, on dense operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rates {
    pub f64: usize,
    pub f32: usize,
    /// On tensor cores, with `f32` accumulators. A GPU without TF32 has its `f32` rate here.
    pub tf32: usize,
    pub half: usize,
}

const fn gpu(capability: u32, sms: usize, mhz: usize, shared_kib: usize, gbps: usize, rates: [usize; 4]) -> GpuSpec {
    let [f64, f32, tf32, half] = rates;
    GpuSpec {
        capability,
        multiprocessors: sms,
        clock_mhz: mhz,
        shared_bytes: shared_kib << 10,
        bandwidth: gbps,
        rates: Rates { f64, f32, tf32, half },
    }
}

/// The GPU that the cost model's constants were measured on: an H100 SXM.
pub(super) const H100: GpuSpec = gpu(90, 132, 1980, 227, 3352, [64, 128, 1024, 2048]);

/// A common GPU of each architecture, by NVIDIA's data sheets, from the oldest on.
const GPUS: [GpuSpec; 9] = [
    gpu(70, 80, 1530, 96, 900, [32, 64, 64, 512]),      // V100 SXM2
    gpu(75, 40, 1590, 64, 320, [2, 64, 64, 512]),       // T4
    gpu(80, 108, 1410, 163, 2039, [32, 64, 512, 1024]), // A100 SXM4, 80 GB
    gpu(86, 82, 1695, 99, 936, [2, 128, 128, 256]),     // RTX 3090
    gpu(87, 16, 1300, 163, 205, [2, 128, 512, 1024]),   // Jetson AGX Orin
    gpu(89, 128, 2520, 99, 1008, [2, 128, 128, 256]),   // RTX 4090
    H100,
    gpu(100, 148, 1965, 227, 8000, [64, 128, 2048, 4096]), // B200
    gpu(120, 170, 2407, 99, 1792, [2, 128, 128, 256]),     // RTX 5090
];

impl GpuSpec {
    /// The 32-bit registers of a multiprocessor, on every architecture that Refrain runs on.
    pub const REGISTERS: usize = 1 << 16;
    /// The largest cluster of blocks that every GPU with clusters has.
    pub const MAX_CLUSTER: usize = 8;

    /// The GPU that stands for a compute capability. One that is not tabled is taken for the next older one, with no
    /// more shared memory than every GPU of its time has.
    pub fn tabled(capability: u32) -> Self {
        let older = *GPUS.iter().rfind(|gpu| gpu.capability <= capability).unwrap_or(&GPUS[0]);
        if older.capability == capability {
            return older;
        }
        Self { capability, shared_bytes: if capability < 80 { 64 << 10 } else { 99 << 10 }, ..older }
    }

    /// Whether it has the tensor core instructions of our generated kernels: `mma.sync` in TF32, `bf16` and `f16`.
    pub fn has_mma(self) -> bool {
        self.capability >= 80
    }

    /// Whether it has `cp.async`, which copies to shared memory without registers.
    pub fn has_async_copies(self) -> bool {
        self.capability >= 80
    }

    /// Whether it has `wgmma`, which later architectures have dropped again.
    pub fn has_wgmma(self) -> bool {
        self.capability == 90
    }

    /// Whether it has clusters of blocks.
    pub fn has_clusters(self) -> bool {
        self.capability >= 90
    }

    /// Whether it has programmatic dependent launch.
    pub fn has_pdl(self) -> bool {
        self.capability >= 90
    }
}

impl Machine {
    pub fn gpu(self) -> Option<GpuSpec> {
        if let Self::Gpu(gpu) = self { Some(gpu) } else { None }
    }

    pub fn target(self) -> Target {
        self.gpu().map_or(Target::Cpu, |gpu| Target::Sm(gpu.capability))
    }

    /// Whether an op of this precision may round its operands of this type to TF32.
    pub fn uses_tf32(self, precision: Option<Precision>, dtype: DType) -> bool {
        precision == Some(Precision::Tf32) && dtype == DType::F32 && self != Self::Cpu
    }
}

impl From<Target> for Machine {
    fn from(target: Target) -> Self {
        match target {
            Target::Cpu => Self::Cpu,
            Target::Sm(capability) => Self::Gpu(GpuSpec::tabled(capability)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_gives_the_data_sheets_peak_rates() {
        let teraflops = |capability, rate: fn(Rates) -> usize| {
            let gpu = GpuSpec::tabled(capability);
            (2 * rate(gpu.rates) * gpu.multiprocessors * gpu.clock_mhz + 500_000) / 1_000_000
        };
        assert_eq!([70, 75, 80, 86, 89].map(|sm| teraflops(sm, |rates| rates.half)), [125, 65, 312, 71, 165]);
        assert_eq!([75, 86, 89, 90, 120].map(|sm| teraflops(sm, |rates| rates.f32)), [8, 36, 83, 67, 105]);
    }

    #[test]
    fn an_unknown_architecture_is_planned_with_caution() {
        assert!(GPUS.is_sorted_by_key(|gpu| gpu.capability));
        assert_eq!(GpuSpec::tabled(103), GpuSpec { capability: 103, shared_bytes: 99 << 10, ..GpuSpec::tabled(100) });
        assert_eq!(GpuSpec::tabled(0).shared_bytes, 64 << 10);
    }
}
