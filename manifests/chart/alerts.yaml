groups:
  - name: imexd
    rules:
      - alert: ImexdNotReady
        expr: imexd_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: IMEX is not ready in pod {{ $labels.pod }}. Run `imexd domain` for the cause.
      - alert: ImexdPeersDisconnected
        expr: imexd_peers_connected < imexd_peers_expected and imexd_ready == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pod {{ $labels.pod }} is ready but lacks links. Run `imexd domain` to see which.
      - alert: ImexdDaemonFailed
        expr: increase(imexd_restarts_total{cause=~"crash|hang"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: IMEX was restarted after a {{ $labels.cause }} in pod {{ $labels.pod }}. Check its jobs.
      - alert: ImexdFabricUnhealthy
        expr: imexd_fabric_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The NVLink fabric is not healthy for pod {{ $labels.pod }}. Run `imexd fabric` there.
      - alert: ImexdApiErrors
        expr: sum without (code) (rate(imexd_api_errors_total{code!~"404|409|410|422"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pod {{ $labels.pod }} cannot use the API server, so it misses changes to its peers.
      - alert: ImexdImportErrors
        expr: increase(imexd_import_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: IMEX failed to import memory in pod {{ $labels.pod }}. Run `imexd status` there.
