//! What only large transformers get: persistent GEMMs, hosted sums of columns, joined layers. A plan for an H100 with two
//! multiprocessors has these at sizes that the reference interpreter can take, and a real GPU runs that plan as well.

use super::{engine, random_topological_order};
use crate::base::DType;
use crate::base::random::Packing;
use crate::compile::{
    Buffer, GemmTiling, GeneratedGemm, GpuSpec, KernelSequence, Launch, Machine, OpWork, Plan, Work, budgeted, plan,
};
use crate::graph::{Graph, Init, Op, Tensor, Trace};
use crate::inspect::{Check, Feeds};
use crate::nn::{Attention, Layer, Linear, Rotary};
use crate::optim::{AdamW, Optimizer};
use crate::{Device, Engine};

pub(super) fn noise<'g>(g: &'g Graph, name: &str, dtype: DType, shape: &[usize]) -> Tensor<'g> {
    let std = (shape[shape.len() - 1] as f64).powf(-0.25);
    g.state(name, dtype, shape, Init::Normal { mean: 0.0, std }).get()
}

pub(super) fn small_gpu() -> Machine {
    small_gpus()[0]
}

/// The second has a clock so slow that its persistent GEMMs are long, and take clusters.
pub(super) fn small_gpus() -> [Machine; 2] {
    let own = engine().device().machine().gpu().unwrap_or(GpuSpec::tabled(90));
    let small = GpuSpec { multiprocessors: 2, bandwidth: 50, ..own };
    [small, GpuSpec { clock_mhz: 15, bandwidth: 8, ..small }].map(Machine::Gpu)
}

/// Asserts that each launch of the small GPU's plan is right, and that the outputs are those of the CPU's plan, which has
/// none of the rewrites, within `tolerance` of the largest.
pub(super) fn compared(g: &Graph, tolerance: f32) -> Plan {
    compared_as(g, tolerance, |trace| plan(trace, small_gpu()))
}

pub(super) fn compared_as(g: &Graph, tolerance: f32, planned: impl Fn(&Trace) -> Plan) -> Plan {
    let trace = g.trace().unwrap();
    let [reference, own] = [Engine::new(Device::cpu()).unwrap(), engine()];
    [&reference, &own].iter().for_each(|engine| engine.seed(1).unwrap());
    let mut steps = [reference.capture(g).unwrap(), own.build(planned(&trace), None).unwrap()];
    let runs = steps.each_mut().map(|step| step.replay().unwrap());
    for (port, _) in &trace.outputs {
        let [want, got] = runs.each_ref().map(|run| run.vec::<f32>(&port.name).unwrap());
        let largest = want.iter().fold(0.0, |most, x| x.abs().max(most));
        assert!(largest > 0.0, "{}", port.name);
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= tolerance * largest;
        assert_eq!(want.iter().zip(&got).find(|&pair| !is_close(pair)), None, "{}, up to {largest}", port.name);
    }
    let verdict = Check::new().run_step(&own, &mut steps[1], &Feeds::new(g).unwrap()).unwrap();
    assert!(verdict.mismatch().is_none(), "{verdict}");
    planned(&trace)
}

/// Whether the epilogue reads results at two positions.
pub(super) fn swaps_columns(gemm: &KernelSequence) -> bool {
    let epilogue = &gemm.stages[0];
    epilogue.accesses().filter(|&(param, _)| epilogue.accumulator == Some(param)).count() == 2
}

pub(super) fn sequences(plan: &Plan) -> impl Iterator<Item = &KernelSequence> {
    plan.launches
        .iter()
        .flat_map(|launch| if let Work::Sequences(sequences) = &launch.work { &sequences[..] } else { &[] })
}

pub(super) fn persistent(plan: &Plan) -> Vec<&KernelSequence> {
    sequences(plan).filter(|sequence| sequence.gemm.is_some_and(|gemm| gemm.persistent().is_some())).collect()
}

pub(super) fn has_clusters(plan: &Plan) -> bool {
    let cluster = |own: GeneratedGemm| Some(own.persistent()?.cluster(&own.gemm, plan.machine.gpu()?));
    sequences(plan).any(|sequence| sequence.gemm.and_then(cluster) > Some(1))
}

pub(super) fn has_wgmma() -> bool {
    let has = small_gpu().gpu().is_some_and(GpuSpec::has_wgmma);
    if !has {
        eprintln!("skipped: only sm_90 has persistent GEMMs");
    }
    has
}

