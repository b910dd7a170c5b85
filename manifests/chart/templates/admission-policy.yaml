{{- if and .Values.admissionPolicy.enabled (not .Values.observe) }}
{{- $name := printf "%s.%s" (include "imexd.fullname" .) (include "imexd.namespace" .) }}
# RBAC can only grant `patch` on every pod of the namespace. This narrows it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: is-imexd
      expression: request.userInfo.username == 'system:serviceaccount:{{ include "imexd.namespace" . }}:{{ include "imexd.serviceAccount" . }}'
  variables:
    - name: clique
      expression: "'resource.nvidia.com/computeDomain.cliqueID'"
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: oldLabels
      expression: oldObject.metadata.?labels.orValue({})
    - name: notes
      expression: object.metadata.?annotations.orValue({})
    - name: oldNotes
      expression: oldObject.metadata.?annotations.orValue({})
  validations:
    - message: imexd may change only the pod that its token belongs to
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/pod-uid'].orValue([])
        == [oldObject.metadata.uid]
    - message: imexd may change no label but the clique's
      expression: >-
        (variables.labels.map(k, k) + variables.oldLabels.map(k, k)).all(k,
        k == variables.clique || variables.labels[?k] == variables.oldLabels[?k]
        {{- if include "imexd.domainFromClaim" . }}
        || k == 'resource.nvidia.com/computeDomain' && !(k in variables.oldLabels)
        {{- end }})
    - message: imexd may change no annotation but its own
      expression: >-
        (variables.notes.map(k, k) + variables.oldNotes.map(k, k)).all(k,
        k.startsWith('imexd/') || variables.notes[?k] == variables.oldNotes[?k])
    - message: imexd may not change a pod's spec, owners or finalizers
      expression: >-
        object.spec == oldObject.spec
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
