//! Grouped matmuls, and the mixture of experts on them.

use refrain::nn::MixtureOfExperts;
use refrain::{DType, Error, Graph, Init, Precision, Tensor};

use crate::attention::with_gradients;
use crate::support::{assert_agrees, assert_close, engine, given, launches, noise, refused, run_once};

fn ends<'g>(g: &'g Graph, ends: &[usize]) -> Tensor<'g> {
    given(g, DType::I32, &Vec::from_iter(ends.iter().map(|&end| end as f64)), &[ends.len()])
}

#[test]
fn it_equals_a_matmul_for_each_group_to_the_second_derivative() {
    for (bounds, is_transposed) in [([3, 3, 80, 150], false), ([0, 64, 65, 140], true), ([0; 4], false)] {
        let g = Graph::new();
        let x = noise(&g, "x", DType::F64, &[150, 21]);
        let stored = noise(&g, "weights", DType::F64, &if is_transposed { [4, 70, 21] } else { [4, 21, 70] });
        let weights = if is_transposed { stored.t() } else { stored };
        let starts = [0].into_iter().chain(bounds);
        let each = starts
            .zip(bounds)
            .zip(0..)
            .map(|((start, end), group)| x.slice(0, start..end).matmul(weights.select(0, group)));
        let looped = g.concat(&Vec::from_iter(each), 0).pad(0, 0, 150 - bounds[3], 0);
        for (name, y) in [("got", x.grouped_matmul(weights, ends(&g, &bounds))), ("want", looped)] {
            let first = with_gradients(y.sin(), &[x, stored]);
            let second = [x, stored].map(|leaf| first.square().sum_all().grad(leaf).flatten(0));
            g.output(name, g.concat(&[first, second[0], second[1]], 0));
        }
        let run = run_once(&g);
        assert_close(&format!("{bounds:?}"), &run.vec("got").unwrap(), &run.vec("want").unwrap(), 1e-9);
    }
}

#[test]
fn it_agrees_with_the_reference_in_each_type_and_layout() {
    let cases: [(_, _, &[usize], _); 6] = [
        (DType::BF16, [400, 72, 200], &[130, 130, 131, 387], true),
        (DType::BF16, [384, 136, 128], &[128, 192, 384], false),
        (DType::F16, [300, 8, 24], &[0, 0, 0, 5, 170], false),
        (DType::BF16, [3, 64, 392], &[2], true),
        (DType::BF16, [100, 13, 7], &[40, 99], true),
        (DType::F32, [200, 40, 72], &[1, 64, 190], false),
    ];
    for (dtype, [rows, k, n], bounds, is_transposed) in cases {
        let g = Graph::new();
        let x = noise(&g, "x", dtype, &[rows, k]);
        let stored =
            noise(&g, "weights", dtype, &if is_transposed { [bounds.len(), n, k] } else { [bounds.len(), k, n] });
        let y = x.grouped_matmul(if is_transposed { stored.t() } else { stored }, ends(&g, bounds));
        g.output("all", with_gradients((y / 8).silu(), &[x, stored]));
        let persistent =
            launches(&g).iter().filter(|title| title.starts_with("grouped") && title.contains("persistent")).count();
        assert_eq!(persistent, if dtype.size() == 2 && k % 8 == 0 { 3 } else { 0 }, "{:?}", launches(&g));
        assert_agrees(&format!("{dtype} {bounds:?}"), &g);
    }
}

#[test]
fn what_is_not_finite_in_one_group_reaches_no_other() {
    let g = Graph::new();
    let [x, above] = ["x", "above"]
        .map(|name| g.arange(200).unsqueeze(1).lt(70).if_else(noise(&g, name, DType::BF16, &[200, 72]), f64::NAN));
    let weights = noise(&g, "weights", DType::BF16, &[2, 72, 72]);
    let weights = g.arange(2).reshape([2, 1, 1]).eq(0).if_else(weights, f64::INFINITY);
    let y = x.grouped_matmul(weights, ends(&g, &[70, 150]));
    let gradient = (y * above).sum_all().grad(weights);
    let checks = [y.slice(0, ..70).isfinite(), y.slice(0, 150..).eq(0), gradient.select(0, 0).isfinite()];
    g.output("hold", g.stack(&checks.map(|check| check.all_all()), 0));
    assert_eq!(run_once(&g).vec::<bool>("hold").unwrap(), [true; 3]);
}

