//! Matmul on the CPU: a cache-blocked GEMM in the style of BLIS.
//!
//! The right operand is packed, a block at a time, into panels that stay in the L2 cache. A strip of a few rows of the
//! left operand stays in L1, and the microkernel multiplies it with each panel, with its accumulators in registers.
//!
//! Each dot product adds its terms in order, in blocks whose length depends only on `k`. So the result has the same bits
//! however the rows and columns are split between threads.

mod grouped;
mod microkernel;
mod narrow;
mod pack;
#[cfg(test)]
mod tests;

use std::ops::Range;

use pulp::Simd;

pub(super) use self::microkernel::SimdFloat;
use self::microkernel::{Microkernel, STRIP_ROWS};
pub(super) use self::pack::transpose;
use crate::backend::cpu::scratch::Scratch;
use crate::backend::cpu::simd;
use crate::backend::cpu::team::{Team, share};
use crate::base::DType;
use crate::compile::{Gemm, GemmArgs, GemmOutputs, MatrixLayout};

/// The longest block along `k`.
const MAX_BLOCK_K: usize = 384;
/// The bytes of a block of panels: half of a small L2 cache.
const BLOCK_BYTES: usize = 256 << 10;
/// A column-major left operand that spans no more than this stays in L1, so it is read in place and not packed.
const MAX_UNPACKED_BYTES: usize = 16 << 10;
/// The rows of a larger left operand that are packed at once, which fill whole cache lines.
const BLOCK_M: usize = 8 * STRIP_ROWS;
/// The fewest multiply-adds that are worth another thread.
const MIN_THREAD_WORK: usize = 1 << 17;
/// With no more multiply-adds than this, a GEMM takes less time element by element than it would to pack.
const MAX_TINY_WORK: usize = 128;
/// So does one with no more than this for each step of `k`. A vector would be nearly empty.
const MAX_THIN_WORK: usize = 2;
/// A GEMM of many rows is computed column by column if a row has no more multiply-adds and results than this together.
const MAX_TALL_ROW_WORK: usize = 12;
/// The rows that it takes at a time, and the fewest that it has.
const TALL_BLOCK_ROWS: usize = 64;
/// With this many rows, a task spends little of its time on packing panels.
const EFFICIENT_TASK_ROWS: usize = 512;
/// Tasks get columns in multiples of this, which fill a cache line.
pub(super) const COLUMN_UNIT: usize = 16;

/// A strided matrix in memory, without its size. The strides are in elements.
#[derive(Clone, Copy)]
pub(super) struct MatrixPtr<T> {
    start: *mut T,
    row_stride: usize,
    column_stride: usize,
}

// SAFETY: it is only an address. Whoever reads or writes through it has to rule out races.
unsafe impl<T> Sync for MatrixPtr<T> {}

impl<T> MatrixPtr<T> {
    #[inline(always)]
    fn row_major(start: *mut T, leading_dim: usize) -> Self {
        Self { start, row_stride: leading_dim, column_stride: 1 }
    }

    /// A row-major matrix that starts `offset` elements after `address`.
    pub fn from_address(address: usize, offset: usize, leading_dim: usize) -> Self {
        Self::row_major((address as *mut T).wrapping_add(offset), leading_dim)
    }

    /// A row-major matrix over `elements`.
    pub fn from_slice(elements: &mut [T], leading_dim: usize) -> Self {
        Self::row_major(elements.as_mut_ptr(), leading_dim)
    }

    /// The transpose.
    pub fn t(self) -> Self {
        Self { start: self.start, row_stride: self.column_stride, column_stride: self.row_stride }
    }

    #[inline(always)]
    pub fn element(&self, row: usize, column: usize) -> *mut T {
        self.start.wrapping_add(row * self.row_stride + column * self.column_stride)
    }

    /// The submatrix whose first element is at `row` and `column`.
    #[inline(always)]
    pub fn offset(self, row: usize, column: usize) -> Self {
        Self { start: self.element(row, column), ..self }
    }

    #[inline(always)]
    fn is_row_major(&self) -> bool {
        self.column_stride == 1
    }
}

/// A triangular structure that lets a GEMM skip work. Causal attention has one in the tiles on its diagonal.
#[derive(Clone, Copy)]
pub(super) enum Triangle {
    /// A row of the result is needed only up to its diagonal, and on to the next multiple of [`COLUMN_UNIT`].
    LowerResult,
    /// The left operand is zero above its diagonal.
    LowerLeft,
    /// The left operand is zero below its diagonal.
    UpperLeft,
}

