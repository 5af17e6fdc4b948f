//! Tries each way to spread a trip over groups and blocks, and takes the one that the cost model finds fastest.

use std::collections::BTreeSet;

use super::dependencies::Dependency;
use super::trip::UnplacedStage;
use super::{GroupBarrier, LoopGrid, PersistentLoop, StageShare, StageStart, TripPlace, TripStage, barriers};
use crate::base::gcd;
use crate::compile::ir::MAX_GATES;
use crate::compile::{
    Gemm, GemmMethod, GemmTiling, GeneratedGemm, GeneratedGemmArgs, GpuSpec, KernelSequence, gates_of,
};
use crate::graph::LoopBody;

const MAX_GROUP_ROWS: usize = 4096;
/// The registers of a thread that no weights may take, and those that no GEMM may.
const BESIDE_WEIGHTS: usize = 112;
const BESIDE_GEMM: usize = 24;

pub(super) struct Layout {
    /// The independent rows, and those of one group.
    pub rows: [usize; 2],
    pub grid: LoopGrid,
    pub barrier: Option<GroupBarrier>,
    pub stages: Vec<TripStage>,
    /// For each dependency, whether one block reads what another has written.
    pub crosses_blocks: Vec<bool>,
    pub trip_ns: usize,
}

/// Each group takes `group_rows` of all `rows`.
#[derive(Clone, Copy)]
struct Grouping {
    rows: usize,
    group_rows: usize,
}

/// Which stages take the tiles of a GEMM.
#[derive(Clone, PartialEq)]
struct TileOwners {
    /// For each stage, that of the GEMM.
    gemms: Vec<Option<usize>>,
    /// For each stage with a GEMM, its [`GemmTiling::gates`].
    gates: Vec<usize>,
}

struct Search<'a> {
    stages: &'a [UnplacedStage],
    dependencies: &'a [Dependency],
    gpu: GpuSpec,
}

pub(super) fn fastest(
    body: &LoopBody,
    stages: &[UnplacedStage],
    dependencies: &[Dependency],
    gpu: GpuSpec,
) -> Option<Layout> {
    let search = Search { stages, dependencies, gpu };
    let rows = search.independent_rows(body);
    let some_rows = (0..=MAX_GROUP_ROWS.ilog2()).map(|power| 1 << power).filter(|&some| some < rows);
    let groupings = some_rows.map(|group_rows| Grouping { rows, group_rows }).chain([Grouping::ONE]);
    let mut owners = vec![search.only_gemms(), search.with_their_maps()];
    owners.dedup();
    let mut layouts = Vec::new();
    for grouping in groupings {
        let groups = grouping.groups();
        let most = (gpu.multiprocessors / groups).max(1);
        // Weights that need a cluster may be worth a second wave.
        let sizes = [1, 2, 4, GpuSpec::MAX_CLUSTER, 16, 32, 64, most].into_iter().filter(|&blocks| blocks <= 2 * most);
        let mut grids = Vec::from_iter(BTreeSet::from_iter(sizes).into_iter().map(|blocks| LoopGrid {
            groups,
            blocks,
            resident: 1,
        }));
        grids.extend((groups > gpu.multiprocessors).then_some(LoopGrid { groups, blocks: 1, resident: 2 }));
        for grid in grids {
            layouts.extend(owners.iter().filter_map(|owners| search.layout(grouping, grid, owners)));
        }
    }
    layouts.into_iter().min_by_key(|layout| (layout.trip_ns, layout.grid.groups * layout.grid.blocks))
}

impl Grouping {
    const ONE: Self = Self { rows: 1, group_rows: 1 };

    fn groups(self) -> usize {
        self.rows.div_ceil(self.group_rows)
    }

    /// A group's share of `count` things that all rows have alike.
    fn share(self, count: usize) -> usize {
        count / self.rows * self.group_rows
    }
}

