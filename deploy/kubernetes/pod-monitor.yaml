# For the Prometheus Operator. It is not in kustomization.yaml, since a cluster may lack the kind.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: fmha-serve
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: fmha-serve, app.kubernetes.io/component: replica}
  podMetricsEndpoints:
    - port: http
      path: /prometheus/metrics
      interval: 15s
      authorization:
        credentials: {name: fmha-serve, key: api-key}
