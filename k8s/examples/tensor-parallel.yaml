# A gated model across four GPUs, behind an Ingress. It expects this Secret:
#   kubectl create secret generic hugging-face --from-literal=token=...
images:
  registry: registry.example.com

huggingFace: {secret: hugging-face}

models:
  - model: meta-llama/Llama-3.3-70B-Instruct
    servedName: llama-70b
    gpus: 4
    maxModelLen: 65536
    # Room for a RAM tier beside GPUs of 80 GB.
    resources:
      requests: {memory: 384Gi}
    storage: {size: 300Gi}
    # Annotate it with a cloud identity if the engine must read a bucket.
    serviceAccount: {create: true}
    startupSeconds: 3600
    lingerSeconds: 0

ingress:
  enabled: true
  className: nginx
  host: llm.example.com
  tlsSecret: llm-tls
