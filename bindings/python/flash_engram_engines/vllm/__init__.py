"""The plug-in for vLLM: `--additional-config '{"flash_engram": {...}}'`.

With that key, the config names a worker of ours, and all else happens there.
"""

import functools
from typing import Any

from ..settings import is_named_in


def register() -> None:
    """vLLM's entry point. It is called before there is a config, so it waits for one."""
    from vllm.config import VllmConfig

    resolve = VllmConfig.__post_init__

    @functools.wraps(resolve)
    def resolve_with_plugin(config: Any) -> None:
        keys = config.additional_config if isinstance(config.additional_config, dict) else ()
        if not any(is_named_in(str(key)) for key in keys):
            return resolve(config)
        from .config import adopt

        adopt(config, resolve)

    VllmConfig.__post_init__ = resolve_with_plugin
