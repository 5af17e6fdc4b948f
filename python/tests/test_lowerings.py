"""Ops that PyTorch's samples leave out: sparse and complex tensors, small integers, and the kernels of a GPU."""

import pytest
import torch
from support import DEVICE, recordings, run_both
from torch import nn
from torch.nn import functional

import refrain

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def with_gradients(function):
    def run(*inputs):
        results = function(*inputs)
        results = results if isinstance(results, tuple | list) else [results]
        wanted = [x for x in inputs if x.requires_grad]
        loss = sum((x.float() + number).sin().sum() for number, x in enumerate(results))
        return [x.detach() for x in results], torch.autograd.grad(loss, wanted) if wanted else ()

    return run


@pytest.fixture
def is_lowered_like(tmp_path):
    """Compares a function and its gradients with `expected`, or with itself. No kernel of PyTorch's may run."""

    def check(function, *inputs, expected=None):
        step = refrain.capture(with_gradients(function))
        torch.testing.assert_close(step(*inputs), with_gradients(expected or function)(*inputs), rtol=1e-4, atol=1e-5)
        step.dump(tmp_path / "plan.txt")
        assert "PyTorch's" not in (tmp_path / "plan.txt").read_text()

    torch.manual_seed(0)
    return check


def adjacency():
    return randn(6, 5) * (randn(6, 5) > 0.3)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
@pytest.mark.parametrize(
    "product",
    [
        torch.sparse.mm,
        torch.spmm,
        torch.matmul,
        lambda a, x: x.t() @ a.t(),
        lambda a, x: torch.sparse.addmm(x[:1], a, x, beta=2, alpha=3),
        lambda a, x: a.to_dense() @ x,
        lambda a, x: a.double() @ x.double(),
    ],
)
def test_products_with_a_sparse_matrix(is_lowered_like, layout, product):
    dense = adjacency()
    sparse = dense.to_sparse(layout=layout)
    coo = dense.to_sparse()
    is_lowered_like(lambda x: product(sparse, x), randn(5, 3, requires_grad=True), expected=lambda x: product(coo, x))


def test_a_sparse_matrix_may_be_built_in_the_step(is_lowered_like):
    edges = torch.tensor([[0, 2, 2, 1], [1, 0, 0, 2]], device=DEVICE)
    is_lowered_like(
        lambda edges, weights, x: torch.sparse.mm(torch.sparse_coo_tensor(edges, weights, (3, 3)), x),
        *(edges, randn(4), randn(3, 2, requires_grad=True)),
    )


def test_changes_to_a_sparse_matrix_are_seen():
    def loop(decorator):
        matrix = adjacency().to_sparse()
        step = decorator(lambda matrix, x: matrix @ x)
        results = [step(matrix, randn(5, 2)) for _ in range(3)]
        assert decorator is not refrain.capture or recordings(step) == 1
        matrix.values().mul_(2)
        results.append(step(matrix, randn(5, 2)))
        matrix.add_(adjacency().to_sparse())
        return [*results, step(matrix, randn(5, 2)), step(adjacency().to_sparse(), randn(5, 2))]

    run_both(loop)


@pytest.mark.parametrize(
    "use",
    [lambda a: a * 2, lambda a: a @ a.t(), lambda a: a.t(), lambda a: a.to_dense().to_sparse().values()],
)
def test_other_uses_of_a_sparse_tensor_are_refused(use):
    with pytest.raises(refrain.CaptureError, match="layout torch.sparse_coo"):
        refrain.capture(use)(adjacency().to_sparse())


def test_a_sparse_gradient_is_refused():
    table = nn.Embedding(5, 3, sparse=True, device=DEVICE)
    with pytest.raises(refrain.CaptureError, match="sparse"):
        refrain.capture(lambda rows: table(rows).sum().backward())(torch.tensor([1, 2], device=DEVICE))
    assert table.weight.grad is None


def test_rotary_embeddings_by_complex_products(is_lowered_like):
    def rotated(x, angles):
        turns = torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)

    is_lowered_like(rotated, randn(2, 5, 8, requires_grad=True), randn(5, 4))


def test_quantized_weights(is_lowered_like):
    def linear(x, packed, offsets):
        nibbles = torch.cat([packed & 15, packed >> 4], 1)
        return x @ (nibbles - offsets).float().t()

    packed = torch.randint(-128, 128, (6, 4), dtype=torch.int8, device=DEVICE)
    offsets = torch.randint(-300, 300, (6, 1), dtype=torch.int16, device=DEVICE)
    is_lowered_like(linear, randn(3, 8, requires_grad=True), packed, offsets)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=str)
