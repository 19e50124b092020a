"""Federated learning with differential privacy, secure aggregation and an auditable ledger.

`__init__.pyi` lists the names. Each is imported on first use, so that the command line and the
audit start without torch.
"""

from typing import Any

import lazy_loader

__version__ = "0.2.0.dev0"
SOFTWARE = f"veilfed {__version__}"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    found = _load(name)
    from veilfed.errors import public

    globals()[name] = found = found if isinstance(found, type) else public(found)
    return found
