//! Turns a group of instructions into one loop.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use smallvec::SmallVec;

use super::super::bytecode::{Action, Addressing, Instruction, TilePhase};
use super::super::tiling::{KernelTiling, inner_counter};
use super::vector_loop::{ArgForm, ArgPlace, CompiledLoop, VectorBinary, VectorLoop, VectorOp};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Expr, LoopLevel, POINT, STEP};
use crate::graph::{Binary, Compare, Reduce, Unary};

/// Shorter rows would leave a vector nearly empty. Their operands are written out, so that the tile is one long row.
const MIN_ROW_LEN: usize = 8;

/// The interpreter reduces longer rows, in two levels, which rounds less.
const REDUCED_ROW_LENS: RangeInclusive<usize> = MIN_ROW_LEN..=1024;

/// A kernel's instructions, and which of them computes each virtual register.
pub(super) struct Definitions<'a> {
    tiling: &'a KernelTiling,
    phases: &'a [Vec<Instruction>; 4],
    /// A phase, and a position in it.
    sites: Vec<(TilePhase, usize)>,
}

impl<'a> Definitions<'a> {
    pub fn new(tiling: &'a KernelTiling, phases: &'a [Vec<Instruction>; 4], register_count: usize) -> Self {
        let mut sites = vec![(TilePhase::Prologue, 0); register_count];
        for phase in TilePhase::ALL {
            let instructions = phases[phase as usize].iter().enumerate();
            for (position, instruction) in instructions.filter(|(_, instruction)| instruction.has_result()) {
                sites[instruction.result] = (phase, position);
            }
        }
        Self { tiling, phases, sites }
    }

    pub fn instructions(&self) -> impl Iterator<Item = &'a Instruction> {
        self.phases.iter().flatten()
    }

    pub fn body(&self) -> &'a [Instruction] {
        &self.phases[TilePhase::Body as usize]
    }

    pub fn position_in_body(&self, register: usize) -> Option<usize> {
        let (phase, position) = self.sites[register];
        (phase == TilePhase::Body).then_some(position)
    }

    fn of(&self, register: usize) -> &'a Instruction {
        let (phase, position) = self.sites[register];
        &self.phases[phase as usize][position]
    }

    /// The length of the widest tile's rows at this level, if it has several.
    fn row_len(&self, level: LoopLevel) -> Option<usize> {
        let KernelTiling { lanes, points, steps, .. } = *self.tiling;
        let [len, rows] = if inner_counter(lanes, level) == STEP { [steps, points] } else { [points, steps] };
        (level == LoopLevel::Element && rows > 1).then_some(len)
    }

    fn has_short_rows(&self, level: LoopLevel) -> bool {
        self.row_len(level).is_some_and(|len| len < MIN_ROW_LEN)
    }

    /// The argument for a load or a store that a loop can do itself: one of `f32` whose rows are evenly spaced in each tile.
    fn direct_access(&self, instruction: &Instruction) -> Option<(ArgForm, ArgPlace)> {
        let (Action::Load { buffer, addressing, .. } | Action::Store { buffer, addressing }) = &instruction.action
        else {
            return None;
        };
        let Addressing::Strided(index) = addressing else { return None };
        let walker = &index.walker;
        let row_len = self.row_len(instruction.level);
        let pitch = if row_len.is_some() { walker.outer.stride } else { 0 };
        let is_scalar = walker.inner.stride == 0 && instruction.has_result();
        let is_direct = buffer.dtype == DType::F32
            && index.values.is_empty()
            && (is_scalar || walker.inner.stride == 1)
            && self.tiling.avoids_jumps(walker.inner_counter, walker.inner.period)
            && (row_len.is_none()
                || self.tiling.avoids_jumps(POINT + STEP - walker.inner_counter, walker.outer.period))
            && (!self.has_short_rows(instruction.level)
                || row_len.is_some_and(|len| pitch == walker.inner.stride * len as i64));
        let place = || ArgPlace::Buffer { param: buffer.param, index: walker.index.clone(), pitch };
        is_direct.then(|| (ArgForm { dtype: DType::F32, is_scalar }, place()))
    }
}

