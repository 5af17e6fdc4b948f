//! Runs the kernel sequences of a GPU's plan, stage by stage, so that tests can check that plan without a GPU. No
//! plan for the CPU has a sequence, so nothing is reserved for one.

use super::fused::{BytecodeCache, CpuArg, Latch, Tasks};
use super::ops;
use super::team::Team;
use crate::base::{DType, Result, memory};
use crate::compile::{GemmArgs, GeneratedGemmArgs, KernelSequence, TakesArgs};

/// # Safety
/// `args` are the launch's own, and nothing else touches their bytes meanwhile.
pub(super) unsafe fn run(team: &Team, sequences: &[KernelSequence], args: &[CpuArg], latch: &Latch<'_>) -> Result<()> {
    for (sequence, first) in KernelSequence::with_args(sequences) {
        let mut args = args[first..][..sequence.arg_count()].to_vec();
        let mut sums: Vec<f32>;
        if let Some(generated) = &sequence.gemm
            && let Some(accumulator) = sequence.stages[0].accumulator
        {
            let gemm = &generated.gemm;
            assert_eq!(gemm.dtype, DType::F32, "the CPU has no 16-bit GEMM");
            sums = memory::collected(std::iter::repeat_n(0.0, gemm.batch * gemm.m * gemm.n))?;
            let GeneratedGemmArgs { left, right } = generated.args(&args[..sequence.gemm_arg_count()]);
            let result = CpuArg { value: sums.as_mut_ptr() as u64, bytes: size_of_val(&sums[..]) };
            args[sequence.gemm_arg_count() + accumulator] = result;
            let [left, right, result] = [left, right, result].map(|arg| arg.value as usize);
            let gemm_args = GemmArgs { left, right, result, scratch: 0, bias: 0, addend: 0, second_result: 0 };
            // SAFETY: the caller vouches for the operands, `sums` holds the result, and there is no bias or addend.
            unsafe { ops::gemm::run::<f32>(team, gemm, gemm_args) };
        }
        for (stage, (_, first)) in sequence.stages.chunks(1).zip(sequence.stages_with_args()) {
            let tasks = Tasks::new(stage, &mut BytecodeCache::default(), team.size());
            let mut reserved = memory::zeroed_bytes(tasks.scratch.reserved_bytes(team))?;
            // SAFETY: passed on from the caller, and `sums` is still alive.
            unsafe { tasks.run(team, &args[first..], latch, &mut reserved) };
        }
    }
    Ok(())
}
