# Alerts for Embank servers and routers, scraped under a job whose name starts with "embank".
# docs/runbook.md says what to do about each.
groups:
  - name: embank
    rules:
      - alert: EmbankDown
        expr: up{job=~"embank.*"} == 0 or embank_serving == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not serving."

      - alert: EmbankFailing
        expr: >
          sum by (job) (rate(embank_requests_total{code=~"INTERNAL|DATA_LOSS|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
          / sum by (job) (rate(embank_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."

      - alert: EmbankOverloaded
        expr: >
          sum by (job) (rate(embank_refusals_total{reason="OVERLOADED_RETRY"}[5m]))
          / sum by (job) (rate(embank_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are shed."

      - alert: EmbankSlow
        expr: >
          histogram_quantile(0.99,
            sum by (job, le) (rate(embank_request_seconds_bucket{rpc=~"Lookup.*"}[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of lookups is {{ $value | humanizeDuration }}."

      - alert: EmbankMissingIds
        expr: >
          sum by (job, table) (rate(embank_missing_ids_total[5m]))
          / sum by (job, table) (rate(embank_ids_total[5m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the ids asked of a table are not in it."

      - alert: EmbankReloadFailing
        expr: increase(embank_reload_failures_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not load a version of its store."

      - alert: EmbankTableUnloadable
        expr: embank_table_unloadable == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} cannot load table {{ $labels.table | reReplaceAll "[^\\w./-]" "?" }}.'

      - alert: EmbankStoreReplaced
        expr: embank_store_replaced == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The store of {{ $labels.instance }} was replaced; it serves old rows and takes no writes."

      - alert: EmbankErasureOverdue
        expr: embank_erasure_overdue_seconds > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: "Erased rows should have been compacted out of the store of {{ $labels.instance }} {{ $value | humanizeDuration }} ago."

      - alert: EmbankStale
        expr: embank_store_lag_seconds > 300
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has been behind its store for {{ $value | humanizeDuration }}."

      - alert: EmbankShardDown
        expr: embank_shard_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} has no live replica."

      - alert: EmbankGpuMemoryFull
        expr: embank_gpu_memory_used_bytes / embank_gpu_memory_total_bytes > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
