apiVersion: apps/v1
kind: Deployment
metadata:
  name: flagship
  namespace: flagship-system
  labels: {app.kubernetes.io/name: flagship}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: flagship}
  template:
    metadata:
      labels: {app.kubernetes.io/name: flagship}
    spec:
      serviceAccountName: flagship
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: flagship}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flagship
          image: flagship
          args: [serve, --config=/etc/flagship/hub.yaml]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          volumeMounts:
            - {name: config, mountPath: /etc/flagship, readOnly: true}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # Time for Services to stop sending connections here.
            - {name: FLAGSHIP_SHUTDOWN__DELAY, value: 5s}
          ports:
            - {name: proxy, containerPort: 9443}
            - {name: admin, containerPort: 8080}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
      volumes:
        - name: config
          configMap: {name: flagship-config}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: flagship, namespace: flagship-system}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: flagship}