impl Search<'_> {
    /// The most rows that a trip can be cut into so that none reads another's values.
    fn independent_rows(&self, body: &LoopBody) -> usize {
        let shapes = body.trace.outputs.iter().map(|(port, _)| &port.shape);
        let leading = shapes.flat_map(|shape| (1..=shape.len()).map(|axes| shape[..axes].iter().product()));
        let has_rows = |stage: &UnplacedStage, rows: usize| match &stage.gemm {
            Some(gemm) => if gemm.batch == 1 { gemm.m } else { gemm.batch }.is_multiple_of(rows),
            None => stage.kernel.lanes.points().is_multiple_of(rows),
        };
        let is_independent = |&rows: &usize| {
            self.stages.iter().all(|stage| has_rows(stage, rows))
                && self.dependencies.iter().all(|dependency| dependency.keeps_to_rows(rows))
        };
        BTreeSet::from_iter(leading).into_iter().rfind(is_independent).unwrap_or(1)
    }

    fn only_gemms(&self) -> TileOwners {
        let gemms = self.stages.iter().enumerate().map(|(number, stage)| stage.gemm.map(|_| number));
        TileOwners { gemms: gemms.collect(), gates: vec![1; self.stages.len()] }
    }

    /// Lets the maps after each GEMM take its tiles, with the gates that the most of them can.
    fn with_their_maps(&self) -> TileOwners {
        let mut owners = self.only_gemms();
        for (number, gemm) in self.stages.iter().enumerate().filter_map(|(number, stage)| Some((number, stage.gemm?))) {
            let choices = (1..=MAX_GATES).rev().filter(|&gates| gemm.n.is_multiple_of(gates));
            let choices = choices.map(|gates| (gates, self.maps_in_tiles(number, &gemm, gates)));
            let (gates, maps) = choices.max_by_key(|(_, maps)| maps.len()).expect("one gate always fits");
            owners.gates[number] = gates;
            maps.into_iter().for_each(|map| owners.gemms[map] = Some(number));
        }
        owners
    }

    /// The stages from one GEMM up to the next that find all that they need from one another in their own tile.
    fn maps_in_tiles(&self, first: usize, gemm: &Gemm, gates: usize) -> Vec<usize> {
        let (rows, width) = (gemm.batch * gemm.m, gemm.n / gates);
        let count = self.stages.len();
        let mut in_tiles = vec![first];
        for (distance, number) in (1..count).map(|distance| (distance, (first + distance) % count)) {
            let stage = &self.stages[number];
            if stage.gemm.is_some() {
                break;
            }
            let mut recent = self.dependencies.iter().filter(|own| own.reader == number && own.distance <= distance);
            if gates_of(stage.kernel.lanes, rows, width).is_some()
                && recent.all(|own| in_tiles.contains(&own.writer) && own.keeps_to_units(rows, width))
            {
                in_tiles.push(number);
            }
        }
        in_tiles
    }

    /// A group gets fewer blocks than `most` has, if no stage has tiles for them all.
    fn layout(&self, grouping: Grouping, most: LoopGrid, owners: &TileOwners) -> Option<Layout> {
        let mut registers = 0;
        let mut stages = Vec::new();
        for (number, stage) in self.stages.iter().enumerate() {
            stages.push(match stage.gemm {
                Some(_) => self.with_gemm(number, owners.gates[number], grouping, most, &mut registers)?,
                None => by_rows(stage, grouping, most.blocks),
            });
        }
        for (number, gemm) in owners.gemms.iter().enumerate().filter_map(|(number, gemm)| Some((number, (*gemm)?))) {
            let TripStage { share, tiles, all_tiles, .. } = stages[gemm];
            stages[number] = TripStage { share, tiles, all_tiles, ..stages[number].clone() };
        }
        let blocks = stages.iter().map(|stage| stage.tiles).max()?.min(most.blocks);

        let crosses = |dependency| blocks > 1 && !is_within_tiles(&stages, dependency);
        let crosses_blocks = Vec::from_iter(self.dependencies.iter().map(crosses));
        barriers::place(&mut stages, self.dependencies, &crosses_blocks);
        let barrier = crosses_blocks.contains(&true).then_some(match blocks {
            2..=GpuSpec::MAX_CLUSTER if self.gpu.has_clusters() => GroupBarrier::Cluster,
            _ => GroupBarrier::Counter,
        });
        (barrier != Some(GroupBarrier::Counter) || most.groups * blocks <= self.gpu.multiprocessors).then_some(())?;
        let grid = LoopGrid { blocks, ..most };
        let trip_ns = self.gpu.persistent_trip_ns(&stages, grid, barrier);
        Some(Layout { rows: [grouping.rows, grouping.group_rows], grid, barrier, stages, crosses_blocks, trip_ns })
    }

    /// A stage with the best tiling for its GEMM. `registers` are those that weights have taken so far.
    fn with_gemm(
        &self,
        number: usize,
        gates: usize,
        grouping: Grouping,
        grid: LoopGrid,
        registers: &mut usize,
    ) -> Option<TripStage> {
        let stage = &self.stages[number];
        let gemm = stage.gemm?;
        let right = stage.args[GeneratedGemmArgs::POSITIONS.right].region()?;
        let is_constant = matches!(right.space.place, TripPlace::Whole { .. });
        // The weights of later GEMMs are not known yet.
        let has_later = self.stages[number + 1..].iter().any(|stage| stage.gemm.is_some());
        let weight_registers = |tiling: GemmTiling| 4 * tiling.warp_tile[1] * tiling.slices_in_flight;
        let left = GpuSpec::REGISTERS / (PersistentLoop::THREADS * grid.resident) - *registers;
        let most_kept = (left - BESIDE_WEIGHTS) / if has_later { 2 } else { 1 };
        let free = left - BESIDE_GEMM - if has_later { most_kept } else { 0 };

        let tilings = GemmTiling::of_warps(&gemm, PersistentLoop::THREADS / 32, free);
        let choices = tilings.filter_map(|tiling| {
            let tiling = tiling.cut_into(gates, &gemm)?;
            let tile_rows = tiling.block_tile()[0];
            let all_tiles = tiling.blocks(&gemm);
            let tiles = match grouping.groups() {
                1 => all_tiles,
                _ if gemm.batch > 1 => grouping.share(all_tiles),
                _ if grouping.share(gemm.m).is_multiple_of(tile_rows) => {
                    grouping.share(gemm.m) / tile_rows * tiling.blocks_across(&gemm)
                }
                _ => return None,
            };
            let is_one_round = tiling.slices_in_flight == tiling.warp_slices(&gemm);
            let keeps_weights =
                is_constant && is_one_round && tiles <= grid.blocks && weight_registers(tiling) <= most_kept;
            let generated = GeneratedGemm { gemm, method: GemmMethod::Small(tiling), prefetchable: [false; 2] };
            let share = StageShare::GemmTile(number);
            Some((tiling, TripStage { keeps_weights, ..placed(stage, Some(generated), share, [tiles, all_tiles]) }))
        });
        let time = |stage: &TripStage| self.gpu.trip_stage_ns(stage, grid);
        let (tiling, stage) = choices.min_by_key(|(_, stage)| time(stage))?;
        *registers += if stage.keeps_weights { weight_registers(tiling) } else { 0 };
        Some(stage)
    }
}

