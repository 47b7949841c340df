{{- if and .Values.control.enabled (eq .Values.certificate.source "cert-manager") }}
{{- if not .Values.certificate.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpuallot.metadata" (list . "self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpuallot.metadata" (list . "authority") | nindent 2 }}
spec:
  isCA: true
  commonName: gpuallot authority
  secretName: gpuallot-authority
  duration: 87600h
  # With the same key, a renewed authority still vouches for the certificate that is being served.
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: gpuallot-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpuallot.metadata" (list . "authority") | nindent 2 }}
spec:
  ca: {secretName: gpuallot-authority}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpuallot.metadata" (list . "webhook") | nindent 2 }}
spec:
  secretName: gpuallot-webhook
  dnsNames: [gpuallot-control.{{ .Release.Namespace }}.svc]
  issuerRef: {{ default (dict "name" "gpuallot-authority") .Values.certificate.issuerRef | toJson }}
{{- end }}
