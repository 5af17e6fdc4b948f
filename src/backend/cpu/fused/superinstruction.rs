//! Merges neighbouring `f32` arithmetic instructions into one superinstruction, which is one loop over the tile.
//!
//! An instruction on its own pays for its loads and its store, and stalls alone on memory or on the divider. A
//! superinstruction takes a few vectors through all of its micro-ops, with the latest result in an accumulator that stays
//! in machine registers, so those stalls overlap. Each op still rounds on its own. Superinstructions matter only where there is no JIT.

use pulp::Simd;
use smallvec::SmallVec;

use super::super::simd;
use super::bytecode::{Action, Instruction};
use super::registers::{CHUNK, ChunkReader, Registers};
use crate::base::DType;
use crate::compile::{Expr, LoopLevel};
use crate::graph::{Binary, Unary};

/// The operands of a superinstruction are all live at once, and the branch predictor has to learn the order of its ops.
const MAX_MICRO_OPS: usize = 24;

/// An op on the accumulator, which is the left operand, or the right one in a reversed op.
#[derive(Clone, Copy)]
enum AccumulatorOp {
    Add,
    Sub,
    ReversedSub,
    Mul,
    Div,
    ReversedDiv,
    Sqrt,
}

/// Loads the accumulator from `load`, applies `op` to it and `operand`, and writes it to `store`. A `None` is skipped.
struct MicroOp<From, To> {
    load: Option<From>,
    op: AccumulatorOp,
    operand: Option<From>,
    store: Option<To>,
}

/// Micro-ops on register numbers.
pub(super) struct Superinstruction(Vec<MicroOp<usize, usize>>);

/// If the instruction can be a micro-op: its op with the accumulator on the left, and with the accumulator on the right.
fn accumulator_ops(instruction: &Instruction) -> Option<[AccumulatorOp; 2]> {
    use AccumulatorOp::*;
    match instruction.action {
        _ if instruction.dtype != DType::F32 || instruction.level == LoopLevel::Uniform => None,
        Action::Compute(Expr::Binary(Binary::Add, ..)) => Some([Add; 2]),
        Action::Compute(Expr::Binary(Binary::Sub, ..)) => Some([Sub, ReversedSub]),
        Action::Compute(Expr::Binary(Binary::Mul, ..)) => Some([Mul; 2]),
        Action::Compute(Expr::Binary(Binary::Div, ..)) => Some([Div, ReversedDiv]),
        Action::Compute(Expr::Unary(Unary::Sqrt, _)) => Some([Sqrt; 2]),
        _ => None,
    }
}

/// Consecutive instructions that will become one superinstruction.
pub(super) struct InstructionGroup {
    start: usize,
    /// For each instruction, whether its result has to be stored, since not only the next one reads it.
    needs_store: Vec<bool>,
}

impl InstructionGroup {
    pub fn len(&self) -> usize {
        self.needs_store.len()
    }
}

/// Makes mergeable instructions consecutive, by moving the independent instructions between them to the front.
///
/// It runs before register allocation. `use_counts` is indexed by virtual register.
pub(super) fn find_groups(instructions: &mut Vec<Instruction>, use_counts: &[usize]) -> Vec<InstructionGroup> {
    let mut groups = Vec::new();
    let mut pending = Vec::<Instruction>::new();
    let mut flush = |pending: &mut Vec<Instruction>, emitted: &mut Vec<Instruction>| {
        if pending.len() > 1 {
            let needs_store = pending.iter().enumerate().map(|(i, member)| {
                let feeds_next = pending.get(i + 1).is_some_and(|next| next.operands.contains(&member.result));
                !feeds_next || use_counts[member.result] > 1
            });
            groups.push(InstructionGroup { start: emitted.len(), needs_store: needs_store.collect() });
        }
        emitted.append(pending);
    };
    for instruction in std::mem::take(instructions) {
        let is_mergeable = accumulator_ops(&instruction).is_some();
        let ends_group = if is_mergeable {
            pending.len() == MAX_MICRO_OPS || pending.first().is_some_and(|first| first.level != instruction.level)
        } else {
            // A store may overwrite memory that a pending instruction's operand borrows.
            !instruction.has_result() || pending.iter().any(|member| instruction.operands.contains(&member.result))
        };
        if ends_group {
            flush(&mut pending, instructions);
        }
        if is_mergeable { pending.push(instruction) } else { instructions.push(instruction) }
    }
    flush(&mut pending, instructions);
    groups
}

