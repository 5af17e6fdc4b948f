//! RMSprop, Adagrad, Lion and Muon, against the steps that `tests/pytorch/optimizers.py` recorded.

use std::collections::{BTreeMap, BTreeSet};

use refrain::inspect::{Dump, Stage};
use refrain::optim::{Adagrad, Lion, Muon, Optimizer, RmsProp};
use refrain::{DType, Engine, Grads, Graph, HostTensor, Init, Precision, Tensor, Var};

use crate::support::{assert_agrees, assert_close, engine, launches, noise, refused};

/// Applies an optimizer at this learning rate.
type Rule = for<'g> fn(Tensor<'g>, Grads<'g>);

fn recorded() -> BTreeMap<String, HostTensor> {
    HostTensor::load_all("tests/pytorch/optimizers.safetensors").unwrap()
}

/// These gradients for these parameters.
fn grads_of<'g>(g: &'g Graph, pairs: &[(Var<'g>, Tensor<'g>)]) -> Grads<'g> {
    let terms = Vec::from_iter(pairs.iter().map(|&(param, gradient)| (param * gradient).sum_all().cast(DType::F64)));
    g.stack(&terms, 0).sum_all().param_grads()
}

/// Takes the recorded steps by way of the graph's text. Returns the engine and the names of its variables.
fn after_steps(dtype: DType, rule: Rule) -> (Engine, BTreeSet<String>) {
    let tensors = recorded();
    let g = Graph::new();
    let starts = Vec::from_iter(tensors.iter().filter_map(|(key, start)| Some((key.strip_prefix("start/")?, start))));
    let pairs = starts.iter().map(|(name, start)| {
        (g.param(name, dtype, start.shape(), Init::Values((*start).clone())), g.input(name, dtype, start.shape()))
    });
    rule(g.scalar("lr", DType::F64), grads_of(&g, &Vec::from_iter(pairs)));
    let g = Graph::parse(&Dump::new(Stage::Graph).render(&g).unwrap()).unwrap();
    let mut feeds = refrain::inspect::Feeds::new(&g).unwrap();
    starts.iter().for_each(|(name, _)| feeds.feed(name, &tensors[&format!("gradients/{name}")]).unwrap());
    feeds.set("lr", 0.01).unwrap();
    let engine = engine();
    let mut step = engine.capture(&g).unwrap();
    for index in 0..feeds.batches().unwrap() {
        feeds.supply(&mut step, index).unwrap();
        step.replay().unwrap();
    }
    (engine, g.variables().iter().map(|port| port.name().to_owned()).collect())
}

fn read(engine: &Engine, name: &str, dtype: DType) -> Vec<f64> {
    match dtype {
        _ if name.ends_with(".step") => engine.read::<i64>(name).unwrap().into_iter().map(|x| x as f64).collect(),
        DType::F64 => engine.read(name).unwrap(),
        _ => engine.read::<f32>(name).unwrap().into_iter().map(f64::from).collect(),
    }
}

#[test]
fn parameters_and_state_are_pytorchs_under_its_names() {
    fn dtype(grads: &Grads<'_>) -> DType {
        grads.iter().next().unwrap().0.dtype()
    }
    let cases: [(&str, Rule); 8] = [
        ("rmsprop", |lr, grads| RmsProp::new(lr).apply(grads)),
        ("rmsprop centered", |lr, grads| {
            RmsProp::new(lr).alpha(0.8).eps(1e-2).weight_decay(0.3).momentum(0.7).centered().apply(grads);
        }),
        ("adagrad", |lr, grads| Adagrad::new(lr).apply(grads)),
        ("adagrad decaying", |lr, grads| {
            Adagrad::new(lr).lr_decay(0.2).weight_decay(0.3).initial_accumulator_value(0.5).eps(1e-2).apply(grads);
        }),
        ("lion", |lr, grads| Lion::new(lr).apply(grads)),
        ("lion decaying", |lr, grads| Lion::new(lr).betas(0.6, 0.8).weight_decay(0.3).apply(grads)),
        ("muon", |lr, grads| Muon::new(lr).ns_dtype(dtype(&grads)).apply(grads)),
        ("muon changed", |lr, grads| {
            let muon = Muon::new(lr).weight_decay(0).momentum(0.6).no_nesterov().ns_coefficients(2, -1.5, 0.5);
            muon.eps(1).ns_steps(3).match_rms_adamw().ns_dtype(dtype(&grads)).apply(grads);
        }),
    ];
    let tensors = recorded();
    for (case, rule) in cases {
        let prefix = format!("{case}/");
        let expected = BTreeMap::from_iter(tensors.iter().filter_map(|(key, x)| Some((key.strip_prefix(&prefix)?, x))));
        for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 5e-6)] {
            let (engine, names) = after_steps(dtype, rule);
            assert!(names.iter().eq(expected.keys()), "{case}: {names:?}");
            for (name, want) in &expected {
                let what = format!("{name} of {case} in {dtype}");
                assert_close(&what, &read(&engine, name, dtype), &want.to_vec().unwrap(), tolerance);
            }
        }
    }
}

