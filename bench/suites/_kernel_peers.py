"""Whole layers made of the engines' Triton kernels, called in the order that the engines call them.

Each class holds a checkpoint's weights as its peers want them. A peer is a method, which takes a
case and a copy of the weights, and gives a layer with a state of its own: from packed ids and a
hidden state to the new hidden state. Its first call starts every sequence anew.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.functional import embedding, linear

import flash_engram as fe
from bench.layers import Case
from bench.suites import _packages
from bench.suites._qwen_peers import QwenWeights

VLLM = "vLLM's kernels"
TOKENSPEED = "tokenspeed's kernels"
SGLANG_BF16 = "SGLang's kernels, bfloat16 product"
SGLANG_FP8 = "SGLang's kernels, FP8 product"
BARE_BF16 = "projection alone, bfloat16"
BARE_FP8 = "projection alone, FP8"

E4M3 = torch.float8_e4m3fn

Layer = Callable[[Any, Any], Any]
Makers = dict[str, Callable[[Case, int], Layer]]

_module = cache(_packages.module)


def _tensors(folder: Path, stem: str, device: str) -> dict[str, Any]:
    return {
        name.partition(stem)[2]: tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file, device).items()
    }


class Peers:
    def __init__(self, folder: Path, device: str) -> None:
        config = json.loads((folder / "config.json").read_text())
        self.config: dict[str, Any] = config.get("text_config", config)
        (self.summary,) = fe.inspect(folder)["layers"]
        self.device = device
        self.copies: list[SimpleNamespace] = []

    def layers(self) -> Makers:
        raise NotImplementedError

    def projections(self) -> Makers:
        """cuBLAS's product alone, on random rows. It ignores the ids and the hidden state."""

        def bare(case: Case, copy: int) -> Layer:
            rows, weights = self._random_rows(case), self.copies[copy].projection
            return lambda ids, hidden: linear(rows, weights)

        return {BARE_BF16: bare}

    def _random_rows(self, case: Case) -> Any:
        projection = self.copies[0].projection
        return projection.new_empty((case.tokens, projection.shape[1])).normal_()

    def _keep(self, copies: int, **weights: Any) -> None:
        self.copies = [
            SimpleNamespace(**{name: tensor.clone() for name, tensor in weights.items()})
            for _ in range(copies)
        ]

    def _integers(self, values: Any, dtype: Any = torch.int64) -> Any:
        return torch.tensor(np.asarray(values), dtype=dtype, device=self.device)

    def _hash_constants(self) -> tuple[Any, Any, Any]:
        """The multipliers, and the heads' sizes and first rows, each as one layer of a model's."""
        sizes = self.summary["head_sizes"]
        offsets = np.cumsum([0, *sizes[:-1]])
        multipliers = self._integers([self.summary["multipliers"]])
        return multipliers, self._integers([sizes]), self._integers([offsets])


