# Names no namespace, so `kubectl apply -n NAMESPACE` puts it beside NVIDIA's driver too.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: imexd
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: imexd
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
  - apiGroups: [""]  # optional: without it imexd posts no Events
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: imexd
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: imexd}
subjects:
  - {kind: ServiceAccount, name: imexd}
