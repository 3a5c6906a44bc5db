apiVersion: v1
kind: Service
metadata:
  name: tiercel
spec:
  selector: {app.kubernetes.io/name: tiercel}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tiercel
spec:
  replicas: 2
  # One release at a time may use the database. Jobs run on meanwhile.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: tiercel}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tiercel}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would add variables named TIERCEL_*
      securityContext:
        {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      initContainers:
        - name: make-data-root
          image: tiercel
          command:  # Kubernetes applies fsGroup to few ReadWriteMany volumes
            - sh
            - -c
            - >-
              mkdir -p /tiercel/data /tiercel/home && test -w /tiercel/home || {
              echo "user 1000 cannot write to the volume tiercel-shared; give its root to that user,
              in the storage class's parameters or with chown on the file server"; exit 1; }
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits: {cpu: 100m, memory: 64Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: shared, mountPath: /tiercel}
      containers:
        - name: service
          image: tiercel
          command: [tiercel, serve, --host, 0.0.0.0, --port, "8000"]
          env:
            - {name: TIERCEL_HOME, value: /tiercel/home}
            - {name: TIERCEL_DATA_ROOTS, value: /tiercel/data}
            - {name: TIERCEL_RAY_ADDRESS, value: "http://tiercel-ray-head-svc:8265"}
            - {name: TIERCEL_DATABASE_URL, value: "postgresql://tiercel@tiercel-postgres:5432/tiercel"}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: tiercel, key: postgres_password}}
            - name: TIERCEL_TOKEN
              valueFrom: {secretKeyRef: {name: tiercel, key: admin_token}}
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: tiercel, key: auth_token}}
            - name: HF_TOKEN  # for gated models and tokenizers
              valueFrom: {secretKeyRef: {name: tiercel, key: hf_token, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # a migration may take minutes
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 8Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: shared, mountPath: /tiercel}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: tiercel-shared}
