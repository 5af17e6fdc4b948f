//! What each op means, on values that can be checked by eye or against the standard library.

use std::f64::consts::LN_2;

use refrain::{DType, Graph, Init, Mode, Tensor};

use crate::support::{assert_close, given, run_once};

const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

/// Checks the type, shape and elements of each expression, in one launch.
macro_rules! expect {
    ($g:ident; $($tensor:expr => $dtype:ident $shape:tt $values:expr;)*) => {
        check(&$g, 1e-6, &[$((stringify!($tensor).to_owned(), $tensor, DType::$dtype, &$shape, $values.map(f64::from).to_vec())),*])
    };
}

type Expectation<'a> = (String, Tensor<'a>, DType, &'a [usize], Vec<f64>);

fn check<'g>(g: &'g Graph, tolerance: f64, cases: &[Expectation<'g>]) {
    cases.iter().for_each(|(name, tensor, ..)| g.output(name, tensor.cast(DType::F64)));
    let run = run_once(g);
    for (name, tensor, dtype, shape, values) in cases {
        assert_eq!((tensor.dtype(), &tensor.shape()[..]), (*dtype, *shape), "{name}");
        assert_close(name, &run.vec(name).unwrap(), values, tolerance);
    }
}

fn floats<'g>(g: &'g Graph, values: &[f64], shape: &[usize]) -> Tensor<'g> {
    given(g, DType::F32, values, shape)
}

fn integers<'g>(g: &'g Graph, values: &[i32], shape: &[usize]) -> Tensor<'g> {
    given(g, DType::I64, &values.iter().map(|&value| value.into()).collect::<Vec<_>>(), shape)
}

