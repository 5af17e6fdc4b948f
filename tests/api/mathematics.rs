//! Einsum, scans, norms, special functions, activations and losses.

use refrain::{DType, Graph, Tensor};

use crate::recorded::{Recorded, assert_matches_pytorch};
use crate::support::{assert_agrees, assert_close, given, launches, noise, refused, run_once};

macro_rules! einsum {
    ($equation:literal) => {
        ($equation, |x| x[0].graph().einsum($equation, x))
    };
}

const CASES: &[Recorded] = &[
    einsum!("bhqd,bhkd->bhqk"),
    einsum!("ij,jk"),
    einsum!("bA,Ac"),
    einsum!("ii"),
    einsum!("iji->ji"),
    einsum!("i,j->ji"),
    einsum!("bi,bi->b"),
    einsum!("...ij, ...jk -> k...i"),
    einsum!("a...b,b->"),
    einsum!("ij,ij->i"),
    einsum!("bn,anm,bm->ba"),
    einsum!(",ij->j"),
    einsum!("ab,cd,bc,de,ef,fg,gh,hi,ij,ja->"),
    ("prod", |x| x[0].prod(1)),
    ("prod long", |x| x[0].prod(1)),
    ("prod all", |x| x[0].prod_all()),
    ("prod of integers", |x| x[0].prod_keepdim(0)),
    ("cumprod", |x| x[0].cumprod(1)),
    ("cumprod long", |x| x[0].cumprod(1)),
    ("cumprod of integers", |x| x[0].cumprod(1)),
    ("cummax", |x| x[0].cummax(1).0),
    ("cummax positions", |x| x[0].cummax(1).1),
    ("cummin", |x| x[0].cummin(-1).0),
    ("cummin positions", |x| x[0].cummin(0).1),
    ("logcumsumexp", |x| x[0].logcumsumexp(1)),
    ("logcumsumexp long", |x| x[0].logcumsumexp(1)),
    ("logaddexp", |x| x[0].logaddexp(x[1])),
    ("lerp", |x| x[0].lerp(x[1], x[2])),
    ("xlogy", |x| x[0].xlogy(x[1])),
    ("norm -inf", |x| x[0].norm(f64::NEG_INFINITY, [0, 2])),
    ("norm -1.5", |x| x[0].norm(-1.5, [0, 2])),
    ("norm 0", |x| x[0].norm(0.0, [0, 2])),
    ("norm 1", |x| x[0].norm(1.0, [0, 2])),
    ("norm 2", |x| x[0].norm_keepdim(2.0, 1)),
    ("norm 3", |x| x[0].norm(3.0, [0, 2])),
    ("norm inf", |x| x[0].norm(f64::INFINITY, [0, 2])),
    ("linspace", |x| x[0].graph().linspace(x[0].dtype(), -1, 2.5, 8)),
    ("lgamma", |x| x[0].lgamma()),
    ("digamma", |x| x[0].digamma()),
    ("erfinv", |x| x[0].erfinv()),
    ("erfc", |x| x[0].erfc()),
    ("asinh", |x| x[0].asinh()),
    ("acosh", |x| x[0].acosh()),
    ("atanh", |x| x[0].atanh()),
    ("selu", |x| x[0].selu()),
    ("relu6", |x| x[0].relu6()),
    ("hardsigmoid", |x| x[0].hardsigmoid()),
    ("hardswish", |x| x[0].hardswish()),
    ("softsign", |x| x[0].softsign()),
    ("tanhshrink", |x| x[0].tanhshrink()),
    ("celu", |x| x[0].celu(0.75)),
    ("hardtanh", |x| x[0].hardtanh(-1, 2.5)),
    ("hardshrink", |x| x[0].hardshrink(0.5)),
    ("softshrink", |x| x[0].softshrink(0.5)),
    ("threshold", |x| x[0].threshold(0.5, -2)),
    ("prelu", |x| x[0].prelu(x[1])),
    ("glu", |x| x[0].glu(1)),
    ("huber_loss", |x| x[0].huber_loss(x[1], 0.7)),
    ("smooth_l1_loss", |x| x[0].smooth_l1_loss(x[1], 0.7)),
    ("kl_div", |x| x[0].kl_div(x[1])),
    ("kl_div_batchmean", |x| x[0].kl_div_batchmean(x[1])),
    ("nll_loss", |x| x[0].nll_loss(x[1])),
];

#[test]
fn values_and_gradients_are_pytorchs() {
    assert_matches_pytorch("mathematics", CASES);
}

