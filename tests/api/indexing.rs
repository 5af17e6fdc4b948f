//! Scatters, indexing by several tensors, and rearrangements.

use refrain::Reduction::{Max, Mean, Min, Sum};
use refrain::{DType, Error, Graph, Reduction, Tensor};

use crate::recorded::{Recorded, assert_matches_pytorch};
use crate::support::{assert_agrees, given, launches, noise, refused, run_once};

fn each<'g>(x: &[Tensor<'g>], by: Reduction, include_self: bool) -> Tensor<'g> {
    let indices = if x[1].ndim() == 1 { x[1].unsqueeze(1).expand([4, 7, 3]) } else { x[1] };
    x[0].scatter_reduce(1, indices, x[2], by, include_self)
}

const CASES: &[Recorded] = &[
    ("scatter", |x| x[0].scatter(1, x[1], x[2])),
    ("scatter cropped", |x| x[0].scatter(-2, x[1].slice(0, ..3).slice(2, ..2), x[2])),
    ("scatter number", |x| x[0].scatter(1, x[1], 2.5)),
    ("scatter repeated", |x| x[0].scatter(1, x[1], x[2])),
    ("max ties", |x| each(x, Max, true)),
    ("mean of integers", |x| each(x, Mean, true)),
    ("min of integers", |x| each(x, Min, true)),
    ("sum with self", |x| each(x, Sum, true)),
    ("sum with self, by a list", |x| each(x, Sum, true)),
    ("sum without self", |x| each(x, Sum, false)),
    ("sum without self, by a list", |x| each(x, Sum, false)),
    ("mean with self", |x| each(x, Mean, true)),
    ("mean with self, by a list", |x| each(x, Mean, true)),
    ("mean without self", |x| each(x, Mean, false)),
    ("mean without self, by a list", |x| each(x, Mean, false)),
    ("amax with self", |x| each(x, Max, true)),
    ("amax with self, by a list", |x| each(x, Max, true)),
    ("amax without self", |x| each(x, Max, false)),
    ("amax without self, by a list", |x| each(x, Max, false)),
    ("amin with self", |x| each(x, Min, true)),
    ("amin with self, by a list", |x| each(x, Min, true)),
    ("amin without self", |x| each(x, Min, false)),
    ("amin without self, by a list", |x| each(x, Min, false)),
    ("index", |x| x[0].index(&x[1..])),
    ("index all", |x| x[0].index(&[x[1], x[2], x[1] % 3])),
    ("index_put", |x| x[0].index_put(&x[1..3], x[3], false)),
    ("index_put number", |x| x[0].index_put(&[x[1]], -1, false)),
    ("index_put repeated", |x| x[0].index_put(&[x[1]], x[2], false)),
    ("index_put accumulate", |x| x[0].index_put(&[x[1], x[1]], x[2], true)),
    ("roll", |x| x[0].roll([2, -7, 3], [0, 1, 2])),
    ("repeat", |x| x[0].repeat([2, 1, 2, 3])),
    ("repeat_interleave", |x| x[0].repeat_interleave(3, 1)),
    ("unfold overlapping", |x| x[0].unfold(1, 4, 2)),
    ("unfold sliding", |x| x[0].unfold(1, 5, 1)),
    ("unfold apart", |x| x[0].unfold(-2, 2, 3)),
    ("diagonal", |x| x[0].diagonal(0, 0, 1)),
    ("diagonal above", |x| x[0].diagonal(2, 2, 1)),
    ("diagonal below", |x| x[0].diagonal(-3, 1, 0)),
    ("diagonal outside", |x| x[0].diagonal(9, 0, 1)),
    ("searchsorted", |x| x[0].searchsorted(x[1], false)),
    ("searchsorted right", |x| x[0].select(0, 0).searchsorted(x[1], true)),
];

#[test]
fn values_and_gradients_are_pytorchs() {
    assert_matches_pytorch("indexing", CASES);
}