/// `out = alpha * left * right + addends`. `out` and the addends are row-major, and the operands may be column-major.
#[derive(Clone, Copy)]
pub(super) struct CpuGemm<T> {
    out: MatrixPtr<T>,
    left: MatrixPtr<T>,
    right: MatrixPtr<T>,
    /// `out` is `m` by `n`, `left` is `m` by `k`, and `right` is `k` by `n`.
    m: usize,
    n: usize,
    k: usize,
    alpha: T,
    addends: [Option<MatrixPtr<T>>; 2],
    triangle: Option<Triangle>,
}

impl<T: SimdFloat> CpuGemm<T> {
    pub fn new([out, left, right]: [MatrixPtr<T>; 3], [m, n, k]: [usize; 3]) -> Self {
        Self { out, left, right, m, n, k, alpha: T::ONE, addends: [None; 2], triangle: None }
    }

    pub fn alpha(self, alpha: T) -> Self {
        Self { alpha, ..self }
    }

    /// Whether the result is added to what `out` holds, like a `beta` of 1 in BLAS. It replaces any other addends.
    pub fn accumulate(self, accumulates: bool) -> Self {
        Self { addends: [accumulates.then_some(self.out), None], ..self }
    }

    pub fn triangle(self, triangle: Option<Triangle>) -> Self {
        Self { triangle, ..self }
    }

    /// The ranges along `n` and `k` that the triangle does not let these rows skip.
    #[inline(always)]
    fn needed_ranges(&self, rows: &Range<usize>) -> [Range<usize>; 2] {
        let Self { n, k, .. } = *self;
        match self.triangle {
            None => [0..n, 0..k],
            Some(Triangle::LowerResult) => [0..rows.end.next_multiple_of(COLUMN_UNIT), 0..k],
            Some(Triangle::LowerLeft) => [0..n, 0..rows.end],
            Some(Triangle::UpperLeft) => [0..n, rows.start..k],
        }
    }

    /// The GEMM for a rectangle of the result. It has no triangle.
    #[inline(always)]
    fn sub_gemm(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let offset = |matrix: MatrixPtr<T>| matrix.offset(rows.start, columns.start);
        Self {
            out: offset(self.out),
            left: self.left.offset(rows.start, 0),
            right: self.right.offset(0, columns.start),
            m: rows.len(),
            n: columns.len(),
            k: self.k,
            alpha: self.alpha,
            addends: [self.addends[0].map(offset), self.addends[1].map(offset)],
            triangle: None,
        }
    }

    /// Runs the GEMM on this thread.
    ///
    /// # Safety
    /// The matrices have their sizes. Nothing else touches `out`, or writes the other matrices.
    pub unsafe fn run(&self) {
        simd::dispatch(GemmCall(self));
    }

    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn run_parallel(&self, team: &Team) {
        let Self { m, n, k, .. } = *self;
        let threads = (m * n.max(COLUMN_UNIT) * k / MIN_THREAD_WORK).clamp(1, team.size());
        let strips = m.div_ceil(STRIP_ROWS);
        let column_units = n.div_ceil(COLUMN_UNIT);
        // A task packs its columns of the right operand, and reads or packs its rows of the left one. These are the costs
        // for one element, in multiply-adds.
        let right_cost = if self.right.is_row_major() { 8 } else { 16 };
        let left_cost = if self.left.is_row_major() { 4 } else { 8 };
        let task_cost = |&[m_splits, n_splits]: &[usize; 2]| {
            let rows = strips.div_ceil(m_splits) * STRIP_ROWS;
            let columns = column_units.div_ceil(n_splits) * COLUMN_UNIT;
            let cost = rows * columns + right_cost * columns + left_cost * rows;
            // The kernels around a matmul split by rows, so a split by columns moves data between the cores' caches.
            cost + if n_splits > 1 { cost / 16 } else { 0 }
        };
        let grids = (1..=threads).rev().map(|m_splits| [m_splits.min(strips), (threads / m_splits).min(column_units)]);
        let [m_splits, n_splits] = grids.min_by_key(task_cost).expect("there is a thread");
        // With more tasks than threads, the others can steal the work of a thread that was held up.
        let m_splits = m_splits * (m / m_splits / EFFICIENT_TASK_ROWS).max(1);
        team.for_each(m_splits * n_splits, |task| {
            let shard = |index: usize, splits: usize, unit: usize, len: usize| {
                let start = |index: usize| len.min(len.div_ceil(unit) * index / splits * unit);
                start(index)..start(index + 1)
            };
            let rows = shard(task / n_splits, m_splits, STRIP_ROWS, m);
            let columns = shard(task % n_splits, n_splits, COLUMN_UNIT, n);
            // SAFETY: passed on from the caller, and no other task has this rectangle of `out`.
            unsafe { self.sub_gemm(rows, columns).run() }
        });
    }

