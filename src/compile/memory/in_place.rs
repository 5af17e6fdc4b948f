//! The `in-place` pass: lets a kernel or a collective write a result over an operand that nothing reads afterwards.
//!
//! The gradient of a large softmax then takes the bytes of its logits, which may be a fifth of a step's memory.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::ReusePolicy;
use crate::base::DType;
use crate::compile::ir::own_position;
use crate::compile::{Bucket, Buffer, CollectiveArgs, Effect, Expr, FusedKernel, FusedKernels, Launch, Work};
use crate::graph::Dag;

/// For each buffer that is written over another, its owner: the first buffer that had those bytes.
#[derive(Default)]
pub(crate) struct Aliases(BTreeMap<Buffer, Buffer>);

impl Aliases {
    pub fn owner(&self, buffer: Buffer) -> Buffer {
        self.0.get(&buffer).copied().unwrap_or(buffer)
    }

    /// Each such buffer with its owner.
    pub fn pairs(&self) -> impl Iterator<Item = (Buffer, Buffer)> {
        self.0.iter().map(|(&alias, &owner)| (alias, owner))
    }

    fn add(&mut self, result: Buffer, operand: Buffer) {
        self.0.insert(result, self.owner(operand));
    }
}

pub(in crate::compile) fn write_in_place(dag: &Dag, launches: &mut [Launch<Buffer>], reuse: ReusePolicy) -> Aliases {
    let mut last_uses = HashMap::new();
    for (number, launch) in launches.iter().enumerate() {
        last_uses.extend(launch.regions().map(|region| (region.space, number)));
    }
    let mut aliases = Aliases::default();
    for (number, launch) in launches.iter_mut().enumerate() {
        let is_last_use = |buffer| last_uses[&buffer] == number;
        if launch.work.bucket().is_some_and(|bucket| bucket.op.keeps_shape()) {
            for CollectiveArgs { operand, result } in Bucket::args(&launch.args) {
                let [operand, result] = [operand, result].map(|arg| arg.region().expect("it is memory").space);
                if is_private_temporary(dag, launch, operand) && is_last_use(operand) {
                    aliases.add(result, operand);
                }
            }
        }
        let Work::Fused(kernels) = &launch.work else { continue };
        let Some(kernel) = kernels.as_single() else { continue };
        // The buffer of a parameter and its type, if the kernel covers all of that buffer and it is worth reusing.
        let reusable = |param: usize| -> Option<(Buffer, DType)> {
            let region = launch.args[param].region()?;
            let id = region.space.node()?;
            let count = kernel.lanes.elements();
            let covers_all = count > 1 && dag[id].count() == count && region.bytes.len() == dag[id].bytes();
            let pays = covers_all && reuse.writes_in_place(region.bytes.len());
            (pays && is_private_temporary(dag, launch, region.space)).then_some((region.space, dag[id].dtype))
        };
        let mut loads = loaded_at_own_position(kernel);
        let mut in_place = Vec::new();
        for store in stored_last_at_own_position(kernel) {
            let Some((result, dtype)) = reusable(store) else { continue };
            let free = loads.iter().enumerate().find_map(|(position, &load)| {
                let (operand, _) = reusable(load).filter(|&(operand, own)| own == dtype && is_last_use(operand))?;
                Some((position, operand))
            });
            if let Some((position, operand)) = free {
                aliases.add(result, operand);
                in_place.push([loads.remove(position), store]);
            }
        }
        if !in_place.is_empty() {
            launch.work = Work::Fused(FusedKernels::single(FusedKernel { in_place, ..FusedKernel::clone(kernel) }));
        }
    }
    aliases
}

/// Whether `buffer` holds a computed node, and only one of the launch's arguments is in it.
fn is_private_temporary(dag: &Dag, launch: &Launch<Buffer>, buffer: Buffer) -> bool {
    buffer.node().is_some_and(|id| !dag.is_leaf(id))
        && launch.regions().filter(|region| region.space == buffer).count() == 1
}

/// The parameters that each iteration loads only at its own position.
fn loaded_at_own_position(kernel: &FusedKernel) -> Vec<usize> {
    let (own, _) = own_position(kernel.lanes, kernel.lanes.elements());
    let loads = kernel.values.iter().filter_map(|value| match &value.expr {
        Expr::Load { param, index } => Some((*param, *index == own)),
        _ => None,
    });
    let elsewhere: HashSet<_> = loads.clone().filter(|&(_, is_own)| !is_own).map(|(param, _)| param).collect();
    loads.map(|(param, _)| param).filter(|param| !elsewhere.contains(param)).collect()
}

/// The parameters that the last pass over a lane stores at its own position. An earlier pass would overwrite what a later
/// one still loads.
fn stored_last_at_own_position(kernel: &FusedKernel) -> Vec<usize> {
    let (own, level) = own_position(kernel.lanes, kernel.lanes.elements());
    let passes = kernel.passes();
    let effects = kernel.effects.iter().filter(|effect| effect.level() == level);
    let reductions = kernel.values.iter().filter_map(|value| match value.expr {
        Expr::Reduce(_, operand) => Some(passes[operand]),
        _ => None,
    });
    let last = effects.clone().map(|effect| effect.pass(&passes)).chain(reductions).max();
    let stores = effects.filter(|effect| Some(effect.pass(&passes)) == last).filter_map(|effect| match effect {
        Effect::Store { param, index, .. } if *index == own => Some(*param),
        _ => None,
    });
    stores.collect()
}
