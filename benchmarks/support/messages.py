"""The logger `memops`, which every message goes through.

Messages reach standard error until a host program routes them itself. To silence them:

    logging.getLogger("memops").setLevel(logging.ERROR)
"""

import logging
import os
import sys

log = logging.getLogger("memops")


def is_speaker() -> bool:
    """Tell whether this is the one process that prints, of those that `torchrun` started."""
    return os.environ.get("RANK", "0") == "0"


class StandardError(logging.Handler):
    """Prints each message, with "warning: " or "error: " before it, unless the host's root logger prints it too."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.getLogger().handlers]
        is_printed_by_host = log.propagate and (sys.stderr in streams or sys.stdout in streams)
        if not is_printed_by_host:
            prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


log.addFilter(lambda record: is_speaker() or getattr(record, "from_any_process", False))
if not log.handlers:
    log.addHandler(StandardError())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
