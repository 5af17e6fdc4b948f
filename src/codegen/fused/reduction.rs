//! The row and column templates: kernels that reduce along lanes, such as a softmax or a norm.
//!
//! Several threads share each lane, and go over it once for each reduction that needs the result of another. After each
//! such pass they combine their partial results, by warp shuffles and then through shared memory, in a fixed order.

use std::collections::BTreeSet;

use super::expr::Register;
use super::loops::{LoopWriter, Statements};
use super::prefetch::Prefetch;
use super::staging::StagedRow;
use super::tiling::{ThreadTiling, WARP};
use crate::codegen::cpp::{Cpp, CppType};
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{Effect, Expr, FusedKernel, LoopLevel, POINT, STEP, ValueId};

/// One pass over a lane. It can use the results of all earlier passes.
#[derive(Default)]
struct LanePass<'a> {
    /// Values that do not change along the lane, and that become computable before this pass.
    before: Vec<ValueId>,
    /// The values that it computes for each element.
    elements: BTreeSet<ValueId>,
    reductions: Vec<ValueId>,
    effects: Vec<&'a Effect>,
}

impl LanePass<'_> {
    fn has_loop(&self) -> bool {
        !self.reductions.is_empty() || !self.effects.is_empty()
    }
}

/// The passes of a kernel, and the values that stay in registers from one pass to a later one. Unless a thread `keeps`
/// any, each pass computes again what it needs.
fn passes(kernel: &FusedKernel, keeps: bool) -> (Vec<LanePass<'_>>, BTreeSet<ValueId>) {
    let depths = kernel.passes();
    let mut passes: Vec<_> = (0..=depths.iter().copied().max().unwrap_or(0)).map(|_| LanePass::default()).collect();
    for (id, value) in kernel.values.iter().enumerate() {
        if matches!(value.expr, Expr::Reduce(..)) {
            passes[depths[id] - 1].reductions.push(id);
        } else if value.level != LoopLevel::Element {
            passes[depths[id]].before.push(id);
        }
    }
    for effect in kernel.effects.iter().filter(|effect| effect.level() == LoopLevel::Element) {
        passes[effect.pass(&depths)].effects.push(effect);
    }

    let mut computed = BTreeSet::<ValueId>::new();
    let mut kept = BTreeSet::new();
    for pass in &mut passes {
        let reduced = pass.reductions.iter().flat_map(|&id| kernel.values[id].expr.operands());
        let mut pending: Vec<_> = reduced.chain(pass.effects.iter().flat_map(|effect| effect.operands())).collect();
        while let Some(id) = pending.pop() {
            if keeps && computed.contains(&id) {
                kept.insert(id);
            } else if kernel.values[id].level == LoopLevel::Element && pass.elements.insert(id) {
                pending.extend(kernel.values[id].expr.operands());
            }
        }
        computed.extend(&pass.elements);
    }
    (passes, kept)
}

/// The loads that more than one pass makes, if a thread keeps nothing in registers.
pub(super) fn loads_of_several_passes(kernel: &FusedKernel) -> impl Iterator<Item = ValueId> {
    let (passes, _) = passes(kernel, false);
    let loads = (0..kernel.values.len()).filter(|&id| matches!(kernel.values[id].expr, Expr::Load { .. }));
    loads.filter(move |id| passes.iter().filter(|pass| pass.elements.contains(id)).count() > 1)
}

