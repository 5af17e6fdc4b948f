//! Deep matmuls, long sorts and scans, large scatters and transposes, whose plans for a GPU take forms that small graphs never reach.

use std::collections::HashSet;

use super::engine;
use crate::base::DType;
use crate::compile::{AtomicPass, Machine, OpWork, Plan, ScatterForm, SortMethod, Target, Work, plan};
use crate::graph::{Graph, Init, Precision, Reduction, Tensor};
use crate::inspect::{Check, Feeds};

const ACCUMULATES: ScatterForm = ScatterForm::Atomic(AtomicPass::Accumulate);

fn noise<'g>(g: &'g Graph, name: &str, dtype: DType, shape: &[usize]) -> Tensor<'g> {
    g.state(name, DType::F32, shape, Init::Normal { mean: 0.0, std: 100.0 }).get().cast(dtype)
}

/// Compares each launch with the reference, and returns the plan for an H100. The CPU runs that too, if it `can`.
fn checked(g: &Graph, cpu_can: bool) -> Plan {
    let trace = g.trace().unwrap();
    let own = engine().device().machine();
    let h100 = Machine::from(Target::Sm(90));
    for machine in HashSet::from([own, if cpu_can && own == Machine::Cpu { h100 } else { own }]) {
        let engine = engine();
        let step = if machine == own { engine.capture(g) } else { engine.build(plan(&trace, machine), None) };
        let verdict = Check::new().steps(1).run_step(&engine, &mut step.unwrap(), &Feeds::new(g).unwrap()).unwrap();
        assert!(verdict.mismatch().is_none(), "{verdict}");
    }
    plan(&trace, h100)
}

/// `Check` trusts the rewrites. This compares the `f64` outputs of the plan for an H100 with those of the plan for the CPU.
fn assert_plans_agree(g: &Graph) {
    let trace = g.trace().unwrap();
    let outputs = [Machine::Cpu, Target::Sm(90).into()].map(|machine| {
        let engine = crate::Engine::new(crate::Device::cpu()).unwrap();
        let run = engine.build(plan(&trace, machine), None).unwrap().replay().unwrap();
        Vec::from_iter(trace.outputs.iter().flat_map(|(port, _)| run.vec::<f64>(&port.name).unwrap()))
    });
    let largest = outputs[0].iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most));
    assert!(outputs[0].iter().zip(&outputs[1]).all(|(a, b)| a == b || (a - b).abs() <= 1e-12 * largest));
}

fn count(plan: &Plan, is_wanted: impl Fn(&OpWork) -> bool) -> usize {
    plan.launches.iter().filter(|launch| launch.work.op().is_some_and(&is_wanted)).count()
}

#[test]
fn deep_matmuls_are_split_with_wide_partial_sums() {
    let types = [
        (DType::F64, Precision::Strict),
        (DType::F32, Precision::Strict),
        (DType::F32, Precision::Tf32),
        (DType::BF16, Precision::Strict),
        (DType::F16, Precision::Strict),
    ];
    for ((dtype, precision), [m, k, n]) in
        types.into_iter().flat_map(|each| [[3, 20_011, 24], [70, 40_200, 33]].map(|sizes| (each, sizes)))
    {
        let g = Graph::new();
        let [a, b] =
            [("a", m), ("b", n)].map(|(name, lines)| (noise(&g, name, dtype, &[k, lines]) / 100.0).cast(dtype));
        let [c, d] =
            [("c", m), ("d", n)].map(|(name, lines)| (noise(&g, name, dtype, &[lines, k]) / 100.0).cast(dtype));
        g.with_precision(precision, || {
            g.output("of rows", a.t().matmul(b));
            g.output("of columns", c.matmul(d.t()));
        });
        let plan = checked(&g, dtype == dtype.wide());
        let gemms = plan.launches.iter().flat_map(|launch| match &launch.work {
            Work::Sequences(sequences) => sequences.iter().filter_map(|sequence| Some(sequence.gemm?.gemm)).collect(),
            work => {
                Vec::from_iter(work.op().and_then(|op| if let OpWork::Gemm(gemm) = op { Some(*gemm) } else { None }))
            }
        });
        let gemms = Vec::from_iter(gemms);
        assert_eq!(gemms.iter().map(|gemm| gemm.batch * gemm.k).sum::<usize>(), 2 * k, "{gemms:?}");
        let is_part =
            |gemm: &crate::compile::Gemm| gemm.k < k / 4 && [gemm.dtype, gemm.result_dtype] == [dtype, dtype.wide()];
        assert!(gemms.iter().all(is_part), "{gemms:?}");
        if dtype == DType::F64 {
            assert_plans_agree(&g);
        }
    }
}

