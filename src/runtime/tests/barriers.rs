//! Follows a persistent loop through some trips, element by element, and checks that its barriers order all that blocks exchange.

use std::collections::{BTreeSet, HashMap};

use crate::compile::{
    Effect, Expr, GeneratedGemmArgs, Index, MatrixLayout, PersistentLoop, StageShare, StageStart, TripMemory,
    TripPlace, TripStage,
};

const TRIPS: usize = 6;

/// An access by a block. `waited` and `arrived` count the barriers that it has passed, and arrived at, before that.
#[derive(Clone, Copy)]
struct Moment {
    block: usize,
    waited: usize,
    arrived: usize,
}

impl Moment {
    fn precedes(self, later: Self, blocks: usize) -> bool {
        self.block == later.block || (self.block / blocks == later.block / blocks && later.waited > self.arrived)
    }
}

#[derive(Default)]
struct History {
    /// The write, and its phase.
    write: Option<(Moment, usize)>,
    reads: Vec<Moment>,
}

/// An element that a tile touches: the stage's argument, the byte in that, and whether it is written.
type Touch = (usize, usize, bool);

pub(super) fn assert_ordered(what: &str, planned: &PersistentLoop) {
    let (stages, blocks) = (&planned.stages, planned.grid.blocks);
    let touches = Vec::from_iter(stages.iter().map(|stage| touches(planned, stage)));
    let mut histories = HashMap::<_, History>::new();
    let (mut waited, mut arrived, mut phase, mut waited_at_prefetch) = (0, 0, 0, 0);
    for (position, number) in (0..stages.len()).cycle().take(TRIPS * stages.len()).enumerate() {
        let stage = &stages[number];
        // The kernel's prologue runs the head stage by stage, and then arrives.
        let is_prologue = position < planned.head();
        arrived += usize::from(position == planned.head() && planned.barrier.is_some());
        if stage.start != StageStart::Follows || is_prologue {
            (phase, waited_at_prefetch) = (phase + 1, waited);
        }
        waited += usize::from(stage.start == StageStart::Barrier);
        assert!(waited <= arrived && arrived <= waited + 1, "{what}: stage {number} is out of step");
        for (block, (arg, byte, is_write)) in touches[number].iter().copied() {
            let region = stage.args[arg].region().unwrap();
            let Some((slot, is_on_chip)) = slot(planned, region.space, position / stages.len()) else { continue };
            let history = histories.entry((slot, region.bytes.start + byte)).or_default();
            let is_early = !is_write && is_prefetchable(stage, arg);
            let now = Moment { block, arrived, waited: if is_early { waited_at_prefetch } else { waited } };
            if let Some((write, its_phase)) = history.write {
                assert!(write.precedes(now, blocks), "{what}: stage {number} races with a write");
                assert!(!is_early || its_phase < phase, "{what}: stage {number} prefetches too early");
                assert!(!is_on_chip || write.block == block, "{what}: stage {number} needs another block's memory");
            }
            if is_write {
                let mut reads = history.reads.drain(..);
                assert!(reads.all(|read| read.precedes(now, blocks)), "{what}: stage {number} races with a read");
                history.write = Some((now, phase));
            } else if history.reads.last().is_none_or(|read| (read.block, read.arrived) != (block, arrived)) {
                history.reads.push(now);
            }
        }
        arrived += usize::from(stage.arrives && !is_prologue);
    }
}

/// Which slot a buffer has in a trip, and whether that is in shared memory. The loop writes no other memory.
fn slot(planned: &PersistentLoop, memory: TripMemory, trip: usize) -> Option<([usize; 3], bool)> {
    let trip = match memory.place {
        TripPlace::Whole { .. } | TripPlace::TripNumber => return None,
        TripPlace::Row { arg } => return Some(([2, arg, trip], false)),
        TripPlace::Temporary { .. } => trip,
        TripPlace::Carry { is_next, .. } => trip + usize::from(is_next),
    };
    let slots = planned.storage.slots(memory);
    Some(([usize::from(slots.on_chip.is_some()), slots.offset, trip % slots.count], slots.on_chip.is_some()))
}

