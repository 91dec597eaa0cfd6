"""Pickles tensors and arrays out of band, and a view without the rest of its storage."""

import sys
from pickle import PickleBuffer
from typing import Any

ARRAY_MODULES = frozenset(["torch", "torch.nn.parameter", "numpy", "pyarrow.lib"])
_MAX_VIEW_BYTES = 1 << 46  # ctypes creates a type for each length, so all views are slices of one.


def reduce_array(value: Any, blocks: dict[object, _Block]) -> Any:
    """Reduce a value whose type is defined in one of `ARRAY_MODULES`.

    `blocks` lasts for one pickle, in which tensors over the same bytes still share them.
    """
    module = type(value).__module__
    if module == "numpy":
        if type(value) is sys.modules["numpy"].ndarray and not value.flags.forc:
            return value.copy().__reduce_ex__(5)
    elif module == "pyarrow.lib":
        # Tables and chunked arrays pickle as arrays. A slice keeps its parent's buffers until it is copied.
        arrow = sys.modules["pyarrow"]
        if isinstance(value, arrow.Array) and value.get_total_buffer_size() > 1.1 * value.nbytes + 1024:
            return arrow.concat_arrays([value]).__reduce__()
    # Overlapping views (expand, unfold) are larger than their storage, which torch's own pickle sends.
    elif _is_plain_tensor(value) and _count_bytes(value) <= value.untyped_storage().nbytes():
        return _reduce_tensor(value, blocks)
    return NotImplemented


def reduce_tensor_subclass(value: Any) -> Any:
    """Reduce a view whose type is a subclass of Tensor. A subclass that wraps other tensors has no storage."""
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    if (
        not (tensor_type and isinstance(value, tensor_type))
        or type(value).__torch_dispatch__ is not tensor_type.__torch_dispatch__
    ):
        return NotImplemented
    if not _is_strided(value) or value.untyped_storage().nbytes() <= _count_bytes(value):
        return NotImplemented
    copy = value.detach().clone().as_subclass(type(value)).requires_grad_(value.requires_grad)
    vars(copy).update(vars(value))
    return copy.__reduce_ex__(5)


def _count_bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _is_strided(value: Any) -> bool:
    strided = value.layout == sys.modules["torch"].strided
    return strided and not (value.is_quantized or value.is_nested or value.is_meta)


def _is_plain_tensor(value: Any) -> bool:
    torch = sys.modules["torch"]
    return type(value) in (torch.Tensor, torch.nn.Parameter) and _is_strided(value)


def _reduce_tensor(tensor: Any, blocks: dict[object, _Block]) -> tuple[Any, ...]:
    source = data = tensor.detach().resolve_conj().resolve_neg()
    size = _count_bytes(data)
    key: object = data.device, data.data_ptr() if size else id(source), size
    if not data.permute(sorted(range(data.dim()), key=data.stride, reverse=True)).is_contiguous():
        key = key, data.shape, data.stride()
        data = data.contiguous()
    if key not in blocks:
        blocks[key] = _Block(data, size, source)
    layout = data.dtype, tuple(data.shape), data.stride()
    return (
        _rebuild_tensor,
        (blocks[key], *layout, tensor.requires_grad, type(tensor)),
        vars(tensor) or None,
        None,
        None,
        _set_attributes,
    )


class _Block:
    """The bytes of a dense tensor."""

    def __init__(self, dense: Any, size: int, source: Any) -> None:
        self._source = source  # Keeps its address from being reused while that is a key.
        self._device = str(dense.device)
        self._size = size
        self._data = dense.as_strided((dense.numel(),), (1,)).cpu()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._size:
            return _rebuild_block, (b"", self._device)
        import ctypes  # Here, since it takes a tenth of the time of `import runtime`.

        # Not .numpy(), which refuses bfloat16 and makes the user's tensor non-resizable.
        memory = (ctypes.c_char * _MAX_VIEW_BYTES).from_address(self._data.data_ptr())
        view = memoryview(memory).cast("B")[: self._size]
        return _rebuild_block, (PickleBuffer(view), self._device)


def _rebuild_block(buffer: Any, device: str) -> Any:
    import torch

    if len(buffer):
        block = torch.frombuffer(buffer, dtype=torch.uint8)
    else:
        block = torch.empty(0, dtype=torch.uint8, device="cpu")
    if isinstance(buffer, bytearray):
        block = block.clone()  # A small tensor gets ordinary storage, which is aligned and resizable.
    # The receiver may see other GPUs than the sender, or none.
    if device.startswith("cuda") and torch.cuda.is_available():
        return block.to(device if torch.device(device).index < torch.cuda.device_count() else "cuda")
    if device.startswith("mps") and torch.backends.mps.is_available():
        return block.to(device)
    return block


def _rebuild_tensor(
    block: Any,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    tensor_type: Any,
) -> Any:
    tensor = block.new_empty(0, dtype=dtype).set_(block.untyped_storage(), 0, shape, strides)
    return (
        tensor.requires_grad_(requires_grad)
        if tensor_type is type(tensor)
        else tensor_type(tensor, requires_grad)
    )


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