#[test]
fn one_graph_serves_any_groups_and_refuses_those_past_its_capacity() {
    let g = Graph::new();
    let weights =
        (g.arange(3) + 1).cast(DType::BF16).reshape([3, 1, 1]).expand([3, 8, 8]) + given(&g, DType::BF16, &[0.0], &[]);
    let y = g.ones(DType::BF16, [300, 8]).grouped_matmul(weights, g.input("ends", DType::I64, [3]));
    let last = g.state("last", DType::F32, [300], Init::Zeros);
    last.set(y.cast(DType::F32).mean(1) / 8);
    let engine = engine();
    let mut step = engine.capture(&g).unwrap();
    let mut groups = |ends: [i64; 3]| step.feed("ends", &ends).and_then(|()| step.replay()?.wait());
    groups([0; 3]).unwrap();
    engine.read::<f32>("last").unwrap();
    let memory = engine.memory();
    let mut random = fastrand::Rng::with_seed(1);
    let mut wanted = Vec::new();
    for _ in 0..1000 {
        let mut ends = [0; 3].map(|_| random.i64(0..=300));
        ends.sort();
        groups(ends).unwrap();
        wanted = Vec::from_iter(
            (0..300).map(|row| ends.iter().position(|&end| row < end).map_or(0.0, |group| group as f32 + 1.0)),
        );
        assert_eq!(engine.read::<f32>("last").unwrap(), wanted, "{ends:?}");
    }
    assert_eq!(engine.memory(), memory);
    assert!(matches!(groups([5, 6, 1 << 40]), Err(Error::CapacityExceeded { capacity: 300, .. })));
    refused(groups([200, 100, 300]), "ascending order");
    assert_eq!(engine.read::<f32>("last").unwrap(), wanted);
}

#[test]
fn a_mixture_equals_a_loop_over_its_experts() {
    for (top_k, skew) in [(2, 0.0), (1, 0.0), (3, 50.0), (5, 0.0)] {
        let g = Graph::new();
        let layer = MixtureOfExperts::new("moe", 12, 20, 5).top_k(top_k).dtype(DType::F64);
        let leaf = noise(&g, "x", DType::F64, &[3, 30, 12]);
        let x = leaf + skew * layer.router(&g).get().select(0, 0).detach();
        let (got, imbalance) = layer.forward_with_loss(x);
        let params = g.params("moe.");
        let [router, gate, up, down] = ["router", "gate_proj", "up_proj", "down_proj"]
            .map(|name| params.iter().find(|param| param.name().ends_with(name)).unwrap().get());

        let probabilities = x.matmul(router.t()).softmax(-1);
        let is_chosen = probabilities.ge(probabilities.topk(top_k, -1).0.slice(-1, -1..));
        let shares = is_chosen.if_else(probabilities, 0);
        let shares = if top_k > 1 { shares / shares.sum_keepdim(-1) } else { shares };
        let each = (0..5).map(|expert| {
            let [gate, up, down] = [gate, up, down].map(|weights| weights.select(0, expert).t());
            (x.matmul(gate).silu() * x.matmul(up)).matmul(down) * shares.select(-1, expert).unsqueeze(-1)
        });
        let balance =
            (is_chosen.cast(DType::F64).mean([0, 1]) * probabilities.mean([0, 1])).sum_all() * 5 / top_k as f64;
        let leaves = [leaf, router, gate, up, down];
        g.output("got", with_gradients(got + imbalance, &leaves));
        g.output("want", with_gradients(each.reduce(|a, b| a + b).unwrap() + balance, &leaves));
        let run = run_once(&g);
        assert_close(&format!("top {top_k}"), &run.vec("got").unwrap(), &run.vec("want").unwrap(), 1e-9);
    }
}

#[test]
fn a_mixture_in_16_bits_scatters_no_rows_and_fuses_its_activation() {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F32, &[200, 64]);
    let (y, imbalance) =
        g.with_precision(Precision::Bf16, || MixtureOfExperts::new("moe", 64, 136, 4).forward_with_loss(x));
    let leaves = Vec::from_iter(g.params("moe.").iter().map(|param| param.get()).chain([x]));
    g.output("all", with_gradients(y + imbalance, &leaves));
    let titles = launches(&g);
    assert_eq!(titles.iter().filter(|title| title.contains("groups") && title.contains("persistent")).count(), 9);
    assert!(!titles.iter().any(|title| title.contains(&format!("map {}", 400 * 136))), "{titles:?}");
    assert_agrees("experts", &g);
}

#[test]
fn mistakes_name_their_cause() {
    let record = |shapes: [&[usize]; 3], dtype| {
        let g = Graph::new();
        g.output(
            "y",
            g.zeros(DType::F32, shapes[0]).grouped_matmul(g.zeros(dtype, shapes[1]), g.zeros(DType::I64, shapes[2])),
        );
        g.check()
    };
    refused(record([&[2, 6, 4], &[3, 4, 5], &[3]], DType::F32), "[rows, k]");
    refused(record([&[6, 4], &[2, 4, 5], &[3]], DType::F32), "weights of [3, 4, n]");
    refused(record([&[6, 4], &[3, 4, 5], &[]], DType::F32), "one end for each group");
    refused(record([&[6, 4], &[3, 4, 5], &[3]], DType::F64), "the type of the rows");
    record([&[0, 4], &[0, 4, 5], &[0]], DType::F32).unwrap();
    let g = Graph::new();
    _ = MixtureOfExperts::new("moe", 4, 4, 2).top_k(3).forward_with_loss(g.zeros(DType::F32, [1, 4]));
    refused(g.check(), "3 of 2 experts");
}
