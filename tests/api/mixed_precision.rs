//! Mixed precision, the rounded copies of weights, and epilogues.

use refrain::nn::{BatchNorm, Conv2d, Embedding, Gru, Layer, LayerNorm, Linear};
use refrain::optim::{AdamW, Ema, LossScale, Optimizer, Sgd};
use refrain::{DType, Engine, Error, Graph, HostTensor, Init, LoadOptions, Mode, Precision, Step, Target, Var, bf16};

use crate::support::{assert_agrees, engine, launches, noise, slow_zero, workspace};

const MIXED: [Precision; 2] = [Precision::Bf16, Precision::F16];

fn weight(g: &Graph) -> Var<'_> {
    g.param("w", DType::F32, [1, 1], Init::Constant(2.0))
}

/// A step that gives `3 w`, and then records `update`.
fn reader(engine: &Engine, precision: Precision, update: impl FnOnce(&Graph)) -> Step {
    let g = Graph::new();
    let y = g.with_precision(precision, || g.full(DType::F32, [1, 1], 3).matmul(weight(&g)));
    g.output("y", y.cast(DType::F32));
    update(&g);
    engine.capture(&g).unwrap()
}

fn replay_output(step: &mut Step) -> f32 {
    step.replay().unwrap().item("y").unwrap()
}

#[test]
fn h24_derived_copies_never_go_stale() {
    for precision in MIXED {
        let engine = engine();
        let folder = tempfile::tempdir().unwrap();
        let [mut set, mut averaging] = [true, false].map(|sets| {
            let g = Graph::new();
            if sets {
                weight(&g).set(5.0 + slow_zero(&g))
            } else {
                _ = Ema::new(0.0).accumulate([weight(&g)])
            }
            engine.capture(&g).unwrap()
        });
        let average = Ema::new(0.0).accumulate([weight(&Graph::new())]);
        let mut step = reader(&engine, precision, |_| {});
        let other = MIXED[usize::from(precision == MIXED[0])];
        let mut other_type = reader(&engine, other, |g| weight(g).set(5));
        let mut same_type = reader(&engine, precision, |g| weight(g).set(5));
        engine.write("w", &[5.0_f32]).unwrap();
        averaging.replay().unwrap();
        engine.save(folder.path().join("five")).unwrap();
        assert!(HostTensor::load_all(folder.path().join("five")).unwrap().keys().all(|key| !key.contains("16")));

        let routes: [&mut dyn FnMut(); 6] = [
            &mut || engine.write("w", &[5.0_f32]).unwrap(),
            &mut || engine.load(folder.path().join("five")).unwrap(),
            &mut || average.apply(&engine).unwrap(),
            &mut || _ = set.replay().unwrap(),
            &mut || assert_eq!(replay_output(&mut other_type), 6.0),
            &mut || assert_eq!(replay_output(&mut same_type), 6.0),
        ];
        for (number, route) in routes.into_iter().enumerate() {
            engine.write("w", &[2.0_f32]).unwrap();
            assert_eq!(replay_output(&mut step), 6.0);
            route();
            assert_eq!([replay_output(&mut step), replay_output(&mut step)], [15.0; 2], "route {number}");
            if number == 2 {
                average.restore(&engine).unwrap();
                assert_eq!(replay_output(&mut step), 6.0);
            }
        }
    }
}

#[test]
fn copies_follow_launches_in_flight_skipped_updates_and_failures() {
    let engine = engine();
    let mut step =
        reader(&engine, Precision::Bf16, |g| g.when(g.scalar("adds", DType::Bool), || weight(g).set(weight(g) + 1)));
    let g = Graph::new();
    g.require(g.scalar("passes", DType::Bool), "it fails");
    weight(&g).set(weight(&g) + 2 + slow_zero(&g));
    let mut writer = engine.capture(&g).unwrap();
    writer.set("passes", true).unwrap();
    let mut w = 2.0;
    let mut runs = Vec::new();
    for i in 0..24 {
        step.set("adds", i % 2 == 0).unwrap();
        runs.push((step.replay().unwrap(), 3.0 * w));
        w += f32::from(i % 2 == 0);
        if i % 3 == 0 {
            writer.replay().unwrap();
            w += 2.0;
        }
    }
    runs.iter().for_each(|(run, want)| assert_eq!(run.item::<f32>("y").unwrap(), *want));

    // The recast for the first writer's update is queued behind the second one's failure.
    writer.replay().unwrap();
    writer.set("passes", false).unwrap();
    let failed = writer.replay().unwrap();
    let lost = step.replay().and_then(|run| run.wait());
    assert!(lost.is_err() && failed.wait().is_err());
    assert_eq!(replay_output(&mut step), 3.0 * (w + 2.0));
}

