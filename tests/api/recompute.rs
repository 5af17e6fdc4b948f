//! Recomputation (activation checkpointing) saves memory, and changes no result.

use refrain::inspect::{Dump, Stage};
use refrain::nn::{Layer, Linear};
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Graph, Init, Mode, Target, Tensor};

use crate::models::gpt::{Gpt, Sizes};
use crate::support::{assert_close, engine, figure};

/// Both graphs have the same outputs, over two launches.
fn assert_same(outputs: &[String], graphs: [&Graph; 2]) {
    let [plain, recomputed] = graphs.map(|g| {
        let mut step = engine().capture(g).unwrap();
        [(); 2].map(|()| step.replay().unwrap())
    });
    for ((plain, recomputed), name) in
        plain.iter().zip(&recomputed).flat_map(|runs| outputs.iter().map(move |name| (runs, name)))
    {
        let want = plain.vec::<f64>(name).unwrap();
        assert!(want.iter().any(|&value| value != 0.0), "{name}");
        assert_close(name, &recomputed.vec(name).unwrap(), &want, 1e-13);
    }
}

fn transformer(g: &Graph, recompute: bool, [batch, context, width]: [usize; 3], dtype: DType) -> Tensor<'_> {
    let mut model = Gpt::new(Sizes { vocab: 256, width, layers: 12, heads: 4, context }, dtype);
    model.recompute = recompute;
    let tokens = g.randint(0, 256, [batch, context + 1]);
    model.forward(tokens.slice(1, ..-1)).cross_entropy(tokens.slice(1, 1..))
}

#[test]
fn twelve_recomputed_blocks_need_under_a_third_of_the_workspace() {
    for (sizes, target) in [[16, 64, 128], [8, 1024, 768]]
        .into_iter()
        .flat_map(|sizes| [Target::Cpu, Target::Sm(90)].map(|target| (sizes, target)))
    {
        let [plain, recomputed] = [false, true].map(|recompute| {
            let g = Graph::new();
            AdamW::new(1e-3).minimize(transformer(&g, recompute, sizes, DType::F32));
            figure(&Dump::new(Stage::Plan).target(target).render(&g).unwrap(), "workspace")
        });
        println!("{sizes:?} on {target}: {plain} bytes, and {recomputed} with recomputation");
        assert!(3 * recomputed < plain);
    }
}

#[test]
fn twelve_recomputed_blocks_give_the_same_gradients() {
    let graphs = [Graph::new(), Graph::new()];
    for (g, recompute) in graphs.iter().zip([false, true]) {
        transformer(g, recompute, [2, 8, 16], DType::F64)
            .param_grads()
            .iter()
            .for_each(|(param, gradient)| g.output(param.name(), gradient));
    }
    assert_same(&graphs[0].params("").iter().map(|param| param.name()).collect::<Vec<_>>(), graphs.each_ref());
}

#[test]
fn common_subexpressions_do_not_undo_it() {
    let matmuls = |recompute| {
        let g = Graph::new();
        let layers = ["a", "b"].map(|name| Linear::new(name, 8, 8));
        let x = g.input("x", DType::F32, [4, 8]);
        let forward = || layers[1].forward(layers[0].forward(x).tanh()).tanh();
        let loss = if recompute { g.recompute(forward) } else { forward() }.sum_all();
        g.output("loss", loss);
        AdamW::new(1e-3).minimize(loss);
        let plan = Dump::new(Stage::Plan).render(&g).unwrap();
        assert_eq!(plan.contains("recomputed linear in \"a\""), recompute);
        figure(&plan, "matmuls")
    };
    assert_eq!([matmuls(false), matmuls(true)], [5, 7]);
}

#[test]
fn masks_repeat_and_effects_happen_once_in_nested_blocks_and_second_derivatives() {
    let graphs = [Graph::new(), Graph::new()];
    for (g, recompute) in graphs.iter().zip([false, true]) {
        fn block<'g>(x: Tensor<'g>, recompute: bool, body: impl FnOnce(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
            if recompute { x.graph().recompute(|| body(x)) } else { body(x) }
        }
        let layer = Linear::new("fc", 16, 16).dtype(DType::F64);
        let calls = g.state("calls", DType::F64, [], Init::Zeros);
        let x = g.normal(DType::F64, [8, 16]);
        let mut inner = x;
        let y = g.with_mode(Mode::Train, || {
            block(x, recompute, |x| {
                g.when(x.sum_all().isfinite(), || calls.set(calls + 1));
                inner = block(x.sin(), recompute, |x| layer.forward(x).tanh().dropout(0.5));
                let doubled = (2.0 * inner).with_grad([inner], |grad, [x], y| [grad * (x + y)]);
                block(doubled * calls, recompute, |x| layer.forward(x.dropout(0.25)).sin()) + x
            })
        });
        let slope = (y * inner).sum_all().grad(x);
        g.output("slope", slope);
        g.output("inner", y.sum_all().grad(inner));
        g.output("curvature", slope.square().sum_all().grad(layer.weight(g)));
        g.output("calls", calls);
        g.output("inside", slope.square().sum_all().grad(inner));
        g.output("result", y.square().sum_all().grad(x).sum_all().grad(y));
    }
    assert_same(&["slope", "inner", "curvature", "calls", "inside", "result"].map(String::from), graphs.each_ref());
}

#[test]
fn neither_shared_weights_nor_logged_slices_make_memory_grow_with_depth() {
    let workspace = |depth: usize| {
        let g = Graph::new();
        let up = Linear::new("up", 16, 4096);
        let down = Linear::new("down", 4096, 16);
        let block = |x, i| {
            let hidden = up.forward(x);
            g.output(format!("row {i}"), hidden.select(0, 0));
            x + down.forward(hidden.tanh())
        };
        let y = (0..depth).fold(g.input("x", DType::F32, [16, 16]), |x, i| g.recompute(|| block(x, i)));
        AdamW::new(1e-3).minimize(y.square().mean_all());
        figure(&Dump::new(Stage::Plan).render(&g).unwrap(), "workspace")
    };
    assert!(workspace(20) < workspace(4) * 3 / 2, "{} and {}", workspace(20), workspace(4));
}
