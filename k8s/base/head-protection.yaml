# Every job restarts with the head. So `kubectl drain` waits for it, and the scheduler preempts other pods first.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tiercel-head
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {tiercel/head-of: service}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: tiercel-head
value: 1000000
description: Ray heads, on which the drivers of Tiercel's jobs run
