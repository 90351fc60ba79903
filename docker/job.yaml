# A Kubernetes Job with ringfeed as a native sidecar (Kubernetes 1.29 or newer). The sidecar starts first, is
# restarted if it dies, and is stopped when the trainer is done. Replace the two images and the claim.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false # A Service named ringfeed-metrics would set RINGFEED_METRICS_PORT.
      securityContext:
        supplementalGroups: [10001]
      initContainers:
        - name: ringfeed
          image: example.com/ringfeed:latest
          restartPolicy: Always
          args: [serve, sudoku=/data/sudoku/train, --group, "10001", --log-format, json]
          startupProbe:
            exec:
              command: [ringfeed, status]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 300
          livenessProbe:
            exec:
              command: [ringfeed, status]
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            # The daemon sizes its workers and its ring to these.
            limits:
              cpu: "4"
              memory: 2Gi
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: sockets
              mountPath: /run/ringfeed
            - name: data
              mountPath: /data
              readOnly: true
            - name: scratch # A text source keeps its tokens here.
              mountPath: /tmp
      containers:
        - name: trainer
          image: example.com/trainer:latest
          env:
            - name: RINGFEED_ADDRESS
              value: /run/ringfeed
          volumeMounts:
            - name: sockets
              mountPath: /run/ringfeed
      volumes:
        - name: sockets
          emptyDir: {}
        - name: scratch
          emptyDir: {}
        - name: data
          persistentVolumeClaim:
            claimName: datasets
            readOnly: true
