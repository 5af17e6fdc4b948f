//! Sorting, and random integers.

use refrain::{DType, Error, Graph};

use crate::support::{engine, given, run_once};

#[test]
fn sorts_are_stable_at_any_length_and_along_any_axis() {
    let mut random = fastrand::Rng::with_seed(1);
    for [outer, len, inner, k] in
        [[1, 1, 1, 1], [3, 7, 2, 7], [2, 129, 3, 2], [2, 2049, 1, 200], [1, 40_000, 2, 3000], [1, 5, 1, 0]]
    {
        let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0];
        let values: Vec<_> = (0..outer * len * inner)
            .map(|_| *special.get(random.usize(..400)).unwrap_or(&(random.i16(-300..300).into())))
            .collect();
        let g = Graph::new();
        let x = g.input("x", DType::F32, [outer, len, inner]);
        g.output("up", x.argsort(1));
        g.output("top", x.topk(k, -2).1);
        let mut step = engine().capture(&g).unwrap();
        step.feed("x", &values).unwrap();
        let run = step.replay().unwrap();
        let [up, top] = ["up", "top"].map(|name| run.vec::<i64>(name).unwrap());
        for (block, column) in (0..outer * inner).map(|lane| (lane / inner, lane % inner)) {
            // Adding 0 turns -0 into +0, and the total order puts NaN last.
            let key = |step: &i64| values[(block * len + *step as usize) * inner + column] + 0.0;
            let lane =
                |all: &[i64], len| (0..len).map(|step| all[(block * len + step) * inner + column]).collect::<Vec<_>>();
            let mut ascending = Vec::from_iter(0..len as i64);
            let mut descending = Vec::from_iter(0..len as i64);
            ascending.sort_by(|a, b| key(a).total_cmp(&key(b)));
            descending.sort_by(|a, b| key(b).total_cmp(&key(a)));
            assert!(lane(&up, len) == ascending && lane(&top, k) == descending[..k], "{len}");
        }
    }
}

#[test]
fn integers_cover_their_range_evenly() {
    let g = Graph::new();
    g.output("counts", (g.randint(-2, 3, [50_000]) + 2).one_hot(5).sum(0));
    g.output("wide", g.randint(0, i64::MAX, [64]));
    g.output("own", g.randint(g.arange(3), g.arange(3) + 1, [2, 3]));
    let run = run_once(&g);
    assert!(run.vec::<i64>("counts").unwrap().iter().all(|count| (count - 10_000).abs() < 400));
    assert_eq!(run.vec::<i64>("wide").unwrap().into_iter().fold(0, |all, bits| all | bits), i64::MAX);
    assert_eq!(run.vec::<i64>("own").unwrap(), [0, 1, 2, 0, 1, 2]);

    let g = Graph::new();
    g.output("drawn", g.randint(0, g.scalar("high", DType::I32), [4]));
    let mut step = engine().capture(&g).unwrap();
    step.set("high", 0).unwrap();
    assert!(matches!(step.replay().unwrap().wait(), Err(Error::RequirementFailed { .. })));
}

#[test]
fn permutations_are_whole_fresh_and_even() {
    let g = Graph::new();
    g.output("long", g.randperm(3000));
    g.output("short", g.randperm(3));
    let mut step = engine().capture(&g).unwrap();
    let runs: Vec<_> = (0..600).map(|_| step.replay().unwrap()).collect();
    let [mut first, second] = [0, 1].map(|i| runs[i].vec::<i64>("long").unwrap());
    assert!(first != second && !first.is_sorted());
    first.sort_unstable();
    assert_eq!(first, Vec::from_iter(0..3000));
    let mut counts = std::collections::HashMap::new();
    runs.iter().for_each(|run| *counts.entry(run.vec::<i64>("short").unwrap()).or_insert(0) += 1);
    assert!(counts.len() == 6 && counts.values().all(|count| (60..140).contains(count)), "{counts:?}");
}

#[test]
fn weighted_draws_follow_their_weights() {
    const DRAWS: usize = 40_000;
    let g = Graph::new();
    let chances = [0.0, 0.5, 0.0, 0.125, 0.375, 0.0];
    let weights = given(&g, DType::F32, &chances, &[6]) * 1e-30;
    let pairs = weights.broadcast_to([DRAWS, 6]).multinomial(2);
    let results = [
        ("repeated", weights.multinomial_with_replacement(DRAWS), chances),
        ("rows", weights.broadcast_to([DRAWS / 4, 6]).multinomial_with_replacement(4), chances),
        ("single", weights.broadcast_to([DRAWS, 6]).multinomial(1), chances),
        ("first", pairs.select(1, 0), chances),
        ("second", pairs.select(1, 1), [0.0, 0.5 / 7.0 + 0.3, 0.0, 0.125 + 0.075, 0.375 + 0.375 / 7.0, 0.0]),
    ];
    results.iter().for_each(|(name, drawn, _)| g.output(name, drawn.flatten(0).one_hot(6).cast(DType::F64).mean(0)));
    g.output("twice", pairs.select(1, 0).eq(pairs.select(1, 1)).any_all());
    let run = run_once(&g);
    assert!(!run.item::<bool>("twice").unwrap());
    for (name, _, want) in results {
        let got = run.vec::<f64>(name).unwrap();
        assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() <= want.min(0.01)), "{name}: {got:?}");
    }
}

#[test]
fn weights_that_are_no_distribution_fail_the_launch() {
    for weights in [[1.0, -1.0, 1.0], [1.0, f64::NAN, 1.0], [1.0, f64::INFINITY, 1.0], [0.0; 3]] {
        let g = Graph::new();
        let weights = given(&g, DType::F64, &weights, &[3]);
        g.output("drawn", weights.multinomial(2) + weights.multinomial_with_replacement(2));
        assert!(run_once(&g).wait().unwrap_err().to_string().contains("weights must be finite"));
    }
}
