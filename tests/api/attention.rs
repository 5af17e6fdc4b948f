//! Fused attention: against its composition, against the reference, and its plans.

use refrain::nn::{Attention, Layer, Linear};
use refrain::{DType, Error, Graph, Mode, Precision, Target, Tensor};

use crate::support::{assert_agrees, assert_close, launches, noise, run_once, workspace};

#[derive(Clone, Copy, Debug)]
enum Mask {
    None,
    Padding,
    Additive,
}

/// Batch, heads, heads of the keys, queries, keys, the size of a key and that of a value.
type Sizes = [usize; 7];

const CASES: [(Sizes, bool, Mask); 6] = [
    ([2, 4, 2, 70, 70, 16, 16], true, Mask::None),
    ([1, 2, 2, 131, 200, 64, 64], false, Mask::Padding),
    ([2, 3, 1, 150, 33, 40, 24], true, Mask::Additive),
    ([1, 1, 1, 140, 140, 128, 128], true, Mask::Padding),
    ([3, 2, 2, 1, 257, 32, 32], false, Mask::Additive),
    ([1, 2, 1, 9, 5, 3, 7], false, Mask::None),
];

fn operands(g: &Graph, dtype: DType, sizes: Sizes, mask: Mask) -> ([Tensor<'_>; 3], Option<Tensor<'_>>) {
    let [batch, heads, shared, queries, keys, size, value_size] = sizes;
    let q = noise(g, "q", dtype, &[batch, heads, queries, size]);
    let k = noise(g, "k", dtype, &[batch, keys, shared, size]).transpose(1, 2);
    let v = noise(g, "v", dtype, &[batch, shared, keys, value_size + 3]).slice(-1, 3..);
    let mask = match mask {
        Mask::None => None,
        // The first key is hidden, so a causal first query sees none.
        Mask::Padding => Some(noise(g, "mask", DType::F32, &[batch, 1, 1, keys]).gt(-1) & g.arange(keys).gt(0)),
        Mask::Additive => Some(noise(g, "mask", dtype, &[heads, queries, keys])),
    };
    ([q, k, v], mask)
}

fn fused<'g>(causal: bool, mask: Option<Tensor<'g>>) -> Attention<'g> {
    let attention = if causal { Attention::new().causal() } else { Attention::new() };
    mask.map_or(attention, |mask| attention.mask(mask))
}

pub fn composed<'g>([q, k, v]: [Tensor<'g>; 3], causal: bool, mask: Option<Tensor<'g>>) -> Tensor<'g> {
    let g = q.graph();
    let [k, v] = [k, v].map(|x| x.index_select(1, g.arange(q.size(1)).floor_divide((q.size(1) / x.size(1)) as i64)));
    let mut scores = q.matmul(k.t()) / (q.size(-1) as f64).sqrt();
    if let Some(mask) = mask {
        scores = if mask.dtype() == DType::Bool { mask.if_else(scores, f64::NEG_INFINITY) } else { scores + mask };
    }
    let future = g.arange(k.size(2)).gt(g.arange(q.size(2)).unsqueeze(1));
    let weights = if causal { scores.masked_fill(future, f64::NEG_INFINITY) } else { scores }.softmax(-1);
    // As an output, they keep the compiler from fusing these ops too.
    g.output("weights", weights);
    weights.matmul(v)
}

