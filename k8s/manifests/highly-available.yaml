# Written by k8s/render from k8s/examples/highly-available.yaml. Do not edit.
---
# Source: warmline/templates/network-policies.yaml
# vLLM's key leaves routes open that run inference, and a direct call would have no tenant's salt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmline-engines
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: engine
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
          podSelector:
            matchLabels:
              app.kubernetes.io/name: prometheus
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: gateway
              app.kubernetes.io/instance: warmline
              app.kubernetes.io/name: warmline
---
# Source: warmline/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: gateway
      app.kubernetes.io/instance: warmline
      app.kubernetes.io/name: warmline
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: gateways
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
          podSelector:
            matchLabels:
              app.kubernetes.io/name: prometheus
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: test
              app.kubernetes.io/instance: warmline
              app.kubernetes.io/name: warmline
    # Gateways call their leader at its pod's address.
    - ports: [{port: 8001}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: gateway
              app.kubernetes.io/instance: warmline
              app.kubernetes.io/name: warmline
---
# Source: warmline/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: gateway
---
# Source: warmline/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmline-coder
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    warmline/model: "coder"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: engine
      warmline/model: "coder"
---
# Source: warmline/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmline-fast
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    warmline/model: "fast"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: engine
      warmline/model: "fast"
---
# Source: warmline/templates/accounts.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "warmline"
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
---
# Source: warmline/templates/gateway-settings.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
data:
  settings.yaml: |
    aliases:
      fast: Qwen/Qwen3-4B-Instruct-2507
    discover:
    - kubernetes://warmline-engines.warmline:http
    drain_s: 300
    gpu_hour_price: 2.5
    notice_s: 15
    replica_gpus:
      Qwen/Qwen3-4B-Instruct-2507: 1
      Qwen/Qwen3-Coder-30B-A3B-Instruct: 2
    tenant_defaults:
      concurrency: 64
---
# Source: warmline/templates/monitoring.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmline-dashboard
  labels:
    app.kubernetes.io/component: monitoring
    app.kubernetes.io/instance: warmline
    app.kubernetes.io/name: warmline
    app.kubernetes.io/version: 0.1.0
    grafana_dashboard: "1"
data:
  warmline-warmline.json: |
    {
      "panels": [
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "s"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 0,
            "y": 0
          },
          "id": 1,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (model) (rate(warmline_gpu_seconds_total{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval]))\n/ (sum by (model) (rate(warmline_turns_total{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval])) \u003e 0)",
              "legendFormat": "{{model}}, GPU seconds",
              "refId": "Q0"
            },
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (model) (rate(warmline_prefill_seconds_total{namespace=\"warmline\",job=\"warmline\",kind=\"saved\"}[$__rate_interval]))\n/ (sum by (model) (rate(warmline_turns_total{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval])) \u003e 0)",
              "legendFormat": "{{model}}, prefill saved",
              "refId": "Q1"
            }
          ],
          "title": "GPU seconds per turn, and prefill time saved",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "none"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 8,
            "y": 0
          },
          "id": 2,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (model) (rate(warmline_idle_gpu_seconds_total{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval]))",
              "legendFormat": "{{model}}, idle",
              "refId": "Q0"
            },
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (model, kind) (rate(warmline_gpu_seconds_total{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval]))",
              "legendFormat": "{{model}}, {{kind}}",
              "refId": "Q1"
            }
          ],
          "title": "GPU seconds a second, busy and idle",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "none"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 16,
            "y": 0
          },
          "id": 3,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (tenant, kind) (rate(warmline_gpu_seconds_total{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval]))\nand on (tenant) topk(10, sum by (tenant) (rate(warmline_gpu_seconds_total{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval])))",
              "legendFormat": "{{tenant}}, {{kind}}",
              "refId": "Q0"
            }
          ],
          "title": "GPU seconds a second, the ten largest tenants",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "percentunit"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 0,
            "y": 8
          },
          "id": 4,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (model) (rate(warmline_tokens_total{namespace=\"warmline\",job=\"warmline\",kind=\"cached\"}[$__rate_interval]))\n/ sum by (model) (rate(warmline_tokens_total{namespace=\"warmline\",job=\"warmline\",kind=\"input\"}[$__rate_interval]))",
              "legendFormat": "{{model}}",
              "refId": "Q0"
            }
          ],
          "title": "Input served from the cache",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "none"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 8,
            "y": 8
          },
          "id": 5,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (kind) (rate(warmline_prefill_seconds_total{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval]))",
              "legendFormat": "{{kind}}",
              "refId": "Q0"
            }
          ],
          "title": "Prefill seconds a second, modelled",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "cps"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 16,
            "y": 8
          },
          "id": 6,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (cause) (rate(warmline_lost_tokens_total{namespace=\"warmline\",job=\"warmline\",cause!=\"cold\"}[$__rate_interval]))",
              "legendFormat": "{{cause}}",
              "refId": "Q0"
            }
          ],
          "title": "Tokens prefilled again, by cause",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "reqps"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 0,
            "y": 16
          },
          "id": 7,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (policy) (rate(warmline_shortened_calls_total{namespace=\"warmline\",job=\"warmline\",reason=\"policy\"}[$__rate_interval]))",
              "legendFormat": "{{policy}}, by choice",
              "refId": "Q0"
            },
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (policy) (rate(warmline_shortened_calls_total{namespace=\"warmline\",job=\"warmline\",reason=\"overflow\"}[$__rate_interval]))",
              "legendFormat": "{{policy}}, did not fit",
              "refId": "Q1"
            }
          ],
          "title": "Calls with text removed",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "cps"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 8,
            "y": 16
          },
          "id": 8,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (kind) (rate(warmline_tokens_total{namespace=\"warmline\",job=\"warmline\",kind=~\"capped|cut\"}[$__rate_interval]))",
              "legendFormat": "{{kind}}",
              "refId": "Q0"
            }
          ],
          "title": "Tokens removed from prompts",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "percentunit"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 16,
            "y": 16
          },
          "id": 9,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "topk(10, sum by (tenant) (rate(warmline_tokens_total{namespace=\"warmline\",job=\"warmline\",kind=~\"capped|cut\"}[$__rate_interval]))\n/ sum by (tenant) (rate(warmline_tokens_total{namespace=\"warmline\",job=\"warmline\",kind=~\"input|capped|cut\"}[$__rate_interval])) \u003e 0)",
              "legendFormat": "{{tenant}}",
              "refId": "Q0"
            }
          ],
          "title": "Share of text removed, the ten highest tenants",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "reqps"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 0,
            "y": 24
          },
          "id": 10,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (outcome) (rate(warmline_calls_total{namespace=\"warmline\",job=\"warmline\",kind=\"client\"}[$__rate_interval]))",
              "legendFormat": "{{outcome}}",
              "refId": "Q0"
            }
          ],
          "title": "Calls, by outcome",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "s"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 8,
            "y": 24
          },
          "id": 11,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "histogram_quantile(0.5, sum by (model, le) (rate(warmline_first_token_seconds_bucket{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval])))",
              "legendFormat": "{{model}} p50",
              "refId": "Q0"
            },
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "histogram_quantile(0.95, sum by (model, le) (rate(warmline_first_token_seconds_bucket{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval])))",
              "legendFormat": "{{model}} p95",
              "refId": "Q1"
            }
          ],
          "title": "Time to the first token",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "none"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 16,
            "y": 24
          },
          "id": 12,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum(warmline_calls_in_flight{namespace=\"warmline\",job=\"warmline\"})",
              "legendFormat": "in progress",
              "refId": "Q0"
            },
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (model) (warmline_model_calls_waiting{namespace=\"warmline\",job=\"warmline\"})",
              "legendFormat": "waiting for {{model}}",
              "refId": "Q1"
            }
          ],
          "title": "Calls in the gateways",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "percentunit"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 0,
            "y": 32
          },
          "id": 13,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "max by (replica) (warmline_replica_claimed_tokens{namespace=\"warmline\",job=\"warmline\"} / warmline_replica_kv_tokens{namespace=\"warmline\",job=\"warmline\"})",
              "legendFormat": "{{replica}}",
              "refId": "Q0"
            }
          ],
          "title": "KV cache claimed",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "none"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 8,
            "y": 32
          },
          "id": 14,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (model) (max by (replica, model) (warmline_replica_model{namespace=\"warmline\",job=\"warmline\"})\n* on (replica) group_left max by (replica) (warmline_replica_up{namespace=\"warmline\",job=\"warmline\"}))",
              "legendFormat": "{{model}}",
              "refId": "Q0"
            }
          ],
          "title": "Replicas up",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "cps"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 16,
            "y": 32
          },
          "id": 15,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "topk(10, sum by (tenant) (rate(warmline_tokens_total{namespace=\"warmline\",job=\"warmline\",kind=~\"input|output\"}[$__rate_interval])))",
              "legendFormat": "{{tenant}}",
              "refId": "Q0"
            }
          ],
          "title": "Tokens by tenant, the ten largest",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "none"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 0,
            "y": 40
          },
          "id": 16,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (pod) (vllm:num_requests_running{namespace=\"warmline\",job=\"warmline-engines\"})",
              "legendFormat": "{{pod}} running",
              "refId": "Q0"
            },
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (pod) (vllm:num_requests_waiting{namespace=\"warmline\",job=\"warmline-engines\"})",
              "legendFormat": "{{pod}} waiting",
              "refId": "Q1"
            }
          ],
          "title": "Calls in the engines",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "cps"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 8,
            "y": 40
          },
          "id": 17,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (pod) (rate(vllm:generation_tokens_total{namespace=\"warmline\",job=\"warmline-engines\"}[$__rate_interval]))",
              "legendFormat": "{{pod}}",
              "refId": "Q0"
            }
          ],
          "title": "Tokens generated",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "cps"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 16,
            "y": 40
          },
          "id": 18,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (pod) (rate(vllm:num_preemptions_total{namespace=\"warmline\",job=\"warmline-engines\"}[$__rate_interval]))",
              "legendFormat": "{{pod}}",
              "refId": "Q0"
            }
          ],
          "title": "Preemptions",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "reqps"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 0,
            "y": 48
          },
          "id": 19,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (reason) (rate(warmline_refusals_total{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval]))",
              "legendFormat": "{{reason}}",
              "refId": "Q0"
            }
          ],
          "title": "Refusals",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "none"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 8,
            "y": 48
          },
          "id": 20,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (place) (warmline_ledger_pending_rows{namespace=\"warmline\",job=\"warmline\"})",
              "legendFormat": "{{place}}",
              "refId": "Q0"
            }
          ],
          "title": "Ledger rows not yet stored",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "min": 0,
              "unit": "percentunit"
            },
            "overrides": []
          },
          "gridPos": {
            "h": 8,
            "w": 8,
            "x": 16,
            "y": 48
          },
          "id": 21,
          "targets": [
            {
              "datasource": {
                "type": "prometheus",
                "uid": "${datasource}"
              },
              "expr": "sum by (pod) (rate(process_cpu_seconds_total{namespace=\"warmline\",job=\"warmline\"}[$__rate_interval]))",
              "legendFormat": "{{pod}}",
              "refId": "Q0"
            }
          ],
          "title": "Gateway CPU, of the one core that each can use",
          "type": "timeseries"
        }
      ],
      "refresh": "30s",
      "schemaVersion": 39,
      "templating": {
        "list": [
          {
            "name": "datasource",
            "query": "prometheus",
            "type": "datasource"
          }
        ]
      },
      "time": {
        "from": "now-3h",
        "to": "now"
      },
      "title": "Warmline: warmline/warmline",
      "uid": "e079beaaf1f8e657f5a4"
    }
