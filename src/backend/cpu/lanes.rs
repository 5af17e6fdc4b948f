//! Arithmetic on whole registers. Each op is matched outside its loop, so that the loop vectorises.

use half::{bf16, f16};

use super::math::{Float, Number};
use crate::base::shape::Lanes;
use crate::base::{DType, random};
use crate::compile::Expr;
use crate::graph::{Binary, Compare, Reduce, Unary, scalar};

pub(super) enum Register {
    F32(Vec<f32>),
    F64(Vec<f64>),
    I64(Vec<i64>),
    Bool(Vec<bool>),
}

impl Default for Register {
    fn default() -> Self {
        Self::Bool(Vec::new())
    }
}

/// Runs `$body` on the contents of registers that have one type, among the listed ones or all.
macro_rules! each_type {
    (@pattern $type:ident ($($name:ident),*)) => { ($(Register::$type($name),)*) };
    (@arms [$($type:ident)*] $registers:expr, $names:tt, $body:expr) => {
        match $registers {
            $(each_type!(@pattern $type $names) => $body,)*
            #[allow(unreachable_patterns, reason = "one register of any type leaves no other case")]
            _ => unreachable!("a kernel is well typed"),
        }
    };
    ($($type:ident)|+: $registers:expr, |$($name:ident),*| $body:expr) => {
        each_type!(@arms [$($type)*] $registers, ($($name),*), $body)
    };
    ($registers:expr, |$($name:ident),*| $body:expr) => {
        each_type!(@arms [F32 F64 I64 Bool] $registers, ($($name),*), $body)
    };
}

pub(super) use each_type;

impl Register {
    pub fn new(dtype: DType, len: usize) -> Self {
        match dtype {
            DType::F64 => Self::F64(vec![0.0; len]),
            DType::Bool => Self::Bool(vec![false; len]),
            _ if dtype.is_float() => Self::F32(vec![0.0; len]),
            _ => Self::I64(vec![0; len]),
        }
    }

    pub fn ints(&self) -> &[i64] {
        each_type!(I64: (self,), |values| values)
    }

    pub fn ints_mut(&mut self) -> &mut [i64] {
        each_type!(I64: (self,), |values| values)
    }

    pub fn bools(&self) -> &[bool] {
        each_type!(Bool: (self,), |values| values)
    }
}

#[inline(always)]
pub(super) fn map<A: Copy, R>(to: &mut [R], from: &[A], op: impl Fn(A) -> R) {
    for (slot, &a) in to.iter_mut().zip(from) {
        *slot = op(a);
    }
}

#[inline(always)]
fn zip<A: Copy, R>(to: &mut [R], left: &[A], right: &[A], op: impl Fn(A, A) -> R) {
    for ((slot, &a), &b) in to.iter_mut().zip(left).zip(right) {
        *slot = op(a, b);
    }
}

/// Computes the first `len` elements of `result`.
#[inline(always)]
pub(super) fn compute<'a>(expr: &Expr, result: &mut Register, operand: impl Fn(usize) -> &'a Register, len: usize) {
    match *expr {
        Expr::Literal(value) => each_type!((result,), |to| to[0] = Number::from_value(value)),
        Expr::Convert(_) => {
            each_type!((result,), |to| each_type!((operand(0),), |from| map(&mut to[..len], from, Number::convert)))
        }
        Expr::Narrow(dtype, _) => match (dtype, result, operand(0)) {
            (DType::BF16, Register::F32(to), Register::F32(from)) => {
                map(&mut to[..len], from, |x| bf16::from_f32(x).to_f32())
            }
            (DType::F16, Register::F32(to), Register::F32(from)) => {
                map(&mut to[..len], from, |x| f16::from_f32(x).to_f32())
            }
            (DType::I32, to, from) => map(&mut to.ints_mut()[..len], from.ints(), |x| (x as i32).into()),
            (_, to, from) => map(&mut to.ints_mut()[..len], from.ints(), |x| x & 0xff),
        },
        Expr::Unary(op, _) => match (result, operand(0)) {
            (Register::Bool(to), Register::Bool(from)) => map(&mut to[..len], from, |x| !x),
            (Register::I64(to), Register::I64(from)) => map(&mut to[..len], from, |x| scalar::unary_int(op, x)),
            floats => each_type!(F32 | F64: floats, |to, from| unary(op, &mut to[..len], from)),
        },
        Expr::Binary(op, ..) => match (result, operand(0), operand(1)) {
            (Register::Bool(to), Register::Bool(a), Register::Bool(b)) if op == Binary::And => {
                zip(&mut to[..len], a, b, |a, b| a & b)
            }
            (Register::Bool(to), Register::Bool(a), Register::Bool(b)) => zip(&mut to[..len], a, b, |a, b| a | b),
            (Register::I64(to), Register::I64(a), Register::I64(b)) => match op {
                Binary::Add => zip(&mut to[..len], a, b, i64::wrapping_add),
                Binary::Sub => zip(&mut to[..len], a, b, i64::wrapping_sub),
                Binary::Max => zip(&mut to[..len], a, b, Ord::max),
                Binary::Min => zip(&mut to[..len], a, b, Ord::min),
                _ => zip(&mut to[..len], a, b, |a, b| scalar::binary_int(op, a, b)),
            },
            floats => each_type!(F32 | F64: floats, |to, a, b| binary(op, &mut to[..len], a, b)),
        },
        Expr::Compare(op, ..) => {
            let to = each_type!(Bool: (result,), |to| &mut to[..len]);
            each_type!(F32 | F64 | I64: (operand(0), operand(1)), |a, b| match op {
                Compare::Eq => zip(to, a, b, |a, b| a == b),
                Compare::Ne => zip(to, a, b, |a, b| a != b),
                Compare::Lt => zip(to, a, b, |a, b| a < b),
                Compare::Le => zip(to, a, b, |a, b| a <= b),
            });
        }
        Expr::Select(..) => each_type!((result, operand(1), operand(2)), |to, a, b| {
            for (((slot, &mask), &a), &b) in to[..len].iter_mut().zip(operand(0).bools()).zip(a).zip(b) {
                *slot = std::hint::select_unpredictable(mask, a, b);
            }
        }),
        Expr::Uniform { precision, .. } => {
            let (seed, draw) = (operand(0).ints()[0] as u64, operand(1).ints()[0] as u64);
            each_type!(F32 | F64: (result,), |to| {
                for (slot, &place) in to[..len].iter_mut().zip(operand(2).ints()) {
                    *slot = random::fraction(random::bits(seed, draw, place as u64), precision).convert();
                }
            });
        }
        Expr::Number(_) | Expr::Load { .. } | Expr::Position(_) | Expr::Reduce(..) => unreachable!("it needs the tile"),
    }
}

