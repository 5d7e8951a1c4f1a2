"""Assigns each of a model's tensors to one block, as a Param that says how it is sharded."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError
from trainer.families import is_built_in
from trainer.layout.shape import Param, Segment
from trainer.models.lora.experts import ExpertAdapter
from trainer.models.lora.projections import Adapted
from trainer.models.parts import pattern_of, stored_tensors
from trainer.tables import Family


class Claims:
    """Tracks the tensors that no block has taken yet, so that none is missed or taken twice."""

    def __init__(self, model: Any, family: Family, encoders: Collection[str]) -> None:
        self.origin, self._family = type(model).__name__, model.config.model_type
        self._unused = family.found.unused if family.found else ()
        # The checkpoints of a registered family have never had its buffers.
        buffers = family.found or is_built_in(self._family, family)
        tensors = stored_tensors(model) if buffers else dict(model.named_parameters())
        self._left = {
            tensor: name
            for name, tensor in tensors.items()
            if name not in encoders and (tensor.ndim or isinstance(tensor, nn.Parameter))
        }
        self._scales: dict[Tensor, float] = {
            matrix: module.lora_scale
            for module in model.modules()
            if isinstance(module, Adapted | ExpertAdapter)
            for matrix in (module.lora_A, module.lora_B)
        }
        users = defaultdict(set)
        for name, tensor in model.named_parameters(remove_duplicate=False) if family.found else ():
            inside = name.startswith(f"{family.layers}.")
            users[tensor].add(name.removeprefix(family.layers).split(".")[1] if inside else "")
        self.reused = {name for tensor, name in self._left.items() if len(users[tensor]) > 1}  # Layers share these.

    def take(self, tensor: Tensor, dim: int = 0, *segments: Segment) -> Param:
        shape = tuple(tensor.shape)
        if tensor not in self._left:
            raise InputError(
                f"{self.origin} shares or computes a weight of shape {shape}, or its family's table lists it twice, "
                "so it cannot be sharded."
            )
        name = self._left.pop(tensor)
        if not shape:
            raise InputError(f"{self.origin}: the parameter {name} has no dimension, and the trainer needs one.")
        if segments and (expected := sum(segment.slots * segment.size for segment in segments)) != shape[dim]:
            raise InputError(f"{self.origin}: {name} is {shape[dim]} wide, but by its family's table it is {expected}.")
        trainable = tensor.requires_grad and pattern_of(name) not in self._unused
        return Param(
            name, shape, dim, segments, trainable, self._scales.get(tensor), not isinstance(tensor, nn.Parameter)
        )

    def whole(self, modules: Iterable[nn.Module | None]) -> list[Param]:
        """Takes these modules' tensors as replicated ones, which every rank holds in fp32."""
        present = [module for module in modules if module is not None]
        params = [self.take(tensor) for module in present for tensor in module.parameters() if self._is_own(tensor)]
        return params + [self.take(each) for module in present for each in module.buffers() if each in self._left]

    def with_matrices(self, module: nn.Module) -> list[Param]:
        """Takes a module's tensors unsharded. Its large matrices come first, marked so that ZeRO applies to them."""
        large = {
            tensor
            for path, part in module.named_modules()
            for name, tensor in part.named_parameters(recurse=False)
            if (tensor.ndim == 3 or (name == "weight" and isinstance(part, nn.Linear | Conv1D)))
            and min(tensor.shape) > 1
            and not ("router" in path or path.endswith("gate"))
        }
        names = {self._left.get(tensor) for tensor in large}
        params = self.whole([module])
        matrices = [replace(p, segments=(Segment(1, p.shape[0]),)) for p in params if p.name in names]
        return matrices + [param for param in params if param.name not in names]

    def _is_own(self, tensor: Tensor) -> bool:
        return self._left.get(tensor) not in self.reused

    def rest(self, wanted: Callable[[str], bool]) -> list[Param]:
        return [self.take(tensor) for tensor, name in list(self._left.items()) if wanted(name)]

    def rest_of(self, layer: nn.Module, blocks: list[nn.Module], parameters: bool) -> list[Param]:
        """Takes the layer's remaining buffers and, with `parameters`, its parameters outside `blocks`."""
        inside = {tensor for block in blocks for tensor in block.parameters()}
        tensors = [*(t for t in layer.parameters() if parameters and t not in inside), *layer.buffers()]
        return [self.take(tensor) for tensor in tensors if tensor in self._left and self._is_own(tensor)]

    def require_all(self) -> None:
        if self._left:
            raise InputError(
                f"{self.origin} has the parameter {next(iter(self._left.values()))}, which the table of "
                f"the family {self._family!r} has no rule to shard. If it is an adapter's, merge that first."
            )
