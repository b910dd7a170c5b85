"""The command line. Each command's module is imported only when it is run."""

import argparse
import importlib
import io
import os
import signal
import sys
from types import ModuleType

from imexd.common import settings
from imexd.common.problem import ImexdError
from imexd.version import VERSION

COMMANDS = {
    "run": "supervise nvidia-imex until SIGTERM",
    "hold": "keep nvidia-imex alive for a supervisor in another container",
    "probe": "answer a readiness, startup or liveness probe",
    "wait": "wait until this node is ready and linked to the nodes of a job",
    "verify": "share GPU memory between a job's nodes, from inside the job",
    "observe": "watch an IMEX that something else runs, and change nothing",
    "fabric": "give the verdict on this node's GPUs, or on saved nvidia-smi output",
    "dry-run": "run real supervisors on a simulated rack; needs no GPU, cluster or root",
    "status": "show this node: phase, slot, daemon, peers and links",
    "domain": "show every node of the cluster, and what is wrong",
    "upgrade": "replace the supervisors of running pods, in waves",
    "doctor": "check everything that `run` needs, and change nothing",
    "bundle": "write one .tar.gz with what a ticket needs",
    "slurm": "be Slurm's Prolog or Epilog",
}
# The settings that each command's help shows. All are accepted everywhere.
_RELEVANT = {
    "hold": ("IMEXD_STATE_DIR", "IMEXD_HOLDER"),
    "probe": ("IMEXD_STATE_DIR",),
    "wait": ("IMEXD_STATE_DIR",),
    "verify": (),
    "observe": ("IMEXD_CONFIG", "IMEXD_DRIVER_ROOT", "IMEXD_STATE_DIR", "IMEXD_HTTP"),
    "upgrade": (),
    "status": ("IMEXD_STATE_DIR",),
    "bundle": ("IMEXD_STATE_DIR",),
    "slurm": ("IMEXD_STATE_DIR", "IMEXD_NODES_FILE"),
    "fabric": ("IMEXD_DRIVER_ROOT", "IMEXD_SMI_TIMEOUT", "IMEXD_EXPECT_FABRIC"),
    "domain": ("IMEXD_DOMAIN_LABEL",),
    "dry-run": ("IMEXD_ADDRESSING", "IMEXD_READY_WHEN", "IMEXD_EXPECT_FABRIC"),
}


def flag_of(variable: str) -> str:
    return "--" + variable.removeprefix("IMEXD_").lower().replace("_", "-")


def _add_settings(command: str, parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings (each is also the variable that it names)")
    for variable, spec in settings.VARIABLES.items():
        if variable.startswith("IMEXD_"):
            shown = variable in _RELEVANT.get(command, (variable,))
            group.add_argument(
                flag_of(variable),
                dest=variable,
                nargs="?" if isinstance(spec.default, bool) else None,
                const="true" if isinstance(spec.default, bool) else None,
                help=spec.metadata["about"] if shown else argparse.SUPPRESS,
            )
    about = argparse.SUPPRESS if command in _RELEVANT else "override an IMEX key (IMEXD_SET_<KEY>)"
    group.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=about)


def _module_of(command: str) -> ModuleType:
    """Each has `add_options(parser)` and `main(options, environ)`."""
    return importlib.import_module(f"imexd.cli.{command.replace('-', '_')}")


def build_parser(only: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="imexd", description="Supervises NVIDIA's IMEX daemon.")
    parser.add_argument("--version", action="version", version=f"imexd {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command, about in COMMANDS.items():
        if only not in COMMANDS or only == command:
            subparser = commands.add_parser(
                command, help=about, description=about, allow_abbrev=False
            )
            if only in (None, command):
                _module_of(command).add_options(subparser)
            _add_settings(command, subparser)
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser(next(iter(arguments), "")).parse_args(arguments)
    flags = {name: value for name, value in vars(options).items() if name.startswith("IMEXD_")}
    environ = {**os.environ, **{name: value for name, value in flags.items() if value is not None}}
    for override in options.set:
        key, equals, value = override.partition("=")
        if not equals:
            build_parser("").error(f"--set {override}: write it as KEY=VALUE")
        environ[settings.OVERRIDE_PREFIX + key.strip()] = value
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # outside text may not fit the locale
    try:
        status: int = _module_of(options.command).main(options, environ)
        sys.stdout.flush()
    except ImexdError as error:
        print(f"imexd: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `imexd domain | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    return status
