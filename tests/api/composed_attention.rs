//! Attention that is spelled out in matmuls and a softmax: fused by the compiler, beside the same ops left as they are.

use refrain::inspect::{Dump, Format, Stage};
use refrain::{DType, Graph, Mode, Precision, Target, Tensor};

use crate::support::{assert_agrees, assert_close, launches, noise, run_once};

const QUERIES: usize = 70;
const KEYS: usize = 83;

/// From the queries and the keys to the softmax's operand.
type Spelling = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;

fn later_keys(g: &Graph) -> Tensor<'_> {
    g.arange(KEYS).gt(g.arange(QUERIES).unsqueeze(1))
}

/// The first key is always padding, so the first query of a causal model sees none.
fn padding(g: &Graph) -> Tensor<'_> {
    noise(g, "padding", DType::F32, &[2, 1, 1, KEYS]).lt(-1) | g.arange(KEYS).eq(0)
}

fn bias(q: Tensor<'_>) -> Tensor<'_> {
    noise(q.graph(), "bias", q.dtype(), &[3, QUERIES, KEYS])
}

fn temperature(q: Tensor<'_>) -> Tensor<'_> {
    noise(q.graph(), "temperature", q.dtype(), &[1]).abs() + 4
}

/// Each with the words that end the titles of its launches.
const SPELLINGS: [(Spelling, &str); 16] = [
    (|q, k| q.matmul(k.t()) / 4, "83"),
    (|q, k| (q * 0.25).matmul(k.t()), "83"),
    (|q, k| (q * 0.5).matmul(k.t() * 0.5), "83"),
    (|q, k| q.matmul(k.t()) / temperature(q), "83"),
    (|q, k| (q.matmul(k.t()) + bias(q)) * 0.25, "83, mask"),
    (|q, k| q.matmul(k.t()) * -temperature(q).reciprocal() - bias(q), "83, mask"),
    (|q, k| q.matmul(k.t()) / 4 - later_keys(q.graph()).cast(q.dtype()) * 1e9, "83, causal"),
    (|q, k| q.matmul(k.t()).masked_fill(later_keys(q.graph()), f64::NEG_INFINITY) / 4, "83, causal"),
    (|q, k| (q.matmul(k.t()) / 4).masked_fill(later_keys(q.graph()), -1e9), "83, causal"),
    (|q, k| (q.matmul(k.t()) / 4 + 0).masked_fill(later_keys(q.graph()), -1e9), "83, causal"),
    (
        |q, k| q.matmul(k.t()) / 4 + q.graph().full(DType::F32, [QUERIES, KEYS], -1e30).triu(1).cast(q.dtype()),
        "83, causal",
    ),
    (
        |q, k| (q.matmul(k.t()) / 4).masked_fill(later_keys(q.graph()) | padding(q.graph()), f64::NEG_INFINITY),
        "causal, mask",
    ),
    (
        |q, k| (q.matmul(k.t()) / 4).masked_fill(later_keys(q.graph()), -1e9).masked_fill(padding(q.graph()), -1e9),
        "83, mask",
    ),
    (|q, k| (q.matmul(k.t()) / 4 + bias(q)).masked_fill(padding(q.graph()), f64::NEG_INFINITY), "83, mask"),
    (|q, k| (q.matmul(k.t()) / 4).masked_fill(q.graph().ones(DType::Bool, [QUERIES, KEYS]).triu(2), -1e9), "83, mask"),
    (
        |q, k| {
            let window = q.graph().ones(DType::Bool, [QUERIES, KEYS]).tril(0).triu(-9);
            window.if_else(q.matmul(k.t()) / 4, f64::NEG_INFINITY)
        },
        "causal, mask",
    ),
];

fn operands(g: &Graph, dtype: DType) -> [Tensor<'_>; 3] {
    [("q", QUERIES, 16), ("k", KEYS, 16), ("v", KEYS, 24)]
        .map(|(name, positions, size)| noise(g, name, dtype, &[2, positions, 3, size]).transpose(1, 2))
}

fn output_with_gradients<'g>(mixed: Tensor<'g>, operands: &[Tensor<'g>]) {
    let g = mixed.graph();
    let loss = (mixed * noise(g, "above", DType::F32, &mixed.shape()).cast(mixed.dtype())).sum_all();
    let results = operands.iter().map(|&x| loss.grad(x)).chain([mixed]);
    g.output("all", g.concat(&Vec::from_iter(results.map(|x| x.flatten(0).cast(DType::F64))), 0));
}

/// An output of the scores keeps the ops as they are.
fn attention(spelling: Spelling, dtype: DType, precision: Precision, keeps_scores: bool) -> Graph {
    let g = Graph::new();
    let all @ [q, k, v] = operands(&g, dtype);
    let scores = g.with_precision(precision, || spelling(q, k));
    if keeps_scores {
        g.output("scores", scores);
    }
    output_with_gradients(g.with_precision(precision, || scores.softmax(-1).matmul(v)), &all);
    g
}

/// What the `attention` pass says of the graph.
fn verdict(g: &Graph, target: Target) -> String {
    let report = Dump::new(Stage::Simplified).target(target).format(Format::Json).render(g).unwrap();
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    let first = report["rules"].as_array().unwrap().iter().find(|rule| rule["pass"] == "attention");
    first.unwrap()["rule"].as_str().unwrap().to_owned()
}

fn results(g: &Graph) -> Vec<f64> {
    run_once(g).vec("all").unwrap()
}

#[test]
fn each_spelling_is_fused_and_keeps_its_values() {
    for (number, (spelling, flags)) in SPELLINGS.into_iter().enumerate() {
        let what = format!("spelling {number}");
        let [fused, kept] = [false, true].map(|keeps| attention(spelling, DType::F64, Precision::Strict, keeps));
        assert_eq!(verdict(&fused, Target::Cpu), "fuse-attention", "{what}");
        assert_eq!(verdict(&kept, Target::Cpu), "not fused: scores have another use", "{what}");
        assert_close(&what, &results(&fused), &results(&kept), 1e-12);

        let [fused, kept] = [(Precision::Bf16, false), (Precision::Strict, true)]
            .map(|(precision, keeps)| attention(spelling, DType::F32, precision, keeps));
        let titles = launches(&fused);
        assert_eq!(titles.iter().filter(|title| title.ends_with(flags)).count(), 2, "{what}: {titles:?}");
        assert!(!titles.iter().any(|title| title.contains("matmul")), "{what}: {titles:?}");
        assert_agrees(&what, &fused);
        // The operands are rounded to 8 bits.
        assert_close(&what, &results(&fused), &results(&kept), 0.05);
    }
}

#[test]
fn each_way_from_the_scores_to_the_output_is_fused_and_keeps_its_values() {
    type Mixing = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;
    fn cleared(scores: Tensor<'_>, fill: f64) -> Tensor<'_> {
        let hidden = later_keys(scores.graph()) | padding(scores.graph());
        scores.masked_fill(hidden, fill).softmax(-1).masked_fill(hidden, 0)
    }
    let ways: [Mixing; 5] = [
        |scores, v| v.t().matmul(scores.softmax(-1).t()),
        |scores, v| cleared(scores, -1e9).matmul(v),
        |scores, v| cleared(scores, f64::NEG_INFINITY).matmul(v),
        |scores, v| v.t().matmul(cleared(scores, -1e9).dropout(0.3).t()),
        |scores, v| {
            let exponentials = (scores - scores.amax_keepdim(-1).detach()).exp();
            (exponentials / exponentials.sum_keepdim(-1)).matmul(v)
        },
    ];
    for (number, mix) in ways.into_iter().enumerate() {
        let what = format!("way {number}");
        let record = |dtype, keeps_scores: bool| {
            let g = Graph::new();
            let all @ [q, k, v] = operands(&g, dtype);
            let scores = q.matmul(k.t()) / 4;
            if keeps_scores {
                g.output("scores", scores);
            }
            output_with_gradients(g.with_mode(Mode::Train, || mix(scores, v)), &all);
            g
        };
        let [fused, kept] = [false, true].map(|keeps| record(DType::F64, keeps));
        assert_eq!(verdict(&fused, Target::Cpu), "fuse-attention", "{what}");
        assert_close(&what, &results(&fused), &results(&kept), 1e-12);
        assert_agrees(&what, &record(DType::BF16, false));
    }
}

#[test]
fn a_gradient_may_be_the_query_of_other_attention() {
    let record = |keeps_scores: bool| {
        let g = Graph::new();
        let [q, k, v] = operands(&g, DType::F64);
        let mix = |q| {
            let scores = Tensor::matmul(q, k.t());
            (scores, scores.softmax(-1).matmul(v))
        };
        let (scores, mixed) = mix(mix(q * 0.5).1.square().sum_all().grad(q));
        if keeps_scores {
            g.output("scores", scores);
        }
        g.output("all", mixed);
        g
    };
    assert_close("attention of a gradient", &results(&record(false)), &results(&record(true)), 1e-12);
}

#[test]
fn a_tensor_scale_stays_on_the_scores_in_f16() {
    for (dtype, said) in [(DType::BF16, "fuse-attention"), (DType::F16, "not fused: an op is no scale, bias or mask")] {
        let g = attention(|q, k| q.matmul(k.t()) * temperature(q), dtype, Precision::Strict, false);
        assert_eq!(verdict(&g, Target::Sm(90)), said);
    }
}

#[test]
fn a_recomputed_block_is_fused_too_and_keeps_its_bits() {
    let record = |recomputes: bool, trained: usize| {
        let g = Graph::new();
        let packed = noise(&g, "qkv", DType::F32, &[3, 2, 3, KEYS, 16]);
        let [q, k, v] = [0, 1, 2].map(|part| {
            let x = packed.select(0, part as i64);
            if part < trained { x } else { x.detach() }
        });
        let block = || g.with_precision(Precision::Bf16, || (q.matmul(k.t()) / 4).softmax(-1).matmul(v));
        output_with_gradients(if recomputes { g.recompute(block) } else { block() }, &[packed]);
        g
    };
    for trained in 1..=3 {
        assert_eq!(results(&record(true, trained)), results(&record(false, trained)));
        assert!(!launches(&record(true, trained)).iter().any(|title| title.contains("matmul")));
    }
}

#[test]
fn dropout_is_fused_and_drops_the_same_weights() {
    for recomputes in [false, true] {
        let record = |dtype, keeps_scores: bool| {
            let g = Graph::new();
            let all @ [q, k, v] = operands(&g, dtype);
            let block = || {
                let scores = q.matmul(k.t()) / 4;
                if keeps_scores {
                    g.output("scores", scores);
                }
                g.with_mode(Mode::Train, || scores.softmax(-1).dropout(0.3)).matmul(v)
            };
            output_with_gradients(if recomputes { g.recompute(block) } else { block() }, &all);
            g
        };
        let [fused, kept] = [false, true].map(|keeps| record(DType::F64, keeps));
        assert_eq!(verdict(&fused, Target::Cpu), "fuse-attention");
        assert_close("dropout", &results(&fused), &results(&kept), 1e-12);
        assert_agrees("unfused", &kept);
        let rounded = record(DType::BF16, false);
        assert_eq!(verdict(&rounded, Target::Sm(90)), "fuse-attention");
        assert_agrees("fused", &rounded);
    }
}

#[test]
fn a_trained_bias_gets_its_gradient_without_stored_scores() {
    for shape in [&[3, QUERIES, KEYS][..], &[QUERIES, KEYS], &[2, 1, QUERIES, KEYS]] {
        let record = |dtype, keeps_scores: bool| {
            let g = Graph::new();
            let [q, k, v] = operands(&g, dtype);
            let bias = noise(&g, "bias", dtype, shape);
            let scores = ((q.matmul(k.t()) + bias) / 4).masked_fill(later_keys(&g), f64::NEG_INFINITY);
            if keeps_scores {
                g.output("scores", scores);
            }
            output_with_gradients(scores.softmax(-1).matmul(v), &[q, k, v, bias]);
            g
        };
        let [fused, kept] = [false, true].map(|keeps| record(DType::F64, keeps));
        assert_eq!(verdict(&fused, Target::Cpu), "fuse-attention", "{shape:?}");
        assert_close(&format!("{shape:?}"), &results(&fused), &results(&kept), 1e-12);
        assert_agrees(&format!("{shape:?}"), &record(DType::BF16, false));
    }
}

#[test]
fn a_mask_may_split_the_batch_into_windows() {
    let record = |keeps_scores: bool| {
        let g = Graph::new();
        let [q, k, v] = ["q", "k", "v"].map(|name| noise(&g, name, DType::F64, &[8, 3, 9, 4]));
        let bias = noise(&g, "bias", DType::F64, &[3, 9, 9]);
        let windows = (q.matmul(k.t()) + bias).reshape([2, 4, 3, 9, 9]) + noise(&g, "mask", DType::F64, &[4, 1, 9, 9]);
        if keeps_scores {
            g.output("scores", windows);
        }
        output_with_gradients(windows.reshape([8, 3, 9, 9]).softmax(-1).matmul(v), &[q, k, v, bias]);
        g
    };
    assert_eq!(verdict(&record(false), Target::Cpu), "fuse-attention");
    assert_close("windows", &results(&record(false)), &results(&record(true)), 1e-12);
}

#[test]
fn repeated_key_heads_are_read_in_place() {
    for (is_composed, repeats_neighbours) in [(true, true), (false, true), (true, false)] {
        let record = |keeps_scores: bool| {
            let g = Graph::new();
            let q = noise(&g, "q", DType::F64, &[2, QUERIES, 6, 16]).transpose(1, 2);
            let [k, v] = ["k", "v"].map(|name| noise(&g, name, DType::F64, &[2, KEYS, 2, 16]));
            let [keys, values] = [k, v].map(|x| {
                let (axis, shape) =
                    if repeats_neighbours { (2, [2, 2, 3, KEYS, 16]) } else { (1, [2, 3, 2, KEYS, 16]) };
                x.transpose(1, 2).unsqueeze(axis).broadcast_to(shape).reshape([2, 6, KEYS, 16])
            });
            let scores = q.matmul(keys.t()) / 4;
            if keeps_scores {
                g.output("scores", scores);
            }
            let mixed = match is_composed || keeps_scores {
                true => scores.softmax(-1).matmul(values),
                false => refrain::nn::Attention::new().apply(q, keys, values),
            };
            output_with_gradients(mixed, &[q, k, v]);
            g
        };
        let listing = Dump::new(Stage::Simplified).target(Target::Cpu).render(&record(false)).unwrap();
        for rule in ["repeated-heads", "sum-of-repeats"] {
            assert_eq!(listing.contains(rule), repeats_neighbours, "{rule}: {listing}");
        }
        assert_close("repeats", &results(&record(false)), &results(&record(true)), 1e-12);
    }
}

#[test]
fn the_dump_says_why_attention_is_not_fused() {
    type Weights = for<'g> fn(Tensor<'g>) -> Tensor<'g>;
    let cases: [(Weights, &str); 8] = [
        (|scores| scores.softmax(-2), "the weights are no softmax of the rows"),
        (|scores| ((scores + bias(scores)) / temperature(scores)).softmax(-1), "an op is no scale, bias or mask"),
        (|scores| scores.tanh().softmax(-1), "an op is no scale, bias or mask"),
        (|scores| scores.masked_fill(later_keys(scores.graph()), -3).softmax(-1), "an op is no scale, bias or mask"),
        (|scores| scores.softmax(-1).dropout(0.001), "the dropout is not attention's"),
        (|scores| scores.softmax(-1).square(), "scores have another use"),
        (|scores| scores.with_grad([scores], |above, _, _| [above * 2]).softmax(-1), "the gradient is not attention's"),
        (|scores| scores.softmax(-1), "matmuls are faster"),
    ];
    for (weights, reason) in cases {
        let g = Graph::new();
        let all @ [q, k, v] = operands(&g, DType::F64);
        output_with_gradients(g.with_mode(Mode::Train, || weights(q.matmul(k.t())).matmul(v)), &all);
        assert_eq!(verdict(&g, Target::Sm(86)), format!("not fused: {reason}"));
    }
}

#[test]
fn a_causal_mask_of_the_fused_op_is_dropped() {
    let g = Graph::new();
    let [q, k, v] = operands(&g, DType::F32);
    let visible = Vec::from_iter((0..QUERIES * KEYS).map(|at| at % KEYS <= at / KEYS));
    let attention = refrain::nn::Attention::new();
    g.output(
        "all",
        attention.mask(g.constant(&visible, [QUERIES, KEYS])).apply(q, k, v) - attention.causal().apply(q, k, v),
    );
    assert_eq!(launches(&g).iter().filter(|title| title.starts_with("attention")).count(), 1);
    assert!(run_once(&g).vec::<f32>("all").unwrap().iter().all(|&difference| difference == 0.0));
}

#[test]
fn random_ranks_and_masks_keep_their_values() {
    for seed in 0..80 {
        let record = |keeps_scores: bool| {
            let mut random = fastrand::Rng::with_seed(seed);
            let g = Graph::new();
            let leading = Vec::from_iter((0..random.usize(1..4)).map(|_| random.usize(1..4)));
            let [queries, keys, size] = [1, 2, 1].map(|least| random.usize(least..7));
            let sizes = |sides: [usize; 2]| [&leading[..], &sides].concat();
            let all @ [q, k, v] = [("q", [queries, size]), ("k", [size, keys]), ("v", [keys, 3])]
                .map(|(name, sides)| noise(&g, name, DType::F64, &sizes(sides)));
            let fill = [f64::NEG_INFINITY, -1e12][random.usize(..2)];
            let mut scores = q.matmul(k);
            let mut cleared = None;
            for number in 0..random.usize(..4) {
                let shape = Vec::from_iter(sizes([queries, keys]).into_iter().map(|size| [1, size][random.usize(..2)]));
                let other = noise(&g, &format!("other {number}"), DType::F64, &shape);
                scores = match random.usize(..8) {
                    0 => scores * 0.5,
                    1 => other + scores,
                    2 => other.gt(0).if_else(scores, fill),
                    3 => scores.masked_fill(other.gt(0), fill),
                    4 => scores - other,
                    5 => scores * (other.abs() + 0.5),
                    6 => scores.masked_fill(*cleared.insert(other.gt(0)), fill),
                    _ => scores.masked_fill(g.ones(DType::Bool, [queries, keys]).triu(random.i64(-1..3)), fill),
                };
            }
            if keeps_scores {
                g.output("scores", scores);
            }
            let weights = scores.softmax(-1);
            let weights = cleared.map_or(weights, |hidden| weights.masked_fill(hidden, 0));
            output_with_gradients(if random.bool() { weights.matmul(v) } else { v.t().matmul(weights.t()) }, &all);
            results(&g)
        };
        assert_close(&format!("seed {seed}"), &record(false), &record(true), 1e-12);
    }
}
