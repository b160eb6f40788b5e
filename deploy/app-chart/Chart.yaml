apiVersion: v2
name: shop
description: An application's chart that has the sidecar, to copy from
version: 0.3.0
dependencies:
  - name: pannier-sidecar
    alias: pannier
    version: 0.3.0
