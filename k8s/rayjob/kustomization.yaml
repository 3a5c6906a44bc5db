# One job on a Ray cluster of its own, with no service. It needs the base's namespace, volume, PriorityClass and Secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tiercel
resources: [ray-job.yaml, head-protection.yaml]
configMapGenerator:
  - {name: tiercel-job, files: [job.yaml]}
generatorOptions: {disableNameSuffixHash: true}
images:
  - {name: tiercel, newName: tiercel, newTag: cpu}
