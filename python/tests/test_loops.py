"""Whole loops as people write them, plainly and with only the decorator added."""

import collections
import copy
import io
import math
import random

import numpy
import pytest
import torch
from support import DEVICE
from torch import nn, optim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from toys import assert_identical, batch, batches, beside_plain, mlp, randn, state, training

import refrain


@beside_plain(5)
def test_accumulation_by_a_step_number(capture):
    model = mlp()
    optimizer = optim.AdamW(model.parameters(), 0.01)

    @capture
    def step(number, x, y):
        (functional.cross_entropy(model(x), y) / 3).backward()
        if (number + 1) % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    for number, (x, y) in enumerate(batches(13)):
        step(number, x, y)
    return state(model, optimizer)


@beside_plain()
def test_accumulation_in_a_loop_inside(capture):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)

    @capture
    def step(x, y):
        optimizer.zero_grad(set_to_none=False)
        total = 0.0
        for part, labels in zip(x.chunk(3), y.chunk(3), strict=True):
            loss = functional.cross_entropy(model(part), labels)
            loss.backward()
            total += loss.item()
        optimizer.step()
        return total / 3

    return [step(*each) for each in batches()], state(model, optimizer)


@beside_plain()
def test_a_gan_with_a_gradient_penalty(capture):
    generator, critic = mlp(nn.BatchNorm1d(8, affine=False), sizes=(2, 8, 4)), mlp(sizes=(4, 8, 1))
    optimizers = [optim.RMSprop(each.parameters(), 0.01, eps=1e-2) for each in (generator, critic)]

    @capture
    def step(real, noise, share):
        critic.requires_grad_(True)
        fake = generator(noise)
        between = (share * real + (1 - share) * fake.detach()).requires_grad_()
        [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        critic_loss = critic(fake.detach()).mean() - critic(real).mean() + ((slope.norm(2, dim=1) - 1) ** 2).mean()
        optimizers[1].zero_grad()
        critic_loss.backward()
        optimizers[1].step()
        critic.requires_grad_(False)
        generator_loss = -critic(fake).mean()
        optimizers[0].zero_grad()
        generator_loss.backward()
        optimizers[0].step()
        return {"critic": critic_loss.detach(), "generator": generator_loss.detach()}

    losses = [step(randn(6, 4), randn(6, 2), randn(6, 1).sigmoid()) for _ in range(6)]
    return losses, state(generator, optimizers[0]), state(critic, optimizers[1])


@pytest.mark.parametrize("way", ["lerp", "data", "state_dict", "AveragedModel"])
@beside_plain(4)
def test_a_moving_average_of_the_weights(capture, way):
    model = mlp()
    train = training(model, optim.SGD(model.parameters(), 0.1))
    average = copy.deepcopy(model).requires_grad_(False)
    if way == "AveragedModel":
        average = optim.swa_utils.AveragedModel(model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9))
    updates = 0

    @capture
    def step(x, y):
        nonlocal updates
        train(x, y)
        updates += 1
        decay = min(0.4, (1 + updates) / (10 + updates))
        pairs = zip(average.parameters(), model.parameters(), strict=True)
        if way == "lerp":
            for mean, weight in pairs:
                mean.lerp_(weight.detach(), 1 - decay)
        elif way == "data":
            for mean, weight in pairs:
                mean.data = decay * mean.data + (1 - decay) * weight.data
        elif way == "state_dict":
            new = model.state_dict()
            average.load_state_dict({key: old * 0.9 + new[key] * 0.1 for key, old in average.state_dict().items()})
        else:
            average.update_parameters(model)

    for each in batches(8):
        step(*each)
    return state(average), updates


