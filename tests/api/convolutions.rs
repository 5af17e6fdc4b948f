//! Convolutions against the reference, and the mistakes of the spatial layers. `pytorch.rs` has their values.

use refrain::nn::{AvgPool2d, BatchNorm, Conv1d, Conv2d, ConvTranspose2d, GroupNorm, Layer, MaxPool2d};
use refrain::{DType, Graph, Mode, Precision, Tensor};

use crate::support::{assert_agrees, assert_close, launches, noise, run_once};

/// The input, the weight, and the stride, padding, dilation and groups.
type Case = ([usize; 4], [usize; 4], [usize; 4]);

const CASES: [Case; 7] = [
    ([1, 30, 1, 700], [2, 30, 1, 41], [2, 0, 1, 1]),
    ([5, 1, 12, 12], [16, 1, 3, 3], [1, 1, 1, 1]),
    ([3, 6, 9, 11], [12, 1, 5, 3], [2, 2, 2, 6]),
    ([4, 16, 10, 10], [24, 16, 3, 3], [1, 1, 1, 1]),
    ([2, 14, 11, 9], [6, 7, 3, 2], [3, 2, 2, 2]),
    ([2, 40, 1, 33], [5, 40, 1, 1], [2, 0, 1, 1]),
    ([1, 3, 40, 45], [4, 3, 7, 7], [1, 3, 1, 1]),
];

fn with_gradients(g: &Graph, dtype: DType, case: Case) {
    with_named_gradients(g, &format!("{:?}", case.0), dtype, case);
}

fn with_named_gradients(
    g: &Graph,
    case: &str,
    dtype: DType,
    (input, weight, [stride, padding, dilation, groups]): Case,
) {
    let x = noise(g, &format!("x {case}"), dtype, &input);
    let w = noise(g, &format!("w {case}"), dtype, &weight);
    let y = x.conv2d(w, stride, padding, dilation, groups);
    let loss = (y * noise(g, &format!("y {case}"), y.dtype(), &y.shape())).sum_all();
    for (name, result) in [("y", y), ("dx", loss.grad(x)), ("dw", loss.grad(w))] {
        g.output(format!("{name} {case}"), result);
    }
}

#[test]
fn every_precision_agrees_with_the_reference() {
    let mixed =
        [Precision::Strict, Precision::Tf32, Precision::Bf16, Precision::F16].map(|precision| (DType::F32, precision));
    for (dtype, precision) in mixed.into_iter().chain([(DType::F64, Precision::Strict)]) {
        let g = Graph::new();
        g.with_precision(precision, || CASES.into_iter().for_each(|case| with_gradients(&g, dtype, case)));
        assert!(launches(&g).iter().any(|title| title.starts_with("conv sum of")));
        assert_agrees(&format!("{dtype} in {precision:?}"), &g);
    }
}

#[test]
fn few_filters_with_many_weights_agree() {
    let cases = [
        ([16, 7, 6, 5], [5, 7, 5, 5], [1, 2, 1, 1]),
        ([31, 10, 7, 9], [9, 10, 3, 4], [2, 2, 1, 1]),
        ([45, 17, 5, 5], [3, 17, 3, 3], [1, 3, 2, 1]),
        // Phases of the stride that no tap reaches, rows that no output reads, and more columns than a panel has.
        ([2, 32, 23, 18], [16, 32, 5, 4], [2, 3, 2, 1]),
        ([3, 30, 21, 20], [14, 30, 7, 7], [3, 1, 1, 1]),
        ([2, 16, 9, 8], [29, 16, 7, 7], [1, 3, 1, 1]),
    ];
    for dtype in [DType::F32, DType::F64] {
        let g = Graph::new();
        cases.into_iter().for_each(|case| with_gradients(&g, dtype, case));
        assert_agrees(&format!("{dtype}"), &g);
    }
}

