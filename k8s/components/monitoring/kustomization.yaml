# For the Prometheus Operator, whose Prometheus must run in the namespace `monitoring`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [pod-monitors.yaml]
patches:
  # kube-prometheus-stack heeds only the monitors that carry the name of its Helm release.
  - target: {kind: PodMonitor}
    patch: |
      - {op: add, path: /metadata/labels, value: {release: kube-prometheus-stack}}
