{{/* Short enough for the longest suffix, and a valid name for a Service even if the release's is not. */}}
{{- define "pullgate.name" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- if not (and (contains "pullgate" $name) (regexMatch "^[a-z]" $name)) }}
{{- $name = printf "pullgate-%s" $name }}
{{- end }}
{{- $name | trunc 48 | trimSuffix "-" }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "pullgate.selector" -}}
app.kubernetes.io/name: pullgate
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "pullgate.serverSelector" -}}
{{ include "pullgate.selector" (list . .Values.mode) }}
{{- end }}

{{/* Takes the root, a suffix for the name, and a component. */}}
{{- define "pullgate.metadata" -}}
{{- $root := first . -}}
name: {{ include "pullgate.name" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "pullgate.selector" (list $root (last .)) | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | replace "+" "_" | quote }}
{{- end }}

{{- define "pullgate.image" -}}
{{- with .Values.image -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}
{{- end }}
{{- end }}
