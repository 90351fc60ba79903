"""`ringfeed.DataLoader` with torch's datasets and tensors, on the CPU and on a GPU."""

import copy
import pickle

import numpy as np
import pytest

import ringfeed
from support import assert_same

torch = pytest.importorskip("torch")

from dropin_support import Record  # noqa: E402
from torch.nn.utils.rnn import pack_sequence  # noqa: E402
from torch.utils.data import TensorDataset, default_collate  # noqa: E402

import ringfeed.torch  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ROWS = torch.arange(40.0).view(10, 4).bfloat16()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate_fn", [None, default_collate])
@pytest.mark.parametrize("dataset", [TensorDataset(ROWS), [(row,) for row in ROWS]])
def test_bfloat16_arrives_as_it_is(dataset, collate_fn, workers):
    options = {"framework": "torch", "num_workers": workers, "collate_fn": collate_fn}
    rows = torch.cat([batch for (batch,) in ringfeed.DataLoader(dataset, 4, **options)])
    assert rows.dtype == torch.bfloat16
    assert torch.equal(rows, ROWS)


def awkward_batch(_):
    packed = pack_sequence([torch.ones(2), torch.ones(1)])
    return Record(
        np.arange(3)[::-1], {"packed": packed, "big-endian": np.arange(2, dtype=">i4"), "text": "a"}
    )


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", [None, "meta", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.framework_descriptors
def test_everything_in_a_collated_batch_reaches_the_device(device, workers):
    options = {"framework": "torch", "device": device, "num_workers": workers}
    [batch] = ringfeed.DataLoader(range(1), collate_fn=awkward_batch, **options)
    tensors = batch.rows, batch.note["packed"].data, batch.note["big-endian"]
    assert {tensor.device.type for tensor in tensors} == {device or "cpu"}
    assert (batch.note["packed"].batch_sizes.tolist(), batch.note["text"]) == ([2, 1], "a")
    if device != "meta":
        assert [tensor.tolist() for tensor in tensors] == [[2, 1, 0], [1, 1, 1], [0, 1]]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("where", ["in process", "embedded", "daemon"])
def test_a_copy_of_a_loader_gives_its_next_pass_and_outlives_it(duplicate, where, serve, tmp_path):
    if where == "daemon":
        (tmp_path / "nine.py").write_text("def make():\n    return range(9)")
        loader = serve("x=nine:make", cwd=tmp_path).connect("x", 2, shuffle=True, seed=1)
    else:
        loader = ringfeed.DataLoader(
            TensorDataset(torch.arange(9)), 2, shuffle=True, num_workers=int(where == "embedded")
        )
    list(loader)
    with duplicate(loader) as other:
        second_epoch = list(loader)
        loader.close()
        assert_same(list(other), second_epoch)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu_says_so():
    with pytest.raises(RuntimeError, match="needs a GPU"):
        ringfeed.DataLoader(range(4), framework="torch", device="cuda").peek()


@needs_gpu
@pytest.mark.framework_descriptors
@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"num_workers": 0}])
def test_gpu_batches_are_right_behind_a_busy_stream(options):
    rows = torch.arange(512).repeat_interleave(2**15).view(512, -1)
    busywork, sums = torch.ones(4096, 4096, device="cuda"), []
    for (batch,) in ringfeed.DataLoader(TensorDataset(rows), 4, framework="torch", device="cuda", **options):
        busywork @ busywork  # So that the batch is dropped before the GPU has read it.
        sums.append(batch.sum(1))
    assert torch.equal(torch.cat(sums).cpu(), rows.sum(1))


@needs_gpu
@pytest.mark.framework_descriptors
def test_the_drop_in_pins():
    batches = list(ringfeed.torch.DataLoader(TensorDataset(ROWS), 2, num_workers=2, pin_memory=True))
    assert all(batch.is_pinned() for (batch,) in batches)
    assert torch.equal(torch.cat([batch for (batch,) in batches]), ROWS)