/// For a store, the order of the kernel's accesses has to allow it too.
pub(super) fn can_compile(definitions: &Definitions<'_>, instruction: &Instruction) -> bool {
    let has_vectors = |dtype| matches!(dtype, DType::F32 | DType::Bool);
    let is_supported = match &instruction.action {
        Action::Store { .. } => definitions.direct_access(instruction).is_some(),
        Action::Compute(Expr::Unary(op, _)) => {
            matches!(op, Unary::Neg | Unary::Abs | Unary::Sqrt | Unary::Rsqrt | Unary::Not)
        }
        Action::Compute(Expr::Binary(op, ..)) => vector_binary(*op, instruction.dtype).is_some(),
        Action::Compute(Expr::Compare(..)) => instruction.operand_dtype == DType::F32,
        Action::Compute(Expr::Convert(_)) => instruction.operand_dtype != instruction.dtype,
        Action::Compute(Expr::Select(..)) => true,
        Action::Compute(Expr::Reduce(..)) => {
            let Lanes { len, inner, .. } = definitions.tiling.lanes;
            instruction.dtype == DType::F32 && inner == 1 && REDUCED_ROW_LENS.contains(&len)
        }
        _ => false,
    };
    is_supported
        && instruction.level != LoopLevel::Uniform
        && has_vectors(instruction.dtype)
        && has_vectors(instruction.operand_dtype)
}

fn vector_binary(op: Binary, dtype: DType) -> Option<VectorBinary> {
    let for_floats = match op {
        Binary::And => return Some(VectorBinary::And),
        Binary::Or => return Some(VectorBinary::Or),
        Binary::Add => VectorBinary::Add,
        Binary::Sub => VectorBinary::Sub,
        Binary::Mul => VectorBinary::Mul,
        Binary::Div => VectorBinary::Div,
        Binary::Max => VectorBinary::Max,
        Binary::Min => VectorBinary::Min,
        _ => return None,
    };
    (dtype == DType::F32).then_some(for_floats)
}

/// The loop for the body's instructions at the positions `group`. `uses` counts the uses of each virtual register.
pub(super) fn lower(definitions: &Definitions<'_>, group: &[usize], uses: &[usize], number: usize) -> Instruction {
    let members = || group.iter().map(|&position| &definitions.body()[position]);
    let compiled =
        CompiledLoop { body: VectorLoop::default(), places: Vec::new(), results: Vec::new(), has_rows: false, number };
    let mut builder = LoopBuilder { definitions, compiled, operands: SmallVec::new(), vectors: HashMap::new() };
    for instruction in members() {
        let from = Vec::from_iter(instruction.operands.iter().map(|&operand| builder.vector(operand)));
        let Action::Compute(expr) = &instruction.action else {
            let (form, place) = definitions.direct_access(instruction).expect("it is a direct store");
            builder.store(form, place, from[0]);
            continue;
        };
        if let Expr::Reduce(kind, _) = *expr {
            builder.reduce(kind, from[0], instruction.result);
            continue;
        }
        let value = builder.compute(expr, instruction.dtype, &from);
        builder.vectors.insert(instruction.result, value);
        let operands = members().flat_map(|member| &member.operands);
        if operands.filter(|&&operand| operand == instruction.result).count() < uses[instruction.result] {
            let place = builder.result(instruction.result);
            builder.store(ArgForm { dtype: instruction.dtype, is_scalar: false }, place, value);
        }
    }
    let LoopBuilder { mut compiled, operands, .. } = builder;
    let level = definitions.body()[group[0]].loop_level();
    if let Some(row_len) = definitions.row_len(level) {
        compiled.has_rows = compiled.body.args.iter().zip(&compiled.places).any(|(form, place)| match *place {
            ArgPlace::Constant(_) => false,
            ArgPlace::Result(_) => form.is_scalar,
            ArgPlace::Operand { has_rows, .. } => has_rows == form.is_scalar,
            ArgPlace::Buffer { pitch, .. } if form.is_scalar => pitch != 0,
            ArgPlace::Buffer { pitch, .. } => pitch != row_len as i64 || definitions.tiling.has_narrower_tiles(),
        });
    }
    let action = Action::Loop(compiled);
    Instruction { action, level, dtype: DType::F32, operand_dtype: DType::F32, result: 0, operands }
}

const SCALAR: ArgForm = ArgForm { dtype: DType::F32, is_scalar: true };

struct LoopBuilder<'a> {
    definitions: &'a Definitions<'a>,
    compiled: CompiledLoop,
    /// The virtual registers that the loop reads.
    operands: SmallVec<[usize; 3]>,
    /// The op that gives each virtual register.
    vectors: HashMap<usize, usize>,
}

