"""Views of arrays, tensors and tables are serialized without the rest of their storage."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import runtime as ray
from runtime.objects.serialization import pack, unpack

torch = pytest.importorskip("torch")


MB = 1 << 20


def round_trip(value):
    packed = pack(value, "The value").value
    return unpack(packed), packed.size


MATRIX = torch.arange(1000 * 1000, dtype=torch.float32).reshape(1000, 1000)


@pytest.mark.parametrize(
    "tensor",
    [
        MATRIX[3],
        MATRIX[:, 5],
        MATRIX[10:30:2, ::100].t(),
        MATRIX.t(),
        MATRIX.to(torch.bfloat16)[:50],
        MATRIX.clone().requires_grad_()[7],
        MATRIX[5, 5],
        MATRIX[:0],
        MATRIX[1:2, :3].expand(4, 3),
        MATRIX[:9] > 5,
        torch.tensor([1 + 2j]).conj(),
        torch.nn.Parameter(MATRIX[2]),
    ],
    ids=range(12),
)
def test_tensor_view_is_serialized_without_its_base(tensor):
    copy, size = round_trip(tensor)
    assert torch.equal(copy, tensor)
    assert (type(copy), copy.dtype, copy.requires_grad) == (type(tensor), tensor.dtype, tensor.requires_grad)
    assert size < tensor.numel() * tensor.element_size() + 1000


@pytest.mark.parametrize("width", [4, 400])
def test_tied_weights_stay_tied_and_trainable(width):
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Linear(width, width))
    model[1].weight = model[0].weight
    (copy, state, flipped), _ = round_trip((model, model.state_dict(), model[0].weight.data.t()))
    assert copy[0].weight is copy[1].weight
    copy(torch.ones(width)).sum().backward()
    torch.optim.SGD(copy.parameters(), lr=1).step()
    assert not torch.equal(copy[0].weight, model[0].weight)
    assert torch.equal(state["1.weight"], copy[0].weight)
    assert torch.equal(flipped.t(), copy[0].weight)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_tensor_is_loaded_on_the_receivers_device(start_runtime):
    start_runtime()
    ref = ray.remote(lambda: torch.ones(1000, 100, device="cuda")[3]).options(num_gpus=1).remote()
    describe_tensor = ray.remote(lambda row: (row.device.type, row.sum().item()))
    assert ray.get([describe_tensor.remote(ref), describe_tensor.options(num_gpus=1).remote(ref)]) == [
        ("cpu", 100),
        ("cuda", 100),
    ]


def test_array_frame_and_table_views_are_serialized_without_their_base():
    array = np.arange(MB, dtype=float).reshape(1024, 1024)
    frame = pd.DataFrame(array[:, :3]).assign(text=[f"row {i}" * 20 for i in range(1024)])
    table = pa.table({"x": array.ravel()})
    for view, is_equal in [
        (array[:, 3], np.array_equal),
        (frame[5:9], pd.DataFrame.equals),
        (table[5:9], pa.Table.equals),
    ]:
        copy, size = round_trip(view)
        assert is_equal(copy, view)
        assert size < 10_000


def test_empty_tensors_are_not_tied():
    (low, high), _ = round_trip((torch.empty(0), torch.empty(0)))
    low.resize_(2).fill_(1)
    high.resize_(2).fill_(2)
    assert low.tolist() == [1, 1]


def test_expanded_views_and_subclasses_stay_small():
    class Image(torch.Tensor):
        pass

    for tensor in (torch.arange(1000.0).expand(1000, 1000), MATRIX.as_subclass(Image)[3]):
        copy, size = round_trip(tensor)
        assert type(copy) is type(tensor)
        assert torch.equal(copy, tensor)
        assert size < 10_000
