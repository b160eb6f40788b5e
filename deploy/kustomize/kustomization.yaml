# Written by scripts/generate_kustomize.py: change the chart, then run that.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- application.yaml
patches:
- path: sidecar.yaml
  target:
    kind: Deployment
    labelSelector: pannier/inject=true
- path: sidecar.yaml
  target:
    kind: StatefulSet
    labelSelector: pannier/inject=true
- path: sidecar.yaml
  target:
    kind: DaemonSet
    labelSelector: pannier/inject=true
- path: job.yaml
  target:
    kind: Job
    labelSelector: pannier/inject=true
- path: cron-job.yaml
  target:
    kind: CronJob
    labelSelector: pannier/inject=true
replacements:
- source:
    kind: PannierApplication
    fieldPath: env.[name=PANNIER_ADDRESS].value
  targets:
  - select:
      kind: Deployment
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].value
    - spec.template.spec.initContainers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].value
    options:
      create: true
  - select:
      kind: StatefulSet
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].value
    - spec.template.spec.initContainers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].value
    options:
      create: true
  - select:
      kind: DaemonSet
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].value
    - spec.template.spec.initContainers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].value
    options:
      create: true
  - select:
      kind: Job
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].value
    - spec.template.spec.initContainers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].value
    options:
      create: true
  - select:
      kind: CronJob
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.jobTemplate.spec.template.spec.containers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].value
    - spec.jobTemplate.spec.template.spec.initContainers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].value
    options:
      create: true
- source:
    kind: PannierApplication
    fieldPath: env.[name=PANNIER_ADDRESS].name
  targets:
  - select:
      kind: Deployment
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].name
    - spec.template.spec.initContainers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].name
    options:
      create: true
  - select:
      kind: StatefulSet
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].name
    - spec.template.spec.initContainers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].name
    options:
      create: true
  - select:
      kind: DaemonSet
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].name
    - spec.template.spec.initContainers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].name
    options:
      create: true
  - select:
      kind: Job
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].name
    - spec.template.spec.initContainers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].name
    options:
      create: true
  - select:
      kind: CronJob
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.jobTemplate.spec.template.spec.containers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].name
    - spec.jobTemplate.spec.template.spec.initContainers.*.env.[name=^PANNIER_ADDRESS$|not-yet-named].name
    options:
      create: true
- source:
    kind: PannierApplication
    fieldPath: volumeMounts.[name=pannier-run].mountPath
  targets:
  - select:
      kind: Deployment
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].mountPath
    - spec.template.spec.initContainers.*.volumeMounts.[name=^pannier-run$|not-yet-named].mountPath
    options:
      create: true
  - select:
      kind: StatefulSet
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].mountPath
    - spec.template.spec.initContainers.*.volumeMounts.[name=^pannier-run$|not-yet-named].mountPath
    options:
      create: true
  - select:
      kind: DaemonSet
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].mountPath
    - spec.template.spec.initContainers.*.volumeMounts.[name=^pannier-run$|not-yet-named].mountPath
    options:
      create: true
  - select:
      kind: Job
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].mountPath
    - spec.template.spec.initContainers.*.volumeMounts.[name=^pannier-run$|not-yet-named].mountPath
    options:
      create: true
  - select:
      kind: CronJob
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.jobTemplate.spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].mountPath
    - spec.jobTemplate.spec.template.spec.initContainers.*.volumeMounts.[name=^pannier-run$|not-yet-named].mountPath
    options:
      create: true
- source:
    kind: PannierApplication
    fieldPath: volumeMounts.[name=pannier-run].readOnly
  targets:
  - select:
      kind: Deployment
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].readOnly
    options:
      create: true
  - select:
      kind: StatefulSet
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].readOnly
    options:
      create: true
  - select:
      kind: DaemonSet
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].readOnly
    options:
      create: true
  - select:
      kind: Job
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].readOnly
    options:
      create: true
  - select:
      kind: CronJob
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.jobTemplate.spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].readOnly
    options:
      create: true
- source:
    kind: PannierApplication
    fieldPath: volumeMounts.[name=pannier-run].name
  targets:
  - select:
      kind: Deployment
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].name
    - spec.template.spec.initContainers.*.volumeMounts.[name=^pannier-run$|not-yet-named].name
    options:
      create: true
  - select:
      kind: StatefulSet
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].name
    - spec.template.spec.initContainers.*.volumeMounts.[name=^pannier-run$|not-yet-named].name
    options:
      create: true
  - select:
      kind: DaemonSet
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].name
    - spec.template.spec.initContainers.*.volumeMounts.[name=^pannier-run$|not-yet-named].name
    options:
      create: true
  - select:
      kind: Job
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].name
    - spec.template.spec.initContainers.*.volumeMounts.[name=^pannier-run$|not-yet-named].name
    options:
      create: true
  - select:
      kind: CronJob
      labelSelector: pannier/inject=true
    fieldPaths:
    - spec.jobTemplate.spec.template.spec.containers.*.volumeMounts.[name=^pannier-run$|not-yet-named].name
    - spec.jobTemplate.spec.template.spec.initContainers.*.volumeMounts.[name=^pannier-run$|not-yet-named].name
    options:
      create: true
transformers:
- clean-up.yaml
