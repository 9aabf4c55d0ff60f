{{/* Refuses what would stall a rollout, or quietly cut connections in one. */}}
{{- define "messina.validate" -}}
{{- $strategy := .Values.updateStrategy }}
{{- $rolls := eq $strategy.type "RollingUpdate" }}
{{- $surges := and $rolls (not (has (toString $strategy.maxSurge) (list "0" "0%"))) }}
{{- $replaces := not (has (toString $strategy.maxUnavailable) (list "0" "0%")) }}
{{- $handover := include "messina.handover" . }}
{{- if and $rolls (eq $surges $replaces) }}
  {{- fail "exactly one of updateStrategy.maxSurge and updateStrategy.maxUnavailable must be 0" }}
{{- else if and .Values.hostPorts .Values.hostNetwork }}
  {{- fail "hostPorts is for the pod network: with hostNetwork the ports are the node's already, and declaring them would keep the new pod Pending" }}
{{- else if and .Values.hostPorts $surges }}
  {{- fail "hostPorts needs updateStrategy.maxSurge 0: the old pod holds the port, so the new one would stay Pending" }}
{{- else if and $handover (not .Values.hostNetwork) }}
  {{- fail "handover needs hostNetwork: a pod's connections end with its network namespace" }}
{{- else if and .Values.hostNetwork $surges (not $handover) }}
  {{- fail "hostNetwork with maxSurge needs handover: the new pod could never bind its ports" }}
{{- else if and $handover $rolls (not $surges) }}
  {{- fail "handover needs updateStrategy.maxSurge above 0: the old pod would be gone before the new one starts" }}
{{- else if has (toString .Values.adminPort) (toStrings .Values.listenPorts) }}
  {{- fail "adminPort is one of listenPorts: no pod could start" }}
{{- else if eq (toString .Values.adminPort) (include "messina.metadataPort" .) }}
  {{- fail "metadata.port is adminPort: no pod could start" }}
{{- else if and .Values.monitoring.podMonitor .Values.monitoring.serviceMonitor }}
  {{- fail "choose monitoring.podMonitor or monitoring.serviceMonitor: both would count everything twice" }}
{{- else if and (include "messina.anchor.enabled" .) (not .Values.hostNetwork) }}
  {{- fail "anchor.enabled needs hostNetwork: an anchor stands for the proxy at the node's own address" }}
{{- else if and .Values.drain.withNode (lt (include "messina.guard.grace" . | int) (add (include "messina.drainSeconds" .) 5)) }}
  {{- fail "guard.gracePeriodSeconds must be at least drain.delaySeconds + drain.windowSeconds + 5: the node would go before its drain ends" }}
{{- else if eq (include "messina.account" (dict "root" .)) (include "messina.account" (dict "root" . "part" "controller")) }}
  {{- fail "serviceAccount.name and controller.serviceAccount.name must differ: the proxies would get the controller's rights" }}
{{- end }}
{{- if and (.Values.gateway).enabled .Values.discovery.namespaces }}
  {{- range .Values.gateway.namespaces }}
    {{- if not (has . $.Values.discovery.namespaces) }}
      {{- fail (printf "gateway.namespaces has %q, which discovery.namespaces leaves out: its Gateways would never be seen" .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $tenant, $entry := .Values.config.tenants }}
  {{- if and $entry.ownPort (not (has (toString $entry.ownPort) (toStrings $.Values.listenPorts))) }}
    {{- fail (printf "config.tenants.%s.ownPort is not one of listenPorts: no pod could start" $tenant) }}
  {{- end }}
{{- end }}
{{- include "messina.anchor.validate" . }}
{{- end }}
