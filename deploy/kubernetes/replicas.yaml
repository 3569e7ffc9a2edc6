apiVersion: apps/v1
kind: Deployment
metadata:
  name: fmha-serve-replica
  labels: {app.kubernetes.io/component: replica}
spec:
  replicas: 2
  # One at a time, so that an update needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/component: replica}
  template:
    metadata:
      labels: {app.kubernetes.io/component: replica}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # On the GPU that the pod was given. A configuration that cannot be served stops here, with its fix.
        - name: check
          image: fmha-serve
          args: [check, $(MODEL), --config=/etc/fmha-serve/serve.yaml, --device=cuda, --strict]
          env:
            - &model
              name: MODEL
              valueFrom: {configMapKeyRef: {name: fmha-serve, key: MODEL}}
            - &offline {name: HF_HUB_OFFLINE, value: "1"}
          resources: &resources
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: &locked
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: config, mountPath: /etc/fmha-serve}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: kernels, mountPath: /kernels, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: server
          image: fmha-serve
          args:
            [serve, $(MODEL), --config=/etc/fmha-serve/serve.yaml, --kernel_dir=/kernels, --device=cuda,
             --host=0.0.0.0]
          env:
            - *model
            - *offline
            - name: FMHA_SERVE_API_KEY
              valueFrom: {secretKeyRef: {name: fmha-serve, key: api-key}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
          # The server exits by itself if its engine dies or stalls. This is for a server that hangs.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 9
            failureThreshold: 6
          # The router has to see the pod leave before the port closes.
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          resources: *resources
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: *locked
          volumeMounts: *mounts
      volumes:
        - {name: config, configMap: {name: fmha-serve}}
        - {name: models, persistentVolumeClaim: {claimName: fmha-serve-models, readOnly: true}}
        - {name: kernels, persistentVolumeClaim: {claimName: fmha-serve-kernels, readOnly: true}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fmha-serve-replica
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: replica}
