# The shared volume on Azure Files over NFS. AKS's own ReadWriteMany classes use SMB, which has no hard links.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [storage-class.yaml]
patches:
  - target: {kind: PersistentVolumeClaim, name: tiercel-shared}
    patch: |
      - {op: add, path: /spec/storageClassName, value: tiercel-azure-files-nfs}
