"""Progress bars on standard error, which stay out of the way of quick work and of log files."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(description: str, **options: Any) -> tqdm:
    """Returns a `tqdm` bar that appears only once the work has taken a while.

    In a terminal or a notebook it waits a second. Elsewhere it prints only every 20 seconds.
    `options` go to `tqdm`, and override those settings.
    """
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    pace = {"delay": 1, "mininterval": 0.2} if interactive else {"delay": 20, "mininterval": 20}
    return tqdm(desc=description, **{"leave": False, **pace, **options})
