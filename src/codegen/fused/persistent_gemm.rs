//! Persistent GEMMs, which instantiate the template in `persistent_gemm.cuh`, and their epilogues.
//!
//! An epilogue is written as a column kernel over the whole result, so what depends only on the column, such as a bias, is
//! loaded once a tile. Few warps run it, too few to hide each other's latency, so each loads some rows ahead.

use super::body::{arguments, index_type, operations, parameters};
use super::column_sums::declare_sums;
use super::hoist::with_lanes;
use super::kernel_name;
use super::loops::{LoopWriter, Statements, vector_type};
use super::tiling::{BlockShare, MAX_KEPT_ELEMENTS, ThreadTiling};
use super::vectorize::AccessPattern;
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::codegen::cpp::Cpp;
use crate::codegen::entry::{EntryPoint, KernelSource, TensorMap};
use crate::codegen::mma::define_wgmma;
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{
    Expr, FusedKernel, Gemm, GeneratedGemmArgs, GpuSpec, KernelSequence, LoopLevel, PersistentTiling, ValueId,
    own_position,
};
use crate::graph::Grouped;

const THREADS: usize = 512;
/// The results that a thread of the epilogue takes at once, and the rows in which it does so.
const VECTOR: usize = 8;
const STEPS: usize = 16;
/// The registers that a thread spends on loading ahead.
const PREFETCH_REGISTERS: usize = 48;

pub(super) fn generate(sequence: &KernelSequence, gemm: &Gemm, tiling: PersistentTiling, gpu: GpuSpec) -> KernelSource {
    let Gemm { dtype, batch, grouped, m, n, k, left, right, .. } = *gemm;
    let columns = tiling.columns;
    let mut entry = EntryPoint::listed(sequence.arg_count());
    entry.min_resident_blocks = Some(1);
    entry.shared_bytes = tiling.shared_bytes(gpu);
    let k_contiguous = [!left.column_major, right.column_major];
    for (arg, (layout, lines, box_lines)) in
        [(left, m, PersistentTiling::ROWS), (right, n, columns)].into_iter().enumerate()
    {
        let (sizes, box_rows) =
            if k_contiguous[arg] { ([k, lines], box_lines) } else { ([lines, k], PersistentTiling::DEPTH) };
        let row_bytes = layout.leading_dim * dtype.size();
        let matrix_bytes = if batch > 1 { layout.batch_stride * dtype.size() } else { row_bytes * sizes[1] };
        let is_stacked = arg == GeneratedGemmArgs::POSITIONS.right && grouped == Some(Grouped::Rows);
        let stack = is_stacked.then_some([batch, matrix_bytes]);
        entry.tensor_maps.push(TensorMap { arg, sizes, row_bytes, box_rows, stack });
    }

    let code = &mut entry.code;
    emit!(code, "template <u32 N> struct Strip {{ float at[N / 2]; }};");
    define_wgmma(code, dtype, columns, Some(!k_contiguous[0]), !k_contiguous[1]);
    code.include(include_str!("persistent_tiles.cuh"));
    code.include(include_str!("persistent_gemm.cuh"));
    emit!(code, "struct P {{");
    emit!(code, "  static constexpr u32 M = {m}, N = {n}, K = {k}, GROUPS = {batch}, COLUMNS = {columns};");
    emit!(code, "  static constexpr u32 STAGES = {}, BAND = {};", tiling.stages(gpu), tiling.band(gemm));
    emit!(code, "  static constexpr bool BF16 = {};", dtype == DType::BF16);
    emit!(
        code,
        "  static constexpr bool LEFT_K_CONTIGUOUS = {}, RIGHT_K_CONTIGUOUS = {};",
        k_contiguous[0],
        k_contiguous[1]
    );
    let tile = match grouped {
        None => "PlainTile",
        Some(Grouped::Rows) => "TileOfRows",
        Some(Grouped::Terms) => "TileOfTerms",
    };
    emit!(code, "}};\ntypedef PersistentGemm<P, {tile}<P>> Gemm;\n");

    let epilogue = by_columns(&sequence.stages[0], gemm);
    emit!(code, "// epilogue over {} x {n}: {}", gemm.result_rows(), operations(&epilogue).join(", "));
    code.block(format_args!("INLINE void epilogue(Gemm::Share share{})", parameters(&epilogue, |_| false)), |code| {
        emit!(code, "typedef {} idx;", index_type(&epilogue));
        let share = BlockShare::PersistentGemm;
        let threads = ThreadTiling {
            share,
            groups: 1,
            lane_threads: 1,
            iterations: STEPS,
            vector: VECTOR,
            blocks: 1,
            transposition: None,
            max_kept: MAX_KEPT_ELEMENTS,
        };
        LoopWriter::new(&epilogue, threads).epilogue(code, gemm, tiling);
    });
    let name = kernel_name("persistent_matmul", operations(&epilogue).into_iter().filter(|&name| name != "copy"));
    let args = arguments(&epilogue, &format!("(params.args + {})", sequence.gemm_arg_count()));
    let source = entry.finish_without_wait(&name, [tiling.blocks(gemm, gpu), THREADS], |code| {
        emit!(code, "const i64* ends = (const i64*)params.args[{}];", GeneratedGemmArgs::POSITIONS.ends);
        emit!(code, "Gemm::run(maps.at[0], maps.at[1], ends, [&](Gemm::Share share) {{ epilogue(share{args}); }});");
    });
    KernelSource { is_arch_specific: true, ..source }
}