/// A stage whose points are cut into about as many tiles as a group has blocks.
fn by_rows(stage: &UnplacedStage, grouping: Grouping, blocks: usize) -> TripStage {
    let lanes = stage.kernel.lanes;
    // A map's tile is made of whole vectors.
    let rows =
        lanes.points() / if lanes.len == 1 { gcd((lanes.points() / grouping.rows) as i64, 8) as usize } else { 1 };
    let in_group = grouping.share(rows);
    let fits = |&some: &usize| grouping.groups() == 1 || in_group.is_multiple_of(some);
    let wanted = in_group.div_ceil(blocks);
    let block_rows = if lanes.len == 1 {
        (1..=blocks).map(|tiles| in_group.div_ceil(tiles)).rfind(fits)
    } else {
        // The block's threads are split evenly among its lanes.
        (0..=wanted.next_power_of_two().min(PersistentLoop::THREADS).ilog2()).map(|power| 1 << power).rfind(fits)
    };
    let block_rows = block_rows.expect("all rows fit, and so does one");
    let tiles = [in_group, rows].map(|rows| rows.div_ceil(block_rows));
    placed(stage, None, StageShare::Rows { rows, block_rows }, tiles)
}

fn placed(
    stage: &UnplacedStage,
    gemm: Option<GeneratedGemm>,
    share: StageShare,
    [tiles, all_tiles]: [usize; 2],
) -> TripStage {
    let sequence = KernelSequence { gemm, stages: vec![stage.kernel.clone()], rows: None };
    let start = StageStart::Follows;
    TripStage {
        sequence,
        args: stage.args.clone(),
        share,
        tiles,
        all_tiles,
        keeps_weights: false,
        start,
        arrives: false,
    }
}

/// Whether each tile of the reader takes only what the writer's tile of the same number gives.
fn is_within_tiles(stages: &[TripStage], dependency: &Dependency) -> bool {
    match [dependency.writer, dependency.reader].map(|number| stages[number].share) {
        [StageShare::GemmTile(first), StageShare::GemmTile(second)] if first == second => {
            let generated = stages[first].sequence.gemm.expect("a tile is a GEMM's");
            let gates = generated.small().map_or(1, |tiling| tiling.gates);
            dependency.keeps_to_units(generated.gemm.batch * generated.gemm.m, generated.gemm.n / gates)
        }
        [StageShare::Rows { rows, block_rows }, StageShare::Rows { rows: its_rows, block_rows: its_block_rows }] => {
            block_rows * its_rows == its_block_rows * rows
                && dependency.keeps_to_rows(rows / gcd(rows as i64, block_rows as i64) as usize)
        }
        _ => false,
    }
}
