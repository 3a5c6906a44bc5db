# For the Prometheus Operator, whose Prometheus must run in the namespace `monitoring`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [pod-monitors.yaml]
