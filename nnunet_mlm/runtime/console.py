"""Console output for the entry points. It changes process state, so the library never calls it."""

import logging
import sys
import warnings
from types import TracebackType

from nnunet_mlm.errors import DISK_FULL_ERRORS, InputError, format_error


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Print `record` to standard output."""
        from tqdm import tqdm  # Imported late, to keep `--help` fast.

        tqdm.write(self.format(record))  # It redraws an active progress bar below the line.
        sys.stdout.flush()


def configure_console_logging() -> None:
    """Print the package's log records from INFO up to standard output. Further calls have no effect."""
    logger = logging.getLogger("nnunet_mlm")
    if not any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
        logger.addHandler(_ConsoleHandler())
        logger.setLevel(logging.INFO)
    # timm raises it during nnU-Net's trainer search, and users cannot act on it.
    warnings.filterwarnings("ignore", "`torch.jit.interface` is deprecated", FutureWarning)


def install_exception_hook() -> None:
    """Print an uncaught `InputError` or disk-full error as one message, without a traceback."""
    previous_hook = sys.excepthook

    def handle_exception(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, InputError) or getattr(error, "errno", None) in DISK_FULL_ERRORS:
            print(format_error(error), file=sys.stderr)
        else:
            previous_hook(error_type, error, traceback)

    sys.excepthook = handle_exception
