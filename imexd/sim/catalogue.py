"""The scenarios' names, apart from their code so that `--help` need not load it."""

SCENARIOS = {
    "no-fabric": "the GPUs have no multi-node NVLink, so nothing is started",
    "slow-fabric": "one node's fabric stays In Progress for a while",
    "crash": "one IMEX is killed",
    "hang": "one IMEX freezes",
    "replace-node": "one pod is replaced, and comes back with a new address",
    "partition": "two nodes lose the network between them, and get it back",
    "two-racks": "two cliques share one domain",
    "api-outage": "the API server goes away, and a container restarts meanwhile",
}
