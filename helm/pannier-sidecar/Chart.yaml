apiVersion: v2
name: pannier-sidecar
description: Templates that add the Pannier caching sidecar to an application's own chart
type: library
version: 0.3.0
kubeVersion: ">=1.25.0-0"
