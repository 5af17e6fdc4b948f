//! An LSTM whose gates are layer-normalised, unrolled over time.

use refrain::nn::{Embedding, Layer, LayerNorm, Linear};
use refrain::{DType, Tensor};

pub struct Rnn {
    embed: Embedding,
    input: Linear,
    hidden: Linear,
    norm: LayerNorm,
    head: Linear,
}

impl Rnn {
    pub fn new(vocab: usize, width: usize, dtype: DType) -> Self {
        Self {
            embed: Embedding::new("embed", vocab, width).dtype(dtype),
            input: Linear::new("input", width, 4 * width).no_bias().dtype(dtype),
            hidden: Linear::new("hidden", width, 4 * width).no_bias().dtype(dtype),
            norm: LayerNorm::new("norm", 4 * width).dtype(dtype),
            head: Linear::new("head", width, vocab).dtype(dtype),
        }
    }
}

impl Layer for Rnn {
    /// From tokens of shape `[batch, time]` to logits of `[batch, time, vocab]`.
    fn forward<'g>(&self, tokens: Tensor<'g>) -> Tensor<'g> {
        let g = tokens.graph();
        let embedded = self.embed.forward(tokens);
        let zeros = embedded.select(1, 0).zeros_like();
        let mut state = zeros;
        let mut cell = zeros;
        let mut states = Vec::new();
        for (time, input_gates) in self.input.forward(embedded).unbind(1).into_iter().enumerate() {
            g.scope(format!("time.{time}"), || {
                let gates = self.norm.forward(input_gates + self.hidden.forward(state)).chunk(4, 1);
                cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
                state = gates[3].sigmoid() * cell.tanh();
            });
            states.push(state);
        }
        self.head.forward(g.stack(&states, 1))
    }
}
