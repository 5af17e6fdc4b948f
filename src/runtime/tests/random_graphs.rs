//! The fused plan of a random graph does what the reference interpreter does, in any legal order.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` run more or other graphs.

use std::collections::{BTreeSet, HashMap, HashSet};

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{engine, generator, shuffled};
use crate::base::{DType, Error, HostTensor, Result, Value, values_of};
use crate::compile::{Plan, Target, Tiled, Work, plan};
use crate::graph::{ConvPart, Graph, Trace, taken_flag};
use crate::inspect::{Check, Diff, Dump, Feeds, Stage};
use crate::reference::Interpreter;

const REPLAYS: u64 = 3;
const SEED: u64 = 7;
const CASES: u32 = 48;
const FIRST_SEED: RngSeed = RngSeed::Fixed(2);

/// Evaluates `$body` with `$T` as the Rust type of `$dtype`.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!(@ $dtype, $T, $body, F32 f32, F64 f64, BF16 bf16, F16 f16, I32 i32, I64 i64, U8 u8, Bool bool)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $($variant:ident $rust:ty),*) => {
        match $dtype {
            $(DType::$variant => {
                type $T = $rust;
                $body
            })*
        }
    };
}

type Fed = HashMap<String, Vec<Value>>;

fn feeds(trace: &Trace, replay: u64) -> Fed {
    let mut random = fastrand::Rng::with_seed(replay);
    let ports = trace.inputs.iter().chain(&trace.scalars);
    ports
        .map(|port| {
            (
                port.name.clone(),
                (0..port.count()).map(|_| Value::Float(random.f64() * 6.0 - 3.0).cast(port.dtype)).collect(),
            )
        })
        .collect()
}

fn assert_same(what: &str, got: &HostTensor, want: &[Value], exact: bool) {
    assert_eq!(got.len(), want.len(), "{what}");
    let largest = want.iter().map(|value| value.float().abs()).filter(|size| size.is_finite()).fold(1.0, f64::max);
    for (position, (got, &want)) in got.values().zip(want).enumerate() {
        let close = match (got, want) {
            (Value::Float(a), Value::Float(b)) => {
                a == b || (a.is_nan() && b.is_nan()) || (!exact && (a - b).abs() <= 1e-9 * largest)
            }
            _ => got == want,
        };
        assert!(close, "{what}[{position}] is {got}, not {want}");
    }
}

fn check(float: DType, seeds: &[u64]) -> Result<()> {
    let g = Graph::new();
    let exact = generator::record(&g, float, seeds);
    let trace = g.trace()?;
    let parsed = reparsed(&g)?;
    let mut reference = Interpreter::new(SEED);
    let expected: Vec<_> = (0..REPLAYS).map(|replay| reference.launch(&trace, &feeds(&trace, replay))).collect();

    // The CPU can run a GPU's plan too, with its own reuse of memory, unless it has 16-bit products.
    let own = engine().device().target();
    let other = if float == float.wide() && own == Target::Cpu { Target::Sm(90) } else { own };
    for variant in [None, Some((own, 1)), Some((own, 4)), Some((other, 2)), Some((other, 3))] {
        let engine = engine();
        engine.seed(SEED)?;
        let mut step = match variant {
            None => engine.capture(&g)?,
            Some((_, 1)) => engine.capture(&parsed)?,
            Some((target, seed)) => {
                let plan = plan(&trace, target);
                let order = shuffled(&plan, seed);
                engine.build(plan, Some(&order))?
            }
        };
        for (replay, expected) in (0..).zip(&expected) {
            let fed = feeds(&trace, replay);
            for port in &trace.inputs {
                let values = HostTensor::collect(port.dtype, fed[&port.name].iter().copied());
                with_type!(port.dtype, T => step.feed(&port.name, &values_of::<T>(values.bytes())?))?;
            }
            trace.scalars.iter().try_for_each(|port| step.set(&port.name, crate::Number(fed[&port.name][0])))?;
            let run = step.replay()?;
            assert_eq!(run.wait().err().as_ref(), expected.as_ref().err(), "{variant:?}");
            let wanted: HashMap<_, _> =
                trace.outputs.iter().map(|(port, _)| &port.name).zip(expected.iter().flatten()).collect();
            for (port, _) in &trace.outputs {
                let (Some(want), Some(&exact)) = (wanted.get(&port.name), exact.get(&port.name)) else { continue };
                if wanted.get(&taken_flag(&port.name)).is_some_and(|taken| !taken[0].is_true()) {
                    assert!(matches!(
                        with_type!(port.dtype, T => run.vec::<T>(&port.name).err()),
                        Some(Error::DeadOutput { .. })
                    ));
                    continue;
                }
                let got = with_type!(port.dtype, T => HostTensor::flat(&run.vec::<T>(&port.name)?));
                assert_same(&format!("{variant:?}, replay {replay}: {}", port.name), &got, want, exact);
            }
        }
        for port in trace.variables.iter().map(|variable| &variable.port) {
            let got = with_type!(port.dtype, T => HostTensor::flat(&engine.read::<T>(&port.name)?));
            assert_same(&format!("{variant:?}: {}", port.name), &got, &reference.variables[&port.name], true);
        }
    }

    // A correct back end gives the check no cause for alarm.
    let mut made_up = Feeds::new(&g)?;
    made_up.make_up()?;
    for target in HashSet::from([own, other]) {
        let engine = engine();
        match Check::new().run_step(&engine, &mut engine.build(plan(&trace, target), None)?, &made_up) {
            Ok(verdict) => assert!(verdict.mismatch().is_none(), "{verdict}"),
            Err(error) => {
                assert!(matches!(error, Error::IndexOutOfRange { .. } | Error::DivisionByZero { .. }), "{error}")
            }
        }
    }
    Ok(())
}

