//! Runs neighbouring `f32` arithmetic in one sweep over a tile.
//!
//! An instruction on its own costs its loads and its store, and waits alone for memory or for the divider. A sweep
//! takes a few vectors through all of its links, with the latest result in the processor's registers, so those waits
//! overlap. Each op still rounds on its own.

use std::collections::HashMap;

use pulp::Simd;
use smallvec::SmallVec;

use super::registers::{CHUNK, Registers, Source};
use super::routine::{Action, Instruction};
use super::simd;
use crate::base::DType;
use crate::compile::{Expr, Reach};
use crate::graph::{Binary, Unary};

/// The most instructions of a sweep. Their operands are all alive at once, and the processor has to learn their order.
const LONGEST: usize = 24;

/// What is done to the running value. A swapped op has it on the right.
#[derive(Clone, Copy)]
enum Op {
    Add,
    Sub,
    SwappedSub,
    Mul,
    Div,
    SwappedDiv,
    Sqrt,
}

/// Replaces the running value with `first`, applies `op` with `other`, and writes it to `result`.
struct Link<From, To> {
    first: Option<From>,
    op: Op,
    other: Option<From>,
    result: Option<To>,
}

/// Links between the registers with these numbers.
pub(super) struct Sweep(Vec<Link<usize, usize>>);

/// The op of an instruction that can be a link, and that with its operands swapped.
fn ops(instruction: &Instruction) -> Option<[Op; 2]> {
    match instruction.action {
        _ if instruction.dtypes[0] != DType::F32 || instruction.reach == Reach::Uniform => None,
        Action::Compute(Expr::Binary(Binary::Add, ..)) => Some([Op::Add; 2]),
        Action::Compute(Expr::Binary(Binary::Sub, ..)) => Some([Op::Sub, Op::SwappedSub]),
        Action::Compute(Expr::Binary(Binary::Mul, ..)) => Some([Op::Mul; 2]),
        Action::Compute(Expr::Binary(Binary::Div, ..)) => Some([Op::Div, Op::SwappedDiv]),
        Action::Compute(Expr::Unary(Unary::Sqrt, _)) => Some([Op::Sqrt; 2]),
        _ => None,
    }
}

/// Where the links of a sweep are among some instructions.
pub(super) struct Stretch {
    start: usize,
    /// For each, whether more than the next link reads its result.
    keeps: Vec<bool>,
}

impl Stretch {
    pub fn links(&self) -> usize {
        self.keeps.len()
    }
}

/// Brings links together, by moving what they need in front of them. The instructions still name results, which have
/// so many `readers`.
pub(super) fn gather(instructions: &mut Vec<Instruction>, readers: &HashMap<usize, usize>) -> Vec<Stretch> {
    let mut stretches = Vec::new();
    let mut links = Vec::<Instruction>::new();
    let mut close = |links: &mut Vec<Instruction>, done: &mut Vec<Instruction>| {
        if links.len() > 1 {
            let keeps = links.iter().enumerate().map(|(number, link)| {
                let is_passed_on = links.get(number + 1).is_some_and(|next| next.operands.contains(&link.result));
                !is_passed_on || readers[&link.result] > 1
            });
            stretches.push(Stretch { start: done.len(), keeps: keeps.collect() });
        }
        done.append(links);
    };
    for instruction in std::mem::take(instructions) {
        let is_link = ops(&instruction).is_some();
        let ends = match is_link {
            true => links.len() == LONGEST || links.first().is_some_and(|first| first.reach != instruction.reach),
            // A store may overwrite what a link has borrowed.
            false => !instruction.has_result() || links.iter().any(|link| instruction.operands.contains(&link.result)),
        };
        if ends {
            close(&mut links, instructions);
        }
        if is_link { links.push(instruction) } else { instructions.push(instruction) }
    }
    close(&mut links, instructions);
    stretches
}

