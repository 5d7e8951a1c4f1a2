"""Gemma 4's two blocks that exchange more than the hidden vectors. K counts KV heads, and D a head's size."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.blocks.block import ShardedBlock
from trainer.layout.shape import Block
from trainer.state.gradients import WeightGradients
from trainer.tables import Attention, Experts


def block_class(block: Block) -> type[ShardedBlock]:
    if isinstance(block.table, Experts) and not block.table.module:
        return ExpertsBesideMlp
    sharing = isinstance(block.table, Attention) and (block.more_in or block.more_out)
    return SharingAttention if sharing else ShardedBlock


class SharingAttention(ShardedBlock):
    """An attention that lends its keys and values to later layers, or borrows them.

    They travel with each token, to its owner and on to the borrower's group. So the two may have any groups.
    """

    def adapt(self, weight_grads: WeightGradients, device: torch.device, dtype: torch.dtype) -> None:
        units, readers = self.widths, self._module.num_key_value_groups
        self._all, self._held = self._block.units // readers, range(units.start // readers, -(-units.stop // readers))
        self._copied = bool(units.start % readers)  # A KV head that several ranks hold is lent by the first.
        self._stock = self._unfused = self._attend
        self._attention = self._module.forward
        super().adapt(weight_grads, device, dtype)

    def _enter(self, own_NH: Tensor) -> Tensor:
        if not self._block.more_in:
            return own_NH
        return torch.cat([own_NH, self._current().lent[self._module.layer_type].to(own_NH.dtype)], 1)

    def _leave(self, own_NH: Tensor) -> Tensor:
        if not (width := self._block.more_out):
            return own_NH
        own_NH, self._current().lent[self._module.layer_type] = own_NH.split([own_NH.shape[1] - width, width], 1)
        return own_NH

    def _attend(self, tokens: Tensor, **kwargs: Any) -> Tensor:
        kind, held, shared = self._module.layer_type, self._held, {}
        if width := self._block.more_in:
            tokens, lent = tokens.split([tokens.shape[2] - width, width], 2)
            held_RS2KD = lent.unflatten(2, (2, self._all, -1))[:, :, :, held.start : held.stop]
            shared[kind] = held_RS2KD.permute(2, 0, 3, 1, 4).unbind()
        output: Tensor = self._attention(tokens, **kwargs | {"shared_kv_states": shared})[0]
        if not self._block.more_out:
            return output
        own_RS2KD = torch.stack([each.to(output.dtype) for each in shared[kind]]).permute(1, 3, 0, 2, 4)
        all_RS2KD = pad(own_RS2KD[:, :, :, self._copied :], (0, 0, held.start + self._copied, self._all - held.stop))
        return torch.cat([output, all_RS2KD.flatten(2)], 2)


class ExpertsBesideMlp(ShardedBlock):
    """The MLP and the experts read the residual stream through their own norms, and each sum gets a norm of its own.

    So the stream is gathered once, and the two sums are scattered side by side. The result stands for the MLP's.
    """

    def adapt(self, weight_grads: WeightGradients, device: torch.device, dtype: torch.dtype) -> None:
        layer = self._module
        self.entry, self._mlp, self._before_mlp = layer.mlp, layer.mlp.forward, layer.pre_feedforward_layernorm.forward
        layer.enable_moe_block, layer.pre_feedforward_layernorm.forward = False, lambda hidden: hidden
        self._stock = self._unfused = self._both
        super().adapt(weight_grads, device, dtype)

    def _both(self, tokens: Tensor) -> Tensor:
        layer, tokens_TH = self._module, tokens[0]
        _, weights, chosen = layer.router(tokens_TH)
        routed_TH = layer.experts(layer.pre_feedforward_layernorm_2(tokens_TH), chosen, weights)
        return torch.cat([self._mlp(self._before_mlp(tokens_TH)), routed_TH], 1)

    def _leave(self, own_NH: Tensor) -> Tensor:
        layer, (dense_NH, routed_NH) = self._module, own_NH.chunk(2, 1)
        return torch.add(layer.post_feedforward_layernorm_1(dense_NH), layer.post_feedforward_layernorm_2(routed_NH))
