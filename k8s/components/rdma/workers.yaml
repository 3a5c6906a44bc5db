# The resource's name is whatever your RDMA device plugin advertises. On AWS it is vpc.amazonaws.com~1efa,
# and the value is the node's number of adapters.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/limits/rdma~1rdma_shared_device_a
  value: 1

# Kubernetes gives an added capability only to root. So the container starts as root, and at once becomes user 1000
# with IPC_LOCK alone.
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/securityContext
  value:
    runAsNonRoot: false
    runAsUser: 0
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL], add: [IPC_LOCK, SETGID, SETUID]}
- op: add
  path: /spec/workerGroupSpecs/0/template/metadata
  value:
    annotations: {ray.io/overwrite-container-cmd: "true"}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/command
  value:
    - setpriv
    - --reuid=1000
    - --regid=1000
    - --keep-groups
    - --inh-caps=+ipc_lock
    - --ambient-caps=+ipc_lock
    - bash
    - -lc
    - ulimit -n 65536; eval "exec $KUBERAY_GEN_RAY_START_CMD"
