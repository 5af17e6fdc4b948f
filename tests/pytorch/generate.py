"""Records what PyTorch computes in float64 for the examples and for some layers.

tests/api/pytorch.rs compares Refrain with the files that this writes beside itself. Each holds the initial weights
(`init/*`), what is fed (`feed/*`), the results (`want/*`) and the last values of the variables (`final/*`).

    pip install torch safetensors numpy packaging && python tests/pytorch/generate.py
"""

import math
import sys
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import clip_grad_norm_, rnn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "benches" / "peers"))

from torch_steps import Block  # noqa: E402

STEPS = 4
BATCH = 6
WORD = 0xFFFFFFFF


class Draws:
    """The random tensors of one launch, in the order of recording, from an engine whose seed is 0.

    With these the examples run unchanged, and still see the noise that PyTorch saw.
    """

    def __init__(self, launch):
        self.launch = launch
        self.stream = -1

    def philox(self, place):
        (k0, k1) = (0, 0)
        (a, b, c, d) = (place & WORD, place >> 32, self.launch, 0)
        for _ in range(10):
            low = a * 0xD2511F53
            high = c * 0xCD9E8D57
            a = high >> 32 ^ b ^ k0
            b = high & WORD
            c = low >> 32 ^ d ^ k1
            d = low & WORD
            k0 = k0 + 0x9E3779B9 & WORD
            k1 = k1 + 0xBB67AE85 & WORD
        return a << 32 | b

    def uniform(self, *shape, bits=53):
        self.stream += 1
        words = (self.philox(self.stream << 40 | i) for i in range(math.prod(shape)))
        return torch.tensor([(word >> 64 - bits) / 2**bits for word in words]).reshape(shape)

    def normal(self, *shape):
        radius = self.uniform(*shape)
        angle = self.uniform(*shape)
        return (-2 * (-radius).log1p()).sqrt() * (math.tau * angle).cos()

    def randint(self, high, count):
        upper, lower = ((self.uniform(count) * 2**bits).long() for bits in (31, 32))
        return (upper << 32 | lower) % high

    def dropout(self, x, p):
        return x * (self.uniform(*x.shape, bits=24).float() >= p) / (1 - p)


class Record:
    def __init__(self, name, params):
        self.name = name
        self.params = dict(params)
        self.lists = defaultdict(list)
        self.tensors = {f"init/{key}": value.detach().clone() for key, value in self.params.items()}

    def add(self, kind, **values):
        for key, value in values.items():
            self.lists[f"{kind}/{key}"].append(value.detach().clone())

    def save(self, finals=None):
        finals = self.params if finals is None else finals
        self.tensors |= {f"final/{key}": value.detach().clone() for key, value in finals.items()}
        self.tensors |= {f"{key}/{i}": value for key, values in self.lists.items() for i, value in enumerate(values)}
        contiguous = {key: value.contiguous() for key, value in self.tensors.items()}
        save_file(contiguous, HERE / f"{self.name}.safetensors", {"torch": str(torch.__version__)})


def descend(optimizer, loss, clip=None):
    optimizer.zero_grad()
    loss.backward()
    params = [param for group in optimizer.param_groups for param in group["params"]]
    norm = clip_grad_norm_(params, clip) if clip else None
    optimizer.step()
    return norm


def mlp(outputs, activation):
    return nn.Sequential(nn.Linear(2, 8), activation, nn.Linear(8, 8), activation, nn.Linear(8, outputs))


def gan():
    nets = nn.ModuleDict({"generator": mlp(2, nn.LeakyReLU(0.2)), "discriminator": mlp(1, nn.LeakyReLU(0.2))})
    record = Record("gan", nets.named_parameters())
    g_adam, d_adam = (torch.optim.Adam(net.parameters(), 2e-3, (0.5, 0.999)) for net in nets.values())
    average = AveragedModel(nets.generator, multi_avg_fn=get_ema_multi_avg_fn(0.99))

    def judge(points, is_real, step, draws):
        logits = nets.discriminator(points + 0.7 * (1 - step / 3000) * draws.normal(BATCH, 2))
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, is_real))

    for step in range(STEPS):
        draws = Draws(step)
        angles = draws.randint(8, BATCH) * (math.tau / 8)
        real = 2 * torch.stack([angles.cos(), angles.sin()], -1) + 0.05 * draws.normal(BATCH, 2)
        fake = nets.generator(draws.normal(BATCH, 2))
        d_loss = judge(real, 1, step, draws) + judge(fake.detach(), 0, step, draws)
        descend(d_adam, d_loss)
        g_loss = judge(fake, 1, step, draws)
        descend(g_adam, g_loss)
        average.update_parameters(nets.generator)
        record.add("want", d_loss=d_loss, g_loss=g_loss)
    averages = {f"ema.generator.{key}.average": value for key, value in average.module.named_parameters()}
    record.save(record.params | averages)


