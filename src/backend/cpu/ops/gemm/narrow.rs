//! A GEMM of a few rows whose right operand has 16 bits, as in decoding with such weights.
//!
//! It is bound by reading that operand. So each task widens some columns into the cache, and they never reach memory in `f32`.

use half::slice::HalfFloatSliceExt;

use super::{COLUMN_UNIT, CpuGemm, MatrixPtr};
use crate::backend::cpu::scratch::Scratch;
use crate::backend::cpu::team::Team;
use crate::compile::{Gemm, GemmArgs};

/// The widened elements of one task, which fit the L2 cache beside the GEMM's panels.
const BLOCK_ELEMENTS: usize = 1 << 16;

/// # Safety
/// As in [`ops`](crate::backend::cpu::ops), and the right operand holds `Narrow`s.
pub(super) unsafe fn run<Narrow>(team: &Team, matmul: &Gemm, args: GemmArgs<usize>)
where
    [Narrow]: HalfFloatSliceExt,
{
    let Gemm { m, n, k, right, .. } = *matmul;
    let block_columns = (BLOCK_ELEMENTS / k / COLUMN_UNIT).max(1) * COLUMN_UNIT;
    team.for_each(n.div_ceil(block_columns), |task| {
        let columns = task * block_columns..n.min((task + 1) * block_columns);
        let line_len = if right.column_major { k } else { columns.len() };
        let first = columns.start * if right.column_major { right.leading_dim } else { 1 };
        let mut widened = Scratch::<f32>::new(k * columns.len());
        for (line, to) in widened.chunks_exact_mut(line_len).enumerate() {
            let start = (args.right as *const Narrow).wrapping_add(first + line * right.leading_dim);
            // SAFETY: this part of a row or column lies within the right operand.
            unsafe { std::slice::from_raw_parts(start, line_len) }.convert_to_f32_slice(to);
        }
        let block = MatrixPtr::from_slice(&mut widened, line_len);
        let block = if right.column_major { block.t() } else { block };
        let gemm = CpuGemm { right: block, ..super::one_of_batch(matmul, args, 0).sub_gemm(0..m, columns) };
        // SAFETY: no other task has these columns of the result, and `widened` has `k` rows of them.
        unsafe { gemm.run() }
    });
}