#[test]
fn functions_of_one_float() {
    type Function = (&'static str, for<'g> fn(Tensor<'g>) -> Tensor<'g>, fn(f64) -> f64);
    macro_rules! functions {
        ($($method:ident: $exact:expr),*) => { [$((stringify!($method), |x| x.$method(), $exact)),*] };
    }
    fn softplus(x: f64) -> f64 {
        x.max(0.0) + (-x.abs()).exp().ln_1p() + if x.is_nan() { NAN } else { 0.0 }
    }
    let functions: [Function; 30] = functions! {
        abs: f64::abs, floor: f64::floor, ceil: f64::ceil, round: f64::round_ties_even, trunc: f64::trunc,
        exp: f64::exp, expm1: f64::exp_m1, log: f64::ln, log1p: f64::ln_1p, log2: f64::log2, log10: f64::log10,
        sqrt: f64::sqrt, rsqrt: |x| x.sqrt().recip(), reciprocal: f64::recip,
        sin: f64::sin, cos: f64::cos, tan: f64::tan, asin: f64::asin, acos: f64::acos, atan: f64::atan,
        sinh: f64::sinh, cosh: f64::cosh, tanh: f64::tanh, erf: libm::erf, sigmoid: |x| 1.0 / (1.0 + (-x).exp()),
        relu: |x| if x < 0.0 { 0.0 } else { x }, softplus: softplus, logsigmoid: |x| -softplus(-x),
        gelu: |x| 0.5 * x * (1.0 + libm::erf(x / 2_f64.sqrt())),
        gelu_tanh: |x| 0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
    };
    let points = [0.0, 0.0009765625, 0.25, -0.5, 0.5, 1.0, -1.5, 2.5, -7.0, 20.0, -80.0, 1000.0, INF, -INF, NAN];
    for (dtype, tolerance) in [(DType::F32, 1e-6), (DType::F64, 1e-14)] {
        let g = Graph::new();
        let shape = [points.len()];
        let x = given(&g, dtype, &points, &shape);
        let rounded = |value: f64| if dtype == DType::F32 { f64::from(value as f32) } else { value };
        let cases = functions.map(|(name, op, exact)| {
            (format!("{name} in {dtype}"), op(x), dtype, &shape[..], points.map(exact).map(rounded).to_vec())
        });
        check(&g, tolerance, &cases);
    }
}

#[test]
fn arithmetic_and_logic() {
    let g = Graph::new();
    let x = floats(&g, &[-7.0, 2.0, NAN], &[3]);
    let y = floats(&g, &[2.0, -4.0, 1.0], &[3]);
    let i = integers(&g, &[-7, 7, 6], &[3]);
    let j = integers(&g, &[2, -2, 3], &[3]);
    let yes = i.gt(0);
    let other = j.gt(0);
    let flags = g.state("flags", DType::Bool, [3], Init::values(&[true, true, false]));
    expect! { g;
        x % y => F32[3] [1.0, -2.0, NAN];
        x.floor_divide(y) => F32[3] [-4.0, -1.0, NAN];
        y.floor_divide(0) => F32[3] [INF, -INF, INF];
        y.floor_divide(INF) => F32[3] [0, -1, 0];
        i % j => I64[3] [1, -1, 0];
        i.floor_divide(j) => I64[3] [-4, -4, 2];
        i / j => F32[3] [-3.5, -3.5, 2.0];
        i.pow(5) => I64[3] [-16807, 16807, 7776];
        x.pow(y) => F32[3] [49.0, 0.0625, NAN];
        y.atan2(2) => F32[3] [1.0, -2.0, 0.5].map(f64::atan);
        x.maximum(y) => F32[3] [2.0, 2.0, NAN];
        y.minimum(x) => F32[3] [-7.0, -4.0, NAN];
        x.clamp(-1, 1) => F32[3] [-1.0, 1.0, NAN];
        y.clamp_min(x) => F32[3] [2.0, 2.0, NAN];
        x.sign() => F32[3] [-1, 1, 0];
        -i.abs() + i.sign() => I64[3] [-8, -6, -5];
        y.leaky_relu(0.25) => F32[3] [2, -1, 1];
        y.elu(2) => F32[3] [2.0, 2.0 * (-4_f64).exp_m1(), 1.0];
        y.silu() => F32[3] [2_f64, -4.0, 1.0].map(|y| y / (1.0 + (-y).exp()));
        y.mish() => F32[3] [2_f64, -4.0, 1.0].map(|y| y * y.exp().ln_1p().tanh());
        x.le(2) => Bool[3] [1, 1, 0];
        x.ge(y) => Bool[3] [0, 1, 0];
        x.ne(2) => Bool[3] [1, 0, 1];
        (y / 0).isinf() & x.isfinite() => Bool[3] [1, 1, 0];
        !yes | x.isnan() => Bool[3] [1, 0, 1];
        yes ^ other => Bool[3] [1, 1, 0];
        flags ^ yes => Bool[3] [1, 0, 1];
        !flags => Bool[3] [0, 0, 1];
        other ^ flags => Bool[3] [0, 1, 1];
        x.logical_and(i - 7) => Bool[3] [1, 0, 1];
        yes.logical_xor(j).logical_or(x.isnan()).logical_not() => Bool[3] [0, 1, 0];
        yes.if_else(y, 9) => F32[3] [9, -4, 1];
        i.unsqueeze(1) * j.slice(0, ..2) => I64[3, 2] [-14, 14, 14, -14, 12, -12];
    }
}

#[test]
fn casts_and_promotion() {
    let g = Graph::new();
    let x = floats(&g, &[-1.75, 257.0, NAN], &[3]);
    let i = integers(&g, &[-1, 300, 0], &[3]);
    let double = given(&g, DType::F64, &[2.0], &[]);
    let byte = i.cast(DType::U8);
    expect! { g;
        x.cast(DType::I64) => I64[3] [-1, 257, 0];
        x.cast(DType::Bool) => Bool[3] [1, 1, 1];
        x.cast(DType::BF16) => BF16[3] [-1.75, 256.0, NAN];
        x.to(DType::F16) * 256 => F16[3] [-448.0, INF, NAN];
        (x / 1024).to(DType::F16) * 65536.0 / 1_048_576.0 => F16[3] [-1.75 / 16384.0, 257.0 / 16384.0, NAN];
        byte => U8[3] [255, 44, 0];
        byte + 1 => U8[3] [0, 45, 1];
        byte.lt(256) => Bool[3] [1, 1, 1];
        byte.sum_all() => I64[] [299];
        i.cast(DType::I32) * (1 << 30) => I32[3] [-(1 << 30), 0, 0];
        i * 0.5 => F32[3] [-0.5, 150.0, 0.0];
        x * double => F32[3] [-3.5, 514.0, NAN];
        x * double.reshape([1]) => F64[3] [-3.5, 514.0, NAN];
        x.cast(DType::BF16) + x.cast(DType::F16) => F32[3] [-3.5, 513.0, NAN];
        i.gt(0) * i + byte => I64[3] [255, 344, 0];
    }
}

#[test]
fn reductions() {
    let g = Graph::new();
    let x = floats(&g, &[1.0, 5.0, 3.0, 4.0, 2.0, 4.0], &[2, 3]);
    let odd = floats(&g, &[1.0, NAN, 9.0], &[3]);
    let empty = floats(&g, &[], &[0, 2]);
    expect! { g;
        x.sum(0) => F32[3] [5, 7, 7];
        x.mean_keepdim(-1) => F32[2, 1] [3.0, 10.0 / 3.0];
        x.amax([0, 1]) => F32[] [5];
        x.amin_keepdim(0) => F32[1, 3] [1, 2, 3];
        x.max_all() - x.min_all() => F32[] [4];
        x.var(1) => F32[2] [4.0, 4.0 / 3.0];
        x.std_all() => F32[] [(13.0_f64 / 6.0).sqrt()];
        x.argmax(1) => I64[2] [1, 0];
        x.argmin_keepdim(0) => I64[1, 3] [0, 1, 0];
        x.argmax_all() + x.argmin_all() => I64[] [1];
        x.gt(4).any(1) => Bool[2] [1, 0];
        x.gt(1).all(0) => Bool[3] [0, 1, 1];
        x.cumsum(1) => F32[2, 3] [1, 6, 9, 4, 6, 10];
        x.gt(2).cumsum(0) => I64[2, 3] [0, 1, 1, 1, 1, 2];
        g.arange(12).reshape([2, 3, 2]).sum([0, 2]) => I64[3] [14, 22, 30];
        odd.amax_all() => F32[] [NAN];
        odd.argmax(0) => I64[] [1];
        empty.sum(0) => F32[2] [0, 0];
        empty.mean_all() => F32[] [NAN];
        empty.amax(1) => F32[0] [0; 0];
        floats(&g, &[1.0], &[1]).broadcast_to([100_001]).cast(DType::BF16).mean_all() => BF16[] [1];
    }
}

#[test]
fn views_and_indexing() {
    let g = Graph::new();
    let x = integers(&g, &[0, 1, 2, 3, 4, 5], &[2, 3]);
    let picks = integers(&g, &[2, 0, 1, 1], &[2, 2]);
    expect! { g;
        x.t() => I64[3, 2] [0, 3, 1, 4, 2, 5];
        x.t().reshape((x.size(0), -1)) => I64[2, 3] [0, 3, 1, 4, 2, 5];
        x.unflatten(0, [1, 2]).permute([2, 0, 1]).squeeze(1).flatten(0) => I64[6] [0, 3, 1, 4, 2, 5];
        x.slice(1, 1..) => I64[2, 2] [1, 2, 4, 5];
        x.slice(-1, -3..=-2) => I64[2, 2] [0, 1, 3, 4];
        x.slice_step(1, .., 2) => I64[2, 2] [0, 2, 3, 5];
        x.narrow(1, -1, 1).expand([2, -1, 2]) => I64[2, 2, 2] [2, 2, 5, 5, 2, 2, 5, 5];
        x.flip(1) => I64[2, 3] [2, 1, 0, 5, 4, 3];
        x.split(2, 1)[1] => I64[2, 1] [2, 5];
        x.chunk(2, 1)[0] => I64[2, 2] [0, 1, 3, 4];
        x.unbind(1)[1] => I64[2] [1, 4];
        g.cat(&[x, picks], 1) => I64[2, 5] [0, 1, 2, 2, 0, 3, 4, 5, 1, 1];
        g.stack(&picks.unbind(0), -1) => I64[2, 2] [2, 1, 0, 1];
        picks.pad(1, 1, 0, 9) => I64[2, 3] [9, 2, 0, 9, 1, 1];
        x.tril(0) => I64[2, 3] [0, 0, 0, 3, 4, 0];
        x.triu(1) => I64[2, 3] [0, 1, 2, 0, 0, 5];
        g.eye(DType::F32, 2) => F32[2, 2] [1, 0, 0, 1];
        x.index_select(1, picks) => I64[2, 2, 2] [2, 0, 1, 1, 5, 3, 4, 4];
        x.gather(1, picks) => I64[2, 2] [2, 0, 4, 4];
        x.scatter_add(1, picks, x * 10) => I64[2, 3] [10, 1, 2, 3, 74, 5];
        x.index_add(0, picks.select(0, 1), x) => I64[2, 3] [0, 1, 2, 6, 9, 12];
        picks.select(0, 0).one_hot(3) => I64[2, 3] [0, 0, 1, 1, 0, 0];
    }
}

#[test]
fn matmuls() {
    let g = Graph::new();
    let a = floats(&g, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3]);
    let v = floats(&g, &[1.0, 0.0, -1.0], &[3]);
    let nothing = floats(&g, &[], &[0, 3]);
    expect! { g;
        a.matmul(a.t()) => F32[2, 2] [14, 32, 32, 77];
        a.matmul(v) => F32[2] [-2, -2];
        v.matmul(a.t()) => F32[2] [-2, -2];
        v.matmul(v) => F32[] [2];
        a.unsqueeze(1).matmul(a.unsqueeze(2)) => F32[2, 1, 1] [14, 77];
        a.matmul(g.stack(&[v, v * 2], 0).unsqueeze(2)) => F32[2, 2, 1] [-2, -2, -4, -4];
        a.slice(1, 1..).matmul(a.slice(1, 1..)) => F32[2, 2] [19, 24, 40, 51];
        a.cast(DType::BF16).matmul(a.cast(DType::BF16).t()) => BF16[2, 2] [14, 32, 32, 77];
        a.cast(DType::I32).matmul(a.cast(DType::I32).t()) => I32[2, 2] [14, 32, 32, 77];
        nothing.matmul(a.t()) => F32[0, 2] [0; 0];
        a.slice(1, ..0).matmul(nothing) => F32[2, 3] [0; 6];
    }
}

