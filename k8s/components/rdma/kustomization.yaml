# InfiniBand or RoCE for the workers. NCCL needs a device, the image's verbs libraries, and the right to lock memory.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Namespace}
    patch: |
      # No stricter level allows IPC_LOCK.
      - {op: replace, path: /metadata/labels/pod-security.kubernetes.io~1enforce, value: privileged}
  - target: {kind: RayCluster}
    path: workers.yaml
