//! The epilogue of a persistent GEMM.
//!
//! It is written as a column kernel over the whole result, so what depends only on the column, such as a bias, is loaded once a
//! tile. Few warps run it, too few to hide each other's latency. So each takes its rows in batches, and loads a batch's other
//! operands while it computes the batch before, from one tile on into the next.

use super::body::{index_type, operations, parameters};
use super::column_sums::declare_sums;
use super::hoist::with_lanes;
use super::loops::{LoopWriter, Statements, vector_type};
use super::tiling::{BlockShare, MAX_KEPT_ELEMENTS, ThreadTiling};
use super::vectorize::AccessPattern;
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::codegen::cpp::{Cpp, CppType};
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{Expr, FusedKernel, Gemm, LoopLevel, PersistentTiling, ValueId, own_position};
use crate::graph::Grouped;

/// The results that a thread takes at once, and the rows that a warp does.
const VECTOR: usize = 8;
const STEP_ROWS: usize = 4;
/// The registers that the loads of a batch may take. Two batches are there at once.
const BATCH_REGISTERS: usize = 32;

/// A load that a thread makes a batch ahead, with the elements that it takes at once.
struct LoadAhead {
    id: ValueId,
    dtype: DType,
    width: usize,
    first_element: Cpp,
}

/// Defines `epilogue`, which does `map` on each of a block's tiles. Gives the kernel whose parameters it has.
pub(super) fn define(code: &mut CodeWriter, map: &FusedKernel, gemm: &Gemm, tiling: PersistentTiling) -> FusedKernel {
    let kernel = by_columns(map, gemm);
    emit!(code, "// epilogue over {} x {}: {}", gemm.result_rows(), gemm.n, operations(&kernel).join(", "));
    code.block(format_args!("INLINE void epilogue(Gemm::Share share{})", parameters(&kernel, |_| false)), |code| {
        emit!(code, "typedef {} idx;", index_type(&kernel));
        let threads = ThreadTiling {
            share: BlockShare::PersistentGemm,
            groups: 1,
            lane_threads: 1,
            iterations: tiling.warp_rows() / STEP_ROWS,
            vector: VECTOR,
            blocks: 1,
            transposition: None,
            max_kept: MAX_KEPT_ELEMENTS,
        };
        LoopWriter::new(&kernel, threads).epilogue(code, gemm, tiling);
    });
    kernel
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

/// The type in which a thread holds what it has loaded, and element `j` of `l{id}`, which has that type.
fn loaded(id: ValueId, dtype: DType, width: usize) -> (String, Cpp) {
    match (width, dtype.size()) {
        (1, _) => (vector_type(dtype, 1), Cpp::atom(format_args!("l{id}.at[0]"), dtype)),
        (_, 4..) => (vector_type(dtype, width), Cpp::atom(format_args!("l{id}.at[j]"), dtype)),
        _ => (format!("Packed<{}, {width}>", CppType::from(dtype)), Cpp::atom(format_args!("l{id}.at(j)"), dtype)),
    }
}

impl LoopWriter<'_> {
    fn epilogue(mut self, code: &mut CodeWriter, gemm: &Gemm, tiling: PersistentTiling) {
        code.note_generator();
        let kernel = self.kernel;
        let [m, n] = [gemm.result_rows(), gemm.n];
        let steps = self.tiling.iterations;
        // A thread beyond the edge of the result repeats work inside it, and writes nothing.
        let is_ragged = gemm.grouped == Some(Grouped::Rows)
            || !gemm.m.is_multiple_of(PersistentTiling::ROWS)
            || !n.is_multiple_of(tiling.columns);
        let define_row = |code: &mut CodeWriter, row: &str| match is_ragged {
            true => emit!(code, "const idx r = min({row}, {}u);", m - 1),
            false => emit!(code, "const idx r = {row};"),
        };
        let define_column = |code: &mut CodeWriter, column: &str| {
            emit!(code, "const idx p0 = min({column} / {VECTOR}, {}u) * {VECTOR};", n / VECTOR - 1);
        };

        let (loads, batch) = self.loads_ahead(tiling);
        for &LoadAhead { id, dtype, width, .. } in &loads {
            let (ty, element) = loaded(id, dtype, width);
            emit!(code, "{ty} f{id}[{batch}];");
            self.printer.preloaded.insert(id, element);
        }
        let load_batch = |code: &mut CodeWriter, share: &str, step: &str| {
            code.block(format_args!("if ({share}.tile.exists()) EACH(i, {batch})"), |code| {
                define_row(code, &format!("{share}.first_row() + {STEP_ROWS} * ({step} + i)"));
                define_column(code, &format!("{share}.first_column()"));
                emit!(code, "const idx j = 0, p = p0;");
                for LoadAhead { id, dtype, width, first_element } in &loads {
                    emit!(code, "f{id}[i] = *(const {}*)&{first_element};", loaded(*id, *dtype, *width).0);
                }
            });
        };
        let result_loads = self.read_results(gemm);
        let [uniform, per_column, per_element] = [LoopLevel::Uniform, LoopLevel::Point, LoopLevel::Element]
            .map(|level| Vec::from_iter((0..kernel.values.len()).filter(|&id| kernel.values[id].level == level)));
        self.declare_arrays(code, &Default::default());

        let start_batch = |code: &mut CodeWriter| {
            emit!(code, "const bool is_last = step + {batch} == {steps};");
            emit!(code, "Gemm::Share next = share;\nif (is_last) next.tile.advance();");
            for &LoadAhead { id, dtype, width, .. } in &loads {
                emit!(code, "{} b{id}[{batch}];\nEACH(i, {batch}) b{id}[i] = f{id}[i];", loaded(id, dtype, width).0);
            }
            load_batch(code, "next", &format!("(is_last ? 0 : step + {batch})"));
            // The assembler would delay the loads to save registers.
            emit!(code, "__syncwarp();");
        };
        let compute_row = |code: &mut CodeWriter| {
            loads.iter().for_each(|LoadAhead { id, .. }| emit!(code, "const auto l{id} = b{id}[i];"));
            emit!(code, "const u32 row = top + {STEP_ROWS} * (step + i);");
            define_row(code, "row");
            emit!(code, "const bool live = row < share.tile.end_row() && column < {n};");
            emit!(code, "const u16* results = share.results(step + i);");
            result_loads.iter().for_each(|load| emit!(code, "{load}"));
            let effects = &Vec::from_iter(&kernel.effects);
            let statements = Statements { is_vector: true, values: &per_element, effects, ..Statements::default() };
            self.write(code, Statements { tests_live: is_ragged, ..statements });
        };
        if !loads.is_empty() {
            load_batch(code, "share", "0");
        }
        code.block(format_args!("for (; share.tile.exists(); share.tile.advance())"), |code| {
            emit!(code, "const u32 top = share.first_row(), column = share.first_column();");
            define_column(code, "column");
            self.write(code, Statements { values: &uniform, ..Statements::default() });
            self.write(code, Statements { is_vector: true, values: &per_column, ..Statements::default() });
            declare_sums(code, kernel, VECTOR, 1);
            emit!(code, "share.wait();\n#pragma unroll 1");
            code.block(format_args!("for (u32 step = 0; step < {steps}; step += {batch})"), |code| {
                if !loads.is_empty() {
                    start_batch(code);
                }
                code.block(format_args!("EACH(i, {batch})"), compute_row);
            });
            emit!(code, "share.release();");
            for param in kernel.summed_params() {
                emit!(code, "share.add_rows(c{param}[0]);");
                let chunk = format!("idx(top / {})", tiling.warp_rows());
                let to = format!("*({}*)&a{param}[{chunk} * {n} + p0]", vector_type(DType::F32, VECTOR));
                emit!(code, "if (top % {STEP_ROWS} == 0 && top < {m} && column < {n}) {to} = c{param}[0];");
            }
        });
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
                let (vector, element) = loaded(id, gemm.dtype, VECTOR);
                statements.push(format!("{vector} l{id};"));
                statements
                    .push(format!("{{ const idx j = 0, p = p0; l{id} = *(const {vector}*)(results + {distance}); }}"));
                element
            } else {
                Cpp::atom(format_args!("results[int(j) + {distance}]"), gemm.dtype)
            };
            self.printer.preloaded.insert(id, element);
        }
        statements
    }

    /// The loads whose addresses are known from the start, as far as they fit, and the steps of a batch.
    fn loads_ahead(&self, tiling: PersistentTiling) -> (Vec<LoadAhead>, usize) {
        let kernel = self.kernel;
        let mut loads = Vec::new();
        let mut registers = 0;
        // A narrow tile has more warps, each with fewer registers.
        let most = BATCH_REGISTERS * tiling.warp_rows() / 64;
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
            if registers + needed <= most {
                registers += needed;
                let first_element = self.printer.element(param, &self.printer.index(index));
                loads.push(LoadAhead { id, dtype, width, first_element });
            }
        }
        (loads, [4, 2].into_iter().find(|batch| batch * registers <= most).unwrap_or(1))
    }
}