def pinn():
    net = mlp(1, nn.Tanh())
    record = Record("pinn", net.named_parameters("net"))
    adam = torch.optim.Adam(net.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 3000, 1e-4)
    points = torch.cartesian_prod(*[torch.arange(41) / 40] * 2)

    def u(x, t):
        return net(2 * torch.stack([x, t], -1) - 1).squeeze(-1)

    for step in range(STEPS):
        x, t = points[Draws(step).randint(len(points), BATCH)].requires_grad_().unbind(1)
        u_x, u_t = torch.autograd.grad(u(x, t).sum(), (x, t), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        start = F.mse_loss(u(x, torch.zeros_like(t)), (math.pi * x).sin())
        loss = F.mse_loss(u_t, 0.1 * u_xx) + start + u(x.round(), t).square().mean()
        descend(adam, loss)
        schedule.step()
        record.add("want", loss=loss)
    record.save()


class Lora(nn.Module):
    draws = None

    def __init__(self, base, bias):
        super().__init__()
        self.weight = base.weight
        self.bias = base.bias
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias)

    def forward(self, x):
        return F.linear(x, self.weight, self.bias) + 2 * self.up(self.down(Lora.draws.dropout(x, 0.05)))


def lora():
    sizes = type("Sizes", (), {"width": 8, "heads": 2})
    model = nn.ModuleDict({"tokens": nn.Embedding(10, 8), "positions": nn.Embedding(12, 8), "norm": nn.LayerNorm(8)})
    model["blocks"] = nn.Sequential(Block(sizes), Block(sizes))
    frozen = dict(model.requires_grad_(False).named_parameters())
    for block in model.blocks:
        for part in ("qkv", "proj", "up", "down"):
            setattr(block, part, Lora(getattr(block, part), bias=part != "qkv"))
    adapters = {f"lora.{key}": value for key, value in model.named_parameters() if value.requires_grad}
    record = Record("lora", frozen | adapters)
    groups = [
        {"params": [param for param in adapters.values() if param.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    adamw = torch.optim.AdamW(groups, 1e-2)
    for step in range(STEPS):
        Lora.draws = Draws(step)
        rows = torch.randint(10, (BATCH, 12))
        states = model.blocks(model.tokens(rows[:, :-1]) + model.positions.weight[:11])
        logits = model.norm(states) @ model.tokens.weight.T
        loss = F.cross_entropy(logits[:, 5:].flatten(0, 1), rows[:, 6:].flatten())
        record.add("feed", rows=rows)
        record.add("want", loss=loss, norm=descend(adamw, loss, clip=1.0))
    record.save()


def sequences():
    model = nn.ModuleDict({"embed": nn.Embedding(29, 6), "lstm": nn.LSTM(6, 6, batch_first=True)})
    nn.init.normal_(model.embed.weight, std=3)
    record = Record("sequences", model.named_parameters())
    adam = torch.optim.Adam(model.parameters())
    for step, bucket in enumerate((4, 8, 4, 8)):
        sentences = [torch.randint(1, 29, (bucket - i % 3,)) for i in range(BATCH)]
        tokens = rnn.pad_sequence(sentences, batch_first=True)
        adam.param_groups[0]["lr"] = 0.02 / (1 + step)
        logits = model.lstm(model.embed(tokens[:, :-1]))[0] @ model.embed.weight.T
        loss = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=0, label_smoothing=0.05)
        descend(adam, loss, clip=1.0)
        record.add("feed", tokens=tokens)
        record.add("want", loss=loss)
    record.save()


def recurrent():
    """Two bidirectional layers over packed sequences, from given states, with one step of plain descent."""
    options = {"num_layers": 2, "batch_first": True, "bidirectional": True}
    model = nn.ModuleDict({"gru": nn.GRU(2, 3, **options), "lstm": nn.LSTM(2, 3, bias=False, **options)})
    record = Record("recurrent", model.named_parameters())
    x = torch.randn(3, 4, 2)
    h = torch.randn(4, 3, 3)
    c = torch.randn(4, 3, 3)
    lengths = torch.tensor([2, 4, 1])
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    (gru, gru_h) = model.gru(packed, h)
    (lstm, (lstm_h, lstm_c)) = model.lstm(packed, (h, c))
    gru, lstm = (rnn.pad_packed_sequence(each, batch_first=True)[0] for each in (gru, lstm))
    results = {"gru": gru, "gru_h": gru_h, "lstm": lstm, "lstm_h": lstm_h, "lstm_c": lstm_c}
    descend(torch.optim.SGD(model.parameters(), 1.0), sum(result.sin().sum() for result in results.values()))
    x[torch.arange(4) >= lengths[:, None]] = math.nan
    record.add("feed", x=x, h=h, c=c, lengths=lengths)
    record.add("want", **results)
    record.save()


def functions():
    """Each result, and the gradient of the sum of its sines."""
    record = Record("functions", {})
    x = torch.randn(1, 2, 6, 14).requires_grad_()
    weights = torch.rand(14)
    labels = torch.tensor([3, 0, 13, 3, 7, 1, 0, 2, 9, 9, 3, 5]).reshape(1, 2, 6)
    options = {"weight": weights, "ignore_index": 3, "label_smoothing": 0.2}
    results = {
        "mean": F.cross_entropy(x.movedim(-1, 1), labels, **options),
        "each": F.cross_entropy(x.movedim(-1, 1), labels, reduction="none", **options),
        "upsampled": F.interpolate(x, scale_factor=(2, 3)),
        "resized": F.interpolate(x, size=(4, 46)),
        "topk": x.topk(5, -1).values,
        "sorted": x.sort(2).values,
    }
    record.add("feed", x=x, labels=labels, weights=weights)
    for key, result in results.items():
        record.add("want", **{key: result, f"{key}.grad": torch.autograd.grad(result.sin().sum(), x)[0]})
    record.save()


def spatial():
    """Convolutions, pools and norms with one step of plain descent, and their gradients for the input."""
    layers = nn.ModuleDict(
        {
            "conv1d": nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
            "conv2d": nn.Conv2d(4, 5, (3, 4), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
            "depthwise": nn.Conv2d(4, 8, 3, padding=1, groups=4, bias=False),
            "up1d": nn.ConvTranspose1d(4, 3, 3, stride=1, padding=1, output_padding=2, dilation=3),
            "up2d": nn.ConvTranspose2d(4, 6, (4, 3), stride=(2, 3), padding=(1, 0), output_padding=(1, 2), groups=2),
            "batch": nn.BatchNorm2d(4, momentum=0.3),
            "frozen": nn.BatchNorm1d(4).eval(),
            "group": nn.GroupNorm(2, 4),
            "max_tiled": nn.MaxPool2d(2),
            "max2d": nn.MaxPool2d((3, 2), stride=2, padding=1, dilation=(1, 2), ceil_mode=True),
            "max1d": nn.MaxPool1d(3, stride=2, padding=1),
            "avg_tiled": nn.AvgPool2d((7, 2)),
            "avg2d": nn.AvgPool2d(3, stride=(2, 3), padding=1, ceil_mode=True),
            "avg1d": nn.AvgPool1d(4, stride=3, padding=2, ceil_mode=True, count_include_pad=False),
        }
    )
    for key, value in layers.state_dict().items():
        if key.startswith(("batch", "frozen", "group")) and value.is_floating_point():
            value.uniform_(0.5, 2)
    # Whole numbers tie within windows.
    record = Record("spatial", layers.state_dict().items())
    x = torch.randn(2, 4, 7, 6).mul(2).round().requires_grad_()
    results = {key: layer(x[:, :, 0] if key.endswith(("1d", "frozen")) else x) for key, layer in layers.items()}
    record.add("feed", x=x)
    for key, result in results.items():
        (gradient,) = torch.autograd.grad(result.sin().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(gradient.square().sum(), x, retain_graph=True)
        record.add("want", **{key: result, f"{key}.grad": gradient, f"{key}.second": second})
    descend(torch.optim.SGD(layers.parameters(), 1.0), sum(result.sin().sum() for result in results.values()))
    record.save({key: value for key, value in layers.state_dict().items() if value.is_floating_point()})


def attention():
    """Rotary queries and keys in grouped heads, under a learned bias, with first and second derivatives."""
    shapes = {"bias": (4, 5, 7), "k": (2, 2, 7, 6), "q": (2, 4, 5, 6), "v": (2, 2, 7, 3)}
    record = Record("attention", {})
    given = {key: torch.randn(shape).requires_grad_() for key, shape in shapes.items()}

    def turns(x):
        return torch.polar(torch.ones(1), torch.arange(x.size(2))[:, None] * 100 ** (torch.arange(3) / -3))

    q = torch.complex(*given["q"].chunk(2, -1))
    k = torch.view_as_complex(given["k"].unflatten(-1, (3, 2)))
    q = q * turns(q)
    k = torch.view_as_real(k * turns(k)).flatten(-2)
    mask = given["bias"].masked_fill(torch.ones(5, 7).triu(1).bool(), -math.inf)
    mixed = F.scaled_dot_product_attention(torch.cat([q.real, q.imag], -1), k, given["v"], mask, enable_gqa=True)
    gradients = torch.autograd.grad(mixed.sin().sum(), list(given.values()), create_graph=True)
    seconds = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), list(given.values()))
    record.add("feed", **given)
    record.add("want", mixed=mixed)
    for key, gradient, second in zip(given, gradients, seconds):
        record.add("want", **{f"{key}.grad": gradient, f"{key}.second": second})
    record.save()


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    for program in (gan, pinn, lora, sequences, recurrent, functions, spatial, attention):
        torch.manual_seed(0)
        program()