/// The result, and its gradient for each operand, in one tensor.
pub fn with_gradients<'g>(mixed: Tensor<'g>, operands: &[Tensor<'g>]) -> Tensor<'g> {
    let gradients = operands.iter().map(|&x| mixed.cast(DType::F64).sin().sum_all().grad(x));
    mixed.graph().concat(&gradients.chain([mixed]).map(|x| x.flatten(0).cast(DType::F64)).collect::<Vec<_>>(), 0)
}

#[test]
fn it_equals_its_composition() {
    for (sizes, causal, mask) in CASES.into_iter().chain([([1, 2, 1, 6, 7, 130, 4], true, Mask::Padding)]) {
        let g = Graph::new();
        let (all @ [q, k, v], mask) = operands(&g, DType::F64, sizes, mask);
        let sources: Vec<_> = all.into_iter().chain(mask.filter(|mask| mask.dtype() != DType::Bool)).collect();
        g.output("got", with_gradients(fused(causal, mask).apply(q, k, v), &sources));
        g.output("want", with_gradients(composed(all, causal, mask), &sources));
        let run = run_once(&g);
        assert_close(&format!("{sizes:?}"), &run.vec("got").unwrap(), &run.vec("want").unwrap(), 1e-12);
    }
}

#[test]
fn every_precision_agrees_with_the_reference() {
    let precisions = [Precision::Bf16, Precision::F16, Precision::Tf32, Precision::Strict];
    for (turn, precision) in precisions.into_iter().enumerate() {
        // The first precision runs all cases, and the others half of them. A third of the runs have dropout.
        for (number, (sizes, causal, mask)) in
            CASES.into_iter().enumerate().filter(|(number, _)| turn == 0 || number % 2 == turn % 2)
        {
            let g = Graph::new();
            let (all @ [q, k, v], mask) = operands(&g, DType::F32, sizes, mask);
            let attention = fused(causal, mask).dropout(if number / 2 == turn % 3 { 0.3 } else { 0.0 });
            let mixed = g.with_mode(Mode::Train, || g.with_precision(precision, || attention.apply(q, k, v)));
            let sources = Vec::from_iter(all.into_iter().chain(mask.filter(|mask| mask.dtype() != DType::Bool)));
            g.output("all", with_gradients(mixed, &sources));
            assert_agrees(&format!("{sizes:?} in {precision:?}"), &g);
        }
    }
}

#[test]
fn one_launch_gives_whichever_gradients_are_asked_for() {
    for (asked, title) in [(&[0][..], "dq"), (&[1], "dk dv"), (&[0, 2], "dq dk dv")] {
        let g = Graph::new();
        let (all @ [q, k, v], _) = operands(&g, DType::BF16, [2, 4, 2, 70, 150, 16, 16], Mask::None);
        let sources = Vec::from_iter(asked.iter().map(|&operand| all[operand]));
        g.output("all", with_gradients(Attention::new().apply(q, k, v), &sources));
        let backward = Vec::from_iter(launches(&g).into_iter().filter(|launch| launch.starts_with("attention d")));
        assert_eq!(backward, [format!("attention {title} bf16 8 of 70 x 16 x 150")]);
        assert_agrees(title, &g);
    }
}

#[test]
fn the_gradient_of_a_shared_bias_is_summed_over_the_batch_as_it_is_computed() {
    let g = Graph::new();
    let (all @ [q, k, v], bias) = operands(&g, DType::F32, [96, 2, 1, 106, 104, 2, 2], Mask::Additive);
    let bias = bias.unwrap();
    let got = fused(true, Some(bias)).apply(q, k, v);
    g.output("got", got.sin().sum_all().grad(bias).cast(DType::F64));
    let scores = 96 * 2 * 106 * 104 * size_of::<f32>();
    for target in [Target::Cpu, Target::Sm(90)] {
        assert!(workspace(&g, target) < scores * 2 / 3, "{target}");
    }
    g.output("want", composed(all, true, Some(bias)).sin().sum_all().grad(bias).cast(DType::F64));
    let run = run_once(&g);
    assert_close("bias", &run.vec("got").unwrap(), &run.vec("want").unwrap(), 1e-4);
}

#[test]
fn wide_heads_are_fused_in_16_bits() {
    let cases = [
        ([1, 2, 1, 75, 70, 256, 256], true, Mask::None, Precision::Bf16),
        ([1, 1, 1, 40, 130, 200, 136], false, Mask::Padding, Precision::F16),
    ];
    for (sizes, causal, mask, precision) in cases {
        let g = Graph::new();
        let (all @ [q, k, v], mask) = operands(&g, DType::F32, sizes, mask);
        g.output("all", with_gradients(g.with_precision(precision, || fused(causal, mask).apply(q, k, v)), &all));
        assert!(!crate::support::launches(&g).iter().any(|title| title.contains("matmul")), "{sizes:?}");
        assert_agrees(&format!("{sizes:?}"), &g);
    }
}

#[test]
fn dropout_keeps_its_share_and_both_passes_drop_the_same_weights() {
    const KEYS: usize = 100;
    let g = Graph::new();
    let [q, k] = ["q", "k"].map(|name| noise(&g, name, DType::F64, &[2, 3, KEYS, 8]));
    let v = g.arange(KEYS).one_hot(KEYS).cast(DType::F64);
    let bias = noise(&g, "bias", DType::F64, &[KEYS, KEYS]);
    let attention = Attention::new().mask(bias).dropout(g.scalar("p", DType::F32));
    // With these values, the result is the weights themselves.
    let [dropped, whole] = [Mode::Train, Mode::Eval].map(|mode| g.with_mode(mode, || attention.apply(q, k, v)));
    let kept = dropped.ne(0);
    let twin = kept.if_else(composed([q, k, v.expand([2, 3, KEYS, KEYS]).detach()], false, Some(bias)) / 0.75, 0);
    let both =
        |mixed| [with_gradients(mixed, &[q, k, bias]), with_gradients(mixed.matmul(v).sin().sum_all().grad(q), &[k])];
    g.output("got", g.concat(&both(dropped), 0));
    g.output("want", g.concat(&both(twin), 0));
    g.output("kept", kept);
    g.output("sums", whole.sum(-1));

    let mut step = crate::support::engine().capture(&g).unwrap();
    step.set("p", 0.25).unwrap();
    let runs = [step.replay().unwrap(), step.replay().unwrap()];
    assert_close("dropout", &runs[0].vec("got").unwrap(), &runs[0].vec("want").unwrap(), 1e-11);
    assert_close("evaluation", &runs[0].vec("sums").unwrap(), &[1.0; 6 * KEYS], 1e-12);
    let [first, second] = runs.map(|run| run.vec::<bool>("kept").unwrap());
    let share = |hits: usize| hits as f64 / first.len() as f64;
    assert!((share(first.iter().filter(|&&kept| kept).count()) - 0.75).abs() < 0.01);
    for (apart, other) in [(0, &second), (1, &first), (8, &first), (8 * KEYS, &first), (KEYS * KEYS, &first)] {
        let pairs = first.iter().zip(other.iter().cycle().skip(apart));
        assert!((share(pairs.filter(|(a, b)| **a && **b).count()) - 0.75 * 0.75).abs() < 0.01, "{apart} apart");
    }
    step.set("p", 1.0).unwrap();
    assert!(!step.replay().unwrap().vec::<bool>("kept").unwrap().contains(&true));
}

#[test]
fn a_huge_finite_mask_over_a_whole_row_gives_even_weights() {
    for precision in [Precision::Strict, Precision::Bf16, Precision::F16] {
        let g = Graph::new();
        let [q, k, v] = ["q", "k", "v"].map(|name| noise(&g, name, DType::F32, &[32, 16]));
        let mask = g.full(DType::F32, [32, 32], f64::from(f32::MIN));
        let mixed = g.with_precision(precision, || Attention::new().mask(mask).apply(q, k, v));
        g.output("gradient", mixed.sum_all().grad(v).cast(DType::F64));
        assert_close("gradient", &run_once(&g).vec("gradient").unwrap(), &[1.0; 32 * 16], 1e-6);
    }
}

/// The weight of a single key is 1 only if the backward pass rounds each score as the forward pass did. The gradient of
/// the result is in small integers here, since a tensor core would round any other.
#[test]
fn a_single_key_has_a_weight_of_one_in_both_passes() {
    for precision in [Precision::Tf32, Precision::Bf16, Precision::F16] {
        for (queries, size, masked) in [(7, 64, true), (1, 64, false), (40, 128, false), (5, 20, true)] {
            let g = Graph::new();
            let q = 3.0 * noise(&g, "q", DType::F32, &[1, 3, queries, size]);
            let [k, v] = ["k", "v"].map(|name| noise(&g, name, DType::F32, &[1, 1, 1, size]));
            let mask = masked.then(|| noise(&g, "mask", DType::F32, &[queries, 1]).isfinite());
            let mixed = g.with_precision(precision, || fused(masked, mask).apply(q, k, v));
            let gradient = noise(&g, "gradient", DType::F32, &mixed.shape()).round();
            g.output("got", (mixed * gradient).sum_all().grad(v).cast(DType::F64));
            g.output("want", gradient.sum([0, 1, 2]).cast(DType::F64));
            let run = run_once(&g);
            let what = format!("{queries} queries of {size} in {precision:?}");
            assert_close(&what, &run.vec("got").unwrap(), &run.vec("want").unwrap(), 1e-5);
        }
    }
}

#[test]
fn a_packed_projection_and_its_gradient_are_not_copied() {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F32, &[2, 64, 64]);
    let y = g.with_precision(Precision::Bf16, || {
        let parts = Linear::new("qkv", 64, 192).forward(x).chunk(3, -1);
        let [q, k, v] = [0, 1, 2].map(|i| parts[i].unflatten(-1, (2, 32)).transpose(1, 2));
        Linear::new("out", 64, 64).forward(Attention::new().causal().apply(q, k, v).transpose(1, 2).flatten(2))
    });
    g.output("gradient", y.cast(DType::F32).square().sum_all().grad(x));
    let kinds: Vec<_> = launches(&g).iter().map(|title| title.split(' ').next().unwrap().to_owned()).collect();
    let wanted = ["map", "matmul", "attention", "matmul", "matmul", "row", "attention", "matmul"];
    assert_eq!(kinds, wanted);
    assert_agrees("packed", &g);
}

