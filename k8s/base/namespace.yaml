apiVersion: v1
kind: Namespace
metadata:
  name: tiercel
  labels:
    pod-security.kubernetes.io/enforce: restricted
