//! Each op and its gradients at the edges of each float type: zeros of both signs, ties, subnormals, huge values,
//! infinities and NaN. `tests/pytorch/edges.py` recorded the operands and PyTorch's results.
//!
//! A result has to be PyTorch's in the same type, or else the rounding of PyTorch's in `f64`, which is more exact.

use std::collections::BTreeMap;

use refrain::nn::CrossEntropy;
use refrain::{DType, Graph, HostTensor, Tensor};

use crate::support::{given, run_once};

type Op = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;

/// How far a result may be from the recorded one, in units in the last place (ulps) of `f32` or `f64`.
#[derive(Clone, Copy, PartialEq)]
enum Bound {
    /// Not at all, even in the sign of a zero.
    Exact,
    /// [`ULPS`] of the result.
    Relative,
    /// [`ULPS`] of the result or of this number, whichever is larger: the formula subtracts terms of this size.
    Cancelling(f64),
}

use Bound::{Cancelling, Exact, Relative};

/// CUDA documents up to 4 ulps for a function, such as `tan`. A gradient may square that function, and then round twice.
const ULPS: f64 = 10.0;
/// The largest weight of a result in the sum that is differentiated.
const WEIGHT: f64 = 3.5;

/// An op's name, the op, and the bounds of its result and of its gradients.
type Case = (&'static str, Op, Bound, Bound);

const UNARY: &[Case] = &[
    ("neg", |x, _| -x, Exact, Relative),
    ("abs", |x, _| x.abs(), Exact, Relative),
    ("sign", |x, _| x.sign(), Exact, Relative),
    ("floor", |x, _| x.floor(), Exact, Relative),
    ("ceil", |x, _| x.ceil(), Exact, Relative),
    ("round", |x, _| x.round(), Exact, Relative),
    ("trunc", |x, _| x.trunc(), Exact, Relative),
    ("square", |x, _| x.square(), Exact, Relative),
    ("reciprocal", |x, _| x.reciprocal(), Exact, Relative),
    ("sqrt", |x, _| x.sqrt(), Exact, Relative),
    ("rsqrt", |x, _| x.rsqrt(), Relative, Relative),
    ("exp", |x, _| x.exp(), Relative, Relative),
    ("expm1", |x, _| x.expm1(), Relative, Cancelling(WEIGHT)),
    ("log", |x, _| x.log(), Relative, Relative),
    ("log1p", |x, _| x.log1p(), Relative, Relative),
    ("log2", |x, _| x.log2(), Relative, Relative),
    ("log10", |x, _| x.log10(), Relative, Relative),
    ("sin", |x, _| x.sin(), Relative, Relative),
    ("cos", |x, _| x.cos(), Relative, Relative),
    ("tan", |x, _| x.tan(), Relative, Relative),
    ("asin", |x, _| x.asin(), Relative, Relative),
    ("acos", |x, _| x.acos(), Relative, Relative),
    ("atan", |x, _| x.atan(), Relative, Relative),
    ("sinh", |x, _| x.sinh(), Relative, Relative),
    ("cosh", |x, _| x.cosh(), Relative, Relative),
    ("tanh", |x, _| x.tanh(), Relative, Cancelling(WEIGHT)),
    ("erf", |x, _| x.erf(), Relative, Relative),
    ("sigmoid", |x, _| x.sigmoid(), Relative, Cancelling(WEIGHT)),
    ("relu", |x, _| x.relu(), Exact, Relative),
    ("isnan", |x, _| x.isnan(), Exact, Exact),
    ("isinf", |x, _| x.isinf(), Exact, Exact),
    ("isfinite", |x, _| x.isfinite(), Exact, Exact),
    ("leaky_relu", |x, _| x.leaky_relu(0.1), Exact, Relative),
    ("elu", |x, _| x.elu(1.5), Relative, Relative),
    ("gelu", |x, _| x.gelu(), Cancelling(1.0), Cancelling(WEIGHT)),
    ("gelu_tanh", |x, _| x.gelu_tanh(), Cancelling(1.0), Cancelling(4.0 * WEIGHT)),
    ("silu", |x, _| x.silu(), Relative, Cancelling(8.0 * WEIGHT)),
    ("softplus", |x, _| x.softplus(), Relative, Relative),
    ("logsigmoid", |x, _| x.logsigmoid(), Relative, Relative),
    ("mish", |x, _| x.mish(), Relative, Cancelling(8.0 * WEIGHT)),
    ("clamp", |x, _| x.clamp(-1, 0.5), Exact, Relative),
    ("pow 0", |x, _| x.pow(0), Exact, Relative),
    ("pow 3", |x, _| x.pow(3), Relative, Relative),
    ("pow -2", |x, _| x.pow(-2), Relative, Relative),
    ("pow 2.5", |x, _| x.pow(2.5), Relative, Relative),
    ("times 0.1", |x, _| x * 0.1, Exact, Relative),
    ("floor_divide 3", |x, _| x.floor_divide(3), Exact, Relative),
    ("remainder 3", |x, _| x % 3, Exact, Relative),
    ("to f16", |x, _| x.cast(DType::F16), Exact, Relative),
    ("to bf16", |x, _| x.cast(DType::BF16), Exact, Relative),
];

const BINARY: &[Case] = &[
    ("add", |a, b| a + b, Exact, Relative),
    ("sub", |a, b| a - b, Exact, Relative),
    ("mul", |a, b| a * b, Exact, Relative),
    ("div", |a, b| a / b, Exact, Relative),
    ("remainder", |a, b| a % b, Exact, Relative),
    ("floor_divide", |a, b| a.floor_divide(b), Exact, Relative),
    ("pow", |a, b| a.pow(b), Relative, Relative),
    ("atan2", |a, b| a.atan2(b), Relative, Relative),
    ("maximum", |a, b| a.maximum(b), Relative, Relative),
    ("minimum", |a, b| a.minimum(b), Relative, Relative),
    ("clamp_min", |a, b| a.clamp_min(b), Relative, Relative),
    ("clamp_max", |a, b| a.clamp_max(b), Relative, Relative),
    ("eq", |a, b| a.eq(b), Exact, Exact),
    ("lt", |a, b| a.lt(b), Exact, Exact),
    ("le", |a, b| a.le(b), Exact, Exact),
];

const ROWS: &[Case] = &[
    ("sum", |x, _| x.sum(1), Relative, Relative),
    ("mean", |x, _| x.mean(1), Relative, Relative),
    ("amax", |x, _| x.amax(1), Relative, Relative),
    ("amin", |x, _| x.amin(1), Relative, Relative),
    ("argmax", |x, _| x.argmax(1), Exact, Exact),
    ("argmin", |x, _| x.argmin(1), Exact, Exact),
    ("var", |x, _| x.var(1), Relative, Cancelling(WEIGHT)),
    ("std", |x, _| x.std(1), Relative, Cancelling(WEIGHT)),
    ("logsumexp", |x, _| x.logsumexp(1), Relative, Cancelling(WEIGHT)),
    ("cumsum", |x, _| x.cumsum(1), Relative, Relative),
    ("sort", |x, _| x.sort(1).0, Exact, Relative),
    ("softmax", |x, _| x.softmax(1), Relative, Cancelling(WEIGHT)),
    ("log_softmax", |x, _| x.log_softmax(1), Cancelling(1.0), Cancelling(WEIGHT)),
    ("cross_entropy", |x, _| cross_entropy(x), Cancelling(1.0), Cancelling(WEIGHT)),
    ("layer_norm", |x, _| x.layer_norm(1e-5), Cancelling(1.0), Cancelling(WEIGHT)),
    ("rms_norm", |x, _| x.rms_norm(1e-5), Relative, Cancelling(WEIGHT)),
    ("max_pool", |x, _| x.max_pool1d(2, 2, 0), Relative, Relative),
    ("avg_pool", |x, _| x.avg_pool1d(2, 2, 0), Relative, Relative),
];

const LOGITS: &[Case] = &[
    ("mse_loss", |x, target| each(x, target, |x, target| x.mse_loss(target)), Relative, Relative),
    ("l1_loss", |x, target| each(x, target, |x, target| x.l1_loss(target)), Relative, Relative),
    (
        "binary_cross_entropy_with_logits",
        |x, target| each(x, target, |x, target| x.binary_cross_entropy_with_logits(target)),
        Cancelling(1.0),
        Cancelling(WEIGHT),
    ),
];

const PROBABILITIES: &[Case] = &[(
    "binary_cross_entropy",
    |p, target| each(p, target, |p, target| p.binary_cross_entropy(target)),
    Relative,
    Relative,
)];

const KINDS: [(&str, &[Case]); 5] =
    [("unary", UNARY), ("binary", BINARY), ("rows", ROWS), ("logits", LOGITS), ("probabilities", PROBABILITIES)];

fn cross_entropy(x: Tensor<'_>) -> Tensor<'_> {
    CrossEntropy::new().each(x, x.graph().arange(x.size(0)) % x.size(1) as i64)
}

/// The loss of each element alone.
fn each<'g>(x: Tensor<'g>, target: Tensor<'g>, loss: Op) -> Tensor<'g> {
    let losses = x.unbind(0).into_iter().zip(target.unbind(0)).map(|(x, target)| loss(x, target));
    x.graph().stack(&Vec::from_iter(losses), 0)
}

fn numbers(tensor: &HostTensor) -> Vec<f64> {
    tensor.convert(DType::F64).unwrap().to_vec().unwrap()
}

/// The result of `op` and then its gradients, flattened, in `f64`. Also the number of elements of the result.
fn results<'g>(op: Op, operands: &[Tensor<'g>]) -> (Tensor<'g>, usize) {
    let g = operands[0].graph();
    let dtype = operands[0].dtype();
    let result = op(operands[0], operands[operands.len() - 1]).flatten(0);
    let mut parts = vec![result.cast(dtype)];
    if result.dtype().is_float() {
        let weighted = (parts[0] * ((g.arange(result.numel()) % 3).cast(dtype) + 1.5)).sum_all();
        parts.extend(operands.iter().map(|&x| weighted.grad(x).flatten(0)));
    }
    (g.concat(&parts, 0).cast(DType::F64), result.numel())
}

