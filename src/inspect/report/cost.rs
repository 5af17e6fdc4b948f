//! The least work that a launch does. Divided by its time, it says how near the device's limits it is.

use crate::base::shape;
use crate::compile::{AttendPass, Effect, Expr, Kernel, Launch, Param, Product, Reach, Results, Work};

/// The bytes that it has to move, with each counted once, and its floating-point operations.
pub(super) fn of(launch: &Launch) -> (u64, u64) {
    let (bytes, flops) = match &launch.work {
        Work::Matmul(product) => {
            let results = 1 + usize::from(product.addend) + usize::from(product.results == Results::GeluAndSum);
            multiplied(product, results)
        }
        Work::Chains(chains) => total(chains.iter().flat_map(|chain| {
            let product = chain.product.iter().map(|tiled| multiplied(&tiled.product, 0));
            product.chain(chain.stages.iter().map(|stage| fused(stage)))
        })),
        Work::Attention(attend) => {
            let queries = attend.queries as u128;
            let keys = attend.keys as u128;
            let diagonal = queries.min(keys);
            let seen = if attend.causal {
                diagonal * (diagonal + 1) / 2 + (queries - diagonal) * keys
            } else {
                queries * keys
            };
            let [of_keys, of_values] = match attend.pass {
                AttendPass::Forward => [1, 1],
                AttendPass::Queries => [2, 1],
                AttendPass::Keys => [2, 2],
            };
            let own = attend.queries * attend.heads;
            let shared = attend.keys * attend.kv_heads;
            let both = attend.key_size + attend.value_size;
            let rows = (own + shared) * both + [0, own * attend.key_size, shared * both][attend.pass as usize];
            let terms =
                (attend.batch * attend.heads * (of_keys * attend.key_size + of_values * attend.value_size)) as u128;
            ((attend.batch * rows * attend.dtype.size()) as u128, 2 * seen * terms)
        }
        Work::Conv(conv) => {
            let [input, weight, output] =
                [conv.input, conv.weight, conv.output].map(|sizes| shape::count(&sizes) as u128);
            ((input + weight + output) * conv.dtype.size() as u128, 2 * output * conv.depth() as u128)
        }
        Work::SumParts { parts, count, .. } => (all_bytes(launch), (parts * count) as u128),
        Work::Kernels { members, .. } => total(members.iter().map(|kernel| fused(kernel))),
        Work::Cumsum { lanes, .. } => (all_bytes(launch), lanes.elements() as u128),
        Work::ScatterAdd(scatter) => (all_bytes(launch), scatter.lanes.elements() as u128),
        Work::Put(put) => (put.count as u128 * (2 * put.row_bytes as u128 + 8), 0),
        Work::Upload
        | Work::Sort(_)
        | Work::ScatterChunks(_)
        | Work::Custom(_)
        | Work::Collective(_)
        | Work::Declare
        | Work::Concur
        | Work::Report => (all_bytes(launch), 0),
    };
    (bytes.try_into().unwrap_or(u64::MAX), flops.try_into().unwrap_or(u64::MAX))
}

fn total(all: impl Iterator<Item = (u128, u128)>) -> (u128, u128) {
    all.fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1))
}

/// A product that reads or writes this many matrices with the size of its result.
fn multiplied(product: &Product, results: usize) -> (u128, u128) {
    let [batch, m, n, k] = [product.batch, product.m, product.n, product.k].map(|size| size as u128);
    let copies = |stride| if stride == 0 { 1 } else { batch };
    let operands = copies(product.left.batch_stride) * m * k + copies(product.right.batch_stride) * k * n;
    ((operands + results as u128 * batch * m * n) * product.dtype.size() as u128, 2 * batch * m * n * k)
}

fn all_bytes(launch: &Launch) -> u128 {
    launch.regions().map(|region| region.bytes.len() as u128).sum()
}

/// A function such as `exp` counts as one operation.
fn fused(kernel: &Kernel) -> (u128, u128) {
    let times = |reach| match reach {
        Reach::Uniform => 1,
        Reach::Point => kernel.lanes.points() as u128,
        Reach::Element => kernel.lanes.elements() as u128,
    };
    let size =
        |param: usize| if let Param::Buffer { dtype, .. } = kernel.params[param] { dtype.size() as u128 } else { 0 };
    let mut bytes = 0;
    let mut flops = 0;
    for value in &kernel.values {
        match &value.expr {
            Expr::Load { param, index } if kernel.product != Some(*param) => {
                let distinct =
                    index.terms().iter().fold(1, |all: u128, (atom, _)| all.saturating_mul(atom.size() as u128));
                bytes += distinct.min(times(value.reach)) * size(*param);
            }
            Expr::Unary(..) | Expr::Binary(..) if value.dtype.is_float() => flops += times(value.reach),
            Expr::Reduce(..) if value.dtype.is_float() => flops += times(Reach::Element),
            _ => {}
        }
    }
    for effect in &kernel.effects {
        if let Effect::Store { param, reach, .. } = effect {
            bytes += times(*reach) * size(*param);
        }
    }
    (bytes, flops)
}
