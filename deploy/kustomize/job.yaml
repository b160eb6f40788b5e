# Written by scripts/generate_kustomize.py: change the chart, then run that.
apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        pannier/fleet: pannier
    spec:
      initContainers:
      - args:
        - serve
        - --config
        - /etc/pannier/pannier.yaml
        env:
        - name: PANNIER__JOB
          value: 'true'
        - name: PANNIER__SHUTDOWN_GRACE
          value: '120'
        - name: PANNIER_ADDRESS
          value: unix:///run/pannier/pannier.sock
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: PANNIER__L1__MAX_BYTES
          value: '1048576'
        - name: PANNIER__LISTEN
          value: unix:///run/pannier/pannier.sock,127.0.0.1:7420
        - name: PANNIER__OPS_LISTEN
          value: '[$(POD_IP)]:7421'
        image: pannier:0.3.0
        imagePullPolicy: IfNotPresent
        livenessProbe:
          exec:
            command:
            - python3
            - -m
            - pannier_sidecar.probe
            - /run/pannier/pannier.sock
          failureThreshold: 3
          periodSeconds: 20
          timeoutSeconds: 5
        name: pannier
        ports:
        - containerPort: 7421
          name: pannier-ops
        resources:
          limits:
            memory: 210Mi
          requests:
            cpu: 50m
            memory: 96Mi
        restartPolicy: Always
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsGroup: 65532
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile:
            type: RuntimeDefault
        startupProbe:
          exec:
            command:
            - python3
            - -m
            - pannier_sidecar.probe
            - /run/pannier/pannier.sock
          failureThreshold: 120
          periodSeconds: 1
          timeoutSeconds: 5
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /run/pannier
          name: pannier-run
        - mountPath: /etc/pannier
          name: pannier-settings
          readOnly: true
        envFrom:
        - secretRef:
            name: pannier
            optional: true
      volumes:
      - name: pannier-run
        emptyDir:
          medium: Memory
      - name: pannier-settings
        configMap:
          name: pannier
      terminationGracePeriodSeconds: 130
