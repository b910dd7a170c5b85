"""`compute-domain-daemon`: the command line and the pod of NVIDIA's current DRA driver."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path

from imexd import probe, settings
from imexd.cli.run import supervise
from imexd.problem import ImexdError, SettingError

TEMPLATE = "/imexd/imexd.cfg.tmpl"
_DEBUG_VERBOSITY = 6  # the driver's default is 4
_NEEDED_GATES = {
    "ComputeDomainCliques": "imexd keeps its row only in a ComputeDomainClique",
    "IMEXDaemonsWithDNSNames": "the members of a ComputeDomainClique use slot names",
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="compute-domain-daemon", description="imexd, as NVIDIA's DRA driver starts it."
    )
    parser.add_argument("-v", "--v", metavar="N", default=os.environ.get("LOG_VERBOSITY", ""))
    parser.add_argument("command", choices=("run", "check"))
    options = parser.parse_args(arguments)
    if options.command == "check":
        probe.answer("check")
    verbose = options.v.isdecimal() and int(options.v) >= _DEBUG_VERBOSITY
    return supervise({"IMEXD_LOG_LEVEL": "debug" if verbose else "info", **os.environ}, load)


def is_driver_pod(environ: Mapping[str, str]) -> bool:
    return "COMPUTE_DOMAIN_NAME" in environ and "IMEXD_PEERS" not in environ


def load(environ: Mapping[str, str]) -> settings.Settings:
    if not environ.get("COMPUTE_DOMAIN_UUID"):
        raise ImexdError(
            "no-cdi",
            "COMPUTE_DOMAIN_UUID is not set, so the driver's edits did not reach this container",
            "enable CDI in the container runtime",
        )
    gates = settings.pairs("FEATURE_GATES", environ.get("FEATURE_GATES", ""))
    for gate, reason in _NEEDED_GATES.items():
        if gates.get(gate, "true").lower() not in ("true", "t", "1"):
            raise SettingError(
                f"the feature gate {gate}={gates[gate]} is not supported: {reason}",
                "turn it on in the driver's chart, or keep NVIDIA's daemon image",
            )
    template = environ.get("IMEXD_CONFIG") or TEMPLATE
    defaults = {
        "IMEXD_PEERS": "clique",
        "IMEXD_CONFIG": template,
        "IMEXD_NODES_FILE": str(Path(template).parent / "nodes.cfg"),
    }
    return settings.load(
        defaults | {name: v for name, v in environ.items() if v or name not in defaults}
    )
