# The chart fills in each release's matchers, and repeats for each model a rule that names one.
# docs/runbook.md has a section for each.
- alert: WarmlineGatewayDown
  expr: absent(up{$GATEWAY} == 1)
  for: 5m
  labels: {severity: critical}
  annotations: {summary: No gateway can be scraped.}
- alert: WarmlineModelDown
  expr: |-
    count(up{$GATEWAY} == 1) unless
    count(warmline_replica_up{$GATEWAY} == 1 and on (replica) warmline_replica_model{$GATEWAY,model=$MODEL})
  for: 5m
  labels: {severity: critical}
  annotations: {summary: No replica of $MODEL is up.}
- alert: WarmlineCallsFailing
  expr: |-
    sum by (model) (rate(warmline_calls_total{$GATEWAY,kind="client",outcome=~"replica_failed|no_replica_available|overloaded|shutting_down|internal_error|provider_.+"}[5m]))
    / sum by (model) (rate(warmline_calls_total{$GATEWAY,kind="client",outcome!~"retried|refused|bad_request"}[5m])) > 0.02
  for: 10m
  labels: {severity: critical}
  annotations: {summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model }} fail."}
- alert: WarmlineReplicaDown
  expr: min by (replica) (warmline_replica_up{$GATEWAY}) == 0
  # A pod that is starting counts as down.
  for: 30m
  labels: {severity: warning}
  annotations: {summary: "{{ $labels.replica }} takes no calls."}
- alert: WarmlineCallsWaiting
  expr: sum(avg_over_time(warmline_calls_waiting{$GATEWAY}[5m])) >= 1
  for: 15m
  labels: {severity: warning}
  annotations: {summary: Calls keep waiting for KV room.}
- alert: WarmlineCacheMisses
  expr: |-
    sum by (model) (rate(warmline_prefill_seconds_total{$GATEWAY,kind="lost"}[30m])) > 0.05
    and sum by (model) (rate(warmline_prefill_seconds_total{$GATEWAY,kind="lost"}[30m]))
    / sum by (model) (rate(warmline_prefill_seconds_total{$GATEWAY,kind="spent"}[30m])) > 0.4
    unless sum by (model) (rate(warmline_lost_tokens_total{$GATEWAY,cause="date_changed"}[30m]))
    / sum by (model) (rate(warmline_lost_tokens_total{$GATEWAY}[30m])) > 0.5
  for: 30m
  labels: {severity: warning}
  annotations: {summary: "Over 40% of the prefill time of {{ $labels.model }} repeats earlier work."}
- alert: WarmlineTextRemoved
  # Not under a policy that was chosen to cap or cut: there it is expected.
  expr: |-
    sum by (tenant, model) (rate(warmline_shortened_calls_total{$GATEWAY,reason="overflow"}[30m]))
    / sum by (tenant, model) (rate(warmline_calls_total{$GATEWAY,kind="client",outcome!~"refused|bad_request"}[30m])) > 0.01
  for: 15m
  labels: {severity: warning}
  annotations: {summary: "{{ $value | humanizePercentage }} of the calls of {{ $labels.tenant }} do not fit {{ $labels.model }}, and have text removed."}
- alert: WarmlineEnginePreempting
  expr: sum by (pod) (rate(vllm:num_preemptions_total{$ENGINE}[5m])) > 0.05
  for: 15m
  labels: {severity: warning}
  annotations: {summary: "{{ $labels.pod }} keeps preempting calls."}
- alert: WarmlineDiscoveryFailing
  expr: min by (pod, source) (warmline_discovery_up{$GATEWAY}) == 0
  for: 5m
  labels: {severity: warning}
  annotations: {summary: "{{ $labels.pod }} cannot read {{ $labels.source }}."}
- alert: WarmlineGatewaysApart
  expr: min(warmline_gateways{$GATEWAY}) < count(warmline_gateways{$GATEWAY})
  for: 15m
  labels: {severity: warning}
  annotations: {summary: "A gateway cannot reach the leader, and decides alone."}
- alert: WarmlineGatewaysDiffer
  expr: max(warmline_gateways_differing{$GATEWAY}) > 0
  for: 15m
  labels: {severity: warning}
  annotations: {summary: The gateways would send different prompts for one request.}
- alert: WarmlineSettingsRefused
  expr: max by (pod) (warmline_settings_refused{$GATEWAY}) > 0
  for: 2m
  labels: {severity: warning}
  annotations: {summary: "{{ $labels.pod }} has refused its settings file, and keeps the old settings."}
- alert: WarmlineLedgerBehind
  expr: |-
    sum by (pod) (warmline_ledger_pending_rows{$GATEWAY}) > 1000
    or sum by (pod) (warmline_ledger_pending_rows{$GATEWAY,place="disk"}) > 0
  for: 10m
  labels: {severity: warning}
  annotations: {summary: "{{ $labels.pod }} cannot write to its database."}
- alert: WarmlineLedgerLosingRows
  expr: sum by (pod) (increase(warmline_ledger_dropped_rows_total{$GATEWAY}[15m])) > 0
  labels: {severity: critical}
  annotations: {summary: "{{ $labels.pod }} has lost ledger rows."}
