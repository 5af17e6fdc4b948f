//! The kernels of coarse ops. Each is a template in a `.cuh` file, which is instantiated with the op's sizes.
//!
//! An op whose instantiation takes only a few lines has it here.

mod attention;
mod conv;
mod plain_gemm;
mod scatter;

pub(crate) use self::conv::direct_conv;
pub(crate) use self::plain_gemm::plain_gemm;
use super::cpp::CppType;
use super::entry::{EntryPoint, KernelSource};
use super::writer::emit;
use crate::base::DType;
use crate::compile::{GpuSpec, OpWork, ScanKernel, Signature, SortMethod, SortPass, TakesArgs};
use crate::graph::ScanKind;

/// The threads of a block, as in `lanes.cuh`.
const THREADS: usize = 256;

/// The kernel for `op`, unless a library does it.
pub(super) fn generate(op: &OpWork, gpu: GpuSpec) -> Option<KernelSource> {
    match op {
        OpWork::Attention(kernel) => Some(attention::generate(kernel, gpu)),
        OpWork::CachedAttention(kernel) => Some(attention::cached(kernel)),
        OpWork::Conv(kernel) => conv::generate(kernel, gpu),
        OpWork::Gemm(gemm) => gemm.grouped.map(|_| plain_gemm(gemm)),
        OpWork::PersistentLoop(planned) => Some(super::fused::generate_loop(planned, gpu)),
        OpWork::Scan(kernel) => Some(scan(kernel)),
        OpWork::Scatter(kernel) => Some(scatter::scatter(kernel)),
        OpWork::Sort(kernel) => Some(sort(kernel)),
        OpWork::SortedScatter(kernel) => Some(scatter::sorted(kernel, gpu)),
        OpWork::SumSplits(kernel) => Some(conv::sum_splits(kernel, gpu)),
        OpWork::Collective(_) | OpWork::Custom(_) | OpWork::Loop(_) => None,
    }
}

/// A `.cuh` file of function templates over lanes, whose parameters are an element type and then numbers.
struct LaneTemplates {
    text: &'static str,
    args: Signature,
}

impl LaneTemplates {
    /// A kernel of `blocks` blocks that runs `function`.
    #[track_caller]
    fn instantiate(self, function: &str, dtype: DType, numbers: &[usize], blocks: usize) -> KernelSource {
        let mut entry = EntryPoint::named(self.args).include(include_str!("lanes.cuh"));
        emit!(entry.code, "namespace op {{\n{}}}  // namespace op", self.text);
        let numbers: String = numbers.iter().map(|number| format!(", {number}")).collect();
        entry.finish(function, [blocks, THREADS], |code| {
            emit!(code, "op::{function}<{}{numbers}>(params.args);", CppType::from(dtype));
        })
    }
}

fn scan(kernel: &ScanKernel) -> KernelSource {
    let ScanKernel { kind, reversed, dtype, lanes, chunk, only_totals } = *kernel;
    let templates = LaneTemplates { text: include_str!("scan.cuh"), args: kernel.signature() };
    let (function, fold) = match kind {
        ScanKind::Fold(fold) => ("scan_fold", Some(fold as usize)),
        ScanKind::Linear => ("scan_linear", None),
    };
    let flags = [kernel.width() > 1, reversed, only_totals].map(usize::from);
    let numbers = Vec::from_iter(fold.into_iter().chain([lanes.outer, lanes.len, lanes.inner, chunk]).chain(flags));
    templates.instantiate(function, dtype, &numbers, (kernel.chunks() * kernel.width()).div_ceil(THREADS))
}

fn sort(pass: &SortPass) -> KernelSource {
    let SortPass { dtype, lanes, descending, items, group, method, is_first, .. } = *pass;
    let templates = LaneTemplates { text: include_str!("sort.cuh"), args: pass.signature() };
    let sizes = [lanes.points(), lanes.inner, items, group, pass.run(), pass.items_left(), pass.item_bytes()];
    let numbers = [&sizes[..], &[descending, is_first, pass.is_last()].map(usize::from)].concat();
    let groups = lanes.points() * pass.groups();
    match method {
        SortMethod::Select => templates.instantiate("select_least", dtype, &numbers, groups),
        SortMethod::Merge => {
            templates.instantiate("merge_runs", dtype, &numbers, groups * pass.run().div_ceil(SortPass::TILE))
        }
        SortMethod::Sort => {
            let slots = group.next_power_of_two();
            let numbers = [&[slots], &numbers[..]].concat();
            templates.instantiate("sort_tiles", dtype, &numbers, groups.div_ceil(SortPass::TILE / slots))
        }
    }
}
