apiVersion: v2
name: pannier
description: Settings, injection, monitoring and an example for a fleet of Pannier caching sidecars
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
dependencies:
  # With no repository, Helm takes it from charts/, where it is a link.
  - name: pannier-sidecar
    version: 0.3.0
