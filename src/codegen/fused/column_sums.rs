//! Row kernels that also sum columns, as a norm's backward pass does for its weights.
//!
//! A block takes a chunk of rows, a few at a time. Each thread keeps to its columns, and so holds their sums in registers.

use super::loops::{LoopWriter, vector_type};
use super::prefetch::Prefetch;
use super::tiling::ThreadTiling;
use crate::base::DType;
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{ColumnSums, FusedKernel};

/// Declares `c3` for the summed parameter `a3`, with this many vectors of zeros.
pub(super) fn declare_sums(code: &mut CodeWriter, kernel: &FusedKernel, vector: usize, count: usize) {
    for param in kernel.summed_params() {
        emit!(code, "{} c{param}[{count}] = {{}};", vector_type(DType::F32, vector));
    }
}

impl LoopWriter<'_> {
    pub fn rows_with_column_sums(mut self, code: &mut CodeWriter, sums: &ColumnSums, prefetched: &[Prefetch<'_>]) {
        code.note_generator();
        let ThreadTiling { groups, lane_threads, iterations, vector, .. } = self.tiling;
        let ColumnSums { rows, columns, .. } = *sums;
        let turns = rows / groups;
        declare_sums(code, self.kernel, vector, iterations);
        emit!(code, "const u32 chunk = block;");
        emit!(code, "#pragma unroll 1");
        code.block(format_args!("for (u32 block = chunk * {turns}; block < (chunk + 1) * {turns}; ++block)"), |code| {
            self.reduction(code, prefetched, &[]);
            if lane_threads > super::tiling::WARP {
                emit!(code, "__syncthreads();");
            }
        });

        let threads = self.tiling.threads();
        let first_column = if vector > 1 { "r0" } else { "r" };
        emit!(code, "const u32 group = threadIdx.x / {lane_threads}, lane_thread = threadIdx.x % {lane_threads};");
        emit!(code, "__shared__ __align__(16) float sums[{groups}][{columns}];");
        for param in &sums.params {
            self.iterate(code, |code| {
                emit!(code, "*({}*)&sums[group][{first_column}] = c{param}[i];", vector_type(DType::F32, vector));
            });
            emit!(code, "__syncthreads();");
            code.block(format_args!("for (u32 r = threadIdx.x; r < {columns}; r += {threads})"), |code| {
                emit!(code, "float total = 0;");
                emit!(code, "EACH(other, {groups}) total += sums[other][r];");
                emit!(code, "a{param}[idx(chunk) * {columns} + r] = total;");
            });
            emit!(code, "__syncthreads();");
        }
    }
}
