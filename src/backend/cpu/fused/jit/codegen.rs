//! Allocates a loop's vector registers, and writes its machine code.
//!
//! The code is a function of a [`LoopFrame`]. `rdx` counts the rows down, and `rcx` is the offset in a row. A row's last
//! vector is masked if it is partial, except that AVX2 moves the booleans beyond it too.

use std::mem::offset_of;

use super::assembler::RegisterOrMemory::{At, Element, Register};
use super::assembler::*;
use super::call::{ArgRows, LoopFrame, SpillSlot};
use super::vector_loop::{ArgForm, MAX_VECTORS, VectorBinary, VectorLoop, VectorOp};
use crate::backend::cpu::simd::InstructionSet::{self, Avx2, Avx512};
use crate::base::DType;
use crate::graph::Compare;

/// Vector registers that are not allocated: two for within an op, and one for AVX2's mask of a partial vector.
const TEMPORARY: [u8; 2] = [0, 1];
const TAIL_VECTOR: u8 = 2;
const FIRST_ALLOCATED: u8 = 3;
/// AVX-512's mask registers: for a partial vector, and for within an op.
const TAIL_MASK: u8 = 1;
const CONDITION_MASK: u8 = 2;
/// An op may need this many registers for its operands.
const MAX_OPERANDS: usize = 3;

pub(super) fn machine_code(body: &VectorLoop, set: InstructionSet) -> Vec<u8> {
    let mut last_uses = Vec::from_iter(0..body.ops.len());
    body.ops.iter().enumerate().for_each(|(user, op)| op.operands().for_each(|value| last_uses[value] = user));
    let register_count = if set == Avx512 { 32 } else { 16 };
    let mut writer = LoopCoder {
        code: Assembler { set, bytes: Vec::new() },
        body,
        last_uses,
        registers: vec![None; body.ops.len()],
        free: Vec::from_iter(FIRST_ALLOCATED..register_count),
        evictable: Vec::new(),
        accumulators: vec![Vec::new(); body.ops.len()],
        is_tail: false,
    };
    writer.function();
    writer.code.bytes
}

fn in_frame(offset: usize) -> RegisterOrMemory {
    At(Gpr::Rdi, offset)
}

fn arg_field(arg: usize, field: usize) -> RegisterOrMemory {
    in_frame(offset_of!(LoopFrame, args) + arg * size_of::<ArgRows>() + field)
}

struct LoopCoder<'a> {
    code: Assembler,
    body: &'a VectorLoop,
    /// These two have an entry for each op's result.
    last_uses: Vec<usize>,
    registers: Vec<Option<u8>>,
    free: Vec<u8>,
    /// The values in registers, but for the scalars that keep theirs throughout a row.
    evictable: Vec<usize>,
    /// For each reduction, the registers of its 16 accumulators. The first takes the next vector.
    accumulators: Vec<Vec<u8>>,
    is_tail: bool,
}