fn perceptron(g: &Graph, rows: usize, precision: Precision) {
    let x = noise(g, "x", DType::F32, &[2, rows, 32]);
    let layers = [Linear::new("up", 32, 64), Linear::new("down", 64, 32)];
    let y = g.with_precision(precision, || layers[1].forward(layers[0].forward(x).gelu_tanh()));
    AdamW::new(1e-3).minimize(y.mse_loss(0.0));
}

#[test]
fn the_optimizer_writes_the_copies_and_gemms_take_their_epilogues() {
    for precision in MIXED {
        let g = Graph::new();
        perceptron(&g, 24, precision);
        let dtype = if precision == Precision::Bf16 { "bf16" } else { "f16" };
        let titles: Vec<_> = launches(&g).iter().map(|title| title.replace(dtype, "_")).collect();
        let wanted = [
            "matmul _ 48 x 32 x 64, generated",
            "matmul _ 48 x 32 x 64, generated",
            "matmul _ 48 x 64 x 32, generated",
            "matmul _ 32 x 48 x 64, row sums",
            "matmul _ 64 x 48 x 32, row sums",
        ];
        let mut matmuls: Vec<_> = titles.iter().filter(|title| title.starts_with("matmul")).collect();
        matmuls.sort_by_key(|title| wanted.iter().position(|own| own == title));
        assert_eq!(matmuls, wanted);
        // A weight has 2,048 elements, and only the commit touches one.
        assert!(titles.iter().all(|title| !title.contains("2048")), "{titles:?}");
        assert_agrees(dtype, &g);

        // Matmuls of this size go to cuBLASLt.
        let g = Graph::new();
        let x = noise(&g, "x", DType::F32, &[8, 16384]);
        let up = Linear::new("up", 16384, 24);
        let hidden = g.with_precision(precision, || [up.forward(x), up.forward(-x)].map(|sum| (sum, sum.gelu_tanh())));
        [hidden[0].0, hidden[0].1, hidden[1].1]
            .iter()
            .zip(["sum", "kept", "alone"])
            .for_each(|(&y, name)| g.output(name, y));
        assert_eq!(launches(&g).iter().filter(|title| title.ends_with("8 x 16384 x 24, bias, gelu")).count(), 2);
        assert_agrees(dtype, &g);
    }
}

#[test]
fn epilogues_agree_with_the_reference_at_odd_sizes() {
    for precision in [Precision::Strict, Precision::Tf32, Precision::Bf16, Precision::F16] {
        let g = Graph::new();
        perceptron(&g, 7, precision);
        for (m, k, n) in [(2, 1, 2), (33, 7, 5), (3, 2100, 9), (64, 4096, 32), (129, 40, 136)] {
            let operand = |name: &str, shape: &[usize]| noise(&g, &format!("{name} {m}"), DType::F32, shape);
            let [first, second] = g.with_precision(precision, || {
                [
                    operand("a", &[m, k]).matmul(operand("b", &[k, n])),
                    operand("c", &[k, m]).t().matmul(operand("d", &[n, k]).t()),
                ]
            });
            g.output(format!("sum {m}"), first + second + operand("bias", &[n]).cast(first.dtype()));
        }
        let inference = g.with_precision(precision, || {
            Linear::new("alone", 8, 16).no_bias().forward(noise(&g, "y", DType::F32, &[8, 8]))
        });
        g.output("gelu", inference.gelu_tanh());
        // The two matmuls with a large k use split-K instead.
        if precision == Precision::Strict {
            assert_eq!(launches(&g).iter().filter(|title| title.ends_with("bias, addend")).count(), 3);
        }
        assert_agrees(&format!("{precision:?}"), &g);
    }
}

#[test]
fn small_matmuls_agree_with_the_reference_in_every_layout() {
    let g = Graph::new();
    for (m, k, n) in [(1, 5, 1), (24, 100, 20), (18, 1030, 7), (300, 36, 290), (284, 130, 301)] {
        // Rows of a wider matrix, which start on a 16-byte boundary or just off one.
        let operand = |name: &str, [rows, columns]: [usize; 2], start: usize| {
            noise(&g, &format!("{name} {m}"), DType::F32, &[rows, columns + 4]).narrow(1, start, columns)
        };
        for layout in 0..4 {
            let start = usize::from(layout == m % 4 && m > 24);
            let a = if layout % 2 == 0 { operand("a", [m, k], start) } else { operand("at", [k, m], start).t() };
            let b = if layout / 2 == 0 { operand("b", [k, n], start) } else { operand("bt", [n, k], start).t() };
            g.output(format!("{m} {layout}"), g.with_precision(Precision::Tf32, || a.matmul(b)));
        }
    }
    assert_eq!(launches(&g).concat().matches("generated").count(), 20);
    assert_agrees("small matmuls", &g);
}