@pytest.mark.parametrize("fused", [False, True])
@beside_plain(5)
def test_a_grad_scaler_skips_the_steps_that_overflow(capture, fused):
    model = mlp()
    optimizer = optim.AdamW(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler(DEVICE.type, growth_interval=2)

    @capture
    def step(x, y, factor):
        optimizer.zero_grad()
        scaler.scale(functional.cross_entropy(model(x), y) * factor).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    scales = []
    for factor in (1.0, 1.0, 1e38, 1.0, 1.0, 1.0, 1e38, 1.0):
        step(*batch(), factor)
        scales.append(scaler.get_scale())
    return scales, state(model, optimizer)


SCHEDULERS = {
    "step": lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
    "one_cycle": lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20),
    "restarts": lambda optimizer: optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, 2),
    "lambda": lambda optimizer: optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / 4)),
    "sequential": lambda optimizer: optim.lr_scheduler.SequentialLR(
        optimizer,
        [optim.lr_scheduler.LinearLR(optimizer, 0.1), optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)],
        [4],
    ),
}


@pytest.mark.parametrize("is_inside", [False, True], ids=["outside", "inside"])
@pytest.mark.parametrize("name", SCHEDULERS)
@beside_plain()
def test_a_scheduler(capture, name, is_inside):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = SCHEDULERS[name](optimizer)
    train = training(model, optimizer)

    @capture
    def step(x, y):
        train(x, y)
        if is_inside:
            scheduler.step()
        return scheduler.get_last_lr()[0]

    rates = []
    for each in batches(10):
        rates.append(step(*each))
        if not is_inside:
            scheduler.step()
    return rates, scheduler.last_epoch, optimizer.param_groups[0]["lr"], state(model, optimizer)


@beside_plain(6)
def test_a_plateau_scheduler_inside(capture):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    train = training(model, optimizer)
    step = capture(lambda x, y: scheduler.step(train(x, y)))
    for each in batches(12):
        step(*each)
    return optimizer.param_groups[0]["lr"], scheduler.best, state(model)


@pytest.mark.parametrize("library", [math, numpy], ids=["math", "numpy"])
@beside_plain(4)
def test_a_warm_up_by_hand_inside(capture, library):
    model = mlp()
    optimizer = optim.AdamW([{"params": model[0].parameters(), "scale": 0.5}, {"params": model[2].parameters()}])
    train = training(model, optimizer)

    def rate(number):
        if number < 4:
            return 0.02 * (number + 1) / 4
        return 0.01 * (1 + library.cos(library.pi * float(number - 4) / max(1, 8)))

    @capture
    def step(number, x, y):
        for group in optimizer.param_groups:
            group["lr"] = rate(number) * group.get("scale", 1.0)
        return train(x, y)

    losses = [step(number, *each) for number, each in enumerate(batches(12))]
    return losses, [float(group["lr"]) for group in optimizer.param_groups], state(model, optimizer)


class Sharp(optim.Optimizer):
    """Sharpness-aware minimisation: it wraps another optimizer, and calls the closure twice."""

    def __init__(self, parameters, radius):
        super().__init__(parameters, {"radius": radius})
        self.inner = optim.SGD(self.param_groups, 0.1, momentum=0.5)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self, closure):
        closure = torch.enable_grad()(closure)
        loss = closure()
        [group] = self.param_groups
        norm = torch.stack([p.grad.norm() for p in group["params"]]).norm()
        for p in group["params"]:
            self.state[p]["old"] = p.data.clone()
            p.add_(p.grad * (group["radius"] / norm))
        closure()
        for p in group["params"]:
            p.copy_(self.state[p]["old"])
        self.inner.step()
        return loss


@beside_plain()
def test_an_own_optimizer_with_a_closure(capture):
    model = mlp()
    optimizer = Sharp(model.parameters(), 0.05)

    @capture
    def step(x, y):
        def closure():
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(x), y)
            loss.backward()
            return loss

        return optimizer.step(closure).detach()

    losses = []
    for each in batches():
        losses.append(step(*each))
        optimizer.param_groups[0]["radius"] *= 1.5
    return losses, state(model, optimizer, optimizer.inner)


