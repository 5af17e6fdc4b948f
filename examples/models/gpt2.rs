//! GPT-2, with the names and layouts of its public checkpoints, so that `transformers` loads what it saves.

use refrain::nn::{Attention, Embedding, Layer, LayerNorm, Parameter};
use refrain::{Init, Tensor};
use serde::Deserialize;

const NORMAL: Init = Init::Normal { mean: 0.0, std: 0.02 };

/// The sizes in a checkpoint's `config.json`.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_layer: usize,
    pub n_head: usize,
}

/// A linear layer whose weight is `[inputs, outputs]`.
struct Projection {
    weight: Parameter,
    bias: Parameter,
}

impl Projection {
    fn new(name: String, inputs: usize, outputs: usize) -> Self {
        let weight = Parameter::new(format!("{name}.weight"), [inputs, outputs], NORMAL);
        Self { weight, bias: Parameter::new(format!("{name}.bias"), [outputs], Init::Zeros) }
    }

    fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        let projected = x.matmul(self.weight.var(x.graph()));
        projected + self.bias.var(x.graph()).get().cast(projected.dtype())
    }
}

struct Block {
    norms: [LayerNorm; 2],
    /// The packed QKV projection, the attention's output projection, and the MLP's up and down projections.
    projections: [Projection; 4],
}

pub struct Gpt2 {
    config: Config,
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

impl Gpt2 {
    pub fn new(config: Config) -> Self {
        let width = config.n_embd;
        let block = |i: usize| Block {
            norms: ["ln_1", "ln_2"].map(|part| LayerNorm::new(format!("h.{i}.{part}"), width)),
            projections: [("attn.c_attn", 1, 3), ("attn.c_proj", 1, 1), ("mlp.c_fc", 1, 4), ("mlp.c_proj", 4, 1)].map(
                |(part, inputs, outputs)| Projection::new(format!("h.{i}.{part}"), inputs * width, outputs * width),
            ),
        };
        Self {
            config,
            tokens: Embedding::new("wte", config.vocab_size, width).init(NORMAL),
            positions: Embedding::new("wpe", config.n_positions, width).init(NORMAL),
            blocks: (0..config.n_layer).map(block).collect(),
            norm: LayerNorm::new("ln_f", width),
        }
    }

    /// From tokens of `[batch, time]` to logits. `attend` is given a block's index, and its q, k and v.
    fn logits<'g>(
        &self,
        tokens: Tensor<'g>,
        positions: Tensor<'g>,
        attend: impl Fn(usize, [Tensor<'g>; 3]) -> Tensor<'g>,
    ) -> Tensor<'g> {
        let mut x = self.tokens.forward(tokens) + self.positions.forward(positions);
        for (i, Block { norms, projections: [qkv, attention_out, up, down] }) in self.blocks.iter().enumerate() {
            x = x.graph().scope(format!("block {i}"), || {
                let parts = qkv.forward(norms[0].forward(x)).chunk(3, -1);
                let heads = [0, 1, 2].map(|part| parts[part].unflatten(-1, (self.config.n_head, -1)).transpose(1, 2));
                let x = x + attention_out.forward(attend(i, heads).transpose(1, 2).flatten(2));
                x + down.forward(up.forward(norms[1].forward(x)).gelu_tanh())
            });
        }
        self.norm.forward(x).matmul(self.tokens.weight(x.graph()).get().t())
    }

    /// Decodes one token at a `position` below `capacity`, and returns logits of `[vocab]`. The KV cache is in the
    /// variables `cache.*`, of which a launch writes only this token's rows.
    pub fn next<'g>(&self, token: Tensor<'g>, position: Tensor<'g>, capacity: usize) -> Tensor<'g> {
        let g = token.graph();
        let attend = |block: usize, [q, k, v]: [Tensor<'g>; 3]| {
            let [keys, values] = [("keys", k), ("values", v)].map(|(name, new)| {
                let cache = g.data(
                    format!("cache.{block}.{name}"),
                    new.dtype(),
                    [1, new.size(1), capacity, new.size(3)],
                    Init::Zeros,
                );
                cache.set(cache.get().slice_scatter(new, 2, position));
                cache.get()
            });
            Attention::new().mask(g.arange(capacity).le(position)).apply(q, keys, values)
        };
        self.logits(token.reshape([1, 1]), position, attend).flatten(0)
    }
}

impl Layer for Gpt2 {
    /// From tokens of shape `[batch, time]` to logits of `[batch, time, vocab]`.
    fn forward<'g>(&self, tokens: Tensor<'g>) -> Tensor<'g> {
        self.logits(tokens, tokens.graph().arange(tokens.size(1)), |_, [q, k, v]| {
            Attention::new().causal().apply(q, k, v)
        })
    }
}
