# Written by scripts/generate_kustomize.py: change the chart, then run that.
apiVersion: pannier/v1
kind: PannierApplication
metadata:
  name: pannier
env:
- name: PANNIER_ADDRESS
  value: unix:///run/pannier/pannier.sock
volumeMounts:
- name: pannier-run
  mountPath: /run/pannier
  readOnly: true