#[test]
fn sorts_of_any_length_agree_with_the_reference() {
    let sizes = [[700, 2, 1], [9, 33, 5], [3, 2048, 1], [1, 2049, 3], [2, 9000, 1], [1, 70_001, 1]];
    for (dtype, shape) in
        [DType::F32, DType::F64, DType::I64].into_iter().flat_map(|dtype| sizes.map(|shape| (dtype, shape)))
    {
        let g = Graph::new();
        // Rounding makes many keys equal.
        let keys = noise(&g, "keys", DType::F32, &shape).round().cast(dtype);
        g.output("all", keys.argsort(1));
        for k in [2, 300, 600, 5000].into_iter().filter(|&k| k <= shape[1]) {
            g.output(k.to_string(), keys.topk(k, 1).1);
        }
        checked(&g, true);
    }
}

#[test]
fn the_gradient_of_a_sort_takes_no_further_sort() {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F64, &[2, 3000, 2]);
    let list = noise(&g, "list", DType::F64, &[3000]);
    for (name, x, y) in [("sort", x, x.sort(1).0), ("top", x, x.topk(40, 1).0), ("list", list, list.topk(9, 0).0)] {
        g.output(name, y.square().sum_all().grad(x));
    }
    let plan = checked(&g, true);
    assert_eq!(count(&plan, |op| matches!(op, OpWork::Sort(pass) if pass.is_first)), 3);
    assert_eq!(count(&plan, |op| matches!(op, OpWork::SortedScatter(_))), 0);
    assert_plans_agree(&g);
}

#[test]
fn scatters_by_the_same_indices_share_a_sort_and_store_no_gather() {
    let g = Graph::new();
    let [nodes, edges] = [500, 6000];
    let h = noise(&g, "h", DType::F64, &[nodes, 12]);
    let [from, to] = [7, 13].map(|factor| (g.arange(edges) * g.arange(edges) * factor) % nodes as i64);
    let passed = (0..3).fold(h, |h, _| h.index_add(0, to, h.index_select(0, from)) / 10.0);
    g.output("h", passed);
    g.output("gradient", passed.square().sum_all().grad(h));
    let plan = checked(&g, true);
    assert_eq!(count(&plan, |op| matches!(op, OpWork::Sort(pass) if pass.is_first)), 2);
    assert!(plan.workspace_bytes < edges * 12 * DType::F64.size() * 2, "{}", plan.workspace_bytes);
    assert_plans_agree(&g);
}

#[test]
fn narrow_skewed_and_elementwise_scatters_agree_with_the_reference() {
    for (dtype, len, size, width) in [(DType::F32, 70_000, 3, 1), (DType::F64, 9000, 400, 5), (DType::I64, 5000, 2, 8)]
    {
        let g = Graph::new();
        let values = noise(&g, "values", dtype, &[2, len, width]);
        let base = noise(&g, "base", dtype, &[2, size, width]);
        let skewed =
            |name, shape: &[usize]| (noise(&g, name, DType::F32, shape) / 50.0).exp().cast(DType::I64) % size as i64;
        let each = skewed("each", &[2, len, width]);
        g.output("rows", base.index_add(1, skewed("rows", &[len]), values));
        g.output("elements", base.scatter_add(1, each, values));
        g.output("maxima", base.scatter_reduce(1, each, values, Reduction::Max, false));
        let plan = checked(&g, true);
        let by_atomics = count(
            &plan,
            |op| matches!(op, OpWork::Scatter(kernel) if kernel.form == ACCUMULATES && kernel.dtype == dtype),
        );
        assert_eq!(by_atomics > 0, dtype != DType::F64);
        assert_eq!(count(&plan, |op| matches!(op, OpWork::Scatter(kernel) if kernel.form == ScatterForm::Folding)), 0);
        if dtype == DType::F64 {
            assert_plans_agree(&g);
        }
    }
}

#[test]
fn large_matmuls_of_odd_sizes_are_padded() {
    let g = Graph::new();
    let [rows, inputs, outputs] = [1500, 1001, 2047];
    // Small integers give the same sums in any order and precision.
    let small = |shape: [usize; 2]| (g.arange(shape[0] * shape[1]) % 7 - 3).cast(DType::F32).reshape(shape);
    let [x, w, above] = [[rows, inputs], [outputs, inputs], [rows, outputs]].map(small);
    g.with_precision(Precision::Tf32, || {
        let products = [x.matmul(w.t()), above.matmul(w), above.t().matmul(x)];
        products.into_iter().enumerate().for_each(|(number, product)| g.output(number.to_string(), product));
    });
    let trace = g.trace().unwrap();
    let for_h100 = plan(&trace, Target::Sm(90).into());
    assert_eq!(count(&for_h100, |op| matches!(op, OpWork::Gemm(gemm) if gemm.k % 4 == 0 && gemm.n % 4 == 0)), 3);
    let cpu = crate::Engine::new(crate::Device::cpu()).unwrap();
    let padded = if engine().device().is_cuda() { engine().capture(&g) } else { cpu.build(for_h100, None) };
    let [plain, padded] = [cpu.capture(&g), padded].map(|step| step.unwrap().replay().unwrap());
    assert!(["0", "1", "2"].iter().all(|name| plain.vec::<f32>(name) == padded.vec::<f32>(name)));
}

