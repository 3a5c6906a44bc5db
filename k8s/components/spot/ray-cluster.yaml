# GKE gives a pod 15 s of its node's notice. Azure's notice is 30 s and AWS's 120 s, so raise both times by 15 or 105 there.
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/terminationGracePeriodSeconds
  value: 15
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/lifecycle/preStop/exec/command
  value: [tiercel, drain, --seconds, "12"]

- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
    - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/affinity
  value:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: cloud.google.com/gke-spot, operator: In, values: ["true"]}]
          - matchExpressions: [{key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}]
          - matchExpressions: [{key: karpenter.sh/capacity-type, operator: In, values: [spot]}]
          - matchExpressions: [{key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}]
- op: add
  path: /spec/headGroupSpec/template/spec/affinity
  value:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
              - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
              - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
              - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