---
# Source: warmline/templates/engines.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmline-coder
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    warmline/model: "coder"
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteMany]
  storageClassName: "shared"
  resources:
    requests:
      storage: 100Gi
---
# Source: warmline/templates/engines.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmline-fast
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    warmline/model: "fast"
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteMany]
  storageClassName: "shared"
  resources:
    requests:
      storage: 100Gi
---
# Source: warmline/templates/gateway-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
# Source: warmline/templates/gateway-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: warmline}
subjects:
  - {kind: ServiceAccount, name: "warmline", namespace: "warmline"}
---
# Source: warmline/templates/engines.yaml
# One Service lists the engines of every model, so adding a model does not restart the gateway.
apiVersion: v1
kind: Service
metadata:
  name: warmline-engines
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Source: warmline/templates/gateway.yaml
apiVersion: v1
kind: Service
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Source: warmline/templates/engines.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmline-coder
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    warmline/model: "coder"
    app.kubernetes.io/version: "0.1.0"
spec:
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 30
  progressDeadlineSeconds: 2820
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: engine
      warmline/model: "coder"
  template:
    metadata:
      labels:
        app.kubernetes.io/component: engine
        app.kubernetes.io/instance: warmline
        app.kubernetes.io/name: warmline
        warmline/model: coder
    spec:
      # A Service named `warmline` or `vllm` would set WARMLINE_PORT or VLLM_PORT to a URL, and stop the start.
      enableServiceLinks: false
      securityContext:
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 0
        runAsNonRoot: true
        runAsUser: 2000
        seccompProfile:
          type: RuntimeDefault
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 390
      containers:
        - name: engine
          image: "registry.example.com/warmline-engine:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - "Qwen/Qwen3-Coder-30B-A3B-Instruct"
            - "--host=0.0.0.0"
            - --port=8000
            - --shutdown-timeout=300
            - --tensor-parallel-size=2
            - --max-model-len=131072
          ports:
            - {name: http, containerPort: 8000}
          env:
            - {name: HF_HOME, value: /models/huggingface}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: "warmline", key: "engine-key"}
            - name: POD_MEMORY_REQUEST_BYTES
              valueFrom:
                resourceFieldRef: {resource: requests.memory, divisor: "1"}
            - {name: FLASHINFER_WORKSPACE_BASE, value: /models/compile-cache/flashinfer}
            - {name: TORCHINDUCTOR_CACHE_DIR, value: /models/compile-cache/inductor}
            - {name: TRITON_CACHE_DIR, value: /models/compile-cache/triton}
            - {name: VLLM_CACHE_ROOT, value: /models/compile-cache/vllm}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          # Patient: a busy engine is slow to answer, and a restart loses its whole cache.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          # vLLM refuses every call from SIGTERM on. Until then, turns in progress can end where they are warm.
          lifecycle:
            preStop:
              sleep: {seconds: 60}
          resources:
            limits:
              nvidia.com/gpu: 2
            requests:
              cpu: "8"
              memory: 224Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: "warmline-coder"}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 224Gi}