/// The limits of a float type.
#[derive(Clone, Copy)]
struct Format {
    epsilon: f64,
    least: f64,
    /// Numbers from here on round to infinity.
    overflow: f64,
}

const F16: Format = Format { epsilon: 1.0 / 1024.0, least: 1.0 / (1 << 24) as f64, overflow: 65520.0 };
const BF16: Format = Format { epsilon: 1.0 / 128.0, least: f32::MIN_POSITIVE as f64 / 128.0, overflow: 3.3961e38 };
const F32: Format = Format { epsilon: f32::EPSILON as f64, least: f32::from_bits(1) as f64, overflow: f64::INFINITY };
const F64: Format = Format { epsilon: f64::EPSILON, least: f64::from_bits(1), overflow: f64::INFINITY };

impl Format {
    fn ulp(self, x: f64) -> f64 {
        let power_of_two = f64::from_bits(x.to_bits() & f64::INFINITY.to_bits());
        (self.epsilon * power_of_two).max(self.least)
    }

    /// Whether `got` is within `bound` of `want`, after `roundings` to this type if it has 16 bits.
    fn allows(self, got: f64, want: f64, bound: Bound, roundings: f64) -> bool {
        if !got.is_finite() || !want.is_finite() {
            return got == want.signum() * f64::INFINITY && want.abs() >= self.overflow
                || (got.is_nan() && want.is_nan());
        }
        let wide = if self.epsilon > F32.epsilon { F32 } else { self };
        let rounding = if self.epsilon > F32.epsilon { roundings / 2.0 * self.ulp(want) } else { 0.0 };
        let error = |size: f64| ULPS * (wide.epsilon * size).max(wide.least);
        match bound {
            Exact => (got - want).abs() <= rounding && got.is_sign_negative() == want.is_sign_negative(),
            Relative => (got - want).abs() <= rounding + error(want.abs()),
            Cancelling(size) => (got - want).abs() <= rounding + error(want.abs().max(size)),
        }
    }
}

