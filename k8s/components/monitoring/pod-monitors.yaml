apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tiercel
  namespace: tiercel
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tiercel}
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: {name: tiercel, key: metrics_token}  # a viewer's
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tiercel-ray
  namespace: tiercel
spec:
  selector:
    matchLabels: {ray.io/is-ray-node: "yes"}
  podMetricsEndpoints:
    - port: metrics  # which KubeRay adds to every pod, as 8080