---
# Source: warmline/templates/engines.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmline-fast
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    warmline/model: "fast"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 30
  progressDeadlineSeconds: 2820
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: engine
      warmline/model: "fast"
  template:
    metadata:
      labels:
        app.kubernetes.io/component: engine
        app.kubernetes.io/instance: warmline
        app.kubernetes.io/name: warmline
        warmline/model: fast
    spec:
      # A Service named `warmline` or `vllm` would set WARMLINE_PORT or VLLM_PORT to a URL, and stop the start.
      enableServiceLinks: false
      securityContext:
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 0
        runAsNonRoot: true
        runAsUser: 2000
        seccompProfile:
          type: RuntimeDefault
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 390
      containers:
        - name: engine
          image: "registry.example.com/warmline-engine:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - "Qwen/Qwen3-4B-Instruct-2507"
            - "--host=0.0.0.0"
            - --port=8000
            - --shutdown-timeout=300
            - --max-model-len=65536
            - --kv-cache-memory-bytes=12884901888
            - --kv-offloading-size=48
          ports:
            - {name: http, containerPort: 8000}
          env:
            - {name: HF_HOME, value: /models/huggingface}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: "warmline", key: "engine-key"}
            - {name: FLASHINFER_WORKSPACE_BASE, value: /models/compile-cache/flashinfer}
            - {name: TORCHINDUCTOR_CACHE_DIR, value: /models/compile-cache/inductor}
            - {name: TRITON_CACHE_DIR, value: /models/compile-cache/triton}
            - {name: VLLM_CACHE_ROOT, value: /models/compile-cache/vllm}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          # Patient: a busy engine is slow to answer, and a restart loses its whole cache.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          # vLLM refuses every call from SIGTERM on. Until then, turns in progress can end where they are warm.
          lifecycle:
            preStop:
              sleep: {seconds: 60}
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: "4"
              memory: 64Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: "warmline-fast"}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 52Gi}
