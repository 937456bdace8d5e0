# One server on two machines with 8 GPUs each, for Kubernetes 1.28 or newer.
# It needs a claim `models` with the checkpoint, and a secret `deepseek-det` with an `api-key`.
# Add your cluster's RDMA devices to the limits, or NCCL joins the machines by TCP.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: deepseek-det}
spec:
  replicas: 2
  podManagementPolicy: Parallel  # machine 0 is not ready until machine 1 has come
  updateStrategy: {type: OnDelete}  # delete both pods, as the machines must have one version
  serviceName: deepseek-det-ranks
  selector:
    matchLabels: {app: deepseek-det}
  template:
    metadata:
      labels: {app: deepseek-det}
    spec:
      terminationGracePeriodSeconds: 330  # more than --shutdown-timeout
      containers:
        - name: server
          image: deepseek-det  # build the Dockerfile, and push it to your registry
          args:
            - serve
            - /models/DeepSeek-V3.2
            - --enable-deterministic-inference
            - --host=0.0.0.0
            - --api-key=$(API_KEY)
            - --enable-metrics
            - --tp-size=16
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --dist-init-addr=deepseek-det-0.deepseek-det-ranks.$(NAMESPACE).svc.cluster.local:5000
          env:
            - name: API_KEY
              valueFrom: {secretKeyRef: {name: deepseek-det, key: api-key}}
            - name: NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            limits: {nvidia.com/gpu: 8}
          startupProbe:  # allows two hours for loading the weights
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:  # waits longer than --watchdog-timeout, whose error names the rank
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            periodSeconds: 30
            failureThreshold: 12
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: shared-memory  # NCCL needs more than a container's 64 MB
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata: {name: deepseek-det-ranks}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # the machines meet before they are ready
  selector: {app: deepseek-det}
---
apiVersion: v1
kind: Service
metadata: {name: deepseek-det}
spec:
  selector: {app: deepseek-det, apps.kubernetes.io/pod-index: "0"}  # only machine 0 takes requests
  ports:
    - {port: 30000, targetPort: http}
---
# The ranks' connections have no authentication, so other pods reach only the HTTP port.
# A trainer that sends weights needs a rule of its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: deepseek-det}
spec:
  podSelector:
    matchLabels: {app: deepseek-det}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: deepseek-det}
    - ports:
        - {port: http}
