"""Models that people write themselves, in plain PyTorch. Each takes a batch and gives its loss."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LstmModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(10000, 650), nn.Linear(650, 10000)
        self.lstm = nn.LSTM(650, 650, 2, batch_first=True)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.lstm(self.embed(x))[0]).flatten(0, 1), y.flatten())


class LongLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(768, 768, batch_first=True), nn.Linear(768, 10)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.lstm(x)[0].mean(1)), y)


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class LlamaBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(576, 1e-5), nn.RMSNorm(576, 1e-5)
        self.q, self.k, self.v, self.o = (nn.Linear(576, n, bias=False) for n in (576, 192, 192, 576))
        self.gate, self.up = nn.Linear(576, 1536, bias=False), nn.Linear(576, 1536, bias=False)
        self.down = nn.Linear(1536, 576, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Callable[..., Tensor] = causal) -> Tensor:
        h = self.norm1(x)
        q, k, v = (layer(h).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = ((t * cos + torch.cat([-t[..., 32:], t[..., :32]], -1) * sin).to(t.dtype) for t in (q, k))
        x = x + self.o(attend(q, k, v).transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    """The sizes of SmolLM2-135M, with no mask to build."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(49152, 576), nn.RMSNorm(576, 1e-5)
        self.blocks = nn.ModuleList(LlamaBlock() for _ in range(30))
        nn.init.normal_(self.embed.weight, std=0.02)
        angles = torch.arange(1024)[:, None] * 1e5 ** (-torch.arange(32).repeat(2) / 32)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.embed(x)
        for block in self.blocks:
            h = block(h, self.cos, self.sin)
        return F.cross_entropy(F.linear(self.norm(h), self.embed.weight).flatten(0, 1), y.flatten())


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, attends: bool) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(32, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.time, self.attends = nn.Linear(512, outputs), attends
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        if attends:
            self.norm3 = nn.GroupNorm(32, outputs)
            self.qkv, self.proj = nn.Linear(outputs, 3 * outputs), nn.Linear(outputs, outputs)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        x = self.conv2(F.silu(self.norm2(h))) + self.skip(x)
        if not self.attends:
            return x
        parts = self.qkv(self.norm3(x).flatten(2).mT).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
        return x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)).mT.reshape(x.shape)


class Unet(nn.Module):
    """A diffusion model of 11M parameters, which learns the noise in an image."""

    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(128, 512), nn.SiLU(), nn.Linear(512, 512), nn.SiLU())
        self.stem, self.middle = nn.Conv2d(3, 128, 3, padding=1), Residual(256, 256, True)
        self.down = nn.ModuleList([Residual(128, 128, False), Residual(128, 256, True), Residual(256, 256, True)])
        self.shrink = nn.ModuleList(nn.Conv2d(c, c, 3, 2, 1) for c in (128, 256))
        self.up = nn.ModuleList([Residual(512, 256, True), Residual(512, 256, True), Residual(384, 128, False)])
        self.head = nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1))

    def forward(self, x: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        angles = t[:, None] * torch.exp(torch.arange(64, device=x.device) * (-math.log(1e4) / 64))
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        h, skips = self.stem(x + noise), []
        for level, block in enumerate(self.down):
            skips.append(block(h, time))
            h = self.shrink[level](skips[-1]) if level < 2 else skips[-1]
        h = self.middle(h, time)
        for level, block in enumerate(self.up):
            h = block(torch.cat([h, skips.pop()], 1), time)
            h = F.interpolate(h, scale_factor=2, mode="bilinear") if level < 2 else h
        return F.mse_loss(self.head(h).float(), noise)


class Gcn(nn.Module):
    """Classifies 1,024 small graphs that come as one list of nodes and one of edges."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(n, 256) for n in (16, 256, 256))
        self.head = nn.Linear(512, 4)

    def forward(self, h: Tensor, source: Tensor, target: Tensor, graph: Tensor, y: Tensor) -> Tensor:
        scale = h.new_ones(len(h)).index_add(0, target, h.new_ones(len(target))).rsqrt()[:, None]
        for layer in self.layers:
            h = layer(h) * scale
            h = (h.index_add(0, target, h[source]) * scale).relu()
        index = graph[:, None].expand_as(h)
        pools = [h.new_zeros(len(y), 256).scatter_reduce(0, index, h, how) for how in ("sum", "amax")]
        return F.cross_entropy(self.head(torch.cat(pools, 1)), y)


def small_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for a, b in zip([3, 48, 96], [48, 96, 192], strict=True):
        layers += [nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(192 * 16, 10))
