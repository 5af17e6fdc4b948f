//! Orders a kernel's body so that its instructions form few loops, with those that stay interpreted between them.

use std::collections::HashMap;

use super::super::bytecode::{Action, Addressing, Instruction, TilePhase, use_counts};
use super::super::tiling::KernelTiling;
use super::lowering::{Definitions, can_compile, lower};
use super::vector_loop::{MAX_INSTRUCTIONS, MAX_REDUCTIONS};
use crate::compile::FusedKernel;

/// The search for a loop's instructions passes over no more than this many that have to wait.
const MAX_SKIPPED: usize = 64;

/// Instructions of the body, by their positions in it.
enum Scheduled {
    Interpreted(usize),
    Loop(Vec<usize>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Placement {
    Waiting,
    InOpenLoop,
    Done,
}

/// Replaces what it can with compiled loops. It runs before register allocation.
pub(in crate::backend::cpu::fused) fn form_loops(
    kernel: &FusedKernel,
    tiling: &KernelTiling,
    phases: &mut [Vec<Instruction>; 4],
    register_count: usize,
) {
    let definitions = Definitions::new(tiling, phases, register_count);
    let uses = use_counts(phases, register_count);
    let schedule = schedule(kernel, &definitions);
    let groups = schedule.iter().filter_map(|step| if let Scheduled::Loop(group) = step { Some(group) } else { None });
    let loops = Vec::from_iter(groups.enumerate().map(|(number, group)| lower(&definitions, group, &uses, number)));

    let body = &mut phases[TilePhase::Body as usize];
    let mut interpreted = Vec::from_iter(body.drain(..).map(Some));
    let mut loops = loops.into_iter();
    body.extend(schedule.into_iter().filter_map(|step| match step {
        Scheduled::Interpreted(position) => interpreted[position].take(),
        Scheduled::Loop(_) => loops.next(),
    }));
    remove_unused(phases, register_count);
}

/// List scheduling. Each round fills one loop, and puts the interpreted instructions that do not need it in front of it.
fn schedule(kernel: &FusedKernel, definitions: &Definitions<'_>) -> Vec<Scheduled> {
    let body = definitions.body();
    let readers = readers_by_store(kernel, definitions);
    let is_compiled = |position: usize| {
        let instruction = &body[position];
        can_compile(definitions, instruction) && (instruction.has_result() || readers.contains_key(&position))
    };
    // The next to look at is the last. Interpreted effects come after everything else.
    let mut waiting =
        Vec::from_iter((0..body.len()).rev().filter(|&position| body[position].has_result() || is_compiled(position)));
    let mut placements = vec![Placement::Waiting; body.len()];
    let mut schedule = Vec::new();
    loop {
        let count = waiting.len();
        let mut group = Vec::<usize>::new();
        let mut skipped = Vec::new();
        while group.len() < MAX_INSTRUCTIONS
            && skipped.len() < MAX_SKIPPED
            && let Some(position) = waiting.pop()
        {
            let operands = body[position].operands.iter().filter_map(|&operand| definitions.position_in_body(operand));
            let earlier = operands.chain(readers.get(&position).into_iter().flatten().copied());
            let least = earlier.map(|earlier| placements[earlier]).min().unwrap_or(Placement::Done);
            let reductions = || group.iter().filter(|&&member| body[member].is_reduction()).count();
            let fits = group.first().is_none_or(|&first| body[first].loop_level() == body[position].loop_level())
                && (!body[position].is_reduction() || reductions() < MAX_REDUCTIONS);
            match (is_compiled(position), least) {
                (true, Placement::InOpenLoop | Placement::Done) if fits => {
                    placements[position] = Placement::InOpenLoop;
                    group.push(position);
                }
                (false, Placement::Done) => {
                    placements[position] = Placement::Done;
                    schedule.push(Scheduled::Interpreted(position));
                }
                _ => skipped.push(position),
            }
        }
        waiting.extend(skipped.into_iter().rev());
        if !group.is_empty() {
            group.iter().for_each(|&position| placements[position] = Placement::Done);
            schedule.push(Scheduled::Loop(group));
        } else if waiting.len() == count {
            let effects = (0..body.len()).filter(|&position| placements[position] == Placement::Waiting);
            schedule.extend(effects.map(Scheduled::Interpreted));
            return schedule;
        }
    }
}

/// The stores that need not wait for the end of the body. Each has the instructions that must come before it, since they
/// read what it overwrites.
fn readers_by_store(kernel: &FusedKernel, definitions: &Definitions<'_>) -> HashMap<usize, Vec<usize>> {
    let body = definitions.body();
    let mut accesses = vec![Vec::new(); kernel.params.len()];
    for instruction in definitions.instructions() {
        if let Action::Load { buffer, .. } | Action::Store { buffer, .. } = &instruction.action {
            let stored = kernel.in_place.iter().filter(|pair| pair[0] == buffer.param).map(|pair| pair[1]);
            stored.chain([buffer.param]).for_each(|param| accesses[param].push(instruction));
        }
    }
    let mut users = vec![Vec::new(); body.len()];
    for (position, instruction) in body.iter().enumerate() {
        let operands = instruction.operands.iter().filter_map(|&operand| definitions.position_in_body(operand));
        operands.for_each(|operand| users[operand].push(position));
    }
    let readers = |store: &Instruction| {
        let Action::Store { buffer, addressing: Addressing::Strided(stored) } = &store.action else { return None };
        let mut readers = Vec::new();
        for &other in accesses[buffer.param].iter().filter(|&&other| !std::ptr::eq(other, store)) {
            // Only a load of the same element is over by the time that a loop stores it.
            let Action::Load { addressing: Addressing::Strided(loaded), .. } = &other.action else { return None };
            let own_users = &users[definitions.position_in_body(other.result)?];
            let is_same_element = other.level == store.level
                && loaded.walker.index == stored.walker.index
                && own_users.iter().all(|&user| !matches!(body[user].action, Action::Broadcast(_)));
            readers.extend(is_same_element.then_some(own_users)?);
        }
        Some(readers)
    };
    body.iter().enumerate().filter_map(|(position, store)| Some((position, readers(store)?))).collect()
}

/// Removes the loads and broadcasts whose users now read their sources.
fn remove_unused(phases: &mut [Vec<Instruction>; 4], register_count: usize) {
    let mut is_used = vec![false; register_count];
    for instructions in phases.iter_mut().rev() {
        instructions.reverse();
        instructions.retain(|instruction| {
            let is_kept = !instruction.has_result() || is_used[instruction.result];
            instruction.operands.iter().for_each(|&operand| is_used[operand] |= is_kept);
            is_kept
        });
        instructions.reverse();
    }
}
