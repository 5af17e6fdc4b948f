//! Long unrolled loops give the right values, and their plans grow in step with their length.

use refrain::inspect::{Dump, Format, Stage};
use refrain::nn::{Layer, Linear, Lstm};
use refrain::optim::{Optimizer, Sgd};
use refrain::{DType, Graph, Init, Target, Tensor};
use serde_json::Value;

use crate::support::{assert_agrees, engine, figure};

const F32: DType = DType::F32;
const NORMAL: Init = Init::Normal { mean: 0.0, std: 1.0 };

/// The sum over a plan's launches.
fn total(g: &Graph, target: Target, of_launch: impl Fn(&Value) -> usize) -> usize {
    let plan = Dump::new(Stage::Plan).target(target).format(Format::Json).render(g).unwrap();
    serde_json::from_str::<Value>(&plan).unwrap()["nodes"].as_array().unwrap().iter().map(of_launch).sum()
}

/// How a recurrence keeps its states.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Keeping {
    Stacked,
    Scattered,
    /// At a start that only a launch knows, and with the last state read back from the buffer.
    ScatteredAndReadBack,
}

/// A recurrence, with its states and its gradient as outputs.
fn recurrence(steps: usize, keeping: Keeping) -> Graph {
    let g = Graph::new();
    let x = g.param("x", F32, [4, steps, 8], NORMAL);
    let offset = g.state("offset", DType::I64, [], Init::Zeros).get();
    let mut buffer = g.zeros(F32, [4, steps, 8]);
    let mut states: Vec<Tensor> = Vec::new();
    for step in 0..steps {
        let previous = match states.last() {
            None => g.zeros(F32, [4, 1, 8]),
            Some(_) if keeping == Keeping::ScatteredAndReadBack => buffer.narrow(1, step - 1, 1),
            Some(&state) => state,
        };
        let state = previous * 0.5 + x.get().narrow(1, step, 1);
        buffer = match keeping {
            Keeping::ScatteredAndReadBack => buffer.slice_scatter(state, 1, offset + step as i64),
            Keeping::Stacked | Keeping::Scattered => buffer.slice_scatter(state, 1, step as i64),
        };
        states.push(state);
    }
    let all = if keeping == Keeping::Stacked { g.concat(&states, 1) } else { buffer };
    g.output("states", all);
    g.output("gradient", all.square().sum_all().grad(x));
    g
}

#[test]
fn a_chain_of_scatters_gives_the_bits_of_a_concat() {
    let results = |keeping| {
        let run = engine().capture(&recurrence(40, keeping)).unwrap().replay().unwrap();
        ["states", "gradient"].map(|name| run.vec::<f32>(name).unwrap())
    };
    for keeping in [Keeping::Scattered, Keeping::ScatteredAndReadBack] {
        assert_eq!(results(keeping), results(Keeping::Stacked), "{keeping:?}");
        assert_agrees("the step", &recurrence(40, keeping));
    }
}

#[test]
fn a_chain_of_scatters_moves_bytes_in_proportion_to_its_length() {
    for target in [Target::Cpu, Target::Sm(90)] {
        for keeping in [Keeping::Scattered, Keeping::ScatteredAndReadBack] {
            let bytes =
                |steps| total(&recurrence(steps, keeping), target, |launch| launch["bytes"].as_u64().unwrap() as usize);
            assert!(bytes(160) < 5 * bytes(40), "{target} {keeping:?}");
        }
    }
}

#[test]
fn a_scatter_overwrites_nothing_that_is_still_needed() {
    let g = Graph::new();
    let mut buffer = g.zeros(F32, [64]);
    let mut middle = buffer;
    for step in 0..60 {
        buffer = buffer.slice_scatter(g.scalar("value", F32).reshape([1]) + step, 0, step % 50);
        middle = if step == 29 { buffer } else { middle };
    }
    g.output("both", g.stack(&[middle, buffer], 0));
    let mut step = engine().capture(&g).unwrap();
    step.set("value", 1.0).unwrap();
    let middle = (0..64).map(|i| if i < 30 { i + 1 } else { 0 });
    let end = (0..64).map(|i| {
        if i < 10 {
            i + 51
        } else if i < 50 {
            i + 1
        } else {
            0
        }
    });
    assert_eq!(step.replay().unwrap().vec::<f32>("both").unwrap(), Vec::from_iter(middle.chain(end).map(|i| i as f32)));
}

