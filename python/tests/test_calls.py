"""The package's names, and what a call does with each kind of argument, state and result."""

import collections
import copy
import dataclasses
import json
import math
import pickle
import types

import numpy
import pytest
import torch
from support import DEVICE, recordings
from torch import nn, optim
from torch.nn import functional
from toys import assert_identical, batch, batches, beside_plain, line_of, mlp, randn, state, training

import refrain


@refrain.capture
def doubled(x):
    """Twice `x`."""
    return x * 2


def test_the_decorator_keeps_the_functions_face_and_pickles():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice `x`.")
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_the_decorator_refuses_what_it_cannot_wrap():
    async def coroutine():
        pass

    with pytest.raises(ValueError, match="max_graphs"):
        refrain.capture(max_graphs=0)
    for wrong in (3, coroutine, lambda: (yield)):
        with pytest.raises(TypeError, match="capture takes"):
            refrain.capture(wrong)


def test_the_python_runs_only_while_it_is_recorded(capsys):
    step = refrain.capture(max_graphs=2)(lambda x: print("ran") or x + 1)
    for number in range(4):
        assert step(torch.full((2,), number, device=DEVICE)).tolist() == [number + 1] * 2
    assert capsys.readouterr().out == "ran\n"


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale, device=DEVICE))

    @refrain.capture
    @torch.no_grad()
    def forward(self, x):
        return doubled(x) * self.scale


def test_a_method_follows_its_own_object_also_in_copies():
    x = randn(3)
    first, second = Scaled(2.0), Scaled(3.0)
    first(x)
    copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    first.scale.data.fill_(5.0)
    for _ in range(2):
        torch.testing.assert_close([each(x) for each in (first, second, *copies)], [10 * x, 6 * x, 4 * x, 4 * x])
    assert recordings(first.forward) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_inside", [False, True], ids=["outside", "inside"])
@beside_plain(1)
def test_a_function_may_only_infer(capture, mode, is_inside):
    model = mlp(nn.BatchNorm1d(8)).eval()
    step = capture(mode()(model.forward) if is_inside else model)
    with torch.enable_grad() if is_inside else mode():
        results = [step(randn(2, 4)) for _ in range(3)]
    assert not any(result.requires_grad for result in results)
    return results


def test_no_gradient_flows_into_a_call_or_out_of_it():
    model = mlp()
    with pytest.raises(refrain.CaptureError, match="call `backward` inside"):
        refrain.capture(model)(randn(2, 4)).sum().backward()
    with pytest.raises(refrain.CaptureError, match=r"pass `x.detach\(\)`"):
        refrain.capture(lambda x: x.sum().backward())(model(randn(2, 4)))
    with pytest.raises(refrain.CaptureError, match="torch.func"):
        torch.func.vmap(doubled)(randn(2, 4))


def test_require_finite_names_the_op_and_changes_nothing():
    total = torch.zeros(3, device=DEVICE)

    @refrain.capture
    def step(x):
        roots = x.sqrt()
        total.add_(roots)
        refrain.require_finite(roots.sum())

    ones = torch.ones(3, device=DEVICE)
    step(ones)
    with pytest.raises(refrain.LaunchError, match=line_of(step, "sqrt")) as caught:
        step(-ones)
        refrain.sync()
    assert "sqrt" in str(caught.value).lower()
    step(ones)
    assert total.tolist() == [2, 2, 2]
    with pytest.raises(refrain.LaunchError, match="NaN"):
        refrain.require_finite(ones / 0)


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object
    second: object


@dataclasses.dataclass(slots=True)
class Slotted:
    first: object
    second: object


class Own:
    def __init__(self, first, second):
        self.first, self.second = first, second


@pytest.mark.parametrize(
    "kind", [Pair, Frozen, Slotted, Own, lambda first, second: types.SimpleNamespace(first=first, second=second)]
)
@beside_plain(2)
def test_tensors_go_in_and_out_inside_containers(capture, kind):
    @capture
    def step(pair, *, extra):
        return kind(pair.first["x"][0] * pair.second + extra[0], {"sum": [pair.second.sum()], "name": "fixed"})

    results = [step(kind({"x": [randn(3)]}, randn(3)), extra=(randn(3),)) for _ in range(5)]
    assert all(type(result) is type(kind(0, 0)) and result.second["name"] == "fixed" for result in results)
    return [(result.first, result.second["sum"]) for result in results]


@beside_plain(6)
def test_each_shape_type_and_layout_has_a_graph(capture):
    step = capture(lambda x: (x.to(DEVICE) * 2, x.shape[0]))
    kinds = [
        lambda: randn(2, 3),
        lambda: randn(3, 2).T,
        lambda: randn(2, 6)[:, ::2],
        lambda: randn(3).expand(2, 3),
        lambda: randn(0, 3),
        lambda: torch.randn(2, 3).double(),
    ]
    return [step(make()) for _ in range(3) for make in kinds]


