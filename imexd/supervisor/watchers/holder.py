"""Turn what the holder says into events."""

from collections.abc import Callable

import anyio
import structlog

from imexd.common.problem import Problem
from imexd.holder import probe, wire
from imexd.nvidia.imex import failures
from imexd.nvidia.imex.log import DaemonLog, last_errors
from imexd.process.spawn import CANNOT_EXECUTE_FIX
from imexd.supervisor.effects.holder import HolderLink
from imexd.supervisor.policy import events
from imexd.supervisor.policy.state import Run, State

log = structlog.get_logger()


class HolderWatch:
    def __init__(
        self, link: HolderLink, state: State, post: Callable[[events.Event], None]
    ) -> None:
        self._link, self._state, self._post = link, state, post
        self._log = DaemonLog()
        self._inspections: list[tuple[anyio.Event, wire.Message]] = []
        if link.greeting["last_end"]:
            log.info(f"the last supervisor {link.greeting['last_end']}")
        self.take(link.greeting)

    async def follow(self) -> None:
        """Returns when the holder is gone."""
        while True:
            for message in self._link.receive():
                self.take(message)
            if self._link.lost:
                return
            await anyio.wait_readable(self._link.socket)

    async def inspect(self, port: int) -> wire.Message:
        """Who listens on the port, and whether IMEX is stopped. Waits for as long as it takes."""
        waiting: tuple[anyio.Event, wire.Message] = anyio.Event(), {}
        self._inspections.append(waiting)
        try:
            self._link.send("inspect", port=str(port))
            await waiting[0].wait()
        finally:
            self._inspections.remove(waiting)
        return waiting[1]

    def take(self, message: wire.Message) -> None:
        if message["is"] == "output":
            news = self._log.feed(wire.raw(message["text"]), int(message["missed"]))
            errors, run = news.import_errors, self._state.run
            if any(news) or (run and not run.serving):
                last = errors[-1] if errors else ""
                self._post(events.DaemonSpoke(news.version, news.of_links, len(errors), last))
        elif message["is"] == "state":
            self._take_state(message)
        elif message["is"] == "inspect":
            for answered, answer in self._inspections:
                answer.update(message)
                answered.set()

    def _take_state(self, message: wire.Message) -> None:
        run, ended = self._state.run, None
        self._link.closing = bool(message["closing"])
        if message["error"]:
            ended = Problem("cannot-execute", message["error"], CANNOT_EXECUTE_FIX)
        elif message["exit"]:
            self._log.finish()
            ended = failures.explain(
                int(message["exit"]),
                last_errors(wire.raw(message["last_output"])),
                served=bool(run and run.was_ready),
                imex=self._state.version,
                driver=self._state.fabric.reading.driver,
                device_problems=self._state.troubles.get("devices", ()),
            )
        trouble = message["folder_trouble"]
        fix = "make the state folder writable and give it free space; `imexd probe` is still right"
        problems = (Problem("unwritable", f"cannot keep {trouble}", fix),) if trouble else ()
        self._post(events.Troubled("holder", problems))
        self._post(
            events.HolderSaid(
                int(message["run"]),
                int(message["pid"]) if message["pid"] else None,
                bool(message["killed"]),
                bool(message["closing"]),
                int(message["restarts"]),
                ended,
                not message["error"],
                bool(ended and run and _job_is_over(run)),
            )
        )


def _job_is_over(run: Run) -> bool:
    given = run.launch.given_nodes_file
    return bool(given) and probe.signature(given) != run.given_signature
