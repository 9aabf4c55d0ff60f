# promtool test rules deploy/prometheus/alerts.test.yaml
# In each case one subject must fire, and another that comes close must not.
rule_files: [alerts.yaml]
tests:
  - name: MessinaReplicaDown
    interval: 1m
    input_series:
      - {series: 'up{job="messina/messina", instance="never up"}', values: 0x20}
      - {series: 'up{job="messina/messina", instance="restarting"}', values: 1x17 0x2}
      - {series: 'up{job="hosts", instance="a"}', values: 1x4 0x15}
      - {series: 'messina_build_info{job="hosts", instance="a"}', values: 1x4 stale}
      - {series: 'up{job="hosts", instance="another program"}', values: 1x4 0x15}
    alert_rule_test:
      - alertname: MessinaReplicaDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: messina/messina, instance: never up, severity: warning}
            exp_annotations:
              summary: "never up has not answered Prometheus for 5 minutes"
              runbook_url: docs/troubleshooting.md#messinareplicadown
          - exp_labels: {job: hosts, instance: a, severity: warning}
            exp_annotations:
              summary: "a has not answered Prometheus for 5 minutes"
              runbook_url: docs/troubleshooting.md#messinareplicadown

  - name: MessinaReplicasDisagree
    interval: 1m
    input_series:
      - {series: 'messina_routes_digest{job="different", instance="a"}', values: 281474976710654x20}
      - {series: 'messina_routes_digest{job="different", instance="b"}', values: 281474976710655x20}
      - {series: 'messina_routes_digest{job="stuck", instance="a"}', values: 1+1x20}
      - {series: 'messina_routes_digest{job="stuck", instance="b"}', values: 1x20}
      - {series: 'messina_routes_digest{job="busy", instance="a"}', values: 1+2x20}
      - {series: 'messina_routes_digest{job="busy", instance="b"}', values: 2+2x20}
      - {series: 'messina_routes_digest{job="briefly", instance="a"}', values: 1x9 2x10}
      - {series: 'messina_routes_digest{job="briefly", instance="b"}', values: 1x20}
      - {series: 'messina_routes_digest{job="two installations", namespace="a", instance="a"}', values: 1x20}
      - {series: 'messina_routes_digest{job="two installations", namespace="b", instance="b"}', values: 2x20}
    alert_rule_test:
      - alertname: MessinaReplicasDisagree
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: different, severity: warning}
            exp_annotations:
              summary: "The replicas of different have had different routes for 15 minutes"
              runbook_url: docs/troubleshooting.md#messinareplicasdisagree
          - exp_labels: {job: stuck, severity: warning}
            exp_annotations:
              summary: "The replicas of stuck have had different routes for 15 minutes"
              runbook_url: docs/troubleshooting.md#messinareplicasdisagree

  - name: MessinaDiscoveryStale
    interval: 1m
    input_series:
      - {series: 'messina_watch_unhealthy_seconds{instance="a", kind="services"}', values: 0+60x6}
      - {series: 'messina_watch_unhealthy_seconds{instance="b", kind="services"}', values: 0 60 120 180 0 0 60}
    alert_rule_test:
      - alertname: MessinaDiscoveryStale
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a has not heard from the API server for 5 minutes"
              runbook_url: docs/troubleshooting.md#messinadiscoverystale

  - name: MessinaMostRoutesRemoved
    interval: 1m
    input_series:
      - {series: 'messina_mass_removals_total{instance="a"}', values: 0x19 1}
      - {series: 'messina_mass_removals_total{instance="long ago"}', values: 0 1x19}
    alert_rule_test:
      - alertname: MessinaMostRoutesRemoved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "a lost most of its routes after an API server outage"
              runbook_url: docs/troubleshooting.md#messinamostroutesremoved

  - name: MessinaRouteWithoutBackend
    interval: 1m
    input_series:
      - {series: 'messina_routes_without_backend{tenant="a"}', values: 1x20}
      - {series: 'messina_routes_without_backend{tenant="restarting"}', values: 0x12 1x7}
    alert_rule_test:
      - alertname: MessinaRouteWithoutBackend
        eval_time: 20m
        exp_alerts:
          - exp_labels: {tenant: a, severity: warning}
            exp_annotations:
              summary: "A route of a has no backend"
              runbook_url: docs/troubleshooting.md#messinaroutewithoutbackend

  - name: MessinaDialsFailing
    interval: 1m
    input_series:
      - {series: 'messina_dial_failures_total{tenant="a"}', values: 0+5x25}
      - {series: 'messina_dial_duration_seconds_count{tenant="a"}', values: 0x25}
      - {series: 'messina_dial_failures_total{tenant="b"}', values: 0+5x25}
      - {series: 'messina_dial_duration_seconds_count{tenant="b"}', values: 0+500x25}
    alert_rule_test:
      - alertname: MessinaDialsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {tenant: a, severity: warning}
            exp_annotations:
              summary: "Dials to backends of a keep failing"
              runbook_url: docs/troubleshooting.md#messinadialsfailing

  - name: MessinaBackendEjected
    interval: 1m
    input_series:
      - {series: 'messina_backends_ejected{tenant="hung"}', values: 1x25}
      - {series: 'messina_backends_ejected{tenant="flapping"}', values: 0x25}
      - {series: 'messina_ejections_total{tenant="flapping"}', values: 0+2x25}
      - {series: 'messina_backends_ejected{tenant="restarting"}', values: 0x17 1x7}
      - {series: 'messina_ejections_total{tenant="restarting"}', values: 0x17 1x7}
    alert_rule_test:
      - alertname: MessinaBackendEjected
        eval_time: 25m
        exp_alerts:
          - exp_labels: {tenant: hung, severity: warning}
            exp_annotations:
              summary: "A backend of hung keeps failing new clients"
              runbook_url: docs/troubleshooting.md#messinabackendejected
          - exp_labels: {tenant: flapping, severity: warning}
            exp_annotations:
              summary: "A backend of flapping keeps failing new clients"
              runbook_url: docs/troubleshooting.md#messinabackendejected

  - name: MessinaObjectsRefused
    interval: 1m
    input_series:
      - {series: 'messina_refused_objects{tenant="a", reason="conflict"}', values: 1x20}
      - {series: 'messina_refused_objects{tenant="b", reason="not_passthrough"}', values: 1x20}
    alert_rule_test:
      - alertname: MessinaObjectsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {tenant: a, reason: conflict, severity: warning}
            exp_annotations:
              summary: "An object of a is refused: conflict"
              runbook_url: docs/troubleshooting.md#messinaobjectsrefused

  - name: MessinaHostIdContested
    interval: 1m
    input_series:
      - {series: 'messina_contested_host_ids{instance="a"}', values: 0 0 1 1 1}
      - {series: 'messina_contested_host_ids{instance="settled"}', values: 0 1 1 1 0}
    alert_rule_test:
      - alertname: MessinaHostIdContested
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "a has a bare host id that is claimed twice"
              runbook_url: docs/troubleshooting.md#messinahostidcontested

  - name: MessinaClusterStale
    interval: 1m
    input_series:
      - {series: 'messina_cluster_stale{instance="a", tenant="a", domain="a.test"}', values: 1x6}
      - {series: 'messina_cluster_stale{instance="b", tenant="a", domain="a.test"}', values: 0x6}
      - {series: 'messina_cluster_stale{instance="a", tenant="a", domain="brief.test"}', values: 0x3 1x2}
    alert_rule_test:
      - alertname: MessinaClusterStale
        eval_time: 6m
        exp_alerts:
          - exp_labels: {tenant: a, domain: a.test, severity: warning}
            exp_annotations:
              summary: "a.test can't be asked for its nodes, so changes to them are not followed"
              runbook_url: docs/troubleshooting.md#messinaclusterstale

  # The clock starts at 0, and 14 days are 1,209,600 s.
  - name: MessinaCertificateExpiring
    interval: 1m
    input_series:
      - series: 'messina_metadata_certificate_expiry_timestamp_seconds{tenant="a", domain="a.test"}'
        values: 1209700x20
      - series: 'messina_metadata_certificate_expiry_timestamp_seconds{tenant="a", domain="renewed.test"}'
        values: 1000x17 7776000x2
    alert_rule_test:
      - alertname: MessinaCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {tenant: a, domain: a.test, severity: warning}
            exp_annotations:
              summary: "The /metadata certificate of a.test has under 14 days left"
              runbook_url: docs/troubleshooting.md#messinacertificateexpiring

  - name: MessinaLoginCertificateExpiring
    interval: 1m
    input_series:
      - series: 'messina_login_certificate_expiry_timestamp_seconds{tenant="a", domain="a.test", certificate="client"}'
        values: 1209700x20
      - series: 'messina_login_certificate_expiry_timestamp_seconds{tenant="a", domain="a.test", certificate="ca"}'
        values: 1211000x20
    alert_rule_test:
      - alertname: MessinaLoginCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {tenant: a, domain: a.test, certificate: client, severity: warning}
            exp_annotations:
              summary: "The client certificate of the login to a.test has under 14 days left"
              runbook_url: docs/troubleshooting.md#messinalogincertificateexpiring

  - name: MessinaCloseBurst
    interval: 1m
    input_series:
      - {series: 'messina_connections_open{instance="a"}', values: 1000x5}
      - {series: 'messina_connections_ended_total{instance="a", outcome="backend_error"}', values: 0x4 900}
      - {series: 'messina_drain_state{instance="a", phase="closing"}', values: 0x5}
      - {series: 'messina_connections_open{instance="draining"}', values: 1000x5}
      - {series: 'messina_connections_ended_total{instance="draining", outcome="backend_error"}', values: 0x4 900}
      - {series: 'messina_drain_state{instance="draining", phase="closing"}', values: 1x5}
      - {series: 'messina_connections_open{instance="upgraded"}', values: 1000x5}
      - {series: 'messina_connections_ended_total{instance="upgraded", outcome="handed_over"}', values: 0x4 1000}
    alert_rule_test:
      - alertname: MessinaCloseBurst
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a lost over half of its connections outside a drain"
              runbook_url: docs/troubleshooting.md#messinacloseburst

  - name: MessinaNearLimit
    interval: 1m
    input_series:
      - {series: 'messina_connections_limit{instance="a"}', values: 1000x6}
      - {series: 'messina_connections_open{instance="a", tenant="x"}', values: 90x6}
      - {series: 'messina_tenant_connections_limit{instance="a", tenant="x"}', values: 100x6}
      - {series: 'messina_connections_limit{instance="b"}', values: 100x6}
      - {series: 'messina_connections_open{instance="b", tenant="x"}', values: 45x6}
      - {series: 'messina_connections_open{instance="b", tenant="y"}', values: 45x6}
      - {series: 'messina_tenant_connections_limit{instance="b", tenant="x"}', values: 90x6}
    alert_rule_test:
      - alertname: MessinaNearLimit
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, tenant: x, severity: warning}
            exp_annotations:
              summary: "a is near the connection limit of x"
              runbook_url: docs/troubleshooting.md#messinanearlimit
          - exp_labels: {instance: b, severity: warning}
            exp_annotations:
              summary: "b is near the connection limit"
              runbook_url: docs/troubleshooting.md#messinanearlimit

  - name: MessinaReloadFailed
    interval: 1m
    input_series:
      - {series: 'messina_config_last_reload_successful{instance="a"}', values: 1 0x3}
      - {series: 'messina_config_last_reload_successful{instance="b"}', values: 1 0 0 1 1}
    alert_rule_test:
      - alertname: MessinaReloadFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "a can't read its config file, and would not start again"
              runbook_url: docs/troubleshooting.md#messinareloadfailed

  - name: MessinaHandoverFailed
    interval: 1m
    input_series:
      - {series: 'messina_handovers_total{instance="a", result="failure"}', values: 0 0 1 1}
      - {series: 'messina_handovers_total{instance="b", result="success"}', values: 0 0 1 1}
    alert_rule_test:
      - alertname: MessinaHandoverFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "A hand-over failed on a"
              runbook_url: docs/troubleshooting.md#messinahandoverfailed

  - name: MessinaGuardMissing
    interval: 1m
    input_series:
      - {series: 'messina_guard_missing{instance="a"}', values: 1x20}
      - {series: 'messina_guard_missing{instance="b"}', values: 0x10 1x10}
    alert_rule_test:
      - alertname: MessinaGuardMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The node of a has no guard, so its removal would not wait for its drain"
              runbook_url: docs/troubleshooting.md#messinaguardmissing

  - name: MessinaWorkerStalled
    interval: 1m
    input_series:
      - {series: 'messina_worker_lateness_seconds_count{instance="a", worker="0"}', values: 0+600x10}
      - {series: 'messina_worker_lateness_seconds_bucket{instance="a", worker="0", le="1.0"}', values: 0+600x5 3599+600x4}
      - {series: 'messina_worker_lateness_seconds_count{instance="b", worker="0"}', values: 0+600x10}
      - {series: 'messina_worker_lateness_seconds_bucket{instance="b", worker="0", le="1"}', values: 0+600x10}
    alert_rule_test:
      - alertname: MessinaWorkerStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a relayed nothing on a thread for over a second"
              runbook_url: docs/troubleshooting.md#messinaworkerstalled

  - name: A tenant's SLO
    interval: 1m
    input_series:
      - {series: 'messina_dial_duration_seconds_count{tenant="a"}', values: 0+180x10}
      - {series: 'messina_connections_ended_total{tenant="a", outcome="no_answer"}', values: 0+60x10}
      - {series: 'messina_connections_ended_total{tenant="a", outcome="source_denied"}', values: 0+6000x10}
      - {series: 'messina_answer_seconds_count{tenant="a"}', values: 0+120x10}
      - {series: 'messina_answer_seconds_bucket{tenant="a", le="0.1"}', values: 0+60x10}
      - {series: 'messina_answer_seconds_bucket{tenant="a", le="0.25"}', values: 0+60x10}
      - {series: 'messina_answer_seconds_bucket{tenant="a", le="+Inf"}', values: 0+120x10}
    promql_expr_test:
      - expr: '{__name__=~"tenant:.*"}'
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant:messina_connections_served:ratio_rate5m{tenant="a"}', value: 0.75}
          - {labels: 'tenant:messina_answers_within_100ms:ratio_rate5m{tenant="a"}', value: 0.5}
          - {labels: 'tenant:messina_answer_seconds:p50_5m{tenant="a"}', value: 0.1}
          - {labels: 'tenant:messina_answer_seconds:p99_5m{tenant="a"}', value: 0.25}