/// The graph by way of its text, which it must print again.
fn reparsed(g: &Graph) -> Result<Graph> {
    let text = Dump::new(Stage::Graph).render(g)?;
    let parsed = Graph::parse(&text)?;
    assert_eq!(Dump::new(Stage::Graph).render(&parsed)?, text);
    assert!(Diff::new(Stage::Graph).between(g, &parsed)?.is_empty());
    Dump::new(Stage::Plan).render(&parsed).map(|_| parsed)
}

fn config() -> Config {
    let base = Config::default();
    let is_set = |name| std::env::var_os(name).is_some();
    Config {
        cases: if is_set("PROPTEST_CASES") { base.cases } else { CASES },
        rng_seed: if is_set("PROPTEST_RNG_SEED") { base.rng_seed } else { FIRST_SEED },
        max_shrink_time: 20_000,
        failure_persistence: None,
        ..base
    }
}

fn seeds() -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec(any::<u64>().no_shrink(), 1..48)
}

/// The templates, and the ways of joining them, that a GPU's plan has.
fn templates(plan: &Plan) -> impl Iterator<Item = String> {
    let mut found = Vec::new();
    for launch in &plan.launches {
        found.extend(launch.overlaps.map(|_| "overlap".to_owned()));
        if let Work::Conv(conv) = &launch.work {
            found.extend(conv.bands.map(|_| format!("{} in bands", conv.op.part.name())));
        }
        let Work::Chains(chains) = &launch.work else { continue };
        for chain in chains {
            let first = if chain.product.is_some() { "product" } else { chain.stages[0].template() };
            found.extend((chains.len() > 1).then(|| format!("{first} abreast")));
            found.extend(chain.stages.get(1).map(|second| format!("{first}, then {}", second.template())));
            let Some(Tiled { product, settled, .. }) = chain.product else { continue };
            let turned = [product.left, product.right].map(|side| if side.column_major { 't' } else { 'n' });
            found.extend([format!("{} bytes {}{}", product.dtype.size(), turned[0], turned[1])]);
            found.extend((product.batch > 1).then(|| "batch".to_owned()));
            found.extend(settled.contains(&false).then(|| "awaited operand".to_owned()));
        }
    }
    found.into_iter()
}

#[test]
fn the_usual_graphs_reach_every_template() {
    let found = std::cell::RefCell::new(BTreeSet::new());
    let note = |float, seeds: Vec<u64>| {
        let g = Graph::new();
        generator::record(&g, float, &seeds);
        found.borrow_mut().extend(templates(&plan(&g.trace()?, Target::Sm(90))));
        Ok(())
    };
    let usual = || TestRunner::new(Config { cases: CASES, rng_seed: FIRST_SEED, ..config() });
    usual().run(&seeds(), |seeds| note(DType::F32, seeds)).unwrap();
    usual().run(&(seeds(), any::<bool>()), |(seeds, _)| note(DType::BF16, seeds)).unwrap();

    let layouts =
        [2, 4].into_iter().flat_map(|size| ["nn", "nt", "tn", "tt"].map(|turned| format!("{size} bytes {turned}")));
    let joins = ["product, then row", "row, then map", "map, then row", "overlap", "awaited operand", "batch"];
    let abreast = ["product", "map", "row", "column"].map(|first| format!("{first} abreast"));
    let wanted = BTreeSet::from_iter(
        layouts
            .chain(joins.map(str::to_owned))
            .chain(abreast)
            .chain(ConvPart::ALL.map(|part| format!("{} in bands", part.name()))),
    );
    assert_eq!(Vec::from_iter(wanted.difference(&found.borrow())), [""; 0]);
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn in_f32(seeds in seeds()) {
        check(DType::F32, &seeds)?;
    }

    #[test]
    fn in_f64_with_gradients(seeds in seeds()) {
        check(DType::F64, &seeds)?;
    }

    #[test]
    fn in_16_bits(seeds in seeds(), brain in any::<bool>()) {
        check(if brain { DType::BF16 } else { DType::F16 }, &seeds)?;
    }
}
