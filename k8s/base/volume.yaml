# Run folders, the token cache and the corpora. Its file system must have hard links, as NFS does and SMB does not.
# So on AKS, whose default classes use SMB, add the component `aks`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tiercel-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Ti
