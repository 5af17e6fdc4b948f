//! What the elementwise ops mean, on one element. Floats are exact to `f64`; callers round.

use std::cmp::Ordering;
use std::f64::consts::{FRAC_2_SQRT_PI, PI};

use super::{Binary, Compare, Unary};
use crate::base::Value;

pub(crate) fn unary(op: Unary, value: Value) -> Value {
    match value {
        Value::Float(x) => Value::Float(unary_float(op, x)),
        Value::Int(x) => Value::Int(unary_int(op, x)),
    }
}

pub(crate) fn binary(op: Binary, a: Value, b: Value) -> Value {
    match a {
        Value::Float(a) => Value::Float(binary_float(op, a, b.float())),
        Value::Int(a) => Value::Int(binary_int(op, a, b.int())),
    }
}

pub(crate) fn compare(op: Compare, a: Value, b: Value) -> Value {
    let holds = match a {
        Value::Float(a) => holds(op, a, b.float()),
        Value::Int(a) => holds(op, a, b.int()),
    };
    Value::Int(holds.into())
}

pub(crate) fn order(a: Value, b: Value) -> Ordering {
    match a {
        Value::Float(a) => nan_last(a, b.float()),
        Value::Int(a) => a.cmp(&b.int()),
    }
}

/// The order of a sort: NaN is larger than everything else, and equal to itself.
pub(crate) fn nan_last<T: PartialOrd>(a: T, b: T) -> Ordering {
    let is_nan = |x: &T| x.partial_cmp(x).is_none();
    a.partial_cmp(&b).unwrap_or_else(|| is_nan(&a).cmp(&is_nan(&b)))
}

#[inline(always)]
pub(crate) fn holds<T: PartialOrd>(op: Compare, a: T, b: T) -> bool {
    match op {
        Compare::Eq => a == b,
        Compare::Ne => a != b,
        Compare::Lt => a < b,
        Compare::Le => a <= b,
    }
}

pub(crate) fn unary_float(op: Unary, x: f64) -> f64 {
    match op {
        Unary::Not => unreachable!("`not` is recorded for booleans only"),
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sign => f64::from(i8::from(x > 0.0) - i8::from(x < 0.0)),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Trunc => x.trunc(),
        Unary::Exp | Unary::FastExp => x.exp(),
        Unary::Expm1 => x.exp_m1(),
        Unary::Log => x.ln(),
        Unary::Log1p => x.ln_1p(),
        Unary::Log2 => x.log2(),
        Unary::Log10 => x.log10(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => 1.0 / x.sqrt(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tan => x.tan(),
        Unary::Asin => x.asin(),
        Unary::Acos => x.acos(),
        Unary::Atan => x.atan(),
        Unary::Sinh => x.sinh(),
        Unary::Cosh => x.cosh(),
        Unary::Tanh => x.tanh(),
        Unary::Asinh => libm::asinh(x),
        Unary::Acosh => libm::acosh(x),
        Unary::Atanh => libm::atanh(x),
        Unary::Erf => libm::erf(x),
        Unary::Erfc => libm::erfc(x),
        Unary::Erfinv => erfinv(x),
        Unary::Lgamma => libm::lgamma(x),
        Unary::Sigmoid | Unary::FastSigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::FastErfPlusOne => libm::erfc(-x),
    }
}

/// Winitzki's approximation, which is right to two digits, and then Halley's method, which triples them at each step.
fn erfinv(y: f64) -> f64 {
    const A: f64 = 0.147;
    let size = y.abs();
    if size >= 1.0 {
        return if size == 1.0 { y * f64::INFINITY } else { f64::NAN };
    }
    let log = (-size * size).ln_1p();
    let half = 2.0 / (PI * A) + log / 2.0;
    let mut x = ((half * half - log / A).sqrt() - half).max(0.0).sqrt();
    for _ in 0..4 {
        // Near 1, only the complement has enough digits.
        let error = if size > 0.5 { (1.0 - size) - libm::erfc(x) } else { libm::erf(x) - size };
        x -= error / (FRAC_2_SQRT_PI * (-x * x).exp() + x * error);
    }
    x.copysign(y)
}

pub(crate) fn unary_int(op: Unary, x: i64) -> i64 {
    match op {
        Unary::Not => i64::from(x == 0),
        Unary::Neg => x.wrapping_neg(),
        Unary::Abs => x.wrapping_abs(),
        Unary::Sign => x.signum(),
        _ => unreachable!("`{}` is recorded for floats only", op.name()),
    }
}

pub(crate) fn binary_float(op: Binary, a: f64, b: f64) -> f64 {
    match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Rem => match a % b {
            rest if rest != 0.0 && (rest < 0.0) != (b < 0.0) => rest + b,
            rest => rest,
        },
        Binary::Pow => a.powf(b),
        Binary::Atan2 => a.atan2(b),
        Binary::Max if a > b || a.is_nan() => a,
        Binary::Min if a < b || a.is_nan() => a,
        Binary::Max | Binary::Min => b,
        Binary::And | Binary::Or => unreachable!("logic is recorded for booleans only"),
    }
}

#[inline(always)]
pub(crate) fn binary_int(op: Binary, a: i64, b: i64) -> i64 {
    let rounds_up = || a.wrapping_rem(b) != 0 && (a < 0) != (b < 0);
    match op {
        Binary::Add => a.wrapping_add(b),
        Binary::Sub => a.wrapping_sub(b),
        Binary::Mul => a.wrapping_mul(b),
        Binary::Div | Binary::Rem if b == 0 => 0,
        Binary::Div => a.wrapping_div(b) - i64::from(rounds_up()),
        Binary::Rem => a.wrapping_rem(b) + if rounds_up() { b } else { 0 },
        Binary::Max | Binary::Or => a.max(b),
        Binary::Min | Binary::And => a.min(b),
        Binary::Pow | Binary::Atan2 => unreachable!("`{}` is recorded for floats only", op.name()),
    }
}

/// A sum whose error does not grow with the number of its terms: it keeps what each addition rounds away.
#[derive(Clone, Copy, Default)]
pub(crate) struct CompensatedSum {
    sum: f64,
    lost: f64,
}

impl CompensatedSum {
    /// Adds a term, and gives the sum so far.
    #[inline(always)]
    pub fn add(&mut self, term: f64) -> f64 {
        // Knuth's two-sum.
        let sum = self.sum + term;
        let added = sum - self.sum;
        self.lost += (self.sum - (sum - added)) + (term - added);
        self.sum = sum;
        if self.lost.is_finite() { sum + self.lost } else { sum }
    }
}
