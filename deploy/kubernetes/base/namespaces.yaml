apiVersion: v1
kind: Namespace
metadata:
  name: keyhatch
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Apart from keyhatch's own, since whoever may start a pod in a namespace can mount its Secrets.
# The restricted level also forbids hostNetwork, which no NetworkPolicy binds.
apiVersion: v1
kind: Namespace
metadata:
  name: sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
