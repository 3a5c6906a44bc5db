# Not for direct use: an overlay adds the workers' hardware. The Secret `tiercel` is yours to create.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tiercel
resources:
  - namespace.yaml
  - volume.yaml
  - postgres.yaml
  - ray-cluster.yaml
  - head-protection.yaml
  - service.yaml
  - network-policy.yaml
