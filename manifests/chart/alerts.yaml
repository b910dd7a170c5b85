# docs/monitoring.md explains each rule. Load this file once, however many installs there are.
groups:
  - name: imexd
    rules:
      # imexd's scrape targets: the chart's, a job named imexd, and any that has answered as imexd.
      - record: imexd:up
        expr: |
          max by (job, instance) (
            up{container="imexd"} or up{job="imexd"}
            or (up and on (job, instance) (imexd_info or imexd:node))
          )
      # Each target's node and rack. One that is down, or has lost its fabric, keeps its last rack.
      - record: imexd:node
        expr: |
          group by (job, instance, node, clique) (
            imexd_info{clique!=""}
            or (imexd_info and on (job, instance) imexd_phase{phase="no-fabric"} == 1)
            or on (job, instance) (imexd:node{clique!=""} and on (job, instance) imexd:up)
            or on (job, instance) imexd_info
            or on (job, instance) (imexd:node and on (job, instance) imexd:up)
            or on (job, instance) imexd:up
          )
      # A node has just one state, the first that fits, so that one fault raises one alert.
      - record: imexd:node_state
        expr: |
          label_replace(imexd:node and on (job, instance) min_over_time(imexd:up[1m]) == 0, "state", "down", "", "")
          or on (job, instance)
          label_replace(imexd:node and on (job, instance) imexd_blocker{code="restart-waiting"}, "state", "restart-waiting", "", "")
          or on (job, instance)
          label_replace(imexd:node and on (job, instance) imexd_ready == 0, "state", "not-ready", "", "")
          or on (job, instance)
          label_replace(imexd:node{clique=""}, "state", "no-fabric", "", "")
          or on (job, instance)
          label_replace(imexd:node and on (job, instance) imexd_usable == 0, "state", "unusable", "", "")
          or on (job, instance)
          label_replace(imexd:node and on (job, instance) imexd_fabric_healthy == 0, "state", "degraded", "", "")
          or on (job, instance)
          label_replace(imexd:node, "state", "usable", "", "")
      - record: imexd:rack_nodes
        expr: count by (job, clique) (group by (job, clique, node) (imexd:node{clique!=""}))
      - record: imexd:rack_usable
        expr: |
          count by (job, clique) (group by (job, clique, node) (imexd:node_state{state=~"usable|degraded"}))
          or 0 * max_over_time(imexd:rack_nodes[1d])
      # Most, and not all, so that one survivor of a bad rollout does not mean a page for each rack.
      - record: imexd:most_down
        expr: |
          2 * count by (job) (imexd:node_state{state="down"}) > count by (job) (imexd:node_state)
          or (count by (job) (last_over_time(imexd:up[1d])) unless on (job) imexd:up)

      - alert: ImexdMostSupervisorsDown
        expr: imexd:most_down or absent_over_time(imexd:up[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Most or all imexd supervisors{{ with $labels.job }} of {{ . }}{{ end }} are down or missing.
          runbook_url: docs/monitoring.md#ImexdMostSupervisorsDown
      - alert: ImexdSupervisorDown
        expr: count by (job, clique) (imexd:node_state{state="down"}) unless on (job) imexd:most_down
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: imexd does not answer on {{ $value }} of the nodes in rack {{ or $labels.clique "unknown" }}.
          description: >-
            Nodes:{{ range printf `imexd:node_state{state="down", job=%q, clique=%q}` $labels.job (or $labels.clique "") | query | sortByLabel "node" }} {{ or .Labels.node .Labels.instance }}{{ end }}
          runbook_url: docs/monitoring.md#ImexdSupervisorDown
      - alert: ImexdNotReady
        expr: count by (job, clique) (imexd:node_state{state="not-ready"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: IMEX is not ready on {{ $value }} of the nodes in rack {{ or $labels.clique "unknown" }}.
          description: >-
            Nodes:{{ range printf `imexd:node_state{state="not-ready", job=%q, clique=%q}` $labels.job (or $labels.clique "") | query | sortByLabel "node" }} {{ .Labels.node }}{{ end }}
          runbook_url: docs/monitoring.md#ImexdNotReady
      - alert: ImexdFabricUnhealthy
        expr: count by (job, clique) (imexd:node_state{state="degraded"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The NVLink fabric is not healthy on {{ $value }} of the nodes in rack {{ or $labels.clique "unknown" }}.
          description: >-
            Nodes:{{ range printf `imexd:node_state{state="degraded", job=%q, clique=%q}` $labels.job (or $labels.clique "") | query | sortByLabel "node" }} {{ .Labels.node }}{{ end }}
          runbook_url: docs/monitoring.md#ImexdFabricUnhealthy
      - alert: ImexdNodeUnusable
        expr: count by (job, clique) (imexd:node_state{state="unusable"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A job would fail on {{ $value }} of the nodes in rack {{ $labels.clique }}, although IMEX is ready.
          description: >-
            Nodes:{{ range printf `imexd:node_state{state="unusable", job=%q, clique=%q}` $labels.job $labels.clique | query | sortByLabel "node" }} {{ .Labels.node }}{{ end }}
          runbook_url: docs/monitoring.md#ImexdNodeUnusable
      # Nodes that are there but not usable have the alerts above, so this one is for those that left.
      - alert: ImexdRackShrunk
        expr: |
          (max_over_time(imexd:rack_usable[1d]) - imexd:rack_usable > 0)
          unless (imexd:rack_nodes >= max_over_time(imexd:rack_nodes[1d]))
          unless on (job) imexd:most_down
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Rack {{ $labels.clique }} has lost nodes, and has {{ $value }} fewer usable than in the last day.
          runbook_url: docs/monitoring.md#ImexdRackShrunk
      - alert: ImexdPeersDisconnected
        expr: |
          count by (job, clique) (imexd:node and on (job, instance) imexd_peers_connected < imexd_peers_expected)
          unless on (job, clique) imexd:node_state{state=~"down|restart-waiting|not-ready|unusable"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Links are missing on {{ $value }} of the nodes in rack {{ $labels.clique }}.
          runbook_url: docs/monitoring.md#ImexdPeersDisconnected
      - alert: ImexdDaemonFailed
        expr: |
          count by (job, clique, cause) (
            (increase(imexd_restarts_total{cause=~"crash|hang"}[15m]) > 0)
            * on (job, instance) group_left (clique) imexd:node
          )
        labels: {severity: warning}
        annotations:
          summary: IMEX was restarted after a {{ $labels.cause }} on {{ $value }} of the nodes in rack {{ $labels.clique }}.
          runbook_url: docs/monitoring.md#ImexdDaemonFailed
      # A node that fails makes its peers' imports fail, and has an alert of its own.
      - alert: ImexdImportErrors
        expr: |
          count by (job, clique) (imexd:node and on (job, instance) increase(imexd_import_errors_total[15m]) > 0)
          unless on (job, clique) (
            imexd:node_state{state=~"down|restart-waiting|not-ready|unusable"}
            or (imexd:node and on (job, instance) increase(imexd_restarts_total{cause=~"crash|hang"}[20m]) > 0)
          )
        labels: {severity: warning}
        annotations:
          summary: IMEX failed to import memory on {{ $value }} of the nodes in rack {{ $labels.clique }}.
          runbook_url: docs/monitoring.md#ImexdImportErrors
      - alert: ImexdRestartWaiting
        expr: count by (job, clique) (imexd:node and on (job, instance) imexd_restart_waiting_seconds > 3600)
        labels: {severity: warning}
        annotations:
          summary: A restart of IMEX has waited over an hour for jobs on {{ $value }} of the nodes in rack {{ $labels.clique }}.
          runbook_url: docs/monitoring.md#ImexdRestartWaiting
      - alert: ImexdApiErrors
        expr: count by (job) (sum by (job, instance) (rate(imexd_api_errors_total{code!~"404|409|410|422"}[5m])) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} of the imexd supervisors in {{ $labels.job }} cannot use the API server.'
          runbook_url: docs/monitoring.md#ImexdApiErrors