#[test]
fn the_last_write_wins_and_alone_gets_a_gradient() {
    let g = Graph::new();
    let base = given(&g, DType::F32, &[1.0, 2.0, 3.0], &[3]);
    let values = given(&g, DType::F32, &[10.0, 20.0, 30.0], &[3]);
    let written = base.scatter(0, given(&g, DType::I64, &[2.0, 0.0, 2.0], &[3]), values);
    g.output("all", g.cat(&[written, written.sum_all().grad(base), written.sum_all().grad(values)], 0));
    assert_eq!(run_once(&g).vec::<f32>("all").unwrap(), [20.0, 2.0, 30.0, 0.0, 1.0, 0.0, 0.0, 1.0, 1.0]);
}

/// A GPU searches a few indices and sorts many. A thread takes each lane that has its own.
#[test]
fn every_form_of_scatter_agrees_with_the_reference() {
    for (dtype, count, is_list) in [(DType::F32, 300, true), (DType::BF16, 5000, true), (DType::F64, 40, false)] {
        let g = Graph::new();
        let values = noise(&g, "values", dtype, &[count, 12]);
        let indices =
            (noise(&g, "indices", DType::F32, &[count, if is_list { 1 } else { 12 }]).abs() * 9).cast(DType::I64) % 50;
        let indices = indices.expand([count, 12]);
        let base = noise(&g, "base", dtype, &[50, 12]);
        g.output("max", base.scatter_reduce(0, indices, values, Max, false));
        g.output("min", base.scatter_reduce(0, indices, values, Min, true));
        g.output("last", base.scatter(0, indices, values));
        assert_agrees(&format!("{count} in {dtype}"), &g);
    }
}

#[test]
fn rearrangements_and_their_gradients_need_no_scatter() {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F32, &[8, 56, 56]);
    let y = x.roll([3, 3], [1, 2]).unfold(1, 7, 2).repeat_interleave(2, 0).diagonal(1, 1, 2);
    g.output("gradient", y.sin().sum_all().grad(x));
    assert!(!launches(&g).iter().any(|title| title.contains("scatter")), "{:?}", launches(&g));
}

#[test]
fn nothing_to_scatter_leaves_the_tensor() {
    let g = Graph::new();
    let base = given(&g, DType::F32, &[1.0, 2.0], &[2]);
    let none = g.zeros(DType::I64, [0]);
    let values = g.zeros(DType::F32, [0]);
    g.output("all", g.cat(&[base.scatter_reduce(0, none, values, Max, false), base.index_put(&[none], 7, false)], 0));
    assert_eq!(run_once(&g).vec::<f32>("all").unwrap(), [1.0, 2.0, 1.0, 2.0]);
}

#[test]
fn each_index_is_checked_against_its_own_axis() {
    for wrong in [3.0, -4.0] {
        let g = Graph::new();
        let rows = given(&g, DType::I64, &[0.0, 0.0], &[2]);
        g.output("y", g.zeros(DType::F32, [4, 3]).index(&[rows, given(&g, DType::I64, &[1.0, wrong], &[2])]));
        let error = run_once(&g).wait().unwrap_err();
        assert!(matches!(error, Error::IndexOutOfRange { index, bound: 3, position: 1, .. } if index == wrong as i64));
    }
}

#[test]
fn mistakes_name_their_cause() {
    type Op = for<'g> fn(Tensor<'g>) -> Tensor<'g>;
    let cases: [(Op, &str); 8] = [
        (|x| x.index(&[x.gt(0)]), "use `if_else` or `masked_fill`"),
        (|x| x.index(&[]), "0 indices cannot index"),
        (|x| x.index(&[x.graph().arange(2), x.graph().arange(3)]), "broadcasts"),
        (|x| x.roll([1, 2], 0), "not one for each"),
        (|x| x.repeat([2]), "a count for each axis"),
        (|x| x.repeat([usize::MAX, 2]), "elements"),
        (|x| x.unfold(1, 4, 1), "no windows of 4"),
        (|x| x.diagonal(0, 1, -1), "listed twice"),
    ];
    for (op, words) in cases {
        let g = Graph::new();
        _ = op(g.input("x", DType::F32, [4, 3]));
        refused(g.check(), words);
    }
}