#[test]
fn persistent_gemms_take_every_layout_and_ragged_edges() {
    let sizes = [[256, 384, 128], [248, 376, 120], [512, 128, 184], [376, 376, 56], [256, 384, 448], [504, 184, 392]];
    for (number, [m, n, k]) in sizes.into_iter().cycle().take(12).enumerate().filter(|_| has_wgmma()) {
        let is_deep = k > 256;
        let dtype = if number % 3 == 2 { DType::F16 } else { DType::BF16 };
        let g = Graph::new();
        // Each operand is a part of a wider matrix.
        let operand = |name, rows, columns, is_transposed: bool| {
            let [outer, inner] = if is_transposed { [columns, rows] } else { [rows, columns] };
            let part = noise(&g, name, dtype, &[outer, inner + 16]).narrow(1, 8, inner);
            if is_transposed { part.t() } else { part }
        };
        let sums = operand("left", m, k, number >= 6).matmul(operand("right", k, n, number % 2 == 0));
        let scaled = (sums + noise(&g, "bias", dtype, &[n])) * noise(&g, "scales", dtype, &[m, 1]);
        g.output("y", scaled.cast(DType::F32) + noise(&g, "residual", DType::F32, &[m, n]));
        let plan = compared_as(&g, 0.02, |trace| plan(trace, small_gpus()[usize::from(is_deep)]));
        assert_eq!(
            (persistent(&plan).len(), plan.launches.len(), has_clusters(&plan)),
            (1, 1, is_deep),
            "case {number}"
        );
    }
}

#[test]
fn a_few_rows_stream_large_weights() {
    let gpu = small_gpu().gpu().unwrap();
    for [m, n, k] in [[2, 72, 2048], [8, 24, 4808], [13, 104, 2200]].into_iter().filter(|_| gpu.has_mma()) {
        let g = Graph::new();
        let sums = noise(&g, "x", DType::BF16, &[m, k]).matmul(noise(&g, "weights", DType::BF16, &[n, k]).t());
        g.output("y", (sums + noise(&g, "bias", DType::BF16, &[n])).relu().cast(DType::F32));
        let plan = compared(&g, 0.02);
        let own = sequences(&plan).find_map(|sequence| sequence.gemm).unwrap();
        assert!(own.small().is_some() && own.small() == GemmTiling::streaming(&own.gemm, gpu), "{m} by {n}");
    }
}

#[test]
fn an_epilogue_takes_an_activation_its_gradient_and_the_sums_for_the_bias() {
    for [m, n, k] in [[256, 384, 192], [448, 184, 320]].into_iter().filter(|_| has_wgmma()) {
        let g = Graph::new();
        let [x, gradient] = ["x", "gradient"].map(|name| noise(&g, name, DType::BF16, &[m, k]));
        let [up, down] = ["up", "down"].map(|name| noise(&g, name, DType::BF16, &[n, k]));
        let bias = noise(&g, "bias", DType::BF16, &[n]);
        let hidden = x.matmul(up.t()) + bias;
        let is_kept = g.call("draw", || g.uniform_from(None, Packing::Neighbours, DType::F32, &[m, n])).ge(0.25);
        let active = is_kept.if_else(hidden.relu(), 0);
        let loss = (active * gradient.matmul(down.t())).sum_all();
        for (name, value) in [("active", active), ("hidden", loss.grad(hidden)), ("bias", loss.grad(bias))] {
            g.output(name, value.cast(DType::F32));
        }
        let plan = compared(&g, 0.02);
        let sums = persistent(&plan).iter().map(|gemm| gemm.stages[0].summed_params().len()).sum::<usize>();
        assert_eq!((persistent(&plan).len(), sums), (2, 1), "{m} by {n}");
    }
}

