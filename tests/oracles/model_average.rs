//! PaddlePaddle's `ModelAverage` on a parameter that follows a formula.
//!
//! `NAME.json` gives the type, shape and attributes, the formula's `params`, and either an `error` or
//! `checkpoints`: the sums, the counters and the applied average after some steps.

use refrain::optim::{Counters, ModelAverage};
use refrain::{Device, Engine, Error, Graph, Init, Run};
use serde_json::Value;

use crate::Real;

const SUMS: [&str; 3] = ["sum_1", "sum_2", "sum_3"];
const COUNTERS: [&str; 3] = ["num_updates", "num_accumulates", "old_num_accumulates"];

fn run<T: Real>(name: &str, case: &Value) {
    let integer = |value: &Value| value.as_i64().unwrap();
    let g = Graph::new();
    let shape: Vec<usize> = serde_json::from_value(case["shape"].clone()).unwrap();
    let p = g.param("p", T::DTYPE, &shape, Init::Zeros);
    p.set(g.input("next", T::DTYPE, &shape));
    let rule = ModelAverage::new(case["average_window"].as_f64().unwrap());
    let average =
        rule.window(integer(&case["min_average_window"]), integer(&case["max_average_window"])).accumulate([p]);
    // Outputs let every checkpoint be seen although the host never waits.
    SUMS.iter().for_each(|part| g.output(part, g.state(format!("average.p.{part}"), T::DTYPE, &shape, Init::Zeros)));
    COUNTERS
        .iter()
        .for_each(|part| g.output(part, g.state(format!("average.p.{part}"), refrain::DType::I64, [], Init::Zeros)));
    g.output("applied", average.of(p));

    let engine = Engine::new(Device::best().unwrap()).unwrap();
    let mut step = match (engine.capture(&g), case["error"].as_str()) {
        (Err(Error::InvalidArgument { reason, .. }), Some("min_above_max")) => {
            return assert!(reason.contains("minimum"));
        }
        (step, None) => step.unwrap(),
        (other, Some(error)) => panic!("{name}: {other:?} is not {error}"),
    };
    let [a, b, c, m, d] = ["a", "b", "c", "m", "d"].map(|key| integer(&case["params"][key]));
    let at = |t: i64| {
        (0..p.get().numel() as i64)
            .map(|i| T::of(((a * t * t + b * t + c * i).rem_euclid(m) - m / 2) as f64) / T::of(d as f64))
            .collect::<Vec<_>>()
    };
    let checkpoints = case["checkpoints"].as_array().unwrap();
    let steps = integer(&case["steps"]);
    let mut seen: Vec<(&Value, Run)> = Vec::new();
    for t in 1..=steps {
        let run = step.feed("next", &at(t)).and_then(|()| step.replay()).unwrap();
        seen.extend(checkpoints.iter().find(|checkpoint| checkpoint["step"] == t).map(|checkpoint| (checkpoint, run)));
    }

    let wide = |values: Vec<T>| values.into_iter().map(Into::into).collect::<Vec<f64>>();
    assert_eq!(seen.len(), checkpoints.len());
    for (checkpoint, run) in &seen {
        let place = format!("{name}, step {}", checkpoint["step"]);
        let want = |key| serde_json::from_value::<Vec<f64>>(checkpoint[key].clone()).unwrap();
        SUMS.iter().for_each(|&part| assert_eq!(wide(run.vec(part).unwrap()), want(part), "{place}: {part}"));
        COUNTERS
            .iter()
            .for_each(|&part| assert_eq!(run.item::<i64>(part).unwrap(), checkpoint[part], "{place}: {part}"));
        // Paddle divides in `f32` even for `f64`.
        let tolerance = if size_of::<T>() == 4 { 0.0 } else { 2e-7 };
        let mut applied = wide(run.vec("applied").unwrap()).into_iter().zip(want("applied"));
        assert!(applied.all(|(got, want)| (got - want).abs() <= tolerance * want.abs()), "{place}: applied");
    }

    let last = step.feed("next", &at(steps + 1)).and_then(|()| step.replay()).unwrap();
    let [num_updates, num_accumulates, old_num_accumulates] = COUNTERS.map(|part| last.item(part).unwrap());
    assert_eq!(average.counters(&engine, "p").unwrap(), Counters { num_updates, num_accumulates, old_num_accumulates });
    average.apply(&engine).unwrap();
    assert_eq!(wide(engine.read("p").unwrap()), wide(last.vec("applied").unwrap()), "{name}");
    average.restore(&engine).unwrap();
    assert_eq!(wide(engine.read("p").unwrap()), wide(at(steps + 1)), "{name}");
    println!("{name} on {}: {} checkpoints match", engine.device(), seen.len());
}

#[test]
fn model_average() {
    for path in crate::cases("model_average", "json") {
        let name = path.file_stem().unwrap().to_string_lossy();
        let case = serde_json::from_slice::<Value>(&std::fs::read(&path).unwrap()).unwrap();
        if case["dtype"] == "f32" { run::<f32>(&name, &case) } else { run::<f64>(&name, &case) }
    }
}
