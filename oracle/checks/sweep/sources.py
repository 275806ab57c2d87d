"""The files that a process has imported, so that results are never carried over an edit to any of them."""

import hashlib
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from oracle.adapters.loading import users_modules

#: In place of a digest: what the process read from the file is not known.
UNKNOWN = ""
#: The program that started the run, and what torch.compile writes from other sources.
_IGNORED = ("__main__", "__mp_main__", "torch._inductor.runtime.compile_tasks.")


class Sources:
    """Digests of imported files. Make it before the implementation is loaded, so that later edits are noticed."""

    def __init__(self) -> None:
        self._since = time.time()
        self._digests: dict[str, str] = {}

    def imported(self, also: Iterable[str] = ()) -> dict[str, str]:
        """A digest of each file that has been imported by now, and of those in `also`."""
        modules = (module for name, module in (users_modules() | sys.modules).items() if not name.startswith(_IGNORED))
        # Reading the attribute would make a lazy module load itself.
        paths = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        for path in (*paths, *also):
            if isinstance(path, str) and path not in self._digests:
                self._digests[path] = self._digest(path)
        return dict(self._digests)

    def _digest(self, path: str) -> str:
        try:
            digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
            return UNKNOWN if self._since <= os.path.getmtime(path) <= time.time() else digest
        except OSError:
            return "unreadable"
