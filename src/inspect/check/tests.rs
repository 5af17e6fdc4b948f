//! Injects bugs into plans, which only a test inside the crate can do.

use std::sync::Arc;

use super::{Check, Feeds, Verdict};
use crate::base::{DType, Value};
use crate::compile::{Expr, Machine, OpWork, Plan, Target, Work, plan};
use crate::graph::{Binary, Graph, Init, Unary};
use crate::nn::{Layer, Linear};
use crate::optim::{AdamW, Optimizer};
use crate::runtime::{Device, Engine};

/// A training step, and the line of its `tanh`.
fn step() -> (Graph, u32) {
    let g = Graph::new();
    let hidden = Linear::new("hidden", 24, 32).forward(g.input("x", DType::F32, [16, 24])).tanh();
    let line = line!() - 1;
    let loss = Linear::new("head", 32, 5).forward(hidden).cross_entropy(g.input("y", DType::I64, [16]));
    AdamW::new(g.scalar("lr", DType::F32)).minimize(loss);
    g.output("loss", loss);
    (g, line)
}

/// Checks the step after `inject` has changed its plan, unless that returns `None`.
fn check(
    inject: impl FnOnce(&mut Plan) -> Option<()>,
    order: impl FnOnce(&Plan) -> Option<Vec<usize>>,
) -> Option<Verdict> {
    let engine = Engine::new(Device::best().unwrap()).unwrap();
    let (g, _) = step();
    // The CPU runs a GPU's plan too.
    let machine = engine.device().machine().gpu().map_or(Target::Sm(90).into(), Machine::Gpu);
    let mut plan = plan(&g.trace().unwrap(), machine);
    let mut feeds = Feeds::new(&g).unwrap();
    inject(&mut plan)?;
    feeds.make_up().unwrap();
    let order = order(&plan);
    Some(Check::new().run_step(&engine, &mut engine.build(plan, order.as_deref()).unwrap(), &feeds).unwrap())
}

/// Replaces the first float expression of a launch that `change` has a replacement for.
fn miscompile(work: &mut Work, change: impl Fn(&Expr) -> Option<Expr>) -> Option<()> {
    let kernels = match work {
        Work::Fused(kernels) => &mut kernels.members[..1],
        Work::Sequences(sequences) => &mut sequences[0].stages,
        _ => return None,
    };
    let floats =
        kernels.iter_mut().flat_map(|kernel| &mut Arc::make_mut(kernel).values).filter(|value| value.dtype.is_float());
    floats.into_iter().find_map(|value| change(&value.expr).map(|wrong| value.expr = wrong))
}

#[test]
fn a_write_that_misses_a_row_is_named() {
    for has_bug in [false, true] {
        let engine = Engine::new(Device::best().unwrap()).unwrap();
        let g = Graph::new();
        let table = g.table("t", DType::F32, [4, 3], Init::Zeros);
        (1..=2).for_each(|value| table.write(g.arange(2) * value, g.full(DType::F32, [2, 3], value)));
        let mut plan = plan(&g.trace().unwrap(), engine.device().machine());
        let last = plan.launches.iter_mut().map(|launch| &mut launch.work).rfind(|work| work.commits());
        if let (true, Some(Work::WriteRows(writes))) = (has_bug, last) {
            writes.count -= 1;
        }
        let verdict = Check::new().run_step(&engine, &mut engine.build(plan, None).unwrap(), &Feeds::new(&g).unwrap());
        assert_eq!(verdict.unwrap().mismatch().is_some(), has_bug);
    }
}

#[test]
fn a_wrong_kernel_is_named_with_its_ops_and_lines() {
    assert!(check(|_| Some(()), |_| None).unwrap().mismatch().is_none());
    let sine =
        |expr: &Expr| if let Expr::Unary(Unary::Tanh, x) = *expr { Some(Expr::Unary(Unary::Sin, x)) } else { None };
    let verdict =
        check(|plan| plan.launches.iter_mut().find_map(|launch| miscompile(&mut launch.work, sine)), |_| None).unwrap();
    let text = verdict.to_string();
    assert!(text.contains("map 512") && text.contains(&format!("| tanh at {}:{}: tanh", file!(), step().1)), "{text}");
}

#[test]
fn the_mismatch_names_whichever_launch_has_the_bug() {
    let inject = |work: &mut Work| match work {
        Work::Op(op) => {
            let OpWork::Gemm(gemm) = &mut **op else { return None };
            gemm.k -= 1;
            Some(())
        }
        _ => miscompile(work, |expr| match *expr {
            Expr::Binary(Binary::Add | Binary::Sub | Binary::Div, a, b) => Some(Expr::Binary(Binary::Mul, a, b)),
            Expr::Binary(Binary::Mul, a, b) => Some(Expr::Binary(Binary::Sub, a, b)),
            _ => None,
        }),
    };
    let verdicts = (0..32)
        .filter_map(|number| Some((number, check(|plan| inject(&mut plan.launches.get_mut(number)?.work), |_| None)?)));
    let named = verdicts.inspect(|(number, verdict)| {
        assert_eq!(verdict.mismatch().map(|found| found.launch()), Some(*number), "{verdict}")
    });
    assert!(named.count() >= 10);
}

#[test]
fn a_constant_that_is_off_in_its_fifth_digit_is_found() {
    let nudge = |expr: &Expr| match *expr {
        Expr::Literal(Value::Float(x)) if x == f64::from(0.999_f32) => {
            Some(Expr::Literal(Value::Float(0.99901_f32.into())))
        }
        _ => None,
    };
    let verdict = check(|plan| miscompile(&mut plan.launches.last_mut()?.work, nudge), |_| None).unwrap();
    assert!(
        verdict.mismatch().is_some_and(|found| found.step() == 2) && verdict.to_string().contains("commit"),
        "{verdict}"
    );
}

#[test]
fn a_replay_that_ignores_an_edge_is_found() {
    let matmul_after_commit = |plan: &Plan| {
        let late = plan.launches.iter().rposition(|launch| matches!(launch.work.op(), Some(OpWork::Gemm(_))))?;
        Some((0..plan.launches.len()).filter(|&number| number != late).chain([late]).collect())
    };
    let verdict = check(|_| Some(()), matmul_after_commit).unwrap();
    assert!(verdict.to_string().contains("races"), "{verdict}");
}
