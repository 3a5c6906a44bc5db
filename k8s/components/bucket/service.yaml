apiVersion: apps/v1
kind: Deployment
metadata:
  name: tiercel
  namespace: tiercel
spec:
  template:
    spec:
      serviceAccountName: tiercel
      initContainers: null
      containers:
        - name: service
          env:
            - {name: TIERCEL_STORE, value: "s3://your-bucket/tiercel"}
            - {name: TIERCEL_DATA_ROOTS, value: "s3://your-bucket/data"}
          envFrom:
            - secretRef: {name: tiercel-store, optional: true}
      volumes:
        - {name: shared, persistentVolumeClaim: null, emptyDir: {}}  # only for an export on its way
