//! Arithmetic on whole registers. Each op is matched outside its loop, so that the loop vectorises.

use half::{bf16, f16};
use pulp::Simd;

use super::super::functions;
use super::super::math::{Float, Numeric};
use super::super::simd::{self, vectorized};
use super::bytecode::Instruction;
use super::registers::{Registers, typed};
use crate::base::{DType, random};
use crate::compile::Expr;
use crate::graph::{Binary, Compare, Unary, scalar};

/// Computes the first `len` elements of the result.
pub(super) fn compute(expr: &Expr, instruction: &Instruction, registers: &mut Registers<'_>, len: usize) {
    let &Instruction { dtype, operand_dtype, result: to, .. } = instruction;
    let from = &instruction.operands[..];
    match *expr {
        Expr::Literal(value) => typed!(dtype, |T| registers.splat(to, T::from_value(value))),
        Expr::Convert(_) => typed!(dtype, |T| {
            vectorized!(typed!(operand_dtype, |A| registers.map::<A, T>(to, [from[0]], len, Numeric::convert)))
        }),
        Expr::Narrow(narrow, _) => vectorized!(round_through(narrow, registers, to, from[0], len)),
        Expr::Unary(op, _) => unary(op, dtype, registers, to, from[0], len),
        Expr::Binary(op, ..) => binary(op, dtype, registers, to, [from[0], from[1]], len),
        Expr::Compare(op, ..) => {
            typed!(F32 | F64 | I64: operand_dtype, |T| vectorized!(compare::<T>(op, registers, to, [from[0], from[1]], len)))
        }
        Expr::Select(..) => vectorized!(typed!(dtype, |T| {
            let select = |mask: u8, a: T, b: T| std::hint::select_unpredictable(mask != 0, a, b);
            registers.zip3(to, [from[0], from[1], from[2]], len, select)
        })),
        Expr::Uniform { shift: Some(_), precision, .. } => {
            let [seed, draw] = [0, 1].map(|operand| registers.element(from[operand], 0));
            vectorized!(registers.zip::<u64, u64, f32>(
                to,
                [from[2], from[3]],
                len,
                #[inline(always)]
                |counter, shift| random::packed_fraction(random::bits(seed, draw, counter), shift, precision),
            ))
        }
        Expr::Uniform { precision, .. } => {
            let seed = registers.element(from[0], 0);
            let draw = registers.element(from[1], 0);
            let counters = from[2];
            typed!(F32 | F64: dtype, |T| vectorized!(registers.map::<u64, T>(
                to,
                [counters],
                len,
                #[inline(always)]
                |counter| random::fraction(random::bits(seed, draw, counter), precision).convert(),
            )))
        }
        Expr::Number(_) | Expr::Load { .. } | Expr::Position(_) | Expr::Reduce(..) => {
            unreachable!("the interpreter runs these itself")
        }
    }
}

/// Rounds or wraps each element to the type `narrow`, and widens it again.
#[inline(always)]
fn round_through(narrow: DType, registers: &mut Registers<'_>, to: usize, from: usize, len: usize) {
    match narrow {
        DType::BF16 => registers.map(to, [from], len, |x| bf16::from_f32(x).to_f32()),
        DType::F16 => registers.map(to, [from], len, |x| f16::from_f32(x).to_f32()),
        DType::I32 => registers.map(to, [from], len, |x: i64| i64::from(x as i32)),
        DType::U8 => registers.map(to, [from], len, |x: i64| x & 0xff),
        DType::F32 | DType::F64 | DType::I64 | DType::Bool => unreachable!("{narrow} is a wide type"),
    }
}

fn unary(op: Unary, dtype: DType, registers: &mut Registers<'_>, to: usize, from: usize, len: usize) {
    match dtype {
        DType::Bool => vectorized!(registers.map(to, [from], len, |x: u8| x ^ 1)),
        DType::I64 => registers.zip_scalar(to, [from; 2], len, |x, _| scalar::unary_int(op, x)),
        DType::F32 => simd::dispatch(SingleUnary { op, registers, to, from, len }),
        DType::F64 => vectorized!(float_unary::<f64>(op, registers, to, from, len)),
        DType::BF16 | DType::F16 | DType::I32 | DType::U8 => unreachable!("a register holds a wide type"),
    }
}

/// Not a closure, since the transcendental functions need to know whether the instruction set has FMA.
struct SingleUnary<'a, 'r> {
    op: Unary,
    registers: &'a mut Registers<'r>,
    to: usize,
    from: usize,
    len: usize,
}

