"""Finds where a model's result for a row starts to depend on its batch."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gemm_bi.torch._overrides.fallback import is_exact

_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HASH_BLOCK_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class InvarianceReport:
    """True if no difference was found. Otherwise it describes the first."""

    batch_size: int | None = None
    row: int | None = None
    module: str | None = None
    operator: str | None = None

    def __bool__(self) -> bool:
        return self.batch_size is None

    def __str__(self) -> str:
        if self:
            return "the rows have the same bits alone and in every batch"
        operator = f"operator {self.operator}" if self.operator else "no single operator"
        return f"row {self.row} differs in a batch of {self.batch_size}: first in module {self.module}, at {operator}"


def check_invariance(
    model: nn.Module,
    inputs: Tensor | Sequence[Any] | Mapping[str, Any],
    *,
    batch_sizes: Sequence[int] = (2, 3, 8, 17, 64),
) -> InvarianceReport:
    """Runs rows of `inputs` alone and in batches, and names the first module and operator whose bits differ.

    `inputs` is the model's one tensor, its positional arguments or its keyword arguments. Each tensor has the batch as
    its first dimension, and its rows repeat to fill a larger batch. The first and last row of each batch are compared.
    """
    arguments = (
        {**inputs} if isinstance(inputs, Mapping) else (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    )
    row_counts = {leaf.shape[0] for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor) and leaf.dim()}
    if len(row_counts) != 1 or 0 in row_counts:
        raise ValueError(f"the inputs have first dimensions {sorted(row_counts)}, but must share one that is not 0")
    if not batch_sizes or min(batch_sizes) < 1:
        raise ValueError(f"batch_sizes is {batch_sizes}, but must list positive sizes")
    (row_count,) = row_counts

    def run(rows: Sequence[int], recorder: contextlib.AbstractContextManager[Any] | None = None) -> list[Tensor]:
        indices = [row % row_count for row in rows]
        batch = tree_map_only(Tensor, lambda tensor: tensor[indices] if tensor.dim() else tensor, arguments)
        with torch.no_grad(), recorder or contextlib.nullcontext():
            result = model(**batch) if isinstance(batch, dict) else model(*batch)
        return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.dim()]

    for batch_size in batch_sizes:
        batched_outputs = run(range(batch_size))
        for row in sorted({0, batch_size - 1}):
            outputs = zip(run([row]), batched_outputs, strict=True)
            pairs = [(alone, batched) for alone, batched in outputs if len(batched) == batch_size * len(alone)]
            if not pairs:
                raise ValueError("the model returned no tensor that has the batch as its first dimension")
            if all(
                torch.equal(_view_bits(alone), _view_bits(batched.tensor_split(batch_size)[row]))
                for alone, batched in pairs
            ):
                continue
            alone_trace, batched_trace = _Recorder(model), _Recorder(model)
            run([row], alone_trace.record())
            run(range(batch_size), batched_trace.record())
            return InvarianceReport(batch_size, row, *_locate_difference(alone_trace.events, batched_trace.events))
    return InvarianceReport()


def _view_bits(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.resolve_neg().view(_INTEGER_DTYPES[tensor.element_size()])


def _hash_rows(tensor: Tensor) -> Tensor:
    """One int64 for each vector along the last dimension. Equal values along it hash alike in any layout."""
    rows = torch.atleast_2d(_view_bits(tensor)).flatten(0, -2)
    multipliers = (torch.arange(rows.shape[1], device=rows.device) * 2 + 1) * 0x2545F4914F6CDD1D
    blocks = ((block.long() + 1) * multipliers for block in rows.split(max(_HASH_BLOCK_ELEMENTS // rows.shape[1], 1)))
    return torch.cat([((block ^ block >> 29) * 0x5851F42D4C957F2D).sum(1) for block in blocks])


@dataclass(frozen=True)
class _Digest:
    """A tensor as a set of hashes. A row alone agrees with a batch if its set is a subset, wherever the batch is."""

    width: int
    row_hashes: Tensor
    element_hashes: Tensor | None

    @classmethod
    def compute(cls, tensor: Tensor) -> "_Digest":
        # In a vector, the last dimension is usually the batch.
        elements = _hash_rows(tensor.reshape(-1, 1)) if tensor.dim() <= 1 else None
        return cls(tensor.shape[-1] if tensor.dim() else 1, _hash_rows(tensor), elements)

    def is_subset_of(self, other: "_Digest") -> bool | None:
        """None if the two cannot be compared."""
        if self.element_hashes is not None and other.element_hashes is not None:
            return bool(torch.isin(self.element_hashes, other.element_hashes).all())
        return bool(torch.isin(self.row_hashes, other.row_hashes).all()) if self.width == other.width else None


@dataclass(frozen=True)
class _Event:
    """An operator's call, or a module's if `operator` is None."""

    module: str
    operator: str | None
    inputs: list[_Digest]
    outputs: list[_Digest]


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {module: f"{name or '<root>'} ({type(module).__name__})" for name, module in model.named_modules()}
        self.parameter_storages = {id(parameter.untyped_storage()) for parameter in model.parameters()}
        self.events: list[_Event] = []
        self.call_stack: list[tuple[str, list[_Digest]]] = []
        self.is_hashing = False

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self.names:
                hooks.enter_context(module.register_forward_pre_hook(self._enter_module, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._exit_module))
            with self:
                yield

    def _compute_digests(self, values: object) -> list[_Digest]:
        self.is_hashing = True
        try:
            # Indices and offsets differ with the batch by design.
            tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not is_exact(leaf))
            return [
                _Digest.compute(tensor)
                for tensor in tensors
                if tensor.layout == torch.strided
                and tensor.numel()
                and id(tensor.untyped_storage()) not in self.parameter_storages
            ]
        finally:
            self.is_hashing = False

    def _enter_module(self, module: nn.Module, args: object, kwargs: object) -> None:
        self.call_stack.append((self.names[module], self._compute_digests((args, kwargs))))

    def _exit_module(self, module: nn.Module, args: object, output: object) -> None:
        name, inputs = self.call_stack.pop()
        self.events.append(_Event(name, None, inputs, self._compute_digests(output)))

    def __torch_dispatch__(
        self, operator: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if self.is_hashing or operator.is_view or "empty" in operator.__name__ or not self.call_stack:
            return operator(*args, **kwargs or {})
        inputs = self._compute_digests((args, kwargs))
        result = operator(*args, **kwargs or {})
        self.events.append(_Event(self.call_stack[-1][0], str(operator), inputs, self._compute_digests(result)))
        return result


def _compare(alone: list[_Digest], batched: list[_Digest]) -> list[bool | None]:
    if len(alone) != len(batched):
        return [None]
    return [digest.is_subset_of(other) for digest, other in zip(alone, batched, strict=True)]


def _locate_difference(alone_events: list[_Event], batched_events: list[_Event]) -> tuple[str, str | None]:
    """The first module whose inputs agree and whose outputs do not, and the first such operator in it."""
    counterparts = defaultdict(list)
    for event in batched_events:
        counterparts[event.module, event.operator].append(event)

    def diverges(event: _Event) -> bool:
        candidates = counterparts[event.module, event.operator]
        matches = [other for other in candidates if all(_compare(event.inputs, other.inputs))]
        return bool(matches) and all(False in _compare(event.outputs, other.outputs) for other in matches)

    module = next(
        (event for event in alone_events if event.operator is None and diverges(event)), alone_events[-1]
    ).module
    operators = [event for event in alone_events if event.module == module and event.operator and event.inputs]
    # If none diverges, the module may take another path for a batch, such as another attention backend.
    causes = [*filter(diverges, operators)] or [
        event for event in operators if not counterparts[module, event.operator]
    ]
    return module, causes[0].operator if causes else None
