//! Sizes on both sides of each boundary at which the CPU back end splits its work, such as chunks and tiles.

use refrain::nn::{Attention, AvgPool2d, Layer, MaxPool2d};
use refrain::{DType, Graph, Init, Tensor};

use crate::support::{assert_agrees, noise, run_once};

fn output_all<'g>(g: &'g Graph, results: impl IntoIterator<Item = Tensor<'g>>) {
    results.into_iter().enumerate().for_each(|(number, result)| g.output(number.to_string(), result));
}

#[test]
fn rows_and_columns_of_any_width_agree_with_the_reference() {
    for shape @ [outer, len, inner] in
        [[700, 9, 3], [5, 33, 8], [3, 64, 31], [2, 13, 128], [3, 21, 200], [2, 10, 300], [1, 17, 1056], [2, 9, 4100]]
    {
        let g = Graph::new();
        let [x, y] = ["x", "y"].map(|name| noise(&g, name, DType::F32, &shape));
        let gain = noise(&g, "gain", DType::F32, &[inner]);
        let level = noise(&g, "level", DType::F32, &[outer, len, 1]);
        let scaled = (x - level) * gain;
        let results = [
            scaled,
            scaled.sum(1).exp() * gain,
            (y * gain.abs().log1p() - x * y).amax(1),
            (y + 1).softmax(1),
            (x * gain.erf()).layer_norm(1e-5) * level,
            (x + 2).transpose(1, 2) + gain.unsqueeze(1),
            x.slice(2, 1..) * y.slice(2, (0, -1)),
            y.flip(2).index_select(2, g.arange(inner) * 5 % inner as i64).gt(x).sum(1),
        ];
        output_all(&g, results);
        assert_agrees(&format!("{shape:?}"), &g);
    }
}

#[test]
fn windows_and_their_gradients_agree_with_the_reference() {
    for shape in [[3, 5, 28, 28], [2, 3, 13, 50], [1, 2, 140, 122]] {
        let g = Graph::new();
        let x = noise(&g, "x", DType::F32, &shape);
        let pools: [&dyn Layer; 3] =
            [&MaxPool2d::new(2), &MaxPool2d::new(3).stride(2).padding(1), &AvgPool2d::new((2, 5)).stride(3)];
        let results = pools.into_iter().flat_map(|pool| {
            let pooled = pool.forward(x);
            let gradient = pooled.square().sum_all().grad(x);
            [pooled, gradient, (gradient * x).sum([2, 3])]
        });
        output_all(&g, results);
        assert_agrees(&format!("{shape:?}"), &g);
    }
}

#[test]
fn variables_that_trade_values_read_the_old_ones() {
    let g = Graph::new();
    let [a, b] = [("a", 1.0), ("b", 2.0)].map(|(name, first)| g.state(name, DType::F32, [4096], Init::Constant(first)));
    let old_a = a.get();
    let old_b = b.get();
    a.set(old_b);
    b.set(old_a);
    assert_agrees("a swap", &g);
}

#[test]
fn keys_that_no_query_sees_get_a_gradient_of_zero() {
    let g = Graph::new();
    let q = noise(&g, "q", DType::F32, &[1, 2, 20, 8]);
    let [k, v] = ["k", "v"].map(|name| noise(&g, name, DType::F32, &[1, 2, 300, 8]));
    let loss = Attention::new().causal().apply(q, k, v).square().sum_all();
    g.output("unseen", g.concat(&[k, v].map(|x| loss.grad(x).slice(2, 20..)), 0));
    assert!(run_once(&g).vec::<f32>("unseen").unwrap().iter().all(|&gradient| gradient == 0.0));
}