#[test]
fn limits_and_poles() {
    const INF: f64 = f64::INFINITY;
    const NAN: f64 = f64::NAN;
    type Case = (for<'g> fn(Tensor<'g>) -> Tensor<'g>, [f64; 5], [f64; 5]);
    let cases: [Case; 6] = [
        (|x| x.digamma(), [0.0, -0.0, -2.0, INF, NAN], [-INF, INF, NAN, INF, NAN]),
        (|x| x.lgamma(), [0.0, -3.0, 1.0, INF, NAN], [INF, INF, 0.0, INF, NAN]),
        (|x| x.erfinv(), [1.0, -1.0, 1.5, 0.0, NAN], [INF, -INF, NAN, 0.0, NAN]),
        (|x| x.logcumsumexp(0), [-INF, -INF, 1.0, INF, 2.0], [-INF, -INF, 1.0, INF, INF]),
        (|x| x.logaddexp(x.flip(0)), [-INF, INF, -INF, INF, 3.0], [3.0, INF, -INF, INF, 3.0]),
        (|x| x.cumprod(0), [2.0, -INF, 3.0, 0.0, 1.0], [2.0, -INF, -INF, NAN, NAN]),
    ];
    for dtype in [DType::F64, DType::F32, DType::BF16] {
        let g = Graph::new();
        for (number, (op, operand, _)) in cases.iter().enumerate() {
            g.output(number.to_string(), op(given(&g, dtype, operand, &[5])).cast(DType::F64));
        }
        let run = run_once(&g);
        for (number, (.., want)) in cases.iter().enumerate() {
            assert_close(&format!("case {number} in {dtype}"), &run.vec(&number.to_string()).unwrap(), want, 0.0);
        }
    }
}

#[test]
fn a_product_has_second_derivatives_at_zeros() {
    let g = Graph::new();
    let x = given(&g, DType::F64, &[2.0, 0.0, 3.0, 0.0], &[4]);
    // The sum is a + ab + abc + abcd, and its slope in b is a + ac + acd.
    g.output("second", x.cumprod(0).sum_all().grad(x).select(0, 1).grad(x));
    assert_eq!(run_once(&g).vec::<f64>("second").unwrap(), [4.0, 0.0, 2.0, 6.0]);
}

/// A GPU gives a thread to each short or strided lane, and a block to each long one.
#[test]
fn every_form_of_scan_agrees_with_the_reference() {
    let text = "rfn 1
        %x: f32[3, 700] = state mean=1.0 std=0.1
        %y: f32[3, 700] = state std=1.0
        %i: i64[3, 700] = cast %y
        %odd = add %i, 7";
    for (dtype, axis) in [("f32", 0), ("f32", 1), ("f64", 1)] {
        let text = text.replace("f32", dtype);
        let ops = ["cumprod %x", "cummax %y", "linear_recurrence %y, %x", "cumprod %odd", "cummax %i"].iter().zip(0..);
        let ops = ops.map(|(op, n)| format!("%r{n} = {op} axis={axis}\noutput \"{n}\" = %r{n}\n"));
        assert_agrees(
            &format!("{dtype} on axis {axis}"),
            &Graph::parse(&format!("{text}\n{}end", String::from_iter(ops))).unwrap(),
        );
    }
}

#[test]
fn einsum_contracts_in_the_cheapest_order() {
    let g = Graph::new();
    let operands =
        [("a", [300, 4]), ("b", [4, 300]), ("c", [300, 8])].map(|(name, shape)| noise(&g, name, DType::F32, &shape));
    g.output("y", g.einsum("ij,jk,kl->il", &operands));
    let titles = launches(&g);
    assert!(
        titles[0].starts_with("matmul f32 4 x 300 x 8") && titles[1].starts_with("matmul f32 300 x 4 x 8"),
        "{titles:?}"
    );
}

#[test]
fn a_wrong_equation_says_what_is_wrong() {
    let cases = [
        ("ij", "1 terms stand for 2 operands"),
        ("ijk,jk", "\"ijk\" stands for an operand of 2 axes"),
        ("i?,jk", "'?' is not a letter"),
        ("é,jk", "'é' is not a letter"),
        ("...i...,jk", "'.' is not a letter"),
        ("ij,jk->ii", "a letter twice"),
        ("ij,jk->z", "no operand has"),
        ("ij,ik", "size 2 for `i`"),
        ("ii,jk", "size 2 for `i`"),
    ];
    for (equation, words) in cases {
        let g = Graph::new();
        _ = g.einsum(equation, &[g.input("a", DType::F32, [2, 3]), g.input("b", DType::F32, [3, 4])]);
        refused(g.check(), words);
    }
}