@beside_plain(1)
def test_a_host_argument_may_be_overwritten_after_the_call(capture):
    step = capture(lambda x: x.to(DEVICE).cumsum(0))
    reused = torch.empty(100)
    return [step(reused.normal_()) for _ in range(20)]


@beside_plain(2)
def test_the_function_may_change_a_container_that_it_is_given(capture):
    @capture
    def step(inputs):
        inputs["sum"] = inputs.pop("x") + inputs["y"]

    given = [{"x": randn(2), "y": randn(2)} for _ in range(4)]
    for each in given:
        step(each)
    return given


@beside_plain(2)
def test_names_in_a_batch_that_the_function_does_not_read_cost_no_recording(capture):
    step = capture(lambda inputs: (inputs["x"] * len(inputs["files"]), inputs["files"]))
    results = [step({"x": randn(2), "files": [f"{number}.png", "b.png"]}) for number in range(12)]
    assert [files[0] for _, files in results] == [f"{number}.png" for number in range(12)]
    return [x for x, _ in results]


@beside_plain(4)
def test_names_that_the_function_reads_are_part_of_the_key(capture):
    step = capture(lambda x, names: x * sum(len(name) for name in names))
    return [step(randn(2), names) for names in (["a"], ["bb"], ["a"], ["ccc"], ["bb"])]


FORMULAS = {
    "arithmetic": lambda x, a: x * (1 - a) ** 2 / (a + 3) + -a % 0.7 + a // 0.3,
    "alpha": lambda x, a: x.add(x, alpha=a).addcmul(x, x, value=a).lerp(x, a).clamp(-a, a),
    "math": lambda x, a: x * math.exp(-a) + math.sqrt(a) + math.log(a, 2) + math.floor(a * 3) + abs(round(a, 1)),
    "numpy": lambda x, a: x * numpy.exp(-a) + numpy.float64(2) * a + numpy.minimum(a, 0.5) + numpy.clip(a, 0.3, 0.9),
    "builtins": lambda x, a: x * max(a, 0.5) + min(1, a) + float(a) + int(a * 4) + sum([a, a]),
    "tensors": lambda x, a: x + torch.tensor([a, 1, a], device=DEVICE) + torch.full_like(x, a) + x.new_tensor(a),
    "masks": lambda x, a: torch.where(x > a, a, x).masked_fill(x < -a, a),
    "distribution": lambda x, a: torch.distributions.Normal(x, a).log_prob(x * 2),
    "factor": lambda x, a: x.add(x, alpha=torch.tensor(a)).addcmul(x, x, value=x.sum()),
    "exact_type": lambda x, a: x * float(a > 0) * (a if type(a) is float else 7),
    "reflected": lambda x, a: a / (x.abs() + 1) + a**x + (a - x),
}


@pytest.mark.parametrize("name", FORMULAS)
@beside_plain(1)
def test_a_float_is_live(capture, name):
    step = capture(FORMULAS[name])
    return [step(randn(3), a) for a in (0.2, 0.41, 0.77, 1.3)]


