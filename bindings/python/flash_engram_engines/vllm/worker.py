"""vLLM's worker, with FlashEngram's tables in its model."""

import functools
import importlib
import logging
from pathlib import Path
from typing import Any

from vllm.distributed import get_tp_group
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerBase

import flash_engram as fe

from ..settings import NAME, Settings, engram_layers, expect_release, refusal
from ..tables import ServedTables
from .config import FAMILIES, RELEASE
from .loader import skipping_tables
from .table import Lookup

_logger = logging.getLogger(f"vllm.{NAME}")  # so that vLLM's settings for logs apply


@functools.cache
def __getattr__(name: str) -> type:
    """A config names its worker by text. Here, `a:b:C` is the worker `a.b.C` with the plug-in."""
    if ":" not in name:
        raise AttributeError(name)
    base = resolve_obj_by_qualname(name.replace(":", "."))
    return type(base.__name__, (Worker, base), {})


class Worker(WorkerBase):
    """Comes before the platform's worker, or the user's, among the bases of a class."""

    def load_model(self, **options: Any) -> None:
        expect_release("vllm", RELEASE)
        settings = Settings.parse(self.vllm_config.additional_config[NAME])
        layers = engram_layers(self.model_config.hf_text_config)
        self.engram_tables = tables = ServedTables(settings, layers, _logger)
        name = FAMILIES[self.model_config.architecture]
        family = importlib.import_module(f".{name}", __package__)
        with family.serving(tables), skipping_tables(settings, self._open_tables):
            super().load_model(**options)
        self._open_tables(Path(self.model_config.model))  # if the weights are dummies

        model = self.get_model()
        if (count := family.complete(model)) != len(tables):
            raise refusal(f"vLLM made {count - len(tables)} of the model's {count} tables itself")
        for module in model.modules():
            if isinstance(module, Lookup):
                module.reserve(self.scheduler_config.max_num_batched_tokens, self.device)

        # vLLM hears from one rank only. That one learns of another's failed read by the NaN.
        parallel = self.parallel_config
        last_stage = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
        self._is_heard = self.rank % parallel.world_size == parallel.world_size - last_stage
        self._counts_nans = parallel.world_size > 1 and settings.table in ("auto", "disk")
        if self._counts_nans and self.model_runner.sampler is not None:
            self.model_runner.sampler.compute_nans = True

    def _open_tables(self, folder: Path) -> None:
        """Ranks share a table on the host or the disk whole, and divide one on their GPUs."""
        group, tables = get_tp_group(), self.engram_tables
        shard = group.rank_in_group, group.world_size
        tables.open(folder, self.device, shard if tables.settings.table == "device" else None)

    def execute_model(self, scheduler_output: Any) -> Any:
        try:
            self.engram_tables.check()
            for request in scheduler_output.scheduled_new_reqs:
                self.engram_tables.advise(request.prefill_token_ids, request.num_computed_tokens)
            return self._checked(super().execute_model(scheduler_output))
        except fe.CheckpointError as error:
            if self._is_heard:
                raise
            # vLLM would only log an exception, and the other ranks would wait for this one.
            _logger.exception("FlashEngram could not read the table")
            raise SystemExit(1) from error

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._checked(super().sample_tokens(grammar_output))

    def _checked(self, output: Any) -> Any:
        if not isinstance(output, AsyncModelRunnerOutput):
            return output
        return _CheckedOutput(output, self.engram_tables, self._counts_nans)


class _CheckedOutput(AsyncModelRunnerOutput):
    """Keeps the tokens of a step with a failed read from reaching a client."""

    def __init__(self, output: Any, tables: ServedTables, counts_nans: bool) -> None:
        self._output, self._tables, self._counts_nans = output, tables, counts_nans

    def get_output(self) -> Any:
        output = self._output.get_output()  # waits for the GPU
        self._tables.check()
        if self._counts_nans and any((output.num_nans_in_logits or {}).values()):
            raise RuntimeError(
                f"{NAME}: the logits are NaN, as after a failed read of the table on another rank"
            )
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()
