apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tiercel-job-head
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {tiercel/head-of: rayjob}
