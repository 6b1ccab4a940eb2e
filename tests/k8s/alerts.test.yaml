# For `promtool test rules`. test_monitoring.py puts the rendered rules beside it, and fills in $G, $E, the scaler's
# queries, and a panel's as $(TITLE/LEGEND). Each alert is shown both firing and, on series much like those, silent.
rule_files: [rules.json]
evaluation_interval: 1m
tests:
  - name: a healthy fleet, in which one gateway has gone
    interval: 1m
    input_series:
      - {series: 'up{$G,pod="a"}', values: 1+0x70}
      - {series: 'up{$G,pod="b"}', values: 0+0x70}
      - {series: 'warmline_gateways{$G,pod="a"}', values: 1+0x70}
      - {series: 'warmline_gateways_differing{$G,pod="a"}', values: 0+0x55 1+0x8 0+0x5}
      - {series: 'warmline_settings_refused{$G,pod="a"}', values: 0+0x68 1+0x1}
      - {series: 'warmline_replica_up{$G,pod="a",replica="r1"}', values: 1+0x70}
      - {series: 'warmline_replica_model{$G,pod="a",replica="r1",model="m"}', values: 1+0x70}
      # Twenty minutes to start.
      - {series: 'warmline_replica_up{$G,pod="a",replica="r2"}', values: 1+0x45 0+0x20 1+0x4}
      - {series: 'warmline_calls_total{$G,model="m",kind="client",outcome="ok"}', values: 0+100x70}
      - {series: 'warmline_calls_total{$G,model="m",kind="client",outcome="replica_failed"}', values: 0+1x70}
      - {series: 'warmline_calls_total{$G,model="m",kind="client",outcome="retried"}', values: 0+50x70}
      - {series: 'warmline_calls_total{$G,model="m",kind="client",outcome="refused"}', values: 0+50x70}
      # Half of the calls are cut by choice, and now and then one does not fit.
      - {series: 'warmline_shortened_calls_total{$G,model="m",policy="agent",reason="policy"}', values: 0+50x70}
      - {series: 'warmline_shortened_calls_total{$G,model="m",policy="default",reason="overflow"}', values: 0+1x70}
      - {series: 'warmline_calls_waiting{$G,pod="a"}', values: 0+0x60 9 0+0x9}
      - {series: 'warmline_prefill_seconds_total{$G,model="m",kind="spent"}', values: 0+60x70}
      - {series: 'warmline_prefill_seconds_total{$G,model="m",kind="lost"}', values: 0+12x70}
      # All is lost, but it is next to nothing.
      - {series: 'warmline_prefill_seconds_total{$G,model="idle",kind="spent"}', values: 0+1x70}
      - {series: 'warmline_prefill_seconds_total{$G,model="idle",kind="lost"}', values: 0+1x70}
      # Midnight, for a template that writes the date.
      - {series: 'warmline_prefill_seconds_total{$G,model="dated",kind="spent"}', values: 0+0x10 0+300x9 2700+0x49}
      - {series: 'warmline_prefill_seconds_total{$G,model="dated",kind="lost"}', values: 0+0x10 0+200x9 1800+0x49}
      - {series: 'warmline_lost_tokens_total{$G,model="dated",cause="date_changed"}', values: 0+0x10 0+99x9 891+0x49}
      - {series: 'vllm:num_preemptions_total{$E,pod="e"}', values: 0+1x70}
      - {series: 'warmline_discovery_up{$G,pod="a",source="s"}', values: 1+0x62 0 0 1+0x5}
      - {series: 'warmline_ledger_pending_rows{$G,pod="a",place="memory"}', values: 20+0x70}
      - {series: 'warmline_ledger_pending_rows{$G,pod="a",place="disk"}', values: 0+0x70}
      - {series: 'warmline_ledger_dropped_rows_total{$G,pod="a"}', values: 7+0x70}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[70m])', eval_time: 70m, exp_samples: []}

  - name: only another release's gateway is up, and the model's alert keeps quiet
    interval: 1m
    input_series:
      - {series: 'up{namespace="serving",job="other"}', values: 1+0x10}
    promql_expr_test:
      - expr: &firing count by (alertname, model, pod, replica) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="WarmlineGatewayDown"}', value: 1}]

  - name: all else is wrong
    interval: 1m
    input_series:
      - {series: 'up{$G,pod="a"}', values: 1+0x70}
      - {series: 'warmline_gateways{$G,pod="a"}', values: 1+0x70}
      - {series: 'warmline_gateways{$G,pod="b"}', values: 2+0x70}
      - {series: 'warmline_gateways_differing{$G,pod="a"}', values: 1+0x70}
      - {series: 'warmline_settings_refused{$G,pod="a"}', values: 1+0x70}
      - {series: 'warmline_replica_up{$G,pod="a",replica="r1"}', values: 0+0x70}
      - {series: 'warmline_replica_model{$G,pod="a",replica="r1",model="m"}', values: 1+0x70}
      - {series: 'warmline_replica_up{$G,pod="a",replica="r2"}', values: 1+0x70}
      - {series: 'warmline_replica_model{$G,pod="a",replica="r2",model="other"}', values: 1+0x70}
      - {series: 'warmline_calls_total{$G,model="m",kind="client",outcome="ok"}', values: 0+90x70}
      - {series: 'warmline_calls_total{$G,model="m",kind="client",outcome="replica_failed"}', values: 0+10x70}
      - {series: 'warmline_calls_total{$G,tenant="t",model="short",kind="client",outcome="ok"}', values: 0+20x70}
      - {series: 'warmline_shortened_calls_total{$G,tenant="t",model="short",reason="overflow"}', values: 0+1x70}
      - {series: 'warmline_calls_waiting{$G,pod="a"}', values: 2+0x70}
      - {series: 'warmline_prefill_seconds_total{$G,model="m",kind="spent"}', values: 0+60x70}
      - {series: 'warmline_prefill_seconds_total{$G,model="m",kind="lost"}', values: 0+30x70}
      - {series: 'vllm:num_preemptions_total{$E,pod="e"}', values: 0+10x70}
      - {series: 'warmline_discovery_up{$G,pod="a",source="s"}', values: 0+0x70}
      - {series: 'warmline_ledger_pending_rows{$G,pod="a",place="disk"}', values: 5+0x70}
      - {series: 'warmline_ledger_dropped_rows_total{$G,pod="a"}', values: 0+0x60 3+0x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="WarmlineModelDown",model="m"}', value: 1}
          - {labels: '{alertname="WarmlineCallsFailing",model="m"}', value: 1}
          - {labels: '{alertname="WarmlineReplicaDown",replica="r1"}', value: 1}
          - {labels: '{alertname="WarmlineCallsWaiting"}', value: 1}
          - {labels: '{alertname="WarmlineCacheMisses",model="m"}', value: 1}
          - {labels: '{alertname="WarmlineTextRemoved",model="short"}', value: 1}
          - {labels: '{alertname="WarmlineEnginePreempting",pod="e"}', value: 1}
          - {labels: '{alertname="WarmlineDiscoveryFailing",pod="a"}', value: 1}
          - {labels: '{alertname="WarmlineGatewaysApart"}', value: 1}
          - {labels: '{alertname="WarmlineGatewaysDiffer"}', value: 1}
          - {labels: '{alertname="WarmlineSettingsRefused",pod="a"}', value: 1}
          - {labels: '{alertname="WarmlineLedgerBehind",pod="a"}', value: 1}
          - {labels: '{alertname="WarmlineLedgerLosingRows",pod="a"}', value: 1}
    alert_rule_test:
      - alertname: WarmlineCallsFailing
        eval_time: 70m
        exp_alerts:
          - exp_labels: {model: m, namespace: serving, release: llm, severity: critical}
            exp_annotations:
              summary: 10% of the calls to m fail.
              runbook_url: https://example.com/runbook#warmlinecallsfailing
      - alertname: WarmlineTextRemoved
        eval_time: 70m
        exp_alerts:
          - exp_labels: {tenant: t, model: short, namespace: serving, release: llm, severity: warning}
            exp_annotations:
              summary: 5% of the calls of t do not fit short, and have text removed.
              runbook_url: https://example.com/runbook#warmlinetextremoved

  - name: the scaler counts claims once and adds queues up, for its model alone
    interval: 1m
    input_series:
      - {series: 'warmline_replica_claimed_tokens{$G,pod="a",replica="r1"}', values: "50"}
      - {series: 'warmline_replica_claimed_tokens{$G,pod="b",replica="r1"}', values: "50"}
      - {series: 'warmline_replica_claimed_tokens{$G,pod="a",replica="r2"}', values: "75"}
      - {series: 'warmline_replica_claimed_tokens{$G,pod="a",replica="r3"}', values: "90"}
      - {series: 'warmline_replica_kv_tokens{$G,pod="a",replica="r1"}', values: "100"}
      - {series: 'warmline_replica_kv_tokens{$G,pod="b",replica="r1"}', values: "100"}
      - {series: 'warmline_replica_kv_tokens{$G,pod="a",replica="r2"}', values: "100"}
      - {series: 'warmline_replica_kv_tokens{$G,pod="a",replica="r3"}', values: "100"}
      - {series: 'warmline_replica_model{$G,pod="a",replica="r1",model="m"}', values: "1"}
      - {series: 'warmline_replica_model{$G,pod="b",replica="r1",model="m"}', values: "1"}
      - {series: 'warmline_replica_model{$G,pod="a",replica="r2",model="m"}', values: "1"}
      - {series: 'warmline_replica_model{$G,pod="a",replica="r3",model="other"}', values: "1"}
      - {series: 'warmline_model_calls_waiting{$G,pod="a",model="m"}', values: "2"}
      - {series: 'warmline_model_calls_waiting{$G,pod="b",model="m"}', values: "3"}
      - {series: 'warmline_model_calls_waiting{$G,pod="a",model="other"}', values: "40"}
    promql_expr_test:
      - {expr: $claimed-share, eval_time: 0m, exp_samples: [{labels: "{}", value: 1.25}]}
      - {expr: $waiting-calls, eval_time: 0m, exp_samples: [{labels: "{}", value: 5}]}

  - name: the GPU panels add up the gateways, and a model without turns has no figure per turn
    interval: 1m
    input_series:
      - {series: 'warmline_gpu_seconds_total{$G,pod="a",tenant="reader",model="m",kind="prefill"}', values: 0+30x10}
      - {series: 'warmline_gpu_seconds_total{$G,pod="b",tenant="reader",model="m",kind="prefill"}', values: 0+30x10}
      - {series: 'warmline_gpu_seconds_total{$G,pod="b",tenant="writer",model="m",kind="decode"}', values: 0+120x10}
      - {series: 'warmline_gpu_seconds_total{$G,pod="a",tenant="reader",model="e",kind="prefill"}', values: 0+15x10}
      - {series: 'warmline_prefill_seconds_total{$G,pod="a",tenant="reader",model="m",kind="saved"}', values: 0+240x10}
      - {series: 'warmline_prefill_seconds_total{$G,pod="a",tenant="reader",model="m",kind="spent"}', values: 0+60x10}
      - {series: 'warmline_turns_total{$G,pod="a",tenant="reader",model="m"}', values: 0+15x10}
      - {series: 'warmline_turns_total{$G,pod="b",tenant="writer",model="m"}', values: 0+15x10}
      - {series: 'warmline_turns_total{$G,pod="a",tenant="reader",model="e"}', values: 1+0x10}
      # Only the leader counts idle time, and b no longer leads.
      - {series: 'warmline_idle_gpu_seconds_total{$G,pod="a",model="m"}', values: 0+60x10}
      - {series: 'warmline_idle_gpu_seconds_total{$G,pod="b",model="m"}', values: 900+0x10}
    promql_expr_test:
      - expr: $(GPU seconds per turn, and prefill time saved/{{model}}, GPU seconds)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 6}]
      - expr: $(GPU seconds per turn, and prefill time saved/{{model}}, prefill saved)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 8}]
      - expr: $(GPU seconds a second, busy and idle/{{model}}, idle)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 1}]
      - expr: $(GPU seconds a second, the ten largest tenants/{{tenant}}, {{kind}})
        eval_time: 10m
        exp_samples:
          - {labels: '{tenant="reader",kind="prefill"}', value: 1.25}
          - {labels: '{tenant="writer",kind="decode"}', value: 2}
