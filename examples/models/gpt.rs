//! A GPT: pre-norm blocks of causal attention, learned positions, and a head tied to the embedding.

use refrain::nn::{Attention, Embedding, Layer, LayerNorm, Linear};
use refrain::{DType, Init, Tensor};

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub vocab: usize,
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    /// The most tokens that the model sees at once.
    pub context: usize,
}

/// Builds one of a block's linear projections from its name and its input and output widths.
type Projection<'a> = &'a dyn Fn(String, usize, usize) -> Box<dyn Layer>;

struct Block {
    heads: usize,
    norm1: LayerNorm,
    qkv: Box<dyn Layer>,
    proj: Box<dyn Layer>,
    norm2: LayerNorm,
    up: Box<dyn Layer>,
    down: Box<dyn Layer>,
}

impl Block {
    fn new(name: &str, Sizes { width, heads, .. }: Sizes, dtype: DType, projection: Projection<'_>) -> Self {
        let norm = |part| LayerNorm::new(format!("{name}.{part}"), width).dtype(dtype);
        let linear = |part, inputs, outputs| projection(format!("{name}.{part}"), inputs, outputs);
        Self {
            heads,
            norm1: norm("norm1"),
            qkv: linear("qkv", width, 3 * width),
            proj: linear("proj", width, width),
            norm2: norm("norm2"),
            up: linear("up", width, 4 * width),
            down: linear("down", 4 * width, width),
        }
    }
}

impl Layer for Block {
    fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        let parts = self.qkv.forward(self.norm1.forward(x)).chunk(3, -1);
        let [q, k, v] = [0, 1, 2].map(|i| parts[i].unflatten(-1, (self.heads, -1)).transpose(1, 2));
        let attended = Attention::new().causal().apply(q, k, v);
        let x = x + self.proj.forward(attended.transpose(1, 2).flatten(2));
        x + self.down.forward(self.up.forward(self.norm2.forward(x)).gelu_tanh())
    }
}

pub struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    /// Activation checkpointing: the backward pass recomputes each block in place of keeping its activations.
    pub recompute: bool,
}

impl Gpt {
    pub fn new(sizes: Sizes, dtype: DType) -> Self {
        Self::with_projections(sizes, dtype, &|name, inputs, outputs| {
            Box::new(Linear::new(name, inputs, outputs).dtype(dtype))
        })
    }

    pub fn with_projections(sizes: Sizes, dtype: DType, projection: Projection<'_>) -> Self {
        let table = |name, rows| {
            Embedding::new(name, rows, sizes.width).init(Init::Normal { mean: 0.0, std: 0.02 }).dtype(dtype)
        };
        Self {
            tokens: table("tokens", sizes.vocab),
            positions: table("positions", sizes.context),
            blocks: (0..sizes.layers).map(|i| Block::new(&format!("blocks.{i}"), sizes, dtype, projection)).collect(),
            norm: LayerNorm::new("norm", sizes.width).dtype(dtype),
            recompute: false,
        }
    }
}

impl Layer for Gpt {
    /// From tokens of shape `[batch, time]` to logits of `[batch, time, vocab]`.
    fn forward<'g>(&self, tokens: Tensor<'g>) -> Tensor<'g> {
        let g = tokens.graph();
        let mut x = self.tokens.forward(tokens) + self.positions.weight(g).get().slice(0, ..tokens.size(1));
        for (i, block) in self.blocks.iter().enumerate() {
            let forward = || g.scope(format!("block {i}"), || block.forward(x));
            x = if self.recompute { g.recompute(forward) } else { forward() };
        }
        self.norm.forward(x).matmul(self.tokens.weight(g).get().t())
    }
}
