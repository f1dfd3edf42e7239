apiVersion: apps/v1
kind: Deployment
metadata:
  name: embed
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: embed
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: embed
      annotations:
        prometheus.io/scrape: 'true'
        prometheus.io/port: '8002'
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: triton
        image: isotrope-embed:0f488267aed1f45e-v1
        ports:
        - name: http
          containerPort: 8000
        - name: grpc
          containerPort: 8001
        - name: metrics
          containerPort: 8002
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
apiVersion: v1
kind: Service
metadata:
  name: embed
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: embed
  ports:
  - name: http
    port: 8000
    targetPort: http
  - name: grpc
    port: 8001
    targetPort: grpc
  - name: metrics
    port: 8002
    targetPort: metrics
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: embed
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: embed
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
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: embed
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: embed
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: embed
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: embed
  minReplicas: 2
  maxReplicas: 8
  metrics:
  - type: Pods
    pods:
      metric:
        name: triton_queue_microseconds
      target:
        type: AverageValue
        averageValue: '20000'