fn audit(dtype: DType, format: Format) {
    let recorded: BTreeMap<_, _> = HostTensor::load_all("tests/pytorch/edges.safetensors").unwrap();
    let g = Graph::new();
    let mut audited = Vec::new();
    for (kind, cases) in KINDS {
        let stacked = &recorded[&format!("{dtype}/{kind}")];
        let values = numbers(stacked);
        let operands = given(&g, dtype, &values, stacked.shape()).unbind(0);
        for &(name, op, of_result, of_gradients) in cases {
            let (all, count) = results(op, &operands);
            g.output(name, all);
            audited.push((name, [of_result, of_gradients], count, values.clone(), operands[0].numel()));
        }
    }
    let run = run_once(&g);

    let mut wrong = Vec::new();
    for (name, bounds, count, values, size) in audited {
        let got: Vec<f64> = run.vec(name).unwrap();
        let own = numbers(&recorded[&format!("{dtype}/{name}")]);
        let exact = recorded.get(&format!("{dtype}/{name}/exact")).map_or(own.clone(), numbers);
        assert_eq!(got.len(), own.len(), "{name}");
        for (i, &got) in got.iter().enumerate() {
            let is_gradient = i >= count;
            let bound = bounds[usize::from(is_gradient)];
            // A gradient may be computed from the rounded result.
            let roundings = if is_gradient { 4.0 } else { 1.0 };
            if !format.allows(got, own[i], bound, 0.0) && !format.allows(got, exact[i], bound, roundings) {
                let (part, position) =
                    if is_gradient { (1 + (i - count) / size, (i - count) % size) } else { (0, i * size / count) };
                let at = Vec::from_iter(values[position..].iter().step_by(size));
                let what = ["result", "first gradient", "second gradient"][part];
                wrong.push(format!(
                    "{dtype} {name}, {what} at {position} {at:?}: {got:?}, not {:?} or {:?}",
                    own[i], exact[i]
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "{} results are wrong:\n{}", wrong.len(), wrong.join("\n"));
}

#[test]
fn ops_agree_with_pytorch_in_f16() {
    audit(DType::F16, F16);
}

#[test]
fn ops_agree_with_pytorch_in_bf16() {
    audit(DType::BF16, BF16);
}

#[test]
fn ops_agree_with_pytorch_in_f32() {
    audit(DType::F32, F32);
}

#[test]
fn ops_agree_with_pytorch_in_f64() {
    audit(DType::F64, F64);
}
