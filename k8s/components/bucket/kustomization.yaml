# Runs, data and the token cache in a bucket, and no volume that pods share. The Secret `tiercel-store` holds the
# provider's variables; leave it out where the pods have an identity of their own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service-accounts.yaml]
patches:
  - patch: |
      {$patch: delete, apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: tiercel-shared, namespace: tiercel}}
  - path: service.yaml
  - target: {kind: RayCluster}
    patch: |
      - {op: replace, path: /spec/headGroupSpec/template/spec/volumes/0, value: {name: shared, emptyDir: {}}}
      - {op: replace, path: /spec/workerGroupSpecs/0/template/spec/volumes/0, value: {name: shared, emptyDir: {}}}
      - {op: add, path: /spec/headGroupSpec/template/spec/serviceAccountName, value: tiercel-ray-head}
      - {op: add, path: /spec/workerGroupSpecs/0/template/spec/serviceAccountName, value: tiercel}
      - op: add
        path: /spec/headGroupSpec/template/spec/containers/0/envFrom
        value: [{secretRef: {name: tiercel-store, optional: true}}]
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/envFrom
        value: [{secretRef: {name: tiercel-store, optional: true}}]