@beside_plain()
def test_epochs_from_a_loader_with_a_smaller_last_batch_and_evaluation(capture):
    model = mlp(nn.BatchNorm1d(8))
    loader = DataLoader(TensorDataset(torch.randn(20, 4), torch.randint(3, (20,))), batch_size=8)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    train = training(model, optimizer)
    step = capture(lambda x, y: train(x.to(DEVICE), y.to(DEVICE, non_blocking=True)))

    @capture
    @torch.no_grad()
    def hits(x, y):
        return (model(x.to(DEVICE)).argmax(1) == y.to(DEVICE)).sum().item()

    seen = []
    for _ in range(3):
        model.train()
        seen += [step(x, y) for x, y in loader]
        model.eval()
        seen += [sum(hits(x, y) for x, y in loader), model(randn(2, 4))]
    return seen, state(model, optimizer)


@pytest.mark.parametrize("source", ["random", "numpy", "Generator", "Random"])
@beside_plain()
def test_mixup_with_numbers_drawn_on_the_host(capture, source):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)
    generator, own = numpy.random.default_rng(1), random.Random(1)
    draw = {
        "random": lambda: (random.random(), random.betavariate(0.4, 0.4), torch.arange(6).flip(0)),
        "numpy": lambda: (numpy.random.rand(), numpy.random.beta(0.4, 0.4), numpy.random.permutation(6)),
        "Generator": lambda: (generator.random(), generator.beta(0.4, 0.4), generator.permutation(6)),
        "Random": lambda: (own.random(), own.uniform(0, 1), (torch.arange(6) + own.randint(1, 5)) % 6),
    }[source]

    @capture
    def step(x, y):
        chance, share, order = draw()
        share = max(share, 1 - share) if chance < 0.7 else 1.0
        logits = model(share * x + (1 - share) * x[order])
        loss = share * functional.cross_entropy(logits, y) + (1 - share) * functional.cross_entropy(logits, y[order])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return [step(*each) for each in batches(12)], state(model), draw()[:2]


@beside_plain()
def test_ppo_with_distributions_and_numpy_batches(capture):
    actor, critic = mlp(), mlp(sizes=(4, 8, 1))
    spread = nn.Parameter(torch.zeros(3, device=DEVICE))
    optimizer = optim.Adam([*actor.parameters(), *critic.parameters(), spread], 0.01, eps=1e-5)

    @capture
    def step(observations, actions, choices, old, advantages, clip):
        x = torch.as_tensor(observations, dtype=torch.float32, device=DEVICE)
        advantages = torch.from_numpy(advantages.astype(numpy.float32)).to(DEVICE)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        normal = torch.distributions.Normal(actor(x), spread.exp())
        categorical = torch.distributions.Categorical(logits=actor(x))
        new = normal.log_prob(torch.FloatTensor(actions).to(DEVICE)).sum(1)
        ratio = (new + categorical.log_prob(torch.tensor(choices, device=DEVICE)) - old).exp()
        policy = -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()
        loss = policy + critic(x).square().mean() - 0.01 * (normal.entropy().mean() + categorical.entropy().mean())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item(), ((ratio - 1).abs() > clip).float().mean().item()

    normal = numpy.random.randn
    rollouts = [
        (normal(6, 4), normal(6, 3), numpy.random.randint(3, size=6), randn(6) - 5, normal(6)) for _ in range(6)
    ]
    seen = [step(*rollout, clip) for rollout, clip in zip(rollouts, numpy.linspace(0.3, 0.1, 6), strict=True)]
    return seen, state(actor, optimizer)


@pytest.mark.parametrize("is_attribute", [False, True], ids=["argument", "attribute"])
@beside_plain(4)
def test_truncated_backpropagation_carries_the_hidden_state(capture, is_attribute):
    model = nn.LSTM(4, 5).to(DEVICE, torch.float64)
    model.hidden = hidden = None
    optimizer = optim.SGD(model.parameters(), 0.5)

    @capture
    def step(x, hidden):
        output, hidden = model(x, model.hidden if is_attribute else hidden)
        optimizer.zero_grad()
        (output - 0.5).square().mean().backward()
        optimizer.step()
        hidden = tuple(part.detach() for part in hidden)
        if not is_attribute:
            return hidden
        model.hidden = hidden

    for number in range(10):
        if number == 6:
            model.hidden = hidden = None
        hidden = step(randn(3, 2, 4).double(), hidden)
    return hidden, model.hidden, state(model)


