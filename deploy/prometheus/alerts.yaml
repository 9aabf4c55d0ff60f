groups:
  - name: messina
    rules:
      - alert: MessinaReplicaDown
        # A target is ours if its job has our name, or if it has served our metrics within a day.
        expr: |
          max by (job, instance) (
            up{job=~".*messina.*"} or up and on (job, instance) last_over_time(messina_build_info[1d])) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not answered Prometheus for 5 minutes"
          runbook_url: docs/troubleshooting.md#messinareplicadown

      - alert: MessinaReplicasDisagree
        # Replicas are scraped at different moments, so they seem to differ while routes change all the time.
        # One that is stuck does not change with the others, and so still sets this off.
        expr: |
          count by (job, namespace) (count_values by (job, namespace) ("digest", messina_routes_digest)) > 1
            unless min by (job, namespace) (changes(messina_routes_digest[15m])) >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The replicas of {{ $labels.job }} have had different routes for 15 minutes"
          runbook_url: docs/troubleshooting.md#messinareplicasdisagree

      - alert: MessinaDiscoveryStale
        expr: max by (instance) (messina_watch_unhealthy_seconds) > 300
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not heard from the API server for 5 minutes"
          runbook_url: docs/troubleshooting.md#messinadiscoverystale

      - alert: MessinaMostRoutesRemoved
        # There is no `for`, since the drain begins after the removal grace.
        expr: sum by (instance) (increase(messina_mass_removals_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} lost most of its routes after an API server outage"
          runbook_url: docs/troubleshooting.md#messinamostroutesremoved

      - alert: MessinaRouteWithoutBackend
        expr: max by (tenant) (messina_routes_without_backend) > 0
        # Longer than a node takes to restart.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A route of {{ $labels.tenant }} has no backend"
          runbook_url: docs/troubleshooting.md#messinaroutewithoutbackend

      - alert: MessinaDialsFailing
        expr: |
          sum by (tenant) (rate(messina_dial_failures_total[5m]))
            > 0.1 * sum by (tenant) (rate(messina_dial_duration_seconds_count[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Dials to backends of {{ $labels.tenant }} keep failing"
          runbook_url: docs/troubleshooting.md#messinadialsfailing

      - alert: MessinaBackendEjected
        # A node that keeps recovering and failing again is seldom ejected for long.
        expr: |
          max by (tenant) (messina_backends_ejected) > 0
            or max by (tenant) (increase(messina_ejections_total[5m])) > 3
        # Longer than a node takes to restart.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A backend of {{ $labels.tenant }} keeps failing new clients"
          runbook_url: docs/troubleshooting.md#messinabackendejected

      - alert: MessinaObjectsRefused
        # Ingresses that ask for TLS termination are expected on a class shared with HAProxy.
        expr: max by (tenant, reason) (messina_refused_objects{reason!="not_passthrough"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "An object of {{ $labels.tenant }} is refused: {{ $labels.reason }}"
          runbook_url: docs/troubleshooting.md#messinaobjectsrefused

      - alert: MessinaHostIdContested
        expr: max by (instance) (messina_contested_host_ids) > 0
        # The next new replica may give the id to the wrong tenant, so this can't wait long.
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a bare host id that is claimed twice"
          runbook_url: docs/troubleshooting.md#messinahostidcontested

      - alert: MessinaClusterStale
        expr: max by (tenant, domain) (messina_cluster_stale) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.domain }} can't be asked for its nodes, so changes to them are not followed"
          runbook_url: docs/troubleshooting.md#messinaclusterstale

      - alert: MessinaCertificateExpiring
        expr: min by (tenant, domain) (messina_metadata_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The /metadata certificate of {{ $labels.domain }} has under 14 days left"
          runbook_url: docs/troubleshooting.md#messinacertificateexpiring

      - alert: MessinaLoginCertificateExpiring
        expr: |
          min by (tenant, domain, certificate) (messina_login_certificate_expiry_timestamp_seconds) - time()
            < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of the login to {{ $labels.domain }} has under 14 days left"
          runbook_url: docs/troubleshooting.md#messinalogincertificateexpiring

      - alert: MessinaCloseBurst
        expr: |
          sum by (instance) (increase(messina_connections_ended_total{
            outcome=~"client_closed|client_error|backend_closed|backend_error|idle_timeout|panicked"}[2m]))
            > 100 + 0.5 * sum by (instance) (max_over_time(messina_connections_open[5m]))
          unless on (instance) max_over_time(messina_drain_state{phase="closing"}[5m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost over half of its connections outside a drain"
          runbook_url: docs/troubleshooting.md#messinacloseburst

      - alert: MessinaNearLimit
        expr: |
          sum by (instance) (messina_connections_open) > 0.8 * max by (instance) (messina_connections_limit)
          or max by (instance, tenant) (messina_connections_open > 0.8 * messina_tenant_connections_limit)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near the connection limit{{ with $labels.tenant }} of {{ . }}{{ end }}"
          runbook_url: docs/troubleshooting.md#messinanearlimit

      - alert: MessinaReloadFailed
        expr: min by (instance) (messina_config_last_reload_successful) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't read its config file, and would not start again"
          runbook_url: docs/troubleshooting.md#messinareloadfailed

      - alert: MessinaHandoverFailed
        expr: sum by (instance) (increase(messina_handovers_total{result="failure"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A hand-over failed on {{ $labels.instance }}"
          runbook_url: docs/troubleshooting.md#messinahandoverfailed

      - alert: MessinaGuardMissing
        expr: max by (instance) (messina_guard_missing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The node of {{ $labels.instance }} has no guard, so its removal would not wait for its drain"
          runbook_url: docs/troubleshooting.md#messinaguardmissing

      - alert: MessinaWorkerStalled
        # Prometheus 3 writes the bound as 1.0.
        expr: |
          sum by (instance) (increase(messina_worker_lateness_seconds_count[15m]))
            - sum by (instance) (increase(messina_worker_lateness_seconds_bucket{le=~"1|1.0"}[15m])) > 0.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} relayed nothing on a thread for over a second"
          runbook_url: docs/troubleshooting.md#messinaworkerstalled

  - name: messina-tenants
    rules:
      - record: tenant:messina_connections_served:ratio_rate5m
        expr: |
          sum by (tenant) (rate(messina_dial_duration_seconds_count[5m]))
            / (sum by (tenant) (rate(messina_dial_duration_seconds_count[5m]))
              + sum by (tenant) (rate(messina_connections_ended_total{
                outcome=~"limit_total|no_backend|dial_failed|no_answer|out_of_resources"}[5m])))

      - record: tenant:messina_answers_within_100ms:ratio_rate5m
        expr: |
          sum by (tenant) (rate(messina_answer_seconds_bucket{le="0.1"}[5m]))
            / sum by (tenant) (rate(messina_answer_seconds_count[5m]))

      - record: tenant:messina_answer_seconds:p50_5m
        expr: histogram_quantile(0.5, sum by (le, tenant) (rate(messina_answer_seconds_bucket[5m])))

      - record: tenant:messina_answer_seconds:p99_5m
        expr: histogram_quantile(0.99, sum by (le, tenant) (rate(messina_answer_seconds_bucket[5m])))
