//! Attention over a cache in place, matmuls of one row, and sampling.

use refrain::nn::{Attention, Layer, LayerNorm, Linear, RmsNorm, Sampler};
use refrain::{DType, Error, Graph, Init, Target, Tensor};

use crate::examples::llama::Llama;
use crate::support::{assert_agrees, assert_close, engine, given, launches, noise, refused, run_once, workspace};

const MODEL: Llama = Llama {
    vocab: 23,
    width: 64,
    hidden: 96,
    layers: 2,
    heads: 4,
    key_heads: 2,
    is_tied: false,
    ..Llama::SMOLLM2_135M
};

#[test]
fn each_row_replaces_its_own_slice() {
    let g = Graph::new();
    let x = given(&g, DType::F64, &[1., 2., 3., 4., 5., 6.], &[2, 3]);
    let new = given(&g, DType::F64, &[7., 8., 9., 10.], &[2, 2]);
    let y = x.slice_scatter(new, 1, given(&g, DType::I32, &[1., 0.], &[2]));
    let loss = y.square().sum_all() / 2;
    g.output("all", g.concat(&[y, loss.grad(x), loss.grad(new)].map(|part| part.flatten(0)), 0));
    let wanted = [1., 7., 8., 9., 10., 6., 1., 0., 0., 0., 0., 6., 7., 8., 9., 10.];
    assert_eq!(run_once(&g).vec::<f64>("all").unwrap(), wanted);
    _ = x.slice_scatter(new, 1, g.arange(3));
    refused(g.check(), "one for each of 2 rows");
}

#[test]
fn attention_over_a_cache_agrees_with_the_reference() {
    // The batch, the heads, the key heads, the queries, the capacity, and the sizes of keys and values.
    let cases = [
        (DType::BF16, [1, 9, 3, 1, 1024, 64, 64]),
        (DType::BF16, [1, 1, 1, 1, 9000, 128, 128]),
        (DType::F16, [24, 8, 2, 2, 400, 32, 48]),
        (DType::F32, [3, 2, 2, 5, 70, 20, 3]),
        (DType::F64, [2, 4, 1, 16, 200, 8, 128]),
        (DType::BF16, [2, 2, 1, 3, 150, 256, 256]),
    ];
    for (number, (dtype, [batch, heads, key_heads, queries, capacity, key_size, value_size])) in
        cases.into_iter().enumerate()
    {
        let g = Graph::new();
        let starts = Vec::from_iter(
            (0..batch).map(|row| ((capacity - queries) * (batch - row - batch.min(2) / 2) / batch) as f64),
        );
        let starts = given(&g, DType::I64, &starts, &[batch]);
        let [k, v] = [("k", key_size), ("v", value_size)].map(|(name, size)| {
            let stored = |name: &str, keys| match number % 2 {
                0 => noise(&g, name, dtype, &[batch, key_heads, keys, size]),
                _ => noise(&g, name, dtype, &[batch, keys, key_heads, size]),
            };
            let cache =
                stored(name, capacity).slice_scatter(stored(&format!("new {name}"), queries), 2 - number % 2, starts);
            if number % 2 == 0 { cache } else { cache.transpose(1, 2) }
        });
        let is_earlier = g.arange(capacity).le((starts.unsqueeze(1) + g.arange(queries)).unsqueeze(2)).unsqueeze(1);
        let mask = match number % 3 {
            0 => is_earlier,
            1 => is_earlier & noise(&g, "holes", DType::F32, &[capacity]).gt(-1),
            _ => is_earlier.if_else(noise(&g, "bias", dtype, &[heads, 1, capacity]), f64::NEG_INFINITY),
        };
        g.output(
            "y",
            Attention::new().mask(mask).apply(noise(&g, "q", dtype, &[batch, heads, queries, key_size]), k, v),
        );
        let passes = launches(&g).iter().filter(|title| title.starts_with("cached_attention")).count();
        assert_eq!(passes, if capacity > 8192 { 2 } else { 1 }, "{:?}", launches(&g));
        assert_agrees(&format!("case {number}"), &g);
    }
}

