apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: tiercel-azure-files-nfs
provisioner: file.csi.azure.com
parameters: {protocol: nfs, skuName: Premium_LRS}
allowVolumeExpansion: true
reclaimPolicy: Retain
mountOptions: [nconnect=4]
