//! Resizing, sampling, padding, adaptive pools, and convolutions and pools over three axes.

use refrain::GridPadding::{Border, Reflection, Zeros};
use refrain::Interpolation::{Cubic, Linear, Nearest, NearestExact};
use refrain::nn::{AvgPool2d, AvgPool3d, BatchNorm, Conv3d, ConvTranspose3d, GroupNorm, Layer, MaxPool3d, Upsample};
use refrain::{DType, Graph, Mode, Precision, Tensor};

use crate::recorded::{Recorded, assert_matches_pytorch};
use crate::support::{assert_agrees, assert_close, given, launches, noise, run_once};

type Call = for<'g> fn(Tensor<'g>) -> Tensor<'g>;

#[test]
fn values_and_gradients_are_pytorchs() {
    let cases: &[Recorded] = &[
        ("linear", |x| x[0].interpolate(9, Linear, false)),
        ("bilinear", |x| x[0].interpolate([8, 10], Linear, false)),
        ("bilinear_corners", |x| x[0].interpolate([7, 3], Linear, true)),
        ("bilinear_to_one", |x| Upsample::size(1).mode(Linear).align_corners().forward(x[0])),
        ("bilinear_many_times", |x| x[0].interpolate([2, 41], Linear, false)),
        ("bilinear_factors", |x| Upsample::scale_factor([1.7, 0.7]).mode(Linear).forward(x[0])),
        ("bilinear_antialias", |x| Upsample::size([3, 9]).mode(Linear).antialias().forward(x[0])),
        ("bicubic", |x| x[0].interpolate([9, 4], Cubic, false)),
        ("bicubic_corners", |x| x[0].interpolate(6, Cubic, true)),
        ("bicubic_antialias", |x| Upsample::scale_factor([0.4]).mode(Cubic).antialias().forward(x[0])),
        ("trilinear", |x| x[0].interpolate([3, 5, 6], Linear, false)),
        ("nearest_factors", |x| Upsample::scale_factor([2.6, 0.7]).forward(x[0])),
        ("nearest_exact", |x| x[0].interpolate([5, 10], NearestExact, false)),
        ("affine_grid", |x| x[0].affine_grid([2, 1, 3, 4], false)),
        ("affine_grid_3d", |x| x[0].affine_grid([2, 1, 2, 3, 4], true)),
        ("reflect", |x| x[0].pad_reflect(-1, 4, 3).pad_reflect(-2, 0, 2)),
        ("replicate", |x| x[0].pad_replicate(-1, 7, 1).pad_replicate(-2, 0, 2)),
        ("circular", |x| x[0].pad_circular(-1, 5, 3).pad_circular(-2, 1, 0)),
        ("pixel_shuffle", |x| x[0].pixel_shuffle(2)),
        ("pixel_unshuffle", |x| x[0].pixel_unshuffle(3)),
        ("adaptive_avg_1d", |x| x[0].adaptive_avg_pool1d(5)),
        ("adaptive_avg_2d", |x| x[0].adaptive_avg_pool2d([2, 7])),
        ("adaptive_avg_3d", |x| x[0].adaptive_avg_pool3d([3, 2, 2])),
        ("adaptive_avg_global", |x| x[0].adaptive_avg_pool2d(1)),
        ("adaptive_max_1d", |x| x[0].adaptive_max_pool1d(30)),
        ("adaptive_max_2d", |x| x[0].adaptive_max_pool2d([5, 3])),
        ("adaptive_max_3d", |x| x[0].adaptive_max_pool3d([3, 2, 2])),
        ("adaptive_max_global", |x| x[0].adaptive_max_pool3d(1)),
        ("max_pool3d", |x| x[0].max_pool3d(3, 2, 1)),
        ("max_pool3d_layer", |x| MaxPool3d::new(2).stride([2, 2, 3]).dilation([2, 1, 1]).ceil_mode().forward(x[0])),
        ("avg_pool3d", |x| x[0].avg_pool3d(2, 2, 0)),
        ("avg_pool3d_layer", |x| AvgPool3d::new(3).stride(2).padding(1).ceil_mode().ignore_padding().forward(x[0])),
        ("avg_pool_divisor", |x| AvgPool2d::new(3).stride(2).padding(1).divisor_override(5).forward(x[0])),
        ("conv3d", |x| x[0].conv3d(x[1], 1, 1, 1, 1)),
        ("conv3d_groups", |x| x[0].conv3d(x[1], [2, 1, 2], [3, 0, 1], [2, 1, 1], 2)),
        ("conv_transpose3d", |x| x[0].conv_transpose3d(x[1], 2, 0, 0, 1, 1)),
        ("conv_transpose3d_groups", |x| x[0].conv_transpose3d(x[1], [2, 1, 2], [1, 0, 1], [2, 0, 1], 2, [3, 1, 1])),
        ("sample_bilinear_zeros", |x| x[0].grid_sample(x[1], Linear, Zeros, false)),
        ("sample_bilinear_border", |x| x[0].grid_sample(x[1], Linear, Border, true)),
        ("sample_bilinear_reflection", |x| x[0].grid_sample(x[1], Linear, Reflection, false)),
        ("sample_nearest_zeros", |x| x[0].grid_sample(x[1], Nearest, Zeros, false)),
        ("sample_nearest_border", |x| x[0].grid_sample(x[1], Nearest, Border, true)),
        ("sample_nearest_reflection", |x| x[0].grid_sample(x[1], Nearest, Reflection, false)),
        ("sample_bicubic_zeros", |x| x[0].grid_sample(x[1], Cubic, Zeros, true)),
        ("sample_bicubic_border", |x| x[0].grid_sample(x[1], Cubic, Border, false)),
        ("sample_bicubic_reflection", |x| x[0].grid_sample(x[1], Cubic, Reflection, true)),
        ("sample_volume", |x| x[0].grid_sample(x[1], Linear, Zeros, true)),
    ];
    assert_matches_pytorch("images", cases);
}

