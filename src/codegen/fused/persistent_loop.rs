//! The kernel of a persistent loop. As in a sequence, a stage gets all that comes before it in its phase as a lambda.

use super::body::{KernelBody, operations};
use super::tiling::BlockShare;
use super::{gemm, kernel_name};
use crate::codegen::entry::{EntryPoint, KernelSource};
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{
    Arg, GeneratedGemmArgs, GpuSpec, GroupBarrier, LoopGrid, PersistentLoop, Region, Slots, StageShare, StageStart,
    TripMemory, TripPlace, TripStage,
};

pub(in crate::codegen) fn generate_loop(planned: &PersistentLoop, gpu: GpuSpec) -> KernelSource {
    let PersistentLoop { trips, reversed, grid: LoopGrid { groups, blocks, resident }, barrier, ref stages, .. } =
        *planned;
    let mut entry = EntryPoint::listed(planned.scratch_arg() + 1).include(include_str!("persistent_loop.cuh"));
    entry.min_resident_blocks = Some(resident);
    entry.cluster = if barrier == Some(GroupBarrier::Cluster) { blocks } else { 1 };
    entry.shared_bytes = planned.storage.shared_bytes;
    let code = &mut entry.code;
    emit!(code, "typedef {} Count;", if trips < i32::MAX as usize { "u32" } else { "u64" });
    emit!(code, "typedef loop::Places<Count, {trips}, {reversed}> Places;");
    emit!(code, "INLINE u32 own_group() {{ return blockIdx.x / {blocks}; }}");
    emit!(code, "INLINE u32 own_rank() {{ return blockIdx.x % {blocks}; }}\n");

    let gemms = stages.iter().enumerate().filter_map(|(number, stage)| Some((number, stage.sequence.gemm?)));
    let gemms = Vec::from_iter(gemms.filter_map(|(number, generated)| Some((number, generated, generated.small()?))));
    if !gemms.is_empty() {
        gemm::include(code, blocks == 1);
    }
    for (number, generated, tiling) in &gemms {
        emit!(code, "namespace gemm{number} {{");
        gemm::define(code, generated, *tiling);
        emit!(code, "}}  // namespace gemm{number}\n");
    }
    (0..stages.len()).for_each(|number| define_stage(code, planned, number, gpu));

    let matmul = (!gemms.is_empty()).then_some("matmul");
    let name =
        kernel_name("loop", matmul.into_iter().chain(stages.iter().flat_map(|stage| operations(stage.kernel()))));
    let source = entry.finish(&name, [groups * blocks, PersistentLoop::THREADS], |code| write_trips(code, planned));
    KernelSource { is_cooperative: planned.is_cooperative(), ..source }
}

/// Defines `run` in the stage's namespace, which takes a block through its tiles in one trip.
fn define_stage(code: &mut CodeWriter, planned: &PersistentLoop, number: usize, gpu: GpuSpec) {
    let stage @ TripStage { tiles, all_tiles, .. } = &planned.stages[number];
    emit!(code, "namespace stage{number} {{");
    let share = match stage.share {
        StageShare::Rows { rows, block_rows } => {
            BlockShare::Rows { block_rows, rows, threads: PersistentLoop::THREADS }
        }
        StageShare::GemmTile(owner) => {
            emit!(code, "using gemm{owner}::Tile;");
            let generated = planned.stages[owner].sequence.gemm.expect("a tile is a GEMM's");
            BlockShare::of_tile(stage.kernel(), &generated.gemm, generated.small().expect("it is a small one"))
        }
    };
    let body = KernelBody::define_for_loop(code, number, stage.kernel(), share, gpu);
    let tile = |code: &mut CodeWriter, before: &str| {
        let GeneratedGemmArgs { left, right, .. } = GeneratedGemmArgs::POSITIONS;
        let right = if stage.keeps_weights { "weights".to_owned() } else { format!("args[{right}]") };
        match stage.sequence.gemm {
            Some(_) => {
                emit!(code, "const auto start = [&] {{ Tile::multiply(block, args[{left}], {right}, {before}); }};")
            }
            None => emit!(code, "const auto start = {before};"),
        }
        emit!(
            code,
            "{};",
            body.call("block", "nullptr", &format!("(args + {})", stage.sequence.gemm_arg_count()), "start")
        );
    };
    let weights = if stage.keeps_weights { "const Tile::Weights& weights, " } else { "" };
    code.block(
        format_args!("template <class F> INLINE void run(const u64* of_loop, Count trip, {weights}F before)"),
        |code| {
            emit!(code, "const i64 number = Places::number(trip);");
            emit!(code, "u8* const args[] = {{");
            stage.args.iter().for_each(|arg| emit!(code, "  {},", argument(planned, arg)));
            emit!(code, "}};");
            if *tiles == planned.grid.blocks && *all_tiles == planned.grid.groups * tiles {
                emit!(code, "const u32 block = blockIdx.x;");
                return tile(code, "before");
            }
            emit!(code, "before();");
            emit!(code, "const u32 first = own_group() * {tiles}, end = min(first + {tiles}, {all_tiles}u);");
            code.block(
                format_args!("for (u32 block = first + own_rank(); block < end; block += {})", planned.grid.blocks),
                |code| {
                    tile(code, "[] {}");
                    // The next tile takes the same shared memory.
                    if *tiles > planned.grid.blocks {
                        emit!(code, "__syncthreads();");
                    }
                },
            );
        },
    );
    emit!(code, "}}  // namespace stage{number}\n");
}

