//! Runs the chains of a GPU's plan, stage by stage, so that tests can check that plan without a GPU.

use std::collections::HashMap;

use super::fused::{Argument, Latch, Tasks};
use super::product::matmul;
use super::team::Team;
use crate::base::DType;
use crate::compile::{Chain, Tiled};

/// # Safety
/// `args` are the launch's own, and nothing else touches their bytes meanwhile.
pub(super) unsafe fn run(team: &Team, chains: &[Chain], args: &[Argument], latch: &Latch<'_>) {
    let mut rest = &mut args.to_vec()[..];
    for chain in chains {
        let args = rest.split_off_mut(..chain.args()).expect("it has its arguments");
        let mut sums = Vec::<f32>::new();
        if let (Some(Tiled { product, .. }), Some(param)) = (&chain.product, chain.stages[0].product) {
            assert_eq!(product.dtype, DType::F32, "the CPU has no 16-bit products");
            sums.resize(product.batch * product.m * product.n, 0.0);
            let result = Argument { value: sums.as_mut_ptr() as u64, bytes: size_of_val(&sums[..]) };
            let [left, right, to] = [args[0], args[1], result].map(|arg| arg.value as usize);
            // SAFETY: the caller vouches for the operands, `sums` holds the result, and there is no epilogue.
            unsafe { matmul::<f32>(team, product, [left, right, to, 0, 0, 0]) };
            args[chain.first_arg() + param] = result;
        }
        for (stage, (_, first)) in chain.stages.chunks(1).zip(chain.stages_with_args()) {
            // SAFETY: passed on from the caller, and `sums` is still alive.
            unsafe { Tasks::new(stage, &mut HashMap::new(), team.size()).run(team, &args[first..], latch) };
        }
    }
}