    /// Computes one element after another.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_scalar(&self) {
        for row in 0..self.m {
            for column in 0..self.n {
                // SAFETY: passed on from the caller.
                unsafe {
                    let terms = (0..self.k).map(|k| *self.left.element(row, k) * *self.right.element(k, column));
                    let addends = self.addends.iter().flatten().map(|addend| *addend.element(row, column));
                    *self.out.element(row, column) =
                        addends.fold(terms.fold(T::zeroed(), T::plus) * self.alpha, T::plus);
                }
            }
        }
    }

    /// Like [`run_scalar`](Self::run_scalar), with the rows innermost, so that the loops over few columns and terms cost little.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_tall(&self) {
        for rows in blocks(self.m, TALL_BLOCK_ROWS) {
            for column in 0..self.n {
                let mut sums = [T::zeroed(); TALL_BLOCK_ROWS];
                let sums = &mut sums[..rows.len()];
                // SAFETY: passed on from the caller.
                unsafe {
                    for k in 0..self.k {
                        let left = self.left.offset(rows.start, k);
                        let right = *self.right.element(k, column);
                        sums.iter_mut().enumerate().for_each(|(row, sum)| *sum = *sum + *left.element(row, 0) * right);
                    }
                    sums.iter_mut().for_each(|sum| *sum = *sum * self.alpha);
                    for addend in self.addends.iter().flatten().map(|addend| addend.offset(rows.start, column)) {
                        sums.iter_mut().enumerate().for_each(|(row, sum)| *sum = *sum + *addend.element(row, 0));
                    }
                    let out = self.out.offset(rows.start, column);
                    sums.iter().enumerate().for_each(|(row, &sum)| *out.element(row, 0) = sum);
                }
            }
        }
    }

    /// The cache-blocking loops, around a microkernel that is `VECTORS` vectors wide.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn run_blocked<S: Simd, const VECTORS: usize>(&self, simd: S) {
        let Self { m, n, k, .. } = *self;
        let panel_width = VECTORS * T::vector_len::<S>();
        let block_k = even_block_len(k, MAX_BLOCK_K, 8);
        let packs_left = !self.left.is_row_major()
            && n > panel_width
            && self.left.column_stride * block_k * size_of::<T>() > MAX_UNPACKED_BYTES;
        // If the whole packed left operand fits beside the panels, it serves every block of columns.
        let packs_left_once = packs_left && k <= block_k && m * block_k * size_of::<T>() <= BLOCK_BYTES / 2;
        let block_bytes = if packs_left_once { BLOCK_BYTES / 2 } else { BLOCK_BYTES };
        let block_n = even_block_len(n, block_bytes / size_of::<T>() / block_k, panel_width);
        let packed_rows = if packs_left_once { m.next_multiple_of(BLOCK_M) } else { BLOCK_M };
        let mut scratch = Scratch::<T>::new(block_k * (block_n + packed_rows));
        let (panels, strips) = scratch.split_at_mut(block_k * block_n);
        for columns in blocks(n, block_n) {
            for k_range in blocks(k, block_k) {
                let mut block = self.sub_gemm(0..m, columns.clone());
                let depth = k_range.len();
                if k_range.start > 0 {
                    block = block.accumulate(true);
                }
                let right = block.right.offset(k_range.start, 0);
                // SAFETY: these rows and columns lie within the right operand.
                unsafe { pack::panels(right, [depth, columns.len()], [panel_width, T::vector_len::<S>()], panels) };
                for row_block in blocks(m, BLOCK_M) {
                    let left = block.left.offset(row_block.start, k_range.start);
                    let strips = &mut strips[if packs_left_once { row_block.start * depth } else { 0 }..];
                    if packs_left && !(packs_left_once && columns.start > 0) {
                        // SAFETY: these rows and columns lie within the left operand.
                        unsafe { pack::panels(left.t(), [depth, row_block.len()], [STRIP_ROWS, 1], strips) };
                    }
                    for rows in blocks(row_block.len(), STRIP_ROWS) {
                        let strip = match packs_left {
                            true => MatrixPtr::from_slice(&mut strips[rows.start * depth..], STRIP_ROWS).t(),
                            false => left.offset(rows.start, 0),
                        };
                        let rows = row_block.start + rows.start..row_block.start + rows.end;
                        let [needed_columns, needed_k] = self.needed_ranges(&rows);
                        let gemm = &block.sub_gemm(rows, relative_to_block(needed_columns, &columns));
                        let k_range = relative_to_block(needed_k, &k_range);
                        // SAFETY: the strip has the rows of `gemm`, and the caller answers for its result and addends.
                        unsafe { Microkernel::<T, S, VECTORS> { simd, gemm, strip, panels, depth, k_range }.run() };
                    }
                }
            }
        }
    }
}

