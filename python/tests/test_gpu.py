"""What only a GPU has: launches in flight, uploads, and Triton's kernels."""

import pytest
import torch
from support import DEVICE, recordings, run_both

import refrain
from refrain._engines import engine_for

pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="these need a GPU")


def keep_busy():
    torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [8, 100_000])
def test_a_host_batch_may_be_overwritten_as_soon_as_the_call_returns(pinned, size):
    step = refrain.capture(lambda x, factor: (x.cuda() * factor).mean())
    batch = torch.zeros(size, pin_memory=pinned)
    step(batch, 0.0)
    keep_busy()
    results = [step(batch.fill_(number), float(number)) for number in range(12)]
    assert [result.item() for result in results] == pytest.approx([number**2 for number in range(12)])


def test_device_batches_of_any_alignment_and_many_results():
    def loop(decorator):
        step = decorator(lambda *parts: [part[:count].cumsum(0) for part in parts for count in range(1, 40, 2)])
        data = [torch.randint(100, (70_000,), device=DEVICE).to(dtype) for dtype in (torch.uint8, torch.float32)]
        return [step(*(each[start : start + 60_001] for each in data)) for start in range(5)]

    run_both(loop)


def test_launches_in_flight_share_one_copy_of_their_device_batches():
    step = refrain.capture(lambda x, factor: x * factor)
    batches = [torch.full((1 << 22,), float(number), device=DEVICE) for number in range(12)]
    _, before = engine_for(batches[0].device).counters()
    step(batches[0], 0.0)
    step(batches[0], 1.0)
    keep_busy()
    results = [step(batch, float(number)) for number, batch in enumerate(batches)]
    assert all((result == number**2).all() for number, result in enumerate(results))
    # Each recording holds one batch and one result.
    assert engine_for(batches[0].device).counters()[1] - before < 3 * recordings(step) * batches[0].nbytes


def test_a_large_argument_is_written_in_place_and_a_large_result_is_whole():
    def loop(decorator):
        step = decorator(lambda x: x.mul_(2) + 1)
        batches = [torch.randn(3_000_001, device=DEVICE)[start:][:3_000_000] for start in (0, 1, 0)]
        return [step(x) for x in batches], batches

    run_both(loop)


def test_a_call_that_meets_an_earlier_failure_leaves_its_scheduler_alone():
    model = torch.nn.Linear(4, 3).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @refrain.capture
    def step(label):
        torch.nn.functional.cross_entropy(model(torch.ones(1, 4, device=DEVICE)), label).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    for _ in range(3):
        step(torch.tensor([0], device=DEVICE))
    step(torch.tensor([7], device=DEVICE))
    torch.cuda.synchronize()
    with pytest.raises(refrain.LaunchError):
        step(torch.tensor([0], device=DEVICE))
    assert optimizer.param_groups[0]["lr"] == 0.125


def test_a_triton_kernel_is_a_node(tmp_path):
    triton = pytest.importorskip("triton")
    from triton_samples import scale_and_shift

    def loop(decorator):
        @decorator
        def step(x):
            result = torch.empty_like(x)
            scale_and_shift[(triton.cdiv(x.numel(), 128),)](x.sin(), result, x.numel(), BLOCK=128)
            return result.cos()

        results = [step(torch.randn(1000, device=DEVICE)) for _ in range(3)]
        if decorator is refrain.capture:
            step.dump(tmp_path / "plan.txt")
            assert recordings(step) == 1
        return results

    run_both(loop)
    assert "Triton kernel scale_and_shift" in (tmp_path / "plan.txt").read_text()


def test_a_kernel_that_breaks_its_capture_is_refused_and_does_no_harm():
    @torch.library.custom_op("refrain_tests::waits", mutates_args=())
    def waits(x: torch.Tensor) -> torch.Tensor:
        torch.cuda.current_stream().query()
        return x + 1

    waits.register_fake(torch.empty_like)
    with pytest.raises(refrain.CaptureError, match="cannot run inside a CUDA graph"):
        refrain.capture(lambda x: waits(x))(torch.ones(3, device=DEVICE))
    x = torch.randn(8, device=DEVICE)
    torch.cuda.empty_cache()
    torch.testing.assert_close(refrain.capture(lambda x: torch.fft.rfft(x).abs())(x), torch.fft.rfft(x).abs())
