# Up to four nodes of eight GPUs. The head and the service use the same image, so that all agree on what is installed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: tiercel, newName: tiercel, newTag: cuda}
patches:
  - target: {kind: RayCluster}
    patch: |
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
        value: {limits: {cpu: "64", memory: 768Gi, nvidia.com/gpu: 8}}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/volumes/1/emptyDir/sizeLimit
        value: 64Gi
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
