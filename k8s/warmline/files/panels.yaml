# The dashboard, three panels to a row. Each query stands under its legend.
- title: GPU seconds per turn, and prefill time saved
  unit: s
  queries:
    "{{model}}, GPU seconds": |-
      sum by (model) (rate(warmline_gpu_seconds_total{$GATEWAY}[$__rate_interval]))
      / (sum by (model) (rate(warmline_turns_total{$GATEWAY}[$__rate_interval])) > 0)
    "{{model}}, prefill saved": |-
      sum by (model) (rate(warmline_prefill_seconds_total{$GATEWAY,kind="saved"}[$__rate_interval]))
      / (sum by (model) (rate(warmline_turns_total{$GATEWAY}[$__rate_interval])) > 0)
- title: GPU seconds a second, busy and idle
  unit: none
  queries:
    "{{model}}, {{kind}}": sum by (model, kind) (rate(warmline_gpu_seconds_total{$GATEWAY}[$__rate_interval]))
    "{{model}}, idle": sum by (model) (rate(warmline_idle_gpu_seconds_total{$GATEWAY}[$__rate_interval]))
- title: GPU seconds a second, the ten largest tenants
  unit: none
  queries:
    # Ranked by the total, so that a tenant keeps both of its lines.
    "{{tenant}}, {{kind}}": |-
      sum by (tenant, kind) (rate(warmline_gpu_seconds_total{$GATEWAY}[$__rate_interval]))
      and on (tenant) topk(10, sum by (tenant) (rate(warmline_gpu_seconds_total{$GATEWAY}[$__rate_interval])))
- title: Input served from the cache
  unit: percentunit
  queries:
    "{{model}}": |-
      sum by (model) (rate(warmline_tokens_total{$GATEWAY,kind="cached"}[$__rate_interval]))
      / sum by (model) (rate(warmline_tokens_total{$GATEWAY,kind="input"}[$__rate_interval]))
- title: Prefill seconds a second, modelled
  unit: none
  queries:
    "{{kind}}": sum by (kind) (rate(warmline_prefill_seconds_total{$GATEWAY}[$__rate_interval]))
- title: Tokens prefilled again, by cause
  unit: cps
  queries:
    "{{cause}}": sum by (cause) (rate(warmline_lost_tokens_total{$GATEWAY,cause!="cold"}[$__rate_interval]))
- title: Calls with text removed
  unit: reqps
  queries:
    "{{policy}}, did not fit": sum by (policy) (rate(warmline_shortened_calls_total{$GATEWAY,reason="overflow"}[$__rate_interval]))
    "{{policy}}, by choice": sum by (policy) (rate(warmline_shortened_calls_total{$GATEWAY,reason="policy"}[$__rate_interval]))
- title: Tokens removed from prompts
  unit: cps
  queries:
    "{{kind}}": sum by (kind) (rate(warmline_tokens_total{$GATEWAY,kind=~"capped|cut"}[$__rate_interval]))
- title: Share of text removed, the ten highest tenants
  unit: percentunit
  queries:
    "{{tenant}}": |-
      topk(10, sum by (tenant) (rate(warmline_tokens_total{$GATEWAY,kind=~"capped|cut"}[$__rate_interval]))
      / sum by (tenant) (rate(warmline_tokens_total{$GATEWAY,kind=~"input|capped|cut"}[$__rate_interval])) > 0)
- title: Calls, by outcome
  unit: reqps
  queries:
    "{{outcome}}": sum by (outcome) (rate(warmline_calls_total{$GATEWAY,kind="client"}[$__rate_interval]))
- title: Time to the first token
  unit: s
  queries:
    "{{model}} p50": histogram_quantile(0.5, sum by (model, le) (rate(warmline_first_token_seconds_bucket{$GATEWAY}[$__rate_interval])))
    "{{model}} p95": histogram_quantile(0.95, sum by (model, le) (rate(warmline_first_token_seconds_bucket{$GATEWAY}[$__rate_interval])))
- title: Calls in the gateways
  unit: none
  queries:
    in progress: sum(warmline_calls_in_flight{$GATEWAY})
    "waiting for {{model}}": sum by (model) (warmline_model_calls_waiting{$GATEWAY})
- title: KV cache claimed
  unit: percentunit
  queries:
    "{{replica}}": max by (replica) (warmline_replica_claimed_tokens{$GATEWAY} / warmline_replica_kv_tokens{$GATEWAY})
- title: Replicas up
  unit: none
  queries:
    "{{model}}": |-
      sum by (model) (max by (replica, model) (warmline_replica_model{$GATEWAY})
      * on (replica) group_left max by (replica) (warmline_replica_up{$GATEWAY}))
- title: Tokens by tenant, the ten largest
  unit: cps
  queries:
    "{{tenant}}": topk(10, sum by (tenant) (rate(warmline_tokens_total{$GATEWAY,kind=~"input|output"}[$__rate_interval])))
- title: Calls in the engines
  unit: none
  queries:
    "{{pod}} running": sum by (pod) (vllm:num_requests_running{$ENGINE})
    "{{pod}} waiting": sum by (pod) (vllm:num_requests_waiting{$ENGINE})
- title: Tokens generated
  unit: cps
  queries:
    "{{pod}}": sum by (pod) (rate(vllm:generation_tokens_total{$ENGINE}[$__rate_interval]))
- title: Preemptions
  unit: cps
  queries:
    "{{pod}}": sum by (pod) (rate(vllm:num_preemptions_total{$ENGINE}[$__rate_interval]))
- title: Refusals
  unit: reqps
  queries:
    "{{reason}}": sum by (reason) (rate(warmline_refusals_total{$GATEWAY}[$__rate_interval]))
- title: Ledger rows not yet stored
  unit: none
  queries:
    "{{place}}": sum by (place) (warmline_ledger_pending_rows{$GATEWAY})
- title: Gateway CPU, of the one core that each can use
  unit: percentunit
  queries:
    "{{pod}}": sum by (pod) (rate(process_cpu_seconds_total{$GATEWAY}[$__rate_interval]))
