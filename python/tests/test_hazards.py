"""The ten rules that keep a replay from differing from the plain function in silence."""

import argparse
import array
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import io
import itertools
import math
import operator
import os
import queue
import random
import subprocess
import sys
import textwrap
import threading
import time
import types
import weakref

import numpy
import pytest
import torch
from support import DEVICE, recordings
from torch import nn, optim
from torch.nn import functional
from toys import assert_identical, batch, batches, beside_plain, line_of, mlp, randn, state, training

import refrain

# P1: what changes between calls is seen.


def _new_data(model, optimizer):
    model[0].weight.data = model[0].weight.data * 0.5


def _new_layer(model, optimizer):
    model[-1] = nn.Linear(8, 3).to(DEVICE)
    optimizer.add_param_group({"params": model[-1].parameters()})


def _other_state(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["momentum_buffer"].fill_(0.3)
    optimizer.load_state_dict(saved)


CHANGES = {
    "eval": lambda model, _: model.train(not model.training),
    "requires_grad": lambda model, _: model[0].requires_grad_(not model[0].weight.requires_grad),
    "attribute": lambda model, _: setattr(model[1], "momentum", model[1].momentum * 2),
    "activation": lambda model, _: model.__setitem__(2, nn.Softsign()),
    "forward": lambda model, _: setattr(model[2], "forward", torch.sin),
    "new_layer": _new_layer,
    "new_data": _new_data,
    "new_buffer": lambda model, _: setattr(model[1], "running_mean", randn(8)),
    "to": lambda model, _: model.to(torch.float64).to(torch.float32),
    "assign": lambda model, _: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    "optimizer_state": _other_state,
    "cleared_state": lambda _, optimizer: optimizer.state.clear(),
    "optimizer_flag": lambda _, optimizer: optimizer.param_groups[0].update(nesterov=True),
    "module_hook": lambda model, _: model[0].register_forward_hook(lambda module, inputs, output: output.sin()),
    "tensor_hook": lambda model, _: model[0].weight.register_hook(torch.neg),
    "parametrization": lambda model, _: nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh()),
}


@pytest.mark.parametrize("name", CHANGES)
@beside_plain(6)
def test_p1_a_change_to_the_model_or_the_optimizer_is_seen(capture, name):
    model = mlp(nn.BatchNorm1d(8))
    optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.9)
    step = capture(training(model, optimizer))
    losses = []
    for number, each in enumerate(batches(9)):
        if number in (3, 6):
            CHANGES[name](model, optimizer)
        losses.append(step(*each))
    return losses, state(model, optimizer)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this version of PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@beside_plain(4)
def test_p1_the_mode_of_a_scripted_module_is_seen(capture):
    model = torch.jit.script(mlp(nn.BatchNorm1d(8)))
    step = capture(training(model, optim.SGD(model.parameters(), 0.1)))
    losses = []
    for is_training in (True, True, True, False, False, True):
        model.train(is_training)
        losses.append(step(*batch()))
    return losses, state(model)


SCALE = 0.0


class Holder:
    shared = 0.0

    @property
    def derived(self):
        return self.hidden


@dataclasses.dataclass
class Settings:
    scale: float = 0.0


class Slotted:
    __slots__ = ("scale",)


def _attribute(owner, name, read):
    return functools.partial(setattr, owner, name), lambda: read(owner)


def _item(owner, key, read):
    return functools.partial(owner.__setitem__, key), lambda: read(owner)


def _cell():
    scale = None

    def put(value):
        nonlocal scale
        scale = value

    return put, lambda: scale


def _imported():
    module = sys.modules["settings_of_a_test"] = types.ModuleType("settings_of_a_test")
    module.__file__ = __file__

    def get():
        from settings_of_a_test import scale

        return scale

    return functools.partial(setattr, module, "scale"), get


def _behind(wrap, read):
    holder = Holder()
    wrapped = wrap(holder)
    return functools.partial(setattr, holder, "scale"), lambda: read(wrapped).scale


def _cached():
    get = functools.lru_cache(Settings)
    return functools.partial(setattr, get(), "scale"), lambda: get().scale


def _context():
    variable = contextvars.ContextVar("scale")
    return variable.set, lambda: variable.get()