INTEGER_FORMULAS = {
    "arithmetic": lambda x, n: (x * n + n // 2 - n % 3, n / 4, 2**n, n**2, divmod(7, n)),
    "bits": lambda x, n: (x * (n & 1), n | 8, n ^ 5, n << 2, n >> 1, ~n),
    "index": lambda x, n: x[n] + x[n : n + 2].sum() + x[x.argmax()] + x[(i := x[:4].argmin()) : i + 2].sum(),
    "tensors": lambda x, n: (torch.full((2,), n, device=DEVICE), torch.tensor(n), torch.arange(8, device=DEVICE) < n),
}


@pytest.mark.parametrize("name", INTEGER_FORMULAS)
@beside_plain(2)
def test_an_int_that_changes_is_live(capture, name):
    step = capture(INTEGER_FORMULAS[name])
    return [step(randn(8), n) for n in range(1, 7)]


@beside_plain(2)
def test_a_list_of_ints_is_live_as_a_whole(capture):
    step = capture(lambda x, rows: x[torch.tensor(rows, device=DEVICE)])
    return [step(randn(4), rows) for rows in ([0, 0, 0], [1, 0, 0], [1, 2, 0], [1, 2, 3])]


@beside_plain(5)
def test_an_int_does_not_wrap_around(capture):
    step = capture(lambda x, n: x * (n * n * n % 1000))
    return [step(randn(2), n) for n in (3, 4, 5, 12345678, 6, 2**70 + 1)]


@beside_plain(4)
def test_an_int_that_decides_a_shape_has_a_graph_for_each_value(capture):
    step = capture(lambda x, n: x[:n].repeat(n) + sum(range(n)))
    return [step(randn(4), n) for n in (1, 2, 3, 1, 2, 3, 3)]


@beside_plain(6)
def test_other_values_are_part_of_the_key(capture):
    step = capture(lambda x, how: x * len(repr(how)))
    return [step(randn(2), how) for how in ("a", "bcd", None, True, torch.half, slice(1, 2)) * 2]


@beside_plain(3)
def test_code_that_needs_plain_numbers_gets_them(capture):
    step = capture(lambda x, a: x * len(json.dumps(a)))
    return [step(randn(2), a) for a in (0.5, 0.125, 0.5, 0.125, 0.5)]


@beside_plain(3)
def test_an_int_that_pytorch_needs_plain_leaves_the_floats_live(capture):
    step = capture(lambda x, shift, a: x.roll(shift) * a)
    return [step(randn(4), number % 2, number / 2) for number in range(8)]


def test_a_division_by_a_live_zero_raises():
    step = refrain.capture(lambda x, count: x * (1 / count))
    step(randn(1), 2.0)
    with pytest.raises(ZeroDivisionError):
        step(randn(1), 0.0)


@pytest.mark.parametrize("kind", [numpy.float32, numpy.float64, numpy.int64, numpy.uint8])
@beside_plain(2)
def test_a_numpy_scalar_is_a_live_number(capture, kind):
    step = capture(lambda x, a: (x * a + a.item(), torch.tensor(a)))
    return [step(randn(2), kind(a)) for a in range(5)]


CONVERSIONS = {
    "from_numpy": torch.from_numpy,
    "tensor": lambda array: torch.tensor(array),
    "as_tensor": lambda array: torch.as_tensor(array, dtype=torch.float32, device=DEVICE),
    "FloatTensor": lambda array: torch.FloatTensor(array),
    "type": lambda array: torch.from_numpy(array).type(torch.FloatTensor),
    "prepared": lambda array: torch.tensor((array[1:, None] / 255 - 1).astype("float32").reshape(len(array) - 1, -1).T),
    "index": lambda array: torch.arange(200.0)[array.astype(int)],
}


@pytest.mark.parametrize("name", CONVERSIONS)
@beside_plain(1)
def test_a_numpy_array_is_an_input(capture, name):
    convert = CONVERSIONS[name]
    step = capture(lambda arrays: convert(arrays["x"]).to(DEVICE) * 2)
    return [step({"x": numpy.random.randint(200, size=(3, 2)).astype(numpy.uint8)}) for _ in range(4)]


@beside_plain(4)
def test_numpy_may_compute_on_an_argument_and_write_to_it(capture):
    @capture
    def step(array):
        array += 1
        return torch.Tensor(numpy.sort(array)).to(DEVICE) * float(array.max())

    arrays = [numpy.random.rand(3) for _ in range(4)]
    return [step(array) for array in arrays], arrays


@beside_plain(3)
def test_the_old_constructor_takes_an_array_too(capture):
    step = capture(lambda array: torch.Tensor(array).to(DEVICE) * 2)
    return [step(numpy.random.rand(30, 3)) for _ in range(3)]


@beside_plain(1)
def test_a_result_may_be_a_numpy_array(capture):
    model = mlp()
    step = capture(lambda x: (model(x).detach().cpu().numpy()[0], numpy.zeros(2)))
    results = [step(randn(2, 4)) for _ in range(4)]
    assert all(type(array) is numpy.ndarray and array.flags.writeable for pair in results for array in pair)
    results[1][1][0] = 1
    return results


def test_an_argument_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(refrain.CaptureError, match="contains itself"):
        doubled(loop)


@beside_plain(2)
def test_every_number_of_a_param_group_is_live(capture):
    model = mlp()
    optimizer = optim.AdamW(model.parameters())
    step = capture(training(model, optimizer))
    for number, each in enumerate(batches(), 1):
        optimizer.param_groups[0].update(
            lr=0.1 / number, betas=(0.9 / number, 1 - 0.1 / number), eps=0.01 * number, weight_decay=0.1 * number
        )
        step(*each)
    return state(model, optimizer)


def test_the_state_stays_the_users_own_tensors():
    model = mlp(nn.BatchNorm1d(8))
    optimizer = optim.Adam(model.parameters())
    step = refrain.capture(training(model, optimizer))
    step(*batch())

    def tensors():
        return [*model.parameters(), *model.buffers(), *optimizer.state[model[0].weight].values()]

    before = [(each, each.data_ptr(), each.clone()) for each in tensors()]
    step(*batch())
    step(*batch())
    for now, (tensor, address, values) in zip(tensors(), before, strict=True):
        assert now is tensor and now.data_ptr() == address
        assert now is model[0].bias or not torch.equal(now, values)


@beside_plain()
def test_gradients_accumulate_over_calls_functions_and_plain_code(capture):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)
    first = capture(lambda x: model(x).sum().backward())
    second = capture(lambda x: model[0](x).square().sum().backward())
    update = capture(lambda: optimizer.step() or optimizer.zero_grad())
    seen = []
    for _ in range(3):
        for step in (second, first, first, lambda x: model(x).mean().backward(), second):
            step(randn(2, 4))
            seen.append(state(model))
        update()
        assert all(each.grad is None for each in model.parameters())
    return seen


