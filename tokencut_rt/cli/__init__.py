"""The `tokencut` command. Results go to stdout and messages to stderr.

The exit status is 0 on success, 1 if any input failed, and 2 for a usage error.
"""

import gc
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tokencut_rt import __version__
from tokencut_rt.cli import (
    bench,
    detect,
    doctor,
    evaluate,
    export,
    fit,
    gallery,
    label,
    live,
    train,
    video,
)
from tokencut_rt.cli.console import MessageHandler, print_error, print_message, sanitise_text
from tokencut_rt.errors import SettingsError, TokenCutError


class _SanitisingGroup(TyperGroup):
    """Sanitises the usage errors that Typer prints, which quote arguments that may hold passwords."""

    def make_context(self, *arguments: Any, **options: Any) -> Any:
        with _sanitise_usage_errors():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: Any) -> object:
        with _sanitise_usage_errors():
            return super().invoke(ctx)


@contextmanager
def _sanitise_usage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the class is Click's or Typer's, depending on Typer's version
        if hasattr(error, "format_message") and hasattr(error, "message"):
            error.message = sanitise_text(error.message)
        raise


app = typer.Typer(
    cls=_SanitisingGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command("detect")(detect.run_detect)
app.command("video")(video.run_video)
app.command("live")(live.run_live)
app.command("label")(label.run_label)
app.command("gallery")(gallery.run_gallery)
app.command("export")(export.run_export)
app.command("bench")(bench.run_bench)
app.command("eval")(evaluate.run_evaluate)
app.command("fit")(fit.run_fit)
app.command("train")(train.run_train)
app.command("doctor")(doctor.run_doctor)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Find and segment objects with no labels."""
    if version:
        print(__version__)
        raise typer.Exit


def _expand_home(argument: str) -> str:
    """Expand `~`, which a shell does not do in quotes or `--out=~/x`, nor a service manager at all."""
    option, equals, value = argument.partition("=")
    if argument.startswith("--") and equals:
        return f"{option}={_expand_home(value)}"
    return argument if os.path.lexists(argument) else os.path.expanduser(argument)


def main() -> None:
    # oneDNN caches kernels per image size. The limit is process-wide, so only the CLI sets it.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "200")
    gc.set_threshold(50_000)  # imports allocate many objects and little garbage
    log = logging.getLogger("tokencut_rt")
    log.handlers = [MessageHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    try:
        app(label.fill_ray_address(list(map(_expand_home, sys.argv[1:]))), prog_name="tokencut")
    except (TokenCutError, OSError, MemoryError) as error:
        print_error(f"out of memory: {error}" if isinstance(error, MemoryError) else error)
        sys.exit(2 if isinstance(error, SettingsError) else 1)
    except Exception:
        print_message(traceback.format_exc().rstrip())  # the default hook would print passwords
        sys.exit(1)
    finally:
        # Collecting Numba's objects at exit would take a quarter of a short run. With PyTorch they
        # must be collected, because its extensions report uncollected objects as leaks.
        if "torch" not in sys.modules:
            gc.freeze()
