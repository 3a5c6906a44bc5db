# Give both of these the cloud identity that may use the bucket, with your provider's annotation.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tiercel  # of the service and the workers
  namespace: tiercel
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tiercel-ray-head  # KubeRay binds the autoscaler's rights to it, so no other pod shares it
  namespace: tiercel
