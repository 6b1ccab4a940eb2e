# What the chart of version 0.1.0 rendered for an engine with these values: its resources, and a digest of its pod.
# `gains` marks those that now get a RAM tier from the memory that they already request.
- values: {}
  resources: {limits: {nvidia.com/gpu: 1}, requests: {cpu: '4', memory: 16Gi}}
  pod: "129030677b3c"
- values: {gpus: 4}
  resources: {limits: {nvidia.com/gpu: 4}, requests: {cpu: '16', memory: 52Gi}}
  pod: "cd056e5377bb"
- values: {gpus: 0}
  resources: {limits: {}, requests: {cpu: '4', memory: 16Gi}}
  pod: "439a57e9df36"
- values: {kvOffloadGiB: 0}
  resources: {limits: {nvidia.com/gpu: 1}, requests: {cpu: '4', memory: 16Gi}}
  pod: "129030677b3c"
- values: {kvCacheGiB: 12, kvOffloadGiB: 48}
  resources: {limits: {nvidia.com/gpu: 1}, requests: {cpu: '4', memory: 64Gi}}
  pod: "daa2a171d54d"
- values: {shmGiB: 16}
  resources: {limits: {nvidia.com/gpu: 1}, requests: {cpu: '4', memory: 28Gi}}
  pod: "0a2bad596b1a"
- values: {resources: {requests: {cpu: '2'}}}
  resources: {limits: {nvidia.com/gpu: 1}, requests: {cpu: '2', memory: 16Gi}}
  pod: "b76e96cd952e"
- values: {kvOffloadGiB: 0, resources: {requests: {memory: 200Gi}}}
  resources: {limits: {nvidia.com/gpu: 1}, requests: {cpu: '4', memory: 200Gi}}
  pod: "468ae3eb4cc9"
- values: {kvOffloadGiB: 48, resources: {limits: {memory: 200Gi}}}
  resources: {limits: {memory: 200Gi, nvidia.com/gpu: 1}, requests: {cpu: '4'}}
  pod: "e36a8ddf6ab6"
- values: {resources: {requests: {memory: 200Gi}}}
  resources: {limits: {nvidia.com/gpu: 1}, requests: {cpu: '4', memory: 200Gi}}
  pod: "468ae3eb4cc9"
  gains: true
- values: {resources: {limits: {memory: 200Gi}}}
  resources: {limits: {memory: 200Gi, nvidia.com/gpu: 1}, requests: {cpu: '4'}}
  pod: "5738f11b4559"
  gains: true
- values: {resources: {requests: {memory: 200000000000}}}
  resources: {limits: {nvidia.com/gpu: 1}, requests: {cpu: '4', memory: 200000000000}}
  pod: "26492e24ce06"
  gains: true
