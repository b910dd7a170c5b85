"""The files that IMEX and ctl read, for a config and a roster."""

from imexd.common.settings import Settings
from imexd.nvidia.imex.config import Config
from imexd.peers.model import Roster
from imexd.policy.state import Launch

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
