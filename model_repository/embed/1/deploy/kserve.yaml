apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: embed
  labels:
    networking.kserve.io/visibility: cluster-local
    networking.knative.dev/visibility: cluster-local
  annotations:
    serving.kserve.io/deploymentMode: RawDeployment
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: 60
    securityContext:
      runAsNonRoot: true
      runAsUser: 1000
      runAsGroup: 1000
      seccompProfile:
        type: RuntimeDefault
    containers:
    - name: kserve-container
      image: isotrope-embed:0f488267aed1f45e-v1
      ports:
      - name: h2c
        containerPort: 8001
      resources:
        requests:
          cpu: '4'
          memory: 3590Mi
        limits:
          cpu: '4'
      startupProbe:
        httpGet:
          path: /v2/health/ready
          port: 8000
        timeoutSeconds: 5
        periodSeconds: 5
        failureThreshold: 360
      readinessProbe:
        httpGet:
          path: /v2/health/ready
          port: 8000
        timeoutSeconds: 5
        periodSeconds: 5
      livenessProbe:
        exec:
          command:
          - python3
          - /opt/isotrope/liveness.py
          - '8000'
          - '2'
        timeoutSeconds: 10
      lifecycle:
        preStop:
          exec:
            command:
            - sleep
            - '10'
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
      volumeMounts:
      - name: shm
        mountPath: /dev/shm
      - name: tmp
        mountPath: /tmp
    volumes:
    - name: shm
      emptyDir:
        medium: Memory
        sizeLimit: 4224Mi
    - name: tmp
      emptyDir: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: embed-kserve
spec:
  podSelector:
    matchLabels:
      serving.kserve.io/inferenceservice: embed
  policyTypes:
  - Ingress
  - Egress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          isotrope/client: 'true'
    ports:
    - port: 8000
    - port: 8001
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
    ports:
    - port: 8002