#[test]
fn a_filter_that_overhangs_its_image_is_cropped() {
    let cases: [Case; 7] = [
        ([3, 4, 1, 1], [5, 4, 3, 3], [1, 1, 1, 1]),
        ([3, 4, 2, 2], [5, 4, 3, 3], [2, 1, 1, 1]),
        ([2, 6, 5, 9], [4, 3, 3, 3], [1, 6, 6, 2]),
        ([2, 3, 2, 3], [3, 1, 7, 7], [1, 3, 1, 3]),
        ([2, 3, 3, 4], [2, 3, 7, 6], [3, 4, 1, 1]),
        ([2, 3, 1, 2], [2, 3, 2, 4], [1, 3, 2, 1]),
        ([4, 3, 5, 2], [2, 3, 5, 2], [2, 0, 1, 1]),
    ];
    for case in cases {
        let results = |margin: usize| {
            let (input, weight, [stride, padding, dilation, groups]) = case;
            let g = Graph::new();
            let [x, w] = [("x", input), ("w", weight)].map(|(name, shape)| noise(&g, name, DType::F64, &shape));
            let padded = x.pad(2, margin, margin, 0).pad(3, margin, margin, 0);
            let y = padded.conv2d(w, stride, padding - margin, dilation, groups);
            let loss = y.sin().sum_all();
            g.output("all", g.concat(&[y, loss.grad(x), loss.grad(w)].map(|part| part.flatten(0)), 0));
            run_once(&g).vec("all").unwrap()
        };
        assert_close(&format!("{case:?}"), &results(0), &results(case.2[1]), 1e-12);
        let g = Graph::new();
        with_gradients(&g, DType::F64, case);
        assert_agrees(&format!("{case:?}"), &g);
    }
    let g = Graph::new();
    cases[..2].iter().for_each(|&case| with_gradients(&g, DType::F32, case));
    assert!(!launches(&g).iter().any(|title| title.starts_with("conv")));
}

#[test]
fn small_tf32_convolutions_agree_in_every_implicit_gemm_tiling() {
    let g = Graph::new();
    let cases = [
        ([3, 50, 13, 13], [35, 50, 3, 3], [1, 1, 1, 1]),
        ([2, 9, 23, 19], [7, 9, 2, 5], [1, 3, 2, 1]),
        ([1, 5, 41, 30], [40, 5, 3, 3], [2, 1, 1, 1]),
        ([5, 70, 1, 120], [12, 70, 1, 1], [1, 0, 1, 1]),
    ];
    g.with_precision(Precision::Tf32, || cases.into_iter().for_each(|case| with_gradients(&g, DType::F32, case)));
    // The gradient of a strided input is cuDNN's.
    assert_eq!(
        launches(&g).iter().filter(|title| title.starts_with("conv") && title.ends_with("generated")).count(),
        11
    );
    assert_agrees("bands", &g);
}

#[test]
fn convolutions_with_their_channels_last_agree_with_the_reference() {
    let dense = [
        ([5, 64, 13, 11], [72, 64, 3, 3], [1, 1, 1, 1]),
        ([3, 24, 17, 20], [136, 24, 3, 2], [2, 1, 1, 1]),
        ([2, 3, 45, 38], [20, 3, 7, 7], [2, 3, 1, 1]),
        ([2, 16, 20, 21], [8, 16, 3, 3], [1, 4, 3, 1]),
        ([2, 16, 20, 21], [8, 16, 3, 3], [2, 1, 2, 1]),
        ([4, 40, 9, 9], [48, 40, 1, 1], [3, 0, 1, 1]),
        ([6, 264, 2, 2], [80, 264, 3, 3], [1, 1, 1, 1]),
        ([40, 8, 32, 32], [8, 8, 3, 3], [1, 1, 1, 1]),
        ([3, 3, 16, 24], [10, 3, 4, 4], [4, 0, 1, 1]),
        ([3, 20, 7, 7], [12, 20, 1, 1], [1, 0, 1, 1]),
        ([2, 32, 9, 9], [48, 16, 3, 3], [1, 1, 1, 2]),
        ([3, 18, 11, 9], [30, 6, 3, 3], [2, 1, 1, 3]),
    ];
    let depthwise = [
        ([3, 96, 14, 15], [96, 1, 7, 7], [1, 3, 1, 96]),
        ([4, 140, 13, 19], [140, 1, 3, 3], [2, 1, 1, 140]),
        ([2, 7, 23, 18], [7, 1, 5, 4], [3, 4, 2, 7]),
        ([2, 6, 1, 90], [6, 1, 1, 31], [1, 0, 1, 6]),
        ([1, 10, 3, 3], [10, 1, 3, 3], [1, 0, 1, 10]),
    ];
    for precision in [Precision::Tf32, Precision::Bf16, Precision::F16] {
        let g = Graph::new();
        for (number, case) in dense.into_iter().chain(depthwise).enumerate() {
            g.with_precision(precision, || with_named_gradients(&g, &number.to_string(), DType::F32, case));
        }
        let titles = launches(&g);
        let convolutions =
            Vec::from_iter(titles.iter().filter(|title| title.starts_with("conv") && !title.contains("sum of")));
        // Two cases are matmuls.
        assert_eq!(convolutions.len(), 3 * (dense.len() + depthwise.len() - 2));
        assert!(convolutions.iter().all(|title| title.contains("NHWC")), "{convolutions:?}");
        assert_agrees(&format!("{precision:?}"), &g);
    }
}

