"""Our fused layer inside a decoder layer of transformers, with its history in the model's cache.

The cache has two "convolution states" for the layer that ours replaces. It reorders, copies, resets
and offloads them along their first axis, and crops them along their last. So they hold:

    _SLOTS  (sequences, bytes, columns)  each sequence's slot, the same in every column
    _STALE  (sequences, 1, columns)      the tokens that the slot has seen after that column

There is one column, unless the cache records its past for drafts. Then there is one for each token
that may still be cropped, and the last one left by a crop says how far to roll back.
"""

from typing import Any

import torch
from torch import Tensor

from ._layer import Layer
from .torch import EngramLayer, EngramState

_SLOTS, _STALE = 1, 2
_MAX_CROP = 256


class DecoderEngram(EngramLayer):
    def _hold(self, layer: Layer, key: str | None = None) -> None:
        super()._hold(layer, key)
        # Asked here, as a compiled model cannot call the library.
        self._index, self._slot_bytes = layer.layer, layer.state_bytes()

    def add_memory(self, given: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """A decoder layer's input plus the memory term. `kwargs` are those of that layer."""
        mask = kwargs.get("conv_mask")
        ids, hidden = kwargs["ple_input_ids"].to(self.device), given.to(self.device, self.dtype)
        if mask is not None:
            mask = mask.to(self.device, torch.bool)
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        state = None if cache is None else self._cached_state(cache.layers[self._index], *ids.shape)
        if kwargs.get("seq_idx") is None:
            out = self(ids, hidden, state=state, mask=mask)
        else:
            out = self._packed(ids, hidden, state, mask, kwargs["seq_idx"].to(self.device))
        return out.to(given)

    def _cached_state(self, entry: Any, sequences: int, tokens: int) -> EngramState:
        """The state in the cache's entry for this layer, which is about to see `tokens` more."""
        for index, size, dtype in (_SLOTS, self._slot_bytes, torch.uint8), (_STALE, 1, torch.int32):
            if not entry.is_conv_states_initialized[index]:
                like = torch.empty((sequences, size, 1), dtype=dtype, device=self.device)
                entry.lazy_initialization(conv_states=like, state_idx=index)
            entry.has_previous_state[index] = True
        slots = entry.conv_states[_SLOTS]
        if slots.dtype != torch.uint8 or len(slots) != sequences:
            raise ValueError(
                f"cache: it holds {len(slots)} sequences of {slots.dtype}, but this call needs "
                f"{sequences} that a fused model has written"
            )
        if entry.record_past or slots.shape[1] != self._slot_bytes:
            return self._croppable_state(entry, tokens)
        # The cache's own tensor: a view of it would need a new State in each call.
        return EngramState(self.key, slots)

    def _croppable_state(self, entry: Any, tokens: int) -> EngramState:
        slots, stale = entry.conv_states[_SLOTS], entry.conv_states[_STALE]
        sequences, size, columns = slots.shape
        if columns == 0:
            raise ValueError(f"cache: a crop went past its record, of at most {_MAX_CROP} tokens")
        if size == self._slot_bytes:
            small, state = (
                EngramState(self.key, slots[..., -1]),
                self.new_state(sequences, _MAX_CROP),
            )
            for slot in range(sequences):
                state.restore(slot, small.save(slot))
        else:
            state = EngramState(self.key, slots[..., -1].contiguous(), _MAX_CROP)
            state.rollback(torch.arange(sequences, device=self.device), stale[:, 0, -1])
        columns = min(columns + tokens, _MAX_CROP + 1) if entry.record_past else 1
        countdown = torch.arange(columns - 1, -1, -1, dtype=stale.dtype, device=self.device)
        entry.conv_states[_SLOTS] = state.buffer[..., None].expand(-1, -1, columns)
        entry.conv_states[_STALE] = countdown.expand(sequences, 1, -1)
        return state

    def _packed(
        self,
        ids: Tensor,
        hidden: Tensor,
        state: EngramState | None,
        mask: Tensor | None,
        seq_idx: Tensor,
    ) -> Tensor:
        """Rows of several sequences: the first continues the slot, and the last leaves it."""
        starts = torch.nn.functional.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0), value=True)
        offsets = torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
        numbers = starts.flatten().cumsum(0).view_as(starts) - 1
        each = None
        if state is not None:
            each = self.new_state(len(offsets) - 1, state.max_rollback)
            each.buffer[numbers[:, 0]] = state.buffer.flatten(1)
        mask = None if mask is None else mask.flatten()
        out = self(ids.flatten(), hidden.flatten(0, 1), cu_seqlens=offsets, state=each, mask=mask)
        if state is not None and each is not None:
            state.buffer.copy_(each.buffer[numbers[:, -1]].view_as(state.buffer))
        return out.view_as(hidden)
