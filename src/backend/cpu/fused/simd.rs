//! Runs a loop with the widest SIMD instructions that the machine has.
//!
//! Code gets those instructions only if it is inlined into a function that enables them, so it is compiled once for each
//! instruction set. The interpreter therefore dispatches each small group of loops on its own, and everything around
//! them is compiled once. LLVM's time grows faster than a function's size, so keep the groups small.

/// Calls the version of `op` for this machine. Everything that `op` calls in a loop must be `#[inline(always)]`.
// Inlining would merge the versions without SIMD into one huge caller.
#[inline(never)]
pub(super) fn dispatch(op: impl pulp::WithSimd<Output = ()>) {
    pulp::Arch::new().dispatch(op)
}

/// The bound makes `body` a true `FnOnce`. Any other closure is called through a shim that is not inlined, and has no SIMD.
#[inline(always)]
pub(super) fn dispatch_closure(body: impl FnOnce()) {
    dispatch(body)
}

/// [`dispatch`] for an expression whose plain loops LLVM vectorises.
macro_rules! vectorized {
    ($body:expr) => {
        super::simd::dispatch_closure(
            #[inline(always)]
            move || $body,
        )
    };
}

pub(super) use vectorized;