/// Only [`CpuGemm::run`] makes one, and passes its safety contract on.
struct GemmCall<'a, T>(&'a CpuGemm<T>);

impl<T: SimdFloat> pulp::WithSimd for GemmCall<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // SAFETY: see the type.
        unsafe {
            // The accumulators take three quarters of the registers.
            if const { S::REGISTER_COUNT >= 32 } {
                self.0.run_blocked::<S, 4>(simd)
            } else {
                self.0.run_blocked::<S, 2>(simd)
            }
        }
    }
}

/// The length, a multiple of `unit`, that cuts `len` into the fewest equal blocks of about `max_len` or less.
fn even_block_len(len: usize, max_len: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(max_len)).next_multiple_of(unit)
}

/// The intersection of `range` and `block`, counted from the start of `block`.
#[inline(always)]
fn relative_to_block(range: Range<usize>, block: &Range<usize>) -> Range<usize> {
    let relative = |index: usize| index.clamp(block.start, block.end) - block.start;
    relative(range.start)..relative(range.end)
}

/// Cuts `0..len` into ranges of `block_len`. The last may be shorter.
#[inline(always)]
fn blocks(len: usize, block_len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(block_len)).map(move |index| index * block_len..len.min((index + 1) * block_len))
}

/// # Safety
/// As in [`ops`](crate::backend::cpu::ops).
pub(in crate::backend::cpu) unsafe fn run<T: SimdFloat>(team: &Team, matmul: &Gemm, args: GemmArgs<usize>) {
    let Gemm { batch, m, n, k, outputs, .. } = *matmul;
    assert_eq!(outputs, GemmOutputs::Sum, "the compiler widens 16-bit matmuls");
    if let Some(grouped) = matmul.grouped {
        // SAFETY: passed on from the caller.
        return unsafe { grouped::run::<T>(team, matmul, grouped, args) };
    }
    match matmul.right_dtype {
        // SAFETY: passed on from the caller.
        DType::BF16 => return unsafe { narrow::run::<half::bf16>(team, matmul, args) },
        // SAFETY: the same.
        DType::F16 => return unsafe { narrow::run::<half::f16>(team, matmul, args) },
        DType::F32 | DType::F64 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => {}
    }
    let gemm = |i: usize| one_of_batch::<T>(matmul, args, i);
    let is_tall = m >= TALL_BLOCK_ROWS && n * (k + 1) <= MAX_TALL_ROW_WORK;
    if is_tall || m * n * k <= MAX_TINY_WORK.max(MAX_THIN_WORK * k) {
        let run = if is_tall { CpuGemm::run_tall } else { CpuGemm::run_scalar };
        let tasks = team.task_count(batch * m * n * k, MIN_THREAD_WORK / COLUMN_UNIT);
        let parts = (tasks / batch).clamp(1, m);
        let part = |i: usize| gemm(i / parts).sub_gemm(share(m, parts, i % parts), 0..n);
        // SAFETY: as below, and each part has its own rows.
        return team.for_each_share(batch * parts, tasks, |i| unsafe { run(&part(i)) });
    }
    // SAFETY: the caller's memory holds `batch` matrices with these strides, and each `i` has its own result. A matmul
    // with addends has a batch of 1.
    unsafe {
        if batch < team.size() {
            return (0..batch).for_each(|i| gemm(i).run_parallel(team));
        }
        let per_task = MIN_THREAD_WORK.div_ceil(m * n.max(COLUMN_UNIT) * k);
        team.for_each(batch.div_ceil(per_task), |task| {
            (task * per_task..batch.min((task + 1) * per_task)).for_each(|i| gemm(i).run())
        });
    }
}

/// The GEMM for matrix `i` of a launch's batch.
fn one_of_batch<T: SimdFloat>(matmul: &Gemm, args: GemmArgs<usize>, i: usize) -> CpuGemm<T> {
    let Gemm { m, n, k, left, right, .. } = *matmul;
    let bias = matmul.bias.then(|| MatrixPtr::from_address(args.bias, 0, 0));
    let addend = matmul.addend.then(|| MatrixPtr::from_address(args.addend, 0, n));
    let operand = |address, layout: MatrixLayout| {
        let matrix = MatrixPtr::from_address(address, i * layout.batch_stride, layout.leading_dim);
        if layout.column_major { matrix.t() } else { matrix }
    };
    let result = MatrixPtr::from_address(args.result, i * m * n, n);
    let matrices = [result, operand(args.left, left), operand(args.right, right)];
    CpuGemm { addends: [bias, addend], ..CpuGemm::new(matrices, [m, n, k]) }
}
