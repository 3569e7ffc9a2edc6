apiVersion: v1
kind: Service
metadata:
  name: fmha-serve
  labels: {app.kubernetes.io/component: router}
spec:
  selector: {app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fmha-serve-router
  labels: {app.kubernetes.io/component: router}
spec:
  # Routers do not share what they know of the caches. A second one lowers the hit rate.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/component: router}
    spec:
      serviceAccountName: fmha-serve-router
      terminationGracePeriodSeconds: 60
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: fmha-serve-router
          args:
            - --api-key=$(FMHA_SERVE_API_KEY)
            - --control-plane-api-keys=admin:admin:admin:$(ROUTER_ADMIN_KEY)
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --selector
            - app.kubernetes.io/name=fmha-serve
            - app.kubernetes.io/component=replica
          env:
            - name: FMHA_SERVE_API_KEY
              valueFrom: {secretKeyRef: {name: fmha-serve, key: api-key}}
            - name: ROUTER_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: fmha-serve, key: router-admin-key}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: http, containerPort: 30000}
            - {name: metrics, containerPort: 29000}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 10
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fmha-serve-router
---
# The router finds the replicas by watching pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fmha-serve-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fmha-serve-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fmha-serve-router}
subjects:
  - {kind: ServiceAccount, name: fmha-serve-router}