#[test]
fn gradients_repeat_bit_for_bit() {
    let dense = ([64, 32, 14, 14], [64, 32, 3, 3], [1, 1, 1, 1]);
    let depthwise = ([64, 32, 14, 14], [32, 1, 7, 7], [1, 3, 1, 32]);
    for (precision, case) in [(Precision::Tf32, dense), (Precision::Bf16, dense), (Precision::Bf16, depthwise)] {
        let gradients = || {
            let g = Graph::new();
            g.with_precision(precision, || with_gradients(&g, DType::F32, case));
            let run = run_once(&g);
            ["dx", "dw"].map(|name| run.vec::<f32>(&format!("{name} [64, 32, 14, 14]")).unwrap())
        };
        assert!(gradients() == gradients(), "{precision:?}");
    }
}

#[test]
fn an_empty_batch_gives_empty_results_and_zero_gradients() {
    let g = Graph::new();
    let conv = Conv2d::new("conv", 3, 4, 3);
    let x = noise(&g, "x", DType::F32, &[0, 3, 8, 8]);
    let y = GroupNorm::new("norm", 2, 4).forward(conv.forward(x)).max_pool2d(2, 2, 0).avg_pool2d(2, 1, 1);
    assert_eq!(y.shape(), [0, 4, 4, 4]);
    g.output("gradient", y.sum_all().grad(conv.weight(&g)));
    assert_eq!(run_once(&g).vec::<f32>("gradient").unwrap(), [0.0; 108]);
}

#[test]
fn every_op_of_a_gradient_leads_to_the_callers_line() {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F32, &[2, 4, 8, 8]);
    let y = g.with_mode(Mode::Train, || BatchNorm::new("norm", 4).forward(x)).max_pool2d(3, 2, 1).avg_pool2d(2, 2, 0);
    g.output("gradient", y.square().sum_all().grad(x));
    let text = refrain::inspect::Dump::new(refrain::inspect::Stage::Graph).render(&g).unwrap();
    assert!(text.contains("gradient of batch_norm in \"norm\"") && !text.contains("\"src/"), "{text}");
}

#[test]
fn mistakes_are_named() {
    type Call = for<'g> fn(Tensor<'g>) -> Tensor<'g>;
    let cases: [(Call, &str); 16] = [
        (|x| Conv2d::new("c", 3, 4, 3).forward(x), "3 channels on axis 1"),
        (|x| Conv2d::new("c", 4, 4, 9).forward(x), "room for a kernel of [9, 9]"),
        (|x| Conv2d::new("c", 4, 4, 0).forward(x), "the kernel [0] is outside"),
        (|x| Conv2d::new("c", 4, 6, 3).groups(4).forward(x), "4 groups do not divide"),
        (|x| Conv2d::new("c", 4, 4, 3).groups(0).forward(x), "0 groups"),
        (|x| Conv2d::new("c", 4, 4, 3).stride(0).forward(x), "the stride [0] is outside"),
        (|x| Conv2d::new("c", 4, 4, 3).padding(usize::MAX).forward(x), "is outside 0..=1048576"),
        (|x| Conv2d::new("c", 4, 4, 3).dilation([1, 2, 3]).forward(x), "one for each of 2 axes"),
        (|x| Conv1d::new("c", 4, 4, 3).forward(x), "[batch, channels, length]"),
        (|x| ConvTranspose2d::new("c", 4, 4, 3).output_padding(1).forward(x), "output padding 1 is not less"),
        (|x| ConvTranspose2d::new("c", 4, 4, 1).padding(4).forward(x), "leaves some output"),
        (|x| MaxPool2d::new(2).padding(2).forward(x), "more than half of the kernel"),
        (|x| AvgPool2d::new(9).forward(x), "room for a kernel"),
        (|x| BatchNorm::new("n", 4).forward(x), "with_mode"),
        (
            |x| x.graph().with_mode(Mode::Train, || BatchNorm::new("n", 256).forward(x.flatten(1))),
            "more than one value",
        ),
        (|x| GroupNorm::new("n", 3, 4).forward(x), "3 groups do not divide 4"),
    ];
    for (call, reason) in cases {
        let g = Graph::new();
        _ = call(g.input("x", DType::F32, [1, 4, 8, 8]));
        let error = g.check().unwrap_err().to_string();
        assert!(error.contains(reason) && error.contains("convolutions.rs"), "{reason} is not in {error}");
    }
}
