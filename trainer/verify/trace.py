"""Finds out what a stock model does, by running a shrunken copy of it."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trainer.errors import InputError
from trainer.models.parts import as_result, encoder_tensors, output_of, pattern_of, stored_tensors, text_config
from trainer.tables import Traits
from trainer.verify.shrink import layers_path

ROWS, LENGTH = 2, 12


class Trace:
    def __init__(self, model: Any) -> None:
        self.model, self.path = model, layers_path(model)
        self.layers = model.get_submodule(self.path)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        self._ids = torch.randint(min(3, vocabulary - 1), vocabulary, (ROWS, LENGTH), generator=torch.manual_seed(0))
        self.calls: list[nn.Module] = []  # In the order in which they end.
        self.results: dict[nn.Module, Any] = {}
        with ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(module.register_forward_hook(self._note))
            self._output = model(input_ids=self._ids, labels=self._ids, use_cache=False)
        if [module for module in self.calls if module in set(self.layers)] != list(self.layers):
            raise InputError("It does not run each of its layers once, in order.")

    def _note(self, module: nn.Module, _: Any, result: Any) -> None:
        self.calls.append(module)
        self.results[module] = result

    def returns(self, module: nn.Module) -> int:
        return len(result) if isinstance(result := self.results[module], tuple | list) else 0

    def traits(self) -> Traits:
        self._require_same_in_training()
        encoders, logits = encoder_tensors(self.model), self._output.logits.detach()
        params = {n: p for n, p in self.model.named_parameters() if p.requires_grad and n not in encoders}

        def unreached(root: Tensor) -> set[str]:
            grads = torch.autograd.grad(root, list(params.values()), retain_graph=True, allow_unused=True)
            by_pattern = defaultdict(list)
            for name, grad in zip(params, grads, strict=True):
                by_pattern[pattern_of(name)].append(grad is None)
            return {pattern for pattern, absent in by_pattern.items() if all(absent)}

        unused = unreached(self._output.loss)
        called = {pattern_of(name) for name, module in self.model.named_modules() if module in self.results}
        after = unreached(output_of(self.results[self.layers[-1]]).sum()) - unused
        linear = {pattern_of(name) for name, module in self.model.named_modules() if isinstance(module, nn.Linear)}
        unshifted = logits.shape[:2] == self._ids.shape and cross_entropy(logits.flatten(0, 1), self._ids.flatten())
        return Traits(
            layer_returns=self.returns(self.layers[0]),
            after=tuple(sorted(name for name in after if not name.startswith(f"{self.path}."))),
            unused=tuple(sorted(unused)),
            uncalled=tuple(sorted(name for name in linear - called if name.startswith(self.path))),
            packs=_holds(self._packs),
            pipelines=len(self.layers) > 1
            and all(_holds(partial(self._starts_at, n)) for n in range(1, len(self.layers))),
            shifts_labels=not math.isclose(unshifted, self._output.loss.item(), rel_tol=1e-6),
        )

    def _logits(self, ids: Tensor, **inputs: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids=ids, use_cache=False, **inputs).logits
        return logits

    def _packs(self) -> bool:
        packed = self._logits(self._ids, position_ids=(torch.arange(LENGTH) % 7).expand(ROWS, -1))
        return _close(packed, torch.cat([self._logits(part) for part in self._ids.split(7, 1)], 1))

    def _starts_at(self, first: int) -> bool:
        """Runs the model as a pipeline's stage does: with other ids' embeddings, and the output of the layer before."""
        arrived, returns = output_of(self.results[self.layers[first - 1]]), self.returns(self.layers[0])
        widths = {arrived.shape[-1], self.model.get_input_embeddings().weight.shape[1]}
        with ExitStack() as stack:
            stack.enter_context(self.model.get_input_embeddings().register_forward_hook(lambda *args: args[2].flip(1)))
            for layer in self.layers[:first]:
                layer.forward = lambda *_, **__: as_result(arrived, returns)
                stack.callback(delattr, layer, "forward")
            same = _close(self._logits(self._ids), self._output.logits)
        return same and len(widths) == 1 and arrived.shape[:-1] == self._ids.shape

    def _require_same_in_training(self) -> None:
        """The proof runs in eval mode, so that dropout is off."""
        config = text_config(self.model.config).to_dict()
        if name := next((name for name in config if re.search(r"layer_?drop", name) and config[name]), None):
            raise InputError(f"With {name} above 0, each rank would skip other layers. Set it to 0.")
        before = {n: t.clone() for n, t in stored_tensors(self.model).items() if t.stride() != (0,) * t.ndim}
        state = torch.get_rng_state()
        self.model.train()
        for module in self.model.modules():
            module.training &= not isinstance(module, nn.Dropout)
        loss = self.model(input_ids=self._ids, labels=self._ids, use_cache=False).loss
        self.model.eval()
        after = stored_tensors(self.model).items()
        if name := next((n for n, t in after if n in before and not t.equal(before[n])), None):
            raise InputError(f"Its forward changes {name}, which each rank would do in another way.")
        if state.equal(torch.get_rng_state()) and not _close(loss, self._output.loss):
            raise InputError("Its loss in training differs from that in evaluation, by more than dropout.")

    def head(self) -> dict[str, str] | None:
        """Returns a Family's fields for the logits' scale and cap, or None if no fields of the config explain those."""
        head, tried = self.model.get_output_embeddings(), torch.tensor([1e-3, 1.0, 30.0, 1e9])

        def plant(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
            logits.view(-1)[: len(tried)] = tried
            return logits

        with suppress(Exception), torch.no_grad(), head.register_forward_hook(plant):
            found = self._logits(self._ids).flatten()[: len(tried)]
            config = text_config(self.model.config).to_dict()
            numbers = {name: value for name, value in config.items() if type(value) in (int, float) and value > 0}
            named = [name for name in numbers if re.search(r"logit|head_mult|output_mult|mup", name)]
            scales = [{}, *({key: name} for name in named for key in ("logit_factor", "logit_divisor"))]
            # A field at 1 would pass for no scale. Its value is part of what the proof is remembered by.
            for fields in (scale | cap for scale in scales for cap in [{}, *({"logit_cap": name} for name in named)]):
                factor, divisor, cap = (numbers.get(fields.get(f"logit_{key}")) for key in ("factor", "divisor", "cap"))
                scaled = tried * (factor or 1) / (divisor or 1)
                if torch.allclose(found, (scaled / cap).tanh() * cap if cap else scaled, rtol=1e-5, atol=0):
                    return fields
        return None


def _holds(check: Callable[[], bool]) -> bool:
    with suppress(Exception), torch.no_grad():  # Whatever a model's code raises.
        return check()
    return False


def _close(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).norm() <= 1e-4 * other.norm())