PLACES = {
    "global": lambda: (functools.partial(globals().__setitem__, "SCALE"), lambda: SCALE),
    "cell": _cell,
    "class": lambda: (functools.partial(setattr, Holder, "shared"), lambda: Holder().shared),
    "property": lambda: _attribute(Holder(), "hidden", lambda owner: owner.derived),
    "slots": lambda: _attribute(Slotted(), "scale", lambda owner: owner.scale),
    "namespace": lambda: _attribute(argparse.Namespace(), "scale", lambda owner: owner.scale),
    "computed_name": lambda: _attribute(Holder(), "scale_1", lambda owner: getattr(owner, f"scale_{len([0])}")),
    "vars": lambda: _attribute(Holder(), "unnamed", lambda owner: sum(vars(owner).values())),
    "dunder_dict": lambda: _attribute(Holder(), "unnamed", lambda owner: sum(owner.__dict__.values())),
    "astuple": lambda: _attribute(Settings(), "scale", lambda owner: dataclasses.astuple(owner)[0]),
    "attrgetter": lambda: _attribute(Holder(), "unnamed", operator.attrgetter("unnamed")),
    "copy": lambda: _attribute(Settings(), "scale", lambda owner: copy.deepcopy(owner).scale),
    "function": lambda: _attribute(lambda: None, "scale", lambda owner: owner.scale),
    "tensor": lambda: _attribute(torch.ones(1), "scale", lambda owner: owner.scale),
    "thread_local": lambda: _attribute(threading.local(), "scale", lambda owner: owner.scale),
    "list": lambda: _item([0.0], 0, lambda owner: owner[0]),
    "deque": lambda: _item(collections.deque([0.0]), 0, lambda owner: owner[0]),
    "chain_map": lambda: _item(collections.ChainMap(), "scale", lambda owner: owner["scale"]),
    "numpy": lambda: _item(numpy.zeros(1), 0, lambda owner: owner[0]),
    "array": lambda: _item(array.array("d", [0.0]), 0, lambda owner: owner[0]),
    "environment": lambda: (lambda value: os.environ.update(SCALE=str(value)), lambda: float(os.getenv("SCALE"))),
    "import": _imported,
    "key": lambda: _behind(lambda holder: {holder: 1}, lambda keys: list(keys)[0]),
    "proxy": lambda: _behind(weakref.proxy, lambda proxy: proxy),
    "mapping_proxy": lambda: _behind(lambda holder: types.MappingProxyType({0: holder}), lambda items: items[0]),
    "lru_cache": _cached,
    "context": _context,
}


@pytest.mark.parametrize("name", PLACES)
def test_p1_a_number_is_seen_wherever_it_lies(name, monkeypatch):
    monkeypatch.setenv("SCALE", "0")
    put, get = PLACES[name]()
    step = refrain.capture(lambda x: x * get())
    for value in (2.0, 2.0, 3.0, 4.0, 4.0, 2.0):
        put(value)
        assert step(torch.ones(1, device=DEVICE)).item() == value


@pytest.mark.parametrize(("kind", "add"), [(set, set.add), (collections.deque, collections.deque.append)])
def test_p1_an_empty_collection_is_seen_to_fill(kind, add):
    items = kind()
    step = refrain.capture(lambda x: x + len(items))
    for _ in range(2):
        for count in (0, 0, 1):
            if count:
                add(items, 7)
            assert step(torch.ones(1, device=DEVICE)).item() == 1 + count
        items.clear()


@beside_plain(4)
def test_p1_what_was_absent_is_seen_when_it_appears(capture):
    weight, holder, table = nn.Parameter(randn(2), False), Holder(), {}
    step = capture(lambda: weight * getattr(weight, "scale", 1) + getattr(holder, "shift", 0) + table.get("shift", 0))
    results = [step(), step()]
    for owner, key in ((vars(weight), "scale"), (vars(holder), "shift"), (table, "shift")):
        owner[key] = 3
        results.append(step())
    return results


@beside_plain(2)
def test_p1_a_name_that_a_module_of_the_users_gains_is_seen(capture):
    module = types.ModuleType("own")
    module.__file__ = __file__
    exec("def scale(owner): return getattr(owner, 'factor', 1)", vars(module))
    step = capture(lambda x: x * module.scale(module))
    results = [step(randn(2)) for _ in range(3)]
    module.factor = 3
    return results, step(randn(2)), "getattr" in vars(module)


@beside_plain(5)
def test_p1_new_code_and_a_new_order_are_seen(capture):
    class Derived(Holder):
        pass

    def formula(x):
        return x * 2

    table = collections.OrderedDict(first=2, second=3)
    step = capture(lambda x: formula(x) * next(iter(table.values())) + Derived.shared)
    results = [step(randn(2))]
    for change in (
        lambda: setattr(Derived, "shared", 7),
        lambda: setattr(formula, "__code__", (lambda x: x * 5).__code__),
        lambda: table.move_to_end("first"),
    ):
        change()
        results.append(step(randn(2)))
    return results


@beside_plain(4)
def test_p1_requires_grad_of_a_plain_tensor_is_seen(capture):
    weight, other = randn(2), randn(2).requires_grad_()
    step = capture(lambda: (weight * other).sum().backward())
    seen = []
    for wanted in (True, False, True, False, True):
        weight.grad = other.grad = None
        weight.requires_grad_(wanted)
        step()
        seen.append(weight.grad)
    return seen