/// Makes one instruction of each stretch, once they name registers.
pub(super) fn join(instructions: &mut Vec<Instruction>, stretches: Vec<Stretch>) {
    for Stretch { start, keeps } in stretches.into_iter().rev() {
        let place = start..start + keeps.len();
        let mut running = None;
        let links = instructions[place.clone()].iter().zip(keeps).map(|(instruction, keeps)| {
            let [op, swapped] = ops(instruction).expect("a stretch holds links");
            let left = instruction.operands[0];
            let right = instruction.operands.get(1).copied();
            let result = keeps.then_some(instruction.result);
            match running.replace(instruction.result) {
                Some(last) if last == left => Link { first: None, op, other: right, result },
                Some(last) if Some(last) == right => Link { first: None, op: swapped, other: Some(left), result },
                _ => Link { first: Some(left), op, other: right, result },
            }
        });
        let action = Action::Sweep(Sweep(links.collect()));
        let reach = instructions[start].reach;
        let sweep = Instruction { action, reach, dtypes: [DType::F32; 2], result: 0, operands: SmallVec::new() };
        instructions.splice(place, [sweep]);
    }
}

impl Sweep {
    pub fn links(&self) -> usize {
        self.0.len()
    }

    pub fn compute(&self, registers: &mut Registers<'_>, len: usize) {
        let mut links = SmallVec::<[_; LONGEST]>::new();
        for &Link { first, op, other, result } in &self.0 {
            let first = first.map(|register| registers.source::<f32>(register, len));
            let other = other.map(|register| registers.source::<f32>(register, len));
            let result = result.map(|register| registers.target::<f32>(register, len, false).0.cast::<f32>());
            links.push(Link { first, op, other, result });
        }
        simd::dispatch(SweepLoop { links: &links, len: len.next_multiple_of(CHUNK) });
    }
}

/// Every operand and result of the links has `len` elements, which is a whole number of chunks.
struct SweepLoop<'a> {
    links: &'a [Link<Source<f32>, *mut f32>],
    len: usize,
}

impl pulp::WithSimd for SweepLoop<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { links, len } = self;
        let lanes = size_of::<S::f32s>() / size_of::<f32>();
        let whole = len - len % (8 * lanes);
        // SAFETY: see the type, and a chunk is a whole number of pairs of vectors.
        unsafe {
            for at in (0..whole).step_by(8 * lanes) {
                run::<S, 8>(simd, links, at);
            }
            for at in (whole..len).step_by(2 * lanes) {
                run::<S, 2>(simd, links, at);
            }
        }
    }
}

/// Takes `N` vectors through the links, from the element `at` on.
///
/// # Safety
/// Those elements lie within every operand and result.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain counted loops unroll, which keeps the values in registers")]
unsafe fn run<S: Simd, const N: usize>(simd: S, links: &[Link<Source<f32>, *mut f32>], at: usize) {
    let mut running = [simd.splat_f32s(0.0); N];
    macro_rules! with {
        ($source:expr, |$own:pat_param, $other:ident| $value:expr) => {
            if let Some(source) = $source {
                if source.is_repeated() {
                    // SAFETY: a repeated value has one chunk, which holds a vector.
                    let $other = unsafe { source.start().cast::<S::f32s>().read_unaligned() };
                    for i in 0..N {
                        let $own = running[i];
                        running[i] = $value;
                    }
                } else {
                    for i in 0..N {
                        // SAFETY: passed on from the caller.
                        let $other = unsafe { source.start().add(at).cast::<S::f32s>().add(i).read_unaligned() };
                        let $own = running[i];
                        running[i] = $value;
                    }
                }
            }
        };
    }
    for Link { first, op, other, result } in links {
        with!(first, |_, b| b);
        match op {
            Op::Add => with!(other, |a, b| simd.add_f32s(a, b)),
            Op::Sub => with!(other, |a, b| simd.sub_f32s(a, b)),
            Op::SwappedSub => with!(other, |a, b| simd.sub_f32s(b, a)),
            Op::Mul => with!(other, |a, b| simd.mul_f32s(a, b)),
            Op::Div => with!(other, |a, b| simd.div_f32s(a, b)),
            Op::SwappedDiv => with!(other, |a, b| simd.div_f32s(b, a)),
            Op::Sqrt => {
                for i in 0..N {
                    running[i] = simd.sqrt_f32s(running[i]);
                }
            }
        }
        if let Some(result) = result {
            for i in 0..N {
                // SAFETY: passed on from the caller.
                unsafe { result.add(at).cast::<S::f32s>().add(i).write_unaligned(running[i]) };
            }
        }
    }
}
