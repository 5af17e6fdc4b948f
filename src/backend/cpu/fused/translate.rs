//! Translates a kernel's values and effects into instructions, each in the earliest phase that can run it.

use std::collections::{HashMap, HashSet};

use smallvec::{SmallVec, smallvec};

use super::bytecode::{Action, Addressing, Borrowable, BufferParam, Instruction, StridedIndex, TilePhase};
use super::rows::{ColumnSpans, RowAnalysis};
use super::strides::{IndexWalker, needs_gather, split_lookups};
use super::tiling::inner_counter;
use super::windows::TableShape;
use crate::backend::cpu::simd::InstructionSet;
use crate::base::DType;
use crate::compile::{Atom, Effect, Expr, FusedKernel, Index, LoopLevel, POINT, Param, ValueId};

/// The result of one instruction, before register allocation.
#[derive(Clone, Copy)]
pub(super) struct VirtualRegister {
    pub dtype: DType,
    pub level: LoopLevel,
    pub phase: TilePhase,
}

pub(super) struct Translator<'a> {
    kernel: &'a FusedKernel,
    set: Option<InstructionSet>,
    pub is_streaming: bool,
    /// The values that effects read. These cannot borrow memory that an earlier store may have overwritten by then.
    effect_operands: HashSet<ValueId>,
    rows: RowAnalysis<'a>,
    pub virtual_registers: Vec<VirtualRegister>,
    /// The virtual register that holds a value, broadcast to some level.
    value_registers: HashMap<(ValueId, LoopLevel), usize>,
    /// The virtual register that holds the positions of an index whose offset is 0.
    position_registers: HashMap<(Index, LoopLevel), usize>,
    /// The virtual register that describes the windows of the table in another.
    window_registers: HashMap<(usize, TableShape), usize>,
    pub phases: [Vec<Instruction>; 4],
}

impl<'a> Translator<'a> {
    /// Translates a whole kernel into instructions on virtual registers.
    pub fn translate(kernel: &'a FusedKernel, set: Option<InstructionSet>) -> Self {
        let mut translator = Self {
            kernel,
            set,
            is_streaming: can_stream(kernel),
            effect_operands: kernel.effects.iter().flat_map(Effect::operands).collect(),
            rows: RowAnalysis::new(kernel),
            virtual_registers: Vec::new(),
            value_registers: HashMap::new(),
            position_registers: HashMap::new(),
            window_registers: HashMap::new(),
            phases: Default::default(),
        };
        (0..kernel.values.len()).for_each(|id| translator.emit_value(id));
        kernel.effects.iter().for_each(|effect| translator.emit_effect(effect));
        if kernel.lanes.len > 1 && kernel.lanes.inner == 1 {
            translator.repeat_rows();
        }
        translator
    }

    /// Gives a row kernel's body whole tiles of what the prologue has computed for one row.
    fn repeat_rows(&mut self) {
        let mut body = std::mem::take(&mut self.phases[TilePhase::Body as usize]);
        let mut repeated = HashMap::new();
        for instruction in &mut body {
            let table = instruction.row_table();
            for (_, operand) in
                instruction.operands.iter_mut().enumerate().filter(|&(number, _)| !table.contains(&number))
            {
                let VirtualRegister { dtype, level, phase } = self.virtual_registers[*operand];
                if phase == TilePhase::Prologue && level == LoopLevel::Element {
                    let repeat = || self.emit(Action::RepeatRow, dtype, level, smallvec![*operand], false);
                    *operand = *repeated.entry(*operand).or_insert_with(repeat);
                }
            }
        }
        self.phases[TilePhase::Body as usize] = body;
    }

    fn emit_value(&mut self, id: ValueId) {
        let value = &self.kernel.values[id];
        let mut operands = SmallVec::new();
        let dtype = value.dtype;
        let level = value.level;
        let result = match &value.expr {
            Expr::Position(index) => self.emit_position(index, level),
            Expr::Load { param, index } => {
                let buffer = self.buffer(*param);
                let borrowable = self.borrowable(id, *param);
                let mut addressing = self.addressing(index, level, &mut operands);
                // A window has more elements than the table names, and they are not converted.
                if let (Addressing::RowTable { windows, .. }, Borrowable::AnyElements) = (&mut addressing, borrowable)
                    && buffer.dtype == dtype
                {
                    *windows = self.add_windows(dtype, &mut operands);
                }
                let action = Action::Load { buffer, addressing, borrowable };
                self.emit(action, dtype, level, operands, self.depends_on_tile(index, level))
            }
            expr => {
                let operand_reach = if matches!(expr, Expr::Reduce(..)) { LoopLevel::Element } else { level };
                operands.extend(expr.operands().into_iter().map(|operand| self.register(operand, operand_reach)));
                self.emit(Action::Compute(expr.clone()), dtype, level, operands, operand_reach != level)
            }
        };
        self.value_registers.insert((id, level), result);
    }

