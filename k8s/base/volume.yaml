# Run folders, the token cache and the corpora. Its file system must support flock and, for cheap branches, hard links.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tiercel-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Ti