#[test]
fn an_epilogue_takes_the_rotary_embeddings() {
    let cases = [(4, 1, 32, 0, false), (2, 2, 64, 1, true), (6, 3, 16, 2, false), (4, 1, 64, 2, true)];
    for (heads, kv_heads, size, spelling, has_bias) in cases.into_iter().filter(|_| has_wgmma()) {
        let g = Graph::new();
        let [batch, length, width] = [2, 124, 192];
        let x = (noise(&g, "x", DType::F32, &[batch, length, width]).rms_norm(1e-5) / 4).cast(DType::BF16);
        let mut all = x.matmul(noise(&g, "weight", DType::BF16, &[(heads + 2 * kv_heads) * size, width]).t());
        if has_bias {
            all += noise(&g, "bias", DType::BF16, &[all.size(-1)]);
        }
        let [q, k, v] = [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)].map(|(first, count)| {
            all.narrow(-1, first * size, count * size).unflatten(-1, (count, size)).transpose(1, 2)
        });
        let [cos, sin] = ["cos", "sin"].map(|name| noise(&g, name, DType::F32, &[batch, 1, length, size]));
        let [q, k] = [q, k].map(|x| match spelling {
            0 => Rotary::new().apply(x, g.arange(length)),
            1 => Rotary::new().interleaved().apply(x, g.arange(length)),
            _ => {
                let halves = x.chunk(2, -1);
                (x * cos + g.concat(&[-halves[1], halves[0]], -1) * sin).cast(DType::BF16)
            }
        });
        g.output("y", Attention::new().causal().apply(q, k, v).cast(DType::F32));
        assert!(swaps_columns(persistent(&plan(&g.trace().unwrap(), small_gpu()))[0]), "{size}, {spelling}");
        // The CPU cannot run a GPU's attention in 16 bits, so it plans the rewritten graph anew.
        let is_on_gpu = engine().device().machine().gpu().is_some();
        compared_as(&g, 0.02, |trace| match plan(trace, small_gpu()) {
            own if is_on_gpu => own,
            own => plan(&own.trace, Machine::Cpu),
        });
    }
}

#[test]
fn an_epilogue_reads_other_columns_only_of_its_own_tile() {
    for (n, distance, is_fused) in [(384, 1, true), (376, 4, true), (384, 96, true), (384, 192, false)] {
        let g = Graph::new();
        let sums = noise(&g, "left", DType::BF16, &[248, 128]).matmul(noise(&g, "right", DType::BF16, &[128, n]));
        let swapped = sums.unflatten(1, (-1, 2, distance)).flip(2).flatten(1);
        g.output("y", (sums + 2.0 * swapped).cast(DType::F32));
        let plan = compared(&g, 0.02);
        assert!(!has_wgmma() || swaps_columns(persistent(&plan)[0]) == is_fused, "{distance} apart");
    }
}

#[test]
fn a_norm_s_backward_pass_is_one_pass_over_memory() {
    for [rows, columns] in [[384, 32], [512, 96], [96, 101], [80, 576], [48, 1032], [32, 2500], [32, 8192]] {
        let g = Graph::new();
        let [x, gradient] = ["x", "gradient"].map(|name| noise(&g, name, DType::F32, &[rows, columns]));
        let [bias, scale, shift] = ["bias", "scale", "shift"].map(|name| noise(&g, name, DType::F32, &[columns]));
        let loss = (((x + bias).layer_norm(1e-5) * scale + shift) * gradient).sum_all();
        for (name, value) in [("x", x), ("bias", bias), ("scale", scale), ("shift", shift)] {
            g.output(name, loss.grad(value));
        }
        let plan = compared(&g, 2e-5);
        let hosted: usize = sequences(&plan).map(|sequence| sequence.stages[0].summed_params().len()).sum();
        assert!(hosted >= 2, "{rows} by {columns}: {hosted}");
    }
}

#[test]
fn layers_that_share_their_input_become_one() {
    for (is_transposed, is_gated) in [(true, false), (false, false), (true, true), (false, true)] {
        let g = Graph::new();
        let x = noise(&g, "x", DType::F32, &[4, 10, 16]);
        let widths = if is_gated { [24, 24, 8] } else { [24, 8, 16] };
        let mut trained = vec![x];
        let [a, b, c] = [0, 1, 2].map(|number| {
            let shape = if is_transposed { [widths[number], 16] } else { [16, widths[number]] };
            let weight = noise(&g, &format!("weight{number}"), DType::F32, &shape);
            let bias = noise(&g, &format!("bias{number}"), DType::F32, &[widths[number]]);
            let y = x.matmul(if is_transposed { weight.t() } else { weight });
            trained.extend([weight].into_iter().chain((number != 1).then_some(bias)));
            if number != 1 { y + bias } else { y }
        });
        let first = if is_gated { (a.silu() * b).sum_all() } else { a.sin().sum_all() + b.cos().sum_all() };
        let loss = first + c.tanh().sum_all() + x.square().sum_all();
        g.output("loss", loss);
        trained.iter().enumerate().for_each(|(number, &each)| g.output(format!("gradient{number}"), loss.grad(each)));
        let dag = compared(&g, 2e-5).trace.dag;
        let matmuls = dag.ids().filter(|&id| dag[id].op.precision().is_some()).count();
        assert_eq!(matmuls, if is_gated { 5 } else { 3 }, "{is_transposed}, {is_gated}");
    }
}