impl LoopCoder<'_> {
    fn function(&mut self) {
        match self.code.set {
            Avx2 => self.code.vector(VMOVUPS_LOAD, TAIL_VECTOR, 0, in_frame(offset_of!(LoopFrame, tail_vector))),
            Avx512 => self.code.vex(KMOVW, [TAIL_MASK, 0], in_frame(offset_of!(LoopFrame, tail_mask)), false),
        };
        self.code.scalar(ScalarOpcode::Mov, Gpr::Rdx, in_frame(offset_of!(LoopFrame, rows)));
        self.code.scalar(ScalarOpcode::Mov, Gpr::Rsi, in_frame(offset_of!(LoopFrame, tail_start)));
        let row = self.code.here();
        self.start_reductions();
        self.hoist_scalars();
        self.code.scalar(ScalarOpcode::Xor, Gpr::Rcx, Gpr::Rcx.into());
        self.code.scalar(ScalarOpcode::Cmp, Gpr::Rcx, Gpr::Rsi.into());
        let to_tail = self.code.jump(JumpIf::NotBelow);

        let vector = self.code.here();
        self.iteration();
        self.code.add(Gpr::Rcx, self.code.set.vector_len() as i8);
        self.code.scalar(ScalarOpcode::Cmp, Gpr::Rcx, Gpr::Rsi.into());
        let to_next_vector = self.code.jump(JumpIf::Below);
        self.code.aim(to_next_vector, vector);

        self.code.aim(to_tail, self.code.here());
        self.code.scalar(ScalarOpcode::Cmp, Gpr::Rcx, in_frame(offset_of!(LoopFrame, row_len)));
        let past_tail = self.code.jump(JumpIf::NotBelow);
        self.is_tail = true;
        self.iteration();
        self.code.aim(past_tail, self.code.here());
        self.finish_reductions();

        for arg in 0..self.body.args.len() {
            self.code.scalar(ScalarOpcode::Mov, Gpr::Rax, arg_field(arg, offset_of!(ArgRows, pitch)));
            self.code.scalar(ScalarOpcode::AddTo, Gpr::Rax, arg_field(arg, offset_of!(ArgRows, start)));
        }
        self.code.add(Gpr::Rdx, -1);
        let to_next_row = self.code.jump(JumpIf::NotZero);
        self.code.aim(to_next_row, row);
        self.code.ret();
    }

    /// The argument that `value` is loaded from, if that is a scalar.
    fn scalar_arg(&self, value: usize) -> Option<usize> {
        let VectorOp::Load { arg } = self.body.ops[value] else { return None };
        self.body.args[arg].is_scalar.then_some(arg)
    }

    /// Gives scalars the registers that the other values do not need. The remaining ones are loaded in each iteration.
    fn hoist_scalars(&mut self) {
        let values = 0..self.body.ops.len();
        let live_after = |op: usize| {
            (0..=op).filter(|&value| self.last_uses[value] > op && self.scalar_arg(value).is_none()).count()
        };
        let needed = values.clone().map(live_after).max().unwrap_or(0) + MAX_OPERANDS;
        for value in values {
            if let Some(arg) = self.scalar_arg(value).filter(|_| self.free.len() > needed) {
                let register = self.free.pop().expect("it is spare");
                self.registers[value] = Some(register);
                self.load(arg, register);
            }
        }
    }

    fn iteration(&mut self) {
        for (value, &op) in self.body.ops.iter().enumerate() {
            if self.scalar_arg(value).is_some() {
                continue;
            }
            let from = Vec::from_iter(op.operands().map(|operand| self.in_register(operand, op)));
            self.release(value);
            match op {
                VectorOp::Store { arg, .. } => self.store(arg, from[0]),
                VectorOp::Reduce { op, .. } => self.accumulate(op, value, from[0]),
                _ => {
                    let to = self.allocate(value, op);
                    self.compute(op, to, &from);
                    self.release(value);
                }
            }
        }
    }

    fn start_reductions(&mut self) {
        for (reduction, &op) in self.body.ops.iter().enumerate() {
            let VectorOp::Reduce { identity, .. } = op else { continue };
            for _ in 0..16 / self.code.set.vector_len() {
                let register = self.free.pop().expect("a loop has few reductions");
                self.accumulators[reduction].push(register);
                self.load(identity, register);
            }
        }
    }

    fn accumulate(&mut self, op: VectorBinary, reduction: usize, terms: u8) {
        let [first, last] =
            [self.accumulators[reduction][0], *self.accumulators[reduction].last().expect("it has one")];
        let [_, totals] = TEMPORARY;
        self.binary(op, totals, [first, terms]);
        let code = &mut self.code;
        match (code.set, self.is_tail) {
            (Avx2, true) => code.vector(VBLENDVPS, first, first, Register(totals)).immediate(TAIL_VECTOR << 4),
            (Avx512, true) => _ = code.evex(VMOVUPS_LOAD, [first, 0], Register(totals), WriteMask::Merging(TAIL_MASK)),
            (Avx2, false) => {
                _ = code.vector(VMOVUPS_LOAD, first, 0, Register(last)).vector(VMOVUPS_LOAD, last, 0, Register(totals))
            }
            (Avx512, false) => _ = code.vector(VMOVUPS_LOAD, first, 0, Register(totals)),
        }
    }

    fn finish_reductions(&mut self) {
        /// The immediates of a shuffle that turn `abcd` into `cdab`, and into `badc`.
        const HALVES: u8 = 0b01_00_11_10;
        const NEIGHBOURS: u8 = 0b10_11_00_01;
        for (reduction, &op) in self.body.ops.iter().enumerate() {
            let VectorOp::Reduce { op, arg, .. } = op else { continue };
            let totals = self.accumulators[reduction][0];
            let others = self.accumulators[reduction].get(1).or(self.free.last()).copied().expect("one is free");
            for fold in 0..4 {
                let code = &mut self.code;
                match (fold, code.set) {
                    (0, Avx2) => {}
                    (1, Avx2) => code.vector(VPERM2F128, others, totals, Register(totals)).immediate(1),
                    (0 | 1, Avx512) => {
                        code.vector(VSHUFF32X4, others, totals, Register(totals)).immediate([HALVES, NEIGHBOURS][fold])
                    }
                    _ => code.vector(VPERMILPS, others, 0, Register(totals)).immediate([HALVES, NEIGHBOURS][fold - 2]),
                }
                // VEX reaches only the first 16 registers.
                self.binary(op, if fold == 3 { TEMPORARY[1] } else { totals }, [totals, others]);
            }
            let to = self.address(arg);
            self.code.vex(VMOVSS_STORE, [TEMPORARY[1], 0], to, false);
        }
    }

    /// Frees the registers of the values that no op after `op` uses.
    fn release(&mut self, op: usize) {
        for value in self.evictable.extract_if(.., |value| self.last_uses[*value] <= op) {
            self.free.extend(self.registers[value].take());
        }
    }

    fn spill_slot(&self, value: usize) -> RegisterOrMemory {
        let vectors_before = self.body.ops[..value].iter().filter(|op| !matches!(op, VectorOp::Store { .. })).count();
        assert!(vectors_before < MAX_VECTORS, "a frame has a slot for each vector");
        in_frame(offset_of!(LoopFrame, spills) + vectors_before * size_of::<SpillSlot>())
    }

    /// If no register is free, it takes that of a scalar, or else spills the value that lives longest.
    fn allocate(&mut self, value: usize, user: VectorOp) -> u8 {
        let register = self.free.pop().unwrap_or_else(|| {
            let candidates = self.evictable.iter().copied().filter(|&other| user.operands().all(|x| x != other));
            let evicted = candidates.max_by_key(|&other| (self.scalar_arg(other).is_some(), self.last_uses[other]));
            let evicted = evicted.expect("there are more registers than operands");
            self.evictable.retain(|&other| other != evicted);
            let register = self.registers[evicted].take().expect("it is in a register");
            if self.scalar_arg(evicted).is_none() {
                self.code.vector(VMOVUPS_STORE, register, 0, self.spill_slot(evicted));
            }
            register
        });
        self.registers[value] = Some(register);
        self.evictable.push(value);
        register
    }

    fn in_register(&mut self, value: usize, user: VectorOp) -> u8 {
        self.registers[value].unwrap_or_else(|| {
            let register = self.allocate(value, user);
            match self.scalar_arg(value) {
                Some(arg) => self.load(arg, register),
                None => _ = self.code.vector(VMOVUPS_LOAD, register, 0, self.spill_slot(value)),
            }
            register
        })
    }

    fn compute(&mut self, op: VectorOp, to: u8, from: &[u8]) {
        match op {
            VectorOp::Load { arg } => self.load(arg, to),
            VectorOp::Sqrt(_) => _ = self.code.vector(VSQRTPS, to, 0, Register(from[0])),
            VectorOp::Binary(op, ..) => self.binary(op, to, [from[0], from[1]]),
            VectorOp::Compare(op, ..) => self.compare(op, to, [from[0], from[1]]),
            VectorOp::Select(..) => self.select(to, [from[0], from[1], from[2]]),
            VectorOp::Store { .. } | VectorOp::Reduce { .. } => unreachable!("it gives no vector"),
        }
    }

    fn binary(&mut self, op: VectorBinary, to: u8, [a, b]: [u8; 2]) {
        if !matches!(op, VectorBinary::Max | VectorBinary::Min) {
            self.code.vector(binary_opcode(op), to, a, Register(b));
            return;
        }
        // The machine's instructions give `b` if either is NaN.
        let [is_nan, extreme] = TEMPORARY;
        self.compare(Compare::Ne, is_nan, [a, a]);
        self.code.vector(binary_opcode(op), extreme, a, Register(b));
        self.select(to, [is_nan, a, extreme]);
    }

    fn compare(&mut self, op: Compare, to: u8, [a, b]: [u8; 2]) {
        let code = &mut self.code;
        code.vector(VCMPPS, if code.set == Avx512 { CONDITION_MASK } else { to }, a, Register(b))
            .immediate(predicate(op));
        if code.set == Avx512 {
            code.vector(VPMOVM2D, to, 0, Register(CONDITION_MASK));
        }
    }

    fn select(&mut self, to: u8, [mask, if_true, if_false]: [u8; 3]) {
        let code = &mut self.code;
        match code.set {
            Avx2 => code.vector(VBLENDVPS, to, if_false, Register(if_true)).immediate(mask << 4),
            Avx512 => {
                code.vector(VPMOVD2M, CONDITION_MASK, 0, Register(mask));
                code.evex(VBLENDMPS, [to, if_false], Register(if_true), WriteMask::Merging(CONDITION_MASK));
            }
        }
    }

    /// The current vector of an argument.
    fn address(&mut self, arg: usize) -> RegisterOrMemory {
        let ArgForm { dtype, is_scalar } = self.body.args[arg];
        self.code.scalar(ScalarOpcode::Mov, Gpr::Rax, arg_field(arg, offset_of!(ArgRows, start)));
        if is_scalar { At(Gpr::Rax, 0) } else { Element { size: dtype.size() } }
    }

    fn load(&mut self, arg: usize, to: u8) {
        let ArgForm { dtype, is_scalar } = self.body.args[arg];
        let is_bool = dtype == DType::Bool;
        let from = self.address(arg);
        let code = &mut self.code;
        let opcode = if is_bool { VPMOVZXBD } else { VMOVUPS_LOAD };
        match code.set {
            _ if is_scalar => code.vector(if is_bool { VPBROADCASTB } else { VBROADCASTSS }, to, 0, from),
            Avx512 if self.is_tail => code.evex(opcode, [to, 0], from, WriteMask::Zeroing(TAIL_MASK)),
            Avx2 if self.is_tail && !is_bool => code.vector(VMASKMOVPS_LOAD, to, TAIL_VECTOR, from),
            Avx2 | Avx512 => code.vector(opcode, to, 0, from),
        };
        if is_bool {
            code.vector(VPSHIFTD, SHIFT_LEFT, to, Register(to)).immediate(31);
        }
    }

    fn store(&mut self, arg: usize, from: u8) {
        let is_bool = self.body.args[arg].dtype == DType::Bool;
        let to = self.address(arg);
        let code = &mut self.code;
        let [low, high] = TEMPORARY;
        let mask = if self.is_tail { WriteMask::Merging(TAIL_MASK) } else { WriteMask::None };
        if is_bool {
            code.vector(VPSHIFTD, SHIFT_RIGHT, low, Register(from)).immediate(31);
        }
        match code.set {
            Avx512 if is_bool => code.evex(VPMOVDB, [low, 0], to, mask),
            Avx512 => code.evex(VMOVUPS_STORE, [from, 0], to, mask),
            Avx2 if is_bool => {
                code.vector(VEXTRACTI128, low, 0, Register(high)).immediate(1);
                code.vector(VPACKSSDW, low, low, Register(high));
                code.vector(VPACKSSWB, low, low, Register(low));
                code.vex(VMOVQ_STORE, [low, 0], to, false)
            }
            Avx2 if self.is_tail => code.vector(VMASKMOVPS_STORE, from, TAIL_VECTOR, to),
            Avx2 => code.vector(VMOVUPS_STORE, from, 0, to),
        };
    }
}

fn binary_opcode(op: VectorBinary) -> VectorOpcode {
    match op {
        VectorBinary::Add => VADDPS,
        VectorBinary::Sub => VSUBPS,
        VectorBinary::Mul => VMULPS,
        VectorBinary::Div => VDIVPS,
        VectorBinary::Max => VMAXPS,
        VectorBinary::Min => VMINPS,
        VectorBinary::And => VANDPS,
        VectorBinary::AndNot => VANDNPS,
        VectorBinary::Or => VORPS,
        VectorBinary::Xor => VXORPS,
    }
}

/// The immediate operand of `vcmpps`. Only `Ne` holds for a NaN.
fn predicate(op: Compare) -> u8 {
    match op {
        Compare::Eq => 0,
        Compare::Lt => 1,
        Compare::Le => 2,
        Compare::Ne => 4,
    }
}
