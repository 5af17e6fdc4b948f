//! Kernels that are large enough for a GPU to use vectors, to write over operands, and to sort a scatter's indices.

use refrain::inspect::{Dump, Stage};
use refrain::{DType, Graph, Target};

use crate::support::{assert_agrees, launches, noise};

#[test]
fn vector_kernels_agree_with_the_reference() {
    for (dtype, rows, width) in
        [(DType::F32, 523, 264), (DType::BF16, 1001, 136), (DType::F16, 6, 24_008), (DType::F64, 2050, 66)]
    {
        let g = Graph::new();
        let [x, other] = ["x", "other"].map(|name| noise(&g, name, dtype, &[rows, width]));
        let gain = noise(&g, "gain", dtype, &[width]);
        let picked = (g.arange(rows) * 7) % rows as i64;
        let normal = x.layer_norm(1e-5) * gain;
        let moving = g.state("moving", dtype, [rows, width], refrain::Init::Constant(1.0));
        moving.set(0.5 * moving + other);
        let results = [
            (normal * other).sum_all().grad(x),
            (other.softmax(-1) * x).sum(0),
            other - other.amax_keepdim(0),
            other.index_select(0, picked) + x.flip(0),
            g.concat(&[x.gt(0).if_else(other, gain), other.flip(1)], 1),
            x.flatten(0).slice(0, (1, -7)).sigmoid() * other.flatten(0).slice(0, 8..),
            other.unflatten(1, (-1, 2)).sum(2).cast(DType::U8),
        ];
        results.into_iter().enumerate().for_each(|(number, result)| g.output(number.to_string(), result));
        let code = Dump::new(Stage::Kernels).target(Target::Sm(90)).render(&g).unwrap();
        assert!(code.contains("r0 + j") && code.contains("p0 + j"), "{dtype}");
        assert_agrees(&dtype.to_string(), &g);
    }
}

#[test]
fn long_rows_wait_in_shared_memory_between_passes() {
    // Copies of 16 and of 4 bytes. Of the last two rows, only one fits.
    for (dtype, width, staged) in [(DType::F32, 16_412, 2), (DType::BF16, 16_398, 2), (DType::F64, 16_400, 1)] {
        let g = Graph::new();
        let [x, above] = ["x", "above"].map(|name| noise(&g, name, dtype, &[64, width]));
        g.output("gradient", (x.softmax(-1) * above).sum_all().grad(x));
        let code = Dump::new(Stage::Kernels).target(Target::Sm(90)).render(&g).unwrap();
        assert_eq!(code.matches("(staged_rows + ").count(), staged, "{dtype}");
        assert_agrees(&dtype.to_string(), &g);
    }
}

#[test]
fn long_rows_of_an_odd_length_take_vectors_if_their_matrix_is_padded() {
    for (dtype, width, padded) in
        [(DType::BF16, 16_393, 16_400), (DType::F32, 16_399, 16_404), (DType::F16, 20_002, 20_008)]
    {
        let g = Graph::new();
        let [x, above] = ["x", "above"].map(|name| noise(&g, name, dtype, &[67, padded]).narrow(1, 0, width));
        let weights = x.softmax(-1);
        g.output("gradient", (weights * above).sum_all().grad(x).pad(1, 0, padded - width, 0));
        let code = Dump::new(Stage::Kernels).target(Target::Sm(90)).render(&g).unwrap();
        assert!(code.contains("staged_rows") && code.contains("if (lane_thread < "), "{dtype}");
        assert_agrees(&dtype.to_string(), &g);
    }
}

#[test]
fn many_wide_totals_of_columns_fit_one_kernel() {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F64, &[256, 1024]);
    (1..=8).for_each(|shift| g.output(shift.to_string(), (x + shift).sum(0)));
    assert_eq!(launches(&g), ["column 1 x 256 x 1024"]);
    assert_agrees("columns", &g);
}

#[test]
fn a_result_takes_the_bytes_of_its_operand() {
    const SIDE: usize = 2048;
    let g = Graph::new();
    let x = noise(&g, "x", DType::F32, &[SIDE, 2]);
    let w = noise(&g, "w", DType::F32, &[2, SIDE / 2]);
    g.output("y", x.matmul(w).softmax(-1).matmul(w.t()));
    assert!(crate::support::workspace(&g, Target::Sm(90)) < 4 * SIDE * SIDE / 2 * 11 / 10);
    assert_agrees("softmax", &g);
}

#[test]
fn sorted_scatters_agree_with_the_reference() {
    let g = Graph::new();
    // Few rows that repeat, many that are mostly empty, and single columns on a middle axis.
    for (number, (outer, len, size, width, dtype)) in
        [(1, 5000, 3, 1024, DType::F32), (1, 70, 40_000, 6, DType::F64), (3, 2049, 40, 1, DType::F64)]
            .into_iter()
            .enumerate()
    {
        let indices = (noise(&g, &format!("indices {number}"), DType::F32, &[len]).abs().square() * size as f64 / 8)
            .cast(DType::I64)
            % size as i64;
        let values = (noise(&g, &format!("values {number}"), DType::F32, &[outer, len, width]) * 9).cast(dtype);
        g.output(number.to_string(), g.zeros(dtype, [outer, size, width]).index_add(1, indices, values));
    }
    assert_eq!(launches(&g).iter().filter(|title| title.contains("chunks of")).count(), 3);
    assert_agrees("scatters", &g);
}
