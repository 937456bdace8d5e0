# One server on one machine with 8 GPUs.
# It needs a claim `models` with the checkpoint, and a secret `deepseek-det` with an `api-key`.
apiVersion: apps/v1
kind: Deployment
metadata: {name: deepseek-det}
spec:
  replicas: 1  # replicas would each need a --random-seed of their own
  strategy: {type: Recreate}  # the new pod needs the old one's GPUs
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
            - /models/DeepSeek-V4-Flash
            - --enable-deterministic-inference
            - --host=0.0.0.0
            - --api-key=$(API_KEY)
            - --enable-metrics
            - --tp-size=8
          env:
            - name: API_KEY
              valueFrom: {secretKeyRef: {name: deepseek-det, key: api-key}}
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
metadata: {name: deepseek-det}
spec:
  selector: {app: deepseek-det}
  ports:
    - {port: 30000, targetPort: http}
