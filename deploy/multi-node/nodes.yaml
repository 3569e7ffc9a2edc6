# If a rank fails, every pod's torchrun exits, and the pods start again together.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fmha-serve-node
spec:
  replicas: 2
  serviceName: fmha-serve-node
  podManagementPolicy: Parallel
  # Ranks with unlike settings refuse to start, so an update replaces all pods at once.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/component: node}
  template:
    metadata:
      labels: {app.kubernetes.io/component: node}
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: check
          image: fmha-serve
          args: [check, $(MODEL), --config=/etc/fmha-serve/multi-node/serve.yaml, --device=cuda, --strict]
          env:
            - &model
              name: MODEL
              valueFrom: {configMapKeyRef: {name: fmha-serve-nodes, key: MODEL}}
            - &offline {name: HF_HUB_OFFLINE, value: "1"}
          resources: &resources
            requests: {cpu: "32", memory: 256Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: &locked
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: config, mountPath: /etc/fmha-serve/multi-node}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: node
          image: fmha-serve
          command: [torchrun]
          args:
            [--nnodes=2, --nproc-per-node=$(GPUS), --node-rank=$(NODE_RANK), --master-addr=$(FIRST_NODE),
             -m, fmha_serve, serve, $(MODEL), --config=/etc/fmha-serve/multi-node/serve.yaml, --device=cuda,
             --host=0.0.0.0]
          env:
            - {name: GPUS, value: "8"}
            - name: NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            - {name: FIRST_NODE, value: fmha-serve-node-0.fmha-serve-node}
            - {name: GLOO_SOCKET_IFNAME, value: eth0}
            - {name: NCCL_SOCKET_IFNAME, value: eth0}
            - *model
            - *offline
            - name: FMHA_SERVE_API_KEY
              valueFrom: {secretKeyRef: {name: fmha-serve, key: api-key}}
          ports:
            - {name: http, containerPort: 8000}
          # Only the first pod speaks HTTP, and it is ready once every rank is.
          readinessProbe:
            exec:
              command: [sh, -c, 'test "$NODE_RANK" != 0 || curl --silent --fail localhost:8000/health']
            periodSeconds: 5
            timeoutSeconds: 4
          resources: *resources
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: *locked
          volumeMounts: *mounts
      volumes:
        - {name: config, configMap: {name: fmha-serve-nodes}}
        - {name: models, persistentVolumeClaim: {claimName: fmha-serve-models, readOnly: true}}
        - {name: tmp, emptyDir: {}}
        # NCCL needs more than a container's 64 MiB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
---
# Gives each pod its name, before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: fmha-serve-node
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: node}
---
apiVersion: v1
kind: Service
metadata:
  name: fmha-serve-nodes
spec:
  selector: {statefulset.kubernetes.io/pod-name: fmha-serve-node-0}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# The ranks trust each other, and their ports take no key. Only HTTP is open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fmha-serve-node
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: node}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: node}
    - ports:
        - {port: http}
