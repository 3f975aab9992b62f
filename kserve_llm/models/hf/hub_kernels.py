"""transformers downloads kernels from the hub and runs them. That is remote code, so it needs --trust_remote_code."""

import os
from typing import Any, NoReturn

from transformers.integrations import hub_kernels

_SWITCH = "USE_HUB_KERNELS"
_users_switch, _download = os.environ.get(_SWITCH, "1"), getattr(hub_kernels, "get_kernel_hub", None)


def allow_hub_kernels(allowed: bool) -> None:
    """For the whole process, since some layers ask for their kernel only when they first run."""
    os.environ[_SWITCH] = _users_switch if allowed else "0"
    # Some quantizers and models ignore the switch. They all download through this function.
    vars(hub_kernels)["get_kernel_hub"] = _download if allowed else _refuse


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ImportError(f"it needs the kernel {name} from the hub")
