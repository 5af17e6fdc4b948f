//! The loops of a fused kernel, and the map template. `reduction.rs` has the row and column templates.
//!
//! In the generated code, `i` counts a thread's iterations and `j` the elements of a vector. `v3` is the kernel's value
//! 3, `l3` a vector that is loaded for it, `f3` what was prefetched for it, and `s0` the vector that effect 0 stores. `c2` holds
//! the sums of columns for parameter 2.

use std::collections::HashMap;
use std::ops::Range;

use super::expr::{ExprPrinter, binary, counter_name};
use super::prefetch::Prefetch;
use super::tiling::{BlockShare, ThreadTiling};
use super::vectorize::{AccessPattern, vector_counter};
use crate::base::DType;
use crate::codegen::cpp::{Cpp, CppType, Infix};
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{Effect, Expr, FusedKernel, Index, LoopLevel, POINT, STEP, ValueId};
use crate::graph::Reduce;

pub(super) struct LoopWriter<'a> {
    pub kernel: &'a FusedKernel,
    pub printer: ExprPrinter<'a>,
    pub tiling: ThreadTiling,
    /// For the loads whose rows are in shared memory, the current element there.
    pub staged: HashMap<ValueId, Cpp>,
}

/// Straight-line code for one element, or for each element of a vector.
#[derive(Default)]
pub(super) struct Statements<'a> {
    pub is_vector: bool,
    pub values: &'a [ValueId],
    /// Reductions that take in their operand.
    pub reductions: &'a [ValueId],
    pub effects: &'a [&'a Effect],
    /// Whether the effects are only for threads that are `live`.
    pub tests_live: bool,
}

/// The prelude's type for `len` neighbouring elements.
pub(super) fn vector_type(dtype: DType, len: usize) -> String {
    format!("Vec<{}, {len}>", CppType::from(dtype))
}

impl<'a> LoopWriter<'a> {
    pub fn new(kernel: &'a FusedKernel, tiling: ThreadTiling) -> Self {
        Self { kernel, printer: ExprPrinter::new(kernel, tiling.vector), tiling, staged: HashMap::new() }
    }

