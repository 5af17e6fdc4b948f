//! Every gradient rule against central differences, and the gradient of that gradient likewise.

use refrain::nn::Attention;
use refrain::{DType, Graph, Init, Mode, Tensor};

use crate::support::{assert_close, engine, given, run_once};

/// A function of two `[3, 4]` tensors, whose elements lie in `-0.9..0.9` and away from 0 and each other.
type Case = (&'static str, for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>);

macro_rules! cases {
    (|$x:ident, $y:ident| $($body:expr;)*) => {
        &[$((stringify!($body), |$x, #[allow(unused_variables)] $y| $body)),*]
    };
}

fn indices<'g>(like: Tensor<'g>, values: &[i64], shape: &[usize]) -> Tensor<'g> {
    given(like.graph(), DType::I64, &values.iter().map(|&value| value as f64).collect::<Vec<_>>(), shape)
}

/// A scalar that depends on each element of `x` in a different, nonlinear way.
fn probe(x: Tensor<'_>) -> Tensor<'_> {
    let weights = x.graph().arange(x.numel()).cast(DType::F64).reshape(x.shape());
    (x + weights).sin().sum_all()
}

fn check(cases: &[Case]) {
    const STEP: f64 = 1e-6;
    let g = Graph::new();
    let both = g.input("both", DType::F64, [2, 3, 4]);
    for (name, function) in cases {
        let value = probe(function(both.select(0, 0), both.select(0, 1)));
        let slope = probe(value.grad(both));
        for (order, scalar) in [value, slope].into_iter().enumerate() {
            g.output(format!("{name}, order {order}"), scalar);
            g.output(format!("gradient of {name}, order {order}"), scalar.grad(both));
        }
    }
    let engine = engine();
    let mut step = engine.capture(&g).unwrap();
    let mut run_at = |moved: usize, by: f64| {
        let element = |i: usize| (0.15 + 0.031 * ((i * 7) % 24) as f64) * if i % 5 < 3 { 1.0 } else { -1.0 };
        // Every launch draws the same random values.
        engine.seed(0).unwrap();
        step.feed("both", &(0..24).map(|i| element(i) + if i == moved { by } else { 0.0 }).collect::<Vec<_>>())
            .unwrap();
        step.replay().unwrap()
    };
    let centre = run_at(0, 0.0);
    let sides: Vec<_> = (0..24).map(|i| [run_at(i, STEP), run_at(i, -STEP)]).collect();
    for name in cases.iter().flat_map(|(name, _)| (0..2).map(move |order| format!("{name}, order {order}"))) {
        let at = |run: &refrain::Run| run.item::<f64>(&name).unwrap();
        let differences: Vec<_> = sides.iter().map(|[above, below]| (at(above) - at(below)) / (2.0 * STEP)).collect();
        assert!(
            differences.iter().all(|slope| slope.is_finite()) && differences.iter().any(|&slope| slope != 0.0),
            "{name}"
        );
        assert_close(&name, &centre.vec(&format!("gradient of {name}")).unwrap(), &differences, 1e-6);
    }
}

#[test]
fn unary_ops() {
    check(cases! { |x, y|
        -x; x.abs(); x.exp(); x.expm1(); (x + 1).log(); x.log1p(); (x + 1).sqrt(); (x + 2).rsqrt();
        x.sin(); x.cos(); x.tan(); x.asin(); x.acos(); x.atan(); x.sinh(); x.cosh(); x.tanh(); x.erf(); x.sigmoid();
        (x + 2).reciprocal(); x.square(); (x + 2).log2(); (x + 2).log10();
        x * (x.sign() + (x * 3).floor() + (x * 3).ceil() + (x * 3).round() + (x * 3).trunc());
    });
}

#[test]
fn binary_ops() {
    check(cases! { |x, y|
        x + y; x - y; x * y; x / (y + 2); 1.0 - x; (x * 3) % (y + 2); x.atan2(y); x.maximum(y); x.minimum(y);
        (x + 1).pow(y); x.pow(3); x.pow(5); (x + 2).pow(-1.5); x.graph().full(DType::F64, [], 2).pow(x);
        x.lt(y).if_else(x, y * y); x.clamp(-0.5, 0.5); x.clamp(y - 0.4, y + 0.4); x.masked_fill(y.gt(0), 2);
        x * y.select(0, 1); x.select(1, 0).unsqueeze(1) / (y + 2); x + y.sum_all(); x * x.gt(0); x * (y * 3).floor_divide(1);
    });
}

#[test]
fn activations() {
    check(cases! { |x, y|
        x.relu(); x.leaky_relu(y); x.elu(0.7); x.gelu(); x.gelu_tanh(); x.silu(); x.softplus(); x.logsigmoid(); x.mish();
        x.softmax(0); x.softmax(-1); x.log_softmax(1); x.logsumexp(0); x.layer_norm(0.1); x.rms_norm(0.1);
        x.masked_fill(y.gt(0), f64::NEG_INFINITY).softmax(1);
        x.graph().with_mode(Mode::Train, || x.dropout(0.4));
        x * x.graph().normal(DType::F64, [3, 4]);
    });
}

#[test]
fn reductions() {
    check(cases! { |x, y|
        x.sum(0); x.sum_keepdim(1); x.sum_all(); x.mean(1); x.reshape([2, 3, 2]).sum([0, 2]);
        x.amax(0); x.amin(1); x.amax_all(); x.var(0); x.std(1); x.cumsum(0); x.cumsum(1);
        x.unsqueeze(0).broadcast_to([2, 3, 4]).amax(0);
    });
}

#[test]
fn views() {
    check(cases! { |x, y|
        x.reshape((2, -1)); x.t(); x.reshape([2, 3, 2]).permute([2, 0, 1]); x.unsqueeze(1).expand([-1, 2, -1]);
        x.slice(1, 1..3); x.slice_step(1, 0.., 3); x.flatten(0).slice_step(0, (1, -1), 4); x.flip([0, 1]); x.select(0, -1);
        x.slice(1, ..3) * x.slice(1, 1..) + x.slice(0, 1..2).sum_all() + x.slice(1, ..3).exp() + x.slice(0, 1..1).sum_all();
        x.split([1, 3], 1)[1]; x.chunk(2, 1)[0] * x.chunk(2, 1)[1]; x.unbind(0)[1];
        x.graph().concat(&[x, y.slice(1, 1..), x], 1); x.graph().stack(&[y, x], 1); x.pad(0, 2, 1, y.sum_all());
        x.tril(0); x.triu(1);
    });
}

#[test]
fn indexing() {
    check(cases! { |x, y|
        x.index_select(0, indices(x, &[2, 0, 2, 2, 1, 0], &[2, 3]));
        x.index_select(1, indices(x, &[3, 3], &[2]));
        x.gather(1, indices(x, &[0, 3, 3, 1], &[2, 2]));
        x.gather(0, indices(x, &[0, 2, 2, 1, 1, 1, 0, 2, 2, 0], &[5, 2]));
        x.scatter_add(1, indices(x, &[0, 3, 3, 3, 1, 1], &[2, 3]), y);
        x.reshape([6, 2]).scatter_add(0, indices(x, &[0, 5, 5, 5, 1, 1, 0, 2, 3, 3], &[5, 2]), y.reshape([6, 2]));
        x.reshape([6, 2]).index_add(0, indices(x, &[1, 1, 4, 0, 1, 4], &[6]), y.reshape([6, 2]));
    });
}

#[test]
fn matmuls_and_losses() {
    check(cases! { |x, y|
        x.matmul(y.t()); x.t().matmul(y); x.matmul(y.select(0, 0)); x.select(1, 0).matmul(y);
        x.reshape([2, 3, 2]).matmul(y.reshape([2, 2, 3])); x.reshape([2, 1, 2, 3]).matmul(y.reshape([2, 3, 2]));
        x.reshape([2, 3, 2]).matmul(y.reshape([2, 6]));
        Attention::new().causal().apply(x, y, x * y);
        x.cross_entropy(indices(x, &[3, 0, 0], &[3])); x.cross_entropy_ignoring(indices(x, &[3, 1, 0], &[3]), 1);
        x.mse_loss(y); x.l1_loss(y); x.sigmoid().binary_cross_entropy(y.abs()); x.binary_cross_entropy_with_logits(y.abs());
    });
}

/// Finite differences do not apply at kinks, through rounding, or through `detach`. These cases follow PyTorch.
#[test]
fn where_finite_differences_do_not_apply() {
    let g = Graph::new();
    let x = given(&g, DType::F64, &[0.0, 1.0, 1.0], &[3]);
    let masked = g.constant(&[false, true, true, true], [2, 2]);
    let cases = [
        (x.relu(), [0.0, 1.0, 1.0]),
        (x.abs(), [0.0, 1.0, 1.0]),
        (x.amax_all(), [0.0, 0.5, 0.5]),
        (x.slice(0, 1..).std_all(), [0.0, 0.0, 0.0]),
        (x.maximum(1), [0.0, 0.5, 0.5]),
        (x.clamp(0, 1), [1.0, 1.0, 1.0]),
        (x.pow(0), [0.0, 0.0, 0.0]),
        (x.pow(x + 1), [1.0, 2.0, 2.0]),
        (x.softplus().sum_all().grad(x) * x.eq(0), [0.25, 0.0, 0.0]),
        (x.cast(DType::BF16).square().cast(DType::F32), [0.0, 2.0, 2.0]),
        (x * x.detach(), [0.0, 1.0, 1.0]),
        (x.gt(0).cast(DType::F64), [0.0, 0.0, 0.0]),
        (x.slice(0, ..2).expand([2, 2]).masked_fill(masked, f64::NEG_INFINITY).softmax(1).square(), [0.0, 0.0, 0.0]),
        (x.unsqueeze(0).cross_entropy(g.constant(&[-100_i64], [1])), [0.0, 0.0, 0.0]),
        (x.binary_cross_entropy(x.detach()), [0.0, 0.0, 0.0]),
    ];
    cases.iter().enumerate().for_each(|(i, (y, _))| g.output(i.to_string(), y.sum_all().grad(x)));
    let run = run_once(&g);
    cases
        .iter()
        .enumerate()
        .for_each(|(i, (_, want))| assert_close(&format!("case {i}"), &run.vec(&i.to_string()).unwrap(), want, 1e-15));
}

#[test]
fn the_gradient_of_a_variable_sums_over_its_reads() {
    let g = Graph::new();
    let w = g.param("w", DType::F32, [], Init::Constant(3.0));
    let before = w.get();
    w.set(5.0);
    g.output("gradient", (before.square() + w.get().square()).grad(w));
    assert_eq!(run_once(&g).item::<f32>("gradient").unwrap(), 16.0);
}

#[test]
fn a_call_with_nothing_to_do_has_a_gradient_of_its_own() {
    let g = Graph::new();
    let x = given(&g, DType::F64, &[3.0], &[1]);
    let same = [x.sum_keepdim(0), x.reshape([1]), x.slice(0, ..), x.t(), x.cast(DType::F64), x.pow(1)];
    g.output("gradients", g.concat(&same.map(|y| (y + x.square()).grad(y)), 0));
    assert_eq!(run_once(&g).vec::<f64>("gradients").unwrap(), [1.0; 6]);
}
