"""Checks and completes a vLLM config that asks for the plug-in, before any worker starts."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ..settings import NAME, Settings, engram_layers, expect_release, refusal

RELEASE = "0.36"
FAMILIES = {
    "Qwen4ExpForCausalLM": "qwen",
    "Qwen4ExpForConditionalGeneration": "qwen",
    "Qwen4MoeForConditionalGeneration": "qwen",
    "DeepseekV41ForCausalLM": "deepseek",
    "HYV4FlashForCausalLM": "hy4",
    "HYV4FlashVLForConditionalGeneration": "hy4",
}
"""The module of this package that serves each architecture."""

# Those of the default loader that read safetensors, and the one that reads nothing.
_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "dummy")
_WORKERS = f"{__package__}.worker."


def adopt(config: Any, resolve: Callable[[Any], None]) -> None:
    """`resolve` is vLLM's own completion of the config."""
    expect_release("vllm", RELEASE)
    if config.parallel_config.worker_cls.startswith(_WORKERS):
        return resolve(config)  # a copy, for a draft or for a part of the model
    if NAME not in config.additional_config:
        keys = list(config.additional_config)
        raise refusal(f"--additional-config has the keys {keys}, but ours is spelled {NAME!r}")
    settings = Settings.parse(config.additional_config[NAME])
    _expect_served_model(config.model_config, settings)
    config.engram_config = _plain_engram_config(config.engram_config)
    resolve(config)
    _expect_served_settings(config)
    # worker.py makes a subclass of any worker that is named in this way.
    parallel = config.parallel_config
    parallel.worker_cls = _WORKERS + parallel.worker_cls.replace(".", ":")


def _expect_served_model(model: Any, settings: Settings) -> None:
    if model.architecture not in FAMILIES:
        served = ", ".join(FAMILIES)
        raise refusal(f"the model is a {model.architecture}, but must be one of {served}")
    if not (layers := engram_layers(model.hf_text_config)):
        raise refusal(f"{model.model} has no Engram layer")
    settings.expect_layers(layers)


def _plain_engram_config(given: Any) -> Any:
    """The one under which vLLM sets up no host memory, streams or groups for a table."""
    from vllm.config import EngramConfig

    plain = EngramConfig(cpu_offload=False)
    for field in dataclasses.fields(plain) if given is not None else ():
        value = getattr(given, field.name)
        if field.name != "cpu_offload" and value and value != getattr(plain, field.name):
            raise refusal(
                f"--engram-config has {field.name}={value!r}, which is for vLLM's own table; "
                'leave it out, and choose the place with "table"'
            )
    return plain


def _expect_served_settings(config: Any) -> None:
    from vllm.platforms import current_platform

    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise refusal(f"the platform is {current_platform.device_name}, but must be cuda or cpu")
    if (load_format := config.load_config.load_format) not in _LOAD_FORMATS:
        served = ", ".join(_LOAD_FORMATS)
        raise refusal(f"--load-format is {load_format}, but must be one of {served}")
    for setting, is_set in {
        "--enable-dbo or --ubatch-size": config.parallel_config.use_ubatching,
        "--enable-elastic-ep": config.parallel_config.enable_elastic_ep,
        "--weight-transfer-config": config.weight_transfer_config is not None,
    }.items():
        if is_set:
            raise refusal(f"{setting} cannot be used with this plug-in")
