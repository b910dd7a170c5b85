"""The two console scripts. The probes and the holder are dispatched before any other import."""

import os
import sys


def imexd() -> None:
    arguments = sys.argv[1:]
    command = arguments[0] if arguments else ""
    if command == "probe":
        from imexd.holder import probe

        if len(arguments) == 1:
            probe.answer("readiness")
        elif len(arguments) == 2 and arguments[1] in probe.KINDS:
            probe.answer(arguments[1])
    elif command in ("run", "hold"):
        _become_holder(arguments, alone=command == "hold")
    elif command == "observe" and "--once" not in arguments:
        _become_holder(arguments, alone=False)
    _run("main", arguments)


def compute_domain_daemon() -> None:
    arguments = sys.argv[1:]
    words = arguments[2:] if arguments[:1] == ["-v"] else arguments
    if words in (["check"], ["check", "--imex-peers"]):
        from imexd.holder import probe

        probe.answer(probe.CHECKS[len(words) - 1])
    elif "run" in words:
        _become_holder(arguments, alone=False)
    _run("driver", arguments)


def _become_holder(arguments: list[str], *, alone: bool) -> None:
    """Returns only if this process is to be a supervisor, or to print the help."""
    from imexd.holder import wire

    def setting(flag: str, variable: str) -> str:
        value = os.environ.get(variable, "")
        for word, following in zip(arguments, [*arguments[1:], ""], strict=True):
            if word == flag or word.startswith(f"{flag}="):
                value = word.partition("=")[2] or following
        return value.strip() and os.path.abspath(value.strip())

    # An observer always has a holder of its own, and so can never reach one that runs an IMEX.
    socket_path = "" if arguments[0] == "observe" else setting("--holder", "IMEXD_HOLDER")
    attaches = not alone and (socket_path or wire.CHILD_VARIABLE in os.environ)
    flags = {word.partition("=")[0] for word in arguments if word.startswith("-")}
    if attaches or flags & {"-h", "--help"}:
        return
    if alone and flags - {"--holder", "--state-dir"}:
        from imexd.cli.main import build_parser

        build_parser("hold").parse_args(arguments)  # exits on wrong usage
    from imexd.holder.loop import Loop

    state_dir = wire.state_dir(setting("--state-dir", "IMEXD_STATE_DIR"), socket_path)
    try:
        loop = Loop(state_dir, socket_path, with_supervisor=not alone)
    except OSError as error:
        from imexd.cli.hold import refusal
        from imexd.cli.service import leave_last_words

        problem = refusal(error, state_dir).problem
        leave_last_words(problem, os.environ)
        sys.exit(f"imexd: {problem}")
    sys.exit(loop.run())


def _run(module: str, arguments: list[str]) -> None:
    from imexd.holder import wire

    try:
        status = __import__(f"imexd.cli.{module}", fromlist=["main"]).main(arguments)
    except (Exception, SystemExit) as error:
        if wire.CHILD_VARIABLE in os.environ:  # so that the probe can say why
            usage = str(error.code) if isinstance(error, SystemExit) else ""
            cause, fix = " ".join(repr(error)[:300].split()), "if this lasts, read the log"
            last_words = {"is": "quit", "status": usage, "why": cause, "cause": cause, "fix": fix}
            os.write(wire.CHILD_DESCRIPTOR, wire.pack(last_words))
        raise
    sys.exit(status)