@beside_plain(3)
def test_p1_a_tensor_that_is_replaced_for_each_call_becomes_an_input(capture):
    holder = Holder()
    step = capture(lambda: holder.batch * 2)
    results = []
    for _ in range(12):
        holder.batch = randn(3)
        results.append(step())
    return results


@beside_plain(3)
def test_p1_the_gradient_behind_a_view_from_outside_is_seen(capture):
    weight = randn(2, 3).requires_grad_()
    transposed = weight.t()
    step = capture(lambda x: (transposed @ x).sum().backward())
    seen = []
    for number in range(6):
        step(randn(2))
        seen.append(weight.grad.clone())
        if number == 3:
            weight.grad = None
    return seen


@beside_plain(3)
def test_p1_a_setting_that_the_function_changes_stays_changed(capture):
    step = capture(lambda x: torch.set_grad_enabled(False) and x * 2)
    seen = []
    for _ in range(3):
        with torch.enable_grad():
            seen += step(randn(2)), torch.is_grad_enabled()
    return seen


# P2: no derived copy goes stale.

WRITES = {
    "data": lambda weight: weight.data.clamp_(-0.05, 0.05),
    "view": lambda weight: weight.detach()[0].fill_(1),
    "storage": lambda weight: weight.untyped_storage().fill_(0),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("is_frozen", [False, True], ids=["trained", "frozen"])
@beside_plain(2, rtol=2**-5, atol=2**-6)
def test_p2_a_write_that_leaves_no_trace_reaches_a_bfloat16_step(capture, name, is_frozen):
    model = mlp()
    model[0].requires_grad_(not is_frozen)
    optimizer = optim.SGD(model.parameters(), 0.01)

    @capture
    def step(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            output = model(x)
        output.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return output.detach()

    results = [step(randn(6, 4)) for _ in range(3)]
    WRITES[name](model[0].weight)
    return results, step(randn(6, 4))


@beside_plain(1)
def test_p2_what_is_computed_from_a_fixed_table_is_computed_again(capture):
    table, shared, count = randn(3, 3), numpy.ones(3, numpy.float32), torch.tensor(2.0)
    on_host = torch.from_numpy(shared)
    step = capture(lambda x: x @ table.T.exp() * count + on_host.to(DEVICE))
    results = []
    for _ in range(4):
        results.append(step(randn(3)))
        table.data.mul_(0.5)
        count.data += 1
        shared += 1
    return results


def test_p2_autograd_outside_learns_of_a_write():
    weight = randn(2).requires_grad_()
    step = refrain.capture(lambda: weight.detach().mul_(2))
    step()
    loss = weight.square().sum()
    step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


# P3: Python state that the function itself changes does not freeze.


@pytest.mark.parametrize("name", ["global", "cell", "class", "slots", "function", "list", "thread_local"])
@beside_plain(2)
def test_p3_a_counter_in_a_formula_is_live(capture, name):
    put, get = PLACES[name]()
    put(0)

    @capture
    def step(x):
        put(get() + 1)
        return x * (1 - 0.9 ** get())

    return [step(randn(2)) for _ in range(6)], get()


@beside_plain(3)
def test_p3_a_counter_on_the_step_itself_is_live(capture):
    @capture
    def step(x):
        step.calls = getattr(step, "calls", 0) + 1
        return x * step.calls

    return [step(randn(2)) for _ in range(6)], step.calls


@beside_plain(3)
def test_p3_a_flag_that_the_function_flips_has_two_graphs(capture):
    holder = types.SimpleNamespace(is_odd=False, first=randn(2), second=randn(2))

    @capture
    def step(x):
        holder.is_odd = not holder.is_odd
        return x + holder.first if holder.is_odd else x * holder.second

    return [step(randn(2)) for _ in range(7)], holder.is_odd


@beside_plain(6)
def test_p3_a_list_that_is_appended_to_and_read_is_right(capture):
    history = []

    @capture
    def step(x):
        history.append(x.sum())
        return torch.stack(history).mean() * len(history)

    return [step(randn(2)) for _ in range(6)], history


@beside_plain(7)
def test_p3_a_log_that_is_read_now_and_then_is_replayed_in_between(capture):
    kept = types.SimpleNamespace(losses=[], means=[])

    @capture
    def step(number, x):
        kept.losses.append(x.sum().item())
        if number % 8 == 7:
            kept.means.append(sum(kept.losses) / len(kept.losses))
            kept.losses = []

    for number in range(27):
        step(number, randn(2))
    return vars(kept)


@beside_plain(3)
def test_p3_a_dict_that_is_filled_in_each_call_and_emptied_outside_is_replayed(capture):
    metrics = {}
    step = capture(lambda x: metrics.update(total=x.sum(), largest=x.max().item()))
    seen = []
    for _ in range(7):
        step(randn(2))
        seen.append(dict(metrics))
        metrics.clear()
    return seen


@beside_plain(4)
def test_p3_a_container_that_is_both_an_argument_and_a_global_is_one_object(capture):
    counts = {"calls": 0}

    @capture
    def step(x, given):
        counts["calls"] += 1
        return x * given["calls"]

    return [step(randn(2), counts) for _ in range(4)], counts


DRAWS = {
    "choice": lambda: random.choice([1.0, 2.0, 3.0]),
    "shuffle": lambda: random.sample(range(9), 9)[0],
    "imported": lambda draw=random.gauss: draw(0, 1),
    "reseeded": lambda: random.seed(random.randrange(99)) or random.random(),
    "numpy_array": lambda: float(numpy.sort(numpy.random.rand(3))[0]),
    "numpy_choice": lambda: numpy.random.choice([1.0, 2.0, 3.0]),
}


@pytest.mark.parametrize("name", DRAWS)
@beside_plain(6)
def test_p3_random_numbers_of_the_host_are_those_of_the_plain_function(capture, name):
    draw = DRAWS[name]
    step = capture(lambda x: x * draw())
    return [step(randn(2)) for _ in range(6)], random.random(), numpy.random.rand()


@pytest.mark.parametrize(
    "read",
    [lambda: time.perf_counter(), lambda: numpy.random.default_rng().random(), lambda: random.SystemRandom().random()],
    ids=["clock", "numpy", "system"],
)
def test_p3_the_clock_and_unseeded_generators_do_not_freeze(read):
    step = refrain.capture(lambda x: x * read())
    assert len({step(torch.ones((), dtype=torch.float64, device=DEVICE)).item() for _ in range(3)}) == 3


def test_p3_a_file_is_read_again(tmp_path):
    path = tmp_path / "scale"
    step = refrain.capture(lambda x: x * float(path.read_text()))
    for value in range(4):
        path.write_text(str(value))
        assert step(torch.ones((), device=DEVICE)).item() == value


@pytest.mark.parametrize(
    "make",
    [itertools.count, lambda: (n for n in range(9)), lambda: iter(torch.utils.data.DataLoader(range(9)))],
    ids=["count", "generator", "loader"],
)
def test_p3_an_iterator_is_refused_if_the_function_advances_it(make):
    parts = {"source": make(), "scale": 2}
    assert refrain.capture(lambda x: x * parts["scale"])(torch.ones((), device=DEVICE)).item() == 2

    def step(x):
        return x * next(parts["source"])

    with pytest.raises(refrain.CaptureError, match=line_of(step, "next") + ".*`parts.source`.*as an argument"):
        refrain.capture(step)(randn(1))
    assert next(parts["source"]) == 0


def test_p3_a_queue_may_be_filled_but_not_emptied():
    waiting = queue.Queue()
    step = refrain.capture(lambda x: waiting.put(x.sum().item()))
    for number in range(3):
        step(torch.full((2,), number, device=DEVICE))
    assert [waiting.get(), waiting.get(), recordings(step)] == [0, 2, 1]
    with pytest.raises(refrain.CaptureError, match="`waiting`"):
        refrain.capture(lambda x: x * waiting.get())(randn(1))
    assert waiting.get_nowait() == 4


def test_p3_what_stays_in_pythons_containers_is_plain():
    kept = types.SimpleNamespace(table={}, recent=collections.deque(), seen=set())

    @refrain.capture
    def step(number, x):
        kept.table[number] = Settings(x.item())
        kept.recent.append((x.item(), len(kept.recent)))
        kept.seen.add(number)

    for number in range(3):
        step(number, randn(1))
    floats = [each.scale for each in kept.table.values()] + [value for value, _ in kept.recent]
    assert list(map(type, [*kept.table, *kept.seen, *floats])) == [int] * 6 + [float] * 6


def test_p3_a_check_leaves_logs_and_counters_as_they_were():
    kept = types.SimpleNamespace(log=[], totals={"calls": 0})

    @refrain.capture
    def step(x):
        kept.log.append(x.sum())
        kept.totals["calls"] += 1 + random.random() // 2
        return (x * 2).cpu().numpy()

    for _ in range(4):
        kept.totals = {"calls": 0.0}
        step(randn(2))
    before = len(kept.log), dict(kept.totals), random.getstate()
    assert step.check(randn(2)).op is None
    assert (len(kept.log), kept.totals, random.getstate()) == before


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        (lambda x: torch.save(x.add_(1), io.BytesIO()), "between calls"),
        (lambda x: threading.Thread(target=x.zero_).start(), "another thread"),
        (lambda x, lazy=nn.LazyLinear(1, device=DEVICE): lazy(x), "run the model once"),  # noqa: B008
        (lambda x: nn.utils.rnn.pack_padded_sequence(x, x[0].gt(0).long().cpu() + 1), "padded batch"),
    ],
    ids=["save", "thread", "lazy", "packed"],
)
def test_p3_what_no_graph_can_stand_for_is_refused(step, advice):
    with pytest.raises(refrain.CaptureError, match=f"{line_of(step, 'lambda')}.*{advice}"):
        refrain.capture(step)(randn(2, 2))