#[inline(always)]
fn unary<T: Float>(op: Unary, to: &mut [T], from: &[T]) {
    macro_rules! each {
        (|$x:ident| $value:expr) => {
            for (slot, &$x) in to.iter_mut().zip(from) {
                *slot = $value;
            }
        };
    }
    match op {
        Unary::Neg => each!(|x| -x),
        Unary::Abs => each!(|x| x.magnitude()),
        Unary::Sqrt => each!(|x| x.root()),
        Unary::Rsqrt => each!(|x| T::ONE / x.root()),
        Unary::Exp => each!(|x| x.exponential()),
        Unary::Tanh => each!(|x| x.hyperbolic_tangent()),
        Unary::Sigmoid => each!(|x| T::ONE / (T::ONE + (-x).exponential())),
        _ => each!(|x| scalar::unary_float(op, x.convert()).convert()),
    }
}

#[inline(always)]
fn binary<T: Float>(op: Binary, to: &mut [T], left: &[T], right: &[T]) {
    match op {
        Binary::Add => zip(to, left, right, |a, b| a + b),
        Binary::Sub => zip(to, left, right, |a, b| a - b),
        Binary::Mul => zip(to, left, right, |a, b| a * b),
        Binary::Div => zip(to, left, right, |a, b| a / b),
        Binary::Max => zip(to, left, right, Number::larger),
        Binary::Min => zip(to, left, right, Number::smaller),
        _ => zip(to, left, right, |a, b| scalar::binary_float(op, a.convert(), b.convert()).convert()),
    }
}

/// Reduces the lane of each of a tile's `points`.
#[inline(always)]
pub(super) fn reduce(kind: Reduce, result: &mut Register, operand: &Register, points: usize, lanes: Lanes) {
    each_type!(F32 | F64 | I64: (result, operand), |to, from| {
        let (to, from) = (&mut to[..points], &from[..points * lanes.len]);
        match kind {
            Reduce::Sum => fold(to, from, lanes, kind, Number::plus),
            Reduce::Max => fold(to, from, lanes, kind, Number::larger),
            Reduce::Min => fold(to, from, lanes, kind, Number::smaller),
        }
    });
}

#[inline(always)]
fn fold<T: Number>(to: &mut [T], from: &[T], lanes: Lanes, kind: Reduce, op: impl Fn(T, T) -> T) {
    /// The running totals of a row. Their number, not the SIMD width, decides the order of a sum.
    const TOTALS: usize = 16;
    let identity = T::from_value(kind.identity(T::DTYPE));
    let absorb = |totals: &mut [T], terms: &[T]| {
        for (total, &term) in totals.iter_mut().zip(terms) {
            *total = op(*total, term);
        }
    };
    if lanes.inner > 1 {
        to.fill(identity);
        for row in from.chunks_exact(to.len()) {
            absorb(to, row);
        }
        return;
    }
    for (slot, lane) in to.iter_mut().zip(from.chunks_exact(lanes.len)) {
        let (mut totals, (whole, rest)) = ([identity; TOTALS], lane.as_chunks::<TOTALS>());
        for terms in whole {
            absorb(&mut totals, terms);
        }
        for width in [8, 4, 2, 1] {
            let (low, high) = totals.split_at_mut(width);
            absorb(low, high);
        }
        *slot = rest.iter().fold(totals[0], |total, &term| op(total, term));
    }
}
