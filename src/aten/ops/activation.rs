//! Activations and softmax, with the backward ops of the common ones.

use super::Lower::{Many, One};
use super::OpTable;
use crate::aten::call::{Call, at_least_1d};
use crate::graph::{Recorded, Tensor};

pub(super) const OPS: OpTable = &[
    ("relu", One(|c| Ok(c.x()?.relu()))),
    ("threshold", One(|c| Ok(c.x()?.le(c.term("threshold")?).if_else(c.tensor("value")?.cast(c.dtype()), c.x()?)))),
    ("threshold_backward", One(|c| Ok(c.x()?.le(c.term("threshold")?).if_else(0, c.tensor("grad_output")?)))),
    ("leaky_relu", One(|c| Ok(c.x()?.leaky_relu(c.term("negative_slope")?)))),
    ("hardtanh", One(|c| Ok(c.x()?.maximum(c.term("min_val")?).minimum(c.term("max_val")?)))),
    ("elu", One(elu)),
    ("gelu", One(|c| Ok(gelu(c, c.x()?)))),
    ("gelu_backward", One(|c| backward(c, &|x| gelu(c, x)))),
    ("silu", One(|c| Ok(c.x()?.silu()))),
    ("silu_backward", One(|c| backward(c, &Tensor::silu))),
    ("mish", One(|c| Ok(c.x()?.mish()))),
    ("mish_backward", One(|c| backward(c, &Tensor::mish))),
    ("hardswish", One(|c| Ok(c.x()?.hardswish()))),
    ("hardsigmoid", One(|c| Ok(c.x()?.hardsigmoid()))),
    ("log_sigmoid_forward", Many(|c| Ok(vec![c.x()?.logsigmoid(), c.x()?.zeros_like()]))),
    ("log_sigmoid_backward", One(|c| backward(c, &Tensor::logsigmoid))),
    ("sigmoid_backward", One(|c| Ok(c.wide("grad_output")? * (c.wide("output")? * (1.0 - c.wide("output")?))))),
    ("tanh_backward", One(|c| Ok(c.wide("grad_output")? * (1.0 - c.wide("output")?.square())))),
    ("_softmax _log_softmax", One(softmax)),
    ("_safe_softmax", One(|c| Ok(at_least_1d(c.wide("self")?).softmax(c.int("dim")?)))),
    ("_softmax_backward_data _log_softmax_backward_data", One(softmax_backward)),
];

fn backward<'g>(c: &Call<'g>, forward: &dyn Fn(Tensor<'g>) -> Tensor<'g>) -> Recorded<Tensor<'g>> {
    let expanded = |name| c.tensor(name)?.cast(c.dtype()).expand_to(c.shape());
    c.gradient(expanded("self")?, expanded("grad_output")?, &|x| Ok(forward(x)))
}

fn gelu<'g>(c: &Call<'g>, x: Tensor<'g>) -> Tensor<'g> {
    if c.text("approximate") == Some("tanh") { x.gelu_tanh() } else { x.gelu() }
}

fn elu<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let x = c.wide("self")?;
    Ok(x.gt(0).if_else(x, (x * c.term("input_scale")?).expm1() * c.term("alpha")?) * c.term("scale")?)
}

/// Unlike [`Tensor::softmax`], it gives NaN for a row that is wholly masked, as PyTorch does.
fn softmax<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let (x, axis) = c.along()?;
    let x = x.cast(c.dtype().wide());
    if x.numel() == 0 {
        return Ok(x);
    }
    let shifted = x - x.amax_keepdim(axis);
    let total = shifted.exp().sum_keepdim(axis);
    Ok(if c.op == "_softmax" { shifted.exp() * total.reciprocal() } else { shifted - total.log() })
}

fn softmax_backward<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let gradient = at_least_1d(c.wide("grad_output")?);
    let output = at_least_1d(c.wide("output")?);
    let axis = c.int("dim")?;
    Ok(match c.op {
        "_softmax_backward_data" => output * (gradient - (gradient * output).sum_keepdim(axis)),
        _ => gradient - output.exp() * gradient.sum_keepdim(axis),
    })
}
