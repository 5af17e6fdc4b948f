//! The CPU's kernels at sizes where they choose among several loops, with each instruction set and number of threads.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use refrain::{DType, Graph, Interpolation, Reduction, Tensor};

use crate::support::{assert_agrees, child, noise, role, run_once};

const LAYERS: usize = 14;

/// A layer of random sizes with its gradients, as the outputs `0`, `1` and so on. It returns their number.
fn record(g: &Graph, case: usize) -> usize {
    let mut random = fastrand::Rng::with_seed(case as u64);
    let mut size = |low: usize, high: usize| (low as f64 * (high as f64 / low as f64).powf(random.f64())) as usize;
    let images = [size(1, 20), size(1, 6), size(3, 24), size(3, 24)];
    let lanes = [size(1, 12), size(20, 2000), size(1, 9)];
    let layer = case % LAYERS;
    let x = noise(g, "x", DType::F32, if layer < 7 { &images[..] } else { &lanes });
    let mut operands = vec![x];
    let mut weight = |shape: &[usize]| {
        operands.push(noise(g, "weight", DType::F32, shape));
        operands[1]
    };
    let [taps, stride, rows] = [size(1, 6), size(1, 4), size(2, 300)];
    let indices = g.arange(lanes[1]) * g.arange(lanes[1]) % rows as i64;
    let base = g.zeros(DType::F32, [lanes[0], rows, lanes[2]]);
    let y: Tensor<'_> = match layer {
        0 => x.conv2d(weight(&[size(1, 20), images[1], taps, taps]), stride, taps / 2, 1, 1),
        1 => x.conv2d(weight(&[images[1], 1, taps, taps]), stride, taps / 2, 1, images[1]),
        2 => x.max_pool2d(3, stride, 1),
        3 => x.interpolate([size(4, 40), size(4, 40)], Interpolation::Linear, false),
        4 => x.pad_reflect(2, 1, 2).pad(3, 2, 0, 0.5).tanh(),
        5 => (x * weight(&[images[1], 1, images[3]])).permute([0, 3, 1, 2]).tanh(),
        6 => x.layer_norm(1e-5) * weight(&[images[3]]),
        7 => x.sum(1),
        8 => x.softmax(1),
        9 => x.cumsum(1),
        10 => x.topk(size(1, 20), 1).0,
        11 => base.index_add(1, indices, x),
        12 => base.scatter_reduce(1, indices.unsqueeze(1).expand(lanes), x, Reduction::Max, false),
        _ => x.reshape([lanes[0] * lanes[1], lanes[2]]).matmul(weight(&[lanes[2], size(1, 20)])),
    };
    let total = (y * noise(g, "above", DType::F32, &y.shape())).sum_all();
    let results = operands.iter().map(|&operand| total.grad(operand)).chain([y]);
    results.enumerate().map(|(number, result)| g.output(number.to_string(), result)).count()
}

/// Runs a test again on the CPU, and returns what it printed.
fn on_the_cpu(test: &str, role: &str, setting: [&str; 2]) -> String {
    let mut command = child(&format!("cpu_kernels::{test}"), role);
    let output = command.env("REFRAIN_DEVICE", "cpu").env(setting[0], setting[1]).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{setting:?}: {text}");
    text
}

#[test]
fn layers_agree_with_the_reference_in_each_instruction_set() {
    const CASES: usize = 3 * LAYERS;
    let Some(first) = role().map(|role| role.parse().unwrap()) else {
        for (number, simd) in ["avx512", "avx2", "baseline"].into_iter().enumerate() {
            let test = "layers_agree_with_the_reference_in_each_instruction_set";
            on_the_cpu(test, &(number * CASES).to_string(), ["REFRAIN_SIMD", simd]);
        }
        return;
    };
    for case in first..first + CASES {
        let g = Graph::new();
        record(&g, case);
        assert_agrees(&format!("case {case}"), &g);
    }
}

#[test]
fn a_narrower_last_tile_keeps_the_spacing_of_its_rows() {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F32, &[2, 64, 128]);
    g.output("sums", x.permute([1, 0, 2]).reshape([64, 256]).narrow(1, 0, 200).square().sum(0));
    assert_agrees("columns that end inside a block", &g);
}

#[test]
fn a_deep_convolution_takes_its_channels_in_blocks() {
    for (batch, channels, groups) in [(2, 45, 1), (16, 46, 2)] {
        let g = Graph::new();
        let x = noise(&g, "x", DType::F32, &[batch, channels, 6, 5]);
        let weight = noise(&g, "weight", DType::F32, &[4, channels / groups, 5, 5]);
        let y = x.conv2d(weight, 1, 2, 1, groups);
        let total = (y * noise(&g, "above", DType::F32, &y.shape())).sum_all();
        for (name, result) in [("y", y), ("dx", total.grad(x)), ("dw", total.grad(weight))] {
            g.output(name, result);
        }
        assert_agrees(&format!("{groups} groups"), &g);
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    if role().is_none() {
        let digests = ["1", "3"].map(|threads| {
            let text = on_the_cpu("the_number_of_threads_changes_no_bit", "", ["REFRAIN_THREADS", threads]);
            Vec::from_iter(text.lines().filter_map(|line| Some(line.split_once("digest")?.1.to_owned())))
        });
        assert!(digests[0].len() > 10 * LAYERS);
        return digests[0].iter().zip(&digests[1]).for_each(|(one, three)| assert_eq!(one, three));
    }
    for case in 0..10 * LAYERS {
        let g = Graph::new();
        let outputs = record(&g, case);
        let run = run_once(&g);
        for number in 0..outputs {
            let bits = Vec::from_iter(run.vec::<f32>(&number.to_string()).unwrap().into_iter().map(f32::to_bits));
            println!("digest of case {case}: {}", BuildHasherDefault::<DefaultHasher>::default().hash_one(bits));
        }
    }
}