class Meter:
    def __init__(self):
        self.sum = self.count = self.average = 0

    def update(self, value, count):
        self.sum += value * count
        self.count += count
        self.average = self.sum / self.count


class Trainer:
    def __init__(self):
        self.model = mlp()
        self.optimizer = optim.AdamW(self.model.parameters(), 0.01)
        self.steps = 0
        self.best = math.inf
        self.history = collections.defaultdict(list)
        self.recent = collections.deque(maxlen=3)
        self.start_epoch()

    def start_epoch(self):
        self.meter = Meter()
        self.losses = []
        self.totals = {"loss": 0.0, "hits": torch.zeros((), device=DEVICE)}

    def train(self, x, y):
        loss = training(self.model, self.optimizer)(x, y)
        self.steps += 1
        self.best = min(self.best, loss.item())
        self.losses.append(loss)
        self.history["loss"].append({"step": self.steps, "value": loss.item()})
        self.recent.append(loss.item())
        self.meter.update(loss.item(), len(x))
        self.totals["loss"] += loss.item()
        self.totals["hits"] += (self.model(x).argmax(1) == y).sum()


@beside_plain(8)
def test_a_trainer_keeps_its_metrics_in_python(capture):
    trainer = type("Captured", (Trainer,), {"train": capture(Trainer.train)})()
    epochs = []
    for _ in range(3):
        trainer.start_epoch()
        for each in batches(8):
            trainer.train(*each)
        epochs.append((trainer.losses, vars(trainer.meter), trainer.totals))
    assert {type(trainer.best), type(trainer.meter.sum), type(trainer.history["loss"][0]["value"])} == {float}
    return epochs, trainer.steps, trainer.best, dict(trainer.history), list(trainer.recent), state(trainer.model)


def test_a_resumed_run_repeats_an_unbroken_one_bit_for_bit():
    data = batches(8)
    generator = torch.default_generator if data[0][0].is_cpu else torch.cuda.default_generators[0]

    def start(seed):
        torch.manual_seed(seed)
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.3))
        optimizer = optim.AdamW(model.parameters(), 0.01)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)
        return (model, optimizer, scheduler), refrain.capture(training(model, optimizer))

    def run(parts, step, data):
        return [(step(*each), parts[2].step())[0] for each in data], state(*parts[:2])

    parts, step = start(0)
    run(parts, step, data[:4])
    file = io.BytesIO()
    torch.save(([part.state_dict() for part in parts], generator.get_state()), file)
    unbroken = run(parts, step, data[4:])
    for resumed_parts, resumed_step in (start(1), (parts, step)):
        saved, random_state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for part, values in zip(resumed_parts, saved, strict=True):
            part.load_state_dict(values)
        generator.set_state(random_state)
        assert_identical(run(resumed_parts, resumed_step, data[4:]), unbroken)


@beside_plain()
def test_clipped_gradients_of_each_sample_with_torch_func(capture):
    model = mlp()
    weights = {name: each.detach() for name, each in model.named_parameters()}

    def loss(weights, x, y):
        return functional.cross_entropy(torch.func.functional_call(model, weights, x[None]), y[None])

    @capture
    def step(weights, x, y):
        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
        return {name: each - 0.1 * gradients[name].clamp(-0.2, 0.2).mean(0) for name, each in weights.items()}

    for each in batches():
        weights = step(weights, *each)
    return weights, state(model)


@beside_plain()
def test_meta_learning_differentiates_an_inner_update(capture):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)

    @capture
    def step(support, query):
        gradients = torch.autograd.grad(
            functional.cross_entropy(model(support[0]), support[1]), model.parameters(), create_graph=True
        )
        fast = {name: p - 0.5 * g for (name, p), g in zip(model.named_parameters(), gradients, strict=True)}
        optimizer.zero_grad()
        functional.cross_entropy(torch.func.functional_call(model, fast, query[0]), query[1]).backward()
        optimizer.step()

    for _ in range(4):
        step(batch(), batch())
    return state(model)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_recomputes_with_the_same_dropout(use_reentrant):
    def gradients(run):
        torch.manual_seed(0)
        model = mlp(nn.Dropout(0.5))
        step = refrain.capture(lambda x: run(model, x.clone().requires_grad_()).square().sum().backward())
        for _ in range(4):
            step(randn(6, 4))
        return state(model)

    recomputed = gradients(lambda model, x: checkpoint(model, x, use_reentrant=use_reentrant))
    torch.testing.assert_close(recomputed, gradients(lambda model, x: model(x)))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient * (ctx.saved_tensors[0].abs() < 0.9), None


