//! After `require_finite` fails, `diagnose` names the op.

use refrain::nn::{Attention, Layer, Linear};
use refrain::optim::{Optimizer, Sgd};
use refrain::{DType, Error, Graph, Init, Loop, Mode};

use crate::support::engine;

#[test]
fn the_first_op_is_named_whether_forward_or_backward() {
    let g = Graph::new();
    let engine = engine();
    let w = g.param("w", DType::F32, [8], Init::Zeros);
    let x = g.input("x", DType::F32, [600, 8]) + w;
    let root = g.scope("features", || x.sqrt());
    let root_line = line!() - 1;
    let grown = g.scope("gate", || (root * g.scalar("gain", DType::F32)).exp());
    let exp_line = line!() - 1;
    // Neither the mask's infinities nor those that are never chosen are at fault.
    let harmless = root.gt(9).if_else(root.detach() / 0.0, 0);
    let mixed = Attention::new().causal().apply(root, root, grown + harmless);
    let loss = Linear::new("head", 8, 1).forward(g.with_mode(Mode::Train, || mixed.dropout(0.1))).mean_all();
    let grads = loss.param_grads();
    g.require_finite(loss);
    g.require_finite(grads.norm());
    Sgd::new(0.0).apply(grads);
    let mut step = engine.capture(&g).unwrap();
    assert!(matches!(engine.diagnose(), Err(Error::InvalidArgument { .. })));

    let mut diagnose = |odd: f32, gain: f32| {
        let mut x = vec![1.0_f32; 4800];
        x[1234] = odd;
        step.set("gain", gain).and(step.feed("x", &x)).unwrap();
        let run = step.replay().unwrap();
        // What is fed after the failure must not be mistaken for its inputs.
        step.set("gain", 1).and(step.feed("x", &[1.0_f32; 4800])).unwrap();
        assert!(matches!(run.wait(), Err(Error::NotFinite { .. })));
        let found = engine.diagnose().unwrap();
        assert_eq!((found.launch(), found.to_string()), (run.number(), engine.diagnose().unwrap().to_string()));
        step.replay().unwrap().wait().unwrap();
        assert!(matches!(engine.diagnose(), Err(Error::InvalidArgument { .. })), "the variables have moved on");
        found
    };
    let summary = |found: refrain::Diagnosis| {
        (
            format!("{} {} {}", found.op(), found.call(), found.scope()),
            found.site().line(),
            found.is_backward(),
            found.is_nan(),
        )
    };
    assert_eq!(summary(diagnose(-1.0, 1.0)), ("sqrt sqrt features".into(), root_line, false, true));
    assert_eq!(summary(diagnose(1.0, 1000.0)), ("exp exp gate".into(), exp_line, false, false));
    assert_eq!(summary(diagnose(0.0, 1.0)), ("div sqrt features".into(), root_line, true, false));
    assert!(diagnose(f32::NAN, 1.0).to_string().contains("started with NaN in \"x\""));
}

#[test]
fn a_random_failure_is_found_again_and_nothing_changes() {
    let g = Graph::new();
    let engine = engine();
    let total = g.state("total", DType::F64, [], Init::Zeros);
    total.set(total + (g.uniform(DType::F64, []) - 0.05).log());
    g.require_finite(total);
    let mut step = engine.capture(&g).unwrap();
    assert!(matches!((0..1000).try_for_each(|_| step.replay().map(drop)), Err(Error::NotFinite { .. })));
    let state = || (engine.read::<f64>("total").unwrap(), engine.read::<i64>("refrain.draws").unwrap());
    let before = state();
    assert_eq!(engine.diagnose().unwrap().op(), "log");
    assert_eq!(state(), before);
}

#[test]
fn a_deliberate_infinity_is_named_if_nothing_else_is_at_fault() {
    let g = Graph::new();
    let engine = engine();
    g.require_finite(g.input("x", DType::F32, [2]).masked_fill(g.arange(2).gt(0), f64::NEG_INFINITY) * 2);
    let mut step = engine.capture(&g).unwrap();
    step.feed("x", &[0.0_f32; 2]).and_then(|()| step.replay()).unwrap();
    assert_eq!(engine.diagnose().unwrap().call(), "masked_fill");
}

#[test]
fn the_side_of_a_choice_that_is_not_chosen_is_not_blamed() {
    let g = Graph::new();
    let engine = engine();
    let x = g.input("x", DType::F32, [2]);
    g.require_finite(x.gt(0).if_else(x.log(), (x * -1000.0).exp()));
    let mut step = engine.capture(&g).unwrap();
    step.feed("x", &[-1.0_f32, 2.0]).and_then(|()| step.replay()).unwrap();
    assert_eq!(engine.diagnose().unwrap().op(), "exp");
}

#[test]
fn the_trip_of_a_loop_is_named_however_the_loop_is_lowered() {
    for (length, is_checked_inside) in [(5, false), (40, true), (37, false)] {
        let g = Graph::new();
        let engine = engine();
        let xs = g.input("xs", DType::F32, [length, 3]);
        let (last, ()) = Loop::new().reverse().scan(&g, g.zeros(DType::F32, []), xs, |sum, row| {
            let masked = row.masked_fill(g.arange(3).gt(0), f64::NEG_INFINITY).softmax(0).sum_all();
            let (sum, ()) = g.scan(sum * masked, row, |sum, x| (sum.sin() + x.sqrt(), ()));
            is_checked_inside.then(|| g.require_finite(sum));
            (sum, ())
        });
        g.require_finite(last);
        g.require_finite(last.grad(xs));
        let mut step = engine.capture(&g).unwrap();
        let mut diagnose = |odd: f32| {
            let mut xs = vec![1.0_f32; length * 3];
            xs[3 * 3 + 2] = odd;
            // A later trip fails too.
            xs[3 + 1] = if odd < 0.0 { odd } else { 1.0 };
            step.feed("xs", &xs).and_then(|()| step.replay()).unwrap().wait().unwrap_err();
            engine.diagnose().unwrap()
        };
        let forward = diagnose(-1.0);
        assert_eq!((forward.op(), forward.trips(), forward.is_backward()), ("sqrt", &[3, 2][..], false));
        assert!(forward.to_string().contains("launch 1, trip 3, trip 2, `sqrt` made NaN"), "{forward}");
        let backward = diagnose(0.0);
        assert_eq!((backward.call(), backward.trips(), backward.is_backward()), ("sqrt", &[3, 2][..], true));
        assert!(diagnose(f32::NAN).to_string().contains("started with NaN in \"xs\""));
    }
}

#[test]
fn a_carry_that_never_reaches_the_check_is_not_blamed() {
    let g = Graph::new();
    let engine = engine();
    let zero = g.zeros(DType::F32, []);
    let ((last, _), ()) = g.scan((zero, zero), g.input("xs", DType::F32, [37]), |(h, other), x| {
        (((h + x.sqrt()).tanh(), other + (x - 1.0).log()), ())
    });
    g.require_finite(last);
    let mut step = engine.capture(&g).unwrap();
    step.feed("xs", &Vec::from_iter((0..37).map(|trip| if trip == 3 { -1.0_f32 } else { 1.0 }))).unwrap();
    step.replay().unwrap().wait().unwrap_err();
    let diagnosis = engine.diagnose().unwrap();
    assert_eq!((diagnosis.op(), diagnosis.trips()), ("sqrt", &[3][..]));
}