@beside_plain(4)
def test_p3_the_function_may_keep_a_deep_copy_or_arrays(capture):
    model, kept = mlp(), types.SimpleNamespace(weights=None, outputs=[], labels=[])
    train = training(model, optim.SGD(model.parameters(), 0.1))

    @capture
    def step(x, y):
        train(x, y)
        kept.weights = copy.deepcopy(model.state_dict())
        kept.outputs.append(model(x).detach().cpu().numpy())
        kept.labels.extend(y.cpu().numpy())

    history = [step(*each) or kept.weights for each in batches(8)]
    return history, kept.outputs, list(map(int, kept.labels))


def test_p3_a_refusal_counts_even_if_the_function_catches_it():
    def step(x):
        try:
            return x[x > 0].median()
        except RuntimeError:
            return x.sum()

    with pytest.raises(refrain.CaptureError, match="depends on values"):
        refrain.capture(step)(randn(4))


@beside_plain(4)
def test_p3_printing_shows_the_values_of_its_call(capture, capsys):
    @capture
    def step(number, x):
        if number % 4 == 3:
            print(f"{number}: {x.sum():.2f}", x.sum().round().cpu())

    for number in range(8):
        step(number, torch.full((2,), float(number), device=DEVICE))
    assert capsys.readouterr().out == "3: 6.00 tensor(6.)\n7: 14.00 tensor(14.)\n"
    return ()


