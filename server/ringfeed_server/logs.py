"""The command line's log, on standard error. A record is one line, whatever its message holds."""

import json
import logging
import sys
from datetime import UTC, datetime

from ringfeed_server.terminal import ERASE_LINE, plain


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # The reason for an exit reads like any other command's.
        fatal = record.levelno == logging.CRITICAL
        prefix = (
            "ringfeed:" if fatal else f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname}"
        )
        lines = [f"{prefix} {record.getMessage()}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).splitlines()
        return (ERASE_LINE if sys.stderr.isatty() else "") + "\n".join(map(plain, lines))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(form: str = "text", level: str = "warning") -> None:
    """`level` is for ringfeed's own records. Other libraries log their warnings and errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if form == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("ringfeed").setLevel(level.upper())
