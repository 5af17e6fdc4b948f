//! Fused kernels on the CPU. Each is translated to bytecode, which an interpreter runs on tiles that fit the L1 cache.

mod access;
mod arithmetic;
mod bytecode;
mod cost;
mod interpreter;
mod jit;
mod loop_nest;
mod positions;
mod reduction;
mod registers;
mod rows;
mod strides;
mod superinstruction;
#[cfg(test)]
mod tests;
mod tiling;
mod translate;
mod windows;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use self::bytecode::Bytecode;
use self::cost::Cycles;
use self::jit::CodeCache;
use super::scratch::ScratchTasks;
use super::simd::InstructionSet;
use super::team::{TASKS_PER_THREAD, Team, share};
use crate::base::SharedSort;
use crate::compile::FusedKernel;

/// The least work that is worth a task, in cycles: a few microseconds.
const MIN_TASK_WORK: usize = 1 << 13;

/// An argument of a launch: an address with the size of its buffer, or a number.
#[derive(Clone, Copy)]
pub(super) struct CpuArg {
    pub value: u64,
    pub bytes: usize,
}

/// The latch: the inverted key of the first failed check, or 0, and that check's witness.
pub(super) type Latch<'a> = Mutex<&'a mut [u64; 2]>;

/// Lets equal kernels share their bytecode, and equal loops their machine code.
#[derive(Default)]
pub(super) struct BytecodeCache<'a> {
    bytecodes: HashMap<&'a FusedKernel, Arc<Bytecode>>,
    code: CodeCache,
}

impl<'a> BytecodeCache<'a> {
    fn get(&mut self, kernel: &'a FusedKernel) -> Arc<Bytecode> {
        let translate = || Bytecode::new(kernel, InstructionSet::current(), &mut self.code).into();
        self.bytecodes.entry(kernel).or_insert_with(translate).clone()
    }
}

/// The kernels of one launch, cut into tasks for the threads.
#[derive(Default)]
pub(super) struct Tasks {
    tasks: Vec<TileTask>,
    /// The registers hold whole lanes, so long ones need much.
    pub scratch: ScratchTasks,
}

/// Some tiles of one kernel. No two tiles write the same positions, so no two tasks write the same bytes.
struct TileTask {
    bytecode: Arc<Bytecode>,
    /// The index of the kernel's first argument among the launch's arguments.
    first_arg: usize,
    tiles: Range<usize>,
}

impl Tasks {
    pub fn new<'a>(kernels: &'a [Arc<FusedKernel>], cache: &mut BytecodeCache<'a>, threads: usize) -> Self {
        let bytecodes: Vec<_> = kernels.iter().map(|kernel| cache.get(kernel)).collect();
        let total_work: usize = bytecodes.iter().map(|bytecode| bytecode.cycles.tiles).sum();
        let task_work = MIN_TASK_WORK.max(total_work / (threads * TASKS_PER_THREAD));
        let mut tasks = Vec::new();
        let mut first_arg = 0;
        for (bytecode, kernel) in bytecodes.iter().zip(kernels) {
            let tile_count = bytecode.tiling.count();
            let Cycles { prologue, tiles: work } = bytecode.cycles;
            // Each task repeats the prologue, so a long one is worth only a task for each thread.
            let shards = work.div_ceil(task_work).min(threads.max(work / (TASKS_PER_THREAD * prologue).max(1)));
            let shards = if shards > threads { shards - shards % threads } else { shards }.clamp(1, tile_count);
            for shard in 0..shards {
                let thread = if shards < threads { tasks.len() % threads } else { shard * threads / shards };
                let tiles = share(tile_count, shards, shard);
                tasks.push((thread, TileTask { bytecode: bytecode.clone(), first_arg, tiles }));
            }
            first_arg += kernel.params.len();
        }
        // A thread gets the same rows of each large kernel as of a matmul, since they may still be in its cache.
        tasks.order_by_key(|&(thread, _)| thread);
        let bytes = bytecodes.iter().map(|bytecode| bytecode.layout.bytes).max().unwrap_or(0);
        let scratch = ScratchTasks { count: tasks.len(), bytes, is_parallel: total_work > MIN_TASK_WORK };
        Self { tasks: tasks.into_iter().map(|(_, task)| task).collect(), scratch }
    }

    /// # Safety
    /// `args` are the launch's. During the call, nothing else writes their bytes, or reads the bytes that it writes.
    pub unsafe fn run(&self, team: &Team, args: &[CpuArg], latch: &Latch<'_>, reserved: &mut [u8]) {
        self.scratch.run(team, reserved, |index, scratch| {
            let TileTask { bytecode, first_arg, tiles } = &self.tasks[index];
            // SAFETY: passed on from the caller, and no other task has these tiles.
            unsafe { interpreter::run(bytecode, tiles.clone(), &args[*first_arg..], latch, scratch) }
        });
    }
}
