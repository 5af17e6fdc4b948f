//! Results that rounding would spoil: exact functions, 16-bit compositions, norms of level rows, singular gradients and
//! long sums.

use refrain::nn::{BatchNorm, GroupNorm, Gru, Layer, LayerNorm, RmsNorm};
use refrain::{DType, Graph, HostTensor, Init, Mode, Precision, Tensor};

use crate::support::{assert_agrees, assert_close, given, noise, refused, run_once};

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

fn computed<const N: usize>(record: impl FnOnce(&Graph) -> [Tensor<'_>; N]) -> [Vec<f64>; N] {
    let g = Graph::new();
    for (number, result) in record(&g).into_iter().enumerate() {
        g.output(number.to_string(), result.cast(DType::F64));
    }
    let run = run_once(&g);
    std::array::from_fn(|number| run.vec(&number.to_string()).unwrap())
}

fn list<'g>(g: &'g Graph, dtype: DType, values: &[f64]) -> Tensor<'g> {
    given(g, dtype, values, &[values.len()])
}

/// One value throughout, which the compiler cannot fold.
fn level<'g>(g: &'g Graph, dtype: DType, value: f64, shape: &[usize]) -> Tensor<'g> {
    given(g, dtype, &[value], &[]).broadcast_to(shape)
}

#[test]
fn logarithms_are_exact_at_the_powers_of_their_base() {
    let ranges = [(-24..=15, 4), (-133..=127, 3), (-149..=127, 10), (-1074..=1023, 22)];
    for (dtype, (binary, decimal)) in FLOATS.into_iter().zip(ranges) {
        let twos = Vec::from_iter(binary.clone().map(|k| 2_f64.powi(k / 2) * 2_f64.powi(k - k / 2)));
        let tens = Vec::from_iter((0..=decimal).map(|k| format!("1e{k}").parse::<f64>().unwrap()));
        let [log2, log10] = computed(|g| [list(g, dtype, &twos).log2(), list(g, dtype, &tens).log10()]);
        assert_eq!(log2, Vec::from_iter(binary.map(f64::from)), "{dtype}");
        assert_eq!(log10, Vec::from_iter((0..=decimal).map(f64::from)), "{dtype}");
    }
}

#[test]
fn floor_divide_of_16_bit_floats_is_exact() {
    for dtype in [DType::F16, DType::BF16] {
        let dividends = Vec::from_iter((-190..190).map(|k| f64::from(4 * k)));
        let results = computed(|g| {
            let x = list(g, dtype, &dividends);
            [x.floor_divide(3), x.floor_divide(list(g, dtype, &[3.0]))]
        });
        let want = Vec::from_iter(dividends.iter().map(|x| (x / 3.0).floor()));
        assert_eq!(results, [want.clone(), want], "{dtype}");
    }
}

