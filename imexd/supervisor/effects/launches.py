"""Work out the files of a launch, and what a running one lacks of today's config."""

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.common.text import listed
from imexd.nvidia.imex.config import Config
from imexd.peers.model import Roster
from imexd.supervisor.policy.launch import Launch

_CLOSED_PORT = "1"
_TERMS = "SERVER_PORT", "IMEX_CMD_PORT", "IMEX_ENABLE_AUTH_ENCRYPTION"


def plan(config: Config, roster: Roster, settings: Settings, *, skip_recovery: bool) -> Launch:
    address, nodes = roster.me.address, "".join(f"{node}\n" for node in roster.nodes)
    changes = {"IMEX_WAIT_FOR_QUORUM": "NONE"} if skip_recovery else {}
    # Written now, because the disk may be full by the time that it is needed.
    closed_port = config.render(address, IMEX_CMD_PORT=_CLOSED_PORT, IMEX_CMD_UNIX_DOMAIN_PATH="")
    closed_port_path = str(settings.state_dir / "ctl-check.cfg")
    shared = {}
    if config.shared_copies:
        texts = config.render_shared(address), nodes
        shared = dict(zip(map(str, config.shared_copies), texts, strict=True))
    return Launch(
        str(config.path),
        closed_port_path,
        config.command_port,
        {
            str(config.nodes_file): nodes,
            str(config.path): config.render(address, **changes),
            closed_port_path: closed_port,
        },
        shared,
        config.tls_files(),
        {key: config.values.get(key) or "0" for key in _TERMS},
        str(config.given_nodes_file or ""),
    )


def drift(running: Launch, today: Launch) -> Problem | None:
    """Names keys and no values: this reaches the HTTP port."""
    old, new = (set(each.files[each.config_path].split("\n")) for each in (running, today))
    keys = sorted({line.partition("=")[0] for line in old ^ new if not line.startswith("#")})
    if not keys:
        return None
    return Problem(
        "config-differs",
        f"IMEX runs with another {listed(keys)} than is configured now",
        "it takes effect at IMEX's next start; drain the node and restart imexd whole, or undo it",
    )
