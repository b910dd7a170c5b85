"""Put IMEX's files in place."""

from imexd.base import files
from imexd.base.settings import Settings
from imexd.imex import hosts
from imexd.imex.config import Config
from imexd.peers.model import Roster


def write_hosts(settings: Settings, roster: Roster) -> None:
    if roster.hosts:
        hosts.write(settings.hosts_file, roster.hosts)


def write_files(config: Config, roster: Roster, *, skip_recovery: bool) -> None:
    """ctl reads both too, so they change only with the daemon that they describe."""
    nodes_setting = "IMEXD_STATE_DIR" if config.given_nodes_file else "IMEXD_NODES_FILE"
    files.replace(config.nodes_file, "".join(f"{node}\n" for node in roster.nodes), nodes_setting)
    changes = {"IMEX_WAIT_FOR_QUORUM": "NONE"} if skip_recovery else {}
    files.replace(config.path, config.render(roster.me.address, **changes), "IMEXD_STATE_DIR")
