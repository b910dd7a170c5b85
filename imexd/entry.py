"""The two console scripts. Probes run every second, so they are answered before other imports."""

import sys


def imexd() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["probe"]:
        from imexd import probe

        if len(arguments) == 1:
            probe.answer("readiness")
        elif len(arguments) == 2 and arguments[1] in probe.KINDS:
            probe.answer(arguments[1])

    from imexd.cli.main import main

    sys.exit(main(arguments))


def compute_domain_daemon() -> None:
    arguments = sys.argv[1:]
    if arguments == ["check"] or (arguments[:1] == ["-v"] and arguments[2:] == ["check"]):
        from imexd import probe

        probe.answer("check")

    from imexd.cli.driver import main

    sys.exit(main(arguments))
