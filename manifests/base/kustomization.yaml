# The chart's default output, without Helm. A test keeps the two the same.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: imexd
resources: [rbac.yaml, admission-policy.yaml, daemonset.yaml]
