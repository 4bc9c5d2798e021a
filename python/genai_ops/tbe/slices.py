"""Parts of a buffer as storages of their own, which safetensors wants, that do not dangle.

A slice of a storage keeps that alive, but holds only an address. It would be left dangling once
`share_memory_` or `resize_` had moved the whole. So the memory gets an owner that no caller can
reach, and the buffer's own storage becomes a slice of that.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def _owner_of(storage: Any) -> Any:
    owner: Any = storage._owner() if hasattr(storage, "_owner") else None
    if owner is None or owner.data_ptr() != storage.data_ptr():
        owner = torch.UntypedStorage(0, device=storage.device)
        owner._swap_data_ptr_(storage)
        storage._swap_data_ptr_(owner[:])
        storage._owner = weakref.ref(owner)
    return owner


def sliced(view: Tensor) -> Tensor:
    """The memory of a contiguous view."""
    storage: Any = view.untyped_storage()
    if not (view.is_cpu and storage.is_shared()):  # Shared memory has made its one move.
        if _CAN_SWAP:
            storage = _owner_of(storage)
        else:
            storage._has_slices = True
    first = view.storage_offset() * view.itemsize
    return view.new_empty(0).set_(storage[first : first + view.nbytes]).view(view.shape)


def prepare_to_move(buffer: Tensor) -> None:
    """An older torch cannot change a memory's owner. There, the buffer leaves the owner instead."""
    if hasattr(storage := buffer.untyped_storage(), "_has_slices"):
        buffer.set_(storage[:], buffer.storage_offset(), buffer.shape, buffer.stride())
