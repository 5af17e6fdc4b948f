//! Lets a kernel or a collective write a result over an operand that nothing reads afterwards.
//!
//! The gradient of a large softmax then takes the bytes of its logits, which may be a fifth of a step's memory.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::kernel::own_position;
use super::{Arg, Buffer, Effect, Expr, Kernel, Launch, Work};
use crate::graph::Dag;

/// Returns, for each buffer that is written over another, the first buffer that had those bytes. A kernel
/// does that only to a buffer whose size `pays`.
pub(super) fn overwrite(
    dag: &Dag,
    launches: &mut [Launch<Buffer>],
    pays: impl Fn(usize) -> bool,
) -> HashMap<Buffer, Buffer> {
    let uses = launches
        .iter()
        .enumerate()
        .flat_map(|(number, launch)| launch.regions().map(move |region| (region.space, number)));
    let last_uses: HashMap<_, _> = uses.collect();
    let mut firsts: HashMap<Buffer, Buffer> = HashMap::new();
    for (number, launch) in launches.iter_mut().enumerate() {
        if launch.work.exchange().is_some_and(|exchange| exchange.op.keeps_shape()) {
            let regions: Vec<_> = launch.regions().map(|region| region.space).collect();
            for &[operand, result] in regions.as_chunks().0 {
                let is_spent = matches!(operand, Buffer::Node(id) if !dag.is_leaf(id)) && last_uses[&operand] == number;
                if is_spent && regions.iter().filter(|&&other| other == operand).count() == 1 {
                    firsts.insert(result, *firsts.get(&operand).unwrap_or(&operand));
                }
            }
        }
        let Work::Kernels { members, commits: false, .. } = &launch.work else { continue };
        let [kernel] = &members[..] else { continue };
        let count = kernel.lanes.elements();
        // The buffer of an argument, if that is all of a computed node, and its only argument.
        let whole = |param: usize| match &launch.args[param] {
            Arg::Memory(region) if count > 1 && pays(region.bytes.len()) => match region.space {
                Buffer::Node(id)
                    if !dag.is_leaf(id)
                        && dag[id].count() == count
                        && region.bytes.len() == count * dag[id].dtype.size() =>
                {
                    (launch.regions().filter(|other| other.space == region.space).count() == 1)
                        .then_some((region.space, dag[id].dtype))
                }
                _ => None,
            },
            _ => None,
        };
        let (mut loads, stores) = own_accesses(kernel);
        let mut pairs = Vec::new();
        for (store, (result, dtype)) in stores.into_iter().filter_map(|param| Some((param, whole(param)?))) {
            let is_free =
                |&load: &usize| whole(load).is_some_and(|(operand, own)| own == dtype && last_uses[&operand] == number);
            let Some(load) = loads.iter().position(is_free).map(|place| loads.remove(place)) else { continue };
            firsts.extend(whole(load).map(|(operand, _)| (result, *firsts.get(&operand).unwrap_or(&operand))));
            pairs.push([load, store]);
        }
        if !pairs.is_empty() {
            let kernel = Kernel { overwritten: pairs, ..Kernel::clone(kernel) };
            launch.work = Work::Kernels { members: vec![Arc::new(kernel)], commits: false, reports: false };
        }
    }
    firsts
}

/// The parameters that are loaded only at the kernel's own position, and those that its last pass stores there.
fn own_accesses(kernel: &Kernel) -> (Vec<usize>, Vec<usize>) {
    let (own, reach) = own_position(kernel.lanes, kernel.lanes.elements());
    let passes = kernel.passes();
    let mut loads = Vec::new();
    let mut elsewhere = HashSet::new();
    let mut last = 0;
    for value in &kernel.values {
        match &value.expr {
            Expr::Load { param, index } if *index == own => loads.push(*param),
            Expr::Load { param, .. } => _ = elsewhere.insert(*param),
            Expr::Reduce(_, operand) => last = last.max(passes[*operand]),
            _ => {}
        }
    }
    loads.retain(|param| !elsewhere.contains(param));
    let effects = || kernel.effects.iter().filter(|effect| effect.reach() == reach);
    let last = effects().map(|effect| effect.pass(&passes)).fold(last, usize::max);
    let stores = effects().filter(|effect| effect.pass(&passes) == last).filter_map(|effect| match effect {
        Effect::Store { param, index, .. } if *index == own => Some(*param),
        _ => None,
    });
    (loads, stores.collect())
}
