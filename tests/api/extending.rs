//! Frozen parameters, device data, and users' own gradients, layers and optimizers.

use refrain::inspect::{Dump, Stage};
use refrain::nn::{Layer, Linear};
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Error, Graph, Init};

use crate::support::{assert_close, engine, figure, given, run_once};

#[test]
fn frozen_parameters_cost_no_gradient_work_and_no_state() {
    let layers = ["low", "middle", "high"].map(|name| Linear::new(name, 4, 4));
    let record = |frozen: &[&str]| {
        let g = Graph::new();
        let loss = layers.iter().fold(g.uniform(DType::F32, [8, 4]), |x, layer| layer.forward(x).tanh()).mse_loss(1.0);
        frozen.iter().for_each(|prefix| g.freeze(g.params(prefix)));
        AdamW::new(0.1).minimize(loss);
        g
    };
    let matmuls = |frozen| figure(&Dump::new(Stage::Plan).render(&record(frozen)).unwrap(), "matmuls");
    assert_eq!(
        [matmuls(&[]), matmuls(&["high."]), matmuls(&["low.", "high."]), matmuls(&["low.", "middle."])],
        [8, 7, 5, 4]
    );

    let engine = engine();
    let weights = || ["low.weight", "middle.weight"].map(|name| engine.read::<f32>(name).unwrap());
    let mut step = engine.capture(&record(&["low.", "high."])).unwrap();
    let before = weights();
    step.replay().unwrap();
    assert!(weights()[0] == before[0] && weights()[1] != before[1]);
    assert!(matches!(engine.read::<f32>("adamw.low.weight.exp_avg"), Err(Error::UnknownName { .. })));
    engine.capture(&record(&[])).unwrap().replay().unwrap();
    assert_ne!(weights()[0], before[0], "another graph may train it");
}

#[test]
fn data_is_neither_saved_nor_loaded() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let g = Graph::new();
    let set = g.data("set", DType::F32, [4096], Init::Constant(1.0));
    let total = g.state("total", DType::F32, [], Init::Zeros);
    total.set(total + set.get().sum_all());
    let first = engine();
    first.capture(&g).unwrap().replay().unwrap();
    first.save(&path).unwrap();
    assert!(path.metadata().unwrap().len() < 1024);

    first.write("set", &[2.0_f32; 4096]).unwrap();
    let second = engine();
    for (engine, want) in [(&first, 3.0), (&second, 2.0)] {
        engine.load(&path).unwrap();
        engine.capture(&g).unwrap().replay().unwrap();
        assert_eq!(engine.read::<f32>("total").unwrap(), [want * 4096.0]);
    }
    let other = Graph::new();
    other.state("set", DType::F32, [4096], Init::Zeros);
    assert!(matches!(first.capture(&other), Err(Error::NameConflict { .. })));
}

#[test]
fn a_custom_gradient_replaces_the_rule_and_keeps_the_value() {
    let g = Graph::new();
    let x = given(&g, DType::F64, &[-1.7, 0.3, 0.8], &[3]);
    let step = given(&g, DType::F64, &[0.5], &[]);
    let unused = g.arange(3);
    // Learned step size quantisation: straight through for `x`, and the rounding error for the step.
    let y = ((x / step).round() * step)
        .with_grad([x, step, unused], |grad, [x, step, _], y| [grad, (grad * (y - x) / step).sum_all(), grad]);
    let loss = y.square().sum_all();
    g.output("y", y);
    g.output("x", loss.grad(x));
    g.output("step", loss.grad(step));
    g.output("twice", loss.grad(x).sum_all().grad(x));
    let run = run_once(&g);
    for (name, want) in [("y", &[-1.5, 0.5, 1.0][..]), ("x", &[-3.0, 1.0, 2.0]), ("step", &[0.0]), ("twice", &[2.0; 3])]
    {
        assert_close(name, &run.vec(name).unwrap(), want, 1e-12);
    }
}

#[test]
fn a_custom_gradient_fuses_and_names_its_own_lines() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, [100_000]);
    let y = g.scope("binary", || x.sign().with_grad([x], |grad, [x], _| [x.abs().le(1).if_else(grad, 0)]));
    g.output("gradient", (y * x).sum_all().grad(x));
    let plan = Dump::new(Stage::Plan).render(&g).unwrap();
    assert!(
        figure(&plan, "launches") == 1 && plan.contains("gradient of if_else in \"binary\" at tests/api/extending.rs"),
        "{plan}"
    );
}
