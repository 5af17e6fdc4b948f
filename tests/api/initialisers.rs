//! Xavier, Kaiming, truncated normal and orthogonal initial values.

use refrain::inspect::{Dump, Stage};
use refrain::nn::{Conv2d, Linear, Lstm};
use refrain::{DType, Device, Engine, Fan, Graph, Init};

use crate::support::{assert_close, engine, refused};

fn text(g: &Graph) -> String {
    Dump::new(Stage::Graph).render(g).unwrap()
}

fn graph(dtype: DType, shape: &[usize], init: Init) -> Graph {
    let g = Graph::new();
    g.output("w", g.param("w", dtype, shape, init).get().cast(DType::F64));
    g
}

fn output(engine: &Engine, g: &Graph) -> Vec<f64> {
    engine.capture(g).unwrap().replay().unwrap().vec("w").unwrap()
}

/// The values on the tested device, which the CPU must repeat from the graph's text.
fn drawn(dtype: DType, shape: &[usize], init: Init) -> Vec<f64> {
    let g = graph(dtype, shape, init);
    let values = output(&engine(), &g);
    assert!(values == output(&Engine::new(Device::cpu()).unwrap(), &Graph::parse(&text(&g)).unwrap()));
    values
}

#[test]
fn xavier_and_kaiming_have_pytorchs_deviations() {
    // A convolution's weight, with a fan-in of 4 * 6 and a fan-out of 8 * 6.
    let shape = [8, 4, 3, 2];
    let uniform = |std: f64| Init::Uniform { low: -std * 3_f64.sqrt(), high: std * 3_f64.sqrt() };
    let normal = |std| Init::Normal { mean: 0.0, std };
    for (init, written, plain) in [
        (Init::XavierUniform { gain: 1.0 }, "xavier_uniform", uniform(1.0 / 6.0)),
        (Init::XavierNormal { gain: 3.0 }, "xavier_normal gain=3", normal(0.5)),
        (Init::KaimingUniform { gain: 2_f64.sqrt(), mode: Fan::In }, "kaiming_uniform", uniform(12_f64.powf(-0.5))),
        (
            Init::KaimingNormal { gain: 2.0, mode: Fan::Out },
            "kaiming_normal gain=2 mode=fan_out",
            normal(12_f64.powf(-0.5)),
        ),
    ] {
        let values = drawn(DType::F64, &shape, init);
        assert_close(written, &values, &drawn(DType::F64, &shape, plain), 1e-15);
        let file = format!("rfn 1\n%w: f64{shape:?} = param init={written}\noutput \"w\" = %w\nend");
        assert_eq!(output(&engine(), &Graph::parse(&file).unwrap()), values);
    }
    assert!(drawn(DType::F32, &[3, 0], Init::KaimingNormal { gain: 1.0, mode: Fan::In }).is_empty());
}

#[test]
fn truncated_values_follow_the_normal_density_in_any_interval() {
    const COUNT: usize = 20_000;
    const INF: f64 = f64::INFINITY;
    let intervals =
        [(-2.0, 2.0), (-INF, INF), (-INF, 0.1), (-0.5, 1.5), (0.0, INF), (1.0, 1.5), (-4.0, -2.0), (30.0, 31.0)];
    for (from, to) in intervals {
        let init = Init::TruncNormal { mean: 3.0, std: 0.5, low: 3.0 + from / 2.0, high: 3.0 + to / 2.0 };
        let mut values = Vec::from_iter(drawn(DType::F64, &[COUNT], init).iter().map(|value| (value - 3.0) * 2.0));
        values.sort_by(f64::total_cmp);
        assert!(from < values[0] && values[COUNT - 1] < to);
        let above = |x: f64| libm::erfc(x / 2_f64.sqrt());
        let share_below = |x: f64| (above(from) - above(x)) / (above(from) - above(to));
        let gaps = values.iter().enumerate().map(|(rank, &x)| (share_below(x) - rank as f64 / COUNT as f64).abs());
        // The Kolmogorov-Smirnov test, at a level of 0.001.
        assert!(gaps.fold(0.0, f64::max) < 1.95 / (COUNT as f64).sqrt(), "from {from} to {to}");
    }
}

#[test]
fn extreme_intervals_give_values_inside_them() {
    let max = f64::MAX;
    for (mean, std, low, high) in [
        (0.0, 1e-300, 1e300, max),
        (0.0, 1e300, 0.0, 5e-324),
        (max, max, -max, max),
        (max, 1.0, -max, -1e308),
        (0.0, 1.0, 1.0, 1.0 + 1e-15),
    ] {
        let values = drawn(DType::F64, &[300], Init::TruncNormal { mean, std, low, high });
        assert!(values.iter().all(|value| (low..=high).contains(value)), "{low} to {high}");
    }
    let halves = drawn(DType::F16, &[300], Init::TruncNormal { mean: 0.0, std: 1.0, low: -1e9, high: 0.5 });
    assert!(halves.iter().all(|value| (-6.0..=0.5).contains(value)));
}

