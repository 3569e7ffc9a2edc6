# Fetches the model and builds its kernels, so that replicas need no network and compile nothing.
apiVersion: batch/v1
kind: Job
metadata:
  name: fmha-serve-warm
  labels: {app.kubernetes.io/component: warm}
spec:
  backoffLimit: 1
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {app.kubernetes.io/component: warm}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      initContainers:
        - name: download
          image: fmha-serve
          command: [hf]
          args: [download, $(MODEL)]
          env:
            - &model
              name: MODEL
              valueFrom: {configMapKeyRef: {name: fmha-serve, key: MODEL}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: fmha-serve, key: hf-token, optional: true}}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 16Gi}
          securityContext: &locked
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: config, mountPath: /etc/fmha-serve}
            - {name: models, mountPath: /models}
            - {name: kernels, mountPath: /kernels}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: warm
          image: fmha-serve
          args: [warm, $(MODEL), --config=/etc/fmha-serve/serve.yaml, --kernel_dir=/kernels, --device=cuda]
          env: [*model, {name: HF_HUB_OFFLINE, value: "1"}]
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext: *locked
          volumeMounts: *mounts
      volumes:
        - {name: config, configMap: {name: fmha-serve}}
        - {name: models, persistentVolumeClaim: {claimName: fmha-serve-models}}
        - {name: kernels, persistentVolumeClaim: {claimName: fmha-serve-kernels}}
        - {name: tmp, emptyDir: {}}
