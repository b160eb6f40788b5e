{{/*
Takes a profile's name. The settings that it gives wherever the user gives none.
`python -m tests.long.stress --profile NAME` holds a sidecar to the memory limit that follows from them.
*/}}
{{- define "pannier.profile" -}}
{{- if eq . "small" }}
l1:
  max_bytes: 24MiB
limits:
  max_waiting_calls: 6000
  # The largest GetMany must still fit, with other reads beside it.
  max_flights: 12000
{{- end }}
{{- end }}