---
# Source: warmline/templates/gateway.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 3
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # On a first install it waits for an engine.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/component: gateway
        app.kubernetes.io/instance: warmline
        app.kubernetes.io/name: warmline
      annotations:
        warmline/settings: 91c55348c9d805698dff153ee703012fb7b9f7387996fafd71c383f89c078dcd
    spec:
      # A Service named `warmline` or `vllm` would set WARMLINE_PORT or VLLM_PORT to a URL, and stop the start.
      enableServiceLinks: false
      securityContext:
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 2000
        runAsNonRoot: true
        runAsUser: 2000
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: "warmline"
      # The notice, the wait for connections that were open before it, and the drain.
      terminationGracePeriodSeconds: 635
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: warmline
              app.kubernetes.io/instance: "warmline"
              app.kubernetes.io/component: gateway
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: warmline
              app.kubernetes.io/instance: "warmline"
              app.kubernetes.io/component: gateway
      containers:
        - name: gateway
          image: "registry.example.com/warmline:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [gateway, --host, "0.0.0.0", --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
            - {name: cluster, containerPort: 8001}
          env:
            - {name: WARMLINE_CONFIG, value: /etc/warmline/settings/settings.yaml}
            - {name: WARMLINE_DATA_DIR, value: /data}
            - {name: HF_HOME, value: /data/huggingface}
            - name: WARMLINE_SECRET
              valueFrom:
                secretKeyRef: {name: "warmline", key: "secret"}
            - name: WARMLINE_REPLICA_API_KEY
              valueFrom:
                secretKeyRef: {name: "warmline", key: "engine-key"}
            - name: WARMLINE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: "warmline", key: "admin-key"}
            - {name: WARMLINE_KEYS, value: "admin:$(WARMLINE_ADMIN_KEY):admin"}
            - {name: WARMLINE_KEYS_FILE, value: /etc/warmline/keys/keys}
            - name: WARMLINE_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: "warmline-database", key: "url"}
            - {name: WARMLINE_CLUSTER_PORT, value: "8001"}
          # A gateway that cannot reach an engine must not replace one that can, so the start waits for a model.
          # From then on it stays in the Service: with no engine left, it still answers 503 and shows why.
          startupProbe:
            httpGet: {path: "/ready?of=replicas", port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3600
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: settings, mountPath: /etc/warmline/settings, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: keys, mountPath: /etc/warmline/keys, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: warmline}
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: keys
          secret:
            secretName: "warmline-clients"
            items: [{key: "keys", path: keys}]