    /// The map template: each thread computes the whole kernel for a few points.
    pub fn map(mut self, code: &mut CodeWriter, prefetched: &[Prefetch<'_>]) {
        code.note_generator();
        let kernel = self.kernel;
        let ThreadTiling { groups, vector, .. } = self.tiling;
        self.prefetch(code, prefetched);
        let accumulator = kernel.accumulator_value();
        if let Some(id) = accumulator {
            let element = if vector > 1 { "j" } else { "0" };
            self.printer.preloaded.insert(id, Cpp::atom(format_args!("sums.at[{element}]"), DType::F32));
        }
        // The accumulator of a GEMM with one element is at a constant position, but still has to be read in the loop.
        let is_uniform = |&id: &ValueId| kernel.values[id].level == LoopLevel::Uniform && kernel.lanes.points() > 1;
        let (uniform, varying): (Vec<_>, Vec<_>) = (0..kernel.values.len()).partition(is_uniform);
        self.write(code, Statements { values: &uniform, ..Statements::default() });
        self.iterate(code, |code| {
            if accumulator.is_some() {
                emit!(code, "const auto sums = Tile::sums<{vector}>((i * {groups} + threadIdx.x) * {vector});");
            }
            let effects = &Vec::from_iter(&kernel.effects);
            self.write(code, Statements { is_vector: vector > 1, values: &varying, effects, ..Statements::default() });
        });
    }

    /// Whether a thread's vector is one of points, so that it has a vector of every value that belongs to a point.
    pub fn has_vector_of_points(&self) -> bool {
        self.tiling.vector > 1 && vector_counter(self.kernel.lanes) == POINT
    }

    /// Defines a loop counter as `number`. If vectors lie along it, `number` counts those, and this defines only the
    /// counter at the start of one.
    pub fn define_counter(&self, code: &mut CodeWriter, counter: usize, number: &str) {
        let name = counter_name(counter);
        match self.tiling.vector {
            vector @ 2.. if counter == vector_counter(self.kernel.lanes) => {
                emit!(code, "const idx {name}0 = ({number}) * {vector};");
            }
            _ => emit!(code, "const idx {name} = {number};"),
        }
    }

    /// Writes `body` for each element `j` of a vector, or else once.
    pub fn for_vector(&self, code: &mut CodeWriter, is_vector: bool, body: impl FnOnce(&mut CodeWriter)) {
        if !is_vector {
            return body(code);
        }
        emit!(code, "#pragma unroll");
        code.block(format_args!("for (u32 j = 0; j < {}; ++j)", self.tiling.vector), body);
    }

    /// [`for_vector`](Self::for_vector), with the counter that vectors lie along.
    fn for_elements(&self, code: &mut CodeWriter, is_vector: bool, body: impl FnOnce(&mut CodeWriter)) {
        self.for_vector(code, is_vector, |code| {
            if is_vector {
                emit!(code, "const idx {0} = {0}0 + j;", counter_name(vector_counter(self.kernel.lanes)));
            }
            body(code);
        });
    }

    /// Writes `body` for each of a thread's iterations that lies within the kernel, with its counter defined.
    pub fn iterate(&self, code: &mut CodeWriter, body: impl Fn(&mut CodeWriter)) {
        let lanes = self.kernel.lanes;
        let ThreadTiling { share, groups, lane_threads, iterations, vector, .. } = self.tiling;
        // The test that `number` is below `end`, unless a loop in steps of `stride` ends there anyway.
        let bound = |number: &str, end: usize, stride: usize| {
            (!end.is_multiple_of(stride)).then(|| format!("{number} < {end}"))
        };
        let in_block = format!("i * {groups} + threadIdx.x");
        let (counter, number, conditions) = match share {
            _ if lanes.len > 1 => {
                let step = format!("i * {lane_threads} + lane_thread");
                let steps = lanes.len / if self.has_vector_of_points() { 1 } else { vector };
                (STEP, step.clone(), vec![bound(&step, steps, lane_threads)])
            }
            _ if let Some(transposition) = self.tiling.transposition => {
                let (number, conditions) = transposition.vector_number();
                (POINT, number, conditions)
            }
            BlockShare::GemmTile { gates, .. } => {
                let of_element = format!("<{gates}>(block, ({in_block}) * {vector})");
                (
                    POINT,
                    format!("Tile::position{of_element} / {vector}"),
                    vec![Some(format!("Tile::holds{of_element}"))],
                )
            }
            BlockShare::PersistentGemm => unreachable!("its epilogue has loops of its own"),
            BlockShare::Free { .. } | BlockShare::Rows { .. } => {
                let total = lanes.points() / vector;
                let per_block = match share {
                    BlockShare::Rows { block_rows, rows, .. } => total / rows * block_rows,
                    _ => iterations * groups,
                };
                let point = format!("idx(block) * {per_block} + {in_block}");
                (POINT, point.clone(), vec![bound(&in_block, per_block, groups), bound(&point, total, per_block)])
            }
        };
        let conditions = Vec::from_iter(conditions.into_iter().flatten());
        let is_unrolled = self.tiling.is_unrolled(lanes);
        let is_column = lanes.len > 1 && lanes.inner > 1;
        let unrolled = match (is_unrolled, is_column && iterations > 16) {
            (true, _) => iterations,
            (false, true) => 8,
            (false, false) => 4,
        };
        let write = |code: &mut CodeWriter, range: Range<usize>, conditions: &[String]| {
            emit!(code, "#pragma unroll {unrolled}");
            code.block(format_args!("for (idx i = {}; i < {}; ++i)", range.start, range.end), |code| {
                code.if_all(conditions, |code| {
                    self.define_counter(code, counter, &number);
                    body(code);
                });
            });
        };
        // A test in each iteration would keep its loads from starting together with the next one's. Only the last needs it.
        let untested = if lanes.len > 1 && !is_unrolled && !conditions.is_empty() { iterations - 1 } else { 0 };
        if untested > 0 {
            write(code, 0..untested, &[]);
        }
        write(code, untested..iterations, &conditions);
    }

    /// How many elements an access moves at once for a whole vector, unless it goes element by element.
    fn access_width(&self, is_vector: bool, param: usize, index: &Index) -> Option<usize> {
        match self.printer.vectorizer.of_access(param, index) {
            AccessPattern::Contiguous if is_vector => Some(self.tiling.vector),
            AccessPattern::Broadcast if is_vector => Some(1),
            _ => None,
        }
    }

    pub fn write(&self, code: &mut CodeWriter, statements: Statements<'_>) {
        let Statements { is_vector, values, reductions, effects, tests_live } = statements;
        if values.is_empty() && reductions.is_empty() && effects.is_empty() {
            return;
        }
        let printer = &self.printer;
        // The first element in memory and the width of an access that serves the whole vector.
        let whole = |param: usize, index: &Index| {
            let width = self.access_width(is_vector, param, index)?;
            Some((param, printer.index(index), self.kernel.params[param].dtype(), width))
        };
        let vector_load = |id: ValueId| match &self.kernel.values[id].expr {
            Expr::Load { param, index } if !printer.preloaded.contains_key(&id) => whole(*param, index),
            _ => None,
        };
        let is_summed = |param: &usize| self.kernel.summed_params().contains(param);
        let vector_store = |effect: &Effect| match effect {
            Effect::Store { param, index, value, .. } if !is_summed(param) => Some((whole(*param, index)?, *value)),
            Effect::Store { .. } | Effect::Check { .. } => None,
        };
        // One instruction rounds and packs two elements.
        let unrounded = |value: ValueId, dtype: DType, width: usize| {
            let Expr::Narrow(narrow, x) = self.kernel.values[value].expr else { return None };
            ([narrow, dtype] == [DType::BF16; 2] && width > 1 && values.contains(&x)).then_some(x)
        };
        for (id, (.., dtype, width)) in values.iter().filter_map(|&id| Some((id, vector_load(id)?))) {
            emit!(code, "{} l{id};", vector_type(dtype, width));
        }
        for (number, effect) in effects.iter().enumerate() {
            if let Some(((.., dtype, width), value)) = vector_store(effect) {
                let dtype = if unrounded(value, dtype, width).is_some() { DType::F32 } else { dtype };
                emit!(code, "{} s{number};", vector_type(dtype, width));
            }
        }
        self.for_elements(code, is_vector, |code| {
            for &id in values {
                let Some((param, index, dtype, width)) = vector_load(id) else {
                    emit!(code, "{}", printer.assignment(id, &printer.value(id)));
                    continue;
                };
                let first = self.staged.get(&id).cloned().unwrap_or_else(|| printer.element(param, &index));
                emit!(code, "if (j == 0) l{id} = *(const {}*)&{first};", vector_type(dtype, width));
                let element = Cpp::atom(format_args!("l{id}.at[{}]", if width > 1 { "j" } else { "0" }), dtype);
                emit!(code, "{}", printer.assignment(id, &element.widened()));
            }
            for &id in reductions {
                self.accumulate(code, id, &printer.name(self.kernel.values[id].expr.operands()[0]));
            }
            let conditions = Vec::from_iter((tests_live && !effects.is_empty()).then(|| "live".to_owned()));
            code.if_all(&conditions, |code| {
                for (number, effect) in effects.iter().enumerate() {
                    if let Effect::Store { param, value, .. } = effect
                        && is_summed(param)
                    {
                        let i = if matches!(self.tiling.share, BlockShare::PersistentGemm) { "0" } else { "i" };
                        emit!(
                            code,
                            "c{param}[{i}].at[{}] += {};",
                            if is_vector { "j" } else { "0" },
                            printer.name(*value)
                        );
                        continue;
                    }
                    let Some(((param, index, dtype, width), value)) = vector_store(effect) else {
                        emit!(code, "{}", printer.effect(effect));
                        continue;
                    };
                    let first = printer.element(param, &index.infix(Infix::Sub, &Cpp::atom("j", CppType::Index)));
                    let last = self.tiling.vector - 1;
                    if let Some(x) = unrounded(value, dtype, width) {
                        emit!(code, "s{number}.at[j] = {};", printer.name(x));
                        emit!(code, "if (j == {last}) *(Vec<u32, {}>*)&{first} = to_bf16_pairs(s{number});", width / 2);
                        continue;
                    }
                    emit!(code, "s{number}.at[j] = {};", printer.name(value).stored_as(dtype));
                    emit!(code, "if (j == {last}) *({}*)&{first} = s{number};", vector_type(dtype, width));
                }
            });
        });
    }

    /// Combines `term` into the running result of a reduction.
    pub fn accumulate(&self, code: &mut CodeWriter, reduction: ValueId, term: &Cpp) {
        let Expr::Reduce(kind, _) = self.kernel.values[reduction].expr else { unreachable!("it is a reduction") };
        let total = self.printer.name(reduction);
        let combined = match kind {
            Reduce::Max => Cpp::call("larger", &[&total, term], total.dtype()),
            Reduce::Sum | Reduce::Min => binary(kind.combine(), &total, term),
        };
        emit!(code, "{total} = {combined};");
    }

    /// Starts the loads that may come before the PDL wait, runs the lambda `before`, and starts the other loads.
    pub fn prefetch(&mut self, code: &mut CodeWriter, loads: &[Prefetch<'_>]) {
        if loads.is_empty() {
            return;
        }
        let ThreadTiling { iterations, vector, .. } = self.tiling;
        for &Prefetch { id, param, pattern, .. } in loads {
            let dtype = self.kernel.params[param].dtype();
            let (width, j) =
                if matches!(pattern, None | Some(AccessPattern::Broadcast)) { (1, "0") } else { (vector, "j") };
            let (count, i) = if pattern.is_some() { (iterations, "i") } else { (1, "0") };
            emit!(code, "{} f{id}[{count}];", vector_type(dtype, width));
            self.printer.preloaded.insert(id, Cpp::atom(format_args!("f{id}[{i}].at[{j}]"), dtype));
        }
        let load = |code: &mut CodeWriter, &Prefetch { id, param, index, pattern, .. }: &Prefetch<'_>| {
            let from = self.printer.element(param, &self.printer.index(index));
            let to = &self.printer.preloaded[&id];
            match pattern {
                Some(AccessPattern::Contiguous) => {
                    emit!(code, "if (j == 0) f{id}[i] = *(const {}*)&{from};", vector_type(from.dtype(), vector));
                }
                Some(AccessPattern::Broadcast) if vector > 1 => emit!(code, "if (j == 0) {to} = {from};"),
                _ => emit!(code, "{to} = {from};"),
            }
        };
        for is_before_wait in [true, false] {
            let loads = loads.iter().filter(|prefetch| prefetch.is_before_wait == is_before_wait);
            let (once, repeated): (Vec<_>, Vec<_>) = loads.partition(|prefetch| prefetch.pattern.is_none());
            once.into_iter().for_each(|prefetch| load(code, prefetch));
            if !repeated.is_empty() {
                self.iterate(code, |code| {
                    self.for_elements(code, vector > 1, |code| repeated.iter().for_each(|own| load(code, own)));
                });
            }
            if is_before_wait {
                emit!(code, "before();");
            }
        }
        self.exit_unless_guard_holds(code);
    }

    pub fn exit_unless_guard_holds(&self, code: &mut CodeWriter) {
        self.kernel.guard.iter().for_each(|param| emit!(code, "if (!*a{param}) return;"));
    }
}
