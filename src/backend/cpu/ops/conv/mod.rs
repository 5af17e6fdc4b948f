//! Convolutions: a direct kernel for depthwise ones, and for all others a GEMM, which is indirect or follows im2col.

mod channels_last;
mod dense;
mod depthwise;
mod im2col;
mod indirect;
mod interleave;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use self::dense::DenseConv;
use self::indirect::IndirectConv;
use super::gemm::SimdFloat;
use super::{OpContext, PreparedOp};
use crate::backend::cpu::math::Float;
use crate::backend::cpu::team::Team;
use crate::base::{Result, shape};
use crate::compile::{ConvArgs, ConvKernel, SumSplits, SumSplitsArgs};
use crate::graph::ConvLayout;

/// What a convolution has worked out for its shapes. A depthwise one needs nothing.
pub(super) enum PreparedConv {
    Indirect(IndirectConv),
    Dense(DenseConv),
}

pub(super) fn prepare(team: &Team, conv: &ConvKernel) -> Result<PreparedOp> {
    if depthwise::applies(conv) {
        return Ok(PreparedOp { reserved_bytes: depthwise::reserved_bytes(team, conv), conv: None });
    }
    if indirect::cycles(conv).is_some_and(|cycles| cycles < dense::cycles(conv)) {
        let indirect = IndirectConv::new(conv)?;
        let reserved_bytes = indirect.reserved_bytes(conv.dtype.size());
        return Ok(PreparedOp { reserved_bytes, conv: Some(PreparedConv::Indirect(indirect)) });
    }
    let dense = DenseConv::new(conv)?;
    Ok(PreparedOp { reserved_bytes: dense.reserved_bytes(team), conv: Some(PreparedConv::Dense(dense)) })
}

/// # Safety
/// As in [`ops`](crate::backend::cpu::ops).
pub(super) unsafe fn run<T: SimdFloat>(conv: &ConvKernel, args: ConvArgs<usize>, context: OpContext<'_>) {
    let addresses = conv.op.part.arrange(args.result, [args.first, args.second]);
    let weight_len = shape::count(&conv.weight);
    // SAFETY: passed on from the caller. A split weight gradient has `splits` times the weight's elements.
    unsafe {
        let mut run = |addresses| match &context.prepared.conv {
            Some(PreparedConv::Indirect(indirect)) => indirect.run::<T>(context.team, addresses, context.reserved),
            Some(PreparedConv::Dense(dense)) => dense.run::<T>(context.team, addresses, context.reserved),
            None => depthwise::run::<T>(context.team, conv, addresses, context.reserved),
        };
        if conv.op.layout == ConvLayout::ChannelsFirst {
            run(addresses);
        } else {
            channels_last::run::<T>(conv, addresses, &mut run);
        }
        // A GPU's plan may ask for several partial sums. The first has the total, and the others get zeros.
        if conv.splits > 1 {
            from_raw_parts_mut(args.result as *mut T, conv.splits * weight_len)[weight_len..].fill(T::zeroed());
        }
    }
}

/// The output positions along `axis` (0 for the height) at which this element of the filter reads the image, and not its
/// padding.
fn inside(conv: &ConvKernel, axis: usize, element: usize) -> Range<usize> {
    let op = conv.op;
    let [start, end] = [0, conv.input[2 + axis]].map(|edge| {
        let distance = (edge + op.padding[axis]).saturating_sub(element * op.dilation[axis]);
        distance.div_ceil(op.stride[axis]).min(conv.output[2 + axis])
    });
    start..end
}

/// # Safety
/// As in [`ops`](crate::backend::cpu::ops).
pub(super) unsafe fn sum_splits<T: Float>(&SumSplits { splits, count, .. }: &SumSplits, args: SumSplitsArgs<usize>) {
    // SAFETY: the buffers have these sizes, and they do not overlap.
    unsafe {
        add_partial_sums(
            from_raw_parts(args.partial_sums as *const T, splits * count),
            from_raw_parts_mut(args.result as *mut T, count),
        )
    }
}

fn add_partial_sums<T: Float>(partial_sums: &[T], total: &mut [T]) {
    total.copy_from_slice(&partial_sums[..total.len()]);
    for partial_sum in partial_sums.chunks_exact(total.len()).skip(1) {
        total.iter_mut().zip(partial_sum).for_each(|(sum, &term)| *sum = *sum + term);
    }
}
