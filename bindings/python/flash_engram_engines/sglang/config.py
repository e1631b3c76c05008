"""Checks SGLang's arguments that ask for the plug-in, before any scheduler starts."""

import json
from typing import Any

from ..settings import NAME, Settings, engram_layers, expect_release, refusal
from . import RELEASE

_MODELS = ("qwen4_exp", "deepseek_v41", "hy_v4_flash")
# Those of the default loader that read safetensors.
_LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors", "instanttensor")
# Each with the only value that is served.
_FIXED = {
    # These are for SGLang's own table, or read its memory.
    "engram_config": None,
    "ple_offload_backend": "pinned",
    "enable_nvidia_megakernel": False,
    "weight_cache_mode": "off",
    # These capture or trace the model without an open table, or keep graphs beyond the process.
    "startup_weight_load_mode": "serial",
    "enable_torch_compile": False,
    "cuda_graph_persistence": None,
    # Two batches at once; ranks that each expect a part of the rows; workers without plug-ins.
    "enable_two_batch_overlap": False,
    "enable_attn_tp_input_scattered": False,
    "use_ray": False,
}


def settings_of(arguments: Any) -> Settings:
    expect_release("sglang", RELEASE)
    try:
        given = json.loads(arguments.hi_engram_config)
    except (TypeError, ValueError) as error:
        raise refusal(f"--hi-engram-config is not a text of JSON: {error}") from error
    if not isinstance(given, dict) or given.pop("backend", None) != NAME:
        raise refusal(f'--hi-engram-config must be an object with "backend": "{NAME}"')
    if not arguments.enable_hi_engram:
        raise refusal("--hi-engram-config needs --enable-hi-engram")
    return Settings.parse(given)


def model_of(arguments: Any) -> tuple[str, list[int]]:
    """Its type, and its layers that have a table."""
    from sglang.srt.arg_groups.model_override_base import model_config_of

    model = model_config_of(arguments)
    if (kind := model.hf_config.model_type) not in _MODELS:
        raise refusal(f"the model's type is {kind}, but must be one of {', '.join(_MODELS)}")
    if not (layers := engram_layers(model.hf_text_config)):
        raise refusal(f"{model.model_path} has no Engram layer")
    return kind, layers


def check(arguments: Any) -> None:
    settings_of(arguments).expect_layers(model_of(arguments)[1])

    from sglang.srt.arg_groups.overrides import resolution_result
    from sglang.srt.utils import is_hip

    if arguments.model_impl not in ("auto", "sglang"):
        raise refusal(f"--model-impl is {arguments.model_impl}, but must be auto or sglang")
    device = "rocm" if is_hip() else resolution_result(arguments, "device")
    if device not in ("cuda", "cpu"):
        raise refusal(f"the device is {device}, but must be cuda or cpu")
    if (load_format := resolution_result(arguments, "load_format")) not in _LOAD_FORMATS:
        served = ", ".join(_LOAD_FORMATS)
        raise refusal(f"--load-format is {load_format}, but must be one of {served}")
    for name, served_value in _FIXED.items():
        if (value := getattr(arguments, name)) != served_value:
            flag = name.replace("_", "-")
            raise refusal(f"--{flag} is {value!r}, which cannot be used with this plug-in")