#[test]
fn attention_sums_the_columns_of_its_gradients_for_the_biases() {
    // The heads of queries and of keys, their size, and whether the three come from one layer.
    let cases = [(2, 2, 64, true), (4, 2, 24, true), (3, 1, 20, true), (2, 2, 32, false)];
    for (heads, kv_heads, size, is_packed) in cases.into_iter().filter(|_| has_wgmma()) {
        let g = Graph::new();
        let widths = [heads, kv_heads, kv_heads].map(|heads| heads * size);
        let mut biases = Vec::new();
        let mut biased = |name: &str, width: usize| {
            biases.push(noise(&g, &format!("{name} bias"), DType::BF16, &[width]));
            noise(&g, name, DType::BF16, &[2, 128, width]) + biases[biases.len() - 1]
        };
        let packed = is_packed.then(|| biased("qkv", widths.iter().sum()));
        let [q, k, v] = [0, 1, 2].map(|i| {
            let part = packed.map(|packed| packed.narrow(2, widths[..i].iter().sum::<usize>(), widths[i]));
            part.unwrap_or_else(|| biased(["q", "k", "v"][i], widths[i])).unflatten(2, (widths[i] / size, size))
        });
        let [q, k, v] = [q, k, v].map(|x| x.transpose(1, 2));
        let mixed = Attention::new().causal().apply(q, k, v);
        let loss = (mixed * noise(&g, "above", DType::BF16, &[2, heads, 128, size])).sum_all();
        // The keys' own gradient is only rounding errors, so all are compared as one.
        g.output("biases", g.concat(&Vec::from_iter(biases.iter().map(|&bias| loss.grad(bias))), 0).cast(DType::F32));
        let on_gpu = engine().device().machine().gpu().is_some();
        let plan = if on_gpu { compared(&g, 0.03) } else { plan(&g.trace().unwrap(), small_gpu()) };
        let sums_all =
            |launch: &Launch| matches!(launch.work.op(), Some(OpWork::Attention(op)) if op.sums == [true; 3]);
        assert!(plan.launches.iter().any(sums_all), "{heads} heads of {size}");
    }
}

#[test]
fn swapping_the_halves_of_a_head_needs_no_buffer() {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F32, &[2, 40, 3, 16]);
    let [sin, gradient] =
        [("sin", 1), ("gradient", 3)].map(|(name, heads)| noise(&g, name, DType::F32, &[heads, 40, 16]));
    let heads = x.permute((0, 2, 1, 3));
    let [low, high] = [0, 8].map(|start| heads.narrow(3, start, 8));
    let rotated = heads + g.cat(&[-high, low], 3) * sin;
    g.output("rotated", rotated);
    g.output("gradient", (rotated * gradient).sum_all().grad(x));
    let dag = compared(&g, 1e-6).trace.dag;
    assert!(!dag.ids().any(|id| matches!(dag[id].op, Op::Concat { .. } | Op::SliceScatter { .. })));
}

#[test]
fn updates_follow_their_gradients_but_no_check_follows_an_update() {
    let record = |checks_gradient: bool| {
        let g = Graph::new();
        let labels = g.input("labels", DType::I64, [4]);
        let layers = [0, 1, 2, 3].map(|number| Linear::new(format!("layer{number}"), 320, 320));
        let x = noise(&g, "x", DType::F32, &[4, 320]);
        let loss = layers.iter().fold(x, |x, layer| layer.forward(x).tanh()).cross_entropy(labels);
        if checks_gradient {
            g.require_finite(loss.grad(x));
        }
        AdamW::new(0.01).minimize(loss);
        g.trace().unwrap()
    };
    let commits = |plan: &Plan| plan.launches.iter().filter(|launch| launch.work.commits()).count();
    let trace = record(false);
    assert!(commits(&plan(&trace, small_gpu())) >= 3);
    let checked = plan(&record(true), small_gpu()).launches;
    assert!(checked.iter().position(|launch| launch.work.commits()) > checked.iter().rposition(Launch::may_set_latch));

    // Under a budget, all updates come last.
    let plans = [plan(&trace, small_gpu()), budgeted(&trace, small_gpu(), Some(&|_| usize::MAX))];
    assert_eq!(commits(&plans[1]), 1);
    let [early, late] = plans.map(|plan| {
        let engine = engine();
        engine.seed(1).unwrap();
        let order = random_topological_order(&plan, 1);
        let mut step = engine.build(plan, Some(&order)).unwrap();
        for label in [3_i64, 320, 5] {
            step.feed("labels", &[0, 1, 2, label]).unwrap();
            assert_eq!(step.replay().unwrap().wait().is_ok(), label < 320);
        }
        ["layer0.weight", "layer3.weight"].map(|name| engine.read::<f32>(name).unwrap())
    });
    assert!(early == late);
}