class QwenPeers(Peers):
    def __init__(self, folder: Path, device: str, copies: int) -> None:
        super().__init__(folder, device)
        self.weights = QwenWeights(folder, device)
        tensors = self.weights.tensors
        self._eos = int(np.ravel(self.config["eos_token_id"])[0])
        self._hashing = [constant[0] for constant in self._hash_constants()]
        norms = torch.stack([tensors[f"norm_{name}.weight"] for name in ("key", "query", "conv")])
        self._keep(
            copies,
            projection=torch.cat([tensors["key_proj.weight"], tensors["value_proj.weight"]]),
            norms=norms,
            norms_plus_one=norms + 1,
            taps=tensors["conv1d.weight"][:, 0],
        )

    def layers(self) -> Makers:
        return {VLLM: self._vllm, TOKENSPEED: self._tokenspeed}

    def _vllm(self, case: Case, copy: int) -> Layer:
        """Sequences of one token come last. vLLM keeps the token history outside these kernels."""
        kernels = _module("vllm.models.qwen4_exp.common.ops.ple")
        config, own, table = self.config, self.copies[copy], self.weights.codes
        order, scale = config["ngram_size"], self.weights.scale.bfloat16()
        channels, kernel = own.taps.shape

        count, prompts = len(case.lengths), sum(length > 1 for length in case.lengths)
        split = int(case.cu_seqlens[prompts])
        offsets = self._integers(case.cu_seqlens, torch.int32)
        context = self._integers(np.full((count, order - 1), self._eos))
        slots = self._integers(range(1, count + 1), torch.int32)  # 0 is its null slot
        state = own.taps.new_zeros((count + 1, (kernel - 1) * order, channels)).transpose(1, 2)
        prefill = {
            "query_start_loc": offsets[: prompts + 1],
            "has_initial_states": torch.ones(prompts, dtype=torch.bool, device=self.device),
        }
        parts = [
            (slice(split), slots[:prompts], {"mode": "prefill", **prefill}),
            (slice(split, None), slots[prompts:], {"mode": "decode"}),
        ]

        def call(ids: Any, hidden: Any) -> Any:
            rows = kernels.ple_ngram_ids(
                ids, offsets, context, *self._hashing, self._eos, config["heads_per_ngram"]
            )
            codes = embedding(rows, table).view(E4M3)
            projected = linear(codes.flatten(1).bfloat16() * scale, own.projection)
            key, value = projected[:, :channels], projected[:, channels:]
            out, normed = kernels.ple_gate(key, value, hidden, *own.norms, config["rms_norm_eps"])
            for span, named, mode in parts:
                if len(named):
                    arrays = normed[span], out[span], state, own.taps, named, hidden[span]
                    kernels.ple_conv(*arrays, dilation=order, **mode)
            return out

        return call

    def _tokenspeed(self, case: Case, copy: int) -> Layer:
        """Without the kernels that move the state from and to the pages of its cache."""
        kernels = _module("tokenspeed_kernel.ops.ple")
        config, own, table = self.config, self.copies[copy], self.weights.codes.view(E4M3)
        order, scale = config["ngram_size"], self.weights.scale.item()
        channels, kernel = own.taps.shape

        count = len(case.lengths)
        sequences = np.repeat(np.arange(count), case.lengths)
        columns = sequences, case.positions, case.lengths, case.cu_seqlens[:-1]
        layout = [self._integers(column) for column in columns]
        context = self._integers(np.full((count, order - 1), self._eos))
        state = own.taps.new_zeros((count, channels, (kernel - 1) * order))
        hashing = {
            "ngram_size": order,
            "heads_per_ngram": config["heads_per_ngram"],
            "eos_token_id": self._eos,
            "uniform_length": case.lengths[0] if case.is_uniform else 0,
            "mod_reciprocals": kernels.prepare_ngram_reciprocals(
                self.summary["head_sizes"], device=self.device
            ),
        }
        gating = {
            "hc_count": self.summary["streams"],
            "hidden_size": self.summary["width"],
            "eps": config["rms_norm_eps"],
        }
        convolving = {
            "total_tokens": case.tokens,
            "batch_size": count,
            "dilation": order,
            "kernel_size": kernel,
            "state_len": state.shape[2],
            "write_final": True,
            "weights_independent": True,
        }

        def call(ids: Any, hidden: Any) -> Any:
            row_ids, _ = kernels.ple_ngram_ids(ids, context, *layout, *self._hashing, **hashing)
            rows = hidden.new_empty((*row_ids.shape, table.shape[1]))
            kernels.ple_host_gather(table, row_ids, rows, 0, len(table), scale, None)
            projected = linear(rows.flatten(1), own.projection)
            key, value = projected[:, :channels], projected[:, channels:]
            gated, normed = kernels.ple_gate_norm(key, hidden, value, *own.norms_plus_one, **gating)
            return kernels.ple_conv_sequences(
                normed, state, own.taps, *layout, add_terms=(gated, hidden), **convolving
            )[0]

        return call


