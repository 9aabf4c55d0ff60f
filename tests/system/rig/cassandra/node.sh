#!/usr/bin/env bash
# node.sh DIR NUMBER ADDRESS passwords|certificates: runs one node of Apache Cassandra, with TLS on ADDRESS:9142, and
# logs to standard error. DIR holds what certificates.sh wrote, and keeps the node's data from one run to the next.
# Nodes 1 to 3 found the cluster, with 198.18.1.1 as the seed. Node 4 joins it.
set -euo pipefail
dir=$(realpath "$1") number=$2 address=$3
home=$dir/$number
mkdir -p "$home"

authenticator=AllowAllAuthenticator authorizer=AllowAllAuthorizer client_certificates=true
[[ $4 == certificates ]] || authenticator=PasswordAuthenticator authorizer=CassandraAuthorizer client_certificates=false
bootstrap=false
((number <= 3)) || bootstrap=true

cat >"$home/cassandra.yaml" <<YAML
cluster_name: shop
partitioner: org.apache.cassandra.dht.Murmur3Partitioner
endpoint_snitch: SimpleSnitch
num_tokens: 1
initial_token: $(((number - 2) * 3000000000000000000))
auto_bootstrap: $bootstrap
commitlog_sync: periodic
commitlog_sync_period: 10000ms
seed_provider: [{class_name: org.apache.cassandra.locator.SimpleSeedProvider, parameters: [{seeds: 198.18.1.1}]}]
listen_address: $address
rpc_address: $address
start_native_transport: true
native_transport_port: 9142
authenticator: $authenticator
authorizer: $authorizer
crypto_provider: {class_name: org.apache.cassandra.security.JREProvider}
client_encryption_options:
  enabled: true
  optional: false
  require_client_auth: $client_certificates
  ssl_context_factory: {class_name: org.apache.cassandra.security.PEMBasedSslContextFactory}
  keystore: $dir/server.pem
  truststore: $dir/ca.crt
YAML

exec "$(dirname "$0")/daemon.sh" "$home" "-Dcassandra.config=file://$home/cassandra.yaml"
