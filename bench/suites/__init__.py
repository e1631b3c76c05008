"""Each module here is a suite, with `run(settings: Settings) -> Iterator[Result]`.

A module whose name starts with an underscore is shared by suites, and is none itself.
"""

import pkgutil


def names() -> list[str]:
    modules = pkgutil.iter_modules(__path__)
    return [module.name for module in modules if not module.name.startswith("_")]
