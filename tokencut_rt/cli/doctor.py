"""`tokencut doctor`."""

import json

import typer

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.cli import options
from tokencut_rt.cli.console import print_table
from tokencut_rt.cli.settings_options import with_settings
from tokencut_rt.diagnostics.doctor import Check, describe_timings, run_checks
from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.engines.validation import create_probe_frame


@with_settings
def run_doctor(settings: options.Values, as_json: options.Json = False) -> None:
    """Show the detected hardware and libraries, the selected engine, and fixes for missing ones."""
    try:
        with TokenCut(**settings) as cut:
            cut(create_probe_frame()[0])
            timings = list(describe_timings(cut.engine))
            selection = Check("will use", f"{cut.engine}, with {cut.model.name}")
    except TokenCutError as error:
        timings, selection = [], Check("will use", "nothing", str(error))
    checks = [*run_checks(), *timings, selection]
    if as_json:
        print(json.dumps([check._asdict() for check in checks]))
    else:
        print_table(["", "found", "fix"], checks, is_numeric=False)
    raise typer.Exit(1 if selection.fix else 0)
