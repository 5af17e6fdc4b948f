//! Results that go straight into their variables, and not through the commit.

use refrain::{DType, Error, Graph, Init, Tensor};

use crate::support::{engine, late, launches, noise};

const BYPASSED: &str = "only behind a replay that can fail";

fn results(g: &Graph) -> Vec<Tensor<'_>> {
    let x = noise(g, "x", DType::F32, &[96, 700]) * g.scalar("scale", DType::F32);
    let product = x.matmul(x.t());
    let joined = g.concat(&[x.exp(), product], 1);
    vec![product, product.flatten(0), product.t(), x.softmax(1), x.sum(0), x.cumsum(1), x.sort(1).0, joined, x]
}

/// It keeps each result in a variable that it never reads.
fn storing() -> Graph {
    let g = Graph::new();
    for (number, result) in results(&g).into_iter().enumerate() {
        g.data(format!("result{number}"), DType::F32, result.shape(), Init::Zeros).set(result);
    }
    g
}

fn expected(scale: f32) -> Vec<Vec<f32>> {
    let g = Graph::new();
    let count = results(&g).into_iter().enumerate().map(|(number, x)| g.output(format!("{number}"), x)).count();
    let mut step = engine().capture(&g).unwrap();
    step.set("scale", scale).unwrap();
    let run = step.replay().unwrap();
    (0..count).map(|number| run.vec(&format!("{number}")).unwrap()).collect()
}

#[test]
fn only_a_step_that_cannot_fail_bypasses_and_only_for_variables_that_it_does_not_read() {
    let bypasses = |g: &Graph| launches(g).iter().any(|title| title.contains(BYPASSED));
    assert!(bypasses(&storing()));

    let checking = storing();
    checking.require_finite(checking.input("y", DType::F32, [4]));
    assert!(!bypasses(&checking));

    let reading = Graph::new();
    let square = reading.state("square", DType::F32, [1024, 1024], Init::Zeros);
    square.set(square.get().matmul(square.get()));
    assert!(!bypasses(&reading));
}

#[test]
fn results_arrive_but_not_behind_a_failure() {
    let engine = engine();
    let mut step = engine.capture(&storing()).unwrap();
    let checking = Graph::new();
    checking.require_finite(late(checking.input("y", DType::F32, [1])));
    let mut checking = engine.capture(&checking).unwrap();
    let mut replay_behind = |y: Option<f32>, scale: f32| {
        if let Some(y) = y {
            checking.feed("y", &[y]).unwrap();
            checking.replay().unwrap();
        }
        step.set("scale", scale).unwrap();
        step.replay().and_then(|run| run.wait())
    };
    let assert_holds = |scale: f32| {
        for (number, want) in expected(scale).into_iter().enumerate() {
            let got = engine.read::<f32>(&format!("result{number}")).unwrap();
            let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-5 * b.abs().max(1.0);
            assert!(got.iter().zip(&want).all(is_close), "result {number} at the scale {scale}");
        }
    };

    replay_behind(None, 0.5).unwrap();
    assert_holds(0.5);
    replay_behind(Some(1.0), 0.25).unwrap();
    assert_holds(0.25);
    let error = replay_behind(Some(f32::NAN), 2.0).unwrap_err();
    assert!(matches!(error, Error::Discarded { .. } | Error::NotFinite { .. }), "{error}");
    _ = engine.sync();
    assert_holds(0.25);
}
