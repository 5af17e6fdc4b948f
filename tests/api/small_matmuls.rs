//! Generated GEMMs on a GPU, and the work that is fused into them. Small integers make every sum exact.

use refrain::inspect::{Dump, Stage};
use refrain::nn::{Gru, Layer, LayerNorm, Linear};
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Graph, Precision, Target, Tensor};

use crate::support::{engine, launches, workspace};

fn count(titles: &[String], word: &str) -> usize {
    titles.iter().map(|title| title.matches(word).count()).sum()
}

/// A matrix of -1, 0 and 1, and its values. It is a slice of longer rows or columns, from element `skipped` on.
fn matrix(
    g: &Graph,
    dtype: DType,
    [rows, columns]: [usize; 2],
    turned: bool,
    skipped: usize,
) -> (Tensor<'_>, Vec<f32>) {
    let [lines, len] = if turned { [columns, rows] } else { [rows, columns] };
    let mut random = fastrand::Rng::with_seed(rows as u64);
    let all: Vec<_> = (0..lines * (len + skipped)).map(|_| f32::from(random.i8(-1..2))).collect();
    let place = |i: usize| if turned { [i % columns, i / columns] } else { [i / columns, i % columns] };
    let values = (0..rows * columns).map(place).map(|[line, at]| all[line * (len + skipped) + skipped + at]).collect();
    let name = format!("{rows} {columns} {turned} {skipped}");
    let stored =
        g.state(name, dtype, [lines, len + skipped], refrain::Init::values(&all)).get().narrow(1, skipped, len);
    (if turned { stored.t() } else { stored }, values)
}

#[test]
fn every_layout_and_ragged_edge_gives_the_exact_sum() {
    let shapes = [([1, 1, 2], 0), ([33, 17, 10], 0), ([64, 48, 128], 0), ([101, 67, 131], 0), ([24, 40, 600], 1)];
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let g = Graph::new();
        let mut wanted = Vec::new();
        for (([m, n, k], skipped), turns) in
            shapes.into_iter().flat_map(|shape| (0..4).map(move |turns| (shape, turns)))
        {
            let (left, a) = matrix(&g, dtype, [m, k], turns & 1 == 1, skipped);
            let (right, b) = matrix(&g, dtype, [k, n], turns & 2 == 2, skipped);
            let matmul = g.with_precision(Precision::Tf32, || left.matmul(right));
            g.output(wanted.len().to_string(), (matmul.cast(DType::F32) + 2).relu());
            let sum = |i: usize| (0..k).map(|j| a[i / n * k + j] * b[j * n + i % n]).sum::<f32>();
            wanted.push((0..m * n).map(|i| (sum(i) + 2.0).max(0.0)).collect::<Vec<_>>());
        }
        let titles = launches(&g);
        assert_eq!((count(&titles, "generated"), count(&titles, "map")), (wanted.len(), 0), "{titles:#?}");
        let run = engine().capture(&g).unwrap().replay().unwrap();
        for (number, wanted) in wanted.iter().enumerate() {
            assert!(run.vec::<f32>(&number.to_string()).unwrap() == *wanted, "{dtype} case {number}");
        }
    }
}

#[test]
fn a_large_k_uses_split_k_and_a_nan_reaches_only_its_row() {
    let g = Graph::new();
    let (weight, values) = matrix(&g, DType::F32, [2400, 5], true, 0);
    let x = g.input("x", DType::F32, [3, 2400]);
    g.output("y", g.with_precision(Precision::Tf32, || x.matmul(weight)).relu());
    assert_eq!(count(&launches(&g), "5 of 3 x 480 x 5"), 1);

    let mut step = engine().capture(&g).unwrap();
    let mut fed = vec![1.0; 3 * 2400];
    fed[2400 + 2399] = f32::from_bits(0x7fff_ffff);
    step.feed("x", &fed).unwrap();
    let found = step.replay().unwrap().vec::<f32>("y").unwrap();
    let wanted: Vec<_> = (0..5).map(|column| values.iter().skip(column).step_by(5).sum::<f32>().max(0.0)).collect();
    assert!(found[..5] == wanted && found[5..10].iter().all(|y| y.is_nan()) && found[10..] == wanted, "{found:?}");
}

fn trained(model: impl for<'g> Fn(Tensor<'g>) -> Tensor<'g>, shape: &[usize]) -> Vec<String> {
    let g = Graph::new();
    let logits = g.with_precision(Precision::Tf32, || model(g.input("x", DType::F32, shape)));
    AdamW::new(1e-3).minimize(logits.cross_entropy(g.input("y", DType::I64, &shape[..shape.len() - 1])));
    launches(&g)
}

