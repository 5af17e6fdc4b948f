//! Transcendental `f32` functions without branches or calls, so that they vectorise. Each is within three ulps.

use pulp::Simd;

/// `ln(2)` in two parts, for Cody-Waite range reduction. The high part has so few bits that its multiples are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;

/// `a * b + c`, as one FMA if the instruction set has it.
#[inline(always)]
fn mul_add<S: Simd>(a: f32, b: f32, c: f32) -> f32 {
    if S::IS_SCALAR { a * b + c } else { a.mul_add(b, c) }
}

/// Horner's rule, with the highest power first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = mul_add::<S>(sum, x, coefficient);
    }
    sum
}

/// `1 / n!` for `n` from `N + 1` down to 2: Taylor's series of `(exp(x) - 1 - x) / x^2`.
const fn exp_series<const N: usize>() -> [f32; N] {
    let mut series = [0.0; N];
    let mut term = 1.0_f64;
    let mut n = 2;
    while n < N + 2 {
        term /= n as f64;
        series[N + 1 - n] = term as f32;
        n += 1;
    }
    series
}

/// `2^n * exp(r)` with `|r| <= ln(2) / 2`, where Taylor's series to the 7th power is exact in `f32`.
#[inline(always)]
pub(super) fn exp<S: Simd>(x: f32) -> f32 {
    /// Adding this rounds a float to an integer, and leaves that integer plus twice the exponent bias in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 254.0;
    /// Below this the result rounds to 0. Computing it would pass through subnormals, which are
    /// a hundred times slower, and every masked position of a softmax lands here.
    const UNDERFLOW: f32 = -104.0;
    let underflows = x < UNDERFLOW;
    let x = if x > 89.0 { 89.0 } else { x };
    let x = if underflows { 0.0 } else { x };
    let rounded = mul_add::<S>(x, std::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let exponents = rounded.to_bits();
    let r = mul_add::<S>(n, -LN_2_LOW, mul_add::<S>(n, -LN_2_HIGH, x));
    let series = polynomial::<S, _>(r, [polynomial::<S, 6>(r, const { exp_series() }), 1.0, 1.0]);
    // `2^n` is applied as two factors, since one exponent field could not reach the subnormals or infinity.
    let half = (exponents >> 1) << 23;
    let value = series * f32::from_bits(half) * f32::from_bits((exponents << 23).wrapping_sub(half));
    if underflows { 0.0 } else { value }
}

#[inline(always)]
pub(super) fn expm1<S: Simd>(x: f32) -> f32 {
    // Near 0 the closed form suffers from cancellation.
    let near = mul_add::<S>(x * x, polynomial::<S, 9>(x, const { exp_series() }), x);
    let far = exp::<S>(x) - 1.0;
    if x.abs() < 0.75 { near.copysign(x) } else { far }
}

#[inline(always)]
pub(super) fn tanh<S: Simd>(x: f32) -> f32 {
    const SERIES: [f32; 7] =
        [21844.0 / 6081075.0, -1382.0 / 155925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    // Near 0 the closed form suffers from cancellation.
    let near = x * polynomial::<S, _>(x * x, SERIES);
    let far = (1.0 - 2.0 / (exp::<S>(2.0 * x.abs()) + 1.0)).copysign(x);
    if x.abs() < 0.45 { near } else { far }
}

/// `n * ln(2) + ln(1 + f)` with `1 + f` within a factor of `sqrt(2)` of 1. `ln(1 + f)` is `2 * atanh(s)`
/// for `s = f / (2 + f)`.
#[inline(always)]
pub(super) fn log<S: Simd>(x: f32) -> f32 {
    let is_subnormal = x < f32::MIN_POSITIVE;
    let normal = if is_subnormal { x * (1 << 23) as f32 } else { x };
    let shift = if is_subnormal { 23 } else { 0 };
    let power = normal.to_bits().wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let f = f32::from_bits(normal.to_bits().wrapping_sub((power << 23) as u32)) - 1.0;
    let n = (power - shift) as f32;
    let s = f / (2.0 + f);
    let tail = s * s * polynomial::<S, _>(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
    // `2 * s` is `f - s * f`, which leaves the largest term exact.
    let value = mul_add::<S>(n, LN_2_HIGH, f + mul_add::<S>(s, tail - f, n * LN_2_LOW));
    let special = if x == 0.0 { f32::NEG_INFINITY } else { x };
    let special = if x < 0.0 { f32::NAN } else { special };
    if (x > 0.0) & (x < f32::INFINITY) { value } else { special }
}

#[inline(always)]
pub(super) fn log1p<S: Simd>(x: f32) -> f32 {
    let sum = 1.0 + x;
    let value = log::<S>(sum);
    // The rounding error of `sum`, times the logarithm's derivative.
    let correction = (x - (sum - 1.0)) / sum;
    (value + if correction.is_nan() { 0.0 } else { correction }).copysign(x)
}

#[inline(always)]
pub(super) fn erf<S: Simd>(x: f32) -> f32 {
    /// Minimax fits: of `erf(x) / x - 1` in `x^2` up to 1, and of `ln(erfc(x))` in `x - 1` up to 4, where `erf` rounds to 1.
    const NEAR: [f32; 7] =
        [7.853725e-5, -8.0101576e-4, 5.188324e-3, -2.6853811e-2, 0.112835854, -0.37612626, 0.12837917];
    const FAR: [f32; 7] = [1.8558033e-4, -1.82619e-3, 9.8909335e-3, -4.1500717e-2, -0.8431183, -2.6389668, -1.8496056];
    let magnitude = if x.abs() > 4.0 { 4.0 } else { x.abs() };
    let near = mul_add::<S>(magnitude, polynomial::<S, _>(magnitude * magnitude, NEAR), magnitude);
    let far = 1.0 - exp::<S>(polynomial::<S, _>(magnitude - 1.0, FAR));
    if magnitude < 1.0 { near } else { far }.copysign(x)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check<S: Simd>() {
        let functions = [
            ("exp", exp::<S> as fn(f32) -> f32, f64::exp as fn(f64) -> f64),
            ("expm1", expm1::<S>, f64::exp_m1),
            ("tanh", tanh::<S>, f64::tanh),
            ("log", log::<S>, f64::ln),
            ("log1p", log1p::<S>, f64::ln_1p),
            ("erf", erf::<S>, libm::erf),
        ];
        for (name, fast, exact) in functions {
            let samples = (0..=u32::MAX).step_by(4099).map(f32::from_bits);
            for x in samples.chain([f32::INFINITY, f32::NEG_INFINITY, f32::MAX, -0.0, 1.0, -1.0]) {
                let got = fast(x);
                let want = exact(x.into()) as f32;
                assert!(
                    if want.is_nan() { got.is_nan() } else { got.to_bits().abs_diff(want.to_bits()) <= 3 },
                    "{name}({x}): {got} != {want}"
                );
            }
        }
    }

    #[test]
    fn functions_are_within_three_ulps_everywhere() {
        check::<pulp::Scalar>();
        check::<pulp::Scalar128b>();
    }
}
