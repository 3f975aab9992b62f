"""The pretend device catches a planted breach of each of its rules, and lets right code pass."""

import pytest
import torch

from tests.support.pretend import Breach, pretend_gpu

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.pretend


@triton.jit
def _add(values, amount):
    at = values + tl.arange(0, 4)
    tl.store(at, tl.load(at) + amount + tl.load(at).sum() * 0)


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def gpu(request):
    with pretend_gpu(memory=2**20) as device, request.param():
        yield device


def captured(run, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        run()
    return graph


def test_tensors_say_where_they_are(gpu):
    x = torch.arange(4, device="cuda")
    on_device = [x, x[1:], x.float() * 2, x.new_zeros(2), torch.ones(2).to(x), torch.tensor([1], device=x.device)]
    with torch.device("cuda"):
        on_device.append(torch.zeros(2))
    assert all(each.is_cuda and each.device == torch.device("cuda:0") for each in on_device)
    assert not any(each.is_cuda for each in (x.cpu(), torch.ones(2), torch.empty_like(x, device="cpu")))
    assert torch.ones(2, pin_memory=True).is_pinned()
    assert not torch.ones(2).is_pinned()


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, host: x + host,
        lambda x, host: torch.cat([x, host]),
        lambda x, host: x.index_select(0, host),
        lambda x, host: host[x],
        lambda x, host: x.numpy(),
        lambda x, host: _add[(1,)](host, 1),
    ],
)
def test_host_and_device_tensors_do_not_mix(gpu, mix):
    x = torch.arange(4, device="cuda")
    with pytest.raises(Breach, match=r"mixes host and device|numpy"), gpu.watch():
        mix(x, torch.arange(4))


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 1],
        lambda x: x[[0, 2]],
        lambda x: x.repeat_interleave(x),
        lambda x: torch.tensor([1], device="cuda"),
        lambda x: x.copy_(torch.arange(4), non_blocking=True),
        lambda x: x.copy_(torch.arange(4).pin_memory()),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
    ],
)
def test_the_host_does_not_wait(gpu, wait):
    x = torch.arange(4, device="cuda")
    with pytest.raises(Breach, match="the host waits"), gpu.watch():
        wait(x)


def test_a_wait_on_an_earlier_event_is_allowed_and_all_work_is_counted(gpu):
    with gpu.watch() as work:
        x = torch.arange(4.0).pin_memory().to("cuda", non_blocking=True)
        _add[(1,)](x, 1)
        result = x.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event()
        x.view(2, 2).mul_(torch.tensor(2))
        assert result.isnan().all()
        copied.synchronize()
    assert result.tolist() == [1, 2, 3, 4]
    assert work.kinds() == ["up", "launch", "down", "launch", "event"]


def test_a_replay_sees_new_values_but_not_new_arguments(gpu):
    x, out, amounts = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda"), [1]

    def run():
        doubled = x * 2 * amounts[0]
        _add[(1,)](doubled, amounts[0])
        out.add_(doubled)

    graph = captured(run)
    assert out.tolist() == [0] * 4
    x.fill_(10)
    amounts[0] = 5
    with gpu.watch() as work:
        graph.replay()
    assert out.tolist() == [21] * 4
    assert work.kinds() == ["graph"]


def test_a_replay_keeps_no_tensor_alive(gpu):
    buffers = [torch.zeros(4, device="cuda")]
    graph = captured(lambda: buffers[0].add_(1))
    buffers[0] = torch.zeros(4, device="cuda")
    with pytest.raises(Breach, match="freed after the capture"), gpu.watch():
        graph.replay()


def test_a_graph_does_not_outlive_another_of_its_stream(gpu):
    x = torch.ones(4, 4, device="cuda")
    graph = captured(lambda: x @ x)
    captured(lambda: x + 1, graph.pool())
    with pytest.raises(Breach, match="freed with another graph"), gpu.watch():
        graph.replay()


def test_a_capture_cannot_wait(gpu):
    x = torch.zeros(4, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"):
        captured(lambda: x.sum().item())
    with pytest.raises(Breach, match="a capture waits"):
        gpu.raise_breaches()


def test_a_replay_may_overwrite_the_results_of_a_later_graph_in_its_pool(gpu):
    x, results = torch.ones(4, device="cuda"), []
    first = captured(lambda: x.copy_(x * 1))
    second = captured(lambda: results.append(x * 2), first.pool())
    second.replay()
    assert results[0].tolist() == [2] * 4
    first.replay()
    assert results[0].isnan().all()


def test_a_pinned_buffer_is_not_written_before_its_copy_is_done(gpu):
    pinned, x = torch.zeros(4, pin_memory=True), torch.zeros(4, device="cuda")
    x.copy_(pinned, non_blocking=True)
    torch.cuda.synchronize()
    pinned.numpy()[:] = 1
    x.copy_(pinned, non_blocking=True)
    gpu.raise_breaches()
    pinned.numpy()[:] = 2
    torch.cuda.synchronize()
    with pytest.raises(Breach, match="pinned buffer is written again"):
        gpu.raise_breaches()


def test_memory_is_counted_and_runs_out(gpu):
    x = torch.zeros(1024, device="cuda")
    (x + 1).sum()
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4096, 2 * 4096 + 512)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**18, device="cuda")