#[test]
fn large_logits_are_computed_a_few_rows_at_a_time() {
    for (is_transposed, smoothing, unused) in [(true, 0.0, 0), (false, 0.1, 0), (true, 0.1, 1)] {
        let g = Graph::new();
        let x = noise(&g, "x", DType::F32, &[5, 50 + unused, 4]);
        let weight = noise(&g, "weight", DType::F32, &if is_transposed { [1001, 4] } else { [4, 1001] });
        let bias = noise(&g, "bias", DType::F32, &[1001]);
        let logits = (x.matmul(if is_transposed { weight.t() } else { weight }) + bias).narrow(1, 0, 50);
        let labels = (g.arange(250) * 37 % 1001).reshape((5, 50));
        let spread = -logits.log_softmax(-1).mean(-1).mean_all();
        let loss = logits.reshape((250, 1001)).cross_entropy(labels.flatten(0)) + smoothing * spread;
        g.output("loss", loss);
        [("x", x), ("weight", weight), ("bias", bias)]
            .into_iter()
            .for_each(|(name, value)| g.output(name, loss.grad(value)));
        let plan = compared(&g, 2e-5);
        let elements = |buffer: &Buffer| if let Buffer::Node(id) = *buffer { plan.trace.dag[id].count() } else { 0 };
        let largest = plan.places.keys().map(elements).max().unwrap();
        assert!(largest < 250 * 1001 / 2, "{largest}");
    }
}

#[test]
fn an_activation_is_given_again_if_the_step_keeps_its_gradients() {
    let workspace = |keeps_gradients: bool| {
        let g = Graph::new();
        let mut x = g.input("x", DType::BF16, [4096, 256]);
        let weights = [0, 1, 2, 3].map(|layer| {
            [[256, 2048], [2048, 256]]
                .map(|shape| g.param(format!("{layer}{shape:?}"), DType::BF16, shape, Init::Zeros))
        });
        weights.iter().for_each(|&[up, down]| x = x.matmul(up.get()).gelu().matmul(down.get()));
        let grads = x.cast(DType::F32).square().sum_all().grads(weights.as_flattened());
        for (number, (_, gradient)) in grads.iter().enumerate() {
            let gradient = gradient.cast(DType::F32);
            let kept = g.state(format!("kept{number}"), DType::F32, gradient.shape(), Init::Zeros);
            kept.set(if keeps_gradients { gradient } else { kept.get() + gradient });
        }
        plan(&g.trace().unwrap(), crate::Target::Sm(90).into()).workspace_bytes
    };
    let activation = 4096 * 2048 * 2;
    assert!(workspace(true) + activation * 3 / 4 <= workspace(false));
}

#[test]
fn fast_functions_keep_to_their_bounds() {
    let g = Graph::new();
    let steps = (g.arange(8192) - 4096).cast(DType::F32) * noise(&g, "scale", DType::F32, &[1]).abs().clamp(1, 1);
    let x = (steps * steps.abs() / 200_000.0).cast(DType::BF16).cast(DType::F32);
    for (name, y) in [("exp", x.exp()), ("sigmoid", x.sigmoid()), ("erf", 1.0 + x.erf()), ("tanh", 1.0 + x.tanh())] {
        g.output(name, y);
    }
    // This one needs its digits near 0.
    g.output("tanh alone", (x * 0.5).tanh());
    let dag = compared(&g, 2e-5).trace.dag;
    assert_eq!(dag.ids().filter(|&id| dag[id].op.name().starts_with("fast_")).count(), 4);
}
