# keyhatch, and one sandbox pod with the sidecar.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../base, pod.yaml]

replacements:
  - source: {kind: Service, name: broker, fieldPath: spec.clusterIP}
    targets: [{select: {kind: Pod}, fieldPaths: [spec.hostAliases.0.ip]}]
  - source: {kind: Service, name: proxy, fieldPath: spec.clusterIP}
    targets: [{select: {kind: Pod}, fieldPaths: [spec.hostAliases.1.ip]}]