#[test]
fn rows_at_their_own_positions_give_the_logits_of_a_whole_pass_with_no_copy() {
    const CAPACITY: usize = 4096;
    let engine = engine();
    let tokens = [[3_i64, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1, 8, 2, 8, 1, 8]];
    let whole = Graph::new();
    whole.output("logits", MODEL.logits(whole.constant(tokens.as_flattened(), [2, 8])).cast(DType::F64));
    let wanted = engine.capture(&whole).unwrap().replay().unwrap().vec::<f64>("logits").unwrap();
    let [mut prefill, mut decode] = [3, 1].map(|count| {
        let g = Graph::new();
        let logits =
            MODEL.continued(g.input("tokens", DType::I64, [2, count]), g.input("filled", DType::I64, [2]), CAPACITY);
        g.output("logits", logits.select(1, -1).cast(DType::F64));
        for target in [Target::Cpu, Target::Sm(80), Target::Sm(90)] {
            assert!(workspace(&g, target) < 2 * 2 * CAPACITY * 16 * 4, "a cache is copied for {target}");
        }
        engine.capture(&g).unwrap()
    });
    prefill
        .feed("tokens", &[&tokens[0][..3], &tokens[1][..3]].concat())
        .and_then(|()| prefill.feed("filled", &[0_i64; 2]))
        .unwrap();
    prefill.replay().unwrap();
    let mut next = |filled: [usize; 2]| {
        decode.feed("tokens", &[0, 1].map(|row| tokens[row][filled[row] % 8]))?;
        decode.feed("filled", &filled.map(|count| count as i64))?;
        decode.replay()?.vec::<f64>("logits")
    };
    for filled in [[3, 1], [4, 2], [5, 3], [6, 4]] {
        // A position past the capacity leaves the other row's cache as it was too.
        assert!(matches!(next([0, CAPACITY]), Err(Error::IndexOutOfRange { .. })));
        let rows = [0, 1].map(|row| &wanted[(8 * row + filled[row]) * MODEL.vocab..][..MODEL.vocab]);
        assert_close(&format!("{filled:?}"), &next(filled).unwrap(), &rows.concat(), 1e-5);
    }
}

#[test]
fn a_loop_on_the_device_generates_the_greedy_tokens() {
    let g = Graph::new();
    let first = (g.zeros(DType::I64, [1]), g.full(DType::I64, [1, 9], 5));
    let (_, tokens) = g.while_loop(
        8,
        first,
        |(filled, _)| filled.lt(8),
        |(filled, tokens)| {
            let logits = MODEL.continued(tokens.index_select(1, filled), filled, 300);
            (filled + 1, tokens.slice_scatter(Sampler::new().temperature(0).sample(logits), 1, filled + 1))
        },
    );
    g.output("tokens", tokens);
    let engine = engine();
    let tokens = engine.capture(&g).unwrap().replay().unwrap().vec::<i64>("tokens").unwrap();
    let whole = Graph::new();
    whole.output("next", MODEL.logits(whole.constant(&tokens[..8], [1, 8])).argmax(-1));
    assert_eq!(engine.capture(&whole).unwrap().replay().unwrap().vec::<i64>("next").unwrap(), tokens[1..]);
}

#[test]
fn a_matmul_of_one_row_takes_its_norm_and_its_siblings() {
    for (dtype, width, is_rms) in
        [(DType::BF16, 576, true), (DType::F32, 576, true), (DType::F32, 101, false), (DType::F16, 64, false)]
    {
        let g = Graph::new();
        let x = noise(&g, "x", dtype, &[1, 1, width]);
        let norm: &dyn Layer = if is_rms {
            &RmsNorm::new("norm", width).dtype(dtype)
        } else {
            &LayerNorm::new("norm", width).dtype(dtype)
        };
        let normed = norm.forward(x);
        let [gate, up] = ["gate", "up"].map(|name| Linear::new(name, width, 200).dtype(dtype).forward(normed));
        g.output("y", x + Linear::new("down", 200, width).dtype(dtype).forward(gate.silu() * up));
        assert_eq!(launches(&g), [format!("row 200 x {width}"), format!("row {width} x 200")]);
        assert_agrees(&format!("{dtype}"), &g);
    }
}

