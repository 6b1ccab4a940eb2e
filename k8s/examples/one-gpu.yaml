# One engine on one GPU, and one gateway on SQLite.
images:
  registry: registry.example.com

models:
  - model: Qwen/Qwen3-4B-Instruct-2507
    storage: {size: 30Gi}
    # A lone replica has no successor to wait for.
    lingerSeconds: 0
