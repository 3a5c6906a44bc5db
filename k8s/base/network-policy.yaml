# Whoever reaches Ray with its token can run any code, so only these may reach it at all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tiercel-ray
spec:
  podSelector:
    matchLabels: {ray.io/is-ray-node: "yes"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/is-ray-node: "yes"}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tiercel}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kuberay}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
      ports:
        - port: 8265
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 8080  # Ray's metrics
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tiercel-postgres
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tiercel-postgres}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tiercel}
      ports:
        - port: 5432