@beside_plain(3)
def test_p3_a_schedule_may_read_a_counter_of_the_function(capture):
    model, holder = mlp(), types.SimpleNamespace(tokens=0)
    optimizer = optim.SGD(model.parameters(), 0.1)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 / (1 + holder.tokens))
    train = training(model, optimizer)

    @capture
    def step(x, y):
        train(x, y)
        holder.tokens += len(x)
        scheduler.step()

    for each in batches():
        step(*each)
    return optimizer.param_groups[0]["lr"], scheduler.last_epoch, state(model)


# P4: a branch on a tensor's value is exact.

TESTS = {
    "isnan": lambda loss: loss.isnan(),
    "isfinite": lambda loss: not math.isfinite(loss.item()),
    "item": lambda loss: not loss.item() < 100,
    "float": lambda loss: not float(loss) < 100,
    "equal": lambda loss: not torch.equal(loss, loss.clone()),
}


@pytest.mark.parametrize("name", TESTS)
@beside_plain(5)
def test_p4_a_bad_batch_is_skipped(capture, name):
    model = mlp()
    optimizer = optim.Adam(model.parameters(), 0.01)
    is_bad = TESTS[name]

    @capture
    def step(x, y):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        if is_bad(loss.detach()):
            return None
        loss.backward()
        optimizer.step()
        return loss.detach()

    factors = (1, 1, math.nan, 1, math.nan, math.nan, 1)
    return [step(x * factor, y) for factor, (x, y) in zip(factors, batches(7), strict=True)], state(model, optimizer)


@beside_plain(6)
def test_p4_a_branch_after_a_write_commits_the_write_once(capture):
    total, holder = torch.zeros((), device=DEVICE), types.SimpleNamespace(rounds=0)

    @capture
    def step(x):
        total.add_(x)
        while total > 1:
            total.sub_(1)
            holder.rounds += 1

    for x in (0.3, 0.9, 0.4, 1.7, 0.1, 0.8, 2.1, 0.2):
        step(torch.tensor(x, device=DEVICE))
    return total, holder.rounds


def test_p4_layer_drop_takes_each_path_as_often_as_it_should():
    counts = torch.zeros(2, device=DEVICE)

    @refrain.capture
    def step():
        taken = [bool(torch.rand([]) < 0.5) for _ in counts]
        for count, is_taken in zip(counts, taken, strict=True):
            if is_taken:
                count += 1
        return taken

    torch.manual_seed(0)
    paths = [step() for _ in range(200)]
    assert counts.tolist() == [sum(column) for column in zip(*paths, strict=True)]
    assert all(25 < count < 75 for count in collections.Counter(map(tuple, paths)).values())
    assert recordings(step) == 4


