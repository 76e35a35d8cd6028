# For `promtool test rules`. Each alert has a series that fires it, and one that must not.
rule_files: [../../deploy/helm/embank/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="embank", instance="gone"}', values: 0x30}
      - {series: 'up{job="other", instance="theirs"}', values: 0x30}
      - {series: 'embank_serving{job="embank", instance="started"}', values: 0 0 0 1x30}
      - {series: 'embank_serving{job="embank", instance="stuck"}', values: 0x30}
      - {series: 'embank_requests_total{job="bad", code="OK"}', values: 0+900x30}
      - {series: 'embank_requests_total{job="bad", code="INTERNAL"}', values: 0+100x30}
      - {series: 'embank_requests_total{job="good", code="OK"}', values: 0+900x30}
      - {series: 'embank_requests_total{job="good", code="NOT_FOUND"}', values: 0+100x30}
      - {series: 'embank_refusals_total{job="bad", reason="OVERLOADED_RETRY"}', values: 0+50x30}
      - {series: 'embank_refusals_total{job="good", reason="TOO_LARGE"}', values: 0+50x30}
      - {series: 'embank_request_seconds_bucket{job="bad", rpc="LookupStream", le="0.1"}', values: 0+100x30}
      - {series: 'embank_request_seconds_bucket{job="bad", rpc="LookupStream", le="+Inf"}', values: 0+100x30}
      - {series: 'embank_request_seconds_bucket{job="good", rpc="Upsert", le="0.1"}', values: 0+100x30}
      - {series: 'embank_request_seconds_bucket{job="good", rpc="Upsert", le="+Inf"}', values: 0+100x30}
      - {series: 'embank_ids_total{job="bad", table="new"}', values: 0+100x30}
      - {series: 'embank_missing_ids_total{job="bad", table="new"}', values: 0+50x30}
      - {series: 'embank_ids_total{job="bad", table="old"}', values: 0+100x30}
      - {series: 'embank_missing_ids_total{job="bad", table="old"}', values: 0+5x30}
      - {series: 'embank_reload_failures_total{instance="now"}', values: 0+1x30}
      - {series: 'embank_reload_failures_total{instance="once"}', values: 0 3x30}
      - {series: 'embank_store_lag_seconds{instance="behind"}', values: 600x30}
      - {series: 'embank_store_lag_seconds{instance="loading"}', values: 20x30}
      - {series: 'embank_table_unloadable{instance="full", table="tue/<b>"}', values: 1x30}
      - {series: 'embank_table_unloadable{instance="full", table="fine"}', values: 0x30}
      - {series: 'embank_store_replaced{instance="swapped"}', values: 1x30}
      - {series: 'embank_store_replaced{instance="put back"}', values: 1 1 1 0x30}
      - {series: 'embank_erasure_overdue_seconds{instance="read-only"}', values: 30000x30}
      - {series: 'embank_erasure_overdue_seconds{instance="sweeping"}', values: 600x30}
      - {series: 'embank_shard_up{shard="a"}', values: 0x30}
      - {series: 'embank_shard_up{shard="b"}', values: 1x30}
      - {series: 'embank_gpu_memory_used_bytes{device="cuda:0"}', values: 99x30}
      - {series: 'embank_gpu_memory_total_bytes{device="cuda:0"}', values: 100x30}
      - {series: 'embank_gpu_memory_used_bytes{device="cuda:1"}', values: 80x30}
      - {series: 'embank_gpu_memory_total_bytes{device="cuda:1"}', values: 100x30}
    promql_expr_test:
      - expr: count by (alertname, job, instance, table, shard, device) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="EmbankDown", job="embank", instance="gone"}', value: 1}
          - {labels: '{alertname="EmbankDown", job="embank", instance="stuck"}', value: 1}
          - {labels: '{alertname="EmbankFailing", job="bad"}', value: 1}
          - {labels: '{alertname="EmbankOverloaded", job="bad"}', value: 1}
          - {labels: '{alertname="EmbankSlow", job="bad"}', value: 1}
          - {labels: '{alertname="EmbankMissingIds", job="bad", table="new"}', value: 1}
          - {labels: '{alertname="EmbankReloadFailing", instance="now"}', value: 1}
          - {labels: '{alertname="EmbankTableUnloadable", instance="full", table="tue/<b>"}', value: 1}
          - {labels: '{alertname="EmbankErasureOverdue", instance="read-only"}', value: 1}
          - {labels: '{alertname="EmbankStoreReplaced", instance="swapped"}', value: 1}
          - {labels: '{alertname="EmbankStale", instance="behind"}', value: 1}
          - {labels: '{alertname="EmbankShardDown", shard="a"}', value: 1}
          - {labels: '{alertname="EmbankGpuMemoryFull", device="cuda:0"}', value: 1}
    alert_rule_test:
      - {alertname: EmbankDown, eval_time: 3m, exp_alerts: []}
      - alertname: EmbankTableUnloadable
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: full, table: tue/<b>, severity: critical}
            exp_annotations: {summary: "full cannot load table tue/?b?."}
      - alertname: EmbankFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: bad, severity: critical}
            exp_annotations: {summary: 10% of requests fail.}
