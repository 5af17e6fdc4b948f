//! Runs the kernel sequences of a GPU's plan, stage by stage, so that tests can check that plan without a GPU. No
//! plan for the CPU has a sequence, so nothing is reserved for one.

use super::fused::{BytecodeCache, CpuArg, Latch, Tasks};
use super::ops;
use super::team::Team;
use crate::base::{DType, Result, Value, memory};
use crate::compile::{ColumnSums, Gemm, GemmArgs, GeneratedGemmArgs, KernelSequence, TakesArgs};

/// # Safety
/// `args` are the launch's own, and nothing else touches their bytes meanwhile.
pub(super) unsafe fn run(team: &Team, sequences: &[KernelSequence], args: &[CpuArg], latch: &Latch<'_>) -> Result<()> {
    for (sequence, first) in KernelSequence::with_args(sequences) {
        let mut args = args[first..][..sequence.arg_count()].to_vec();
        let mut sums: Vec<f32>;
        if let Some(generated) = &sequence.gemm
            && let Some(accumulator) = sequence.stages[0].accumulator
        {
            let gemm = &Gemm { dtype: DType::F32, right_dtype: DType::F32, result_dtype: DType::F32, ..generated.gemm };
            sums = memory::collected(std::iter::repeat_n(0.0, gemm.result_rows() * gemm.n))?;
            let GeneratedGemmArgs { left, right, ends } = generated.args(&args[..sequence.gemm_arg_count()]);
            let result = CpuArg { value: sums.as_mut_ptr() as u64, bytes: size_of_val(&sums[..]) };
            args[sequence.gemm_arg_count() + accumulator] = result;
            // SAFETY: the caller vouches for the operands.
            let operands = [left, right].map(|arg| unsafe { widened(arg, generated.gemm.dtype) });
            let [left, right, result] =
                [operands[0].as_ptr() as usize, operands[1].as_ptr() as usize, result.value as usize];
            let ends = ends.value as usize;
            let gemm_args = GemmArgs { left, right, ends, result, scratch: 0, bias: 0, addend: 0, second_result: 0 };
            // SAFETY: `operands` have the layouts of the GEMM's, `sums` holds the result, and there is no bias or addend.
            unsafe { ops::gemm::run::<f32>(team, gemm, gemm_args) };
        }
        for (stage, (_, first)) in sequence.stages.chunks(1).zip(sequence.stages_with_args()) {
            let tasks = Tasks::new(stage, &mut BytecodeCache::default(), team.size());
            let mut reserved = memory::zeroed_bytes(tasks.scratch.reserved_bytes(team))?;
            let mut own_args = args[first..].to_vec();
            let mut terms = vec![vec![0.0_f32; stage[0].lanes.elements()]; stage[0].summed_params().len()];
            for (&param, terms) in stage[0].summed_params().iter().zip(&mut terms) {
                own_args[param] = CpuArg { value: terms.as_mut_ptr() as u64, bytes: size_of_val(&terms[..]) };
            }
            // SAFETY: passed on from the caller, and `sums` and `terms` are still alive.
            unsafe { tasks.run(team, &own_args, latch, &mut reserved) };
            let Some(ColumnSums { rows, columns, params }) = &stage[0].column_sums else { continue };
            for (param, terms) in params.iter().zip(terms) {
                let sums = terms.chunks(rows * columns).flat_map(|chunk| {
                    (0..*columns).map(|column| chunk[column..].iter().step_by(*columns).sum::<f32>())
                });
                let to = args[first + param].value as *mut f32;
                // SAFETY: the argument has a row for each chunk.
                sums.enumerate().for_each(|(position, sum)| unsafe { to.add(position).write(sum) });
            }
        }
    }
    Ok(())
}

/// # Safety
/// The argument may be read.
unsafe fn widened(arg: CpuArg, dtype: DType) -> Vec<f32> {
    // SAFETY: passed on from the caller.
    let bytes = unsafe { std::slice::from_raw_parts(arg.value as *const u8, arg.bytes) };
    bytes.chunks(dtype.size()).map(|element| Value::read(dtype, element).float() as f32).collect()
}