/// How often each token is drawn, among 20,000.
fn frequencies(logits: &[f64], sampler: impl Fn(&Graph) -> Sampler<'_>) -> Vec<f64> {
    let g = Graph::new();
    let rows = given(&g, DType::F32, logits, &[logits.len()]).expand([20_000, logits.len()]);
    g.output("shares", sampler(&g).sample(rows).one_hot(logits.len()).cast(DType::F64).mean(0));
    run_once(&g).vec("shares").unwrap()
}

#[test]
fn tokens_are_drawn_by_their_probabilities_within_the_cut() {
    let logits = [0.1, 0.4, 0.0, 0.3, 0.15, 0.05].map(f64::ln);
    let check = |got: Vec<f64>, weights: [f64; 6]| {
        let total: f64 = weights.iter().sum();
        let is_near =
            |(got, weight): (&f64, f64)| (got - weight / total).abs() < 0.015 && (*got == 0.0) == (weight == 0.0);
        assert!(got.iter().zip(weights).all(is_near), "{got:?}, {weights:?}");
    };
    check(frequencies(&logits, |_| Sampler::new()), [0.1, 0.4, 0.0, 0.3, 0.15, 0.05]);
    check(frequencies(&logits, |_| Sampler::new().top_k(3)), [0.0, 0.4, 0.0, 0.3, 0.15, 0.0]);
    check(frequencies(&logits, |_| Sampler::new().top_p(0.69)), [0.0, 0.4, 0.0, 0.3, 0.0, 0.0]);
    check(frequencies(&logits, |_| Sampler::new().top_p(0.71)), [0.0, 0.4, 0.0, 0.3, 0.15, 0.0]);
    check(frequencies(&logits, |_| Sampler::new().top_k(3).top_p(0.8)), [0.0, 0.4, 0.0, 0.3, 0.0, 0.0]);
    check(frequencies(&logits, |_| Sampler::new().top_p(1)), [0.1, 0.4, 0.0, 0.3, 0.15, 0.05]);
    check(frequencies(&logits, |_| Sampler::new().temperature(0.5).top_p(0.9)), [0.0, 16.0, 0.0, 9.0, 2.25, 0.0]);
    for greedy in [
        frequencies(&logits, |_| Sampler::new().top_p(0)),
        frequencies(&logits, |_| Sampler::new().temperature(0).top_p(0.9)),
    ] {
        check(greedy, [0.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    }
}

#[test]
fn top_p_keeps_what_a_sort_would_and_sorts_nothing() {
    fn drawn<'g>(logits: Tensor<'g>, p: Tensor<'g>) -> Tensor<'g> {
        Sampler::new().top_p(p).sample(logits)
    }
    let g = Graph::new();
    let logits = noise(&g, "logits", DType::F32, &[40, 3000]) * 3;
    let p = (g.arange(40).cast(DType::F32) / 40).unsqueeze(1);
    let tokens = drawn(logits, p).unsqueeze(1);
    let above = logits.gt(logits.gather(1, tokens)).if_else(logits.softmax(1), 0).sum_keepdim(1);
    g.output("hold", above.le(p + 1e-5).all_all());
    assert!(!launches(&g).iter().any(|title| title.contains("sort")));
    assert!(run_once(&g).item::<bool>("hold").unwrap());
}

#[test]
fn logits_and_settings_that_mean_nothing_are_refused() {
    let draw = |logits: [f64; 2], temperature: f64| {
        let g = Graph::new();
        let count = g.state("count", DType::I64, [], Init::Zeros);
        count.set(Sampler::new().temperature(temperature).sample(given(&g, DType::F32, &logits, &[2])));
        engine().capture(&g)?.replay()?.wait()
    };
    refused(draw([f64::NAN, 0.0], 1.0), "no NaN");
    refused(draw([f64::NEG_INFINITY; 2], 1.0), "finite maximum");
    refused(draw([0.0; 2], -1.0), "at least 0");
    let g = Graph::new();
    _ = Sampler::new().top_k(0).sample(g.zeros(DType::F32, [4]));
    refused(g.check(), "no token to draw");
}