    fn emit_effect(&mut self, effect: &Effect) {
        let level = effect.level();
        let mut operands = SmallVec::new();
        let action = match effect {
            Effect::Check { .. } => {
                operands.extend(effect.operands().into_iter().map(|operand| self.register(operand, level)));
                Action::Check
            }
            Effect::Store { param, index, value, .. } => {
                operands.push(self.register(*value, level));
                Action::Store { buffer: self.buffer(*param), addressing: self.addressing(index, level, &mut operands) }
            }
        };
        let phase =
            if self.is_streaming && level != LoopLevel::Element { TilePhase::AfterLane } else { TilePhase::Body };
        let dtype = self.virtual_registers[operands[0]].dtype;
        let instruction = Instruction { action, level, dtype, operand_dtype: dtype, result: 0, operands };
        self.phases[phase as usize].push(instruction);
    }

    /// The virtual register that holds a value at `level`. It emits a broadcast if there is none yet.
    fn register(&mut self, id: ValueId, level: LoopLevel) -> usize {
        if let Some(&register) = self.value_registers.get(&(id, level)) {
            return register;
        }
        let value = &self.kernel.values[id];
        let operands = smallvec![self.value_registers[&(id, value.level)]];
        let register = self.emit(Action::Broadcast(value.level), value.dtype, level, operands, false);
        self.value_registers.insert((id, level), register);
        register
    }

    /// Whether the loop counters in `index` differ between tiles.
    fn depends_on_tile(&self, index: &Index, level: LoopLevel) -> bool {
        let mut depends = level == LoopLevel::Element && self.kernel.lanes.inner > 1;
        index.visit(&mut |atom| depends |= matches!(atom, Atom::Axis { axis: POINT, .. }));
        depends
    }

    /// Adds an instruction to the earliest phase that has its operands, and returns its virtual register.
    fn emit(
        &mut self,
        action: Action,
        dtype: DType,
        level: LoopLevel,
        operands: SmallVec<[usize; 3]>,
        depends_on_tile: bool,
    ) -> usize {
        let operand_phases = operands.iter().map(|&operand| self.virtual_registers[operand].phase);
        let latest_operand = operand_phases.max().unwrap_or(TilePhase::Prologue);
        let phase = match &action {
            _ if !depends_on_tile && latest_operand == TilePhase::Prologue => TilePhase::Prologue,
            _ if !self.is_streaming => TilePhase::Body,
            Action::Compute(Expr::Reduce(..)) => TilePhase::Body,
            Action::Broadcast(_) if level == LoopLevel::Element => TilePhase::BeforeLane,
            _ if level == LoopLevel::Element => TilePhase::Body,
            // It needs the total of a reduction.
            _ if latest_operand >= TilePhase::Body => TilePhase::AfterLane,
            _ => TilePhase::BeforeLane,
        };
        let result = self.virtual_registers.len();
        let operand_dtype = operands.first().map_or(dtype, |&first| self.virtual_registers[first].dtype);
        self.virtual_registers.push(VirtualRegister { dtype, level, phase });
        self.phases[phase as usize].push(Instruction { action, level, dtype, operand_dtype, result, operands });
        result
    }

    fn borrowable(&self, id: ValueId, param: usize) -> Borrowable {
        let is_overwritten = matches!(self.kernel.params[param], Param::Buffer { written: true, .. })
            || self.kernel.in_place.iter().any(|&[loaded, _]| loaded == param);
        match (is_overwritten, self.effect_operands.contains(&id)) {
            (false, _) => Borrowable::AnyElements,
            (true, false) => Borrowable::OwnElements,
            (true, true) => Borrowable::Never,
        }
    }