class DeepSeekPeers(Peers):
    """The FP8 product has one scale for the weights, and casts the rows as they are. It stands for
    the least time of an engine that quantizes activations."""

    BLOCK = 32  # of a scale, in the table and in both directions of the weights

    def __init__(self, folder: Path, device: str, copies: int) -> None:
        super().__init__(folder, device)
        tensors = _tensors(folder, ".engram.", device)
        self._table = tensors["embed.weight"], tensors["embed.scale"]
        self._token_map = self._integers(json.loads((folder / "engram_token_map.json").read_text()))
        self._pad = int(self._token_map[self.config["engram_pad_token_id"]])
        scales = tensors["wkv.scale"].float().repeat_interleave(self.BLOCK, 0)
        weights = tensors["wkv.weight"].float() * scales.repeat_interleave(self.BLOCK, 1)
        self._scale = (weights.abs().max() / torch.finfo(E4M3).max).log2().ceil().exp2()
        self._one = torch.ones_like(self._scale)
        self._keep(
            copies,
            projection=weights.bfloat16(),
            codes=(weights / self._scale).to(E4M3),
            norms=torch.stack([tensors["q_weight"], tensors["k_weight"]]),
        )

    def layers(self) -> Makers:
        return {
            SGLANG_BF16: partial(self._sglang, lambda rows, own: linear(rows, own.projection)),
            SGLANG_FP8: partial(self._sglang, lambda rows, own: self._fp8(rows.to(E4M3), own)),
        }

    def projections(self) -> Makers:
        def bare(case: Case, copy: int) -> Layer:
            rows = self._random_rows(case).to(E4M3)
            return lambda ids, hidden: self._fp8(rows, self.copies[copy])

        return super().projections() | {BARE_FP8: bare}

    def _fp8(self, rows: Any, own: Any) -> Any:
        return torch._scaled_mm(rows, own.codes.T, self._one, self._scale, out_dtype=torch.bfloat16)

    def _sglang_hash(self, case: Case) -> Callable[[Any], Any]:
        kernels = _module("sglang.kernels.ops.embeddings.engram_hash")
        count, order = len(case.lengths), self.summary["order"]
        multipliers, sizes, offsets = self._hash_constants()
        history = self._integers(np.zeros((count, order - 1)), torch.int32)
        arguments = {
            "positions": self._integers(case.positions),
            "history": history,
            "req_slots": self._integers(range(count)),
            "out_cache_loc": self._integers([1] * case.tokens),  # 0 marks padding
            "token_map": self._token_map,
            "multipliers": multipliers,
            "primes": sizes.view(1, order - 1, -1),
            "offsets": offsets,
            "pad_id": self._pad,
        }
        if case.tokens == count:
            return partial(kernels.engram_hash_ids_and_commit, **arguments)
        return partial(
            kernels.engram_hash_extend_and_commit,
            commit_history=history,
            starts=self._integers(case.cu_seqlens[:-1]),
            lengths=self._integers(case.lengths),
            num_real=case.tokens,
            history_via_slots=True,
            **arguments,
        )

    def _sglang(self, project: Callable[[Any, Any], Any], case: Case, copy: int) -> Layer:
        gather = _module("sglang.kernels.ops.embeddings.engram_gather").engram_gather
        gate = _module("sglang.kernels.ops.embeddings.engram_gate").fused_engram_gate
        hash_ids, own, width = self._sglang_hash(case), self.copies[copy], self.summary["row_width"]
        addresses = [plane.data_ptr() for plane in self._table]

        def call(ids: Any, hidden: Any) -> Any:
            row_ids = hash_ids(ids).flatten()
            rows = hidden.new_empty((len(row_ids), width))
            gather(*addresses, row_ids, rows, width, self.BLOCK)
            projected = project(rows.view(case.tokens, -1), own)
            streams = hidden.view(case.tokens, self.summary["streams"], -1)
            return gate(streams, projected, *own.norms, self.config["rms_norm_eps"], 1e-6)

        return call


class Hy4Peers(Peers):
    def __init__(self, folder: Path, device: str, copies: int) -> None:
        super().__init__(folder, device)
        tensors = _tensors(folder, ".engram_layer.", device)
        table = "multi_head_embedding.embedding.weight"
        scales = tensors.get(f"{table}_scale_inv")
        self._table = tensors[table], None if scales is None else scales.flatten()
        self._token_map = tensors["lookup_table"]
        self._pad = int(self._token_map[self.config["engram_pad_id"]])

        def stacked(pattern: str, count: int = self.summary["streams"]) -> Any:
            return torch.stack([tensors[pattern.format(i)].squeeze() for i in range(count)])

        def projection(part: str) -> Any:
            keys = stacked(f"key_projs.{{}}.{part}").flatten(0, 1)
            return torch.cat([keys, tensors[f"value_proj.{part}"]])

        self._keep(
            copies,
            projection=projection("weight"),
            bias=projection("bias"),
            row_norms=stacked("lookup_per_head_norms.{}.weight", self.summary["heads"]),
            key_norms=stacked("norm_key.{}.weight"),
            query_norms=stacked("norm_query.{}.weight"),
            value_norm=tensors["unified_pre_gamma"],
            gate_offsets=stacked("unified_per_hc_scales.{}"),
        )

    def layers(self) -> Makers:
        return {VLLM: self._vllm}

    def _vllm(self, case: Case, copy: int) -> Layer:
        """vLLM keeps the token history outside these kernels."""
        kernels, own = _module("vllm.models.hy_v4_flash.common.engram_ops"), self.copies[copy]
        history = np.full((len(case.lengths), self.summary["order"] - 1), -1)
        layout = [self._integers(a, torch.int32) for a in (history, case.cu_seqlens, case.lengths)]
        hashing = self._token_map, *self._hash_constants(), self._pad
        skipped = (self.config["engram_pad_id"],)
        gating = own.key_norms, own.query_norms, own.value_norm, own.gate_offsets

        def call(ids: Any, hidden: Any) -> Any:
            row_ids = ids.new_empty((1, case.tokens, self.summary["heads"]), dtype=torch.int32)
            kernels.ngram_hashes(ids, *layout, case.tokens, *hashing, skipped, row_ids)
            rows = kernels.lookup_norm(
                *self._table, row_ids[0], 0, len(self._table[0]), own.row_norms, hidden.dtype
            )
            projected = linear(rows, own.projection, own.bias)
            streams = hidden.view(case.tokens, self.summary["streams"], -1)
            return kernels.gated_update(streams, projected, row_ids[0], *gating)

        return call