impl pulp::WithSimd for SingleUnary<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self { op, registers, to, from, len } = self;
        macro_rules! map {
            (|$x:ident| $value:expr) => {
                registers.map(
                    to,
                    [from],
                    len,
                    #[inline(always)]
                    |$x: f32| $value,
                )
            };
        }
        match op {
            Unary::Exp => map!(|x| functions::exp::<S>(x)),
            Unary::Tanh => map!(|x| functions::tanh::<S>(x)),
            Unary::Expm1 => map!(|x| functions::expm1::<S>(x)),
            Unary::Log => map!(|x| functions::log::<S>(x)),
            Unary::Log1p => map!(|x| functions::log1p::<S>(x)),
            Unary::Erf => map!(|x| functions::erf::<S>(x)),
            Unary::Sigmoid => map!(|x| 1.0 / (1.0 + functions::exp::<S>(-x))),
            _ => float_unary::<f32>(op, registers, to, from, len),
        }
    }
}

#[inline(always)]
fn float_unary<T: Float>(op: Unary, registers: &mut Registers<'_>, to: usize, from: usize, len: usize) {
    let zero = T::from_i64(0);
    let one = T::ONE;
    match op {
        Unary::Neg => registers.map(to, [from], len, T::neg),
        Unary::Abs => registers.map(to, [from], len, T::abs),
        Unary::Sign => {
            registers.map(to, [from], len, |x: T| if x > zero { one } else { zero } - if x < zero { one } else { zero })
        }
        Unary::Sqrt => registers.map(to, [from], len, T::sqrt),
        Unary::Rsqrt => registers.map(to, [from], len, |x: T| one / x.sqrt()),
        _ => scalar_unary::<T>(op, registers, to, from, len),
    }
}

#[inline(never)]
fn scalar_unary<T: Float>(op: Unary, registers: &mut Registers<'_>, to: usize, from: usize, len: usize) {
    registers.zip_scalar(to, [from; 2], len, |x: T, _| scalar::unary_float(op, x.convert()).convert())
}

fn binary(op: Binary, dtype: DType, registers: &mut Registers<'_>, to: usize, from: [usize; 2], len: usize) {
    match dtype {
        DType::Bool => vectorized!(match op {
            Binary::And => registers.zip(to, from, len, |a: u8, b: u8| a & b),
            _ => registers.zip(to, from, len, |a: u8, b: u8| a | b),
        }),
        DType::I64 => vectorized!(match op {
            Binary::Add => registers.zip(to, from, len, i64::wrapping_add),
            Binary::Sub => registers.zip(to, from, len, i64::wrapping_sub),
            Binary::Mul => registers.zip(to, from, len, i64::wrapping_mul),
            Binary::Max => registers.zip(to, from, len, i64::max),
            Binary::Min => registers.zip(to, from, len, i64::min),
            _ => registers.zip_scalar(to, from, len, |a, b| scalar::binary_int(op, a, b)),
        }),
        DType::F32 => vectorized!(float_binary::<f32>(op, registers, to, from, len)),
        DType::F64 => vectorized!(float_binary::<f64>(op, registers, to, from, len)),
        DType::BF16 | DType::F16 | DType::I32 | DType::U8 => unreachable!("a register holds a wide type"),
    }
}

#[inline(always)]
fn float_binary<T: Float>(op: Binary, registers: &mut Registers<'_>, to: usize, from: [usize; 2], len: usize) {
    match op {
        Binary::Add => registers.zip(to, from, len, T::add),
        Binary::Sub => registers.zip(to, from, len, T::sub),
        Binary::Mul => registers.zip(to, from, len, T::mul),
        Binary::Div => registers.zip(to, from, len, T::div),
        Binary::Max => registers.zip(to, from, len, T::maximum),
        Binary::Min => registers.zip(to, from, len, T::minimum),
        _ => {
            registers.zip_scalar(to, from, len, |a: T, b| scalar::binary_float(op, a.convert(), b.convert()).convert())
        }
    }
}

#[inline(always)]
fn compare<T: Numeric>(op: Compare, registers: &mut Registers<'_>, to: usize, from: [usize; 2], len: usize) {
    match op {
        Compare::Eq => registers.zip(to, from, len, |a: T, b: T| u8::from(a == b)),
        Compare::Ne => registers.zip(to, from, len, |a: T, b: T| u8::from(a != b)),
        Compare::Lt => registers.zip(to, from, len, |a: T, b: T| u8::from(a < b)),
        Compare::Le => registers.zip(to, from, len, |a: T, b: T| u8::from(a <= b)),
    }
}