def test_p4_a_check_of_a_distribution_raises_its_own_error():
    step = refrain.capture(lambda scale: torch.distributions.Normal(0.0, scale).entropy())
    good = torch.ones(2, device=DEVICE)
    expected = step(good)
    with pytest.raises(ValueError, match="scale"):
        step(-good)
    assert_identical(step(good), expected)


@beside_plain(2)
def test_p4_min_keeps_its_first_argument_beside_a_nan(capture):
    step = capture(lambda x: (min(1.0, x.item()), max(x.item(), 1.0)))
    return [step(torch.tensor(x, device=DEVICE)) for x in (0.5, 2.0, math.nan)]


# P5: aliases hold.


@beside_plain(2)
def test_p5_tied_weights_get_both_gradients(capture):
    model = nn.Sequential(nn.Embedding(3, 4), nn.Tanh(), nn.Linear(4, 3)).to(DEVICE)
    model[2].weight = model[0].weight
    step = capture(training(model, optim.Adam(model.parameters(), 0.01)))
    return [step(batch()[1], batch()[1]) for _ in range(5)], state(model)


@beside_plain(1)
def test_p5_overlapping_views_see_each_others_writes(capture):
    whole = randn(9)
    left, right, grid = whole[:6], whole[3:], whole.view(3, 3).T

    @capture
    def step(x):
        left.add_(x)
        grid[0].mul_(0.5)
        return right * 2

    return [step(randn(6)) for _ in range(4)], whole


@beside_plain(2)
def test_p5_parameters_on_one_flat_tensor_stay_on_it(capture):
    model = mlp()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    step = capture(training(model, optim.SGD(model.parameters(), 0.1)))
    return [step(*each) for each in batches()], flat


@pytest.mark.parametrize("device", sorted({"cpu", DEVICE.type}))
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:3], lambda x: x[:, ::2]], ids=["whole", "rows", "gaps"])
@beside_plain(3)
def test_p5_an_argument_is_written_in_place(capture, part, device):
    step = capture(lambda x: x.mul_(2))
    tensors = [torch.randn(4, 4).to(device) for _ in range(3)]
    for each in tensors:
        given = part(each)
        assert step(given) is given
    return tensors


@beside_plain(6)
def test_p5_arguments_may_alias_each_other_or_the_state(capture):
    own = randn(4)

    @capture
    def step(a, b):
        a.add_(1)
        own.mul_(2)
        return a + b + own[:3]

    x, y = randn(4), randn(3)
    pairs = [(x[:3], y), (y, y), (x[:3], y), (x[:3], x[1:]), (own[1:], y), (y, own[:3]), (x[:3], y)]
    return [step(*pair) for pair in pairs], x, y, own


@beside_plain(4)
def test_p5_results_and_new_state_that_are_views_of_each_other_stay_so(capture):
    holder = Holder()

    @capture
    def step(x):
        holder.last = x * 2
        return holder.last.T[0], holder.last.flatten()

    results = [step(randn(2, 3)) for _ in range(5)]
    holder.last.add_(1)
    return results


@beside_plain(2)
def test_p5_an_argument_that_is_passed_twice_gets_both_gradients(capture):
    step = capture(lambda a, b: (a * 2 + b * 3).sum().backward())
    pairs = [(randn(2).requires_grad_(), randn(2).requires_grad_()) for _ in range(4)]
    for (a, b), is_twice in zip(pairs, (False, True, False, True), strict=True):
        step(a, a if is_twice else b)
    return [(a.grad, b.grad) for a, b in pairs]


# P6: a shape that depends on values is refused, unless it can be masked.


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x[x > 0],
        lambda x: x[x > 0].max(),
        lambda x: len(x[x > 0]),
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0)[0],
        lambda x: x.masked_select(x > 0).sort(),
        lambda x: x.unique(),
    ],
)
def test_p6_the_error_shows_the_masked_form(step):
    with pytest.raises(refrain.CaptureError, match=line_of(step, "lambda") + r".*torch\.where\(mask"):
        refrain.capture(step)(randn(5))


def _assigned(x, y):
    x = x.clone()
    x[y == 1] = 0
    x[y == 2] = x[y == 2] * 3
    x[x < -1] += 1
    x[x > 2] = x.detach().mean()
    return x.square().sum()


MASKED = {
    "sum": lambda x, y: x[x > 0].log().sum(),
    "mean": lambda x, y: x[y > 0].square().mean(),
    "loss": lambda x, y: functional.cross_entropy(x[y > 0], y[y > 0]),
    "assignment": _assigned,
}


@pytest.mark.parametrize("name", MASKED)
@beside_plain(1)
def test_p6_a_selection_that_feeds_a_sum_or_an_assignment_is_rewritten(capture, name):
    loss = MASKED[name]

    @capture
    def step(x, y):
        value = loss(x.requires_grad_(), y)
        return value.detach(), torch.autograd.grad(value, x)

    return [step(*each) for each in batches(4)]