/// A stage's argument in the trip `trip`. It is a pointer and no integer, so that the compiler sees which ones are in shared memory.
fn argument(planned: &PersistentLoop, arg: &Arg<TripMemory>) -> String {
    let region = match arg {
        Arg::Memory(region) => region,
        Arg::Number(number) => return format!("(u8*){number}ull"),
        Arg::Absent => return "nullptr".to_owned(),
    };
    let of_loop = |arg: usize| format!("(u8*)of_loop[{arg}]");
    let slot = |trip: &str| {
        let Slots { offset, count, stride, on_chip } = planned.storage.slots(region.space);
        // Indices count from the buffer's first row, which only the first group has.
        let start = on_chip
            .map_or(of_loop(planned.scratch_arg()), |own| format!("(u8*)loop::on_chip - own_group() * {own}ull"));
        format!("{start} + ({offset} + {trip} % {count} * {stride}ull)")
    };
    let start = match region.space.place {
        TripPlace::Whole { arg } => of_loop(arg),
        TripPlace::Row { arg } => format!("Places::row(trip, {}, {}, {})", of_loop(arg), region.space.bytes, slot("0")),
        TripPlace::Temporary { .. } => slot("trip"),
        TripPlace::Carry { first, last, is_next } => {
            let trip = if is_next { "(trip + 1)" } else { "trip" };
            format!("Places::carry({trip}, {}, {}, {})", of_loop(first), of_loop(last), slot(trip))
        }
        TripPlace::TripNumber => "(u8*)&number".to_owned(),
    };
    format!("{start} + {}", region.bytes.start)
}

/// For each operand whose rows the stages read, the bytes of a row that they read.
fn rows_read(stages: &[TripStage]) -> Vec<Region<TripMemory>> {
    let regions = || stages.iter().flat_map(|stage| &stage.args).filter_map(Arg::region);
    let is_written = |memory| regions().any(|region| region.written && region.space == memory);
    let mut rows = Vec::<Region<_>>::new();
    for region in regions().filter(|own| matches!(own.space.place, TripPlace::Row { .. }) && !is_written(own.space)) {
        match rows.iter_mut().find(|known| known.space == region.space) {
            Some(Region { bytes, .. }) => *bytes = bytes.start.min(region.bytes.start)..bytes.end.max(region.bytes.end),
            None => rows.push(region.clone()),
        }
    }
    rows
}

fn write_trips(code: &mut CodeWriter, planned: &PersistentLoop) {
    let PersistentLoop { trips, grid: LoopGrid { groups, blocks, .. }, ref stages, .. } = *planned;
    emit!(code, "const u64* of_loop = params.args;");
    match planned.barrier {
        Some(GroupBarrier::Cluster) => emit!(code, "loop::ClusterBarrier barrier;"),
        Some(GroupBarrier::Counter) => {
            let counter =
                format!("of_loop[{}] + own_group() * {}", planned.scratch_arg(), PersistentLoop::COUNTER_BYTES);
            emit!(code, "loop::CounterBarrier<{blocks}> barrier{{{counter}}};");
        }
        None => {}
    }
    for (number, stage) in stages.iter().enumerate().filter(|(_, stage)| stage.keeps_weights) {
        let block = format!("min(own_group() * {} + own_rank(), {}u)", stage.tiles, stage.all_tiles - 1);
        let from = argument(planned, &stage.args[GeneratedGemmArgs::POSITIONS.right]);
        emit!(code, "gemm{number}::Tile::Weights weights{number};");
        emit!(code, "gemm{number}::Tile::keep(weights{number}, {block}, {from});");
    }
    let run = |number: usize, trip: &str, before: &str| {
        let weights = if stages[number].keeps_weights { format!("weights{number}, ") } else { String::new() };
        format!("stage{number}::run(of_loop, {trip}, {weights}{before})")
    };
    let head = planned.head();
    (0..head).for_each(|number| emit!(code, "{}; __syncthreads();", run(number, "0", "[] {}")));
    planned.barrier.iter().for_each(|_| emit!(code, "barrier.arrive();"));
    let order = Vec::from_iter((head..stages.len()).chain(0..head));
    emit!(code, "#pragma unroll 1");
    code.block(format_args!("for (Count trip = 0; trip < {trips}; ++trip)"), |code| {
        for Region { space: TripMemory { place, bytes: row_bytes }, bytes, .. } in rows_read(stages) {
            let TripPlace::Row { arg } = place else { continue };
            let sizes = format!("{}, {}", bytes.len(), groups * blocks);
            emit!(code, "Places::fetch<{sizes}>(trip + 2, (u8*)of_loop[{arg}] + {}, {row_bytes});", bytes.start);
        }
        for phase in order.chunk_by(|_, &next| stages[next].start == StageStart::Follows) {
            let wait = if stages[phase[0]].start == StageStart::Barrier { " barrier.wait(); " } else { "" };
            emit!(code, "const auto before{} = [&] {{{wait}}};", phase[0]);
            for (position, &number) in phase.iter().enumerate() {
                let call = run(number, if number < head { "trip + 1" } else { "trip" }, &format!("before{number}"));
                let end = if stages[number].arrives { "barrier.arrive();" } else { "__syncthreads();" };
                match phase.get(position + 1) {
                    Some(next) => emit!(code, "const auto before{next} = [&] {{ {call}; {end} }};"),
                    None => emit!(code, "{call}; {end}"),
                }
            }
        }
    });
    planned.barrier.iter().for_each(|_| emit!(code, "barrier.wait();"));
}