@beside_plain()
def test_a_gradient_that_the_user_keeps_is_not_overwritten(capture):
    model = mlp()
    step = capture(training(model, optim.SGD(model.parameters(), 0.1)))
    kept = []
    for each in batches():
        step(*each)
        kept += model[0].weight.grad, model[2].weight.grad[0]
    return kept


@beside_plain(1)
def test_results_are_new_tensors_and_plain_numbers(capture):
    total = torch.zeros(2, device=DEVICE)

    @capture
    def step(x):
        total.add_(x)
        return total.clone(), total.sum().item(), x.argmax().item(), total.tolist(), x.cpu()

    results = [step(randn(2)) for _ in range(12)]
    assert [type(each) for each in results[-1]] == [torch.Tensor, float, int, list, torch.Tensor]
    return results


@beside_plain(3)
def test_a_result_that_python_made_is_new_in_each_call(capture):
    step = capture(lambda x: (x + 1, {1, 2}, (number for number in range(3))))
    results = [step(randn(2)) for _ in range(3)]
    return [(x, numbers.pop(), list(generator)) for x, numbers, generator in results]


def test_a_result_may_contain_itself():
    @refrain.capture
    def step(x):
        node = Own(x * 2, None)
        node.second = node
        return node

    for x in (randn(2), randn(2)):
        assert_identical(step(x).second.second.first, x * 2)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="streams need a GPU")
def test_results_are_ordered_on_the_current_stream():
    step = refrain.capture(lambda x: x + 1)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            x = torch.zeros(1 << 20, device=DEVICE)
            torch.cuda._sleep(10_000_000)
            assert (step(x.add_(2)) * 2).eq(6).all()


def test_random_ops_follow_the_seed_and_the_state():
    own = torch.Generator(DEVICE)
    step = refrain.capture(
        lambda x: torch.stack(
            [functional.dropout(x), torch.rand_like(x), torch.randn(64, generator=own, device=DEVICE)]
        )
    )

    def draws(seed):
        torch.manual_seed(seed)
        own.manual_seed(seed)
        return torch.stack([step(torch.ones(64, device=DEVICE)) for _ in range(3)])

    first = draws(1)
    assert_identical(draws(1), first)
    assert (draws(2) != first).any(2).all() and (first[0] != first[1]).any(1).all()
    with torch.random.fork_rng([0] if DEVICE.type == "cuda" else []):
        forked = step(first[0, 1])[:2]
    assert_identical(step(first[0, 1])[:2], forked)
    assert recordings(step) == 1


@beside_plain(2, rtol=2**-6, atol=2**-6)
def test_autocast_around_the_call_is_seen(capture):
    model = mlp().requires_grad_(False)
    step = capture(model)
    results = []
    for enabled in (False, True, False, True):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=enabled):
            results.append(step(randn(2, 4)))
    return results


@beside_plain(1)
def test_an_op_that_refrain_lacks_runs_as_pytorchs_kernel(capture, tmp_path):
    weight = randn(8).requires_grad_()
    step = capture(lambda x: torch.fft.rfft(x * weight).abs().sum().backward() or weight.grad.clone())
    weight.grad = torch.zeros_like(weight)
    results = [step(randn(8)) for _ in range(3)]
    if isinstance(step, refrain.Step):
        step.dump(tmp_path / "plan.txt")
        assert "PyTorch's aten._fft_r2c" in (tmp_path / "plan.txt").read_text()
    return results


def test_one_error_lists_all_ops_that_cannot_be_captured():
    def step(x):
        found = x.nonzero()
        return found, x.unique()

    with pytest.raises(refrain.CaptureError) as caught:
        refrain.capture(step)(randn(4))
    assert caught.match(line_of(step, "nonzero") + ": aten.nonzero") and caught.match(line_of(step, "unique"))
