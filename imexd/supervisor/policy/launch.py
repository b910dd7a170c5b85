"""What one life of IMEX was started with. It stays as it is, whatever is configured later."""

from typing import NamedTuple


class Launch(NamedTuple):
    config_path: str
    closed_port_config_path: str  # points ctl at a port where nobody listens
    command_port: int
    files: dict[str, str]  # those that IMEX and ctl read: path and text
    shared_files: dict[str, str]  # copies for people, which another pod of the node may write too
    tls_files: list[str]
    terms: dict[str, str]  # the config keys on which a clique must agree
    given_nodes_file: str
