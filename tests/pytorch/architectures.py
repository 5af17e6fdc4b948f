"""Small copies of common architectures, for `compare_architectures.py`. Each entry makes a model and one batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models.segmentation.deeplabv3 import DeepLabHead, DeepLabV3

BATCH = 4
Example = tuple[nn.Module, tuple[Tensor, ...]]
ARCHITECTURES: dict[str, Callable[[], Example]] = {}
# These draw random numbers, so they are exported from `train()`, and only have to learn.
RANDOM: dict[str, Callable[[], Example]] = {}


class Net(nn.Module):
    """Some modules, and a function of them and of the inputs."""

    def __init__(self, function: Callable[..., Tensor], **parts: nn.Module | nn.Parameter) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self, *inputs)


def floats(*shape: int) -> tuple[Tensor]:
    return (torch.randn(BATCH, *shape),)


def tokens() -> tuple[Tensor]:
    return (torch.randint(3, 50, (BATCH, 8)),)


def architecture(make: Callable[[], Example]) -> None:
    ARCHITECTURES[make.__name__] = make


def recurrent(kind: type[nn.RNNBase], **settings: Any) -> Example:
    rnn = kind(5, 6, batch_first=True, **settings)
    head = nn.Linear(6 * (1 + rnn.bidirectional), 3)
    return Net(lambda m, x: m.head(m.rnn(x)[0]), rnn=rnn, head=head), floats(7, 5)


ARCHITECTURES["lstm"] = partial(recurrent, nn.LSTM, num_layers=2, bidirectional=True)
ARCHITECTURES["gru"] = partial(recurrent, nn.GRU)
ARCHITECTURES["gru_without_bias"] = partial(recurrent, nn.GRU, num_layers=2, bidirectional=True, bias=False)
ARCHITECTURES["rnn"] = partial(recurrent, nn.RNN, nonlinearity="relu")


@architecture
def seq2seq() -> Example:
    def forward(m: Net, x: Tensor) -> Tensor:
        memory, state = m.encoder(m.embed(x))
        queries = m.decoder(m.embed(x.flip(1)), state)[0]
        return (queries @ memory.mT).softmax(-1) @ memory

    encoder, decoder = (nn.LSTM(6, 6, batch_first=True) for _ in range(2))
    return Net(forward, embed=nn.Embedding(50, 6), encoder=encoder, decoder=decoder), tokens()


@architecture
def gcn() -> Example:
    def forward(m: Net, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        degree = x.new_ones(x.shape[0]).index_add(0, target, torch.ones_like(target, dtype=x.dtype))
        for layer in m.layers:
            x = layer(x)
            x = (x.index_add(0, target, x[source]) / degree[:, None]).tanh()
        return x

    layers = nn.ModuleList([nn.Linear(5, 8), nn.Linear(8, 3)])
    return Net(forward, layers=layers), (*floats(5), torch.randint(BATCH, (2, 9)))


@architecture
def graph_attention() -> Example:
    def forward(m: Net, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        x = m.project(x)
        scores = F.leaky_relu(m.score(torch.cat([x[source], x[target]], 1)))[:, 0].exp()
        weights = scores / x.new_zeros(x.shape[0]).scatter_add(0, target, scores)[target]
        messages = x[source] * weights[:, None]
        targets = target[:, None].expand(-1, 8)
        return torch.zeros_like(x).scatter_reduce(0, targets, messages, "amax", include_self=False)

    return Net(forward, project=nn.Linear(5, 8), score=nn.Linear(16, 1)), (*floats(5), torch.randint(BATCH, (2, 9)))


@architecture
def mixture_of_experts() -> Example:
    def forward(m: Net, x: Tensor) -> Tensor:
        logits = m.router(x)
        best, chosen = logits.topk(2)
        gates = torch.zeros_like(logits).scatter(-1, chosen, best.softmax(-1))
        share = F.one_hot(chosen, 4).float().mean(-2)
        return sum((gates + share)[..., i, None] * expert(x) for i, expert in enumerate(m.experts))

    experts = nn.ModuleList(nn.Sequential(nn.Linear(6, 8), nn.SiLU(), nn.Linear(8, 6)) for _ in range(4))
    return Net(forward, router=nn.Linear(6, 4), experts=experts), floats(5, 6)


@architecture
def einsum() -> Example:
    def forward(m: Net, x: Tensor) -> Tensor:
        q, k, v = torch.einsum("btd,nhde->nbhte", x, m.weight)
        weights = torch.einsum("...qe,...ke->...qk", q, k).softmax(-1)
        return torch.einsum("bhqk,bhke,hed->bqd", weights, v, m.out) + torch.einsum("bhqq->bq", weights)[..., None]

    weight = nn.Parameter(torch.randn(3, 2, 6, 4) / 3)
    return Net(forward, weight=weight, out=nn.Parameter(torch.randn(2, 4, 6))), floats(5, 6)


@architecture
def slice_assignment() -> Example:
    def forward(m: Net, x: Tensor) -> Tensor:
        y = m.first(x).clone()
        y[:, 1:3] = m.second(x[:, :2])
        y[..., ::2] *= 2
        y[:, 0, 1] = 0
        y[:, [4, 2], [0, -1]] += x[:, 0, :2]
        y[y > 1] = 1
        y[x[..., 0] > 0.5] = m.second.bias
        return y

    return Net(forward, first=nn.Linear(6, 6), second=nn.Linear(6, 6)), floats(5, 6)


@architecture
def functions() -> Example:
    def forward(m: Net, x: Tensor) -> Tensor:
        x = m.layer(x)
        unit = x.tanh() * 0.9
        parts = [F.selu(x), F.celu(x, 2), F.mish(x), F.softsign(x), m.prelu(x), F.normalize(x), F.softshrink(x, 0.1)]
        parts += [unit.tan(), unit.asin(), unit.acos(), x.atan(), x.sinh(), x.cosh(), x.asinh(), unit.atanh()]
        parts += [(x.abs() + 2).acosh(), x.atan2(unit + 2), x.prod(1, True), x.sort()[0], x.roll(2, 1), x.cumsum(1)]
        parts += [x.unfold(1, 2, 1).sum(-1), x.repeat_interleave(2, 1), x.std(1, keepdim=True), F.logsigmoid(x)]
        parts += [(x[:, None] * x[..., None]).diagonal(0, 1, 2), x.max(1, True)[0], F.glu(x), x.logcumsumexp(1)]
        return torch.cat([*parts, x @ torch.eye(6), *x.unbind(1)[0][None, :, None]], 1)

    return Net(forward, layer=nn.Linear(5, 6), prelu=nn.PReLU(6)), floats(5)


@architecture
def spectra() -> Example:
    def forward(m: Net, x: Tensor) -> Tensor:
        x = m.layer(x)
        filtered = torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * torch.view_as_complex(m.filter), s=(5, 6))
        frames = torch.stft(x.flatten(1), 8, 4, window=torch.hann_window(8), return_complex=True)
        return torch.hstack([part.flatten(1) for part in (filtered, torch.fft.fft2(x).real, frames.abs())])

    return Net(forward, layer=nn.Linear(6, 6), filter=nn.Parameter(torch.randn(5, 4, 2))), floats(5, 6)


@architecture
def patches() -> Example:
    window = {"kernel_size": 3, "padding": 1, "stride": 2}
    return nn.Sequential(nn.Unfold(**window), nn.Conv1d(18, 9, 1), nn.Fold((6, 5), **window)), floats(2, 6, 5)


@architecture
def branch() -> Example:
    def forward(m: Net, x: Tensor) -> Tensor:
        return torch.cond(x.shape[0] > 2, m.first, m.second, (x,))

    return Net(forward, first=nn.Linear(5, 3), second=nn.Linear(5, 3)), floats(5)


@architecture
def transformer() -> Example:
    net = nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    return Net(lambda m, x: m.net(x, x, tgt_mask=mask, tgt_is_causal=True), net=net), floats(5, 8)


@architecture
def unet() -> Example:
    def forward(m: Net, x: Tensor) -> Tensor:
        top = m.blocks[0](x)
        middle = m.blocks[1](F.max_pool2d(top, 2))
        middle = m.blocks[3](torch.cat([m.up(m.blocks[2](F.max_pool2d(middle, 2))), middle], 1))
        return m.head(torch.cat([F.interpolate(middle, scale_factor=2, mode="bilinear"), top], 1))

    blocks = nn.ModuleList(ops.Conv2dNormActivation(*sizes) for sizes in [(3, 4), (4, 8), (8, 8), (16, 4)])
    return Net(forward, blocks=blocks, up=nn.ConvTranspose2d(8, 8, 2, 2), head=nn.Conv2d(8, 2, 1)), floats(3, 16, 16)


@architecture
def deeplabv3() -> Example:
    body = Net(lambda m, x: {"out": m.layer(x)}, layer=ops.Conv2dNormActivation(3, 8, stride=4))
    return Net(lambda m, x: m.net(x)["out"], net=DeepLabV3(body, DeepLabHead(8, 3, (1, 2)))), floats(3, 16, 16)


def swin(**settings: Any) -> Example:
    return models.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], num_classes=3, **settings), floats(3, 20, 20)


ARCHITECTURES["swin"] = swin
ARCHITECTURES["swin_v2"] = partial(
    swin,
    block=models.swin_transformer.SwinTransformerBlockV2,
    downsample_layer=models.swin_transformer.PatchMergingV2,
)
ARCHITECTURES["densenet"] = lambda: (models.DenseNet(4, (1, 1), 8, num_classes=3), floats(3, 32, 32))
ARCHITECTURES["shufflenet"] = lambda: (models.ShuffleNetV2([1, 2, 1], [4, 8, 8, 8, 8], 3), floats(3, 64, 64))
ARCHITECTURES["vit"] = lambda: (models.VisionTransformer(16, 4, 1, 2, 8, 16, num_classes=3), floats(3, 16, 16))
ARCHITECTURES["maxvit"] = lambda: (models.MaxVit((32, 32), 8, 4, [8], [1], 4, 0.0, num_classes=3), floats(3, 32, 32))


def from_timm(name: str, **settings: Any) -> Example:
    # The exporter fails on some views of fused attention's result.
    timm.layers.set_fused_attn(False)
    return timm.create_model(name, num_classes=3, **settings), floats(3, 32, 32)


VIT = {"img_size": 32, "embed_dim": 16, "depth": 1, "num_heads": 2}
for name, settings in {
    "convnextv2_atto": {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)},
    "test_efficientnet": {},
    "test_nfnet": {},
    "sequencer2d_s": {"layers": [1] * 4, "embed_dims": [8] * 4, "hidden_sizes": [4] * 4},
    "eva02_tiny_patch14_224": VIT | {"patch_size": 8},
    "beit_base_patch16_224": VIT,
    "xcit_nano_12_p16_224": VIT,
}.items():
    ARCHITECTURES[name] = partial(from_timm, name, **settings)


def from_transformers(kind: str, **settings: Any) -> Example:
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings, use_cache=False, pad_token_id=0)

    def forward(m: Net, x: Tensor) -> Tensor:
        more = {"decoder_input_ids": x.flip(1)} if config.is_encoder_decoder else {}
        return m.net(input_ids=x, attention_mask=(x > 0).long(), **more)[0]

    return Net(forward, net=transformers.AutoModel.from_config(config)), tokens()


FEED_FORWARD = {"intermediate_size": 16}
GROUPED = FEED_FORWARD | {"num_key_value_heads": 1, "head_dim": 8}
for name, settings in {
    "t5": {"d_ff": 16, "d_kv": 8, "num_decoder_layers": 1, "attn_implementation": "eager"},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "bloom": {},
    "llama": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 4},
    "mixtral": GROUPED | {"num_local_experts": 4, "experts_implementation": "batched_mm"},
    "roberta": FEED_FORWARD,
    "deberta-v2": FEED_FORWARD | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 4},
    "modernbert": FEED_FORWARD,
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    "fnet": FEED_FORWARD,
}.items():
    ARCHITECTURES[name] = partial(from_transformers, name, **settings)


def vae() -> Example:
    def forward(m: Net, x: Tensor) -> Tensor:
        mean, log_variance = m.encoder(x).chunk(2, 1)
        return m.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))

    encoder = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 8))
    return Net(forward, encoder=encoder, decoder=nn.Linear(4, 6)), floats(6)


def dropouts() -> Example:
    layers = [nn.Dropout(0.1, inplace=True), nn.Dropout2d(0.1), ops.StochasticDepth(0.1, "row")]
    layers += [timm.layers.DropPath(0.1), nn.AlphaDropout(0.1)]
    return nn.Sequential(nn.Conv2d(3, 8, 1), *layers, nn.Conv2d(8, 2, 1)), floats(3, 4, 4)


RANDOM["vae"] = vae
RANDOM["dropouts"] = dropouts
RANDOM["lstm_with_dropout"] = partial(recurrent, nn.LSTM, num_layers=2, dropout=0.1)