#[test]
fn activations_are_narrow_and_all_that_is_kept_is_wide() {
    let g = Graph::new();
    let images = g.input("x", DType::F32, [4, 2, 6, 6]);
    let norm = LayerNorm::new("norm", 8);
    let (features, logits) = g.with_mode(Mode::Train, || {
        g.with_precision(Precision::F16, || {
            let features = BatchNorm::new("batch", 3).forward(Conv2d::new("conv", 2, 3, 3).forward(images));
            let states = Gru::new("gru", 16, 8).forward(features.flatten(2));
            (features, Linear::new("head", 8, 5).forward(norm.forward(states)))
        })
    });
    let loss = logits.cross_entropy(g.zeros(DType::I64, [4, 3]));
    assert_eq!([features, logits, loss].map(|x| x.dtype()), [DType::F16, DType::F16, DType::F32]);
    g.output("loss", loss);
    _ = LossScale::new().step(loss, |grads| {
        assert!(grads.iter().all(|(param, gradient)| [param.dtype(), gradient.dtype()] == [DType::F32; 2]));
        Sgd::new(0.1).apply(grads);
    });
    let mut step = engine().capture(&g).unwrap();
    let pixels: Vec<_> = (0..288).map(|i| (i as f32).sin()).collect();
    let mut losses =
        (0..40).map(|_| step.feed("x", &pixels).and_then(|()| step.replay()?.item::<f32>("loss")).unwrap());
    assert!(losses.next().unwrap() > 10.0 * losses.last().unwrap());
}

#[test]
fn frozen_weights_need_no_wide_copy() {
    const WIDTH: usize = 256;
    let engine = engine();
    let folder = tempfile::tempdir().unwrap();
    let wide = HostTensor::new(&vec![1.0_f32 / WIDTH as f32; WIDTH * WIDTH], [WIDTH, WIDTH]).unwrap();
    HostTensor::save_all(folder.path().join("base"), &[("base.weight".to_owned(), wide)].into()).unwrap();
    engine.load_with(folder.path().join("base"), &LoadOptions::new().convert_floats().allow_missing()).unwrap();
    let g = Graph::new();
    let table = Embedding::new("table", 4, WIDTH);
    let base = Linear::new("base", WIDTH, WIDTH).no_bias().dtype(DType::BF16);
    let loss = g.with_precision(Precision::Bf16, || base.forward(table.forward(g.arange(4)))).mse_loss(1.0);
    g.freeze([base.weight(&g)]);
    Sgd::new(100.0).minimize(loss);
    g.output("loss", loss);
    let mut step = engine.capture(&g).unwrap();
    let losses: Vec<f32> = (0..40).map(|_| step.replay().unwrap().item("loss").unwrap()).collect();
    assert!(losses[39] < losses[0] / 100.0, "{losses:?}");
    assert_eq!(engine.read::<bf16>("base.weight").unwrap()[0].to_f32(), 1.0 / WIDTH as f32);
    assert!(matches!(engine.read::<bf16>("refrain.bf16.base.weight"), Err(Error::UnknownName { .. })));
    assert!(workspace(&g, Target::Sm(90)) < WIDTH * WIDTH);
}

#[test]
fn a_large_cross_entropy_holds_its_logits_once_and_in_16_bits() {
    const ROWS: usize = 2048;
    const CLASSES: usize = 50_304;
    for smoothing in [0.0, 0.1] {
        let g = Graph::new();
        let x = g.input("x", DType::F32, [ROWS, 64]);
        let y = g.input("y", DType::I64, [ROWS]);
        let logits = g.with_precision(Precision::Bf16, || Linear::new("head", 64, CLASSES).forward(x));
        let loss = refrain::nn::CrossEntropy::new();
        let loss = if smoothing > 0.0 { loss.smoothing(smoothing) } else { loss }.mean(logits, y);
        Sgd::new(0.1).minimize(loss);
        g.output("loss", loss);
        assert!(workspace(&g, Target::Sm(90)) < 2 * ROWS * CLASSES * 11 / 10, "{:?}", launches(&g));
    }
}