def test_small_integers_wrap_in_place_and_become_numbers(dtype):
    def loop(decorator):
        state = torch.tensor([100, -100, 3], dtype=dtype, device=DEVICE)
        step = decorator(lambda: (state[1:].mul_(-77).min().item(), 1 if state[1] < 0 else 0))
        return [step() for _ in range(5)], state

    run_both(loop)


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(is_lowered_like, dim):
    lengths = randn(*(4 if axis == dim else 1 for axis in range(3)), requires_grad=True)
    is_lowered_like(lambda v, g: torch._weight_norm(v, g, dim), randn(4, 3, 4, requires_grad=True), lengths)


def test_fold(is_lowered_like):
    is_lowered_like(
        lambda x: functional.fold(x, (5, 6), (2, 3), (2, 1), 1, (1, 2)), randn(2, 12, 15, requires_grad=True)
    )


def test_ctc_takes_new_lengths_in_each_call():
    def loop(decorator):
        @decorator
        @with_gradients
        def step(logits, *others):
            return functional.ctc_loss(logits.log_softmax(2), *others, reduction="none", zero_infinity=True)

        results = []
        for frames, lengths in (([7, 5, 2], [3, 0, 3]), ([6, 7, 7], [1, 3, 2])):
            others = [
                torch.tensor(each, device=DEVICE) for each in ([[1, 1, 2], [3, 2, 3], [2, 2, 2]], frames, lengths)
            ]
            results.append(step(randn(7, 3, 4, requires_grad=True), *others))
        assert decorator is not refrain.capture or recordings(step) == 1
        return results

    run_both(loop, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("cell", "gates"), [("lstm", 4), ("gru", 3)])
def test_the_fused_cells_of_a_gpu(is_lowered_like, cell, gates, has_bias):
    def fused(x, hidden, memory, w_ih, w_hh, *biases):
        if cell == "lstm":
            return aten._thnn_fused_lstm_cell(x @ w_ih.t(), hidden @ w_hh.t(), memory, *biases)[:2]
        return aten._thnn_fused_gru_cell(x @ w_ih.t(), hidden @ w_hh.t(), hidden, *biases)[0] + memory

    def expected(x, hidden, memory, *weights):
        if cell == "lstm":
            return torch.lstm_cell(x, (hidden, memory), *weights)
        return torch.gru_cell(x, hidden, *weights) + memory

    shapes = [(2, 3)] * 3 + [(3 * gates, 3)] * 2 + [(3 * gates,)] * 2 * has_bias
    is_lowered_like(fused, *(randn(*shape, requires_grad=True) for shape in shapes), expected=expected)


def test_the_other_forms_that_a_gpu_calls(is_lowered_like):
    def on_a_gpu(x, weight):
        results = [aten._softmax(x.half(), 1, True), aten._log_softmax(x.half(), 1, True)]
        results += [aten.native_dropout(x, 0.0, True)[0]]
        return [*results, aten.cudnn_batch_norm(x, weight, weight, None, None, True, 0.1, 1e-5)[0]]

    def expected(x, weight):
        results = [x.half().float().softmax(1), x.half().float().log_softmax(1)]
        results += [x]
        return [*results, functional.batch_norm(x, None, None, weight, weight, training=True)]

    is_lowered_like(on_a_gpu, randn(5, 4), randn(4, requires_grad=True), expected=expected)


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_the_fused_rms_norm_of_a_gpu(is_lowered_like, shape):
    # Without autograd, the op reaches a recording whole on the CPU too.
    @torch.inference_mode()
    def fused(x, weight, gradient):
        result, scale = aten._fused_rms_norm(x, shape, weight, 1e-5)
        return result, *aten._fused_rms_norm_backward(gradient, x, shape, scale, weight, [True, True])

    def expected(x, weight, gradient):
        result, backward = torch.func.vjp(lambda x, weight: functional.rms_norm(x, shape, weight, 1e-5), x, weight)
        return result, *backward(gradient)

    is_lowered_like(fused, randn(2, 3, 4), randn(*shape), randn(2, 3, 4), expected=expected)


def test_a_direct_call_of_a_fused_optimizer():
    def loop(decorator):
        weight, mean, square, count = randn(5), randn(5), randn(5).abs(), torch.zeros((), device=DEVICE)
        settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}

        @decorator
        def step(gradient):
            lists = [weight], [gradient], [mean], [square], [], [count.add_(1)]
            torch._fused_adamw_(*lists, **settings, amsgrad=False, maximize=False)

        for _ in range(3):
            step(randn(5))
        return weight, mean, square

    run_both(loop)


def test_masked_select_may_feed_a_mean(is_lowered_like):
    is_lowered_like(lambda x: x.masked_select(x[0] > 0).mean(), randn(4, 9, requires_grad=True))