#[test]
fn muon_in_bf16_is_about_as_near_the_exact_steps_as_pytorchs() {
    let tensors = recorded();
    let stored = |case: &str, name: &str| tensors[&format!("{case}/{name}")].to_vec::<f64>().unwrap();
    let distance = |values: &dyn Fn(&str) -> Vec<f64>| {
        let pairs =
            ["wide", "twin", "tall", "square", "row"].map(|name| values(name).into_iter().zip(stored("muon", name)));
        pairs.into_iter().flatten().map(|(got, want)| (got - want).powi(2)).sum::<f64>().sqrt()
    };
    let rules: [Rule; 2] = [
        |lr, grads| Muon::new(lr).apply(grads),
        |lr, grads| lr.graph().with_precision(Precision::F16, || Muon::new(lr).apply(grads)),
    ];
    let [plain, mixed] = rules.map(|rule| {
        let (engine, _) = after_steps(DType::F32, rule);
        distance(&|name| read(&engine, name, DType::F32))
    });
    let theirs = distance(&|name| stored("muon bf16", name));
    assert!(plain < 1.5 * theirs && plain == mixed, "{plain} and {mixed}, against {theirs}");
}

/// A graph in which `rule` updates parameters of these shapes.
fn updating(dtype: DType, shapes: &[&[usize]], rule: Rule) -> Graph {
    let g = Graph::new();
    let pairs = shapes.iter().enumerate().map(|(number, &shape)| {
        let param = g.param(format!("w{number}"), dtype, shape, Init::Constant(0.5));
        (param, noise(&g, &format!("gradient{number}"), dtype, shape))
    });
    rule(g.full(DType::F64, [], 0.01), grads_of(&g, &Vec::from_iter(pairs)));
    g
}

#[test]
fn muon_multiplies_all_matrices_of_one_shape_at_once() {
    let matmuls = |count: usize| {
        let shapes = [&[768, 768][..], &[3072, 768]].repeat(count);
        let titles = launches(&updating(DType::F32, &shapes, |lr, grads| Muon::new(lr).apply(grads)));
        titles.iter().filter(|title| title.contains("matmul")).count()
    };
    assert_eq!([matmuls(2), matmuls(12)], [2 * 5 * 3; 2]);
}

const ALL: [Rule; 4] = [
    |lr, grads| RmsProp::new(lr).momentum(0.5).centered().apply(grads),
    |lr, grads| Adagrad::new(lr).lr_decay(0.1).apply(grads),
    |lr, grads| Lion::new(lr).apply(grads),
    |lr, grads| Muon::new(lr).apply(grads),
];

#[test]
fn empty_and_16_bit_parameters_are_updated_with_f32_state() {
    for (number, rule) in ALL.into_iter().enumerate() {
        let g = updating(DType::BF16, &[&[0, 3], &[3, 0], &[40, 24], &[1, 1]], rule);
        let state = g.variables().into_iter().filter(|port| port.name().contains(".w") && !port.shape().is_empty());
        let dtypes = Vec::from_iter(state.map(|port| port.dtype()));
        assert!(dtypes.len() >= 4 && dtypes.iter().all(|&dtype| dtype == DType::F32), "{dtypes:?}");
        assert_agrees(&format!("optimizer {number}"), &g);
    }
}

#[test]
fn a_zero_gradient_moves_nothing_and_a_nan_shows() {
    for rule in ALL {
        let g = Graph::new();
        let pairs = [("still", 0.0), ("ruined", f64::NAN)].map(|(name, value)| {
            let gradient = g.state(format!("{name}'"), DType::F32, [2, 2], Init::Constant(value));
            (g.param(name, DType::F32, [2, 2], Init::Zeros), gradient.get())
        });
        rule(g.full(DType::F64, [], 0.01), grads_of(&g, &pairs));
        let engine = engine();
        engine.capture(&g).unwrap().replay().unwrap();
        assert_eq!(engine.read::<f32>("still").unwrap(), [0.0; 4]);
        assert!(engine.read::<f32>("ruined").unwrap().iter().all(|x| x.is_nan()));
    }
}

#[test]
fn bad_settings_are_refused_by_name() {
    let cases: [(Rule, &str); 8] = [
        (|lr, grads| RmsProp::new(lr).alpha(1.5).apply(grads), "alpha is 1.5"),
        (|lr, grads| Adagrad::new(lr).lr_decay(-1).apply(grads), "decay is -1"),
        (|lr, grads| Adagrad::new(lr).initial_accumulator_value(f64::NAN).apply(grads), "accumulator value is NaN"),
        (|lr, grads| Lion::new(lr).betas(0.9, 1).apply(grads), "second beta is 1"),
        (|lr, grads| Muon::new(lr).ns_steps(100).apply(grads), "ns_steps is 100"),
        (|lr, grads| Muon::new(lr).ns_dtype(DType::I32).apply(grads), "a float type"),
        (|lr, grads| Muon::new(lr).ns_coefficients(1, f64::INFINITY, 0).apply(grads), "a coefficient is inf"),
        (|lr, grads| Muon::new(lr).apply(grads), "give the others to `AdamW`"),
    ];
    for (rule, words) in cases {
        refused(updating(DType::F32, &[&[2, 2], &[2]], rule).check(), words);
    }
}
