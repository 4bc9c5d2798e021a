# The compiled core. It also has one kernel for each schema in _schemas.py, under the op's name.
from collections.abc import Callable

from torch import Tensor, dtype

PACK_ROWS: int
PACK_DEPTH: int
PADDED_DEPTH: int
SHUFFLE_SIDE: int
SHUFFLE_DEPTH: int
GROUPWISE_SIDE: int
COMPILER: str
_packed_linear: Callable[..., Tensor]
_tbe_lookup: Callable[..., Tensor]
bf16bf16bf16: Callable[..., Tensor]
bf16f8bf16_rowwise: Callable[..., Tensor]
f8f8bf16_blockwise: Callable[..., Tensor]
f8f8bf16_groupwise: Callable[..., Tensor]
f8f8bf16_rowwise: Callable[..., Tensor]
f8f8f16_rowwise: Callable[..., Tensor]
populate_bucketized_permute: Callable[..., Tensor]

class Backend:
    tuned: dict[str, str]
    """A choice for each problem's name."""
    notes_problems: bool
    @property
    def last_problem(self) -> str: ...
    @property
    def target_name(self) -> str: ...
    @property
    def variant(self) -> str: ...
    @property
    def threaded(self) -> bool: ...
    @property
    def fp8(self) -> dtype: ...
    @property
    def choices(self) -> str: ...

def advise_huge_pages(tensor: Tensor, /) -> None: ...
def open_backend(path: str, limit: str, /) -> Backend: ...
def set_backend_resolver(resolver: Callable[[Tensor], object], /) -> None: ...
def take_clamp_flag(route: tuple[object, ...], /) -> bool: ...