fn is_prefetchable(stage: &TripStage, arg: usize) -> bool {
    match arg.checked_sub(stage.sequence.gemm_arg_count()) {
        Some(param) => stage.kernel().prefetchable.contains(&param),
        None => stage.sequence.gemm.unwrap().prefetchable[usize::from(arg == GeneratedGemmArgs::POSITIONS.right)],
    }
}

/// All that a stage touches in one trip, each with its block.
fn touches(planned: &PersistentLoop, stage: &TripStage) -> Vec<(usize, Touch)> {
    let kernel = stage.kernel();
    let first_arg = stage.sequence.gemm_arg_count();
    let block_of = |tile: usize| tile / stage.tiles * planned.grid.blocks + tile % stage.tiles % planned.grid.blocks;
    let tile_of = |point: usize| match stage.share {
        StageShare::Rows { rows, block_rows } => point / (kernel.lanes.points() / rows) / block_rows,
        StageShare::GemmTile(owner) => {
            let generated = planned.stages[owner].sequence.gemm.unwrap();
            let (gemm, tiling) = (generated.gemm, generated.small().unwrap());
            let row = point / (kernel.lanes.points() / (gemm.batch * gemm.m));
            let down = row / gemm.m * gemm.m.div_ceil(tiling.block_tile()[0]) + row % gemm.m / tiling.block_tile()[0];
            down * tiling.blocks_across(&gemm) + point % (gemm.n / tiling.gates) / tiling.units()
        }
    };
    let loads = kernel.values.iter().filter_map(|value| match &value.expr {
        Expr::Load { param, index } if kernel.accumulator != Some(*param) => Some((*param, index, false)),
        _ => None,
    });
    let stores = kernel.effects.iter().filter_map(|effect| match effect {
        Effect::Store { param, index, .. } => Some((*param, index, true)),
        Effect::Check { .. } => None,
    });
    let is_changing = |arg: usize| !matches!(stage.args[arg].region().unwrap().space.place, TripPlace::Whole { .. });
    let accesses: Vec<(_, &Index, _)> =
        loads.chain(stores).filter(|(param, ..)| is_changing(first_arg + param)).collect();
    let mut touches = BTreeSet::new();
    for point in 0..kernel.lanes.points() {
        let block = block_of(tile_of(point));
        for (step, &(param, index, is_write)) in
            (0..kernel.lanes.len).flat_map(|step| accesses.iter().map(move |own| (step, own)))
        {
            let byte = index.evaluate(&[point, step], &|_| 0) as usize * kernel.params[param].dtype().size();
            touches.insert((block, (first_arg + param, byte, is_write)));
        }
        let Some(gemm) = stage.sequence.gemm.map(|generated| generated.gemm) else { continue };
        let (matmul, row, column) = (point / (gemm.m * gemm.n), point / gemm.n % gemm.m, point % gemm.n);
        let GeneratedGemmArgs { left, right, .. } = GeneratedGemmArgs::POSITIONS;
        // Neighbouring columns take different terms, so that together they stand for all.
        let term = |shift: usize| (column + row + shift * gemm.n) % gemm.k;
        for k in (0..gemm.k.div_ceil(gemm.n)).map(term) {
            for (arg, layout, [i, j]) in [(left, gemm.left, [row, k]), (right, gemm.right, [k, column])] {
                let MatrixLayout { column_major, leading_dim, batch_stride } = layout;
                let element =
                    matmul * batch_stride + if column_major { j * leading_dim + i } else { i * leading_dim + j };
                touches.extend(is_changing(arg).then_some((block, (arg, element * gemm.dtype.size(), false))));
            }
        }
    }
    touches.into_iter().collect()
}
