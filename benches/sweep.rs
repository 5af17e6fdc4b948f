//! Times single layers, forward and backward, for `peers/sweep.py`, which draws their sizes and runs the peer.
//!
//! It reads one case a line: a layer, a precision and the sizes. For each it prints the microseconds, or the error as a string.
//! With `--profile`, it prints the time of each launch instead.

use std::time::Instant;

use refrain::inspect::{Feeds, Format, Profiler};
use refrain::nn::Attention;
use refrain::{DType, Device, Engine, Graph, Init, Precision, Reduction, Result, Step, Tensor};

/// A round of replays takes about this long, so that a cliff does not hold up the sweep.
const ROUND_SECONDS: f64 = 0.01;
const MOST_REPLAYS: usize = 200;

fn noise<'g>(g: &'g Graph, name: &str, dtype: DType, shape: &[usize]) -> Tensor<'g> {
    g.state(name, dtype, shape, Init::Uniform { low: -1.0, high: 1.0 }).get()
}

fn operand_shapes(layer: &str, sizes: &[usize]) -> Vec<Vec<usize>> {
    match (layer, sizes) {
        ("linear", &[rows, inputs, outputs]) => vec![vec![rows, inputs], vec![outputs, inputs]],
        ("bmm", &[batch, m, k, n]) => vec![vec![batch, m, k], vec![batch, k, n]],
        ("conv", &[batch, channels, side, outputs, taps, _, groups]) => {
            vec![vec![batch, channels, side, side], vec![outputs, channels / groups, taps, taps]]
        }
        ("attention", _) => vec![sizes.to_vec(); 3],
        ("scatter" | "scatter-max", &[_, indices, width]) => vec![vec![indices, width]],
        ("embedding", &[rows, _, width]) => vec![vec![rows, width]],
        ("layer-norm", &[_, width]) => vec![sizes.to_vec(), vec![width]],
        ("max-pool" | "resize", &[batch, channels, side]) => vec![vec![batch, channels, side, side]],
        ("concat", _) => vec![sizes.to_vec(); 2],
        _ => vec![sizes.to_vec()],
    }
}

fn forward<'g>(g: &'g Graph, layer: &str, sizes: &[usize], x: &[Tensor<'g>]) -> Tensor<'g> {
    let indices = || {
        let spread = Vec::from_iter((0..sizes[1]).map(|i| (i * 7919 % sizes[0]) as i64));
        g.data("indices", DType::I64, [sizes[1]], Init::values(&spread)).get()
    };
    let rows = || g.zeros(x[0].dtype(), [sizes[0], sizes[2]]);
    match layer {
        "linear" => x[0].matmul(x[1].t()),
        "bmm" => x[0].matmul(x[1]),
        "conv" => x[0].conv2d(x[1], sizes[5], sizes[4] / 2, 1, sizes[6]),
        "attention" => Attention::new().causal().apply(x[0], x[1], x[2]),
        "scatter" => rows().index_add(0, indices(), x[0]),
        "scatter-max" => {
            rows().scatter_reduce(0, indices().unsqueeze(1).expand(x[0].shape()), x[0], Reduction::Max, false)
        }
        "embedding" => x[0].index_select(0, indices()),
        "layer-norm" => x[0].layer_norm(1e-5) * x[1],
        "max-pool" => x[0].max_pool2d(3, 2, 1),
        "resize" => x[0].interpolate([2 * sizes[2]; 2], refrain::Interpolation::Linear, false),
        "transpose" => x[0].transpose(1, 2).tanh(),
        "concat" => g.concat(x, 1).tanh(),
        "sum" => x[0].sum(1),
        "softmax" => x[0].softmax(1),
        "cumsum" => x[0].cumsum(1),
        "sort" => x[0].sort(1).0,
        "topk" => x[0].topk(sizes[1].isqrt(), 1).0,
        _ => panic!("there is no layer {layer:?}"),
    }
}

/// The step stores the layer's result, and the gradient of each operand for a random gradient of that.
fn record(case: &str) -> Graph {
    let words = Vec::from_iter(case.split(' '));
    let sizes = Vec::from_iter(words[2..].iter().map(|word| word.parse().expect("a size")));
    let dtype = if words[1] == "bf16" { DType::BF16 } else { DType::F32 };
    let precision = if words[1] == "tf32" { Precision::Tf32 } else { Precision::Strict };
    let g = Graph::new();
    let shapes = operand_shapes(words[0], &sizes);
    let x = Vec::from_iter(shapes.iter().enumerate().map(|(i, shape)| noise(&g, &format!("x{i}"), dtype, shape)));
    let y = g.with_precision(precision, || forward(&g, words[0], &sizes, &x));
    let total = (y * noise(&g, "above", dtype, &y.shape())).sum_all();
    for (i, result) in x.iter().map(|&x| total.grad(x)).chain([y]).enumerate() {
        g.data(format!("result{i}"), dtype, result.shape(), Init::Zeros).set(result);
    }
    g
}

fn capture(case: &str) -> Result<(Engine, Step)> {
    let engine = Engine::new(Device::best()?)?;
    engine.capture(&record(case)).map(|step| (engine, step))
}

fn profile(case: &str) -> Result<String> {
    let graph = record(case);
    let profiler = Profiler::new().title(case);
    let device = Device::best()?;
    profiler.prepare(&device)?;
    Ok(profiler.run(&Engine::new(device)?, &graph, &Feeds::new(&graph)?)?.render(Format::Text))
}

fn microseconds(case: &str) -> Result<f64> {
    let (engine, mut step) = capture(case)?;
    let mut round = |count: usize| {
        let begin = Instant::now();
        (0..count).try_for_each(|_| step.replay().map(drop))?;
        engine.sync().map(|()| begin.elapsed().as_secs_f64() / count as f64)
    };
    let count = ((ROUND_SECONDS / round(1)?) as usize).clamp(1, MOST_REPLAYS);
    Ok(1e6 * round(count)?.min(round(count)?).min(round(count)?))
}

fn main() -> Result<()> {
    let cases = Vec::from_iter(std::io::stdin().lines().map(|line| line.expect("a line of text")));
    if std::env::args().any(|arg| arg == "--profile") {
        return cases.iter().try_for_each(|case| profile(case).map(|text| println!("{case}\n{text}")));
    }
    // It keeps the device's context alive between cases.
    let engine = Engine::new(Device::best()?)?;
    // Side by side, these captures fill the cache of kernels far sooner.
    if engine.device().target() != refrain::Target::Cpu {
        std::thread::scope(|scope| {
            for share in cases.chunks(cases.len().div_ceil(8).max(1)) {
                scope.spawn(|| share.iter().for_each(|case| drop(capture(case))));
            }
        });
    }
    for case in &cases {
        match microseconds(case) {
            Ok(time) => println!("{time:.1}"),
            Err(error) => println!("{}", serde_json::json!(error.to_string())),
        }
    }
    Ok(())
}
