# Runs gpuwhy once on each GPU node. The image needs only glibc and gpuwhy:
#   printf 'FROM debian:stable-slim\nCOPY gpuwhy /usr/local/bin/\n' | docker build -t IMAGE -f - .
# Apply this, wait for the pods to report, and then:
#   kubectl logs -l app=gpuwhy --prefix --tail=-1 --ignore-errors |
#     gpuwhy fleet - --expect "$(kubectl get pods -l app=gpuwhy -o jsonpath='{..matchFields[*].values[*]}')"
#   kubectl delete daemonset gpuwhy
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuwhy
  labels: {app: gpuwhy}
spec:
  selector:
    matchLabels: {app: gpuwhy}
  template:
    metadata:
      labels: {app: gpuwhy}
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              %NODES
      tolerations:
        # A node that is tainted or not ready must not go unnoticed.
        - {operator: Exists}
      %RUNTIME
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gpuwhy
          %IMAGE
          command: [gpuwhy]
          args:
            - fleet
            - --this-node=$(NODE_NAME)
            %PROBE
            - --stay
            # These would be about this pod, and not about the node.
            - --ignore=shm-too-small,jit-cache-ephemeral,jit-cache-unwritable
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            %ACCESS
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            - {name: HOME, value: /var/tmp}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits:
              memory: 4Gi
              %GPUS
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /var/tmp}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: 64Mi}
