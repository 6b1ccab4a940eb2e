# One engine on one GPU, and one gateway on SQLite.
images:
  registry: registry.example.com

models:
  - model: Qwen/Qwen3-4B-Instruct-2507
    storage: {size: 30Gi}
    # Room for a RAM tier beside a GPU of 80 GB. Beside one of 24 GB, 40Gi is enough.
    resources:
      requests: {memory: 128Gi}
    # A lone replica has no successor to wait for.
    lingerSeconds: 0
