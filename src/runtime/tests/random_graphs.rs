//! The fused plan of a random graph does what the reference interpreter does, in any legal order.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` run more or other graphs.

use std::collections::{BTreeSet, HashMap, HashSet};

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{engine, generator, random_topological_order};
use crate::base::{DType, Error, HostTensor, Result, Value, values_of};
use crate::compile::{ConvMethod, GeneratedGemm, GpuSpec, Machine, OpWork, Plan, Target, Work, budgeted, plan};
use crate::graph::{CoarseOp, Graph, Trace, taken_flag};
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

type FeedValues = HashMap<String, Vec<Value>>;

fn feeds(trace: &Trace, replay: u64) -> FeedValues {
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

fn in_half_the_memory(trace: &Trace, machine: Machine) -> Plan {
    budgeted(trace, machine, Some(&|plan| plan.workspace_bytes / 2))
}

fn check(float: DType, seeds: &[u64]) -> Result<()> {
    let g = Graph::new();
    let exact = generator::record(&g, float, seeds);
    let trace = g.trace()?;
    let parsed = reparsed(&g)?;
    let mut reference = Interpreter::new(SEED);
    let expected: Vec<_> = (0..REPLAYS).map(|replay| reference.launch(&trace, &feeds(&trace, replay))).collect();

    // The CPU can run a GPU's plan too, with its own reuse of memory, unless it has 16-bit matmuls.
    let own = engine().device().machine();
    let other = if float == float.wide() && own == Machine::Cpu { Target::Sm(90).into() } else { own };
    // A GPU with fewer multiprocessors and less memory gets other tiles, splits and fusions.
    let smaller = other.gpu().map(|gpu| {
        let t4 = GpuSpec::tabled(75);
        Machine::Gpu(GpuSpec {
            multiprocessors: t4.multiprocessors,
            bandwidth: t4.bandwidth,
            shared_bytes: gpu.shared_bytes.min(99 << 10),
            ..gpu
        })
    });
    let variants =
        [(own, 1), (own, 4), (other, 2), (other, 3), (other, 6)].into_iter().chain(smaller.map(|machine| (machine, 5)));
    for variant in variants.map(Some).chain([None]) {
        let engine = engine();
        engine.seed(SEED)?;
        let mut step = match variant {
            None => engine.capture(&g)?,
            Some((_, 1)) => engine.capture(&parsed)?,
            Some((machine, seed)) => {
                let plan = if seed == 6 { in_half_the_memory(&trace, machine) } else { plan(&trace, machine) };
                let order = random_topological_order(&plan, seed);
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
                let Some(want) = wanted.get(&port.name) else { continue };
                let Some(&exact) = exact.get(&port.name) else { continue };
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

    // On a correct back end, `Check` must find no mismatch.
    let mut random_feeds = Feeds::new(&g)?;
    random_feeds.make_up()?;
    let plans = HashSet::from([own, other]).into_iter().map(|machine| plan(&trace, machine));
    let repeating =
        Some(in_half_the_memory(&trace, own)).filter(|plan| plan.launches.iter().any(|launch| launch.is_repeat));
    for plan in plans.chain(repeating) {
        let engine = engine();
        match Check::new().run_step(&engine, &mut engine.build(plan, None)?, &random_feeds) {
            Ok(verdict) => assert!(verdict.mismatch().is_none(), "{verdict}"),
            Err(error) => {
                assert!(matches!(error, Error::IndexOutOfRange { .. } | Error::DivisionByZero { .. }), "{error}")
            }
        }
    }
    Ok(())
}

/// Prints the graph and parses the text. The result must print as the same text.
fn reparsed(g: &Graph) -> Result<Graph> {
    let text = Dump::new(Stage::Graph).render(g)?;
    let parsed = Graph::parse(&text)?;
    assert_eq!(Dump::new(Stage::Graph).render(&parsed)?, text);
    assert!(Diff::new(Stage::Graph).between(g, &parsed)?.is_empty());
    Dump::new(Stage::Plan).render(&parsed).map(|_| parsed)
}

pub(super) fn config(cases: u32) -> Config {
    let base = Config::default();
    let is_set = |name| std::env::var_os(name).is_some();
    Config {
        cases: if is_set("PROPTEST_CASES") { base.cases } else { cases },
        rng_seed: if is_set("PROPTEST_RNG_SEED") { base.rng_seed } else { FIRST_SEED },
        max_shrink_time: 20_000,
        failure_persistence: None,
        ..base
    }
}

fn seeds() -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec(any::<u64>().no_shrink(), 1..48)
}

/// Labels for the kernel templates, and the kinds of fusion, that a GPU's plan uses.
fn templates(plan: &Plan) -> impl Iterator<Item = String> {
    let mut found = Vec::new();
    for launch in &plan.launches {
        found.extend(launch.pdl_after.map(|_| "pdl".to_owned()));
        if let Some(OpWork::Conv(conv)) = launch.work.op() {
            let method = match conv.method {
                ConvMethod::Library => "cuDNN",
                ConvMethod::Direct => "direct",
                ConvMethod::Mma(_) => "mma",
                ConvMethod::Im2col(_) if conv.tf32 => "im2col in TF32",
                ConvMethod::Im2col(_) => "wgmma",
                ConvMethod::Depthwise(_) => "depthwise",
            };
            found.push(format!("{}, {method}", conv.op.name()));
        }
        let Work::Sequences(sequences) = &launch.work else { continue };
        for sequence in sequences {
            let first = if sequence.gemm.is_some() { "matmul" } else { sequence.stages[0].template() };
            found.extend((sequences.len() > 1).then(|| format!("{first}, fused horizontally")));
            found.extend(sequence.stages.get(1).map(|second| format!("{first}, then {}", second.template())));
            let Some(GeneratedGemm { gemm, prefetchable, .. }) = sequence.gemm else { continue };
            let transposes = [gemm.left, gemm.right].map(|side| if side.column_major { 't' } else { 'n' });
            found.extend([format!("{} bytes {}{}", gemm.dtype.size(), transposes[0], transposes[1])]);
            found.extend((gemm.batch > 1).then(|| "batch".to_owned()));
            found.extend(prefetchable.contains(&false).then(|| "operand that is not prefetchable".to_owned()));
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
        found.borrow_mut().extend(templates(&plan(&g.trace()?, Target::Sm(90).into())));
        Ok(())
    };
    let usual = || TestRunner::new(Config { cases: CASES, rng_seed: FIRST_SEED, ..config(CASES) });
    usual().run(&seeds(), |seeds| note(DType::F32, seeds)).unwrap();
    usual().run(&(seeds(), any::<bool>()), |(seeds, _)| note(DType::BF16, seeds)).unwrap();

    let layouts = [2, 4]
        .into_iter()
        .flat_map(|size| ["nn", "nt", "tn", "tt"].map(|transposes| format!("{size} bytes {transposes}")));
    let joins =
        ["matmul, then row", "row, then map", "map, then row", "pdl", "operand that is not prefetchable", "batch"];
    let horizontal_fusions = ["matmul", "map", "row", "column"].map(|first| format!("{first}, fused horizontally"));
    let wanted = BTreeSet::from_iter(
        layouts.chain(joins.map(str::to_owned)).chain(horizontal_fusions).chain(
            ["conv", "conv_transpose", "conv_weight"]
                .into_iter()
                .flat_map(|op| ["mma", "im2col in TF32", "wgmma", "depthwise"].map(|method| format!("{op}, {method}"))),
        ),
    );
    assert_eq!(Vec::from_iter(wanted.difference(&found.borrow())), [""; 0]);
}

proptest! {
    #![proptest_config(config(CASES))]

    #[test]
    fn in_f32(seeds in seeds()) {
        check(DType::F32, &seeds)?;
    }

    #[test]
    fn in_f64_with_gradients(seeds in seeds()) {
        check(DType::F64, &seeds)?;
    }

    #[test]
    fn in_16_bits(seeds in seeds(), is_bf16 in any::<bool>()) {
        check(if is_bf16 { DType::BF16 } else { DType::F16 }, &seeds)?;
    }
}
