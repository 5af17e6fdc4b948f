//! The `literals` pass: lets kernels that differ only in their literals share their code, by making those arguments.
//!
//! A loop that is unrolled with its counter in it, as in `lengths.gt(step)`, would otherwise have each step compiled anew.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use crate::base::{DType, Value};
use crate::compile::{Arg, Buffer, Expr, FusedKernel, Launch, MAX_ARGS, Param, ValueId, Work};
use crate::graph::Binary;

/// Fewer variants cost little to compile, and each keeps the constants that NVRTC can fold.
const MIN_VARIANTS: usize = 8;

/// For a kernel with blanks for its literals, each list of literals that fills them.
type Variants = HashMap<FusedKernel, HashSet<Vec<(ValueId, Value)>>>;

pub(in crate::compile) fn share_across_literals(launches: &mut [Launch<Buffer>]) {
    let mut variants = Variants::new();
    for (kernel, _) in launches.iter_mut().flat_map(|launch| kernels(&mut launch.work)) {
        let (blanked, literals) = without_literals(kernel);
        variants.entry(blanked).or_default().insert(literals);
    }
    let shared = variants.into_iter().filter(|(_, lists)| lists.len() >= MIN_VARIANTS);
    let varying: HashMap<_, _> = shared.map(|(blanked, lists)| (blanked, varying_values(&lists))).collect();
    if varying.is_empty() {
        return;
    }
    for Launch { work, args, .. } in launches {
        // From the last kernel back, so that new arguments shift none that are still to come.
        for (kernel, first_arg) in kernels(work).into_iter().rev() {
            if let Some(values) = varying.get(&without_literals(kernel).0)
                && args.len() + values.len() <= MAX_ARGS
            {
                let end = first_arg + kernel.params.len();
                let kernel = Arc::make_mut(kernel);
                args.splice(end..end, values.iter().map(|&value| into_argument(kernel, value)));
            }
        }
    }
}

/// Each fused kernel of a launch, with the position of its first argument.
fn kernels(work: &mut Work) -> Vec<(&mut Arc<FusedKernel>, usize)> {
    let groups = match work {
        Work::Fused(kernels) => vec![(0, &mut kernels.members)],
        Work::Sequences(sequences) => {
            sequences.iter_mut().map(|sequence| (sequence.gemm_arg_count(), &mut sequence.stages)).collect()
        }
        _ => Vec::new(),
    };
    let mut kernels = Vec::new();
    let mut next_arg = 0;
    for (gemm_args, group) in groups {
        next_arg += gemm_args;
        for kernel in group {
            let first_arg = next_arg;
            next_arg += kernel.params.len();
            kernels.push((kernel, first_arg));
        }
    }
    kernels
}

/// The kernel with zeros for its literals, and those literals. The operands of a power stay, since NVRTC may compute it
/// in another way, with other bits, once it knows them.
fn without_literals(kernel: &FusedKernel) -> (FusedKernel, Vec<(ValueId, Value)>) {
    let powers = kernel.values.iter().filter(|value| matches!(value.expr, Expr::Binary(Binary::Pow, ..)));
    let kept: Vec<_> = powers.flat_map(|power| power.expr.operands()).collect();
    let mut blanked = kernel.clone();
    let mut literals = Vec::new();
    for (id, value) in blanked.values.iter_mut().enumerate().filter(|(id, _)| !kept.contains(id)) {
        if let Expr::Literal(literal) = &mut value.expr {
            literals.push((id, std::mem::replace(literal, Value::Int(0))));
        }
    }
    (blanked, literals)
}

/// The values whose literal is not the same in all lists.
fn varying_values(lists: &HashSet<Vec<(ValueId, Value)>>) -> BTreeSet<ValueId> {
    let first = lists.iter().next().expect("a kernel has a variant");
    lists.iter().flat_map(|list| list.iter().zip(first)).filter(|(a, b)| a != b).map(|((id, _), _)| *id).collect()
}

/// Makes a literal the kernel's last parameter, and gives its argument.
fn into_argument(kernel: &mut FusedKernel, id: ValueId) -> Arg<Buffer> {
    let value = &mut kernel.values[id];
    let Expr::Literal(literal) = std::mem::replace(&mut value.expr, Expr::Number(kernel.params.len())) else {
        unreachable!("only literals vary")
    };
    kernel.params.push(Param::Number);
    Arg::Number(match value.dtype {
        DType::F32 => (literal.float() as f32).to_bits().into(),
        DType::F64 => literal.float().to_bits(),
        DType::I64 | DType::Bool => literal.int() as u64,
        DType::BF16 | DType::F16 | DType::I32 | DType::U8 => unreachable!("a kernel's values have wide types"),
    })
}
