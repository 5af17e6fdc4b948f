//! A grouped matmul, as one GEMM for each group.

use super::SimdFloat;
use crate::backend::cpu::team::Team;
use crate::compile::{Gemm, GemmArgs};
use crate::graph::{Grouped, group_rows};

/// # Safety
/// As for [`run`](super::run).
pub(super) unsafe fn run<T: SimdFloat>(team: &Team, all: &Gemm, grouped: Grouped, args: GemmArgs<usize>) {
    let Gemm { batch: groups, m, n, k, left, right, .. } = *all;
    let one = Gemm { batch: 1, grouped: None, ..*all };
    let from = |[left, right, result]: [usize; 3]| GemmArgs {
        left: args.left + left * size_of::<T>(),
        right: args.right + right * size_of::<T>(),
        result: args.result + result * size_of::<T>(),
        ..args
    };
    // SAFETY: the launch has an end for each group.
    let ends = unsafe { std::slice::from_raw_parts(args.ends as *const i64, groups) };
    // SAFETY: the result has this many rows, and zero bytes are the float 0.
    let clear = |first: usize, rows: usize| unsafe { (args.result as *mut T).add(first * n).write_bytes(0, rows * n) };
    let mut end = 0;
    for (group, rows) in group_rows(ends.iter().copied(), if grouped == Grouped::Rows { m } else { k }).enumerate() {
        end = rows.end;
        let (gemm, right, result) = match grouped {
            Grouped::Rows if rows.is_empty() => continue,
            Grouped::Terms if rows.is_empty() => {
                clear(group * m, m);
                continue;
            }
            Grouped::Rows => (Gemm { m: rows.len(), ..one }, group * right.batch_stride, rows.start * n),
            Grouped::Terms => (Gemm { k: rows.len(), ..one }, rows.start * right.leading_dim, group * m * n),
        };
        // SAFETY: the group's rows lie within the operands and the result.
        unsafe { super::run::<T>(team, &gemm, from([rows.start * left.leading_dim, right, result])) };
    }
    if grouped == Grouped::Rows {
        clear(end, m - end);
    }
}