#[test]
fn softmax_and_losses() {
    let g = Graph::new();
    let rows = floats(&g, &[0.0, -INF, -INF, -INF, 1000.0, 1000.0, -30000.0, -30000.0], &[4, 2]);
    let logits = floats(&g, &[0.0, 3_f64.ln(), 5.0, 5.0], &[2, 2]);
    let p = floats(&g, &[0.25, 0.0], &[2]);
    let target = floats(&g, &[1.0, 1.0], &[2]);
    expect! { g;
        rows.softmax(1) => F32[4, 2] [1.0, 0.0, 0.0, 0.0, 0.5, 0.5, 0.5, 0.5];
        rows.log_softmax(1) => F32[4, 2] [0.0, -INF, -INF, -INF, -LN_2, -LN_2, -LN_2, -LN_2];
        rows.logsumexp(1) => F32[4] [0.0, -INF, 1000.0 + LN_2, LN_2 - 30000.0];
        rows.logsumexp_keepdim([0, 1]) => F32[1, 1] [1000.0 + LN_2];
        rows.slice(0, ..2).logsumexp_all() => F32[] [0.0];
        logits.cross_entropy(integers(&g, &[0, 1], &[2])) => F32[] [1.5 * LN_2];
        logits.cross_entropy(integers(&g, &[0, -100], &[2])) => F32[] [2.0 * LN_2];
        logits.cross_entropy_ignoring(integers(&g, &[0, 1], &[2]), 0) => F32[] [LN_2];
        rows.slice(0, ..1).cross_entropy(integers(&g, &[0], &[1])) => F32[] [0];
        p.mse_loss(target) => F32[] [(0.5625 + 1.0) / 2.0];
        p.l1_loss(1) => F32[] [0.875];
        p.binary_cross_entropy(target) => F32[] [LN_2 + 50.0];
        floats(&g, &[0.0, -200.0], &[2]).binary_cross_entropy_with_logits(target) => F32[] [LN_2 / 2.0 + 100.0];
        p.layer_norm(0) => F32[2] [1, -1];
        p.rms_norm(0) => F32[2] [2_f64.sqrt(), 0.0];
        g.with_mode(Mode::Eval, || p.dropout(0.5)) => F32[2] [0.25, 0.0];
        g.with_mode(Mode::Train, || p.dropout(1)) => F32[2] [0, 0];
    }
}

#[test]
fn random_values_have_their_distributions() {
    const N: usize = 200_000;
    let g = Graph::new();
    let normal = g.normal(DType::F32, [N]);
    let other = g.normal(DType::F32, [N]);
    let mut cases = vec![(normal, 0.0), (normal.square(), 1.0), (normal.abs().lt(1), 0.6827), (normal * other, 0.0)];
    for dtype in [DType::F32, DType::F64, DType::F16, DType::BF16] {
        let uniform = g.uniform(dtype, [N]);
        cases.extend([(uniform, 0.5), (uniform.lt(0.25), 0.25), ((uniform.lt(0) | uniform.ge(1)) * N as i64, 0.0)]);
    }
    let means = cases
        .iter()
        .enumerate()
        .map(|(i, (x, mean))| (format!("mean {i}"), x.cast(DType::F64).mean_all(), DType::F64, &[][..], vec![*mean]));
    // Five standard errors of the widest of these, the square of a normal value.
    check(&g, 5.0 * (2.0 / N as f64).sqrt(), &means.collect::<Vec<_>>());
}
