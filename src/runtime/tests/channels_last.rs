//! Nets whose plan for a GPU is in NHWC. `Check` trusts the rewrites, so these compare that plan with the CPU's, which has none of them.

use super::engine;
use crate::base::DType;
use crate::compile::{Machine, OpWork, Plan, Target, plan};
use crate::graph::{ConvLayout, Graph, Init, Mode, Tensor};
use crate::inspect::{Check, Feeds};
use crate::nn::{BatchNorm, Conv2d, GroupNorm, Layer, LayerNorm};
use crate::{Device, Engine};

fn noise<'g>(g: &'g Graph, name: &str, shape: &[usize]) -> Tensor<'g> {
    g.state(name, DType::F32, shape, Init::Normal { mean: 0.0, std: 1.0 }).get()
}

/// Asserts that the outputs differ by rounding alone, and returns the plan for an H100.
fn compared(g: &Graph) -> Plan {
    let trace = g.trace().unwrap();
    let h100 = Machine::from(Target::Sm(90));
    let runs = [Engine::new(Device::cpu()).unwrap(), engine()].into_iter().enumerate().map(|(number, engine)| {
        engine.seed(1).unwrap();
        let is_own = number == 0 || engine.device().is_cuda();
        let mut step = if is_own { engine.capture(g) } else { engine.build(plan(&trace, h100), None) }.unwrap();
        let run = step.replay().unwrap();
        Vec::from_iter(trace.outputs.iter().map(|(port, _)| run.vec::<f32>(&port.name).unwrap()))
    });
    let runs = Vec::from_iter(runs);
    for (((port, _), want), got) in trace.outputs.iter().zip(&runs[0]).zip(&runs[1]) {
        let largest = want.iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most));
        let is_close = |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= 2e-5 * largest;
        assert_eq!(want.iter().zip(got).find(|&pair| !is_close(pair)), None, "{}, up to {largest}", port.name);
    }
    plan(&trace, h100)
}

/// Launches that move an image from one layout to the other, and do nothing else.
fn transposes(plan: &Plan, elements: usize) -> usize {
    let dag = &plan.trace.dag;
    let only_moves = |launch: &&crate::compile::Launch| {
        launch.nodes.iter().all(|&id| matches!(dag[id].op, crate::graph::Op::View(_)) && dag[id].count() >= elements)
    };
    plan.launches.iter().filter(|launch| !launch.nodes.is_empty()).filter(only_moves).count()
}

#[test]
fn norms_pools_and_their_gradients_stay_in_the_layout() {
    type Between = for<'g> fn(Tensor<'g>) -> Tensor<'g>;
    let layers: [Between; 7] = [
        |x| BatchNorm::new("norm", 12).forward(x).relu().max_pool2d(3, 2, 1),
        |x| GroupNorm::new("norm", 3, 12).forward(x).silu().avg_pool2d(2, 2, 0),
        |x| LayerNorm::new("norm", 12).forward(x.permute((0, 2, 3, 1))).permute((0, 3, 1, 2)),
        |x| x * Conv2d::new("excite", 12, 12, 1).forward(x.mean_keepdim([2, 3])).sigmoid(),
        |x| x.graph().cat(&[x.narrow(1, 4, 8), x.narrow(1, 0, 4).tanh()], 1).dropout(0.25),
        |x| x.interpolate((30, 27), crate::Interpolation::Linear, false),
        |x| x.pad(3, 2, 1, 0).adaptive_max_pool2d(9),
    ];
    for (number, layer) in layers.into_iter().enumerate() {
        let g = Graph::new();
        let x = noise(&g, "x", &[3, 12, 24, 22]);
        let [first, second] = ["first", "second"].map(|name| noise(&g, name, &[12, 1, 7, 7]) / 7.0);
        let y = g.with_mode(Mode::Train, || layer(x.conv2d(first, 1, 3, 1, 12))).conv2d(second, 2, 3, 1, 12);
        let loss = y.square().sum_all();
        [("loss", loss), ("first", loss.grad(first)), ("second", loss.grad(second))]
            .into_iter()
            .for_each(|(name, value)| g.output(name, value));
        let plan = compared(&g);
        let layouts = plan.launches.iter().filter_map(|launch| match launch.work.op()? {
            OpWork::Conv(conv) => Some(conv.op.layout),
            _ => None,
        });
        assert_eq!(Vec::from_iter(layouts), [ConvLayout::Depthwise; 5], "layer {number}");
        assert!(transposes(&plan, 3 * 12 * 81) <= 1, "layer {number}");
    }
}

#[test]
fn a_variance_down_the_columns_takes_one_pass() {
    let sizes = [[2, 1000, 24], [1, 5003, 8], [8, 257, 32], [3, 100, 40]];
    for (dtype, shape) in [DType::F32, DType::BF16].into_iter().flat_map(|dtype| sizes.map(|shape| (dtype, shape))) {
        let g = Graph::new();
        let x = (noise(&g, "x", &shape) + 50.0).cast(dtype).cast(DType::F32);
        // Some columns have an infinity or a NaN, in their first row or in a later one.
        let [rows, columns] = [g.arange(shape[1]).unsqueeze(1), g.arange(shape[2])];
        let special = columns.lt(2).if_else(g.full(DType::F32, shape, f64::INFINITY), f64::NAN);
        let special = (columns.lt(4) & rows.eq(columns % 2 * 70)).if_else(special, x).cast(dtype).cast(DType::F32);
        g.output("variance", x.var(1));
        g.output("with infinities", special.var(1));
        g.output("about a number", (special - noise(&g, "number", &[shape[2]])).sum(1));
        g.output("squares about the mean", (special - special.mean_keepdim(1)).square().sum(1));
        compared(&g);
    }
    // A first row that stands out may be a shift only for a short chunk.
    let g = Graph::new();
    g.output("variance", g.state("x", DType::BF16, [64, 16384, 512], Init::Zeros).get().var(1));
    let long = plan(&g.trace().unwrap(), Target::Sm(90).into());
    assert!(long.trace.dag.ids().all(|id| long.trace.dag[id].op.name() != "slice"));

    let g = Graph::new();
    let x = g.state("x", DType::BF16, [64, 3136, 64], Init::Zeros).get();
    g.output("variance", x.var(1));
    let plan = plan(&g.trace().unwrap(), Target::Sm(90).into());
    assert!(plan.launches.iter().map(|launch| launch.cost().bytes).sum::<u128>() < 3 * x.numel() as u128);
}

#[test]
fn large_maps_load_each_channels_values_once() {
    let g = Graph::new();
    let x = noise(&g, "x", &[6, 2400, 80]).cast(DType::BF16);
    let [each, every] = [("each", [1, 1, 80]), ("every", [6, 1, 80])].map(|(name, shape)| noise(&g, name, &shape));
    g.output("y", ((x.cast(DType::F32) - every) * each).cast(DType::BF16));
    let verdict = Check::new().steps(1).run(&engine(), &g, &Feeds::new(&g).unwrap()).unwrap();
    assert!(verdict.mismatch().is_none(), "{verdict}");
    let plan = plan(&g.trace().unwrap(), Target::Sm(90).into());
    assert!(
        crate::codegen::generate_all(&plan).iter().any(|(_, source)| source.code.contains("// column over 6 x 2 x"))
    );
}
