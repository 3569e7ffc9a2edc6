# Written by the warm job, and read by every replica.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fmha-serve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fmha-serve-kernels
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
