# Prometheus alert rules. Scrape the gateway's `monitor` port under the job name mtlsgw.
groups:
  - name: mtlsgw
    rules:
      - alert: MtlsgwDown
        expr: up{job="mtlsgw"} == 0 or mtlsgw_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway serves no calls. Its /readyz says why.
      - alert: MtlsgwNotScraped
        expr: absent(up{job="mtlsgw"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: There is no job named mtlsgw, so nobody would hear that the gateway is down.
      # The notice is 30 days, 180 for a CA, and at most a third of the lifetime.
      - alert: MtlsgwExpirySoon
        expr: mtlsgw_expiry_seconds < mtlsgw_expiry_notice_seconds
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.kind }} {{ $labels.subject }} ends in {{ $value | humanizeDuration }}. `mtlsgw status` names the command that mends it.
      - alert: MtlsgwExpiryImminent
        expr: mtlsgw_expiry_seconds < mtlsgw_expiry_notice_seconds / 10
        labels: {severity: critical}
        annotations:
          summary: Callers will be refused when the {{ $labels.kind }} {{ $labels.subject }} ends, in {{ $value | humanizeDuration }}.
      - alert: MtlsgwTrustWarning
        expr: mtlsgw_trust_warnings > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A CRL is broken, older, unreachable or near its end. See `mtlsgw status`.
      - alert: MtlsgwReloadFailed
        expr: mtlsgw_reload_ok == 0
        labels: {severity: warning}
        annotations:
          summary: The last reload failed, and the configuration before it is still in force.
      - alert: MtlsgwAuditDiskLow
        expr: mtlsgw_audit_free_bytes < 2^30 or predict_linear(mtlsgw_audit_free_bytes[6h], 3 * 86400) < 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The audit log's disk is filling. When it is full, every call is refused.
      - alert: MtlsgwAuditUnwritable
        expr: mtlsgw_audit_ok == 0
        labels: {severity: critical}
        annotations:
          summary: The audit log cannot be written, so every call is refused. Make room on its disk.
      - alert: MtlsgwAuditNotShipped
        expr: mtlsgw_store_ok == 0 or mtlsgw_audit_unshipped > 10000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Audit records are not reaching the fleet's store, and exist on this node alone.
      - alert: MtlsgwAuditDamaged
        expr: mtlsgw_audit_damaged > 0
        labels: {severity: critical}
        annotations:
          summary: Audit records were changed or removed. `mtlsgw status` says which; `mtlsgw audit accept` ends this alert.
      - alert: MtlsgwAuditNotVerified
        expr: mtlsgw_audit_unverified_seconds > 86400
        labels: {severity: warning}
        annotations:
          summary: The audit log has not been verified for a day. `mtlsgw status` says whether it can be read.
      - alert: MtlsgwBackendDown
        expr: mtlsgw_backend_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} does not start, serves no tool, or fails all its calls. `mtlsgw status` shows the error.
      - alert: MtlsgwBackendErrors
        expr: increase(mtlsgw_backend_errors_total[15m]) >= 5 and increase(mtlsgw_backend_errors_total[15m]) / increase(mtlsgw_backend_calls_total[15m]) >= 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Half or more of the calls to backend {{ $labels.backend }} end in errors. Its token may no longer work.
      - alert: MtlsgwToolsWithheld
        expr: mtlsgw_backend_withheld_tools > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tools of backend {{ $labels.backend }} are withheld. `mtlsgw status` says which, and why.
      - alert: MtlsgwBackendRestarting
        expr: increase(mtlsgw_backend_restarts_total[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: Children of backend {{ $labels.backend }} keep failing.
      - alert: MtlsgwRevokedCertificateInUse
        expr: sum by (job, instance) (increase(mtlsgw_requests_total{reason=~"revoked|blocked"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: A revoked or blocked certificate is still being presented. The audit log says whose.
