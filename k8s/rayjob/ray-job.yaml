apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tiercel-job
spec:
  entrypoint: tiercel train /etc/tiercel/job.yaml --run-dir /tiercel/runs/rayjob
  runtimeEnvYAML: |
    env_vars:
      TIERCEL_HOME: /tiercel/home
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  submissionMode: HTTPMode  # the operator submits it, so no other pod needs to reach Ray
  backoffLimit: 3  # a lost head or driver gets a new cluster, and the run folder resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token, secretName: tiercel}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 600  # longer than a restart, so that the job finds its nodes again
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", dashboard-host: 0.0.0.0}
      template:
        metadata:
          labels: {tiercel/head-of: rayjob}
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false", karpenter.sh/do-not-disrupt: "true"}
        spec:
          priorityClassName: tiercel-head
          terminationGracePeriodSeconds: 600  # for a step and a save
          securityContext:
            {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: head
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
                limits: {cpu: "2", memory: 8Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: shared, mountPath: /tiercel}
                - {name: spec, mountPath: /etc/tiercel}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: tiercel-shared}
            - name: spec
              configMap: {name: tiercel-job}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 4Gi}
    workerGroupSpecs:
      - groupName: workers
        minReplicas: 0
        maxReplicas: 2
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
                  preStop:
                    exec: {command: [tiercel, drain]}
                resources:
                  limits: {cpu: "1", memory: 4Gi}
                securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
                volumeMounts:
                  - {name: shared, mountPath: /tiercel}
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - name: shared
                persistentVolumeClaim: {claimName: tiercel-shared}
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 2Gi}