# P7: a failed launch changes nothing, and the process lives.


@pytest.mark.parametrize("good_calls", [0, 1, 3])
@pytest.mark.parametrize("label", [3, -1])
def test_p7_a_label_out_of_range_changes_nothing(good_calls, label):
    model = mlp(nn.BatchNorm1d(8), nn.Dropout())
    optimizer = optim.Adam(model.parameters())
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train = training(model, optimizer)
    losses, holder = [], types.SimpleNamespace(calls=0)

    @refrain.capture
    def step(x, y):
        losses.append(train(x, y))
        scheduler.step()
        holder.calls += 1

    def everything():
        host = optimizer.param_groups[0]["lr"], scheduler.last_epoch, holder.calls, len(losses), torch.get_rng_state()
        return state(model, optimizer), host

    for each in batches(good_calls):
        step(*each)
    x, y = batch()
    before = everything()
    with pytest.raises(refrain.LaunchError, match=line_of(train, "cross_entropy")):
        step(x, torch.full_like(y, label))
        step(x, y)
        refrain.sync()
    assert_identical(everything(), before)
    step(x, y)
    refrain.sync()
    assert holder.calls == len(losses) == optimizer.state[model[0].weight]["step"] == good_calls + 1


@pytest.mark.parametrize(
    "read",
    [
        lambda table, index: table[index],
        lambda table, index: functional.embedding(index, table),
        lambda table, index: table.gather(0, index[None]),
        lambda table, index: table.clone().index_add_(0, index, table[:1]),
    ],
)
def test_p7_an_index_out_of_range_is_a_launch_error(read):
    table, calls = randn(3, 2), torch.zeros((), device=DEVICE)
    step = refrain.capture(lambda index: (calls.add_(1), read(table, index)))
    step(torch.tensor([2], device=DEVICE))
    with pytest.raises(refrain.LaunchError):
        step(torch.tensor([3], device=DEVICE))
        refrain.sync()
    assert calls.item() == 1


# P8: recording changes nothing.


@beside_plain(5)
def test_p8_each_call_is_one_step_however_often_it_is_recorded(capture):
    model = mlp(nn.BatchNorm1d(8))
    optimizer = optim.Adam(model.parameters(), 0.01, eps=0.1)
    step = capture(training(model, optimizer))
    for size in (2, 3, 4, 2, 5, 3):
        step(*batch(size))
    return state(model, optimizer)


@pytest.mark.parametrize("good_calls", [0, 2])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, refrain.CaptureError])
def test_p8_a_recording_that_raises_leaves_nothing_behind(good_calls, error):
    model = mlp(nn.BatchNorm1d(8), nn.Dropout())
    optimizer = optim.Adam(model.parameters())
    train = training(model, optimizer)
    log = {"losses": [], "calls": 0}

    @refrain.capture
    def step(x, y, fails=False):
        model.last = train(x, y)
        log["losses"].append(model.last)
        log["calls"] += 1 + 0 * int(random.random())
        if fails:
            model.eval().requires_grad_(False)
            model[0].weight.data = model[0].weight * 2
            if error is not refrain.CaptureError:
                raise error
            x.nonzero()

    def everything():
        flags = [model.training, model[0].weight.requires_grad, hasattr(model, "last")]
        return state(model, optimizer), copy.deepcopy(log), flags, torch.get_rng_state(), random.getstate()[1]

    for each in batches(good_calls):
        step(*each)
    x, y = batch()
    before, functions = everything(), (torch.tensor, math.sqrt, random.random, dict(vars(torch.Tensor)), set(globals()))
    with pytest.raises(error):
        step(x, y, fails=True)
    assert_identical(everything(), before)
    assert (torch.tensor, math.sqrt, random.random, dict(vars(torch.Tensor)), set(globals())) == functions
    assert train(x, y).isfinite() and type(optimizer.param_groups[0]["lr"]) is float


@beside_plain(2)
def test_p8_what_the_first_call_makes_is_real(capture):
    @functools.cache
    def table(size):
        return torch.arange(size, device=DEVICE).sin()

    holder = Holder()

    @capture
    def step(x):
        if not hasattr(holder, "first"):
            holder.first = x * 2
        return x + table(len(x)) + holder.first

    return [step(randn(3)) for _ in range(4)], table(3), holder.first


def test_p8_a_cache_keeps_nothing_of_a_recording_that_raises():
    @functools.cache
    def table(size):
        return torch.ones(size, device=DEVICE)

    with pytest.raises(refrain.CaptureError):
        refrain.capture(lambda x: (x * table(2)).nonzero())(randn(2))
    assert table(2).tolist() == [1, 1]