/// Linear ops on `[batch, 4, height, width]`, whose positions are known at recording.
const LINEAR_OPS: [Call; 8] = [
    |x| x.interpolate([x.size(2) * 2, x.size(3) * 2], Linear, false),
    |x| x.interpolate([11, 9], Cubic, true),
    |x| Upsample::size(3).mode(Linear).antialias().forward(x),
    |x| x.resize_nearest([11, 5]),
    |x| x.pad_reflect(2, 1, 3).pad_replicate(3, 2, 1).pad_circular(1, 1, 1),
    |x| x.adaptive_avg_pool2d([5, 3]),
    |x| x.avg_pool3d(3, 2, 1),
    |x| x.pixel_shuffle(2),
];

/// For `y = A x`, the gradient of `|y|² / 2` is `AᵀA x`, and differentiating its product with `v` gives `AᵀA v`.
#[test]
fn second_derivatives_follow_from_linearity() {
    let g = Graph::new();
    let [x, v] = ["x", "v"].map(|name| noise(&g, name, DType::F64, &[1, 4, 6, 7]));
    let conv: Call = |x| x.unsqueeze(1).conv3d(noise(x.graph(), "w", DType::F64, &[2, 1, 3, 2, 2]), 2, 1, 1, 1);
    for (number, op) in LINEAR_OPS.into_iter().chain([conv]).enumerate() {
        let [at_x, at_v] = [x, v].map(|x| (op(x).square().sum_all() / 2).grad(x));
        g.output(number.to_string(), ((at_x * v).sum_all().grad(x) - at_v).abs().max_all() / at_v.abs().max_all());
    }
    let run = run_once(&g);
    g.outputs().iter().for_each(|port| assert_close(port.name(), &run.vec(port.name()).unwrap(), &[0.0], 1e-13));
}