    fn buffer(&self, param: usize) -> BufferParam {
        let Param::Buffer { dtype, .. } = self.kernel.params[param] else { unreachable!("only buffers are indexed") };
        BufferParam { param, dtype }
    }

    /// Also adds the values that `index` reads to `operands`.
    fn strided_index(&mut self, index: Index, level: LoopLevel, operands: &mut SmallVec<[usize; 3]>) -> StridedIndex {
        let mut values = SmallVec::new();
        for id in index.values() {
            values.push((id, operands.len()));
            operands.push(self.register(id, level));
        }
        StridedIndex { values, walker: IndexWalker::new(self.kernel, index, inner_counter(self.kernel.lanes, level)) }
    }

    fn emit_position(&mut self, index: &Index, level: LoopLevel) -> usize {
        let (strided, lookups) = split_lookups(self.kernel, index, inner_counter(self.kernel.lanes, level));
        let mut operands = SmallVec::new();
        let strided = self.strided_index(strided, level, &mut operands);
        operands.extend(lookups.iter().map(|&(id, _)| self.register(id, level)));
        let lookup_factors = lookups.into_iter().map(|(_, factor)| factor).collect();
        let action = Action::Position { index: strided, lookup_factors };
        self.emit(action, DType::I64, level, operands, self.depends_on_tile(index, level))
    }

    /// Also adds the registers that the access reads to `operands`.
    fn addressing(&mut self, index: &Index, level: LoopLevel, operands: &mut SmallVec<[usize; 3]>) -> Addressing {
        let offset = index.offset();
        if let Some([base, columns]) = self.rows.split(index).filter(|_| level == LoopLevel::Element) {
            let addressing = match self.rows.spans(&columns.clone().shifted(offset)) {
                Some(ColumnSpans { stride, len, offsets }) => Addressing::RowSpans { stride, len, offsets },
                None => {
                    operands.push(self.positions(columns, level));
                    Addressing::RowTable { offset, windows: None }
                }
            };
            operands.push(self.positions(base, LoopLevel::Point));
            return addressing;
        }
        if !needs_gather(self.kernel, index, inner_counter(self.kernel.lanes, level)) {
            return Addressing::Strided(self.strided_index(index.clone(), level, operands));
        }
        operands.push(self.positions(index.clone().shifted(-offset), level));
        Addressing::Indirect { offset }
    }

    /// If the table that is the first of a load's `operands` can have windows, puts their description in front of it.
    fn add_windows(&mut self, dtype: DType, operands: &mut SmallVec<[usize; 3]>) -> Option<TableShape> {
        let table = operands[0];
        let is_fixed = self.virtual_registers[table].phase == TilePhase::Prologue;
        let shape = TableShape::new(self.set?, self.kernel.lanes.len, dtype.size()).filter(|_| is_fixed)?;
        let cached = self.window_registers.get(&(table, shape)).copied();
        let find = || self.emit(Action::FindWindows(shape), DType::I64, LoopLevel::Element, smallvec![table], false);
        let windows = cached.unwrap_or_else(find);
        self.window_registers.insert((table, shape), windows);
        operands.insert(0, windows);
        Some(shape)
    }

    /// The register with the positions of an index whose offset is 0. Indices that differ only in their offset, such as
    /// the elements of a pooling window, thus share it.
    fn positions(&mut self, index: Index, level: LoopLevel) -> usize {
        let key = (index, level);
        let cached = self.position_registers.get(&key).copied();
        let positions = cached.unwrap_or_else(|| self.emit_position(&key.0, level));
        self.position_registers.insert(key, positions);
        positions
    }
}

/// Whether this is a column kernel that does all of its per-element work in the first pass over a lane.
fn can_stream(kernel: &FusedKernel) -> bool {
    let passes = kernel.passes();
    let values = kernel.values.iter().zip(&passes).map(|(value, &pass)| match value.expr {
        // A reduction takes in its elements one pass before its total is known.
        Expr::Reduce(..) => (LoopLevel::Element, pass - 1),
        _ => (value.level, pass),
    });
    let effects = kernel.effects.iter().map(|effect| (effect.level(), effect.pass(&passes)));
    let is_column = kernel.lanes.len > 1 && kernel.lanes.inner > 1;
    is_column && values.chain(effects).all(|(level, pass)| level != LoopLevel::Element || pass == 0)
}