#[test]
fn an_orthogonal_weight_has_orthonormal_rows_or_columns() {
    for shape in [&[1, 1][..], &[1, 9], &[7, 3], &[4, 4], &[33, 33], &[50, 17], &[18, 5, 3, 3], &[0, 4], &[4, 0]] {
        for (dtype, tolerance) in [(DType::F64, 1e-14), (DType::F32, 5e-7), (DType::BF16, 0.03)] {
            let values = drawn(dtype, shape, Init::Orthogonal { gain: 2.0 });
            let rows = shape[0];
            let columns = shape[1..].iter().product();
            let at = |vector: usize, k: usize| {
                values[if rows < columns { vector * columns + k } else { k * columns + vector }]
            };
            let short = rows.min(columns);
            let pairs = (0..short * short).map(|pair| (pair / short, pair % short));
            let dots = pairs.clone().map(|(i, j)| (0..rows.max(columns)).map(|k| at(i, k) * at(j, k)).sum());
            let identity = pairs.map(|(i, j)| if i == j { 4.0 } else { 0.0 });
            assert_close(&format!("{dtype}{shape:?}"), &Vec::from_iter(dots), &Vec::from_iter(identity), tolerance);
        }
    }
}

#[test]
fn orthogonal_matrices_are_uniform_and_follow_the_name_and_the_seed() {
    const COUNT: usize = 1000;
    let g = Graph::new();
    let matrices = (0..COUNT).map(|i| g.state(format!("m{i}"), DType::F64, [4, 4], Init::Orthogonal { gain: 1.0 }));
    let names = Vec::from_iter(matrices.map(|matrix| matrix.name()));
    let [first, second] = [0, 1].map(|seed| {
        let engine = engine();
        engine.seed(seed).and_then(|()| engine.capture(&g)).unwrap();
        Vec::from_iter(names.iter().map(|name| engine.read::<f64>(name).unwrap()))
    });
    assert!(first[0] != second[0] && first[0] != first[1]);
    // Each element has a mean of 0 and a variance of 1/4, and its square has a variance of 1/16.
    for element in 0..16 {
        let moment = |power| first.iter().map(|matrix| matrix[element].powi(power)).sum::<f64>() / COUNT as f64;
        let error = 4.0 / (COUNT as f64).sqrt();
        assert!(moment(1).abs() < error / 2.0 && (moment(2) - 0.25).abs() < error / 4.0, "element {element}");
    }
}

#[test]
fn layers_take_them_and_recurrent_biases_keep_their_own() {
    let g = Graph::new();
    Linear::new("linear", 8, 2).init(Init::KaimingNormal { gain: 1.0, mode: Fan::Out }).weight(&g);
    Conv2d::new("conv", 4, 6, 2).init(Init::KaimingNormal { gain: 1.0, mode: Fan::In }).weight(&g);
    Lstm::new("lstm", 3, 4).init(Init::Orthogonal { gain: 1.0 }).weights(&g);
    Lstm::new("other", 3, 4).init(Init::Constant(7.0)).bias_init(Init::Constant(8.0)).weights(&g);
    let text = text(&g);
    let counts = ["std=0.707", "std=0.25", "init=orthogonal", "low=-0.5 high=0.5", "value=7", "value=8"];
    assert_eq!(counts.map(|words| text.matches(words).count()), [1, 1, 2, 2, 2, 2], "{text}");
}

#[test]
fn what_is_no_distribution_is_refused() {
    let truncated = |std, low, high| Init::TruncNormal { mean: 0.0, std, low, high };
    for (dtype, shape, init, words) in [
        (DType::F32, &[4][..], Init::Orthogonal { gain: 1.0 }, "two or more axes"),
        (DType::F32, &[], Init::XavierNormal { gain: 1.0 }, "two or more axes"),
        (DType::F32, &[2, 2], Init::XavierUniform { gain: -1.0 }, "the gain"),
        (DType::F32, &[2, 2], Init::Orthogonal { gain: f64::NAN }, "the gain"),
        (DType::F16, &[2, 2], Init::Orthogonal { gain: 1e9 }, "does not fit"),
        (DType::F16, &[2], truncated(1.0, 1e9, 2e9), "does not fit"),
        (DType::F32, &[2], truncated(0.0, -1.0, 1.0), "not a distribution"),
        (DType::F32, &[2], truncated(1.0, 1.0, 1.0), "not a distribution"),
        (DType::F32, &[2], truncated(1.0, f64::NAN, 1.0), "not a distribution"),
    ] {
        refused(graph(dtype, shape, init).check(), words);
    }
    for (line, words) in [
        ("i64[2, 2] = state init=orthogonal", "a float type"),
        ("f32[2, 2] = data init=xavier_normal", "checkpoints leave `data` out"),
        ("f32[2, 2] = param init=glorot", "the initialisers are"),
        ("f32[2, 2] = param init=kaiming_normal mode=both", "the modes are"),
        ("f32[2, 2] = param init=orthogonal std=1", "no such setting"),
    ] {
        refused(Graph::parse(&format!("rfn 1\n%w: {line}\nend")), words);
    }
}

#[test]
fn a_copy_into_a_narrower_type_overflows_as_a_cast_does() {
    let mut values = vec![0.1; 5000];
    values[1] = 1e300;
    let g = Graph::new();
    let source = g.state("source", DType::F64, [5000], Init::values(&values)).get();
    let copy = g.state("copy", DType::F16, [5000], Init::CopyOf("source".to_owned())).get();
    g.output("w", copy.eq(source.cast(DType::F16)).cast(DType::F64));
    assert!(output(&engine(), &g) == [1.0; 5000]);
}
