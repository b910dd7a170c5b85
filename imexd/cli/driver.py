"""`compute-domain-daemon`: the command line and the pod of NVIDIA's DRA driver, from v25.8."""

import argparse
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from imexd.cli.run import supervise
from imexd.common import settings
from imexd.common.problem import ImexdError, SettingError
from imexd.holder import probe

TEMPLATE = "/imexd/imexd.cfg.tmpl"
_STATIC_DAEMON = "COMPUTE_DOMAIN_DAEMONSET_UID"  # from a proposal that is in no release
_DEBUG_VERBOSITY = 6  # the driver's default is 4
_CLIQUES, _NAMES = "ComputeDomainCliques", "IMEXDaemonsWithDNSNames"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="compute-domain-daemon", description="imexd, as NVIDIA's DRA driver starts it."
    )
    parser.add_argument("-v", "--v", metavar="N", default=os.environ.get("LOG_VERBOSITY", ""))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="supervise nvidia-imex until SIGTERM")
    commands.add_parser("check", help="answer the pod's probes").add_argument(
        "--imex-peers",
        nargs="?",
        const=True,
        type=settings.boolean,
        metavar="BOOL",
        help="also fail on a version, nodes-file or authentication fault with a peer",
    )
    options = parser.parse_args(arguments)
    if options.command == "check":
        probe.answer("check-peers" if options.imex_peers else "check")
    verbose = options.v.isdecimal() and int(options.v) >= _DEBUG_VERBOSITY
    return supervise({"IMEXD_LOG_LEVEL": "debug" if verbose else "info", **os.environ}, load)


def is_driver_pod(environ: Mapping[str, str]) -> bool:
    from_driver = "COMPUTE_DOMAIN_NAME" in environ or _STATIC_DAEMON in environ
    return from_driver and "IMEXD_PEERS" not in environ


def load(environ: Mapping[str, str]) -> settings.Settings:
    if environ.get(_STATIC_DAEMON) and not environ.get("COMPUTE_DOMAIN_UUID"):
        raise SettingError(
            f"this pod has {_STATIC_DAEMON}, so it is one of the driver's static daemons, "
            "which serve all ComputeDomains of a node; imexd cannot stand in for those",
            "keep NVIDIA's daemon image, or use the driver's host-managed mode with imexd's chart",
        )
    if "FEATURE_GATES" not in environ and not environ.get("POD_NAME"):
        raise SettingError(
            "this pod has neither FEATURE_GATES nor POD_NAME, so it is one of NVIDIA's driver "
            "v25.3, in which imexd cannot stand in for the daemon",
            "upgrade the driver to v25.8 or later, or keep NVIDIA's daemon image",
        )
    if not environ.get("COMPUTE_DOMAIN_UUID"):
        raise ImexdError(
            "no-cdi",
            "COMPUTE_DOMAIN_UUID is not set, so the driver's edits did not reach this container",
            "enable CDI in the container runtime",
        )
    template = environ.get("IMEXD_CONFIG") or TEMPLATE
    defaults = {
        "IMEXD_PEERS": "clique",
        "IMEXD_CONFIG": template,
        "IMEXD_NODES_FILE": str(Path(template).parent / "nodes.cfg"),
    }
    loaded = settings.load(
        defaults | {name: v for name, v in environ.items() if v or name not in defaults}
    )
    return _for_release(loaded, environ) if loaded.peers == "clique" else loaded


def _for_release(loaded: settings.Settings, environ: Mapping[str, str]) -> settings.Settings:
    gates = settings.pairs("FEATURE_GATES", environ.get("FEATURE_GATES", ""))
    # The controller lists every feature gate that it knows. Only v25.8 knows names but not cliques.
    v25_8 = _NAMES in gates and _CLIQUES not in gates
    is_on = {gate: value.lower() in ("true", "t", "1") for gate, value in gates.items()}
    cliques, names = is_on.get(_CLIQUES, not v25_8), is_on.get(_NAMES, True)
    if cliques and not names:
        raise SettingError(
            f"{_NAMES}={gates[_NAMES]}, but the members of a ComputeDomainClique use slot names",
            f"in the driver's chart, turn that feature gate on, or {_CLIQUES} off",
        )
    return dataclasses.replace(
        loaded,
        rows_in_domain=not cliques,
        may_patch_pod=not v25_8,
        addressing=loaded.addressing if names else "ips",
    )
