//! A Llama, with the names of `transformers`' checkpoints.

use refrain::Tensor;
use refrain::nn::{Attention, Embedding, Layer, Linear, RmsNorm, Rotary};

#[derive(Clone, Copy)]
pub struct Llama {
    pub vocab: usize,
    pub width: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
}

impl Llama {
    pub const EIGHT_BILLION: Self =
        Self { vocab: 128_256, width: 4096, hidden: 14_336, layers: 32, heads: 32, key_heads: 8 };

    /// From `[batch, tokens]` to the logits. It makes its layers anew, so it is recorded once in a graph.
    pub fn logits(self, tokens: Tensor<'_>) -> Tensor<'_> {
        let g = tokens.graph();
        let mut x = Embedding::new("model.embed_tokens", self.vocab, self.width).forward(tokens);
        for layer in 0..self.layers {
            x = g.recompute(|| self.block(&format!("model.layers.{layer}"), x));
        }
        Linear::new("lm_head", self.width, self.vocab)
            .no_bias()
            .forward(RmsNorm::new("model.norm", self.width).forward(x))
    }

    fn block<'g>(self, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        let linear = |part: &str, x: Tensor<'g>, outputs| {
            Linear::new(format!("{name}.{part}_proj"), x.size(-1), outputs).no_bias().forward(x)
        };
        let norm = |part: &str, x| RmsNorm::new(format!("{name}.{part}_layernorm"), self.width).forward(x);
        let head_width = self.width / self.heads;
        let normed = norm("input", x);
        let [q, k, v] = [("q", self.heads), ("k", self.key_heads), ("v", self.key_heads)].map(|(part, heads)| {
            linear(&format!("self_attn.{part}"), normed, heads * head_width)
                .unflatten(2, [heads, head_width])
                .transpose(1, 2)
        });
        let [q, k] = [q, k].map(|x| Rotary::new().apply(x, x.graph().arange(x.size(2))));
        let mixed = Attention::new().causal().apply(q, k, v).transpose(1, 2).flatten(2);
        let x = x + linear("self_attn.o", mixed, self.width);
        let normed = norm("post_attention", x);
        x + linear(
            "mlp.down",
            linear("mlp.gate", normed, self.hidden).silu() * linear("mlp.up", normed, self.hidden),
            self.width,
        )
    }
}