---
# Source: warmline/templates/routes.yaml
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
spec:
  parentRefs:
    - name: public
      namespace: gateways
  hostnames:
    - llm.example.com
  rules:
    - matches:
        - path: {type: PathPrefix, value: "/v1"}
        - path: {type: PathPrefix, value: "/v2"}
      backendRefs:
        - {name: warmline, port: 8000}
      # No limit. Envoy's default would end every stream after 15 seconds.
      timeouts: {request: 0s}
---
# Source: warmline/templates/monitoring.yaml
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: warmline
  labels:
    app.kubernetes.io/component: monitoring
    app.kubernetes.io/instance: warmline
    app.kubernetes.io/name: warmline
    app.kubernetes.io/version: 0.1.0
spec:
  groups:
    - name: warmline
      rules:
        - alert: WarmlineGatewayDown
          annotations:
            summary: No gateway can be scraped.
          expr: absent(up{namespace="warmline",job="warmline"} == 1)
          for: 5m
          labels:
            namespace: warmline
            release: warmline
            severity: critical
        - alert: WarmlineModelDown
          annotations:
            summary: No replica of Qwen/Qwen3-Coder-30B-A3B-Instruct is up.
          expr: |-
            count(up{namespace="warmline",job="warmline"} == 1) unless
            count(warmline_replica_up{namespace="warmline",job="warmline"} == 1 and on (replica) warmline_replica_model{namespace="warmline",job="warmline",model="Qwen/Qwen3-Coder-30B-A3B-Instruct"})
          for: 5m
          labels:
            model: Qwen/Qwen3-Coder-30B-A3B-Instruct
            namespace: warmline
            release: warmline
            severity: critical
        - alert: WarmlineModelDown
          annotations:
            summary: No replica of Qwen/Qwen3-4B-Instruct-2507 is up.
          expr: |-
            count(up{namespace="warmline",job="warmline"} == 1) unless
            count(warmline_replica_up{namespace="warmline",job="warmline"} == 1 and on (replica) warmline_replica_model{namespace="warmline",job="warmline",model="Qwen/Qwen3-4B-Instruct-2507"})
          for: 5m
          labels:
            model: Qwen/Qwen3-4B-Instruct-2507
            namespace: warmline
            release: warmline
            severity: critical
        - alert: WarmlineCallsFailing
          annotations:
            summary: '{{ $value | humanizePercentage }} of the calls to {{ $labels.model }}
              fail.'
          expr: |-
            sum by (model) (rate(warmline_calls_total{namespace="warmline",job="warmline",kind="client",outcome=~"replica_failed|no_replica_available|overloaded|shutting_down|internal_error|provider_.+"}[5m]))
            / sum by (model) (rate(warmline_calls_total{namespace="warmline",job="warmline",kind="client",outcome!~"retried|refused|bad_request"}[5m])) > 0.02
          for: 10m
          labels:
            namespace: warmline
            release: warmline
            severity: critical
        - alert: WarmlineReplicaDown
          annotations:
            summary: '{{ $labels.replica }} takes no calls.'
          expr: min by (replica) (warmline_replica_up{namespace="warmline",job="warmline"})
            == 0
          for: 30m
          labels:
            namespace: warmline
            release: warmline
            severity: warning
        - alert: WarmlineCallsWaiting
          annotations:
            summary: Calls keep waiting for KV room.
          expr: sum(avg_over_time(warmline_calls_waiting{namespace="warmline",job="warmline"}[5m]))
            >= 1
          for: 15m
          labels:
            namespace: warmline
            release: warmline
            severity: warning
        - alert: WarmlineCacheMisses
          annotations:
            summary: Over 40% of the prefill time of {{ $labels.model }} repeats earlier work.
          expr: |-
            sum by (model) (rate(warmline_prefill_seconds_total{namespace="warmline",job="warmline",kind="lost"}[30m])) > 0.05
            and sum by (model) (rate(warmline_prefill_seconds_total{namespace="warmline",job="warmline",kind="lost"}[30m]))
            / sum by (model) (rate(warmline_prefill_seconds_total{namespace="warmline",job="warmline",kind="spent"}[30m])) > 0.4
            unless sum by (model) (rate(warmline_lost_tokens_total{namespace="warmline",job="warmline",cause="date_changed"}[30m]))
            / sum by (model) (rate(warmline_lost_tokens_total{namespace="warmline",job="warmline"}[30m])) > 0.5
          for: 30m
          labels:
            namespace: warmline
            release: warmline
            severity: warning
        - alert: WarmlineTextRemoved
          annotations:
            summary: '{{ $value | humanizePercentage }} of the calls of {{ $labels.tenant
              }} do not fit {{ $labels.model }}, and have text removed.'
          expr: |-
            sum by (tenant, model) (rate(warmline_shortened_calls_total{namespace="warmline",job="warmline",reason="overflow"}[30m]))
            / sum by (tenant, model) (rate(warmline_calls_total{namespace="warmline",job="warmline",kind="client",outcome!~"refused|bad_request"}[30m])) > 0.01
          for: 15m
          labels:
            namespace: warmline
            release: warmline
            severity: warning
        - alert: WarmlineEnginePreempting
          annotations:
            summary: '{{ $labels.pod }} keeps preempting calls.'
          expr: sum by (pod) (rate(vllm:num_preemptions_total{namespace="warmline",job="warmline-engines"}[5m]))
            > 0.05
          for: 15m
          labels:
            namespace: warmline
            release: warmline
            severity: warning
        - alert: WarmlineDiscoveryFailing
          annotations:
            summary: '{{ $labels.pod }} cannot read {{ $labels.source }}.'
          expr: min by (pod, source) (warmline_discovery_up{namespace="warmline",job="warmline"})
            == 0
          for: 5m
          labels:
            namespace: warmline
            release: warmline
            severity: warning
        - alert: WarmlineGatewaysApart
          annotations:
            summary: A gateway cannot reach the leader, and decides alone.
          expr: min(warmline_gateways{namespace="warmline",job="warmline"}) < count(warmline_gateways{namespace="warmline",job="warmline"})
          for: 15m
          labels:
            namespace: warmline
            release: warmline
            severity: warning
        - alert: WarmlineGatewaysDiffer
          annotations:
            summary: The gateways would send different prompts for one request.
          expr: max(warmline_gateways_differing{namespace="warmline",job="warmline"}) > 0
          for: 15m
          labels:
            namespace: warmline
            release: warmline
            severity: warning
        - alert: WarmlineSettingsRefused
          annotations:
            summary: '{{ $labels.pod }} has refused its settings file, and keeps the old settings.'
          expr: max by (pod) (warmline_settings_refused{namespace="warmline",job="warmline"})
            > 0
          for: 2m
          labels:
            namespace: warmline
            release: warmline
            severity: warning
        - alert: WarmlineLedgerBehind
          annotations:
            summary: '{{ $labels.pod }} cannot write to its database.'
          expr: |-
            sum by (pod) (warmline_ledger_pending_rows{namespace="warmline",job="warmline"}) > 1000
            or sum by (pod) (warmline_ledger_pending_rows{namespace="warmline",job="warmline",place="disk"}) > 0
          for: 10m
          labels:
            namespace: warmline
            release: warmline
            severity: warning
        - alert: WarmlineLedgerLosingRows
          annotations:
            summary: '{{ $labels.pod }} has lost ledger rows.'
          expr: sum by (pod) (increase(warmline_ledger_dropped_rows_total{namespace="warmline",job="warmline"}[15m]))
            > 0
          labels:
            namespace: warmline
            release: warmline
            severity: critical
