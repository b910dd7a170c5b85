rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'imexd_ready{pod="good"}', values: 0 0 1+0x30}
      - {series: 'imexd_peers_expected{pod="good"}', values: 17+0x30}
      - {series: 'imexd_peers_connected{pod="good"}', values: 17 16 16 17+0x30}
      - {series: 'imexd_restarts_total{pod="good",cause="nodes-changed"}', values: 0+1x30}
      - {series: 'imexd_fabric_healthy{pod="good"}', values: 0 0 0 1+0x30}
      - {series: 'imexd_api_errors_total{pod="good",code="409"}', values: 0+1x30}
      - {series: 'imexd_ready{pod="down"}', values: 0+0x30}
      - {series: 'imexd_peers_expected{pod="down"}', values: 17+0x30}
      - {series: 'imexd_peers_connected{pod="down"}', values: 0+0x30}
      - {series: 'imexd_restarts_total{pod="down",cause="crash"}', values: 0+0x14 1+0x15}
      - {series: 'imexd_fabric_healthy{pod="down"}', values: 0+0x30}
      - {series: 'imexd_ready{pod="cut"}', values: 1+0x30}
      - {series: 'imexd_peers_expected{pod="cut"}', values: 17+0x30}
      - {series: 'imexd_peers_connected{pod="cut"}', values: 16+0x30}
      - {series: 'imexd_api_errors_total{pod="cut",code="0"}', values: 0+2x30}
      - {series: 'imexd_import_errors_total{pod="good"}', values: 3+0x30}
      - {series: 'imexd_import_errors_total{pod="cut"}', values: 0+0x14 2+0x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: ImexdImportErrors}
      - eval_time: 20m
        alertname: ImexdImportErrors
        exp_alerts:
          - exp_labels: {severity: warning, pod: cut}
            exp_annotations:
              summary: IMEX failed to import memory in pod cut. Run `imexd status` there.
      - {eval_time: 34m, alertname: ImexdImportErrors}
      - {eval_time: 4m, alertname: ImexdNotReady}
      - eval_time: 20m
        alertname: ImexdNotReady
        exp_alerts:
          - exp_labels: {severity: critical, pod: down}
            exp_annotations:
              summary: IMEX is not ready in pod down. Run `imexd domain` for the cause.
      - eval_time: 20m
        alertname: ImexdPeersDisconnected
        exp_alerts:
          - exp_labels: {severity: warning, pod: cut}
            exp_annotations:
              summary: Pod cut is ready but lacks links. Run `imexd domain` to see which.
      - eval_time: 20m
        alertname: ImexdDaemonFailed
        exp_alerts:
          - exp_labels: {severity: warning, pod: down, cause: crash}
            exp_annotations:
              summary: IMEX was restarted after a crash in pod down. Check its jobs.
      - eval_time: 20m
        alertname: ImexdFabricUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, pod: down}
            exp_annotations:
              summary: The NVLink fabric is not healthy for pod down. Run `imexd fabric` there.
      - eval_time: 20m
        alertname: ImexdApiErrors
        exp_alerts:
          - exp_labels: {severity: warning, pod: cut}
            exp_annotations:
              summary: Pod cut cannot use the API server, so it misses changes to its peers.
