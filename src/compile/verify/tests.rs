//! Faults that are planted in a right plan, for the verifier to find.

use std::sync::Arc;

use super::verify;
use crate::base::DType;
use crate::compile::{Arg, FusedKernel, Launch, Plan, Target, Work, plan};
use crate::graph::{Graph, Init, Precision};
use crate::nn::{Layer, Linear};

/// A small training step. In strict precision its matmuls are library calls, and in TF32 they are generated.
fn step(precision: Precision, target: Target) -> Plan {
    let g = Graph::new();
    let w = g.param("w", DType::F32, [16, 16], Init::Zeros);
    let loss = g.with_precision(precision, || {
        let hidden = w.get().index_select(0, g.input("rows", DType::I64, [32])).matmul(w).tanh();
        hidden.matmul(w).square().sum_all()
    });
    g.require_finite(loss);
    w.set(w - loss.grad(w));
    let plan = plan(&g.trace().unwrap(), target.into());
    assert_eq!(verify(&plan), Ok(()));
    plan
}

/// What the verifier says of `plan` with one launch changed.
fn with_change(plan: &mut Plan, number: usize, change: impl FnOnce(&mut Launch)) -> Result<(), String> {
    let original = plan.launches[number].clone();
    change(&mut plan.launches[number]);
    let verdict = verify(plan);
    plan.launches[number] = original;
    verdict
}

fn kernels(launch: &mut Launch) -> Vec<&mut FusedKernel> {
    match &mut launch.work {
        Work::Fused(kernels) => kernels.members.iter_mut().map(Arc::make_mut).collect(),
        Work::Sequences(sequences) => sequences.iter_mut().flat_map(|own| &mut own.stages).map(Arc::make_mut).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn every_edge_is_needed() {
    let mut plan = step(Precision::Strict, Target::Sm(90));
    assert!(plan.critical_path(|_| 1).len() < plan.launches.len(), "the plan has branches");
    for number in 0..plan.launches.len() {
        for edge in 0..plan.launches[number].after.len() {
            let verdict = with_change(&mut plan, number, |launch| {
                let removed = launch.after.remove(edge);
                launch.pdl_after.take_if(|before| *before == removed);
            });
            assert!(verdict.unwrap_err().contains("race"));
        }
    }
}

#[test]
fn a_missing_or_misplaced_argument_is_found() {
    let mut plan = step(Precision::Strict, Target::Sm(90));
    let gemm = plan.launches.iter().position(|launch| launch.work.is_library_call()).unwrap();
    let mut fault = |change: fn(&mut Vec<Arg>)| with_change(&mut plan, gemm, |own| change(&mut own.args)).unwrap_err();
    assert!(fault(|args| _ = args.pop()).contains("another number of arguments"));
    assert!(fault(|args| args.swap(1, 2)).contains("wrong kind"));
    assert!(fault(|args| args[0] = Arg::Absent).contains("wrong kind"));
    assert!(fault(|args| args[0] = Arg::Number(0)).contains("wrong kind"));
}

#[test]
fn a_load_before_the_wait_is_found_if_it_may_race() {
    let mut faults = Vec::new();
    for precision in [Precision::Strict, Precision::Tf32] {
        let mut plan = step(precision, Target::Sm(90));
        for number in 0..plan.launches.len() {
            // The planner marks all that it can, so marking one more argument that is read has to be wrong.
            let mut launch = plan.launches[number].clone();
            for (kernel, own) in kernels(&mut launch).into_iter().enumerate() {
                let loaded = own.accesses().map(|(param, _)| param).filter(|&param| own.accumulator != Some(param));
                let is_read =
                    |param: &usize| matches!(own.params[*param], super::super::Param::Buffer { written: false, .. });
                for param in loaded.filter(is_read).filter(|param| !own.prefetchable.contains(param)) {
                    let mark = |launch: &mut Launch| kernels(launch)[kernel].prefetchable.push(param);
                    faults.push(with_change(&mut plan, number, mark).unwrap_err());
                }
            }
            if let Work::Sequences(sequences) = &plan.launches[number].work
                && sequences[0].gemm.is_some_and(|gemm| gemm.prefetchable != [true; 2])
            {
                let verdict = with_change(&mut plan, number, |launch| {
                    let Work::Sequences(sequences) = &mut launch.work else { unreachable!() };
                    sequences[0].gemm.as_mut().unwrap().prefetchable = [true; 2];
                });
                faults.push(verdict.unwrap_err() + " in a GEMM");
            }
        }
    }
    for expected in ["PDL predecessor writes", "PDL predecessor writes in a GEMM", "behind a library call"] {
        assert!(faults.iter().any(|fault| fault.ends_with(expected)), "{expected}: {faults:?}");
    }
}

#[test]
fn a_load_of_what_the_launch_before_an_early_release_writes_is_found() {
    let g = Graph::new();
    let linear = |x, name| Linear::new(name, 512, 512).no_bias().forward(x);
    let first = linear(g.input("x", DType::F32, [1, 512]), "first");
    g.output("y", first + linear(linear(first, "second"), "third"));
    let mut plan = super::super::plan(&g.trace().unwrap(), Target::Sm(90).into());
    let third = plan.launches.iter().position(|launch| launch.unfinished(&plan.launches).count() == 2).unwrap();
    let [second, first] = Vec::from_iter(plan.launches[third].unfinished(&plan.launches))[..] else { unreachable!() };
    assert!(second.releases_early());
    let written = first.regions().find(|region| region.written).unwrap();
    let is_residual = |arg: &Arg| arg.region().is_some_and(|region| region.overlaps(written));
    let residual = plan.launches[third].args.iter().position(is_residual).unwrap();
    let verdict = with_change(&mut plan, third, |launch| kernels(launch)[0].prefetchable.push(residual));
    assert!(verdict.unwrap_err().ends_with("PDL predecessor writes"));
}

#[test]
fn an_early_start_is_found_where_none_is_possible() {
    let mut plan = step(Precision::Strict, Target::Sm(90));
    let mut start_early = |is_wanted: &dyn Fn(&Launch, &Launch) -> bool| {
        let mut edges =
            (0..plan.launches.len()).flat_map(|to| plan.launches[to].after.iter().map(move |&from| (from, to)));
        let (from, to) = edges.find(|&(from, to)| is_wanted(&plan.launches[from], &plan.launches[to])).unwrap();
        let verdict = with_change(&mut plan, to, |launch| {
            launch.pdl_after = Some(from);
            kernels(launch).into_iter().for_each(|kernel| kernel.prefetchable.clear());
        });
        verdict.unwrap_err()
    };
    assert!(start_early(&|_, to| to.work.is_library_call()).contains("may not wait"));

    let g = Graph::new();
    let w = g.param("w", DType::F32, [16, 16], Init::Zeros);
    g.require_finite(w.get());
    w.set(w * 0.5);
    let mut checked = super::super::plan(&g.trace().unwrap(), Target::Sm(90).into());
    let commit = checked.launches.len() - 1;
    let check = checked.launches.iter().position(Launch::may_set_latch);
    assert_eq!(checked.launches[commit].pdl_after, None);
    let verdict = with_change(&mut checked, commit, |launch| launch.pdl_after = check);
    assert!(verdict.unwrap_err().contains("reads the latch while"));

    let mut plan = step(Precision::Strict, Target::Sm(80));
    let last = plan.launches.len() - 1;
    let verdict = with_change(&mut plan, last, |launch| launch.pdl_after = launch.after.first().copied());
    assert!(verdict.unwrap_err().contains("on a device without it"));
}