impl LoopWriter<'_> {
    pub fn reduction(&mut self, code: &mut CodeWriter, prefetched: &[Prefetch<'_>], staged: &[StagedRow<'_>]) {
        code.note_generator();
        let kernel = self.kernel;
        let vector = self.tiling.vector;
        let of_points = self.has_vector_of_points();
        let tests_live = self.define_point(code);
        self.prefetch(code, prefetched);
        self.stage_rows(code, staged);

        let (passes, kept) = passes(kernel, self.tiling.is_unrolled(kernel.lanes));
        self.declare_arrays(code, &kept);
        let last = passes.iter().rposition(LanePass::has_loop).filter(|_| kernel.column_sums.is_none());
        for (number, pass) in passes.iter().enumerate() {
            let (uniform, per_point): (Vec<_>, Vec<_>) =
                pass.before.iter().partition(|&&id| kernel.values[id].level == LoopLevel::Uniform);
            self.write(code, Statements { values: &uniform, ..Statements::default() });
            self.write(code, Statements { is_vector: of_points, values: &per_point, ..Statements::default() });
            if !pass.has_loop() {
                continue;
            }
            let LanePass { reductions, effects, .. } = pass;
            let values = &Vec::from_iter(pass.elements.iter().copied());
            reductions.iter().for_each(|&id| self.start_reduction(code, id));
            self.iterate(code, |code| {
                self.write(code, Statements { is_vector: vector > 1, values, reductions, effects, tests_live });
            });
            self.after_the_vectors(code, Statements { is_vector: false, values, reductions, effects, tests_live });
            self.combine_threads(code, reductions, last == Some(number));
        }

        let effects = &Vec::from_iter(kernel.effects.iter().filter(|effect| effect.level() != LoopLevel::Element));
        if !effects.is_empty() {
            let conditions = tests_live.then_some("live").into_iter().chain(["lane_thread == 0"]);
            code.if_all(&Vec::from_iter(conditions.map(str::to_owned)), |code| {
                self.write(code, Statements { is_vector: of_points, effects, ..Statements::default() });
            });
        }
    }

    /// Gives one thread each of the elements that follow a row's last whole vector.
    fn after_the_vectors(&self, code: &mut CodeWriter, statements: Statements<'_>) {
        let len = self.kernel.lanes.len;
        let rest = len % self.tiling.vector;
        if rest == 0 || self.has_vector_of_points() {
            return;
        }
        let scalar = LoopWriter::new(self.kernel, ThreadTiling { vector: 1, ..self.tiling });
        code.block(format_args!("if (lane_thread < {rest})"), |code| {
            scalar.define_counter(code, STEP, &format!("{} + lane_thread", len - rest));
            scalar.write(code, statements);
        });
    }

    /// Gives each thread its point and its place among that lane's threads. Returns whether some threads have no point.
    fn define_point(&self, code: &mut CodeWriter) -> bool {
        let lanes = self.kernel.lanes;
        let ThreadTiling { groups, lane_threads, vector, .. } = self.tiling;
        // Neighbouring threads take neighbouring addresses: along a row, or across the columns.
        if lanes.inner == 1 {
            emit!(code, "const u32 group = threadIdx.x / {lane_threads}, lane_thread = threadIdx.x % {lane_threads};");
        } else {
            emit!(code, "const u32 group = threadIdx.x % {groups}, lane_thread = threadIdx.x / {groups};");
        }
        let total = lanes.points() / if self.has_vector_of_points() { vector } else { 1 };
        let point = format!("idx(block) * {groups} + group");
        if total.is_multiple_of(groups) {
            self.define_counter(code, POINT, &point);
            return false;
        }
        // Threads past the last point have to reach every barrier, so they repeat that point and write nothing.
        emit!(code, "const bool live = {point} < {total};");
        self.define_counter(code, POINT, &format!("live ? {point} : {}", total - 1));
        true
    }

    /// Declares the values that a thread has several of at once.
    pub fn declare_arrays(&mut self, code: &mut CodeWriter, kept: &BTreeSet<ValueId>) {
        let ThreadTiling { iterations, vector, .. } = self.tiling;
        for (id, value) in self.kernel.values.iter().enumerate() {
            let (register, sizes) = match value.level {
                LoopLevel::Point if self.has_vector_of_points() => (Register::PerElement, format!("[{vector}]")),
                _ if !kept.contains(&id) => continue,
                _ if vector > 1 => (Register::PerIterationAndElement, format!("[{iterations}][{vector}]")),
                _ => (Register::PerIteration, format!("[{iterations}]")),
            };
            emit!(code, "{} v{id}{sizes};", CppType::from(value.dtype));
            self.printer.registers[id] = register;
        }
    }

    fn start_reduction(&self, code: &mut CodeWriter, id: ValueId) {
        let Expr::Reduce(kind, _) = self.kernel.values[id].expr else { unreachable!("a pass lists reductions") };
        let total = self.printer.name(id);
        let identity = Cpp::literal(kind.identity(total.dtype()), total.dtype());
        match self.printer.registers[id] {
            Register::Scalar => emit!(code, "{} {total} = {identity};", total.ty()),
            _ => self.for_vector(code, true, |code| emit!(code, "{total} = {identity};")),
        }
    }

    /// Combines the partial results of a lane's threads, and gives each thread the result. After the last pass, only the
    /// first thread needs it.
    fn combine_threads(&self, code: &mut CodeWriter, reductions: &[ValueId], is_last: bool) {
        if reductions.is_empty() {
            return;
        }
        let ThreadTiling { groups, lane_threads, vector, .. } = self.tiling;
        let of_points = self.has_vector_of_points();
        let totals: Vec<_> = reductions.iter().map(|&id| (id, self.printer.name(id))).collect();
        let stride = if self.kernel.lanes.inner == 1 { 1 } else { groups };
        let in_warp = (WARP / stride).clamp(1, lane_threads);
        if in_warp > 1 {
            emit!(code, "#pragma unroll");
            code.block(format_args!("for (u32 mask = {stride}; mask < {}; mask *= 2)", stride * in_warp), |code| {
                self.for_vector(code, of_points, |code| {
                    for (id, total) in &totals {
                        let other = Cpp::atom(format_args!("__shfl_xor_sync(~0u, {total}, mask)"), total.ty());
                        self.accumulate(code, *id, &other);
                    }
                });
            });
        }

        let warps = lane_threads / in_warp;
        if warps == 1 {
            return;
        }
        let (width, column) =
            if of_points { (vector * groups, format!("j * {groups} + group")) } else { (groups, "group".to_owned()) };
        totals.iter().for_each(|(id, total)| emit!(code, "__shared__ {} partial{id}[{warps}][{width}];", total.ty()));
        self.for_vector(code, of_points, |code| {
            for (id, total) in &totals {
                emit!(
                    code,
                    "if (lane_thread % {in_warp} == 0) partial{id}[lane_thread / {in_warp}][{column}] = {total};"
                );
            }
        });
        emit!(code, "__syncthreads();");
        if is_last {
            emit!(code, "if (lane_thread != 0) return;");
        }
        self.for_vector(code, of_points, |code| {
            totals.iter().for_each(|(id, total)| emit!(code, "{total} = partial{id}[0][{column}];"));
            emit!(code, "#pragma unroll");
            code.block(format_args!("for (u32 warp = 1; warp < {warps}; ++warp)"), |code| {
                for (id, total) in &totals {
                    self.accumulate(code, *id, &Cpp::atom(format_args!("partial{id}[warp][{column}]"), total.ty()));
                }
            });
        });
    }
}
