//! Matmuls.

use super::InputUse::{Variadic, Weight};
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::DType;
use crate::graph::{Precision, Tensor};
use crate::onnx::call::missing_attribute;

pub(super) const OPERATORS: &[Operator] = &[
    op("MatMul", &[Weight, Weight], &[], matmul).product(),
    op("Einsum", &[Variadic], &["equation"], |c| {
        one(c.graph.einsum(c.text("equation")?.ok_or_else(|| missing_attribute("equation"))?, &c.all_inputs()?))
    })
    .product(),
    op("Gemm", &[Weight, Weight, Weight], &["alpha", "beta", "transA", "transB"], gemm).product(),
];

/// An outer product has no sums to speed up. It is how models get their rotary angles, which 16 bits cannot hold.
fn matmul<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let [a, b] = [c.input(0)?, c.input(1)?];
    let is_outer = a.dims()?.last() == Some(&1) && [a, b].map(|x| x.dtype()) == [DType::F32; 2];
    one(if is_outer { c.graph.with_precision(Precision::Strict, || a.matmul(b)) } else { a.matmul(b) })
}

fn gemm<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let operand = |index, name| Ok(if c.flag(name, false)? { c.input(index)?.t() } else { c.input(index)? });
    let matmul_result = operand(0, "transA")?.matmul(operand(1, "transB")?);
    let beta = c.float_or("beta", 1.0)?;
    let scaled = |x: Tensor<'g>, by: f64| match x.dtype() {
        _ if by == 1.0 => x,
        dtype if dtype.is_float() => x.cast(dtype.wide()) * by,
        _ => x.cast(DType::F64) * by,
    };
    let mut sum = scaled(matmul_result, c.float_or("alpha", 1.0)?);
    if let Some(bias) = c.optional_input_like(2, matmul_result)?.filter(|_| beta != 0.0) {
        sum += scaled(bias.cast(matmul_result.dtype()), beta).expand_to(&matmul_result.dims()?)?;
    }
    one(sum.cast(matmul_result.dtype()))
}
