apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tiercel-ray
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: tiercel}
  upgradeStrategy: {type: Recreate}  # a changed template replaces the pods
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 600  # longer than a restart, so that a job finds its nodes again
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", dashboard-host: 0.0.0.0}
    template:
      metadata:
        labels: {tiercel/head-of: service}
        annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false", karpenter.sh/do-not-disrupt: "true"}
      spec:
        priorityClassName: tiercel-head
        terminationGracePeriodSeconds: 600  # for a step and a save
        securityContext:
          {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: head  # drivers run here
            image: tiercel
            env:
              - name: HF_TOKEN  # for gated models and tokenizers
                valueFrom: {secretKeyRef: {name: tiercel, key: hf_token, optional: true}}
            lifecycle:
              preStop:  # has every job save, since their drivers go with it
                exec: {command: [tiercel, drain]}
            ports:
              - {name: gcs, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            volumeMounts:
              - {name: shared, mountPath: /tiercel}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: shared
            persistentVolumeClaim: {claimName: tiercel-shared}
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 8Gi}
  workerGroupSpecs:
    - groupName: workers
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {object-store-memory: "1073741824"}
      template:
        spec:
          terminationGracePeriodSeconds: 600  # for a step and a save
          securityContext:
            {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: worker
              image: tiercel
              lifecycle:
                preStop:  # has the jobs on this node save and leave before it goes
                  exec: {command: [tiercel, drain]}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: shared, mountPath: /tiercel}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: tiercel-shared}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
