"""The Click group. Each public module here holds one `command`, which parses and prints.

Command modules import the work inside their functions, so that `--help` stays instant.
"""

import atexit
import gc
import importlib
import pkgutil
import signal
from typing import Any

import click

from extract.base.errors import Error, SettingsError
from extract.base.memory import explaining_memory, keep_freed_memory
from extract.base.progress import reporting
from extract.base.safe_text import terminal_text
from extract.base.threads import handling_signals

EXIT_INTERRUPTED = 130
_MEMORY_ADVICE = "use a smaller batch or model, fewer workers, or a machine with more"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self._modules())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = self._modules().get(cmd_name)
        return importlib.import_module(f"{__name__}.{module}").command if module else None

    @staticmethod
    def _modules() -> dict[str, str]:
        names = [module.name for module in pkgutil.iter_modules(__path__)]
        return {name.rstrip("_").replace("_", "-"): name for name in names if name[0] != "_"}

    def invoke(self, ctx: click.Context) -> Any:
        # A scheduler's or Docker's request to stop unwinds the stack, so everything tidies up.
        sigterm_as_ctrl_c = handling_signals(signal.default_int_handler, signal.SIGTERM)
        try:
            with sigterm_as_ctrl_c, reporting("Working"), explaining_memory(_MEMORY_ADVICE):
                return super().invoke(ctx)
        except Error as error:
            raise _failure(str(error), 2 if isinstance(error, SettingsError) else 1) from error
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "ray"):  # which an ONNX bundle's environment lacks
                raise
            raise _failure(
                f"this needs {error.name}, which is not installed; without it, `caption` and "
                "`serve` take an ONNX bundle as --run, in one process"
            ) from error
        except BrokenPipeError:
            raise  # Click ends quietly, as `| head` expects.
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            raise _failure(f"{place}{error.strerror or error}") from error
        except KeyboardInterrupt as error:
            raise _failure(str(error) or "interrupted", EXIT_INTERRUPTED) from error


def _failure(message: str, status: int = 1) -> click.ClickException:
    failure = click.ClickException(terminal_text(" ".join(message.splitlines())))
    failure.exit_code = status  # type: ignore[misc]
    return failure


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="captioner")
def main() -> None:
    """From a folder of images to a trained, scored captioning model."""
    atexit.register(gc.freeze)  # or Python would walk all of torch's objects before it ends
    gc.set_threshold(50_000)  # By default it walks what is imported again and again.
    keep_freed_memory()