#[test]
fn a_layer_takes_one_launch_forward_and_one_backward() {
    let needed = |layers: usize| {
        let layer = |i: usize| Linear::new(i.to_string(), 50, 50);
        trained(|x| (0..layers).fold(x, |x, i| layer(i).forward(x).tanh()), &[90, 50]).len()
    };
    assert_eq!(needed(7) - needed(4), 2 * 3);
}

#[test]
fn a_norm_follows_its_matmul_in_the_same_launch() {
    let titles = trained(|x| LayerNorm::new("norm", 48).forward(Linear::new("fc", 20, 48).forward(x)), &[200, 20]);
    assert_eq!(count(&titles, "200 x 20 x 48, generated, then row 200 x 48"), 1, "{titles:#?}");
}

#[test]
fn the_gradients_of_all_time_steps_are_one_matmul() {
    let titles = trained(|x| Gru::new("gru", 12, 20).forward(x), &[7, 9, 12]);
    assert_eq!((count(&titles, "60 x 63 x 20"), count(&titles, "60 x 7 x 20")), (1, 0), "{titles:#?}");
}

#[test]
fn terms_are_not_joined_where_that_could_overflow_or_take_memory() {
    let g = Graph::new();
    let term = |i: usize| {
        let x = g.state(i.to_string(), DType::F16, [4, 2], refrain::Init::Constant(100.0)).get();
        x.t().matmul(x).cast(DType::F32)
    };
    g.output("sum", (1..4).map(term).fold(term(0), |sum, term| sum + term));
    assert_eq!(engine().capture(&g).unwrap().replay().unwrap().vec::<f32>("sum").unwrap(), [160_000.0; 4]);

    let g = Graph::new();
    let term = |i: usize| g.input(i.to_string(), DType::F32, [200, 1 << 16]).tanh().sum(0);
    g.output("sum", (1..4).map(term).fold(term(0), |sum, term| sum + term));
    assert!(workspace(&g, Target::Sm(90)) < 4 << 20);
}

#[test]
fn row_fusion_leaves_neither_a_large_map_to_one_block_nor_a_recomputation_to_the_forward_pass() {
    let g = Graph::new();
    let gate = g.input("gate", DType::F32, [64, 2]).sum_keepdim(1);
    g.output("y", (g.input("x", DType::F32, [64, 4096]) * gate).tanh());
    assert_eq!(count(&launches(&g), "then"), 0);

    let g = Graph::new();
    let x = g.input("x", DType::F32, [64, 512]);
    let first = x.softmax(1);
    let y = g.recompute(|| first.flip(1).softmax(1).cumsum(0));
    g.output("gradient", y.square().sum_all().grad(first));
    let plan = Dump::new(Stage::Plan).target(Target::Sm(90)).render(&g).unwrap();
    assert!(!plan.split("\n\n").nth(1).unwrap().contains("recomputed") && plan.contains("recomputed"), "{plan}");
}

#[test]
fn a_kernel_launched_with_pdl_still_waits_for_its_other_branches() {
    const LEN: usize = 50_000;
    let g = Graph::new();
    // One thread adds these up, which takes far longer than the many launches beside it.
    let values = g.scalar("value", DType::F32).broadcast_to([LEN, 2]);
    let slow = g.zeros(DType::F32, [1, 2]).scatter_add(0, g.zeros(DType::I64, [LEN, 2]), values);
    let quick = (0..12).fold(g.input("x", DType::F32, [1, 2]), |x, _| x.cumsum(1).flip(1) * 0.0 + 1.0);
    g.output("sum", quick + slow);
    let plan = Dump::new(Stage::Plan).target(Target::Sm(90)).render(&g).unwrap();
    let last = plan.split("\n\n").find(|launch| launch.contains("writes  output \"sum\"")).unwrap();
    assert!(
        last.contains("reads cumsum f32[1, 2], and starts early by PDL") && last.contains("reads scatter_add"),
        "{last}"
    );

    let mut step = engine().capture(&g).unwrap();
    let mut launch = |value: u8| {
        step.set("value", value).and_then(|()| step.feed("x", &[0.0_f32; 2])).and_then(|()| step.replay()).unwrap()
    };
    for (value, run) in (0..40).map(|value| (value, launch(value))).collect::<Vec<_>>() {
        assert_eq!(run.vec::<f32>("sum").unwrap(), [f32::from(value) * LEN as f32 + 1.0; 2]);
    }
}
