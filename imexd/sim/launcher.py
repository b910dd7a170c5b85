"""What each simulated executable runs."""

import os
import sys

from imexd.sim.knobs import Knobs


def launch(root: str, name: str, arguments: list[str]) -> None:
    knobs = Knobs(root)
    if name == "nvidia-smi":
        from imexd.sim.nvidia_smi import main
    elif name == "nvidia-imex-ctl":
        from imexd.sim.nvidia_imex_ctl import main
    elif "--version" in arguments:
        print(f"IMEX version is: {knobs['version']}")
        return
    else:
        knobs.record(
            "start", os.getpid()
        )  # before the imports, which are not the supervisor's time
        from imexd.sim.nvidia_imex import main
    status = main(knobs, arguments)
    sys.stdout.flush()
    os._exit(status)