@beside_plain()
def test_hooks_and_an_autograd_function(capture):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)
    seen = {}
    model[1].register_forward_hook(lambda module, inputs, output: seen.update(features=output))
    model[2].register_full_backward_hook(lambda module, inputs, outputs: seen.update(norm=outputs[0].norm()))
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))

    @capture
    def step(x, y, strength):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        (loss + Reverse.apply(seen["features"], strength).square().mean()).backward()
        optimizer.step()

    history = []
    for number, each in enumerate(batches()):
        step(*each, number / 5)
        history.append(dict(seen))
    return history, state(model)


@beside_plain()
def test_an_optimizer_in_the_backward_pass(capture):
    model = mlp()
    optimizers = {p: optim.Adam([p], 0.01) for p in model.parameters()}
    for each in optimizers:
        each.register_post_accumulate_grad_hook(lambda p: optimizers[p].step() or optimizers[p].zero_grad())
    step = capture(lambda x, y: functional.cross_entropy(model(x), y).backward())
    for each in batches():
        step(*each)
    return state(model, *optimizers.values())


class LowRank(nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.down, self.up = nn.Parameter(randn(2, columns)), nn.Parameter(torch.zeros(rows, 2, device=DEVICE))

    def forward(self, weight):
        return weight + self.up @ self.down


@beside_plain()
def test_lora_beside_frozen_weights_and_a_spectral_norm(capture):
    model = mlp().requires_grad_(False)
    nn.utils.parametrize.register_parametrization(model[0], "weight", LowRank(8, 4))
    nn.utils.spectral_norm(model[2].cpu()).to(DEVICE)
    optimizer = optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)
    step = capture(training(model, optimizer))
    return [step(*each) for each in batches()], state(model, optimizer)


@beside_plain()
def test_an_attack_on_the_input_and_a_queue_of_features(capture):
    model = mlp()
    queue = torch.zeros(18, 3, device=DEVICE)
    pointer = torch.zeros(1, dtype=torch.long, device=DEVICE)

    @capture
    def step(x, y):
        x.requires_grad = True
        functional.cross_entropy(model(x), y).backward()
        start = int(pointer)
        queue[start : start + len(x)] = model(x + 0.1 * x.grad.tanh()).detach()
        pointer[0] = (start + len(x)) % len(queue)

    data = batches(7)
    for each in data:
        step(*each)
    return queue, pointer, [x.grad for x, _ in data], state(model)


@beside_plain()
def test_a_tokenizers_batch_goes_in_and_a_models_output_comes_out(capture):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = ["pad", *"abcdefg"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: words.index(word) for word in words}, "pad"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="pad")
    config = transformers.DistilBertConfig(
        vocab_size=8, dim=8, n_layers=1, n_heads=2, hidden_dim=8, dropout=0, attention_dropout=0, seq_classif_dropout=0
    )
    model = transformers.DistilBertForSequenceClassification(config).to(DEVICE)
    optimizer = optim.SGD(model.parameters(), 0.1)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 10)

    @capture
    def step(encoded, labels):
        output = model(**encoded.to(DEVICE), labels=labels.to(DEVICE))
        output.loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return output

    seen = []
    for _ in range(7):
        texts = [" ".join(random.choices(words[1:], k=length)) for length in (5, random.randint(1, 4))]
        encoded = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        output = step(encoded, torch.randint(2, (2,)))
        assert output.loss is output["loss"] and encoded.tokens(0) == texts[0].split()
        seen.append((output.loss, output.logits, encoded["input_ids"]))
    return seen, state(model)
