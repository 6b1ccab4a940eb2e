apiVersion: v2
name: warmline
description: vLLM behind an OpenAI-compatible gateway that keeps the prefix cache warm
type: application
version: 0.1.0
appVersion: "0.1.0"
# The first version in which a preStop hook can sleep without a shell.
kubeVersion: ">=1.30.0-0"
