# The RayJob in a queue of Kueue's. Kueue admits a job of a fixed size, and refuses one that autoscales.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../rayjob]
patches:
  - target: {kind: RayJob}
    patch: |
      - {op: add, path: /metadata/labels, value: {kueue.x-k8s.io/queue-name: your-queue}}
      - {op: remove, path: /spec/rayClusterSpec/enableInTreeAutoscaling}
      - {op: remove, path: /spec/rayClusterSpec/autoscalerOptions}
      - {op: copy, from: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas, path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas}
      - {op: copy, from: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas}
