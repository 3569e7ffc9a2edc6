# One server over two machines of eight GPUs. docs/deployment.md says how to apply this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - nodes.yaml
labels:
  - pairs: {app.kubernetes.io/name: fmha-serve-nodes}
    includeSelectors: true
images:
  - {name: fmha-serve, newName: fmha-serve, newTag: 0.1.0}
configMapGenerator:
  - name: fmha-serve-nodes
    literals: [MODEL=deepseek-ai/DeepSeek-R1]
    files: [serve.yaml]