#[test]
fn gradients_at_known_positions_need_no_scatter() {
    for (number, op) in LINEAR_OPS.into_iter().chain([(|x| x.adaptive_max_pool2d(7)) as Call]).enumerate() {
        let g = Graph::new();
        let x = noise(&g, "x", DType::F32, &[8, 4, 60, 64]);
        g.output("gradient", op(x).square().sum_all().grad(x));
        assert!(launches(&g).iter().all(|title| !title.contains("scatter")), "{number}: {:?}", launches(&g));
    }
}

#[test]
fn sixteen_bit_floats_are_rounded_once() {
    let g = Graph::new();
    let sample: Call = |x| x.grid_sample(x.slice(3, ..2), Cubic, Border, false);
    for dtype in [DType::BF16, DType::F16] {
        let x = noise(&g, &dtype.to_string(), dtype, &[2, 4, 6, 7]);
        for (number, op) in LINEAR_OPS.into_iter().chain([sample]).enumerate() {
            assert_eq!((op(x).dtype(), op(x).sum_all().grad(x).dtype()), (dtype, dtype));
            g.output(format!("{number} {dtype}"), op(x).eq(op(x.cast(DType::F32)).cast(dtype)).all_all());
        }
    }
    let run = run_once(&g);
    g.outputs().iter().for_each(|port| assert_eq!(run.vec::<bool>(port.name()).unwrap(), [true], "{}", port.name()));
}

#[test]
fn a_net_of_volumes_agrees_with_the_reference_in_mixed_precision() {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F32, &[2, 2, 6, 8, 8]);
    let y = g.with_precision(Precision::Bf16, || {
        let x = Conv3d::new("down", 2, 4, 3).padding(1).forward(x);
        let x = g.with_mode(Mode::Train, || BatchNorm::new("batch", 4).forward(x)).max_pool3d(2, 2, 0);
        let x = ConvTranspose3d::new("up", 4, 2, 3).stride(2).forward(GroupNorm::new("group", 2, 4).forward(x));
        x.grid_sample(noise(&g, "theta", DType::F32, &[2, 3, 4]).affine_grid(x.shape(), false), Linear, Border, false)
    });
    assert_eq!(y.shape(), [2, 2, 7, 9, 9]);
    g.output("gradient", y.square().mean_all().grad(x));
    assert_agrees("volumes", &g);
}

#[test]
fn an_empty_batch_stays_empty() {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F32, &[0, 4, 6, 7]);
    let others: [Call; 4] = [
        |x| x.grid_sample(x.slice(3, ..2), Linear, Zeros, false),
        |x| x.adaptive_max_pool2d(4).pixel_unshuffle(2),
        |x| Conv3d::new("c", 1, 2, 3).forward(x.unsqueeze(1)),
        |x| ConvTranspose3d::new("t", 1, 2, 3).forward(x.unsqueeze(1)),
    ];
    let total = LINEAR_OPS.into_iter().chain(others).fold(x.sum_all(), |total, op| total + op(x).sum_all());
    g.output("total", total + total.grad(x).sum_all());
    assert_eq!(run_once(&g).vec::<f32>("total").unwrap(), [0.0]);
}

#[test]
fn what_is_not_finite_reaches_only_the_results_that_depend_on_it() {
    const INF: f64 = f64::INFINITY;
    let g = Graph::new();
    let x = given(&g, DType::F64, &[INF, 2.0, 4.0], &[1, 1, 3]);
    g.output("resized", x.interpolate(5, Linear, true));
    let image = given(&g, DType::F64, &[1.0, 3.0], &[1, 1, 1, 2]);
    let grid = given(&g, DType::F64, &[INF, 0.0, -1e30, 0.0, f64::NAN, 0.0], &[1, 1, 3, 2]);
    for mode in [Nearest, Linear, Cubic] {
        let sampled = [Zeros, Border].map(|padding| image.grid_sample(grid, mode, padding, false));
        g.output(format!("{mode:?}"), g.concat(&sampled, -1));
    }
    let run = run_once(&g);
    assert_eq!(run.vec::<f64>("resized").unwrap(), [INF, INF, 2.0, 3.0, 4.0]);
    for mode in ["Nearest", "Linear", "Cubic"] {
        assert_close(mode, &run.vec(mode).unwrap(), &[0.0, 0.0, f64::NAN, 3.0, 1.0, f64::NAN], 1e-15);
    }
}