fn by_columns(map: &FusedKernel, gemm: &Gemm) -> FusedKernel {
    let mut kernel = with_lanes(map, Lanes { outer: 1, len: gemm.result_rows(), inner: gemm.n });
    // The results arrive rounded.
    let is_result =
        |x: ValueId| matches!(map.values[x].expr, Expr::Load { param, .. } if map.accumulator == Some(param));
    for value in &mut kernel.values {
        if let Expr::Narrow(dtype, x) = value.expr
            && dtype == gemm.dtype
            && is_result(x)
        {
            value.expr = Expr::Convert(x);
        }
    }
    kernel
}

/// A load that a thread makes some rows ahead, with the elements that it takes at once.
struct LoadAhead {
    id: ValueId,
    dtype: DType,
    width: usize,
    first_element: Cpp,
}

impl LoopWriter<'_> {
    fn epilogue(mut self, code: &mut CodeWriter, gemm: &Gemm, tiling: PersistentTiling) {
        code.note_generator();
        let kernel = self.kernel;
        let [m, n] = [gemm.result_rows(), gemm.n];
        // A thread beyond the edge of the result repeats work inside it, and writes nothing.
        let is_ragged = gemm.grouped == Some(Grouped::Rows)
            || !gemm.m.is_multiple_of(PersistentTiling::ROWS)
            || !n.is_multiple_of(tiling.columns);
        let define_row = |code: &mut CodeWriter, step: &str| match is_ragged {
            true => emit!(code, "const idx r = min(top + 4 * ({step}), {}u);", m - 1),
            false => emit!(code, "const idx r = top + 4 * ({step});"),
        };
        emit!(code, "const u32 top = share.first_row(), column = share.first_column();");
        emit!(code, "const idx p0 = min(column / {VECTOR}, {}u) * {VECTOR};", n / VECTOR - 1);

        let (loads, ahead) = self.loads_ahead();
        let load = |code: &mut CodeWriter, head: &str, step: &str| {
            code.block(format_args!("{head}"), |code| {
                define_row(code, step);
                emit!(code, "const idx j = 0, p = p0;");
                for LoadAhead { id, dtype, width, first_element } in &loads {
                    emit!(code, "f{id}[i] = *(const {}*)&{first_element};", vector_type(*dtype, *width));
                }
            });
        };
        for &LoadAhead { id, dtype, width, .. } in &loads {
            emit!(code, "{} f{id}[{ahead}];", vector_type(dtype, width));
            let element = if width > 1 { "j" } else { "0" };
            self.printer.preloaded.insert(id, Cpp::atom(format_args!("l{id}.at[{element}]"), dtype));
        }
        load(code, &format!("EACH(i, {ahead})"), "i");
        let result_loads = self.read_results(gemm);

        let [uniform, per_column, per_element] = [LoopLevel::Uniform, LoopLevel::Point, LoopLevel::Element]
            .map(|level| Vec::from_iter((0..kernel.values.len()).filter(|&id| kernel.values[id].level == level)));
        self.declare_arrays(code, &Default::default());
        self.write(code, Statements { values: &uniform, ..Statements::default() });
        self.write(code, Statements { is_vector: true, values: &per_column, ..Statements::default() });
        declare_sums(code, kernel, VECTOR, 1);

        emit!(code, "share.wait();");
        emit!(code, "#pragma unroll 1");
        code.block(format_args!("for (u32 step = 0; step < {STEPS}; step += {ahead}) EACH(i, {ahead})"), |code| {
            loads.iter().for_each(|LoadAhead { id, .. }| emit!(code, "const auto l{id} = f{id}[i];"));
            load(code, &format!("if (step + {ahead} < {STEPS})"), &format!("step + {ahead} + i"));
            define_row(code, "step + i");
            emit!(code, "const bool live = top + 4 * (step + i) < share.tile.end_row() && column < {n};");
            emit!(code, "const u16* results = share.results(step + i);");
            result_loads.iter().for_each(|load| emit!(code, "{load}"));
            let effects = &Vec::from_iter(&kernel.effects);
            let statements = Statements { is_vector: true, values: &per_element, effects, ..Statements::default() };
            self.write(code, Statements { tests_live: is_ragged, ..statements });
        });

        for param in kernel.summed_params() {
            let rows = PersistentTiling::SUMMED_ROWS;
            emit!(code, "share.add_rows(c{param}[0]);");
            let to = format!("*({}*)&a{param}[idx(top / {rows}) * {n} + p0]", vector_type(DType::F32, VECTOR));
            emit!(code, "if (top % 4 == 0 && top < {m} && column < {n}) {to} = c{param}[0];");
        }
    }

    /// Takes each read of the GEMM's results from the tile in shared memory. Gives the statements that load whole vectors.
    fn read_results(&mut self, gemm: &Gemm) -> Vec<String> {
        let kernel = self.kernel;
        let own = own_position(kernel.lanes, kernel.lanes.elements()).0;
        let mut statements = Vec::new();
        for (id, value) in kernel.values.iter().enumerate() {
            let Expr::Load { param, ref index } = value.expr else { continue };
            if kernel.accumulator != Some(param) {
                continue;
            }
            let distance = match *index == own {
                true => "0".to_owned(),
                false => format!("int(({}) - ({}))", self.printer.index(index), self.printer.index(&own)),
            };
            let element = if self.printer.vectorizer.of_access(param, index) == AccessPattern::Contiguous {
                let vector = vector_type(gemm.dtype, VECTOR);
                statements.push(format!("{vector} l{id};"));
                statements
                    .push(format!("{{ const idx j = 0, p = p0; l{id} = *(const {vector}*)(results + {distance}); }}"));
                format!("l{id}.at[j]")
            } else {
                format!("results[int(j) + {distance}]")
            };
            self.printer.preloaded.insert(id, Cpp::atom(element, gemm.dtype));
        }
        statements
    }

    /// The loads whose addresses are known from the start, as far as they fit, and the rows by which they are ahead.
    fn loads_ahead(&self) -> (Vec<LoadAhead>, usize) {
        let kernel = self.kernel;
        let mut loads = Vec::new();
        let mut registers = 0;
        for (id, value) in kernel.values.iter().enumerate().filter(|(_, value)| value.level == LoopLevel::Element) {
            let Expr::Load { param, ref index } = value.expr else { continue };
            let width = match self.printer.vectorizer.of_access(param, index) {
                _ if kernel.accumulator == Some(param) || !index.values().is_empty() => continue,
                AccessPattern::Strided => continue,
                AccessPattern::Contiguous => VECTOR,
                AccessPattern::Broadcast => 1,
            };
            let dtype = kernel.params[param].dtype();
            let needed = (width * dtype.size()).div_ceil(4);
            if 2 * (registers + needed) <= PREFETCH_REGISTERS {
                registers += needed;
                let first_element = self.printer.element(param, &self.printer.index(index));
                loads.push(LoadAhead { id, dtype, width, first_element });
            }
        }
        (loads, if 4 * registers <= PREFETCH_REGISTERS { 4 } else { 2 })
    }
}
