//! A Llama, with the names of `transformers`' checkpoints. It makes its layers anew, so it is recorded once in a graph.

use refrain::nn::{Attention, Embedding, Layer, Linear, RmsNorm, Rotary};
use refrain::{DType, Init, Tensor};

#[derive(Clone, Copy)]
pub struct Llama {
    pub vocab: usize,
    pub width: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub rope_base: f64,
    pub norm_eps: f64,
    /// Whether the output layer shares the embedding's weights.
    pub is_tied: bool,
    /// Whether the backward pass computes each block again, to save memory.
    pub recomputes: bool,
    pub dtype: DType,
}

/// Mixes a layer's queries, keys and values. It is given the layer's number.
type Attend<'a, 'g> = &'a dyn Fn(usize, [Tensor<'g>; 3]) -> Tensor<'g>;

impl Llama {
    pub const EIGHT_BILLION: Self = Self {
        vocab: 128_256,
        width: 4096,
        hidden: 14_336,
        layers: 32,
        heads: 32,
        key_heads: 8,
        rope_base: 5e5,
        is_tied: false,
        recomputes: true,
        ..Self::SMOLLM2_135M
    };

    pub const SMOLLM2_135M: Self = Self {
        vocab: 49_152,
        width: 576,
        hidden: 1536,
        layers: 30,
        heads: 9,
        key_heads: 3,
        rope_base: 1e5,
        norm_eps: 1e-5,
        is_tied: true,
        recomputes: false,
        dtype: DType::F32,
    };

    /// From `[batch, tokens]` to the logits.
    pub fn logits(self, tokens: Tensor<'_>) -> Tensor<'_> {
        let positions = tokens.graph().arange(tokens.size(1)).unsqueeze(0);
        self.logits_with(tokens, positions, Attention::new().causal())
    }

    /// The same with any attention, and with `[batch, tokens]` positions, as for packed documents.
    pub fn logits_with<'g>(self, tokens: Tensor<'g>, positions: Tensor<'g>, attention: Attention<'g>) -> Tensor<'g> {
        self.run(tokens, positions, &|_, [q, k, v]| attention.apply(q, k, v))
    }

    /// The logits of `tokens` that follow those in a cache with room for `capacity`. Each row has its own number of those, in `filled`.
    pub fn continued<'g>(self, tokens: Tensor<'g>, filled: Tensor<'g>, capacity: usize) -> Tensor<'g> {
        let g = tokens.graph();
        let positions = filled.unsqueeze(1) + g.arange(tokens.size(1));
        let is_earlier = g.arange(capacity).le(positions.unsqueeze(2)).unsqueeze(1);
        self.run(tokens, positions, &|layer, [q, k, v]| {
            let [k, v] = [("keys", k), ("values", v)].map(|(name, new)| {
                let shape = [new.size(0), new.size(1), capacity, new.size(3)];
                let cache = g.data(format!("cache.{layer}.{name}"), new.dtype(), shape, Init::Zeros);
                cache.set(cache.get().slice_scatter(new, 2, filled));
                cache.get()
            });
            Attention::new().mask(is_earlier).apply(q, k, v)
        })
    }

    fn run<'g>(self, tokens: Tensor<'g>, positions: Tensor<'g>, attend: Attend<'_, 'g>) -> Tensor<'g> {
        let g = tokens.graph();
        let embedding = Embedding::new("model.embed_tokens", self.vocab, self.width).dtype(self.dtype);
        let mut x = embedding.forward(tokens);
        for layer in 0..self.layers {
            let block = || self.block(layer, x, positions, attend);
            x = if self.recomputes { g.recompute(block) } else { block() };
        }
        let x = self.norm("model.norm", x);
        if self.is_tied { x.matmul(embedding.weight(g).get().t()) } else { self.linear("lm_head", x, self.vocab) }
    }

    fn block<'g>(self, layer: usize, x: Tensor<'g>, positions: Tensor<'g>, attend: Attend<'_, 'g>) -> Tensor<'g> {
        let linear = |part: &str, x, outputs| self.linear(&format!("model.layers.{layer}.{part}_proj"), x, outputs);
        let norm = |part: &str, x| self.norm(&format!("model.layers.{layer}.{part}_layernorm"), x);
        let head_width = self.width / self.heads;
        let normed = norm("input", x);
        let [q, k, v] = [("q", self.heads), ("k", self.key_heads), ("v", self.key_heads)].map(|(part, heads)| {
            linear(&format!("self_attn.{part}"), normed, heads * head_width)
                .unflatten(2, [heads, head_width])
                .transpose(1, 2)
        });
        let [q, k] = [q, k].map(|x| Rotary::new().base(self.rope_base).apply(x, positions.unsqueeze(1)));
        let x = x + linear("self_attn.o", attend(layer, [q, k, v]).transpose(1, 2).flatten(2), self.width);
        let normed = norm("post_attention", x);
        let gated = linear("mlp.gate", normed, self.hidden).silu() * linear("mlp.up", normed, self.hidden);
        x + linear("mlp.down", gated, self.width)
    }

    fn linear<'g>(self, name: &str, x: Tensor<'g>, outputs: usize) -> Tensor<'g> {
        Linear::new(name, x.size(-1), outputs).no_bias().dtype(self.dtype).forward(x)
    }

    fn norm<'g>(self, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        RmsNorm::new(name, self.width).eps(self.norm_eps).dtype(self.dtype).forward(x)
    }
}
