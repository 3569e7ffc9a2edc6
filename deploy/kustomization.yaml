# Replicas behind a cache-aware router. docs/deployment.md gives the order in which to apply this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/volumes.yaml
  - kubernetes/warm.yaml
  - kubernetes/replicas.yaml
  - kubernetes/router.yaml
labels:
  - pairs: {app.kubernetes.io/name: fmha-serve}
    includeSelectors: true
images:
  - {name: fmha-serve, newName: fmha-serve, newTag: 0.1.0}
  - {name: fmha-serve-router, newName: fmha-serve-router, newTag: 0.1.0}
configMapGenerator:
  - name: fmha-serve
    literals: [MODEL=Qwen/Qwen3-8B]
    files: [serve.yaml]
