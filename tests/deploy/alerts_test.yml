# For `promtool test rules`. In each case, replica or model a should raise the alert, and b should not.
rule_files: [../../docker/prometheus/alerts.yml]
evaluation_interval: 30s

tests:
  - interval: 30s
    input_series:
      - {series: 'up{job="stateserve", instance="a"}', values: 1 0x10}
      - {series: 'up{job="stateserve", instance="b"}', values: 1 1 1 1 1 0 0 1x3}
    alert_rule_test:
      - eval_time: 3m
        alertname: ServerDown
        exp_alerts:
          - exp_labels: {severity: critical, job: stateserve, instance: a}
            exp_annotations: {summary: "The server does not respond, or rejects Prometheus's API key."}

  - interval: 30s
    input_series:
      - {series: 'stateserve_kv_cache_usage_perc{replica="a"}', values: 0.95x20}
      - {series: 'stateserve_kv_cache_usage_perc{replica="b"}', values: 0.85x8 1x4 0.85x8}
    alert_rule_test:
      - {eval_time: 4m, alertname: CacheNearlyFull, exp_alerts: []}
      - eval_time: 6m
        alertname: CacheNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, replica: a}
            exp_annotations: {summary: Running sequences use 95% of the cache budget.}

  - interval: 30s
    input_series:
      - {series: 'stateserve_num_preemptions_total{replica="a"}', values: 0+1x30}
      - {series: 'stateserve_num_preemptions_total{replica="b"}', values: 0 50x30}
    alert_rule_test:
      - eval_time: 12m
        alertname: SequencesPreempted
        exp_alerts:
          - exp_labels: {severity: warning, replica: a}
            exp_annotations:
              summary: Sequences are repeatedly preempted and recomputed. Raise --cache-budget or add replicas.

  - interval: 30s
    input_series:
      - {series: 'stateserve_num_requests_waiting{replica="a"}', values: 10+5x20}
      - {series: 'stateserve_num_requests_waiting{replica="b"}', values: 10 200-5x20}
      - {series: 'stateserve_requests_rejected_total{replica="a"}', values: 0+3x20}
      - {series: 'stateserve_requests_rejected_total{replica="b"}', values: 0x10 40x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: QueueGrowing
        exp_alerts:
          - exp_labels: {severity: warning, replica: a}
            exp_annotations: {summary: "Requests arrive faster than they finish, and 70 are waiting."}
      - eval_time: 6m
        alertname: QueueFull
        exp_alerts:
          - exp_labels: {severity: critical, replica: a}
            exp_annotations: {summary: "The queue is full, and requests get a 429."}

  - interval: 30s
    input_series:
      - {series: 'stateserve_cache_bytes{replica="a", kind="kv", state="active"}', values: 1000 1001}
      - {series: 'stateserve_cache_bytes{replica="a", kind="kv", state="reusable"}', values: 500 500}
      - {series: 'stateserve_cache_formula_bytes{replica="a", kind="kv"}', values: 1100 1100}
      - {series: 'stateserve_cache_padding_bytes{replica="a", kind="kv"}', values: 200 200}
      - {series: 'stateserve_cache_shared_bytes{replica="a", kind="kv"}', values: 300 300}
      - {series: 'stateserve_cache_free_bytes{replica="a"}', values: 500 400}
      - {series: 'stateserve_cache_budget_bytes{replica="a"}', values: 2000 2000}
      - {series: 'stateserve_cache_bytes{replica="b", kind="ssm", state="active"}', values: 64 128}
      - {series: 'stateserve_cache_formula_bytes{replica="b", kind="ssm"}', values: 60 120}
      - {series: 'stateserve_cache_padding_bytes{replica="b", kind="ssm"}', values: 4 8}
      - {series: 'stateserve_cache_shared_bytes{replica="b", kind="ssm"}', values: 0 0}
      - {series: 'stateserve_cache_free_bytes{replica="b"}', values: 192 128}
      - {series: 'stateserve_cache_budget_bytes{replica="b"}', values: 256 256}
    alert_rule_test:
      - {eval_time: 0s, alertname: BytesDepartFromFormula, exp_alerts: []}
      - {eval_time: 0s, alertname: BytesDepartFromBudget, exp_alerts: []}
      - eval_time: 30s
        alertname: BytesDepartFromFormula
        exp_alerts:
          - exp_labels: {severity: critical, replica: a, kind: kv}
            exp_annotations: {summary: Active kv state differs from formula + padding − shared by 1 bytes.}
      - eval_time: 30s
        alertname: BytesDepartFromBudget
        exp_alerts:
          - exp_labels: {severity: critical, replica: a}
            exp_annotations: {summary: "Active, reusable and free bytes differ from the budget by -99."}

  - interval: 30s
    input_series:
      - {series: 'stateserve_http_requests_total{model_name="a", route="/generate", status="500"}', values: 0+1x20}
      - {series: 'stateserve_http_requests_total{model_name="b", route="/generate", status="503"}', values: 0 9x20}
      - {series: 'stateserve_http_requests_total{model_name="b", route="/generate", status="400"}', values: 0+9x20}
    alert_rule_test:
      - eval_time: 6m
        alertname: RequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, model_name: a}
            exp_annotations: {summary: "Requests fail with a 5xx status. The server's log has a line for each."}
