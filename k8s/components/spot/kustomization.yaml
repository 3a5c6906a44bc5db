# Workers on the spot nodes of GKE, EKS, Karpenter or AKS, and the head and the database on none of them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    path: ray-cluster.yaml
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/affinity, value: {}}
replacements:
  - source: {kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.affinity}
    targets:
      - select: {kind: StatefulSet}
        fieldPaths: [spec.template.spec.affinity]