#[test]
fn integers_are_copied_exactly() {
    let g = Graph::new();
    let large = 1 << 60;
    let x = given(&g, DType::I64, &[0.0, 1.0, 2.0], &[1, 1, 3]) + large;
    g.output("y", x.interpolate(4, NearestExact, false).pad_reflect(-1, 2, 0) - large);
    assert_eq!(run_once(&g).vec::<i64>("y").unwrap(), [1, 1, 0, 1, 1, 2]);
}

#[test]
fn a_few_samples_of_an_axis_too_long_for_a_table_have_their_gradient() {
    let g = Graph::new();
    let x = given(&g, DType::F32, &[1.0], &[1]).broadcast_to([1, 1, 1 << 25]);
    let gradient = x.interpolate(2, Linear, false).sum_all().grad(x);
    g.output("gradient", gradient.narrow(-1, (1 << 23) - 2, 4));
    assert_eq!(run_once(&g).vec::<f32>("gradient").unwrap(), [0.0, 0.5, 0.5, 0.0]);
}

#[test]
fn mistakes_are_named() {
    let cases: &[(Call, &str)] = &[
        (|x| x.interpolate([2, 2, 2], Linear, false), "one for each of 2 axes"),
        (|x| x.interpolate(0, Linear, false), "cannot be resized to 0"),
        (|x| x.interpolate(usize::MAX, Cubic, false), "passes the limit of 2^24"),
        (|x| x.interpolate(4, Nearest, true), "need a linear or a cubic mode"),
        (|x| x.cast(DType::I32).interpolate(8, Linear, false), "a float type"),
        (|x| x.flatten(1).interpolate(4, Linear, false), "a batch, channels, and further axes"),
        (|x| Upsample::scale_factor([f64::NAN]).forward(x), "the scale factor NaN"),
        (|x| Upsample::scale_factor([]).forward(x), "0 numbers"),
        (|x| x.grid_sample(x, Linear, Zeros, false), "2 coordinates"),
        (|x| x.grid_sample(x.slice(3, ..2), NearestExact, Zeros, false), "only for resizing"),
        (|x| x.slice(2, ..0).grid_sample(x.slice(3, ..2), Linear, Zeros, false), "not empty"),
        (|x| x.affine_grid([1, 4, 8, 8], false), "matrices of [1, 2, 3]"),
        (|x| x.pad_reflect(2, 0, 8), "the padding 8 is more than 7"),
        (|x| x.pad_circular(2, 9, 0), "the padding 9 is more than 8"),
        (|x| x.slice(2, ..0).pad_replicate(2, 1, 0), "elements on axis 2"),
        (|x| x.pad_replicate(2, usize::MAX, usize::MAX), "2^40"),
        (|x| x.pixel_shuffle(3), "squares of 3 by 3"),
        (|x| x.pixel_unshuffle(0), "that 0 divides"),
        (|x| x.adaptive_avg_pool2d(0), "the output size [0] is outside"),
        (|x| x.slice(2, ..0).adaptive_max_pool2d(1), "not empty"),
        (|x| AvgPool2d::new(2).divisor_override(0).forward(x), "the divisor is 0"),
        (|x| Conv3d::new("c", 1, 1, 5).forward(x), "room for a kernel of [5, 5, 5]"),
        (|x| ConvTranspose3d::new("c", 1, 1, 1).padding([2, 0, 0]).forward(x), "leaves some output"),
    ];
    for (call, reason) in cases {
        let g = Graph::new();
        _ = call(g.input("x", DType::F32, [1, 4, 8, 8]));
        let error = g.check().unwrap_err().to_string();
        assert!(error.contains(reason) && error.contains("images.rs"), "{reason} is not in {error}");
    }
}
