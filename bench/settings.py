"""What the driver tells a suite, and how a suite declines."""

import re
from dataclasses import dataclass
from pathlib import Path


class Skip(Exception):
    """Raised by a suite that cannot run on this machine, with the reason."""


@dataclass(frozen=True)
class Settings:
    quick: bool  # small tables and few cases: shows that the suite works, gives no figure to quote
    seconds: float  # to spend on timing one case
    threads: int  # for our side and for every peer
    scratch: Path  # for checkpoints and other large files; kept between runs
    only: str = ""
    without: str = ""
    compile: bool = True  # whether the peers include torch.compile

    def wants(self, group: str, case: str = "") -> bool:
        """Whether `--only` selects this case. Ask before any costly set-up."""
        return re.search(self.only, f"{group}/{case}") is not None

    def races(self, contender: str) -> bool:
        """Whether `--without` leaves this contender in."""
        return not (self.without and re.search(self.without, contender))