def test_p8_a_module_that_a_recording_imports_is_real(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import torch\nTABLE = torch.ones(2)\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ZeroDivisionError):
        refrain.capture(lambda: __import__("imported_late").TABLE * (1 // 0))()
    assert sys.modules.pop("imported_late").TABLE.tolist() == [1, 1]


# P9: recording again and again is reported.


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda step, holder, number: step(randn(number + 1), "", 1), "the argument `x`"),
        (lambda step, holder, number: step(randn(1), tag=str(number), size=1), "the argument `tag`"),
        (lambda step, holder, number: step(randn(1), "", number + 1), "`size`"),
        (lambda step, holder, number: setattr(holder, "mode", "a" * number) or step(randn(1), "", 1), "`holder.mode`"),
    ],
)
def test_p9_the_warning_names_what_keeps_changing(call, cause):
    holder = types.SimpleNamespace(mode="")
    step = refrain.capture(lambda x, tag, size: x.repeat(size) * len(holder.mode), max_graphs=2)
    with pytest.warns(refrain.RecordingWarning, match=cause) as caught:
        for number in range(5):
            call(step, holder, number)
    assert [each.filename for each in caught] == [__file__]


def test_p9_the_warning_names_the_line_that_no_replay_can_repeat():
    def step(x):
        return str(x.sum().item())

    captured = refrain.capture(step, max_graphs=1)
    with pytest.warns(refrain.RecordingWarning, match=line_of(step, "str")):
        for _ in range(3):
            captured(randn(1))


def test_p9_a_cache_that_is_large_enough_is_silent():
    model = mlp()
    step = refrain.capture(training(model, optim.Adam(model.parameters())), max_graphs=2)
    for size in (2, 3) * 3:
        step(*batch(size))
    assert recordings(step) == 3


# P10: the process stays healthy.


def test_p10_dropping_the_function_frees_its_memory():
    def run():
        model = mlp()
        optimizer = optim.Adam(model.parameters())
        step = refrain.capture(training(model, optimizer))
        for each in batches(3):
            step(*each)
        refrain.sync()
        tensors = model[0].weight, model[0].weight.grad, optimizer.state[model[0].weight]["exp_avg"]
        return [weakref.ref(each) for each in (step._last.launcher.executable, *(x.untyped_storage() for x in tensors))]

    references = run()
    gc.collect()
    assert [each() for each in references] == [None] * 4


def test_p10_a_step_keeps_no_batch_result_or_replaced_state():
    model = mlp()
    optimizer = optim.Adam(model.parameters())
    step = refrain.capture(training(model, optimizer))
    references = []
    for number in range(6):
        x, y = batch()
        references += weakref.ref(x.untyped_storage()), weakref.ref(step(x, y).untyped_storage())
        if number == 2:
            references.append(weakref.ref(optimizer.state[model[0].weight]["exp_avg"].untyped_storage()))
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    del x
    refrain.sync()
    gc.collect()
    assert [each() for each in references] == [None] * len(references)


def test_p10_threads_share_a_step():
    total = torch.zeros((), device=DEVICE)
    step = refrain.capture(lambda x: total.add_(x.sum()))
    work = [[torch.ones(size, device=DEVICE)] * 20 for size in (1, 2, 3)]
    threads = [threading.Thread(target=lambda each=each: [step(x) for x in each]) for each in work]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total.item() == 120


def test_p10_a_wait_obeys_ctrl_c_workers_fork_and_exit_is_clean():
    """The signal comes from a Python thread, which can only run if the wait has released the GIL."""
    script = f"""
        import os, signal, threading, torch, refrain
        weight = torch.eye(256, device="{DEVICE}")
        calls = torch.zeros((), device="{DEVICE}")

        @refrain.capture
        def step(x):
            x = x.to(weight.device)
            for _ in range(20):
                x = (x @ weight).tanh()
            calls.add_(1)
            return x.sum()

        data = torch.utils.data.TensorDataset(torch.ones(512, 256))
        for _ in range(2):
            for [x] in torch.utils.data.DataLoader(data, 256, num_workers=1, multiprocessing_context="fork"):
                step(x)
        assert calls.item() == 4
        # A job that a shell has put in the background starts with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            while True:
                step(x)
                refrain.sync()
        except KeyboardInterrupt:
            pass
        before = calls.item()
        step(x)
        assert calls.item() == before + 1
        if os.fork() == 0:
            try:
                step(x)
            except refrain.CaptureError as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        for _ in range(5):
            step(x)
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(script)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "True\n", "")


def test_p10_an_interrupt_inside_a_guard_is_not_lost():
    def interrupted():
        raise KeyboardInterrupt

    guards = refrain._native.Guards()
    guards.add_call(interrupted, (), None)
    with pytest.raises(KeyboardInterrupt):
        guards.hold()
