//! What the compiler makes of a graph, as its dumps show it.

use refrain::inspect::{Dump, Stage};
use refrain::nn::Layer;
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Graph, Init, Mode, Tensor};

use crate::models::gpt::{Gpt, Sizes};

fn plan(g: &Graph) -> String {
    Dump::new(Stage::Plan).source_lines(false).render(g).unwrap()
}

/// The headline of each launch, without its number.
fn launches(g: &Graph) -> Vec<String> {
    plan(g)
        .lines()
        .filter_map(|line| Some(line.strip_prefix('#')?.split_once(' ')?.1.replace(" (critical)", "")))
        .collect()
}

fn figure(g: &Graph, word: &str) -> usize {
    crate::support::figure(&plan(g), word)
}

fn graph_of(function: impl for<'g> Fn(Tensor<'g>) -> Tensor<'g>) -> Graph {
    let g = Graph::new();
    g.output("y", function(g.input("x", DType::F32, [200, 96])));
    g
}

#[test]
fn compositions_fuse_into_one_kernel() {
    assert_eq!(launches(&graph_of(|x| (x.t().gelu() * 2).flip(0).slice(1, 100..).relu())), ["map 9600"]);
    assert_eq!(launches(&graph_of(|x| (x * 2).softmax(1).layer_norm(1e-5) + x)), ["row 200 x 96"]);
    assert_eq!(launches(&graph_of(|x| (x - x.mean_keepdim(0)) / x.std_keepdim(0))), ["column 1 x 200 x 96"]);
    assert_eq!(launches(&graph_of(|x| x.graph().concat(&[x.exp(), x.sin()], 1))).len(), 2);
    assert_eq!(figure(&graph_of(|x| (0..100).fold(x, |x, _| x.abs() - 1)), "workspace"), 0);
}

#[test]
fn dead_common_and_constant_work_is_dropped() {
    let plain = graph_of(|x| x.matmul(x.t()) * 6.0);
    let wasteful = graph_of(|x| {
        _ = x.t().matmul(x).exp();
        let six = x.graph().constant(&[1.0_f32, 2.0], [2]).sum_all() * 2;
        x.gt(0).any_all().if_else((x * 1).matmul(x.t()), x.t().t().matmul(x.t())) * six
    });
    assert_eq!(launches(&wasteful), launches(&plain));
    assert_eq!(figure(&wasteful, "constants"), 0);
}

#[test]
fn matmuls_read_transposes_and_slices_in_place() {
    let g = graph_of(|x| x.slice(1, 32..64).t().matmul(x.slice(1, ..8)));
    assert_eq!(launches(&g), ["matmul f32 32 x 200 x 8", "map 256"]);
}

#[test]
fn a_chain_reuses_memory_and_branches_stay_parallel() {
    let chain = |len| graph_of(move |x| (0..len).fold(x, |y, _| y.matmul(x.slice(0, ..96)).tanh()));
    assert_eq!(figure(&chain(40), "workspace"), figure(&chain(4), "workspace"));

    let branches = graph_of(|x| {
        let branch = |i: i64| (0..3).fold(x + i, |y, _| y.matmul(x.slice(0, ..96))).amax(1);
        (1..8).fold(branch(0), |sum, i| sum + branch(i))
    });
    assert!(figure(&branches, "on the critical path") <= 6, "{}", plan(&branches));
}

#[test]
fn an_optimizer_is_one_launch_and_layers_share_kernels() {
    let gpt = |layers| {
        let g = Graph::new();
        let model = Gpt::new(Sizes { vocab: 50, width: 32, layers, heads: 2, context: 16 }, DType::F32);
        let tokens = g.input("x", DType::I64, [4, 16]);
        let logits = g.with_mode(Mode::Train, || model.forward(tokens).dropout(0.1));
        AdamW::new(g.scalar("lr", DType::F32)).minimize(logits.cross_entropy(tokens));
        g
    };
    let deep = gpt(12);
    assert_eq!(launches(&deep).iter().filter(|launch| launch.starts_with("commit")).count(), 1);
    assert_eq!(figure(&deep, "distinct"), figure(&gpt(3), "distinct"));
}

#[test]
fn updates_are_made_in_place() {
    let g = Graph::new();
    let [a, b] = ["a", "b"].map(|name| g.state(name, DType::F32, [1000], Init::Zeros));
    a.set(a * b + 1);
    b.set(b - a);
    assert_eq!((launches(&g), figure(&g, "workspace")), (vec!["commit map 1000".to_owned()], 0));
}

#[test]
fn a_very_deep_graph_overflows_no_stack() {
    let deep = || {
        let g = Graph::new();
        let x = g.param("x", DType::F64, [2, 3], Init::Constant(1.0));
        let y = (0..5_000).fold(x.get(), |y, _| (y + 1).t().reshape([2, 3]));
        g.output("sum", y.sum_all());
        g.output("gradient", y.square().sum_all().grad(x));
        let run = crate::support::run_once(&g);
        (run.item::<f64>("sum").unwrap(), run.vec::<f64>("gradient").unwrap())
    };
    let results = std::thread::Builder::new().stack_size(1 << 20).spawn(deep).unwrap().join().unwrap();
    assert_eq!(results, (30_006.0, vec![10_002.0; 6]));
}

#[test]
fn views_that_cancel_in_a_map_are_checked_again_when_a_reduction_joins() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, [2, 9, 2]);
    let y = g.state("y", DType::F32, [2, 9, 2], Init::Constant(2.0));
    let product = x * y;
    let there_and_back = (product.flip([2, 0]).transpose(1, 2) + 1.0).transpose(1, 2).flip([0, 2]);
    let both = there_and_back * y + product;
    g.output("sum", both.sum(1));
    g.output("max", both.amax(1));
    let mut step = crate::support::engine().capture(&g).unwrap();
    step.feed("x", &(0..36_u8).map(f32::from).collect::<Vec<_>>()).unwrap();
    assert_eq!(step.replay().unwrap().vec::<f32>("sum").unwrap(), [450.0, 504.0, 1422.0, 1476.0]);
}
