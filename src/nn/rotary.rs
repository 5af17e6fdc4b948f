use crate::base::{DType, shape};
use crate::graph::{Mistake, Tensor};

/// Rotary position embeddings, for the queries and keys of [`Attention`](super::Attention).
///
/// Pair `i` of a head of size `d` is rotated by `position * base^(-2i / d)`. The angles are computed in `f64`, so large
/// positions stay accurate.
///
/// ```
/// # use refrain::{DType, Graph, nn::Rotary};
/// # let g = Graph::new();
/// let q = g.input("q", DType::F32, [8, 4, 64, 32]);
/// let rotated = Rotary::new().apply(q, g.arange(64));
/// # g.check().unwrap();
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rotary {
    base: f64,
    interleaved: bool,
}

impl Default for Rotary {
    fn default() -> Self {
        Self { base: 10_000.0, interleaved: false }
    }
}

impl Rotary {
    /// A base of 10,000. Element `i` pairs with element `i + d / 2`, as in GPT-NeoX and in `transformers`' Llama.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the base of the wavelengths.
    pub fn base(self, base: f64) -> Self {
        Self { base, ..self }
    }

    /// Pairs neighbouring elements, as in RoFormer and GPT-J.
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    /// Rotates `input`, of shape `[.., length, d]`, by `positions`, which broadcast to `[.., length]`.
    #[track_caller]
    pub fn apply<'g>(self, input: Tensor<'g>, positions: Tensor<'g>) -> Tensor<'g> {
        let graph = input.graph();
        graph.call("rotary", || {
            let dims = input.dims()?;
            let position_dims = graph.own(positions)?.dims()?;
            let Some((&head_size, leading)) = dims.split_last().filter(|(head_size, _)| head_size.is_multiple_of(2))
            else {
                return Err(Mistake::shape("a last axis of even size", &dims));
            };
            if shape::broadcast(&position_dims, leading).as_deref() != Some(leading) {
                return Err(Mistake::shape(format!("positions that broadcast to {leading:?}"), &position_dims));
            }
            if !(self.base > 0.0 && self.base.is_finite()) {
                return Err(Mistake::argument(format!("the base {} is not a positive number", self.base)));
            }
            input.widened(|x| {
                let frequencies =
                    (graph.arange(head_size / 2).cast(DType::F64) * (-2.0 * self.base.ln() / head_size as f64)).exp();
                let (axis, sizes) = if self.interleaved { (-1, [head_size / 2, 2]) } else { (-2, [2, head_size / 2]) };
                let angles = (positions.cast(DType::F64).unsqueeze(-1) * frequencies).unsqueeze(axis);
                let signs = graph.constant(&[-1.0, 1.0], [2]).unsqueeze(if self.interleaved { 0 } else { 1 });
                let pairs = x.unflatten(-1, sizes);
                let cosines = angles.cos();
                let sines = (angles * signs).sin();
                Ok((pairs * cosines.cast(x.dtype()) + pairs.flip(axis) * sines.cast(x.dtype())).flatten(-2))
            })
        })
    }
}
