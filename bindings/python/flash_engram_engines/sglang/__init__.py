"""The plug-in for SGLang: `--enable-hi-engram --hi-engram-config '{"backend": "flash_engram"}'`.

SGLang imports the target of every hook, and only logs what goes wrong in an entry point. So the
entry point hooks two functions of its configuration, and those refuse or install the rest.
"""

from typing import Any

from ..settings import is_named_in, release_of

RELEASE = "1.0"


def register() -> None:
    """SGLang's entry point."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    HookRegistry.register("sglang.srt.server_args.ServerArgs.check_server_args", _after_check)
    if release_of("sglang") == RELEASE:
        HookRegistry.register("sglang.srt.runtime_context.publish", _after_publish)


def _is_asked_for(arguments: Any) -> bool:
    """Also by a config that is malformed, which SGLang would ignore for DeepSeek."""
    return is_named_in(str(getattr(arguments, "hi_engram_config", None)))


def _after_check(_: None, arguments: Any) -> None:
    if _is_asked_for(arguments):
        from .config import check

        check(arguments)


def _after_publish(_: Any, server_args: Any, *, role: str, **options: Any) -> None:
    if role == "scheduler" and _is_asked_for(server_args):
        from .config import model_of, settings_of
        from .hooks import install

        install(settings_of(server_args), *model_of(server_args))