#[test]
fn a_scatter_into_a_large_table_stores_only_the_rows_that_it_names() {
    let g = Graph::new();
    let [len, size, width] = [300, 9000, 260];
    let indices = g.arange(len) * g.arange(len) % 1500 * 6;
    let values = noise(&g, "values", DType::F64, &[len, width]);
    g.output("sums", g.zeros(DType::F64, [size, width]).index_add(0, indices, values).sum(1));
    let plan = checked(&g, true);
    assert!(plan.workspace_bytes < size * width, "{}", plan.workspace_bytes);
    assert_plans_agree(&g);
}

#[test]
fn a_small_top_k_selects_before_it_sorts() {
    for (dtype, shape, k) in
        [(DType::F32, [2, 30_001, 1], 200), (DType::F64, [3, 700, 2], 9), (DType::I64, [1, 4097, 1], 600)]
    {
        let g = Graph::new();
        let x = noise(&g, "x", dtype, &shape);
        let with_ties = (x.cast(DType::F32) / 150.0).round();
        [("distinct", x), ("with ties", with_ties)].into_iter().for_each(|(name, x)| g.output(name, x.topk(k, 1).1));
        let plan = checked(&g, true);
        assert_eq!(
            count(&plan, |op| matches!(op, OpWork::Sort(pass) if pass.is_first && pass.method == SortMethod::Select)),
            2
        );
    }
}

#[test]
fn atomic_scatters_keep_each_rows_own_scale_and_what_is_not_finite() {
    let [inf, nan, max] = [f32::INFINITY, f32::NAN, f32::MAX];
    let rows = [
        [1e30, 2e30],
        [1e-30, 2e-30],
        [1e-45, 3e-45],
        [-1.0, -1e-7],
        [max, max],
        [max, -max],
        [inf, -5.0],
        [-inf, -inf],
        [inf, -inf],
        [nan, inf],
    ];
    const REPEATS: usize = 300;
    let values = rows.as_flattened().repeat(REPEATS);
    let size = rows.len() * REPEATS;
    let g = Graph::new();
    let values = g.data("values", DType::F32, [2 * size], Init::values(&values)).get();
    let indices = g.arange(2 * size).floor_divide(2);
    let base = g.zeros(DType::F32, [size]);
    g.output("sums", base.index_add(0, indices, values));
    g.output("maxima", base.scatter_reduce(0, indices, values, Reduction::Max, false));
    let plan = plan(&g.trace().unwrap(), Target::Sm(90).into());
    assert!(count(&plan, |op| matches!(op, OpWork::Scatter(kernel) if kernel.form == ACCUMULATES)) >= 2);
    let run = engine().capture(&g).unwrap().replay().unwrap();
    let [sums, maxima] = ["sums", "maxima"].map(|name| run.vec::<f32>(name).unwrap());
    for ((sum, maximum), &[a, b]) in sums.into_iter().zip(maxima).zip(rows.iter().cycle()) {
        let exact = [a + b, if a.is_nan() { a } else { a.max(b) }];
        assert_eq!(format!("{:?}", [sum, maximum]), format!("{exact:?}"), "{a} and {b}");
    }
}

#[test]
fn scans_of_few_long_lanes_are_cut_into_chunks() {
    let shapes = [([1, 40_001, 1], true), ([2, 5000, 3], true), ([2, 1500, 9], true), ([70, 300, 2], false)];
    for ((shape, is_cut), dtype) in
        shapes.into_iter().flat_map(|each| [DType::F32, DType::F64].map(|dtype| (each, dtype)))
    {
        let g = Graph::new();
        let x = noise(&g, "x", dtype, &shape);
        let above = noise(&g, "above", dtype, &shape);
        for (name, y) in [("sum", x.cumsum(1)), ("product", (x / 1e5 + 1.0).cumprod(1))] {
            g.output(name, y);
            g.output(format!("gradient of the {name}"), (y * above).sum_all().grad(x));
        }
        g.output("maxima", x.cummax(1).0);
        let plan = checked(&g, true);
        assert_eq!(count(&plan, |op| matches!(op, OpWork::Scan(scan) if scan.only_totals)) > 0, is_cut);
        assert_eq!(count(&plan, |op| matches!(op, OpWork::Scan(scan) if scan.reversed && !scan.only_totals)), 1);
    }
}

#[test]
fn maps_over_transposed_operands_agree_with_the_reference() {
    for (dtype, [batch, rows, columns]) in
        [(DType::F32, [3, 301, 170]), (DType::BF16, [1, 1056, 128]), (DType::F64, [40, 200, 17])]
    {
        let g = Graph::new();
        let state = |name, shape| g.state(name, dtype, shape, Init::Normal { mean: 0.0, std: 1.0 }).get();
        let [a, b] = ["a", "b"].map(|name| state(name, [batch, columns, rows]));
        let x = state("x", [batch, rows, columns]);
        g.output("alone", x.transpose(1, 2));
        g.data("beside others", dtype, a.shape(), Init::Zeros).set(a * b + x.transpose(1, 2));
        let plan = checked(&g, false);
        let sources = crate::codegen::generate_all(&plan);
        assert_eq!(sources.iter().filter(|(_, source)| source.code.contains("threadIdx.x / 128 * 4")).count(), 2);
    }
}