#[test]
fn steps_that_differ_in_a_literal_share_their_kernels() {
    let masked = |dtype, steps: i64| {
        let g = Graph::new();
        let lengths = g.state(
            "lengths",
            DType::I64,
            [3, 1],
            Init::Values(refrain::HostTensor::new(&[0_i64, 7, 500], [3, 1]).unwrap()),
        );
        let identity = g.state("scale", dtype, [1, 1], Init::Constant(1.0));
        let mut sum = g.zeros(dtype, [3, 1]);
        for step in 0..steps {
            sum = lengths.get().gt(step).if_else(sum.matmul(identity) + (step as f64 - 0.5), sum);
        }
        g.output("sum", sum.cast(DType::F64));
        g
    };
    for dtype in [F32, DType::F64] {
        let distinct = |steps| figure(&Dump::new(Stage::Plan).render(&masked(dtype, steps)).unwrap(), "distinct");
        assert_eq!(distinct(200), distinct(50));
        let sums = engine().capture(&masked(dtype, 50)).unwrap().replay().unwrap().vec::<f64>("sum").unwrap();
        assert_eq!(sums, [0.0, 17.5, 1200.0]);
    }
}

#[test]
fn literals_that_become_arguments_do_not_overfill_a_packed_launch() {
    let g = Graph::new();
    for i in 0..1100 {
        let v = g.state(format!("v{i}"), F32, [4], Init::Constant(1.0));
        v.set((v.get() * (i + 2) + (i + 3000)).minimum(i + 9000));
    }
    let engine = engine();
    Dump::new(Stage::Plan).render(&g).unwrap();
    engine.capture(&g).unwrap().replay().unwrap().wait().unwrap();
    assert_eq!(["v0", "v1099"].map(|name| engine.read::<f32>(name).unwrap()[3]), [3002.0, 5200.0]);
}

#[test]
fn hundreds_of_overlapping_slices_need_few_edges_each() {
    let lstm = |steps| {
        let g = Graph::new();
        Sgd::new(0.1).minimize(Lstm::new("r", 2, 2).forward(g.input("x", F32, [2, steps, 2])).square().mean_all());
        g
    };
    // With debug assertions, planning also verifies that the edges order all accesses.
    for target in [Target::Cpu, Target::Sm(90)] {
        let g = lstm(300);
        assert!(total(&g, target, |launch| launch["after"].as_array().unwrap().len()) < 3 * total(&g, target, |_| 1));
    }
    assert_agrees("the step", &lstm(300));
}

#[test]
fn a_gradient_after_many_updates_is_that_of_the_current_value() {
    let g = Graph::new();
    let w = g.param("w", DType::F64, [], Init::Constant(1.0));
    (0..50).for_each(|_| Sgd::new(0.25).minimize(w.get().square()));
    let engine = engine();
    engine.capture(&g).unwrap().replay().unwrap().wait().unwrap();
    assert_eq!(engine.read::<f64>("w").unwrap(), [0.5_f64.powi(50)]);
}

#[test]
fn a_concat_that_many_launches_write_is_checked() {
    let g = Graph::new();
    let parts: Vec<_> = (0..300).map(|i| g.input(format!("x{i}"), F32, [2, 3]).tanh()).collect();
    g.output("y", g.concat(&parts, 1) * 2.0);
    assert_agrees("the step", &g);
}

#[test]
fn the_cpu_decodes_from_16_bit_weights_without_a_widened_copy() {
    for dtype in [DType::BF16, DType::F16] {
        let g = Graph::new();
        let x = g.input("x", dtype, [3, 300]);
        let hidden = Linear::new("up", 300, 1000).dtype(dtype).forward(x);
        let down = g.param("down", dtype, [1010, 330], Init::Normal { mean: 0.0, std: 0.03 });
        g.output("y", hidden.matmul(down.get().narrow(0, 5, 1000).narrow(1, 3, 320)));
        g.output("whole", hidden.matmul(g.param("head", dtype, [1000, 170], NORMAL)));
        assert_agrees("the step", &g);

        let g = Graph::new();
        g.output("y", Linear::new("up", 300, 1000).dtype(dtype).forward(g.input("x", dtype, [1, 300])));
        assert!(figure(&Dump::new(Stage::Plan).target(Target::Cpu).render(&g).unwrap(), "workspace") < 300 * 1000);
    }
}
