"""`imexd upgrade`: make the plan, say it, and run its waves."""

import argparse
import re
import time
from collections.abc import Mapping

from imexd.cli.options import duration
from imexd.common.problem import ImexdError, SettingError
from imexd.common.text import counted, listed
from imexd.kube.api import Api, ApiError
from imexd.upgrade.install import Install
from imexd.upgrade.pods import Pod, has_holder, waves
from imexd.upgrade.wave import Wave, describe


def _say(line: str) -> None:
    print(line, flush=True)


def _image(text: str) -> str:
    if not re.fullmatch(r"\w[\w.:/@\[\]-]{0,500}", text := text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not an image, such as REGISTRY/imexd:0.3.0")
    return text


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--image", type=_image, metavar="REF", help="the new image (default: the DaemonSet's)")
    add("-n", "--namespace", default="", metavar="NAME", help="where imexd is installed")
    add("--daemonset", default="", metavar="NAME", help="which install, if there are several")
    add("--clique", metavar="ID", help="upgrade only this rack, by clique or name")
    add("--timeout", type=duration, default=300, help="for one wave (default: 300 s)")
    add("--dry-run", action="store_true", help="show the waves, and change nothing")
    add("--context", help="the kubeconfig context to use")
    add("--kubeconfig", metavar="FILE", help="as for kubectl")


def main(options: argparse.Namespace, _: Mapping[str, str]) -> int:
    api = Api(options.context, options.kubeconfig)
    install = Install(api, options.namespace, options.daemonset)
    image = options.image or install.image
    pods = [
        pod for pod in install.pods().values() if options.clique in (None, pod.clique, pod.rack)
    ]
    if options.clique is not None and not pods:
        cause = f"no pod of {install.name} is in clique {options.clique}"
        raise SettingError(
            cause, "give a rack's name or its whole clique, as `imexd domain` shows them"
        )
    behind = [pod for pod in pods if pod.image != image or pod.unfinished]
    in_place = options.image or has_holder(install.template)  # the 0.1 image cannot use a holder
    able = [pod for pod in behind if in_place and has_holder(pod.resource)]
    plan = list(waves([pod for pod in able if pod.is_running or pod.unfinished]))
    count = sum(map(len, plan))
    _say(f"{install.name}: {count} of {counted(len(pods), 'pod')} to upgrade to {image}")
    if idle := [pod.name for pod in able if not pod.is_running and not pod.unfinished]:
        _say(f"Left alone, since they or their nodes are not running: {listed(idle, 20)}")
    unable = {pod.name for pod in behind} - {pod.name for pod in able}
    unable |= {pod.name for pod in install.outdated(pods)}
    _list_replacements(install, [pod for pod in pods if pod.name in unable])
    if image != install.image:
        _say(f"New pods will still get {install.image}, until you change the DaemonSet.")
    try:
        for number, members in enumerate(plan, 1):
            names = listed([pod.name for pod in members])
            _say(f"Wave {number} of {len(plan)}, {counted(len(members), 'pod')}: {names}")
            if not options.dry_run:
                _run(Wave(install, members, options.timeout, _say), image, number)
    except (KeyboardInterrupt, ApiError):
        _say("Interrupted. Run it again: it will finish this wave, or put it back.")
        raise
    _say("Nothing was changed." if options.dry_run or not plan else "Done.")
    return 0


def _list_replacements(install: Install, pods: list[Pod]) -> None:
    if pods:
        _say("These need a new pod to match the DaemonSet. That ends IMEX, so drain them first:")
    for rack in sorted({pod.rack for pod in pods}):
        names = " ".join(pod.name for pod in pods if pod.rack == rack)
        _say(f"  kubectl -n {install.namespace} delete pod {names}  # {rack}")


def _run(wave: Wave, image: str, number: int) -> None:
    began = time.monotonic()
    if not (troubles := wave.upgrade(image, is_first=number == 1)):
        _say(f"  passed in {time.monotonic() - began:.0f} s")
        return
    _say(f"  failed: {describe(troubles)}\n  putting it back")
    if worse := wave.put_back():
        fix = f"see `imexd domain`. Putting the wave back did not mend {describe(worse)}"
    else:
        fix = "correct that, and run this again. The wave has its earlier image and health back"
    fix += ", and the waves before it keep the new image" if number > 1 else ""
    raise ImexdError("upgrade-failed", f"wave {number} failed: {describe(troubles)}", fix)
