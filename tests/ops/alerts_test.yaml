# For `promtool test rules`.
rule_files: [../../config/alerts.yaml]
tests:
  - name: a healthy gateway is quiet, even with a CRL that lasts one day
    interval: 1m
    input_series:
      - {series: 'up{job="mtlsgw"}', values: 1x60}
      - {series: mtlsgw_ready, values: 1x60}
      - {series: mtlsgw_audit_free_bytes, values: 50000000000-1000x60}
      - {series: 'mtlsgw_expiry_seconds{kind="crl", subject="CA"}', values: 86400-60x60}
      - {series: 'mtlsgw_expiry_notice_seconds{kind="crl", subject="CA"}', values: 28800x60}
      - {series: 'mtlsgw_requests_total{reason="revoked"}', values: 4x60}
      - {series: 'mtlsgw_backend_calls_total{backend="b"}', values: 0+10x60}
      - {series: 'mtlsgw_backend_errors_total{backend="b"}', values: 0+2x60}
      - {series: 'mtlsgw_backend_withheld_tools{backend="b"}', values: 0x60}
      - {series: mtlsgw_audit_damaged, values: 0x60}
      - {series: mtlsgw_audit_unverified_seconds, values: 90x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1h, exp_samples: []}

  - name: a restart is no alarm, but staying down is
    interval: 1m
    input_series:
      - {series: 'up{job="mtlsgw"}', values: 1 0 1 0 0 0}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 1m, exp_samples: []}
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="MtlsgwDown"}', value: 1}]

  - name: a CRL's end warns first, and then is critical
    interval: 1m
    input_series:
      - {series: 'up{job="mtlsgw"}', values: 1x2}
      - {series: 'mtlsgw_expiry_seconds{kind="crl", subject="CA"}', values: 3000000 2000000 172800}
      - {series: 'mtlsgw_expiry_notice_seconds{kind="crl", subject="CA"}', values: 2592000x2}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: [{labels: '{alertname="MtlsgwExpirySoon"}', value: 1}]
    alert_rule_test:
      - alertname: MtlsgwExpiryImminent
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, kind: crl, subject: CA}
            exp_annotations:
              summary: Callers will be refused when the crl CA ends, in 2d 0h 0m 0s.

  - name: a disk that will be full within days warns while there is still room
    interval: 1m
    input_series:
      - {series: 'up{job="mtlsgw"}', values: 1x60}
      - {series: mtlsgw_audit_free_bytes, values: 50000000000-20000000x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: [{labels: '{alertname="MtlsgwAuditDiskLow"}', value: 1}]

  - name: one use of a revoked certificate is told
    interval: 1m
    input_series:
      - {series: 'up{job="mtlsgw"}', values: 1x3}
      - {series: 'mtlsgw_requests_total{reason="revoked"}', values: 0 0 1 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: [{labels: '{alertname="MtlsgwRevokedCertificateInUse"}', value: 1}]

  - name: calls that all end in errors are told, but not a few on a quiet backend
    interval: 1m
    input_series:
      - {series: 'up{job="mtlsgw"}', values: 1x20}
      - {series: 'mtlsgw_backend_calls_total{backend="rotated"}', values: 0+1x20}
      - {series: 'mtlsgw_backend_errors_total{backend="rotated"}', values: 0+1x20}
      - {series: 'mtlsgw_backend_calls_total{backend="quiet"}', values: 0x10 2x9}
      - {series: 'mtlsgw_backend_errors_total{backend="quiet"}', values: 0x10 2x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="MtlsgwBackendErrors"}', value: 1}]

  - name: withheld tools, damage and a log that is not verified are told
    interval: 1m
    input_series:
      - {series: 'up{job="mtlsgw"}', values: 1x10}
      - {series: 'mtlsgw_backend_withheld_tools{backend="b"}', values: 2x10}
      - {series: mtlsgw_audit_damaged, values: 1x10}
      - {series: mtlsgw_audit_unverified_seconds, values: 86000+60x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MtlsgwToolsWithheld"}', value: 1}
          - {labels: '{alertname="MtlsgwAuditDamaged"}', value: 1}
          - {labels: '{alertname="MtlsgwAuditNotVerified"}', value: 1}

  - name: a job under another name is noticed
    interval: 1m
    input_series:
      - {series: 'up{job="gateway"}', values: 1x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="MtlsgwNotScraped"}', value: 1}]