/// Replaces each group with one instruction. It runs after register allocation.
pub(super) fn merge_groups(instructions: &mut Vec<Instruction>, groups: Vec<InstructionGroup>) {
    for InstructionGroup { start, needs_store } in groups.into_iter().rev() {
        let members = start..start + needs_store.len();
        // The register whose value the accumulator holds.
        let mut accumulated = None;
        let micro_ops = instructions[members.clone()].iter().zip(needs_store).map(|(instruction, needs_store)| {
            let [op, reversed] = accumulator_ops(instruction).expect("a group holds mergeable instructions");
            let left = instruction.operands[0];
            let right = instruction.operands.get(1).copied();
            let store = needs_store.then_some(instruction.result);
            match accumulated.replace(instruction.result) {
                Some(last) if last == left => MicroOp { load: None, op, operand: right, store },
                Some(last) if Some(last) == right => MicroOp { load: None, op: reversed, operand: Some(left), store },
                _ => MicroOp { load: Some(left), op, operand: right, store },
            }
        });
        let merged = Instruction {
            action: Action::Superinstruction(Superinstruction(micro_ops.collect())),
            level: instructions[start].level,
            dtype: DType::F32,
            operand_dtype: DType::F32,
            result: 0,
            operands: SmallVec::new(),
        };
        instructions.splice(members, [merged]);
    }
}

impl Superinstruction {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn compute(&self, registers: &mut Registers<'_>, len: usize) {
        let mut micro_ops = SmallVec::<[_; MAX_MICRO_OPS]>::new();
        for &MicroOp { load, op, operand, store } in &self.0 {
            let load = load.map(|register| registers.reader::<f32>(register, len));
            let operand = operand.map(|register| registers.reader::<f32>(register, len));
            let store = store.map(|register| registers.destination::<f32>(register, len, false).0.cast::<f32>());
            micro_ops.push(MicroOp { load, op, operand, store });
        }
        simd::dispatch(MicroOpLoop { micro_ops: &micro_ops, len: len.next_multiple_of(CHUNK) });
    }
}

/// `len` is a whole number of chunks. [`Registers`] has checked it against every address in the micro-ops.
struct MicroOpLoop<'a> {
    micro_ops: &'a [MicroOp<ChunkReader<f32>, *mut f32>],
    len: usize,
}

impl pulp::WithSimd for MicroOpLoop<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { micro_ops, len } = self;
        let vector_len = size_of::<S::f32s>() / size_of::<f32>();
        let tail_start = len - len % (8 * vector_len);
        // SAFETY: see the type. A chunk is a whole number of pairs of vectors.
        unsafe {
            for offset in (0..tail_start).step_by(8 * vector_len) {
                run_micro_ops::<S, 8>(simd, micro_ops, offset);
            }
            for offset in (tail_start..len).step_by(2 * vector_len) {
                run_micro_ops::<S, 2>(simd, micro_ops, offset);
            }
        }
    }
}

/// Takes `N` vectors through the micro-ops, starting at the element `offset`.
///
/// # Safety
/// Those elements lie within every operand and result.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain counted loops unroll, which keeps the values in registers")]
unsafe fn run_micro_ops<S: Simd, const N: usize>(
    simd: S,
    micro_ops: &[MicroOp<ChunkReader<f32>, *mut f32>],
    offset: usize,
) {
    let mut accumulator = [simd.splat_f32s(0.0); N];
    macro_rules! apply {
        ($reader:expr, |$accumulated:pat_param, $operand:ident| $value:expr) => {
            if let Some(reader) = $reader {
                if reader.is_splat() {
                    // SAFETY: a splat has one chunk, which holds a vector.
                    let $operand = unsafe { reader.start().cast::<S::f32s>().read_unaligned() };
                    for i in 0..N {
                        let $accumulated = accumulator[i];
                        accumulator[i] = $value;
                    }
                } else {
                    for i in 0..N {
                        // SAFETY: passed on from the caller.
                        let $operand = unsafe { reader.start().add(offset).cast::<S::f32s>().add(i).read_unaligned() };
                        let $accumulated = accumulator[i];
                        accumulator[i] = $value;
                    }
                }
            }
        };
    }
    for MicroOp { load, op, operand, store } in micro_ops {
        apply!(load, |_, b| b);
        match op {
            AccumulatorOp::Add => apply!(operand, |a, b| simd.add_f32s(a, b)),
            AccumulatorOp::Sub => apply!(operand, |a, b| simd.sub_f32s(a, b)),
            AccumulatorOp::ReversedSub => apply!(operand, |a, b| simd.sub_f32s(b, a)),
            AccumulatorOp::Mul => apply!(operand, |a, b| simd.mul_f32s(a, b)),
            AccumulatorOp::Div => apply!(operand, |a, b| simd.div_f32s(a, b)),
            AccumulatorOp::ReversedDiv => apply!(operand, |a, b| simd.div_f32s(b, a)),
            AccumulatorOp::Sqrt => {
                for i in 0..N {
                    accumulator[i] = simd.sqrt_f32s(accumulator[i]);
                }
            }
        }
        if let Some(store) = store {
            for i in 0..N {
                // SAFETY: passed on from the caller.
                unsafe { store.add(offset).cast::<S::f32s>().add(i).write_unaligned(accumulator[i]) };
            }
        }
    }
}
