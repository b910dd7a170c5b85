apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: imexd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: imexd
      app.kubernetes.io/instance: imexd
  updateStrategy:
    type: OnDelete  # a new pod restarts IMEX under running jobs, so you choose when
  template:
    metadata:
      labels:
        app.kubernetes.io/name: imexd
        app.kubernetes.io/instance: imexd
        imexd/holder: "true"
        resource.nvidia.com/computeDomain: imexd
      annotations:
        kubectl.kubernetes.io/default-container: imexd
    spec:
      serviceAccountName: imexd
      priorityClassName: system-node-critical
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      nodeSelector:
        nvidia.com/gpu.present: "true"
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: imexd/maintenance, operator: DoesNotExist}
      tolerations:
        - operator: Exists
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet rewrites its own hosts file at each container start, so the pod uses a copy.
        - name: imexd-hosts
          image: imexd:0.3.0
          imagePullPolicy: IfNotPresent
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          command: [cp, /etc/hosts, /run/imexd/hosts]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          volumeMounts:
            - {name: state, mountPath: /run/imexd}
        # IMEX lives as long as this container, so it has no probe.
        - name: imex
          restartPolicy: Always
          image: imexd:0.3.0
          imagePullPolicy: IfNotPresent
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          command: [imexd, hold]
          env: &env
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - {name: IMEXD_ADDRESSING, value: auto}
            - {name: IMEXD_DRIVER_ROOT, value: /driver-root}
            - {name: IMEXD_EXPECT_FABRIC, value: "false"}
            - {name: IMEXD_HISTORY_FILE, value: /var/lib/imexd/history.json}
            - {name: IMEXD_LOG_LEVEL, value: info}
            - {name: IMEXD_NODES_FILE, value: /run/imexd/nodes_config.cfg}
            - {name: IMEXD_PEERS, value: pods}
            - {name: IMEXD_READY_WHEN, value: local}
            - {name: IMEXD_SET_IMEX_CMD_PORT, value: "50005"}
            - {name: IMEXD_SET_SERVER_PORT, value: "50000"}
            - {name: IMEXD_TERMINATION_LOG, value: /dev/termination-log}
            - {name: MAX_NODES_PER_IMEX_DOMAIN, value: "18"}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - {name: IMEXD_HOLDER, value: /run/imexd/holder.sock}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          terminationMessagePath: /dev/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: &mounts
            - {name: state, mountPath: /run/imexd}
            - {name: imex-run, mountPath: /var/run/nvidia-imex}
            - {name: state, mountPath: /etc/hosts, subPath: hosts}
            - name: driver-root
              mountPath: /driver-root
              readOnly: true
              mountPropagation: HostToContainer
            - {name: dev, mountPath: /dev}
            - {name: imexd-history, mountPath: /var/lib/imexd}
      containers:
        - name: imexd
          image: imexd:0.3.0
          imagePullPolicy: IfNotPresent
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          command: [imexd, run]
          env: *env
          volumeMounts: *mounts
          ports:
            - {name: imex, containerPort: 50000}
            - {name: imex-command, containerPort: 50005}
          startupProbe:
            exec: {command: [imexd, probe, startup]}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 2147483647  # waiting for the fabric or peers must not restart the pod
          # While `ready` is dated later than now, the holder vouches for it: no need for Python.
          readinessProbe:
            exec: {command: [sh, -c, "[ /run/imexd/ready -nt /proc/self ] || exec imexd probe readiness"]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1
          livenessProbe:
            exec: {command: [sh, -c, "[ /run/imexd/ready -nt /proc/self ] || exec imexd probe liveness"]}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          terminationMessagePath: /dev/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
      volumes:
        - name: state
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        - name: imex-run
          emptyDir: {medium: Memory}
        - name: driver-root
          hostPath: {path: /, type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: imexd-history
          hostPath: {path: /var/lib/imexd, type: DirectoryOrCreate}