---
# Source: warmline/templates/scalers.yaml
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: warmline-coder
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    warmline/model: "coder"
    app.kubernetes.io/version: "0.1.0"
spec:
  scaleTargetRef: {name: warmline-coder}
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
          policies:
            - {type: Pods, value: 2, periodSeconds: 120}
            - {type: Percent, value: 50, periodSeconds: 120}
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - {type: Pods, value: 1, periodSeconds: 900}
  # These are totals, which KEDA divides by the target. Replicas that are still starting thus ask for no more.
  # No data is an error, which holds the fleet as it is. Read as zero, an outage of the gateway would shrink it.
  triggers:
    - type: prometheus
      name: claimed-share
      metricType: AverageValue
      metadata:
        serverAddress: "http://prometheus-operated.monitoring:9090"
        threshold: "0.7"
        ignoreNullValues: "false"
        # Every gateway reports the whole fleet's claims.
        query: |-
          sum(
            max by (replica) (warmline_replica_claimed_tokens{namespace="warmline",job="warmline"} / warmline_replica_kv_tokens{namespace="warmline",job="warmline"})
            and on (replica) warmline_replica_model{namespace="warmline",job="warmline",model="Qwen/Qwen3-Coder-30B-A3B-Instruct"}
          )
    - type: prometheus
      name: waiting-calls
      metricType: AverageValue
      metadata:
        serverAddress: "http://prometheus-operated.monitoring:9090"
        threshold: "2"
        ignoreNullValues: "false"
        query: |-
          sum(warmline_model_calls_waiting{namespace="warmline",job="warmline",model="Qwen/Qwen3-Coder-30B-A3B-Instruct"})
---
# Source: warmline/templates/monitoring.yaml
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: warmline
  labels:
    app.kubernetes.io/component: monitoring
    app.kubernetes.io/instance: warmline
    app.kubernetes.io/name: warmline
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: gateway
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: "warmline", key: admin-key}
---
# Source: warmline/templates/monitoring.yaml
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: warmline-engines
  labels:
    app.kubernetes.io/component: monitoring
    app.kubernetes.io/instance: warmline
    app.kubernetes.io/name: warmline
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: engine
  endpoints:
    - port: http
      interval: 15s
