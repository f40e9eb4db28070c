# Each rule keeps the labels of its series, so with replicas an alert names the affected one.
groups:
  - name: stateserve
    rules:
      - alert: ServerDown
        expr: up{job="stateserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server does not respond, or rejects Prometheus's API key.

      - alert: CacheNearlyFull
        expr: avg_over_time(stateserve_kv_cache_usage_perc[1m]) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Running sequences use {{ $value | humanizePercentage }} of the cache budget.

      # One burst keeps the rate above zero for 5 minutes, which is too short to fire this alert.
      - alert: SequencesPreempted
        expr: rate(stateserve_num_preemptions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sequences are repeatedly preempted and recomputed. Raise --cache-budget or add replicas.

      - alert: QueueGrowing
        expr: stateserve_num_requests_waiting > 8 and deriv(stateserve_num_requests_waiting[3m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests arrive faster than they finish, and {{ $value }} are waiting.

      # A queue at --max-queue no longer grows.
      - alert: QueueFull
        expr: rate(stateserve_requests_rejected_total[1m]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The queue is full, and requests get a 429.

      - alert: RequestsFailing
        expr: sum without (route, status) (rate(stateserve_http_requests_total{status=~"5.."}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests fail with a 5xx status. The server's log has a line for each.

      # Both identities are exact in every scrape, so a difference of one byte is a bug.
      - alert: BytesDepartFromFormula
        expr: |
          sum without (state) (stateserve_cache_bytes{state="active"})
            - (stateserve_cache_formula_bytes + stateserve_cache_padding_bytes - stateserve_cache_shared_bytes) != 0
        labels: {severity: critical}
        annotations:
          summary: Active {{ $labels.kind }} state differs from formula + padding − shared by {{ $value }} bytes.

      - alert: BytesDepartFromBudget
        expr: sum without (kind, state) (stateserve_cache_bytes) + stateserve_cache_free_bytes - stateserve_cache_budget_bytes != 0
        labels: {severity: critical}
        annotations:
          summary: Active, reusable and free bytes differ from the budget by {{ $value }}.
