# Written by scripts/generate_kustomize.py: change the chart, then run that.
apiVersion: builtin
kind: PatchTransformer
metadata:
  name: clean-up
target:
  kind: PannierApplication
patch: '{"apiVersion": "pannier/v1", "kind": "PannierApplication", "metadata": {"name": "pannier"}, "$patch":
  "delete"}'