impl LoopBuilder<'_> {
    fn push(&mut self, op: VectorOp) -> usize {
        self.compiled.body.ops.push(op);
        self.compiled.body.ops.len() - 1
    }

    fn arg(&mut self, form: ArgForm, place: ArgPlace) -> usize {
        self.compiled.body.args.push(form);
        self.compiled.places.push(place);
        self.compiled.places.len() - 1
    }

    fn load(&mut self, form: ArgForm, place: ArgPlace) -> usize {
        let arg = self.arg(form, place);
        self.push(VectorOp::Load { arg })
    }

    fn store(&mut self, form: ArgForm, place: ArgPlace, value: usize) {
        let arg = self.arg(form, place);
        self.push(VectorOp::Store { arg, value });
    }

    fn result(&mut self, register: usize) -> ArgPlace {
        self.compiled.results.push(register);
        ArgPlace::Result(self.compiled.results.len() - 1)
    }

    fn reduce(&mut self, kind: Reduce, value: usize, result: usize) {
        let identity = match kind {
            Reduce::Sum => &0.0,
            Reduce::Max => &f32::NEG_INFINITY,
            Reduce::Min => &f32::INFINITY,
        };
        let identity = self.arg(SCALAR, ArgPlace::Constant(identity));
        let place = self.result(result);
        let arg = self.arg(SCALAR, place);
        let op = vector_binary(kind.combine(), DType::F32).expect("it can be compiled");
        self.push(VectorOp::Reduce { op, value, identity, arg });
    }

    fn constant(&mut self, value: &'static f32) -> usize {
        self.load(SCALAR, ArgPlace::Constant(value))
    }

    fn vector(&mut self, register: usize) -> usize {
        if let Some(&vector) = self.vectors.get(&register) {
            return vector;
        }
        let (form, place) = self.source(register);
        let vector = self.load(form, place);
        self.vectors.insert(register, vector);
        vector
    }

    /// Where the loop reads a value that it does not compute. It looks through loads and broadcasts.
    fn source(&mut self, register: usize) -> (ArgForm, ArgPlace) {
        let definitions = self.definitions;
        let instruction = definitions.of(register);
        if let Some(access) =
            definitions.position_in_body(register).and_then(|_| definitions.direct_access(instruction))
        {
            return access;
        }
        let repeated = instruction.operands.first().map(|&operand| definitions.of(operand));
        let is_row_kernel = definitions.tiling.lanes.inner == 1;
        let (register, is_scalar, has_rows) = match (&instruction.action, repeated) {
            (Action::Broadcast(LoopLevel::Uniform), Some(uniform)) => (uniform.result, true, false),
            (Action::RepeatRow, Some(row)) if matches!(row.action, Action::Broadcast(LoopLevel::Uniform)) => {
                (row.operands[0], true, false)
            }
            _ if definitions.has_short_rows(instruction.level) => (register, false, true),
            (Action::RepeatRow, Some(row)) => (row.result, false, false),
            (Action::Broadcast(_), Some(points)) => (points.result, is_row_kernel, is_row_kernel),
            _ => (register, false, true),
        };
        self.operands.push(register);
        (
            ArgForm { dtype: instruction.dtype, is_scalar },
            ArgPlace::Operand { number: self.operands.len() - 1, has_rows },
        )
    }

    fn compute(&mut self, expr: &Expr, dtype: DType, from: &[usize]) -> usize {
        const SIGN_BIT: &f32 = &-0.0;
        let x = from[0];
        let op = match *expr {
            Expr::Unary(Unary::Neg | Unary::Not, _) => VectorOp::Binary(VectorBinary::Xor, self.constant(SIGN_BIT), x),
            Expr::Unary(Unary::Abs, _) => VectorOp::Binary(VectorBinary::AndNot, self.constant(SIGN_BIT), x),
            Expr::Unary(Unary::Sqrt, _) => VectorOp::Sqrt(x),
            Expr::Unary(Unary::Rsqrt, _) => {
                VectorOp::Binary(VectorBinary::Div, self.constant(&1.0), self.push(VectorOp::Sqrt(x)))
            }
            Expr::Binary(op, ..) => VectorOp::Binary(vector_binary(op, dtype).expect("it can be compiled"), x, from[1]),
            Expr::Compare(op, ..) => VectorOp::Compare(op, x, from[1]),
            Expr::Select(..) => VectorOp::Select(x, from[1], from[2]),
            Expr::Convert(_) if dtype == DType::Bool => VectorOp::Compare(Compare::Ne, x, self.constant(&0.0)),
            Expr::Convert(_) => VectorOp::Select(x, self.constant(&1.0), self.constant(&0.0)),
            _ => unreachable!("it can be compiled"),
        };
        self.push(op)
    }
}
