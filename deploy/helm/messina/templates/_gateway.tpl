{{- define "messina.gateway.controllerName" -}}
{{- .Values.gateway.controllerName | default "messina/gateway-controller" -}}
{{- end }}

{{/* "true" if Helm can see the cluster, and that has no GatewayClass CRD. `helm template` knows of no kind at all. */}}
{{- define "messina.gateway.lacksCrds" -}}
{{- $served := .Capabilities.APIVersions }}
{{- if and ($served.Has "apps/v1/DaemonSet") (not ($served.Has "gateway.networking.k8s.io/v1/GatewayClass")) }}true{{ end -}}
{{- end }}

{{- define "messina.gateway.env" -}}
{{- $gateway := .Values.gateway }}
{{- range $name, $value := dict
      "API" "true"
      "CONTROLLER" (include "messina.gateway.controllerName" .)
      "PORTS" $gateway.ports
      "NAMESPACE" (join "," $gateway.namespaces)
      "INFRASTRUCTURE_KEY" (join "," $gateway.infrastructureKeys) }}
{{- if $value }}
- name: MESSINA_GATEWAY_{{ $name }}
  value: {{ quote $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* The chart's own Service, less its ports and whatever names one address. */}}
{{- define "messina.gateway.service" -}}
{{- $service := include (print .Template.BasePath "/service.yaml") . | fromYaml }}
{{- $forOneAddress := list
      "external-dns.alpha.kubernetes.io/hostname"
      "external-dns.alpha.kubernetes.io/internal-hostname"
      "io.cilium/lb-ipam-ips"
      "io.cilium/lb-ipam-sharing-key"
      "kube-vip.io/loadbalancerIPs"
      "lbipam.cilium.io/ips"
      "lbipam.cilium.io/sharing-key"
      "metallb.io/allow-shared-ip"
      "metallb.io/loadBalancerIPs"
      "metallb.universe.tf/allow-shared-ip"
      "metallb.universe.tf/loadBalancerIPs"
      "networking.gke.io/load-balancer-ip-addresses"
      "service.beta.kubernetes.io/aws-load-balancer-eip-allocations"
      "service.beta.kubernetes.io/aws-load-balancer-ipv6-addresses"
      "service.beta.kubernetes.io/aws-load-balancer-name"
      "service.beta.kubernetes.io/aws-load-balancer-private-ipv4-addresses"
      "service.beta.kubernetes.io/azure-dns-label-name"
      "service.beta.kubernetes.io/azure-load-balancer-ipv4"
      "service.beta.kubernetes.io/azure-load-balancer-ipv6"
      "service.beta.kubernetes.io/azure-pip-name"
      "service.beta.kubernetes.io/azure-pls-name" }}
{{- $annotations := $service.metadata.annotations | default dict }}
{{- range concat $forOneAddress (.Values.gateway.omitServiceAnnotations | default list) }}
{{- $_ := unset $annotations . }}
{{- end }}
{{- $spec := omit $service.spec "ports" "externalIPs" "loadBalancerIP" }}
{{- if eq $spec.type "ClusterIP" }}{{ $_ := unset $spec "externalTrafficPolicy" }}{{ end }}
{{- $labels := include "messina.labels" (dict "root" . "part" "gateway" "labels" .Values.service.labels) | fromYaml }}
{{- dict "metadata" (dict "labels" $labels "annotations" $annotations) "spec" $spec | toPrettyJson }}
{{- end }}
