//! Runs a loop with the widest SIMD instructions that the machine has.
//!
//! Code gets those instructions only if it is inlined into a function that enables them, so it is compiled once for each
//! instruction set. Kernels therefore dispatch each small group of loops on its own, and everything around
//! them is compiled once. LLVM's time grows faster than a function's size, so keep the groups small.
//!
//! A few of the standard library's generic functions are not inlined across codegen units, and then have no SIMD either:
//! an array's `map` and `from_fn`, a slice's `fill`, `zip`, and a call through `&impl Fn`. So inner loops use plain indices.

use std::sync::OnceLock;

use bytemuck::Pod;
use pulp::Arch;

static ARCH: OnceLock<Arch> = OnceLock::new();

/// The widest instructions that kernels may use.
#[derive(Clone, Copy)]
pub(crate) enum SimdLimit {
    /// Those that the program was compiled for.
    Baseline,
    Avx2,
    Avx512,
}

/// It must be called before the first kernel runs.
pub(crate) fn limit_simd(limit: SimdLimit) {
    _ = ARCH.set(match (limit, Arch::new()) {
        (SimdLimit::Baseline, _) => Arch::Scalar,
        #[cfg(target_arch = "x86_64")]
        (SimdLimit::Avx2, Arch::V4(simd)) => Arch::V3(*simd),
        (SimdLimit::Avx2 | SimdLimit::Avx512, widest) => widest,
    });
}

/// An instruction set for which there is more than portable code: the JIT, and gathers that permute.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum InstructionSet {
    Avx2,
    Avx512,
}

impl InstructionSet {
    /// The one that kernels use, if it is among these. The JIT knows only Unix's calling convention.
    pub fn current() -> Option<Self> {
        match arch() {
            #[cfg(all(target_arch = "x86_64", unix))]
            Arch::V3(_) => Some(Self::Avx2),
            #[cfg(all(target_arch = "x86_64", unix))]
            Arch::V4(_) => Some(Self::Avx512),
            _ => None,
        }
    }

    /// The `f32`s of a vector.
    #[inline(always)]
    pub fn vector_len(self) -> usize {
        match self {
            Self::Avx2 => 8,
            Self::Avx512 => 16,
        }
    }
}

fn arch() -> Arch {
    *ARCH.get_or_init(Arch::new)
}

/// Calls the version of `op` for this machine. Everything that `op` calls in a loop must be `#[inline(always)]`.
// Inlining would merge the versions without SIMD into one huge caller.
#[inline(never)]
pub(super) fn dispatch(op: impl pulp::WithSimd<Output = ()>) {
    arch().dispatch(op)
}

/// [`dispatch`] within code that knows its instruction set. `body` becomes a function of its own.
///
/// The bound makes `body` a true `FnOnce`. Any other closure is called through a shim that is not inlined, and has no SIMD.
#[inline(always)]
pub(super) fn outlined(simd: impl pulp::Simd, body: impl FnOnce()) {
    simd.vectorize(body)
}

/// It has the bound of [`outlined`].
#[inline(always)]
pub(super) fn dispatch_closure(body: impl FnOnce()) {
    dispatch(body)
}

/// [`dispatch`] for an expression whose plain loops LLVM vectorises.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::backend::cpu::simd::dispatch_closure(
            #[inline(always)]
            move || $body,
        )
    };
}

/// Cuts `0..$len` into pieces, and runs `$body` with the start of each and its length as a constant.
///
/// LLVM's own loops take a short slice element by element. Here each piece is one vector.
macro_rules! for_each_piece {
    ($len:expr, |$start:ident, $n:ident| $body:expr) => {{
        let len = $len;
        let mut $start = 0;
        while $start + 16 <= len {
            const $n: usize = 16;
            $body;
            $start += $n;
        }
        for_each_piece!(@rest len, $start, $n, $body, 8 4 2 1);
    }};
    (@rest $len:ident, $start:ident, $n:ident, $body:expr, $($size:literal)*) => {$(
        if $len & $size != 0 {
            const $n: usize = $size;
            let $start = $len & !(2 * $n - 1);
            $body;
        }
    )*};
}

/// Sets each element of `to` to the `value` at its offset. The first and the last vector overlap those between them, so
/// those are aligned and there is no remainder to take element by element.
#[inline(always)]
pub(super) fn write_each<T: Pod>(to: &mut [T], value: impl Fn(usize) -> T) {
    #[inline(always)]
    fn write_vector<T: Pod, const N: usize>(to: &mut [T; N], start: usize, value: &impl Fn(usize) -> T) {
        let mut vector = [T::zeroed(); N];
        for (i, element) in vector.iter_mut().enumerate() {
            *element = value(start + i);
        }
        *to = vector;
    }
    let len = to.len();
    if len >= 16 {
        let head = 16 - to.as_ptr().addr() / size_of::<T>() % 16;
        write_vector::<T, 16>(piece_mut(to, 0), 0, &value);
        for (number, vector) in to[head..].as_chunks_mut::<16>().0.iter_mut().enumerate() {
            write_vector(vector, head + 16 * number, &value);
        }
        write_vector::<T, 16>(piece_mut(to, len - 16), len - 16, &value);
    } else if len >= 4 {
        for start in [0, 4.min(len - 4), 8.min(len - 4), len - 4] {
            write_vector::<T, 4>(piece_mut(to, start), start, &value);
        }
    } else {
        to.iter_mut().enumerate().for_each(|(i, element)| *element = value(i));
    }
}

#[inline(always)]
pub(super) fn fill<T: Copy>(to: &mut [T], value: T) {
    for element in to {
        *element = value;
    }
}

#[inline(always)]
pub(super) fn fold_into<T: Copy, const N: usize>(totals: &mut [T; N], terms: &[T; N], op: impl Fn(T, T) -> T) {
    let mut results = *terms;
    for i in 0..N {
        results[i] = op(totals[i], results[i]);
    }
    *totals = results;
}

/// The `N` elements from `start` on.
#[inline(always)]
pub(super) fn piece<T, const N: usize>(elements: &[T], start: usize) -> &[T; N] {
    elements[start..].first_chunk().expect("the piece lies in the slice")
}

#[inline(always)]
pub(super) fn piece_mut<T, const N: usize>(elements: &mut [T], start: usize) -> &mut [T; N] {
    elements[start..].first_chunk_mut().expect("the piece lies in the slice")
}

pub(super) use {for_each_piece, vectorized};