#[test]
fn memory_is_linear_in_the_length() {
    let record = |length: usize, precision| {
        let g = Graph::new();
        let [q, k] = ["q", "k"].map(|name| noise(&g, name, DType::F32, &[1, length, 16]));
        // Weights sum to 1, so equal values give that value, and the values' gradients sum to the length.
        let v = g.state("v", DType::F32, [1, length, 16], refrain::Init::Constant(1.0)).get();
        let mixed = g.with_precision(precision, || Attention::new().causal().apply(q, k, v)).cast(DType::F32);
        let [of_q, of_k, of_v] = [q, k, v].map(|x| mixed.sum_all().grad(x));
        let results = [mixed.amin_all(), mixed.amax_all(), of_v.mean_all(), 1.0 + (of_q + of_k).abs().mean_all()];
        g.output("results", g.stack(&results, 0).cast(DType::F64));
        g
    };
    for (precision, tolerance) in [(Precision::Strict, 1e-4), (Precision::Bf16, 1e-2)] {
        let short = record(4096, precision);
        let long = record(16_384, precision);
        for target in [Target::Cpu, Target::Sm(90)] {
            // The scores alone would take 16,384 times 65,536 bytes.
            assert!(workspace(&long, target) <= (5 * workspace(&short, target)).min(16_384 * 1024));
        }
        assert_close("results", &run_once(&long).vec("results").unwrap(), &[1.0; 4], tolerance);
    }
}

#[test]
fn mistakes_are_named() {
    let cases: [([&[usize]; 4], &str); 5] = [
        ([&[4, 8], &[5, 7], &[5, 8], &[]], "keys of size 8"),
        ([&[4, 8], &[5, 8], &[6, 8], &[]], "a value for each of the 5 keys"),
        ([&[4, 4, 8], &[3, 5, 8], &[3, 5, 8], &[]], "must divide"),
        ([&[4, 8], &[5, 8], &[5, 8], &[4]], "broadcasts to"),
        ([&[8], &[5, 8], &[5, 8], &[]], "two axes"),
    ];
    for (shapes, reason) in cases {
        let g = Graph::new();
        let [q, k, v, mask] = shapes.map(|shape| g.zeros(DType::F32, shape));
        _ = Attention::new().mask(mask).apply(q, k, v);
        let error = g.check().unwrap_err();
        assert!(matches!(error, Error::ShapeMismatch { .. }) && error.to_string().contains(reason), "{error}");
    }
}