#[test]
fn compositions_of_16_bit_floats_round_once() {
    type Composition = fn(Tensor<'_>) -> Tensor<'_>;
    const WIDTH: usize = 64;
    const SCALE: Init = Init::Constant(0.6875);
    let compositions: [(&str, Composition); 7] = [
        ("pow", |x| x.pow(3)),
        ("the gradient of atan", |x| (x.atan() * x.detach()).sum_all().grad(x)),
        ("the gradient of log2", |x| (x.log2() * x.detach()).sum_all().grad(x)),
        ("index_add", |x| x.index_add(0, x.graph().arange(8) % 2, x)),
        ("scatter_add", |x| x.scatter_add(1, (x.graph().arange(WIDTH) % 5).expand([8, WIDTH]), x)),
        ("LayerNorm", |x| {
            LayerNorm::new(x.dtype().to_string(), WIDTH).dtype(x.dtype()).init(SCALE).bias_init(SCALE).forward(x)
        }),
        ("RmsNorm", |x| RmsNorm::new(x.dtype().to_string(), WIDTH).dtype(x.dtype()).init(SCALE).forward(x)),
    ];
    for dtype in [DType::F16, DType::BF16] {
        for (name, composition) in compositions {
            let [got, want] = computed(|g| {
                let x = noise(g, "x", dtype, &[8, WIDTH]).abs();
                [composition(x), composition(x.cast(DType::F32)).cast(dtype)]
            });
            assert_eq!(got, want, "{name} in {dtype}");
        }
    }
}

#[test]
fn a_recurrent_cell_of_16_bit_floats_rounds_once() {
    let [got, want] = computed(|g| {
        let x = noise(g, "x", DType::BF16, &[256, 1, 1]);
        let gru = Gru::new("gru", 1, 1).dtype(DType::BF16).no_bias();
        let got = gru.forward(x);
        let weight = gru.weights(g)[0];
        let gates = x.matmul(weight.get().t()).cast(DType::F32).chunk(3, -1);
        let new = gates[2].tanh();
        [got, (new - gates[1].sigmoid() * new).cast(DType::BF16)]
    });
    assert_eq!(got, want);
}

/// Every norm and variance of a tensor of `[batch, 2, elements]`.
fn norms(x: Tensor<'_>) -> [Tensor<'_>; 6] {
    let batch_norm = BatchNorm::new("batch", 2).eps(1e-12).dtype(x.dtype());
    [
        x.layer_norm(1e-12),
        GroupNorm::new("group", 2, 2).eps(1e-12).dtype(x.dtype()).forward(x),
        x.graph().with_mode(Mode::Train, || batch_norm.forward(x)),
        x.var(-1),
        x.var([0, 2]),
        x.std_all(),
    ]
}

#[test]
fn norms_and_variances_of_equal_values_are_zero() {
    for dtype in FLOATS {
        for (value, shape) in [(0.7, [3, 2, 768]), (-54321.1, [77, 2, 3]), (0.1, [1, 2, 70_001])] {
            for (number, result) in computed(|g| norms(level(g, dtype, value, &shape))).iter().enumerate() {
                assert!(result.iter().all(|&y| y == 0.0), "norm {number} of {value} in {dtype} gives {}", result[0]);
            }
        }
    }
}

#[test]
fn norms_and_their_gradients_ignore_a_large_offset() {
    let with_gradients = |dtype: DType, offset: f64| {
        computed(|g| {
            // Adding the offset rounds nothing, but the noise is only a few units in its last place.
            let x = (noise(g, "x", DType::F32, &[5, 2, 300]) * 4.0).round().cast(dtype) / 16.0 + offset;
            norms(x).map(|y| g.concat(&[y.flatten(0), y.sin().sum_all().grad(x).flatten(0)], 0))
        })
    };
    for (got, want) in with_gradients(DType::F32, 1e6).iter().zip(with_gradients(DType::F64, 0.0)) {
        assert_close("a norm", got, &want, 2e-5);
    }
}

#[test]
fn a_variance_that_overflows_is_infinite() {
    let [variance] = computed(|g| [list(g, DType::F32, &[1e35, -1.3e35, 3e34]).var_all()]);
    assert_eq!(variance, [f64::INFINITY]);
}

#[test]
fn singular_points_have_a_gradient_of_zero() {
    for dtype in FLOATS {
        let gradients = computed(|g| {
            let y = list(g, dtype, &[0.0, -0.0]);
            let x = list(g, dtype, &[0.0, 0.0]);
            let row = level(g, dtype, 0.7, &[768]);
            let angles = y.atan2(x).sum_all();
            [angles.grad(y), angles.grad(x), row.std_all().grad(row), row.var_all().grad(row)]
        });
        assert!(gradients.iter().flatten().all(|&gradient| gradient == 0.0), "{dtype}: {gradients:?}");
    }
}

#[test]
fn a_masked_padding_row_leaves_a_shared_weight_alone() {
    let [padded, alone] = computed(|g| {
        let rows = given(g, DType::F32, &[1.0, 2.0, 0.0, 0.0], &[2, 2]);
        let weight = list(g, DType::F32, &[0.5, -1.5]);
        [rows, rows.slice(0, ..1)].map(|rows| {
            let x = rows * weight;
            let losses = x.select(1, 0).atan2(x.select(1, 1)) + x.std(1) + x.layer_norm(1e-12).select(1, 0);
            rows.ne(0).any(1).if_else(losses, 0).sum_all().grad(weight)
        })
    });
    assert!(alone.iter().all(|gradient| gradient.is_normal()));
    assert_close("the gradient", &padded, &alone, 1e-6);
}

#[test]
fn binary_cross_entropy_has_finite_gradients_at_0_and_1() {
    for dtype in FLOATS {
        let [of_p, of_logits] = computed(|g| {
            let targets = list(g, dtype, &[1.0, 0.0]);
            let p = list(g, dtype, &[0.0, 1.0]);
            let logits = list(g, dtype, &[0.0, 95.0]);
            [p.binary_cross_entropy(targets).grad(p), logits.softmax(0).binary_cross_entropy(targets).grad(logits)]
        });
        let slope = if dtype == DType::F16 { 8192.0 } else { 5e11 };
        assert_close("the gradient", &of_p, &[-slope, slope], if dtype == DType::BF16 { 4e-3 } else { 1e-7 });
        assert!(of_logits.iter().all(|gradient| gradient.is_finite()), "{dtype}: {of_logits:?}");
    }
}

#[test]
fn binary_cross_entropy_of_what_is_no_probability_is_nan() {
    let results = computed(|g| {
        let p = list(g, DType::F32, &[-0.5, 1.5]);
        let loss = p.binary_cross_entropy(1);
        [loss, loss.grad(p)]
    });
    assert!(results.iter().flatten().all(|result| result.is_nan()), "{results:?}");
}

#[test]
fn the_error_of_a_running_sum_does_not_grow() {
    const TERM: f64 = 220.0 / 24_000.0;
    for (dtype, term, epsilon) in
        [(DType::F32, f64::from(TERM as f32), f64::from(f32::EPSILON)), (DType::F64, TERM, f64::EPSILON)]
    {
        // On a GPU, a block scans each of a few lanes, and a thread each of many.
        for [len, lanes] in [[240_000, 1], [40_000, 3], [600, 5_000]] {
            let [first, last] = computed(|g| {
                let sums = level(g, dtype, term, &[len, lanes]).cumsum(0);
                [sums.select(1, 0), sums.select(1, -1)]
            });
            let want = Vec::from_iter((1..=len).map(|count| count as f64 * term));
            assert!(first == last);
            assert_close("running sums", &first[len - 100..], &want[len - 100..], 3.0 * epsilon);
        }
    }
}

#[test]
fn a_running_sum_counts_past_the_integers_of_f32() {
    let [total] = computed(|g| [level(g, DType::F32, 1.0, &[20_000_000]).cumsum(0).select(0, -1)]);
    assert_eq!(total, [2e7]);
}

#[test]
fn long_sums_and_scatters_stay_accurate() {
    const LEN: usize = 300_000;
    let term = f64::from(0.1_f32);
    let means = computed(|g| {
        let terms = |shape: &[usize]| level(g, DType::F32, term, shape);
        let first_row = |shape: &[usize]| level(g, DType::I64, 0.0, shape);
        let sums = g.zeros(DType::F32, [3, 2]);
        [
            terms(&[65_536]).mean(0),
            terms(&[LEN]).mean(0),
            terms(&[LEN, 2]).mean(0),
            sums.index_add(0, first_row(&[LEN]), terms(&[LEN, 2])).select(0, 0) / LEN as f64,
            sums.scatter_add(0, first_row(&[LEN, 2]), terms(&[LEN, 2])).select(0, 0) / LEN as f64,
        ]
    });
    assert!(means.iter().flatten().all(|mean| (mean / term - 1.0).abs() < 1e-5), "{means:?}");
}

#[test]
fn compensated_sums_agree_with_the_reference_and_keep_infinities() {
    for dtype in [DType::F32, DType::F64] {
        let g = Graph::new();
        let x = noise(&g, "x", dtype, &[3000, 3]);
        let rows = (x.abs() * 1000.0).cast(DType::I64) % 7;
        g.output("down", x.cumsum(0));
        g.output("across", x.reshape((30, 300)).cumsum(0));
        g.output("own", g.zeros(dtype, [7, 3]).scatter_add(0, rows, x));
        g.output("shared", g.zeros(dtype, [7, 3]).index_add(0, rows.select(1, 0), x));
        assert_agrees("sums", &g);

        let totals = computed(|g| {
            let x = level(g, dtype, 1.0, &[70_000, 2]).pad(0, 1, 0, f64::INFINITY);
            let rows = level(g, DType::I64, 0.0, &x.shape());
            let zeros = g.zeros(dtype, [1, 2]);
            [x.cumsum(0).select(0, -1), zeros.scatter_add(0, rows, x), zeros.index_add(0, rows.select(1, 0), x)]
        });
        assert_eq!(totals, [[f64::INFINITY; 2]; 3]);
    }
}

#[test]
fn numbers_round_once_to_16_bits() {
    // Each lies just beside a tie, which is where rounding to `f32` first would put it.
    for (dtype, step) in [(DType::F16, 1.0 / 1024.0), (DType::BF16, 1.0 / 128.0)] {
        for number in [1.0 + 0.5 * step + 1e-12, 1.0 + 1.5 * step - 1e-12] {
            let results = computed(|g| {
                let negative = -g.full(dtype, [], -number);
                [g.full(dtype, [], number), negative, list(g, dtype, &[number])]
            });
            assert_eq!(results, [[1.0 + step]; 3], "{number} in {dtype}");
            let converted = HostTensor::new(&[number], []).unwrap().convert(dtype).unwrap();
            assert_eq!(converted.convert(DType::F64).unwrap().to_vec::<f64>().unwrap(), [1.0 + step]);
        }
    }
    let [largest, integer] =
        computed(|g| [g.full(DType::F16, [], 65_519.999_9), g.full(DType::BF16, [], (1 << 60) + (1 << 52) + 1)]);
    assert_eq!([largest, integer], [[65_504.0], [((1_i64 << 60) + (1 << 53)) as f64]]);
}

#[test]
fn mixed_precision_joins_f32_and_16_bit_floats() {
    for (precision, narrow) in [(Precision::Bf16, DType::BF16), (Precision::F16, DType::F16)] {
        let fine = 1.0 + 1.0 / 65_536.0;
        let results = computed(|g| {
            let a = list(g, narrow, &[2.0]);
            let b = list(g, DType::F32, &[fine]);
            let first = g.arange(1);
            let joined = g.with_precision(precision, || {
                let [cat, stack] = [g.cat(&[a, b], 0), g.stack(&[b, a], 0)];
                [cat, stack, a.index_add(0, first, b), b.scatter_add(0, first, a), b.slice_scatter(a, 0, 0)]
            });
            assert_eq!(joined.map(Tensor::dtype), [DType::F32; 5]);
            assert_eq!(joined[0].sum_all().grad(a).dtype(), narrow);
            joined
        });
        assert_eq!(results, [vec![2.0, fine], vec![fine, 2.0], vec![2.0 + fine], vec![2.0 + fine], vec![2.0]]);

        for (precision, other) in [(Precision::Strict, DType::F32), (precision, DType::F64), (precision, DType::I32)] {
            let g = Graph::new();
            _ = g.with_precision(precision, || g.cat(&[g.zeros(narrow, [1]), g.zeros(other, [1])], 0));
            refused(g.check(), &other.to_string());
        }
    }
}
